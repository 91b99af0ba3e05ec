//! Access to the cluster's own bucket, with concurrency limits, a timeout and error reporting.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use drystone_backup::{Bucket, PartitionBackups, TRANSFER_TIMEOUT, TableBackups};
use drystone_protocol::{ReplicaIdentity, get_unix_millis};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use crate::cluster_view::ClusterView;
use crate::report::Reporter;

/// A failed operation keeps its permit for this long, which limits the request rate during an outage.
const FAILURE_DELAY: Duration = Duration::from_secs(2);
const MAX_CONCURRENT_BACKUPS: usize = 2;
const MAX_CONCURRENT_RESTORES: usize = 4;

/// Each kind has its own concurrency limit, because a restore may be waiting for a backup.
#[derive(Clone, Copy)]
pub(super) enum OperationKind {
    Backup,
    Restore,
    Catalog,
    Verification,
}

pub struct BucketClient {
    bucket: Arc<dyn Bucket>,
    cluster: Arc<ClusterView>,
    reporter: Arc<Reporter>,
    backup_permits: Semaphore,
    restore_permits: Semaphore,
    catalog_permits: Semaphore,
    verification_permits: Semaphore,
}

impl BucketClient {
    pub fn new(bucket: Arc<dyn Bucket>, cluster: Arc<ClusterView>, reporter: Arc<Reporter>) -> Self {
        Self {
            bucket,
            cluster,
            reporter,
            backup_permits: Semaphore::new(MAX_CONCURRENT_BACKUPS),
            restore_permits: Semaphore::new(MAX_CONCURRENT_RESTORES),
            catalog_permits: Semaphore::new(1),
            verification_permits: Semaphore::new(1),
        }
    }

    pub(super) fn get_bucket(&self) -> &dyn Bucket {
        &*self.bucket
    }

    pub(super) fn get_table_backups(&self, table_id: u32) -> Result<TableBackups> {
        let cluster = self.cluster.get_cluster_id().context("this host has not joined a cluster")?;
        Ok(TableBackups { bucket: self.bucket.clone(), cluster, table: table_id })
    }

    pub(super) fn get_partition_backups(&self, identity: ReplicaIdentity) -> Result<PartitionBackups> {
        let table_backups = self.get_table_backups(identity.partition.table)?;
        Ok(table_backups.get_partition_backups(identity.partition.number, identity.lineage))
    }

    /// A table's description must be in the bucket before any of its data. Only the master of partition 0 passes
    /// `should_overwrite`, so that hosts do not overwrite each other's descriptions.
    pub(super) async fn write_table_description(&self, table_id: u32, should_overwrite: bool) -> Result<()> {
        let topology = self.cluster.get_topology();
        let Some(table) = topology.cluster.get_table(table_id) else { return Ok(()) };
        self.get_table_backups(table_id)?.write_description(table, should_overwrite, get_unix_millis()).await
    }

    /// Runs `operation` once a permit is free. A failure appears in `status`. A timeout error includes `description`.
    pub(super) async fn run_operation<T>(
        &self,
        kind: OperationKind,
        description: &str,
        operation: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let permits = match kind {
            OperationKind::Backup => &self.backup_permits,
            OperationKind::Restore => &self.restore_permits,
            OperationKind::Catalog => &self.catalog_permits,
            OperationKind::Verification => &self.verification_permits,
        };
        let _permit = permits.acquire().await?;
        let result = timeout(TRANSFER_TIMEOUT, operation).await.unwrap_or_else(|_| {
            Err(anyhow!("{description} timed out after {}", humantime::format_duration(TRANSFER_TIMEOUT)))
        });
        if let Err(error) = &result {
            tracing::warn!("{description} failed: {error:#}");
            self.reporter.update_status(|status| status.bucket_error = Some(format!("{error:#}")));
            sleep(FAILURE_DELAY).await;
        }
        result
    }

    /// Only a successful probe clears `bucket_error`, so that the alarm does not flap while some requests fail.
    pub(super) async fn probe_bucket(&self) {
        let key = format!("probes/{}", self.cluster.get_local_host().id);
        let probe = async {
            self.bucket.put(&key, Vec::new()).await?;
            self.bucket.get(&key).await?;
            self.bucket.delete(&key).await?;
            self.bucket.list_objects("probes").await
        };
        if self.run_operation(OperationKind::Backup, "the bucket probe", probe).await.is_ok() {
            self.reporter.update_status(|status| status.bucket_error = None);
        }
    }
}
