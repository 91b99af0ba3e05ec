//! Tests of batch tables and cache tables.

use std::collections::BTreeSet;
use std::fs;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use drystone_client::{Login, Router};
use drystone_localstack_tests::process::{Signal, run_and_assert_success, send_signal};
use drystone_localstack_tests::{Cluster, format_response, wait_until};
use drystone_protocol::slot;
use rust_rocksdb::{Options, SstFileWriter};

use crate::backups::list_files;

const KEY_COUNT: u32 = 500;

/// Builds a batch version in the directory `version`, in which every key has the value `version`.
async fn build_version(cluster: &Cluster, version: &str, partition_count: u32) {
    let rows: String = (0..KEY_COUNT).map(|number| format!("{number},{version}\n")).collect();
    fs::write(cluster.get_path("rows.csv"), format!("k,v\n{rows}")).unwrap();
    cluster
        .run_cli(&format!("batch build rows.csv --key k --value v --partitions {partition_count} --output {version}"))
        .await;
}

/// Reads `scores` through the entry port and through a router while `operation` runs. Returns the distinct replies.
async fn collect_replies_during(cluster: &Cluster, operation: impl Future<Output = ()>) -> BTreeSet<String> {
    let mut entry_connection = cluster.connect("scores").await;
    let mut router = cluster.create_router().with_login(Login::new("scores", ""));
    let is_done = AtomicBool::new(false);

    let read_keys = async {
        let mut replies = BTreeSet::new();
        for number in (0..KEY_COUNT).cycle() {
            // `is_done` is loaded before the reads, so that the last reads begin after `operation` has finished.
            let is_last_read = is_done.load(Relaxed);
            let key = number.to_string();
            let command = ["GET", &key];
            replies.insert(format_response(&entry_connection.call(&command).await.unwrap()));
            replies.insert(format_response(&router.call(&command).await.unwrap()));
            if is_last_read {
                break;
            }
        }
        replies
    };
    let run_operation = async {
        operation.await;
        is_done.store(true, Relaxed);
    };
    let (replies, ()) = tokio::join!(read_keys, run_operation);
    replies
}

#[tokio::test]
async fn versions_switch_and_roll_back_without_read_errors_and_invalid_versions_are_rejected() {
    let cluster = Cluster::start(&["--hosts=5", "--partitions=1"]).await;
    let versions = [("v1", 4), ("v2", 4), ("v3", 7), ("corrupt", 4), ("partial", 4), ("unfinished", 4)];
    for (version, partition_count) in versions {
        build_version(&cluster, version, partition_count).await;
    }
    cluster
        .assert_cli_fails("batch build rows.csv --key k --partitions 2 --output v1", "holds a version already")
        .await;

    let mut bytes = fs::read(cluster.get_path("corrupt/part-00002-0000.sst")).unwrap();
    bytes[20] ^= 1;
    fs::write(cluster.get_path("corrupt/part-00002-0000.sst"), bytes).unwrap();
    fs::remove_file(cluster.get_path("partial/part-00001-0000.sst")).unwrap();
    fs::write(cluster.get_path("unfinished/_INCOMPLETE"), "").unwrap();

    cluster.run_cli("batch load scores v1").await;
    let first_table_id = cluster.get_status().await.tables[1].id;
    let switch_versions = async {
        cluster.assert_cli_fails("batch rollback scores", "no earlier version").await;
        cluster.assert_cli_fails("batch load scores corrupt", "part-00002-0000.sst is corrupt").await;
        cluster.assert_cli_fails("batch load scores partial", "part-00001-0000.sst is missing").await;
        cluster.assert_cli_fails("batch load scores unfinished", "has not finished").await;
        cluster.assert_cli_fails("batch load default v2", "is a replicated table").await;
        let switches =
            [("load scores v2", "v2"), ("load scores v3", "v3"), ("rollback scores", "v2"), ("rollback scores", "v3")];
        for (subcommand, expected_version) in switches {
            cluster.run_cli(&format!("batch {subcommand}")).await;
            assert_eq!(cluster.call_command("scores", "MGET 1 2 3").await, [expected_version; 3].join(" "));
        }
    };
    let replies = collect_replies_during(&cluster, switch_versions).await;
    let valid_replies = BTreeSet::from(["v1", "v2", "v3"].map(String::from));
    assert!(replies.is_subset(&valid_replies) && replies.contains("v3"), "{replies:?}");

    assert!(cluster.call_command("scores", "SET 1 x").await.starts_with("READONLY"));
    assert_eq!(cluster.call_command("scores", "DBSIZE").await, KEY_COUNT.to_string());
    assert_eq!(cluster.call_command("scores", "KEYS 49?").await.split(' ').count(), 10);
    let shard_map = cluster.create_admin_client().get_shard_map().await.unwrap()["scores"].to_string();
    assert!(shard_map.contains("\"00006\"") && !shard_map.contains(":M"), "{shard_map}");

    let status = cluster.wait_until_settled(5).await;
    let first_backup_dir = cluster.get_dir().join(format!("backups/{}/{first_table_id}", status.cluster));
    wait_until("the backup of v1 is deleted", async || list_files(&first_backup_dir).is_empty().then_some(())).await;

    cluster.run_cli("batch rollback scores").await;
    cluster.run_cli("backup now").await;
    cluster.run_cli("backup restore --table scores --as again --partitions 2 --at 2100-01-01T00:00:00Z").await;
    assert_eq!(cluster.export_table("again").await, cluster.export_table("scores").await);
    cluster.run_cli("verify").await;
}

#[tokio::test]
async fn plain_sst_files_load_and_replicas_are_rebuilt_without_them() {
    let cluster = Cluster::start(&["--partitions=1"]).await;
    // Writes two files for each of three partitions. A non-zero `partition_offset` gives them the wrong names.
    let write_sst_files = |output_directory: &str, partition_offset: u32| {
        fs::create_dir(cluster.get_path(output_directory)).unwrap();
        let options = Options::default();
        let keys: BTreeSet<String> = (0..KEY_COUNT).map(|number| number.to_string()).collect();
        for partition in 0..3 {
            for file_index in 0..2 {
                let file_name = format!("part-{:05}-r{file_index}.sst", (partition + partition_offset) % 3);
                let mut writer = SstFileWriter::create(&options);
                writer.open(cluster.get_path(output_directory).join(file_name)).unwrap();
                let partition_keys = keys
                    .iter()
                    .filter(|key| slot::get_partition_number(slot::get_key_slot(key.as_bytes()), 3) == partition);
                for key in partition_keys.skip(file_index).step_by(2) {
                    writer.put(key, "plain").unwrap();
                }
                writer.finish().unwrap();
            }
        }
    };
    write_sst_files("misplaced", 1);
    write_sst_files("plain", 0);

    cluster.assert_cli_fails("batch load scores misplaced", "which belongs in partition").await;
    cluster.assert_cli_fails("batch load scores plain --partitions 4", "there is no part-00003-*.sst").await;
    cluster.run_cli("batch load scores plain").await;
    cluster.run_cli("batch load lone plain --replicas 1").await;
    fs::remove_dir_all(cluster.get_path("plain")).unwrap();
    let expected_records = cluster.export_table("scores").await;
    assert_eq!(expected_records.len() as u32, KEY_COUNT);

    let scale_out = async {
        cluster.run_cli("scale 6").await;
        cluster.wait_until_settled(6).await;
    };
    assert_eq!(collect_replies_during(&cluster, scale_out).await, ["plain".to_owned()].into());

    // Killing every host loses every replica, so both tables must be restored from the cluster's backups.
    cluster.run_cli("table drop default --yes").await;
    let hosts = cluster.wait_until_settled(6).await.hosts;
    for host in &hosts {
        send_signal(host.pid.unwrap(), Signal::KILL);
    }
    for host in &hosts {
        cluster.wait_until_host_removed_and_settled(host, 6).await;
    }
    assert_eq!(cluster.export_table("scores").await, expected_records);
    assert_eq!(cluster.export_table("lone").await, expected_records);
    cluster.run_cli("verify").await;
}

#[tokio::test]
async fn a_lost_cache_partition_restarts_empty_and_serves_no_stale_value() {
    let cluster = Cluster::start(&["--partitions=1", "--backup-interval=200ms"]).await;
    cluster.assert_cli_fails("table create hot --kind cache --replicas 3", "one replica").await;
    cluster.run_cli("table create hot --kind cache --partitions 6").await;
    let mut router = cluster.create_router().with_login(Login::new("hot", ""));
    let find_master = async |router: &mut Router| {
        // The request makes the router refresh its slot map if that is stale.
        router.call(&["GET", "k"]).await.ok();
        let address = router.master_of(b"k").await.unwrap();
        cluster.get_status().await.hosts.into_iter().find(|host| host.address == address).unwrap()
    };
    assert_eq!(cluster.call_command("hot", "SET k old").await, "OK");
    cluster.assert_cli_fails("backup now --table hot", "has no backups").await;

    let frozen_host = find_master(&mut router).await;
    send_signal(frozen_host.pid.unwrap(), Signal::STOP);
    let check_restarted = async || cluster.get_events().await.contains("reset to an empty replica").then_some(());
    wait_until("the partition restarts empty", check_restarted).await;
    send_signal(frozen_host.pid.unwrap(), Signal::CONT);
    cluster.wait_until_settled(3).await;
    assert_eq!(cluster.call_command("hot", "GET k").await, "nil");

    assert_eq!(cluster.call_command("hot", "SET k new").await, "OK");
    let status = cluster.kill_host(&find_master(&mut router).await).await;
    assert_eq!(cluster.call_command("hot", "INCR k").await, "1");

    let deploy_arguments = ["deploy", "--", "sh", "-c", "kill $DRYSTONE_HOST_PID"];
    run_and_assert_success(&mut cluster.build_cli_command(&deploy_arguments)).await;
    assert!(list_files(&cluster.get_dir().join(format!("backups/{}/1", status.cluster))).is_empty());
}
