//! Upgrades from the previous release's real binary, and rollbacks to it. `make test-upgrade` builds it and runs these.

use std::path::PathBuf;

use drystone_client::AdminError;
use drystone_localstack_tests::process::{self, Signal};
use drystone_localstack_tests::{Cluster, WAIT_TIMEOUT, Workload, wait_until};
use drystone_protocol::admin::ErrorCode;
use drystone_protocol::features::{INITIAL_FEATURE_VERSION, LATEST_FEATURE_VERSION};
use drystone_protocol::jobs::JobRequest;
use tokio::process::{Child, Command};

const AGENT_COUNT: usize = 3;

#[derive(Clone, Copy)]
enum Release {
    Previous,
    Current,
}

impl Release {
    fn build_command(self) -> Command {
        match self {
            Self::Current => process::build_drystone_command(),
            Self::Previous => {
                let binary = std::env::var_os("DRYSTONE_PREVIOUS_BINARY").expect("run `make test-upgrade`");
                process::build_isolated_command(PathBuf::from(binary))
            }
        }
    }
}

/// A controller and agents in separate processes, each of which can be restarted on either release.
struct MixedCluster {
    controller: Option<Child>,
    agents: [Option<Child>; AGENT_COUNT],
    controller_address: String,
    /// Each agent's address flags, which stay the same across restarts.
    agent_flags: Vec<Vec<String>>,
    cluster: Cluster,
}

fn allocate_address() -> String {
    format!("127.0.0.1:{}", process::allocate_port())
}

fn build_agent_flags(redis_address: &str) -> Vec<String> {
    let other_flags = ["entry", "peer", "http"].map(|port| format!("--{port}-listen={}", allocate_address()));
    other_flags.into_iter().chain([format!("--listen={redis_address}")]).collect()
}

async fn stop_process(child: Option<Child>) {
    if let Some(mut child) = child {
        process::send_signal(child.id().unwrap(), Signal::TERM);
        child.wait().await.unwrap();
    }
}

impl MixedCluster {
    async fn start(release: Release) -> Self {
        let redis_addresses: [String; AGENT_COUNT] = std::array::from_fn(|_| allocate_address());
        let mut cluster = Cluster::new(&[]);
        cluster.redis_address = redis_addresses.join(",");
        std::fs::create_dir(cluster.get_path("backups")).unwrap();
        let mut mixed = Self {
            controller: None,
            agents: Default::default(),
            controller_address: allocate_address(),
            agent_flags: redis_addresses.iter().map(|address| build_agent_flags(address)).collect(),
            cluster,
        };

        mixed.spawn_controller(release);
        for index in 0..AGENT_COUNT {
            mixed.spawn_agent(index, release);
        }
        mixed.cluster.wait_until_settled(AGENT_COUNT).await;
        mixed
    }

    fn build_controller_command(&self, release: Release) -> Command {
        let admin_address = self.cluster.admin_url.trim_start_matches("http://");
        let mut command = release.build_command();
        command.args(["controller", "--partitions=6", "--admin-listen", admin_address]);
        command.args(["--agent-listen", &self.controller_address]).arg("--dir").arg(self.cluster.get_path("state"));
        command
    }

    fn build_agent_command(&self, index: usize, release: Release) -> Command {
        let id = format!("agent-{index}");
        let mut command = release.build_command();
        command.args(["agent", "--id", &id, "--zone", &id, "--controller", &self.controller_address]);
        command.arg(format!("--backups=file://{}", self.cluster.get_path("backups").display()));
        command.args(&self.agent_flags[index]).arg("--dir").arg(self.cluster.get_path(&id));
        command
    }

    fn spawn_controller(&mut self, release: Release) {
        let log = self.cluster.open_log("controller");
        self.controller = Some(self.build_controller_command(release).stderr(log).spawn().unwrap());
    }

    fn spawn_agent(&mut self, index: usize, release: Release) {
        let log = self.cluster.open_log(&format!("agent-{index}"));
        self.agents[index] = Some(self.build_agent_command(index, release).stderr(log).spawn().unwrap());
    }

    async fn restart_controller(&mut self, release: Release, workload: &Workload) {
        stop_process(self.controller.take()).await;
        self.spawn_controller(release);
        self.cluster.wait_until_settled(AGENT_COUNT).await;
        workload.wait_for_progress().await;
    }

    async fn restart_agents(&mut self, indexes: std::ops::Range<usize>, release: Release, workload: &Workload) {
        for index in indexes {
            stop_process(self.agents[index].take()).await;
            self.spawn_agent(index, release);
            self.cluster.wait_until_settled(AGENT_COUNT).await;
            workload.wait_for_progress().await;
        }
    }

    async fn run_previous_cli(&self, command_line: &str) -> String {
        let mut command = Release::Previous.build_command();
        command.args(command_line.split(' ')).env("DRYSTONE_ADMIN", &self.cluster.admin_url);
        process::run_and_assert_success(&mut command).await
    }

    async fn wait_for_latest_feature_version(&self) {
        wait_until("the feature version is raised", async || {
            (self.cluster.get_status().await.feature_version == LATEST_FEATURE_VERSION).then_some(())
        })
        .await;
    }
}

#[tokio::test]
#[ignore = "needs the previous release's binary: run `make test-upgrade`"]
async fn a_rolling_upgrade_under_load_raises_the_feature_version_only_after_the_last_agent() {
    let mut mixed = MixedCluster::start(Release::Previous).await;
    let workload = Workload::start(&mixed.cluster, WAIT_TIMEOUT).await;
    mixed.restart_controller(Release::Current, &workload).await;
    mixed.cluster.run_cli("config set feature-upgrade-delay 1s").await;
    mixed.restart_agents(0..AGENT_COUNT - 1, Release::Current, &workload).await;

    // Both releases' CLIs work while the agents run different releases.
    for command_line in ["backup now", "verify"] {
        mixed.cluster.run_cli(command_line).await;
        mixed.run_previous_cli(command_line).await;
    }
    mixed.run_previous_cli("backup restore --table default --as by-previous").await;
    mixed.cluster.run_cli("backup restore --table default --as by-current").await;

    let result = mixed.cluster.create_admin_client().start_job(&JobRequest::Decommission).await;
    assert_eq!(result.unwrap_err().downcast::<AdminError>().unwrap().get_code(), ErrorCode::FeatureUnavailable);
    let status = mixed.cluster.get_status().await;
    assert_eq!(status.feature_version, INITIAL_FEATURE_VERSION);
    assert!(status.feature_upgrade_blocker.unwrap().contains("agent-2"));

    mixed.restart_agents(AGENT_COUNT - 1..AGENT_COUNT, Release::Current, &workload).await;
    mixed.wait_for_latest_feature_version().await;
    workload.finish(&mixed.cluster).await;
    mixed.run_previous_cli("status").await;
}

#[tokio::test]
#[ignore = "needs the previous release's binary: run `make test-upgrade`"]
async fn a_rollback_under_load_succeeds_before_the_feature_version_is_raised() {
    let mut mixed = MixedCluster::start(Release::Previous).await;
    let workload = Workload::start(&mixed.cluster, WAIT_TIMEOUT).await;
    mixed.restart_agents(0..AGENT_COUNT, Release::Current, &workload).await;
    mixed.restart_controller(Release::Current, &workload).await;

    // The previous release must be able to read a stored job, a new setting and a new backup.
    mixed.cluster.run_cli("config set max-feature-version 1").await;
    mixed.cluster.run_cli("backup now").await;
    assert_eq!(mixed.cluster.get_status().await.feature_version, INITIAL_FEATURE_VERSION);

    mixed.restart_controller(Release::Previous, &workload).await;
    mixed.restart_agents(0..AGENT_COUNT, Release::Previous, &workload).await;
    for command_line in ["verify", "backup verify", "backup now", "config set moves-per-host 3"] {
        mixed.run_previous_cli(command_line).await;
    }

    // `finish` runs the current CLI's `verify`, which needs the current controller.
    mixed.restart_controller(Release::Current, &workload).await;
    workload.finish(&mixed.cluster).await;
}

#[tokio::test]
#[ignore = "needs the previous release's binary: run `make test-upgrade`"]
async fn the_previous_release_is_refused_after_the_feature_version_is_raised() {
    let mut mixed = MixedCluster::start(Release::Previous).await;
    let workload = Workload::start(&mixed.cluster, WAIT_TIMEOUT).await;
    mixed.restart_controller(Release::Current, &workload).await;
    mixed.restart_agents(0..AGENT_COUNT, Release::Current, &workload).await;
    mixed.cluster.run_cli("config set feature-upgrade-delay 1s").await;
    mixed.wait_for_latest_feature_version().await;

    // The controller refuses an agent that has an empty directory.
    mixed.agent_flags.push(build_agent_flags(&allocate_address()));
    let mut command = mixed.build_agent_command(AGENT_COUNT, Release::Previous);
    let _refused_agent = command.stderr(mixed.cluster.open_log("refused")).spawn().unwrap();
    let find_refusal = async || mixed.cluster.read_log("refused").contains("feature version").then_some(());
    wait_until("the agent logs that it is refused", find_refusal).await;
    assert_eq!(mixed.cluster.get_status().await.hosts.len(), AGENT_COUNT);

    // An agent refuses an upgraded directory, and leaves it intact.
    stop_process(mixed.agents[0].take()).await;
    process::assert_fails(&mut mixed.build_agent_command(0, Release::Previous), "newer").await;
    mixed.restart_agents(0..1, Release::Current, &workload).await;

    // A controller refuses the upgraded state.
    stop_process(mixed.controller.take()).await;
    process::assert_fails(&mut mixed.build_controller_command(Release::Previous), "newer").await;
    mixed.restart_controller(Release::Current, &workload).await;
    workload.finish(&mixed.cluster).await;
}
