//! Checks backups that have been downloaded from the bucket.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use drystone_backup::{Manifest, PartitionBackups};
use drystone_protocol::ReplicaIdentity;
use drystone_storage::Store;
use tokio::task::spawn_blocking;

use super::bucket_client::{BucketClient, OperationKind};
use crate::stores::StoreRegistry;

/// Downloads the partition's newest backup without reusing any local file, and checks every file and block.
pub(super) async fn verify_newest_backup(
    bucket: &BucketClient,
    stores: &Arc<StoreRegistry>,
    identity: ReplicaIdentity,
) -> Result<()> {
    let partition = identity.partition;
    let download_path = stores.get_directory().generate_checkpoint_path();
    let verify = async {
        let backups = bucket.get_partition_backups(identity)?;
        let manifest = backups.find_newest_intact().await?;
        let manifest = manifest.with_context(|| format!("partition {partition} has no intact backup"))?;

        // A full disk would stop the agent.
        let required_bytes = 2 * manifest.get_total_bytes();
        let free_bytes = stores.get_directory().get_free_bytes()?;
        ensure!(
            free_bytes > required_bytes,
            "verifying the backup of partition {partition} needs {required_bytes} free bytes, and the disk has \
             {free_bytes}: add disk space or hosts"
        );
        let is_downloaded = backups.download_backup(&manifest, &download_path, None, &drop).await?;
        Ok(is_downloaded && check_downloaded_backup(stores, &backups, &manifest, download_path.clone()).await?)
    };
    let description = format!("the verification of the backup of partition {partition}");
    let result = bucket.run_operation(OperationKind::Verification, &description, verify).await;
    // If this fails, the files are deleted at the next start.
    spawn_blocking(move || drystone_files::remove_dir(&download_path).ok());
    ensure!(result?, "the backup of partition {partition} has a file that is missing or corrupt");
    Ok(())
}

/// Returns whether every block at `path` is valid. If not, marks the backup as corrupt, so that it is uploaded again.
pub(super) async fn check_downloaded_backup(
    stores: &Arc<StoreRegistry>,
    backups: &PartitionBackups,
    manifest: &Manifest,
    path: PathBuf,
) -> Result<bool> {
    let stores = stores.clone();
    match spawn_blocking(move || Store::inspect_checkpoint(stores.get_engine(), &path, true)).await? {
        Ok((position, _)) if position == manifest.metadata.position => Ok(true),
        Err(error) if !error.is_corruption_or_missing_file() => Err(error).context("cannot open a downloaded backup"),
        _ => {
            backups.mark_corrupt(manifest).await?;
            Ok(false)
        }
    }
}
