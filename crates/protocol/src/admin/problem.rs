//! The problems that the status lists.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Problem {
    #[serde(default)]
    pub code: ProblemCode,
    pub severity: Severity,
    /// The problem and its cause.
    pub message: String,
    /// The automatic action that Drystone is taking.
    pub doing: String,
    /// The action that an operator should take, if any.
    pub next_step: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Severity {
    /// Requests fail, or data is at risk, until an operator acts.
    Critical,
    /// Operator action is needed, but is not urgent.
    Warning,
    /// Drystone is resolving the problem automatically.
    Working,
}

/// The kind of a problem. Unlike messages, codes are stable across releases. docs/monitoring.md lists them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ProblemCode {
    AgentsConnecting,
    ClusterCreationPending,
    ClusterDecommissioning,
    ControllerHalted,
    DeployHalted,
    DeployRunning,
    DeployStalled,
    GroupBelowDesiredSize,
    GroupInOneZone,
    GroupUnreadable,
    HostBucketFailing,
    HostDrainBlocked,
    HostDraining,
    HostJoining,
    HostLaunching,
    HostLowOnDisk,
    HostSilent,
    HostTerminationNotice,
    HostUnhealthy,
    MaintenanceMode,
    PartitionChangingEpoch,
    PartitionFirstReplicaSilent,
    PartitionLoading,
    PartitionMasterUnconfirmed,
    PartitionMoving,
    PartitionNoEligibleHost,
    PartitionRecovering,
    PartitionRestoring,
    PartitionTooFewCopies,
    PartitionUnderReplicated,
    PartitionWaitingForHosts,
    PartitionWaitingForVoters,
    ReplicasDropping,
    ScaleInBlocked,
    TooManyHostsOffline,
    /// The controller is of another release, and sent no code or an unknown one.
    #[default]
    #[serde(other)]
    Other,
}
