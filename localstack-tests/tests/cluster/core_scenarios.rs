//! Tests of the core scenarios: starting a cluster, resizing it, and surviving killed or frozen hosts.

use std::collections::BTreeSet;
use std::time::Duration;

use drystone_client::{Connection, Response};
use drystone_localstack_tests::process::{
    Signal, build_drystone_command, build_isolated_command, run_and_assert_success, send_signal,
};
use drystone_localstack_tests::{Cluster, WAIT_TIMEOUT, Workload, wait_until};
use drystone_protocol::admin::{ProblemCode, Status};

/// Asserts that masters and replicas are spread evenly over the hosts, and that each partition spans three zones.
fn assert_balanced(status: &Status) {
    let partition_count = status.iter_partitions().count();
    let host_count = status.hosts.len();
    let expected_master_counts = partition_count / host_count..=partition_count.div_ceil(host_count);
    for host in &status.hosts {
        let (master_count, replica_count) = status.get_host_load(&host.id);
        assert!(expected_master_counts.contains(&master_count), "{status:#?}");
        assert_eq!(replica_count, 3 * partition_count / host_count, "{status:#?}");
    }

    for partition in status.iter_partitions() {
        let replica_hosts = status
            .hosts
            .iter()
            .filter(|host| partition.master.iter().chain(&partition.followers).any(|id| *id == host.id));
        let zones: BTreeSet<_> = replica_hosts.map(|host| &host.zone).collect();
        assert_eq!(zones.len(), 3, "{partition:?}");
    }
}

#[tokio::test]
async fn dev_starts_three_hosts_in_three_zones_that_redis_cli_can_use() {
    let mut cluster = Cluster::start(&[]).await;
    let status: serde_json::Value = serde_json::from_str(&cluster.run_cli("status --json").await).unwrap();
    assert_eq!(status["maintenance"], false);
    assert_eq!(status["hosts"][2]["state"], "live");
    assert_eq!(status["tables"][0]["partitions"][15]["followers"].as_array().unwrap().len(), 2);
    assert_balanced(&cluster.get_status().await);
    assert!(cluster.run_cli("status").await.contains("is settled"));

    let url = format!("redis://{}", cluster.redis_address);
    let run_redis_cli = async |arguments: &[&str]| {
        run_and_assert_success(build_isolated_command("redis-cli").args(["-c", "-u", &url]).args(arguments)).await
    };
    for key in ["a", "b", "c", "d", "e", "f"] {
        assert_eq!(run_redis_cli(&["set", key, key]).await, "OK\n");
        assert_eq!(run_redis_cli(&["get", key]).await.trim(), key);
    }
    assert!(cluster.run_cli("verify").await.contains("16 partitions agree, on 6 keys"));
    assert!(cluster.stop_dev(Signal::INT).await);
}

#[tokio::test]
async fn a_killed_host_is_replaced_from_backups_and_no_write_is_lost() {
    let cluster = Cluster::start(&[]).await;
    let initial_status = cluster.get_status().await;
    let workload = Workload::start(&cluster, WAIT_TIMEOUT).await;
    let killed_host = &initial_status.hosts[0];
    send_signal(killed_host.pid.unwrap(), Signal::KILL);
    workload.wait_for_progress().await;

    let final_status = cluster.wait_until_host_removed_and_settled(killed_host, 3).await;
    let replacement = final_status
        .hosts
        .iter()
        .find(|host| initial_status.hosts.iter().all(|old_host| old_host.id != host.id))
        .unwrap();
    assert!(replacement.zone == killed_host.zone && replacement.restored_bytes > 0, "{replacement:?}");
    let expected_event = format!("{} has registered: completing its launch hook", replacement.id);
    assert!(cluster.get_events().await.contains(&expected_event));
    assert_balanced(&final_status);
    workload.finish(&cluster).await;
}

#[tokio::test]
async fn the_cluster_resizes_with_its_group_and_no_request_fails() {
    for flags in [
        ["--loops=1", "--durability=sync"],
        ["--loops=2", "--durability=semi-sync"],
        ["--loops=1", "--durability=async"],
    ] {
        let cluster = Cluster::start(&flags).await;
        let workload = Workload::start(&cluster, WAIT_TIMEOUT).await;

        let arguments = ["set-desired-capacity", "--auto-scaling-group-name=drystone-dev", "--desired-capacity=6"];
        run_and_assert_success(&mut cluster.build_autoscaling_command(&arguments)).await;
        assert_balanced(&cluster.wait_until_settled(6).await);
        workload.wait_for_progress().await;

        cluster.run_cli("scale 3").await;
        assert_balanced(&cluster.wait_until_settled(3).await);
        workload.finish_without_errors(&cluster).await;
    }
}

#[tokio::test]
async fn acknowledged_writes_survive_killing_every_process_at_once() {
    let mut cluster = Cluster::start(&["--loops=2"]).await;
    let get_host_ids = |status: Status| status.hosts.into_iter().map(|host| host.id).collect::<Vec<_>>();
    let initial_host_ids = get_host_ids(cluster.get_status().await);
    let workload = Workload::start(&cluster, WAIT_TIMEOUT).await;

    cluster.stop_dev(Signal::KILL).await;
    let history = workload.stop().await;
    cluster.start_dev().await;
    assert_eq!(get_host_ids(cluster.get_status().await), initial_host_ids);
    history.verify_writes(&cluster).await;
}

#[tokio::test]
async fn agents_killed_well_before_dev_keep_their_disks_until_the_data_is_safe() {
    let mut cluster = Cluster::start(&[]).await;
    let workload = Workload::start(&cluster, Duration::from_secs(1)).await;
    for host in cluster.get_status().await.hosts {
        send_signal(host.pid.unwrap(), Signal::KILL);
    }
    let status = wait_until("three replacement hosts are live", async || {
        let status = cluster.get_status().await;
        let is_replaced = status.iter_live_hosts().count() == 3 && status.hosts.len() == 6;
        is_replaced.then_some(status)
    })
    .await;
    assert!(status.find_problem(ProblemCode::PartitionWaitingForVoters).is_some(), "{status:#?}");

    cluster.stop_dev(Signal::KILL).await;
    let history = workload.stop().await;
    cluster.start_dev().await;
    history.verify_writes(&cluster).await;
}

#[tokio::test]
async fn a_frozen_master_is_replaced_and_serves_nothing_stale_when_it_resumes() {
    let cluster = Cluster::start(&[]).await;
    let workload = Workload::start(&cluster, Duration::from_millis(500)).await;
    let old_master = cluster.get_master("key").await;
    let mut old_connection = Connection::open(&old_master.address).await.unwrap();
    assert_eq!(old_connection.call(&["SET", "key", "old"]).await.unwrap().as_str(), Some("OK"));

    send_signal(old_master.pid.unwrap(), Signal::STOP);
    let find_new_master = async || Some(cluster.get_master("key").await).filter(|master| master.id != old_master.id);
    let new_master = wait_until("the partition has a new master", find_new_master).await;
    let write_result = Connection::open(&new_master.address).await.unwrap().call(&["SET", "key", "new"]).await;
    assert_eq!(write_result.unwrap().as_str(), Some("OK"));
    workload.wait_for_progress().await;

    // These requests are already in the old master's socket buffer when it receives SIGCONT.
    old_connection.send(&["GET", "key"]).await.unwrap();
    old_connection.send(&["SET", "key", "stale", "XX", "GET"]).await.unwrap();
    old_connection.flush().await.unwrap();
    send_signal(old_master.pid.unwrap(), Signal::CONT);
    for _ in 0..2 {
        match old_connection.receive().await.unwrap() {
            Response::Error(error) => assert!(error.starts_with("MOVED"), "{error}"),
            reply => assert_eq!(reply.as_str(), Some("new")),
        }
    }

    assert!(cluster.wait_until_settled(3).await.hosts.iter().all(|host| host.restored_bytes == 0));
    workload.finish(&cluster).await;
}

#[tokio::test]
async fn losing_two_hosts_in_sequence_loses_no_write() {
    // After five seconds the first replacement has caught up. Until then, the third host holds the only complete copy.
    for should_wait_for_rebuild in [true, false] {
        let cluster = Cluster::start(&[]).await;
        let hosts = cluster.get_status().await.hosts;
        let workload = Workload::start(&cluster, WAIT_TIMEOUT).await;

        send_signal(hosts[0].pid.unwrap(), Signal::KILL);
        if should_wait_for_rebuild {
            tokio::time::sleep(Duration::from_secs(5)).await;
        }
        let expected_event = format!("{} holds no required replicas", hosts[0].id);
        wait_until("the first host is no longer a voter", async || {
            let events = cluster.create_admin_client().get_events().await.unwrap();
            events.iter().any(|event| event.message.contains(&expected_event)).then_some(())
        })
        .await;

        send_signal(hosts[1].pid.unwrap(), Signal::KILL);
        cluster.wait_until_host_removed_and_settled(&hosts[1], 3).await;
        workload.finish(&cluster).await;
    }
}

#[tokio::test]
async fn a_drill_of_every_kind_of_fault_finds_clients_histories_linearizable() {
    let output = run_and_assert_success(build_drystone_command().args(["drill", "--faults=12", "--json"])).await;
    let report: serde_json::Value = serde_json::from_str(&output).unwrap();
    assert_eq!(report["stalls_ms"].as_object().unwrap().len(), 12);
    assert_eq!(report["violations"], serde_json::json!([]));
    assert!(report["requests"].as_u64().unwrap() > 1000);
}
