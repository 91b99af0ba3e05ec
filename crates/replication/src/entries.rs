//! One replica's in-memory view of its log: the epoch of every entry, and the payloads of the newest entries.

use std::collections::VecDeque;

use drystone_protocol::peer::Entry;
use drystone_protocol::{Epoch, Index, Position};

/// The estimated memory use of an entry, excluding its payload.
const ENTRY_OVERHEAD_BYTES: u64 = 64;

/// Returns the estimated memory use of `entry`, in bytes.
pub(crate) fn get_entry_size(entry: &Entry) -> u64 {
    entry.payload.len() as u64 + ENTRY_OVERHEAD_BYTES
}

/// The positions of a log's entries, without their payloads.
#[derive(Clone, Debug, PartialEq)]
pub struct LogSpan {
    /// The base position, followed by the first position of each later epoch.
    epoch_starts: Vec<Position>,
    last_index: Index,
}

impl LogSpan {
    /// Creates an empty span, whose first entry will follow `base`.
    pub fn new_after(base: Position) -> Self {
        Self { epoch_starts: vec![base], last_index: base.index }
    }

    /// Returns the position immediately before the first retained entry.
    pub fn get_base_position(&self) -> Position {
        self.epoch_starts[0]
    }

    pub fn get_last_position(&self) -> Position {
        Position { epoch: self.epoch_starts[self.epoch_starts.len() - 1].epoch, index: self.last_index }
    }

    /// Returns the first position in the span that has the same epoch as the entry at `index`.
    pub(crate) fn find_epoch_start(&self, index: Index) -> Option<Position> {
        self.epoch_starts.iter().rev().find(|start| start.index <= index && index <= self.last_index).copied()
    }

    pub(crate) fn get_position(&self, index: Index) -> Option<Position> {
        self.find_epoch_start(index).map(|start| Position { epoch: start.epoch, index })
    }

    /// Whether `position` is the base position or the position of a retained entry.
    pub fn contains(&self, position: Position) -> bool {
        self.get_position(position.index) == Some(position)
    }

    /// Truncates the log after `previous_index`, which must be in the span, and appends an entry of `epoch`.
    pub(crate) fn append_after(&mut self, previous_index: Index, epoch: Epoch) {
        let indexes = self.get_base_position().index..=self.last_index;
        assert!(indexes.contains(&previous_index), "previous index {previous_index} is outside the log {indexes:?}");

        if previous_index < self.last_index {
            self.epoch_starts.retain(|start| start.index <= previous_index);
        }
        self.last_index = previous_index + 1;
        if self.get_last_position().epoch != epoch {
            self.epoch_starts.push(Position { epoch, index: self.last_index });
        }
    }

    /// Removes the entries up to and including `index`, which becomes the base.
    pub(crate) fn trim_through(&mut self, index: Index) {
        if let Some(base) = self.get_position(index) {
            self.epoch_starts.retain(|start| start.index > index);
            self.epoch_starts.insert(0, base);
        }
    }
}

pub(crate) struct ReplicaLog {
    pub span: LogSpan,
    /// The newest entries, including every unapplied entry. Each is paired with the value of `cumulative_bytes` before
    /// it was appended, so that the size of any suffix takes one subtraction.
    cache: VecDeque<(u64, Entry)>,
    cumulative_bytes: u64,
}

impl ReplicaLog {
    /// `tail` contains the last entries of `span`.
    pub fn new(span: LogSpan, tail: Vec<Entry>) -> Self {
        let mut log = Self { span, cache: VecDeque::new(), cumulative_bytes: 0 };
        for entry in tail {
            log.push_to_cache(entry);
        }
        log
    }

    pub fn get_last_index(&self) -> Index {
        self.span.last_index
    }

    /// Entries after the returned index are in memory.
    pub fn get_evicted_index(&self) -> Index {
        self.get_last_index() - self.cache.len() as u64
    }

    /// Truncates the log after `previous_index`, and appends `entry`.
    pub fn append_after(&mut self, previous_index: Index, entry: Entry) {
        self.cumulative_bytes -= self.get_bytes_after(previous_index);
        self.cache.truncate((previous_index - self.get_evicted_index()) as usize);
        self.span.append_after(previous_index, entry.epoch);
        self.push_to_cache(entry);
    }

    /// Yields the entries after `index`, which must all be in memory.
    pub fn iter_after(&self, index: Index) -> impl Iterator<Item = &Entry> {
        self.cache.range((index - self.get_evicted_index()) as usize..).map(|(_, entry)| entry)
    }

    /// Returns the total size of the entries after `index`, excluding evicted entries.
    pub fn get_bytes_after(&self, index: Index) -> u64 {
        let cache_index = index.saturating_sub(self.get_evicted_index()) as usize;
        self.cache.get(cache_index).map_or(0, |(bytes_before, _)| self.cumulative_bytes - bytes_before)
    }

    /// Removes the entries up to and including `index` from memory.
    pub fn evict_through(&mut self, index: Index) {
        self.cache.drain(..index.saturating_sub(self.get_evicted_index()) as usize);
    }

    fn push_to_cache(&mut self, entry: Entry) {
        let bytes_before = self.cumulative_bytes;
        self.cumulative_bytes += get_entry_size(&entry);
        self.cache.push_back((bytes_before, entry));
    }
}
