//! Flags, value parsers and process setup that several subcommands share.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
pub use drystone_controller::settings::{parse_duration, parse_size};
use drystone_controller::state::zookeeper::{ConnectString, Ensemble};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

const DEFAULT_ZOOKEEPER_ROOT: &str = "/drystone/default";

#[derive(clap::Args)]
pub struct ZooKeeperArgs {
    /// HOST:PORT[,HOST:PORT...][/ROOT]. Each cluster needs a separate root [default root: /drystone/default]
    #[arg(long, env = "DRYSTONE_ZOOKEEPER", value_name = "CONNECT", requires = "zookeeper_password_file")]
    pub zookeeper: Option<ConnectString>,
    /// A file with the password that protects the root. Controllers and agents use the same password
    #[arg(long, env = "DRYSTONE_ZOOKEEPER_PASSWORD_FILE", value_name = "FILE")]
    zookeeper_password_file: Option<PathBuf>,
}

impl ZooKeeperArgs {
    /// Reads the password file and returns the connection settings, or `None` without `--zookeeper`.
    pub fn load_ensemble(&self) -> Result<Option<Ensemble>> {
        let Some(ConnectString { servers, root }) = self.zookeeper.clone() else { return Ok(None) };
        let Some(password_file) = &self.zookeeper_password_file else { return Ok(None) };

        let root = root.unwrap_or_else(|| DEFAULT_ZOOKEEPER_ROOT.to_owned());
        let password = read_secret_file(password_file)?;
        Ok(Some(Ensemble { servers, root, password }))
    }
}

/// Reads a file that contains one secret, ignoring a byte-order mark and surrounding whitespace.
pub fn read_secret_file(path: &Path) -> Result<String> {
    let text =
        std::fs::read_to_string(path).with_context(|| format!("cannot read {} as UTF-8 text", path.display()))?;
    let secret = text.trim_start_matches('\u{feff}').trim();

    let is_valid = (16..=1024).contains(&secret.len()) && secret.bytes().all(|byte| byte.is_ascii_graphic());
    ensure!(
        is_valid,
        "{} must contain 16 to 1,024 printable ASCII characters without spaces: generate them with `openssl rand -hex 32`",
        path.display()
    );
    Ok(secret.to_owned())
}

/// The agent flags that `dev` also accepts and forwards to its agents.
#[derive(clap::Args, Clone)]
pub struct AgentTuningArgs {
    /// The interval between backups of a partition that has changed
    #[arg(long, env = "DRYSTONE_BACKUP_INTERVAL", value_name = "TIME", default_value = "15m", value_parser = parse_duration)]
    pub backup_interval: Duration,
    /// The maximum size of the log that a host retains for offline replicas
    #[arg(long, env = "DRYSTONE_LOG_SIZE", value_name = "SIZE", default_value = "2GiB", value_parser = parse_size)]
    pub log_size: u64,
}

/// Binds `address`. The error message names `flag` as the way to change the address.
pub async fn bind_listener(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address} (choose another with {flag})"))
}

/// Installs handlers for SIGTERM and SIGINT immediately, and returns a future that completes on either signal.
pub fn register_shutdown_signals() -> Result<impl Future<Output = ()>> {
    let mut sigterm = signal(SignalKind::terminate())?;
    let mut sigint = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = sigterm.recv() => {}
            _ = sigint.recv() => {}
        }
    })
}

/// Raises the soft limit on open files, usually 1,024, to the hard limit.
///
/// Every client connection, peer connection and SST file uses a file descriptor.
pub fn raise_file_limit() -> Result<()> {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).context("cannot raise the limit on open files")
}

pub fn build_partition_count_parser() -> clap::builder::RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(1..=i64::from(drystone_protocol::slot::SLOT_COUNT))
}

pub fn parse_name_value(text: &str) -> Result<(String, String), String> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
    Ok((name.trim().to_owned(), value.trim().to_owned()))
}

/// Removes every `DRYSTONE_*` variable except `DRYSTONE_LOG` from the environment of `command`.
///
/// The user may have exported them for another cluster, which the child process must not connect to.
pub fn remove_drystone_variables(command: &mut tokio::process::Command) {
    for (name, _) in std::env::vars_os() {
        if name.to_string_lossy().starts_with("DRYSTONE_") && name != "DRYSTONE_LOG" {
            command.env_remove(name);
        }
    }
}
