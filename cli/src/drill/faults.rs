//! The faults that the drill injects. Each fault ends, and the cluster settles, before the next one starts.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use drystone_client::AdminClient;
use drystone_local_cloud::zookeeper::Server;
use drystone_protocol::admin::{HostState, HostStatus, Status};
use fastrand::Rng;
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::Child;
use tokio::time::{sleep, timeout};

use super::cluster::DrillCluster;

/// The timeout of each wait for the cluster to start, to detect a fault, or to recover.
pub const WAIT_TIMEOUT: Duration = Duration::from_mins(2);

/// The order matters: `StopZookeeper` and all later variants need ZooKeeper.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fault {
    Kill,
    Freeze,
    Restart,
    KillZone,
    FreezeZone,
    /// A host is killed while the backup bucket is unavailable
    KillWithoutBucket,
    Resize,
    /// This and the following kinds need ZooKeeper to be installed
    StopZookeeper,
    FreezeZookeeper,
    KillController,
    FreezeController,
    /// A host and the leading controller are killed together
    KillWithController,
}

impl Fault {
    pub fn needs_zookeeper(self) -> bool {
        self >= Self::StopZookeeper
    }
}

/// Injects `fault`, ends it, and waits until the cluster has settled.
pub async fn inject_fault(fault: Fault, cluster: &mut DrillCluster, rng: &mut Rng) -> Result<()> {
    let admin = &cluster.admin.clone();
    let Status { mut hosts, controller, .. } = admin.get_status().await?;
    let leader_address = controller.context("the status names no leading controller")?;
    let mut expected_host_count = hosts.len();

    hosts.sort_by(|left, right| left.zone.cmp(&right.zone));
    let target_host = hosts[rng.usize(..hosts.len())].clone();
    let is_zone_fault = matches!(fault, Fault::KillZone | Fault::FreezeZone);
    hosts.retain(|host| host.id == target_host.id || (is_zone_fault && host.zone == target_host.zone));

    // The range includes outages that are shorter than the failure detection time, and outages that are much longer.
    let max_outage_millis = if fault.needs_zookeeper() { 8000 } else { 2000 };
    let outage_duration = Duration::from_millis(rng.u64(200..max_outage_millis));

    match fault {
        Fault::Kill | Fault::KillZone => stop_agents(admin, &hosts, Signal::KILL).await?,
        Fault::Restart => stop_agents(admin, &hosts, Signal::TERM).await?,
        Fault::Freeze | Fault::FreezeZone => freeze_processes(&get_pids(&hosts), outage_duration).await?,
        Fault::KillWithoutBucket => {
            // With a regular file at the bucket's path, every bucket operation fails.
            let bucket_path = cluster.directory.join("backups");
            let moved_bucket_path = cluster.directory.join("backups-away");
            std::fs::rename(&bucket_path, &moved_bucket_path)?;
            std::fs::write(&bucket_path, "")?;

            stop_agents(admin, &hosts, Signal::KILL).await?;
            sleep(outage_duration).await;

            std::fs::remove_file(&bucket_path)?;
            std::fs::rename(&moved_bucket_path, &bucket_path)?;
        }
        Fault::Resize => {
            // Picks a size in 3..=6 that differs from the current size.
            expected_host_count = 3 + (expected_host_count - 3 + rng.usize(1..4)) % 4;
            admin.scale_group(expected_host_count).await?;
        }
        Fault::StopZookeeper => {
            let server = cluster.zookeeper.as_mut().context("the drill's cluster has no ZooKeeper server")?;
            server.kill().await?;
            sleep(outage_duration).await;
            server.start().await?;
        }
        Fault::FreezeZookeeper => {
            let pid = cluster.zookeeper.as_ref().and_then(Server::get_pid);
            freeze_processes(&[pid], outage_duration).await?;
        }
        Fault::FreezeController => {
            let pid = cluster.controllers.get(&leader_address).and_then(Child::id);
            freeze_processes(&[pid], outage_duration).await?;
        }
        Fault::KillController | Fault::KillWithController => {
            let mut leader = cluster
                .controllers
                .remove(&leader_address)
                .with_context(|| format!("the drill did not start the leading controller at {leader_address}"))?;
            leader.kill().await?;
            if fault == Fault::KillWithController {
                stop_agents(admin, &hosts, Signal::KILL).await?;
            }
            cluster.start_missing_controllers()?;
        }
    }

    // A leader that was frozen or disconnected may report a settled cluster before it detects that its ZooKeeper session
    // has expired, so those faults are checked twice.
    let check_count = if fault.needs_zookeeper() { 2 } else { 1 };
    let check_delay = Duration::from_millis(if fault.needs_zookeeper() { 300 } else { 0 });
    for _ in 0..check_count {
        sleep(check_delay).await;
        admin.wait_until_settled(Some(expected_host_count), WAIT_TIMEOUT).await?;
    }
    Ok(())
}

/// Sends `signal` to the agents of `hosts`, and waits until the controller lists each of their PIDs as silent or not
/// at all.
async fn stop_agents(admin: &AdminClient, hosts: &[HostStatus], signal: Signal) -> Result<()> {
    send_signal(&get_pids(hosts), signal)?;

    let has_stale_agent = |status: Status| {
        status.hosts.iter().any(|host| {
            let was_stopped = hosts.iter().any(|stopped_host| stopped_host.pid == host.pid);
            was_stopped && host.state != HostState::Silent
        })
    };
    let wait_for_detection = async {
        while admin.get_status().await.map_or(true, has_stale_agent) {
            sleep(Duration::from_millis(50)).await;
        }
    };
    ensure!(
        timeout(WAIT_TIMEOUT, wait_for_detection).await.is_ok(),
        "the controller did not detect a stopped agent within {WAIT_TIMEOUT:?}"
    );
    Ok(())
}

async fn freeze_processes(pids: &[Option<u32>], duration: Duration) -> Result<()> {
    send_signal(pids, Signal::STOP)?;
    sleep(duration).await;
    send_signal(pids, Signal::CONT)
}

fn get_pids(hosts: &[HostStatus]) -> Vec<Option<u32>> {
    hosts.iter().map(|host| host.pid).collect()
}

fn send_signal(pids: &[Option<u32>], signal: Signal) -> Result<()> {
    for pid in pids {
        let pid = pid.and_then(|pid| Pid::from_raw(pid as i32)).context("a target process exited unexpectedly")?;
        kill_process(pid, signal)?;
    }
    Ok(())
}
