//! Reads JSON Lines, which has one object per line. Numbers are copied as text, so they keep their precision.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::{BufRead, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use drystone_protocol::bulk::Record;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::text::{self, INVALID_UTF8_MESSAGE};
use super::{RecordSink, SourceOptions};
use crate::export_format;

/// Larger than `MAX_ROW_BYTES`, because an export has a whole hash on one line.
const MAX_EXPORT_LINE_BYTES: u64 = 1 << 30;
const MAX_ROW_BYTES: u64 = 128 << 20;

/// A JSON object key, which borrows from the input unless it contains escapes.
#[derive(PartialEq, Eq, PartialOrd, Ord, Deserialize)]
struct ColumnName<'a>(#[serde(borrow)] Cow<'a, str>);

pub fn read_records(path: &Path, options: &SourceOptions, sink: RecordSink<'_>) -> Result<()> {
    let mut reader = text::open(path, options.skip_lines)?;
    let max_line_bytes = if options.key.is_some() { MAX_ROW_BYTES } else { MAX_EXPORT_LINE_BYTES };
    let mut line = Vec::new();
    for line_number in options.skip_lines + 1.. {
        line.clear();
        let mut read_next_record = || -> Result<Option<Record>> {
            let line_bytes = (&mut reader).take(max_line_bytes).read_until(b'\n', &mut line)? as u64;
            if line_bytes == max_line_bytes {
                bail!(text::build_row_size_error(max_line_bytes));
            }
            parse_line(&line, options)
        };
        match read_next_record().with_context(|| format!("line {line_number}"))? {
            Some(record) => sink(line_number, record)?,
            None if line.is_empty() => break,
            None => {}
        }
    }
    Ok(())
}

/// Returns `None` for a blank line. Without `options.key`, the line must be in the export format.
fn parse_line(line: &[u8], options: &SourceOptions) -> Result<Option<Record>> {
    let text = str::from_utf8(line).map_err(|_| anyhow!(INVALID_UTF8_MESSAGE))?.trim_start_matches('\u{feff}').trim();
    if text.is_empty() {
        return Ok(None);
    }
    ensure!(
        !text.starts_with('[') && text != "{",
        "JSON Lines requires one complete object per line; convert the file with `jq -c`"
    );
    ensure!(!text.contains("}\r{"), "the file has CR line endings; save it with LF or CRLF line endings");
    if options.key.is_none() {
        return export_format::parse_record(text).map(Some);
    }

    // serde_json sees a single line, so the line number in its errors is always 1.
    let convert_error = |error: serde_json::Error| {
        anyhow!("the line is not a JSON object: {}", error.to_string().replace(" line 1", ""))
    };
    let row: BTreeMap<ColumnName<'_>, &RawValue> = serde_json::from_str(text).map_err(convert_error)?;
    let (column_names, cells): (Vec<Cow<'_, str>>, Vec<&str>) =
        row.into_iter().map(|(name, cell)| (name.0, cell.get())).unzip();
    let (key_index, value_index) = options.find_column_indexes(&column_names)?;
    ensure!(
        !cells[key_index].starts_with(['{', '[']) && cells[key_index] != "\"\"",
        "column {:?} is {:.40}, but a key cannot be an object, an array or an empty string",
        column_names[key_index],
        cells[key_index]
    );

    let decode_cell = |index: usize| -> Result<Bytes> {
        match cells[index] {
            "null" => bail!("column {:?} is null", column_names[index]),
            json if json.starts_with('"') => {
                Ok(Bytes::from(serde_json::from_str::<String>(json).map_err(convert_error)?))
            }
            json => Ok(Bytes::copy_from_slice(json.as_bytes())),
        }
    };
    let key = decode_cell(key_index)?;
    let value = match value_index {
        Some(index) => decode_cell(index)?,
        None => Bytes::copy_from_slice(text.as_bytes()),
    };
    Ok(Some(Record::new_string(key, value)))
}
