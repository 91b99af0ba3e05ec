//! Tests of unmodified third-party clients, and of a connection's ordering and backpressure guarantees.

use drystone_client::{Connection, Response};
use drystone_localstack_tests::Cluster;
use drystone_localstack_tests::process::{Signal, read_proc_status_field, run_and_assert_success, send_signal};
use drystone_protocol::admin::ProblemCode;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

/// Runs a script against a new cluster, and asserts that it succeeds and that the replicas are identical afterwards.
async fn assert_script_passes(interpreter: &str, script_path: &str, arguments: &[&str]) {
    let cluster = Cluster::start(&[]).await;
    run_and_assert_success(cluster.build_script_command(interpreter, script_path).args(arguments)).await;
    cluster.run_cli("wait").await;
    cluster.run_cli("verify").await;
}

#[tokio::test]
async fn replies_and_errors_match_valkeys() {
    assert_script_passes("python3", "python/differential.py", &[]).await;
}

#[tokio::test]
async fn the_command_line_clients_work() {
    assert_script_passes("python3", "python/redis_tools.py", &[]).await;
}

#[tokio::test]
async fn redis_py_works_with_default_settings() {
    assert_script_passes("python3", "python/redis_py.py", &["defaults"]).await;
}

#[tokio::test]
async fn redis_py_recovers_from_faults() {
    assert_script_passes("python3", "python/redis_py.py", &["faults"]).await;
}

#[tokio::test]
async fn ioredis_works_with_default_settings() {
    assert_script_passes("node", "node/ioredis.js", &["defaults"]).await;
}

#[tokio::test]
async fn ioredis_recovers_from_faults() {
    assert_script_passes("node", "node/ioredis.js", &["faults"]).await;
}

#[tokio::test]
async fn boto3_drives_the_local_cloud() {
    let cluster = Cluster::start(&["--partitions=4"]).await;
    run_and_assert_success(&mut cluster.build_python_command("boto3_group.py")).await;
    cluster.wait_until_settled(3).await;
}

#[tokio::test]
async fn a_pipeline_over_several_loops_keeps_its_order() {
    let cluster = Cluster::start(&["--hosts=1", "--loops=2"]).await;
    let mut connection = Connection::open(&cluster.redis_address).await.unwrap();
    for number in 0..5000 {
        let key = format!("key-{}", number % 50);
        for command in [["INCR", &key], ["ECHO", &key], ["GET", &key]] {
            connection.send(&command).await.unwrap();
        }
    }

    for number in 0..5000 {
        let expected_count = number / 50 + 1;
        assert_eq!(connection.receive().await.unwrap(), Response::Integer(expected_count));
        assert_eq!(connection.receive().await.unwrap().as_str(), Some(&*format!("key-{}", number % 50)));
        assert_eq!(connection.receive().await.unwrap().as_str(), Some(&*expected_count.to_string()));
    }
}

#[tokio::test]
async fn large_replies_wait_for_a_slow_reader_on_any_loop() {
    let cluster = Cluster::start(&["--hosts=1", "--loops=2"]).await;
    let host = cluster.get_master("big").await;
    let value = "v".repeat(1 << 20);
    cluster.create_router().call(&["SET", "big", &value]).await.unwrap();

    // Connections are assigned to loops round-robin, so two connections cover both loops.
    for _ in 0..2 {
        let mut connection = Connection::open(&host.address).await.unwrap();
        for _ in 0..600 {
            connection.send(&["GET", "big"]).await.unwrap();
        }
        for _ in 0..600 {
            assert!(connection.receive().await.unwrap().as_str() == Some(&value));
        }
    }

    let peak_memory_kib = read_proc_status_field(host.pid.unwrap(), "VmHWM");
    assert!(peak_memory_kib < 300 << 10, "the agent's peak memory is {peak_memory_kib} KiB, expected under 300 MiB");
}

#[tokio::test]
async fn a_queued_write_does_not_run_after_its_client_has_disconnected() {
    let cluster = Cluster::start(&["--partitions=1"]).await;
    let master = cluster.get_master("k").await;
    let hosts = cluster.get_status().await.hosts;
    let follower_pids: Vec<u32> =
        hosts.iter().filter(|host| host.id != master.id).filter_map(|host| host.pid).collect();
    for pid in &follower_pids {
        send_signal(*pid, Signal::STOP);
    }

    // The master's lease has expired by the time that the controller considers the followers silent.
    cluster.wait_for_problem(ProblemCode::TooManyHostsOffline).await;
    let mut stream = TcpStream::connect(&master.address).await.unwrap();
    stream.write_all(b"SET k old\r\n").await.unwrap();
    stream.shutdown().await.unwrap();
    assert_eq!(stream.read(&mut [0]).await.unwrap(), 0);

    for pid in &follower_pids {
        send_signal(*pid, Signal::CONT);
    }
    cluster.wait_until_settled(3).await;
    assert_eq!(cluster.create_router().call(&["GET", "k"]).await.unwrap(), Response::Null);
}
