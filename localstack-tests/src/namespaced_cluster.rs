//! A controller and three agents, started without `drystone dev`, each in its own network namespace.
//!
//! Node `N` has the address `10.9.N.2`. The test's namespace routes packets between the nodes.
//!
//! ```text
//! the test, and a router ── 10.9.0.2 the controller
//!                        ├─ 10.9.1.2 host-1 ...
//! ```

use std::collections::BTreeMap;
use std::path::PathBuf;

use tokio::process::{Child, Command};

use crate::process::{self, run_and_assert_success};
use crate::{Cluster, wait_until};

pub const CONTROLLER_NODE: u8 = 0;
pub const HOST_NODES: [u8; 3] = [1, 2, 3];

/// The environment variable that is set in the process that [`run_in_namespaces`] starts.
const IN_NAMESPACES_VARIABLE: &str = "IN_OWN_NAMESPACES";

pub struct NamespacedCluster {
    /// The process of each node, by node number.
    pub processes: BTreeMap<u8, Child>,
    pub cluster: Cluster,
}

/// Executes the test `test_name` again in new user, network and mount namespaces, and runs `body` only there.
pub async fn run_in_namespaces(test_name: &str, body: impl AsyncFnOnce()) {
    if std::env::var_os(IN_NAMESPACES_VARIABLE).is_some() {
        return body().await;
    }

    let mut command = process::build_isolated_command("unshare");
    command.args(["--map-root-user", "--net", "--mount"]).arg(std::env::current_exe().unwrap());
    command.args(["--exact", test_name]).env(IN_NAMESPACES_VARIABLE, "1");
    assert!(run_and_assert_success(&mut command).await.contains("1 passed"));
}

/// Runs `script` with `sh -e`. Panics unless it is called inside [`run_in_namespaces`].
pub async fn run_shell(script: &str) {
    assert!(
        std::env::var_os(IN_NAMESPACES_VARIABLE).is_some(),
        "run_shell was called outside run_in_namespaces, where it would change the machine's network or mounts"
    );
    run_and_assert_success(process::build_isolated_command("sh").args(["-ec", script])).await;
}

impl NamespacedCluster {
    /// Creates the network namespaces, and starts the controller.
    pub async fn new() -> Self {
        run_shell("mount -t tmpfs tmpfs /run; ip link set lo up; echo 1 >/proc/sys/net/ipv4/ip_forward").await;
        for node in [CONTROLLER_NODE].into_iter().chain(HOST_NODES) {
            run_shell(&format!(
                "ip netns add m{node}; ip link add name to{node} type veth peer name eth0 netns m{node}
                 ip address add 10.9.{node}.1/24 dev to{node}; ip link set to{node} up
                 nsenter --net=/run/netns/m{node} sh -ec 'ip link set lo up; ip link set eth0 up
                     ip address add 10.9.{node}.2/24 dev eth0; ip route add default via 10.9.{node}.1'"
            ))
            .await;
        }

        let mut cluster = Cluster::new(&[]).with_keys().await;
        cluster.admin_url = "https://10.9.0.2:7380".to_owned();
        cluster.redis_address = HOST_NODES.map(|node| format!("10.9.{node}.2:7379")).join(",");
        let mut namespaced = Self { processes: BTreeMap::new(), cluster };

        let mut controller = namespaced.build_node_command(CONTROLLER_NODE);
        controller.args(["controller", "--dir=controller", "--partitions=6", "--set=min-free-disk=1MiB"]);
        controller.args(["--admin-listen=10.9.0.2:7380", "--agent-listen=10.9.0.2:7382"]);
        namespaced.processes.insert(CONTROLLER_NODE, controller.spawn().unwrap());
        namespaced
    }

    /// Starts all three agents, and waits until the cluster has settled.
    pub async fn start_hosts(&mut self) {
        for node in HOST_NODES {
            self.start_host(node);
        }
        self.cluster.wait_until_settled(3).await;
    }

    pub fn start_host(&mut self, node: u8) {
        let mut agent = self.build_node_command(node);
        agent.args(["agent", "--backups=backups", "--memory=32MiB", "--controller=10.9.0.2:7382"]);
        agent.args([format!("--id=host-{node}"), format!("--zone=zone-{node}")]);
        agent.arg("--dir").arg(self.get_host_dir(node));
        for (flag, port) in [("listen", 7379), ("peer-listen", 7383), ("entry-listen", 7384), ("http-listen", 7385)] {
            agent.arg(format!("--{flag}=10.9.{node}.2:{port}"));
        }
        self.processes.insert(node, agent.spawn().unwrap());
    }

    pub fn get_host_dir(&self, node: u8) -> PathBuf {
        self.cluster.get_path(&format!("host-{node}"))
    }

    /// Returns the node number of the master of `key`.
    pub async fn get_master_node(&self, key: &str) -> u8 {
        let master = self.cluster.get_master(key).await;
        master.id.0.strip_prefix("host-").unwrap().parse().unwrap()
    }

    /// Waits until `node` is the master of no partition.
    pub async fn wait_until_no_masters(&self, node: u8) {
        let host_id = format!("host-{node}").into();
        wait_until("the host has no masters", async || {
            let (master_count, _) = self.cluster.get_status().await.get_host_load(&host_id);
            (master_count == 0).then_some(())
        })
        .await;
    }

    /// Silently drops packets from `source_node` to `destination_node`. The test itself still reaches both.
    pub async fn block_traffic(&self, source_node: u8, destination_node: u8) {
        let selector = format!("from 10.9.{source_node}.2 to 10.9.{destination_node}.2");
        run_shell(&format!("ip rule add priority 100 {selector} blackhole")).await;
    }

    /// Removes every rule that [`Self::block_traffic`] added.
    pub async fn unblock_traffic(&self) {
        run_shell("while ip rule delete priority 100 2>/dev/null; do :; done").await;
    }

    /// Builds a `drystone` command that runs in the namespace of `node`, and logs to `m{node}.log`.
    fn build_node_command(&self, node: u8) -> Command {
        let mut command = process::build_isolated_command("nsenter");
        command.arg(format!("--net=/run/netns/m{node}"));
        command.arg(process::build_drystone_command().as_std().get_program());
        command.args(["--secrets-file", "keys"]);
        command.current_dir(self.cluster.get_path("")).stderr(self.cluster.open_log(&format!("m{node}")));
        command
    }
}
