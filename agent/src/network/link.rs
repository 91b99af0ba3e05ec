//! An outbound connection to another host's event loop, which buffers output while it connects.

use bytes::BytesMut;
use drystone_security::DetachedSocket;
use mio::Token;

use super::buffered_socket::{BufferedSocket, SocketRegistry};

pub(super) struct OutboundLink {
    pub token: Token,
    state: LinkState,
}

enum LinkState {
    Connecting { output: BytesMut },
    Connected(BufferedSocket),
}

impl OutboundLink {
    pub fn new(token: Token) -> Self {
        Self { token, state: LinkState::Connecting { output: BytesMut::new() } }
    }

    /// Returns `None` while the link is connecting.
    pub fn get_socket(&self) -> Option<&BufferedSocket> {
        match &self.state {
            LinkState::Connecting { .. } => None,
            LinkState::Connected(socket) => Some(socket),
        }
    }

    pub fn get_socket_mut(&mut self) -> Option<&mut BufferedSocket> {
        match &mut self.state {
            LinkState::Connecting { .. } => None,
            LinkState::Connected(socket) => Some(socket),
        }
    }

    pub fn get_output_mut(&mut self) -> &mut BytesMut {
        match &mut self.state {
            LinkState::Connecting { output } => output,
            LinkState::Connected(socket) => &mut socket.output,
        }
    }

    /// `socket` is `None` if dialing failed. Returns whether the link is still open.
    pub fn finish_connecting(&mut self, socket: Option<DetachedSocket>, sockets: &SocketRegistry) -> bool {
        let Some(Ok(mut socket)) = socket.map(|socket| sockets.register_socket(socket, self.token)) else {
            return false;
        };
        socket.output = std::mem::take(self.get_output_mut());
        self.state = LinkState::Connected(socket);
        true
    }

    /// Returns whether the link is still open.
    pub fn flush(&mut self) -> bool {
        self.get_socket_mut().is_none_or(|socket| socket.flush().is_ok())
    }
}
