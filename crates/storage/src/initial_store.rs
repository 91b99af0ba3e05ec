//! Builds the files of a store that starts with data, at log position [`Position::INITIAL_LOAD_POSITION`].

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use drystone_protocol::{Position, slot};
use rust_rocksdb::{DB, ReadOptions};

use crate::sst::{self, SstWriter};
use crate::store::{BATCH_MARKER_FILE, is_batch_store};
use crate::{RecordScanner, StorageEngine, progress};
use drystone_encoding::key::{self, FIELD_SLOT_OFFSET};

/// Identifies partition `number` of a table that has `partition_count` partitions.
#[derive(Clone, Copy)]
pub struct PartitionSpec {
    pub number: u32,
    pub partition_count: u32,
}

/// Creates a batch store in `directory` from SST files of unencoded keys and values. Fails if a key belongs to
/// another partition, is duplicated or is deleted.
pub fn create_batch_store(
    engine: &StorageEngine,
    directory: &Path,
    sst_paths: &[PathBuf],
    PartitionSpec { number, partition_count }: PartitionSpec,
) -> Result<()> {
    let db = open_or_create_database(engine, directory)?;
    for path in sst_paths {
        let file_name = path.file_name().unwrap_or_default().display();
        sst::ingest_file(&db, path).with_context(|| format!("cannot ingest SST file {file_name}"))?;
    }

    let live_files = db.live_files()?;
    let mut key_count = 0;
    let mut misplaced_key = None;
    RecordScanner::new(&db, true, 0)
        .visit_records(&[], 0, |key, _, _| {
            key_count += 1;
            let key_partition = slot::get_partition_number(slot::get_key_slot(key), partition_count);
            if key_partition != number {
                let escaped_key = key[..key.len().min(100)].escape_ascii().to_string();
                misplaced_key = Some((escaped_key, key_partition));
            }
            misplaced_key.is_none()
        })
        .with_context(|| format!("an SST file of partition {number} is corrupt"))?;
    if let Some((key, key_partition)) = misplaced_key {
        bail!(
            "the SST files of partition {number} contain the key \"{key}\", \
             which belongs in partition {key_partition} of {partition_count}"
        );
    }
    let record_count: u64 = live_files.iter().map(|file| file.num_entries).sum();
    ensure!(
        key_count == record_count,
        "{} records in the SST files of partition {number} repeat or delete a key",
        record_count - key_count
    );

    if live_files.iter().any(|file| file.level != live_files[0].level) {
        db.compact_range(None::<&[u8]>, None::<&[u8]>);
    }
    drystone_files::replace_file(&directory.join(BATCH_MARKER_FILE), &[])
}

/// Resets the log position of the checkpoint in `directory` to [`Position::INITIAL_LOAD_POSITION`]. Its log time is raised to at
/// least `min_log_time`, so that keys that have expired by then stay expired.
pub fn reset_log_position(engine: &StorageEngine, directory: &Path, min_log_time: u64) -> Result<()> {
    if !is_batch_store(directory) {
        let db = open_or_create_database(engine, directory)?;
        let (_, log_time) = progress::read_progress(&db, &ReadOptions::default())?;
        db.put(progress::PROGRESS_KEY, progress::encode(Position::INITIAL_LOAD_POSITION, log_time.max(min_log_time)))?;
        db.flush()?;
    }
    Ok(())
}

/// Writes the checkpoint's live records that belong to `partition` to SST files named after `path_prefix`.
/// Returns the paths of those files, and the checkpoint's log time.
pub fn extract_partition(
    engine: &StorageEngine,
    checkpoint_path: &Path,
    partition: PartitionSpec,
    path_prefix: PathBuf,
) -> Result<(Vec<PathBuf>, u64)> {
    let db = DB::open_for_read_only(&engine.build_db_options(), checkpoint_path, false)?;
    let is_batch = is_batch_store(checkpoint_path);
    let log_time = if is_batch { 0 } else { progress::read_progress(&db, &ReadOptions::default())?.1 };
    let slots = slot::get_slot_range(partition.number, partition.partition_count);

    let mut scanner = RecordScanner::new(&db, is_batch, log_time);
    let mut writer = SstWriter::new(path_prefix);
    let mut write_result = Ok(());
    if is_batch {
        scanner.visit_records(&[], log_time, |key, value, _| {
            if slots.contains(&slot::get_key_slot(key)) {
                write_result = writer.put(key, value);
            }
            write_result.is_ok()
        })?;
    } else {
        for slot_offset in [0, FIELD_SLOT_OFFSET] {
            let start_key = key::build_slot_start_key(slot_offset + slots.start());
            scanner.visit_records(&start_key, log_time, |key, value, is_garbage| {
                let should_continue = write_result.is_ok() && key::get_slot(key) <= slot_offset + slots.end();
                if should_continue && !is_garbage {
                    write_result = writer.put(key, value);
                }
                should_continue
            })?;
        }
    }
    write_result?;
    Ok((writer.finish()?, log_time))
}

/// Creates a store in `directory` from the SST files that [`extract_partition`] wrote for a mutable table.
pub fn create_mutable_store(
    engine: &StorageEngine,
    directory: &Path,
    sst_paths: &[PathBuf],
    log_time: u64,
) -> Result<()> {
    let db = open_or_create_database(engine, directory)?;
    for path in sst_paths {
        sst::ingest_file(&db, path)?;
    }
    drop(db);
    reset_log_position(engine, directory, log_time)
}

fn open_or_create_database(engine: &StorageEngine, directory: &Path) -> Result<DB> {
    fs::create_dir_all(directory)?;
    let mut options = engine.build_db_options();
    options.create_if_missing(true);
    options.set_disable_auto_compactions(true);
    Ok(DB::open(&options, directory)?)
}
