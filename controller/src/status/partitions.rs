//! Computes each partition's health, and lists the replica moves.

use drystone_protocol::admin::{Move, MoveStage, PartitionHealth, PartitionStatus};
use drystone_protocol::{HostId, PartitionId, Table, TableKind, TableState};

use super::StatusView;
use crate::plan::epoch::{Urgency, WaitReason};
use crate::plan::replicas;
use crate::state::PartitionRecord;

/// The reason that a partition is not settled. Problems of equal severity are listed in this order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum PartitionCondition<'a> {
    Waiting(&'a WaitReason),
    Loading,
    ChangingEpoch,
    /// The equivalent of `MasterUnconfirmed` for a batch table, which has no master.
    FirstReplicaSilent,
    /// The master's host is unhealthy, or the master has not reported that it is serving.
    MasterUnconfirmed,
    TooFewCopies,
    Restoring,
    UnderReplicated,
    /// The target has fewer replicas than the table requires, because no other host can take one.
    NoEligibleHost,
    Moving,
}

/// Iterates over the partitions of serving tables that have an outage.
pub(super) fn iter_unavailable_partitions(view: &StatusView<'_>) -> impl Iterator<Item = PartitionId> {
    let serving_tables = view.state.get_tables().iter().filter(|table| table.state() == TableState::Serving);
    serving_tables
        .flat_map(move |table| {
            view.state.iter_partitions(table).filter(move |(id, record)| has_outage(view, table, *id, record))
        })
        .map(|(id, _)| id)
}

pub(super) fn build_partition_status(
    view: &StatusView<'_>,
    table: &Table,
    id: PartitionId,
    record: &PartitionRecord,
) -> PartitionStatus {
    let config = record.active_config.as_ref();
    let master = config.filter(|_| table.kind() != TableKind::Batch).map(|config| config.master.host.clone());
    let followers: Vec<HostId> = iter_caught_up_followers(view, table, id, record).cloned().collect();
    let is_learner = |host: &&HostId| !followers.contains(host) && Some(*host) != master.as_ref();
    let learners = record.target.replicas.iter().filter(is_learner).cloned().collect();

    let health = if get_partition_condition(view, table, id, record).is_none() {
        PartitionHealth::Ok
    } else if table.state() == TableState::Loading || is_in_planned_change(view, id) {
        PartitionHealth::Moving
    } else if has_outage(view, table, id, record) {
        PartitionHealth::Unavailable
    } else if is_under_replicated(view, table, id, record) {
        PartitionHealth::Degraded
    } else {
        PartitionHealth::Moving
    };

    let epoch = config.map(|config| config.epoch).unwrap_or_default();
    PartitionStatus { id: id.number, epoch, master, followers, learners, health }
}

/// Returns the first condition that applies to the partition, or `None` if it is settled.
pub(super) fn get_partition_condition<'a>(
    view: &StatusView<'a>,
    table: &Table,
    id: PartitionId,
    record: &PartitionRecord,
) -> Option<PartitionCondition<'a>> {
    if let Some(reason) = view.partitions.wait_reasons.get(&id) {
        return Some(PartitionCondition::Waiting(reason));
    }

    let is_batch = table.kind() == TableKind::Batch;
    let current_config =
        record.active_config.as_ref().filter(|config| config.epoch == record.newest_epoch && !record.is_rebuilt);
    let Some(config) = current_config else {
        return Some(if is_batch { PartitionCondition::Loading } else { PartitionCondition::ChangingEpoch });
    };

    let is_serving = is_batch || view.is_serving(id, config);
    if !is_serving || !view.observed.is_healthy(&config.master.host) {
        return Some(if is_batch {
            PartitionCondition::FirstReplicaSilent
        } else {
            PartitionCondition::MasterUnconfirmed
        });
    }
    if !config.meets_min_copies() {
        return Some(PartitionCondition::TooFewCopies);
    }

    let is_restoring =
        |host: &HostId| view.observed.get_replica_on_host(host, id).is_some_and(|report| report.restoring);
    if record.target.replicas.iter().any(is_restoring) {
        return Some(PartitionCondition::Restoring);
    }

    let unsaved_target = view.partitions.targets.get_unsaved_target(id, record);
    if unsaved_target.unwrap_or(&record.target).replicas.len() < table.get_replica_count() {
        return Some(PartitionCondition::NoEligibleHost);
    }

    let has_missing_or_restarted_voter = config.iter_members().any(|voter| {
        view.observed.get_replica(voter, id).is_none_or(|report| report.restart_epoch.is_some() && !is_batch)
    });
    if is_under_replicated(view, table, id, record) || has_missing_or_restarted_voter {
        return Some(PartitionCondition::UnderReplicated);
    }

    let is_moving = unsaved_target.is_some()
        || view.partitions.epoch_changes.contains_key(&id)
        || !replicas::has_reached_target(record)
        || config.voters.len() > table.get_replica_count()
        || record.target.master.as_ref().is_some_and(|master| *master != config.master.host);
    is_moving.then_some(PartitionCondition::Moving)
}

/// Lists the replica moves, with running moves before queued ones.
pub(super) fn list_moves(view: &StatusView<'_>) -> Vec<Move> {
    let mut moves = Vec::new();
    for table in view.state.get_tables() {
        for (id, record) in view.state.iter_partitions(table) {
            let voter_hosts =
                record.active_config.iter().flat_map(|config| config.iter_members().map(|voter| &voter.host));
            let mut source_hosts = voter_hosts.filter(|host| !record.target.replicas.contains(host));

            for destination in record.target.replicas.iter().filter(|host| !record.has_voter_on(host)) {
                let Some(agent) = view.observed.get_reporting_agent(destination) else { continue };
                let stage = match view.observed.get_replica_on_host(destination, id) {
                    None => MoveStage::Waiting,
                    Some(report) if report.restoring => MoveStage::Restoring,
                    Some(_) => MoveStage::CatchingUp,
                };
                let progress = agent
                    .activity
                    .restores
                    .iter()
                    .find(|progress| progress.partition == id && stage == MoveStage::Restoring);

                moves.push(Move {
                    table: table.name.clone(),
                    partition: id.number,
                    to: destination.clone(),
                    from: source_hosts.next().cloned(),
                    stage,
                    done_bytes: progress.map_or(0, |progress| progress.done_bytes),
                    total_bytes: progress.map_or(0, |progress| progress.total_bytes),
                });
            }
        }
    }
    moves.sort_by_key(|replica_move| replica_move.stage);
    moves
}

/// Iterates over the healthy hosts whose followers have caught up. In a batch table, every voter counts as one.
fn iter_caught_up_followers<'a>(
    view: &'a StatusView<'_>,
    table: &Table,
    id: PartitionId,
    record: &'a PartitionRecord,
) -> impl Iterator<Item = &'a HostId> {
    let is_batch = table.kind() == TableKind::Batch;
    record.active_config.iter().flat_map(move |config| {
        let caught_up_replicas =
            view.observed.get_master_report(config, id).map_or(&[][..], |report| &report.caught_up);
        config
            .iter_members()
            .filter(move |voter| is_batch || caught_up_replicas.contains(&voter.replica))
            .map(|voter| &voter.host)
            .filter(|host| view.observed.is_healthy(host))
    })
}

fn is_under_replicated(view: &StatusView<'_>, table: &Table, id: PartitionId, record: &PartitionRecord) -> bool {
    let master_count = usize::from(table.kind() != TableKind::Batch);
    iter_caught_up_followers(view, table, id, record).count() + master_count < table.get_replica_count()
}

/// A planned epoch change delays requests by only milliseconds, so it does not count as an outage.
fn has_outage(view: &StatusView<'_>, table: &Table, id: PartitionId, record: &PartitionRecord) -> bool {
    !view.is_partition_available(table, id, record) && !is_in_planned_change(view, id)
}

fn is_in_planned_change(view: &StatusView<'_>, id: PartitionId) -> bool {
    view.partitions.epoch_changes.get(&id).is_some_and(|change| change.proposal.urgency == Urgency::Planned)
}
