//! The source flags of `import` and `batch build`, and the sort of their rows.

use std::path::PathBuf;

use anyhow::{Context, Result};
use drystone_bulk::{DuplicatePolicy, SortOptions, SortedRecords, Source, SourceFormat, SourceOptions};

use crate::options;
use crate::progress::ProgressReporter;

#[derive(clap::Args)]
pub struct InputArgs {
    /// CSV, JSON Lines, Parquet or SST files, directories of them, RocksDB directories, redis://HOST, or - for standard input
    #[arg(required = true, value_name = "SOURCE")]
    sources: Vec<String>,
    /// The key column. Without this flag, JSON Lines is read in the format of `export`
    #[arg(long, value_name = "COLUMN")]
    key: Option<String>,
    /// The value column [default: the whole row, as JSON]
    #[arg(long, value_name = "COLUMN", requires = "key")]
    value: Option<String>,
    /// The row to keep for a duplicate key: first or last. By default a duplicate key is an error
    #[arg(long, value_name = "POLICY", default_value = "error")]
    duplicates: DuplicatePolicy,
    /// csv, jsonl, parquet or sst [default: detected from each file's name]
    #[arg(long)]
    format: Option<SourceFormat>,
    /// The CSV field delimiter [default: whichever of comma, semicolon, tab and | is in the header]
    #[arg(long, value_name = "CHARACTER", value_parser = parse_delimiter)]
    delimiter: Option<u8>,
    /// Treat quotes in CSV as ordinary characters
    #[arg(long)]
    no_quotes: bool,
    /// The number of lines to skip at the start of each text file
    #[arg(long, value_name = "N", default_value_t = 0)]
    skip_lines: u32,
    /// The column family to read, if a RocksDB source has several
    #[arg(long, value_name = "NAME")]
    column_family: Option<String>,
    /// Skip the lists, sets and streams of a Redis source. By default they are an error
    #[arg(long)]
    skip_other_types: bool,
    /// The memory for sorting. Larger inputs spill to --temp-dir
    #[arg(long, value_name = "SIZE", default_value = "128MiB", value_parser = options::parse_size)]
    memory: u64,
    /// The spill directory, which needs free space of about the uncompressed input size [default: TMPDIR, or /tmp]
    #[arg(long, value_name = "DIR")]
    temp_dir: Option<PathBuf>,
}

impl InputArgs {
    /// Reads all sources, and sorts their records on a blocking thread.
    pub async fn read_sorted_records(self, partition_count: Option<u32>) -> Result<SortedRecords> {
        let source_options = SourceOptions {
            key: self.key,
            value: self.value,
            delimiter: self.delimiter,
            no_quotes: self.no_quotes,
            skip_lines: self.skip_lines.into(),
            column_family: self.column_family,
            skip_other_types: self.skip_other_types,
        };
        let sort_options = SortOptions {
            memory_bytes: self.memory.try_into()?,
            temp_dir: self.temp_dir.unwrap_or_else(std::env::temp_dir),
            duplicate_policy: self.duplicates,
            partition_count,
        };
        let locations = self.sources;
        let format = self.format;

        let progress = ProgressReporter::new("Reading", "rows", None);
        let on_progress = progress.create_callback();
        let sort_task = tokio::task::spawn_blocking(move || {
            let mut sources = Vec::new();
            for location in &locations {
                sources.extend(Source::resolve_location(location, format)?);
            }
            drystone_bulk::sort_sources(sources, &source_options, sort_options, &on_progress)
        });

        // The outer error is a panic, which a parser library can raise on a corrupt file.
        let records = sort_task.await.context("an input file is corrupt, or uses an unsupported feature")??;
        if records.skipped_count > 0 {
            eprintln!("Skipped {} keys that are neither strings nor hashes.", records.skipped_count);
        }
        Ok(records)
    }
}

fn parse_delimiter(text: &str) -> Result<u8, &'static str> {
    match text.as_bytes() {
        b"\\t" | b"tab" => Ok(b'\t'),
        [byte] if !b"\"\r\n".contains(byte) => Ok(*byte),
        _ => Err("expected one ASCII character, or `tab`"),
    }
}
