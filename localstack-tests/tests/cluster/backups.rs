//! Tests of the `drystone backup` subcommands: creating, listing, verifying, restoring and pruning backups.

use std::fs;
use std::path::{Path, PathBuf};

use drystone_localstack_tests::process::Signal;
use drystone_localstack_tests::{Cluster, WAIT_TIMEOUT, Workload};
use serde_json::Value;

/// Lists the files under `dir` recursively, sorted by path. A missing `dir` has no files.
pub fn list_files(dir: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).into_iter().flatten().map(|entry| entry.unwrap().path());
    let mut files: Vec<PathBuf> =
        paths.flat_map(|path| if path.is_dir() { list_files(&path) } else { vec![path] }).collect();
    files.sort();
    files
}

pub fn is_sst_file(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "sst")
}

/// Writes strings, hashes and expiring keys to `table`. Returns its export without the key that expires at once.
async fn populate_table(cluster: &Cluster, table: &str) -> Vec<String> {
    let rows: String = (0..3000).map(|number| format!("key-{number},{number}\n")).collect();
    fs::write(cluster.get_path("rows.csv"), format!("k,v\n{rows}")).unwrap();
    cluster.run_cli(&format!("import {table} rows.csv --key k --value v")).await;
    for command in ["HSET hash a 1 b 2", "HSET gone a 1", "DEL gone", "SET later 1 EX 9999", "SET expired 1 PX 1"] {
        cluster.call_command(table, command).await;
    }
    cluster.export_table(table).await.into_iter().filter(|line| !line.contains("expired")).collect()
}

/// Backs up every table, and returns the JSON result of the first.
async fn create_backup(cluster: &Cluster) -> Value {
    let output = cluster.run_cli("backup now --json").await;
    serde_json::from_str::<Value>(&output).unwrap()[0].clone()
}

#[tokio::test]
async fn a_new_cluster_restores_from_the_bucket_alone() {
    let bucket = tempfile::tempdir().unwrap();
    let url = format!("file://{}", bucket.path().display());
    let flags = ["--partitions=4", &format!("--backups={url}")];
    let mut old_cluster = Cluster::start(&flags).await;
    old_cluster.run_cli("table create users --partitions 3 --durability async --option compression=zstd").await;
    let default_records = populate_table(&old_cluster, "default").await;
    let user_records = populate_table(&old_cluster, "users").await;
    create_backup(&old_cluster).await;
    old_cluster.stop_dev(Signal::KILL).await;
    assert_eq!(old_cluster.run_cli(&format!("backup verify --from {url}")).await.matches(" valid").count(), 2);

    let old_backup_files = list_files(bucket.path());
    let new_cluster = Cluster::start(&flags).await;
    create_backup(&new_cluster).await;
    new_cluster.run_cli(&format!("backup restore --from {url} --table users")).await;
    assert_eq!(new_cluster.export_table("users").await, user_records);
    let table_list = new_cluster.run_cli("table list").await;
    assert!(table_list.lines().any(|line| line.contains("async") && line.contains("compression=zstd")));

    new_cluster.assert_cli_fails(&format!("backup restore --from {url} --table default"), "nothing was changed").await;
    assert_eq!(new_cluster.call_command("default", "DBSIZE").await, "0");
    new_cluster.run_cli(&format!("backup restore --from {url} --table default --partitions 7 --yes")).await;
    assert_eq!(new_cluster.export_table("default").await, default_records);
    new_cluster
        .assert_cli_fails(&format!("backup restore --from {url} --table users --as again"), "pass --cluster")
        .await;
    new_cluster.assert_cli_fails("backup restore --table nothing", "only of default, users").await;

    // The restored tables can rebuild a replica without the old cluster's backups.
    assert!(old_backup_files.iter().all(|file| file.exists()));
    for file in &old_backup_files {
        fs::remove_file(file).unwrap();
    }
    let workload = Workload::start(&new_cluster, WAIT_TIMEOUT).await;
    new_cluster.kill_host(&new_cluster.get_master("hash").await).await;
    workload.finish(&new_cluster).await;
    assert_eq!(new_cluster.export_table("users").await, user_records);
}

#[tokio::test]
async fn restoring_an_older_backup_can_be_undone() {
    let cluster = Cluster::start(&["--partitions=4"]).await;
    let original_records = populate_table(&cluster, "default").await;
    let first_backup = create_backup(&cluster).await;
    let first_backup_files = list_files(&cluster.get_dir().join("backups"));

    // A backup of an unchanged table uploads nothing.
    cluster.run_cli("verify").await;
    let repeated_backup = create_backup(&cluster).await;
    assert_eq!(repeated_backup["uploaded_bytes"], 0);
    assert_eq!(repeated_backup["time"], first_backup["time"]);
    assert_eq!(list_files(&cluster.get_dir().join("backups")), first_backup_files);

    cluster.call_command("default", "MSET key-1 mistake key-2 mistake hash mistake").await;
    let modified_records = cluster.export_table("default").await;
    let second_backup = create_backup(&cluster).await;
    let first_time = first_backup["time"].as_str().unwrap();
    let second_time = second_backup["time"].as_str().unwrap();
    let backup_list = cluster.run_cli("backup list").await;
    assert!(backup_list.contains(first_time) && backup_list.contains(second_time), "{backup_list}");

    cluster.assert_cli_fails("backup restore --table default --at 2020-01-01T00:00:00Z", "the earliest backup").await;
    cluster.run_cli(&format!("backup restore --table default --as merged --partitions 1 --at {first_time}")).await;
    cluster.run_cli(&format!("backup restore --table default --at {first_time} --yes")).await;
    assert_eq!(cluster.export_table("default").await, original_records);
    assert_eq!(cluster.export_table("merged").await, original_records);

    cluster.run_cli(&format!("backup restore --table default --at {second_time} --yes")).await;
    assert_eq!(cluster.export_table("default").await, modified_records);
    cluster.wait_until_settled(3).await;
    cluster.run_cli("verify").await;
}

#[tokio::test]
async fn a_corrupt_backup_is_not_restored_and_the_next_backup_is_valid() {
    let cluster = Cluster::start(&["--partitions=2"]).await;
    let expected_records = populate_table(&cluster, "default").await;
    create_backup(&cluster).await;

    let backup_files = list_files(&cluster.get_dir().join("backups"));
    let sst_file = backup_files.iter().find(|path| is_sst_file(path)).unwrap();
    let mut bytes = fs::read(sst_file).unwrap();
    bytes[100] ^= 1;
    fs::write(sst_file, bytes).unwrap();

    cluster.assert_cli_fails("backup restore --table default --yes", "missing or corrupt").await;
    cluster.assert_cli_fails("backup verify", "1 of 1 backups are damaged").await;
    assert_eq!(cluster.export_table("default").await, expected_records);

    assert_ne!(create_backup(&cluster).await["uploaded_bytes"], 0);
    cluster.run_cli("backup verify").await;
    assert!(cluster.wait_until_settled(3).await.versions.is_empty());
}

#[tokio::test]
async fn an_earlier_table_of_the_same_name_is_restored_only_on_request() {
    let cluster = Cluster::start(&["--partitions=2"]).await;
    for command_line in ["table create brief", "table drop brief --yes", "table create users"] {
        cluster.run_cli(command_line).await;
    }
    cluster.call_command("users", "SET k first").await;
    let first_backup_json = cluster.run_cli("backup now --table users --json").await;
    for command_line in ["table drop users --yes", "table create users", "backup now", "backup verify"] {
        cluster.run_cli(command_line).await;
    }
    cluster
        .assert_cli_fails("backup restore --table users --as copy", "is empty, and an earlier table had that name")
        .await;

    let backup_dir = cluster.get_dir().join("backups");
    fs::remove_dir_all(backup_dir.join(cluster.get_status().await.cluster).join("3/00001")).unwrap();
    // A corrupt backup of another cluster in the same bucket must not affect this cluster.
    fs::create_dir_all(backup_dir.join("0123456789abcdef/0")).unwrap();
    fs::write(backup_dir.join("0123456789abcdef/0/table.json"), "?").unwrap();
    cluster.assert_cli_fails("backup restore --table users --as copy", "partition 1 has no backup").await;
    cluster.assert_cli_fails("backup verify", "1 of 2 backups are damaged").await;

    let first_backup: Value = serde_json::from_str(&first_backup_json).unwrap();
    let first_time = first_backup[0]["time"].as_str().unwrap();
    cluster.run_cli(&format!("backup restore --table users --as copy --at {first_time}")).await;
    assert_eq!(cluster.call_command("copy", "GET k").await, "first");

    for command_line in ["backup now", "table drop copy --yes", "backup prune --yes"] {
        cluster.run_cli(command_line).await;
    }
    let backup_list = cluster.run_cli("backup list").await;
    assert!(backup_list.contains(first_time) && backup_list.contains("default"), "{backup_list}");
    assert!(!backup_list.contains("copy"), "{backup_list}");
}
