//! One replica's RocksDB instance. It holds only committed entries, and the log position of the last applied entry.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use drystone_protocol::{Index, Position};
use rust_rocksdb::checkpoint::Checkpoint;
use rust_rocksdb::{
    BottommostLevelCompaction, CompactOptions, DB, ErrorKind, FlushOptions, ReadOptions, ReadTier, WriteBatch,
    WriteOptions,
};

use crate::reader::ReadMode;
use crate::reclaim::ReclaimFilterFactory;
use crate::{RecordScanner, StorageEngine, StoreReader, progress};
use drystone_encoding::effects::{self, Effect};
use drystone_encoding::key;

/// Marks a batch table's store, which has no slot prefix on keys, no header on values, and no log position.
pub(crate) const BATCH_MARKER_FILE: &str = "BARE";
/// Marks a store in which corruption was detected. [`Store::open`] rejects such a store.
const CORRUPT_MARKER_FILE: &str = "CORRUPT";

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error(transparent)]
    RocksDb(#[from] rust_rocksdb::Error),
    #[error("the data is in a format that this release does not support")]
    UnsupportedFormat,
    #[error("the store is marked as corrupt; its CORRUPT file contains the original error")]
    MarkedCorrupt,
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

pub struct Store {
    /// Each running compaction filter also holds a reference.
    db: Arc<DB>,
    is_batch: bool,
    cache_only_read_options: ReadOptions,
    write_options: WriteOptions,
    applied_index: AtomicU64,
    flushed_index: AtomicU64,
    /// The highest timestamp of any applied entry, in Unix milliseconds.
    log_time: AtomicU64,
    /// No applied entry after this index has changed a key.
    last_write_index: AtomicU64,
    /// Declared after `db`, so that the database is closed before its directory is deleted.
    directory: StoreDirectory,
}

struct StoreDirectory {
    path: PathBuf,
    delete_on_drop: AtomicBool,
}

impl From<effects::UnsupportedFormatError> for StoreError {
    fn from(_: effects::UnsupportedFormatError) -> Self {
        Self::UnsupportedFormat
    }
}

impl StoreError {
    /// Whether the store's files are corrupt, as opposed to the disk being full or the process out of descriptors.
    pub fn is_corruption(&self) -> bool {
        matches!(self, Self::RocksDb(error) if error.kind() == ErrorKind::Corruption)
            || matches!(self, Self::MarkedCorrupt)
    }

    /// Whether `error` is caused by this host, such as by a full disk, and not by the data.
    pub fn is_host_error(error: &anyhow::Error) -> bool {
        let is_host_io_error = |error: &rust_rocksdb::Error| {
            error.kind() == ErrorKind::IOError && !error.as_ref().contains("No such file")
        };
        match error.downcast_ref() {
            Some(Self::RocksDb(error)) => is_host_io_error(error),
            Some(store_error) => matches!(store_error, Self::Io(_)),
            None => error.is::<std::io::Error>() || error.downcast_ref().is_some_and(is_host_io_error),
        }
    }

    /// Classifies an error from opening a store, where a missing file is equivalent to corruption.
    pub fn is_corruption_or_missing_file(&self) -> bool {
        let is_missing_file = |error: &rust_rocksdb::Error| {
            ["No such file", "does not exist"].iter().any(|pattern| error.as_ref().contains(pattern))
        };
        self.is_corruption() || matches!(self, Self::RocksDb(error) if is_missing_file(error))
    }
}

impl Store {
    pub fn create(engine: &StorageEngine, path: &Path) -> Result<Self, StoreError> {
        Self::open_database(engine, path, true).map(|(store, _)| store)
    }

    /// Opens an existing store, and returns it with the position of its last flushed entry.
    pub fn open(engine: &StorageEngine, path: &Path) -> Result<(Self, Position), StoreError> {
        if path.join(CORRUPT_MARKER_FILE).exists() {
            return Err(StoreError::MarkedCorrupt);
        }
        Self::open_database(engine, path, false)
    }

    /// Opens the checkpoint at `path` read-only, and returns its log position and whether it has no keys.
    /// If `verify_checksums` is set, also reads every block and verifies its checksum.
    pub fn inspect_checkpoint(
        engine: &StorageEngine,
        path: &Path,
        verify_checksums: bool,
    ) -> Result<(Position, bool), StoreError> {
        let db = DB::open_for_read_only(&engine.build_db_options(), path, false)?;
        if verify_checksums {
            db.verify_checksum()?;
        }

        let mut iterator = db.raw_iterator();
        iterator.seek_to_first();
        iterator.status()?;

        let (position, _) = read_position_and_time(&db, path)?;
        let is_empty = iterator.key().is_none_or(|key| !is_batch_store(path) && !key::is_user_key(key));
        Ok((position, is_empty))
    }

    fn open_database(
        engine: &StorageEngine,
        path: &Path,
        create_if_missing: bool,
    ) -> Result<(Self, Position), StoreError> {
        let mut db_options = engine.build_db_options();
        let filter_factory = ReclaimFilterFactory::default();
        let is_batch = is_batch_store(path);
        db_options.create_if_missing(create_if_missing);
        if is_batch {
            db_options.set_disable_auto_compactions(true);
        } else {
            db_options.set_compaction_filter_factory(filter_factory.clone());
        }

        let db = Arc::new(DB::open(&db_options, path)?);
        filter_factory.db.get_or_init(|| Arc::downgrade(&db));
        let (position, log_time) = read_position_and_time(&db, path)?;

        let mut cache_only_read_options = ReadOptions::default();
        cache_only_read_options.set_read_tier(ReadTier::BlockCache);

        let mut write_options = WriteOptions::default();
        write_options.disable_wal(true);
        write_options.set_no_slowdown(true);
        write_options.set_memtable_insert_hint_per_batch(true);

        let store = Self {
            db,
            is_batch,
            cache_only_read_options,
            write_options,
            applied_index: AtomicU64::new(position.index),
            flushed_index: AtomicU64::new(position.index),
            log_time: AtomicU64::new(log_time),
            last_write_index: AtomicU64::new(position.index),
            directory: StoreDirectory { path: path.to_owned(), delete_on_drop: AtomicBool::new(false) },
        };
        Ok((store, position))
    }

    pub fn get_path(&self) -> &Path {
        &self.directory.path
    }

    pub fn get_applied_index(&self) -> Index {
        self.applied_index.load(Acquire)
    }

    /// Returns a lower bound on the index of the last entry that is durable in RocksDB's files.
    pub fn get_flushed_index(&self) -> Index {
        self.flushed_index.load(Acquire)
    }

    /// Returns the highest timestamp of any applied entry, in Unix milliseconds.
    pub fn get_log_time(&self) -> u64 {
        self.log_time.load(Acquire)
    }

    /// Returns an upper bound on the index of the last applied entry that changed a key.
    pub fn get_last_write_index(&self) -> Index {
        self.last_write_index.load(Acquire)
    }

    /// Returns RocksDB's latest sequence number. It increases with every write, no later than the write becomes
    /// visible to readers.
    pub fn get_sequence(&self) -> u64 {
        self.db.latest_sequence_number()
    }

    /// Returns a reader that never blocks on the disk. A read that misses the memtables and the block cache fails.
    pub fn create_cache_reader(&self) -> StoreReader<'_> {
        StoreReader { db: &self.db, is_batch: self.is_batch, mode: ReadMode::CacheOnly(&self.cache_only_read_options) }
    }

    /// Returns a reader over a consistent snapshot. Its reads may block on the disk.
    pub fn create_snapshot_reader(&self) -> StoreReader<'_> {
        StoreReader { db: &self.db, is_batch: self.is_batch, mode: ReadMode::Snapshot(self.db.snapshot()) }
    }

    /// Atomically writes the effects in `payloads`, the last of which is the entry at `last_position`.
    /// Returns false, and writes nothing, while RocksDB is stalling writes to this instance.
    pub fn apply_entries<'a>(
        &self,
        payloads: impl Iterator<Item = &'a [u8]>,
        last_position: Position,
    ) -> Result<bool, StoreError> {
        let mut writes = Vec::new();
        let mut log_time = self.get_log_time();
        let mut payload_bytes = 0;
        for payload in payloads {
            payload_bytes += payload.len();
            let entry_time = effects::decode(payload, |effect| {
                if let Effect::Write(key, value) = effect {
                    writes.push((key, value));
                }
            })?;
            log_time = log_time.max(entry_time);
        }

        // Memtable inserts are faster in key order. The sort is stable, so the last write to each key stays last.
        writes.sort_by_key(|(key, _)| *key);
        let mut batch = WriteBatch::with_capacity_bytes(payload_bytes + 64);
        for key_writes in writes.chunk_by(|left, right| left.0 == right.0) {
            match key_writes[key_writes.len() - 1] {
                (key, Some(value)) => batch.put(key, value),
                (key, None) => batch.delete(key),
            }
        }
        batch.put(progress::PROGRESS_KEY, progress::encode(last_position, log_time));
        match self.db.write_opt(&batch, &self.write_options) {
            Err(error) if error.kind() == ErrorKind::Incomplete => return Ok(false),
            result => result?,
        }

        if !writes.is_empty() {
            self.last_write_index.store(last_position.index, Release);
        }
        self.log_time.store(log_time, Release);
        self.applied_index.store(last_position.index, Release);
        Ok(true)
    }

    /// Returns the size of the active memtable.
    pub fn get_memtable_bytes(&self) -> u64 {
        self.db.property_int_value("rocksdb.cur-size-active-mem-table").ok().flatten().unwrap_or(0)
    }

    pub fn flush(&self) -> Result<(), StoreError> {
        let applied_index = self.get_applied_index();
        // If this store has too many files, the flush stalls its writes. By default RocksDB waits until it would not,
        // which would delay the flushes of other stores.
        let mut options = FlushOptions::default();
        options.set_allow_write_stall(true);
        self.db.flush_opt(&options)?;
        self.flushed_index.fetch_max(applied_index, Release);
        Ok(())
    }

    /// Flushes the memtables, and hard-links the store's files into `path`, which must not exist.
    pub fn create_checkpoint(&self, path: &Path) -> Result<(), StoreError> {
        Checkpoint::new(&*self.db)?.create_checkpoint(path)?;
        if self.is_batch {
            std::fs::write(path.join(BATCH_MARKER_FILE), [])?;
        }
        Ok(())
    }

    /// Runs a full compaction, which rewrites every SST file without its expired and orphaned records.
    pub fn compact(&self) -> Result<(), StoreError> {
        self.flush()?;
        let mut options = CompactOptions::default();
        options.set_exclusive_manual_compaction(false);
        options.set_bottommost_level_compaction(BottommostLevelCompaction::ForceOptimized);
        self.db.compact_range_opt(None::<&[u8]>, None::<&[u8]>, &options);
        Ok(())
    }

    /// Compacts the existing SST files without flushing the memtables.
    #[cfg(test)]
    pub(crate) fn compact_files(&self) {
        let file_names: Vec<String> = self.db.live_files().unwrap().into_iter().map(|file| file.name).collect();
        self.db.compact_files(&rust_rocksdb::compaction::CompactionOptions::default(), &file_names, 1).unwrap();
    }

    /// Returns a scanner over the current records. For an exact digest, do not call this concurrently with
    /// [`Self::apply_entries`].
    pub fn create_record_scanner(&self) -> RecordScanner<'_> {
        RecordScanner::new(&self.db, self.is_batch, self.get_log_time())
    }

    /// Writes `error` to a marker file that makes [`Self::open`] fail. Opening reads too few blocks to detect
    /// corruption that a later read found.
    pub fn mark_corrupt(&self, error: &StoreError) -> anyhow::Result<()> {
        drystone_files::replace_file(&self.get_path().join(CORRUPT_MARKER_FILE), error.to_string().as_bytes())
    }

    /// Changes RocksDB options at run time. `options` comes from [`drystone_protocol::options::to_rocksdb_options`].
    pub fn set_options(&self, options: &[(&str, String)]) -> Result<(), StoreError> {
        let option_pairs: Vec<(&str, &str)> = options.iter().map(|(name, value)| (*name, value.as_str())).collect();
        Ok(self.db.set_options(&option_pairs)?)
    }

    /// Returns the total size of the live SST files.
    pub fn get_disk_bytes(&self) -> u64 {
        self.db.property_int_value("rocksdb.live-sst-files-size").ok().flatten().unwrap_or(0)
    }

    /// Schedules the store's directory for deletion when the last reference to the store is dropped.
    pub fn delete_on_drop(&self) {
        self.directory.delete_on_drop.store(true, Release);
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        // If a compaction filter held the last reference to `db`, closing the database would wait for that same
        // compaction and deadlock.
        self.db.cancel_all_background_work(true);
    }
}

impl Drop for StoreDirectory {
    fn drop(&mut self) {
        if *self.delete_on_drop.get_mut() {
            // If this fails, the agent handles the remaining files at its next start.
            drystone_files::remove_dir(&self.path).ok();
        }
    }
}

pub(crate) fn is_batch_store(path: &Path) -> bool {
    path.join(BATCH_MARKER_FILE).exists()
}

/// Returns the stored log position and log time. A batch store has no progress record, so its values are constant.
fn read_position_and_time(db: &DB, path: &Path) -> Result<(Position, u64), StoreError> {
    if is_batch_store(path) {
        Ok((Position::INITIAL_LOAD_POSITION, 0))
    } else {
        progress::read_progress(db, &ReadOptions::default())
    }
}
