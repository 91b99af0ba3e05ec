//! Tests of backup, restore and retention against a [`DirectoryBucket`].

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use drystone_protocol::{ClusterId, Epoch, PartitionId, Position, get_unix_millis};

use crate::manifest::{FILES_DIRECTORY, MANIFESTS_DIRECTORY};
use crate::*;

const DAY_MILLIS: u64 = 86_400_000;

struct Fixture {
    directory: tempfile::TempDir,
    backups: PartitionBackups,
    /// The `taken_at` and `round` of the next backup.
    next_backup_time: AtomicU64,
}

impl Fixture {
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let scope = BackupScope { cluster: ClusterId(1), partition: PartitionId::default(), lineage: 0 };
        let bucket = Arc::new(DirectoryBucket::new(directory.path().join("bucket")));
        Self { directory, backups: PartitionBackups { bucket, scope }, next_backup_time: AtomicU64::new(0) }
    }

    /// Backs up a checkpoint of `(name, contents)` files at log index `index`. Returns the uploaded bytes.
    async fn take_backup(&self, index: u64, files: &[(&str, &str)]) -> u64 {
        let checkpoint = tempfile::tempdir().unwrap();
        for (name, contents) in files {
            fs::write(checkpoint.path().join(name), contents).unwrap();
        }

        let position = Position { epoch: Epoch(1), index };
        let taken_at = self.next_backup_time.fetch_add(1, Ordering::Relaxed);
        let metadata = BackupMetadata { position, taken_at, round: taken_at, is_empty: false };
        self.backups.upload_checkpoint(checkpoint.path(), metadata, &FileHashCache::default()).await.unwrap()
    }

    /// Restores the newest backup into `restored`. Returns its log index on success, and the downloaded bytes.
    async fn restore_backup(&self, min_index: u64) -> (Option<u64>, u64) {
        let Some(manifest) = self.backups.find_newest_from_index(min_index).await.unwrap() else { return (None, 0) };
        let downloaded_bytes = AtomicU64::new(0);
        let on_download = |size| {
            downloaded_bytes.fetch_add(size, Ordering::Relaxed);
        };
        let restored_path = self.directory.path().join("restored");
        let previous_path = self.directory.path().join("previous");
        let is_intact =
            self.backups.download_backup(&manifest, &restored_path, Some(&previous_path), &on_download).await.unwrap();
        (is_intact.then_some(manifest.metadata.position.index), downloaded_bytes.into_inner())
    }

    /// Returns the path and contents of each file in `relative_path`, sorted by path.
    fn read_files(&self, relative_path: PathBuf) -> Vec<(PathBuf, String)> {
        let paths = fs::read_dir(self.directory.path().join(relative_path)).unwrap().map(|entry| entry.unwrap().path());
        let mut files: Vec<_> = paths.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect();
        files.sort();
        files
    }

    fn read_objects(&self, directory: &str) -> Vec<(PathBuf, String)> {
        self.read_files(PathBuf::from("bucket").join(self.backups.scope.build_prefix(directory)))
    }

    fn read_restored_contents(&self) -> Vec<String> {
        self.read_files("restored".into()).into_iter().map(|(_, contents)| contents).collect()
    }
}

#[tokio::test]
async fn backups_and_restores_transfer_only_new_files() {
    let fixture = Fixture::new();
    assert_eq!(fixture.restore_backup(1).await, (None, 0));

    assert_eq!(fixture.take_backup(5, &[("1.sst", "one"), ("2.sst", "two")]).await, 6);
    assert_eq!(fixture.restore_backup(6).await, (None, 0));
    assert_eq!(fixture.restore_backup(5).await, (Some(5), 6));

    assert_eq!(fixture.take_backup(9, &[("2.sst", "two"), ("3.sst", "three")]).await, 5);
    assert_eq!(fixture.restore_backup(6).await, (Some(9), 5));
    assert_eq!(fixture.read_restored_contents(), ["two", "three"]);
}

#[tokio::test]
async fn a_restore_reuses_files_of_the_previous_store_without_modifying_them() {
    let fixture = Fixture::new();
    fixture.take_backup(1, &[("1.sst", "one"), ("2.sst", "two")]).await;
    fixture.restore_backup(1).await;
    fs::rename(fixture.directory.path().join("restored"), fixture.directory.path().join("previous")).unwrap();

    fixture.take_backup(2, &[("1.sst", "one"), ("2.sst", "TWO")]).await;
    assert_eq!(fixture.restore_backup(2).await, (Some(2), 3));
    assert_eq!(fixture.read_restored_contents().concat(), "oneTWO");
    assert_eq!(fixture.read_files("previous".into())[1].1, "two");
}

#[tokio::test]
async fn two_replicas_may_give_different_files_the_same_name() {
    let fixture = Fixture::new();
    fixture.take_backup(1, &[("7.sst", "aaaa")]).await;
    fixture.restore_backup(1).await;
    fixture.take_backup(2, &[("7.sst", "bbbb")]).await;
    fixture.restore_backup(1).await;
    assert_eq!(fixture.read_restored_contents(), ["bbbb"]);
}

#[tokio::test]
async fn a_corrupt_file_is_detected_and_uploaded_again_by_the_next_backup() {
    let fixture = Fixture::new();
    let files = [("1.sst", "one"), ("2.sst", "two")];
    fixture.take_backup(1, &files).await;
    fs::write(&fixture.read_objects(FILES_DIRECTORY)[0].0, "ONE").unwrap();
    assert_eq!(fixture.restore_backup(1).await.0, None);
    assert_eq!(fixture.backups.find_newest_intact().await.unwrap(), None);

    assert_eq!(fixture.take_backup(1, &files).await, 3);
    assert_eq!(fixture.restore_backup(1).await, (Some(1), 3));
    assert_eq!(fixture.read_restored_contents(), ["one", "two"]);
}

#[tokio::test]
async fn a_backup_with_a_missing_file_or_a_corrupt_manifest_is_not_restored() {
    let fixture = Fixture::new();
    fixture.take_backup(1, &[("1.sst", "one")]).await;
    fs::remove_file(&fixture.read_objects(FILES_DIRECTORY)[0].0).unwrap();
    assert_eq!(fixture.restore_backup(1).await.0, None);

    fixture.take_backup(1, &[("1.sst", "one")]).await;
    let (manifest_path, manifest_text) = fixture.read_objects(MANIFESTS_DIRECTORY).pop().unwrap();
    fs::write(manifest_path, manifest_text.replace("\"1.sst", "\"2.sst")).unwrap();
    assert_eq!(fixture.restore_backup(1).await.0, None);
}

#[tokio::test]
async fn cleanup_retains_recent_backups_and_always_the_last_two() {
    let fixture = Fixture::new();
    for index in 1..=4 {
        fixture.take_backup(index, &[("shared.sst", "shared"), ("unique.sst", &index.to_string())]).await;
    }

    fixture.backups.delete_expired(0, get_unix_millis()).await.unwrap();
    fixture.backups.delete_expired(2 * DAY_MILLIS, get_unix_millis() + DAY_MILLIS).await.unwrap();
    assert_eq!(fixture.read_objects(MANIFESTS_DIRECTORY).len(), 4);
    assert_eq!(fixture.read_objects(FILES_DIRECTORY).len(), 5);

    fixture.backups.delete_expired(DAY_MILLIS / 2, get_unix_millis() + DAY_MILLIS).await.unwrap();
    assert_eq!(fixture.read_objects(MANIFESTS_DIRECTORY).len(), 2);
    assert_eq!(fixture.read_objects(FILES_DIRECTORY).len(), 3);
    assert_eq!(fixture.restore_backup(1).await.0, Some(4));
}

#[tokio::test]
async fn cleanup_retains_a_backup_until_its_restore_marker_expires() {
    let fixture = Fixture::new();
    for index in 1..=4 {
        fixture.take_backup(index, &[("unique.sst", &index.to_string())]).await;
    }
    let backups = &fixture.backups;
    let table_backups = TableBackups { bucket: backups.bucket.clone(), cluster: backups.scope.cluster, table: 0 };
    table_backups.write_restore_marker(1).await;

    backups.delete_expired(0, get_unix_millis() + DAY_MILLIS / 2).await.unwrap();
    let history = table_backups.load_history(1).await.unwrap();
    assert_eq!(history.list_restore_points(), [1, 2, 3]);
    let manifest = backups.read_manifest(&history.find_backups_at(1).unwrap()[0].name).await.unwrap().unwrap();
    let restored_path = fixture.directory.path().join("restored");
    assert!(backups.download_backup(&manifest, &restored_path, None, &drop).await.unwrap());
    assert_eq!(fixture.read_restored_contents(), ["2"]);

    backups.delete_expired(0, get_unix_millis() + 2 * DAY_MILLIS).await.unwrap();
    assert_eq!(table_backups.load_history(1).await.unwrap().list_restore_points(), [2, 3]);
    assert_eq!(table_backups.load_history(2).await.unwrap().list_restore_points(), [0; 0]);
}
