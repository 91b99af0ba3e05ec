//! A single-threaded loop that polls sockets and drives the executor of the partitions that it owns.
//!
//! Each iteration reads everything that is ready, then sends one batch to each peer, each other loop, the log writer
//! and the applier. It never blocks.

mod clients;
mod reporting;
mod router;
mod task_dispatcher;

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use drystone_commands::Commands;
use drystone_partition::{Call, ClientKey, ClientState, Clock, Executor, InternalClients, Request, Response};
use drystone_protocol::topology::Topology;
use drystone_protocol::{HostId, Time, get_unix_millis};
use mio::{Events, Token};
use tokio::sync::oneshot;

pub use self::clients::ClientConnections;
pub use self::reporting::LoopReporter;
pub use self::router::RequestRouter;
pub use self::task_dispatcher::TaskDispatcher;
use crate::health::HealthMonitor;
use crate::mailbox::{Inbox, LibraryCall, LinkKind, LoopMessage, WAKER_TOKEN};
use crate::network::{
    ForwardingEvent, InboundForwardingLinks, LoopDialer, OutboundForwardingLinks, READ_BUFFER_BYTES, ReplicationLinks,
    SocketRegistry,
};
use crate::stores::ReplicaStore;

const MAX_EVENTS_PER_POLL: usize = 1024;

pub struct SystemClock;

pub struct EventLoopParts {
    pub inbox: Inbox,
    pub router: RequestRouter,
    pub clients: ClientConnections,
    pub tasks: TaskDispatcher,
    pub reporter: LoopReporter,
    pub dialer: LoopDialer,
    pub commands: Arc<Commands>,
    pub health: Arc<HealthMonitor>,
}

pub struct EventLoop {
    inbox: Inbox,
    router: RequestRouter,
    clients: ClientConnections,
    tasks: TaskDispatcher,
    reporter: LoopReporter,
    dialer: LoopDialer,
    commands: Arc<Commands>,
    health: Arc<HealthMonitor>,
    sockets: SocketRegistry,
    replication_links: ReplicationLinks,
    outbound_forwarding: OutboundForwardingLinks,
    inbound_forwarding: InboundForwardingLinks,
    internal_clients: InternalClients<InternalCaller>,
    /// Messages that execute requests wait here until every message that can change a role has been handled.
    routed_requests: Vec<Request>,
    library_calls: Vec<LibraryCall>,
    read_buffer: Vec<u8>,
}

/// Where the responses to an internal client's batch go.
enum InternalCaller {
    Host { link: Token, batch_id: u64 },
    Library(oneshot::Sender<Response>),
}

impl Clock for SystemClock {
    fn get_monotonic_time(&self) -> Time {
        Time::now()
    }

    fn get_unix_millis(&self) -> u64 {
        get_unix_millis()
    }
}

impl EventLoop {
    pub fn new(parts: EventLoopParts) -> Result<Self> {
        let EventLoopParts { inbox, router, clients, tasks, reporter, dialer, commands, health } = parts;
        Ok(Self {
            sockets: SocketRegistry::new(inbox.poll.registry().try_clone()?),
            inbox,
            router,
            clients,
            tasks,
            reporter,
            dialer,
            commands,
            health,
            replication_links: ReplicationLinks::default(),
            outbound_forwarding: OutboundForwardingLinks::default(),
            inbound_forwarding: InboundForwardingLinks::default(),
            internal_clients: InternalClients::default(),
            routed_requests: Vec::new(),
            library_calls: Vec::new(),
            read_buffer: vec![0; READ_BUFFER_BYTES],
        })
    }

    /// Returns after [`LoopMessage::Stop`].
    pub fn run(mut self) -> Result<()> {
        let health = self.health.clone();
        let stall_timer = health.get_loop_timer(self.router.get_loop_index());
        let mut events = Events::with_capacity(MAX_EVENTS_PER_POLL);
        loop {
            let timeout = self.get_poll_timeout();
            stall_timer.stop();
            match self.inbox.poll.poll(&mut events, Some(timeout)) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                result => result?,
            }
            self.router.executor.begin_iteration();
            stall_timer.start(self.router.executor.get_iteration_time());
            self.record_readiness(&events);

            self.read_host_links();
            if !self.read_inbox() {
                // Writes to an `async` table may still be waiting for the next tick.
                self.send_replication_output(true);
                return Ok(());
            }
            self.execute_requests();
            self.send_output();
        }
    }

    fn get_poll_timeout(&self) -> Duration {
        let has_unread_input = self.clients.has_input()
            || self.replication_links.has_input()
            || self.outbound_forwarding.has_input()
            || self.inbound_forwarding.has_input();
        if has_unread_input {
            return Duration::ZERO;
        }
        let executor_timeout = self.router.executor.get_wakeup_time().duration_since(Time::now());
        executor_timeout.min(self.clients.get_retry_delay())
    }

    fn record_readiness(&mut self, events: &Events) {
        for event in events.iter().filter(|event| event.token() != WAKER_TOKEN) {
            if !self.clients.record_readiness(event) {
                self.replication_links.record_readiness(event);
                self.outbound_forwarding.record_readiness(event);
                self.inbound_forwarding.record_readiness(event);
            }
        }
    }

    fn read_host_links(&mut self) {
        let router = &mut self.router;
        self.replication_links
            .read_messages(&mut self.read_buffer, |peer, message| router.route_replication_message(peer, message));
        self.outbound_forwarding.read_responses(&mut self.read_buffer, forward_events_to(&mut router.executor));
    }

    /// Handles the messages that have arrived so far. Returns false if the loop must stop.
    fn read_inbox(&mut self) -> bool {
        for _ in 0..self.inbox.receiver.len() {
            match self.inbox.receiver.try_recv() {
                Ok(LoopMessage::Stop) | Err(_) => return false,
                Ok(message) => self.handle_message(message),
            }
        }
        true
    }

    fn handle_message(&mut self, message: LoopMessage) {
        let executor = &mut self.router.executor;
        let now = executor.get_iteration_time();
        match message {
            LoopMessage::ClientAccepted { socket, is_entry_port } => {
                self.clients.add_connection(socket, is_entry_port, &mut self.sockets);
            }
            LoopMessage::LinkAccepted { kind: LinkKind::Replication, peer, socket } => {
                self.replication_links.add_inbound_link(peer, socket, &mut self.sockets);
            }
            LoopMessage::LinkAccepted { kind: LinkKind::Forwarding, socket, .. } => {
                self.inbound_forwarding.add_link(socket, &mut self.sockets);
            }
            LoopMessage::DialFinished { kind: LinkKind::Replication, token, socket } => {
                self.replication_links.finish_dial(token, socket, &self.sockets);
            }
            LoopMessage::DialFinished { kind: LinkKind::Forwarding, token, socket } => {
                self.outbound_forwarding.finish_dial(token, socket, &self.sockets, forward_events_to(executor));
            }
            LoopMessage::Topology(topology) => self.handle_topology(topology),
            LoopMessage::Order(order) => {
                self.reporter.start_immediate_reporting(now);
                executor.handle_order(order);
            }
            LoopMessage::LogSynced(sequence) => executor.get_node_mut().handle_log_synced(sequence),
            LoopMessage::TaskFinished(identity, result) => {
                executor.get_node_mut().handle_task_result(identity, result, now);
            }
            LoopMessage::StoreCreated(replica_store) => {
                executor.get_node_mut().handle_store_created(replica_store.identity, now);
                self.tasks.install_store(executor, replica_store);
            }
            LoopMessage::RestoreFinished(identity, result) => self.tasks.finish_restore(executor, identity, result),
            LoopMessage::DiskReadFinished(result) => executor.handle_disk_read_result(result),
            LoopMessage::AdvanceLogTime(partition) => executor.advance_log_time(partition),
            LoopMessage::Replication(peer, envelope) => executor.get_node_mut().handle_message(&peer, envelope, now),
            LoopMessage::Response(request_id, response) => self.router.send_response(request_id, response),
            LoopMessage::Request(request) => self.routed_requests.push(request),
            LoopMessage::LibraryCall(call) => self.library_calls.push(call),
            LoopMessage::Stop => unreachable!("`read_inbox` handles `Stop`"),
        }
    }

    fn handle_topology(&mut self, topology: Arc<Topology>) {
        self.replication_links.close_outdated_links(self.router.executor.get_topology(), &topology);
        self.router.executor.handle_topology(topology);
        self.close_unresponsive_forwarding_links();
    }

    fn close_unresponsive_forwarding_links(&mut self) {
        let executor = &mut self.router.executor;
        let destinations = executor.find_unresponsive_destinations();
        self.outbound_forwarding.close_links(&destinations, forward_events_to(executor));
    }

    fn execute_requests(&mut self) {
        self.router.executor.begin_requests();
        self.tasks.start_tasks(&mut self.router.executor);

        for request in self.routed_requests.drain(..) {
            self.router.route_request(request);
        }
        for LibraryCall { client, call, response_sender } in std::mem::take(&mut self.library_calls) {
            self.submit_batch(InternalCaller::Library(response_sender), client, vec![call]);
        }
        let cancel_batches = cancel_batches_of_link(&self.internal_clients);
        for (link, request) in self.inbound_forwarding.read_requests(&mut self.read_buffer, cancel_batches) {
            let caller = InternalCaller::Host { link, batch_id: request.id };
            self.submit_batch(caller, ClientState::new_internal(), Call::from_forward_request(request, &self.commands));
        }
        self.clients.read_requests(&mut self.read_buffer, &mut self.router);

        self.router.executor.end_requests();
        self.tasks.start_tasks(&mut self.router.executor);
    }

    fn submit_batch(&mut self, caller: InternalCaller, client: Arc<ClientState>, calls: Vec<Call>) {
        // Taking the id from the socket tokens keeps it distinct from that of every connection.
        let client_key = ClientKey { loop_index: self.router.get_loop_index(), id: self.sockets.allocate_token().0 };
        let now = self.router.executor.get_iteration_time();
        for request in self.internal_clients.start_batch(caller, client_key, client, calls, now) {
            self.router.route_request(request);
        }
    }

    fn send_output(&mut self) {
        let now = self.router.executor.get_iteration_time();
        let has_ticked = self.router.executor.has_ticked();
        self.send_replication_output(has_ticked);
        if has_ticked {
            self.close_unresponsive_forwarding_links();
        }
        self.send_forward_requests();
        self.deliver_responses();
        self.inbound_forwarding.flush(cancel_batches_of_link(&self.internal_clients));
        self.clients.flush_connections();
        self.clients.close_unauthenticated_connections(now);
        self.router.flush_loop_messages();
        self.reporter.publish_updates(&self.router.executor);
    }

    /// Log records that nothing is waiting for are sent only if `must_flush_log` is set.
    fn send_replication_output(&mut self, must_flush_log: bool) {
        let outbox = &mut self.router.executor.get_node_mut().outbox;
        self.tasks.send_log_records(outbox, must_flush_log);
        for (peer, messages) in outbox.messages.iter_mut().filter(|(_, messages)| !messages.is_empty()) {
            self.replication_links.send_messages(peer, messages, &self.dialer, &mut self.sockets);
        }
        self.replication_links.flush();
    }

    fn send_forward_requests(&mut self) {
        let executor = &mut self.router.executor;
        for (destination, request) in executor.drain_forward_requests() {
            self.outbound_forwarding.send_request(destination, &request, &self.dialer, &mut self.sockets);
        }
        self.outbound_forwarding.flush(forward_events_to(executor));
    }

    fn deliver_responses(&mut self) {
        self.router.deliver_responses(|request_id, response| {
            let Err(response) = self.clients.try_add_response(request_id, response) else { return };
            match self.internal_clients.record_response(request_id, response) {
                Some((InternalCaller::Host { link, batch_id }, responses)) => {
                    self.inbound_forwarding.send_response(link, &Response::encode_batch(batch_id, &responses));
                }
                Some((InternalCaller::Library(response_sender), mut responses)) => {
                    // The caller may have stopped waiting.
                    response_sender.send(responses.remove(0)).ok();
                }
                None => {}
            }
        });
    }
}

fn forward_events_to(executor: &mut Executor<ReplicaStore>) -> impl FnMut(&HostId, ForwardingEvent) {
    |destination, event| match event {
        ForwardingEvent::Response(response) => executor.handle_forward_response(destination, &response),
        ForwardingEvent::Closed { was_connected } => executor.handle_forward_link_closed(destination, was_connected),
    }
}

fn cancel_batches_of_link(internal_clients: &InternalClients<InternalCaller>) -> impl FnMut(Token) {
    |closed_link| {
        internal_clients
            .cancel_batches(|caller| matches!(caller, InternalCaller::Host { link, .. } if *link == closed_link));
    }
}
