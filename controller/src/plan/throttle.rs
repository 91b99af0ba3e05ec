//! Rate-limits repeated decisions.

use std::collections::HashMap;
use std::hash::Hash;
use std::time::Duration;

use drystone_protocol::Time;

/// Every step recomputes all decisions. A throttle admits each one the first time, and again after its interval.
pub(crate) struct Throttle<K, V> {
    /// The value last admitted for each key, and the time from which it may be repeated.
    entries: HashMap<K, (V, Time)>,
}

impl<K, V> Default for Throttle<K, V> {
    fn default() -> Self {
        Self { entries: HashMap::new() }
    }
}

impl<K: Hash + Eq, V: PartialEq + Clone> Throttle<K, V> {
    /// Returns false if `value` is the last value admitted for `key`, and its interval has not elapsed. Otherwise
    /// records it, and returns true.
    pub fn try_admit(&mut self, key: K, value: &V, interval: Duration, now: Time) -> bool {
        let is_duplicate =
            self.entries.get(&key).is_some_and(|(last_value, expiry)| last_value == value && now < *expiry);
        if !is_duplicate {
            self.entries.insert(key, (value.clone(), now + interval));
        }
        !is_duplicate
    }

    pub fn remove_expired(&mut self, now: Time) {
        self.entries.retain(|_, (_, expiry)| now < *expiry);
    }
}
