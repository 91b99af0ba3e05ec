//! The backups of a whole table. The bucket holds enough metadata to restore the table without any cluster state.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use drystone_protocol::{ClusterId, Durability, PartitionId, Table, TableKind, TableState};
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use crate::manifest::FORMAT_VERSION;
use crate::{BackupScope, Bucket, InvalidBackupError, ManifestSummary, PartitionBackups, retention};

const DESCRIPTION_FILE: &str = "table.json";
const RESTORE_MARKER_PREFIX: &str = "restoring-";
const MAX_CONCURRENT_LISTINGS: usize = 32;

#[derive(Clone)]
pub struct TableBackups {
    pub bucket: Arc<dyn Bucket>,
    pub cluster: ClusterId,
    pub table: u32,
}

/// The contents of `table.json`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TableDescription {
    format: u32,
    pub name: String,
    pub kind: TableKind,
    #[serde(rename = "service")]
    pub state: TableState,
    #[serde(rename = "partitions")]
    pub partition_count: u32,
    #[serde(rename = "replicas")]
    pub replication_factor: u32,
    pub durability: Durability,
    pub options: BTreeMap<String, String>,
    /// The approximate time of each transition to [`TableState::Serving`], in Unix milliseconds.
    #[serde(rename = "served")]
    pub activation_times: Vec<u64>,
}

/// The manifests of each partition, indexed by partition number, oldest first.
pub struct BackupHistory(Vec<Vec<ManifestSummary>>);

impl From<&Table> for TableDescription {
    fn from(table: &Table) -> Self {
        Self {
            format: FORMAT_VERSION,
            name: table.name.clone(),
            kind: table.kind(),
            state: table.state(),
            partition_count: table.partition_count,
            replication_factor: table.replication_factor,
            durability: table.durability(),
            options: table.options.clone(),
            activation_times: Vec::new(),
        }
    }
}

impl TableBackups {
    /// Lists the tables of the cluster `cluster_filter`, or of every cluster in the bucket if that is `None`.
    /// With `None`, an invalid description is skipped, so that it cannot hide the backups of other clusters.
    pub async fn list_all(
        bucket: &Arc<dyn Bucket>,
        cluster_filter: Option<ClusterId>,
    ) -> Result<Vec<(Self, TableDescription)>> {
        let mut tables = Vec::new();
        for cluster_prefix in bucket.list_prefixes("").await?.into_iter().filter(|name| name.len() == 16) {
            let Ok(cluster) = u64::from_str_radix(&cluster_prefix, 16).map(ClusterId) else { continue };
            if cluster_filter.is_some_and(|selected_cluster| selected_cluster != cluster) {
                continue;
            }

            for table_prefix in bucket.list_prefixes(&cluster_prefix).await? {
                let Ok(table) = table_prefix.parse::<u32>() else { continue };
                let backups = Self { bucket: bucket.clone(), cluster, table };
                match backups.read_description().await {
                    Ok(Some(description)) => tables.push((backups, description)),
                    Ok(None) => {}
                    Err(error) if cluster_filter.is_none() && error.is::<InvalidBackupError>() => {
                        tracing::warn!("skipping a table with an invalid description: {error:#}")
                    }
                    Err(error) => return Err(error),
                }
            }
        }
        tables.sort_by_key(|(backups, _)| (backups.cluster.0, backups.table));
        Ok(tables)
    }

    pub fn get_partition_backups(&self, partition_number: u32, lineage: u32) -> PartitionBackups {
        let partition = PartitionId { table: self.table, number: partition_number };
        let scope = BackupScope { cluster: self.cluster, partition, lineage };
        PartitionBackups { bucket: self.bucket.clone(), scope }
    }

    /// Writes `table.json` if it is missing or invalid. If `overwrite` is set, also replaces a description that
    /// differs from `table`.
    pub async fn write_description(&self, table: &Table, overwrite: bool, now: u64) -> Result<()> {
        let stored_description = match self.read_description().await {
            Err(error) if error.is::<InvalidBackupError>() => None,
            result => result?,
        };

        let mut description = TableDescription::from(table);
        let mut was_serving = false;
        if let Some(stored_description) = &stored_description {
            description.activation_times = stored_description.activation_times.clone();
            was_serving = stored_description.state == TableState::Serving;
        }
        if description.state == TableState::Serving && !was_serving {
            description.activation_times.push(now);
        }

        if stored_description.is_some_and(|stored_description| stored_description == description || !overwrite) {
            return Ok(());
        }
        self.bucket.put(&self.build_key(DESCRIPTION_FILE), serde_json::to_vec_pretty(&description)?).await
    }

    pub async fn load_history(&self, partition_count: u32) -> Result<BackupHistory> {
        let listings = stream::iter(0..partition_count).map(|partition_number| self.list_manifests(partition_number));
        Ok(BackupHistory(listings.buffered(MAX_CONCURRENT_LISTINGS).try_collect().await?))
    }

    /// Lists the manifests of one partition in all of its lineages, oldest first.
    pub async fn list_manifests(&self, partition_number: u32) -> Result<Vec<ManifestSummary>> {
        let lineage_prefixes = self.bucket.list_prefixes(&self.build_key(&format!("{partition_number:05}"))).await?;
        let mut lineages: Vec<u32> = lineage_prefixes.iter().filter_map(|name| name.parse().ok()).collect();
        lineages.sort_unstable();

        let mut manifests = Vec::new();
        for lineage in lineages {
            manifests.extend(self.get_partition_backups(partition_number, lineage).list_manifests().await?);
        }
        Ok(manifests)
    }

    /// Protects the backup of time `taken_at` from retention cleanup. A failure is only logged, so that a restore
    /// from a read-only bucket can proceed.
    pub async fn write_restore_marker(&self, taken_at: u64) {
        let marker_key = self.build_key(&format!("{RESTORE_MARKER_PREFIX}{taken_at}"));
        if let Err(error) = self.bucket.put(&marker_key, Vec::new()).await {
            tracing::warn!(
                "cannot write the restore marker {marker_key}, so the source cluster may delete the backup \
                 during the restore: {error:#}"
            );
        }
    }

    /// Deletes every object of the table and returns true. Returns false if the table has an unexpired restore marker.
    pub async fn delete_all(&self, now: u64) -> Result<bool> {
        if self.find_oldest_restore_marker(now).await?.is_some() {
            return Ok(false);
        }

        let mut pending_prefixes = vec![self.build_prefix()];
        while let Some(prefix) = pending_prefixes.pop() {
            for object in self.bucket.list_objects(&prefix).await? {
                self.bucket.delete(&format!("{prefix}/{}", object.name)).await?;
            }
            let child_names = self.bucket.list_prefixes(&prefix).await?;
            pending_prefixes.extend(child_names.iter().map(|name| format!("{prefix}/{name}")));
        }
        Ok(true)
    }

    /// Returns the time of the oldest backup that is being restored. Deletes expired restore markers.
    pub(crate) async fn find_oldest_restore_marker(&self, now: u64) -> Result<Option<u64>> {
        let mut backup_times = Vec::new();
        for object in self.bucket.list_objects(&self.build_prefix()).await? {
            let Some(time_text) = object.name.strip_prefix(RESTORE_MARKER_PREFIX) else { continue };
            let Ok(taken_at) = time_text.parse::<u64>() else { continue };
            if now < object.modified_at + retention::RESTORE_MARKER_TTL_MILLIS {
                backup_times.push(taken_at);
            } else {
                self.bucket.delete(&self.build_key(&object.name)).await?;
            }
        }
        Ok(backup_times.into_iter().min())
    }

    async fn read_description(&self) -> Result<Option<TableDescription>> {
        let key = self.build_key(DESCRIPTION_FILE);
        let Some(bytes) = self.bucket.get(&key).await? else { return Ok(None) };
        let description: TableDescription =
            serde_json::from_slice(&bytes).context(InvalidBackupError(format!("{key} is corrupt")))?;
        ensure!(
            description.format <= FORMAT_VERSION,
            InvalidBackupError(format!("{key} was written by a newer release"))
        );
        Ok(Some(description))
    }

    fn build_prefix(&self) -> String {
        format!("{}/{}", self.cluster, self.table)
    }

    fn build_key(&self, name: &str) -> String {
        format!("{}/{name}", self.build_prefix())
    }
}

impl BackupHistory {
    /// Returns the end time of each backup round, oldest first. Omits times at which some partition had no backup.
    pub fn list_restore_points(&self) -> Vec<u64> {
        let mut end_time_by_round: BTreeMap<u64, u64> = BTreeMap::new();
        for manifest in self.0.iter().flatten() {
            let end_time = end_time_by_round.entry(manifest.round).or_default();
            *end_time = manifest.taken_at.max(*end_time);
        }

        let mut restore_points: Vec<u64> =
            end_time_by_round.into_values().filter(|time| self.find_backups_at(*time).is_some()).collect();
        restore_points.sort_unstable();
        restore_points.dedup();
        restore_points
    }

    pub fn find_partitions_without_backup(&self) -> Vec<usize> {
        (0..self.0.len()).filter(|number| self.0[*number].is_empty()).collect()
    }

    /// Returns each partition's newest backup that was taken at or before `time`, or `None` if a partition has none.
    pub fn find_backups_at(&self, time: u64) -> Option<Vec<&ManifestSummary>> {
        self.0.iter().map(|manifests| manifests.iter().rfind(|manifest| manifest.taken_at <= time)).collect()
    }
}
