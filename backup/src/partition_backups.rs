//! Uploads, downloads and deletes the backups of one lineage of one partition.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use drystone_protocol::Index;
use futures::{StreamExt, TryStreamExt, stream};

use crate::hash_cache::hash_file;
use crate::manifest::{BAD_MARKERS_DIRECTORY, BackupFile, FILES_DIRECTORY, MANIFESTS_DIRECTORY};
use crate::{BackupMetadata, BackupScope, Bucket, FileHashCache, Manifest, ManifestSummary, TableBackups, retention};

const MAX_CONCURRENT_FILES: usize = 4;

pub struct PartitionBackups {
    pub bucket: Arc<dyn Bucket>,
    pub scope: BackupScope,
}

impl PartitionBackups {
    /// Returns the newest backup, or `None` if there is none or it is known to be corrupt. Does not fall back to an
    /// older backup.
    pub async fn find_newest_intact(&self) -> Result<Option<Manifest>> {
        let Some(manifest) = self.read_newest_manifest().await? else { return Ok(None) };
        let is_intact = self.list_intact_files(&manifest).await?.len() == manifest.files.len();
        Ok(is_intact.then_some(manifest))
    }

    /// Uploads the files in `checkpoint_path` that the newest backup lacks, and then a manifest. Returns the total
    /// size of the uploaded files.
    pub async fn upload_checkpoint(
        &self,
        checkpoint_path: &Path,
        metadata: BackupMetadata,
        hash_cache: &FileHashCache,
    ) -> Result<u64> {
        let reusable_files = match self.read_newest_manifest().await? {
            Some(manifest) => self.list_intact_files(&manifest).await?,
            None => Vec::new(),
        };
        let objects_by_hash: HashMap<&str, &str> =
            reusable_files.iter().map(|file| (file.hash.as_str(), file.object.as_str())).collect();
        // The name of each new object starts with `backup_id`, so two hosts never write to the same key.
        let backup_id = format!("{:013}{:08x}", metadata.taken_at, fastrand::u32(..));
        let file_names = list_file_names(checkpoint_path).await?;
        hash_cache.retain(&file_names);

        // The `async move` blocks below capture these by reference.
        let backup_id = &backup_id;
        let objects_by_hash = &objects_by_hash;
        let upload_file = |name: String| async move {
            let path = checkpoint_path.join(&name);
            let hash = hash_cache.get_or_compute(checkpoint_path, &name).await?;
            let size = tokio::fs::metadata(&path).await?.len();
            if let Some(object) = objects_by_hash.get(hash.as_str()) {
                return anyhow::Ok((BackupFile { name, object: (*object).to_owned(), size, hash }, 0));
            }

            let object = format!("{backup_id}-{name}");
            self.bucket.upload(&self.scope.build_key(FILES_DIRECTORY, &object), &path).await?;
            Ok((BackupFile { name, object, size, hash }, size))
        };
        let uploads: Vec<(BackupFile, u64)> =
            stream::iter(file_names).map(upload_file).buffered(MAX_CONCURRENT_FILES).try_collect().await?;

        let uploaded_bytes = uploads.iter().map(|(_, byte_count)| byte_count).sum();
        let files = uploads.into_iter().map(|(file, _)| file).collect();
        let (manifest_name, manifest_bytes) = Manifest::new(self.scope, metadata, files).encode();
        self.bucket.put(&self.scope.build_key(MANIFESTS_DIRECTORY, &manifest_name), manifest_bytes).await?;
        Ok(uploaded_bytes)
    }

    /// Returns the newest backup if it is intact and its log index is at least `min_index`. `None` means that a new
    /// backup is needed.
    pub async fn find_newest_from_index(&self, min_index: Index) -> Result<Option<Manifest>> {
        Ok(self.find_newest_intact().await?.filter(|manifest| manifest.metadata.position.index >= min_index))
    }

    /// Makes `directory` a verified copy of the backup. Downloads only the files that `directory` lacks, and calls
    /// `on_download` with the size of each. Returns false if a file of the backup is missing or corrupt.
    ///
    /// SST files in `previous_store_path` are hard-linked and reused if their hashes match, so a rebuild that fell
    /// behind the master's log does not download everything again.
    pub async fn download_backup(
        &self,
        manifest: &Manifest,
        directory: &Path,
        previous_store_path: Option<&Path>,
        on_download: &(dyn Fn(u64) + Sync),
    ) -> Result<bool> {
        drystone_files::create_dir(directory)?;
        if let Some(previous_store_path) = previous_store_path {
            for file in &manifest.files {
                if file.name.ends_with(".sst") {
                    tokio::fs::hard_link(previous_store_path.join(&file.name), directory.join(&file.name)).await.ok();
                }
            }
        }

        let existing_names = list_file_names(directory).await?;
        for name in &existing_names {
            if manifest.files.iter().all(|file| file.name != *name) {
                tokio::fs::remove_file(directory.join(name)).await?;
            }
        }

        let existing_names = &existing_names;
        let download_file = |file: BackupFile| async move {
            let path = directory.join(&file.name);
            if existing_names.contains(&file.name) {
                let existing_file = tokio::fs::File::open(&path).await?;
                if existing_file.metadata().await?.len() == file.size && hash_file(&path).await? == file.hash {
                    // An interrupted restore may have written the file without an fsync.
                    existing_file.sync_all().await?;
                    return anyhow::Ok(true);
                }
                // `path` may be a hard link to a file of an open store, so it must be unlinked and not overwritten.
                tokio::fs::remove_file(&path).await?;
            }

            let key = self.scope.build_key(FILES_DIRECTORY, &file.object);
            if self.bucket.download(&key, file.size, &path).await? && hash_file(&path).await? == file.hash {
                on_download(file.size);
                return Ok(true);
            }
            // The error is ignored, because another cluster's bucket may be read-only.
            self.mark_file_corrupt(&file).await.ok();
            Ok(false)
        };
        let file_results: Vec<bool> = stream::iter(manifest.files.clone())
            .map(download_file)
            .buffer_unordered(MAX_CONCURRENT_FILES)
            .try_collect()
            .await?;
        drystone_files::sync_dir(directory)?;
        Ok(file_results.into_iter().all(|is_intact| is_intact))
    }

    /// Marks every file of the backup as corrupt. This is for a backup whose hashes match, because its checkpoint was
    /// already corrupt when it was uploaded.
    pub async fn mark_corrupt(&self, manifest: &Manifest) -> Result<()> {
        for file in &manifest.files {
            self.mark_file_corrupt(file).await?;
        }
        Ok(())
    }

    async fn mark_file_corrupt(&self, file: &BackupFile) -> Result<()> {
        tracing::warn!(partition = %self.scope.partition, file.object, "a backup's file is corrupt or missing");
        self.bucket.put(&self.scope.build_key(BAD_MARKERS_DIRECTORY, &file.object), Vec::new()).await
    }

    /// Deletes the manifests that were superseded more than `retention_millis` ago, and then the objects that are past
    /// the grace period and that no remaining manifest references.
    pub async fn delete_expired(&self, retention_millis: u64, now: u64) -> Result<()> {
        let manifests = self.list_manifests().await?;
        let BackupScope { cluster, partition, .. } = self.scope;
        let table_backups = TableBackups { bucket: self.bucket.clone(), cluster, table: partition.table };
        // The manifest that a restore is reading must be retained, as must all later manifests.
        let first_protected_index = match table_backups.find_oldest_restore_marker(now).await? {
            Some(restore_time) => manifests.iter().rposition(|manifest| manifest.taken_at <= restore_time).unwrap_or(0),
            None => usize::MAX,
        };

        let upload_times: Vec<u64> = manifests.iter().map(|manifest| manifest.modified_at).collect();
        let expired_count = retention::count_expired_manifests(&upload_times, retention_millis, now);
        let (expired_manifests, retained_manifests) = manifests.split_at(expired_count.min(first_protected_index));
        for summary in expired_manifests {
            self.bucket.delete(&self.scope.build_key(MANIFESTS_DIRECTORY, &summary.name)).await?;
        }

        let mut referenced_objects: HashSet<String> = HashSet::new();
        for summary in retained_manifests {
            if let Some(manifest) = self.read_manifest(&summary.name).await? {
                referenced_objects.extend(manifest.files.into_iter().map(|file| file.object));
            }
        }
        for directory in [FILES_DIRECTORY, BAD_MARKERS_DIRECTORY] {
            for object in self.bucket.list_objects(&self.scope.build_prefix(directory)).await? {
                let is_referenced = referenced_objects.contains(&object.name);
                if !is_referenced && retention::is_past_grace_period(object.modified_at, now) {
                    self.bucket.delete(&self.scope.build_key(directory, &object.name)).await?;
                }
            }
        }
        Ok(())
    }

    /// Lists the manifests, oldest first.
    pub(crate) async fn list_manifests(&self) -> Result<Vec<ManifestSummary>> {
        let objects = self.bucket.list_objects(&self.scope.build_prefix(MANIFESTS_DIRECTORY)).await?;
        let mut manifests: Vec<ManifestSummary> =
            objects.into_iter().filter_map(|object| ManifestSummary::parse(self.scope, object)).collect();
        manifests.sort_by(|left, right| left.name.cmp(&right.name));
        Ok(manifests)
    }

    async fn read_newest_manifest(&self) -> Result<Option<Manifest>> {
        match self.list_manifests().await?.last() {
            Some(summary) => self.read_manifest(&summary.name).await,
            None => Ok(None),
        }
    }

    /// Returns `None` if the manifest is missing or corrupt.
    pub async fn read_manifest(&self, name: &str) -> Result<Option<Manifest>> {
        match self.bucket.get(&self.scope.build_key(MANIFESTS_DIRECTORY, name)).await? {
            Some(bytes) => Manifest::decode(self.scope, name, &bytes),
            None => Ok(None),
        }
    }

    /// Returns the files of `manifest` that exist in the bucket with the expected size and are not marked as corrupt.
    async fn list_intact_files(&self, manifest: &Manifest) -> Result<Vec<BackupFile>> {
        let objects = self.bucket.list_objects(&self.scope.build_prefix(FILES_DIRECTORY)).await?;
        let mut object_sizes: HashMap<String, u64> =
            objects.into_iter().map(|object| (object.name, object.size)).collect();
        for marker in self.bucket.list_objects(&self.scope.build_prefix(BAD_MARKERS_DIRECTORY)).await? {
            object_sizes.remove(&marker.name);
        }
        Ok(manifest.files.iter().filter(|file| object_sizes.get(&file.object) == Some(&file.size)).cloned().collect())
    }
}

async fn list_file_names(directory: &Path) -> Result<Vec<String>> {
    let mut entries = tokio::fs::read_dir(directory).await?;
    let mut names = Vec::new();
    while let Some(entry) = entries.next_entry().await? {
        names.push(entry.file_name().to_string_lossy().into_owned());
    }
    Ok(names)
}
