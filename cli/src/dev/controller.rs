//! Sets up the controller for `dev`: in this process, with its state in a file or in ZooKeeper, or external.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use drystone_asg_hook::{AutoScalingGroup, Endpoint};
use drystone_controller::server::ControllerService;
use drystone_controller::state::store::{ControllerAddresses, FileStore, Store};
use drystone_controller::state::zookeeper::{ConnectString, Ensemble, ZooKeeperStore, follow_leader};
use drystone_local_cloud::group::Group;
use drystone_local_cloud::{REGION, balancer};
use drystone_protocol::Table;
use drystone_security::Guard;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, watch};

use super::DevArgs;
use crate::{options, secrets};

const GROUP_POLL_INTERVAL: Duration = Duration::from_millis(250);

type ControllerFuture = Pin<Box<dyn Future<Output = Result<()>>>>;

/// Returns the flags with which agents find the controller, and the future that serves `admin_listener`.
///
/// That future is the controller itself or, with `--no-controller`, a proxy to the leading external controller.
pub(super) async fn prepare_controller(
    args: &DevArgs,
    guard: Guard,
    directory: &Path,
    group: &Group,
    admin_listener: TcpListener,
    cloud_address: SocketAddr,
) -> Result<(Vec<String>, ControllerFuture)> {
    let agent_listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let (store, agent_flags): (Arc<dyn Store>, _) = match args.zookeeper.clone() {
        None => {
            let store = FileStore::open(&directory.join("controller"))?;
            (Arc::new(store), vec![format!("--controller={}", agent_listener.local_addr()?)])
        }
        Some(connect_string) => {
            let (ensemble, agent_flags) = prepare_ensemble(connect_string, directory, group)?;
            if args.no_controller {
                return Ok((agent_flags, Box::pin(proxy_to_leader(ensemble, admin_listener))));
            }
            (Arc::new(ZooKeeperStore::new(ensemble)), agent_flags)
        }
    };

    let endpoint = Endpoint::Local { url: format!("http://{cloud_address}"), region: REGION.to_owned() };
    let config = drystone_asg_hook::load_config(endpoint).await;
    let fleet = AutoScalingGroup::new(
        &config,
        group.name.clone(),
        group.launch_hook.name.clone(),
        group.termination_hook.name.clone(),
    );

    let replica_count = group.desired_capacity.clamp(1, 3) as u32;
    let default_table =
        Table::new_default(args.partitions.unwrap_or(16), replica_count, args.durability.unwrap_or_default());
    let service = ControllerService {
        settings: args.default_settings.build_settings(default_table),
        store,
        guard,
        fleet: Some(Arc::new(fleet)),
        poll_interval: GROUP_POLL_INTERVAL,
        hints: mpsc::channel(1).1,
        agent_listener,
        admin_listener,
    };
    Ok((agent_flags, Box::pin(service.run())))
}

/// Returns the ZooKeeper connection settings, and the equivalent agent flags.
///
/// Each `directory` has its own password and, unless the connect string names a root, its own root.
fn prepare_ensemble(
    ConnectString { servers, root }: ConnectString,
    directory: &Path,
    group: &Group,
) -> Result<(Ensemble, Vec<String>)> {
    let password_file = directory.join("zookeeper-password");
    if !password_file.exists() {
        drystone_files::replace_file(&password_file, (secrets::generate_secret()? + "\n").as_bytes())?;
    }

    let root = root.unwrap_or_else(|| format!("/drystone/dev-{}", group.created_at));
    tracing::info!("the controller's state is in ZooKeeper at {servers}{root}");

    let agent_flags =
        vec![format!("--zookeeper={servers}{root}"), format!("--zookeeper-password-file={}", password_file.display())];
    let password = options::read_secret_file(&password_file)?;
    Ok((Ensemble { servers, root, password }, agent_flags))
}

/// Forwards each connection on `listener` to the admin API of the leading controller. Never returns.
async fn proxy_to_leader(ensemble: Ensemble, listener: TcpListener) -> Result<()> {
    let (leader_sender, leader_receiver) = watch::channel(None);
    let get_admin_addresses = move || {
        let addresses =
            leader_receiver.borrow().iter().map(|leader: &ControllerAddresses| leader.admin_address.clone()).collect();
        std::future::ready(addresses)
    };
    tokio::select! {
        never = follow_leader(&ensemble, None, |leader| drop(leader_sender.send_replace(leader))) => match never {},
        never = balancer::serve(listener, b"", get_admin_addresses) => match never {},
    }
}
