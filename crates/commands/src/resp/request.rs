//! Parses requests incrementally, in bounded memory and without recursion.

use bytes::{Buf, Bytes, BytesMut};
use smallvec::SmallVec;

use super::inline;
use crate::limits;

/// Redis's limit for a bulk string. An oversized argument up to this length is skipped. A longer one is treated as a
/// protocol error.
const MAX_BULK_LENGTH: usize = 512 << 20;
/// The maximum length of a `*count` or `$length` line, including CRLF.
const MAX_HEADER_BYTES: usize = 32;
/// An import sends a value of the maximum size together with its key in one argument.
const MAX_ARGUMENT_BYTES: usize = limits::MAX_VALUE_BYTES + 4 * limits::MAX_KEY_BYTES;

/// The command name, followed by its arguments.
pub type Arguments = SmallVec<Bytes, 3>;

#[derive(Debug, PartialEq)]
pub enum ParseOutcome {
    Request(Arguments),
    /// The error reply for a request that exceeds a size limit. The parser skips the rest of the request, so the
    /// connection remains usable.
    TooLarge(String),
    /// A protocol error. The start of the next request is unknown, so the connection must be closed.
    Malformed(&'static str),
}

/// The parsing state of a connection's current request.
#[derive(Default)]
pub struct RequestParser {
    arguments: Arguments,
    remaining_argument_count: usize,
    /// The sum of the argument lengths that the request has declared so far.
    request_bytes: usize,
    /// The unread length of the current argument, once its header has been parsed.
    bulk_length: Option<usize>,
    /// The request was reported as too large, so its remaining arguments are discarded.
    is_skipping: bool,
}

impl RequestParser {
    /// Consumes bytes from the front of `input`. Returns `None` if more input is needed.
    pub fn parse_next(&mut self, input: &mut BytesMut, is_authenticated: bool) -> Option<ParseOutcome> {
        self.try_parse_next(input, is_authenticated).unwrap_or_else(|reason| Some(ParseOutcome::Malformed(reason)))
    }

    fn try_parse_next(
        &mut self,
        input: &mut BytesMut,
        is_authenticated: bool,
    ) -> Result<Option<ParseOutcome>, &'static str> {
        while !input.is_empty() {
            if let Some(length) = self.bulk_length {
                // The data of an argument, followed by CRLF.
                if self.is_skipping && length > 0 {
                    let skipped_bytes = length.min(input.len());
                    input.advance(skipped_bytes);
                    self.bulk_length = Some(length - skipped_bytes);
                    continue;
                }

                match input.get(length..length + 2) {
                    None => return Ok(None),
                    Some(b"\r\n") => {}
                    Some(_) => return Err("an argument is longer than its stated length"),
                }
                if !self.is_skipping {
                    self.arguments.push(input.split_to(length).freeze());
                }
                input.advance(2);
                self.bulk_length = None;
                self.remaining_argument_count -= 1;

                if self.remaining_argument_count == 0 {
                    if !self.is_skipping {
                        return Ok(Some(ParseOutcome::Request(std::mem::take(&mut self.arguments))));
                    }
                    self.is_skipping = false;
                }
            } else if self.remaining_argument_count > 0 {
                // The `$length` header of an argument.
                if input[0] != b'$' {
                    return Err("expected '$'");
                }
                let Some(length) = parse_header(input, "invalid bulk length")? else { return Ok(None) };
                let length = match usize::try_from(length) {
                    Ok(length) if length <= MAX_BULK_LENGTH => length,
                    _ => return Err("invalid bulk length"),
                };
                self.bulk_length = Some(length);
                self.request_bytes += length;

                if !is_authenticated && self.request_bytes > limits::MAX_UNAUTHENTICATED_REQUEST_BYTES {
                    return Err("unauthenticated bulk length");
                }
                if !self.is_skipping
                    && let Err(message) = self.check_size_limits(length)
                {
                    self.is_skipping = true;
                    self.arguments = Arguments::new();
                    return Ok(Some(ParseOutcome::TooLarge(message)));
                }
            } else if input[0] == b'*' {
                // The `*count` header of a request.
                let Some(count) = parse_header(input, "invalid multibulk length")? else { return Ok(None) };
                self.remaining_argument_count = usize::try_from(count).unwrap_or(0);
                self.request_bytes = 0;

                if !is_authenticated && self.remaining_argument_count > limits::MAX_UNAUTHENTICATED_ARGUMENT_COUNT {
                    return Err("unauthenticated multibulk length");
                }
                if self.remaining_argument_count > limits::MAX_ARGUMENT_COUNT {
                    return Err("invalid multibulk length");
                }
            } else {
                let Some(arguments) = parse_inline_command(input)? else { return Ok(None) };
                if !arguments.is_empty() {
                    return Ok(Some(ParseOutcome::Request(arguments)));
                }
            }
        }
        Ok(None)
    }

    /// Fails with the error reply if an argument of `argument_bytes`, or the request so far, is too large.
    fn check_size_limits(&self, argument_bytes: usize) -> Result<(), String> {
        if argument_bytes > MAX_ARGUMENT_BYTES {
            return Err(format!("ERR value too large: the limit is {} MiB", limits::MAX_VALUE_BYTES >> 20));
        }
        if self.request_bytes > limits::MAX_REQUEST_BYTES {
            return Err(format!("ERR request too large: the limit is {} MiB", limits::MAX_REQUEST_BYTES >> 20));
        }
        Ok(())
    }
}

/// Consumes one line and splits it into arguments. Returns `None` if the line is incomplete.
fn parse_inline_command(input: &mut BytesMut) -> Result<Option<Arguments>, &'static str> {
    let Some(newline_index) = memchr::memchr(b'\n', &input[..input.len().min(limits::MAX_INLINE_BYTES)]) else {
        return if input.len() < limits::MAX_INLINE_BYTES { Ok(None) } else { Err("too big inline request") };
    };
    let line = input.split_to(newline_index + 1);
    let arguments = inline::split_arguments(&line).ok_or("unbalanced quotes in request")?;

    // A web page can make a browser send an HTTP request to this port, with commands in its body or as its method.
    if matches!(&arguments[..], [_, _, version] if version.starts_with(b"HTTP/")) {
        return Err("this is a Redis port, not an HTTP one");
    }
    Ok(Some(arguments))
}

/// Consumes a header line such as `$5` and returns its number, or `None` if the line is incomplete.
fn parse_header(input: &mut BytesMut, error_message: &'static str) -> Result<Option<i64>, &'static str> {
    let Some(newline_index) = input.iter().take(MAX_HEADER_BYTES).position(|&byte| byte == b'\n') else {
        return if input.len() < MAX_HEADER_BYTES { Ok(None) } else { Err(error_message) };
    };
    let number = input[1..newline_index].strip_suffix(b"\r").and_then(parse_integer).ok_or(error_message)?;
    input.advance(newline_index + 1);
    Ok(Some(number))
}

/// Parses an integer by Redis's rules, which reject a plus sign, leading zeros and whitespace.
pub fn parse_integer(text: &[u8]) -> Option<i64> {
    let is_canonical = matches!(text, [b'0'] | [b'1'..=b'9', ..] | [b'-', b'1'..=b'9', ..]);
    if !is_canonical {
        return None;
    }
    str::from_utf8(text).ok()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Reply;
    use crate::resp::Protocol;

    /// Passes `bytes` to a parser in chunks of `chunk_size`, and stops after the first malformed request.
    fn parse_in_chunks(bytes: &[u8], chunk_size: usize) -> Vec<ParseOutcome> {
        let mut parser = RequestParser::default();
        let mut input = BytesMut::new();
        let mut outcomes = Vec::new();
        for chunk in bytes.chunks(chunk_size) {
            input.extend_from_slice(chunk);
            while let Some(outcome) = parser.parse_next(&mut input, true) {
                outcomes.push(outcome);
                if let Some(ParseOutcome::Malformed(_)) = outcomes.last() {
                    return outcomes;
                }
            }
        }
        outcomes
    }

    fn build_request(arguments: &[impl AsRef<[u8]>]) -> ParseOutcome {
        ParseOutcome::Request(arguments.iter().map(|argument| Bytes::copy_from_slice(argument.as_ref())).collect())
    }

    fn encode_request(arguments: &[Vec<u8>]) -> BytesMut {
        let array: Reply = arguments.iter().map(|argument| Reply::Bulk(argument.clone().into())).collect();
        let mut output = BytesMut::new();
        array.encode(Protocol::Resp2, &mut output);
        output
    }

    proptest! {
        #[test]
        fn requests_parse_with_any_chunk_size(
            requests in prop::collection::vec(prop::collection::vec(any::<Vec<u8>>(), 1..5), 1..5),
            chunk_size in 1..200usize,
        ) {
            let input: Vec<u8> = requests.iter().flat_map(|arguments| encode_request(arguments)).collect();
            let expected_outcomes: Vec<_> = requests.iter().map(|arguments| build_request(arguments)).collect();
            prop_assert_eq!(parse_in_chunks(&input, chunk_size), expected_outcomes);
        }

        #[test]
        fn quoted_inline_arguments_can_contain_any_bytes(arguments in prop::collection::vec(any::<Vec<u8>>(), 4..8)) {
            let line: String = arguments.iter().map(|argument| format!("\"{}\" ", argument.escape_ascii())).collect();
            prop_assert_eq!(parse_in_chunks(format!("{line}\n").as_bytes(), 7), [build_request(&arguments)]);
        }

        #[test]
        fn invalid_input_parses_identically_with_any_chunk_size(text in r#"([*$\-0-3a"'\\ ]|\r\n|\n){0,40}"#) {
            prop_assert_eq!(parse_in_chunks(text.as_bytes(), 1), parse_in_chunks(text.as_bytes(), 1000));
        }
    }

    #[test]
    fn inline_commands_accept_quotes_and_both_line_endings() {
        let outcomes = parse_in_chunks(b"PING\r\n\r\nset 'a b' \"\\x41\\n\" \"\"\nget \"open\n", 7);
        let expected_outcomes = [
            build_request(&["PING"]),
            build_request(&["set", "a b", "A\n", ""]),
            ParseOutcome::Malformed("unbalanced quotes in request"),
        ];
        assert_eq!(outcomes, expected_outcomes);
    }

    #[test]
    fn oversized_value_is_rejected_at_its_header_and_skipped() {
        let mut input = encode_request(&[b"SET".into(), vec![b'\n'; 2 * limits::MAX_VALUE_BYTES], b"NX".into()]);
        assert!(matches!(parse_in_chunks(&input[..30], 30)[..], [ParseOutcome::TooLarge(_)]));

        input.extend_from_slice(b"PING\r\n");
        assert_eq!(parse_in_chunks(&input, 65_536)[1..], [build_request(&["PING"])]);
    }

    #[test]
    fn malformed_frames_are_reported() {
        let frames =
            ["*1\r\n*1\r\n", "*x\r\n", "*99999999\r\n", "*1\r\n$-1\r\n", "*1\r\n$1\r\nabc\r\n", "SET / HTTP/1.1\r\n"];
        for frame in frames {
            assert!(matches!(parse_in_chunks(frame.as_bytes(), 3)[..], [ParseOutcome::Malformed(_)]), "{frame:?}");
        }
    }
}
