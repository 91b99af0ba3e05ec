//! The controller's persistent state: a few records for the cluster, one for each host and one for each partition.
//!
//! The serde names in this file, and the keys from `Update::get_key`, are the stored format.

mod jobs;
pub mod store;
pub mod zookeeper;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail};
use drystone_protocol::features::{INITIAL_FEATURE_VERSION, LATEST_FEATURE_VERSION};
use drystone_protocol::operations::Deploy;
use drystone_protocol::topology::HostInfo;
use drystone_protocol::{Cluster, Epoch, HostId, PartitionConfig, PartitionId, Table, TableKind};
use serde::{Deserialize, Serialize};

pub use self::jobs::{JobRecord, JobStage, RecoveryTarget};
use self::store::{RecordWrite, Records, Version};

/// One partition's stored state.
///
/// Beginning an epoch and activating it both compare-and-set this record, so only the newest epoch can be activated.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PartitionRecord {
    pub lineage: u32,
    /// The highest epoch that has begun.
    #[serde(rename = "newest")]
    pub newest_epoch: Epoch,
    #[serde(rename = "active")]
    pub active_config: Option<PartitionConfig>,
    /// The level of the failure domains in `active_config`. It never decreases, so losing zones cannot weaken the quorum.
    #[serde(rename = "spread")]
    pub domain_level: FailureDomainLevel,
    pub target: TargetPlacement,
    /// The real active configuration was lost, and `active_config` is a substitute with every replica that was found.
    #[serde(rename = "rebuilt")]
    pub is_rebuilt: bool,
}

/// The unit of failure across which a partition's copies are spread, from the smallest to the largest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FailureDomainLevel {
    #[default]
    Host,
    Rack,
    Zone,
}

/// The intended hosts of a partition. The active configuration converges on them, one epoch at a time.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TargetPlacement {
    pub replicas: Vec<HostId>,
    pub master: Option<HostId>,
}

/// The state that operators set through the admin API.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OperatorSettings {
    /// The values from `drystone config set`, by setting name.
    #[serde(rename = "config")]
    pub setting_overrides: BTreeMap<String, String>,
    pub maintenance: bool,
    #[serde(rename = "drained")]
    pub drained_hosts: BTreeSet<HostId>,
    #[serde(rename = "reserved")]
    pub reservations: BTreeMap<HostId, Reservation>,
    pub deploy: Option<Deploy>,
    /// The running and the most recent jobs. A controller of feature version 1 refuses a record of an
    /// unknown kind but ignores an unknown field, so storing jobs here keeps a rollback possible.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub jobs: Vec<JobRecord>,
}

/// A permission to stop one host, which has been granted to a caller.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reservation {
    /// In Unix milliseconds.
    #[serde(rename = "until")]
    pub expires_at: u64,
    /// The agent's run id when the reservation was made. After the agent restarts, its reported health applies instead.
    #[serde(rename = "run")]
    pub run_id: u64,
}

impl OperatorSettings {
    /// Whether a deploy has paused `host`, so that it must not be a master.
    pub fn is_paused(&self, host: &HostId) -> bool {
        self.deploy.as_ref().is_some_and(|deploy| deploy.paused.contains(host))
    }
}

/// A replacement or deletion of one record. A replacement is serialized as the record's value.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Update {
    Cluster(Cluster),
    #[serde(rename = "rules")]
    OperatorSettings(OperatorSettings),
    /// The Auto Scaling processes that the controller has suspended, and must resume.
    #[serde(rename = "suspended")]
    SuspendedProcesses(BTreeSet<String>),
    /// Hosts whose termination hooks may have been completed. They can terminate at any time, so none is made a voter.
    #[serde(rename = "dismissed")]
    TerminableHosts(BTreeSet<HostId>),
    Host(HostInfo),
    #[serde(rename = "forget-host")]
    DeleteHost(HostId),
    Partition(PartitionId, PartitionRecord),
    #[serde(rename = "forget-partition")]
    DeletePartition(PartitionId),
}

/// The JSON envelope of every record.
#[derive(Serialize, Deserialize)]
struct RecordEnvelope<T> {
    format: u32,
    record: T,
}

/// The in-memory copy of the committed records.
#[derive(Default)]
pub struct ClusterState {
    pub cluster: Option<Cluster>,
    pub operator_settings: OperatorSettings,
    /// See [`Update::SuspendedProcesses`].
    pub suspended_processes: BTreeSet<String>,
    /// See [`Update::TerminableHosts`].
    pub terminable_hosts: BTreeSet<HostId>,
    /// Partitions of dropped tables whose records are still in the store.
    pub(crate) obsolete_partitions: BTreeSet<PartitionId>,
    pub hosts: BTreeMap<HostId, HostInfo>,
    pub partitions: BTreeMap<PartitionId, PartitionRecord>,
    /// The version of each stored record, by key, for compare-and-set writes.
    versions: BTreeMap<String, Version>,
}

impl PartitionRecord {
    pub fn has_voter_on(&self, host: &HostId) -> bool {
        self.active_config.as_ref().is_some_and(|config| config.has_host(host))
    }

    /// Whether the active configuration has enough copies to acknowledge writes, and no later epoch can have replaced it.
    pub fn can_acknowledge_writes(&self) -> bool {
        let Some(config) = &self.active_config else { return false };
        !self.is_rebuilt && config.epoch == self.newest_epoch && config.meets_min_copies()
    }
}

impl FailureDomainLevel {
    /// Returns the name of the failure domain that contains `host` at this level.
    pub fn get_domain(self, host: &HostInfo) -> String {
        match self {
            Self::Zone => host.zone.clone(),
            Self::Rack => format!("{}/{}", host.zone, host.rack.as_deref().unwrap_or_default()),
            Self::Host => host.id.to_string(),
        }
    }
}

impl Update {
    /// The cluster record has the cluster's feature version as its format, which stops an older controller from leading.
    fn get_format_version(&self) -> u32 {
        if let Self::Cluster(cluster) = self { cluster.get_feature_version() } else { INITIAL_FEATURE_VERSION }
    }

    fn is_deletion(&self) -> bool {
        match self {
            Self::DeleteHost(_) | Self::DeletePartition(_) => true,
            Self::TerminableHosts(hosts) => hosts.is_empty(),
            Self::Cluster(_)
            | Self::OperatorSettings(_)
            | Self::SuspendedProcesses(_)
            | Self::Host(_)
            | Self::Partition(..) => false,
        }
    }

    fn get_key(&self) -> String {
        match self {
            Self::Cluster(_) => "cluster".to_owned(),
            Self::OperatorSettings(_) => "rules".to_owned(),
            Self::SuspendedProcesses(_) => "suspended".to_owned(),
            Self::TerminableHosts(_) => "dismissed".to_owned(),
            Self::Host(HostInfo { id, .. }) | Self::DeleteHost(id) => format!("host-{id}"),
            Self::Partition(id, _) | Self::DeletePartition(id) => format!("partition-{}-{}", id.table, id.number),
        }
    }
}

impl ClusterState {
    /// Decodes `records`. Fails if one is malformed, or has a format newer than `LATEST_FEATURE_VERSION`.
    pub fn from_records(records: Records) -> Result<Self> {
        let mut state = Self::default();
        for (key, (version, json)) in records {
            let error_context = || format!("the controller's record {key} is unreadable");
            let envelope: RecordEnvelope<serde_json::Value> =
                serde_json::from_str(&json).with_context(error_context)?;
            if envelope.format > LATEST_FEATURE_VERSION {
                bail!(
                    "the controller's record {key} has format {}, which a newer release wrote: upgrade this controller",
                    envelope.format
                );
            }

            state.apply_update(serde_json::from_value(envelope.record).with_context(error_context)?);
            state.versions.insert(key, version);
        }
        Ok(state)
    }

    pub fn get_tables(&self) -> &[Table] {
        self.cluster.as_ref().map_or(&[], |cluster| &cluster.tables)
    }

    pub fn get_table(&self, table_id: u32) -> Option<&Table> {
        self.cluster.as_ref()?.get_table(table_id)
    }

    pub fn is_closed(&self) -> bool {
        self.cluster.as_ref().is_some_and(|cluster| cluster.closed)
    }

    pub fn is_released(&self) -> bool {
        self.cluster.as_ref().is_some_and(|cluster| cluster.released)
    }

    /// Returns the kind of the table that contains `partition`, or `Replicated` if that table is unknown.
    pub fn get_table_kind(&self, partition: PartitionId) -> TableKind {
        self.get_table(partition.table).map_or(TableKind::Replicated, Table::kind)
    }

    /// Returns the fewest hosts that can hold every replica, which is the largest replica count of any table.
    pub fn get_min_host_count(&self) -> usize {
        self.get_tables().iter().map(Table::get_replica_count).max().unwrap_or(1)
    }

    pub fn iter_partitions<'a>(
        &'a self,
        table: &Table,
    ) -> impl Iterator<Item = (PartitionId, &'a PartitionRecord)> + use<'a> {
        let start = PartitionId { table: table.id, number: 0 };
        let end = PartitionId { table: table.id, number: table.partition_count };
        self.partitions.range(start..end).map(|(id, record)| (*id, record))
    }

    /// Encodes `update` as a write that is conditional on the record's current version.
    pub fn build_write(&self, update: &Update) -> RecordWrite {
        let key = update.get_key();
        let expected_version = self.versions.get(&key).copied();
        let value = if update.is_deletion() {
            None
        } else {
            let envelope = RecordEnvelope { format: update.get_format_version(), record: update };
            Some(serde_json::to_string(&envelope).expect("records always serialize to JSON"))
        };
        RecordWrite { key, expected_version, value }
    }

    /// Applies `update` after the store has committed it, and advances the record's version as the store did.
    pub(crate) fn apply_committed(&mut self, update: Update) {
        if update.is_deletion() {
            self.versions.remove(&update.get_key());
        } else {
            self.versions.entry(update.get_key()).and_modify(|version| *version += 1).or_default();
        }
        self.apply_update(update);
    }

    fn apply_update(&mut self, update: Update) {
        match update {
            Update::Cluster(cluster) => {
                for id in cluster.tables.iter().flat_map(Table::iter_partition_ids) {
                    self.partitions.entry(id).or_default();
                }
                for (id, _) in self.partitions.extract_if(.., |id, _| cluster.dropped_table_ids.contains(&id.table)) {
                    if self.versions.contains_key(&Update::DeletePartition(id).get_key()) {
                        self.obsolete_partitions.insert(id);
                    }
                }
                self.cluster = Some(cluster);
            }
            Update::OperatorSettings(settings) => self.operator_settings = settings,
            Update::SuspendedProcesses(processes) => self.suspended_processes = processes,
            Update::TerminableHosts(hosts) => self.terminable_hosts = hosts,
            Update::Host(host) => {
                self.hosts.insert(host.id.clone(), host);
            }
            Update::DeleteHost(id) => {
                self.hosts.remove(&id);
            }
            Update::Partition(id, record) => {
                let is_table_dropped =
                    self.cluster.as_ref().is_some_and(|cluster| cluster.dropped_table_ids.contains(&id.table));
                if is_table_dropped {
                    self.obsolete_partitions.insert(id);
                } else {
                    self.partitions.insert(id, record);
                }
            }
            Update::DeletePartition(id) => {
                self.obsolete_partitions.remove(&id);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::state::store;

    fn generate_host_id() -> impl Strategy<Value = HostId> {
        "[a-c]".prop_map(HostId::from)
    }

    fn generate_update() -> impl Strategy<Value = Update> {
        let host_update = (generate_host_id(), any::<String>(), any::<Option<String>>())
            .prop_map(|(id, zone, rack)| Update::Host(HostInfo { id, zone, rack, ..HostInfo::default() }));

        let partition_id = (0..3u32).prop_map(|number| PartitionId { table: 0, number });
        let replicas = prop::collection::vec(generate_host_id(), 0..3);
        let partition_update = (partition_id, any::<u64>(), replicas).prop_map(|(id, epoch, replicas)| {
            let target = TargetPlacement { master: replicas.first().cloned(), replicas };
            Update::Partition(id, PartitionRecord { newest_epoch: Epoch(epoch), target, ..PartitionRecord::default() })
        });

        let setting_overrides = prop::collection::btree_map(any::<String>(), any::<String>(), 0..3);
        let drained_hosts = prop::collection::btree_set(generate_host_id(), 0..3);
        let settings_update = (setting_overrides, drained_hosts).prop_map(|(setting_overrides, drained_hosts)| {
            Update::OperatorSettings(OperatorSettings { setting_overrides, drained_hosts, ..Default::default() })
        });

        prop_oneof![host_update, generate_host_id().prop_map(Update::DeleteHost), partition_update, settings_update]
    }

    /// The archives in `localstack-tests/fixtures` are of settled clusters, so they do not cover these records.
    #[test]
    fn format_1_records_of_unfinished_operations_are_decoded() {
        let records = [
            r#"{"suspended":["AZRebalance"]}"#,
            r#"{"dismissed":["a"]}"#,
            r#"{"rules":{"config":{},"maintenance":true,"drained":["b"],"reserved":{"c":{"until":5,"run":6}},
                "deploy":{"token":7,"paused":["c"],"done":["b"],"halted":true}}}"#,
        ];
        let wrap_record = |record: &str| (record.to_owned(), (1, format!(r#"{{"format":1,"record":{record}}}"#)));
        let state = ClusterState::from_records(records.map(wrap_record).into()).unwrap();

        assert!(state.suspended_processes.contains("AZRebalance"));
        assert!(state.terminable_hosts.contains(&HostId::from("a")));
        let settings = state.operator_settings;
        assert!(settings.is_paused(&HostId::from("c")));
        assert_eq!(settings.reservations[&HostId::from("c")], Reservation { expires_at: 5, run_id: 6 });
        assert!(settings.deploy.unwrap().halted);
    }

    proptest! {
        #[test]
        fn state_round_trips_through_the_store(updates in prop::collection::vec(generate_update(), 0..20)) {
            let mut state = ClusterState::default();
            let mut records = Records::new();
            for update in updates {
                store::apply_batch(&mut records, vec![state.build_write(&update)]).unwrap();
                state.apply_committed(update);
            }

            let reloaded_state = ClusterState::from_records(records).unwrap();
            prop_assert_eq!(reloaded_state.hosts, state.hosts);
            prop_assert_eq!(reloaded_state.partitions, state.partitions);
            prop_assert_eq!(reloaded_state.operator_settings, state.operator_settings);
            prop_assert_eq!(reloaded_state.versions, state.versions);
        }
    }
}
