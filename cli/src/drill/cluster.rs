//! The drill's cluster: a `dev` process and, if the faults need them, a ZooKeeper server and two controllers.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result};
use drystone_client::AdminClient;
use drystone_local_cloud::zookeeper::Server;
use drystone_local_cloud::{allocate_port, build_isolated_command};
use tokio::process::{Child, Command};

use super::PARTITION_COUNT;
use super::faults::WAIT_TIMEOUT;
use crate::secrets;

const CONTROLLER_COUNT: usize = 2;

/// Dropping this kills all of its processes. The agents are killed when `dev` exits.
pub struct DrillCluster {
    /// The load balancer's address.
    pub entry_address: String,
    pub admin: AdminClient,
    pub zookeeper: Option<Server>,
    /// The controller processes, by admin address.
    pub controllers: BTreeMap<String, Child>,
    pub directory: PathBuf,
    cloud_port: u16,
    _dev_process: Child,
}

impl DrillCluster {
    /// Starts the processes in `directory`, and waits until the cluster has settled with three hosts.
    pub async fn start_processes(directory: &Path, use_zookeeper: bool) -> Result<Self> {
        let entry_port = allocate_port();
        let admin_port = allocate_port();
        let cloud_port = allocate_port();
        let mut dev_command = build_drystone_command(directory, "dev")?;
        dev_command.args([
            format!("--port={entry_port}"),
            format!("--admin-port={admin_port}"),
            format!("--cloud-port={cloud_port}"),
        ]);
        dev_command.args(["--backup-interval=5s", "--dir=."]);

        let mut zookeeper = None;
        if use_zookeeper {
            let mut server = Server::new(&directory.join("zookeeper"), 1, "")?;
            server.start().await?;
            fs::write(directory.join("zookeeper-password"), secrets::generate_secret()?)?;
            dev_command.args(["--no-controller", &format_zookeeper_flag(&server)]);
            zookeeper = Some(server);
        }

        let mut cluster = Self {
            entry_address: format!("127.0.0.1:{entry_port}"),
            admin: AdminClient::new(&format!("127.0.0.1:{admin_port}"))?,
            zookeeper,
            controllers: BTreeMap::new(),
            directory: directory.to_owned(),
            cloud_port,
            _dev_process: dev_command.spawn()?,
        };
        cluster.start_missing_controllers()?;
        cluster.admin.wait_until_settled(Some(3), WAIT_TIMEOUT).await.context("the cluster did not start")?;
        Ok(cluster)
    }

    /// Starts controllers until there are `CONTROLLER_COUNT`. Without ZooKeeper, `dev` runs the only controller.
    pub fn start_missing_controllers(&mut self) -> Result<()> {
        let Some(server) = &self.zookeeper else { return Ok(()) };

        while self.controllers.len() < CONTROLLER_COUNT {
            let mut command = build_drystone_command(&self.directory, "controller")?;
            let admin_address = format!("127.0.0.1:{}", allocate_port());
            command.args([
                &format_zookeeper_flag(server),
                "--zookeeper-password-file=zookeeper-password",
                "--admin-listen",
                &admin_address,
            ]);
            command.args(["--agent-listen=127.0.0.1:0", "--group=drystone-dev", "--poll-interval=250ms"]);
            command.env("AWS_ENDPOINT_URL", format!("http://127.0.0.1:{}", self.cloud_port));
            self.controllers.insert(admin_address, command.spawn()?);
        }
        Ok(())
    }
}

fn format_zookeeper_flag(server: &Server) -> String {
    format!("--zookeeper={}/drystone/drill", server.address)
}

/// Builds a command that runs `subcommand` of this executable in `directory`, logging to `SUBCOMMAND.log` there.
fn build_drystone_command(directory: &Path, subcommand: &str) -> Result<Command> {
    let log_file = File::options().append(true).create(true).open(directory.join(format!("{subcommand}.log")))?;
    let mut command = build_isolated_command(std::env::current_exe()?);
    command
        .args([subcommand, &format!("--partitions={PARTITION_COUNT}")])
        .current_dir(directory)
        .stdout(Stdio::null())
        .stderr(log_file);
    Ok(command)
}
