//! Access to the LocalStack that `make test` starts, which all tests share.

use std::sync::Arc;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::process;

pub fn get_endpoint() -> String {
    std::env::var("LOCALSTACK_ENDPOINT")
        .expect("LOCALSTACK_ENDPOINT is not set: run `make test`, or use scripts/with-tools scripts/with-localstack")
}

/// Runs the AWS CLI against LocalStack, and returns its trimmed stdout.
pub async fn run_aws(arguments: &[&str]) -> String {
    let mut command = process::build_aws_command(&get_endpoint(), arguments);
    process::run_and_assert_success(&mut command).await.trim().to_owned()
}

/// Returns a random resource name, so that concurrent tests do not collide.
pub fn generate_unique_name() -> String {
    format!("drystone-{:08x}", fastrand::u32(..))
}

/// A TCP proxy to LocalStack. One test can disable it to simulate an outage, without affecting other tests.
pub struct LocalStackProxy {
    pub url: String,
    is_enabled: Arc<watch::Sender<bool>>,
    _accept_task: JoinSet<()>,
}

impl LocalStackProxy {
    pub async fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let is_enabled = Arc::new(watch::Sender::new(true));

        let enabled_sender = is_enabled.clone();
        let mut accept_task = JoinSet::new();
        accept_task.spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                let mut enabled_receiver = enabled_sender.subscribe();
                tokio::spawn(async move {
                    let endpoint = get_endpoint();
                    let address = endpoint.trim_start_matches("http://").trim_end_matches('/');
                    let mut server = TcpStream::connect(address).await.unwrap();
                    tokio::select! {
                        biased;
                        _ = enabled_receiver.wait_for(|is_enabled| !is_enabled) => {}
                        _ = tokio::io::copy_bidirectional(&mut client, &mut server) => {}
                    }
                });
            }
        });
        Self { url, is_enabled, _accept_task: accept_task }
    }

    /// While `is_enabled` is false, the proxy closes existing and new connections.
    pub fn set_enabled(&self, is_enabled: bool) {
        self.is_enabled.send_replace(is_enabled);
    }
}
