//! Tests of the controller's state store, leader election and fault handling on a real ZooKeeper.

use std::time::Duration;

use drystone_controller::state::store::{ControllerAddresses, MAX_BATCH_WRITES, RecordWrite, Store};
use drystone_controller::state::zookeeper::{Ensemble, ZooKeeperStore};
use drystone_controller::state::{ClusterState, PartitionRecord, TargetPlacement, Update};
use drystone_localstack_tests::process::{Signal, assert_fails, send_signal};
use drystone_localstack_tests::{
    Cluster, ProductionCluster, WAIT_TIMEOUT, Workload, ZOOKEEPER_PASSWORD, ZooKeeper, wait_until,
};
use drystone_protocol::admin::{Confirmation, ProblemCode, Status};
use drystone_protocol::{HostId, Member, PartitionConfig, PartitionId, ReplicaId, Voter};
use zookeeper_client::{Acls, Client, CreateMode, Error};

/// Creates a store under the node `root`. Each `root` has a different password.
fn create_store(zookeeper: &ZooKeeper, root: &str) -> ZooKeeperStore {
    ZooKeeperStore::new(Ensemble {
        servers: zookeeper.address.clone(),
        root: root.to_owned(),
        password: format!("{ZOOKEEPER_PASSWORD}{root}"),
    })
}

fn build_empty_addresses() -> ControllerAddresses {
    ControllerAddresses { agent_address: String::new(), admin_address: String::new() }
}

fn build_write(key: &str, expected_version: Option<u64>, value: &str) -> RecordWrite {
    RecordWrite { key: key.to_owned(), expected_version, value: Some(value.to_owned()) }
}

/// Waits until an unconfirmed `rebuild-state` request reports `host_count` hosts.
async fn wait_for_rebuild_preview(cluster: &Cluster, host_count: usize) {
    wait_until("the rebuild-state preview includes every host", async || {
        let confirmation = Confirmation { confirmed: false, accept_loss: false };
        cluster
            .create_admin_client()
            .rebuild_state(confirmation)
            .await
            .ok()
            .filter(|preview| preview.hosts == host_count)
    })
    .await;
}

#[tokio::test]
async fn commits_are_atomic_and_a_deposed_leader_cannot_commit() {
    let zookeeper = ZooKeeper::start().await;
    let first_store = create_store(&zookeeper, "/d/one");
    let second_store = create_store(&zookeeper, "/d/one");
    let other_cluster_store = create_store(&zookeeper, "/d/two");
    let addresses = build_empty_addresses();

    // An administrator has already created the root node, with an ACL that allows everyone.
    let raw_client = Client::connect(&zookeeper.address).await.unwrap();
    raw_client.mkdir("/d/one", &CreateMode::Persistent.with_acls(Acls::anyone_all())).await.unwrap();
    first_store.acquire_leadership(&addresses).await.unwrap();
    first_store.commit(vec![build_write("a", None, "0")]).await.unwrap();
    assert!(first_store.commit(vec![build_write("b", None, "0"), build_write("a", Some(7), "1")]).await.is_err());
    assert!(other_cluster_store.acquire_leadership(&addresses).await.unwrap().records.is_empty());

    assert_eq!(raw_client.get_data("/d/one/records/a").await.err(), Some(Error::NoAuth));
    assert_eq!(raw_client.delete("/d/one/leader", None).await.err(), Some(Error::NoAuth));

    // The session of `first_store` is still open, so only the check of the leader's term rejects its writes.
    raw_client.auth("digest", format!("drystone:{ZOOKEEPER_PASSWORD}/d/one").as_bytes()).await.unwrap();
    raw_client.delete("/d/one/leader", None).await.unwrap();
    let records = second_store.acquire_leadership(&addresses).await.unwrap().records;
    assert_eq!(records, [("a".to_owned(), (0, "0".to_owned()))].into());
    assert!(first_store.commit(vec![build_write("a", Some(0), "stale")]).await.is_err());
    assert!(first_store.commit(Vec::new()).await.is_err());
    assert!(first_store.wait_for_leadership_loss().await.to_string().contains("leader node"));
    second_store.commit(vec![build_write("a", Some(0), "1")]).await.unwrap();
}

#[tokio::test]
async fn ten_thousand_of_the_largest_records_fit_the_default_packet_limit() {
    let zookeeper = ZooKeeper::start().await;
    let store = create_store(&zookeeper, "/large");
    let host_id = HostId::from("h".repeat(64));
    let member = Member { host: host_id.clone(), replica: ReplicaId(u64::MAX) };
    let voters = vec![Voter { member: member.clone(), domain: host_id.to_string() }; 8];
    let record = PartitionRecord {
        active_config: Some(PartitionConfig { master: member, voters, ..PartitionConfig::default() }),
        target: TargetPlacement { replicas: vec![host_id.clone(); 7], master: Some(host_id) },
        ..PartitionRecord::default()
    };
    let build_update = |number| Update::Partition(PartitionId { table: 0, number }, record.clone());
    let writes: Vec<RecordWrite> =
        (0..10_000).map(|number| ClusterState::default().build_write(&build_update(number))).collect();

    store.acquire_leadership(&build_empty_addresses()).await.unwrap();
    for batch in writes.chunks(MAX_BATCH_WRITES) {
        store.commit(batch.to_vec()).await.unwrap();
    }

    let records = store.acquire_leadership(&build_empty_addresses()).await.unwrap().records;
    let state = ClusterState::from_records(records).unwrap();
    assert_eq!(state.partitions.values().filter(|stored_record| **stored_record == record).count(), 10_000);
}

#[tokio::test]
async fn dev_keeps_its_state_in_zookeeper_and_a_settled_cluster_writes_nothing() {
    let zookeeper = ZooKeeper::start().await;
    let mut cluster = Cluster::start(&["--zookeeper", &zookeeper.address]).await;
    let workload = Workload::start(&cluster, WAIT_TIMEOUT).await;

    // The shard map is readable without a password.
    let raw_client = Client::connect(&zookeeper.address).await.unwrap();
    let node_path = format!("/drystone/{}/shard-map", raw_client.list_children("/drystone").await.unwrap()[0]);
    let expected_shard_map = cluster.create_admin_client().get_shard_map().await.unwrap();
    wait_until("the shard map is published in ZooKeeper", async || {
        let (data, _) = raw_client.get_data(&node_path).await.ok()?;
        serde_json::from_slice::<serde_json::Value>(&data).ok().filter(|shard_map| *shard_map == expected_shard_map)
    })
    .await;

    let settled_transaction = zookeeper.get_last_transaction().await.unwrap();
    tokio::time::sleep(Duration::from_secs(5)).await;
    assert_eq!(zookeeper.get_last_transaction().await.unwrap(), settled_transaction);

    cluster.stop_dev(Signal::KILL).await;
    let history = workload.stop().await;
    cluster.start_dev().await;
    assert!(!cluster.get_dir().join("controller").exists());
    history.verify_writes(&cluster).await;
}

#[tokio::test]
async fn a_move_and_a_failover_finish_after_the_leader_is_killed() {
    let mut production = ProductionCluster::start(&[], 3, &[]).await;
    let workload = Workload::start(&production.cluster, WAIT_TIMEOUT).await;
    let leader = production.take_leader().await;
    for standby in &production.controllers {
        assert_eq!(
            standby.get_leader().await.as_ref(),
            Some(&leader.admin_address),
            "a standby must report the leader"
        );
    }

    production.cluster.run_cli(&format!("scale 6 --admin {}", production.controllers[0].admin_address)).await;
    wait_until("six hosts are live", async || {
        (production.cluster.get_status().await.iter_live_hosts().count() == 6).then_some(())
    })
    .await;
    leader.send_signal(Signal::KILL);
    production.cluster.wait_until_settled(6).await;

    let killed_host = production.cluster.get_master("key").await;
    let leader = production.take_leader().await;
    send_signal(killed_host.pid.unwrap(), Signal::KILL);
    leader.send_signal(Signal::KILL);
    production.cluster.wait_until_host_removed_and_settled(&killed_host, 6).await;
    workload.finish(&production.cluster).await;
}

#[tokio::test]
async fn a_leader_frozen_past_its_session_changes_nothing_when_it_resumes() {
    let mut production = ProductionCluster::start(&[], 2, &[]).await;
    let workload = Workload::start(&production.cluster, WAIT_TIMEOUT).await;
    let killed_host = production.cluster.get_master("key").await;
    let old_leader = production.take_leader().await;
    let ProductionCluster { cluster, controllers, zookeeper } = &production;
    old_leader.send_signal(Signal::STOP);
    send_signal(killed_host.pid.unwrap(), Signal::KILL);
    let expected_status = cluster.wait_until_host_removed_and_settled(&killed_host, 3).await;

    let raw_client = Client::connector()
        .with_auth("digest", format!("drystone:{ZOOKEEPER_PASSWORD}").as_bytes())
        .connect(&zookeeper.address)
        .await
        .unwrap();
    let get_record_stat =
        async || raw_client.check_stat("/drystone/test/records/partition-0-0").await.unwrap().unwrap();
    let expected_stat = get_record_stat().await;

    old_leader.send_signal(Signal::CONT);
    wait_until("the old leader reports the new leader", async || {
        old_leader.get_leader().await.filter(|leader_address| *leader_address == controllers[0].admin_address)
    })
    .await;
    let get_epochs = |status: &Status| status.iter_partitions().map(|partition| partition.epoch).collect::<Vec<_>>();
    assert_eq!(get_epochs(&cluster.wait_until_settled(3).await), get_epochs(&expected_status));
    assert_eq!(get_record_stat().await, expected_stat);
    workload.finish(cluster).await;
}

#[tokio::test]
async fn clients_see_no_error_while_zookeeper_is_down_or_has_lost_its_data() {
    let mut production = ProductionCluster::start(&[], 2, &[]).await;
    let workload = Workload::start(&production.cluster, WAIT_TIMEOUT).await;
    let initial_status = production.cluster.get_status().await;
    production.cluster.assert_cli_fails("rebuild-state --yes", "nothing to rebuild").await;

    let wrong_password_file = production.cluster.get_dir().join("other-password");
    std::fs::write(&wrong_password_file, "not-the-same-password\r\n").unwrap();
    let mut command = production.build_controller_command();
    command.arg("--admin-listen=127.0.0.1:0").arg("--zookeeper-password-file").arg(wrong_password_file);
    assert_fails(&mut command, "the password is not").await;

    for should_delete_data in [false, true] {
        // ZooKeeper is frozen in the first iteration, and killed in the second.
        production.zookeeper.send_signal(if should_delete_data { Signal::KILL } else { Signal::STOP });
        // The sleep is longer than any session timeout.
        tokio::time::sleep(Duration::from_secs(8)).await;
        workload.wait_for_progress().await;
        let status_command = format!("status --admin {}", production.controllers[0].admin_address);
        production.cluster.assert_cli_fails(&status_command, "check that ZooKeeper is up").await;

        production.zookeeper.kill_server().await;
        if should_delete_data {
            production.zookeeper.delete_data();
        }
        production.zookeeper.start_server().await;

        let cluster = &production.cluster;
        if should_delete_data {
            cluster.wait_for_problem(ProblemCode::ControllerHalted).await;
            workload.wait_for_progress().await;
            wait_for_rebuild_preview(cluster, 3).await;
            cluster.assert_cli_fails("rebuild-state", "pass --yes").await;
            cluster.run_cli("rebuild-state --yes").await;
        }
        let status = cluster.wait_until_settled(3).await;
        assert_eq!(status.cluster, initial_status.cluster);
        assert!(status.hosts.iter().all(|host| host.restored_bytes == 0));
    }
    workload.finish_without_errors(&production.cluster).await;
}

#[tokio::test]
async fn restoring_an_old_zookeeper_snapshot_causes_no_client_error() {
    let mut production = ProductionCluster::start(&[], 1, &[]).await;
    let workload = Workload::start(&production.cluster, WAIT_TIMEOUT).await;
    production.zookeeper.kill_server().await;
    production.zookeeper.take_snapshot().await;
    production.zookeeper.start_server().await;
    production.cluster.wait_until_settled(3).await;
    production.cluster.run_cli("scale 6").await;
    production.cluster.wait_until_settled(6).await;

    production.zookeeper.kill_server().await;
    production.zookeeper.restore_snapshot();
    production.zookeeper.start_server().await;
    let cluster = &production.cluster;
    cluster.wait_for_problem(ProblemCode::ControllerHalted).await;
    workload.wait_for_progress().await;

    wait_for_rebuild_preview(cluster, 6).await;
    cluster.run_cli("rebuild-state --yes").await;
    cluster.wait_until_settled(6).await;
    workload.finish_without_errors(cluster).await;
}

#[tokio::test]
async fn an_ensemble_can_be_restarted_one_server_at_a_time_or_lose_its_quorum() {
    let mut servers = ZooKeeper::start_ensemble().await;
    let server_addresses = servers.each_ref().map(|server| &*server.address).join(",");
    let cluster = Cluster::start(&["--zookeeper", &server_addresses]).await;
    let workload = Workload::start(&cluster, WAIT_TIMEOUT).await;
    for (server, host_count) in servers.iter_mut().zip([4, 5, 3]) {
        server.kill_server().await;
        wait_until("the scale request succeeds", async || {
            cluster.create_admin_client().scale_group(host_count).await.ok()
        })
        .await;
        cluster.wait_until_settled(host_count).await;
        server.start_server().await;
    }

    // One server of three is not a quorum, so no controller is the leader.
    for server in &mut servers[1..] {
        server.kill_server().await;
    }
    wait_until("the controller loses leadership", async || cluster.create_admin_client().get_status().await.err())
        .await;
    workload.wait_for_progress().await;

    servers[1].start_server().await;
    cluster.wait_until_settled(3).await;
    workload.finish_without_errors(&cluster).await;
}

#[tokio::test]
async fn with_keys_a_standby_controller_serves_requests_and_replaces_the_leader() {
    let ProductionCluster { controllers, cluster, zookeeper } = ProductionCluster::new(&[]).await;
    let mut production = ProductionCluster { controllers, cluster: cluster.with_keys().await, zookeeper };
    for _ in 0..2 {
        production.add_controller(&[]);
    }
    production.cluster.start_dev().await;

    let leader = production.take_leader().await;
    let standby_address = &production.controllers[0].admin_address;
    let output = production.cluster.run_cli(&format!("config set moves-per-host 2 --admin {standby_address}")).await;
    assert!(output.contains("is 2"));

    // Dropping `leader` kills its process.
    drop(leader);
    production.cluster.run_cli(&format!("wait --hosts 3 --admin {standby_address}")).await;
}
