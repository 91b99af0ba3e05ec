//! Opens text files, which are UTF-8, or UTF-16 with a byte-order mark, and may be compressed with gzip.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

pub const BUFFER_BYTES: usize = 256 << 10;
pub const INVALID_UTF8_MESSAGE: &str = "the text is not UTF-8; save the file as UTF-8";

/// Returns a reader of the file as UTF-8, positioned after the first `skip_lines` lines.
pub fn open(path: &Path, skip_lines: u64) -> Result<impl BufRead + use<>> {
    let file = File::open(path)?;
    let is_gzip = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gz"));
    let byte_reader: Box<dyn Read> = if is_gzip { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
    let decoder = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(byte_reader);

    let mut reader = BufReader::with_capacity(BUFFER_BYTES, decoder);
    for _ in 0..skip_lines {
        ensure!(reader.skip_until(b'\n')? > 0, "the file has fewer lines than --skip-lines {skip_lines}");
    }

    // A NUL in the first four bytes indicates UTF-16 or UTF-32 without a byte-order mark, or binary data.
    let has_leading_nul = reader.fill_buf()?.iter().take(4).any(|byte| *byte == 0);
    ensure!(!has_leading_nul, "line {}: {INVALID_UTF8_MESSAGE}", skip_lines + 1);
    Ok(reader)
}

pub fn build_row_size_error(max_bytes: u64) -> io::Error {
    io::Error::other(format!("the row exceeds the limit of {} MiB", max_bytes >> 20))
}
