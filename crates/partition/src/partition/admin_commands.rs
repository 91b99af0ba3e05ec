//! The controller's and the compactor's requests to a partition that are not part of replication.

use drystone_encoding::effects::Effect;
use drystone_protocol::control::RecoveryPoint;

use super::Partition;
use crate::context::LoopContext;
use crate::store::{Store, StoreAction, StoreTask};
use crate::write_buffer::WriteBuffer;

impl<S: Store> Partition<S> {
    /// Makes every replica compute a digest at the same log position. Repeating a `marker` has no effect.
    pub fn start_verification(&mut self, marker: u64, context: &mut LoopContext<S>) {
        if self.last_verify_marker == Some(marker) {
            return;
        }
        if self.store.is_some() && self.is_batch_table(context) {
            self.last_verify_marker = Some(marker);
            self.start_store_task(StoreAction::ComputeDigest { marker }, context);
        } else if self.prepare_write_buffer(context).is_some() {
            self.last_verify_marker = Some(marker);
            self.write_buffer.append_effect(Effect::Verify(marker));
            self.close_entry(context);
        }
    }

    /// Replicates the master's clock, so that compaction can remove an idle partition's expired keys.
    pub fn advance_log_time(&mut self, context: &mut LoopContext<S>) {
        let replica = context.node.get_replica(self.id);
        let can_commit = replica.is_some_and(|replica| replica.meets_min_copies() && replica.has_backlog_capacity());
        if can_commit && self.prepare_write_buffer(context).is_some() {
            self.write_buffer.open_entry();
            self.close_entry(context);
        }
    }

    pub fn start_backup(&mut self, round: u64, should_verify: bool, context: &mut LoopContext<S>) {
        let is_serving = self.is_batch_table(context) || self.prepare_write_buffer(context).is_some();
        if is_serving && let Some(replica) = context.node.get_replica(self.id) {
            let last_index = replica.get_last_position().index;
            self.start_store_task(StoreAction::BackUp { last_index, round, should_verify }, context);
        }
    }

    pub fn report_recovery_points(&mut self, marker: u64, context: &mut LoopContext<S>) {
        let Some(replica) = context.node.get_replica(self.id) else { return };
        let Some(store) = &self.store else { return };
        let replica_point = RecoveryPoint {
            last_position: replica.get_last_position(),
            time: WriteBuffer::from_replica(replica, store.get_log_time()).log_time,
        };
        self.start_store_task(StoreAction::ReportRecoveryPoints { marker, replica_point }, context);
    }

    fn start_store_task(&self, action: StoreAction, context: &mut LoopContext<S>) {
        if let Some(store) = &self.store
            && let Some(replica) = context.node.get_replica(self.id)
        {
            let task = StoreTask { identity: replica.get_identity(), store: store.clone(), action };
            context.outputs.store_tasks.push(task);
        }
    }
}
