//! Decides when to recompute placement, and with which hosts.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use drystone_protocol::{HostId, PartitionId, Table, TableKind, TableState};

use crate::observe::{HostStates, LifecycleState, PlacementEligibility, PlanningInputs};
use crate::plan::placement::{self, CandidateHost, TableLayout};
use crate::state::{ClusterState, PartitionRecord, TargetPlacement};

/// How long an under-replicated partition waits for an unhealthy host before its replica is placed elsewhere. It is
/// long enough for an agent to restart.
const REPAIR_DELAY: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(crate) struct TargetPlanner {
    /// The result of the latest placement. The stored targets are updated from it, one batch at a time.
    planned_targets: BTreeMap<PartitionId, TargetPlacement>,
    last_inputs: Option<PlacementInputs>,
}

/// A computed layout is a fixed point of placement, so placement runs again only when one of these fields changes.
#[derive(PartialEq)]
struct PlacementInputs {
    hosts: Vec<CandidateHost>,
    tables: Vec<Table>,
    /// The under-replicated partitions whose offline hosts are removed from their targets.
    partitions_to_repair: BTreeSet<PartitionId>,
}

impl TargetPlanner {
    /// Returns the planned target of partition `id`, if it differs from the target in `record`.
    pub fn get_unsaved_target(&self, id: PartitionId, record: &PartitionRecord) -> Option<&TargetPlacement> {
        self.planned_targets.get(&id).filter(|target| **target != record.target)
    }

    pub fn update_targets(&mut self, host_states: &HostStates, inputs: &PlanningInputs<'_>) {
        let PlanningInputs { state, observed, settings, .. } = inputs;
        let is_offline = |host: &HostId| {
            host_states.hosts.get(host).is_some_and(|assessment| assessment.unhealthy_duration > Some(REPAIR_DELAY))
        };
        let is_under_replicated = |table: &Table, record: &PartitionRecord| {
            let Some(config) = &record.active_config else { return false };
            let min_replica_count = settings.min_active_replicas.min(table.get_replica_count());
            match table.kind() {
                TableKind::Replicated => !config.meets_min_copies() || config.voters.len() < min_replica_count,
                // The last replica stays in the configuration however long it is offline, so count those online.
                TableKind::Batch | TableKind::Cache => {
                    let online_count = config.iter_members().filter(|member| !is_offline(&member.host)).count();
                    !host_states.has_too_many_offline_hosts && online_count < min_replica_count
                }
            }
        };

        let mut under_replicated: Vec<(PartitionId, &PartitionRecord)> = Vec::new();
        for table in state.get_tables() {
            under_replicated
                .extend(state.iter_partitions(table).filter(|(_, record)| is_under_replicated(table, record)));
        }
        let hosts = find_candidate_hosts(host_states, inputs, !under_replicated.is_empty());
        let partitions_to_repair = under_replicated
            .iter()
            .filter(|(_, record)| record.target.replicas.iter().any(is_offline) && can_repair(record, &hosts))
            .map(|(id, _)| *id)
            .collect();
        let placement_inputs = PlacementInputs { hosts, tables: state.get_tables().to_vec(), partitions_to_repair };

        // Without a usable host the old targets are kept, because they still record where the data is.
        let has_usable_host = placement_inputs.hosts.iter().any(|host| host.accepts_replicas || host.can_lead);
        if self.last_inputs.as_ref() == Some(&placement_inputs) || !has_usable_host {
            return;
        }

        let mut previous_targets = std::mem::take(&mut self.planned_targets);
        let mut build_initial_target = |table: &Table, (id, record): (PartitionId, &PartitionRecord)| {
            let mut target = previous_targets.remove(&id).unwrap_or_else(|| record.target.clone());
            if target.replicas.is_empty()
                && let Some(serving_version) = find_serving_version(table, state)
            {
                // A loading version starts on the serving version's hosts, so that the switch redirects no client.
                target = state.partitions[&PartitionId { table: serving_version.id, ..id }].target.clone();
            }

            let needs_repair = placement_inputs.partitions_to_repair.contains(&id);
            let lacks_disk = |host: &HostId| {
                host_states.hosts.get(host).is_some_and(|assessment| assessment.is_low_on_disk)
                    && observed.get_replica_on_host(host, id).is_none()
            };
            target.replicas.retain(|host| {
                let should_replace = needs_repair && is_offline(host);
                !should_replace && !lacks_disk(host)
            });

            // Placement starts from the actual master, so that a brief outage of a host causes no further moves.
            let actual_master = record.active_config.as_ref().map(|config| config.master.host.clone());
            target.master = actual_master.filter(|host| target.replicas.contains(host)).or(target.master);
            target
        };
        let build_layout = |table: &Table| TableLayout {
            replica_count: table.get_replica_count(),
            partitions: state.iter_partitions(table).map(|partition| build_initial_target(table, partition)).collect(),
        };
        let initial_layouts: Vec<TableLayout> = state.get_tables().iter().map(build_layout).collect();

        let new_layouts = placement::place_tables(&placement_inputs.hosts, &initial_layouts);
        self.planned_targets = state
            .get_tables()
            .iter()
            .zip(new_layouts)
            .flat_map(|(table, layout)| table.iter_partition_ids().zip(layout.partitions))
            .collect();
        self.last_inputs = Some(placement_inputs);
    }
}

/// If `table` is loading, returns the serving version that it will replace, provided their partition counts are equal.
fn find_serving_version<'a>(table: &Table, state: &'a ClusterState) -> Option<&'a Table> {
    let serving_version = state.cluster.as_ref()?.get_table_by_name(&table.name)?;
    let is_match = table.state() == TableState::Loading && serving_version.partition_count == table.partition_count;
    is_match.then_some(serving_version)
}

/// Returns the hosts that placement may use. Unless `is_urgent`, empty hosts are excluded while more hosts are
/// expected, so that one placement distributes the data to all of them.
fn find_candidate_hosts(host_states: &HostStates, inputs: &PlanningInputs<'_>, is_urgent: bool) -> Vec<CandidateHost> {
    let PlanningInputs { state, fleet, .. } = inputs;
    let iter_usable_hosts = || {
        host_states.hosts.iter().filter(|(_, assessment)| assessment.eligibility != PlacementEligibility::Ineligible)
    };
    let expects_more_hosts = match fleet {
        Some(_) => host_states.scale_out_since.is_some() && !host_states.is_scale_out_overdue,
        None => iter_usable_hosts().count() < state.get_min_host_count(),
    };
    let has_placement = host_states.hosts.values().any(|assessment| assessment.target_replica_count > 0);
    let should_exclude_empty_hosts = expects_more_hosts && !is_urgent && (fleet.is_some() || !has_placement);

    let mut candidates = Vec::new();
    for (id, assessment) in iter_usable_hosts() {
        if should_exclude_empty_hosts && assessment.target_replica_count == 0 {
            continue;
        }
        let Some(info) = state.hosts.get(id) else { continue };

        let can_lead = assessment.eligibility == PlacementEligibility::Eligible;
        // A drained host is usable only while the other hosts cannot hold its replicas.
        let is_required =
            assessment.lifecycle_state == LifecycleState::Drained && assessment.unhealthy_duration.is_none();
        let accepts_replicas = (can_lead || is_required) && !assessment.is_low_on_disk;
        candidates.push(CandidateHost { info: info.clone(), accepts_replicas, can_lead });
    }
    candidates
}

/// Whether some host could add a useful copy of the partition, and no such host is in its target yet. While the
/// partition is below `min_copies`, a copy is useful only in a failure domain that has no voter.
fn can_repair(record: &PartitionRecord, hosts: &[CandidateHost]) -> bool {
    let Some(config) = &record.active_config else { return false };
    let is_useful = |host: &&CandidateHost| {
        let is_in_new_domain =
            config.voters.iter().all(|voter| voter.domain != record.domain_level.get_domain(&host.info));
        host.accepts_replicas && !config.has_host(&host.info.id) && (is_in_new_domain || config.meets_min_copies())
    };
    let mut useful_hosts = hosts.iter().filter(is_useful).peekable();
    useful_hosts.peek().is_some() && useful_hosts.all(|host| !record.target.replicas.contains(&host.info.id))
}
