//! Opens connections to other hosts' peer ports.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use drystone_protocol::peer::Hello;
use drystone_protocol::{HostId, WIRE_VERSION};
use drystone_security::{Guard, Socket, detach_socket};
use mio::Token;
use tokio::runtime::Handle;

use crate::cluster_view::ClusterView;
use crate::mailbox::{LinkKind, LoopMessage, Mailboxes};

/// A failure is reported after this delay, which limits how often an event loop dials a host that is down.
const REDIAL_DELAY: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub struct PeerDialer {
    pub cluster: Arc<ClusterView>,
    pub guard: Guard,
}

/// Dials on the async runtime, on behalf of an event loop that must not block.
pub struct LoopDialer {
    pub loop_index: usize,
    pub dialer: PeerDialer,
    pub mailboxes: Arc<Mailboxes>,
    pub runtime: Handle,
}

impl PeerDialer {
    /// Uses the peer's address in the current topology. `loop_index` and `is_forwarding` are as in [`Hello`].
    pub(super) async fn connect(
        &self,
        peer: &HostId,
        loop_index: Option<u32>,
        is_forwarding: bool,
    ) -> io::Result<Socket> {
        let topology = self.cluster.get_topology();
        let address = &topology.get_host(peer).ok_or(io::ErrorKind::NotFound)?.peer_address;
        let hello = Hello {
            version: WIRE_VERSION,
            cluster: topology.cluster.id,
            from: self.cluster.get_local_host().id.clone(),
            to: peer.clone(),
            loop_index,
            is_forwarding,
        };
        self.guard.connect_to_member(address, &hello).await
    }
}

impl LoopDialer {
    /// Ends in a [`LoopMessage::DialFinished`] with `token`.
    pub fn start_dial(&self, peer: &HostId, kind: LinkKind, token: Token) {
        let loop_index = self.loop_index;
        let dialer = self.dialer.clone();
        let mailboxes = self.mailboxes.clone();
        let peer = peer.clone();
        self.runtime.spawn(async move {
            let result = dialer.connect(&peer, Some(loop_index as u32), kind == LinkKind::Forwarding).await;
            let socket = result.and_then(detach_socket).ok();
            if socket.is_none() {
                tokio::time::sleep(REDIAL_DELAY).await;
            }
            mailboxes.send(loop_index, LoopMessage::DialFinished { kind, token, socket });
        });
    }
}
