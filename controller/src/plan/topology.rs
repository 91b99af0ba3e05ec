//! Builds the topology that tells agents and routers which hosts serve each partition.

use drystone_protocol::topology::{Route, TableRoutes, Topology};
use drystone_protocol::{PartitionId, Table};

use super::replicas;
use crate::observe::ClusterView;
use crate::state::PartitionRecord;

/// Returns `None` before the cluster is created and while the controller is halted. Agents then keep their
/// current topology.
pub(crate) fn build_topology(view: &ClusterView) -> Option<Topology> {
    let cluster = view.state.cluster.as_ref()?;
    if view.get_halt_reason().is_some() {
        return None;
    }

    let build_route = |(_, record): (PartitionId, &PartitionRecord)| {
        let active_config = record.active_config.as_ref();
        let master = active_config.map(|config| config.master.host.clone());
        let voter_hosts = active_config.into_iter().flat_map(|config| config.iter_members().map(|voter| &voter.host));
        Route {
            epoch: active_config.map(|config| config.epoch).unwrap_or_default(),
            followers: voter_hosts.filter(|host| Some(*host) != master.as_ref()).cloned().collect(),
            learners: record.target.replicas.iter().filter(|host| !record.has_voter_on(host)).cloned().collect(),
            master,
        }
    };
    let build_table_routes = |table: &Table| TableRoutes {
        id: table.id,
        routes: view.state.iter_partitions(table).map(build_route).collect(),
    };
    let unreachable_hosts = view.observed.get_unreachable_hosts();

    Some(Topology {
        cluster: cluster.clone(),
        hosts: view.state.hosts.values().cloned().collect(),
        suspects: unreachable_hosts.into_iter().filter(|host| view.state.hosts.contains_key(host)).cloned().collect(),
        tables: cluster.tables.iter().map(build_table_routes).collect(),
        transfer_rate: view.settings.transfer_rate,
        retention_millis: view.settings.backup_retention.as_millis() as u64,
        fully_replicated: is_fully_replicated(view),
    })
}

/// Whether every partition is in its original lineage, has reached its target, and has only responsive voters.
pub(crate) fn is_fully_replicated(view: &ClusterView) -> bool {
    view.get_halt_reason().is_none()
        && view.state.cluster.is_some()
        && view.state.partitions.iter().all(|(id, record)| {
            let mut voters = record.active_config.iter().flat_map(|config| config.iter_members());
            record.lineage == 0
                && replicas::has_reached_target(record)
                && voters.all(|voter| view.observed.is_responsive(voter, *id))
        })
}
