//! Tests of recovery from restarts, hangs and corrupt files, and of the backups that rebuilds use.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use drystone_client::Response;
use drystone_localstack_tests::process::{Signal, run_and_assert_success, send_signal};
use drystone_localstack_tests::{Cluster, WAIT_TIMEOUT, Workload, wait_until};
use drystone_protocol::admin::{HostStatus, ProblemCode};

/// Returns every file under `dir` whose path contains `substring`, sorted by path.
fn find_files(dir: &Path, substring: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut files: Vec<_> =
        paths.flat_map(|path| if path.is_dir() { find_files(&path, substring) } else { vec![path] }).collect();
    files.retain(|path| path.to_string_lossy().contains(substring));
    files.sort();
    files
}

fn flip_bit(path: &Path, byte_offset: usize) {
    let mut bytes = fs::read(path).unwrap();
    bytes[byte_offset] ^= 1;
    fs::write(path, bytes).unwrap();
}

fn read_agent_log(cluster: &Cluster, host: &HostStatus) -> String {
    fs::read_to_string(cluster.get_host_dir(host).join("agent.log")).unwrap()
}

/// Terminates `host` through the Auto Scaling API, and waits until the cluster has settled with its replacement.
async fn replace_instance(cluster: &Cluster, host: &HostStatus) {
    let mut command = cluster.build_autoscaling_command(&["terminate-instance-in-auto-scaling-group"]);
    command.args(["--instance-id", &host.id.0, "--no-should-decrement-desired-capacity"]);
    run_and_assert_success(&mut command).await;
    cluster.wait_until_host_removed_and_settled(host, 3).await;
}

#[tokio::test]
async fn an_agent_sent_sigterm_transfers_its_masters_and_restarts_with_its_data() {
    let cluster = Cluster::start(&[]).await;
    let stopped_host = cluster.get_master("key").await;
    let workload = Workload::start(&cluster, WAIT_TIMEOUT).await;

    send_signal(stopped_host.pid.unwrap(), Signal::TERM);
    wait_until("the agent restarts", async || {
        let status = cluster.get_status().await;
        status.iter_live_hosts().find(|host| host.id == stopped_host.id && host.pid != stopped_host.pid).cloned()
    })
    .await;
    assert!(cluster.wait_until_settled(3).await.hosts.iter().all(|host| host.restored_bytes == 0));
    workload.finish_without_errors(&cluster).await;
}

#[tokio::test]
async fn a_hung_host_is_marked_unhealthy_and_replaced_after_the_delay() {
    let cluster = Cluster::start(&["--set=rebalance-delay=2s"]).await;
    let hung_host = cluster.get_master("key").await;
    let workload = Workload::start(&cluster, Duration::from_millis(500)).await;

    send_signal(hung_host.pid.unwrap(), Signal::STOP);
    cluster.assert_cli_fails("verify", "partitions failed").await;
    cluster.wait_until_host_removed_and_settled(&hung_host, 3).await;
    assert!(cluster.get_events().await.contains("marking it unhealthy"));
    workload.finish(&cluster).await;
}

#[tokio::test]
async fn the_log_stays_bounded_and_a_host_that_needs_trimmed_entries_is_rebuilt() {
    let mut cluster = Cluster::start(&["--log-size=4MiB", "--memory=8MiB", "--partitions=4"]).await;
    let frozen_host = cluster.get_master("key").await;
    let workload = Workload::start(&cluster, Duration::from_millis(500)).await;
    let live_host = cluster.get_status().await.hosts.into_iter().find(|host| host.id != frozen_host.id).unwrap();

    send_signal(frozen_host.pid.unwrap(), Signal::STOP);
    wait_until("the frozen host is removed from every partition", async || {
        let status = cluster.get_status().await;
        let is_removed = status
            .iter_partitions()
            .all(|partition| partition.master.as_ref() != Some(&frozen_host.id) && partition.followers.len() == 1);
        is_removed.then_some(())
    })
    .await;
    let problem = cluster.wait_for_problem(ProblemCode::HostSilent).await;
    assert!(problem.message.contains(&*frozen_host.id.0), "{problem:?}");

    let (key, value) = cluster.write_random_values(48).await;
    let get_log_bytes = || {
        let log_files = find_files(&cluster.get_host_dir(&live_host).join("log"), "");
        log_files.iter().filter_map(|path| path.metadata().ok()).map(|metadata| metadata.len()).sum::<u64>()
    };
    wait_until("the log is trimmed to 4 MiB", async || (get_log_bytes() <= 4 << 20).then_some(())).await;

    send_signal(frozen_host.pid.unwrap(), Signal::CONT);
    let status = cluster.wait_until_settled(3).await;
    assert!(status.hosts.iter().any(|host| host.id == frozen_host.id && host.restored_bytes > 0));
    let history = workload.finish(&cluster).await;

    // The log is trimmed and a restart empties the caches, so these reads come from RocksDB's files.
    cluster.stop_dev(Signal::KILL).await;
    cluster.start_dev().await;
    assert!(cluster.create_router().call(&["GET", &key]).await.unwrap() == Response::Bulk(value.into()));
    history.verify_writes(&cluster).await;
}

#[tokio::test]
async fn corrupt_files_are_quarantined_and_their_replicas_rebuilt() {
    let mut cluster = Cluster::start(&["--partitions=4"]).await;
    let history = Workload::start(&cluster, WAIT_TIMEOUT).await.finish(&cluster).await;
    let hosts = cluster.get_status().await.hosts;
    for (host, path_substring, byte_offset) in [(&hosts[0], "/log/", 100), (&hosts[1], "/MANIFEST-", 10)] {
        assert!(cluster.stop_dev(Signal::TERM).await);
        flip_bit(&find_files(&cluster.get_host_dir(host), path_substring)[0], byte_offset);
        cluster.start_dev().await;
        assert!(read_agent_log(&cluster, host).contains("/damaged/"));
        history.verify_writes(&cluster).await;
    }

    let check_deleted = async || find_files(&cluster.get_dir(), "/damaged/").is_empty().then_some(());
    wait_until("the quarantined files are deleted", check_deleted).await;
}

#[tokio::test]
async fn backups_are_scheduled_and_incremental_and_a_corrupt_file_is_uploaded_again() {
    let cluster = Cluster::start(&["--partitions=1", "--backup-interval=400ms"]).await;
    let backup_dir = cluster.get_dir().join("backups");
    let find_large_sst_files = || {
        let sst_files = find_files(&backup_dir, ".sst");
        sst_files.into_iter().filter(|path| path.metadata().unwrap().len() > 60_000).collect::<Vec<_>>()
    };
    let large_value: Vec<u8> = (0..1 << 16).map(|_| fastrand::u8(..)).collect();
    for (key, value) in [("large", &large_value[..]), ("small", b"1")] {
        wait_until("a backup exists", async || find_files(&backup_dir, ".json").pop()).await;
        let previous_count = find_files(&backup_dir, ".json").len();
        cluster.create_router().call(&[b"SET", key.as_bytes(), value]).await.unwrap();
        let check_new_backup = async || (find_files(&backup_dir, ".json").len() > previous_count).then_some(());
        wait_until("a new backup exists", check_new_backup).await;
    }
    assert_eq!(find_large_sst_files().len(), 1, "the second backup must reuse the first backup's SST file");

    flip_bit(&find_large_sst_files()[0], 1000);
    replace_instance(&cluster, &cluster.get_master("large").await).await;
    assert_eq!(find_large_sst_files().len(), 2);
    assert_eq!(find_files(&backup_dir, "/bad/").len(), 1);
    assert!(cluster.run_cli("verify").await.contains("on 2 keys"));
}

#[tokio::test]
async fn corruption_on_a_master_is_neither_served_nor_replicated() {
    let cluster = Cluster::start(&["--partitions=1", "--memory=4MiB"]).await;
    let master = cluster.get_master("any").await;
    let (key, value) = cluster.write_random_values(3).await;
    let sst_file = wait_until("the master has flushed an SST file of over 512 KiB", async || {
        let sst_files = find_files(&cluster.get_host_dir(&master).join("replicas"), ".sst");
        sst_files.into_iter().find(|path| path.metadata().is_ok_and(|metadata| metadata.len() > 1 << 19))
    })
    .await;
    // Overwrites 64 bytes without truncating or replacing the file, as a failing disk would.
    fs::File::options().write(true).open(sst_file).unwrap().write_all_at(&[0; 64], 100_000).unwrap();

    let follower = cluster.get_status().await.hosts.into_iter().find(|host| host.id != master.id).unwrap();
    replace_instance(&cluster, &follower).await;
    assert!(read_agent_log(&cluster, &master).contains("/damaged/"));
    assert!(cluster.run_cli("verify").await.contains("on 48 keys"));
    assert!(cluster.create_router().call(&["GET", &key]).await.unwrap() == Response::Bulk(value.into()));
}
