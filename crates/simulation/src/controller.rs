//! Drives the real controller against an in-memory store and the local cloud's Auto Scaling group.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use drystone_controller::Controller;
use drystone_controller::fleet::{self, GroupAdjustment, InstanceAction, InstancePhase};
use drystone_controller::state::ClusterState;
use drystone_controller::state::store::{self, Records};
use drystone_local_cloud::group::{ActionRef, Group};
use drystone_protocol::admin::ErrorCode;
use drystone_protocol::control::{FromAgent, Register};
use drystone_protocol::topology::{HostInfo, Topology};
use drystone_protocol::{Cluster, ClusterId, HostId, Time};

use crate::Simulation;
use crate::host::Host;
use crate::network::{ControllerEvent, Event, Message};

const GROUP_POLL_INTERVAL: Duration = Duration::from_millis(500);
const MAX_GROUP_API_LATENCY: Duration = Duration::from_millis(50);
const MAX_STORE_REQUEST_LATENCY: Duration = Duration::from_millis(5);
const MAX_STORE_RESPONSE_LATENCY: Duration = Duration::from_millis(3);

/// The running controller, and the state that its service layer would hold.
pub struct Leader {
    pub controller: Controller,
    /// The store generation in the high 32 bits, and a random id in the low 32 bits.
    term: u64,
    /// The cluster in each host's last registration.
    registered_clusters: BTreeMap<HostId, Option<Cluster>>,
    registered_run_ids: BTreeMap<HostId, u64>,
    /// The last topology that was sent to the hosts.
    topology: Option<Arc<Topology>>,
    /// The time of the current `ControllerEvent::Timer`, or `Time::MAX` if none is set.
    wake_time: Time,
}

impl Simulation {
    /// Starts a new controller from the stored records. It replaces the running controller, if any.
    pub fn start_controller(&mut self) {
        let network = &mut self.env.network;
        let state = ClusterState::from_records(self.records.clone()).expect("the controller's records are valid");
        let cluster_id = ClusterId(network.rng.u64(..));
        let controller = Controller::new(self.settings.clone(), state, cluster_id, true, network.now);
        let term = self.store_generation << 32 | u64::from(network.rng.u32(..));
        self.leader = Some(Leader {
            controller,
            term,
            registered_clusters: BTreeMap::new(),
            registered_run_ids: BTreeMap::new(),
            topology: None,
            wake_time: Time::MAX,
        });
        self.step_controller();
    }

    pub fn stop_controller(&mut self) {
        self.leader = None;
    }

    /// Simulates the loss of ZooKeeper's data, and starts a new controller on the empty store.
    pub fn wipe_controller_store(&mut self) {
        self.replace_controller_store(Records::new());
    }

    /// Simulates restoring ZooKeeper from a snapshot that has `records`, and starts a new controller on it.
    pub fn replace_controller_store(&mut self, records: Records) {
        self.records = records;
        self.store_generation += 1;
        self.start_controller();
    }

    pub(crate) fn handle_report(&mut self, registration: Register, report: FromAgent) {
        let Some(leader) = &mut self.leader else { return };
        let network = &mut self.env.network;
        let host_id = registration.host.id.clone();

        // Connections are not modelled, so a host registers again whenever its cluster or its run id changes.
        let previous_cluster = leader.registered_clusters.insert(host_id.clone(), registration.cluster.clone());
        let has_cluster_changed = previous_cluster.is_none_or(|cluster| cluster != registration.cluster);
        let previous_run_id = leader.registered_run_ids.insert(host_id.clone(), registration.run_id);
        if has_cluster_changed || previous_run_id != Some(registration.run_id) {
            match leader.controller.register_agent(registration, network.now) {
                Err(error) if error.code == ErrorCode::FeatureUnavailable => {
                    leader.registered_clusters.remove(&host_id);
                    leader.controller.handle_disconnect(&host_id);
                    return;
                }
                result => result.expect("the agent belongs to this cluster"),
            }
        }
        let needs_step = leader.controller.handle_report(&host_id, report, network.now);

        // A real connection delivers the topology reliably. Here it is resent on each report from a host that lacks it.
        let agent = self.hosts.get(&host_id).and_then(|host| host.agent.as_ref());
        if let Some(topology) = &leader.topology
            && agent.is_none_or(|agent| !std::ptr::eq(agent.executor.get_topology(), &**topology))
        {
            network.send_to_host(None, &host_id, &Message::Topology(topology.clone()));
        }

        if needs_step {
            self.changed_report_count += 1;
            self.step_controller();
        }
    }

    pub(crate) fn handle_controller_event(&mut self, term: u64, event: ControllerEvent) {
        let network = &mut self.env.network;
        let leader = self.leader.as_mut().filter(|leader| leader.term == term);
        match (event, leader) {
            // A stopped controller's batch can still commit, unless the store has been wiped since it was sent.
            (ControllerEvent::CommitBatch(batch), leader) if term >> 32 == self.store_generation => {
                let is_current_leader = leader.is_some();
                let is_committed = store::apply_batch(&mut self.records, batch).is_ok();
                let is_response_lost = network.sample_fault() && network.rng.u8(..4) == 0;
                network
                    .schedule_within(MAX_STORE_RESPONSE_LATENCY, Event::Controller(term, ControllerEvent::BatchSaved));
                self.reload_stored_state();

                // A controller whose write failed or has an unknown outcome restarts from the stored records.
                if is_current_leader && (!is_committed || is_response_lost) {
                    self.start_controller();
                }
                return;
            }
            (ControllerEvent::Timer(time), Some(leader)) if time == leader.wake_time => leader.wake_time = Time::MAX,
            (ControllerEvent::BatchSaved, Some(leader)) => leader.controller.handle_batch_saved(),
            (ControllerEvent::GroupPolled(result), Some(leader)) => {
                leader.controller.handle_group_poll(result, network.now)
            }
            _ => return,
        }
        self.step_controller();
    }

    pub(crate) fn handle_instance_action(&mut self, host_id: &HostId, action: InstanceAction) {
        let now_millis = self.get_now_millis();
        let group = &mut self.group;
        let instance_id = host_id.0.as_str();
        let launch_hook = group.launch_hook.name.clone();
        let termination_hook = group.termination_hook.name.clone();
        let action_ref = ActionRef::Instance(instance_id);

        let result = match action {
            InstanceAction::CompleteLaunch => group.complete_lifecycle_action(&launch_hook, action_ref, true),
            InstanceAction::AbandonLaunch => group.complete_lifecycle_action(&launch_hook, action_ref, false),
            InstanceAction::ExtendLaunch => group.record_heartbeat(&launch_hook, action_ref, now_millis),
            InstanceAction::CompleteTermination => group.complete_lifecycle_action(&termination_hook, action_ref, true),
            InstanceAction::ExtendTermination => group.record_heartbeat(&termination_hook, action_ref, now_millis),
            InstanceAction::Protect => group.set_protection(&[instance_id], true),
            InstanceAction::Unprotect => group.set_protection(&[instance_id], false),
            InstanceAction::Terminate => group.terminate_instance(instance_id, false),
            InstanceAction::MarkUnhealthy => group.set_health(instance_id, false),
        };
        // The controller acts on polls that may be stale, so validation errors are expected.
        result.ok();
    }

    /// Advances the group, creates and removes hosts to match its instances, and sends a poll result to the controller.
    pub(crate) fn handle_group_tick(&mut self) {
        let now_millis = self.get_now_millis();
        self.group.tick(now_millis);

        for instance in self.group.instances.iter().filter(|instance| instance.running && !instance.has_broken_image) {
            let id = HostId::from(instance.id.clone());
            self.hosts.entry(id.clone()).or_insert_with(|| {
                let [address, peer_address, entry_address] = [1, 2, 3].map(|port| format!("{id}:{port}"));
                let info =
                    HostInfo { id, zone: instance.zone.clone(), rack: None, address, peer_address, entry_address };
                Host::new(info, &mut self.env)
            });
        }
        self.hosts.retain(|host_id, host| {
            let is_running = self.group.instances.iter().any(|instance| instance.id == host_id.0 && instance.running);
            if !is_running {
                host.crash(&mut self.env);
            }
            is_running
        });

        // The network's fault probability also makes a poll fail, or return the result of the previous poll.
        let network = &mut self.env.network;
        let previous_description = std::mem::replace(&mut self.last_polled_group, describe_group(&self.group));
        let poll_result = if network.sample_fault() {
            Err("throttled".to_owned())
        } else {
            let is_stale = network.sample_fault();
            Ok(if is_stale { previous_description } else { self.last_polled_group.clone() })
        };
        if let Some(leader) = &self.leader {
            let event = Event::Controller(leader.term, ControllerEvent::GroupPolled(poll_result));
            network.schedule_within(MAX_GROUP_API_LATENCY, event);
        }
        network.schedule_at(network.now + GROUP_POLL_INTERVAL, Event::GroupTick);
    }

    /// Runs one step of the controller, and executes its decisions.
    pub(crate) fn step_controller(&mut self) {
        let unix_millis = self.get_now_millis();
        let Some(leader) = &mut self.leader else { return };
        let network = &mut self.env.network;
        let decisions = leader.controller.step(network.now, unix_millis);

        if let Some(topology) = leader.controller.build_topology()
            && leader.topology.as_deref() != Some(&topology)
        {
            let topology = Arc::new(topology);
            leader.topology = Some(topology.clone());
            let message = Message::Topology(topology);
            for host_id in leader.registered_clusters.keys() {
                network.send_to_host(None, host_id, &message);
            }
        }
        for (host_id, order) in decisions.orders {
            network.send_to_host(None, &host_id, &Message::Order(order));
        }

        for (host_id, action) in decisions.actions {
            network.schedule_within(MAX_GROUP_API_LATENCY, Event::InstanceAction(host_id, action));
        }
        for adjustment in decisions.adjustments {
            match adjustment {
                GroupAdjustment::Resize(size) => {
                    self.group.resize(None, None, Some(size)).ok();
                }
                GroupAdjustment::Suspend(processes) => self.group.suspended_processes.extend(processes),
                GroupAdjustment::Resume(processes) => {
                    self.group.suspended_processes.retain(|process| !processes.contains(process));
                }
            }
        }

        if !decisions.batch.is_empty() {
            self.batch_count += 1;
            let event = Event::Controller(leader.term, ControllerEvent::CommitBatch(decisions.batch));
            network.schedule_within(MAX_STORE_REQUEST_LATENCY, event);
        }
        if decisions.wake_time < leader.wake_time {
            leader.wake_time = decisions.wake_time;
            network.schedule_at(
                leader.wake_time,
                Event::Controller(leader.term, ControllerEvent::Timer(leader.wake_time)),
            );
        }

        let now_seconds = network.now.0 as f64 / 1e6;
        for event in decisions.events {
            self.event_log.push(format!("{now_seconds:8.3} {event}"));
        }
    }

    /// Decodes the records after a commit, records each activated epoch, and checks every lease against those epochs.
    fn reload_stored_state(&mut self) {
        self.stored_state =
            ClusterState::from_records(self.records.clone()).expect("the controller's records are valid");
        for (partition, record) in &self.stored_state.partitions {
            if !record.is_rebuilt
                && let Some(config) = &record.active_config
            {
                self.env.checker.record_activation(*partition, config);
            }
        }
        for host in self.hosts.values_mut() {
            host.check_leases(&mut self.env);
        }
    }
}

/// Converts the emulator's group to the description that the controller gets from a poll.
fn describe_group(group: &Group) -> fleet::Group {
    let active_refresh = group.refresh.as_ref().filter(|refresh| refresh.finished_at.is_none());
    let instances = group.instances.iter().map(|instance| {
        let description = fleet::Instance {
            zone: instance.zone.clone(),
            rack: instance.rack.map(|rack| rack.to_string()),
            phase: InstancePhase::from_state(instance.state.as_str()),
            is_healthy: instance.healthy,
            is_protected: instance.protected,
            is_outdated: active_refresh.is_some_and(|refresh| instance.launched_at < refresh.started_at),
            notice: instance.notices.scheduled_event.as_ref().map(|event| event.code.clone()),
        };
        (HostId::from(instance.id.clone()), description)
    });
    fleet::Group {
        name: group.name.clone(),
        desired_size: group.desired_capacity,
        zones: group.zones.clone(),
        suspended_processes: group.suspended_processes.clone(),
        instances: instances.collect(),
    }
}
