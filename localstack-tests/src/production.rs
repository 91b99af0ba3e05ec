//! A cluster deployed as in production: its controllers are separate processes that store their state in ZooKeeper.

use std::fs;

use drystone_client::AdminClient;
use tokio::process::{Child, Command};

use crate::process::{self, Signal};
use crate::{Cluster, ZooKeeper, localstack, wait_until};

pub const ZOOKEEPER_PASSWORD: &str = "only-for-these-tests";

pub struct ProductionCluster {
    pub controllers: Vec<ControllerProcess>,
    pub cluster: Cluster,
    pub zookeeper: ZooKeeper,
}

/// A `drystone controller` process, which is killed on drop.
pub struct ControllerProcess {
    /// The admin API, as `HOST:PORT`.
    pub admin_address: String,
    process: Child,
}

impl ProductionCluster {
    /// Starts ZooKeeper, `controller_count` controllers with `controller_flags`, and `dev` with `dev_flags`.
    pub async fn start(dev_flags: &[&str], controller_count: usize, controller_flags: &[&str]) -> Self {
        let mut production = Self::new(dev_flags).await;
        for _ in 0..controller_count {
            production.add_controller(controller_flags);
        }
        production.cluster.start_dev().await;
        production
    }

    /// Starts only ZooKeeper. Call [`Self::add_controller`] and then [`Cluster::start_dev`] to start the rest.
    pub async fn new(dev_flags: &[&str]) -> Self {
        let zookeeper = ZooKeeper::start().await;
        let zookeeper_flag = format!("--zookeeper={}/drystone/test", zookeeper.address);
        let cluster = Cluster::new(&[dev_flags, &[&zookeeper_flag, "--no-controller"]].concat());
        fs::create_dir(cluster.get_dir()).unwrap();
        fs::write(cluster.get_dir().join("zookeeper-password"), ZOOKEEPER_PASSWORD).unwrap();
        Self { controllers: Vec::new(), cluster, zookeeper }
    }

    pub fn build_controller_command(&self) -> Command {
        let mut command = process::build_drystone_command();
        command.args(["controller", "--group=drystone-dev", "--partitions=8", "--agent-listen=127.0.0.1:0"]);
        command.arg(format!("--zookeeper={}/drystone/test", self.zookeeper.address));
        command.env("DRYSTONE_ZOOKEEPER_PASSWORD_FILE", self.cluster.get_dir().join("zookeeper-password"));
        command.env("DRYSTONE_POLL_INTERVAL", "300ms").env("AWS_ENDPOINT_URL", &self.cluster.cloud_url);
        if let Some(secrets_file) = &self.cluster.secrets_file {
            command.env("DRYSTONE_SECRETS_FILE", secrets_file);
        }
        command.env("AWS_ENDPOINT_URL_SQS", localstack::get_endpoint());
        command
    }

    /// Starts a controller with the extra `flags`. Its log is named after its admin address.
    pub fn add_controller(&mut self, flags: &[&str]) {
        let admin_address = format!("127.0.0.1:{}", process::allocate_port());
        let mut command = self.build_controller_command();
        command.args(["--admin-listen", &admin_address]).args(flags).stderr(self.cluster.open_log(&admin_address));
        let process = command.spawn().unwrap();
        self.controllers.push(ControllerProcess { admin_address, process });
    }

    /// Waits until one of `controllers` is the leader, then removes it from `controllers` and returns it.
    pub async fn take_leader(&mut self) -> ControllerProcess {
        let find_leader_index = async || {
            let leader_address = self.cluster.get_status().await.controller?;
            self.controllers.iter().position(|controller| controller.admin_address == leader_address)
        };
        let leader_index = wait_until("a controller is the leader", find_leader_index).await;
        self.controllers.remove(leader_index)
    }
}

impl ControllerProcess {
    pub fn send_signal(&self, signal: Signal) {
        process::send_signal(self.process.id().unwrap(), signal);
    }

    /// Returns the leader's admin address as this controller reports it, or `None` if the request fails.
    pub async fn get_leader(&self) -> Option<String> {
        AdminClient::new(&self.admin_address).unwrap().get_status().await.ok()?.controller
    }
}
