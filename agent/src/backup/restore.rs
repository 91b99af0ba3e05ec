//! Replaces a replica's store with a backup.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use drystone_backup::{BucketOpener, Manifest, PartitionBackups};
use drystone_protocol::control::{RecoveryPoint, RecoveryReport};
use drystone_protocol::{Index, Position, ReplicaIdentity};
use drystone_replication::RestoreSource;
use drystone_storage::Store;
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;

use super::bucket_client::{BucketClient, OperationKind};
use super::load::TableLoader;
use super::verify::check_downloaded_backup;
use crate::cluster_view::ClusterView;
use crate::failure::FailureSender;
use crate::mailbox::{LoopMessage, Mailboxes};
use crate::metrics::Metrics;
use crate::report::Reporter;
use crate::stores::{ReplicaStore, StoreRegistry};

pub struct RestoreWorker {
    pub bucket: Arc<BucketClient>,
    pub bucket_opener: Arc<dyn BucketOpener>,
    pub cluster: Arc<ClusterView>,
    pub stores: Arc<StoreRegistry>,
    pub mailboxes: Arc<Mailboxes>,
    pub metrics: Arc<Metrics>,
    pub reporter: Arc<Reporter>,
    pub failures: FailureSender,
    pub runtime: Handle,
}

impl RestoreWorker {
    /// Ends in [`LoopMessage::RestoreFinished`]. Files that the store in `old_store_path` already has are not downloaded.
    pub fn start_restore(
        self: &Arc<Self>,
        identity: ReplicaIdentity,
        old_store_path: PathBuf,
        min_index: Index,
        source: RestoreSource,
    ) {
        let worker = self.clone();
        self.runtime.spawn(async move {
            let restore = async {
                match worker.download_backup(identity, &old_store_path, min_index, source).await? {
                    None if source == RestoreSource::BackupsOrLoadSource => worker.load_from_source(identity).await,
                    position => Ok(position),
                }
            };
            let description = format!("the restore of partition {}", identity.partition);
            let result = worker.bucket.run_operation(OperationKind::Restore, &description, restore).await;
            worker.metrics.finish_restore(identity.partition);
            match result {
                Ok(Some(position)) => drop(spawn_blocking(move || worker.finish_restore(identity, position))),
                Ok(None) | Err(_) => {
                    worker.mailboxes.send_to_owner(identity.partition, LoopMessage::RestoreFinished(identity, None));
                }
            }
        });
    }

    /// Reports how much of a partition survives in the local replica and in the bucket.
    pub fn report_recovery_points(self: &Arc<Self>, identity: ReplicaIdentity, marker: u64, replica: RecoveryPoint) {
        let worker = self.clone();
        self.runtime.spawn(async move {
            let mut report = RecoveryReport { marker, replica, backup: None, error: None };
            match worker.find_newest_backup_in_any_lineage(identity).await {
                Ok((_, Some(Manifest { metadata, .. }))) => {
                    report.backup = Some(RecoveryPoint { last_position: metadata.position, time: metadata.taken_at });
                }
                Ok((_, None)) => {}
                Err(error) => report.error = Some(format!("{error:#}")),
            }
            worker.reporter.add_recovery_report(report);
        });
    }

    /// Returns `None` if there is no intact backup at `min_index` or later.
    async fn download_backup(
        &self,
        identity: ReplicaIdentity,
        old_store_path: &Path,
        min_index: Index,
        source: RestoreSource,
    ) -> Result<Option<Position>> {
        let backups = match source {
            RestoreSource::AnyLineage => self.find_newest_backup_in_any_lineage(identity).await?.0,
            RestoreSource::Backups | RestoreSource::BackupsOrLoadSource => {
                self.bucket.get_partition_backups(identity)?
            }
        };
        let Some(manifest) = backups.find_newest_from_index(min_index).await? else { return Ok(None) };

        let restore_path = self.stores.get_directory().get_restore_path(identity.replica);
        self.metrics.start_restore(identity.partition, manifest.get_total_bytes());
        let record_progress = |byte_count| self.metrics.record_restored_bytes(identity.partition, byte_count);
        if !backups.download_backup(&manifest, &restore_path, Some(old_store_path), &record_progress).await? {
            return Ok(None);
        }

        let is_valid = check_downloaded_backup(&self.stores, &backups, &manifest, restore_path).await?;
        Ok(is_valid.then_some(manifest.metadata.position))
    }

    async fn load_from_source(&self, identity: ReplicaIdentity) -> Result<Option<Position>> {
        let loader = TableLoader {
            bucket: &self.bucket,
            bucket_opener: &*self.bucket_opener,
            stores: &self.stores,
            metrics: &self.metrics,
            reporter: &self.reporter,
        };
        loader.load_partition(identity, &self.cluster.get_topology()).await
    }

    fn finish_restore(&self, identity: ReplicaIdentity, position: Position) {
        match self.open_restored_store(identity, position) {
            Ok(replica_store) => {
                let message = LoopMessage::RestoreFinished(identity, Some((replica_store, position)));
                self.mailboxes.send_to_owner(identity.partition, message);
            }
            // The replica was removed during the restore, along with the downloaded files.
            Err(_) if !self.stores.contains(identity.replica) => {}
            Err(error) => self.failures.stop_agent(error),
        }
    }

    /// The rename is the commit point: after a crash, recovery opens the store with the highest index in its name.
    fn open_restored_store(&self, identity: ReplicaIdentity, position: Position) -> Result<Arc<ReplicaStore>> {
        let directory = self.stores.get_directory();
        let path = directory.get_store_path(identity.replica, position.index);
        drystone_files::rename(&directory.get_restore_path(identity.replica), &path)?;
        let (store, _) =
            Store::open(self.stores.get_engine(), &path).with_context(|| format!("cannot open {}", path.display()))?;
        tracing::info!(partition = %identity.partition, index = position.index, "restored");
        Ok(ReplicaStore::new(identity, store))
    }

    /// Searches from the replica's lineage backwards, because a lineage that has just begun has no backup yet.
    async fn find_newest_backup_in_any_lineage(
        &self,
        mut identity: ReplicaIdentity,
    ) -> Result<(PartitionBackups, Option<Manifest>)> {
        loop {
            let backups = self.bucket.get_partition_backups(identity)?;
            match backups.find_newest_intact().await? {
                None if identity.lineage > 0 => identity.lineage -= 1,
                newest => return Ok((backups, newest)),
            }
        }
    }
}
