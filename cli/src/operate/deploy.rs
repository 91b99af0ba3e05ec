//! `drystone deploy`: a rolling deploy.
//!
//! The controller stores the progress and moves the masters. The user's command runs in this process.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::process::Stdio;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use drystone_client::AdminClient;
use drystone_protocol::admin::{HostState, HostStatus, Status, TableStatus};
use drystone_protocol::operations::Operation;
use drystone_protocol::topology::split_host_port;
use drystone_protocol::{HostId, TableKind};
use futures::StreamExt;
use tokio::time::sleep;

use super::run_operation;
use crate::options;
use crate::output::{is_json_mode, print_message, print_note};

/// The time for routers to read a shard map without the paused hosts, and for a stopping agent to report its shutdown.
const PROPAGATION_DELAY: Duration = Duration::from_millis(750);
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// A wait that lasts longer than this prints its reason once.
const SLOW_WAIT_THRESHOLD: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum GroupingLevel {
    Zone,
    Rack,
    Host,
}

#[derive(clap::Args)]
#[command(after_help = "The command runs on this machine, once for each host, with DRYSTONE_HOST, DRYSTONE_HOST_IP, \
    DRYSTONE_HOST_ADDRESS, DRYSTONE_HOST_ZONE, DRYSTONE_HOST_RACK and, under `dev`, DRYSTONE_HOST_PID set. For example:\n\n  \
    drystone deploy -- sh -c 'ssh \"$DRYSTONE_HOST_IP\" sudo systemctl restart drystone'")]
pub struct DeployArgs {
    /// The unit of hosts that are deployed together [default: the largest unit whose hosts share no partition]
    #[arg(long = "by", value_name = "BY")]
    grouping_level: Option<GroupingLevel>,
    /// The maximum number of concurrent commands within a group
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..))]
    parallel: u16,
    /// The timeout of each command and of each wait
    #[arg(long, value_name = "TIME", default_value = "15m", value_parser = options::parse_duration)]
    timeout: Duration,
    /// Resume a halted deploy, skipping the hosts that are already deployed
    #[arg(long)]
    resume: bool,
    /// Proceed even though tables with fewer than three replicas stall while their hosts restart
    #[arg(long)]
    stall_small_tables: bool,
    /// Abort a halted deploy, and return its paused hosts to service
    #[arg(long, conflicts_with_all = ["command", "resume"])]
    abort: bool,
    #[arg(last = true, required_unless_present = "abort")]
    command: Vec<OsString>,
}

struct DeployRunner<'a> {
    admin: &'a AdminClient,
    args: DeployArgs,
    /// Identifies this process as the owner of the deploy in the controller's state.
    token: u64,
}

pub async fn run_deploy(admin: &AdminClient, args: DeployArgs) -> Result<()> {
    if args.abort {
        return run_operation(admin, Operation::EndDeploy { token: None }).await;
    }

    let status = admin.get_status().await?;
    let would_stall =
        |table: &&TableStatus| table.kind != TableKind::Cache && !table.kind.can_tolerate_host_stop(table.replicas);
    if !args.stall_small_tables
        && let Some(table) = status.tables.iter().find(would_stall)
    {
        bail!(
            "table {} has too few replicas ({}), so it stalls while a host restarts: pass --stall-small-tables",
            table.name,
            table.replicas
        );
    }

    let runner = DeployRunner { admin, args, token: fastrand::u32(..).into() };
    admin.apply_operation(&Operation::BeginDeploy { token: runner.token, resume: runner.args.resume }).await?;
    let result = runner.deploy_all_groups().await;
    if result.is_err() {
        // If this request fails too, the controller eventually detects that the deploy has stopped.
        admin.apply_operation(&Operation::HaltDeploy { token: runner.token }).await.ok();
    }
    result.context("the deploy has halted. Run it again with --resume, or cancel it with --abort")
}

impl DeployRunner<'_> {
    async fn deploy_all_groups(&self) -> Result<()> {
        let status = self.admin.get_status().await?;
        let progress = status.deploy.clone().unwrap_or_default();
        let mut groups = group_hosts(&status, self.args.grouping_level);
        for hosts in groups.values_mut() {
            hosts.retain(|host| !progress.done.contains(host) && !progress.paused.contains(host));
        }

        // A resumed deploy starts with the hosts that were paused when it halted.
        let halted_group = ("halted group".to_owned(), progress.paused);
        for (group_name, hosts) in std::iter::once(halted_group).chain(groups) {
            if hosts.is_empty() {
                continue;
            }
            let plural_suffix = if hosts.len() == 1 { "" } else { "s" };
            print_note(format!("{group_name}: {} host{plural_suffix}", hosts.len()));
            self.deploy_group(&hosts).await?;
        }

        let operation = Operation::EndDeploy { token: Some(self.token) };
        let result =
            self.retry_request("the controller", async || self.admin.apply_operation(&operation).await).await?;
        print_message(result.message)
    }

    async fn deploy_group(&self, hosts: &BTreeSet<HostId>) -> Result<()> {
        self.set_paused_hosts("the hosts to be safe to stop", hosts.clone()).await?;
        let status = self
            .wait_for_hosts("the masters to move", hosts, |status, host| self.has_handed_over_masters(status, host))
            .await?;
        sleep(PROPAGATION_DELAY).await;

        let deployed_hosts = status.deploy.map(|deploy| deploy.done).unwrap_or_default();
        let pending_hosts =
            status.hosts.iter().filter(|host| hosts.contains(&host.id) && !deployed_hosts.contains(&host.id));

        // After a failure, no more commands are started, but the running ones are allowed to finish.
        let has_failed = &AtomicBool::new(false);
        let host_deploys = futures::stream::iter(pending_hosts.take_while(|_| !has_failed.load(Relaxed)))
            .map(async |host| self.deploy_host(host).await.inspect_err(|_| has_failed.store(true, Relaxed)));
        let results: Vec<Result<()>> = host_deploys.buffer_unordered(self.args.parallel.into()).collect().await;
        for result in results {
            result?;
        }

        sleep(PROPAGATION_DELAY).await;
        self.wait_for_hosts("the hosts to report", hosts, |_, host| host.state != HostState::Silent).await?;

        // Unpause first: a paused host is assigned no replicas, and a table that was created during the deploy may need
        // this host before the cluster can settle.
        self.set_paused_hosts("the controller", BTreeSet::new()).await?;
        self.wait_for_hosts("the hosts to catch up", hosts, |status, _| status.settled).await?;
        Ok(())
    }

    /// Whether `host` is the master of no partition. Cache tables are ignored and, with `--stall-small-tables`, so are
    /// partitions that have no follower.
    fn has_handed_over_masters(&self, status: &Status, host: &HostStatus) -> bool {
        status
            .tables
            .iter()
            .filter(|table| table.kind != TableKind::Cache)
            .flat_map(|table| &table.partitions)
            .filter(|partition| partition.master.as_ref() == Some(&host.id))
            .all(|partition| self.args.stall_small_tables && partition.followers.is_empty())
    }

    /// Pauses `hosts`, and unpauses all other hosts.
    async fn set_paused_hosts(&self, wait_description: &str, hosts: BTreeSet<HostId>) -> Result<()> {
        let operation =
            Operation::PauseHosts { token: self.token, hosts, stall_small_tables: self.args.stall_small_tables };
        self.retry_request(wait_description, async || self.admin.apply_operation(&operation).await).await?;
        Ok(())
    }

    /// Runs the user's command for `host`, and records the host as deployed.
    ///
    /// The host's attributes are passed in environment variables, never in arguments, where a shell could evaluate them.
    async fn deploy_host(&self, host: &HostStatus) -> Result<()> {
        let program = &self.args.command[0];
        let mut command = tokio::process::Command::new(program);
        if is_json_mode() {
            command.stdout(std::io::stderr());
        }
        command.args(&self.args.command[1..]).stdin(Stdio::null()).kill_on_drop(true).envs([
            ("DRYSTONE_HOST", &*host.id.0),
            ("DRYSTONE_HOST_IP", split_host_port(&host.address).0),
            ("DRYSTONE_HOST_ADDRESS", &host.address),
            ("DRYSTONE_HOST_ZONE", &host.zone),
            ("DRYSTONE_HOST_RACK", host.rack.as_deref().unwrap_or_default()),
            ("DRYSTONE_HOST_PID", &host.pid.map(|pid| pid.to_string()).unwrap_or_default()),
        ]);

        let timeout = humantime::format_duration(self.args.timeout);
        let exit_status = tokio::time::timeout(self.args.timeout, command.status())
            .await
            .with_context(|| format!("the command timed out on {} after {timeout}", host.id))?
            .with_context(|| format!("cannot run {}", program.display()))?;
        ensure!(exit_status.success(), "the command failed on {} ({exit_status})", host.id);

        let operation = Operation::Deployed { token: self.token, host: host.id.clone() };
        let result =
            self.retry_request("the controller", async || self.admin.apply_operation(&operation).await).await?;
        print_note(format!("  {}", result.message));
        Ok(())
    }

    /// Polls the status until `is_ready` is true for all of `hosts`. A host that has left the cluster is ignored.
    async fn wait_for_hosts(
        &self,
        wait_description: &str,
        hosts: &BTreeSet<HostId>,
        is_ready: impl Fn(&Status, &HostStatus) -> bool,
    ) -> Result<Status> {
        self.retry_request(wait_description, async || {
            let status = self.admin.get_status().await?;
            let are_all_ready =
                status.hosts.iter().filter(|host| hosts.contains(&host.id)).all(|host| is_ready(&status, host));
            ensure!(are_all_ready, "{}", status.get_problem_messages().join("; "));
            Ok(status)
        })
        .await
    }

    /// Retries `send_request` until it succeeds or `--timeout` elapses, so that the deploy survives a controller
    /// failover. Fails immediately if `self.token` no longer owns the deploy.
    async fn retry_request<T>(&self, wait_description: &str, send_request: impl AsyncFn() -> Result<T>) -> Result<T> {
        let start_time = Instant::now();
        let mut has_printed_reason = false;
        loop {
            let error = match send_request().await {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };

            if let Ok(status) = self.admin.get_status().await
                && status.deploy.is_none_or(|deploy| deploy.token != self.token)
            {
                bail!("the deploy was aborted, or another process resumed it");
            }
            if start_time.elapsed() >= self.args.timeout {
                let timeout = humantime::format_duration(self.args.timeout);
                return Err(error.context(format!("timed out after {timeout} waiting for {wait_description}")));
            }

            if start_time.elapsed() > SLOW_WAIT_THRESHOLD && !has_printed_reason {
                has_printed_reason = true;
                print_note(format!("  waiting for {wait_description}: {error:#}"));
            }
            sleep(RETRY_INTERVAL).await;
        }
    }
}

/// Groups the hosts, by group name, at `requested_level` or else at the largest safe level.
fn group_hosts(status: &Status, requested_level: Option<GroupingLevel>) -> BTreeMap<String, BTreeSet<HostId>> {
    let largest_safe_level =
        [GroupingLevel::Zone, GroupingLevel::Rack].into_iter().find(|level| is_safe_grouping(status, *level));
    let level = requested_level.or(largest_safe_level).unwrap_or(GroupingLevel::Host);

    let mut groups: BTreeMap<String, BTreeSet<HostId>> = BTreeMap::new();
    for (host, group_name) in build_group_names(status, level) {
        groups.entry(group_name).or_default().insert(host.clone());
    }
    groups
}

/// Whether each partition spans at least three groups, or one group per replica if it has fewer than three.
///
/// Stopping one group must leave each partition with two copies and a majority.
fn is_safe_grouping(status: &Status, level: GroupingLevel) -> bool {
    let group_names = build_group_names(status, level);
    status.iter_partitions().all(|partition| {
        let groups: BTreeSet<_> = partition.iter_hosts().map(|host| group_names.get(host)).collect();
        groups.len() >= partition.iter_hosts().count().min(3)
    })
}

fn build_group_names(status: &Status, level: GroupingLevel) -> BTreeMap<&HostId, String> {
    let format_group_name = |host: &HostStatus| match (level, &host.rack) {
        (GroupingLevel::Zone, _) => format!("zone {}", host.zone),
        (GroupingLevel::Rack, Some(rack)) => format!("rack {rack} of {}", host.zone),
        (GroupingLevel::Rack | GroupingLevel::Host, _) => format!("host {}", host.id),
    };
    status.hosts.iter().map(|host| (&host.id, format_group_name(host))).collect()
}
