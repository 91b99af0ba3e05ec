//! Parses RESP2 replies, from an agent or from a Redis server that is being imported.

use std::io::{self, ErrorKind};

use bytes::Bytes;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};

/// Bounds the recursion on nested arrays. An agent's deepest reply has five levels.
const MAX_NESTING_DEPTH: u32 = 8;
const RETRYABLE_ERROR_CODES: [&str; 3] = ["CLUSTERDOWN", "NOREPLICAS", "TRYAGAIN"];

/// A RESP2 reply.
#[derive(Clone, Debug, PartialEq)]
pub enum Response {
    Status(String),
    Error(String),
    Integer(i64),
    Bulk(Bytes),
    /// A null bulk string or a null array.
    Null,
    Array(Vec<Response>),
}

impl Response {
    pub(crate) async fn read_from(reader: &mut (impl AsyncBufRead + Unpin)) -> io::Result<Self> {
        Self::read_nested(reader, MAX_NESTING_DEPTH).await
    }

    async fn read_nested(reader: &mut (impl AsyncBufRead + Unpin), remaining_depth: u32) -> io::Result<Self> {
        let build_protocol_error = || io::Error::new(ErrorKind::InvalidData, "not a Redis reply");
        let mut line = String::new();
        reader.read_line(&mut line).await?;
        let header = line.strip_suffix("\r\n").ok_or(ErrorKind::UnexpectedEof)?;
        let (type_prefix, text) = header.split_at_checked(1).ok_or_else(build_protocol_error)?;

        Ok(match (type_prefix, text.parse::<i64>()) {
            ("+", _) => Self::Status(text.to_owned()),
            ("-", _) => Self::Error(text.to_owned()),
            (":", Ok(number)) => Self::Integer(number),
            ("$" | "*", Ok(..0)) => Self::Null,
            ("$", Ok(length)) => {
                // The buffer grows as data arrives, because `length` is untrusted.
                let mut data = Vec::new();
                (&mut *reader).take(length as u64).read_to_end(&mut data).await?;
                // This consumes the trailing CRLF, and fails if the data was truncated.
                reader.read_u16().await?;
                Self::Bulk(data.into())
            }
            ("*", Ok(element_count)) if remaining_depth > 0 => {
                let mut elements = Vec::new();
                for _ in 0..element_count {
                    elements.push(Box::pin(Self::read_nested(reader, remaining_depth - 1)).await?);
                }
                Self::Array(elements)
            }
            _ => return Err(build_protocol_error()),
        })
    }

    /// Returns whether this error means that the command was not executed, and that a retry may succeed.
    pub fn is_retryable(&self) -> bool {
        let Self::Error(message) = self else { return false };
        RETRYABLE_ERROR_CODES.iter().any(|code| message.starts_with(code))
    }

    pub fn as_array(&self) -> Option<&[Self]> {
        if let Self::Array(elements) = self { Some(elements) } else { None }
    }

    /// Returns the text of a status, or of a bulk string that is valid UTF-8.
    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::Status(text) => Some(text),
            Self::Bulk(data) => str::from_utf8(data).ok(),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn parse_response(mut encoding: &[u8]) -> io::Result<Response> {
        tokio::runtime::Builder::new_current_thread().build()?.block_on(Response::read_from(&mut encoding))
    }

    /// Generates a response together with its RESP2 encoding.
    fn generate_response() -> impl Strategy<Value = (Response, Vec<u8>)> {
        let leaf = prop_oneof![
            "[ -~]*".prop_map(|text| (Response::Status(text.clone()), format!("+{text}\r\n").into_bytes())),
            "[ -~]*".prop_map(|text| (Response::Error(text.clone()), format!("-{text}\r\n").into_bytes())),
            any::<i64>().prop_map(|number| (Response::Integer(number), format!(":{number}\r\n").into_bytes())),
            "[$*]-1\r\n".prop_map(|text| (Response::Null, text.into_bytes())),
            any::<Vec<u8>>().prop_map(|data| {
                let encoding = [format!("${}\r\n", data.len()).as_bytes(), &data[..], b"\r\n"].concat();
                (Response::Bulk(data.into()), encoding)
            }),
        ];
        leaf.prop_recursive(5, 20, 4, |element| {
            prop::collection::vec(element, 0..4).prop_map(|pairs| {
                let (elements, encodings): (Vec<Response>, Vec<Vec<u8>>) = pairs.into_iter().unzip();
                let header = format!("*{}\r\n", elements.len()).into_bytes();
                (Response::Array(elements), [header, encodings.concat()].concat())
            })
        })
    }

    proptest! {
        #[test]
        fn complete_responses_parse_and_truncated_responses_fail(
            (expected_response, encoding) in generate_response(),
            truncation_index: prop::sample::Index,
        ) {
            prop_assert_eq!(parse_response(&encoding).unwrap(), expected_response);
            prop_assert!(parse_response(&encoding[..truncation_index.index(encoding.len())]).is_err());
        }
    }

    #[test]
    fn excessive_nesting_and_lengths_without_data_are_errors() {
        for encoding in ["*1\r\n".repeat(100_000), format!("${}\r\n", i64::MAX), format!("*{}\r\n", i64::MAX)] {
            assert!(parse_response(encoding.as_bytes()).is_err());
        }
    }
}
