//! The simulated cluster: its configuration, its event loop, and the accessors that tests use.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use drystone_controller::state::ClusterState;
use drystone_controller::state::store::Records;
use drystone_controller::{ControllerSettings, fleet};
use drystone_local_cloud::group::Group;
use drystone_protocol::admin::Status;
use drystone_protocol::features::LATEST_FEATURE_VERSION;
use drystone_protocol::{Durability, HostId, Index, PartitionId, Table};

use crate::Safeguard;
use crate::checker::InvariantChecker;
use crate::controller::Leader;
use crate::environment::Environment;
use crate::host::Host;
use crate::network::{Event, Message, Network};
use crate::workload::Workload;

#[derive(Clone, Debug)]
pub struct SimulationConfig {
    pub seed: u64,
    pub host_count: usize,
    pub zone_count: usize,
    pub racks_per_zone: Option<u32>,
    pub partition_count: u32,
    pub replication_factor: u32,
    pub durability: Durability,
    pub rebalance_delay: Duration,
    pub max_fsync_latency: Duration,
    pub disabled_safeguard: Option<Safeguard>,
    /// The highest feature version that newly launched hosts support.
    pub image_feature_version: u32,
}

impl Default for SimulationConfig {
    fn default() -> Self {
        Self {
            seed: 0,
            host_count: 3,
            zone_count: 3,
            racks_per_zone: None,
            partition_count: 3,
            replication_factor: 3,
            durability: Durability::Sync,
            rebalance_delay: Duration::from_mins(1),
            max_fsync_latency: Duration::from_millis(3),
            disabled_safeguard: None,
            image_feature_version: LATEST_FEATURE_VERSION,
        }
    }
}

/// A cluster of hosts, a controller, an Auto Scaling group and clients, in simulated time.
pub struct Simulation {
    /// The controller's event messages, each prefixed with its time in seconds.
    pub event_log: Vec<String>,
    /// How many batches of writes controllers have sent to the store.
    pub batch_count: u64,
    /// How many agent reports have contained a change that triggered a controller step.
    pub changed_report_count: u64,
    /// Whether clients send requests.
    pub is_workload_enabled: bool,
    pub(crate) env: Environment,
    pub(crate) hosts: BTreeMap<HostId, Host>,
    pub group: Group,
    pub(crate) settings: ControllerSettings,
    pub(crate) leader: Option<Leader>,
    /// The description of `group` at the last poll.
    pub(crate) last_polled_group: fleet::Group,
    /// The contents of the controller's store.
    pub(crate) records: Records,
    /// How many times the controller's store has been wiped.
    pub(crate) store_generation: u64,
    /// `records`, decoded at the last commit.
    pub(crate) stored_state: ClusterState,
    workload: Workload,
    seed: u64,
}

impl Simulation {
    /// Starts a cluster, waits until it has settled, and enables the client workload.
    pub fn new(config: &SimulationConfig) -> Self {
        // Commands draw the ids of new hashes from the thread's generator.
        fastrand::seed(config.seed);
        let mut env = Environment {
            network: Network::new(config.seed),
            checker: InvariantChecker::default(),
            commands: Arc::default(),
            backups: BTreeMap::new(),
            image_feature_version: config.image_feature_version,
            max_fsync_latency: config.max_fsync_latency,
            disabled_safeguard: config.disabled_safeguard,
        };
        env.checker.durability = config.durability;
        env.network.schedule_at(env.network.now, Event::GroupTick);
        env.network.schedule_at(env.network.now, Event::ClientTick);

        let zones = (0..config.zone_count).map(|index| format!("zone-{index}")).collect();
        let mut group = Group::new("sim", zones, config.host_count, config.seed, 0);
        group.racks_per_zone = config.racks_per_zone;

        let first_table = Table::new_default(config.partition_count, config.replication_factor, config.durability);
        let settings = ControllerSettings {
            rebalance_delay: config.rebalance_delay,
            launch_timeout: Duration::from_secs(20),
            ..ControllerSettings::new(first_table)
        };

        let mut sim = Self {
            event_log: Vec::new(),
            batch_count: 0,
            changed_report_count: 0,
            is_workload_enabled: false,
            env,
            hosts: BTreeMap::new(),
            group,
            settings,
            leader: None,
            last_polled_group: fleet::Group::default(),
            records: Records::new(),
            store_generation: 0,
            stored_state: ClusterState::default(),
            workload: Workload::default(),
            seed: config.seed,
        };
        sim.start_controller();
        sim.run_until_settled(Duration::from_secs(10));

        sim.is_workload_enabled = true;
        sim.run_for(Duration::from_millis(500));
        // Discard the stall that startup caused.
        sim.take_longest_stall();
        sim
    }

    pub fn run_for(&mut self, duration: Duration) {
        let deadline = self.env.network.now + duration;
        while let Some(event) = self.env.network.pop_event(deadline) {
            self.dispatch_event(event);
        }
    }

    /// Runs until `condition` is true. After `timeout`, panics with a message that includes `description`.
    pub fn run_until(&mut self, timeout: Duration, description: &str, condition: impl Fn(&Self) -> bool) {
        let deadline = self.env.network.now + timeout;
        let poll_interval = Duration::from_millis(1).max(timeout / 1000);
        while !condition(self) {
            assert!(self.env.network.now < deadline, "timed out after {timeout:?} waiting for {description}");
            self.run_for(poll_interval);
        }
    }

    /// Runs until `drystone wait` would return. It checks again after a second, which includes a poll of the group.
    pub fn run_until_settled(&mut self, timeout: Duration) {
        for _ in 0..2 {
            self.run_for(Duration::from_secs(1));
            self.run_until(timeout, "the cluster to settle", |sim| sim.get_status().settled);
        }
    }

    /// Stops the workload, and runs until every replica has applied every entry that a client has observed.
    /// Panics if the cluster does not settle or the replicas do not converge.
    pub fn assert_convergence(&mut self) {
        self.is_workload_enabled = false;
        self.run_until_settled(Duration::from_secs(200));
        self.run_until(Duration::from_secs(15), "replicas to converge", Self::has_converged);
    }

    /// Returns the leader's status, or the default status if no controller is running.
    pub fn get_status(&self) -> Status {
        self.leader.as_ref().map(|leader| leader.controller.build_status(self.get_now_millis())).unwrap_or_default()
    }

    pub fn get_records(&self) -> &Records {
        &self.records
    }

    pub fn get_settings(&self) -> &ControllerSettings {
        &self.settings
    }

    pub fn get_stored_state(&self) -> &ClusterState {
        &self.stored_state
    }

    pub fn get_host_ids(&self) -> Vec<HostId> {
        self.hosts.keys().cloned().collect()
    }

    /// Returns the hosts of the first partition's voters: the master, then the followers in order of id.
    pub fn get_voters(&self) -> Vec<HostId> {
        let first_record = self.stored_state.partitions.values().next();
        let Some(config) = first_record.and_then(|record| record.active_config.as_ref()) else { return Vec::new() };

        let mut voters: Vec<_> = config.iter_members().map(|voter| (*voter != config.master, &voter.host)).collect();
        voters.sort();
        voters.into_iter().map(|(_is_follower, host_id)| host_id.clone()).collect()
    }

    /// Returns the simulated time in milliseconds, which the group treats as Unix time.
    pub fn get_now_millis(&self) -> u64 {
        self.env.network.now.0 / 1000
    }

    /// Returns, for each host, the partitions whose replica on that host is in the target placement but not yet a voter.
    pub fn get_replica_builds(&self) -> BTreeMap<HostId, Vec<PartitionId>> {
        let mut builds = BTreeMap::new();
        for (host_id, host) in &self.hosts {
            let is_building = |partition: &PartitionId| {
                let record = self.stored_state.partitions.get(partition);
                record.is_some_and(|record| record.target.replicas.contains(host_id) && !record.has_voter_on(host_id))
            };
            let replicas = host.agent.iter().flat_map(|agent| agent.get_node().iter_replicas());
            let partitions: Vec<PartitionId> =
                replicas.map(|replica| replica.get_identity().partition).filter(is_building).collect();
            builds.insert(host_id.clone(), partitions);
        }
        builds
    }

    /// Returns the log index of the partition's newest backup.
    pub fn get_backup_index(&self, partition: PartitionId) -> Index {
        self.env.backups.get(&partition).map_or(0, |backup| backup.position.index)
    }

    /// Returns the highest log index of the partition that a client has written or read.
    pub fn get_observed_index(&self, partition: PartitionId) -> Index {
        self.env.checker.get_max_observed_index(partition)
    }

    pub fn get_acked_write_count(&self) -> u64 {
        self.env.checker.acked_write_count
    }

    /// Returns how many acknowledged writes were lost in ways that the durability mode permits. Any other loss panics.
    pub fn get_lost_write_count(&self) -> u64 {
        self.env.checker.lost_write_count
    }

    pub fn get_failed_request_count(&self) -> u64 {
        self.env.checker.failed_request_count
    }

    /// Returns how many backups have been restored by hosts that still exist.
    pub fn get_restore_count(&self) -> u32 {
        self.hosts.values().map(|host| host.restore_count).sum()
    }

    /// Returns the longest interval in which any partition acknowledged no write, since the previous call.
    pub fn take_longest_stall(&mut self) -> Duration {
        self.env.checker.take_longest_stall(self.env.network.now)
    }

    fn has_converged(&self) -> bool {
        let agents = self.hosts.values().filter_map(|host| host.agent.as_ref());
        agents.flat_map(|agent| agent.get_node().iter_replicas()).all(|replica| {
            let expected_index = self.env.checker.get_final_index(replica.get_identity().partition);
            expected_index == Some(replica.get_applied_index())
                && expected_index == Some(replica.get_last_position().index)
        })
    }

    fn dispatch_event(&mut self, event: Event) {
        // A paused host receives its events when the pause ends.
        if let Event::Message(host_id, _) | Event::Agent(host_id, ..) = &event
            && let Some(host) = self.hosts.get(host_id)
            && host.paused_until > self.env.network.now
        {
            self.env.network.schedule_at(host.paused_until, event);
            return;
        }

        match event {
            Event::Message(host_id, message) => {
                if let Some(host) = self.hosts.get_mut(&host_id).filter(|host| host.agent.is_some()) {
                    host.handle_message(message, &mut self.env);
                } else {
                    self.handle_undeliverable_message(message);
                }
            }
            Event::Agent(host_id, run_id, event) => {
                if let Some(host) = self.hosts.get_mut(&host_id) {
                    host.handle_agent_event(run_id, event, &mut self.env);
                }
            }
            Event::Report(payload) => {
                let (registration, report) = *payload;
                self.handle_report(registration, report);
            }
            Event::Controller(term, event) => self.handle_controller_event(term, event),
            Event::InstanceAction(host_id, action) => self.handle_instance_action(&host_id, action),
            Event::GroupTick => self.handle_group_tick(),
            Event::ClientTick => self.handle_client_tick(),
        }
    }

    fn handle_undeliverable_message(&mut self, message: Message) {
        match message {
            Message::Request(request) => self.env.checker.failed_request_count += request.operations.len() as u64,
            Message::ForwardRequest(link, _) => {
                let source = link.source.clone();
                self.env.network.send_to_host_once(
                    Some(link.destination.clone()),
                    &source,
                    Message::ConnectionReset(link),
                );
            }
            _ => {}
        }
    }

    /// Sends a request for a random partition to any host with a replica of it, so deposed masters get requests too.
    fn handle_client_tick(&mut self) {
        let network = &mut self.env.network;
        let partition_count = self.settings.first_table.partition_count;
        network.schedule_within(Duration::from_millis(24) / partition_count, Event::ClientTick);

        let partition = PartitionId { table: 0, number: network.rng.u32(..partition_count) };
        let can_receive_request = |host: &&Host| {
            host.agent
                .as_ref()
                .is_some_and(|agent| !agent.is_stopping && agent.get_node().get_replica(partition).is_some())
        };
        let candidate_hosts: Vec<&Host> = self.hosts.values().filter(can_receive_request).collect();
        if let Some(host) = network.rng.choice(candidate_hosts)
            && self.is_workload_enabled
        {
            let request = self.workload.generate_request(partition, partition_count, &mut self.env);
            let event = Event::Message(host.info.id.clone(), Message::Request(request));
            self.env.network.schedule_at(self.env.network.now, event);
        }
    }

    fn print_diagnostics(&self) {
        eprintln!("{}\n{:#?}", self.event_log.join("\n"), self.get_status().get_problem_messages());
        for (partition, record) in &self.stored_state.partitions {
            eprintln!("{partition}: {record:?}");
        }
        for (host_id, host) in &self.hosts {
            let Some(agent) = &host.agent else { continue };
            for (replica, report) in agent.get_node().iter_replicas().zip(agent.get_node().build_reports()) {
                let last_position = replica.get_last_position();
                let applied_index = replica.get_applied_index();
                eprintln!("{host_id}: last {last_position:?}, applied {applied_index}, {report:?}");
            }
        }
        for (partition, backup) in &self.env.backups {
            eprintln!("{partition}: backed up to {:?}", backup.position);
        }
        eprintln!("seed {} failed at {:?}", self.seed, self.env.network.now);
    }
}

impl Drop for Simulation {
    fn drop(&mut self) {
        // With a safeguard disabled, a panic is the expected result.
        if std::thread::panicking() && self.env.disabled_safeguard.is_none() {
            self.print_diagnostics();
        }
    }
}
