//! `drystone backup verify`: downloads backups, and checks every file and block.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use bytesize::ByteSize;
use drystone_client::AdminClient;
use drystone_protocol::TableKind;
use drystone_storage::{StorageEngine, Store};
use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;

use super::catalog::{self, BackupCatalog, BackupLocationArgs, CatalogEntry, RestorePoint, format_time};
use crate::exit::CheckFailed;
use crate::progress::ProgressReporter;

const MAX_CONCURRENT_PARTITIONS: usize = 4;
const ENGINE_MEMORY_BYTES: usize = 64 << 20;

/// The result of verifying one table's backup.
#[derive(Serialize)]
pub struct VerificationReport {
    cluster: String,
    table: String,
    time: Option<String>,
    bytes: u64,
    problems: Vec<String>,
}

/// Verifies the backup at `target_time`, or the newest backup, of `table_name` or of every table.
pub async fn verify_backups(
    admin: &AdminClient,
    table_name: Option<&str>,
    location: &BackupLocationArgs,
    target_time: Option<u64>,
) -> Result<Vec<VerificationReport>> {
    let BackupCatalog { url, entries, cluster_status } = location.load_catalog(admin, table_name).await?;

    // The key is the cluster id and the table name.
    let mut entries_by_table: BTreeMap<(String, String), Vec<CatalogEntry>> = BTreeMap::new();
    for entry in entries {
        let key = (entry.backups.cluster.to_string(), entry.description.name.clone());
        entries_by_table.entry(key).or_default().push(entry);
    }

    // A table that was dropped before its first backup is not an error, but an existing table without a backup is.
    if table_name.is_none() {
        entries_by_table.retain(|_, entries| entries.iter().any(has_any_backup));
        if target_time.is_none()
            && let Some(status) = &cluster_status
        {
            for table in status.tables.iter().filter(|table| table.kind != TableKind::Cache) {
                entries_by_table.entry((status.cluster.clone(), table.name.clone())).or_default();
            }
        }
    }
    ensure!(!entries_by_table.is_empty(), "{url} has no backups");

    let engine = Arc::new(StorageEngine::new(ENGINE_MEMORY_BYTES)?);
    let mut reports = Vec::new();
    for ((cluster, table), entries) in entries_by_table {
        let load_result = if entries.is_empty() {
            Err(anyhow!("table {table} has no backup"))
        } else {
            catalog::select_entry(&entries, target_time).load_restore_point(target_time).await
        };
        let report = match load_result {
            Ok(restore_point) => VerificationReport {
                cluster,
                table,
                time: Some(format_time(restore_point.get_time())),
                bytes: restore_point.get_total_bytes(),
                problems: verify_restore_point(&restore_point, &engine).await?,
            },
            Err(error) => {
                VerificationReport { cluster, table, time: None, bytes: 0, problems: vec![format!("{error:#}")] }
            }
        };
        reports.push(report);
    }
    Ok(reports)
}

/// Whether at least one partition of `entry` has a backup.
fn has_any_backup(entry: &CatalogEntry) -> bool {
    entry.history.find_partitions_without_backup().len() < entry.description.partition_count as usize
}

/// Returns a [`CheckFailed`] error if any of `reports` has a problem.
pub fn ensure_no_problems(reports: &[VerificationReport]) -> Result<()> {
    let failed_count = reports.iter().filter(|report| !report.problems.is_empty()).count();
    ensure!(
        failed_count == 0,
        CheckFailed(format!(
            "{failed_count} of {} backups are damaged. If the cluster is running, `drystone backup now` creates a complete backup",
            reports.len()
        ))
    );
    Ok(())
}

/// Returns one message for each partition that fails verification.
///
/// Corrupt files are marked in the bucket, so that the next backup uploads them again.
async fn verify_restore_point(restore_point: &RestorePoint, engine: &Arc<StorageEngine>) -> Result<Vec<String>> {
    let partition_count = restore_point.manifests.len();
    let label = format!("Verifying {}", restore_point.description.name);
    let progress = ProgressReporter::new(&label, "partitions", Some(partition_count as u64));

    let verify_partition = async |partition_number: usize| {
        let (summary, manifest) = &restore_point.manifests[partition_number];
        let download_directory = tempfile::tempdir()?;
        let backups = restore_point.backups.get_partition_backups(partition_number as u32, summary.scope.lineage);
        let is_intact = backups.download_backup(manifest, download_directory.path(), None, &drop).await?;
        progress.add_progress(1);
        if !is_intact {
            return Ok(Some(format!("partition {partition_number} has a file that is missing or corrupt")));
        }

        let engine = engine.clone();
        let inspect_task =
            tokio::task::spawn_blocking(move || Store::inspect_checkpoint(&engine, download_directory.path(), true));
        match inspect_task.await? {
            Err(error) if error.is_corruption_or_missing_file() => {
                backups.mark_corrupt(manifest).await.ok();
                Ok(Some(format!("partition {partition_number} cannot be read: {error}")))
            }
            inspect_result => {
                inspect_result?;
                anyhow::Ok(None)
            }
        }
    };

    let problems: Vec<Option<String>> = stream::iter(0..partition_count)
        .map(&verify_partition)
        .buffered(MAX_CONCURRENT_PARTITIONS)
        .try_collect()
        .await?;
    Ok(problems.into_iter().flatten().collect())
}

pub fn write_reports(reports: &[VerificationReport], writer: &mut dyn Write) -> io::Result<()> {
    for report in reports {
        let time = report.time.as_deref().unwrap_or("-");
        let result = if report.problems.is_empty() { "valid" } else { "DAMAGED" };
        writeln!(writer, "{}\tas of {time}\t{}\t{result}", report.table, ByteSize(report.bytes))?;
        for problem in &report.problems {
            writeln!(writer, "  {problem}")?;
        }
    }
    Ok(())
}
