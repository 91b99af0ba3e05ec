//! The keys that clients have watched on a master. Evicting a watch is safe: that client's `EXEC` fails.

use foldhash::HashMap;

/// Clients do not report when they stop watching. So when the current generation reaches this size, it replaces
/// the previous one, which is evicted.
const MAX_GENERATION_BYTES: usize = 256 << 10;
const ENTRY_OVERHEAD_BYTES: usize = 64;

/// By storage key, then by watcher id: whether the key existed when it was watched.
type WatchersByKey = HashMap<Box<[u8]>, HashMap<u64, bool>>;

#[derive(Default)]
pub(crate) struct Watches {
    /// The current generation, then the previous one.
    generations: [WatchersByKey; 2],
    current_generation_bytes: usize,
}

impl Watches {
    pub fn add_watch(&mut self, key: &[u8], watcher_id: u64, key_exists: bool) {
        if self.current_generation_bytes > MAX_GENERATION_BYTES {
            self.generations[1] = std::mem::take(&mut self.generations[0]);
            self.current_generation_bytes = 0;
        }
        self.current_generation_bytes += key.len() + ENTRY_OVERHEAD_BYTES;
        self.generations[0].entry(key.into()).or_default().insert(watcher_id, key_exists);
    }

    /// Whether `key` has been neither written nor expired since `watcher_id` watched it.
    pub fn is_unchanged(&self, key: &[u8], watcher_id: u64, key_exists: bool) -> bool {
        let mut watcher_maps = self.generations.iter().filter_map(|generation| generation.get(key));
        watcher_maps.any(|watchers| watchers.get(&watcher_id) == Some(&key_exists))
    }

    pub fn invalidate_key(&mut self, key: &[u8]) {
        for generation in &mut self.generations {
            // Saves hashing the key on every write while nothing is watched.
            if !generation.is_empty() {
                generation.remove(key);
            }
        }
    }
}
