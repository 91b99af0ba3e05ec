//! Lists the backups in a bucket, and selects a restore point among them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, bail};
use drystone_backup::{BackupHistory, Manifest, ManifestSummary, TableBackups, TableDescription};
use drystone_client::AdminClient;
use drystone_protocol::admin::Status;
use drystone_protocol::{ClusterId, TableState};
use futures::{StreamExt, TryStreamExt, stream};

use crate::bucket_url::BucketUrl;

const MAX_CONCURRENT_MANIFEST_READS: usize = 32;
/// Later times are clamped to this one, because RFC 3339 cannot represent a year after 9999.
const MAX_FORMATTED_MILLIS: u64 = 1 << 47;

#[derive(clap::Args, Default)]
pub struct BackupLocationArgs {
    /// The backup location of any cluster, which need not be running [default: this cluster's own backups]
    #[arg(long, value_name = "URL", value_parser = BucketUrl::parse)]
    from: Option<BucketUrl>,
    /// The cluster whose backups to use, if several clusters share the bucket
    #[arg(long, value_name = "ID", value_parser = parse_cluster_id)]
    cluster: Option<ClusterId>,
}

/// The backups of one table id. Several entries can have the same table name.
pub struct CatalogEntry {
    pub backups: TableBackups,
    pub description: TableDescription,
    pub history: BackupHistory,
}

/// One backup of each partition of a table.
pub struct RestorePoint {
    pub backups: TableBackups,
    pub description: TableDescription,
    /// Indexed by partition number.
    pub manifests: Vec<(ManifestSummary, Manifest)>,
}

/// The backed-up tables in a bucket, except table versions that never finished loading.
pub struct BackupCatalog {
    pub url: String,
    pub entries: Vec<CatalogEntry>,
    /// The running cluster's status, if neither `--from` nor `--cluster` was passed.
    pub cluster_status: Option<Status>,
}

impl BackupLocationArgs {
    /// Lists the backups of the tables named `table_name`, or of all tables. Fails if `table_name` matches no table.
    pub async fn load_catalog(&self, admin: &AdminClient, table_name: Option<&str>) -> Result<BackupCatalog> {
        let mut cluster_id = self.cluster;
        let mut cluster_status = None;
        let url = match &self.from {
            Some(url) => url.clone(),
            None => {
                let status = admin.get_status().await.context("without a running cluster, pass --from")?;
                let url_text = status.backups.as_ref().context("no host has reported the backup URL: pass --from")?;
                let url = BucketUrl::parse(url_text)?;
                if cluster_id.is_none() {
                    cluster_id = Some(parse_cluster_id(&status.cluster)?);
                    cluster_status = Some(status);
                }
                url
            }
        };

        let mut tables = TableBackups::list_all(&url.open().await?, cluster_id).await?;
        tables.retain(|(_, description)| description.state != TableState::Loading);
        if let Some(name) = table_name {
            let available_names: BTreeSet<&str> = tables.iter().map(|(_, description)| &*description.name).collect();
            if !available_names.contains(name) {
                let separator = if available_names.is_empty() { "" } else { ", only of " };
                let name_list = Vec::from_iter(available_names).join(", ");
                bail!("{} has no backups of a table named {name}{separator}{name_list}", url.text);
            }
        }

        let mut entries = Vec::new();
        for (backups, description) in tables {
            if table_name.is_none_or(|name| description.name == name) {
                let history = backups.load_history(description.partition_count).await?;
                entries.push(CatalogEntry { backups, description, history });
            }
        }
        Ok(BackupCatalog { url: url.text, entries, cluster_status })
    }
}

/// Selects the backup to restore into the cluster `target_cluster_id`, from `entries` that all have the same table name.
///
/// Fails if the choice is ambiguous. Without `target_time`, the newest backup is selected.
pub async fn select_restore_point(
    mut entries: Vec<CatalogEntry>,
    target_time: Option<u64>,
    target_cluster_id: &str,
) -> Result<RestorePoint> {
    // A new cluster has its own empty table with this name, which is never the intended source. It is excluded if
    // another cluster has backups.
    let is_in_target_cluster = |entry: &CatalogEntry| entry.backups.cluster.to_string() == target_cluster_id;
    if let [local_entry] = &entries.iter().filter(|entry| is_in_target_cluster(entry)).collect::<Vec<_>>()[..]
        && entries.len() > 1
        && (!local_entry.history.find_partitions_without_backup().is_empty()
            || local_entry.load_restore_point(None).await?.is_empty())
    {
        entries.retain(|entry| !is_in_target_cluster(entry));
    }

    let latest_backup_by_cluster: BTreeMap<String, String> =
        entries.iter().map(|entry| (entry.backups.cluster.to_string(), entry.describe_latest_backup())).collect();
    if latest_backup_by_cluster.len() > 1 {
        let choices: Vec<String> = latest_backup_by_cluster
            .iter()
            .map(|(cluster_id, latest_backup)| format!("{cluster_id} ({latest_backup})"))
            .collect();
        bail!(
            "several clusters have backed up a table of that name: pass --cluster with one of {}",
            choices.join(", ")
        );
    }

    // If the newest backup is empty or unusable and an earlier table had the same name, the user may mean that table.
    let result = select_entry(&entries, target_time).load_restore_point(target_time).await;
    let has_data = result.as_ref().is_ok_and(|restore_point| !restore_point.is_empty());
    if target_time.is_none()
        && !has_data
        && let [.., earlier_entry, _] = &entries[..]
    {
        let reason = match result {
            Ok(restore_point) => format!("the backup of {} is empty", format_time(restore_point.get_time())),
            Err(error) => error.to_string(),
        };
        bail!(
            "{reason}, and an earlier table had that name ({}): select a backup with --at",
            earlier_entry.describe_latest_backup()
        );
    }
    result
}

/// Selects one of `entries`, which are tables of one cluster that have had the same name. Panics if there are none.
///
/// Without `target_time`, prefers the serving table, then the newest. With it, prefers a table that `backup list` shows
/// at exactly that time, then the table that had the name at that time, then the oldest.
pub fn select_entry(entries: &[CatalogEntry], target_time: Option<u64>) -> &CatalogEntry {
    let get_priority = |entry: &&CatalogEntry| match target_time {
        None => (entry.description.state == TableState::Serving, None, entry.backups.table),
        Some(target_time) => (
            entry.history.list_restore_points().contains(&target_time),
            entry.description.activation_times.iter().rfind(|time| **time <= target_time).copied(),
            u32::MAX - entry.backups.table,
        ),
    };
    entries.iter().max_by_key(get_priority).expect("entries is not empty")
}

impl CatalogEntry {
    /// Reads each partition's last manifest at or before `target_time`, or its newest manifest.
    pub async fn load_restore_point(&self, target_time: Option<u64>) -> Result<RestorePoint> {
        let Self { backups, description, history } = self;
        let summaries = history.find_backups_at(target_time.unwrap_or(u64::MAX)).with_context(|| {
            match history.list_restore_points().first() {
                Some(earliest_time) => {
                    format!("the earliest backup of all its partitions is from {}", format_time(*earliest_time))
                }
                None => {
                    let partition_number = history.find_partitions_without_backup().first().copied().unwrap_or(0);
                    format!("partition {partition_number} has no backup")
                }
            }
        })?;

        let read_manifest = async |summary: &ManifestSummary| {
            let partition_number = summary.scope.partition.number;
            let partition_backups = backups.get_partition_backups(partition_number, summary.scope.lineage);
            let manifest = partition_backups.read_manifest(&summary.name).await?.with_context(|| {
                format!(
                    "the manifest of partition {partition_number} from {} is corrupt: choose an earlier backup with --at",
                    format_time(summary.taken_at)
                )
            })?;
            anyhow::Ok((summary.clone(), manifest))
        };
        let manifests =
            stream::iter(summaries).map(&read_manifest).buffered(MAX_CONCURRENT_MANIFEST_READS).try_collect().await?;
        Ok(RestorePoint { backups: backups.clone(), description: description.clone(), manifests })
    }

    pub fn describe_latest_backup(&self) -> String {
        match self.history.list_restore_points().last() {
            Some(latest_time) => format!("last backup {}", format_time(*latest_time)),
            None => "no complete backup".to_owned(),
        }
    }
}

impl RestorePoint {
    /// Returns the time of the newest partition backup, in Unix milliseconds.
    pub fn get_time(&self) -> u64 {
        self.manifests.iter().map(|(summary, _)| summary.taken_at).max().unwrap_or(0)
    }

    pub fn get_total_bytes(&self) -> u64 {
        self.manifests.iter().map(|(_, manifest)| manifest.get_total_bytes()).sum()
    }

    fn is_empty(&self) -> bool {
        self.manifests.iter().all(|(_, manifest)| manifest.metadata.is_empty)
    }
}

/// Formats a time in RFC 3339, with milliseconds.
pub fn format_time(unix_millis: u64) -> String {
    let time = UNIX_EPOCH + Duration::from_millis(unix_millis.min(MAX_FORMATTED_MILLIS));
    humantime::format_rfc3339_millis(time).to_string()
}

/// Parses a UTC time in RFC 3339 into Unix milliseconds.
pub fn parse_time(text: &str) -> Result<u64, &'static str> {
    let since_epoch = humantime::parse_rfc3339_weak(text).ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    since_epoch
        .map(|duration| duration.as_millis() as u64)
        .ok_or("expected a time in UTC, such as 2027-01-31T09:30:00Z")
}

fn parse_cluster_id(text: &str) -> Result<ClusterId> {
    u64::from_str_radix(text, 16).map(ClusterId).context("expected a cluster's id, as `drystone backup list` shows it")
}
