//! Runs real ZooKeeper servers, and injects faults into them.

use std::fs;

use drystone_local_cloud::zookeeper::Server;
use tempfile::TempDir;

use crate::process::{self, Signal};

/// One ZooKeeper server, in a temporary directory.
pub struct ZooKeeper {
    pub address: String,
    server: Server,
    dir: TempDir,
}

impl ZooKeeper {
    /// Starts a standalone server.
    pub async fn start() -> Self {
        let mut zookeeper = Self::new(1, "");
        zookeeper.start_server().await;
        zookeeper
    }

    fn new(server_id: u32, ensemble_config: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let server = Server::new(dir.path(), server_id, ensemble_config).unwrap();
        Self { address: server.address.clone(), server, dir }
    }

    /// Starts an ensemble of three servers. A client must be given all three addresses.
    pub async fn start_ensemble() -> [Self; 3] {
        let ensemble_config: String = (1..=3)
            .map(|server_id| {
                format!("server.{server_id}=127.0.0.1:{}:{}\n", process::allocate_port(), process::allocate_port())
            })
            .collect();
        let mut servers = [1, 2, 3].map(|server_id| Self::new(server_id, &ensemble_config));

        // The servers start concurrently, because none responds until there is a quorum.
        let [first, second, third] = &mut servers;
        tokio::join!(first.start_server(), second.start_server(), third.start_server());
        servers
    }

    /// Starts or restarts the server on its data directory, and waits until it responds.
    pub async fn start_server(&mut self) {
        self.server.start().await.unwrap();
    }

    pub async fn kill_server(&mut self) {
        self.server.kill().await.unwrap();
    }

    pub fn send_signal(&self, signal: Signal) {
        process::send_signal(self.server.get_pid().unwrap(), signal);
    }

    /// Deletes the data directory. The server must be stopped.
    pub fn delete_data(&self) {
        fs::remove_dir_all(self.dir.path().join("data")).unwrap();
    }

    /// Copies the data directory. The server must be stopped.
    pub async fn take_snapshot(&self) {
        let mut command = process::build_isolated_command("cp");
        command.args(["-r", "data", "snapshot"]).current_dir(&self.dir);
        process::run_and_assert_success(&mut command).await;
    }

    /// Replaces the data directory with the copy from [`Self::take_snapshot`]. The server must be stopped.
    pub fn restore_snapshot(&self) {
        self.delete_data();
        fs::rename(self.dir.path().join("snapshot"), self.dir.path().join("data")).unwrap();
    }

    /// Returns the id of the last transaction, which changes with every write.
    pub async fn get_last_transaction(&self) -> Option<String> {
        self.server.get_last_zxid().await
    }
}
