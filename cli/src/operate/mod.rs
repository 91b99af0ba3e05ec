//! Operator subcommands. All except `plan FILE` call the admin API of a running controller.

mod deploy;
mod format;
mod plan;
mod recovery;
mod shard_map;
mod table;

use std::time::Duration;

use crate::jobs;
use anyhow::{Context, Result, ensure};
use drystone_client::{AdminClient, AdminError};
use drystone_protocol::HostId;
use drystone_protocol::jobs::JobRequest;
use drystone_protocol::operations::Operation;
use serde_json::json;

use crate::exit::CheckFailed;
use crate::progress::ProgressReporter;
use crate::{options, output};

#[derive(clap::Subcommand)]
pub enum OperatorCommand {
    /// Show problems, with the controller's response and the operator's next step, then hosts, tables and moves
    #[command(after_help = "Examples:\n  drystone status\n  drystone status --check --json")]
    Status {
        /// Exit with code 4 if a problem requires operator action
        #[arg(long)]
        check: bool,
    },
    /// Wait until every replica of every partition is caught up, and no moves are pending
    #[command(after_help = "Example:\n  drystone wait --hosts 6 --timeout 10m")]
    Wait {
        /// Also wait until exactly this many hosts are live
        #[arg(long, value_name = "N")]
        hosts: Option<usize>,
        /// The maximum time to wait
        #[arg(long, value_name = "TIME", default_value = "60s", value_parser = humantime::parse_duration)]
        timeout: Duration,
    },
    /// Set the group's desired size
    #[command(after_help = "Example:\n  drystone scale 6 && drystone wait --hosts 6")]
    Scale { hosts: usize },
    /// Check that each partition's replicas contain the same data
    #[command(after_help = "Example:\n  drystone verify")]
    Verify,
    /// Show the controller's recent decisions and their reasons
    #[command(after_help = "Example:\n  drystone events")]
    Events,
    /// Show or change the cluster's settings
    #[command(subcommand)]
    Config(ConfigCommand),
    /// Create, list, alter or drop tables
    #[command(subcommand)]
    Table(table::TableCommand),
    /// Drain or replace a host, or check whether it can stop
    #[command(subcommand)]
    Host(HostCommand),
    /// Suspend or resume balancing, dropping and terminating. Failover and repairs continue
    #[command(after_help = "Example:\n  drystone maintenance on")]
    Maintenance {
        #[arg(value_parser = ["on", "off"])]
        state: String,
    },
    /// Run a command for each host, zone by zone, after moving its masters to other hosts
    Deploy(deploy::DeployArgs),
    /// Print which host serves which partition, in Rocksplicator's format
    #[command(after_help = "Example:\n  drystone shard-map --watch --output shards.json")]
    ShardMap(shard_map::ShardMapArgs),
    /// Preview the placement that a cluster would converge to
    #[command(after_help = "Examples:\n  drystone plan --hosts 9\n  drystone plan saved-status.json")]
    Plan(plan::PlanArgs),
    /// Recover partitions whose voters are permanently lost, from a remaining replica or a backup
    #[command(after_help = "Examples:\n  drystone recover\n  drystone recover default/3")]
    Recover(recovery::RecoverArgs),
    /// Rebuild the controller's state from the agents, after ZooKeeper has lost it
    #[command(after_help = "Example:\n  drystone rebuild-state")]
    RebuildState(recovery::RebuildStateArgs),
}

#[derive(clap::Subcommand)]
pub enum ConfigCommand {
    /// Show all settings, or the value of one setting
    #[command(after_help = "Examples:\n  drystone config get\n  drystone config get rebalance-delay")]
    Get { name: Option<String> },
    /// Change a setting, with immediate effect. The value `default` removes the override
    #[command(after_help = "Example:\n  drystone config set rebalance-delay 10m")]
    Set { name: String, value: String },
}

#[derive(clap::Subcommand)]
pub enum HostCommand {
    /// Move a host's masters and replicas to other hosts, and leave it running
    #[command(after_help = "Example:\n  drystone host drain i-0123456789abcdef0")]
    Drain { id: String },
    /// Make a host eligible for masters and replicas again, and cancel its reservation
    #[command(after_help = "Example:\n  drystone host undrain i-0123456789abcdef0")]
    Undrain { id: String },
    /// Launch a new host in the group, drain this host to it, and terminate this host
    #[command(after_help = "Example:\n  drystone host replace i-0123456789abcdef0")]
    Replace { id: String },
    /// Succeed only if stopping a host now leaves every partition writable, and reserve it: other callers count it as stopped
    #[command(after_help = "Example:\n  drystone host can-stop i-0123456789abcdef0 --for 20m")]
    CanStop {
        id: String,
        /// The duration of the reservation. It also ends when the agent restarts
        #[arg(long = "for", value_name = "TIME", default_value = "10m", value_parser = options::parse_duration)]
        duration: Duration,
    },
}

pub async fn run_command(admin: &AdminClient, command: OperatorCommand) -> Result<()> {
    match command {
        OperatorCommand::Status { check } => {
            let status = admin.get_status().await?;
            // A failed check takes precedence over an output error, because a broken pipe exits with code 0.
            let print_result = output::print_result_with(&status, format::write_status);
            ensure!(!check || !status.needs_operator_action(), CheckFailed(status.summary));
            print_result
        }
        OperatorCommand::Wait { hosts, timeout } => {
            let progress = ProgressReporter::new_indeterminate("Waiting");
            let status = admin
                .wait_until_settled_with_progress(hosts, timeout, |reason| progress.set_progress(0, reason.to_string()))
                .await?;
            drop(progress);

            let host_count = status.iter_live_hosts().count();
            output::print_result(
                &json!({"settled": true, "hosts": host_count}),
                format!("Settled, with {host_count} live hosts."),
            )
        }
        OperatorCommand::Scale { hosts } => {
            admin.scale_group(hosts).await?;
            output::print_result(
                &json!({"hosts": hosts}),
                format!("The desired size is {hosts}. `drystone wait` returns when the data has moved."),
            )
        }
        OperatorCommand::Verify => verify_replicas(admin).await,
        OperatorCommand::Events => output::print_result_with(&admin.get_events().await?, |events, writer| {
            for event in events {
                writeln!(writer, "{}  {}", event.time, event.message)?;
            }
            Ok(())
        }),
        OperatorCommand::Config(command) => run_config_command(admin, command).await,
        OperatorCommand::Host(command) => run_host_command(admin, command).await,
        OperatorCommand::Maintenance { state } => {
            run_operation(admin, Operation::Maintenance { on: state == "on" }).await
        }
        OperatorCommand::Table(command) => table::run_command(admin, command).await,
        OperatorCommand::Deploy(args) => deploy::run_deploy(admin, args).await,
        OperatorCommand::ShardMap(args) => shard_map::export_shard_map(admin, args).await,
        OperatorCommand::Plan(args) => plan::print_plan(admin, args).await,
        OperatorCommand::Recover(args) => recovery::recover_partitions(admin, args).await,
        OperatorCommand::RebuildState(args) => recovery::rebuild_state(admin, args).await,
    }
}

async fn verify_replicas(admin: &AdminClient) -> Result<()> {
    let result = jobs::run_job(admin, &JobRequest::Verify).await?;
    let print_result = output::print_result_with(&result.verified_partitions, |results, writer| {
        format::write_verify_results(results, writer)
    });
    if result.is_truncated {
        eprintln!("The leader has changed, so only some of the {} partitions are listed.", result.partition_count);
    }
    ensure!(result.partition_count > 0, "the cluster has no partitions");
    jobs::check_verification(&result)?;
    print_result
}

async fn run_config_command(admin: &AdminClient, command: ConfigCommand) -> Result<()> {
    match command {
        ConfigCommand::Get { name: None } => {
            output::print_result_with(&admin.get_config().await?, |settings, writer| {
                for setting in settings {
                    writeln!(writer, "{}\t{}\t{}", setting.name, setting.value, setting.about)?;
                }
                Ok(())
            })
        }
        ConfigCommand::Get { name: Some(name) } => {
            let settings = admin.get_config().await?;
            let setting = settings
                .into_iter()
                .find(|setting| setting.name == name)
                .with_context(|| format!("{name:?} is not a setting: `drystone config get` lists them"))?;
            output::print_result(&setting, &setting.value)
        }
        ConfigCommand::Set { name, value } => run_operation(admin, Operation::Set { name, value }).await,
    }
}

async fn run_host_command(admin: &AdminClient, command: HostCommand) -> Result<()> {
    match command {
        HostCommand::Drain { id } => run_operation(admin, Operation::Drain { host: HostId::from(id) }).await,
        HostCommand::Undrain { id } => run_operation(admin, Operation::Undrain { host: HostId::from(id) }).await,
        HostCommand::Replace { id } => run_operation(admin, Operation::Replace { host: HostId::from(id) }).await,
        HostCommand::CanStop { id, duration } => {
            let operation = Operation::CanStop { host: HostId::from(id), seconds: duration.as_secs().max(1) };
            run_operation(admin, operation).await.map_err(|error| match error.downcast_ref() {
                Some(AdminError::Rejected(reason)) => CheckFailed(reason.to_string()).into(),
                _ => error,
            })
        }
    }
}

/// Applies `operation`, and prints the controller's message.
async fn run_operation(admin: &AdminClient, operation: Operation) -> Result<()> {
    let result = admin.apply_operation(&operation).await?;
    output::print_message(result.message)
}
