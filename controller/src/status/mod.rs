//! Builds the cluster status and the event messages for operators.

mod events;
mod partitions;
pub mod preview;
mod problem_timers;
mod problems;
pub(crate) mod shard_map;

use std::collections::BTreeMap;
use std::ops::Deref;

use drystone_protocol::admin::{
    GroupStatus, Hook, HostState, HostStats, HostStatus, OpenHook, Signals, Status, TableStatus,
};
use drystone_protocol::features::LATEST_FEATURE_VERSION;
use drystone_protocol::topology::HostInfo;
use drystone_protocol::{Cluster, HostId, Table, TableState};

pub(crate) use self::events::build_host_events;
use self::partitions::{build_partition_status, iter_unavailable_partitions, list_moves};
pub(crate) use self::problem_timers::ProblemTimers;
use self::problems::{find_steady_state_problems, find_unsettled_problems};
use crate::fleet::{Group, InstancePhase};
use crate::observe::{ClusterView, LifecycleState};
use crate::plan::partitions::PartitionPlanner;
use crate::plan::{feature_version, topology};

/// The cluster view, with the planning state that the status also describes.
pub(crate) struct StatusView<'a> {
    pub cluster: &'a ClusterView,
    pub partitions: &'a PartitionPlanner,
    pub problem_timers: &'a ProblemTimers,
}

impl Deref for StatusView<'_> {
    type Target = ClusterView;

    fn deref(&self) -> &ClusterView {
        self.cluster
    }
}

/// Builds the status. The caller fills in `controller` and `signals.backup_age_seconds`.
pub(crate) fn build_status(view: &StatusView<'_>) -> Status {
    let mut problems = find_unsettled_problems(view);
    let is_settled = problems.is_empty();
    problems.extend(find_steady_state_problems(view));
    problems.sort_by_key(|problem| problem.severity);

    let (serving_tables, other_versions) = view
        .state
        .get_tables()
        .iter()
        .map(|table| build_table_status(view, table))
        .partition(|table| table.state == TableState::Serving);

    let cluster = view.state.cluster.as_ref();
    let lag_by_host = compute_lag_by_host(view);
    let mut reporting_agents = view.observed.agents.values().filter(|agent| agent.is_reporting);
    let hosts = view.state.hosts.values().filter(|host| !has_left_group(view, &host.id));
    Status {
        cluster: cluster.map(|cluster| cluster.id.to_string()).unwrap_or_default(),
        controller: None,
        signals: Signals {
            unavailable_partitions: iter_unavailable_partitions(view).count(),
            backup_age_seconds: 0,
            scale_in_held: view.host_states.scale_in_blocked_reason.is_some(),
            fully_replicated: topology::is_fully_replicated(view),
        },
        deploy: view.state.operator_settings.deploy.clone(),
        settled: is_settled,
        maintenance: view.host_states.is_in_maintenance,
        maintenance_by_hand: view.state.operator_settings.maintenance,
        summary: problems::summarize_problems(&problems),
        problems,
        group: view.get_group().map(build_group_status),
        hosts: hosts.map(|host| build_host_status(view, host, &lag_by_host)).collect(),
        tables: serving_tables,
        versions: other_versions,
        moves: list_moves(view),
        discarded_tables: cluster.map(|cluster| cluster.discarded_tables.clone()).unwrap_or_default(),
        dropped: cluster.map(|cluster| cluster.dropped_table_ids.clone()).unwrap_or_default(),
        backups: reporting_agents.next().map(|agent| agent.registration.backup_url.clone()),
        tables_known: view.is_cluster_record_propagated(),
        decommissioned: cluster.is_some_and(|cluster| cluster.has_verified_final_backup),
        feature_version: cluster.map_or(0, Cluster::get_feature_version),
        feature_upgrade_blocker: feature_version::describe_upgrade_blocker(view, LATEST_FEATURE_VERSION),
    }
}

/// An agent can still report briefly after its instance has left the group. It must not be listed as joining.
fn has_left_group(view: &StatusView<'_>, id: &HostId) -> bool {
    view.state.terminable_hosts.contains(id) && get_host_state(view, id) == HostState::Joining
}

fn get_host_state(view: &StatusView<'_>, id: &HostId) -> HostState {
    if view.observed.get_reporting_agent(id).is_none() {
        return HostState::Silent;
    }

    match view.host_states.hosts.get(id).map_or(LifecycleState::Joining, |assessment| assessment.lifecycle_state) {
        LifecycleState::Joining => HostState::Joining,
        LifecycleState::Serving if !view.observed.is_stopping(id) => HostState::Live,
        LifecycleState::Serving | LifecycleState::Surplus | LifecycleState::Drained | LifecycleState::Leaving => {
            HostState::Draining
        }
    }
}

fn build_table_status(view: &StatusView<'_>, table: &Table) -> TableStatus {
    TableStatus {
        id: table.id,
        name: table.name.clone(),
        kind: table.kind(),
        state: table.state(),
        source: table.load_source.as_ref().map(|source| source.url.clone()),
        replicas: table.get_replica_count(),
        durability: table.durability(),
        options: table.options.clone(),
        partitions: view
            .state
            .iter_partitions(table)
            .map(|(id, record)| build_partition_status(view, table, id, record))
            .collect(),
    }
}

/// Returns the largest replication lag, in milliseconds, that any master reports for each host.
fn compute_lag_by_host<'a>(view: &'a StatusView<'_>) -> BTreeMap<&'a str, u64> {
    let mut lag_by_host: BTreeMap<&str, u64> = BTreeMap::new();
    for agent in view.observed.agents.values().filter(|agent| agent.is_reporting) {
        for (host, lag_millis) in &agent.activity.lag_millis_by_host {
            let max_lag_millis = lag_by_host.entry(&**host).or_default();
            *max_lag_millis = u64::max(*max_lag_millis, *lag_millis);
        }
    }
    lag_by_host
}

fn build_host_status(view: &StatusView<'_>, host: &HostInfo, lag_by_host: &BTreeMap<&str, u64>) -> HostStatus {
    let agent = view.observed.agents.get(&host.id);
    let activity = view.observed.get_reporting_agent(&host.id).map(|agent| &agent.activity);
    let stats = agent.map(|agent| HostStats {
        version: agent.registration.release_version.clone(),
        http_address: agent.registration.http_address.clone(),
        data_bytes: agent.health.data_bytes,
        free_bytes: agent.health.free_bytes,
        clients: activity.map_or(0, |activity| activity.client_count),
        reads_per_second: activity.map_or(0, |activity| activity.reads_per_second),
        writes_per_second: activity.map_or(0, |activity| activity.writes_per_second),
        lag_millis: lag_by_host.get(&*host.id.0).copied().unwrap_or(0),
    });

    HostStatus {
        id: host.id.clone(),
        zone: host.zone.clone(),
        rack: host.rack.clone(),
        address: host.address.clone(),
        entry_address: host.entry_address.clone(),
        state: get_host_state(view, &host.id),
        pid: agent.and_then(|agent| agent.registration.pid),
        restored_bytes: agent.map_or(0, |agent| agent.health.restored_bytes),
        drained: view.state.operator_settings.drained_hosts.contains(&host.id),
        stats: stats.unwrap_or_default(),
    }
}

fn build_group_status(group: &Group) -> GroupStatus {
    let open_hooks = group.instances.iter().filter_map(|(id, instance)| {
        let hook = match instance.phase {
            InstancePhase::PendingWait | InstancePhase::WarmingWait => Hook::Launch,
            InstancePhase::TerminatingWait => Hook::Termination,
            _ => return None,
        };
        Some(OpenHook { instance: id.clone(), hook })
    });

    GroupStatus {
        name: group.name.clone(),
        desired: group.desired_size,
        in_service: group.iter_in_service().count(),
        hooks: open_hooks.collect(),
    }
}
