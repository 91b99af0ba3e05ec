//! A master's writes that its store may not have applied yet, and the snapshot that commands read through them.

use std::cell::RefCell;
use std::collections::VecDeque;

use bytes::Bytes;
use drystone_commands::{ReadResult, Snapshot, WriteSet, merge_writes_into_page};
use drystone_encoding::effects::{self, Effect};
use drystone_encoding::{ScanPage, ScanRequest};
use drystone_protocol::{Durability, Epoch, Index};
use drystone_replication::Replica;
use foldhash::HashMap;

use crate::disk_read::FetchedRecords;
use crate::store::{RecordReader, Store};
use crate::value_cache::{Generation, ValueCache};
use crate::watches::Watches;

/// The capacities that the open entry and the value map retain after a burst of writes.
const RETAINED_ENTRY_CAPACITY_BYTES: usize = 16 << 10;
const RETAINED_VALUE_CAPACITY: usize = 1024;

#[derive(Default)]
pub(crate) struct WriteBuffer {
    /// The buffer is valid only while the replica is the master of this epoch.
    pub epoch: Epoch,
    /// The newest timestamp in the log, in Unix milliseconds.
    pub log_time: u64,
    pub cache_generation: Generation,
    /// By storage key: the index of the last entry that wrote it, and its value. `None` is a deletion.
    values: HashMap<Box<[u8]>, (Index, Option<Bytes>)>,
    /// The payloads of the closed entries that `values` came from.
    closed_entries: VecDeque<(Index, Bytes)>,
    /// The payload of the next entry, which collects the writes of the current iteration.
    open_entry: Vec<u8>,
    watches: RefCell<Watches>,
}

/// Reads from the write buffer, then the value cache, then the request's fetched records, then the store's caches.
pub(crate) struct MasterSnapshot<'a, S> {
    pub write_buffer: &'a WriteBuffer,
    pub value_cache: &'a ValueCache,
    pub fetched_records: Option<&'a FetchedRecords>,
    pub store: &'a S,
    pub replica: &'a Replica,
    pub durability: Durability,
}

impl WriteBuffer {
    /// Rebuilds the buffer from the entries that `replica` has not applied. `store_time` is its store's log time.
    pub fn from_replica(replica: &Replica, store_time: u64) -> Self {
        let mut buffer = Self { epoch: replica.get_promised_epoch(), log_time: store_time, ..Self::default() };
        for (position, entry) in replica.iter_unapplied_entries() {
            let entry_time = visit_writes(&entry.payload, |key, value| {
                let value = value.map(|value| entry.payload.slice_ref(value));
                buffer.values.insert(key.into(), (position.index, value));
            });
            buffer.log_time = buffer.log_time.max(entry_time);
            buffer.closed_entries.push_back((position.index, entry.payload.clone()));
        }
        buffer
    }

    /// Returns 0 if no entry is open.
    pub fn get_open_entry_bytes(&self) -> usize {
        self.open_entry.len()
    }

    /// Opens an entry at the current log time, unless one is open.
    pub fn open_entry(&mut self) {
        if self.open_entry.is_empty() {
            effects::encode_header(self.log_time, &mut self.open_entry);
        }
    }

    pub fn append_effect(&mut self, effect: Effect<'_>) {
        self.open_entry();
        effects::encode_effect(effect, &mut self.open_entry);
    }

    /// Moves `writes` into the open entry, which will be appended at `entry_index`.
    /// If `writes` is empty, the entry still replicates the log time.
    pub fn append_writes(&mut self, entry_index: Index, writes: &mut WriteSet, value_cache: &mut ValueCache) {
        self.open_entry();
        for (key, value) in writes.drain() {
            self.watches.get_mut().invalidate_key(&key);
            value_cache.apply_write(self.cache_generation, &key, value.as_ref());
            self.append_effect(Effect::Write(&key, value.as_deref()));
            self.values.insert(key, (entry_index, value));
        }
    }

    /// Returns the payload of the open entry, which the caller must append at `entry_index`.
    pub fn close_entry(&mut self, entry_index: Index) -> Bytes {
        let payload = Bytes::copy_from_slice(&self.open_entry);
        self.open_entry.clear();
        self.open_entry.shrink_to(RETAINED_ENTRY_CAPACITY_BYTES);
        self.closed_entries.push_back((entry_index, payload.clone()));
        payload
    }

    /// Removes the writes of the entries up to `applied_index`, which the store now has.
    pub fn remove_applied_entries(&mut self, applied_index: Index) {
        while let Some((entry_index, payload)) = self.closed_entries.pop_front_if(|(index, _)| *index <= applied_index)
        {
            visit_writes(&payload, |key, _| {
                if self.values.get(key).is_some_and(|(write_index, _)| *write_index == entry_index) {
                    self.values.remove(key);
                }
            });
        }
        if self.values.is_empty() {
            self.values.shrink_to(RETAINED_VALUE_CAPACITY);
        }
    }
}

/// A read error counts as a cache miss. The disk read then gets the same error, on a thread that can handle it.
impl<S: Store> Snapshot for MasterSnapshot<'_, S> {
    fn get(&self, key: &[u8]) -> Option<ReadResult<Option<Bytes>>> {
        if let Some((write_index, value)) = self.write_buffer.values.get(key) {
            return Some((value.clone(), *write_index));
        }
        let generation = self.write_buffer.cache_generation;
        if let Some(value) = self.value_cache.get(generation, key) {
            return Some((Some(value), 0));
        }
        let stored_value = match self.fetched_records.and_then(|records| records.values.get(key)) {
            Some(fetched_value) => fetched_value.clone(),
            None => self.store.create_cache_reader().get(key).ok()?,
        };
        if let Some(value) = &stored_value {
            self.value_cache.insert(generation, key, value);
        }
        Some((stored_value, 0))
    }

    fn read_range(&self, scan: &ScanRequest) -> Option<ReadResult<ScanPage>> {
        let mut page = match self.fetched_records.and_then(|records| records.pages.get(scan)) {
            Some(fetched_page) => fetched_page.clone(),
            None => self.store.create_cache_reader().read_range(scan).ok()?,
        };
        let mut last_write_index = 0;
        let writes_in_range = self.write_buffer.values.iter().filter(|(key, _)| scan.contains_key(key));
        let buffered_writes = writes_in_range.map(|(key, (write_index, value))| {
            last_write_index = last_write_index.max(*write_index);
            (&**key, value)
        });
        merge_writes_into_page(&mut page, scan, buffered_writes);
        Some((page, last_write_index))
    }

    fn is_batch_store(&self) -> bool {
        false
    }

    fn watch_key(&self, key: &[u8], watcher_id: u64, key_exists: bool) {
        self.write_buffer.watches.borrow_mut().add_watch(key, watcher_id, key_exists);
    }

    fn is_unchanged(&self, key: &[u8], watcher_id: u64, key_exists: bool) -> bool {
        self.write_buffer.watches.borrow().is_unchanged(key, watcher_id, key_exists)
    }

    fn count_followers(&self, epoch: Epoch, index: Option<Index>) -> Option<(Index, usize)> {
        if self.durability != Durability::Sync && epoch != self.write_buffer.epoch {
            return None;
        }
        let index = index.unwrap_or(self.replica.get_last_position().index);
        Some((index, self.replica.count_followers_at(index)))
    }
}

/// Returns the entry's timestamp.
fn visit_writes<'a>(payload: &'a [u8], mut visit: impl FnMut(&'a [u8], Option<&'a [u8]>)) -> u64 {
    let entry_time = effects::decode(payload, |effect| match effect {
        Effect::Write(key, value) => visit(key, value),
        Effect::Verify(_) => {}
    });
    entry_time.expect("the log holds only entries that this release can decode")
}
