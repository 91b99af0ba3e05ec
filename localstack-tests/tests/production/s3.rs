//! Tests of backups, restores and rebuilds on LocalStack's S3, including during outages.

use std::time::Duration;

use drystone_client::Response;
use drystone_localstack_tests::localstack::{self, LocalStackProxy, run_aws};
use drystone_localstack_tests::process::{Signal, run_and_assert_success, send_signal};
use drystone_localstack_tests::{Cluster, ProductionCluster, WAIT_TIMEOUT, Workload, wait_until};
use drystone_protocol::admin::{HostStatus, ProblemCode};

use crate::{run_group_command, terminate_instance};

/// A new S3 bucket, which clusters reach through `proxy`.
struct TestBucket {
    name: String,
    proxy: LocalStackProxy,
}

impl TestBucket {
    async fn new() -> Self {
        let name = localstack::generate_unique_name();
        run_aws(&["s3api", "create-bucket", "--bucket", &name]).await;
        Self { name, proxy: LocalStackProxy::new().await }
    }

    fn format_backups_flag(&self) -> String {
        format!("--backups=s3://{}/some prefix/", self.name)
    }

    /// Starts a cluster with `flags` that stores its backups in this bucket.
    async fn start_cluster(&self, flags: &[&str]) -> Cluster {
        let mut cluster = Cluster::new(&[flags, &[&self.format_backups_flag()]].concat());
        cluster.s3_url = Some(self.proxy.url.clone());
        cluster.start_dev().await;
        cluster
    }

    /// Returns `field` of each object that matches the JMESPath expression `filter`.
    async fn list_objects(&self, filter: &str, field: &str) -> Vec<String> {
        let query = format!("Contents[?{filter}].[{field}]");
        let output = run_aws(&["s3api", "list-objects-v2", "--bucket", &self.name, "--query", &query]).await;
        output.lines().filter(|line| *line != "None").map(str::to_owned).collect()
    }
}

/// Waits for a live host that is not in `old_hosts` and that satisfies `predicate`.
async fn wait_for_new_host(
    cluster: &Cluster,
    old_hosts: &[HostStatus],
    predicate: impl Fn(&HostStatus) -> bool,
) -> HostStatus {
    let is_match = |host: &&HostStatus| old_hosts.iter().all(|old_host| old_host.id != host.id) && predicate(host);
    let find_new_host = async || cluster.get_status().await.iter_live_hosts().find(is_match).cloned();
    wait_until("a matching replacement host is live", find_new_host).await
}

#[tokio::test]
async fn large_files_use_multipart_uploads_and_corrupt_or_missing_objects_are_uploaded_again() {
    let bucket = TestBucket::new().await;
    let cluster = bucket.start_cluster(&["--partitions=1"]).await;
    let workload = Workload::start(&cluster, WAIT_TIMEOUT).await;
    let (key, value) = cluster.write_random_values(20).await;
    let corrupt_file = cluster.get_dir().join("corrupt");
    let large_object_filter = "Size > `20000000`";

    for fault in ["none", "corrupt", "missing"] {
        let old_keys = bucket.list_objects(large_object_filter, "Key").await;
        if fault == "corrupt" {
            let size = bucket.list_objects(large_object_filter, "Size").await.pop().unwrap().parse().unwrap();
            std::fs::write(&corrupt_file, vec![7; size]).unwrap();
            let object_key = old_keys.last().unwrap();
            let body_path = corrupt_file.to_str().unwrap();
            run_aws(&["s3api", "put-object", "--bucket", &bucket.name, "--key", object_key, "--body", body_path]).await;
        } else if fault == "missing" {
            run_aws(&["s3api", "delete-object", "--bucket", &bucket.name, "--key", old_keys.last().unwrap()]).await;
        }

        let old_hosts = cluster.get_status().await.hosts;
        let status = cluster.get_status().await;
        let follower = status.hosts.iter().find(|host| status.get_host_load(&host.id).0 == 0).unwrap();
        send_signal(follower.pid.unwrap(), Signal::KILL);
        cluster.wait_until_host_removed_and_settled(follower, 3).await;
        assert!(wait_for_new_host(&cluster, &old_hosts, |_| true).await.restored_bytes > 20 << 20);

        let new_key = bucket.list_objects(large_object_filter, "Key").await.pop().unwrap();
        assert!(new_key.starts_with("some prefix/") && !old_keys.contains(&new_key), "{fault}: {new_key}");
        let etag = bucket.list_objects(large_object_filter, "ETag").await.pop().unwrap();
        assert!(etag.ends_with("-3\""), "expected the ETag of an upload with three parts, got {etag}");
    }

    assert_eq!(bucket.list_objects("contains(Key, '/bad/')", "Key").await.len(), 1);
    assert!(cluster.create_router().call(&["GET", &key]).await.unwrap() == Response::Bulk(value.into()));
    workload.finish_without_errors(&cluster).await;
}

#[tokio::test]
async fn the_newest_backup_is_found_past_the_first_page_of_a_listing() {
    let bucket = TestBucket::new().await;
    let cluster = bucket.start_cluster(&["--partitions=1"]).await;
    let status = cluster.get_status().await;
    let workload = Workload::start(&cluster, WAIT_TIMEOUT).await;

    // S3 returns at most 1,000 keys in a page.
    let filler_dir = tempfile::tempdir().unwrap();
    for number in 0..1001 {
        std::fs::write(filler_dir.path().join(format!("0-{number}")), "").unwrap();
    }
    let prefix_url = format!("s3://{}/some prefix/{}/0/00000/0/files/", bucket.name, status.cluster);
    run_aws(&["s3", "cp", "--recursive", "--quiet", filler_dir.path().to_str().unwrap(), &prefix_url]).await;

    terminate_instance(&cluster, &status.hosts[0]).await;
    cluster.wait_until_host_removed_and_settled(&status.hosts[0], 3).await;
    assert!(bucket.list_objects("contains(Key, '/0/00000/0/files/')", "Key").await.len() > 1001);
    workload.finish_without_errors(&cluster).await;
}

#[tokio::test]
async fn an_outage_stops_only_backups_and_rebuilds() {
    let bucket = TestBucket::new().await;
    let cluster = bucket.start_cluster(&["--partitions=4", "--backup-interval=1s"]).await;
    let killed_host = cluster.get_master("key").await;
    let workload = Workload::start(&cluster, WAIT_TIMEOUT).await;

    bucket.proxy.set_enabled(false);
    cluster.wait_for_problem(ProblemCode::HostBucketFailing).await;
    send_signal(killed_host.pid.unwrap(), Signal::KILL);
    cluster.wait_for_problem(ProblemCode::PartitionRestoring).await;
    workload.wait_for_progress().await;
    assert!(cluster.get_status().await.iter_partitions().all(|partition| partition.followers.len() < 2));

    bucket.proxy.set_enabled(true);
    cluster.wait_until_host_removed_and_settled(&killed_host, 3).await;
    wait_until("the status has no problems", async || cluster.get_status().await.problems.is_empty().then_some(()))
        .await;
    workload.finish(&cluster).await;
}

#[tokio::test]
async fn an_interrupted_restore_resumes() {
    let bucket = TestBucket::new().await;
    let cluster = bucket.start_cluster(&["--partitions=1", "--set=transfer-rate=4MiB"]).await;
    // Two manual backups flush two SST files. Scheduled backups would flush more, until a compaction replaced them all.
    for _ in 0..2 {
        cluster.write_random_values(6).await;
        cluster.run_cli("backup now").await;
    }
    let old_hosts = cluster.get_status().await.hosts;
    let workload = Workload::start(&cluster, WAIT_TIMEOUT).await;
    let master = cluster.get_master("key").await;
    let follower = old_hosts.iter().find(|host| host.id != master.id).unwrap();
    send_signal(follower.pid.unwrap(), Signal::KILL);

    let restoring_host = wait_for_new_host(&cluster, &old_hosts, |host| host.restored_bytes > 1 << 20).await;
    send_signal(restoring_host.pid.unwrap(), Signal::TERM);
    wait_for_new_host(&cluster, &old_hosts, |host| host.pid != restoring_host.pid).await;
    cluster.wait_until_host_removed_and_settled(follower, 3).await;

    // The restarted agent downloaded less than the backup's 12 MiB.
    assert!(wait_for_new_host(&cluster, &old_hosts, |_| true).await.restored_bytes < 11 << 20);
    workload.finish_without_errors(&cluster).await;
}

#[tokio::test]
async fn a_rebuild_finishes_while_more_is_written_than_the_log_keeps() {
    let bucket = TestBucket::new().await;
    let cluster = bucket.start_cluster(&["--partitions=1", "--set=transfer-rate=8MiB", "--log-size=4MiB"]).await;
    let workload = Workload::start(&cluster, WAIT_TIMEOUT).await;
    cluster.write_random_values(24).await;
    let old_hosts = cluster.get_status().await.hosts;
    let master = cluster.get_master("key").await;
    let follower = old_hosts.iter().find(|host| host.id != master.id).unwrap();
    send_signal(follower.pid.unwrap(), Signal::KILL);
    wait_for_new_host(&cluster, &old_hosts, |_| true).await;

    // Uploading and then downloading 24 MiB at 8 MiB/s makes the rebuild last at least six seconds.
    let mut written_mib = 0;
    wait_until("the rebuild finishes", async || {
        cluster.write_random_values(1).await;
        written_mib += 1;
        tokio::time::sleep(Duration::from_millis(400)).await;
        cluster.get_status().await.settled.then_some(())
    })
    .await;
    assert!(written_mib > 4, "{written_mib} MiB were written during the rebuild, expected more than --log-size=4MiB");
    workload.finish_without_errors(&cluster).await;
}

#[tokio::test]
async fn heartbeats_hold_a_hook_through_a_long_drain_and_a_change_of_controller() {
    let bucket = TestBucket::new().await;
    let mut production = ProductionCluster::new(&[&bucket.format_backups_flag()]).await;
    production.cluster.s3_url = Some(bucket.proxy.url.clone());
    for _ in 0..2 {
        production.add_controller(&[]);
    }
    production.cluster.start_dev().await;
    let hook_arguments = ["put-lifecycle-hook", "--lifecycle-hook-name=drystone-drain", "--heartbeat-timeout=30"];
    run_group_command(&production.cluster, &hook_arguments).await;
    let draining_host = production.cluster.get_master("key").await;
    let workload = Workload::start(&production.cluster, WAIT_TIMEOUT).await;

    // The S3 outage blocks the drain for longer than the hook's heartbeat timeout of 30 s.
    bucket.proxy.set_enabled(false);
    terminate_instance(&production.cluster, &draining_host).await;
    production.cluster.wait_for_problem(ProblemCode::PartitionRestoring).await;
    production.take_leader().await.send_signal(Signal::KILL);
    tokio::time::sleep(Duration::from_secs(42)).await;
    let status = production.cluster.get_status().await;
    assert_eq!(
        status.get_host_load(&draining_host.id),
        (0, 8),
        "the draining host must keep its replicas but no masters"
    );

    bucket.proxy.set_enabled(true);
    production.cluster.wait_until_host_removed_and_settled(&draining_host, 3).await;
    workload.finish_without_errors(&production.cluster).await;
}

#[tokio::test]
async fn a_batch_version_and_a_lost_cluster_are_restored_from_s3() {
    let bucket = TestBucket::new().await;
    let mut old_cluster = bucket.start_cluster(&["--partitions=2"]).await;
    std::fs::write(old_cluster.get_path("rows.csv"), "k,v\na,1\nb,2\n").unwrap();
    let version_url = format!("s3://{}/scores/v1", bucket.name);
    old_cluster.run_cli(&format!("batch build rows.csv --key k --value v --partitions 3 --output {version_url}")).await;
    old_cluster.run_cli(&format!("batch load scores {version_url}")).await;
    old_cluster.run_cli("import default rows.csv --key v --value k").await;
    old_cluster.run_cli("backup now").await;
    old_cluster.stop_dev(Signal::KILL).await;

    let new_cluster = bucket.start_cluster(&["--partitions=2"]).await;
    let from_flag = bucket.format_backups_flag().replace("--backups", "--from");
    for table in ["default", "scores"] {
        let arguments = ["backup", "restore", &from_flag, "--table", table, "--yes"];
        run_and_assert_success(&mut new_cluster.build_cli_command(&arguments)).await;
    }
    assert_eq!(new_cluster.call_command("default", "MGET 1 2").await, "a b");
    assert_eq!(new_cluster.call_command("scores", "MGET a b").await, "1 2");
    assert_eq!(new_cluster.run_cli("backup verify").await.matches(" valid").count(), 2);
}
