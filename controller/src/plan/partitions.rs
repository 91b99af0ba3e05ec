//! The per-partition part of a step: it advances and begins epoch changes, builds replicas and stores new targets.

use std::collections::BTreeMap;

use drystone_protocol::{PartitionId, TableKind, Time};

use super::targets::TargetPlanner;
use super::{Decisions, unreplicated};
use crate::observe::ClusterView;
use crate::plan::epoch::{self, ChangeProgress, EpochChange, EpochPlan, PartitionContext, Urgency, WaitReason};
use crate::plan::replicas::{self, ReplicaBuilds};
use crate::state::store::MAX_BATCH_WRITES;
use crate::state::{ClusterState, PartitionRecord, Update};

/// A planned change pauses its partition for milliseconds, so only a few run concurrently.
const MAX_PLANNED_CHANGES: usize = 8;
/// Repairs begin only while fewer epoch changes than this are in progress. A repair also pauses its partition, and
/// would slow the failovers that the same fault caused.
const MAX_CHANGES_FOR_REPAIRS: usize = 512;
/// A step is slow in a large cluster, so one step may fill several store batches.
const MAX_WRITES_PER_STEP: usize = 16 * MAX_BATCH_WRITES;

#[derive(Default)]
pub(crate) struct PartitionPlanner {
    pub targets: TargetPlanner,
    /// The epoch changes in progress.
    pub epoch_changes: BTreeMap<PartitionId, EpochChange>,
    /// For each partition that needs a new epoch and cannot begin one, the reason.
    pub wait_reasons: BTreeMap<PartitionId, WaitReason>,
}

impl PartitionPlanner {
    /// Removes the epoch changes whose epochs the store has activated.
    pub fn remove_finished_changes(&mut self, state: &ClusterState) {
        let has_pending_epoch = |record: &PartitionRecord| {
            record.active_config.as_ref().is_none_or(|active_config| active_config.epoch < record.newest_epoch)
        };
        self.epoch_changes.retain(|id, _| state.partitions.get(id).is_some_and(has_pending_epoch));
    }

    /// Appends orders and events to `decisions` and, if `is_store_idle`, partition records to `batch`.
    pub fn step_partitions(
        &mut self,
        view: &ClusterView,
        is_store_idle: bool,
        batch: &mut Vec<Update>,
        decisions: &mut Decisions,
        now: Time,
    ) {
        let ClusterView { state, observed, host_states, .. } = view;
        let is_multi_zone = view.is_multi_zone(state.hosts.values());
        let has_grace_ended = view.startup_grace.is_none();

        let mut planned_change_count =
            self.epoch_changes.values().filter(|change| change.proposal.urgency == Urgency::Planned).count();
        let mut activated_by_reason: BTreeMap<String, Vec<PartitionId>> = BTreeMap::new();
        let mut target_updates = Vec::new();
        let mut reset_cache_partitions = Vec::new();
        let mut builds = ReplicaBuilds::default();
        let mut repairs = Vec::new();
        self.wait_reasons.clear();

        let partitions = state
            .get_tables()
            .iter()
            .flat_map(|table| state.iter_partitions(table).map(move |partition| (table, partition)));
        for (table, (id, record)) in partitions {
            let context = PartitionContext { id, record, table, state, observed, host_states, is_multi_zone };
            builds.add_partition(&context, &mut decisions.orders);
            let can_write = is_store_idle && batch.len() < MAX_WRITES_PER_STEP;

            // Batch and cache partitions change their replicas without an epoch change.
            let reassigned_record = match table.kind() {
                TableKind::Replicated => None,
                TableKind::Batch => unreplicated::plan_batch_partition(&context),
                TableKind::Cache => unreplicated::plan_cache_reset(&context, &mut decisions.orders),
            };
            if let Some(new_record) = reassigned_record
                && can_write
                && has_grace_ended
            {
                if table.kind() == TableKind::Cache {
                    reset_cache_partitions.push(id);
                }
                self.epoch_changes.remove(&id);
                batch.push(Update::Partition(id, new_record));
                continue;
            }

            let mut attempt = 0;
            if let Some(change) = self.epoch_changes.get_mut(&id) {
                let epoch = change.proposal.config.epoch;
                if epoch > record.newest_epoch {
                    // The store has not yet confirmed the write that begins this epoch.
                    continue;
                }
                match change.advance(&context, now) {
                    ChangeProgress::InProgress(commands, wake_time) => {
                        for (member, command) in commands {
                            decisions.orders.push(replicas::build_order(id, epoch, member, command));
                        }
                        decisions.wake_time = decisions.wake_time.min(wake_time.unwrap_or(Time::MAX));
                        continue;
                    }
                    _ if !can_write => continue,
                    ChangeProgress::Activate => {
                        let activated_record = PartitionRecord {
                            active_config: Some(change.proposal.config.clone()),
                            domain_level: change.proposal.domain_level,
                            is_rebuilt: false,
                            ..record.clone()
                        };
                        batch.push(Update::Partition(id, activated_record));

                        let (fault_count, planned_count) = &mut decisions.activated_epoch_counts;
                        match change.proposal.urgency {
                            Urgency::Planned => *planned_count += 1,
                            Urgency::Outage | Urgency::Repair => *fault_count += 1,
                        }
                        activated_by_reason.entry(change.proposal.reason.clone()).or_default().push(id);
                        continue;
                    }
                    ChangeProgress::Abandon => attempt = change.attempt + 1,
                }
            }

            let abandoned_change = self.epoch_changes.remove(&id);
            let unsaved_target = self.targets.get_unsaved_target(id, record);
            let can_begin_planned_change =
                planned_change_count < MAX_PLANNED_CHANGES && has_grace_ended && unsaved_target.is_none();
            let plan = if table.kind() == TableKind::Batch { EpochPlan::Keep } else { epoch::plan_epoch(&context) };
            match plan {
                EpochPlan::Change(mut proposal)
                    if can_write && (proposal.urgency != Urgency::Planned || can_begin_planned_change) =>
                {
                    planned_change_count += usize::from(proposal.urgency == Urgency::Planned);
                    // A retry reports the reason for the original change.
                    if let Some(abandoned_change) = abandoned_change
                        && proposal.reason == epoch::UNFINISHED_CHANGE_REASON
                    {
                        proposal.reason = abandoned_change.proposal.reason;
                    }

                    let change = EpochChange::new(proposal, attempt, now);
                    if change.proposal.urgency == Urgency::Repair {
                        repairs.push((id, record, change));
                    } else {
                        batch.push(build_begin_update(id, record, &change));
                        self.epoch_changes.insert(id, change);
                    }
                    continue;
                }
                EpochPlan::Wait(reason) => {
                    self.wait_reasons.insert(id, reason);
                }
                EpochPlan::Change(_) | EpochPlan::Keep => {}
            }

            if can_write && let Some(target) = unsaved_target {
                let new_record = PartitionRecord { target: target.clone(), ..record.clone() };
                target_updates.push(Update::Partition(id, new_record));
            }
        }

        let max_repair_count = MAX_CHANGES_FOR_REPAIRS.saturating_sub(self.epoch_changes.len());
        for (id, record, change) in repairs.into_iter().take(max_repair_count) {
            batch.push(build_begin_update(id, record, &change));
            self.epoch_changes.insert(id, change);
        }
        builds.start_builds(&view.settings, host_states.is_in_maintenance, has_grace_ended, &mut decisions.orders);
        decisions.orders.extend(replicas::build_fence_orders(state, observed));

        // Targets get only the space that epoch changes leave in the batch, because clients are waiting for those.
        let remaining_capacity = MAX_BATCH_WRITES.saturating_sub(batch.len());
        batch.extend(target_updates.into_iter().take(remaining_capacity));

        for (reason, ids) in activated_by_reason {
            decisions.events.push(format!("{}: new epoch, as {reason}", view.format_partition_list(&ids)));
        }
        if !reset_cache_partitions.is_empty() {
            let partition_list = view.format_partition_list(&reset_cache_partitions);
            decisions.events.push(format!("{partition_list}: reset to an empty replica"));
        }
    }
}

/// Builds the update that begins `change`, by storing its epoch as the partition's newest.
fn build_begin_update(id: PartitionId, record: &PartitionRecord, change: &EpochChange) -> Update {
    Update::Partition(id, PartitionRecord { newest_epoch: change.proposal.config.epoch, ..record.clone() })
}
