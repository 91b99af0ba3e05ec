//! Resolves an input location to sources, detects their formats, and dispatches to the reader for each format.

mod csv;
mod json;
#[cfg(feature = "parquet")]
mod parquet;
mod quotes;
#[cfg(test)]
mod tests;
mod text;

use std::path::{Path, PathBuf};
use std::{fmt, fs};

use anyhow::{Context, Result, anyhow, bail, ensure};
use drystone_backup::DirectoryBucket;
use drystone_backup::version::{BatchVersion, INCOMPLETE_MARKER, MANIFEST_FILE};
use drystone_protocol::bulk::Record;
use drystone_protocol::limits::{MAX_KEY_BYTES, MAX_VALUE_BYTES};
use drystone_storage::external;
use percent_encoding::percent_decode_str;
use tokio::runtime::Handle;

use crate::redis::RedisSource;

/// Receives each record with its one-based line, row or record number.
pub(crate) type RecordSink<'a> = &'a mut dyn FnMut(u64, Record) -> Result<()>;

#[derive(Clone, Copy, Debug, PartialEq, strum::EnumString)]
#[strum(ascii_case_insensitive, parse_err_ty = String, parse_err_fn = describe_invalid_format)]
pub enum SourceFormat {
    #[strum(serialize = "csv", serialize = "tsv")]
    Csv,
    #[strum(serialize = "jsonl", serialize = "ndjson", serialize = "json")]
    JsonLines,
    Parquet,
    Sst,
    RocksDb,
}

#[derive(Clone, Default)]
pub struct SourceOptions {
    /// The name of the key column.
    pub key: Option<String>,
    /// The name of the value column. If `None`, the value is the whole row as a JSON object.
    pub value: Option<String>,
    pub delimiter: Option<u8>,
    pub no_quotes: bool,
    pub skip_lines: u64,
    pub column_family: Option<String>,
    /// For a Redis source: skip keys of unsupported types, such as lists and sets, instead of failing.
    pub skip_other_types: bool,
}

pub enum Source {
    /// The path, the format, and the `(column, value)` pairs that Hive and Spark encode in the names of the parent
    /// directories, such as `country=US`.
    File(PathBuf, SourceFormat, Vec<(String, String)>),
    Redis(RedisSource),
}

fn describe_invalid_format(_: &str) -> String {
    "expected csv, jsonl, parquet or sst".to_owned()
}

impl Source {
    /// Returns the sources at `location`, which is a file, a directory of files, a RocksDB directory, a `redis://` URL,
    /// or `-` for standard input. `format` overrides detection by file extension. Blocks the calling thread.
    pub fn resolve_location(location: &str, format: Option<SourceFormat>) -> Result<Vec<Self>> {
        if location.starts_with("redis://") || location.starts_with("rediss://") {
            return Ok(vec![Self::Redis(RedisSource::parse(location)?)]);
        }

        let path = if location == "-" { "/dev/stdin" } else { location.strip_prefix("file://").unwrap_or(location) };
        ensure!(!path.contains("://"), "{location} is neither a local path nor a Redis URL; download it first");
        let mut sources = Vec::new();
        collect_sources(Path::new(path), format, &[], &mut sources)?;
        ensure!(!sources.is_empty(), "{location} has no files");
        Ok(sources)
    }

    /// Returns the word that precedes a row number in error messages.
    pub(crate) fn get_row_label(&self) -> &'static str {
        match self {
            Self::File(_, SourceFormat::Csv | SourceFormat::JsonLines, _) => "line",
            Self::File(_, SourceFormat::Parquet, _) => "row",
            _ => "record",
        }
    }

    /// Passes every record to `sink`, and returns the number of keys that were skipped because of their type.
    pub(crate) fn read_records(&self, options: &SourceOptions, temp_dir: &Path, sink: RecordSink<'_>) -> Result<u64> {
        let validating_sink = &mut |row_number: u64, record: Record| {
            check_size_limits(&record)
                .and_then(|()| sink(row_number, record))
                .with_context(|| format!("{} {row_number}", self.get_row_label()))
        };
        let has_columns =
            matches!(self, Self::File(_, SourceFormat::Csv | SourceFormat::JsonLines | SourceFormat::Parquet, _));
        ensure!(has_columns || options.key.is_none(), "{self} has keys and values, not columns; omit --key");

        let mut record_number = 0;
        let mut key_value_sink = |key: &[u8], value: &[u8]| {
            record_number += 1;
            validating_sink(record_number, Record::new_string(key.to_vec(), value.to_vec()))
        };
        let result = match self {
            Self::File(_, SourceFormat::Csv | SourceFormat::JsonLines, path_columns)
                if !path_columns.is_empty() && options.key.is_some() && options.value.is_none() =>
            {
                Err(anyhow!(
                    "the rows would lack the column {:?}, which is only in a directory name; \
                     pass --value, or pass that directory as the source",
                    path_columns[0].0
                ))
            }
            Self::Redis(redis) => {
                return redis.read_records(options.skip_other_types, validating_sink).with_context(|| self.to_string());
            }
            Self::File(path, SourceFormat::Csv, _) => csv::read_records(path, options, validating_sink),
            Self::File(path, SourceFormat::JsonLines, _) => json::read_records(path, options, validating_sink),
            #[cfg(not(feature = "parquet"))]
            Self::File(path, SourceFormat::Parquet, _) => Err(anyhow::anyhow!(
                "cannot read {}: this program was built without the `parquet` feature of the `drystone` crate",
                path.display()
            )),
            #[cfg(feature = "parquet")]
            Self::File(path, SourceFormat::Parquet, path_columns) => {
                parquet::read_records(path, path_columns, options, validating_sink)
            }
            Self::File(path, SourceFormat::Sst, _) => {
                let absolute_path = fs::canonicalize(path)?;
                let database_directory = tempfile::tempdir_in(temp_dir)?;
                external::read_sst_file(&absolute_path, database_directory.path(), &mut key_value_sink)
            }
            Self::File(path, SourceFormat::RocksDb, _) => {
                external::read_database(path, options.column_family.as_deref(), &mut key_value_sink)
            }
        };
        result.with_context(|| self.to_string())?;
        Ok(0)
    }
}

impl fmt::Display for Source {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path, ..) => path.display().fmt(formatter),
            Self::Redis(redis) => write!(formatter, "the Redis at {}", redis.address),
        }
    }
}

/// Appends the sources at `path` to `sources`, recursively. In a directory, names that start with `_` or `.` are
/// skipped, because Hadoop and Spark jobs use them for markers and checksums.
fn collect_sources(
    path: &Path,
    format: Option<SourceFormat>,
    path_columns: &[(String, String)],
    sources: &mut Vec<Source>,
) -> Result<()> {
    let metadata = fs::metadata(path).with_context(|| format!("cannot read {}", path.display()))?;
    if path.join("CURRENT").exists() {
        sources.push(Source::File(path.to_owned(), SourceFormat::RocksDb, Vec::new()));
        return Ok(());
    }
    if !metadata.is_dir() {
        let Some(format) = format.or_else(|| detect_format(path)) else {
            bail!(
                "cannot detect the format of {} from its extension; pass --format csv, jsonl, parquet or sst",
                path.display()
            );
        };
        sources.push(Source::File(path.to_owned(), format, path_columns.to_vec()));
        return Ok(());
    }

    let mut names = fs::read_dir(path)?.map(|entry| Ok(entry?.file_name())).collect::<Result<Vec<_>>>()?;
    ensure!(
        names.iter().all(|name| name != INCOMPLETE_MARKER && name != "_temporary"),
        "{} is from a job that has not finished",
        path.display()
    );
    let has_sst_files = names.iter().any(|name| name.as_encoded_bytes().ends_with(b".sst"));
    if has_sst_files && names.iter().any(|name| name == MANIFEST_FILE) {
        // The directory is a batch version. Loading it validates its files against its manifest.
        let bucket = DirectoryBucket::new(path.to_owned());
        Handle::current().block_on(BatchVersion::load(&bucket)).with_context(|| path.display().to_string())?;
    }

    names.retain(|name| {
        let is_hidden = matches!(name.as_encoded_bytes(), [b'_' | b'.', ..]);
        let is_version_manifest = has_sst_files && name == MANIFEST_FILE;
        !is_hidden && !is_version_manifest
    });
    names.sort();
    for name in names {
        let child_path = path.join(&name);
        let mut child_columns = path_columns.to_vec();
        if let Some((column, encoded_value)) = name.to_str().and_then(|name| name.split_once('='))
            && child_path.is_dir()
        {
            let value = percent_decode_str(encoded_value).decode_utf8_lossy().into_owned();
            child_columns.push((column.to_owned(), value));
        }
        collect_sources(&child_path, format, &child_columns, sources)?;
    }
    Ok(())
}

/// Returns the format for the extension of `path`, ignoring a trailing `.gz`.
fn detect_format(path: &Path) -> Option<SourceFormat> {
    let file_name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let extension = file_name.trim_end_matches(".gz").rsplit('.').next()?;
    extension.parse().ok()
}

fn check_size_limits(record: &Record) -> Result<()> {
    let mut keys = record.fields.iter().map(|field| &field.name).chain([&record.key]);
    ensure!(
        keys.all(|key| key.len() <= MAX_KEY_BYTES),
        "the key or a field name exceeds the limit of {} KiB",
        MAX_KEY_BYTES >> 10
    );

    let mut values = record.fields.iter().map(|field| &field.value).chain(&record.value);
    ensure!(
        values.all(|value| value.len() <= MAX_VALUE_BYTES),
        "a value exceeds the limit of {} MiB",
        MAX_VALUE_BYTES >> 20
    );
    Ok(())
}

impl SourceOptions {
    /// Returns the indexes of the key column and the value column in `column_names`.
    fn find_column_indexes(&self, column_names: &[impl AsRef<str>]) -> Result<(usize, Option<usize>)> {
        let format_column_list = || {
            let quoted_names = column_names.iter().take(30).map(|name| format!("{:.60?}", name.as_ref()));
            quoted_names.collect::<Vec<_>>().join(", ")
        };
        let find_index = |column: &String| {
            let index = column_names.iter().position(|name| name.as_ref() == column);
            index.with_context(|| format!("there is no column named {column:?}, only {}", format_column_list()))
        };

        let key_column = self
            .key
            .as_ref()
            .with_context(|| format!("pass --key with one of the columns {}", format_column_list()))?;
        let key_index = find_index(key_column)?;
        let value_index = self.value.as_ref().map(find_index).transpose()?;
        Ok((key_index, value_index))
    }
}

/// Encodes a row's `(column, value)` pairs as a JSON object, preserving their order.
fn encode_json_object<'a>(cells: impl Iterator<Item = (&'a str, impl serde::Serialize)>) -> Result<Vec<u8>> {
    let mut json = Vec::with_capacity(256);
    serde::Serializer::collect_map(&mut serde_json::Serializer::new(&mut json), cells)?;
    Ok(json)
}
