//! Heartbeats, on a thread and connections of their own, so that load cannot delay them.
//!
//! This thread also accepts connections on the peer port, and passes replication and forwarding links to the event loops.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use drystone_protocol::peer::{Hello, Ping};
use drystone_protocol::{HostId, Time, frame};
use drystone_replication::{HEARTBEAT_INTERVAL, SharedLeases};
use drystone_security::{Socket, detach_socket};
use tokio::io::BufReader;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use tokio::sync::{oneshot, watch};
use tokio::time::{MissedTickBehavior, timeout};

use super::dialer::PeerDialer;
use crate::mailbox::{LinkKind, LoopMessage, Mailboxes};
use crate::report::Reporter;

/// A connection without a pong for this long is replaced, because a new one may take a network path that works.
const PONG_TIMEOUT: Duration = Duration::from_secs(1);

pub struct HeartbeatService {
    pub dialer: PeerDialer,
    pub leases: SharedLeases,
    pub mailboxes: Arc<Mailboxes>,
    pub reporter: Arc<Reporter>,
    /// The agent's main runtime, which performs the TLS handshakes.
    pub handshake_runtime: Handle,
}

impl HeartbeatService {
    /// Blocks until the sender of `shutdown` is dropped.
    pub fn run(self, listener: std::net::TcpListener, shutdown: oneshot::Receiver<()>) -> Result<()> {
        let service = Arc::new(self);
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            let listener = TcpListener::from_std(listener)?;
            tokio::select! {
                _ = shutdown => Ok(()),
                never = service.schedule_pings() => match never {},
                never = service.accept_connections(&listener) => match never {},
            }
        })
    }

    async fn schedule_pings(self: &Arc<Self>) -> Infallible {
        let mut ping_senders: BTreeMap<HostId, watch::Sender<Ping>> = BTreeMap::new();
        let mut reported_suspects = Vec::new();
        let mut interval = tokio::time::interval(HEARTBEAT_INTERVAL);
        // A burst of pings after a pause would count as that many missed pongs.
        interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            interval.tick().await;
            let pings = self.leases.lock().build_pings(Time::now());
            // Dropping the sender of a host that is no longer a peer ends its task.
            let mut previous_senders = std::mem::take(&mut ping_senders);
            for (peer, ping) in pings {
                let ping_sender = previous_senders.remove(&peer).unwrap_or_else(|| {
                    let (ping_sender, ping_receiver) = watch::channel(ping);
                    tokio::spawn(self.clone().ping_peer(peer.clone(), ping_receiver));
                    ping_sender
                });
                ping_sender.send_replace(ping);
                ping_senders.insert(peer, ping_sender);
            }

            let suspects = self.leases.lock().get_suspects();
            if suspects != reported_suspects {
                reported_suspects = suspects;
                self.reporter.request_report();
            }
        }
    }

    async fn ping_peer(self: Arc<Self>, peer: HostId, mut pings: watch::Receiver<Ping>) {
        while pings.changed().await.is_ok() {
            let Err(error) = self.exchange_heartbeats(&peer, &mut pings).await;
            tracing::debug!(%peer, %error, "the heartbeat connection failed");
            self.leases.lock().mark_disconnected(&peer);
        }
    }

    async fn exchange_heartbeats(&self, peer: &HostId, pings: &mut watch::Receiver<Ping>) -> io::Result<Infallible> {
        let (reader, mut writer) = tokio::io::split(self.dialer.connect(peer, None, false).await?);
        let send_pings = async {
            loop {
                let ping = *pings.borrow_and_update();
                frame::write(&mut writer, &ping).await?;
                pings.changed().await.map_err(io::Error::other)?;
            }
        };
        let receive_pongs = async {
            let mut reader = BufReader::new(reader);
            loop {
                let pong = timeout(PONG_TIMEOUT, frame::read(&mut reader)).await??;
                self.leases.lock().handle_pong(peer, pong);
            }
        };
        tokio::select! {
            result = send_pings => result,
            result = receive_pongs => result,
        }
    }

    async fn accept_connections(self: &Arc<Self>, listener: &TcpListener) -> Infallible {
        loop {
            let stream = frame::accept(listener).await;
            let service = self.clone();
            tokio::spawn(async move {
                if let Err(error) = service.serve_connection(stream).await {
                    tracing::debug!(%error, "a peer's connection ended");
                }
            });
        }
    }

    async fn serve_connection(&self, stream: TcpStream) -> io::Result<()> {
        // A TLS handshake is expensive and needs no credentials to start, so it must not run on this thread.
        let guard = self.dialer.guard.clone();
        let handshake = self.handshake_runtime.spawn(async move { guard.accept_member(stream).await });
        let (socket, hello): (Socket, Hello) = handshake.await??;
        frame::check_version(hello.version)?;
        let cluster = &self.dialer.cluster;
        if hello.to != cluster.get_local_host().id || cluster.get_cluster_id() != Some(hello.cluster) {
            let Hello { from, to, cluster, .. } = hello;
            return Err(io::Error::other(format!("{from} expected this address to be host {to} of cluster {cluster}")));
        }

        if let Some(loop_index) = hello.loop_index {
            let kind = if hello.is_forwarding { LinkKind::Forwarding } else { LinkKind::Replication };
            let message = LoopMessage::LinkAccepted { kind, peer: hello.from, socket: detach_socket(socket)? };
            self.mailboxes.send(loop_index as usize % self.mailboxes.get_loop_count(), message);
            return Ok(());
        }
        let mut socket = BufReader::new(socket);
        loop {
            let ping = frame::read(&mut socket).await?;
            let pong = self.leases.lock().handle_ping(&hello.from, ping, Time::now());
            frame::write(&mut socket, &pong).await?;
        }
    }
}
