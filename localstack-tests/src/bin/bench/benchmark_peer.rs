//! Runs Kvrocks or Valkey as one master and two replicas, for comparison with Drystone.

use std::fs;
use std::process::Stdio;

use drystone_client::Connection;
use drystone_localstack_tests::{format_response, process, wait_until};
use tempfile::TempDir;
use tokio::process::Child;

use crate::client::BenchmarkTarget;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PeerProduct {
    Kvrocks,
    Valkey,
}

/// The three servers of one product. Dropping this kills them.
pub struct BenchmarkPeer {
    /// The master.
    pub target: BenchmarkTarget,
    product: PeerProduct,
    replica_addresses: Vec<String>,
    _processes: Vec<Child>,
    _directory: TempDir,
}

impl BenchmarkPeer {
    /// With `use_fsync`, each process syncs every write. The master still replies without waiting for its replicas.
    pub async fn start_servers(product: PeerProduct, use_fsync: bool) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let ports = [(); 3].map(|()| process::allocate_port());
        let master_port = ports[0];
        let fsync_value = if use_fsync { "yes" } else { "no" };
        let command_line: &[&str] = match product {
            PeerProduct::Kvrocks => &["kvrocks", "-c"],
            PeerProduct::Valkey => &["valkey-server"],
        };
        let product_config = match product {
            PeerProduct::Kvrocks => format!(
                "rocksdb.write_options.sync {fsync_value}\nreplication-group-sync {fsync_value}\nlog-level error\nworkers 1"
            ),
            PeerProduct::Valkey => {
                format!("appendonly {fsync_value}\nappendfsync always\nsave \"\"\nrepl-diskless-sync-delay 0")
            }
        };

        let spawn_server = |port: u16| {
            let data_directory = directory.path().join(port.to_string());
            let replication_config =
                if port == master_port { String::new() } else { format!("slaveof 127.0.0.1 {master_port}\n") };
            let config = format!(
                "bind 127.0.0.1\nport {port}\ndir {}\n{product_config}\n{replication_config}",
                data_directory.display()
            );
            let config_path = data_directory.join("settings");
            fs::create_dir(&data_directory).unwrap();
            fs::write(&config_path, config).unwrap();

            process::build_isolated_command(command_line[0])
                .args(&command_line[1..])
                .arg(config_path)
                .stdout(Stdio::null())
                .spawn()
                .unwrap()
        };
        let processes = Vec::from(ports.map(spawn_server));

        let target = BenchmarkTarget {
            address: format!("127.0.0.1:{master_port}"),
            is_cluster_mode: false,
            pids: processes.iter().filter_map(Child::id).collect(),
            client_flags: Vec::new(),
        };
        let replica_addresses = ports[1..].iter().map(|port| format!("127.0.0.1:{port}")).collect();
        let peer = Self { target, product, replica_addresses, _processes: processes, _directory: directory };

        wait_until("the master to start", async || Connection::open(&peer.target.address).await.ok()).await;
        wait_until("both replicas to connect", async || {
            peer.call_command("INFO replication").await.contains("connected_slaves:2").then_some(())
        })
        .await;
        peer.call_command("SET first 1").await;
        peer.wait_for_replication().await;
        peer
    }

    /// Sends the space-separated `command_line` to the master, and returns the response as text.
    pub async fn call_command(&self, command_line: &str) -> String {
        let mut connection = Connection::open(&self.target.address).await.unwrap();
        let request: Vec<&str> = command_line.split(' ').collect();
        format_response(&connection.call(&request).await.unwrap())
    }

    /// Kvrocks starts with one worker. `worker_count` must never decrease, as Kvrocks then fails new connections.
    pub async fn increase_worker_count(&self, worker_count: u32) {
        if worker_count > 1 {
            assert_eq!(self.call_command(&format!("CONFIG SET workers {worker_count}")).await, "OK");
        }
    }

    /// Waits until both replicas reach the master's offset, so that one run's replication does not slow the next run.
    pub async fn wait_for_replication(&self) {
        // A Kvrocks master reports its replicas' offsets with a delay, so each replica is queried directly.
        let read_offset = async |address: &String, field_prefix: &str| {
            let mut connection = Connection::open(address).await.ok()?;
            let info = format_response(&connection.call(&["INFO", "replication"]).await.ok()?);
            info.lines().find_map(|line| line.strip_prefix(field_prefix)?.parse::<u64>().ok())
        };

        let master_offset = read_offset(&self.target.address, "master_repl_offset:").await.unwrap();
        for replica_address in &self.replica_addresses {
            wait_until("a replica to catch up", async || {
                read_offset(replica_address, "slave_repl_offset:").await.filter(|offset| *offset >= master_offset)
            })
            .await;
        }
    }

    pub async fn count_keys(&self) -> u64 {
        // In Kvrocks, `DBSIZE` returns the result of the last `DBSIZE scan`, which runs in the background.
        if self.product == PeerProduct::Kvrocks {
            self.call_command("DBSIZE scan").await;
        }
        wait_until("the keys to be counted", async || {
            self.call_command("DBSIZE").await.parse::<u64>().ok().filter(|key_count| *key_count > 0)
        })
        .await
    }
}
