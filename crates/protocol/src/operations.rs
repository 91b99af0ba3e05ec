//! The admin API's operations, which change the cluster's stored state.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Durability, HostId, LoadSource, Position, TableKind};

/// A change requested by an operator. The controller responds after it has stored the change.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "operation", rename_all = "kebab-case", deny_unknown_fields)]
pub enum Operation {
    /// Changes a cluster setting. The value `default` resets it.
    Set {
        name: String,
        value: String,
    },
    CreateTable {
        name: String,
        #[serde(default)]
        kind: TableKind,
        partitions: Option<u32>,
        settings: TableSettings,
    },
    AlterTable {
        name: String,
        settings: TableSettings,
    },
    DropTable {
        name: String,
    },
    /// Creates a new version of a table from a backup or a batch version. It starts serving `name` once every
    /// partition is ready.
    Load(LoadRequest),
    CancelLoad {
        name: String,
    },
    /// Swaps a batch table's serving version with its previous version.
    RollBack {
        name: String,
    },
    /// Stops a running job. A load that the job has begun is cancelled too.
    CancelJob {
        id: u64,
    },
    Maintenance {
        on: bool,
    },
    /// Stops all writes, as the first step of decommissioning.
    Close,
    /// Allows the group to terminate every instance of a closed cluster.
    Release,
    /// Reverts `close` and `release`.
    Reopen,
    Drain {
        host: HostId,
    },
    /// Cancels a drain, and any reservation made by `can-stop`.
    Undrain {
        host: HostId,
    },
    Replace {
        host: HostId,
    },
    /// Fails unless `host` can stop safely. On success, the host is reserved: it counts as stopped until it restarts
    /// or `seconds` have elapsed.
    CanStop {
        host: HostId,
        seconds: u64,
    },
    /// Starts a deploy. The caller generates a random `token`; a later request with another token takes over.
    BeginDeploy {
        token: u64,
        resume: bool,
    },
    /// Fails unless all `hosts` can stop together. On success, their masters move to other hosts, and they are
    /// removed from the shard map.
    PauseHosts {
        token: u64,
        hosts: BTreeSet<HostId>,
        /// Proceed even though tables with fewer than three replicas accept no writes while a host is down.
        #[serde(default)]
        stall_small_tables: bool,
    },
    /// Records that the deploy command succeeded on `host`.
    Deployed {
        token: u64,
        host: HostId,
    },
    /// Records that the deploy stopped before completion and needs operator action.
    HaltDeploy {
        token: u64,
    },
    /// Ends the deploy identified by `token`. Without a token, aborts any deploy.
    EndDeploy {
        token: Option<u64>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LoadRequest {
    pub name: String,
    pub kind: TableKind,
    pub partitions: u32,
    #[serde(rename = "seed")]
    pub source: LoadSource,
    pub settings: TableSettings,
    /// The id of the table that currently has `name`, if any. This prevents replacing a table that the caller
    /// has not seen.
    pub replaces: Option<u32>,
}

/// An omitted setting keeps its current value, or takes the default in a new table.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TableSettings {
    pub replicas: Option<u32>,
    pub durability: Option<Durability>,
    pub options: BTreeMap<String, String>,
}

/// The response to a successful operation.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Done")]
pub struct OperationResult {
    pub message: String,
    /// For a `load` operation, the table id of the new version.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub table: Option<u32>,
}

/// The progress of a rolling deploy.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Deploy {
    pub token: u64,
    pub paused: BTreeSet<HostId>,
    pub done: BTreeSet<HostId>,
    #[serde(default)]
    pub halted: bool,
}

/// A cluster setting, with its current value and description.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Setting {
    pub name: String,
    pub value: String,
    pub about: String,
}

/// A request to plan or execute a forced recovery.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Recover")]
pub struct RecoverRequest {
    /// Partition names, such as `default/3`. An empty list selects every partition that is waiting for voters.
    #[serde(default)]
    pub partitions: Vec<String>,
    /// The plans to execute, copied from an earlier response. An empty list makes the request a dry run.
    #[serde(default)]
    pub confirm: Vec<Recovery>,
}

/// The recovery plan for one partition.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Recovery {
    pub partition: String,
    /// The voters that the partition is waiting for.
    pub absent: Vec<HostId>,
    /// The host on which the partition restarts, from either that host's replica or the newest backup.
    pub host: HostId,
    pub from_backup: bool,
    /// The last log position in that replica or backup.
    pub last: Position,
    /// Writes acknowledged after approximately this RFC 3339 time may be lost. Absent if all writes are lost.
    pub complete_until: Option<String>,
}
