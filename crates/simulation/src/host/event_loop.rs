//! Drives a host's executor, in the same steps as the agent's event loop, with messages and events as its input.

use std::sync::Arc;
use std::time::Duration;

use drystone_partition::{Call, ClientKey, ClientState, Response, StoreAction};
use drystone_protocol::{HostId, ReplicaId, ReplicaIdentity, Time};
use drystone_replication::host_log::LogRecord;
use drystone_replication::{HEARTBEAT_INTERVAL, ReplicaTask};

use super::{AgentProcess, Host};
use crate::environment::Environment;
use crate::network::{AgentEvent, Event, ForwardingLink, Message};
use crate::safeguards::Safeguard;
use crate::store::{MemoryStore, StoreContents};
use crate::workload::ClientRequest;

const MAX_DISK_LATENCY: Duration = Duration::from_millis(3);
const MAX_BUCKET_LATENCY: Duration = Duration::from_millis(300);
const MAX_STORE_CREATION_LATENCY: Duration = Duration::from_millis(20);

/// The sender of a batch of calls.
pub(super) enum Caller {
    Client(ClientRequest),
    Host { link: ForwardingLink, batch_id: u64 },
}

impl Host {
    pub fn handle_message(&mut self, message: Message, env: &mut Environment) {
        let now = self.clock.advance_to(env.network.now);
        let Some(agent) = &mut self.agent else { return };
        agent.executor.begin_iteration();
        let mut batch = None;
        match message {
            Message::Peer(sender, envelopes) => {
                for envelope in envelopes {
                    agent.executor.get_node_mut().handle_message(&sender, envelope, now);
                }
            }
            // Heartbeats have their own thread, and do not wake the event loop.
            Message::Ping(sender, ping) => {
                let pong = Message::Pong(self.info.id.clone(), agent.leases.lock().handle_ping(&sender, ping, now));
                return env.network.send_to_host(Some(self.info.id.clone()), &sender, &pong);
            }
            Message::Pong(sender, pong) => {
                agent.leases.lock().handle_pong(&sender, pong);
                return self.check_leases(env);
            }
            // A real connection delivers the topology before any order, so drop an order that arrives first.
            Message::Order(_) if self.cluster.is_none() => {}
            Message::Order(order) => {
                let is_seal_disabled = env.disabled_safeguard == Some(Safeguard::Seal);
                if is_seal_disabled && agent.fake_seals.intercept_order(&order, agent.executor.get_node()) {
                    return self.send_report(env);
                }
                agent.executor.handle_order(order);
            }
            Message::Topology(topology) => {
                agent.leases.lock().set_peers(topology.iter_peers(&self.info.id));
                self.cluster = Some(topology.cluster.clone());
                agent.executor.handle_topology(topology);
                agent.close_unresponsive_links();
            }
            Message::Request(request) => {
                agent.pending_operation_count += request.operations.len() as u64;
                batch = Some((request.build_calls(&env.commands), Caller::Client(request)));
            }
            Message::ForwardRequest(link, request) => {
                let caller = Caller::Host { link, batch_id: request.id };
                batch = Some((Call::from_forward_request(request, &env.commands), caller));
            }
            Message::ForwardResponse(link, _) | Message::ConnectionReset(link) if link.run_id != agent.run_id => {}
            Message::ForwardResponse(link, response) => {
                agent.executor.handle_forward_response(&link.destination, &response);
            }
            Message::ConnectionReset(link) => agent.executor.handle_forward_link_closed(&link.destination, true),
        }
        self.finish_iteration(batch, env);
    }

    /// Handles `event`, unless the agent process with `run_id` has crashed since it was scheduled.
    pub fn handle_agent_event(&mut self, run_id: u64, event: AgentEvent, env: &mut Environment) {
        let now = self.clock.advance_to(env.network.now);
        let host_id = self.info.id.clone();
        let Some(agent) = self.agent.as_mut().filter(|agent| agent.run_id == run_id) else { return };
        agent.executor.begin_iteration();
        match event {
            AgentEvent::Timer(time) if time != agent.wake_time => return,
            AgentEvent::Timer(_) => agent.wake_time = Time::MAX,
            AgentEvent::Heartbeat => {
                let pings = agent.leases.lock().build_pings(now);
                for (peer, ping) in pings {
                    env.network.send_to_host(Some(host_id.clone()), &peer, &Message::Ping(host_id.clone(), ping));
                }
                let next_heartbeat_time = env.network.now + self.clock.convert_to_simulated(HEARTBEAT_INTERVAL);
                env.network.schedule_at(next_heartbeat_time, Event::Agent(host_id, run_id, AgentEvent::Heartbeat));
                self.trim_log(now);
                self.send_report(env);
            }
            event @ AgentEvent::SyncLog { .. } if env.network.now < self.disk_stalled_until => {
                return env.network.schedule_at(self.disk_stalled_until, Event::Agent(host_id, run_id, event));
            }
            AgentEvent::SyncLog { sequence, record_count } => {
                let records: Vec<LogRecord> = agent.unsynced_records.drain(..record_count).collect();
                agent.log.append(&records).expect("the simulated disk fails only during a crash");
                agent.sync_started_at = None;
                agent.executor.get_node_mut().handle_log_synced(sequence);
            }
            AgentEvent::CreateStore { partition, lineage } => {
                let replica = ReplicaId(env.network.rng.u64(..));
                let store = MemoryStore::new(replica, StoreContents::default());
                self.stores.insert(replica, store.clone());
                agent
                    .executor
                    .get_node_mut()
                    .handle_store_created(ReplicaIdentity { partition, replica, lineage }, now);
                agent.executor.install_store(partition, store);
            }
            AgentEvent::RunTask(task) => self.run_store_task(task, env),
            AgentEvent::TaskFinished(identity, result) => {
                agent.executor.get_node_mut().handle_task_result(identity, result, now);
            }
            AgentEvent::RunDiskRead(disk_read) => return self.run_disk_read(disk_read, env),
            AgentEvent::DiskReadFinished(result) => agent.executor.handle_disk_read_result(result),
        }
        self.finish_iteration(None, env);
    }

    /// Executes `batch` and any requests that can resume, and then schedules the executor's output.
    fn finish_iteration(&mut self, batch: Option<(Vec<Call>, Caller)>, env: &mut Environment) {
        self.check_leases(env);
        let Some(agent) = &mut self.agent else { return };
        agent.executor.begin_requests();
        if let Some((calls, caller)) = batch {
            agent.submit_batch(calls, caller);
        }
        agent.executor.end_requests();
        for replica in agent.get_node().iter_replicas().filter(|replica| replica.is_active()) {
            env.checker.record_proposals(replica);
        }

        let host_id = &self.info.id;
        if agent.executor.has_ticked() {
            agent.close_unresponsive_links();
        }
        agent.send_replication_output(host_id, env);
        agent.schedule_store_tasks(host_id, env);
        agent.send_forward_requests(host_id, env);
        agent.deliver_responses(host_id, env);

        // The 5 µs margin covers rounding in the conversion from local time.
        let local_delay = agent.executor.get_wakeup_time().duration_since(agent.executor.get_iteration_time());
        let wake_time = env.network.now + self.clock.convert_to_simulated(local_delay) + Duration::from_micros(5);
        if wake_time + Duration::from_millis(1) < agent.wake_time {
            agent.wake_time = wake_time;
            env.network.schedule_at(wake_time, agent.wrap_event(host_id, AgentEvent::Timer(wake_time)));
        }
        if agent.last_reports != agent.get_node().build_reports() {
            self.send_report(env);
        }
    }
}

impl AgentProcess {
    pub(super) fn wrap_event(&self, host_id: &HostId, event: AgentEvent) -> Event {
        Event::Agent(host_id.clone(), self.run_id, event)
    }

    fn submit_batch(&mut self, calls: Vec<Call>, caller: Caller) {
        let client = match caller {
            Caller::Client(_) => Arc::default(),
            Caller::Host { .. } => ClientState::new_internal(),
        };
        self.last_client_id += 1;
        let client_key = ClientKey { loop_index: 0, id: self.last_client_id };
        let now = self.executor.get_iteration_time();
        for request in self.clients.start_batch(caller, client_key, client, calls, now) {
            self.executor.submit(request);
        }
    }

    fn close_unresponsive_links(&mut self) {
        for destination in self.executor.find_unresponsive_destinations() {
            self.executor.handle_forward_link_closed(&destination, true);
        }
    }

    fn send_replication_output(&mut self, host_id: &HostId, env: &mut Environment) {
        let outbox = &mut self.executor.get_node_mut().outbox;
        let sequence = outbox.get_last_sequence();
        self.unsynced_records.append(&mut outbox.records);
        for (peer, envelopes) in std::mem::take(&mut outbox.messages) {
            env.network.send_to_host(Some(host_id.clone()), &peer, &Message::Peer(host_id.clone(), envelopes));
        }

        if self.sync_started_at.is_none() && !self.unsynced_records.is_empty() {
            self.sync_started_at = Some(self.executor.get_iteration_time());
            let event = AgentEvent::SyncLog { sequence, record_count: self.unsynced_records.len() };
            env.network.schedule_within(env.max_fsync_latency, self.wrap_event(host_id, event));
        }
        if env.disabled_safeguard == Some(Safeguard::Fsync) {
            self.executor.get_node_mut().handle_log_synced(sequence);
        }
    }

    fn schedule_store_tasks(&mut self, host_id: &HostId, env: &mut Environment) {
        for (partition, lineage) in std::mem::take(&mut self.executor.get_node_mut().outbox.stores_to_create) {
            let event = self.wrap_event(host_id, AgentEvent::CreateStore { partition, lineage });
            env.network.schedule_within(MAX_STORE_CREATION_LATENCY, event);
        }
        for disk_read in std::mem::take(&mut self.executor.get_outputs_mut().disk_reads) {
            env.network.schedule_within(MAX_DISK_LATENCY, self.wrap_event(host_id, AgentEvent::RunDiskRead(disk_read)));
        }
        for task in std::mem::take(&mut self.executor.get_outputs_mut().store_tasks) {
            let uses_bucket = matches!(
                task.action,
                StoreAction::Replication(ReplicaTask::Restore { .. } | ReplicaTask::Backup(_))
                    | StoreAction::BackUp { .. }
                    | StoreAction::ReportRecoveryPoints { .. }
            );
            let max_latency = if uses_bucket { MAX_BUCKET_LATENCY } else { MAX_DISK_LATENCY };
            env.network.schedule_within(max_latency, self.wrap_event(host_id, AgentEvent::RunTask(task)));
        }
    }

    fn send_forward_requests(&mut self, host_id: &HostId, env: &mut Environment) {
        for (destination, request) in self.executor.drain_forward_requests() {
            let link =
                ForwardingLink { source: host_id.clone(), run_id: self.run_id, destination: destination.clone() };
            env.network.send_to_host_once(Some(host_id.clone()), &destination, Message::ForwardRequest(link, request));
        }
    }

    fn deliver_responses(&mut self, host_id: &HostId, env: &mut Environment) {
        for (request_id, response) in self.executor.get_outputs_mut().responses.drain(..) {
            match self.clients.record_response(request_id, response) {
                Some((Caller::Client(request), responses)) => {
                    self.pending_operation_count -= responses.len() as u64;
                    request.handle_responses(host_id, responses, env);
                }
                Some((Caller::Host { link, batch_id }, responses)) => {
                    let source = link.source.clone();
                    let message = Message::ForwardResponse(link, Response::encode_batch(batch_id, &responses));
                    env.network.send_to_host_once(Some(host_id.clone()), &source, message);
                }
                None => {}
            }
        }
    }
}
