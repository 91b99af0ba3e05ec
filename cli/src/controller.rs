//! `drystone controller`: builds the controller's state store, fleet and listeners from flags, and runs it.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use drystone_asg_hook::{AutoScalingGroup, Endpoint};
use drystone_controller::ControllerSettings;
use drystone_controller::fleet::Fleet;
use drystone_controller::server::ControllerService;
use drystone_controller::state::store::{FileStore, Store};
use drystone_controller::state::zookeeper::ZooKeeperStore;
use drystone_protocol::{Durability, Table, limits};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::access::{AccessArgs, TlsNameArgs};
use crate::events::LifecycleEventArgs;
use crate::options::{self, ZooKeeperArgs, bind_listener};

/// The time for the ZooKeeper session to close before exit, so that the next leader need not wait for it to expire.
const SESSION_CLOSE_DELAY: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct ControllerArgs {
    #[command(flatten)]
    zookeeper: ZooKeeperArgs,
    /// The state directory of a single controller that runs without ZooKeeper
    #[arg(long, env = "DRYSTONE_DIR", required_unless_present = "zookeeper")]
    dir: Option<PathBuf>,
    /// The Auto Scaling group. Without one, the controller manages every agent that registers
    #[arg(long, env = "DRYSTONE_GROUP", value_name = "NAME")]
    group: Option<String>,
    /// The group's launch lifecycle hook
    #[arg(long, env = "DRYSTONE_LAUNCH_HOOK", value_name = "NAME", default_value = "drystone-launch")]
    launch_hook: String,
    /// The group's termination lifecycle hook
    #[arg(long, env = "DRYSTONE_TERMINATION_HOOK", value_name = "NAME", default_value = "drystone-drain")]
    termination_hook: String,
    /// The interval between polls of the group
    #[arg(long, env = "DRYSTONE_POLL_INTERVAL", value_name = "TIME", default_value = "5s", value_parser = options::parse_duration)]
    poll_interval: Duration,
    /// The address of the admin API
    #[arg(long, env = "DRYSTONE_ADMIN_LISTEN", value_name = "IP:PORT", default_value = "127.0.0.1:7380")]
    admin_listen: SocketAddr,
    /// The address for agent connections
    #[arg(long, env = "DRYSTONE_AGENT_LISTEN", value_name = "IP:PORT", default_value = "127.0.0.1:7382")]
    agent_listen: SocketAddr,
    /// The number of partitions in a new cluster's default table
    #[arg(long, env = "DRYSTONE_PARTITIONS", default_value_t = 256, value_parser = options::build_partition_count_parser())]
    partitions: u32,
    /// The number of replicas of each partition in a new cluster's default table
    #[arg(long, env = "DRYSTONE_REPLICAS", default_value_t = 3, value_parser = value_parser!(u32).range(1..=limits::MAX_REPLICAS as i64))]
    replicas: u32,
    /// When a new cluster's default table acknowledges writes: sync, semi-sync or async
    #[arg(long, env = "DRYSTONE_DURABILITY", default_value = "sync")]
    durability: Durability,
    #[command(flatten)]
    tls_names: TlsNameArgs,
    #[command(flatten)]
    default_settings: DefaultSettingArgs,
    #[command(flatten)]
    events: LifecycleEventArgs,
}

#[derive(clap::Args)]
pub struct DefaultSettingArgs {
    /// A default for one of the settings that `drystone config get` lists, such as rebalance-delay=1m
    #[arg(long, env = "DRYSTONE_SET", value_name = "NAME=VALUE", value_delimiter = ',', value_parser = parse_setting)]
    set: Vec<(String, String)>,
}

impl DefaultSettingArgs {
    pub fn build_settings(&self, default_table: Table) -> ControllerSettings {
        let mut settings = ControllerSettings::new(default_table);
        for (name, value) in &self.set {
            settings.set(name, value).expect("parse_setting validated the name and the value");
        }
        settings
    }
}

/// Parses `NAME=VALUE`, and validates it by applying it to temporary settings.
fn parse_setting(text: &str) -> Result<(String, String), String> {
    let (name, value) = options::parse_name_value(text)?;
    ControllerSettings::new(Table::default()).set(&name, &value)?;
    Ok((name, value))
}

pub async fn run_controller(args: ControllerArgs, access: &AccessArgs) -> Result<()> {
    let guard = access.create_guard(&[args.admin_listen.ip()], Some(&args.tls_names))?;
    guard.check_listener(args.admin_listen)?;
    guard.check_listener(args.agent_listen)?;
    let shutdown_signal = options::register_shutdown_signals()?;
    options::raise_file_limit()?;
    let store = open_store(&args)?;

    let (hint_sender, hint_receiver) = mpsc::channel(1024);
    let mut event_listeners = JoinSet::new();
    let mut fleet: Option<Arc<dyn Fleet>> = None;
    if let Some(group_name) = args.group {
        let config = drystone_asg_hook::load_config(Endpoint::FromEnvironment).await;
        ensure!(config.region().is_some(), "Auto Scaling needs a region: set AWS_REGION");
        args.events.spawn_listeners(&config, &group_name, &hint_sender, &mut event_listeners).await?;
        fleet = Some(Arc::new(AutoScalingGroup::new(&config, group_name, args.launch_hook, args.termination_hook)));
    }

    let default_table = Table::new_default(args.partitions, args.replicas, args.durability);
    let service = ControllerService {
        settings: args.default_settings.build_settings(default_table),
        store,
        guard,
        fleet,
        poll_interval: args.poll_interval,
        hints: hint_receiver,
        agent_listener: bind_listener(args.agent_listen, "--agent-listen").await?,
        admin_listener: bind_listener(args.admin_listen, "--admin-listen").await?,
    };
    let admin_address = service.admin_listener.local_addr()?;
    let agent_address = service.agent_listener.local_addr()?;
    tracing::info!(admin = %admin_address, agents = %agent_address, "the controller has started");

    tokio::select! {
        () = shutdown_signal => {}
        service_result = service.run() => service_result?,
        Some(listener_result) = event_listeners.join_next() => listener_result??,
    }
    tokio::time::sleep(SESSION_CLOSE_DELAY).await;
    Ok(())
}

fn open_store(args: &ControllerArgs) -> Result<Arc<dyn Store>> {
    let Some(ensemble) = args.zookeeper.load_ensemble()? else {
        let state_directory = args.dir.as_deref().context("pass --zookeeper or --dir")?;
        return Ok(Arc::new(FileStore::open(state_directory)?));
    };

    for address in [args.admin_listen, args.agent_listen] {
        ensure!(
            !address.ip().is_unspecified(),
            "cannot advertise {address} in ZooKeeper: set --admin-listen and --agent-listen to this host's IP address"
        );
    }
    Ok(Arc::new(ZooKeeperStore::new(ensemble)))
}
