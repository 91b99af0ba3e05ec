//! Point reads and range scans. Keys and values use the [`drystone_encoding::record`] encoding, even for a batch store, whose
//! files hold them unencoded.

use std::io::{self, ErrorKind};

use bytes::Bytes;
use rust_rocksdb::{DB, ReadOptions, ReadTier, Snapshot};

use crate::StoreError;
use drystone_encoding::{ScanPage, ScanRequest, key, record};

/// A cache-only scan fails with `WouldBlock` if its `max_records` exceeds this.
const MAX_CACHE_ONLY_SCAN_RECORDS: usize = 10_000;
/// A cache-only scan fails after skipping this many deleted or overwritten records.
const MAX_CACHE_ONLY_SCAN_SKIPS: u64 = 2000;

pub struct StoreReader<'a> {
    pub(crate) db: &'a DB,
    pub(crate) is_batch: bool,
    pub(crate) mode: ReadMode<'a>,
}

pub(crate) enum ReadMode<'a> {
    CacheOnly(&'a ReadOptions),
    Snapshot(Snapshot<'a>),
}

impl StoreReader<'_> {
    /// Whether the store belongs to a batch table. A batch store has no slot prefixes, so a scan returns every key
    /// with the slot of the request's `start_key`.
    pub fn is_batch_store(&self) -> bool {
        self.is_batch
    }

    pub fn get(&self, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        let db_key = if self.is_batch { key::strip_slot(key) } else { key };
        let db_value = match &self.mode {
            ReadMode::CacheOnly(options) => self.db.get_pinned_opt(db_key, options)?,
            ReadMode::Snapshot(snapshot) => snapshot.get_pinned(db_key)?,
        };
        Ok(db_value.map(|value| self.copy_encoded_value(&value)))
    }

    pub fn scan(&self, request: &ScanRequest) -> Result<ScanPage, StoreError> {
        // For a batch store, the slot bytes are removed from seek keys and prepended to the returned keys.
        let (omitted_slot, db_start_key) =
            if self.is_batch { key::split_slot(&request.start_key) } else { (&[][..], &request.start_key[..]) };
        let mut options = ReadOptions::default();
        if !self.is_batch {
            options.set_iterate_upper_bound(request.end_key.clone());
        }
        let mut iterator = match &self.mode {
            ReadMode::CacheOnly(_) if request.max_records > MAX_CACHE_ONLY_SCAN_RECORDS => {
                return Err(io::Error::from(ErrorKind::WouldBlock).into());
            }
            ReadMode::CacheOnly(_) => {
                options.set_read_tier(ReadTier::BlockCache);
                options.set_max_skippable_internal_keys(MAX_CACHE_ONLY_SCAN_SKIPS);
                self.db.raw_iterator_opt(options)
            }
            ReadMode::Snapshot(snapshot) => snapshot.raw_iterator_opt(options),
        };
        iterator.seek(db_start_key);

        let mut page = ScanPage::default();
        let mut examined_count = 0;
        let mut page_bytes = 0;
        while let Some((db_key, db_value)) = iterator.item() {
            let key = Bytes::from([omitted_slot, db_key].concat());
            if examined_count >= request.max_records.max(1) || page_bytes >= request.max_bytes {
                page.next_key = Some(key);
                break;
            }

            examined_count += 1;
            if key::strip_slot(&key).starts_with(&request.prefix) {
                page_bytes += key.len() + db_value.len();
                page.entries.push((key, self.copy_encoded_value(db_value)));
                iterator.next();
                continue;
            }

            // Seek to the prefix in this slot, or in the next slot if the key already sorts after the prefix.
            let is_past_prefix = *key::strip_slot(&key) > *request.prefix;
            if is_past_prefix && self.is_batch {
                break;
            }
            let slot = key::get_slot(&key) + u16::from(is_past_prefix);
            let seek_key = key::build_storage_key(slot, &request.prefix);
            iterator.seek(&seek_key[omitted_slot.len()..]);
        }
        iterator.status()?;
        Ok(page)
    }

    fn copy_encoded_value(&self, db_value: &[u8]) -> Bytes {
        if self.is_batch { record::add_string_header(db_value) } else { Bytes::copy_from_slice(db_value) }
    }
}
