//! Tests of the operator's commands on a running cluster: settings, tables, drains, deploys, plans and recovery.

use std::collections::BTreeSet;
use std::fs;
use std::time::SystemTime;

use drystone_client::AdminError;
use drystone_client::{Connection, Response};
use drystone_localstack_tests::process::{
    Signal, assert_fails, build_drystone_command, run_and_assert_success, send_signal,
};
use drystone_localstack_tests::{Cluster, WAIT_TIMEOUT, Workload, wait_until};
use drystone_protocol::admin::{ErrorCode, ProblemCode, Status};
use drystone_protocol::operations::RecoverRequest;
use serde_json::{Value, json};

/// Sends `command` to the master of the first partition of `table_name`.
async fn call_first_master(cluster: &Cluster, table_name: &str, command: &[&str]) -> Response {
    let status = cluster.get_status().await;
    let table = status.tables.iter().find(|table| table.name == table_name).unwrap();
    let master = status.hosts.iter().find(|host| Some(&host.id) == table.partitions[0].master.as_ref()).unwrap();

    let mut connection = Connection::open(&master.address).await.unwrap();
    assert_eq!(connection.call(&["AUTH", table_name, "any"]).await.unwrap().as_str(), Some("OK"));
    connection.call(command).await.unwrap()
}

/// Waits until the group has `expected_count` suspended Auto Scaling processes.
async fn wait_for_suspended_processes(cluster: &Cluster, expected_count: usize) {
    let arguments = ["describe-auto-scaling-groups", "--query=length(AutoScalingGroups[0].SuspendedProcesses)"];
    wait_until(&format!("the group has {expected_count} suspended processes"), async || {
        let output = run_and_assert_success(&mut cluster.build_autoscaling_command(&arguments)).await;
        (output.trim().parse::<usize>() == Ok(expected_count)).then_some(())
    })
    .await;
}

#[tokio::test]
async fn settings_are_validated_and_persist_across_a_restart() {
    let mut cluster = Cluster::start(&["--partitions=1", "--set=moves-per-host=2"]).await;
    cluster.assert_cli_fails("config set rebalance-delay soon", "expected a duration such as").await;
    cluster.assert_cli_fails("config set moves-per-host 0", "from 1 to 1000").await;
    cluster.assert_cli_fails("config set rebalance_delay 1m", "choose from rebalance-delay").await;
    cluster.run_cli("config set moves-per-host 9").await;
    cluster.run_cli("maintenance on").await;
    wait_for_suspended_processes(&cluster, 2).await;

    cluster.stop_dev(Signal::KILL).await;
    cluster.start_dev().await;
    assert!(cluster.get_status().await.maintenance);
    assert_eq!(cluster.run_cli("config get moves-per-host").await, "9\n");

    assert_eq!(cluster.run_cli("config set moves-per-host default").await, "moves-per-host is 2\n");
    cluster.run_cli("maintenance off").await;
    wait_for_suspended_processes(&cluster, 0).await;
}

#[tokio::test]
async fn tables_are_isolated_and_can_be_altered_while_serving() {
    let cluster = Cluster::start(&["--partitions=4"]).await;
    let workload = Workload::start(&cluster, WAIT_TIMEOUT).await;
    cluster.run_cli("table create users --partitions=1 --replicas=1 --option=compression=zstd").await;
    cluster.assert_cli_fails("table create users", "already").await;
    cluster.assert_cli_fails("table create a/b", "is not a table name").await;
    cluster.assert_cli_fails("table create huge --partitions=16000", "at most 2048 replicas").await;
    cluster.assert_cli_fails("table alter users --replicas=4", "from 1 to 3 replicas").await;
    cluster.assert_cli_fails("table alter users --option=disable_wal=1", "is not an option").await;
    cluster.assert_cli_fails("deploy -- true", "pass --stall-small-tables").await;
    cluster.run_cli("deploy --stall-small-tables -- true").await;
    call_first_master(&cluster, "users", &["SET", "key", "value"]).await;
    assert_eq!(cluster.create_router().call(&["GET", "key"]).await.unwrap(), Response::Null);

    cluster.run_cli("table alter users --replicas=3 --durability=async").await;
    let master_id = cluster.wait_until_settled(3).await.tables[1].partitions[0].master.clone();
    let old_master =
        cluster.get_status().await.hosts.into_iter().find(|host| Some(&host.id) == master_id.as_ref()).unwrap();
    cluster.run_cli(&format!("host replace {}", old_master.id)).await;
    let host = cluster.wait_until_host_removed_and_settled(&old_master, 3).await.hosts.remove(0);
    assert_eq!(call_first_master(&cluster, "users", &["GET", "key"]).await.as_str(), Some("value"));
    let table_list = cluster.run_cli("table list").await;
    let cells: Vec<&str> = table_list.split_whitespace().collect();
    assert!(cells.ends_with(&["users", "replicated", "async", "3", "1", "1", "compression=zstd"]));

    let list_replica_dirs = || {
        let entries = fs::read_dir(cluster.get_host_dir(&host).join("replicas")).unwrap();
        entries.flatten().map(|entry| entry.path()).collect::<Vec<_>>()
    };
    let has_zstd_option =
        |file: fs::DirEntry| fs::read_to_string(file.path()).is_ok_and(|text| text.contains(" compression=kZSTD"));
    wait_until("a RocksDB options file has compression=kZSTD", async || {
        list_replica_dirs().iter().flat_map(fs::read_dir).flatten().flatten().any(has_zstd_option).then_some(())
    })
    .await;

    cluster.assert_cli_fails("table drop users", "pass --yes").await;
    cluster.run_cli("table drop users --yes").await;
    wait_until("the dropped table's replica is deleted", async || (list_replica_dirs().len() == 4).then_some(())).await;
    cluster.run_cli("table create users --partitions=1").await;
    assert_eq!(call_first_master(&cluster, "users", &["GET", "key"]).await, Response::Null);
    workload.finish_without_errors(&cluster).await;
}

#[tokio::test]
async fn only_one_of_three_concurrent_can_stop_requests_succeeds() {
    let cluster = Cluster::start(&["--partitions=4"]).await;
    let hosts = cluster.get_status().await.hosts;
    let request_stop = async |host_index: usize| {
        let mut command = cluster.build_cli_command(&["host", "can-stop", &hosts[host_index].id.0]);
        command.output().await.unwrap().status.success()
    };
    let results = tokio::join!(request_stop(0), request_stop(1), request_stop(2));
    assert_eq!(<[bool; 3]>::from(results).into_iter().filter(|is_granted| *is_granted).count(), 1);

    cluster.assert_cli_fails("host drain i-0", "there is no host i-0").await;
    cluster.run_cli(&format!("host drain {}", hosts[0].id)).await;
    assert_eq!(cluster.wait_until_settled(2).await.get_host_load(&hosts[0].id), (0, 4));
}

#[tokio::test]
async fn a_deploy_proceeds_zone_by_zone_halts_on_a_failure_and_resumes() {
    let cluster = Cluster::start(&["--hosts=6"]).await;
    let initial_status = cluster.get_status().await;
    let workload = Workload::start(&cluster, WAIT_TIMEOUT).await;
    let shard_map_file = cluster.get_dir().join("map.json");
    let deployed_zones_file = cluster.get_dir().join("record");
    let _watcher_process =
        cluster.build_cli_command(&["shard-map", "--watch", "--output"]).arg(&shard_map_file).spawn().unwrap();

    // The script waits until its host has left the shard map. It then fails if the host's zone is `$BROKEN`, and
    // otherwise appends the zone to `$RECORD` and stops the agent.
    let script = r#"until [ -s "$MAP" ] && ! grep -q "$DRYSTONE_HOST_ADDRESS:" "$MAP"; do sleep 0.05; done
        [ "$DRYSTONE_HOST_ZONE" != "$BROKEN" ] && echo "$DRYSTONE_HOST_ZONE" >> "$RECORD" && kill "$DRYSTONE_HOST_PID""#;
    let build_deploy_command = |flags: &[&str], failing_zone: &str| {
        let mut command = cluster.build_cli_command(&[&["deploy"], flags, &["--", "sh", "-c", script]].concat());
        command.env("MAP", &shard_map_file).env("RECORD", &deployed_zones_file).env("BROKEN", failing_zone);
        command
    };
    assert_fails(&mut build_deploy_command(&[], "us-east-1b"), "the command failed on").await;
    assert_fails(&mut build_deploy_command(&[], ""), "pass --resume").await;
    run_and_assert_success(&mut build_deploy_command(&["--resume"], "")).await;
    let deployed_zones = fs::read_to_string(deployed_zones_file).unwrap();
    assert_eq!(deployed_zones.replace("us-east-1", "").replace('\n', ""), "aabbcc");

    let final_status = cluster.wait_until_settled(6).await;
    assert!(final_status.deploy.is_none());
    for (host, initial_host) in final_status.hosts.iter().zip(&initial_status.hosts) {
        assert_eq!(host.id, initial_host.id);
        assert_ne!(host.pid, initial_host.pid);
    }
    assert!(final_status.hosts.iter().all(|host| host.restored_bytes == 0));
    workload.finish_without_errors(&cluster).await;
}

#[tokio::test]
async fn a_deploy_finishes_after_a_table_is_created_while_a_zone_is_paused() {
    let cluster = Cluster::start(&["--partitions=1"]).await;
    cluster.assert_cli_fails("deploy -- false", "the command failed on").await;
    cluster.run_cli("table create meanwhile --partitions 1").await;
    cluster.run_cli("deploy --resume --timeout 60s -- true").await;
    assert!(cluster.wait_until_settled(3).await.iter_partitions().all(|partition| partition.followers.len() == 2));
}

#[tokio::test]
async fn the_shard_map_is_in_rocksplicators_format() {
    let cluster = Cluster::start(&["--partitions=2", "--hosts=2"]).await;
    let status = cluster.get_status().await;
    let mut expected_table = json!({"num_shards": 2});
    for host in &status.hosts {
        let get_role = |partition_index: usize| {
            let is_master = status.tables[0].partitions[partition_index].master.as_ref() == Some(&host.id);
            if is_master { "M" } else { "S" }
        };
        expected_table[format!("{}:{1}_{1}", host.address, host.zone)] =
            json!([format!("00000:{}", get_role(0)), format!("00001:{}", get_role(1))]);
    }

    let shard_map: Value = serde_json::from_str(&cluster.run_cli("shard-map").await).unwrap();
    assert_eq!(shard_map, json!({"default": expected_table}));
}

#[tokio::test]
async fn a_plan_predicts_the_layout_after_scaling() {
    let cluster = Cluster::start(&["--hosts=6"]).await;
    let get_layout = |status: &Status| {
        status
            .iter_partitions()
            .map(|partition| (partition.master.clone(), partition.iter_hosts().cloned().collect::<BTreeSet<_>>()))
            .collect::<Vec<_>>()
    };
    let get_replica_hosts =
        |status: &Status| get_layout(status).into_iter().map(|(_, hosts)| hosts).collect::<Vec<_>>();

    assert!(cluster.run_cli("plan --hosts=9").await.contains("15 replicas would be built"));
    cluster.assert_cli_fails("plan --hosts=2", "from 3 to").await;
    let planned_status: Status = serde_json::from_str(&cluster.run_cli("plan --hosts=4 --json").await).unwrap();
    cluster.run_cli("scale 4").await;
    assert_eq!(get_replica_hosts(&cluster.wait_until_settled(4).await), get_replica_hosts(&planned_status));

    // The input file has a byte order mark and CRLF line endings.
    let status_file = cluster.get_dir().join("status.json");
    let status_json = cluster.run_cli("status --json").await.replace('\n', "\r\n");
    fs::write(&status_file, format!("\u{feff}{status_json}")).unwrap();
    let output = run_and_assert_success(build_drystone_command().args(["plan", "--json"]).arg(&status_file)).await;
    let planned_status: Status = serde_json::from_str(&output).unwrap();
    assert_eq!(
        get_layout(&planned_status),
        get_layout(&cluster.get_status().await),
        "a settled layout must be a fixed point"
    );
}

#[tokio::test]
async fn a_plan_needs_no_cluster_and_reports_errors_in_its_input_file() {
    let status_file = tempfile::NamedTempFile::new().unwrap();
    let prepare_plan_command = |host_ids: &[&str], followers: Value| {
        let hosts: Vec<Value> = host_ids.iter().map(|id| json!({"id": id, "zone": id})).collect();
        let table =
            json!({"name": "t", "replicas": 2, "partitions": [{"id": 0, "master": null, "followers": followers}]});
        fs::write(&status_file, json!({"hosts": hosts, "tables": [table]}).to_string()).unwrap();

        let mut command = build_drystone_command();
        command.arg("plan").arg(status_file.path());
        command
    };

    let output = run_and_assert_success(&mut prepare_plan_command(&["a", "b"], json!(["a", "gone"]))).await;
    assert!(output.contains("1 replicas would be built"));
    assert_fails(&mut prepare_plan_command(&["a", "a"], json!([])), "host a is listed twice").await;
    assert_fails(&mut prepare_plan_command(&["a"], json!([])), "only 1 hosts").await;
    assert_fails(&mut prepare_plan_command(&["a", "b"], json!(["a", "a"])), "names a host twice").await;
    assert_fails(&mut prepare_plan_command(&["a", "b"], json!("a")), "at line 1 column").await;
}

#[tokio::test]
async fn recovery_restarts_from_the_last_replica_or_from_a_backup_and_only_when_confirmed() {
    for should_kill_all in [false, true] {
        let mut cluster = Cluster::start(&["--partitions=1", "--backup-interval=1s"]).await;
        assert!(cluster.run_cli("recover").await.contains("No partition is waiting"));
        cluster.assert_cli_fails("recover default/0 --yes", "is not a partition that is waiting").await;

        cluster.write_random_values(1).await;
        cluster.create_router().call(&["SET", "key", "kept"]).await.unwrap();
        cluster.run_cli("verify").await;
        let master = cluster.get_master("key").await;
        let write_time = SystemTime::now();
        cluster.create_router().call(&["SET", "later", "perhaps"]).await.unwrap();

        let cluster_id = cluster.get_status().await.cluster;
        let manifest_dir = cluster.get_dir().join(format!("backups/{cluster_id}/0/00000/0/manifests"));
        let count_new_manifests = || {
            let entries = fs::read_dir(&manifest_dir).into_iter().flatten().flatten();
            entries
                .filter(|entry| entry.metadata().is_ok_and(|metadata| metadata.modified().unwrap() > write_time))
                .count()
        };
        wait_until("three manifests are newer than the write", async || {
            cluster.create_router().call(&["INCR", "ticks"]).await.unwrap();
            (count_new_manifests() > 2).then_some(())
        })
        .await;

        // The sort puts the master first, so that it is always killed.
        let mut killed_hosts = cluster.get_status().await.hosts;
        killed_hosts.sort_by_key(|host| host.id != master.id);
        killed_hosts.truncate(if should_kill_all { 3 } else { 2 });
        for host in &killed_hosts {
            send_signal(host.pid.unwrap(), Signal::KILL);
        }
        cluster.wait_for_problem(ProblemCode::PartitionWaitingForVoters).await;

        let expected_source = if should_kill_all { "the newest backup" } else { "the replica on" };
        wait_until("`recover` shows the expected recovery point", async || {
            let output = cluster.build_cli_command(&["recover"]).output().await.unwrap();
            assert!(!output.status.success());
            let live_host_count = cluster.get_status().await.iter_live_hosts().count();
            let has_expected_source = String::from_utf8_lossy(&output.stdout).contains(expected_source);
            (live_host_count == 3 && has_expected_source).then_some(())
        })
        .await;
        cluster.run_cli("recover --yes").await;
        cluster.wait_until_host_removed_and_settled(&killed_hosts[0], 3).await;

        let history = Workload::start(&cluster, WAIT_TIMEOUT).await.finish(&cluster).await;
        cluster.stop_dev(Signal::KILL).await;
        cluster.start_dev().await;
        assert_eq!(cluster.create_router().call(&["GET", "key"]).await.unwrap().as_str(), Some("kept"));
        history.verify_writes(&cluster).await;
    }
}

#[tokio::test]
async fn old_voters_that_return_after_a_recovery_acknowledge_nothing() {
    let cluster = Cluster::start(&["--partitions=16", "--set=moves-per-host=1"]).await;
    // The partition of this key is among the last to be rebuilt.
    let key = "foo";
    cluster.create_router().call(&["SET", key, "old"]).await.unwrap();
    cluster.run_cli("verify").await;
    let master = cluster.get_master(key).await;
    let mut hosts = cluster.get_status().await.hosts;
    hosts.sort_by_key(|host| host.id != master.id);

    // All hosts are frozen together, so that no seal command is queued for the two that resume later.
    for host in &hosts {
        send_signal(host.pid.unwrap(), Signal::STOP);
    }
    cluster.wait_for_problem(ProblemCode::PartitionWaitingForVoters).await;
    send_signal(hosts[2].pid.unwrap(), Signal::CONT);
    let admin_client = cluster.create_admin_client();
    let preview_request = RecoverRequest { partitions: Vec::new(), confirm: Vec::new() };
    let recovery_points = wait_until("all 16 partitions have a recovery point", async || {
        admin_client.recover_partitions(&preview_request).await.ok().filter(|points| points.len() == 16)
    })
    .await;

    // Confirming a position later than the one that is available must fail.
    let mut unavailable_points = recovery_points[..1].to_vec();
    unavailable_points[0].last.index += 1;
    let invalid_request = RecoverRequest { confirm: unavailable_points, ..preview_request.clone() };
    let error = admin_client.recover_partitions(&invalid_request).await.unwrap_err();
    assert!(
        matches!(error.downcast_ref(), Some(AdminError::Rejected(error)) if error.code == ErrorCode::Conflict),
        "{error}"
    );

    admin_client.recover_partitions(&RecoverRequest { confirm: recovery_points, ..preview_request }).await.unwrap();
    for host in &hosts[..2] {
        send_signal(host.pid.unwrap(), Signal::CONT);
    }
    let check_all_live = async || (cluster.get_status().await.iter_live_hosts().count() == 3).then_some(());
    wait_until("all three hosts are live", check_all_live).await;

    let reply = Connection::open(&master.address).await.unwrap().call(&["SET", key, "new"]).await.unwrap();
    cluster.wait_until_settled(3).await;
    let expected_value = if reply.as_str() == Some("OK") { "new" } else { "old" };
    assert_eq!(cluster.create_router().call(&["GET", key]).await.unwrap().as_str(), Some(expected_value));
}
