//! The stored form of a job: what a new leader needs in order to resume it. The serde names are a stored format.

use drystone_protocol::PartitionId;
use drystone_protocol::admin::OperationError;
use drystone_protocol::jobs::{JobId, JobKind, JobResult};
use drystone_protocol::operations::{LoadRequest, Recovery};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobRecord {
    pub id: JobId,
    pub kind: JobKind,
    pub table: Option<String>,
    pub stage: JobStage,
}

/// Progress within a stage is not stored, so every stage must be safe to run again from its start.
/// `result` accumulates what earlier stages have produced.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum JobStage {
    BackingUp {
        table_ids: Vec<u32>,
    },
    /// The response to `POST /v1/back-up`. It is never stored.
    BackingUpPartition {
        partition: PartitionId,
        round: u64,
    },
    BackingUpReplacedTable {
        request: LoadRequest,
    },
    Loading {
        table_id: u32,
        result: JobResult,
    },
    StoppingWrites,
    VerifyingFinalBackup,
    ComparingReplicas,
    Recovering {
        targets: Vec<RecoveryTarget>,
    },
    Succeeded(JobResult),
    Failed(OperationError),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RecoveryTarget {
    pub partition: PartitionId,
    /// The partition's lineage when the job started. A higher one means that it has been recovered.
    pub lineage: u32,
    /// The plan that the operator has confirmed. Without one, the job only computes a plan.
    pub confirmed_plan: Option<Recovery>,
}

impl JobRecord {
    pub fn is_running(&self) -> bool {
        !matches!(self.stage, JobStage::Succeeded(_) | JobStage::Failed(_))
    }
}
