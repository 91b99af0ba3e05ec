//! The response body of `GET /v1/status`.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Problem, ProblemCode, Severity};
use crate::operations::Deploy;
use crate::{DiscardedTable, Durability, Epoch, HostId, TableKind, TableState};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Status {
    pub cluster: String,
    /// The admin address of the leader controller.
    pub controller: Option<String>,
    /// Whether every partition has all its replicas caught up and no moves remain.
    pub settled: bool,
    /// Whether maintenance mode is on, either set by an operator or because too many hosts are silent.
    pub maintenance: bool,
    pub maintenance_by_hand: bool,
    /// One sentence that says whether there are problems and whether they need operator action.
    pub summary: String,
    /// Faults and work in progress, most severe first.
    pub problems: Vec<Problem>,
    pub signals: Signals,
    pub group: Option<GroupStatus>,
    pub hosts: Vec<HostStatus>,
    pub tables: Vec<TableStatus>,
    /// Table versions that are not serving: those that are loading, and those retained for a rollback.
    pub versions: Vec<TableStatus>,
    /// Replicas that are being built, or are queued.
    pub moves: Vec<Move>,
    /// The ids of dropped tables.
    pub dropped: Vec<u32>,
    /// The most recently discarded table versions, with reasons.
    #[serde(rename = "scrapped")]
    pub discarded_tables: Vec<DiscardedTable>,
    /// Whether every reporting host has received the latest revision of the tables.
    pub tables_known: bool,
    /// The URL of the hosts' backup bucket.
    pub backups: Option<String>,
    /// The unfinished deploy, if any.
    pub deploy: Option<Deploy>,
    /// Whether writes are stopped, and a decommission job has verified a backup of the last of them.
    pub decommissioned: bool,
    /// The cluster's feature version. It is 0 before the cluster has been created.
    pub feature_version: u32,
    /// Why the feature version is below the highest that the controller supports.
    pub feature_upgrade_blocker: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Move {
    pub table: String,
    pub partition: u32,
    pub to: HostId,
    /// The host whose replica is being replaced, if that replica is still a voter.
    pub from: Option<HostId>,
    pub stage: MoveStage,
    /// The bytes of the backup restored so far, during the `restoring` stage.
    pub done_bytes: u64,
    pub total_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum MoveStage {
    Restoring,
    CatchingUp,
    Waiting,
}

/// The values that alarms are based on.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Signals {
    pub unavailable_partitions: usize,
    /// The age of the oldest write that may not be backed up.
    pub backup_age_seconds: u64,
    pub scale_in_held: bool,
    /// Whether every partition has all its replicas and none was recovered by force.
    #[serde(rename = "whole")]
    pub fully_replicated: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct GroupStatus {
    pub name: String,
    pub desired: usize,
    pub in_service: usize,
    #[serde(default)]
    pub hooks: Vec<OpenHook>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct OpenHook {
    pub instance: HostId,
    pub hook: Hook,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Hook {
    Launch,
    Termination,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct HostStatus {
    pub id: HostId,
    pub zone: String,
    pub rack: Option<String>,
    #[serde(default)]
    pub address: String,
    #[serde(default)]
    pub entry_address: String,
    #[serde(default)]
    pub state: HostState,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    #[serde(default)]
    pub restored_bytes: u64,
    /// Whether an operator has drained the host.
    #[serde(default)]
    pub drained: bool,
    #[serde(flatten)]
    pub stats: HostStats,
}

/// The statistics from a host's latest report.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(rename = "Vitals")]
pub struct HostStats {
    pub version: String,
    /// The address on which the host serves metrics and health checks.
    pub http_address: String,
    pub data_bytes: u64,
    pub free_bytes: u64,
    pub clients: u64,
    pub reads_per_second: u64,
    pub writes_per_second: u64,
    /// The largest replication lag of any replica on the host.
    pub lag_millis: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum HostState {
    Joining,
    #[default]
    Live,
    Draining,
    Silent,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct TableStatus {
    /// A load or a restore moves `name` to a table with a new id.
    #[serde(default)]
    pub id: u32,
    pub name: String,
    #[serde(default)]
    pub kind: TableKind,
    #[serde(default, rename = "service")]
    pub state: TableState,
    /// The source URL of a batch version, or of a backup that is being restored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    pub replicas: usize,
    #[serde(default)]
    pub durability: Durability,
    #[serde(default)]
    pub options: BTreeMap<String, String>,
    pub partitions: Vec<PartitionStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct PartitionStatus {
    pub id: u32,
    #[serde(default)]
    pub epoch: Epoch,
    /// Absent in a batch table.
    pub master: Option<HostId>,
    /// Caught-up replicas only.
    #[serde(default)]
    pub followers: Vec<HostId>,
    /// Hosts that are assigned a replica and have not caught up.
    #[serde(default)]
    pub learners: Vec<HostId>,
    #[serde(default)]
    pub health: PartitionHealth,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum PartitionHealth {
    #[default]
    Ok,
    Moving,
    /// The partition serves requests, but has fewer replicas than configured.
    Degraded,
    /// The partition is not known to serve requests, or it rejects writes.
    Unavailable,
}

impl TableStatus {
    /// Counts the partitions whose replicas have all caught up.
    pub fn count_fully_replicated_partitions(&self) -> usize {
        self.partitions.iter().filter(|partition| partition.iter_hosts().count() >= self.replicas).count()
    }
}

impl PartitionStatus {
    /// Yields the master, then the followers.
    pub fn iter_hosts(&self) -> impl Iterator<Item = &HostId> {
        self.master.iter().chain(&self.followers)
    }
}

impl Status {
    pub fn find_problem(&self, code: ProblemCode) -> Option<&Problem> {
        self.problems.iter().find(|problem| problem.code == code)
    }

    pub fn get_problem_messages(&self) -> Vec<&str> {
        self.problems.iter().map(|problem| &*problem.message).collect()
    }

    pub fn needs_operator_action(&self) -> bool {
        self.problems.iter().any(|problem| problem.severity != Severity::Working)
    }

    pub fn iter_live_hosts(&self) -> impl Iterator<Item = &HostStatus> {
        self.hosts.iter().filter(|host| host.state == HostState::Live)
    }

    pub fn iter_partitions(&self) -> impl Iterator<Item = &PartitionStatus> {
        self.tables.iter().flat_map(|table| &table.partitions)
    }

    /// Returns the master count and the caught-up replica count of `host`.
    pub fn get_host_load(&self, host: &HostId) -> (usize, usize) {
        self.get_host_loads().get(host).copied().unwrap_or_default()
    }

    /// Returns each host's master count and caught-up replica count.
    pub fn get_host_loads(&self) -> BTreeMap<&HostId, (usize, usize)> {
        let mut loads: BTreeMap<_, _> = self.hosts.iter().map(|host| (&host.id, (0, 0))).collect();
        for partition in self.iter_partitions() {
            if let Some(master) = &partition.master {
                loads.entry(master).or_default().0 += 1;
            }
            for host in partition.iter_hosts() {
                loads.entry(host).or_default().1 += 1;
            }
        }
        loads
    }
}
