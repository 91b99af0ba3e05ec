//! An external merge sort in bounded memory. Records are ordered by group (slot or partition) and then by key.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use bytes::{Buf, BufMut, Bytes};
use drystone_protocol::bulk::Record;
use drystone_protocol::slot;
use prost::Message;

use crate::{PROGRESS_INTERVAL_RECORDS, ProgressCallback, Source, SourceOptions};

/// The length of the fields before `group` in a [`SortEntry`].
const ENTRY_HEADER_BYTES: usize = 20;
/// This many runs of the same level are merged into one run, which bounds the number of open files and buffers.
const MERGE_FAN_IN: usize = 64;
const BUFFER_BYTES: usize = 128 << 10;

/// What to do when several input records have the same key.
#[derive(Clone, Copy, Debug, PartialEq, strum::EnumString)]
#[strum(parse_err_ty = String, parse_err_fn = describe_invalid_policy)]
pub enum DuplicatePolicy {
    #[strum(serialize = "error")]
    Reject,
    #[strum(serialize = "first")]
    KeepFirst,
    #[strum(serialize = "last")]
    KeepLast,
}

pub struct SortOptions {
    pub memory_bytes: usize,
    pub temp_dir: PathBuf,
    pub duplicate_policy: DuplicatePolicy,
    /// If set, records are grouped by partition for a batch table, and must be strings without an expiry.
    /// Otherwise they are grouped by slot.
    pub partition_count: Option<u32>,
}

/// The records of all sources in sorted order. Duplicate keys are resolved during iteration.
pub struct SortedRecords {
    pub(crate) options: SortOptions,
    sources: Vec<Source>,
    /// The concatenated entries that have not been spilled to a run, in input order.
    buffer: Vec<u8>,
    /// For each entry in `buffer`: the first 16 bytes of its sort key, zero-padded, and its offset.
    buffer_index: Vec<([u64; 2], usize)>,
    runs: Vec<SortedRun>,
    /// The number of input records, including duplicates.
    pub row_count: u64,
    /// The number of keys that were skipped because Drystone does not support their type.
    pub skipped_count: u64,
}

/// A temporary file of sorted entries.
struct SortedRun {
    /// The number of merge passes that produced this run.
    level: u32,
    file: File,
}

/// `length:u32 sort_key_length:u32 source_index:u32 row_number:u64 group:u16 key record`, where `record` is encoded
/// without its key.
#[derive(Clone, Copy)]
struct SortEntry<'a>(&'a [u8]);

/// A reader of one run, ordered by its current entry.
struct RunCursor<'a> {
    current_entry: Vec<u8>,
    reader: BufReader<&'a File>,
}

fn describe_invalid_policy(_: &str) -> String {
    "expected error, first or last".to_owned()
}

/// Reads and sorts all records of `sources`. Blocks the calling thread.
pub fn sort_sources(
    sources: Vec<Source>,
    source_options: &SourceOptions,
    sort_options: SortOptions,
    on_progress: &ProgressCallback,
) -> Result<SortedRecords> {
    let temp_dir = sort_options.temp_dir.clone();
    let mut records = SortedRecords {
        options: sort_options,
        sources: Vec::new(),
        buffer: Vec::new(),
        buffer_index: Vec::new(),
        runs: Vec::new(),
        row_count: 0,
        skipped_count: 0,
    };
    for (source_index, source) in (0..).zip(&sources) {
        let previous_row_count = records.row_count;
        let skipped_count = source.read_records(source_options, &temp_dir, &mut |row_number, record| {
            records.row_count += 1;
            if records.row_count.is_multiple_of(PROGRESS_INTERVAL_RECORDS) {
                on_progress(PROGRESS_INTERVAL_RECORDS);
            }
            records.add_record(source_index, row_number, record)
        })?;
        records.skipped_count += skipped_count;
        if records.row_count == previous_row_count {
            tracing::warn!("{source} has no rows");
        }
    }
    records.sources = sources;

    if records.runs.is_empty() {
        records.sort_buffer();
    } else {
        records.spill_buffer()?;
    }
    // An extra pass reports duplicate keys before the caller writes anything.
    if records.options.duplicate_policy == DuplicatePolicy::Reject {
        records.visit_unique_entries(&mut |_| Ok(()))?;
    }
    Ok(records)
}

impl SortedRecords {
    /// Calls `visitor(group, record)` once for each key, in sorted order. `group` is the slot or partition number.
    pub(crate) fn visit_records(&self, mut visitor: impl FnMut(u16, Record) -> Result<()>) -> Result<()> {
        self.visit_unique_entries(&mut |entry| {
            let mut bytes = Bytes::copy_from_slice(&entry.0[ENTRY_HEADER_BYTES..]);
            let group = bytes.get_u16();
            let key = bytes.split_to(entry.get_sort_key().len() - 2);
            visitor(group, Record { key, ..Record::decode(bytes)? })
        })
    }

    fn add_record(&mut self, source_index: u32, row_number: u64, mut record: Record) -> Result<()> {
        let key = std::mem::take(&mut record.key);
        let group = match self.options.partition_count {
            None => slot::get_key_slot(&key),
            Some(_) if record.value.is_none() => bail!("the record is a hash, but a batch table holds only strings"),
            Some(_) if record.expires_at.is_some() => {
                bail!("the record has an expiry, but a batch table does not support expiry")
            }
            Some(partition_count) => slot::get_partition_number(slot::get_key_slot(&key), partition_count) as u16,
        };
        let entry_length = u32::try_from(ENTRY_HEADER_BYTES + 2 + key.len() + record.encoded_len())
            .context("the record exceeds the limit of 4 GiB")?;

        let offset = self.buffer.len();
        self.buffer.put_u32(entry_length);
        self.buffer.put_u32(2 + key.len() as u32);
        self.buffer.put_u32(source_index);
        self.buffer.put_u64(row_number);
        self.buffer.put_u16(group);
        self.buffer.put_slice(&key);
        record.encode_raw(&mut self.buffer);

        let mut padded_sort_key = Buf::chain(SortEntry(&self.buffer[offset..]).get_sort_key(), &[0; 16][..]);
        self.buffer_index.push(([padded_sort_key.get_u64(), padded_sort_key.get_u64()], offset));

        let used_bytes = self.buffer.len() + self.buffer_index.len() * size_of::<([u64; 2], usize)>();
        if used_bytes >= self.options.memory_bytes {
            self.spill_buffer()?;
        }
        Ok(())
    }

    /// Sorts `buffer_index` by sort key. Ties are broken by offset, so duplicates stay in input order.
    fn sort_buffer(&mut self) {
        let get_rank = |offset: usize| (SortEntry::from_offset(&self.buffer, offset).get_sort_key(), offset);
        self.buffer_index.sort_unstable_by(|(left_prefix, left_offset), (right_prefix, right_offset)| {
            left_prefix.cmp(right_prefix).then_with(|| get_rank(*left_offset).cmp(&get_rank(*right_offset)))
        });
    }

    /// Writes `buffer` to a new run, and then merges while the last `MERGE_FAN_IN` runs have the same level.
    fn spill_buffer(&mut self) -> Result<()> {
        self.sort_buffer();
        let file = self.write_run(|writer| {
            for (_, offset) in &self.buffer_index {
                writer.write_all(SortEntry::from_offset(&self.buffer, *offset).0)?;
            }
            Ok(())
        })?;
        self.runs.push(SortedRun { level: 0, file });
        self.buffer.clear();
        self.buffer_index.clear();

        while let Some(first_index) = self.runs.len().checked_sub(MERGE_FAN_IN)
            && self.runs[first_index].level == self.runs[first_index + MERGE_FAN_IN - 1].level
        {
            let input_runs = self.runs.split_off(first_index);
            let file = self.write_run(|writer| merge_runs(&input_runs, &mut |entry| Ok(writer.write_all(entry.0)?)))?;
            self.runs.push(SortedRun { level: input_runs[0].level + 1, file });
        }
        Ok(())
    }

    fn write_run(&self, write_entries: impl FnOnce(&mut BufWriter<File>) -> Result<()>) -> Result<File> {
        let write_file = || {
            let mut writer = BufWriter::with_capacity(BUFFER_BYTES, tempfile::tempfile_in(&self.options.temp_dir)?);
            write_entries(&mut writer)?;
            anyhow::Ok(writer.into_inner()?)
        };
        write_file().with_context(|| {
            format!("cannot sort in {} (choose another directory with --temp-dir)", self.options.temp_dir.display())
        })
    }

    /// Calls `visitor` with one entry for each key, selected by `duplicate_policy`, in sorted order.
    fn visit_unique_entries(&self, visitor: &mut dyn FnMut(SortEntry<'_>) -> Result<()>) -> Result<()> {
        // The selected entry for the current key. It is visited once the next key is reached.
        let mut pending_entry: Vec<u8> = Vec::new();
        let mut deduplicate = |entry: SortEntry<'_>| -> Result<()> {
            if !pending_entry.is_empty() {
                let previous_entry = SortEntry(&pending_entry);
                if previous_entry.get_sort_key() != entry.get_sort_key() {
                    visitor(previous_entry)?;
                } else {
                    match self.options.duplicate_policy {
                        DuplicatePolicy::KeepFirst => return Ok(()),
                        DuplicatePolicy::Reject if !self.is_scan_duplicate(previous_entry, entry) => {
                            bail!(self.format_duplicate_error(previous_entry, entry))
                        }
                        DuplicatePolicy::Reject | DuplicatePolicy::KeepLast => {}
                    }
                }
            }
            pending_entry.clear();
            pending_entry.extend_from_slice(entry.0);
            Ok(())
        };

        // After `sort_sources`, either `buffer_index` or `runs` is empty.
        for (_, offset) in &self.buffer_index {
            deduplicate(SortEntry::from_offset(&self.buffer, *offset))?;
        }
        merge_runs(&self.runs, &mut deduplicate)?;
        if pending_entry.is_empty() { Ok(()) } else { visitor(SortEntry(&pending_entry)) }
    }

    fn get_source(&self, entry: SortEntry<'_>) -> &Source {
        &self.sources[entry.get_source_index() as usize]
    }

    /// Whether two entries with the same key come from one Redis source, whose `SCAN` may return a key twice.
    fn is_scan_duplicate(&self, first: SortEntry<'_>, second: SortEntry<'_>) -> bool {
        first.get_source_index() == second.get_source_index() && matches!(self.get_source(second), Source::Redis(_))
    }

    fn format_duplicate_error(&self, first: SortEntry<'_>, second: SortEntry<'_>) -> String {
        let format_location = |entry: SortEntry<'_>| {
            let source = self.get_source(entry);
            format!("{} {} of {source}", source.get_row_label(), entry.get_row_number())
        };
        let key = String::from_utf8_lossy(&first.get_sort_key()[2..]);
        format!(
            "the key {key:.200?} is repeated, at {} and {}; pass --duplicates first or --duplicates last",
            format_location(first),
            format_location(second)
        )
    }
}

impl<'a> SortEntry<'a> {
    fn from_offset(buffer: &'a [u8], offset: usize) -> Self {
        let length = (&buffer[offset..]).get_u32() as usize;
        Self(&buffer[offset..offset + length])
    }

    /// Returns `group:u16 key`.
    fn get_sort_key(self) -> &'a [u8] {
        let length = (&self.0[4..]).get_u32() as usize;
        &self.0[ENTRY_HEADER_BYTES..ENTRY_HEADER_BYTES + length]
    }

    fn get_source_index(self) -> u32 {
        (&self.0[8..]).get_u32()
    }

    fn get_row_number(self) -> u64 {
        (&self.0[12..]).get_u64()
    }
}

impl RunCursor<'_> {
    /// Reads the next entry into `current_entry`. Returns false at the end of the run.
    fn read_next_entry(&mut self) -> io::Result<bool> {
        if self.reader.fill_buf()?.is_empty() {
            return Ok(false);
        }
        self.current_entry.resize(4, 0);
        self.reader.read_exact(&mut self.current_entry)?;

        let length = (&self.current_entry[..]).get_u32() as usize;
        self.current_entry.resize(length, 0);
        self.reader.read_exact(&mut self.current_entry[4..])?;
        Ok(true)
    }

    /// Orders cursors by sort key, and duplicates by input order.
    fn get_rank(&self) -> (&[u8], u32, u64) {
        let entry = SortEntry(&self.current_entry);
        (entry.get_sort_key(), entry.get_source_index(), entry.get_row_number())
    }
}

impl Ord for RunCursor<'_> {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.get_rank().cmp(&other.get_rank())
    }
}

impl PartialOrd for RunCursor<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for RunCursor<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.get_rank() == other.get_rank()
    }
}

impl Eq for RunCursor<'_> {}

/// Calls `visitor` with every entry of `runs`, in sorted order.
fn merge_runs(runs: &[SortedRun], visitor: &mut dyn FnMut(SortEntry<'_>) -> Result<()>) -> Result<()> {
    let mut cursors = BinaryHeap::new();
    for run in runs {
        let mut file = &run.file;
        file.rewind()?;
        let mut cursor = RunCursor { current_entry: Vec::new(), reader: BufReader::with_capacity(BUFFER_BYTES, file) };
        if cursor.read_next_entry()? {
            cursors.push(Reverse(cursor));
        }
    }

    while let Some(mut min_cursor) = cursors.peek_mut() {
        visitor(SortEntry(&min_cursor.0.current_entry))?;
        if !min_cursor.0.read_next_entry()? {
            PeekMut::pop(min_cursor);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::sync::Arc;

    use super::*;

    const PARTITION_COUNT: u32 = 3;

    /// Returns `(partition, key, value)` for each sorted record.
    fn sort_csv(csv: &str, memory_bytes: usize, duplicate_policy: DuplicatePolicy) -> Result<Vec<(u16, Bytes, Bytes)>> {
        let directory = tempfile::tempdir().unwrap();
        std::fs::write(directory.path().join("rows.csv"), csv).unwrap();
        let sources = Source::resolve_location(directory.path().to_str().unwrap(), None)?;
        let source_options =
            SourceOptions { key: Some("k".into()), value: Some("v".into()), ..SourceOptions::default() };
        let sort_options = SortOptions {
            memory_bytes,
            temp_dir: directory.path().to_owned(),
            duplicate_policy,
            partition_count: Some(PARTITION_COUNT),
        };
        let records = sort_sources(sources, &source_options, sort_options, &(Arc::new(drop) as ProgressCallback))?;
        assert!(records.runs.len() < 2 * MERGE_FAN_IN);

        let mut sorted_rows = Vec::new();
        records.visit_records(|partition, record| {
            sorted_rows.push((partition, record.key, record.value.unwrap()));
            Ok(())
        })?;
        Ok(sorted_rows)
    }

    /// Returns the expected result of [`sort_csv`] if the last of `rows` with each key is kept.
    fn build_expected_rows<'a>(rows: impl Iterator<Item = &'a (String, String)>) -> Vec<(u16, Bytes, Bytes)> {
        let mut last_values = BTreeMap::new();
        for (key, value) in rows {
            let partition = slot::get_partition_number(slot::get_key_slot(key.as_bytes()), PARTITION_COUNT) as u16;
            last_values.insert((partition, Bytes::from(key.clone())), Bytes::from(value.clone()));
        }
        last_values.into_iter().map(|((partition, key), value)| (partition, key, value)).collect()
    }

    #[test]
    fn order_and_duplicate_resolution_do_not_depend_on_the_memory_limit() {
        let rows: Vec<(String, String)> =
            (0..3000).map(|row| (format!("a-long-common-prefix-{}", row * 7919 % 1100), row.to_string())).collect();
        let csv: String = rows.iter().fold("k,v\n".to_owned(), |csv, (key, value)| csv + key + "," + value + "\n");
        for memory_bytes in [500, 20_000, 1 << 30] {
            let last_rows = sort_csv(&csv, memory_bytes, DuplicatePolicy::KeepLast).unwrap();
            assert_eq!(last_rows, build_expected_rows(rows.iter()));

            let first_rows = sort_csv(&csv, memory_bytes, DuplicatePolicy::KeepFirst).unwrap();
            assert_eq!(first_rows, build_expected_rows(rows.iter().rev()));

            let result = sort_csv("k,v\na,1\nb,2\na,3\n", memory_bytes / 500, DuplicatePolicy::Reject);
            let error = result.unwrap_err().to_string();
            assert!(error.contains("\"a\" is repeated, at line 2 of") && error.contains("and line 4 of"), "{error}");
        }
    }
}
