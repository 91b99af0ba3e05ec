//! The sending side of a replica: becoming master, replicating and committing entries, and checking the lease.

use std::time::Duration;

use bytes::Bytes;
use drystone_protocol::control::{Activate, BecomeMaster, MasterReport, MasterStage};
use drystone_protocol::peer::{Ack, Entry, MessageBody, Reject};
use drystone_protocol::{Durability, HostId, Index, PartitionConfig, Position, ReplicaId, Time};

use super::{Replica, ReplicaContext, Role, send_message};
use crate::host_log::RetentionIndexes;
use crate::progress::{FollowerProgress, LagStatus, SendAction, SenderState};
use crate::{Outbox, ReplicaTask, SharedLeases};

/// The maximum size of the uncommitted entries that an `async` partition acknowledges. This bounds its data loss.
const ASYNC_WINDOW_BYTES: u64 = 1 << 20;

pub(super) struct MasterState {
    config: PartitionConfig,
    meets_min_copies: bool,
    /// The index of the epoch's first entry, which is empty.
    epoch_start_index: Index,
    stage: MasterStage,
    /// The followers, then the learners.
    pub receivers: Vec<FollowerProgress>,
    /// Replies that depend on entries up to this index may be sent before the commit. It advances only in `semi-sync`
    /// and `async`.
    pub reply_index: Index,
    /// The cached lease expiry, recomputed once it has passed.
    lease_expiry: Time,
}

impl MasterState {
    /// Returns the number of voters other than the master.
    fn get_follower_count(&self) -> usize {
        self.config.voters.len() - 1
    }

    fn get_learners(&self) -> &[FollowerProgress] {
        &self.receivers[self.get_follower_count()..]
    }

    /// Returns the greatest index that a quorum has reached, if that entry is in this epoch. The master is at
    /// `local_index`, and `get_acked_index` selects each follower's index.
    ///
    /// An entry of an older epoch cannot be committed by counting its copies, because a log that ends in a later epoch
    /// could still overwrite it.
    fn get_quorum_index(&self, local_index: Index, get_acked_index: impl Fn(&Ack) -> Index) -> Option<Index> {
        let index = self.config.get_quorum_value(|voter| {
            let receiver = self.receivers.iter().find(|receiver| receiver.member.replica == voter.replica);
            receiver.map_or(local_index, |receiver| get_acked_index(&receiver.ack))
        });
        (index >= self.epoch_start_index).then_some(index)
    }

    fn compute_retention_indexes(&self, last_index: Index, now: Time) -> RetentionIndexes {
        let mut indexes = RetentionIndexes { all_replicas: last_index, responsive_replicas: last_index };
        for receiver in &self.receivers {
            indexes.all_replicas = indexes.all_replicas.min(receiver.ack.durable_index);
            if receiver.is_responsive(now) {
                indexes.responsive_replicas = indexes.responsive_replicas.min(receiver.ack.durable_index);
            }
        }
        indexes
    }

    fn list_receivers(&self, lag_status: LagStatus) -> Vec<ReplicaId> {
        let receivers = self.receivers.iter().filter(|receiver| receiver.lag_status == lag_status);
        receivers.map(|receiver| receiver.member.replica).collect()
    }
}

impl Replica {
    /// Whether the replica is the master or the master-elect of its promised epoch.
    pub fn is_leading(&self) -> bool {
        matches!(self.role, Role::Master(_) | Role::MasterElect(_))
    }

    /// Whether the replica is an activated master. It may have been deposed without having learned of it yet.
    pub fn is_active(&self) -> bool {
        matches!(&self.role, Role::Master(master) if master.stage == MasterStage::Active)
    }

    /// Whether the replica is a master whose voters span enough failure domains to acknowledge writes.
    pub fn meets_min_copies(&self) -> bool {
        matches!(&self.role, Role::Master(master) if master.meets_min_copies)
    }

    /// Whether the backlog is small enough to accept more writes. It grows when the store or the followers are slow.
    pub fn has_backlog_capacity(&self) -> bool {
        self.get_backlog_bytes() < self.backlog_limit
    }

    /// Counts the voting followers that have received the log up to `index`.
    pub fn count_followers_at(&self, index: Index) -> usize {
        let Role::Master(master) = &self.role else { return 0 };
        let followers = &master.receivers[..master.get_follower_count()];
        followers.iter().filter(|follower| follower.ack.received_index >= index).count()
    }

    /// Yields the replication lag of each host to which this replica sends its log.
    pub fn iter_follower_lags(&self, now: Time) -> impl Iterator<Item = (&HostId, Duration)> {
        self.role.get_receivers().iter().map(move |receiver| (&receiver.member.host, receiver.get_lag(now)))
    }

    pub(crate) fn has_lease(&mut self, leases: &SharedLeases, now: Time) -> bool {
        let Role::Master(master) = &mut self.role else { return false };
        if master.stage != MasterStage::Active {
            return false;
        }

        if now >= master.lease_expiry {
            master.lease_expiry = leases.lock().get_lease_expiry(&master.config);
        }
        now < master.lease_expiry
    }

    pub(crate) fn propose(&mut self, payload: Bytes, outbox: &mut Outbox) -> Position {
        assert!(self.is_active(), "partition {}: only an active master can propose entries", self.identity.partition);

        // `append_after` always sets `needs_immediate_flush`, which is unnecessary if this entry can be deferred.
        let needed_immediate_flush = outbox.needs_immediate_flush;
        self.append_after(self.get_last_position(), Entry { epoch: self.promised_epoch, payload }, outbox);
        outbox.needs_immediate_flush = needed_immediate_flush || !self.can_defer_flush();

        self.last_proposed_position = self.get_last_position();
        self.last_proposed_position
    }

    /// Whether new entries can be written and replicated in one batch at the next tick. That is so on an active `async`
    /// master whose window is mostly free, because no client is waiting for them.
    pub(super) fn can_defer_flush(&self) -> bool {
        let Role::Master(master) = &self.role else { return false };
        master.stage == MasterStage::Active
            && master.config.durability() == Durability::Async
            && self.log.get_bytes_after(self.commit_index) < ASYNC_WINDOW_BYTES / 8
    }

    /// Promotes a master-elect once its log contains `required_position`. Any later entries are truncated.
    pub(super) fn try_become_master(&mut self, context: &mut ReplicaContext<'_>) {
        let Role::MasterElect(BecomeMaster { config, required_position }) = &self.role else { return };
        let required_position = *required_position;
        if self.is_restoring
            || required_position.index < self.commit_index
            || !self.log.span.contains(required_position)
        {
            return;
        }

        let config = config.clone();
        let first_entry = Entry { epoch: self.promised_epoch, payload: Bytes::new() };
        self.append_after(required_position, first_entry, context.outbox);

        let followers = config.iter_members().filter(|voter| **voter != config.master);
        let receivers = followers.map(|voter| FollowerProgress::new(voter.clone(), required_position.index)).collect();
        self.upstream = None;
        self.role = Role::Master(MasterState {
            receivers,
            meets_min_copies: config.meets_min_copies(),
            config,
            epoch_start_index: required_position.index + 1,
            stage: MasterStage::Transferring,
            reply_index: 0,
            lease_expiry: Time(0),
        });
    }

    /// Activates a ready master and replaces its learners. A learner that was already present keeps its progress.
    pub(super) fn handle_activate(&mut self, Activate { learners }: Activate) {
        let Role::Master(master) = &mut self.role else { return };
        if !matches!(master.stage, MasterStage::Ready | MasterStage::Active) {
            return;
        }
        master.stage = MasterStage::Active;

        let follower_count = master.get_follower_count();
        let mut previous_learners = master.receivers.split_off(follower_count);
        for learner in learners {
            let progress = match previous_learners.iter().position(|progress| progress.member == learner) {
                Some(index) => previous_learners.swap_remove(index),
                None => FollowerProgress::new(learner, self.log.get_last_index()),
            };
            master.receivers.push(progress);
        }
    }

    /// Updates a master's stage, retention indexes, commit index and reply index from the acknowledgements.
    pub(super) fn update_commit_index(&mut self, now: Time) {
        let Role::Master(master) = &mut self.role else { return };
        let last_index = self.log.get_last_index();
        let quorum_durable_index = master.get_quorum_index(self.durable_index, |ack| ack.durable_index);

        let is_first_entry_durable = quorum_durable_index.is_some() && self.durable_index >= master.epoch_start_index;
        if master.stage == MasterStage::Transferring && is_first_entry_durable {
            master.stage = MasterStage::Ready;
        }
        if master.stage != MasterStage::Active {
            return;
        }

        self.retention_indexes = master.compute_retention_indexes(last_index, now);
        if !master.meets_min_copies {
            return;
        }

        self.commit_index = self.commit_index.max(quorum_durable_index.unwrap_or(0));
        let reply_index = match master.config.durability() {
            Durability::Sync => None,
            Durability::SemiSync => master.get_quorum_index(last_index, |ack| ack.received_index),
            Durability::Async => {
                (self.log.get_bytes_after(self.commit_index) <= ASYNC_WINDOW_BYTES).then_some(last_index)
            }
        };
        master.reply_index = master.reply_index.max(reply_index.unwrap_or(0));
    }

    pub(super) fn send_appends(&mut self, is_tick: bool, context: &mut ReplicaContext<'_>) {
        let identity = self.identity;
        let epoch = self.promised_epoch;
        let (sender, receivers) = self.split_sender_and_receivers();
        for receiver in receivers {
            while let Some(action) = receiver.poll_action(&sender, is_tick, context.now) {
                match action {
                    SendAction::Send(append) => {
                        send_message(identity, epoch, &receiver.member, MessageBody::Append(append), context.outbox);
                    }
                    SendAction::Read(first_index) => {
                        context.outbox.tasks.push((identity, ReplicaTask::Read(first_index)))
                    }
                }
            }
        }
    }

    /// Sends `entries`, read from the host log, to each receiver that is waiting for `first_index`.
    pub(super) fn handle_read(&mut self, first_index: Index, entries: &[Entry], context: &mut ReplicaContext<'_>) {
        let identity = self.identity;
        let epoch = self.promised_epoch;
        let (sender, receivers) = self.split_sender_and_receivers();
        for receiver in receivers {
            if let Some(append) = receiver.handle_read(&sender, first_index, entries, context.now) {
                send_message(identity, epoch, &receiver.member, MessageBody::Append(append), context.outbox);
            }
        }
    }

    pub(super) fn handle_ack(&mut self, replica: ReplicaId, ack: Ack, context: &mut ReplicaContext<'_>) {
        if let Some(receiver) = self.role.find_receiver_mut(replica) {
            receiver.handle_ack(ack, &self.log, context.now);
        }
    }

    pub(super) fn handle_reject(&mut self, replica: ReplicaId, reject: Reject, context: &mut ReplicaContext<'_>) {
        // An empty learner restores a backup even if the log has every entry, which saves disk reads on the master.
        let restore_if_empty = self.applied_index > 0 && self.has_learner(replica);
        let Some(receiver) = self.role.find_receiver_mut(replica) else { return };
        if let Some(min_index) = receiver.handle_reject(reject, &self.log, restore_if_empty, context.now) {
            let body = MessageBody::Restore(min_index);
            send_message(self.identity, self.promised_epoch, &receiver.member, body, context.outbox);
        }
    }

    pub(super) fn build_master_report(&self) -> Option<MasterReport> {
        let Role::Master(master) = &self.role else { return None };
        Some(MasterReport {
            stage: master.stage.into(),
            learners: master.get_learners().iter().map(|learner| learner.member.clone()).collect(),
            caught_up: master.list_receivers(LagStatus::CaughtUp),
            lagging: master.list_receivers(LagStatus::Lagging),
        })
    }

    fn has_learner(&self, replica: ReplicaId) -> bool {
        let Role::Master(master) = &self.role else { return false };
        master.get_learners().iter().any(|learner| learner.member.replica == replica)
    }

    /// Borrows the log immutably and the receivers mutably at the same time.
    fn split_sender_and_receivers(&mut self) -> (SenderState<'_>, &mut [FollowerProgress]) {
        let ack_on_receive =
            matches!(&self.role, Role::Master(master) if master.config.durability() == Durability::SemiSync);
        let sender = SenderState {
            log: &self.log,
            commit_index: self.commit_index,
            retention_index: self.retention_indexes.all_replicas,
            ack_on_receive,
        };
        (sender, self.role.get_receivers_mut())
    }
}
