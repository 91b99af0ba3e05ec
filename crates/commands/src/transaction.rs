//! Buffers one command's writes over a partition snapshot, and enforces expiry and size limits.

use std::ops::RangeInclusive;

use bytes::Bytes;
use drystone_encoding::key;
use drystone_encoding::record::{Body, Item, Value};
use drystone_encoding::{ScanPage, ScanRequest};
use drystone_protocol::{Index, slot};
use foldhash::HashSet;

use super::error::AbortReason;
use super::{Abort, Commands, Snapshot, WriteSet, merge_writes_into_page};
use crate::limits;

/// A scan page ends once it contains this many bytes.
pub(crate) const MAX_PAGE_BYTES: usize = 1 << 20;
/// Charged for each write in addition to its key and value, to cover its encoding in the log entry.
const WRITE_OVERHEAD_BYTES: usize = 9;
/// A write set with a larger capacity is reallocated, because clearing and iterating take time proportional to it.
const MAX_REUSED_WRITE_SET_CAPACITY: usize = 16;

/// One command's view of one partition. Its writes take effect atomically.
pub struct Transaction<'a> {
    pub(crate) snapshot: &'a dyn Snapshot,
    pub(crate) commands: &'a Commands,
    pub(crate) table_id: u32,
    pub(crate) slots: RangeInclusive<u16>,
    now_millis: u64,
    buffers: &'a mut TransactionBuffers,
    read_bytes: usize,
    written_bytes: usize,
    /// `Some` during [`Self::run_with_savepoint`].
    undo_log: Option<Vec<UndoEntry>>,
    /// The ids of the hashes that this transaction created. Their fields are read from the write set only: each retry
    /// generates new ids, so a disk read for these hashes would miss on every retry.
    pub(crate) created_hash_ids: HashSet<u64>,
    /// The last unapplied log entry whose writes were read. The reply must wait for that entry to commit.
    pub dependency_index: Index,
    /// The latest expiry time among the expired keys that were read. The reply must wait until the log's time has
    /// reached it. Otherwise a new master with a slower clock could return the expired value.
    pub max_observed_expiry: u64,
}

/// A storage key and its previous entry in the write set, or `None` if it had no entry.
type UndoEntry = (Box<[u8]>, Option<Option<Bytes>>);

/// Buffers that successive transactions reuse to avoid allocation.
#[derive(Default)]
pub struct TransactionBuffers {
    pub writes: WriteSet,
    storage_key: Vec<u8>,
}

/// The position at which a scan resumes. `Cursor::default()` starts a new scan.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cursor(pub Bytes);

/// One page of a scan. `entries` can be empty before the last page, so continue until `next` is `None`.
#[derive(Debug)]
pub struct EntryPage<T> {
    pub entries: Vec<(Bytes, T)>,
    pub next: Option<Cursor>,
}

impl<'a> Transaction<'a> {
    pub fn new(
        snapshot: &'a dyn Snapshot,
        commands: &'a Commands,
        (table_id, slots): (u32, RangeInclusive<u16>),
        now_millis: u64,
        buffers: &'a mut TransactionBuffers,
    ) -> Self {
        if buffers.writes.capacity() > MAX_REUSED_WRITE_SET_CAPACITY {
            buffers.writes = WriteSet::default();
        }
        buffers.writes.clear();

        Self {
            snapshot,
            commands,
            table_id,
            slots,
            now_millis,
            buffers,
            read_bytes: 0,
            written_bytes: 0,
            undo_log: None,
            created_hash_ids: HashSet::default(),
            dependency_index: 0,
            max_observed_expiry: 0,
        }
    }

    /// Returns the time in Unix milliseconds. It is constant during a command, and monotonic within a partition's log.
    pub fn now(&self) -> u64 {
        self.now_millis
    }

    /// Reads the string at `key`. Fails with `WRONGTYPE` if the key holds a hash.
    pub fn get(&mut self, key: &[u8]) -> Result<Option<Value>, Abort> {
        match self.get_item(key)? {
            Some(item) => into_string_value(item).map(Some).ok_or_else(Abort::wrong_type),
            None => Ok(None),
        }
    }

    /// Returns whether `key` holds a value of any type.
    pub fn exists(&mut self, key: &[u8]) -> Result<bool, Abort> {
        Ok(self.get_item(key)?.is_some())
    }

    /// Writes a string, replacing a value of any type.
    pub fn put(&mut self, key: &[u8], value: &Value) -> Result<(), Abort> {
        check_value_size(value.data.len())?;
        self.put_item(key, &value.clone().into())
    }

    /// Deletes a key of any type.
    pub fn delete(&mut self, key: &[u8]) -> Result<(), Abort> {
        self.encode_key_into_buffer(key)?;
        self.write_record(self.buffers.storage_key[..].into(), None)
    }

    /// Returns a page of this partition's strings whose keys start with `prefix`, examining about `limit` keys.
    /// If `prefix` contains a complete `{hash tag}`, the scan returns every match in the table, in key order.
    pub fn scan(&mut self, prefix: &[u8], cursor: &Cursor, limit: usize) -> Result<EntryPage<Value>, Abort> {
        let EntryPage { entries, next } = self.scan_items(prefix, cursor, limit)?;
        let entries = entries.into_iter().filter_map(|(key, item)| Some((key, into_string_value(item)?))).collect();
        Ok(EntryPage { entries, next })
    }

    /// Reads a key of any type. Returns `None` if it is absent or expired.
    pub(crate) fn get_item(&mut self, key: &[u8]) -> Result<Option<Item>, Abort> {
        self.encode_key_into_buffer(key)?;

        // The buffer is moved out for the duration of the read, which borrows `self` mutably.
        let storage_key = std::mem::take(&mut self.buffers.storage_key);
        let result = self.read_record(&storage_key);
        let result = result.ok_or_else(|| Abort::cache_miss(vec![storage_key.clone()], Vec::new()));
        self.buffers.storage_key = storage_key;

        let Some(encoded_item) = result? else { return Ok(None) };
        self.charge_read_bytes(encoded_item.len())?;
        self.decode_unexpired_item(encoded_item)
    }

    /// Writes `item`, or deletes `key` if `item` has already expired.
    pub(crate) fn put_item(&mut self, key: &[u8], item: &Item) -> Result<(), Abort> {
        self.encode_key_into_buffer(key)?;
        let is_live = item.expires_at.is_none_or(|expires_at| expires_at > self.now_millis);
        let encoded_item = is_live.then(|| item.encode());
        self.write_record(self.buffers.storage_key[..].into(), encoded_item)
    }

    /// Like [`Self::scan`], but returns keys of every type.
    pub(crate) fn scan_items(
        &mut self,
        prefix: &[u8],
        cursor: &Cursor,
        limit: usize,
    ) -> Result<EntryPage<Item>, Abort> {
        let mut first_slot = *self.slots.start();
        let mut last_slot = *self.slots.end();
        if self.snapshot.is_batch_store() {
            // A batch store has no slot prefixes, and reports every key under the slot at which the scan starts.
            last_slot = first_slot;
        } else if slot::get_hash_tag(prefix).is_some() {
            let tag_slot = slot::get_key_slot(prefix);
            first_slot = first_slot.max(tag_slot);
            last_slot = last_slot.min(tag_slot);
        }

        let cursor_key: &[u8] = if key::has_slot(&cursor.0) { &cursor.0 } else { &[] };
        let request = ScanRequest {
            start_key: key::build_storage_key(first_slot, prefix).max(cursor_key.to_vec()),
            end_key: key::build_slot_start_key(last_slot + 1),
            prefix: prefix.into(),
            max_records: limit,
            max_bytes: MAX_PAGE_BYTES,
        };
        let page =
            if request.start_key < request.end_key { self.read_page(request, false)? } else { ScanPage::default() };

        let mut entries = Vec::with_capacity(page.entries.len());
        for (storage_key, encoded_item) in page.entries {
            if let Some(item) = self.decode_unexpired_item(encoded_item)? {
                entries.push((key::into_user_key(storage_key), item));
            }
        }
        Ok(EntryPage { entries, next: page.next_key.map(Cursor) })
    }

    /// Validates `key` and returns its storage key.
    pub(crate) fn build_storage_key(&mut self, key: &[u8]) -> Result<Vec<u8>, Abort> {
        self.encode_key_into_buffer(key)?;
        Ok(self.buffers.storage_key.clone())
    }

    /// Reads several records, and reports all uncached keys in one cache miss so that one disk read fetches them.
    /// With `write_set_only`, the snapshot is not read.
    pub(crate) fn read_records(
        &mut self,
        storage_keys: &[Vec<u8>],
        write_set_only: bool,
    ) -> Result<Vec<Option<Bytes>>, Abort> {
        let mut values = Vec::with_capacity(storage_keys.len());
        let mut uncached_keys = Vec::new();
        for storage_key in storage_keys {
            let result = if write_set_only {
                Some(self.buffers.writes.get(&storage_key[..]).cloned().flatten())
            } else {
                self.read_record(storage_key)
            };
            if result.is_none() {
                uncached_keys.push(storage_key.clone());
            }

            let value = result.flatten();
            self.charge_read_bytes(value.as_ref().map_or(0, Bytes::len))?;
            values.push(value);
        }

        if uncached_keys.is_empty() { Ok(values) } else { Err(Abort::cache_miss(uncached_keys, Vec::new())) }
    }

    /// Reads one page of records, including this transaction's writes. With `write_set_only`, the snapshot is not read.
    pub(crate) fn read_page(&mut self, request: ScanRequest, write_set_only: bool) -> Result<ScanPage, Abort> {
        let result = if write_set_only { Some((ScanPage::default(), 0)) } else { self.snapshot.read_range(&request) };
        let Some((mut page, write_index)) = result else { return Err(Abort::cache_miss(Vec::new(), vec![request])) };
        self.dependency_index = self.dependency_index.max(write_index);

        let writes = self.buffers.writes.iter().map(|(key, value)| (&**key, value));
        merge_writes_into_page(&mut page, &request, writes);

        let page_bytes: usize = page.entries.iter().map(|(key, value)| key.len() + value.len()).sum();
        self.charge_read_bytes(page_bytes)?;
        Ok(page)
    }

    /// Adds a record to the write set. A `value` of `None` deletes the record.
    pub(crate) fn write_record(&mut self, storage_key: Box<[u8]>, value: Option<Bytes>) -> Result<(), Abort> {
        let record_bytes = storage_key.len() + value.as_ref().map_or(0, Bytes::len) + WRITE_OVERHEAD_BYTES;
        charge_bytes(&mut self.written_bytes, record_bytes)?;

        if let Some(undo_log) = &mut self.undo_log {
            let previous_entry = self.buffers.writes.insert(storage_key.clone(), value);
            undo_log.push((storage_key, previous_entry));
        } else {
            self.buffers.writes.insert(storage_key, value);
        }
        Ok(())
    }

    /// Runs `operation`. If it fails, rolls back its writes and keeps earlier ones. Savepoints cannot be nested.
    pub(crate) fn run_with_savepoint<T>(
        &mut self,
        operation: impl FnOnce(&mut Self) -> Result<T, Abort>,
    ) -> Result<T, Abort> {
        self.undo_log = Some(Vec::new());
        let result = operation(self);
        let undo_log = self.undo_log.take().unwrap_or_default();

        if result.is_err() {
            for (storage_key, previous_entry) in undo_log.into_iter().rev() {
                match previous_entry {
                    Some(previous_value) => self.buffers.writes.insert(storage_key, previous_value),
                    None => self.buffers.writes.remove(&storage_key),
                };
            }
        }
        result
    }

    /// Counts `byte_count` against the read limit. Commands also charge for data that a reply repeats, and for
    /// computation that costs as much as reading that many bytes.
    pub(crate) fn charge_read_bytes(&mut self, byte_count: usize) -> Result<(), Abort> {
        charge_bytes(&mut self.read_bytes, byte_count)
    }

    /// Reads from the write set, then the snapshot. Returns `None` on a cache miss, and `Some(None)` for an absent key.
    fn read_record(&mut self, storage_key: &[u8]) -> Option<Option<Bytes>> {
        if let Some(buffered_value) = self.buffers.writes.get(storage_key) {
            return Some(buffered_value.clone());
        }

        let (value, write_index) = self.snapshot.get(storage_key)?;
        self.dependency_index = self.dependency_index.max(write_index);
        Some(value)
    }

    /// Returns `None` for an expired item, and records its expiry time in `max_observed_expiry`.
    fn decode_unexpired_item(&mut self, encoded_item: Bytes) -> Result<Option<Item>, Abort> {
        let item = Item::decode(encoded_item).ok_or_else(Abort::wrong_type)?;
        if let Some(expires_at) = item.expires_at
            && expires_at <= self.now_millis
        {
            self.max_observed_expiry = self.max_observed_expiry.max(expires_at);
            return Ok(None);
        }
        Ok(Some(item))
    }

    /// Validates the size and slot of `key`, then encodes it into `buffers.storage_key`.
    fn encode_key_into_buffer(&mut self, key: &[u8]) -> Result<(), Abort> {
        check_key_size("key", key)?;
        let slot = slot::get_key_slot(key);
        if !self.slots.contains(&slot) {
            return Err(Abort::error("CROSSSLOT The command used a key of another partition"));
        }

        self.buffers.storage_key.clear();
        key::encode_storage_key(slot, key, &mut self.buffers.storage_key);
        Ok(())
    }
}

fn into_string_value(Item { body, expires_at }: Item) -> Option<Value> {
    match body {
        Body::String(data) => Some(Value { data, expires_at }),
        Body::Hash { .. } => None,
    }
}

/// `label` names the argument in the error: "key" or "field".
pub(crate) fn check_key_size(label: &str, key: &[u8]) -> Result<(), Abort> {
    if key.len() > limits::MAX_KEY_BYTES {
        return Err(Abort::error(format!("ERR {label} too large: the limit is {} KiB", limits::MAX_KEY_BYTES >> 10)));
    }
    Ok(())
}

pub(crate) fn check_value_size(value_bytes: usize) -> Result<(), Abort> {
    if value_bytes > limits::MAX_VALUE_BYTES {
        return Err(Abort::error(format!("ERR value too large: the limit is {} MiB", limits::MAX_VALUE_BYTES >> 20)));
    }
    Ok(())
}

/// Adds `byte_count` to `total_bytes`, and fails if the total exceeds `limits::MAX_TRANSACTION_BYTES`.
fn charge_bytes(total_bytes: &mut usize, byte_count: usize) -> Result<(), Abort> {
    *total_bytes = total_bytes.saturating_add(byte_count);
    if *total_bytes <= limits::MAX_TRANSACTION_BYTES { Ok(()) } else { Err(Abort(AbortReason::TooLarge)) }
}
