//! A non-blocking socket with input and output buffers. The buffers hold plaintext even if the socket uses TLS.

use std::io::{self, BufRead, ErrorKind, Read, Write};
use std::net::Shutdown;

use bytes::{Buf, BytesMut};
use drystone_protocol::frame;
use drystone_security::DetachedSocket;
use drystone_security::rustls::Connection;
use mio::event::Event;
use mio::net::TcpStream;
use mio::{Interest, Registry, Token};
use prost::Message;

use crate::mailbox::WAKER_TOKEN;

/// The most that is read from one socket in one iteration, so that it cannot starve the others.
pub const READ_BUFFER_BYTES: usize = 256 << 10;
/// An empty buffer with more capacity than this is freed.
const MAX_IDLE_BUFFER_BYTES: usize = 1 << 20;

/// Registers sockets with one event loop's poller, under tokens that are never reused.
pub struct SocketRegistry {
    registry: Registry,
    last_token: Token,
}

pub struct BufferedSocket {
    stream: TcpStream,
    tls: Option<Box<Connection>>,
    pub input: BytesMut,
    pub output: BytesMut,
    /// Readiness is edge-triggered, so it is remembered until the socket has been drained.
    pub is_readable: bool,
    /// The peer has closed its side, though its last bytes may still be unread.
    pub is_peer_closed: bool,
    /// All the peer's bytes have been read.
    pub is_at_eof: bool,
}

impl SocketRegistry {
    pub fn new(registry: Registry) -> Self {
        Self { registry, last_token: WAKER_TOKEN }
    }

    pub fn allocate_token(&mut self) -> Token {
        self.last_token.0 += 1;
        self.last_token
    }

    pub fn register_socket(&self, socket: DetachedSocket, token: Token) -> io::Result<BufferedSocket> {
        let mut stream = TcpStream::from_std(socket.tcp);
        self.registry.register(&mut stream, token, Interest::READABLE | Interest::WRITABLE)?;
        let mut buffered_socket = BufferedSocket {
            stream,
            is_readable: socket.tls.is_some(),
            tls: socket.tls,
            input: BytesMut::new(),
            output: BytesMut::new(),
            is_peer_closed: false,
            is_at_eof: false,
        };
        // The TLS handshake may already have read application data.
        buffered_socket.append_input(&[])?;
        Ok(buffered_socket)
    }
}

impl BufferedSocket {
    pub fn record_readiness(&mut self, event: &Event) {
        self.is_peer_closed |= event.is_read_closed() || event.is_error();
        self.is_readable |= event.is_readable() || self.is_peer_closed;
    }

    /// Reads up to `read_buffer.len()` bytes into `self.input`.
    pub fn read_input(&mut self, read_buffer: &mut [u8]) -> io::Result<()> {
        if !self.is_readable {
            return Ok(());
        }
        match self.stream.read(read_buffer) {
            Ok(0) => self.mark_eof(),
            Ok(byte_count) => {
                // A short read has drained the socket, unless its EOF is still to be read.
                self.is_readable = byte_count == read_buffer.len() || self.is_peer_closed;
                free_if_large(&mut self.input);
                self.append_input(&read_buffer[..byte_count])?;
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => self.is_readable = false,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Passes each complete frame to `handle_message`. Returns whether the connection is still open.
    pub fn read_frames<M: Message + Default>(&mut self, read_buffer: &mut [u8], handle_message: impl FnMut(M)) -> bool {
        match self.try_read_frames(read_buffer, handle_message) {
            Ok(()) => !self.is_at_eof,
            Err(error) => {
                tracing::debug!(%error, "a link to another host failed");
                false
            }
        }
    }

    pub fn is_flushed(&self) -> bool {
        self.output.is_empty() && self.tls.as_ref().is_none_or(|tls| !tls.wants_write())
    }

    /// Writes as much of `self.output` as the socket accepts without blocking.
    pub fn flush(&mut self) -> io::Result<()> {
        while !self.is_flushed() {
            match self.write_once() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                result => result?,
            }
        }
        free_if_large(&mut self.output);
        Ok(())
    }

    pub fn shut_down_output(&mut self) -> io::Result<()> {
        if let Some(tls) = &mut self.tls {
            tls.send_close_notify();
        }
        self.flush()?;
        self.stream.shutdown(Shutdown::Write)
    }

    fn try_read_frames<M: Message + Default>(
        &mut self,
        read_buffer: &mut [u8],
        mut handle_message: impl FnMut(M),
    ) -> io::Result<()> {
        self.read_input(read_buffer)?;
        while let Some(message) = frame::decode(&mut self.input)? {
            handle_message(message);
        }
        Ok(())
    }

    fn write_once(&mut self) -> io::Result<()> {
        let Some(tls) = &mut self.tls else {
            let byte_count = self.stream.write(&self.output)?;
            self.output.advance(byte_count);
            return Ok(());
        };
        // rustls accepts only as many bytes as fit in its own buffer.
        let byte_count = tls.writer().write(&self.output)?;
        self.output.advance(byte_count);
        tls.write_tls(&mut self.stream)?;
        Ok(())
    }

    /// `received_bytes` come from the socket, and are decrypted if it uses TLS.
    fn append_input(&mut self, mut received_bytes: &[u8]) -> io::Result<()> {
        let Some(tls) = &mut self.tls else {
            self.input.extend_from_slice(received_bytes);
            return Ok(());
        };
        loop {
            let state = tls.process_new_packets().map_err(io::Error::other)?;
            let mut reader = tls.reader();
            while let Some(plaintext) = reader.fill_buf().ok().filter(|plaintext| !plaintext.is_empty()) {
                let byte_count = plaintext.len();
                self.input.extend_from_slice(plaintext);
                reader.consume(byte_count);
            }
            if state.peer_has_closed() {
                self.mark_eof();
                return Ok(());
            }
            if received_bytes.is_empty() || self.is_at_eof {
                return Ok(());
            }
            tls.read_tls(&mut received_bytes)?;
        }
    }

    fn mark_eof(&mut self) {
        self.is_at_eof = true;
        self.is_readable = false;
    }
}

fn free_if_large(buffer: &mut BytesMut) {
    if buffer.is_empty() && buffer.try_reclaim(MAX_IDLE_BUFFER_BYTES) {
        *buffer = BytesMut::new();
    }
}
