//! The set of replicas that one thread drives.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use drystone_protocol::control::{Order, ReplicaCommand, ReplicaReport};
use drystone_protocol::peer::Envelope;
use drystone_protocol::{HostId, PartitionId, Position, ReplicaId, ReplicaIdentity, Time};

use crate::host_log::{LogRecord, RecoveredReplica};
use crate::replica::{MAX_BACKLOG_BYTES, ReplicaContext};
use crate::{Outbox, RecordSequence, Replica, ReplicaTask, SharedLeases, TaskResult};

/// Committed entries are handed to the store only on a tick, so that each write to the store is a batch.
const BUSY_TICK_INTERVAL: Duration = Duration::from_millis(5);
const IDLE_TICK_INTERVAL: Duration = Duration::from_millis(100);

/// When the unapplied entries of all replicas exceed this size, each replica is limited to an equal share of it.
/// Replicas below their share continue to accept entries.
const MAX_NODE_BACKLOG_BYTES: u64 = 24 << 20;

/// Dispatches inputs to its replicas, and collects their output in `outbox`.
pub struct Node {
    pub outbox: Outbox,
    leases: SharedLeases,
    replicas: BTreeMap<PartitionId, Replica>,
    /// Partitions whose store is being created.
    pending_creations: BTreeSet<PartitionId>,
    /// Partitions that have had input since the last [`Self::advance`].
    dirty_partitions: Vec<PartitionId>,
    partitions_awaiting_sync: Vec<PartitionId>,
    /// The sequence number of the last fsynced record.
    synced_sequence: RecordSequence,
    last_tick_at: Time,
    is_busy: bool,
}

impl Node {
    pub fn new(leases: SharedLeases, recovered_replicas: Vec<RecoveredReplica>, now: Time) -> Self {
        let mut outbox = Outbox::default();
        let mut context = ReplicaContext { outbox: &mut outbox, leases: &leases, synced_sequence: 0, now };
        let mut replicas = BTreeMap::new();
        for recovered_replica in recovered_replicas {
            let partition = recovered_replica.identity.partition;
            replicas.insert(partition, Replica::recover(recovered_replica, &mut context));
        }

        Self {
            outbox,
            leases,
            replicas,
            pending_creations: BTreeSet::new(),
            dirty_partitions: Vec::new(),
            partitions_awaiting_sync: Vec::new(),
            synced_sequence: 0,
            last_tick_at: now,
            is_busy: true,
        }
    }

    pub fn get_replica(&self, partition: PartitionId) -> Option<&Replica> {
        self.replicas.get(&partition)
    }

    pub fn iter_replicas(&self) -> impl Iterator<Item = &Replica> {
        self.replicas.values()
    }

    pub fn build_reports(&self) -> Vec<ReplicaReport> {
        self.iter_replicas().filter_map(|replica| replica.build_report(self.synced_sequence)).collect()
    }

    /// Whether this node is the active master of `partition` and its lease is valid at `now`. If so, data read before
    /// `now` was current. The caller must therefore read the clock after reading the data.
    pub fn has_lease(&mut self, partition: PartitionId, now: Time) -> bool {
        self.replicas.get_mut(&partition).is_some_and(|replica| replica.has_lease(&self.leases, now))
    }

    /// Appends an entry with `payload`, and returns its position. Panics unless the replica is an active master.
    pub fn propose(&mut self, partition: PartitionId, payload: Bytes) -> Position {
        self.dirty_partitions.push(partition);
        let replica = self.replicas.get_mut(&partition).expect("proposals require a local replica of the partition");
        replica.propose(payload, &mut self.outbox)
    }

    /// Executes a controller's `order`, unless it is for another replica or for an epoch below the promised one.
    pub fn handle_command(&mut self, order: Order, now: Time) {
        let Order { partition, replica: replica_id, epoch, command } = order;
        let Some(command) = command else { return };
        if let ReplicaCommand::Create(lineage) = command {
            return self.create_replica(partition, lineage);
        }

        let Some(replica) = self.get_replica(partition) else { return };
        let identity = replica.get_identity();
        if Some(identity.replica) != replica_id || replica.get_promised_epoch() > epoch {
            return;
        }

        match command {
            ReplicaCommand::Drop(()) => self.remove_replica(identity, ReplicaTask::Destroy),
            command => self.with_replica(partition, identity.replica, now, |replica, context| {
                replica.handle_command(epoch, command, context);
            }),
        }
    }

    pub fn handle_message(&mut self, sender_host: &HostId, message: Envelope, now: Time) {
        self.with_replica(message.partition, message.to, now, |replica, context| {
            replica.handle_message(sender_host, message, context);
        });
    }

    pub fn handle_task_result(&mut self, identity: ReplicaIdentity, result: TaskResult, now: Time) {
        self.with_replica(identity.partition, identity.replica, now, |replica, context| {
            replica.handle_task_result(result, context);
        });
    }

    /// Call this once an empty store requested in [`Outbox::stores_to_create`] is durable.
    pub fn handle_store_created(&mut self, identity: ReplicaIdentity, now: Time) {
        let synced_sequence = self.synced_sequence;
        let mut context = ReplicaContext { outbox: &mut self.outbox, leases: &self.leases, synced_sequence, now };
        self.replicas.insert(identity.partition, Replica::create(identity, &mut context));
        self.pending_creations.remove(&identity.partition);
        self.dirty_partitions.push(identity.partition);
    }

    /// Call this once the records up to and including `sequence` have been fsynced.
    pub fn handle_log_synced(&mut self, sequence: RecordSequence) {
        self.synced_sequence = sequence;
        self.dirty_partitions.append(&mut self.partitions_awaiting_sync);
    }

    /// Returns the deadline for calling [`Self::advance`], even if there is no input.
    pub fn get_next_tick_time(&self) -> Time {
        let interval = if self.is_busy { BUSY_TICK_INTERVAL } else { IDLE_TICK_INTERVAL };
        self.last_tick_at + interval
    }

    /// Processes all input since the last call, and fills `outbox`. Returns whether this call was a tick, which
    /// advances every replica and not only those with input.
    pub fn advance(&mut self, now: Time) -> bool {
        let had_input = !self.dirty_partitions.is_empty();
        self.is_busy |= had_input;

        let is_tick = now >= self.get_next_tick_time();
        if is_tick {
            self.dirty_partitions.clear();
            self.dirty_partitions.extend(self.replicas.keys());
            self.partitions_awaiting_sync.clear();
            self.update_backlog_limits();
            self.last_tick_at = now;
            self.is_busy = had_input;
        } else {
            self.dirty_partitions.sort_unstable();
            self.dirty_partitions.dedup();
        }

        let synced_sequence = self.synced_sequence;
        for partition in self.dirty_partitions.drain(..) {
            self.outbox.changed_partitions.push(partition);
            let Some(replica) = self.replicas.get_mut(&partition) else { continue };
            let mut context = ReplicaContext { outbox: &mut self.outbox, leases: &self.leases, synced_sequence, now };
            replica.advance(is_tick, &mut context);
            self.is_busy |= replica.has_entries_to_apply();
            if replica.is_awaiting_sync(synced_sequence) {
                self.partitions_awaiting_sync.push(partition);
            }
        }
        is_tick
    }

    fn update_backlog_limits(&mut self) {
        let total_backlog_bytes: u64 = self.iter_replicas().map(Replica::get_backlog_bytes).sum();
        let limit = if total_backlog_bytes > MAX_NODE_BACKLOG_BYTES {
            (MAX_NODE_BACKLOG_BYTES / self.replicas.len() as u64).min(MAX_BACKLOG_BYTES)
        } else {
            MAX_BACKLOG_BYTES
        };
        for replica in self.replicas.values_mut() {
            replica.backlog_limit = limit;
        }
    }

    /// Requests an empty store, unless `partition` has a replica of `lineage` or later. A replica of an earlier lineage
    /// is quarantined.
    fn create_replica(&mut self, partition: PartitionId, lineage: u32) {
        match self.get_replica(partition).map(Replica::get_identity) {
            Some(identity) if identity.lineage >= lineage => return,
            Some(identity) => self.remove_replica(identity, ReplicaTask::Quarantine),
            None => {}
        }
        if self.pending_creations.insert(partition) {
            self.outbox.stores_to_create.push((partition, lineage));
        }
    }

    fn remove_replica(&mut self, identity: ReplicaIdentity, cleanup_task: ReplicaTask) {
        self.replicas.remove(&identity.partition);
        self.leases.lock().remove_replica(identity.replica);
        self.outbox.push_record(LogRecord::new_remove(identity.replica));
        self.outbox.tasks.push((identity, cleanup_task));
        self.outbox.changed_partitions.push(identity.partition);
    }

    /// Runs `handler` on the replica `replica_id`. Does nothing if that replica is not on this node, even if another
    /// replica of `partition` is.
    fn with_replica(
        &mut self,
        partition: PartitionId,
        replica_id: ReplicaId,
        now: Time,
        handler: impl FnOnce(&mut Replica, &mut ReplicaContext<'_>),
    ) {
        if let Some(replica) = self.replicas.get_mut(&partition)
            && replica.get_identity().replica == replica_id
        {
            let synced_sequence = self.synced_sequence;
            let mut context = ReplicaContext { outbox: &mut self.outbox, leases: &self.leases, synced_sequence, now };
            handler(replica, &mut context);
            self.dirty_partitions.push(partition);
        }
    }
}
