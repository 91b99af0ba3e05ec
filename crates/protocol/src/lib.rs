//! The messages that Drystone's processes exchange, and the types that those messages share.
//!
//! - [`peer`]: messages between agents.
//! - [`control`] and [`topology`]: messages between an agent and the controller.
//! - [`admin`] and [`operations`]: the JSON bodies of the admin API.
//! - [`bulk`]: the records that import and export send through the Redis port.
//! - [`frame`]: the length-prefixed transport for `peer` and `control` messages.

pub mod admin;
pub mod bulk;
mod cluster;
mod config;
pub mod control;
pub mod features;
pub mod frame;
mod ids;
pub mod jobs;
pub mod limits;
pub mod operations;
pub mod options;
pub mod peer;
pub mod slot;
mod time;
pub mod topology;

pub use cluster::{Cluster, DEFAULT_TABLE, DiscardedTable, LoadSource, Table, TableKind, TableState};
pub use config::{Durability, Member, PartitionConfig, Voter};
pub use ids::{ClusterId, Epoch, HostId, Index, PartitionId, Position, ReplicaId, ReplicaIdentity};
pub use time::{Time, get_unix_millis};

/// The protocol version, sent in the first frame of every connection.
///
/// The next version may add fields, commands and messages, which this version ignores. It must not depend on them
/// until every host has been upgraded.
pub const WIRE_VERSION: u32 = 1;
