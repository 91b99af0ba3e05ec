//! Reads CSV with a header row. Cells are stored as text, without type conversion.

use std::cell::Cell;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use csv::{ByteRecord, ReaderBuilder};
use drystone_protocol::bulk::Record;

use super::quotes::QuoteValidator;
use super::text::{self, BUFFER_BYTES, INVALID_UTF8_MESSAGE};
use super::{RecordSink, SourceOptions, encode_json_object};

/// If the first row is not a valid header, this many lines are searched for one, in order to suggest `--skip-lines`.
const MAX_HEADER_SEARCH_LINES: usize = 30;

struct CsvHeader {
    column_names: Vec<String>,
    key_index: usize,
    value_index: Option<usize>,
    /// Set if every delimiter in the header is followed by a space. The cells of every row are then trimmed.
    is_padded: bool,
}

pub fn read_records(path: &Path, options: &SourceOptions, sink: RecordSink<'_>) -> Result<()> {
    let mut file = text::open(path, options.skip_lines)?;
    let mut first_chunk = Vec::new();
    (&mut file).take(BUFFER_BYTES as u64).read_to_end(&mut first_chunk)?;

    // A first line such as `sep=;` declares the delimiter. Excel reads this convention, and some programs write it.
    let (declared_delimiter, first_chunk) = match &first_chunk[..] {
        [b's', b'e', b'p', b'=', delimiter, rest @ ..] if matches!(rest, [b'\r' | b'\n', ..]) => {
            (Some(*delimiter), rest)
        }
        first_chunk => (None, first_chunk),
    };
    let delimiter = options.delimiter.or(declared_delimiter).unwrap_or_else(|| detect_delimiter(first_chunk, options));
    let line_ending = detect_line_ending(first_chunk);

    let row_bytes = Cell::new(0);
    let is_quoting_enabled = !options.no_quotes;
    let validated_input = QuoteValidator::new(
        first_chunk.chain(file).chain(line_ending),
        is_quoting_enabled.then_some(delimiter),
        line_ending[line_ending.len() - 1],
        options.skip_lines + 1,
        &row_bytes,
    );
    let mut reader = create_reader_builder(delimiter).quoting(is_quoting_enabled).from_reader(validated_input);

    let mut row = ByteRecord::new();
    let mut header: Option<CsvHeader> = None;
    let mut line_number = options.skip_lines;
    while reader.read_byte_record(&mut row)? {
        row_bytes.set(0);

        // The parser's line number counts the LFs that it has consumed. That includes a row's terminating LF, but not
        // the LF of a terminating CRLF. Subtracting the LFs inside quoted cells gives the row's first line.
        let embedded_newline_count = memchr::memchr_iter(b'\n', row.as_slice()).count() as u64;
        let parser_line_number = options.skip_lines + reader.position().line() - embedded_newline_count;
        line_number = match line_ending {
            b"\r\n" => parser_line_number,
            b"\r" => line_number + 1,
            _ => (parser_line_number - 1).max(1),
        };
        if row.as_slice().trim_ascii().is_empty() {
            continue;
        }

        let cells = row
            .iter()
            .map(str::from_utf8)
            .collect::<Result<Vec<_>, _>>()
            .map_err(|_| anyhow!("line {line_number}: {INVALID_UTF8_MESSAGE}"))?;
        match &header {
            None => {
                let parse_result = CsvHeader::parse(&cells, options)
                    .map_err(|error| anyhow!("{error}{}", build_skip_lines_hint(first_chunk, options)));
                header = Some(parse_result.with_context(|| format!("line {line_number}"))?);
            }
            Some(header) => {
                if let Some(record) = header.build_record(cells).with_context(|| format!("line {line_number}"))? {
                    sink(line_number, record)?;
                }
            }
        }
    }
    ensure!(header.is_some(), "the file is empty; expected a header row");
    Ok(())
}

impl CsvHeader {
    fn parse(cells: &[&str], options: &SourceOptions) -> Result<Self> {
        let mut column_names: Vec<String> = cells.iter().map(|name| name.trim().to_owned()).collect();
        while column_names.last().is_some_and(String::is_empty) {
            column_names.pop();
        }
        let (key_index, value_index) = options.find_column_indexes(&column_names)?;

        // A duplicate name is an error only if that column is used. Without a value column, every column is used.
        let is_used = |name: &String| {
            value_index.is_none_or(|value_index| *name == column_names[key_index] || *name == column_names[value_index])
        };
        let mut sorted_names: Vec<&String> = column_names.iter().collect();
        sorted_names.sort();
        if let Some(pair) = sorted_names.windows(2).find(|pair| pair[0] == pair[1] && is_used(pair[0])) {
            bail!("two columns are named {:?}", pair[0]);
        }

        let is_padded = column_names.len() > 1 && cells[1..column_names.len()].iter().all(|name| name.starts_with(' '));
        Ok(Self { column_names, key_index, value_index, is_padded })
    }

    /// Returns `None` for a row that repeats the header, as in concatenated files.
    fn build_record(&self, mut cells: Vec<&str>) -> Result<Option<Record>> {
        if self.is_padded {
            ensure!(
                cells.iter().all(|cell| !cell.starts_with(" \"")),
                "a quote after a space does not start a quoted cell; remove the spaces after the delimiters"
            );
            for cell in &mut cells {
                *cell = cell.trim();
            }
        }

        let column_count = self.column_names.len();
        let has_expected_cell_count =
            cells.len() >= column_count && cells[column_count..].iter().all(|cell| cell.trim().is_empty());
        ensure!(has_expected_cell_count, "the row has {} cells, but the header has {column_count}", cells.len());

        let is_repeated_header = column_count > 1
            && cells
                .iter()
                .zip(&self.column_names)
                .all(|(cell, name)| cell.trim_start_matches('\u{feff}').trim() == name);
        if is_repeated_header {
            return Ok(None);
        }

        let key = cells[self.key_index];
        ensure!(!key.trim().is_empty(), "key column {:?} is empty", self.column_names[self.key_index]);
        let value: Vec<u8> = match self.value_index {
            Some(value_index) => cells[value_index].into(),
            None => encode_json_object(self.column_names.iter().map(String::as_str).zip(&cells))?,
        };
        Ok(Some(Record::new_string(key.to_owned(), value)))
    }
}

fn create_reader_builder(delimiter: u8) -> ReaderBuilder {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true).buffer_capacity(BUFFER_BYTES);
    builder
}

/// Returns the first line ending in `sample`, or LF if it has none.
fn detect_line_ending(sample: &[u8]) -> &'static [u8] {
    let first_ending_index = sample.iter().position(|byte| b"\r\n".contains(byte));
    match first_ending_index.map(|index| &sample[index..]) {
        Some([b'\r', b'\n', ..]) => b"\r\n",
        Some([b'\r', ..]) => b"\r",
        _ => b"\n",
    }
}

/// Prefers a delimiter that splits the first row of `sample` into a header with the requested columns, and then the
/// delimiter that yields the most columns. Remaining ties go to comma, semicolon, tab and pipe, in that order.
fn detect_delimiter(sample: &[u8], options: &SourceOptions) -> u8 {
    let score_delimiter = |delimiter: &u8| {
        let mut rows = create_reader_builder(*delimiter).from_reader(sample).into_records().map_while(Result::ok);
        let first_row = rows.find(|row| !row.as_slice().trim().is_empty()).unwrap_or_default();
        let is_valid_header = CsvHeader::parse(&first_row.iter().collect::<Vec<_>>(), options).is_ok();
        (is_valid_header, first_row.len())
    };
    (*b"|\t;,").into_iter().max_by_key(score_delimiter).unwrap_or(b',')
}

/// Returns an error suffix that suggests `--skip-lines` if a later line of `sample` is a valid header, and otherwise
/// an empty string.
fn build_skip_lines_hint(sample: &[u8], options: &SourceOptions) -> String {
    let is_valid_header = |line: &[u8]| {
        let row = create_reader_builder(detect_delimiter(line, options)).from_reader(line).into_records().next();
        row.and_then(Result::ok).is_some_and(|row| CsvHeader::parse(&row.iter().collect::<Vec<_>>(), options).is_ok())
    };
    match sample.split(|byte| *byte == b'\n').take(MAX_HEADER_SEARCH_LINES).position(is_valid_header) {
        None | Some(0) => String::new(),
        Some(header_index) => {
            let skip_lines = header_index as u64 + options.skip_lines;
            format!(". Line {} looks like the header; pass --skip-lines {skip_lines}", skip_lines + 1)
        }
    }
}
