//! The open stores of all event loops, for the threads that work on all of them.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::anyhow;
use drystone_protocol::ReplicaId;
use drystone_storage::{StorageEngine, StoreError};
use parking_lot::RwLock;

use super::data_directory::DataDirectory;
use super::replica_store::ReplicaStore;
use crate::failure::FailureSender;

pub struct StoreRegistry {
    stores: RwLock<BTreeMap<ReplicaId, Arc<ReplicaStore>>>,
    engine: StorageEngine,
    failures: FailureSender,
    /// Declared last, so that the directory stays locked until the stores have closed.
    directory: DataDirectory,
}

impl StoreRegistry {
    pub fn new(directory: DataDirectory, engine: StorageEngine, failures: FailureSender) -> Self {
        Self { stores: RwLock::default(), engine, failures, directory }
    }

    pub fn get_directory(&self) -> &DataDirectory {
        &self.directory
    }

    pub fn get_engine(&self) -> &StorageEngine {
        &self.engine
    }

    pub fn get(&self, replica: ReplicaId) -> Option<Arc<ReplicaStore>> {
        self.stores.read().get(&replica).cloned()
    }

    /// Unlike [`Self::get`], it cannot make the caller the store's last owner, so it never blocks on closing one.
    pub fn inspect<T>(&self, replica: ReplicaId, read: impl FnOnce(&ReplicaStore) -> T) -> Option<T> {
        self.stores.read().get(&replica).map(|replica_store| read(replica_store))
    }

    pub fn contains(&self, replica: ReplicaId) -> bool {
        self.stores.read().contains_key(&replica)
    }

    pub fn count_stores(&self) -> usize {
        self.stores.read().len()
    }

    pub fn list_stores(&self) -> Vec<Arc<ReplicaStore>> {
        self.stores.read().values().cloned().collect()
    }

    /// The first store from `start` on, wrapping around, that `is_eligible` accepts.
    pub fn find_next(&self, start: ReplicaId, is_eligible: impl Fn(ReplicaId) -> bool) -> Option<Arc<ReplicaStore>> {
        let stores = self.stores.read();
        let mut rotated_stores = stores.range(start..).chain(stores.range(..start));
        rotated_stores.find(|(replica, _)| is_eligible(**replica)).map(|(_, replica_store)| replica_store.clone())
    }

    pub fn insert(&self, replica_store: Arc<ReplicaStore>) {
        self.stores.write().insert(replica_store.identity.replica, replica_store);
    }

    pub fn remove(&self, replica: ReplicaId) {
        self.stores.write().remove(&replica);
    }

    pub fn clear(&self) {
        self.stores.write().clear();
    }

    /// Adds the partition to `error`. If the store is corrupt, also marks it so and stops the agent, whose next run
    /// has the replica rebuilt.
    pub fn handle_store_error(&self, replica_store: &ReplicaStore, error: StoreError) -> anyhow::Error {
        let message = format!("cannot use the store of partition {}: {error}", replica_store.identity.partition);
        if error.is_corruption() {
            let marking_error = replica_store.store.mark_corrupt(&error).err();
            self.failures.stop_agent(marking_error.unwrap_or_else(|| anyhow!(message.clone())));
        }
        anyhow!(message)
    }
}
