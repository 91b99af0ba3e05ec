//! Accepts Redis clients, completes their TLS handshakes, and assigns them to the event loops in rotation.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use drystone_protocol::frame;
use drystone_security::{Guard, detach_socket};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};

use crate::mailbox::{LoopMessage, Mailboxes};
use crate::metrics::Metrics;

const MAX_CONNECTIONS: usize = 10_000;
/// The connection of a client that disappears without closing it is released after a few of these intervals.
const KEEPALIVE_INTERVAL: Duration = Duration::from_mins(1);

#[derive(Clone)]
pub struct ClientListener {
    pub guard: Guard,
    pub require_tls: bool,
    pub mailboxes: Arc<Mailboxes>,
    pub metrics: Arc<Metrics>,
}

impl ClientListener {
    pub async fn accept_clients(&self, listener: &TcpListener, is_entry_port: bool) {
        for loop_index in (0..self.mailboxes.get_loop_count()).cycle() {
            let mut stream = frame::accept(listener).await;
            if self.metrics.client_count.load(Relaxed) >= MAX_CONNECTIONS {
                stream.write_all(b"-ERR max number of clients reached\r\n").await.ok();
                continue;
            }
            self.metrics.client_count.fetch_add(1, Relaxed);
            tokio::spawn(self.clone().dispatch_connection(stream, loop_index, is_entry_port));
        }
    }

    async fn dispatch_connection(self, stream: TcpStream, loop_index: usize, is_entry_port: bool) {
        let plaintext_error = self.require_tls.then_some(&b"-ERR this port takes only TLS\r\n"[..]);
        let handshake = async {
            frame::enable_keepalive(&stream, KEEPALIVE_INTERVAL)?;
            detach_socket(self.guard.accept_client(stream, plaintext_error).await?)
        };
        if let Ok(socket) = handshake.await {
            self.mailboxes.send(loop_index, LoopMessage::ClientAccepted { socket, is_entry_port });
        } else {
            self.metrics.client_count.fetch_sub(1, Relaxed);
        }
    }
}
