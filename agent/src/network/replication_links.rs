//! An event loop's replication links. Each carries messages in one direction and may lose them: replicas detect
//! gaps and resend.

use std::collections::BTreeMap;

use drystone_protocol::peer::{Envelope, MessageBody};
use drystone_protocol::topology::Topology;
use drystone_protocol::{HostId, frame};
use drystone_security::DetachedSocket;
use mio::Token;
use mio::event::Event;

use super::buffered_socket::{BufferedSocket, SocketRegistry};
use super::dialer::LoopDialer;
use super::link::OutboundLink;
use crate::mailbox::LinkKind;

/// With this much output buffered for a peer, messages with log entries are dropped. At twice as much, all are.
const MAX_BUFFERED_ENTRY_BYTES: usize = 32 << 20;

#[derive(Default)]
pub struct ReplicationLinks {
    inbound: BTreeMap<Token, (HostId, BufferedSocket)>,
    outbound: BTreeMap<HostId, OutboundLink>,
}

impl ReplicationLinks {
    pub fn add_inbound_link(&mut self, peer: HostId, socket: DetachedSocket, sockets: &mut SocketRegistry) {
        let token = sockets.allocate_token();
        if let Ok(socket) = sockets.register_socket(socket, token) {
            self.inbound.insert(token, (peer, socket));
        }
    }

    pub fn finish_dial(&mut self, token: Token, mut socket: Option<DetachedSocket>, sockets: &SocketRegistry) {
        self.outbound.retain(|_, link| link.token != token || link.finish_connecting(socket.take(), sockets));
    }

    /// Closes the links to hosts that have left the cluster or changed their addresses.
    pub fn close_outdated_links(&mut self, old_topology: &Topology, new_topology: &Topology) {
        self.outbound.retain(|peer, _| {
            let host = new_topology.get_host(peer);
            host.is_some() && host == old_topology.get_host(peer)
        });
    }

    pub fn record_readiness(&mut self, event: &Event) {
        if let Some((_, socket)) = self.inbound.get_mut(&event.token()) {
            socket.record_readiness(event);
        } else if event.is_read_closed() || event.is_error() {
            self.outbound.retain(|_, link| link.token != event.token());
        }
    }

    pub fn has_input(&self) -> bool {
        self.inbound.values().any(|(_, socket)| socket.is_readable)
    }

    pub fn read_messages(&mut self, read_buffer: &mut [u8], mut handle_message: impl FnMut(&HostId, Envelope)) {
        self.inbound
            .retain(|_, (peer, socket)| socket.read_frames(read_buffer, |message| handle_message(peer, message)));
    }

    /// Drains `messages` into the link's buffer, and dials `peer` if there is no link yet.
    pub fn send_messages(
        &mut self,
        peer: &HostId,
        messages: &mut Vec<Envelope>,
        dialer: &LoopDialer,
        sockets: &mut SocketRegistry,
    ) {
        let link = self.outbound.entry(peer.clone()).or_insert_with(|| {
            let token = sockets.allocate_token();
            dialer.start_dial(peer, LinkKind::Replication, token);
            OutboundLink::new(token)
        });
        let output = link.get_output_mut();
        for message in messages.drain(..) {
            let has_entries = matches!(&message.body, Some(MessageBody::Append(append)) if !append.entries.is_empty());
            let max_buffered_bytes = if has_entries { MAX_BUFFERED_ENTRY_BYTES } else { 2 * MAX_BUFFERED_ENTRY_BYTES };
            if output.len() < max_buffered_bytes {
                frame::encode(&message, output);
            }
        }
    }

    pub fn flush(&mut self) {
        self.outbound.retain(|_, link| link.flush());
    }
}
