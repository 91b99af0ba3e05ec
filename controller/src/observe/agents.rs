//! The state that agents have reported. Unknown differs from absent: a host that has not reported may hold any replica.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use drystone_protocol::control::{Activity, FromAgent, HostHealth, MasterReport, Register, ReplicaReport};
use drystone_protocol::{HostId, Member, PartitionConfig, PartitionId, Time};
use foldhash::fast::FixedState;

use crate::state::PartitionRecord;

/// Longer than the peers' heartbeat timeout, so that peers usually report a failed host before its report expires.
const REPORT_TIMEOUT: Duration = Duration::from_millis(700);

pub(crate) struct ObservedAgent {
    pub registration: Register,
    pub health: HostHealth,
    pub activity: Activity,
    /// `None` until the agent first reports its replicas to this controller.
    pub replicas: Option<BTreeMap<PartitionId, ReplicaReport>>,
    /// Whether the agent has reported on its current connection, within `REPORT_TIMEOUT`.
    pub is_reporting: bool,
    /// When the agent last reported that it was healthy.
    pub last_healthy_time: Time,
    /// When the agent last registered, or reported while it held a replica.
    pub last_nonempty_time: Time,
    pub is_connected: bool,
    last_report_time: Time,
}

pub(crate) struct ObservedState {
    /// The hasher has a fixed seed, so that the iteration order is reproducible in simulations.
    pub agents: HashMap<HostId, ObservedAgent, FixedState>,
    /// When this controller started.
    pub start_time: Time,
}

impl ObservedState {
    pub fn new(now: Time) -> Self {
        Self { agents: HashMap::default(), start_time: now }
    }

    /// An agent that reconnects keeps its `last_healthy_time` and its last reported replicas.
    pub fn register_agent(&mut self, registration: Register, now: Time) {
        let host_id = registration.host.id.clone();
        let (last_healthy_time, replicas) = match self.agents.remove(&host_id) {
            Some(previous_agent) => (previous_agent.last_healthy_time, previous_agent.replicas),
            None => (now, None),
        };

        let agent = ObservedAgent {
            registration,
            health: HostHealth::default(),
            activity: Activity::default(),
            replicas,
            is_reporting: false,
            is_connected: true,
            last_healthy_time,
            last_nonempty_time: now,
            last_report_time: now,
        };
        self.agents.insert(host_id, agent);
    }

    /// Records `report`. Returns whether it changed anything that calls for an immediate step.
    pub fn handle_report(&mut self, host: &HostId, report: FromAgent, now: Time) -> bool {
        let Some(agent) = self.agents.get_mut(host) else { return false };
        let to_entry = |replica: ReplicaReport| (replica.identity.partition, replica);
        let replicas = report.replicas.map(|replicas| replicas.reports.into_iter().map(to_entry).collect());
        let have_replicas_changed = replicas.is_some() && replicas != agent.replicas;

        // These fields change constantly and can wait for the next periodic step, so they are copied before comparing.
        agent.health.data_bytes = report.health.data_bytes;
        agent.health.free_bytes = report.health.free_bytes;
        agent.health.restored_bytes = report.health.restored_bytes;
        agent.health.backed_up_until = report.health.backed_up_until;
        let needs_step = !agent.is_reporting || agent.health != report.health || have_replicas_changed;

        agent.health = report.health;
        agent.is_reporting = true;
        agent.last_report_time = now;
        if let Some(activity) = report.activity {
            agent.activity = activity;
        }
        if agent.health.unhealthy_reason.is_none() {
            agent.last_healthy_time = now;
        }
        if agent.replicas.as_ref().is_some_and(|replicas| !replicas.is_empty()) {
            agent.last_nonempty_time = now;
        }
        if have_replicas_changed {
            agent.replicas = replicas;
        }
        needs_step
    }

    pub fn handle_disconnect(&mut self, host: &HostId) {
        if let Some(agent) = self.agents.get_mut(host) {
            agent.is_reporting = false;
            agent.is_connected = false;
        }
    }

    pub fn expire_reports(&mut self, now: Time) {
        for agent in self.agents.values_mut() {
            agent.is_reporting &= now.duration_since(agent.last_report_time) < REPORT_TIMEOUT;
        }
    }

    pub fn get_reporting_agent(&self, host: &HostId) -> Option<&ObservedAgent> {
        self.agents.get(host).filter(|agent| agent.is_reporting)
    }

    /// Whether `host` is reporting, with no `unhealthy_reason`.
    pub fn is_healthy(&self, host: &HostId) -> bool {
        self.get_reporting_agent(host).is_some_and(|agent| agent.health.unhealthy_reason.is_none())
    }

    pub fn is_stopping(&self, host: &HostId) -> bool {
        self.agents.get(host).is_some_and(|agent| agent.health.stopping)
    }

    /// Whether `observer` reports that `peer` has missed its heartbeats. An expired report does not count, because
    /// `peer` may have recovered since.
    pub fn is_suspecting(&self, observer: &HostId, peer: &HostId) -> bool {
        self.get_reporting_agent(observer).is_some_and(|agent| agent.health.suspects.contains(peer))
    }

    /// Whether `host` is not reporting to the controller, and at least one peer suspects it.
    pub fn is_unreachable(&self, host: &HostId) -> bool {
        self.get_reporting_agent(host).is_none()
            && self.agents.keys().any(|observer| self.is_suspecting(observer, host))
    }

    /// Returns every host for which [`Self::is_unreachable`] is true.
    pub fn get_unreachable_hosts(&self) -> BTreeSet<&HostId> {
        let reporting_agents = self.agents.values().filter(|agent| agent.is_reporting);
        let suspects = reporting_agents.flat_map(|agent| &agent.health.suspects);
        suspects.filter(|host| self.get_reporting_agent(host).is_none()).collect()
    }

    /// Whether neither host suspects the other.
    pub fn are_connected(&self, host: &HostId, peer: &HostId) -> bool {
        !self.is_suspecting(host, peer) && !self.is_suspecting(peer, host)
    }

    /// Returns the last report of `partition` from `host`, even if it has expired.
    pub fn get_replica_on_host(&self, host: &HostId, partition: PartitionId) -> Option<&ReplicaReport> {
        self.agents.get(host)?.replicas.as_ref()?.get(&partition)
    }

    /// Like [`Self::get_replica_on_host`], but the replica id must also match `member`.
    pub fn get_replica(&self, member: &Member, partition: PartitionId) -> Option<&ReplicaReport> {
        self.get_replica_on_host(&member.host, partition).filter(|report| report.identity.replica == member.replica)
    }

    /// Returns the replica of `partition` on `host`, if it is in `lineage`.
    pub fn get_member_on_host(&self, host: &HostId, partition: PartitionId, lineage: u32) -> Option<Member> {
        let report = self.get_replica_on_host(host, partition).filter(|report| report.identity.lineage == lineage)?;
        Some(Member { host: host.clone(), replica: report.identity.replica })
    }

    /// Whether the host of `member` has reported its replicas, and `member` is not among them.
    pub fn is_missing(&self, member: &Member, partition: PartitionId) -> bool {
        self.agents.get(&member.host).is_some_and(|agent| agent.replicas.is_some())
            && self.get_replica(member, partition).is_none()
    }

    /// Whether `member` exists on a healthy host, so that it can receive and execute an order.
    pub fn is_responsive(&self, member: &Member, partition: PartitionId) -> bool {
        self.is_healthy(&member.host) && self.get_replica(member, partition).is_some()
    }

    /// Whether `record` can acknowledge writes, and a quorum of its voters is responsive. Other copies of the partition
    /// may be deleted only then.
    pub fn has_confirmed_quorum(&self, partition: PartitionId, record: &PartitionRecord) -> bool {
        let Some(active_config) = &record.active_config else { return false };
        record.can_acknowledge_writes() && active_config.is_quorum(|voter| self.is_responsive(voter, partition))
    }

    /// Returns the last report of the master of `config`, if it was then the master of `config.epoch`.
    pub fn get_master_report(&self, config: &PartitionConfig, partition: PartitionId) -> Option<&MasterReport> {
        let report =
            self.get_replica(&config.master, partition).filter(|report| report.promised_epoch == config.epoch)?;
        report.master.as_ref()
    }

    /// Returns every replica on a host that is reporting.
    pub fn get_live_replicas(&self) -> impl Iterator<Item = (&HostId, &ReplicaReport)> {
        let reporting_agents = self.agents.iter().filter(|(_, agent)| agent.is_reporting);
        reporting_agents.flat_map(|(host, agent)| {
            agent.replicas.iter().flat_map(BTreeMap::values).map(move |report| (host, report))
        })
    }
}
