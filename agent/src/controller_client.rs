//! The connection to the leading controller. Losing it does not interrupt any partition that is being served.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use backon::{BackoffBuilder, ExponentialBuilder};
use drystone_backup::Bucket;
use drystone_protocol::control::{FromAgent, REPORT_INTERVAL, Register, ToAgent};
use drystone_protocol::features::LATEST_FEATURE_VERSION;
use drystone_protocol::topology::{HostInfo, Topology};
use drystone_protocol::{HostId, Time, WIRE_VERSION, frame};
use drystone_replication::SharedLeases;
use drystone_security::{Guard, Socket};
use tokio::io::{BufReader, ReadHalf, WriteHalf};
use tokio::sync::watch;

use crate::cluster_view::ClusterView;
use crate::health::HealthMonitor;
use crate::mailbox::{LoopMessage, Mailboxes};
use crate::metrics::Metrics;
use crate::report::Reporter;
use crate::stores::{Membership, StoreRegistry};

/// The delay stays short, because a partition cannot fail over until its hosts have reconnected.
/// Jitter adds up to 100% to each delay, including the maximum.
const RECONNECT_BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(20))
    .with_max_delay(Duration::from_millis(60))
    .with_jitter()
    .without_max_times();
const ACTIVITY_INTERVAL: Duration = Duration::from_secs(1);

/// The parts of the registration that do not change while the agent runs.
pub struct AgentInfo {
    pub pid: Option<u32>,
    pub backup_url: String,
    pub http_address: String,
}

pub struct ControllerClient {
    pub agent_info: AgentInfo,
    pub leader_address: watch::Receiver<Option<String>>,
    pub termination_notice: watch::Receiver<Option<String>>,
    pub guard: Guard,
    pub bucket: Arc<dyn Bucket>,
    pub leases: SharedLeases,
    pub cluster: Arc<ClusterView>,
    pub stores: Arc<StoreRegistry>,
    pub mailboxes: Arc<Mailboxes>,
    pub reporter: Arc<Reporter>,
    pub metrics: Arc<Metrics>,
    pub health: Arc<HealthMonitor>,
}

impl ControllerClient {
    pub async fn run(&self) -> Infallible {
        let run_id = fastrand::u64(..);
        let mut leader_address = self.leader_address.clone();
        let mut last_logged_error = String::new();
        let mut delays = RECONNECT_BACKOFF.build();
        loop {
            let address = leader_address.borrow_and_update().clone();
            let Err(error) = tokio::select! {
                // A frozen leader keeps its connections open, so a change of leader must end the session.
                biased;
                Ok(()) = leader_address.changed() => Err(anyhow!("the leader has changed")),
                result = self.run_session(address.as_deref(), run_id) => result,
            };
            let was_connected = self.reporter.get_status().is_connected;
            self.reporter.update_status(|status| status.is_connected = false);
            if was_connected || last_logged_error != error.to_string() {
                last_logged_error = error.to_string();
                tracing::warn!(address, "not connected to a controller: {error:#}");
                delays = RECONNECT_BACKOFF.build();
            }
            tokio::time::sleep(delays.next().expect("the backoff has no limit")).await;
        }
    }

    async fn run_session(&self, address: Option<&str>, run_id: u64) -> Result<Infallible> {
        let address = address.context("no leader is known")?;
        let socket = self.guard.connect_to_member(address, &self.build_registration(run_id)).await?;
        let (reader, writer) = tokio::io::split(socket);
        self.reporter.resend_replica_reports();
        tokio::select! {
            biased;
            result = self.receive_messages(reader) => result,
            result = self.send_reports(writer) => result,
        }
    }

    fn build_registration(&self, run_id: u64) -> Register {
        let Membership { cluster, peers } = self.cluster.get_membership();
        Register {
            version: WIRE_VERSION,
            cluster,
            host: self.cluster.get_local_host().clone(),
            pid: self.agent_info.pid,
            run_id,
            peers,
            backup_url: self.agent_info.backup_url.clone(),
            release_version: env!("CARGO_PKG_VERSION").to_owned(),
            http_address: self.agent_info.http_address.clone(),
            max_feature_version: Some(LATEST_FEATURE_VERSION),
        }
    }

    async fn receive_messages(&self, reader: ReadHalf<Socket>) -> Result<Infallible> {
        let mut reader = BufReader::new(reader);
        // Deltas apply to this controller's last topology, even if the host has rejected that one as stale.
        let mut controller_topology = Topology::default();
        loop {
            let ToAgent { topology, changes, orders, rejection_reason } = frame::read(&mut reader).await?;
            if let Some(reason) = rejection_reason {
                bail!("the controller refused this agent: {reason}");
            }
            if topology.is_some() || changes.is_some() {
                controller_topology = topology.unwrap_or(controller_topology);
                if let Some(delta) = changes {
                    controller_topology.apply_delta(delta);
                }
                self.adopt_topology(controller_topology.clone())?;
            }
            self.reporter.update_status(|status| status.is_connected = true);
            for order in orders {
                self.mailboxes.send_to_owner(order.partition, LoopMessage::Order(order));
            }
        }
    }

    fn adopt_topology(&self, topology: Topology) -> Result<()> {
        let cluster_id = topology.cluster.id;
        let joined_cluster_id = self.cluster.get_cluster_id().unwrap_or(cluster_id);
        ensure!(
            joined_cluster_id == cluster_id,
            "the controller runs cluster {cluster_id}, but this host belongs to cluster {joined_cluster_id}"
        );
        if topology.is_behind(&self.cluster.get_topology()) {
            tracing::warn!("the controller's topology is older than this host's: its store is out of date");
            return Ok(());
        }

        let peers: BTreeSet<&HostId> = topology.iter_peers(&self.cluster.get_local_host().id).collect();
        // Addresses are omitted, because every restart of a peer would otherwise cost an fsync on this host.
        let strip_addresses =
            |host: &HostInfo| HostInfo { id: host.id.clone(), zone: host.zone.clone(), ..HostInfo::default() };
        let membership = Membership {
            cluster: Some(topology.cluster.clone()),
            peers: peers.iter().filter_map(|id| topology.get_host(id)).map(strip_addresses).collect(),
        };
        self.cluster
            .update_membership(membership, |membership| self.stores.get_directory().save_membership(membership))?;
        self.leases.lock().set_peers(peers.into_iter());
        self.bucket.get_rate_limiter().set_rate(topology.transfer_rate);
        self.cluster.record_led_partitions(&topology, Time::now());

        // The loops get the topology first: the next report says that this host has it, and clients may act on that.
        let topology = Arc::new(topology);
        self.mailboxes.broadcast(|| LoopMessage::Topology(topology.clone()));
        self.cluster.set_topology(topology);
        Ok(())
    }

    async fn send_reports(&self, mut writer: WriteHalf<Socket>) -> Result<Infallible> {
        let mut activity_sent_at = Time(0);
        loop {
            let mut report = self.build_report();
            if Time::now().duration_since(activity_sent_at) >= ACTIVITY_INTERVAL {
                activity_sent_at = Time::now();
                report.activity = Some(self.metrics.build_activity());
            }
            frame::write(&mut writer, &report).await?;
            tokio::time::timeout(REPORT_INTERVAL, self.reporter.wait_for_update()).await.ok();
        }
    }

    fn build_report(&self) -> FromAgent {
        let suspects = self.leases.lock().get_suspects();
        let mut report = self.reporter.take_report(&self.cluster.get_topology());
        report.health.suspects = suspects;
        report.health.unhealthy_reason = self.health.get_unhealthy_reason(Time::now()).map(str::to_owned);
        report.health.restored_bytes = self.metrics.restored_bytes.load(Relaxed);
        report.health.termination_notice = self.termination_notice.borrow().clone();
        report
    }
}
