//! A TCP load balancer.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use drystone_protocol::frame;
use tokio::io::{AsyncWriteExt, copy_bidirectional_with_sizes};
use tokio::net::{TcpListener, TcpStream};

/// How long a client waits for some target to accept its connection.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const CONNECT_RETRY_INTERVAL: Duration = Duration::from_millis(50);
const BUFFER_BYTES: usize = 64 << 10;

/// Proxies each connection to a random one of the addresses that `list_targets` returns at that moment.
/// If no target accepts within `CONNECT_TIMEOUT`, sends `unavailable_reply` to the client and closes the connection.
pub async fn serve<F>(
    listener: TcpListener,
    unavailable_reply: &'static [u8],
    list_targets: impl Fn() -> F + Send + Sync + 'static,
) -> Infallible
where
    F: Future<Output = Vec<String>> + Send,
{
    let list_targets = Arc::new(list_targets);
    loop {
        let mut client = frame::accept(&listener).await;
        let list_targets = list_targets.clone();
        tokio::spawn(async move {
            let Ok(mut target) = tokio::time::timeout(CONNECT_TIMEOUT, connect_to_any(&*list_targets)).await else {
                return client.write_all(unavailable_reply).await;
            };
            client.set_nodelay(true)?;
            target.set_nodelay(true)?;
            copy_bidirectional_with_sizes(&mut client, &mut target, BUFFER_BYTES, BUFFER_BYTES).await.map(drop)
        });
    }
}

/// Tries the targets in random order, and retries until one accepts.
async fn connect_to_any<F: Future<Output = Vec<String>>>(list_targets: &impl Fn() -> F) -> TcpStream {
    loop {
        let mut addresses = list_targets().await;
        fastrand::shuffle(&mut addresses);
        for address in addresses {
            if let Ok(stream) = TcpStream::connect(address).await {
                return stream;
            }
        }
        tokio::time::sleep(CONNECT_RETRY_INTERVAL).await;
    }
}
