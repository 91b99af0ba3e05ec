//! A version of a batch table: a directory or S3 prefix of plain SST files, each with the keys of one partition.
//!
//! ```text
//! part-00007-ANYTHING.sst   keys of partition 7
//! manifest.json             written by `batch build`: the partition count, and each file's size and hash
//! _INCOMPLETE               exists while `batch build` is writing
//! ```

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use drystone_protocol::slot::SLOT_COUNT;
use serde::{Deserialize, Serialize};

use crate::hash_cache::hash_file;
use crate::{Bucket, InvalidBackupError};

const FORMAT_VERSION: u32 = 1;
pub const MANIFEST_FILE: &str = "manifest.json";
pub const INCOMPLETE_MARKER: &str = "_INCOMPLETE";

#[derive(Serialize, Deserialize)]
pub struct BatchVersion {
    format: u32,
    /// `None` if the version has no manifest.
    #[serde(rename = "partitions")]
    pub partition_count: Option<u32>,
    pub files: Vec<BatchFile>,
}

#[derive(Serialize, Deserialize)]
pub struct BatchFile {
    pub name: String,
    pub size: u64,
    /// BLAKE3, in hex. `None` if the version has no manifest.
    hash: Option<String>,
}

/// Returns the common prefix of the names of a partition's files.
pub fn build_file_stem(partition_number: u32) -> String {
    format!("part-{partition_number:05}")
}

impl BatchFile {
    /// Returns the partition number in the file's name, or `None` if the name is invalid.
    pub fn get_partition(&self) -> Option<u32> {
        let (digits, suffix) = self.name.strip_prefix("part-")?.split_at_checked(5)?;
        let is_valid_suffix = suffix.starts_with(['-', '.']) && suffix.ends_with(".sst") && !suffix.contains('/');
        digits.parse().ok().filter(|number| is_valid_suffix && *number < SLOT_COUNT)
    }
}

impl BatchVersion {
    /// Writes [`INCOMPLETE_MARKER`] to `bucket`, and deletes the files of an earlier unfinished build.
    /// Fails if `bucket` already contains a version.
    pub async fn begin_build(bucket: &dyn Bucket, partition_count: u32) -> Result<Self> {
        let stale_file_names = Self::check_destination(bucket).await?;
        bucket.put(INCOMPLETE_MARKER, Vec::new()).await?;
        for name in stale_file_names {
            bucket.delete(&name).await?;
        }
        Ok(Self { format: FORMAT_VERSION, partition_count: Some(partition_count), files: Vec::new() })
    }

    /// Fails if `bucket` already contains a version. Returns the names of the files that an unfinished build left.
    pub async fn check_destination(bucket: &dyn Bucket) -> Result<Vec<String>> {
        let mut names: Vec<String> = bucket.list_objects("").await?.into_iter().map(|object| object.name).collect();
        let is_incomplete = names.iter().any(|name| name == INCOMPLETE_MARKER);
        names.retain(|name| name == MANIFEST_FILE || name.ends_with(".sst"));

        let is_build_output = |name: &String| name == MANIFEST_FILE || name.starts_with("part-");
        ensure!(
            names.iter().all(|name| is_incomplete && is_build_output(name)),
            "the destination holds a version already; use a different --output for each version"
        );
        Ok(names)
    }

    /// Uploads the file at `path`, and returns the entry to add to `files`.
    pub async fn upload_file(bucket: &dyn Bucket, path: &Path) -> Result<BatchFile> {
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let size = tokio::fs::metadata(path).await?.len();
        let hash = hash_file(path).await?;
        bucket.upload(&name, path).await?;
        Ok(BatchFile { name, size, hash: Some(hash) })
    }

    /// Writes the manifest, and then deletes [`INCOMPLETE_MARKER`].
    pub async fn finish_build(&self, bucket: &dyn Bucket) -> Result<()> {
        bucket.put(MANIFEST_FILE, serde_json::to_vec_pretty(self)?).await?;
        bucket.delete(INCOMPLETE_MARKER).await
    }

    /// Loads the version in `bucket`, and validates the names and sizes of its files. Hashes are verified on download.
    pub async fn load(bucket: &dyn Bucket) -> Result<Self> {
        let objects = bucket.list_objects("").await?;
        ensure!(
            objects.iter().all(|object| object.name != INCOMPLETE_MARKER),
            InvalidBackupError(format!(
                "the version is incomplete: its build has not finished ({INCOMPLETE_MARKER} exists)"
            ))
        );

        let mut listed_files: Vec<BatchFile> = objects
            .into_iter()
            .filter(|object| object.name.ends_with(".sst") && !object.name.starts_with('.'))
            .map(|object| BatchFile { name: object.name, size: object.size, hash: None })
            .collect();
        listed_files.sort_by(|left, right| left.name.cmp(&right.name));

        let version = match bucket.get(MANIFEST_FILE).await? {
            None => Self { format: FORMAT_VERSION, partition_count: None, files: listed_files },
            Some(bytes) => Self::parse_manifest(&bytes, &listed_files)?,
        };
        if let Some(file) = version.files.iter().find(|file| file.get_partition().is_none()) {
            bail!(InvalidBackupError(format!("{} is not named like part-00007-0.sst", file.name)));
        }
        ensure!(
            !version.files.is_empty(),
            InvalidBackupError("the version has no SST files, such as part-00000-0.sst".to_owned())
        );
        Ok(version)
    }

    /// Parses a manifest, and checks that it matches `listed_files`, which must be sorted by name.
    fn parse_manifest(bytes: &[u8], listed_files: &[BatchFile]) -> Result<Self> {
        let version: Self =
            serde_json::from_slice(bytes).context(InvalidBackupError(format!("{MANIFEST_FILE} is corrupt")))?;
        ensure!(
            version.format <= FORMAT_VERSION,
            InvalidBackupError(format!("{MANIFEST_FILE} was written by a newer release"))
        );

        for BatchFile { name, size, .. } in &version.files {
            let Ok(index) = listed_files.binary_search_by(|file| file.name.cmp(name)) else {
                bail!(InvalidBackupError(format!("the version is incomplete: {name} is missing")));
            };
            let actual_size = listed_files[index].size;
            ensure!(
                actual_size == *size,
                InvalidBackupError(format!("{name} is corrupt: it has {actual_size} bytes, expected {size}"))
            );
        }
        ensure!(
            listed_files.len() == version.files.len(),
            InvalidBackupError(format!("the version has SST files that {MANIFEST_FILE} does not list"))
        );
        Ok(version)
    }

    pub fn compute_checksum(&self) -> u64 {
        let hash = blake3::hash(&serde_json::to_vec(self).expect("serializing a version cannot fail"));
        u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("a BLAKE3 hash has 32 bytes"))
    }

    /// Downloads one partition's files into `directory` and returns their paths. Calls `on_download` with the size of
    /// each file.
    pub async fn download_partition(
        &self,
        bucket: &dyn Bucket,
        partition_number: u32,
        directory: &Path,
        on_download: &(dyn Fn(u64) + Sync),
    ) -> Result<Vec<PathBuf>> {
        let mut paths = Vec::new();
        for file in &self.files {
            if file.get_partition() != Some(partition_number) {
                continue;
            }

            let BatchFile { name, size, hash } = file;
            let path = directory.join(name);
            ensure!(bucket.download(name, *size, &path).await?, InvalidBackupError(format!("{name} is missing")));
            if let Some(expected_hash) = hash {
                ensure!(hash_file(&path).await? == *expected_hash, InvalidBackupError(format!("{name} is corrupt")));
            }
            on_download(*size);
            paths.push(path);
        }
        Ok(paths)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn a_file_name_determines_its_partition_and_cannot_escape_the_directory(
            number in 0..2 * SLOT_COUNT,
            suffix in "[-.][^/]{0,9}",
        ) {
            let parse_partition = |suffix: &str| {
                let name = format!("{}{suffix}.sst", build_file_stem(number));
                BatchFile { name, size: 0, hash: None }.get_partition()
            };
            assert_eq!(parse_partition(&suffix), (number < SLOT_COUNT).then_some(number));
            assert_eq!(parse_partition(&format!("{suffix}/../x")), None);
            assert_eq!(parse_partition(&format!("0{suffix}")), None);
        }
    }
}
