//! A simulated host: the real executor, leases and host log, on a modelled disk and modelled stores.

mod event_loop;
mod report;
mod tasks;

use std::collections::BTreeMap;
use std::sync::Arc;

use drystone_partition::{Executor, ExecutorConfig, InternalClients};
use drystone_protocol::control::{FromAgent, ReplicaReport};
use drystone_protocol::topology::HostInfo;
use drystone_protocol::{Cluster, ReplicaId, ReplicaIdentity, Time};
use drystone_replication::host_log::{HostLog, LogRecord, RetentionPolicy};
use drystone_replication::{HEARTBEAT_INTERVAL, Leases, Node, SharedLeases};

use self::event_loop::Caller;
use crate::clock::DriftingClock;
use crate::disk::MemoryDisk;
use crate::environment::Environment;
use crate::network::{AgentEvent, Event};
use crate::safeguards::FakeSeals;
use crate::store::MemoryStore;

/// Retains only a second or two of the workload, so that log trimming and replica rebuilds are frequent.
const RETENTION_POLICY: RetentionPolicy = RetentionPolicy {
    segment_bytes: 3_000,
    preallocation_bytes: 1_200,
    min_retained_bytes: 6_000,
    max_retained_bytes: 45_000,
};
/// Holds about three values, so that evictions are frequent.
const VALUE_CACHE_BYTES: usize = 600;

pub struct Host {
    pub info: HostInfo,
    pub disk: MemoryDisk,
    pub stores: BTreeMap<ReplicaId, Arc<MemoryStore>>,
    /// `None` while the host is down.
    pub agent: Option<AgentProcess>,
    pub paused_until: Time,
    pub disk_stalled_until: Time,
    pub restore_count: u32,
    /// The cluster that the host has joined, as recorded on its disk.
    pub cluster: Option<Cluster>,
    pub free_bytes: u64,
    pub max_feature_version: u32,
    clock: DriftingClock,
}

/// The state of one run of the agent, which a crash discards.
pub struct AgentProcess {
    pub run_id: u64,
    pub executor: Executor<MemoryStore>,
    pub is_stopping: bool,
    leases: SharedLeases,
    clients: InternalClients<Caller>,
    last_client_id: usize,
    /// The operations that clients have sent directly to this host, and that have no response yet.
    pending_operation_count: u64,
    log: HostLog<MemoryDisk>,
    unsynced_records: Vec<LogRecord>,
    /// The local time at which the fsync in progress started.
    sync_started_at: Option<Time>,
    /// The time of the current `AgentEvent::Timer`, or `Time::MAX` if none is set. Other timer events are obsolete.
    wake_time: Time,
    last_reports: Vec<ReplicaReport>,
    /// The digests, recovery reports and backup results for the next report.
    unsent_results: FromAgent,
    fake_seals: FakeSeals,
}

impl AgentProcess {
    pub fn get_node(&self) -> &Node {
        self.executor.get_node()
    }
}

impl Host {
    /// Creates a host with an empty disk, and starts its agent.
    pub fn new(info: HostInfo, env: &mut Environment) -> Self {
        let mut host = Self {
            info,
            disk: MemoryDisk::default(),
            stores: BTreeMap::new(),
            agent: None,
            paused_until: Time::default(),
            disk_stalled_until: Time::default(),
            restore_count: 0,
            cluster: None,
            free_bytes: u64::MAX,
            max_feature_version: env.image_feature_version,
            clock: DriftingClock::new(&mut env.network.rng),
        };
        host.start_agent(env);
        host
    }

    /// Recovers the replicas from the host log and the flushed stores, and starts a new agent process.
    pub fn start_agent(&mut self, env: &mut Environment) {
        let now = self.clock.advance_to(env.network.now);
        let rng = &mut env.network.rng;
        let mut log = HostLog::open(self.disk.clone(), RETENTION_POLICY, rng.u32(..))
            .expect("the host log opens despite a torn tail");

        let mut recovered_replicas = Vec::new();
        for ReplicaIdentity { replica, .. } in log.get_identities() {
            let store_position = self.stores.get(&replica).map(|store| store.get_flushed_position());
            let recovered_replica = log.recover_replica(replica, store_position).expect("the host log is readable");
            assert_eq!(
                recovered_replica.is_some(),
                store_position.is_some(),
                "the host log was trimmed past the store's flushed position {store_position:?}"
            );
            recovered_replicas.extend(recovered_replica);
        }

        let leases = Leases::new_shared(now, rng.u64(..));
        let config = ExecutorConfig {
            local_host: self.info.clone(),
            commands: env.commands.clone(),
            leases: leases.clone(),
            clock: Box::new(self.clock.clone()),
            value_cache_bytes: VALUE_CACHE_BYTES,
        };
        let identities: Vec<ReplicaIdentity> = recovered_replicas.iter().map(|replica| replica.identity).collect();
        let mut executor = Executor::new(config, recovered_replicas);
        for identity in identities {
            executor.install_store(identity.partition, self.stores[&identity.replica].clone());
        }

        let run_id = rng.u64(..);
        self.agent = Some(AgentProcess {
            run_id,
            executor,
            is_stopping: false,
            leases,
            clients: InternalClients::default(),
            last_client_id: 0,
            pending_operation_count: 0,
            log,
            unsynced_records: Vec::new(),
            sync_started_at: None,
            wake_time: Time::MAX,
            last_reports: Vec::new(),
            unsent_results: FromAgent::default(),
            fake_seals: FakeSeals::default(),
        });
        let first_heartbeat = Event::Agent(self.info.id.clone(), run_id, AgentEvent::Heartbeat);
        env.network.schedule_within(HEARTBEAT_INTERVAL, first_heartbeat);
    }

    /// Simulates a power failure, which in half of all cases interrupts a write to the host log.
    pub fn crash(&mut self, env: &mut Environment) {
        let Some(mut agent) = self.agent.take() else { return };
        let rng = &mut env.network.rng;
        if rng.bool() {
            self.disk.remaining_syncs.set(Some(rng.u32(..3)));
            agent.log.append(&agent.unsynced_records).ok();
        }
        self.disk.simulate_power_failure(rng);

        for store in self.stores.values() {
            store.discard_unflushed_writes();
        }
        self.paused_until = Time(0);
        env.checker.failed_request_count += agent.pending_operation_count;
    }

    /// Panics if a master on this host holds a lease in an epoch other than its partition's active epoch.
    pub fn check_leases(&mut self, env: &mut Environment) {
        let now = self.clock.advance_to(env.network.now);
        let Some(agent) = &mut self.agent else { return };
        let node = agent.executor.get_node_mut();
        let masters = node.iter_replicas().filter(|replica| replica.is_active());
        let master_epochs: Vec<_> =
            masters.map(|replica| (replica.get_identity(), replica.get_promised_epoch())).collect();
        for (identity, epoch) in master_epochs {
            if node.has_lease(identity.partition, now) {
                env.checker.check_serving_epoch(identity.partition, epoch);
            }
        }
    }
}
