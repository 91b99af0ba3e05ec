//! Tests that invalid requests, flags and directories produce a clear error and have no side effects.

use drystone_client::{Connection, Response};
use drystone_localstack_tests::process::{assert_fails, build_drystone_command};
use drystone_localstack_tests::{Cluster, WAIT_TIMEOUT, Workload};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

/// Sends `request`, shuts down the write half if `should_shut_down`, and reads until the server closes the connection.
async fn send_raw_request(address: &str, request: &[u8], should_shut_down: bool) -> String {
    let mut stream = TcpStream::connect(address).await.unwrap();
    stream.write_all(request).await.unwrap();
    if should_shut_down {
        stream.shutdown().await.unwrap();
    }

    let mut reply = String::new();
    tokio::time::timeout(WAIT_TIMEOUT, stream.read_to_string(&mut reply)).await.unwrap().unwrap();
    reply
}

#[tokio::test]
async fn bad_requests_are_rejected_without_affecting_other_clients() {
    let cluster = Cluster::start(&["--partitions=2"]).await;
    let workload = Workload::start(&cluster, WAIT_TIMEOUT).await;
    let address = cluster.get_master("k").await.address;

    let reply = send_raw_request(&address, b"SET k 1\r\nINCR k\r\n*1\r\n:oops\r\nINCR k\r\n", false).await;
    assert_eq!(reply, "+OK\r\n:2\r\n-ERR Protocol error: expected '$'\r\n");
    let reply = send_raw_request(&address, &b"*1\r\n".repeat(100_000), false).await;
    assert!(reply.starts_with("-ERR Protocol error"));
    let reply = send_raw_request(&address, b"*2\r\n$3\r\nGET\r\n$99999999999\r\n", false).await;
    assert!(reply.contains("invalid bulk length"));
    let reply = send_raw_request(&address, b"POST / HTTP/1.1\r\nHost: x\r\n\r\nDEL k\r\n", false).await;
    assert!(reply.contains("not an HTTP one"));
    let reply = send_raw_request(&address, b"GET k\n*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$5\r\ncut", true).await;
    assert_eq!(reply, "$1\r\n2\r\n");

    let mut connection = Connection::open(&address).await.unwrap();
    let oversized_value = "v".repeat((16 << 20) + 1);
    let oversized_key = format!("{{k}}{}", "k".repeat(64 << 10));
    let invalid_commands: [(&[&str], &str); 5] = [
        (&["NO\r\n+OK", "k"], "ERR unknown command 'NO  +OK'"),
        (&["GET"], "ERR wrong number of arguments for 'get'"),
        (&["SET", "k", &oversized_value], "ERR value too large: the limit is 16 MiB"),
        (&["MSET", "k", "3", &oversized_key, "3"], "ERR key too large"),
        (&["MSET", "k", "3", "j", "3"], "CROSSSLOT"),
    ];
    for (command, expected_prefix) in invalid_commands {
        let response = connection.call(command).await.unwrap();
        assert!(matches!(&response, Response::Error(error) if error.starts_with(expected_prefix)), "{response:?}");
        assert_eq!(connection.call(&["GET", "k"]).await.unwrap().as_str(), Some("2"));
    }

    let largest_value = &oversized_value[1..];
    assert_eq!(connection.call(&["SET", "k", largest_value]).await.unwrap().as_str(), Some("OK"));
    assert!(connection.call(&["GET", "k"]).await.unwrap().as_str() == Some(largest_value));
    workload.finish_without_errors(&cluster).await;
}

#[tokio::test]
async fn a_directory_in_use_or_an_invalid_size_changes_nothing() {
    let cluster = Cluster::start(&["--partitions=2"]).await;
    let workload = Workload::start(&cluster, WAIT_TIMEOUT).await;
    let host = cluster.get_master("k").await;

    assert_fails(&mut cluster.build_dev_command(), "is in use by another Drystone process").await;
    let backups_flag = format!("--backups=file://{}", cluster.get_dir().join("backups").display());
    let agent_arguments = ["agent", "--id=other", "--zone=z", "--controller=127.0.0.1:1", &backups_flag, "--dir"];
    let host_dir = cluster.get_host_dir(&host);
    assert_fails(build_drystone_command().args(agent_arguments).arg(host_dir), "is in use by another Drystone process")
        .await;

    let unrelated_dir = tempfile::tempdir().unwrap();
    let unrelated_path = unrelated_dir.path();
    std::fs::create_dir_all(unrelated_path.join("checkpoints/precious")).unwrap();
    assert_fails(build_drystone_command().args(agent_arguments).arg(unrelated_path), "a dedicated data directory")
        .await;
    assert!(unrelated_path.join("checkpoints/precious").exists());
    let incomplete_arguments = ["agent", &backups_flag, "--dir"];
    assert_fails(build_drystone_command().args(incomplete_arguments).arg(unrelated_path), "pass --id and --zone").await;

    cluster.assert_cli_fails("scale 0", "3 replicas need at least 3 hosts").await;
    cluster.assert_cli_fails("scale 1000", "above max value").await;
    cluster.assert_cli_fails("wait --hosts=4 --timeout=200ms", "3 hosts are live, not 4").await;
    let status_arguments = ["status", "--admin", &cluster.cloud_url];
    assert_fails(build_drystone_command().args(status_arguments), "not a Drystone admin response").await;
    workload.finish_without_errors(&cluster).await;
}

#[tokio::test]
async fn invalid_flags_and_busy_ports_are_reported_and_create_no_files() {
    let working_dir = tempfile::tempdir().unwrap();
    let busy_listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let busy_port_flag = format!("--port={}", busy_listener.local_addr().unwrap().port());
    let invalid_flags = [
        ("--durabilty=sync", "a similar argument exists: '--durability'"),
        ("--durability=fast", "expected sync, semi-sync or async"),
        ("--hosts=0", "0 is not in 1..=32"),
        ("--backups=ftp://host/backups", "expected a path"),
        ("--backup-interval=15", "expected a duration such as"),
        ("--backups=s3://real-bucket", "set AWS_ENDPOINT_URL_S3"),
        ("--zookeeper=localhost", "expected HOST:PORT"),
        (&busy_port_flag, "choose another with --port"),
    ];
    for (flag, expected_message) in invalid_flags {
        let mut command = build_drystone_command();
        command.args(["dev", "--admin-port=0", "--cloud-port=0", flag]).current_dir(&working_dir);
        assert_fails(&mut command, expected_message).await;
    }
    assert_eq!(working_dir.path().read_dir().unwrap().count(), 0);

    assert_fails(build_drystone_command().args(["status", "--admin=127.0.0.1:1"]), "cannot reach a controller").await;
}
