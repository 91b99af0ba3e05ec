//! Parses inline commands: one line of whitespace-separated arguments, as typed into `nc`.

use bytes::Bytes;

use super::Arguments;

/// Returns `None` if a quote is unterminated, or if a byte other than whitespace follows a closing quote.
pub(super) fn split_arguments(mut line: &[u8]) -> Option<Arguments> {
    let mut arguments = Arguments::new();
    loop {
        line = line.trim_ascii_start();
        if line.is_empty() {
            return Some(arguments);
        }

        let mut argument = Vec::new();
        while let Some(&byte) = line.split_off_first().filter(|byte| !byte.is_ascii_whitespace()) {
            if byte == b'"' || byte == b'\'' {
                line = read_quoted_string(line, byte, &mut argument)?;
                if !line.first().is_none_or(u8::is_ascii_whitespace) {
                    return None;
                }
            } else {
                argument.push(byte);
            }
        }
        arguments.push(Bytes::from(argument));
    }
}

/// Unescapes `input` into `argument` up to the closing `quote`, and returns the input after that quote.
fn read_quoted_string<'a>(mut input: &'a [u8], quote: u8, argument: &mut Vec<u8>) -> Option<&'a [u8]> {
    loop {
        let (byte, rest) = match (quote, input) {
            (_, []) => return None,
            (_, [byte, rest @ ..]) if *byte == quote => return Some(rest),
            (b'"', [b'\\', b'x', high, low, rest @ ..]) if let Some(byte) = decode_hex(*high, *low) => (byte, rest),
            (b'"', [b'\\', escape_code, rest @ ..]) => (decode_escape(*escape_code), rest),
            (b'\'', [b'\\', b'\'', rest @ ..]) => (b'\'', rest),
            (_, [byte, rest @ ..]) => (*byte, rest),
        };
        argument.push(byte);
        input = rest;
    }
}

fn decode_hex(high_digit: u8, low_digit: u8) -> Option<u8> {
    let high_nibble = char::from(high_digit).to_digit(16)?;
    let low_nibble = char::from(low_digit).to_digit(16)?;
    Some((high_nibble * 16 + low_nibble) as u8)
}

/// Returns the byte that a backslash followed by `escape_code` represents within double quotes.
fn decode_escape(escape_code: u8) -> u8 {
    match escape_code {
        b'n' => b'\n',
        b'r' => b'\r',
        b't' => b'\t',
        b'b' => 0x08,
        b'a' => 0x07,
        literal => literal,
    }
}
