//! Message framing and TCP socket setup. A frame is a big-endian `u32` length followed by one protobuf message.

use std::io::{self, ErrorKind};
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use prost::Message;
use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::WIRE_VERSION;

const HEADER_BYTES: usize = 4;
/// Large enough for a log entry that contains the largest request.
const MAX_FRAME_BYTES: usize = 128 << 20;
/// The TCP user timeout and keepalive interval of connections within the cluster. After a network fault, reconnecting
/// is faster than waiting for TCP's retransmission backoff.
const TCP_TIMEOUT: Duration = Duration::from_secs(5);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(20);

/// Appends `message` to `buffer` as one frame.
pub fn encode(message: &impl Message, buffer: &mut BytesMut) {
    let length = message.encoded_len();
    buffer.reserve(HEADER_BYTES + length);
    buffer.put_u32(length as u32);
    message.encode_raw(buffer);
}

/// Removes and decodes the first frame in `input`. Returns `None` if that frame is incomplete.
pub fn decode<M: Message + Default>(input: &mut BytesMut) -> io::Result<Option<M>> {
    let Some(header) = input.first_chunk::<HEADER_BYTES>() else { return Ok(None) };
    let length = validate_frame_length(u32::from_be_bytes(*header))?;
    if input.len() < HEADER_BYTES + length {
        return Ok(None);
    }
    input.advance(HEADER_BYTES);
    Ok(Some(M::decode(input.split_to(length).freeze())?))
}

/// Reads one frame and no bytes beyond it, so `stream` can be passed to another reader afterwards. Not cancel-safe.
pub async fn read<M: Message + Default>(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<M> {
    let length = validate_frame_length(stream.read_u32().await?)?;
    let mut body = Vec::new();
    if stream.take(length as u64).read_to_end(&mut body).await? < length {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    Ok(M::decode(Bytes::from(body))?)
}

pub async fn write(stream: &mut (impl AsyncWrite + Unpin), message: &impl Message) -> io::Result<()> {
    let mut buffer = BytesMut::new();
    encode(message, &mut buffer);
    stream.write_all(&buffer).await?;
    stream.flush().await
}

pub async fn connect(address: &str) -> io::Result<TcpStream> {
    let stream = tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await??;
    configure_cluster_socket(&stream)?;
    Ok(stream)
}

/// Accepts the next connection. Retries on errors, so that file descriptor exhaustion or an aborted connection does
/// not stop the listener.
pub async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => return stream,
            Err(_) => tokio::time::sleep(ACCEPT_RETRY_DELAY).await,
        }
    }
}

/// Accepts a `peer_version` within 1 of [`WIRE_VERSION`], so that a cluster can be upgraded one host at a time.
pub fn check_version(peer_version: u32) -> io::Result<()> {
    if peer_version.abs_diff(WIRE_VERSION) <= 1 {
        return Ok(());
    }
    let reason = format!(
        "wire version {peer_version} is incompatible with local version {WIRE_VERSION}: upgrade one version at a time"
    );
    Err(io::Error::new(ErrorKind::InvalidData, reason))
}

/// Sets `TCP_NODELAY`, and enables keepalive probes after the connection has been idle for `interval`.
pub fn enable_keepalive(stream: &TcpStream, interval: Duration) -> io::Result<()> {
    stream.set_nodelay(true)?;
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, interval)?;
    Ok(sockopt::set_tcp_keepintvl(stream, interval)?)
}

/// Sets the socket options for a connection between members of the cluster.
pub fn configure_cluster_socket(stream: &TcpStream) -> io::Result<()> {
    enable_keepalive(stream, TCP_TIMEOUT)?;
    Ok(sockopt::set_tcp_user_timeout(stream, TCP_TIMEOUT.as_millis() as u32)?)
}

fn validate_frame_length(length: u32) -> io::Result<usize> {
    match length as usize {
        length @ ..=MAX_FRAME_BYTES => Ok(length),
        _ => Err(io::Error::new(ErrorKind::InvalidData, "not a Drystone frame: is this the right port?")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::HostId;

    #[test]
    fn frame_decodes_only_when_complete() {
        let mut buffer = BytesMut::new();
        encode(&HostId::from("i-1"), &mut buffer);
        let last_byte = buffer.split_off(buffer.len() - 1);
        assert_eq!(decode::<HostId>(&mut buffer).unwrap(), None);
        buffer.unsplit(last_byte);
        assert_eq!(decode(&mut buffer).unwrap(), Some(HostId::from("i-1")));
        assert!(buffer.is_empty());
    }

    #[test]
    fn other_protocol_is_rejected_from_header() {
        assert!(decode::<HostId>(&mut BytesMut::from("GET / HTTP/1.1")).is_err());
    }
}
