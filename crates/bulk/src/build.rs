//! Writes sorted records to a bucket as a version of a batch table.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use drystone_backup::Bucket;
use drystone_backup::version::{self, BatchVersion};
use drystone_storage::sst::SstWriter;
use tokio::sync::mpsc;

use crate::{PROGRESS_INTERVAL_RECORDS, ProgressCallback, SortedRecords};

/// Returns the number of keys, and the version. Each file is deleted locally once it is uploaded, so only a few
/// partitions are on the local disk at a time.
pub async fn build_version(
    records: SortedRecords,
    bucket: &dyn Bucket,
    on_progress: ProgressCallback,
) -> Result<(u64, BatchVersion)> {
    ensure!(records.row_count > 0, "the input has no rows, and a version cannot be empty");
    let partition_count = records.options.partition_count.context("the records were not sorted by partition")?;
    let mut version = BatchVersion::begin_build(bucket, partition_count).await?;

    let temp_directory = tempfile::tempdir_in(&records.options.temp_dir)?;
    let output_directory = temp_directory.path().to_owned();
    let (path_sender, mut path_receiver) = mpsc::channel(1);
    let writer_task =
        tokio::task::spawn_blocking(move || write_sst_files(&records, &output_directory, &path_sender, &on_progress));

    while let Some(path) = path_receiver.recv().await {
        version.files.push(BatchVersion::upload_file(bucket, &path).await?);
        tokio::fs::remove_file(path).await?;
    }
    let key_count = writer_task.await??;
    version.finish_build(bucket).await?;
    Ok((key_count, version))
}

/// Writes each partition's SST files to `output_directory`, and sends their paths to `path_sender` once the partition
/// is complete. Returns the number of keys.
fn write_sst_files(
    records: &SortedRecords,
    output_directory: &Path,
    path_sender: &mpsc::Sender<PathBuf>,
    on_progress: &ProgressCallback,
) -> Result<u64> {
    let finish_partition = |writer: SstWriter| -> Result<()> {
        for path in writer.finish()? {
            path_sender.blocking_send(path)?;
        }
        Ok(())
    };

    let mut current_writer: Option<(u16, SstWriter)> = None;
    let mut key_count: u64 = 0;
    records.visit_records(|partition, record| {
        if let Some((_, writer)) = current_writer.take_if(|(current_partition, _)| *current_partition != partition) {
            finish_partition(writer)?;
        }
        let (_, writer) = current_writer.get_or_insert_with(|| {
            let path_prefix = output_directory.join(version::build_file_stem(partition.into()));
            (partition, SstWriter::new(path_prefix))
        });

        key_count += 1;
        if key_count.is_multiple_of(PROGRESS_INTERVAL_RECORDS) {
            on_progress(PROGRESS_INTERVAL_RECORDS);
        }
        Ok(writer.put(&record.key, &record.value.unwrap_or_default())?)
    })?;

    if let Some((_, writer)) = current_writer {
        finish_partition(writer)?;
    }
    Ok(key_count)
}
