//! The I/O that replicas request from their driver, and the results that the driver returns.

use std::collections::BTreeMap;

use drystone_protocol::peer::{Entry, Envelope};
use drystone_protocol::{HostId, Index, PartitionId, Position, ReplicaIdentity};

use crate::host_log::LogRecord;

/// The sequence number of a log record within one node. The first record is 1.
pub type RecordSequence = u64;

/// A node's output. The driver drains the public fields after every [`crate::Node::advance`].
#[derive(Default)]
pub struct Outbox {
    /// Records to append to the host log, in order. After the fsync, pass the value that [`Self::get_last_sequence`]
    /// returned when they were drained to [`crate::Node::handle_log_synced`].
    pub records: Vec<LogRecord>,
    /// Whether anything is waiting for one of `records`. If not, they may stay queued until the next tick.
    pub needs_immediate_flush: bool,
    pub messages: BTreeMap<HostId, Vec<Envelope>>,
    pub tasks: Vec<(ReplicaIdentity, ReplicaTask)>,
    /// For each partition and lineage, create an empty store with a new random replica id, then call
    /// [`crate::Node::handle_store_created`].
    pub stores_to_create: Vec<(PartitionId, u32)>,
    /// Partitions whose held requests and pending replies must be re-evaluated.
    pub changed_partitions: Vec<PartitionId>,
    last_sequence: RecordSequence,
}

#[derive(Debug, PartialEq)]
pub enum ReplicaTask {
    /// Write the committed `entries`, which end at `last_position`, to the store. Returns [`TaskResult::Applied`].
    Apply { entries: Vec<Entry>, last_position: Position },
    /// Read entries from the host log, starting at this index. Returns [`TaskResult::Read`].
    Read(Index),
    /// Durably replace the store with a backup at `min_index` or later. Returns [`TaskResult::Restored`].
    Restore { min_index: Index, source: RestoreSource },
    /// Ensure that the bucket has a valid backup at this index or later.
    Backup(Index),
    /// Delete the store.
    Destroy,
    /// Stop using the store, but keep its files.
    Quarantine,
}

/// The data that a restore may use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RestoreSource {
    /// Backups of the replica's lineage.
    Backups,
    /// Backups of earlier lineages too, for a forced recovery.
    AnyLineage,
    /// A backup if one exists, and otherwise the table's load source.
    BackupsOrLoadSource,
}

#[derive(Debug)]
pub enum TaskResult {
    /// The store has applied the entries up to and including this index.
    Applied(Index),
    /// `entries` is empty if the entry at `first_index` has been trimmed.
    Read { first_index: Index, entries: Vec<Entry> },
    /// The position of the restored backup, or `None` if no suitable backup was restored.
    Restored(Option<Position>),
    /// The host log has removed the entries up to and including this index. No task requests this result.
    Trimmed(Index),
}

impl Outbox {
    /// Returns the sequence number of the last record that was queued.
    pub fn get_last_sequence(&self) -> RecordSequence {
        self.last_sequence
    }

    /// Queues `record` for the host log, and returns its sequence number.
    pub(crate) fn push_record(&mut self, record: LogRecord) -> RecordSequence {
        self.records.push(record);
        self.last_sequence += 1;
        self.needs_immediate_flush = true;
        self.last_sequence
    }

    pub(crate) fn push_message(&mut self, host: &HostId, message: Envelope) {
        if let Some(queue) = self.messages.get_mut(host) {
            queue.push(message);
        } else {
            self.messages.insert(host.clone(), vec![message]);
        }
    }
}
