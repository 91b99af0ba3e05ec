//! Validates the quoting of CSV input as it is read. The `csv` crate accepts an unbalanced quote, and would parse all
//! following rows as one cell.

use std::cell::Cell;
use std::io::{self, Read};

use super::text;

const MAX_ROW_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy, PartialEq)]
enum QuoteState {
    StartOfCell,
    Unquoted,
    Quoted,
    /// After a quote in a quoted cell. That quote closes the cell, unless a second quote follows as an escape.
    AfterQuote,
}

/// A reader that passes its input through, and fails on invalid quoting or on a row above `MAX_ROW_BYTES`.
pub struct QuoteValidator<'a, R> {
    reader: R,
    /// `None` if quoting is disabled.
    delimiter: Option<u8>,
    /// The byte that increments `line_number`.
    line_terminator: u8,
    state: QuoteState,
    line_number: u64,
    opening_quote_line: u64,
    /// The bytes read since the last complete row, at which the caller resets it. Limiting it keeps an unbalanced
    /// quote from exhausting memory.
    row_bytes: &'a Cell<u64>,
}

impl<'a, R> QuoteValidator<'a, R> {
    pub fn new(
        reader: R,
        delimiter: Option<u8>,
        line_terminator: u8,
        first_line_number: u64,
        row_bytes: &'a Cell<u64>,
    ) -> Self {
        Self {
            reader,
            delimiter,
            line_terminator,
            state: QuoteState::StartOfCell,
            line_number: first_line_number,
            opening_quote_line: first_line_number,
            row_bytes,
        }
    }

    fn build_quote_error(&self, reason: &str) -> io::Error {
        io::Error::other(format!(
            "line {}: {reason}. If quotes are literal characters in this file, pass --no-quotes",
            self.opening_quote_line
        ))
    }
}

impl<R: Read> Read for QuoteValidator<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let byte_count = self.reader.read(buffer)?;
        self.row_bytes.set(self.row_bytes.get() + byte_count as u64);
        let is_row_too_long = self.row_bytes.get() > MAX_ROW_BYTES;
        if self.state == QuoteState::Quoted && (byte_count == 0 || is_row_too_long) {
            return Err(self.build_quote_error("a quote is not closed"));
        }
        if is_row_too_long {
            let size_error = text::build_row_size_error(MAX_ROW_BYTES);
            return Err(io::Error::other(format!("line {}: {size_error}", self.line_number)));
        }

        // Fast path: if the chunk has no quote, only its last byte determines the next state.
        let mut bytes = &buffer[..byte_count];
        if self.state != QuoteState::AfterQuote && byte_count > 1 && memchr::memchr(b'"', bytes).is_none() {
            self.line_number += memchr::memchr_iter(self.line_terminator, &bytes[..byte_count - 1]).count() as u64;
            bytes = &bytes[byte_count - 1..];
        }

        for &byte in bytes {
            self.line_number += u64::from(byte == self.line_terminator);
            self.state = match (self.state, byte) {
                (QuoteState::Quoted, b'"') => QuoteState::AfterQuote,
                (QuoteState::Quoted, _) | (QuoteState::AfterQuote, b'"') => QuoteState::Quoted,
                (QuoteState::StartOfCell, b'"') if self.delimiter.is_some() => {
                    self.opening_quote_line = self.line_number;
                    QuoteState::Quoted
                }
                _ if Some(byte) == self.delimiter || byte == b'\n' || byte == b'\r' => QuoteState::StartOfCell,
                (QuoteState::AfterQuote, _) => {
                    return Err(self.build_quote_error("a quote is not closed, or text follows the closing quote"));
                }
                _ => QuoteState::Unquoted,
            };
        }
        Ok(byte_count)
    }
}
