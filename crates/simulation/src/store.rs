//! A model of one replica's RocksDB instance. Its cache misses at random, and a crash loses what was not flushed.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex, MutexGuard};

use bytes::Bytes;
use drystone_encoding::effects::{self, Effect};
use drystone_encoding::{ScanPage, ScanRequest, key};
use drystone_partition::{RecordReader, Store};
use drystone_protocol::control::Digest;
use drystone_protocol::{Position, ReplicaId};
use fastrand::Rng;

const CACHE_MISS_PROBABILITY: f64 = 0.3;

/// The contents of a store or a backup.
#[derive(Clone, Default)]
pub struct StoreContents {
    /// The position of the last applied entry.
    pub position: Position,
    pub log_time: u64,
    records: BTreeMap<Bytes, Bytes>,
}

pub struct MemoryStore {
    replica_id: ReplicaId,
    state: Mutex<StoreState>,
}

struct StoreState {
    current: StoreContents,
    flushed: StoreContents,
    cache_rng: Rng,
}

pub struct MemoryReader<'a> {
    store: &'a MemoryStore,
    is_cache_only: bool,
}

#[derive(Debug)]
pub struct NotCached;

impl MemoryStore {
    pub fn new(replica_id: ReplicaId, contents: StoreContents) -> Arc<Self> {
        let state =
            StoreState { current: contents.clone(), flushed: contents, cache_rng: Rng::with_seed(replica_id.0) };
        Arc::new(Self { replica_id, state: Mutex::new(state) })
    }

    pub fn get_applied_position(&self) -> Position {
        self.lock_state().current.position
    }

    pub fn get_flushed_position(&self) -> Position {
        self.lock_state().flushed.position
    }

    pub fn create_disk_reader(&self) -> MemoryReader<'_> {
        MemoryReader { store: self, is_cache_only: false }
    }

    pub fn apply_entry(&self, position: Position, payload: &Bytes) {
        let contents = &mut self.lock_state().current;
        let entry_time = effects::decode(payload, |effect| match effect {
            Effect::Write(key, Some(value)) => {
                contents.records.insert(payload.slice_ref(key), payload.slice_ref(value));
            }
            Effect::Write(key, None) => {
                contents.records.remove(key);
            }
            Effect::Verify(_) => {}
        });
        contents.log_time = contents.log_time.max(entry_time.expect("the executor writes valid entries"));
        contents.position = position;
    }

    pub fn flush(&self) {
        let mut state = self.lock_state();
        state.flushed = state.current.clone();
    }

    /// Flushes, as a RocksDB checkpoint does.
    pub fn create_checkpoint(&self) -> StoreContents {
        self.flush();
        self.lock_state().current.clone()
    }

    pub fn discard_unflushed_writes(&self) {
        let mut state = self.lock_state();
        state.current = state.flushed.clone();
    }

    pub fn compute_digest(&self, marker: u64) -> Digest {
        let records = &self.lock_state().current.records;
        let mut hasher = DefaultHasher::new();
        records.hash(&mut hasher);
        let key_count = records.keys().filter(|storage_key| key::is_user_key(storage_key)).count() as u64;
        Digest { marker, key_count, hash: format!("{:016x}", hasher.finish()), error: None }
    }

    fn lock_state(&self) -> MutexGuard<'_, StoreState> {
        self.state.lock().expect("a simulation ends at its first panic")
    }
}

impl Store for MemoryStore {
    fn get_replica_id(&self) -> ReplicaId {
        self.replica_id
    }

    fn get_log_time(&self) -> u64 {
        self.lock_state().current.log_time
    }

    fn get_sequence(&self) -> u64 {
        self.get_applied_position().index
    }

    fn create_cache_reader(&self) -> impl RecordReader {
        MemoryReader { store: self, is_cache_only: true }
    }
}

impl MemoryReader<'_> {
    fn read_records<T>(&self, read: impl FnOnce(&BTreeMap<Bytes, Bytes>) -> T) -> Result<T, NotCached> {
        let mut state = self.store.lock_state();
        if self.is_cache_only && state.cache_rng.f64() < CACHE_MISS_PROBABILITY {
            return Err(NotCached);
        }
        Ok(read(&state.current.records))
    }
}

impl RecordReader for MemoryReader<'_> {
    type Error = NotCached;

    fn get(&self, key: &[u8]) -> Result<Option<Bytes>, NotCached> {
        self.read_records(|records| records.get(key).cloned())
    }

    /// The workload's ranges are small, so every range fits in one page.
    fn read_range(&self, scan: &ScanRequest) -> Result<ScanPage, NotCached> {
        self.read_records(|records| {
            let matches = records.iter().filter(|(key, _)| scan.contains_key(key));
            ScanPage { entries: matches.map(|(key, value)| (key.clone(), value.clone())).collect(), next_key: None }
        })
    }

    fn is_batch_store(&self) -> bool {
        false
    }
}
