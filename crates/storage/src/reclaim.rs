//! Identifies garbage records, for compaction and for `verify`. A record is garbage if it is an expired key, or a
//! field of a hash that has expired or been deleted or replaced.

use std::ffi::CStr;
use std::ops::RangeInclusive;
use std::sync::{Arc, OnceLock, Weak};

use bytes::Bytes;
use rust_rocksdb::compaction_filter::CompactionFilter;
use rust_rocksdb::compaction_filter_factory::{CompactionFilterContext, CompactionFilterFactory};
use rust_rocksdb::{CompactionDecision, DB, DBRawIterator, ReadOptions, ReadTier};

use crate::{StoreError, progress};
use drystone_encoding::key::{self, FIELD_SLOT_OFFSET};
use drystone_encoding::record::{self, Body, Item};

const FILTER_NAME: &CStr = c"drystone.reclaim";
/// The garbage estimate reads up to this many consecutive records at each of up to this many slots.
const SAMPLE_SIZE: usize = 16;

struct LivenessChecker {
    /// Expiry is evaluated at this time, in Unix milliseconds.
    time: u64,
    /// The stored key and id of the last hash that was looked up, and whether its fields are garbage. A hash's fields
    /// are adjacent, so one lookup serves all of them.
    cached_result: Option<((Vec<u8>, u64), bool)>,
}

#[derive(Clone, Default)]
pub(crate) struct ReclaimFilterFactory {
    /// Set once the database is open. A filter that is created before then keeps every record.
    pub db: Arc<OnceLock<Weak<DB>>>,
}

pub(crate) struct ReclaimFilter {
    db: Option<Arc<DB>>,
    /// Reads only flushed data.
    read_options: ReadOptions,
    checker: Option<LivenessChecker>,
}

/// Iterates over a store's records as of one log position.
pub struct RecordScanner<'a> {
    record_iterator: DBRawIterator<'a>,
    /// Looks up the parent hash of a field.
    hash_iterator: DBRawIterator<'a>,
    is_batch: bool,
    log_time: u64,
}

impl LivenessChecker {
    fn new(time: u64) -> Self {
        Self { time, cached_result: None }
    }

    /// `read_hash` returns the encoded value under a hash's stored key.
    fn is_garbage(
        &mut self,
        (key, value): (&[u8], &[u8]),
        read_hash: impl FnOnce(&[u8]) -> Result<Option<Vec<u8>>, StoreError>,
    ) -> Result<bool, StoreError> {
        let Some(parent) = key::get_parent_hash(key) else {
            return Ok(key::is_user_key(key) && record::is_expired(value, self.time));
        };
        if let Some((cached_parent, is_garbage)) = &self.cached_result
            && *cached_parent == parent
        {
            return Ok(*is_garbage);
        }

        let (hash_key, hash_id) = &parent;
        let is_garbage = match read_hash(hash_key)? {
            Some(encoded) if !record::is_expired(&encoded, self.time) => {
                let item = Item::decode(Bytes::from(encoded)).ok_or(StoreError::UnsupportedFormat)?;
                !matches!(item.body, Body::Hash { id, .. } if id == *hash_id)
            }
            _ => true,
        };
        self.cached_result = Some((parent, is_garbage));
        Ok(is_garbage)
    }
}

impl CompactionFilterFactory for ReclaimFilterFactory {
    type Filter = ReclaimFilter;

    fn create(&mut self, _: CompactionFilterContext) -> ReclaimFilter {
        let mut read_options = ReadOptions::default();
        read_options.set_read_tier(ReadTier::Persisted);
        ReclaimFilter { db: self.db.get().and_then(Weak::upgrade), read_options, checker: None }
    }

    fn name(&self) -> &CStr {
        FILTER_NAME
    }
}

impl CompactionFilter for ReclaimFilter {
    /// Uses only flushed data, including the flushed log time, because a crash reverts the store to that state.
    /// Otherwise a hash whose expiry was extended by an unflushed entry would appear expired until the log is replayed.
    fn filter(&mut self, _: u32, key: &[u8], value: &[u8]) -> CompactionDecision {
        let Self { db: Some(db), read_options, checker } = self else { return CompactionDecision::Keep };
        let checker = checker.get_or_insert_with(|| {
            let flushed_time = progress::read_progress(db, read_options).map_or(0, |(_, log_time)| log_time);
            LivenessChecker::new(flushed_time)
        });
        match checker.is_garbage((key, value), |hash_key| Ok(db.get_opt(hash_key, read_options)?)) {
            Ok(true) => CompactionDecision::Remove,
            Ok(false) | Err(_) => CompactionDecision::Keep,
        }
    }

    fn name(&self) -> &CStr {
        FILTER_NAME
    }
}

impl<'a> RecordScanner<'a> {
    /// Uses iterators and not a snapshot, because only an iterator is unaffected by the compaction filter.
    pub(crate) fn new(db: &'a DB, is_batch: bool, log_time: u64) -> Self {
        let create_iterator = || {
            let mut options = ReadOptions::default();
            options.fill_cache(false);
            db.raw_iterator_opt(options)
        };
        // `hash_iterator` is created first. If compaction removes a hash between the two calls, `hash_iterator` still
        // sees that hash, and its expiry marks its fields as garbage.
        let hash_iterator = create_iterator();
        let record_iterator = create_iterator();
        Self { record_iterator, hash_iterator, is_batch, log_time }
    }

    /// Returns the number of live keys, and a BLAKE3 hash of all live records, including the progress record.
    pub fn compute_digest(mut self) -> Result<(u64, String), StoreError> {
        let is_batch = self.is_batch;
        let mut key_count = 0;
        let mut hasher = blake3::Hasher::new();
        self.visit_records(&[], self.log_time, |key, value, is_garbage| {
            if !is_garbage {
                key_count += u64::from(is_batch || key::is_user_key(key));
                for bytes in [key, value] {
                    hasher.update(&(bytes.len() as u32).to_be_bytes()).update(bytes);
                }
            }
            true
        })?;
        Ok((key_count, hasher.finalize().to_string()))
    }

    /// Whether more than a quarter of the bytes are garbage at `time`, in a sample of the keys in `slots` or in a
    /// sample of the hash fields in `slots`.
    pub fn exceeds_garbage_ratio(&mut self, slots: &RangeInclusive<u16>, time: u64) -> Result<bool, StoreError> {
        for slot_offset in [0, FIELD_SLOT_OFFSET] {
            let mut sampled_bytes = 0;
            let mut garbage_bytes = 0;
            for slot in slots.clone().step_by(slots.len().div_ceil(SAMPLE_SIZE)) {
                let mut record_count = 0;
                self.visit_records(&key::build_slot_start_key(slot_offset + slot), time, |key, value, is_garbage| {
                    if key::get_slot(key) > slot_offset + slots.end() {
                        return false;
                    }
                    let record_bytes = key.len() + value.len();
                    sampled_bytes += record_bytes;
                    if is_garbage {
                        garbage_bytes += record_bytes;
                    }
                    record_count += 1;
                    record_count < SAMPLE_SIZE
                })?;
            }
            if garbage_bytes * 4 > sampled_bytes {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Calls `visitor(key, value, is_garbage)` for each record from `start_key` on, until it returns false.
    /// Expiry is evaluated at `time`.
    pub(crate) fn visit_records(
        &mut self,
        start_key: &[u8],
        time: u64,
        mut visitor: impl FnMut(&[u8], &[u8], bool) -> bool,
    ) -> Result<(), StoreError> {
        let Self { record_iterator, hash_iterator, is_batch, .. } = self;
        let mut checker = LivenessChecker::new(time);
        record_iterator.seek(start_key);
        while let Some((key, value)) = record_iterator.item() {
            let read_hash = |hash_key: &[u8]| {
                hash_iterator.seek(hash_key);
                hash_iterator.status()?;
                let exact_match = hash_iterator.item().filter(|(found_key, _)| *found_key == hash_key);
                Ok(exact_match.map(|(_, encoded)| encoded.to_vec()))
            };
            let is_garbage = !*is_batch && checker.is_garbage((key, value), read_hash)?;
            if !visitor(key, value, is_garbage) {
                break;
            }
            record_iterator.next();
        }
        Ok(record_iterator.status()?)
    }
}
