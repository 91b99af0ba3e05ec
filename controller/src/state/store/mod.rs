//! The interface to the controller's versioned record store, which also elects the leader.

mod file;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use async_trait::async_trait;
use drystone_protocol::HostId;
use serde::{Deserialize, Serialize};

pub use self::file::FileStore;

/// A record's version. It is 0 at creation, and each write increments it.
pub type Version = u64;
/// Each record's version and JSON value, by key.
pub type Records = BTreeMap<String, (Version, String)>;

/// The maximum number of writes in one commit. That many records fit within ZooKeeper's default packet limit.
pub const MAX_BATCH_WRITES: usize = 256;

/// A compare-and-set of one record.
#[derive(Clone, Debug)]
pub struct RecordWrite {
    pub key: String,
    /// `None` if the record must not exist.
    pub expected_version: Option<Version>,
    /// `None` deletes the record.
    pub value: Option<String>,
}

/// The addresses on which a controller listens. The leader stores them in ZooKeeper as JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ControllerAddresses {
    #[serde(rename = "agents")]
    pub agent_address: String,
    #[serde(rename = "admin")]
    pub admin_address: String,
}

/// The contents of the store at the start of a term.
pub struct Leadership {
    pub records: Records,
    /// The agents that are known to be running.
    pub live_agents: BTreeSet<HostId>,
}

#[async_trait]
pub trait Store: Send + Sync {
    /// Waits until this controller is the leader, then reads every record. An error is not retryable.
    async fn acquire_leadership(&self, addresses: &ControllerAddresses) -> Result<Leadership>;

    /// Waits until this controller may no longer be the leader, and returns the reason.
    async fn wait_for_leadership_loss(&self) -> anyhow::Error;

    /// Publishes the shard map for routers to read. The default does nothing, for stores that routers cannot access.
    async fn publish_shard_map(&self, _shard_map: &str) -> Result<()> {
        Ok(())
    }

    /// Returns the other controller that is the leader, while `acquire_leadership` is waiting.
    fn get_leader(&self) -> Option<ControllerAddresses>;

    /// Writes `batch` atomically, and only while this controller is the leader. An empty batch only confirms leadership.
    ///
    /// After an error, the batch may have been written, or may be written later. The caller must therefore discard its
    /// cached state, and call `acquire_leadership` again.
    async fn commit(&self, batch: Vec<RecordWrite>) -> Result<()>;
}

/// Implements the semantics of [`Store::commit`] for stores that keep their records in memory.
pub fn apply_batch(records: &mut Records, batch: Vec<RecordWrite>) -> Result<()> {
    for RecordWrite { key, expected_version, .. } in &batch {
        let current_version = records.get(key).map(|(version, _)| *version);
        ensure!(current_version == *expected_version, "another writer has changed {key}");
    }

    for RecordWrite { key, expected_version, value } in batch {
        match value {
            Some(value) => records.insert(key, (expected_version.map_or(0, |version| version + 1), value)),
            None => records.remove(&key),
        };
    }
    Ok(())
}
