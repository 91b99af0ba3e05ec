//! The receiving side of a replica: appends, acknowledgements and restores.

use drystone_protocol::peer::{Ack, Append, MessageBody, Reject};
use drystone_protocol::{HostId, Index, Member, Position, ReplicaId};

use super::{Replica, ReplicaContext, Role, send_message};
use crate::entries::{LogSpan, ReplicaLog};
use crate::host_log::{LogRecord, RetentionIndexes};
use crate::{ReplicaTask, RestoreSource};

/// The replica that sends the log in the promised epoch: the master, or the source of a log transfer.
pub(super) struct Upstream {
    member: Member,
    /// The two logs are known to match up to this index.
    match_index: Index,
    ack_on_receive: bool,
    last_ack: Ack,
    /// Whether a probe has been received and not yet acknowledged.
    has_pending_probe: bool,
    /// The minimum backup index in the upstream's last restore request, or 0 if it has sent none.
    min_restore_index: Index,
}

impl Replica {
    /// Records the sender as the upstream, and returns whether its message should be processed.
    ///
    /// A master accepts no upstream in its own epoch, not even a delayed message from its log transfer.
    pub(super) fn accept_upstream(
        &mut self,
        host: &HostId,
        replica: ReplicaId,
        context: &mut ReplicaContext<'_>,
    ) -> bool {
        match self.role {
            Role::Master(_) => return false,
            Role::TransferSource(_) => self.role = Role::Follower,
            Role::Follower | Role::MasterElect(_) => {}
        }

        if self.upstream.as_ref().is_none_or(|upstream| upstream.member.replica != replica) {
            self.upstream = Some(Upstream {
                member: Member { host: host.clone(), replica },
                match_index: 0,
                ack_on_receive: false,
                last_ack: Ack::default(),
                has_pending_probe: false,
                min_restore_index: 0,
            });
        }

        // The log must not advance during a restore, so that the backup is always newer than the store that it
        // replaces. An acknowledgement of index 0 makes the sender retain its log until the restore completes.
        if self.is_restoring {
            self.send_to_upstream(MessageBody::Ack(Ack::default()), context);
        }
        !self.is_restoring
    }

    pub(super) fn handle_append(&mut self, append: Append, context: &mut ReplicaContext<'_>) {
        let Append { mut previous, mut entries, commit_index, retention_index, rewind_count, ack_on_receive } = append;

        // Entries before the base are committed, so they match in every log that can still be sent to this replica.
        let base_index = self.log.span.get_base_position().index;
        if previous.index >= base_index && !self.log.span.contains(previous) {
            let last_index = self.log.get_last_index();
            // Skip the whole conflicting epoch, but do not go below the commit index.
            let hint_index = match self.log.span.find_epoch_start(previous.index) {
                Some(epoch_start) => epoch_start.index.saturating_sub(1).max(self.commit_index),
                None => last_index,
            };
            let reject = Reject { rewind_count, rejected_index: previous.index, hint_index, last_index };
            return self.send_to_upstream(MessageBody::Reject(reject), context);
        }

        let is_probe = entries.is_empty();
        let committed_backlog_bytes = self.get_backlog_bytes() - self.log.get_bytes_after(self.commit_index);
        if committed_backlog_bytes > self.backlog_limit {
            // The store is stalled. The sender's next append will be rejected, which makes it resend these entries.
            entries.clear();
        }

        for entry in entries {
            let position = Position { epoch: entry.epoch, index: previous.index + 1 };
            if position.index >= base_index && !self.log.span.contains(position) {
                if position.index <= self.commit_index {
                    // Only a deposed sender can conflict with a committed entry. That happens when a restored backup
                    // has advanced the commit index beyond the sender's log.
                    return;
                }
                self.append_after(previous, entry, context.outbox);
            }
            previous = position;
        }

        let Some(upstream) = &mut self.upstream else { return };
        upstream.match_index = upstream.match_index.max(previous.index);
        upstream.ack_on_receive = ack_on_receive;
        upstream.has_pending_probe |= is_probe;
        self.commit_index = self.commit_index.max(commit_index.min(upstream.match_index));
        self.retention_indexes = RetentionIndexes { all_replicas: retention_index, ..RetentionIndexes::NONE };
    }

    pub(super) fn send_ack_if_needed(&mut self, context: &mut ReplicaContext<'_>) {
        // Even an acknowledgement of receipt waits for the promise's fsync, so that after a restart `restart_epoch`
        // covers every epoch whose entries may have been lost.
        if self.promise_sequence > context.synced_sequence {
            return;
        }
        let Some(upstream) = &mut self.upstream else { return };

        let ack = Ack {
            received_index: upstream.match_index,
            durable_index: upstream.match_index.min(self.durable_index),
            commit_index: self.commit_index,
        };
        let needs_receive_ack = upstream.ack_on_receive && ack.received_index > upstream.last_ack.received_index;
        let needs_durable_ack = ack.durable_index > upstream.last_ack.durable_index;
        if upstream.has_pending_probe || needs_receive_ack || needs_durable_ack {
            upstream.last_ack = ack;
            upstream.has_pending_probe = false;
            self.send_to_upstream(MessageBody::Ack(ack), context);
        }
    }

    pub(super) fn handle_restore_request(&mut self, min_index: Index, context: &mut ReplicaContext<'_>) {
        if let Some(upstream) = &mut self.upstream {
            upstream.min_restore_index = min_index;
        }
        self.start_restore(min_index, RestoreSource::Backups, context);
    }

    /// Starts a restore, unless the replica has committed `min_index`, is already restoring, or is a master.
    pub(super) fn start_restore(&mut self, min_index: Index, source: RestoreSource, context: &mut ReplicaContext<'_>) {
        if min_index > self.commit_index && !self.is_restoring && !matches!(self.role, Role::Master(_)) {
            self.is_restoring = true;
            context.outbox.tasks.push((self.identity, ReplicaTask::Restore { min_index, source }));
        }
    }

    /// `position` is that of the restored backup. If it is `None`, requests a new backup from the upstream.
    pub(super) fn handle_restore_result(&mut self, position: Option<Position>, context: &mut ReplicaContext<'_>) {
        self.is_restoring = false;
        let Some(position) = position else {
            if let Some(upstream) = &self.upstream
                && upstream.min_restore_index > 0
            {
                self.send_to_upstream(MessageBody::RequestBackup(upstream.min_restore_index), context);
            }
            return;
        };
        assert!(
            position.index > self.commit_index,
            "partition {}: restored backup at index {} is not newer than commit index {}",
            self.identity.partition,
            position.index,
            self.commit_index
        );

        self.promise_epoch(position.epoch, context);
        if self.log.span.contains(position) {
            self.durable_index = self.durable_index.max(position.index);
        } else {
            context.outbox.push_record(LogRecord::new_reset(self.identity.replica));
            self.log = ReplicaLog::new(LogSpan::new_after(position), Vec::new());
            self.unsynced_records.clear();
            self.durable_index = position.index;
            self.upstream = None;
            if matches!(self.role, Role::TransferSource(_)) {
                self.role = Role::Follower;
            }
        }

        self.commit_index = position.index;
        self.applying_index = position.index;
        self.applied_index = position.index;
    }

    fn send_to_upstream(&self, body: MessageBody, context: &mut ReplicaContext<'_>) {
        if let Some(upstream) = &self.upstream {
            send_message(self.identity, self.promised_epoch, &upstream.member, body, context.outbox);
        }
    }
}
