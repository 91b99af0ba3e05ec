//! The `drystone` command line: parses the arguments and connects the other crates.
//!
//! A service is this program with additional Redis commands and a background task: see [`Program`].

mod access;
mod agent;
mod bucket_url;
mod confirmation;
mod controller;
mod data;
#[cfg(feature = "dev")]
mod dev;
#[cfg(feature = "drill")]
mod drill;
mod environment;
mod events;
mod exit;
mod jobs;
mod operate;
mod options;
mod output;
mod progress;
mod secrets;

use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use drystone_agent::Commands;
pub use drystone_agent::{
    Abort, Agent, Bytes, Command, Cursor, EntryPage, Error, Keys, Reply, Transaction, Value, integer,
};
use futures::future::LocalBoxFuture;
use tracing_subscriber::EnvFilter;

use crate::access::AccessArgs;
pub use crate::bucket_url::UrlBucketOpener;

#[cfg(feature = "mimalloc")]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const GETTING_STARTED_HELP: &str = if cfg!(feature = "dev") {
    "Start with `drystone dev`, which runs a whole cluster on this machine.\n\n"
} else {
    ""
};

type ServiceTask = Box<dyn FnOnce(Agent) -> LocalBoxFuture<'static, Result<()>>>;

/// The `drystone` program, with all of its subcommands.
///
/// The commands and the task that are added here run in `agent`, and in the agents that `dev` starts.
#[derive(Default)]
pub struct Program {
    commands: Commands,
    task: Option<ServiceTask>,
}

/// A partitioned, replicated RocksDB cluster that manages itself on an Auto Scaling group.
#[derive(Parser)]
#[command(version, after_help = format!("{GETTING_STARTED_HELP}{}", exit::EXIT_CODES_HELP))]
struct Cli {
    /// Print the result as JSON. An error is printed as JSON on standard error
    #[arg(long, global = true, help_heading = "Output")]
    json: bool,
    /// The format of the logs, which go to standard error. DRYSTONE_LOG filters them
    #[arg(long, global = true, help_heading = "Output", default_value = "text", value_parser = ["text", "json"])]
    log_format: String,
    #[command(flatten)]
    access: AccessArgs,
    #[command(subcommand)]
    command: CliCommand,
}

#[derive(Subcommand)]
enum CliCommand {
    /// Run a controller, a local Auto Scaling group and its agents on this machine
    #[command(after_help = "Examples:\n  drystone dev\n  drystone dev --dir six --hosts 6 --durability async")]
    #[cfg(feature = "dev")]
    Dev(dev::DevArgs),
    /// Start a cluster on this machine, inject faults under load, and check the client histories for linearizability
    #[cfg(feature = "drill")]
    Drill(drill::DrillArgs),
    /// Run a controller
    #[command(after_help = "Example:\n  drystone controller --dir state --partitions 16")]
    Controller(controller::ControllerArgs),
    /// Run one host's agent
    #[command(after_help = "Example:\n  drystone agent --id a --zone one --dir data --backups /mnt/backups")]
    Agent(agent::AgentArgs),
    #[command(flatten)]
    Operate(operate::OperatorCommand),
    #[command(flatten)]
    Data(data::DataCommand),
    /// List, wait for or cancel the controller's jobs: backups, restores, verifications and recoveries
    #[command(subcommand)]
    Job(jobs::JobCommand),
    /// Create, read or rotate the cluster's keys
    #[command(subcommand)]
    Secrets(secrets::SecretsCommand),
    /// Print completions for a shell
    #[command(after_help = "Example:\n  drystone completions bash > /etc/bash_completion.d/drystone")]
    Completions { shell: clap_complete::Shell },
}

impl Program {
    /// Adds a Redis command, or replaces the command that has the same name.
    #[must_use]
    pub fn command(mut self, command: Command) -> Self {
        self.commands.add(command);
        self
    }

    /// Runs `task` concurrently with the agent on every host.
    ///
    /// If `task` returns an error, the agent hands over its masters and exits.
    #[must_use]
    pub fn task(self, task: impl AsyncFnOnce(Agent) -> Result<()> + 'static) -> Self {
        Self { task: Some(Box::new(|agent| Box::pin(async move { task(agent).await }))), ..self }
    }

    /// Parses the command line, runs the subcommand and returns the process's exit code.
    pub fn main(self) -> ExitCode {
        let matches = build_parser().get_matches();
        let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
        init_logging(&cli.log_format);
        output::set_json_mode(cli.json);

        // A panic in one task means a broken invariant, so the other tasks must not keep running. The data commands are
        // exempt: a parser library may panic on a corrupt input file, and they report that panic as an input error.
        if !matches!(cli.command, CliCommand::Data(_)) {
            abort_on_panic();
        }

        exit::report_result(self.run_subcommand(cli))
    }

    fn run_subcommand(self, cli: Cli) -> Result<()> {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(2)
            .max_blocking_threads(64)
            .enable_all()
            .build()?;

        let result = runtime.block_on(async {
            match cli.command {
                #[cfg(feature = "dev")]
                CliCommand::Dev(args) => dev::run_dev_cluster(args, &cli.access, &cli.log_format).await,
                #[cfg(feature = "drill")]
                CliCommand::Drill(args) => drill::run_drill(args).await,
                CliCommand::Controller(args) => controller::run_controller(args, &cli.access).await,
                CliCommand::Agent(args) => agent::run_agent(args, &cli.access, self).await,
                CliCommand::Operate(command) => operate::run_command(&cli.access.create_admin_client()?, command).await,
                CliCommand::Data(command) => data::run_command(&cli.access.create_admin_client()?, command).await,
                CliCommand::Job(command) => jobs::run_command(&cli.access.create_admin_client()?, command).await,
                CliCommand::Secrets(command) => secrets::run_command(&cli.access, command),
                CliCommand::Completions { shell } => {
                    let mut script = Vec::new();
                    clap_complete::generate(shell, &mut build_parser(), "drystone", &mut script);
                    output::print_raw(String::from_utf8(script)?)
                }
            }
        });

        runtime.shutdown_timeout(std::time::Duration::from_secs(1));
        result
    }
}

fn build_parser() -> clap::Command {
    environment::add_flag_variables(Cli::command(), "DRYSTONE")
}

fn init_logging(log_format: &str) {
    let filter = EnvFilter::try_from_env("DRYSTONE_LOG").unwrap_or_else(|_| "warn,drystone=info".into());
    let subscriber = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .with_writer(std::io::stderr)
        .log_internal_errors(false);

    if log_format == "json" {
        subscriber.json().flatten_event(true).init();
    } else {
        subscriber.with_ansi(std::io::stderr().is_terminal()).init();
    }
}

fn abort_on_panic() {
    let default_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic_info| {
        default_hook(panic_info);
        std::process::abort();
    }));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check_examples(command: &clap::Command) {
        for subcommand in command.get_subcommands() {
            check_examples(subcommand);
        }

        let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
        let examples: Vec<&str> = help.lines().filter(|line| line.starts_with("  drystone ")).collect();
        assert!(command.has_subcommands() || !examples.is_empty(), "{} has no example", command.get_name());

        for example in examples {
            let arguments = example.split_whitespace().take_while(|token| !["#", ">", "|", "&&"].contains(token));
            build_parser().try_get_matches_from(arguments).unwrap_or_else(|error| panic!("{example}: {error}"));
        }
    }

    #[test]
    fn every_command_has_an_example_that_parses() {
        check_examples(&build_parser());
    }
}
