//! Halts the controller when agents report state that its store lacks. Acting on an outdated store could destroy data.

use std::collections::BTreeMap;
use std::time::Duration;

use drystone_protocol::control::{MasterStage, Register, ReplicaReport};
use drystone_protocol::{Cluster, ClusterId, HostId, Time};

use crate::fleet::GroupView;
use crate::state::ClusterState;

/// A rejected agent retries many times a second, so one that has not registered for this long has been stopped.
const FOREIGN_AGENT_TIMEOUT: Duration = Duration::from_secs(5);
const REBUILD_HINT: &str = "if this is the right store and it has lost data, run `drystone rebuild-state`";

#[derive(Default)]
pub(crate) struct HaltState {
    /// Agents of a cluster that the store does not describe, each with its cluster id and last registration time.
    foreign_agents: BTreeMap<HostId, (ClusterId, Time)>,
    /// The first evidence that the store is older than an agent's state.
    outdated_reason: Option<String>,
    is_rebuilding: bool,
}

impl HaltState {
    /// Rejects an agent of another cluster. If the store is empty the agent is accepted, because the state can be
    /// rebuilt from its reports.
    pub fn check_registration(
        &mut self,
        registration: &Register,
        state: &ClusterState,
        now: Time,
    ) -> Result<(), String> {
        let host_id = &registration.host.id;
        let stored_cluster_id = state.cluster.as_ref().map(|cluster| cluster.id);
        let agent_cluster_id = registration.cluster.as_ref().map(|cluster| cluster.id);

        if let Some(foreign_cluster_id) = agent_cluster_id
            && agent_cluster_id != stored_cluster_id
        {
            self.foreign_agents.insert(host_id.clone(), (foreign_cluster_id, now));
            return match stored_cluster_id {
                Some(cluster_id) => Err(format!(
                    "this controller runs cluster {cluster_id}, but the agent's data belongs to cluster {foreign_cluster_id}"
                )),
                None => Ok(()),
            };
        }

        let get_revision = |cluster: &Option<Cluster>| cluster.as_ref().map(|cluster| cluster.revision);
        if get_revision(&registration.cluster) > get_revision(&state.cluster) {
            self.outdated_reason
                .get_or_insert_with(|| format!("{host_id} has a newer revision of the table list than the store"));
        }
        self.foreign_agents.remove(host_id);
        Ok(())
    }

    /// Marks the store as outdated if `report` has a higher lineage or epoch than the partition's record.
    pub fn check_replica_report(&mut self, host: &HostId, report: &ReplicaReport, state: &ClusterState) {
        let identity = report.identity;
        let promised_epoch = report.promised_epoch;
        let Some(record) = state.partitions.get(&identity.partition) else { return };

        // A master serves only after its epoch is stored as active. Any replica may promise the newest epoch.
        let is_serving = report.master.as_ref().is_some_and(|master| master.stage() == MasterStage::Active);
        let stored_epoch = if is_serving {
            record.active_config.as_ref().map(|config| config.epoch).unwrap_or_default()
        } else {
            record.newest_epoch
        };
        if (identity.lineage, promised_epoch) > (record.lineage, stored_epoch) {
            self.outdated_reason.get_or_insert_with(|| {
                format!(
                    "{host} is in epoch {promised_epoch} of partition {}, which the store does not have",
                    identity.partition
                )
            });
        }
    }

    /// Removes foreign agents that have not registered within `FOREIGN_AGENT_TIMEOUT`, unless the store is empty.
    ///
    /// One whose instance is in the group is kept. Otherwise it would look like a hung host, and be terminated.
    pub fn expire_foreign_agents(&mut self, fleet: Option<&GroupView>, state: &ClusterState, now: Time) {
        let may_be_in_group = |host: &HostId| {
            fleet.is_some_and(|view| view.group.as_ref().is_none_or(|group| group.instances.contains_key(host)))
        };
        self.foreign_agents.retain(|host, (_, registration_time)| {
            state.cluster.is_none()
                || may_be_in_group(host)
                || now.duration_since(*registration_time) < FOREIGN_AGENT_TIMEOUT
        });
    }

    pub fn begin_rebuild(&mut self) {
        self.is_rebuilding = true;
    }

    pub fn is_rebuilding(&self) -> bool {
        self.is_rebuilding
    }

    /// Whether the store is behind the agents or empty, which `drystone rebuild-state` repairs.
    pub fn is_store_outdated(&self, state: &ClusterState) -> bool {
        self.outdated_reason.is_some() || (state.cluster.is_none() && !self.foreign_agents.is_empty())
    }

    /// Returns why the controller must halt, or `None` if it can run.
    pub fn get_reason(&self, state: &ClusterState) -> Option<String> {
        if self.is_rebuilding {
            return Some("its state is being rebuilt".to_owned());
        }
        if let Some((host, (cluster_id, _))) = self.foreign_agents.first_key_value() {
            return Some(match state.cluster {
                Some(_) => format!(
                    "{host} holds data of another cluster, {cluster_id}: stop that agent, and take it out of the group"
                ),
                None => format!("{host} holds data of cluster {cluster_id}, and the store is empty: {REBUILD_HINT}"),
            });
        }
        self.outdated_reason.as_ref().map(|reason| format!("{reason}: {REBUILD_HINT}"))
    }
}
