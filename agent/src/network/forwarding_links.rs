//! The sockets on which an event loop forwards client requests to other hosts, and receives theirs.

use std::collections::BTreeMap;

use drystone_protocol::peer::{ForwardRequest, ForwardResponse};
use drystone_protocol::{HostId, frame};
use drystone_security::DetachedSocket;
use foldhash::HashMap;
use mio::Token;
use mio::event::Event;

use super::buffered_socket::{BufferedSocket, SocketRegistry};
use super::dialer::LoopDialer;
use super::link::OutboundLink;
use crate::mailbox::LinkKind;

/// What the executor must be told about an outbound link.
pub enum ForwardingEvent {
    Response(ForwardResponse),
    /// If the link never connected, nothing was sent on it.
    Closed {
        was_connected: bool,
    },
}

#[derive(Default)]
pub struct OutboundForwardingLinks {
    links: BTreeMap<HostId, OutboundLink>,
}

#[derive(Default)]
pub struct InboundForwardingLinks {
    sockets: HashMap<Token, BufferedSocket>,
}

impl OutboundForwardingLinks {
    /// Dials `destination` if there is no link yet.
    pub fn send_request(
        &mut self,
        destination: HostId,
        request: &ForwardRequest,
        dialer: &LoopDialer,
        sockets: &mut SocketRegistry,
    ) {
        let link = self.links.entry(destination).or_insert_with_key(|destination| {
            let token = sockets.allocate_token();
            dialer.start_dial(destination, LinkKind::Forwarding, token);
            OutboundLink::new(token)
        });
        frame::encode(request, link.get_output_mut());
    }

    pub fn finish_dial(
        &mut self,
        token: Token,
        mut socket: Option<DetachedSocket>,
        sockets: &SocketRegistry,
        handle_event: impl FnMut(&HostId, ForwardingEvent),
    ) {
        self.retain_links(handle_event, |_, link, _| {
            link.token != token || link.finish_connecting(socket.take(), sockets)
        });
    }

    pub fn record_readiness(&mut self, event: &Event) {
        let link = self.links.values_mut().find(|link| link.token == event.token());
        if let Some(socket) = link.and_then(OutboundLink::get_socket_mut) {
            socket.record_readiness(event);
        }
    }

    pub fn has_input(&self) -> bool {
        self.links.values().filter_map(OutboundLink::get_socket).any(|socket| socket.is_readable)
    }

    pub fn read_responses(&mut self, read_buffer: &mut [u8], handle_event: impl FnMut(&HostId, ForwardingEvent)) {
        self.retain_links(handle_event, |destination, link, handle_event| {
            let Some(socket) = link.get_socket_mut() else { return true };
            socket.read_frames(read_buffer, |response| handle_event(destination, ForwardingEvent::Response(response)))
        });
    }

    pub fn flush(&mut self, handle_event: impl FnMut(&HostId, ForwardingEvent)) {
        self.retain_links(handle_event, |_, link, _| link.flush());
    }

    pub fn close_links(&mut self, destinations: &[HostId], handle_event: impl FnMut(&HostId, ForwardingEvent)) {
        self.retain_links(handle_event, |destination, _, _| !destinations.contains(destination));
    }

    /// Reports [`ForwardingEvent::Closed`] for every link that `update_link` returns false for.
    fn retain_links<H: FnMut(&HostId, ForwardingEvent)>(
        &mut self,
        mut handle_event: H,
        mut update_link: impl FnMut(&HostId, &mut OutboundLink, &mut H) -> bool,
    ) {
        self.links.retain(|destination, link| {
            let is_open = update_link(destination, link, &mut handle_event);
            if !is_open {
                handle_event(destination, ForwardingEvent::Closed { was_connected: link.get_socket().is_some() });
            }
            is_open
        });
    }
}

impl InboundForwardingLinks {
    pub fn add_link(&mut self, socket: DetachedSocket, sockets: &mut SocketRegistry) {
        let token = sockets.allocate_token();
        if let Ok(socket) = sockets.register_socket(socket, token) {
            self.sockets.insert(token, socket);
        }
    }

    pub fn record_readiness(&mut self, event: &Event) {
        if let Some(socket) = self.sockets.get_mut(&event.token()) {
            socket.record_readiness(event);
        }
    }

    pub fn has_input(&self) -> bool {
        self.sockets.values().any(|socket| socket.is_readable)
    }

    /// Omits the requests of a sender that has closed its link, because its clients may already have retried them.
    pub fn read_requests(
        &mut self,
        read_buffer: &mut [u8],
        handle_closed_link: impl FnMut(Token),
    ) -> Vec<(Token, ForwardRequest)> {
        let mut requests = Vec::new();
        self.retain_links(handle_closed_link, |token, socket| {
            socket.read_frames(read_buffer, |request| requests.push((token, request)))
        });
        requests.retain(|(token, _)| self.sockets.get(token).is_some_and(|socket| !socket.is_peer_closed));
        requests
    }

    pub fn send_response(&mut self, link: Token, response: &ForwardResponse) {
        if let Some(socket) = self.sockets.get_mut(&link) {
            frame::encode(response, &mut socket.output);
        }
    }

    pub fn flush(&mut self, handle_closed_link: impl FnMut(Token)) {
        self.retain_links(handle_closed_link, |_, socket| socket.flush().is_ok());
    }

    fn retain_links(
        &mut self,
        mut handle_closed_link: impl FnMut(Token),
        mut update_link: impl FnMut(Token, &mut BufferedSocket) -> bool,
    ) {
        for (token, _) in self.sockets.extract_if(|token, socket| !update_link(*token, socket)) {
            handle_closed_link(token);
        }
    }
}
