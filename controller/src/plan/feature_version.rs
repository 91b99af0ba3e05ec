//! Decides when to raise the cluster's feature version. Raising it is irreversible, and ends rollback.

use std::collections::BTreeSet;

use drystone_protocol::features::{INITIAL_FEATURE_VERSION, LATEST_FEATURE_VERSION};
use drystone_protocol::{Cluster, HostId, Time};
use humantime::format_duration;

use crate::observe::ClusterView;

/// A message names this many hosts, and gives only a count of the rest.
const MAX_LISTED_HOSTS: usize = 8;

#[derive(Default)]
pub(crate) struct FeatureVersionPlanner {
    /// Since when nothing but `feature_upgrade_delay` has prevented the upgrade. A new leader starts the delay again.
    ready_since: Option<Time>,
}

impl FeatureVersionPlanner {
    /// Returns the cluster record with a higher version, once that is safe.
    pub fn plan_upgrade(&mut self, view: &ClusterView, now: Time) -> Option<Cluster> {
        let target_version = get_target_version(view);
        let current_version = view.state.cluster.as_ref()?.get_feature_version();
        if target_version <= current_version
            || !view.is_ready_to_reconcile()
            || find_unmet_condition(view, target_version).is_some()
        {
            self.ready_since = None;
            return None;
        }
        if now.duration_since(*self.ready_since.get_or_insert(now)) < view.settings.feature_upgrade_delay {
            return None;
        }
        let mut cluster = view.build_next_cluster();
        cluster.set_feature_version(target_version);
        Some(cluster)
    }
}

/// A new cluster has nothing to roll back to, so it starts at the highest version that its agents support.
pub(super) fn get_initial_version(view: &ClusterView) -> u32 {
    let agent_versions = view.observed.agents.values().map(|agent| agent.registration.get_supported_feature_version());
    agent_versions.fold(get_target_version(view), u32::min)
}

/// Returns why the cluster's feature version is below `required_version`, or `None` if it is not.
pub(crate) fn describe_upgrade_blocker(view: &ClusterView, required_version: u32) -> Option<String> {
    if view.state.cluster.as_ref()?.get_feature_version() >= required_version {
        return None;
    }
    let target_version = get_target_version(view);
    if target_version < required_version {
        return Some(format!(
            "max-feature-version is {target_version}: run `drystone config set max-feature-version auto`"
        ));
    }
    Some(find_unmet_condition(view, target_version).unwrap_or_else(|| {
        let delay = format_duration(view.settings.feature_upgrade_delay);
        format!("every host must first run the new release for {delay}: wait, or lower feature-upgrade-delay")
    }))
}

fn get_target_version(view: &ClusterView) -> u32 {
    let max_version = view.settings.max_feature_version.unwrap_or(LATEST_FEATURE_VERSION);
    max_version.clamp(INITIAL_FEATURE_VERSION, LATEST_FEATURE_VERSION)
}

fn find_unmet_condition(view: &ClusterView, target_version: u32) -> Option<String> {
    let agents = view.observed.agents.iter();
    let outdated_agents =
        agents.filter(|(_, agent)| agent.registration.get_supported_feature_version() < target_version);
    let outdated_hosts: BTreeSet<&HostId> = outdated_agents.map(|(host, _)| host).collect();
    if !outdated_hosts.is_empty() {
        return Some(format!("an older release runs on {}: deploy the new one", format_hosts(&outdated_hosts)));
    }

    // A host that is absent, or is still launching, may be running an older release.
    let instances = view.get_group().into_iter().flat_map(|group| &group.instances);
    let launched_hosts = instances.clone().filter(|(_, instance)| instance.phase.is_launched()).map(|(host, _)| host);
    let known_hosts = view.state.hosts.keys().chain(launched_hosts);
    let silent_hosts: BTreeSet<&HostId> =
        known_hosts.filter(|host| view.observed.get_reporting_agent(host).is_none()).collect();
    if !silent_hosts.is_empty() {
        return Some(format!("no agent is reporting on {}: see `drystone status`", format_hosts(&silent_hosts)));
    }

    if view.fleet.is_some() && view.get_group().is_none() {
        Some("the controller has not read the group yet: see `drystone status`".to_owned())
    } else if view.state.operator_settings.deploy.is_some() {
        Some("a deploy is in progress: finish it, or run `drystone deploy --abort`".to_owned())
    } else if instances.clone().any(|(_, instance)| instance.is_outdated) {
        Some("an instance refresh is in progress: wait for it to finish".to_owned())
    } else {
        None
    }
}

fn format_hosts(hosts: &BTreeSet<&HostId>) -> String {
    let names = hosts.iter().take(MAX_LISTED_HOSTS).map(|host| &*host.0).collect::<Vec<_>>().join(", ");
    match hosts.len().saturating_sub(MAX_LISTED_HOSTS) {
        0 => names,
        other_count => format!("{names} and {other_count} more hosts"),
    }
}
