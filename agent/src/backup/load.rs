//! Builds a partition's first store from its table's load source, and backs it up for the other replicas to restore.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};
use drystone_backup::version::BatchVersion;
use drystone_backup::{BackupMetadata, Bucket, BucketOpener, FileHashCache, InvalidBackupError, TableBackups};
use drystone_protocol::topology::Topology;
use drystone_protocol::{
    DiscardedTable, LoadSource, Position, ReplicaIdentity, TableKind, TableState, get_unix_millis, slot,
};
use drystone_storage::initial_store::{self, PartitionSpec};
use drystone_storage::{StorageEngine, Store, StoreError};
use tokio::task::spawn_blocking;

use super::bucket_client::BucketClient;
use crate::metrics::Metrics;
use crate::report::Reporter;
use crate::stores::StoreRegistry;

pub(super) struct TableLoader<'a> {
    pub bucket: &'a BucketClient,
    pub bucket_opener: &'a dyn BucketOpener,
    pub stores: &'a Arc<StoreRegistry>,
    pub metrics: &'a Metrics,
    pub reporter: &'a Reporter,
}

struct InitialStoreBuilder<'a> {
    stores: &'a Arc<StoreRegistry>,
    metrics: &'a Metrics,
    table_kind: TableKind,
    source: &'a LoadSource,
    source_bucket: Arc<dyn Bucket>,
    partition: PartitionSpec,
    store_path: &'a Path,
    scratch_path: &'a Path,
}

impl TableLoader<'_> {
    /// Leaves the store at the replica's restore path. If the source is invalid, reports that and returns `None`.
    pub async fn load_partition(&self, identity: ReplicaIdentity, topology: &Topology) -> Result<Option<Position>> {
        let Some(table) = topology.cluster.get_table(identity.partition.table) else { return Ok(None) };
        let Some(source) = &table.load_source else { return Ok(None) };
        if self.reporter.has_load_failed(table.id) {
            return Ok(None);
        }

        let store_path = self.stores.get_directory().get_restore_path(identity.replica);
        let scratch_path = self.stores.get_directory().generate_checkpoint_path();
        let build = async {
            let source_bucket = self.bucket_opener.open(&source.url).await?;
            source_bucket.get_rate_limiter().set_rate(topology.transfer_rate);
            drystone_files::remove_dir(&store_path)?;
            drystone_files::create_dir(&scratch_path)?;
            let builder = InitialStoreBuilder {
                stores: self.stores,
                metrics: self.metrics,
                table_kind: table.kind(),
                source,
                source_bucket,
                partition: PartitionSpec { number: identity.partition.number, partition_count: table.partition_count },
                store_path: &store_path,
                scratch_path: &scratch_path,
            };
            builder.build_initial_store().await
        };
        let result = build.await;
        spawn_blocking(move || drystone_files::remove_dir(&scratch_path)).await??;

        match result {
            Ok(is_empty) => {
                let position = Position::INITIAL_LOAD_POSITION;
                let metadata = BackupMetadata { position, taken_at: get_unix_millis(), round: 0, is_empty };
                self.bucket.write_table_description(table.id, false).await?;
                let backups = self.bucket.get_partition_backups(identity)?;
                backups.upload_checkpoint(&store_path, metadata, &FileHashCache::default()).await?;
                Ok(Some(position))
            }
            // The replica was removed during the load, along with its files.
            Err(_) if !self.stores.contains(identity.replica) => Ok(None),
            Err(error) if error.is::<InvalidBackupError>() && table.state() == TableState::Loading => {
                let reason = format!("partition {}: {error:#}", identity.partition.number);
                self.reporter.add_failed_load(DiscardedTable { table_id: table.id, reason });
                Ok(None)
            }
            Err(error) => Err(error.context(format!("cannot load table {} from {}", table.name, source.url))),
        }
    }
}

impl InitialStoreBuilder<'_> {
    /// Returns whether the store is empty.
    async fn build_initial_store(&self) -> Result<bool> {
        if let Some(cluster) = self.source.cluster {
            let backups = TableBackups { bucket: self.source_bucket.clone(), cluster, table: self.source.table_id };
            let source_partition_count = self.source.checksums.len() as u32;
            if source_partition_count == self.partition.partition_count {
                self.download_partition(&backups, self.partition.number, self.store_path).await?;
                self.run_blocking(|engine, path| initial_store::reset_log_position(engine, path, get_unix_millis()))
                    .await?;
            } else {
                self.repartition_backup(&backups, source_partition_count).await?;
            }
        } else {
            self.load_batch_version().await?;
        }
        self.run_blocking(|engine, path| Ok(Store::inspect_checkpoint(engine, path, false)?.1)).await
    }

    async fn load_batch_version(&self) -> Result<()> {
        let version = BatchVersion::load(&*self.source_bucket).await?;
        ensure!(
            self.source.checksums == [version.compute_checksum()],
            InvalidBackupError(format!("the files in {} have changed since the load began", self.source.url))
        );
        let partition = self.partition;
        let record_progress = |byte_count| self.record_restored_bytes(byte_count);
        let files = version
            .download_partition(&*self.source_bucket, partition.number, self.scratch_path, &record_progress)
            .await?;
        self.run_blocking(move |engine, path| initial_store::create_batch_store(engine, path, &files, partition)).await
    }

    /// Extracts this partition's slots from each partition of the backup that overlaps them.
    async fn repartition_backup(&self, backups: &TableBackups, source_partition_count: u32) -> Result<()> {
        let partition = self.partition;
        let slots = slot::get_slot_range(partition.number, partition.partition_count);
        let first_source = slot::get_partition_number(*slots.start(), source_partition_count);
        let last_source = slot::get_partition_number(*slots.end(), source_partition_count);

        let mut files: Vec<PathBuf> = Vec::new();
        let mut log_time = get_unix_millis();
        for source_number in first_source..=last_source {
            let download_path = self.scratch_path.join("backup");
            let output_stem = self.scratch_path.join(source_number.to_string());
            self.download_partition(backups, source_number, &download_path).await?;
            let (extracted_files, source_log_time) = self
                .run_blocking(move |engine, _| {
                    initial_store::extract_partition(engine, &download_path, partition, output_stem)
                })
                .await?;
            files.extend(extracted_files);
            log_time = log_time.max(source_log_time);
        }

        let table_kind = self.table_kind;
        self.run_blocking(move |engine, path| match table_kind {
            TableKind::Batch => initial_store::create_batch_store(engine, path, &files, partition),
            TableKind::Replicated | TableKind::Cache => {
                initial_store::create_mutable_store(engine, path, &files, log_time)
            }
        })
        .await
    }

    async fn download_partition(&self, backups: &TableBackups, number: u32, destination: &Path) -> Result<()> {
        let build_error = |problem: &str| {
            let url = &self.source.url;
            InvalidBackupError(format!(
                "the backup of partition {number} in {url} {problem}: restore another time with --at"
            ))
        };
        let summaries = backups.list_manifests(number).await?;
        let expected_checksum = self.source.checksums[number as usize];
        let summary = summaries.iter().find(|summary| summary.checksum == expected_checksum);
        let summary = summary.ok_or_else(|| build_error("has been deleted"))?;
        backups.write_restore_marker(self.source.taken_at).await;

        let partition_backups = backups.get_partition_backups(number, summary.scope.lineage);
        let manifest = partition_backups.read_manifest(&summary.name).await?;
        let manifest = manifest.ok_or_else(|| build_error("has a corrupt manifest"))?;
        let record_progress = |byte_count| self.record_restored_bytes(byte_count);
        let is_intact = partition_backups.download_backup(&manifest, destination, None, &record_progress).await?;
        ensure!(is_intact, build_error("has a file that is missing or corrupt"));

        let destination = destination.to_owned();
        self.run_blocking(move |engine, _| Ok(Store::inspect_checkpoint(engine, &destination, true).map(drop)?)).await
    }

    /// Passes `store_path` to `task`. Any error except a host error, such as a full disk, marks the source invalid.
    async fn run_blocking<T: Send + 'static>(
        &self,
        task: impl FnOnce(&StorageEngine, &Path) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let stores = self.stores.clone();
        let store_path = self.store_path.to_owned();
        let result = spawn_blocking(move || task(stores.get_engine(), &store_path)).await;
        result.context("the task that builds the store was cancelled")?.map_err(|error| {
            if StoreError::is_host_error(&error) { error } else { InvalidBackupError(format!("{error:#}")).into() }
        })
    }

    fn record_restored_bytes(&self, byte_count: u64) {
        self.metrics.restored_bytes.fetch_add(byte_count, Relaxed);
    }
}
