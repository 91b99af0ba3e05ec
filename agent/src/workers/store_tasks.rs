//! Creates, reads and deletes stores on the blocking pool, on behalf of the event loops.

use std::sync::Arc;

use anyhow::{Context, Result};
use drystone_commands::Commands;
use drystone_partition::DiskRead;
use drystone_protocol::{PartitionId, ReplicaId, ReplicaIdentity, get_unix_millis};
use drystone_storage::Store;
use tokio::runtime::Handle;

use crate::failure::FailureSender;
use crate::mailbox::{LoopMessage, Mailboxes};
use crate::stores::{ReplicaStore, RocksDbReader, StoreRegistry};

pub struct StoreWorker {
    pub stores: Arc<StoreRegistry>,
    pub mailboxes: Arc<Mailboxes>,
    pub commands: Arc<Commands>,
    pub failures: FailureSender,
    pub runtime: Handle,
}

impl StoreWorker {
    pub fn create_store(self: &Arc<Self>, partition: PartitionId, lineage: u32) {
        self.spawn_task(move |worker| {
            let identity = ReplicaIdentity { partition, replica: ReplicaId(fastrand::u64(..)), lineage };
            let path = worker.stores.get_directory().get_store_path(identity.replica, 0);
            drystone_files::create_dir(&path)?;
            let store = Store::create(worker.stores.get_engine(), &path)
                .with_context(|| format!("cannot create {}", path.display()))?;
            worker.mailboxes.send_to_owner(partition, LoopMessage::StoreCreated(ReplicaStore::new(identity, store)));
            Ok(())
        });
    }

    pub fn start_disk_read(self: &Arc<Self>, disk_read: DiskRead<ReplicaStore>) {
        self.spawn_task(move |worker| {
            let replica_store = disk_read.store.clone();
            let reader = RocksDbReader(replica_store.store.create_snapshot_reader());
            let describe_error = |error| worker.stores.handle_store_error(&replica_store, error).to_string();
            let result = disk_read.run(reader, &worker.commands, get_unix_millis(), describe_error);
            worker.mailboxes.send_to_owner(result.partition, LoopMessage::DiskReadFinished(result));
            Ok(())
        });
    }

    /// Deletes a store that no replica uses any more. Closing it can block, so an event loop must not be its last owner.
    pub fn delete_store(self: &Arc<Self>, replica_store: Arc<ReplicaStore>) {
        self.spawn_task(move |_| {
            replica_store.store.delete_on_drop();
            Ok(())
        });
    }

    pub fn quarantine_store(self: &Arc<Self>, replica_store: Arc<ReplicaStore>) {
        self.spawn_task(move |worker| {
            let reason = "a newer lineage replaces this replica";
            worker.stores.get_directory().quarantine_replica(replica_store.store.get_path(), reason)
        });
    }

    /// Deletes the files of an unfinished restore, after its replica has been removed.
    pub fn delete_partial_restore(self: &Arc<Self>, replica: ReplicaId) {
        self.spawn_task(move |worker| {
            // This fails if the restore is still writing files. It is called again when that restore ends.
            drystone_files::remove_dir(&worker.stores.get_directory().get_restore_path(replica)).ok();
            Ok(())
        });
    }

    /// An error from `task` stops the agent.
    fn spawn_task(self: &Arc<Self>, task: impl FnOnce(&Self) -> Result<()> + Send + 'static) {
        let worker = self.clone();
        self.runtime.spawn_blocking(move || {
            if let Err(error) = task(&worker) {
                worker.failures.stop_agent(error);
            }
        });
    }
}
