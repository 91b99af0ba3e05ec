//! Tests of forwarding, follower reads, scans and expiry, including while masters change.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use drystone_client::{Connection, Response};
use drystone_localstack_tests::process::{Signal, send_signal};
use drystone_localstack_tests::{Cluster, format_response, wait_until};

use crate::backups::{is_sst_file, list_files};

/// The state of a `SCAN` or `HSCAN` iteration.
struct ScanProgress {
    /// `None` once the iteration has finished.
    cursor: Option<String>,
    returned_names: BTreeSet<String>,
}

impl ScanProgress {
    fn new() -> Self {
        Self { cursor: Some("0".to_owned()), returned_names: BTreeSet::new() }
    }

    /// Sends `command`, the cursor and `options`, and records the reply. Does nothing if the iteration has finished.
    async fn fetch_next_page(&mut self, connection: &mut Connection, command: &[&str], options: &[&str]) {
        let Some(cursor) = self.cursor.take() else { return };
        let arguments = [command, &[cursor.as_str()], options].concat();
        let reply = format_response(&connection.call(&arguments).await.unwrap());

        let mut reply_items = reply.split_whitespace().map(str::to_owned);
        self.cursor = reply_items.next().filter(|next_cursor| next_cursor != "0");
        self.returned_names.extend(reply_items);
    }
}

#[tokio::test]
async fn pipelines_keep_their_order_while_masters_move() {
    let cluster = Cluster::start(&["--loops=2", "--memory=1MiB"]).await;
    let entry_host = cluster.get_status().await.hosts.remove(0);
    let is_done = AtomicBool::new(false);
    let mut connection = Connection::open(&entry_host.entry_address).await.unwrap();

    let send_pipelines = async {
        for round in (1..).take_while(|_| !is_done.load(Relaxed)) {
            let base_value: i64 = round * 10;
            let keys: Vec<String> = (0..40).map(|number| format!("key-{number}")).collect();
            let value = base_value.to_string();

            let mut mset_command = vec!["MSET"];
            mset_command.extend(keys.iter().flat_map(|key| [key.as_str(), value.as_str()]));
            connection.send(&mset_command).await.unwrap();
            for key in keys.iter().flat_map(|key| [key; 3]) {
                connection.send(&["INCR", key]).await.unwrap();
            }
            let mut mget_command = vec!["MGET"];
            mget_command.extend(keys.iter().map(String::as_str));
            connection.send(&mget_command).await.unwrap();

            assert_eq!(format_response(&connection.receive().await.unwrap()), "OK");
            for increment in [1, 2, 3].repeat(40) {
                assert_eq!(connection.receive().await.unwrap(), Response::Integer(base_value + increment));
            }
            let expected_values = vec![(base_value + 3).to_string(); 40].join(" ");
            assert_eq!(format_response(&connection.receive().await.unwrap()), expected_values);
        }
    };
    let move_masters = async {
        cluster.run_cli("scale 6").await;
        let hosts = cluster.wait_until_settled(6).await.hosts;
        for stopped_host in hosts.iter().filter(|host| host.id != entry_host.id).take(2) {
            send_signal(stopped_host.pid.unwrap(), Signal::TERM);
            wait_until("the agent restarts", async || {
                cluster.get_status().await.hosts.iter().all(|host| host.pid != stopped_host.pid).then_some(())
            })
            .await;
            cluster.wait_until_settled(6).await;
        }
        is_done.store(true, Relaxed);
    };
    tokio::join!(send_pipelines, move_masters);
}

#[tokio::test]
async fn scans_return_every_key_when_a_master_freezes_during_the_iteration() {
    let cluster = Cluster::start(&["--partitions=3", "--memory=1MiB"]).await;
    let master = cluster.get_master("{t}").await;
    let entry_host = cluster.get_status().await.hosts.into_iter().find(|host| host.id != master.id).unwrap();
    let mut connection = Connection::open(&entry_host.entry_address).await.unwrap();
    let names: BTreeSet<String> = (0..600).map(|number| format!("{}{number}", ["{t}", ""][number % 2])).collect();
    for name in &names {
        connection.call(&["SET", name, "v"]).await.unwrap();
        connection.call(&["HSET", "{t}hash", name, "v"]).await.unwrap();
    }
    cluster.run_cli("backup now").await;

    let mut key_scan = ScanProgress::new();
    let mut field_scan = ScanProgress::new();
    for page_number in 0.. {
        if page_number == 5 {
            send_signal(master.pid.unwrap(), Signal::STOP);
        }
        key_scan.fetch_next_page(&mut connection, &["SCAN"], &["TYPE", "string"]).await;
        field_scan.fetch_next_page(&mut connection, &["HSCAN", "{t}hash"], &["NOVALUES"]).await;
        if key_scan.cursor.is_none() && field_scan.cursor.is_none() {
            break;
        }
    }
    assert!(key_scan.returned_names == names && field_scan.returned_names == names);

    assert_eq!(format_response(&connection.call(&["SET", "{t}", "1"]).await.unwrap()), "OK");
    assert_eq!(format_response(&connection.call(&["WAIT", "2", "20"]).await.unwrap()), "1");
    send_signal(master.pid.unwrap(), Signal::CONT);
}

#[tokio::test]
async fn followers_serve_reads_after_readonly_and_the_router_prefers_its_zone() {
    let cluster = Cluster::start(&["--partitions=1"]).await;
    let master = cluster.get_master("k").await;
    let follower = cluster.get_status().await.hosts.into_iter().find(|host| host.id != master.id).unwrap();
    cluster.call_command("default", "HSET k a 1 b 2").await;
    let mut router = cluster.create_router().in_zone(&follower.zone);
    assert_eq!(router.nearest(b"k").await, Some(follower.entry_address.clone()));
    assert_eq!(router.master_of(b"k").await, Some(master.address));

    let mut connection = Connection::open(&follower.address).await.unwrap();
    let mut call_follower = async |command_line: &str| {
        let arguments: Vec<&str> = command_line.split(' ').collect();
        format_response(&connection.call(&arguments).await.unwrap())
    };
    assert!(call_follower("HGETALL k").await.starts_with("MOVED"));
    assert_eq!(call_follower("READONLY").await, "OK");
    wait_until("the follower applies the write", async || {
        (call_follower("HGETALL k").await == "a 1 b 2").then_some(())
    })
    .await;
    assert!(call_follower("DEL k").await.starts_with("MOVED"));
    assert_eq!(format_response(&router.read_nearby(&["HGET", "k", "b"]).await.unwrap()), "2");
}

#[tokio::test]
async fn an_idle_table_reclaims_the_disk_space_of_expired_strings_and_hashes() {
    let cluster = Cluster::start(&["--partitions=1"]).await;
    let mut connection = cluster.connect("default").await;
    let mut value = vec![0; 1 << 15];
    let mut keys = Vec::new();
    for key in (0..100).map(|number| format!("key-{number}")) {
        fastrand::fill(&mut value);
        connection.call(&[b"SET", key.as_bytes(), &value]).await.unwrap();
        value.reverse();
        connection.call(&[b"HSET", &b"hash"[..], key.as_bytes(), &value]).await.unwrap();
        keys.push(key);
    }

    // A backup flushes the memtables to SST files.
    cluster.run_cli("backup now").await;
    let get_sst_bytes = || {
        let sst_files = list_files(&cluster.get_dir().join("instances")).into_iter().filter(|path| is_sst_file(path));
        sst_files.filter_map(|path| Some(path.metadata().ok()?.len())).sum::<u64>()
    };
    assert!(get_sst_bytes() > 6 << 20);

    let expires_at = (drystone_protocol::get_unix_millis() + 1500).to_string();
    for key in keys.iter().map(String::as_str).chain(["hash"]) {
        connection.send(&["PEXPIREAT", key, &expires_at]).await.unwrap();
    }
    connection.flush().await.unwrap();
    wait_until("the SST files total under 1 MiB", async || (get_sst_bytes() < 1 << 20).then_some(())).await;

    cluster.kill_host(&cluster.get_master("hash").await).await;
    assert_eq!(cluster.call_command("default", "DBSIZE").await, "0");
    cluster.run_cli("verify").await;
}

#[tokio::test]
async fn transactions_over_uncached_data_complete_and_slow_pipelines_cause_no_failover() {
    let cluster = Cluster::start(&["--partitions=1", "--memory=1MiB"]).await;
    let mut connection = cluster.connect("default").await;
    let initial_epoch = cluster.get_status().await.tables[0].partitions[0].epoch;

    let hash_arguments: Vec<String> = (0..60_000).map(|number| number.to_string()).collect();
    let mut hset_command = vec!["HSET", "{t}wide"];
    hset_command.extend(hash_arguments.iter().map(String::as_str));
    connection.call(&hset_command).await.unwrap();
    connection.call(&["HSET", "{t}zzzzzz", "field", &"v".repeat(2 << 20)]).await.unwrap();
    cluster.run_cli("backup now").await;

    connection.call(&["MULTI"]).await.unwrap();
    for field in hash_arguments.iter().step_by(20) {
        connection.call(&["HEXISTS", "{t}wide", field]).await.unwrap();
    }
    connection.call(&["HSET", "{t}fresh", "a", "b"]).await.unwrap();
    connection.call(&["HGETALL", "{t}fresh"]).await.unwrap();
    assert_eq!(format_response(&connection.call(&["EXEC"]).await.unwrap()), "1 ".repeat(3001) + "a b");

    connection.call(&["SET", "{t}text", &"ab".repeat(2000)]).await.unwrap();
    for _ in 0..150 {
        connection.send(&["LCS", "{t}text", "{t}text", "LEN"]).await.unwrap();
    }
    for _ in 0..150 {
        assert_eq!(connection.receive().await.unwrap(), Response::Integer(4000));
    }
    assert_eq!(cluster.get_status().await.tables[0].partitions[0].epoch, initial_epoch);
}

#[tokio::test]
async fn a_cluster_client_with_a_stale_slot_map_still_scans_every_key() {
    let cluster = Cluster::start(&["--partitions=6"]).await;
    let expected_keys: BTreeSet<String> = (0..200).map(|number| number.to_string()).collect();
    let pairs: String = expected_keys.iter().map(|key| format!(" {key} v")).collect();
    cluster.call_command("default", &format!("MSET{pairs}")).await;

    let original_hosts = cluster.get_status().await.hosts;
    cluster.run_cli("scale 6").await;
    cluster.wait_until_settled(6).await;

    let mut scanned_keys = BTreeSet::new();
    for host in original_hosts {
        let mut connection = Connection::open(&host.address).await.unwrap();
        let reply = format_response(&connection.call(&["SCAN", "0", "COUNT", "1000"]).await.unwrap());
        scanned_keys.extend(reply.strip_prefix("0 ").unwrap().split(' ').map(str::to_owned));
    }
    assert_eq!(scanned_keys, expected_keys);
}
