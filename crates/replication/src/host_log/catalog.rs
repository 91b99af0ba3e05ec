//! The in-memory index of the host log. Both writing and replay build it with [`Catalog::apply_record`].

use std::collections::{BTreeMap, VecDeque};

use drystone_protocol::{Index, Position, ReplicaId, ReplicaIdentity};

use super::format::{EntryRecord, LogRecord, PromiseRecord, RecordBody};
use crate::entries::LogSpan;

/// A record's segment number and file offset. It is limited to 8 bytes because every retained entry has one.
#[derive(Clone, Copy)]
pub(super) struct RecordLocation {
    pub segment: u32,
    pub offset: u32,
}

/// What the host log contains for one replica.
pub(super) struct CatalogEntry {
    pub promise: PromiseRecord,
    pub span: LogSpan,
    /// The location of each entry after the base of `span`, in index order.
    pub locations: VecDeque<RecordLocation>,
}

#[derive(Default)]
pub(super) struct Catalog {
    pub replicas: BTreeMap<ReplicaId, CatalogEntry>,
}

impl CatalogEntry {
    fn reset_to_base(&mut self, base: Position) {
        self.span = LogSpan::new_after(base);
        self.locations.clear();
    }

    /// Returns the index of the replica's last entry in `segment` or an earlier segment, if there is one.
    pub fn get_last_index_through(&self, segment: u32) -> Option<Index> {
        let entry_count = self.locations.partition_point(|location| location.segment <= segment);
        (entry_count > 0).then(|| self.span.get_base_position().index + entry_count as u64)
    }

    /// Removes the entries up to and including `index`.
    pub fn trim_through(&mut self, index: Index) {
        self.locations.drain(..(index - self.span.get_base_position().index) as usize);
        self.span.trim_through(index);
    }
}

impl Catalog {
    /// Returns each replica that has entries in `segment` or an earlier segment, with the last such index.
    pub fn get_last_indexes_through(&self, segment: u32) -> Vec<(ReplicaIdentity, Index)> {
        let mut last_indexes = Vec::new();
        for catalog_entry in self.replicas.values() {
            if let Some(last_index) = catalog_entry.get_last_index_through(segment) {
                last_indexes.push((catalog_entry.promise.identity, last_index));
            }
        }
        last_indexes
    }

    /// Updates the catalog for `record`, which is stored at `location`.
    pub fn apply_record(&mut self, record: &LogRecord, location: RecordLocation) {
        match (&record.body, self.replicas.get_mut(&record.replica)) {
            (Some(RecordBody::Promise(promise)), Some(catalog_entry)) => catalog_entry.promise = *promise,
            (Some(RecordBody::Promise(promise)), None) => {
                let span = LogSpan::new_after(Position::default());
                let catalog_entry = CatalogEntry { promise: *promise, span, locations: VecDeque::new() };
                self.replicas.insert(record.replica, catalog_entry);
            }
            (Some(RecordBody::Entry(EntryRecord { previous, entry })), Some(catalog_entry)) => {
                // If `previous` is missing, the preceding entries were in a trimmed segment or in a restored backup.
                if !catalog_entry.span.contains(*previous) {
                    catalog_entry.reset_to_base(*previous);
                }
                let retained_count = previous.index - catalog_entry.span.get_base_position().index;
                catalog_entry.locations.truncate(retained_count as usize);
                catalog_entry.locations.push_back(location);
                catalog_entry.span.append_after(previous.index, entry.epoch);
            }
            (Some(RecordBody::Reset(())), Some(catalog_entry)) => catalog_entry.reset_to_base(Position::default()),
            (Some(RecordBody::Remove(())), _) => {
                self.replicas.remove(&record.replica);
            }
            _ => {}
        }
    }
}
