//! Everything that the controller knows about the cluster. Planning, operations, jobs and the status only read it.

use std::collections::BTreeSet;
use std::time::Duration;

use drystone_protocol::control::MasterStage;
use drystone_protocol::topology::HostInfo;
use drystone_protocol::{Cluster, HostId, PartitionConfig, PartitionId, Table, TableKind, TableState, Time};

use super::halt::HaltState;
use super::{HostStates, ObservedState, PlanningInputs};
use crate::fleet::{Group, GroupView};
use crate::settings::ControllerSettings;
use crate::state::{ClusterState, PartitionRecord, Update};

/// How long a new controller waits for the stored hosts to report before it treats a missing report as a failure.
const STARTUP_GRACE_PERIOD: Duration = Duration::from_secs(3);
/// The same period for agents that are known to be running: see [`crate::Controller::with_expected_hosts`].
const EXPECTED_HOST_GRACE_PERIOD: Duration = Duration::from_secs(15);
/// A message lists this many partitions by name, and gives only a count of the rest.
const MAX_LISTED_PARTITIONS: usize = 8;

pub(crate) struct ClusterView {
    /// The settings from the command-line flags.
    pub default_settings: ControllerSettings,
    /// `default_settings` with the operator's overrides applied.
    pub settings: ControllerSettings,
    pub state: ClusterState,
    pub observed: ObservedState,
    pub fleet: Option<GroupView>,
    pub host_states: HostStates,
    pub halt_state: HaltState,
    /// `Some` during the startup grace period, while agents are still connecting to this controller. It holds the
    /// hosts whose agents are known to be running.
    pub startup_grace: Option<BTreeSet<HostId>>,
}

impl ClusterView {
    pub fn new(settings: ControllerSettings, state: ClusterState, has_fleet: bool, now: Time) -> Self {
        Self {
            settings: settings.with_overrides(&state.operator_settings.setting_overrides),
            default_settings: settings,
            state,
            observed: ObservedState::new(now),
            fleet: has_fleet.then(GroupView::default),
            host_states: HostStates::default(),
            halt_state: HaltState::default(),
            startup_grace: Some(BTreeSet::new()),
        }
    }

    /// Expires old reports and assesses every host again. Returns the previous assessments.
    pub fn refresh(&mut self, now: Time) -> HostStates {
        self.observed.expire_reports(now);
        self.observed.agents.retain(|host_id, agent| agent.is_connected || self.state.hosts.contains_key(host_id));
        self.halt_state.expire_foreign_agents(self.fleet.as_ref(), &self.state, now);
        self.update_startup_grace(now);
        let host_states = self.host_states.compute_next(&self.get_planning_inputs(now), self.startup_grace.is_some());
        std::mem::replace(&mut self.host_states, host_states)
    }

    /// Applies `update` after the store has committed it.
    pub fn apply_committed(&mut self, update: Update) {
        if let Update::OperatorSettings(operator_settings) = &update {
            self.settings = self.default_settings.with_overrides(&operator_settings.setting_overrides);
        }
        self.state.apply_committed(update);
    }

    pub fn get_planning_inputs(&self, now: Time) -> PlanningInputs<'_> {
        let Self { state, observed, settings, .. } = self;
        PlanningInputs { state, observed, fleet: self.fleet.as_ref(), settings, now }
    }

    /// Whether the view is complete and trustworthy enough to move replicas and change the group.
    pub fn is_ready_to_reconcile(&self) -> bool {
        self.get_halt_reason().is_none() && self.state.cluster.is_some() && self.startup_grace.is_none()
    }

    /// Whether every reporting host has received the current revision of the cluster record.
    pub fn is_cluster_record_propagated(&self) -> bool {
        let revision = self.state.cluster.as_ref().map(|cluster| cluster.revision);
        let mut reporting_agents = self.observed.agents.values().filter(|agent| agent.is_reporting);
        reporting_agents.all(|agent| Some(agent.health.revision) >= revision)
    }

    /// Returns why the controller has halted, or `None` if it has not.
    pub fn get_halt_reason(&self) -> Option<String> {
        self.halt_state.get_reason(&self.state)
    }

    pub fn get_group(&self) -> Option<&Group> {
        self.fleet.as_ref()?.group.as_ref()
    }

    /// Whether the group is configured with several zones, or `hosts` span several.
    pub fn is_multi_zone<'a>(&self, mut hosts: impl Iterator<Item = &'a HostInfo>) -> bool {
        let first_host = hosts.next();
        self.get_group().is_some_and(|group| group.zones.len() > 1)
            || hosts.any(|host| first_host.is_some_and(|first_host| first_host.zone != host.zone))
    }

    /// Returns the record of each reporting host. The group's zone and rack take precedence over the agent's.
    pub fn get_reporting_hosts(&self) -> impl Iterator<Item = HostInfo> {
        self.observed.agents.iter().filter(|(_, agent)| agent.is_reporting).map(|(id, agent)| {
            let mut info = agent.registration.host.clone();
            if self.fleet.is_some() {
                // An instance never moves, so its stored zone and rack stay valid while the group is unreachable.
                let instance = self.get_group().and_then(|group| group.instances.get(id));
                let stored_host = self.state.hosts.get(id);

                let group_zone = instance.map(|instance| &instance.zone);
                let stored_zone = stored_host.map(|host| &host.zone);
                info.zone = group_zone.or(stored_zone).cloned().unwrap_or(info.zone);

                let group_rack = instance.and_then(|instance| instance.rack.clone());
                let stored_rack = stored_host.and_then(|host| host.rack.clone());
                info.rack = group_rack.or(stored_rack).or(info.rack);
            }
            info
        })
    }

    /// Returns the hosts that routers should avoid, although they still respond.
    pub fn get_paused_or_stopping_hosts(&self) -> BTreeSet<HostId> {
        self.state
            .hosts
            .keys()
            .filter(|host| self.state.operator_settings.is_paused(host) || self.observed.is_stopping(host))
            .cloned()
            .collect()
    }

    /// Returns the time, in Unix milliseconds, up to which every write on the reporting hosts is backed up.
    pub fn get_backup_time(&self) -> Option<u64> {
        let reporting_agents = self.observed.agents.values().filter(|agent| agent.is_reporting);
        reporting_agents.filter_map(|agent| agent.health.backed_up_until).min()
    }

    /// Whether the last report of the master of `active_config` has it in [`MasterStage::Active`] for that epoch.
    pub fn is_serving(&self, id: PartitionId, active_config: &PartitionConfig) -> bool {
        let master_report = self.observed.get_master_report(active_config, id);
        master_report.is_some_and(|report| report.stage() == MasterStage::Active)
    }

    /// Whether the partition is known to accept requests, including writes.
    pub fn is_partition_available(&self, table: &Table, id: PartitionId, record: &PartitionRecord) -> bool {
        let is_master_serving = |config: &PartitionConfig| {
            self.observed.is_responsive(&config.master, id)
                && (table.kind() == TableKind::Batch || self.is_serving(id, config))
        };
        record.can_acknowledge_writes() && record.active_config.as_ref().is_some_and(is_master_serving)
    }

    /// Returns a copy of the cluster record with the next revision.
    pub fn build_next_cluster(&self) -> Cluster {
        let cluster = self.state.cluster.clone().unwrap_or_default();
        Cluster { revision: cluster.revision + 1, ..cluster }
    }

    /// Returns the id of the next table or table version.
    pub fn get_next_table_id(&self) -> u32 {
        // Ids are never reused, so a host that was offline cannot mistake a dropped table's replica for a new table's.
        let dropped_ids = self.state.cluster.iter().flat_map(|cluster| cluster.dropped_table_ids.iter().copied());
        let current_ids = self.state.get_tables().iter().map(|table| table.id);
        current_ids.chain(dropped_ids).max().map_or(0, |id| id + 1)
    }

    /// Formats `ids` as in "partitions default/0, default/3".
    pub fn format_partition_list(&self, ids: &[PartitionId]) -> String {
        let names: Vec<String> =
            ids.iter().take(MAX_LISTED_PARTITIONS).map(|id| self.format_partition_name(*id)).collect();
        let names = names.join(", ");
        match ids.len() {
            1 => format!("partition {names}"),
            ..=MAX_LISTED_PARTITIONS => format!("partitions {names}"),
            count => format!("partitions {names} and {} more", count - MAX_LISTED_PARTITIONS),
        }
    }

    /// Formats `id` as in "users/3", or "users(next)/3" for a table version that is loading.
    pub fn format_partition_name(&self, id: PartitionId) -> String {
        let table = self.state.get_tables().iter().find(|table| table.id == id.table);
        let version_suffix = match table.map(Table::state) {
            Some(TableState::Loading) => "(next)",
            Some(TableState::Previous) => "(previous)",
            Some(TableState::Serving) | None => "",
        };
        format!("{}{version_suffix}/{}", table.map_or("?", |table| &table.name), id.number)
    }

    /// Ends the startup grace period once the stored and the expected hosts have all reported or timed out.
    fn update_startup_grace(&mut self, now: Time) {
        let elapsed = now.duration_since(self.observed.start_time);
        let is_reporting = |host: &HostId| self.observed.get_reporting_agent(host).is_some();
        self.startup_grace.take_if(|expected_hosts| {
            (elapsed > STARTUP_GRACE_PERIOD || self.state.hosts.keys().all(is_reporting))
                && (elapsed > EXPECTED_HOST_GRACE_PERIOD || expected_hosts.iter().all(is_reporting))
        });
    }
}
