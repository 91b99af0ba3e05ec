//! One replica's state machine. `follower` receives the log, `master` sends it, and this file has the shared state.

mod follower;
mod master;

use std::collections::VecDeque;
use std::time::Duration;

use drystone_protocol::control::{BecomeMaster, ReplicaCommand, ReplicaReport, SealReport};
use drystone_protocol::peer::{Entry, Envelope, MessageBody};
use drystone_protocol::{Epoch, HostId, Index, Member, Position, ReplicaId, ReplicaIdentity, Time};

use self::follower::Upstream;
use self::master::MasterState;
use crate::entries::{LogSpan, ReplicaLog, get_entry_size};
use crate::host_log::{LogRecord, RecoveredReplica, RetentionIndexes};
use crate::progress::FollowerProgress;
use crate::{Outbox, RecordSequence, ReplicaTask, RestoreSource, SharedLeases, TaskResult};

/// The backlog is the unapplied entries, which stay in memory. Above this size, the replica accepts no more entries.
pub(crate) const MAX_BACKLOG_BYTES: u64 = 8 << 20;
/// Applied entries stay in memory for a follower whose unsent entries total less than this size.
const MAX_SEND_CACHE_BYTES: u64 = 2 << 20;

/// Larger batches cost the store less per key. After one batch, the next is therefore delayed until `APPLY_INTERVAL`
/// has elapsed or the backlog reaches `APPLY_THRESHOLD_BYTES`.
const APPLY_INTERVAL: Duration = Duration::from_millis(100);
const APPLY_THRESHOLD_BYTES: u64 = 512 << 10;

/// The node state that a replica uses while it handles one input.
pub(crate) struct ReplicaContext<'a> {
    pub outbox: &'a mut Outbox,
    pub leases: &'a SharedLeases,
    /// The sequence number of the last fsynced record.
    pub synced_sequence: RecordSequence,
    pub now: Time,
}

/// The status of a log entry that a client's reply depends on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CommitStatus {
    Pending,
    /// The entry has reached the table's durability level, so the reply may be sent.
    Safe,
    /// The entry was truncated, or this replica can no longer determine whether it was committed.
    Unknown,
}

/// A replica's role in its promised epoch.
enum Role {
    Follower,
    /// Designated as master, and waiting for the log transfer to reach `required_position`.
    MasterElect(BecomeMaster),
    /// Transferring its log to the new master.
    TransferSource(FollowerProgress),
    Master(MasterState),
}

pub struct Replica {
    identity: ReplicaIdentity,
    /// Messages and orders of lower epochs are ignored.
    promised_epoch: Epoch,
    /// The sequence number of the record that created the replica.
    creation_sequence: RecordSequence,
    /// The sequence number of the newest promise record.
    promise_sequence: RecordSequence,
    role: Role,
    upstream: Option<Upstream>,
    /// The seal, and the last record that must be fsynced before the seal is reported.
    seal: Option<(SealReport, RecordSequence)>,
    /// The promised epoch at the last restart. Cleared once an entry of a later epoch is durable.
    restart_epoch: Option<Epoch>,
    log: ReplicaLog,
    /// Each entry record that is not yet fsynced, and the index that its fsync makes durable.
    unsynced_records: VecDeque<(RecordSequence, Index)>,
    durable_index: Index,
    commit_index: Index,
    /// The last index submitted to the store.
    applying_index: Index,
    /// The last index that the store has confirmed.
    applied_index: Index,
    next_apply_at: Time,
    /// The backlog limit in bytes. The node lowers it while the total backlog of its replicas is too large.
    pub(crate) backlog_limit: u64,
    retention_indexes: RetentionIndexes,
    /// The newest entry that this replica's clients may be waiting for.
    last_proposed_position: Position,
    is_restoring: bool,
}

impl Replica {
    /// Creates a replica with an empty log, whose store is at `store_position`.
    fn new(identity: ReplicaIdentity, store_position: Position) -> Self {
        Self {
            identity,
            promised_epoch: Epoch(0),
            creation_sequence: 0,
            promise_sequence: 0,
            role: Role::Follower,
            upstream: None,
            seal: None,
            restart_epoch: None,
            log: ReplicaLog::new(LogSpan::new_after(store_position), Vec::new()),
            unsynced_records: VecDeque::new(),
            durable_index: store_position.index,
            commit_index: store_position.index,
            applying_index: store_position.index,
            applied_index: store_position.index,
            next_apply_at: Time(0),
            backlog_limit: MAX_BACKLOG_BYTES,
            retention_indexes: RetentionIndexes::default(),
            last_proposed_position: Position::default(),
            is_restoring: false,
        }
    }

    /// Creates an empty replica, and queues the log record of its creation.
    pub(crate) fn create(identity: ReplicaIdentity, context: &mut ReplicaContext<'_>) -> Self {
        let mut replica = Self::new(identity, Position::default());
        replica.record_promise(context);
        replica.creation_sequence = replica.promise_sequence;
        replica
    }

    /// Resumes a replica after a restart.
    pub(crate) fn recover(recovered_replica: RecoveredReplica, context: &mut ReplicaContext<'_>) -> Self {
        let RecoveredReplica { identity, promised_epoch, store_position, span, unapplied_entries } = recovered_replica;
        let mut replica = Self::new(identity, store_position);
        replica.promised_epoch = promised_epoch;
        replica.restart_epoch = Some(promised_epoch);
        replica.durable_index = span.get_last_position().index;
        replica.log = ReplicaLog::new(span, unapplied_entries);
        context.leases.lock().record_promise(identity.replica, promised_epoch);
        replica
    }

    pub fn get_identity(&self) -> ReplicaIdentity {
        self.identity
    }

    pub fn get_promised_epoch(&self) -> Epoch {
        self.promised_epoch
    }

    pub fn get_last_position(&self) -> Position {
        self.log.span.get_last_position()
    }

    pub fn get_position(&self, index: Index) -> Option<Position> {
        self.log.span.get_position(index)
    }

    pub fn get_applied_index(&self) -> Index {
        self.applied_index
    }

    /// Whether the store has applied an entry or been restored from a backup.
    pub fn has_data(&self) -> bool {
        self.applied_index > 0
    }

    /// Whether the replica may serve follower reads. A restart reverts the store to its last flush, so a replica with a
    /// `restart_epoch` may not.
    pub fn is_readable(&self) -> bool {
        self.has_data()
            && !self.is_restoring
            && self.restart_epoch.is_none()
            && self.get_backlog_bytes() < MAX_BACKLOG_BYTES
    }

    pub fn get_retention_indexes(&self) -> RetentionIndexes {
        self.retention_indexes
    }

    /// Yields the entries that the store may not have yet. Reads on a master must include their effects.
    pub fn iter_unapplied_entries(&self) -> impl Iterator<Item = (Position, &Entry)> {
        let entries = (self.applied_index + 1..).zip(self.log.iter_after(self.applied_index));
        entries.map(|(index, entry)| (Position { epoch: entry.epoch, index }, entry))
    }

    /// Returns the status of the entry that was appended at `position`.
    pub fn get_commit_status(&self, position: Position) -> CommitStatus {
        let span = &self.log.span;
        let safe_index = match &self.role {
            Role::Master(master) => master.reply_index.max(self.commit_index),
            _ => self.commit_index,
        };
        if position.index <= safe_index {
            let base = span.get_base_position();
            let is_trimmed = position.index < base.index && position.epoch == base.epoch;
            return if is_trimmed || span.contains(position) { CommitStatus::Safe } else { CommitStatus::Unknown };
        }

        // Epochs never decrease along a log, so `position` cannot follow a committed entry of a later epoch.
        let is_superseded =
            span.get_position(self.commit_index).is_some_and(|commit_position| commit_position.epoch > position.epoch);
        if is_superseded { CommitStatus::Unknown } else { CommitStatus::Pending }
    }

    /// Returns `None` until the creation record is fsynced: the controller must not learn an id that a crash could
    /// erase.
    pub(crate) fn build_report(&self, synced_sequence: RecordSequence) -> Option<ReplicaReport> {
        if self.creation_sequence > synced_sequence {
            return None;
        }

        let master = self.build_master_report();
        let durable_seal = self.seal.filter(|(_, sequence)| self.promise_sequence.max(*sequence) <= synced_sequence);
        let has_pending_replies =
            master.is_none() && self.get_commit_status(self.last_proposed_position) == CommitStatus::Pending;
        Some(ReplicaReport {
            identity: self.identity,
            promised_epoch: self.promised_epoch,
            seal: durable_seal.map(|(seal, _)| seal),
            master,
            restart_epoch: self.restart_epoch,
            restoring: self.is_restoring,
            has_pending_replies,
            has_data: self.has_data(),
        })
    }

    /// Executes a controller's `command`. The caller ensures that `epoch` is at least `promised_epoch`.
    pub(crate) fn handle_command(&mut self, epoch: Epoch, command: ReplicaCommand, context: &mut ReplicaContext<'_>) {
        match command {
            ReplicaCommand::ForceRestore(min_index) => {
                return self.start_restore(min_index, RestoreSource::AnyLineage, context);
            }
            ReplicaCommand::LoadInitialData(can_use_load_source) => {
                let source =
                    if can_use_load_source { RestoreSource::BackupsOrLoadSource } else { RestoreSource::Backups };
                return self.start_restore(Position::INITIAL_LOAD_POSITION.index, source, context);
            }
            ReplicaCommand::SetLineage(lineage) => {
                if lineage > self.identity.lineage {
                    self.identity.lineage = lineage;
                    self.record_promise(context);
                }
                return;
            }
            _ => self.promise_epoch(epoch, context),
        }

        // An entry of `epoch` in the log is the durable record that the epoch's log transfer has completed. Checking
        // for it ensures that a master leads an epoch only once. Otherwise, after a restart, it could assign the same
        // position to a different entry.
        let is_before_transfer = matches!(self.role, Role::Follower) && self.get_last_position().epoch < epoch;
        match command {
            ReplicaCommand::Seal(old_master) if is_before_transfer && self.seal.is_none() => {
                let remaining_lease = context.leases.lock().get_remaining_lease(&old_master, context.now);
                let lease_micros = remaining_lease.as_micros() as u64;
                let required_sequence = self.unsynced_records.back().map_or(0, |(sequence, _)| *sequence);
                let seal = SealReport { last_position: self.get_last_position(), lease_micros };
                self.seal = Some((seal, required_sequence));
            }
            ReplicaCommand::TransferLog(new_master) if is_before_transfer => {
                self.role = Role::TransferSource(FollowerProgress::new(new_master, self.log.get_last_index()));
            }
            ReplicaCommand::BecomeMaster(lead) if is_before_transfer => self.role = Role::MasterElect(lead),
            ReplicaCommand::Activate(activate) => self.handle_activate(activate),
            _ => {}
        }
    }

    pub(crate) fn handle_message(&mut self, sender_host: &HostId, message: Envelope, context: &mut ReplicaContext<'_>) {
        if message.epoch < self.promised_epoch {
            return;
        }
        self.promise_epoch(message.epoch, context);

        match message.body {
            Some(MessageBody::Append(append)) if self.accept_upstream(sender_host, message.from, context) => {
                self.handle_append(append, context);
            }
            Some(MessageBody::Restore(min_index)) if self.accept_upstream(sender_host, message.from, context) => {
                self.handle_restore_request(min_index, context);
            }
            Some(MessageBody::Ack(ack)) => self.handle_ack(message.from, ack, context),
            Some(MessageBody::Reject(reject)) => self.handle_reject(message.from, reject, context),
            Some(MessageBody::RequestBackup(min_index)) => {
                context.outbox.tasks.push((self.identity, ReplicaTask::Backup(min_index)));
            }
            _ => {}
        }
    }

    pub(crate) fn handle_task_result(&mut self, result: TaskResult, context: &mut ReplicaContext<'_>) {
        match result {
            TaskResult::Applied(index) => self.applied_index = self.applied_index.max(index),
            TaskResult::Read { first_index, entries } => self.handle_read(first_index, &entries, context),
            TaskResult::Restored(position) => self.handle_restore_result(position, context),
            TaskResult::Trimmed(index) => self.log.span.trim_through(index),
        }
    }

    /// Processes the state changes since the last call. Work that benefits from batching runs only if `is_tick` is set.
    pub(crate) fn advance(&mut self, is_tick: bool, context: &mut ReplicaContext<'_>) {
        self.update_durable_index(context.synced_sequence);
        self.try_become_master(context);
        self.update_commit_index(context.now);
        if is_tick || !self.can_defer_flush() {
            self.send_appends(is_tick, context);
        }
        self.send_ack_if_needed(context);

        if is_tick {
            self.apply_committed_entries(context);
            self.evict_applied_entries();
        }
    }

    /// Returns the total size of the unapplied entries.
    pub(crate) fn get_backlog_bytes(&self) -> u64 {
        self.log.get_bytes_after(self.applied_index)
    }

    /// Whether committed, durable entries remain unapplied, so that a tick has work even without further input.
    pub(crate) fn has_entries_to_apply(&self) -> bool {
        self.applied_index < self.commit_index.min(self.durable_index)
    }

    pub(crate) fn is_awaiting_sync(&self, synced_sequence: RecordSequence) -> bool {
        !self.unsynced_records.is_empty() || self.promise_sequence > synced_sequence
    }

    fn update_durable_index(&mut self, synced_sequence: RecordSequence) {
        while let Some((_, index)) = self.unsynced_records.pop_front_if(|(sequence, _)| *sequence <= synced_sequence) {
            self.durable_index = self.durable_index.max(index);
        }

        if let Some(restart_epoch) = self.restart_epoch
            && let Some(durable_position) = self.log.span.get_position(self.durable_index)
            && durable_position.epoch > restart_epoch
        {
            self.restart_epoch = None;
        }
    }

    /// If `epoch` is higher than `promised_epoch`, promises it and reverts to being a follower.
    fn promise_epoch(&mut self, epoch: Epoch, context: &mut ReplicaContext<'_>) {
        if epoch > self.promised_epoch {
            self.promised_epoch = epoch;
            self.retention_indexes.responsive_replicas = RetentionIndexes::NONE.responsive_replicas;
            self.role = Role::Follower;
            self.upstream = None;
            self.seal = None;
            self.record_promise(context);
        }
    }

    fn record_promise(&mut self, context: &mut ReplicaContext<'_>) {
        // Lease grants must stop covering older masters before any other process can observe the promise.
        context.leases.lock().record_promise(self.identity.replica, self.promised_epoch);
        self.promise_sequence = context.outbox.push_record(LogRecord::new_promise(self.identity, self.promised_epoch));
    }

    /// Truncates the log after `previous`, and appends `entry`.
    fn append_after(&mut self, previous: Position, entry: Entry, outbox: &mut Outbox) {
        assert!(
            previous.index >= self.commit_index,
            "partition {}: cannot truncate the log to index {}, below commit index {}",
            self.identity.partition,
            previous.index,
            self.commit_index
        );
        if previous.index < self.log.get_last_index() {
            self.durable_index = self.durable_index.min(previous.index);
            for (_, index) in &mut self.unsynced_records {
                *index = previous.index.min(*index);
            }
        }

        let sequence = outbox.push_record(LogRecord::new_entry(self.identity.replica, previous, entry.clone()));
        self.unsynced_records.push_back((sequence, previous.index + 1));
        self.log.append_after(previous.index, entry);
    }

    /// Submits the next batch of committed, durable entries to the store. At most one batch is in progress.
    fn apply_committed_entries(&mut self, context: &mut ReplicaContext<'_>) {
        let ready_index = self.commit_index.min(self.durable_index);
        let threshold_bytes = APPLY_THRESHOLD_BYTES.min(self.backlog_limit / 2);
        let is_due = context.now >= self.next_apply_at || self.get_backlog_bytes() >= threshold_bytes;
        let is_applying = self.applying_index > self.applied_index;
        if is_applying || ready_index <= self.applied_index || !is_due {
            return;
        }
        self.next_apply_at = context.now + APPLY_INTERVAL;

        let mut entries = Vec::new();
        let mut batch_bytes = 0;
        for entry in self.log.iter_after(self.applied_index).take((ready_index - self.applied_index) as usize) {
            entries.push(entry.clone());
            batch_bytes += get_entry_size(entry);
            if batch_bytes > MAX_BACKLOG_BYTES {
                break;
            }
        }

        self.applying_index += entries.len() as u64;
        let last_position = Position { epoch: entries[entries.len() - 1].epoch, index: self.applying_index };
        context.outbox.tasks.push((self.identity, ReplicaTask::Apply { entries, last_position }));
    }

    /// Evicts applied entries from memory, except those that a nearly caught-up receiver has not been sent.
    fn evict_applied_entries(&mut self) {
        let mut evict_index = self.applied_index;
        for receiver in self.role.get_receivers() {
            let sent_index = receiver.get_sent_index();
            let is_cached = sent_index >= self.log.get_evicted_index();
            if is_cached && self.log.get_bytes_after(sent_index) < MAX_SEND_CACHE_BYTES {
                evict_index = evict_index.min(sent_index);
            }
        }
        self.log.evict_through(evict_index);
    }
}

/// Queues a message from `sender` to `receiver`. `epoch` is the sender's promised epoch.
fn send_message(sender: ReplicaIdentity, epoch: Epoch, receiver: &Member, body: MessageBody, outbox: &mut Outbox) {
    let message =
        Envelope { partition: sender.partition, epoch, from: sender.replica, to: receiver.replica, body: Some(body) };
    outbox.push_message(&receiver.host, message);
}

impl Role {
    /// Returns the progress of each replica to which this role sends its log.
    fn get_receivers(&self) -> &[FollowerProgress] {
        match self {
            Self::Master(master) => &master.receivers,
            Self::TransferSource(progress) => std::slice::from_ref(progress),
            Self::Follower | Self::MasterElect(_) => &[],
        }
    }

    fn get_receivers_mut(&mut self) -> &mut [FollowerProgress] {
        match self {
            Self::Master(master) => &mut master.receivers,
            Self::TransferSource(progress) => std::slice::from_mut(progress),
            Self::Follower | Self::MasterElect(_) => &mut [],
        }
    }

    fn find_receiver_mut(&mut self, replica: ReplicaId) -> Option<&mut FollowerProgress> {
        self.get_receivers_mut().iter_mut().find(|receiver| receiver.member.replica == replica)
    }
}
