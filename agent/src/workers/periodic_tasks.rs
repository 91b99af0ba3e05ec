//! Maintenance that runs every second: measuring disk usage, applying table options and deleting damaged replicas.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Result;
use drystone_protocol::{ReplicaId, get_unix_millis, options};

use crate::cluster_view::ClusterView;
use crate::report::Reporter;
use crate::stores::{ReplicaStore, StoreRegistry};

const RUN_INTERVAL: Duration = Duration::from_secs(1);
/// For this long after startup, the topology may not yet reflect the replicas that were lost in the restart.
const STARTUP_GRACE_PERIOD: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct PeriodicTasks {
    pub cluster: Arc<ClusterView>,
    pub stores: Arc<StoreRegistry>,
    pub reporter: Arc<Reporter>,
    pub started_at: Instant,
}

impl PeriodicTasks {
    /// Returns the first error, which must stop the agent.
    pub async fn run(&self) -> anyhow::Error {
        loop {
            tokio::time::sleep(RUN_INTERVAL).await;
            let tasks = self.clone();
            let run_once = move || {
                tasks.measure_storage()?;
                tasks.apply_table_options()?;
                tasks.delete_damaged_replicas()
            };
            if let Err(error) = tokio::task::spawn_blocking(run_once).await.map_err(Into::into).flatten() {
                return error;
            }
        }
    }

    pub fn measure_storage(&self) -> Result<()> {
        let replica_stores = self.stores.list_stores();
        let data_bytes = replica_stores.iter().map(|replica_store| replica_store.store.get_disk_bytes()).sum();
        let free_bytes = self.stores.get_directory().get_free_bytes()?;
        let backed_up_until = self.update_backup_times(&replica_stores);
        self.reporter.update_status(|status| {
            status.data_bytes = data_bytes;
            status.free_bytes = free_bytes;
            status.backed_up_until = backed_up_until;
        });
        Ok(())
    }

    /// Returns the oldest `backed_up_until` among the replicas that this host leads.
    fn update_backup_times(&self, replica_stores: &[Arc<ReplicaStore>]) -> Option<u64> {
        let masters =
            self.reporter.find_master_replicas(&self.cluster.get_topology(), &self.cluster.get_local_host().id);
        let master_ids: BTreeSet<ReplicaId> = masters.iter().map(|identity| identity.replica).collect();
        let mut backup_times = Vec::new();
        for replica_store in replica_stores {
            let backed_up_until = &replica_store.backup_state.backed_up_until;
            if master_ids.contains(&replica_store.identity.replica) {
                backed_up_until.compare_exchange(0, get_unix_millis(), Relaxed, Relaxed).ok();
                backup_times.push(backed_up_until.load(Relaxed));
            } else {
                backed_up_until.store(0, Relaxed);
            }
        }
        backup_times.into_iter().min()
    }

    fn apply_table_options(&self) -> Result<()> {
        let Some(cluster) = self.cluster.get_membership().cluster else { return Ok(()) };
        for replica_store in self.stores.list_stores() {
            let Some(table) = cluster.get_table(replica_store.identity.partition.table) else { continue };
            let previous_options = std::mem::replace(&mut *replica_store.applied_options.lock(), table.options.clone());
            if previous_options == table.options {
                continue;
            }
            match options::to_rocksdb_options(&table.options) {
                Ok(rocksdb_options) => {
                    let result = replica_store.store.set_options(&rocksdb_options);
                    result.map_err(|error| self.stores.handle_store_error(&replica_store, error))?;
                }
                Err(error) => {
                    tracing::warn!(table = table.name, "this release cannot use the table's options: {error}")
                }
            }
        }
        Ok(())
    }

    fn delete_damaged_replicas(&self) -> Result<()> {
        let is_topology_current =
            self.started_at.elapsed() > STARTUP_GRACE_PERIOD && self.reporter.get_status().is_connected;
        if is_topology_current && self.cluster.get_topology().fully_replicated {
            self.stores.get_directory().delete_damaged_replicas()?;
        }
        Ok(())
    }
}
