//! Tests that an agent's memory, threads, open files and connections stay bounded, whatever its clients and peers do.

use drystone_client::Connection;
use drystone_localstack_tests::process::{self, Signal};
use drystone_localstack_tests::{Cluster, WAIT_TIMEOUT, Workload, format_response, wait_until};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

/// Returns the peak resident set size of `pid`.
fn get_peak_memory_mib(pid: u32) -> u64 {
    process::read_proc_status_field(pid, "VmHWM") >> 10
}

#[tokio::test]
async fn clients_that_never_read_use_bounded_memory_and_block_no_other_client() {
    let cluster = Cluster::start(&["--partitions=2", "--memory=32MiB"]).await;
    let workload = Workload::start(&cluster, WAIT_TIMEOUT).await;
    let master = cluster.get_master("k").await;
    cluster.create_router().call(&["SET", "k", &"v".repeat(1 << 20)]).await.unwrap();
    let hosts = cluster.get_status().await.hosts;
    let initial_peaks: Vec<u64> = hosts.iter().map(|host| get_peak_memory_mib(host.pid.unwrap())).collect();

    // Each connection requests about 100 GiB of replies, through an entry port or directly from the master.
    let mut unread_streams = Vec::new();
    for address in hosts.iter().map(|host| &host.entry_address).chain([&master.address]) {
        let mut stream = TcpStream::connect(address).await.unwrap();
        stream.write_all(&b"GET k\r\n".repeat(100_000)).await.unwrap();
        unread_streams.push(stream);
    }
    for _ in 0..5 {
        workload.wait_for_progress().await;
    }

    for (host, initial_mib) in hosts.iter().zip(initial_peaks) {
        let final_mib = get_peak_memory_mib(host.pid.unwrap());
        assert!(final_mib < initial_mib + 150, "peak memory rose from {initial_mib} MiB to {final_mib} MiB");
    }
    workload.finish_without_errors(&cluster).await;
}

#[tokio::test]
async fn an_unresponsive_follower_uses_bounded_memory_on_its_master() {
    let cluster = Cluster::start(&["--partitions=1", "--memory=32MiB"]).await;
    let master = cluster.get_master("k").await;
    let follower = cluster.get_status().await.hosts.into_iter().find(|host| host.id != master.id).unwrap();
    let mut connection = Connection::open(&master.address).await.unwrap();
    let mut value = vec![0; 1 << 18];
    let initial_mib = get_peak_memory_mib(master.pid.unwrap());

    process::send_signal(follower.pid.unwrap(), Signal::STOP);
    for number in 0..1600 {
        let key = format!("{number}");
        fastrand::fill(&mut value[..8]);
        assert_eq!(format_response(&connection.call(&[b"SET", key.as_bytes(), &value]).await.unwrap()), "OK");
    }
    let final_mib = get_peak_memory_mib(master.pid.unwrap());
    assert!(
        final_mib < initial_mib + 150,
        "400 MiB of writes raised peak memory from {initial_mib} to {final_mib} MiB"
    );

    process::send_signal(follower.pid.unwrap(), Signal::CONT);
    cluster.wait_until_settled(3).await;
    cluster.run_cli("verify").await;
}

#[tokio::test]
async fn skewed_writes_over_hundreds_of_stores_keep_memory_threads_and_files_bounded() {
    let cluster = Cluster::start(&["--hosts=1", "--zones=1", "--partitions=256", "--memory=32MiB"]).await;
    let mut connection = cluster.connect("default").await;
    let mut value = vec![0; 8192];

    // 240 pipelines of 256 values of 8 KiB are 480 MiB in total.
    for _ in 0..240 {
        for _ in 0..256 {
            // `tag_count` is 1 for half of the writes, 4 for a quarter, 16 for an eighth, and so on.
            let tag_count: u64 = 1 << (2 * fastrand::u16(1..).trailing_zeros());
            let hash_tag = fastrand::u64(..tag_count);
            let key = format!("{{{hash_tag}}}{}", fastrand::u64(..));
            fastrand::fill(&mut value[..256]);
            connection.send(&[b"SET", key.as_bytes(), &value]).await.unwrap();
        }
        for _ in 0..256 {
            assert_eq!(format_response(&connection.receive().await.unwrap()), "OK");
        }
    }

    let pid = cluster.wait_until_settled(1).await.hosts[0].pid.unwrap();
    let file_count = std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count();
    let memory_mib = get_peak_memory_mib(pid);
    let thread_count = process::read_proc_status_field(pid, "Threads");
    assert!(
        memory_mib < 350 && thread_count < 128 && file_count < 256 * 12,
        "{memory_mib} MiB, {thread_count} threads, {file_count} open files"
    );
}

#[tokio::test]
async fn a_connection_over_the_limit_gets_an_error_and_existing_connections_continue() {
    process::raise_file_limit();
    let cluster = Cluster::start(&["--hosts=1", "--zones=1", "--partitions=1"]).await;
    let address = cluster.get_master("k").await.address;
    let mut connections = Vec::new();
    for index in 0..10_000 {
        connections.push(Connection::open(&address).await.unwrap());
        if index % 50 == 49 {
            assert_eq!(format_response(&connections[index].call(&["PING"]).await.unwrap()), "PONG");
        }
    }

    let rejection = Connection::open(&address).await.unwrap().receive().await.unwrap();
    assert_eq!(format_response(&rejection), "ERR max number of clients reached");
    assert_eq!(format_response(&connections[0].call(&["SET", "k", "v"]).await.unwrap()), "OK");

    connections.pop();
    wait_until("a new connection is accepted", async || {
        let mut connection = Connection::open(&address).await.ok()?;
        connection.call(&["GET", "k"]).await.ok().filter(|response| format_response(response) == "v")
    })
    .await;
}
