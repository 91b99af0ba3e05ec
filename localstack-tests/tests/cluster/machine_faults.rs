//! Tests of network partitions and full disks, which the kernel produces inside private namespaces.

use std::io::Write;
use std::time::Duration;

use drystone_client::Response;
use drystone_localstack_tests::namespaced_cluster::{
    CONTROLLER_NODE, HOST_NODES, NamespacedCluster, run_in_namespaces, run_shell,
};
use drystone_localstack_tests::{WAIT_TIMEOUT, Workload, format_response, wait_until};
use drystone_protocol::admin::{HostState, Status};
use tokio::time::timeout;

const CLIENT_TIMEOUT: Duration = Duration::from_millis(500);

#[tokio::test]
async fn a_master_isolated_with_its_clients_acknowledges_no_write_and_serves_no_stale_read() {
    let test_name = "machine_faults::a_master_isolated_with_its_clients_acknowledges_no_write_and_serves_no_stale_read";
    run_in_namespaces(test_name, async || {
        let mut namespaced = NamespacedCluster::new().await;
        namespaced.start_hosts().await;
        let cluster = &namespaced.cluster;
        let master_node = namespaced.get_master_node("k").await;
        let connect_to_node =
            async |node: u8| cluster.get_login("default").connect(&format!("10.9.{node}.2:7384")).await.unwrap();
        let mut reader = connect_to_node(master_node).await;
        let mut writer = connect_to_node(master_node).await;
        assert_eq!(format_response(&writer.call(&["SET", "k", "old"]).await.unwrap()), "OK");
        assert_eq!(format_response(&reader.call(&["GET", "k"]).await.unwrap()), "old");
        let workload = Workload::start(cluster, CLIENT_TIMEOUT).await;

        for other_node in [CONTROLLER_NODE].into_iter().chain(HOST_NODES).filter(|node| *node != master_node) {
            namespaced.block_traffic(master_node, other_node).await;
            namespaced.block_traffic(other_node, master_node).await;
        }
        writer.send(&["SET", "k", "cut off"]).await.unwrap();
        writer.flush().await.unwrap();
        namespaced.wait_until_no_masters(master_node).await;

        let mut majority_connection = connect_to_node(master_node % 3 + 1).await;
        assert_eq!(format_response(&majority_connection.call(&["SET", "k", "new"]).await.unwrap()), "OK");
        let (read_result, write_result) =
            tokio::join!(reader.call(&["GET", "k"]), timeout(Duration::from_secs(5), writer.receive()));
        assert!(read_result.unwrap().is_retryable());
        assert!(!matches!(write_result, Ok(Ok(Response::Status(_)))), "{write_result:?}");
        drop(writer);

        namespaced.unblock_traffic().await;
        assert!(cluster.wait_until_settled(3).await.hosts.iter().all(|host| host.restored_bytes == 0));
        assert_eq!(format_response(&reader.call(&["GET", "k"]).await.unwrap()), "new");
        workload.finish(cluster).await;
    })
    .await;
}

#[tokio::test]
async fn writes_continue_during_partial_network_partitions() {
    run_in_namespaces("machine_faults::writes_continue_during_partial_network_partitions", async || {
        let mut namespaced = NamespacedCluster::new().await;
        namespaced.start_hosts().await;
        let cluster = &namespaced.cluster;
        let workload = Workload::start(cluster, CLIENT_TIMEOUT).await;
        let get_epochs = |status: Status| status.iter_partitions().map(|partition| partition.epoch).collect::<Vec<_>>();

        // Only the controller receives no packets from host 1. Its followers still do, so there must be no failover.
        let initial_epochs = get_epochs(cluster.wait_until_settled(3).await);
        namespaced.block_traffic(1, CONTROLLER_NODE).await;
        let find_silent_host =
            async || cluster.get_status().await.hosts.into_iter().find(|host| host.state == HostState::Silent);
        wait_until("a host is silent", find_silent_host).await;
        workload.wait_for_progress().await;
        assert_eq!(get_epochs(cluster.get_status().await), initial_epochs);
        namespaced.unblock_traffic().await;

        // First, packets from host 1 to host 2 are dropped. Then, packets from host 3 to both other hosts are.
        for blocked_links in [&[(1, 2)][..], &[(3, 1), (3, 2)]] {
            let previous_epochs = get_epochs(cluster.wait_until_settled(3).await);
            for (source_node, destination_node) in blocked_links {
                namespaced.block_traffic(*source_node, *destination_node).await;
            }
            let check_epochs_changed =
                async || (get_epochs(cluster.get_status().await) != previous_epochs).then_some(());
            wait_until("an epoch changes", check_epochs_changed).await;
            workload.wait_for_progress().await;
            namespaced.unblock_traffic().await;
        }

        cluster.wait_until_settled(3).await;
        workload.finish(cluster).await;
    })
    .await;
}

#[tokio::test]
async fn a_host_whose_disk_fills_loses_its_masters_and_no_write() {
    run_in_namespaces("machine_faults::a_host_whose_disk_fills_loses_its_masters_and_no_write", async || {
        let mut namespaced = NamespacedCluster::new().await;
        let host_dir = namespaced.get_host_dir(1);
        let filler_file = host_dir.join("filler");
        run_shell(&format!("mkdir {0}; mount -t tmpfs -o size=64m tmpfs {0}", host_dir.display())).await;
        namespaced.start_hosts().await;
        let workload = Workload::start(&namespaced.cluster, CLIENT_TIMEOUT).await;
        let (master_count, _) = namespaced.cluster.get_status().await.get_host_load(&"host-1".into());
        assert!(master_count > 0);
        std::fs::File::create(&filler_file).unwrap().write_all(&vec![1; 64 << 20]).unwrap_err();

        // The agent exits with code 1, and does so again if it is restarted while the disk is full.
        for attempt in 1..=2 {
            let agent_process = namespaced.processes.get_mut(&1).unwrap();
            let exit_status = timeout(WAIT_TIMEOUT, agent_process.wait()).await.unwrap().unwrap();
            assert_eq!(exit_status.code(), Some(1));
            assert!(namespaced.cluster.read_log("m1").matches("No space left on device").count() >= attempt);
            namespaced.wait_until_no_masters(1).await;
            workload.wait_for_progress().await;
            if attempt == 2 {
                std::fs::remove_file(&filler_file).unwrap();
            }
            namespaced.start_host(1);
        }

        assert!(namespaced.cluster.wait_until_settled(3).await.hosts.iter().all(|host| host.restored_bytes == 0));
        workload.finish(&namespaced.cluster).await;
        run_shell(&format!("umount --lazy {}", host_dir.display())).await;
    })
    .await;
}
