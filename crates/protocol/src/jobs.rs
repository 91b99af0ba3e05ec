//! The admin API's jobs: long operations that the controller stores, and completes without the caller.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::admin::{OperationError, VerifyResult};
use crate::operations::{LoadRequest, RecoverRequest, Recovery};

/// The Unix time in milliseconds at which the job started, or the next unused number.
pub type JobId = u64;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "job", rename_all = "kebab-case", deny_unknown_fields)]
pub enum JobRequest {
    /// Backs up every partition of `table`, or of all tables except cache tables.
    Backup { table: Option<String> },
    /// Backs up the table that the restore replaces, if any, and then loads the new version from a backup.
    Restore(LoadRequest),
    /// Loads a version of a batch table.
    BatchLoad(LoadRequest),
    /// Stops all writes, takes and verifies a final backup, and removes the instances' scale-in protection.
    Decommission,
    /// Compares the replicas of every partition.
    Verify,
    /// Executes the recovery plans in `confirm`.
    Recover(RecoverRequest),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum JobKind {
    Backup,
    Restore,
    BatchLoad,
    Decommission,
    Verify,
    Recover,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct JobStatus {
    pub id: JobId,
    pub kind: JobKind,
    /// The table that the job works on, unless it covers the whole cluster.
    pub table: Option<String>,
    #[serde(flatten)]
    pub state: JobState,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "state", rename_all = "kebab-case")]
pub enum JobState {
    Running { progress: JobProgress },
    Succeeded { result: JobResult },
    Failed { failure: OperationError },
}

/// The progress of a job's current stage. A new leader starts the stage's count again.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct JobProgress {
    /// A description of the stage.
    pub stage: String,
    pub done_partitions: usize,
    pub total_partitions: usize,
    /// An error that has not ended the job.
    pub warning: Option<String>,
}

/// Each kind of job fills in only the fields that apply to it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct JobResult {
    /// The backups that the job has taken. For a restore, that of the replaced table.
    pub backups: Vec<TableBackup>,
    /// Why a restore could not back up the table that it replaced.
    pub backup_error: Option<String>,
    pub verified_partitions: Vec<VerifyResult>,
    pub recoveries: Vec<Recovery>,
    /// The number of partitions that a verify or recover job has covered.
    pub partition_count: usize,
    /// The number of partitions that failed verification.
    pub failed_partition_count: usize,
    /// Only the leader that finished the job has its full lists. The stored ones are shortened, failures first.
    pub is_truncated: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TableBackup {
    pub table: String,
    /// The time of the newest of its partitions' backups, in Unix milliseconds.
    pub taken_at: u64,
    pub uploaded_bytes: u64,
}
