//! Messages between an agent and the controller.
//!
//! An agent reports its state, and the controller resends an order until a report shows its effect.
//! Every order must therefore be safe to receive late or more than once.

use std::collections::BTreeMap;
use std::time::Duration;

use prost::{Enumeration, Message, Oneof};

use crate::features::INITIAL_FEATURE_VERSION;
use crate::topology::{HostInfo, Topology, TopologyDelta};
use crate::{
    Cluster, DiscardedTable, Epoch, HostId, Index, Member, PartitionConfig, PartitionId, Position, ReplicaId,
    ReplicaIdentity,
};

/// The maximum interval between an agent's reports.
pub const REPORT_INTERVAL: Duration = Duration::from_millis(100);

/// The first frame of a connection. After it, the agent sends [`FromAgent`] and receives [`ToAgent`].
#[derive(Clone, PartialEq, Message)]
pub struct Register {
    /// The agent's [`crate::WIRE_VERSION`].
    #[prost(uint32, tag = 1)]
    pub version: u32,
    /// `None` until the agent's data directory has joined a cluster.
    #[prost(message, optional, tag = 2)]
    pub cluster: Option<Cluster>,
    #[prost(message, required, tag = 3)]
    pub host: HostInfo,
    #[prost(uint32, optional, tag = 4)]
    pub pid: Option<u32>,
    /// A random id, generated each time the agent starts.
    #[prost(fixed64, tag = 5)]
    pub run_id: u64,
    /// The hosts that the agent last shared partitions with. A rebuild of the controller's state expects their reports.
    #[prost(message, repeated, tag = 6)]
    pub peers: Vec<HostInfo>,
    /// The URL of the agent's backup bucket.
    #[prost(string, tag = 7)]
    pub backup_url: String,
    /// The agent's release version, for display only.
    #[prost(string, tag = 8)]
    pub release_version: String,
    #[prost(string, tag = 9)]
    pub http_address: String,
    /// Read it with [`Self::get_supported_feature_version`]. An agent of the initial version omits it.
    #[prost(uint32, optional, tag = 10)]
    pub max_feature_version: Option<u32>,
}

impl Register {
    /// The highest feature version that the agent supports.
    pub fn get_supported_feature_version(&self) -> u32 {
        self.max_feature_version.unwrap_or(INITIAL_FEATURE_VERSION)
    }
}

/// An agent's periodic report.
#[derive(Clone, PartialEq, Message)]
pub struct FromAgent {
    #[prost(message, required, tag = 1)]
    pub health: HostHealth,
    /// `None` if no replica's report has changed since the previous message on this connection.
    #[prost(message, optional, tag = 2)]
    pub replicas: Option<ReplicaReports>,
    #[prost(message, repeated, tag = 3)]
    pub digests: Vec<Digest>,
    #[prost(message, repeated, tag = 4)]
    pub recovery_reports: Vec<RecoveryReport>,
    #[prost(message, repeated, tag = 5)]
    pub backup_results: Vec<BackupResult>,
    /// Sent once per second.
    #[prost(message, optional, tag = 6)]
    pub activity: Option<Activity>,
}

/// Statistics for display. No controller decision depends on them.
#[derive(Clone, PartialEq, Message)]
pub struct Activity {
    #[prost(uint64, tag = 1)]
    pub client_count: u64,
    #[prost(uint64, tag = 2)]
    pub reads_per_second: u64,
    #[prost(uint64, tag = 3)]
    pub writes_per_second: u64,
    /// Each peer's largest replication lag in the partitions that the reporting host leads.
    #[prost(btree_map = "string, uint64", tag = 4)]
    pub lag_millis_by_host: BTreeMap<String, u64>,
    #[prost(message, repeated, tag = 5)]
    pub restores: Vec<RestoreProgress>,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct RestoreProgress {
    #[prost(message, required, tag = 1)]
    pub partition: PartitionId,
    #[prost(uint64, tag = 2)]
    pub done_bytes: u64,
    #[prost(uint64, tag = 3)]
    pub total_bytes: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct HostHealth {
    /// Peers that have stopped responding to heartbeats.
    #[prost(message, repeated, tag = 1)]
    pub suspects: Vec<HostId>,
    /// Why the host cannot serve, although the agent is running.
    #[prost(string, optional, tag = 2)]
    pub unhealthy_reason: Option<String>,
    /// Whether the agent is shutting down, and is waiting for other hosts to take over.
    #[prost(bool, tag = 3)]
    pub stopping: bool,
    #[prost(uint64, tag = 4)]
    pub restored_bytes: u64,
    /// The error from the last failed backup or restore. Cleared when a probe of the bucket succeeds.
    #[prost(string, optional, tag = 5)]
    pub bucket_error: Option<String>,
    /// Why the instance is about to be terminated, although it is still healthy.
    #[prost(string, optional, tag = 6)]
    pub termination_notice: Option<String>,
    /// The total size of the host's stores on disk.
    #[prost(uint64, tag = 7)]
    pub data_bytes: u64,
    /// The free space on that disk.
    #[prost(uint64, tag = 8)]
    pub free_bytes: u64,
    /// The latest [`Cluster::revision`] that the agent has received.
    #[prost(uint64, tag = 9)]
    pub revision: u64,
    /// Tables whose [`crate::LoadSource`] the agent found to be invalid.
    #[prost(message, repeated, tag = 10)]
    pub failed_loads: Vec<DiscardedTable>,
    /// In every partition that this host leads, all writes up to this time are backed up. In Unix milliseconds.
    #[prost(uint64, optional, tag = 11)]
    pub backed_up_until: Option<u64>,
}

/// The reports of all of a host's replicas.
#[derive(Clone, PartialEq, Message)]
pub struct ReplicaReports {
    #[prost(message, repeated, tag = 1)]
    pub reports: Vec<ReplicaReport>,
}

/// One replica's state. No field changes with every write, so a cluster in steady state sends no replica reports.
#[derive(Clone, PartialEq, Message)]
pub struct ReplicaReport {
    #[prost(message, required, tag = 1)]
    pub identity: ReplicaIdentity,
    #[prost(message, required, tag = 2)]
    pub promised_epoch: Epoch,
    /// Set once the replica's seal for `promised_epoch` is durable.
    #[prost(message, optional, tag = 3)]
    pub seal: Option<SealReport>,
    /// Set while the replica is the master of `promised_epoch`.
    #[prost(message, optional, tag = 4)]
    pub master: Option<MasterReport>,
    /// Set after a restart: the replica may have lost entries of this epoch or earlier that it had received but not
    /// fsynced.
    #[prost(message, optional, tag = 5)]
    pub restart_epoch: Option<Epoch>,
    #[prost(bool, tag = 6)]
    pub restoring: bool,
    /// Whether the replica has stepped down as master while clients still wait for the outcome of their writes.
    #[prost(bool, tag = 7)]
    pub has_pending_replies: bool,
    /// Whether the store has any data, from the table's load source or from anywhere else.
    #[prost(bool, tag = 8)]
    pub has_data: bool,
}

/// A replica's state at the time that it handled [`ReplicaCommand::Seal`].
#[derive(Clone, Copy, PartialEq, Message)]
pub struct SealReport {
    #[prost(message, required, tag = 1)]
    pub last_position: Position,
    /// The time that remained on the last lease granted to the old master.
    #[prost(uint64, tag = 2)]
    pub lease_micros: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct MasterReport {
    #[prost(enumeration = "MasterStage", tag = 1)]
    pub stage: i32,
    #[prost(message, repeated, tag = 2)]
    pub learners: Vec<Member>,
    /// Followers and learners that have caught up.
    #[prost(message, repeated, tag = 3)]
    pub caught_up: Vec<ReplicaId>,
    /// Followers and learners that have been behind for several seconds. A replica that has not yet been measured in
    /// this epoch is in neither list.
    #[prost(message, repeated, tag = 4)]
    pub lagging: Vec<ReplicaId>,
}

/// A new master's progress through an epoch change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Enumeration)]
pub enum MasterStage {
    /// The master is replicating the epoch's first entry.
    Transferring = 0,
    /// A quorum has fsynced the epoch's first entry.
    Ready = 1,
    /// The controller has activated the epoch.
    Active = 2,
}

/// A hash of one replica's contents, computed at the log position of a [`ReplicaCommand::Verify`] marker.
#[derive(Clone, PartialEq, Message)]
pub struct Digest {
    #[prost(fixed64, tag = 1)]
    pub marker: u64,
    #[prost(uint64, tag = 2)]
    pub key_count: u64,
    #[prost(string, tag = 3)]
    pub hash: String,
    #[prost(string, optional, tag = 4)]
    pub error: Option<String>,
}

/// The response to [`ReplicaCommand::ReportRecoveryPoints`]: the copies from which one host could recover a partition.
#[derive(Clone, PartialEq, Message)]
pub struct RecoveryReport {
    #[prost(fixed64, tag = 1)]
    pub marker: u64,
    #[prost(message, required, tag = 2)]
    pub replica: RecoveryPoint,
    /// The newest complete backup.
    #[prost(message, optional, tag = 3)]
    pub backup: Option<RecoveryPoint>,
    /// Why the bucket could not be read.
    #[prost(string, optional, tag = 4)]
    pub error: Option<String>,
}

/// How recent a replica or a backup is.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct RecoveryPoint {
    #[prost(message, required, tag = 1)]
    pub last_position: Position,
    /// The copy has the writes up to approximately this time, in Unix milliseconds. 0 if it has no writes.
    #[prost(uint64, tag = 2)]
    pub time: u64,
}

/// The response to [`ReplicaCommand::BackUp`].
#[derive(Clone, PartialEq, Message)]
pub struct BackupResult {
    #[prost(message, required, tag = 1)]
    pub partition: PartitionId,
    #[prost(uint64, tag = 2)]
    pub round: u64,
    /// When the partition's newest backup was taken, in Unix milliseconds.
    #[prost(uint64, tag = 3)]
    pub taken_at: u64,
    #[prost(uint64, tag = 4)]
    pub uploaded_bytes: u64,
    #[prost(string, optional, tag = 5)]
    pub error: Option<String>,
}

/// A message from the controller to an agent.
#[derive(Clone, PartialEq, Message)]
pub struct ToAgent {
    /// The full topology. Always set in the first message of a connection.
    #[prost(message, optional, tag = 1)]
    pub topology: Option<Topology>,
    #[prost(message, repeated, tag = 2)]
    pub orders: Vec<Order>,
    /// Why the controller is about to close the connection.
    #[prost(string, optional, tag = 3)]
    pub rejection_reason: Option<String>,
    /// A delta against the previous topology on this connection.
    #[prost(message, optional, tag = 4)]
    pub changes: Option<TopologyDelta>,
}

/// A [`ReplicaCommand`], with the replica and the epoch that it applies to.
#[derive(Clone, PartialEq, Message)]
pub struct Order {
    #[prost(message, required, tag = 1)]
    pub partition: PartitionId,
    /// `None` only for [`ReplicaCommand::Create`].
    #[prost(message, optional, tag = 2)]
    pub replica: Option<ReplicaId>,
    /// A replica that has promised a higher epoch ignores the order.
    #[prost(message, required, tag = 3)]
    pub epoch: Epoch,
    #[prost(oneof = "ReplicaCommand", tags = "4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16")]
    pub command: Option<ReplicaCommand>,
}

#[derive(Clone, PartialEq, Oneof)]
pub enum ReplicaCommand {
    /// Create a replica of this lineage.
    #[prost(uint32, tag = 4)]
    Create(u32),
    /// Reject lower epochs from now on. The host is the active configuration's master, whose lease must expire before
    /// the new epoch is activated.
    #[prost(message, tag = 5)]
    Seal(HostId),
    /// Send the replica's log to this member, which is the new master.
    #[prost(message, tag = 6)]
    TransferLog(Member),
    /// Become the master of the order's epoch.
    #[prost(message, tag = 7)]
    BecomeMaster(BecomeMaster),
    /// Start serving as the master.
    #[prost(message, tag = 8)]
    Activate(Activate),
    /// Delete the replica.
    #[prost(message, tag = 9)]
    Drop(()),
    /// Append a marker entry with this number. Every replica computes a [`Digest`] at that entry.
    #[prost(fixed64, tag = 10)]
    Verify(u64),
    /// Respond with a [`RecoveryReport`] whose `marker` is this number.
    #[prost(fixed64, tag = 11)]
    ReportRecoveryPoints(u64),
    /// Restore a backup at this index or later, without a request from a master.
    #[prost(uint64, tag = 12)]
    ForceRestore(Index),
    /// Switch to this lineage, keeping the current data.
    #[prost(uint32, tag = 13)]
    SetLineage(u32),
    /// If the replica is empty, restore the table's first backup. If the value is `true` and that backup does not
    /// exist, create it from the table's [`crate::LoadSource`].
    #[prost(bool, tag = 14)]
    LoadInitialData(bool),
    /// Ensure that every write so far is backed up, then respond with a [`BackupResult`] whose `round` is this number.
    #[prost(uint64, tag = 15)]
    BackUp(u64),
    /// As `BackUp`, and then download the backup and check every file and block. It needs feature version 2.
    #[prost(uint64, tag = 16)]
    BackUpAndVerify(u64),
}

#[derive(Clone, PartialEq, Message)]
pub struct BecomeMaster {
    #[prost(message, required, tag = 1)]
    pub config: PartitionConfig,
    /// The new master's log must end at exactly this position before it appends the epoch's first entry.
    #[prost(message, required, tag = 2)]
    pub required_position: Position,
}

/// Resent whenever `learners` changes. That change does not need a new epoch.
#[derive(Clone, PartialEq, Message)]
pub struct Activate {
    #[prost(message, repeated, tag = 1)]
    pub learners: Vec<Member>,
}
