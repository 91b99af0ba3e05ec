//! Creates the cluster record, keeps the host records up to date, and deletes obsolete records.

use drystone_protocol::{Cluster, ClusterId, HostId};

use super::feature_version;
use super::partitions::PartitionPlanner;
use crate::observe::{ClusterView, PlacementEligibility};
use crate::state::Update;
use crate::state::store::MAX_BATCH_WRITES;

/// Returns at most a quarter of a batch, which leaves the rest for partition records.
pub(crate) fn build_record_updates(
    view: &ClusterView,
    partitions: &PartitionPlanner,
    new_cluster_id: ClusterId,
) -> Vec<Update> {
    if view.state.cluster.is_none() {
        if get_creation_blocker(view).is_some() {
            return Vec::new();
        }
        let tables = vec![view.settings.first_table.clone()];
        let mut cluster = Cluster { id: new_cluster_id, tables, ..Cluster::default() };
        cluster.set_feature_version(feature_version::get_initial_version(view));
        return vec![Update::Cluster(cluster)];
    }

    let can_delete_hosts = view.is_ready_to_reconcile();
    let changed_hosts = view.get_reporting_hosts().filter(|info| view.state.hosts.get(&info.id) != Some(info));
    let deleted_hosts =
        view.state.hosts.keys().filter(|id| can_delete_hosts && can_delete_host_record(view, partitions, id));
    let partition_deletions = view.state.obsolete_partitions.iter().copied().map(Update::DeletePartition);
    changed_hosts
        .map(Update::Host)
        .chain(deleted_hosts.cloned().map(Update::DeleteHost))
        .chain(partition_deletions)
        .take(MAX_BATCH_WRITES / 4)
        .collect()
}

/// Returns what the creation of the cluster is waiting for, or `None` if it can be created.
///
/// An empty store may have lost its data, so a cluster is created only after the hosts have registered without one.
pub(crate) fn get_creation_blocker(view: &ClusterView) -> Option<String> {
    let min_host_count = if view.fleet.is_some() { 1 } else { view.settings.first_table.get_replica_count() };
    let mut instances = view.get_group().into_iter().flat_map(|group| &group.instances);
    let unreported_instance = instances
        .find(|(id, instance)| instance.phase.is_launched() && view.observed.get_reporting_agent(id).is_none());

    if let Some((id, _)) = unreported_instance {
        Some(format!("the agent on {id}"))
    } else if view.fleet.is_some() && view.get_group().is_none() {
        Some("a response from the group".to_owned())
    } else if view.startup_grace.is_some() || view.get_reporting_hosts().count() < min_host_count {
        Some("agents to register".to_owned())
    } else {
        None
    }
}

/// Whether the host is lost, and no target, configuration or group instance refers to it.
fn can_delete_host_record(view: &ClusterView, partitions: &PartitionPlanner, id: &HostId) -> bool {
    let assessment = &view.host_states.hosts[id];
    assessment.is_considered_lost
        && assessment.eligibility == PlacementEligibility::Ineligible
        && assessment.target_replica_count == 0
        && view.observed.get_reporting_agent(id).is_none()
        && view.get_group().is_none_or(|group| !group.instances.contains_key(id))
        && !view.state.partitions.values().any(|record| record.has_voter_on(id))
        && !partitions.epoch_changes.values().any(|change| change.proposal.config.has_host(id))
}
