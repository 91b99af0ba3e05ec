//! Hands the blocking work that an executor produces to the workers, and installs the stores that they produce.

use std::sync::Arc;

use crossbeam_channel::Sender;
use drystone_partition::{Executor, StoreAction, StoreTask};
use drystone_protocol::{Position, ReplicaId, ReplicaIdentity};
use drystone_replication::{Outbox, ReplicaTask, TaskResult};

use crate::backup::{BackupWorker, RestoreWorker};
use crate::stores::{ReplicaStore, StoreRegistry};
use crate::workers::applier::ApplyJob;
use crate::workers::digest::DigestWorker;
use crate::workers::log_writer::LogJob;
use crate::workers::store_tasks::StoreWorker;

/// Errors from the senders are ignored: a worker thread that has exited has already stopped the agent.
pub struct TaskDispatcher {
    pub loop_index: usize,
    pub log_jobs: Sender<LogJob>,
    pub apply_jobs: Sender<Vec<ApplyJob>>,
    pub stores: Arc<StoreRegistry>,
    pub store_worker: Arc<StoreWorker>,
    pub digest_worker: DigestWorker,
    pub backup_worker: Arc<BackupWorker>,
    pub restore_worker: Arc<RestoreWorker>,
}

impl TaskDispatcher {
    /// Makes `replica_store` the store of its replica, and deletes the store that it replaces.
    pub fn install_store(&self, executor: &mut Executor<ReplicaStore>, replica_store: Arc<ReplicaStore>) {
        self.stores.insert(replica_store.clone());
        if let Some(replaced_store) = executor.install_store(replica_store.identity.partition, replica_store) {
            self.store_worker.delete_store(replaced_store);
        }
    }

    pub(super) fn finish_restore(
        &self,
        executor: &mut Executor<ReplicaStore>,
        identity: ReplicaIdentity,
        result: Option<(Arc<ReplicaStore>, Position)>,
    ) {
        let (restored_store, position) = result.unzip();
        let replica = executor.get_node().get_replica(identity.partition);
        let has_replica = replica.is_some_and(|replica| replica.get_identity().replica == identity.replica);
        if !has_replica {
            if let Some(restored_store) = restored_store {
                self.store_worker.delete_store(restored_store);
            }
            self.store_worker.delete_partial_restore(identity.replica);
            return;
        }
        if let Some(restored_store) = restored_store {
            self.install_store(executor, restored_store);
        }
        let now = executor.get_iteration_time();
        executor.get_node_mut().handle_task_result(identity, TaskResult::Restored(position), now);
    }

    /// Records that nothing is waiting for stay in `outbox`, unless `must_flush` is set.
    pub(super) fn send_log_records(&self, outbox: &mut Outbox, must_flush: bool) {
        let should_flush = std::mem::take(&mut outbox.needs_immediate_flush) || must_flush;
        if should_flush && !outbox.records.is_empty() {
            let last_sequence = outbox.get_last_sequence();
            let records = std::mem::take(&mut outbox.records);
            self.log_jobs.send(LogJob::Append { loop_index: self.loop_index, last_sequence, records }).ok();
        }
    }

    pub(super) fn start_tasks(&self, executor: &mut Executor<ReplicaStore>) {
        for (partition, lineage) in executor.get_node_mut().outbox.stores_to_create.drain(..) {
            self.store_worker.create_store(partition, lineage);
        }
        let outputs = executor.get_outputs_mut();
        for disk_read in outputs.disk_reads.drain(..) {
            self.store_worker.start_disk_read(disk_read);
        }
        let mut apply_jobs = Vec::new();
        for task in outputs.store_tasks.drain(..) {
            self.start_store_task(task, &mut apply_jobs);
        }
        if !apply_jobs.is_empty() {
            self.apply_jobs.send(apply_jobs).ok();
        }
    }

    fn start_store_task(&self, task: StoreTask<ReplicaStore>, apply_jobs: &mut Vec<ApplyJob>) {
        let StoreTask { identity, store: replica_store, action } = task;
        match action {
            StoreAction::Replication(ReplicaTask::Apply { entries, last_position }) => {
                apply_jobs.push(ApplyJob { replica_store, entries, last_position });
            }
            StoreAction::Replication(ReplicaTask::Read(first_index)) => {
                self.log_jobs.send(LogJob::Read { identity, first_index }).ok();
            }
            StoreAction::Replication(ReplicaTask::Restore { min_index, source }) => {
                let old_store_path = replica_store.store.get_path().to_owned();
                self.restore_worker.start_restore(identity, old_store_path, min_index, source);
            }
            StoreAction::Replication(ReplicaTask::Backup(min_index)) => {
                self.backup_worker.start_backup_for_restore(identity, replica_store, min_index);
            }
            StoreAction::Replication(ReplicaTask::Destroy) => {
                self.unregister_store(identity.replica);
                self.store_worker.delete_store(replica_store);
            }
            StoreAction::Replication(ReplicaTask::Quarantine) => {
                self.unregister_store(identity.replica);
                self.store_worker.quarantine_store(replica_store);
            }
            StoreAction::ComputeDigest { marker } => {
                // A batch store never changes, so there is no need to wait for the snapshot.
                self.digest_worker.start_digest(replica_store, marker);
            }
            StoreAction::BackUp { last_index, round, should_verify } => {
                self.backup_worker.start_requested_backup(identity, replica_store, last_index, round, should_verify);
            }
            StoreAction::ReportRecoveryPoints { marker, replica_point } => {
                self.restore_worker.report_recovery_points(identity, marker, replica_point);
            }
        }
    }

    fn unregister_store(&self, replica: ReplicaId) {
        self.stores.remove(replica);
        self.store_worker.delete_partial_restore(replica);
    }
}
