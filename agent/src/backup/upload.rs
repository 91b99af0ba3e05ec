//! Takes backups: on a schedule, for a replica that is waiting to restore one, and on an operator's request.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Result, anyhow};
use drystone_backup::{BackupMetadata, PartitionBackups};
use drystone_protocol::control::BackupResult;
use drystone_protocol::{Index, ReplicaIdentity, get_unix_millis};
use drystone_storage::Store;
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::bucket_client::{BucketClient, OperationKind};
use super::verify::verify_newest_backup;
use crate::cluster_view::ClusterView;
use crate::report::Reporter;
use crate::stores::{ReplicaStore, StoreRegistry};

/// A manifest's hashes prove only that the uploaded files match the local files, so the store's block checksums are verified too.
/// That reads the whole store, so from this size on a scheduled backup does it only once in `VERIFY_INTERVAL_MILLIS`.
const LARGE_STORE_BYTES: u64 = 256 << 20;
const VERIFY_INTERVAL_MILLIS: u64 = 86_400_000;
/// Cleanup reads every manifest that it keeps, so it does not follow every backup.
const MAX_CLEANUP_INTERVAL_MILLIS: u64 = 6 * 3_600_000;
const APPLY_TIMEOUT: Duration = Duration::from_secs(30);
const APPLY_POLL_INTERVAL: Duration = Duration::from_millis(2);

pub struct BackupWorker {
    pub bucket: Arc<BucketClient>,
    pub cluster: Arc<ClusterView>,
    pub stores: Arc<StoreRegistry>,
    pub reporter: Arc<Reporter>,
    pub backup_interval: Duration,
    pub runtime: Handle,
}

#[derive(Clone, Copy)]
struct BackupRequest<'a> {
    identity: ReplicaIdentity,
    replica_store: &'a Arc<ReplicaStore>,
    /// Groups the backups of a table's partitions into one restore point.
    round: u64,
    must_verify: bool,
}

#[derive(Default)]
struct BackupSummary {
    /// When the partition's newest backup was taken, in Unix milliseconds.
    taken_at: u64,
    uploaded_bytes: u64,
}

impl BackupWorker {
    /// Backs up each partition that this host leads, once it has changed and its newest backup is about
    /// `backup_interval` old. That age is read from the bucket, so the schedule survives restarts and failovers.
    pub async fn run_schedule(&self) {
        let check_interval = (self.backup_interval / 4).min(Duration::from_mins(1));
        let max_age_millis = (self.backup_interval - check_interval).as_millis() as u64;
        // A misconfigured bucket appears in `status` at startup, and not only when a host first needs it.
        self.bucket.probe_bucket().await;
        loop {
            sleep(check_interval).await;
            if self.reporter.get_status().bucket_error.is_some() {
                self.bucket.probe_bucket().await;
            }
            let local_id = &self.cluster.get_local_host().id;
            for identity in self.reporter.find_master_replicas(&self.cluster.get_topology(), local_id) {
                let Some(replica_store) = self.stores.get(identity.replica) else { continue };
                let last_write_index = replica_store.store.get_last_write_index();
                let now = get_unix_millis();
                let is_sufficient = |newest: &BackupMetadata| {
                    newest.position.index >= last_write_index || now < newest.taken_at + max_age_millis
                };
                self.back_up_unless_busy(identity, replica_store, false, is_sufficient).await;
            }
        }
    }

    /// Ensures that the bucket has a backup at `min_index` or later, for a replica that is waiting to restore one.
    pub fn start_backup_for_restore(
        self: &Arc<Self>,
        identity: ReplicaIdentity,
        replica_store: Arc<ReplicaStore>,
        min_index: Index,
    ) {
        let worker = self.clone();
        let min_index = min_index.min(replica_store.store.get_applied_index());
        self.runtime.spawn(async move {
            let is_sufficient = |newest: &BackupMetadata| newest.position.index >= min_index;
            worker.back_up_unless_busy(identity, replica_store, true, is_sufficient).await;
        });
    }

    /// Ensures that the bucket has the log up to `last_index`, and reports the result to the controller.
    /// With `should_verify`, that backup is then downloaded and checked.
    pub fn start_requested_backup(
        self: &Arc<Self>,
        identity: ReplicaIdentity,
        replica_store: Arc<ReplicaStore>,
        last_index: Index,
        round: u64,
        should_verify: bool,
    ) {
        if !replica_store.backup_state.active_rounds.lock().insert(round) {
            return;
        }
        let worker = self.clone();
        self.runtime.spawn(async move {
            let request = BackupRequest { identity, replica_store: &replica_store, round, must_verify: false };
            let mut result = worker.run_requested_backup(request, last_index).await;
            if should_verify && result.is_ok() {
                result = verify_newest_backup(&worker.bucket, &worker.stores, identity).await.and(result);
            }
            let local_id = &worker.cluster.get_local_host().id;
            let error = result.as_ref().err().map(|error| format!("the backup failed on {local_id}: {error:#}"));
            let BackupSummary { taken_at, uploaded_bytes } = result.unwrap_or_default();
            let partition = identity.partition;
            worker.reporter.add_backup_result(BackupResult { partition, round, taken_at, uploaded_bytes, error });
            replica_store.backup_state.active_rounds.lock().remove(&round);
            release_store(replica_store);
        });
    }

    async fn run_requested_backup(&self, request: BackupRequest<'_>, last_index: Index) -> Result<BackupSummary> {
        let store = &request.replica_store.store;
        let wait_until_applied = async {
            while store.get_applied_index() < last_index {
                sleep(APPLY_POLL_INTERVAL).await;
            }
        };
        timeout(APPLY_TIMEOUT, wait_until_applied).await.map_err(|_| {
            anyhow!("log index {last_index} was not committed within {APPLY_TIMEOUT:?}: see `drystone status`")
        })?;
        if request.identity.partition.number == 0 {
            self.bucket.write_table_description(request.identity.partition.table, true).await?;
        }
        let last_write_index = store.get_last_write_index();
        let _upload_guard = request.replica_store.backup_state.upload_lock.lock().await;
        self.back_up_replica(request, |newest| newest.position.index >= last_write_index).await
    }

    /// A failure has been reported in `status`, and the caller tries again later.
    async fn back_up_unless_busy(
        &self,
        identity: ReplicaIdentity,
        replica_store: Arc<ReplicaStore>,
        must_verify: bool,
        is_sufficient: impl Fn(&BackupMetadata) -> bool,
    ) {
        if let Ok(_upload_guard) = replica_store.backup_state.upload_lock.try_lock() {
            let round = get_unix_millis() / self.backup_interval.as_millis() as u64;
            let request = BackupRequest { identity, replica_store: &replica_store, round, must_verify };
            self.back_up_replica(request, is_sufficient).await.ok();
        }
        release_store(replica_store);
    }

    /// Uploads a checkpoint unless `is_sufficient` accepts the newest backup. The caller must hold `upload_lock`.
    async fn back_up_replica(
        &self,
        request: BackupRequest<'_>,
        is_sufficient: impl Fn(&BackupMetadata) -> bool,
    ) -> Result<BackupSummary> {
        let checkpoint_path = self.stores.get_directory().generate_checkpoint_path();
        let backup = async {
            let backups = self.bucket.get_partition_backups(request.identity)?;
            let newest = backups.find_newest_intact().await?.map(|manifest| manifest.metadata);
            if newest.is_none() {
                self.bucket.write_table_description(request.identity.partition.table, false).await?;
            }
            let started_at = get_unix_millis();
            let last_write_index = request.replica_store.store.get_last_write_index();
            let summary = match newest.filter(is_sufficient) {
                Some(newest) => BackupSummary { taken_at: newest.taken_at, uploaded_bytes: 0 },
                None => self.upload_checkpoint(request, &backups, &checkpoint_path).await?,
            };
            let had_all_writes = newest.is_some_and(|newest| newest.position.index >= last_write_index);
            let backed_up_until = if had_all_writes { started_at } else { summary.taken_at };
            request.replica_store.backup_state.backed_up_until.store(backed_up_until, Relaxed);
            self.delete_expired_backups(request.replica_store, &backups).await?;
            Ok(summary)
        };
        let description = format!("the backup of partition {}", request.identity.partition);
        let result = self.bucket.run_operation(OperationKind::Backup, &description, backup).await;
        // If this fails, the checkpoint is deleted at the next start.
        spawn_blocking(move || drystone_files::remove_dir(&checkpoint_path).ok());
        result
    }

    async fn upload_checkpoint(
        &self,
        request: BackupRequest<'_>,
        backups: &PartitionBackups,
        checkpoint_path: &Path,
    ) -> Result<BackupSummary> {
        let BackupRequest { identity, replica_store, round, must_verify } = request;
        let state = &replica_store.backup_state;
        let should_verify = must_verify
            || replica_store.store.get_disk_bytes() < LARGE_STORE_BYTES
            || get_unix_millis() > state.verified_at.load(Relaxed) + VERIFY_INTERVAL_MILLIS;

        let stores = self.stores.clone();
        let source = replica_store.clone();
        let path = checkpoint_path.to_owned();
        let create_checkpoint = move || -> Result<BackupMetadata> {
            let handle_error = |error| stores.handle_store_error(&source, error);
            source.store.create_checkpoint(&path).map_err(handle_error)?;
            let taken_at = get_unix_millis();
            let (position, is_empty) =
                Store::inspect_checkpoint(stores.get_engine(), &path, should_verify).map_err(handle_error)?;
            Ok(BackupMetadata { position, taken_at, round, is_empty })
        };
        let metadata = spawn_blocking(create_checkpoint).await??;
        if should_verify {
            state.verified_at.store(metadata.taken_at, Relaxed);
        }

        let uploaded_bytes = backups.upload_checkpoint(checkpoint_path, metadata, &state.file_hashes).await?;
        let index = metadata.position.index;
        tracing::info!(partition = %identity.partition, index, bytes = uploaded_bytes, "backed up");
        Ok(BackupSummary { taken_at: metadata.taken_at, uploaded_bytes })
    }

    async fn delete_expired_backups(&self, replica_store: &ReplicaStore, backups: &PartitionBackups) -> Result<()> {
        let retention_millis = self.cluster.get_topology().retention_millis;
        let cleaned_at = &replica_store.backup_state.cleaned_at;
        let cleanup_interval_millis = MAX_CLEANUP_INTERVAL_MILLIS.min(retention_millis / 4);
        if get_unix_millis() > cleaned_at.load(Relaxed) + cleanup_interval_millis {
            backups.delete_expired(retention_millis, get_unix_millis()).await?;
            cleaned_at.store(get_unix_millis(), Relaxed);
        }
        Ok(())
    }
}

/// If this is the last reference, dropping it closes RocksDB, which must not block the async runtime.
fn release_store(replica_store: Arc<ReplicaStore>) {
    spawn_blocking(move || drop(replica_store));
}
