//! A TCP connection, with or without TLS.

use std::io;

use tokio::net::TcpStream;
use tokio_rustls::TlsStream;
use tokio_rustls::rustls::Connection;
use tokio_util::either::Either;

/// `Left` is plain TCP, and `Right` is TLS.
pub type Socket = Either<TcpStream, Box<TlsStream<TcpStream>>>;

/// A [`Socket`] that has been deregistered from Tokio, so that an event loop can poll it.
pub struct DetachedSocket {
    pub tcp: std::net::TcpStream,
    pub tls: Option<Box<Connection>>,
}

/// Deregisters `socket` from Tokio, and keeps its TLS session.
pub fn detach_socket(socket: Socket) -> io::Result<DetachedSocket> {
    let (tcp, tls): (TcpStream, Option<Connection>) = match socket {
        Either::Left(tcp) => (tcp, None),
        Either::Right(tls_stream) => match *tls_stream {
            TlsStream::Client(stream) => {
                let (tcp, session) = stream.into_inner();
                (tcp, Some(session.into()))
            }
            TlsStream::Server(stream) => {
                let (tcp, session) = stream.into_inner();
                (tcp, Some(session.into()))
            }
        },
    };
    Ok(DetachedSocket { tcp: tcp.into_std()?, tls: tls.map(Box::new) })
}

pub(crate) fn wrap_tls_stream(stream: impl Into<TlsStream<TcpStream>>) -> Socket {
    Either::Right(Box::new(stream.into()))
}
