//! `drystone agent`: builds the agent's settings from flags and instance metadata, and runs it.

use std::net::SocketAddr;
use std::num::NonZero;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use drystone_agent::{Host, Settings};
use drystone_asg_hook::{InstanceIdentity, InstanceMetadata};
use drystone_controller::state::zookeeper::follow_leader;
use drystone_protocol::HostId;
use rustix::process::{Pid, Signal, getppid, set_parent_process_death_signal};
use tokio::sync::watch;

use crate::Program;
use crate::access::{AccessArgs, TlsNameArgs};
use crate::bucket_url::{BucketUrl, UrlBucketOpener};
use crate::options::{self, AgentTuningArgs, ZooKeeperArgs};

#[derive(clap::Args)]
pub struct AgentArgs {
    /// The data directory
    #[arg(long, env = "DRYSTONE_DIR")]
    dir: PathBuf,
    /// The backup location: s3://BUCKET/PREFIX, or a file:// directory that all hosts share
    #[arg(long, env = "DRYSTONE_BACKUPS", value_name = "URL", value_parser = BucketUrl::parse)]
    backups: BucketUrl,
    /// The host's id [default: on EC2, the instance id]
    #[arg(long, env = "DRYSTONE_ID", requires = "zone")]
    id: Option<String>,
    /// The host's zone [default: on EC2, the instance's availability zone]
    #[arg(long, env = "DRYSTONE_ZONE", requires = "id")]
    zone: Option<String>,
    /// The host's failure domain within its zone [default: on EC2, the placement-group partition]
    #[arg(long, env = "DRYSTONE_RACK", requires = "id")]
    rack: Option<String>,
    /// The URL of the instance metadata service [default: EC2's]
    #[arg(long, env = "AWS_EC2_METADATA_SERVICE_ENDPOINT", value_name = "URL")]
    metadata_endpoint: Option<String>,
    /// The controller's --agent-listen address, if ZooKeeper is not used [default: 127.0.0.1:7382]
    #[arg(long, env = "DRYSTONE_CONTROLLER", value_name = "HOST:PORT", conflicts_with = "zookeeper")]
    controller: Option<String>,
    #[command(flatten)]
    zookeeper: ZooKeeperArgs,
    /// The address for Redis Cluster clients. On EC2, 0.0.0.0 is replaced by the instance's private address
    #[arg(long, env = "DRYSTONE_LISTEN", value_name = "IP:PORT", default_value = "127.0.0.1:7379")]
    listen: SocketAddr,
    /// The address for any Redis client, through a load balancer. 0.0.0.0 is handled as for --listen
    #[arg(long, env = "DRYSTONE_ENTRY_LISTEN", value_name = "IP:PORT", default_value = "127.0.0.1:7384")]
    entry_listen: SocketAddr,
    /// The address for other agents. 0.0.0.0 is handled as for --listen
    #[arg(long, env = "DRYSTONE_PEER_LISTEN", value_name = "IP:PORT", default_value = "127.0.0.1:7383")]
    peer_listen: SocketAddr,
    /// The address for metrics and health checks. 0.0.0.0 is handled as for --listen
    #[arg(long, env = "DRYSTONE_HTTP_LISTEN", value_name = "IP:PORT", default_value = "127.0.0.1:7385")]
    http_listen: SocketAddr,
    /// Reject Redis clients that do not use TLS
    #[arg(long, env = "DRYSTONE_REQUIRE_TLS", num_args = 0..=1, default_value_t = false, default_missing_value = "true", action = clap::ArgAction::Set)]
    require_tls: bool,
    #[command(flatten)]
    tls_names: TlsNameArgs,
    /// The number of event loop threads, which serve clients [default: half the cores]
    #[arg(long, env = "DRYSTONE_LOOPS", value_parser = clap::value_parser!(u16).range(1..=256))]
    loops: Option<u16>,
    /// The agent's memory budget. The agent can exceed a budget below 512MiB
    #[arg(long, env = "DRYSTONE_MEMORY", value_name = "SIZE", default_value = "1GiB", value_parser = options::parse_size)]
    memory: u64,
    #[command(flatten)]
    tuning: AgentTuningArgs,
    /// The PID of the parent `dev` process. The agent is killed when that process exits
    #[arg(long, hide = true)]
    dev_parent: Option<i32>,
}

pub async fn run_agent(args: AgentArgs, access: &AccessArgs, Program { commands, task }: Program) -> Result<()> {
    if let Some(parent_pid) = args.dev_parent {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        // The signal is not sent if the parent exited before the call above.
        ensure!(getppid() == Pid::from_raw(parent_pid), "the parent `drystone dev` (PID {parent_pid}) has exited");
    }
    let shutdown_signal = options::register_shutdown_signals()?;
    options::raise_file_limit()?;

    let (identity, interruption_notice) = resolve_identity(&args).await?;
    let InstanceIdentity { id, zone, rack, address: private_ip } = identity;
    let id = HostId::from(id);
    id.validate().map_err(anyhow::Error::msg)?;

    let resolve_address = |address: SocketAddr| match private_ip {
        Some(ip) if address.ip().is_unspecified() => SocketAddr::new(ip, address.port()),
        _ => SocketAddr::new(address.ip(), address.port()),
    };
    let certificate_ips =
        [args.listen, args.entry_listen, args.http_listen].map(|address| resolve_address(address).ip());
    let guard = access.create_guard(&certificate_ips, Some(&args.tls_names))?;
    let controller = watch_controller_address(&args, id.clone())?;
    args.backups.create_bucket().await?;

    let settings = Settings {
        guard,
        require_tls: args.require_tls,
        controller,
        id,
        zone,
        rack,
        dir: args.dir,
        listen: resolve_address(args.listen),
        entry_listen: resolve_address(args.entry_listen),
        peer_listen: resolve_address(args.peer_listen),
        http_listen: resolve_address(args.http_listen),
        notice: interruption_notice,
        backups: args.backups.text,
        buckets: Arc::new(UrlBucketOpener),
        backup_interval: args.tuning.backup_interval,
        loops: args.loops.map_or_else(get_default_loop_count, usize::from),
        memory_bytes: args.memory.try_into()?,
        log_bytes: args.tuning.log_size,
        report_pid: args.dev_parent.is_some(),
        commands,
    };
    let host = Host::start(settings).await?;
    let agent = host.agent();

    // This future never completes, so only `host.run` ends the `select!` below. The service task keeps running while
    // the agent hands over its masters.
    let (task_error_sender, task_error_receiver) = tokio::sync::oneshot::channel();
    let service_task = async {
        if let Some(task) = task
            && let Err(error) = task(agent).await
        {
            task_error_sender.send(error).ok();
        }
        std::future::pending().await
    };

    let mut task_result = Ok(());
    let shutdown = async {
        tokio::select! {
            () = shutdown_signal => {}
            Ok(error) = task_error_receiver => task_result = Err(error),
        }
    };
    tokio::select! {
        host_result = host.run(shutdown) => host_result?,
        () = service_task => {}
    }
    task_result
}

/// Returns half the number of cores, rounded up.
fn get_default_loop_count() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get).div_ceil(2)
}

/// Returns the host's identity, from `--id` and `--zone` or else from instance metadata, and a channel that receives
/// the Spot interruption notice.
async fn resolve_identity(args: &AgentArgs) -> Result<(InstanceIdentity, watch::Receiver<Option<String>>)> {
    let (notice_sender, notice_receiver) = watch::channel(None);
    if let Some(id) = &args.id
        && let Some(zone) = &args.zone
    {
        let identity = InstanceIdentity { id: id.clone(), zone: zone.clone(), rack: args.rack.clone(), address: None };
        return Ok((identity, notice_receiver));
    }

    let is_metadata_disabled =
        std::env::var("AWS_EC2_METADATA_DISABLED").is_ok_and(|value| value.eq_ignore_ascii_case("true"));
    if is_metadata_disabled && args.metadata_endpoint.is_none() {
        bail!("AWS_EC2_METADATA_DISABLED is true, so this host's identity is unknown: pass --id and --zone");
    }

    let metadata = InstanceMetadata::new(args.metadata_endpoint.as_deref())?;
    let identity =
        metadata.fetch_identity().await.context("cannot read instance metadata; outside EC2, pass --id and --zone")?;
    tokio::spawn(async move { notice_sender.send_replace(Some(metadata.wait_for_interruption().await)) });
    Ok((identity, notice_receiver))
}

/// Returns a channel with the address on which the leading controller accepts agents.
///
/// Without ZooKeeper, the address is constant.
fn watch_controller_address(args: &AgentArgs, host_id: HostId) -> Result<watch::Receiver<Option<String>>> {
    let Some(ensemble) = args.zookeeper.load_ensemble()? else {
        let address = args.controller.as_deref().unwrap_or("127.0.0.1:7382").to_owned();
        let (_, address_receiver) = watch::channel(Some(address));
        return Ok(address_receiver);
    };

    let (address_sender, address_receiver) = watch::channel(None);
    tokio::spawn(async move {
        follow_leader(&ensemble, Some(&host_id), |leader| {
            let new_address = leader.map(|addresses| addresses.agent_address);
            address_sender.send_if_modified(|current_address| {
                let old_address = std::mem::replace(current_address, new_address.clone());
                old_address != new_address
            });
        })
        .await
    });
    Ok(address_receiver)
}
