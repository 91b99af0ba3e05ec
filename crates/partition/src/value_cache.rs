//! An event loop's cache of the values that its masters have read. A hit takes a tenth of the time of a RocksDB read.
//!
//! Every write on a master passes through the cache, so an entry is current for as long as its write buffer exists.

use std::cell::RefCell;
use std::hash::{Hash, Hasher};

use bytes::Bytes;
use foldhash::fast::RandomState;
use quick_cache::unsync::{Cache, DefaultLifecycle};
use quick_cache::{Equivalent, Weighter};
use smallvec::SmallVec;

/// A larger entry would evict many others, and copying it costs more than looking it up in RocksDB.
const MAX_ENTRY_BYTES: usize = 16 << 10;
/// An entry's slot in the cache's tables, plus its allocation's header and padding.
const ENTRY_OVERHEAD_BYTES: usize = 176;

/// Identifies one write buffer. A partition's next write buffer gets a new generation, so the entries of the old one
/// are never hit again and age out.
pub(crate) type Generation = u64;

pub(crate) struct ValueCache {
    cache: RefCell<Cache<OwnedKey, Bytes, EntryWeighter, RandomState>>,
    last_generation: Generation,
}

/// Most keys are stored inline, so a hit touches few cache lines.
#[derive(PartialEq, Eq)]
struct OwnedKey(Generation, SmallVec<u8, 40>);

#[derive(Hash)]
struct BorrowedKey<'a>(Generation, &'a [u8]);

struct EntryWeighter;

impl ValueCache {
    pub fn new(capacity_bytes: usize) -> Self {
        let cache =
            Cache::with(capacity_bytes as u64, EntryWeighter, RandomState::default(), DefaultLifecycle::default());
        Self { cache: cache.into(), last_generation: 0 }
    }

    pub fn allocate_generation(&mut self) -> Generation {
        self.last_generation += 1;
        self.last_generation
    }

    pub fn get_used_bytes(&self) -> u64 {
        self.cache.borrow().weight()
    }

    pub fn get(&self, generation: Generation, key: &[u8]) -> Option<Bytes> {
        self.cache.borrow().get(&BorrowedKey(generation, key)).cloned()
    }

    /// `value` must be the key's current value, and must not share its allocation.
    pub fn insert(&self, generation: Generation, key: &[u8], value: &Bytes) {
        if key.len() + value.len() <= MAX_ENTRY_BYTES {
            self.cache.borrow_mut().insert(OwnedKey(generation, key.into()), value.clone());
        }
    }

    /// Updates `key` only if it is cached, so that a key that is never read uses no space.
    /// `value` is copied, because it may be a slice of a client's whole input buffer.
    pub fn apply_write(&mut self, generation: Generation, key: &[u8], value: Option<&Bytes>) {
        let cache = self.cache.get_mut();
        let Some(mut cached_value) = cache.get_mut(&BorrowedKey(generation, key)) else { return };
        if let Some(value) = value
            && value.len() <= cached_value.len()
        {
            *cached_value = Bytes::copy_from_slice(value);
            return;
        }

        // The cache evicts only on insertion, so a value that grows is inserted again.
        drop(cached_value);
        cache.remove(&BorrowedKey(generation, key));
        if let Some(value) = value
            && value.len() <= MAX_ENTRY_BYTES
        {
            self.insert(generation, key, &Bytes::copy_from_slice(value));
        }
    }
}

impl Hash for OwnedKey {
    fn hash<H: Hasher>(&self, state: &mut H) {
        BorrowedKey(self.0, &self.1).hash(state);
    }
}

impl Equivalent<OwnedKey> for BorrowedKey<'_> {
    fn equivalent(&self, other: &OwnedKey) -> bool {
        self.0 == other.0 && *self.1 == *other.1
    }
}

impl Weighter<OwnedKey, Bytes> for EntryWeighter {
    fn weight(&self, key: &OwnedKey, value: &Bytes) -> u64 {
        let key_heap_bytes = if key.1.spilled() { key.1.len() } else { 0 };
        (ENTRY_OVERHEAD_BYTES + key_heap_bytes + value.len()) as u64
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::prelude::*;

    use super::*;

    const CAPACITY_BYTES: usize = 4 * MAX_ENTRY_BYTES;

    proptest! {
        #[test]
        fn a_cache_hit_is_never_stale_and_the_cache_size_is_bounded(
            steps in prop::collection::vec(
                (1..3u64, 0..12u8, any::<bool>(), prop::option::of(0..2 * MAX_ENTRY_BYTES)),
                0..200,
            ),
        ) {
            let mut cache = ValueCache::new(CAPACITY_BYTES);
            let mut expected_values = HashMap::new();
            for (step_index, (generation, key, is_write, value_length)) in steps.into_iter().enumerate() {
                let expected_value = expected_values.entry((generation, key)).or_insert(None);
                if is_write {
                    *expected_value = value_length.map(|length| Bytes::from(vec![step_index as u8; length]));
                    cache.apply_write(generation, &[key], expected_value.as_ref());
                } else if let Some(cached_value) = cache.get(generation, &[key]) {
                    prop_assert_eq!(&Some(cached_value), expected_value);
                } else if let Some(value) = expected_value {
                    cache.insert(generation, &[key], value);
                }
                prop_assert!(cache.get_used_bytes() <= CAPACITY_BYTES as u64);
            }
        }
    }
}
