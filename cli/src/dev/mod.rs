//! `drystone dev`: a whole cluster on one machine, with the real controller and agents, and the real AWS SDK calling
//! the local cloud emulator.

mod banner;
mod controller;

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::value_parser;
use drystone_client::AdminClient;
use drystone_controller::state::zookeeper::ConnectString;
use drystone_files::DirLock;
use drystone_local_cloud::group::Group;
use drystone_local_cloud::{Cloud, Launcher, REGION, balancer};
use drystone_protocol::admin::HostState;
use drystone_protocol::{Durability, get_unix_millis};
use tokio::process::Command;
use tokio::sync::Mutex;
use url::Url;

use crate::access::AccessArgs;
use crate::bucket_url::BucketUrl;
use crate::controller::DefaultSettingArgs;
use crate::options::{self, AgentTuningArgs};

const GROUP_NAME: &str = "drystone-dev";
/// While the cluster starts, the reason why it is not settled is logged at this interval.
const STARTUP_WARNING_INTERVAL: Duration = Duration::from_secs(15);
/// The timeout of the load balancer's request for the live hosts.
const STATUS_TIMEOUT: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct DevArgs {
    /// The directory for all of the cluster's state. Starting again with the same directory resumes the cluster
    #[arg(long, env = "DRYSTONE_DIR", default_value = ".drystone")]
    dir: PathBuf,
    /// The number of hosts in a new cluster. Partitions get three replicas, or one per host if there are fewer [default: 3]
    #[arg(long, value_parser = value_parser!(u8).range(1..=32))]
    hosts: Option<u8>,
    /// The number of zones in a new cluster [default: 3]
    #[arg(long, value_parser = value_parser!(u8).range(1..=6))]
    zones: Option<u8>,
    /// Put a new cluster in a placement group with this many partitions in each zone
    #[arg(long, value_parser = value_parser!(u32).range(1..=7))]
    racks: Option<u32>,
    /// The number of partitions in a new cluster [default: 16]
    #[arg(long, value_parser = value_parser!(u32).range(1..=1024))]
    partitions: Option<u32>,
    /// When a new cluster acknowledges writes: sync, semi-sync or async [default: sync]
    #[arg(long)]
    durability: Option<Durability>,
    /// The Redis port, which always routes to a live agent. 0 selects a free port
    #[arg(long, default_value_t = 7379)]
    port: u16,
    /// The port of the admin API. 0 selects a free port
    #[arg(long, default_value_t = 7380)]
    admin_port: u16,
    /// The port of the local Auto Scaling and EC2 APIs. 0 selects a free port
    #[arg(long, default_value_t = 7381)]
    cloud_port: u16,
    /// The backup location [default: `backups` in --dir]
    #[arg(long, env = "DRYSTONE_BACKUPS", value_name = "URL", value_parser = BucketUrl::parse)]
    backups: Option<BucketUrl>,
    /// Store the controller's state in this ZooKeeper: HOST:PORT[,HOST:PORT...][/ROOT] [default root: a new one]
    #[arg(long, value_name = "CONNECT")]
    zookeeper: Option<ConnectString>,
    /// Do not run a controller. Start one yourself on the same root, with the file zookeeper-password in --dir
    #[arg(long, requires = "zookeeper")]
    no_controller: bool,
    /// An SNS and SQS emulator, for lifecycle hooks that have a notification target
    #[arg(long, value_name = "URL")]
    events_endpoint: Option<Url>,
    /// The number of event loop threads in each agent
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u16).range(1..=256))]
    loops: u16,
    /// The memory budget of each agent
    #[arg(long, value_name = "SIZE", default_value = "512MiB", value_parser = options::parse_size)]
    memory: u64,
    #[command(flatten)]
    tuning: AgentTuningArgs,
    #[command(flatten)]
    default_settings: DefaultSettingArgs,
}

pub async fn run_dev_cluster(args: DevArgs, access: &AccessArgs, log_format: &str) -> Result<()> {
    let shutdown_signal = options::register_shutdown_signals()?;
    options::raise_file_limit()?;
    let directory = std::path::absolute(&args.dir)?;
    let backup_url = match &args.backups {
        Some(url) => url.clone(),
        None => BucketUrl::from_directory(directory.join("backups"))?,
    };
    ensure!(
        !backup_url.is_on_aws(),
        "`dev` connects only to explicit endpoints: set AWS_ENDPOINT_URL_S3 to use {}",
        backup_url.text
    );

    // An existing directory is locked before the ports are bound, because another `dev` on it is the likely cause of
    // busy ports. A new directory is created only afterwards, so that a busy port leaves no directory behind.
    let existing_lock = if directory.exists() { Some(DirLock::acquire(&directory)?) } else { None };
    let bind_port = |port: u16, flag: &'static str| options::bind_listener((Ipv4Addr::LOCALHOST, port).into(), flag);
    let redis_listener = bind_port(args.port, "--port").await?;
    let admin_listener = bind_port(args.admin_port, "--admin-port").await?;
    let cloud_listener = bind_port(args.cloud_port, "--cloud-port").await?;
    let _directory_lock = match existing_lock {
        Some(lock) => lock,
        None => DirLock::acquire(&directory)?,
    };
    let redis_address = redis_listener.local_addr()?;
    let admin_address = admin_listener.local_addr()?;
    let cloud_address = cloud_listener.local_addr()?;

    let cloud = Cloud::open(&directory, build_initial_group(&args))?;
    let group = cloud.get_group();
    let guard = access.create_guard(&[Ipv4Addr::LOCALHOST.into()], None)?;
    let (mut agent_flags, controller_future) =
        controller::prepare_controller(&args, guard, &directory, &group, admin_listener, cloud_address).await?;
    if let Some(path) = &access.secrets_file {
        agent_flags.push(format!("--secrets-file={}", path.display()));
    }
    agent_flags.push(format!("--log-format={log_format}"));
    let launcher = build_agent_launcher(&args, &backup_url, agent_flags)?;

    let admin = access.create_admin_client_for(&admin_address.to_string())?;
    let address_cache = Arc::new(Mutex::default());
    let balancer_task = tokio::spawn(balancer::serve(redis_listener, b"-CLUSTERDOWN No host is live\r\n", {
        let admin = admin.clone();
        let address_cache = Arc::clone(&address_cache);
        move || refresh_entry_addresses(admin.clone(), address_cache.clone())
    }));

    let print_banner_when_settled = async {
        let status = loop {
            match admin.wait_until_settled(None, STARTUP_WARNING_INTERVAL).await {
                Ok(status) => break status,
                Err(error) => tracing::warn!("{error:#}"),
            }
        };
        refresh_entry_addresses(admin.clone(), address_cache.clone()).await;
        banner::warn_about_ignored_flags(&args, &group, &status);
        // A write error, such as a closed pipe, must not stop the cluster.
        let addresses = [redis_address, admin_address, cloud_address];
        banner::print_banner(&directory, addresses, &status, access.secrets_file.is_some()).ok();
        std::future::pending().await
    };

    // The controller stops before the agents, so that they do not try to hand over their masters to each other.
    let mut result = Ok(());
    let shutdown = async {
        result = tokio::select! {
            () = shutdown_signal => Ok(()),
            controller_result = controller_future => controller_result,
            banner_result = print_banner_when_settled => banner_result,
        };
        balancer_task.abort();
    };
    cloud.run(cloud_listener, launcher, args.events_endpoint.clone().map(String::from), shutdown).await?;
    result
}

/// Builds the group of a new cluster. `Cloud::open` ignores it if the directory already has a group.
fn build_initial_group(args: &DevArgs) -> Group {
    let zone_count = args.zones.unwrap_or(3).into();
    let zones = (b'a'..).take(zone_count).map(|suffix| format!("{REGION}{}", char::from(suffix))).collect();
    let mut group = Group::new(GROUP_NAME, zones, args.hosts.unwrap_or(3).into(), fastrand::u64(..), get_unix_millis());
    group.racks_per_zone = args.racks;
    group
}

/// Returns the function with which the local cloud builds each instance's `agent` command.
fn build_agent_launcher(args: &DevArgs, backup_url: &BucketUrl, mut agent_flags: Vec<String>) -> Result<Launcher> {
    let program = std::env::current_exe()?;
    agent_flags.extend([
        format!("--backups={}", backup_url.text),
        "--listen=127.0.0.1:0".to_owned(),
        "--entry-listen=127.0.0.1:0".to_owned(),
        "--peer-listen=127.0.0.1:0".to_owned(),
        "--http-listen=127.0.0.1:0".to_owned(),
        format!("--loops={}", args.loops),
        format!("--memory={}", args.memory),
        format!("--log-size={}", args.tuning.log_size),
        format!("--backup-interval={}ms", args.tuning.backup_interval.as_millis()),
        format!("--dev-parent={}", std::process::id()),
    ]);

    Ok(Box::new(move |data_directory: &Path, metadata_url: &str| {
        let mut command = Command::new(&program);
        command.args(["agent", "--metadata-endpoint", metadata_url, "--dir"]).arg(data_directory).args(&agent_flags);
        options::remove_drystone_variables(&mut command);
        command.env("AWS_EC2_METADATA_DISABLED", "true");
        command.env("AWS_REGION", std::env::var_os("AWS_REGION").unwrap_or_else(|| REGION.into()));
        command
    }))
}

/// Returns the entry addresses of the live hosts, and stores them in `address_cache`.
///
/// Hosts keep serving while no controller responds, so the cached addresses are returned if the request fails or lists
/// no live host.
async fn refresh_entry_addresses(admin: AdminClient, address_cache: Arc<Mutex<Vec<String>>>) -> Vec<String> {
    let hosts = match tokio::time::timeout(STATUS_TIMEOUT, admin.get_status()).await {
        Ok(Ok(status)) => status.hosts,
        _ => Vec::new(),
    };
    let live_addresses: Vec<String> =
        hosts.into_iter().filter(|host| host.state == HostState::Live).map(|host| host.entry_address).collect();

    let mut cached_addresses = address_cache.lock().await;
    if !live_addresses.is_empty() {
        *cached_addresses = live_addresses;
    }
    cached_addresses.clone()
}
