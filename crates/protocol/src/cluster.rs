//! The cluster record and its tables. Each agent stores a copy, from which the controller's state can be rebuilt.

use std::collections::BTreeMap;

use prost::{Enumeration, Message};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::features::INITIAL_FEATURE_VERSION;
use crate::{ClusterId, Durability, PartitionId};

/// The table that a connection uses unless it selects another.
pub const DEFAULT_TABLE: &str = "default";

#[derive(Clone, PartialEq, Message, Serialize, Deserialize)]
pub struct Cluster {
    #[prost(message, required, tag = 1)]
    pub id: ClusterId,
    /// Incremented on every change, so the copy with the highest revision is the newest.
    #[prost(uint64, tag = 2)]
    pub revision: u64,
    #[prost(message, repeated, tag = 3)]
    pub tables: Vec<Table>,
    /// Only these tables have their replicas deleted. A table that is just missing from `tables` keeps its replicas.
    #[prost(uint32, repeated, tag = 4)]
    #[serde(rename = "dropped")]
    pub dropped_table_ids: Vec<u32>,
    /// The most recent of the dropped tables whose backups must also be deleted.
    #[prost(message, repeated, tag = 5)]
    #[serde(rename = "scrapped")]
    pub discarded_tables: Vec<DiscardedTable>,
    /// Whether the cluster is being decommissioned, and therefore rejects writes.
    #[prost(bool, tag = 6)]
    pub closed: bool,
    /// Whether the group may terminate the instances of this closed cluster.
    #[prost(bool, tag = 7)]
    pub released: bool,
    /// Read it with [`Self::get_feature_version`]. It is absent at the initial version.
    #[prost(uint32, optional, tag = 8)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub raised_feature_version: Option<u32>,
    /// Whether a decommission job has verified the final backup. Only then does the CLI write the marker.
    #[prost(bool, tag = 9)]
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_verified_final_backup: bool,
}

/// One version of a table. Versions share a `name`, and each has its own `id`.
#[derive(Clone, PartialEq, Message, Serialize, Deserialize)]
pub struct Table {
    #[prost(uint32, tag = 1)]
    pub id: u32,
    #[prost(string, tag = 2)]
    pub name: String,
    #[prost(uint32, tag = 3)]
    #[serde(rename = "partitions")]
    pub partition_count: u32,
    /// The number of replicas per partition.
    #[prost(uint32, tag = 4)]
    #[serde(rename = "replicas")]
    pub replication_factor: u32,
    #[prost(enumeration = "Durability", tag = 5)]
    pub durability: i32,
    /// RocksDB options that override the defaults, validated by [`crate::options`].
    #[prost(btree_map = "string, string", tag = 6)]
    pub options: BTreeMap<String, String>,
    #[prost(enumeration = "TableKind", tag = 7)]
    pub kind: i32,
    /// For each table name, at most one version is in each state.
    #[prost(enumeration = "TableState", tag = 8)]
    #[serde(rename = "service")]
    pub state: i32,
    /// The initial data of the partitions. In a mutable table, this is cleared once every partition has started.
    #[prost(message, optional, tag = 9)]
    #[serde(rename = "seed")]
    pub load_source: Option<LoadSource>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration, Serialize, Deserialize, JsonSchema, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[schemars(rename = "Kind")]
pub enum TableKind {
    Replicated = 0,
    /// Read-only, with no master or log.
    Batch = 1,
    /// One replica per partition, and no backups.
    Cache = 2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[schemars(rename = "Service")]
pub enum TableState {
    Serving = 0,
    /// This version replaces the serving version once every partition is ready.
    Loading = 1,
    /// The batch version that a rollback restores.
    Previous = 2,
}

/// The backup or batch version that a table is loaded from. The checksums identify its files exactly, so every host
/// builds an identical replica.
#[derive(Clone, PartialEq, Message, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Seed")]
pub struct LoadSource {
    #[prost(string, tag = 1)]
    pub url: String,
    /// For a backup, the cluster that wrote it.
    #[prost(message, optional, tag = 2)]
    pub cluster: Option<ClusterId>,
    #[prost(uint32, tag = 3)]
    #[serde(rename = "table")]
    pub table_id: u32,
    /// For a backup, the checksum of each partition's manifest. For a batch version, one checksum of its file list.
    #[prost(fixed64, repeated, tag = 4)]
    pub checksums: Vec<u64>,
    /// When the backup was taken, in Unix milliseconds.
    #[prost(uint64, tag = 5)]
    #[serde(rename = "taken")]
    pub taken_at: u64,
}

/// A table version whose load failed or was cancelled, or a batch version that is too old to roll back to.
#[derive(Clone, PartialEq, Message, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Scrap")]
pub struct DiscardedTable {
    #[prost(uint32, tag = 1)]
    #[serde(rename = "table")]
    pub table_id: u32,
    #[prost(string, tag = 2)]
    pub reason: String,
}

impl Cluster {
    /// It is also the format version of every stored copy of this record, so an older release refuses to open one.
    pub fn get_feature_version(&self) -> u32 {
        self.raised_feature_version.unwrap_or(INITIAL_FEATURE_VERSION)
    }

    pub fn set_feature_version(&mut self, version: u32) {
        self.raised_feature_version = (version > INITIAL_FEATURE_VERSION).then_some(version);
    }

    /// Returns the serving version of the table `name`.
    pub fn get_table_by_name(&self, name: &str) -> Option<&Table> {
        self.get_table_version(name, TableState::Serving)
    }

    pub fn get_table_version(&self, name: &str, state: TableState) -> Option<&Table> {
        self.tables.iter().find(|table| table.name == name && table.state() == state)
    }

    pub fn get_table(&self, id: u32) -> Option<&Table> {
        self.tables.iter().find(|table| table.id == id)
    }
}

impl Table {
    /// Creates the [`DEFAULT_TABLE`] of a new cluster.
    pub fn new_default(partition_count: u32, replication_factor: u32, durability: Durability) -> Self {
        Self {
            name: DEFAULT_TABLE.to_owned(),
            partition_count,
            replication_factor,
            durability: durability.into(),
            ..Self::default()
        }
    }

    /// Returns `replication_factor` as a `usize`.
    pub fn get_replica_count(&self) -> usize {
        self.replication_factor as usize
    }

    /// Returns the [`crate::PartitionConfig::min_copies`] of this table's partitions.
    pub fn get_min_copies(&self) -> u32 {
        if self.kind() == TableKind::Batch { 1 } else { self.replication_factor.min(2) }
    }

    pub fn iter_partition_ids(&self) -> impl Iterator<Item = PartitionId> + use<> {
        let table = self.id;
        (0..self.partition_count).map(move |number| PartitionId { table, number })
    }
}

impl TableKind {
    /// Whether a table with `replica_count` replicas per partition stays available while one host is stopped.
    pub fn can_tolerate_host_stop(self, replica_count: usize) -> bool {
        let required_count = if self == Self::Batch { 2 } else { 3 };
        replica_count >= required_count
    }
}
