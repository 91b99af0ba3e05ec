//! Replies to clients, and their RESP2 and RESP3 encodings.

use std::borrow::Cow;

use bytes::{BufMut, Bytes, BytesMut};
use drystone_protocol::topology::HostInfo;
use serde::{Deserialize, Serialize};

const MAX_QUOTED_ARGUMENT_BYTES: usize = 128;

/// The RESP version of a connection, which `HELLO` selects.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Protocol {
    #[default]
    Resp2 = 2,
    Resp3 = 3,
}

/// A reply to a client. It is encoded in the RESP version of the client's connection.
// Forwarded replies are serialized by variant index, so the order of the variants is part of the wire format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Status(Cow<'static, str>),
    /// The message starts with an uppercase error code, such as `ERR`.
    Error(Cow<'static, str>),
    Integer(i64),
    Bulk(Bytes),
    Null,
    Array(Vec<Reply>),
    /// A flat array in RESP2, and a map in RESP3.
    Map(Vec<(Reply, Reply)>),
    /// A flat array in RESP2, and an array of two-element arrays in RESP3.
    Pairs(Vec<(Reply, Reply)>),
    NullArray,
}

impl Reply {
    pub const OK: Self = Self::status("OK");

    pub const fn status(text: &'static str) -> Self {
        Self::Status(Cow::Borrowed(text))
    }

    pub fn error(message: impl Into<Cow<'static, str>>) -> Self {
        Self::Error(message.into())
    }

    /// Builds the `MOVED` error that redirects requests for `slot` to `host`.
    pub fn moved(slot: u16, host: &HostInfo) -> Self {
        let (ip, port) = host.get_client_endpoint();
        Self::error(format!("MOVED {slot} {ip}:{port}"))
    }

    /// Builds a bulk string.
    pub fn from_text(text: impl Into<String>) -> Self {
        Self::Bulk(text.into().into())
    }

    /// Builds a map whose keys are the field names.
    pub fn from_fields(fields: impl IntoIterator<Item = (&'static str, Self)>) -> Self {
        Self::Map(fields.into_iter().map(|(name, value)| (Self::from_text(name), value)).collect())
    }

    /// Returns the elements of a two-element array, or two nulls for any other reply.
    pub fn into_pair(self) -> [Self; 2] {
        let elements = if let Self::Array(elements) = self { elements } else { Vec::new() };
        elements.try_into().unwrap_or([Self::Null, Self::Null])
    }

    /// Returns the approximate heap size of the reply in bytes.
    pub fn estimate_size(&self) -> usize {
        match self {
            Self::Bulk(bytes) => bytes.len(),
            Self::Array(elements) => elements.iter().map(|element| size_of::<Self>() + element.estimate_size()).sum(),
            Self::Map(pairs) | Self::Pairs(pairs) => pairs
                .iter()
                .map(|(key, value)| size_of::<(Self, Self)>() + key.estimate_size() + value.estimate_size())
                .sum(),
            Self::Status(_) | Self::Error(_) | Self::Integer(_) | Self::Null | Self::NullArray => 0,
        }
    }

    pub fn encode(&self, protocol: Protocol, output: &mut BytesMut) {
        let mut digits = itoa::Buffer::new();
        match self {
            Self::Status(text) => write_line(b'+', text, output),
            // An error can quote client input. A line break in it would be parsed as the start of another reply.
            Self::Error(message) => write_line(b'-', &message.replace(['\r', '\n'], " "), output),
            Self::Integer(value) => write_line(b':', digits.format(*value), output),
            Self::Bulk(bytes) => {
                write_line(b'$', digits.format(bytes.len()), output);
                output.put_slice(bytes);
                output.put_slice(b"\r\n");
            }
            Self::Null | Self::NullArray if protocol == Protocol::Resp3 => write_line(b'_', "", output),
            Self::Null => write_line(b'$', "-1", output),
            Self::NullArray => write_line(b'*', "-1", output),
            Self::Array(elements) => {
                write_line(b'*', digits.format(elements.len()), output);
                for element in elements {
                    element.encode(protocol, output);
                }
            }
            Self::Pairs(pairs) if protocol == Protocol::Resp3 => {
                write_line(b'*', digits.format(pairs.len()), output);
                for (key, value) in pairs {
                    write_line(b'*', "2", output);
                    key.encode(protocol, output);
                    value.encode(protocol, output);
                }
            }
            Self::Map(pairs) | Self::Pairs(pairs) => {
                match protocol {
                    Protocol::Resp2 => write_line(b'*', digits.format(pairs.len() * 2), output),
                    Protocol::Resp3 => write_line(b'%', digits.format(pairs.len()), output),
                }
                for (key, value) in pairs {
                    key.encode(protocol, output);
                    value.encode(protocol, output);
                }
            }
        }
    }
}

impl From<Option<Bytes>> for Reply {
    fn from(bytes: Option<Bytes>) -> Self {
        bytes.map_or(Self::Null, Self::Bulk)
    }
}

impl From<bool> for Reply {
    fn from(value: bool) -> Self {
        Self::Integer(value.into())
    }
}

impl From<usize> for Reply {
    fn from(count: usize) -> Self {
        Self::Integer(count as i64)
    }
}

impl FromIterator<Self> for Reply {
    fn from_iter<I: IntoIterator<Item = Self>>(elements: I) -> Self {
        Self::Array(elements.into_iter().collect())
    }
}

/// Returns the first `MAX_QUOTED_ARGUMENT_BYTES` of a client's argument as text, for quoting in an error reply.
pub fn truncate_for_error(argument: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(&argument[..argument.len().min(MAX_QUOTED_ARGUMENT_BYTES)])
}

fn write_line(type_byte: u8, text: &str, output: &mut BytesMut) {
    output.put_u8(type_byte);
    output.put_slice(text.as_bytes());
    output.put_slice(b"\r\n");
}
