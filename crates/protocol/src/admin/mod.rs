//! The JSON request and response bodies of the admin API.

mod error;
mod problem;
mod status;

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::error::{ErrorCode, OperationError};
pub use self::problem::{Problem, ProblemCode, Severity};
pub use self::status::*;
use crate::HostId;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Password {
    pub table: String,
    /// Set only in the response.
    #[serde(default)]
    pub password: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Event {
    /// RFC 3339, in UTC.
    pub time: String,
    pub message: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Scale {
    pub hosts: usize,
}

/// A request to back up one partition.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct BackUp {
    pub table: String,
    pub partition: u32,
    /// A number chosen by the caller. Partition backups with the same `round` are listed as one backup.
    pub round: u64,
}

/// The result of backing up one partition.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct BackedUp {
    /// When the backup was taken, in Unix milliseconds. This precedes the request if the partition had not changed.
    pub taken: u64,
    pub uploaded_bytes: u64,
}

/// The result of `drystone verify` for one partition.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Verdict")]
pub struct VerifyResult {
    pub table: String,
    pub partition: u32,
    pub replicas: Vec<ReplicaDigest>,
    /// Absent if every replica responded and their digests match.
    pub problem: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ReplicaDigest {
    pub host: HostId,
    pub keys: u64,
    pub hash: String,
}

/// A notification that makes the controller poll the group immediately. Correctness does not depend on its delivery.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Hint {
    Changed,
    /// This instance has received a Spot interruption notice.
    Interrupted(HostId),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Confirmation {
    /// If false, the request is a dry run.
    pub confirmed: bool,
    /// Proceed even if acknowledged writes may be missing.
    #[serde(default)]
    pub accept_loss: bool,
}

/// A summary of the agent reports from which the controller's state is rebuilt.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Rebuild {
    pub cluster: String,
    pub partitions: usize,
    pub hosts: usize,
    /// Known hosts that are not reporting.
    pub missing: Vec<HostId>,
}

/// Agents' HTTP addresses, in the format of Prometheus's `http_sd_configs`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ScrapeTarget {
    pub targets: Vec<String>,
    pub labels: BTreeMap<String, String>,
}
