//! An event loop's Redis connections: reads their requests, dispatches them, and writes their replies.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use drystone_commands::resp::Arguments;
use drystone_partition::{Call, ClientKey, Request, RequestId, Response};
use drystone_protocol::Time;
use drystone_security::{AUTH_TIMEOUT, DetachedSocket};
use foldhash::HashMap;
use mio::Token;
use mio::event::Event;
use tokio::runtime::Handle;

use super::router::RequestRouter;
use crate::mailbox::{LoopMessage, Mailboxes};
use crate::network::{ClientConnection, SocketRegistry, SplitRequest};
use crate::session::{RequestPlan, Session, SessionContext, SessionServices, plan_request};

/// The latency of one request in this many is measured. Measuring every request would reduce throughput.
const LATENCY_SAMPLE_PERIOD: u8 = 64;
const DEFERRED_RETRY_INTERVAL: Duration = Duration::from_millis(5);

pub struct ClientConnections {
    loop_index: usize,
    services: Arc<SessionServices>,
    mailboxes: Arc<Mailboxes>,
    runtime: Handle,
    connections: HashMap<Token, ClientConnection>,
    scheduled_reads: Vec<Token>,
    scheduled_writes: Vec<Token>,
    /// Requests that are waiting for a newer topology, or for the earlier requests of their connection.
    deferred_requests: Vec<ParsedRequest>,
    last_auth_check: Time,
}

struct ParsedRequest {
    token: Token,
    sequence: u64,
    arguments: Arguments,
    received_at: Time,
}

impl ClientConnections {
    pub fn new(loop_index: usize, services: Arc<SessionServices>, mailboxes: Arc<Mailboxes>, runtime: Handle) -> Self {
        Self {
            loop_index,
            services,
            mailboxes,
            runtime,
            connections: HashMap::default(),
            scheduled_reads: Vec::new(),
            scheduled_writes: Vec::new(),
            deferred_requests: Vec::new(),
            last_auth_check: Time::now(),
        }
    }

    pub(super) fn add_connection(&mut self, socket: DetachedSocket, is_entry_port: bool, sockets: &mut SocketRegistry) {
        let token = sockets.allocate_token();
        let Ok(socket) = sockets.register_socket(socket, token) else {
            self.services.metrics.client_count.fetch_sub(1, Relaxed);
            return;
        };
        let session_id = (token.0 * self.mailboxes.get_loop_count() + self.loop_index) as u64;
        let session = Session::new(session_id, is_entry_port, &self.services);
        self.connections.insert(token, ClientConnection::new(socket, session));
    }

    pub(super) fn has_input(&self) -> bool {
        !self.scheduled_reads.is_empty()
    }

    /// The longest that the loop may sleep before it calls [`Self::read_requests`] again.
    pub(super) fn get_retry_delay(&self) -> Duration {
        if self.deferred_requests.is_empty() { Duration::MAX } else { DEFERRED_RETRY_INTERVAL }
    }

    /// Returns false if `event` is not for a client connection.
    pub(super) fn record_readiness(&mut self, event: &Event) -> bool {
        let Some(connection) = self.connections.get_mut(&event.token()) else { return false };
        connection.record_readiness(event);
        schedule_once(event.token(), &mut connection.is_read_scheduled, &mut self.scheduled_reads);
        true
    }

    pub(super) fn read_requests(&mut self, read_buffer: &mut [u8], router: &mut RequestRouter) {
        for request in std::mem::take(&mut self.deferred_requests) {
            self.dispatch_request(request, router);
        }
        let mut tokens = std::mem::take(&mut self.scheduled_reads);
        for token in tokens.drain(..) {
            self.read_connection(token, read_buffer, router);
        }
        // Keeps the allocation for the next iteration.
        self.scheduled_reads = tokens;
    }

    /// Returns `response` as the error if `request_id` does not belong to an open connection.
    pub(super) fn try_add_response(&mut self, request_id: RequestId, response: Response) -> Result<(), Response> {
        let token = Token(request_id.client.id);
        let Some(connection) = self.connections.get_mut(&token) else { return Err(response) };
        connection.add_response(request_id.sequence, request_id.part_index, response);
        schedule_once(token, &mut connection.is_write_scheduled, &mut self.scheduled_writes);
        Ok(())
    }

    pub(super) fn flush_connections(&mut self) {
        while let Some(token) = self.scheduled_writes.pop() {
            let Some(connection) = self.connections.get_mut(&token) else { continue };
            connection.is_write_scheduled = false;
            let is_open = connection.flush();
            if let Some(received_at) = connection.finish_latency_sample() {
                self.services.metrics.request_durations.observe(Time::now().duration_since(received_at).as_secs_f64());
            }
            if !is_open {
                self.close_connection(token);
            } else if connection.can_make_progress() {
                schedule_once(token, &mut connection.is_read_scheduled, &mut self.scheduled_reads);
            }
        }
    }

    /// Closes connections that have not authenticated within `AUTH_TIMEOUT`, so that they cannot exhaust `MAX_CONNECTIONS`.
    pub(super) fn close_unauthenticated_connections(&mut self, now: Time) {
        if now.duration_since(self.last_auth_check) < AUTH_TIMEOUT / 10 {
            return;
        }
        self.last_auth_check = now;
        let closed_count = self.connections.extract_if(|_, connection| connection.check_auth_timeout(now)).count();
        self.services.metrics.client_count.fetch_sub(closed_count, Relaxed);
    }

    fn read_connection(&mut self, token: Token, read_buffer: &mut [u8], router: &mut RequestRouter) {
        let Some(connection) = self.connections.get_mut(&token) else { return };
        connection.is_read_scheduled = false;
        if connection.read_input(read_buffer).is_err() {
            return self.close_connection(token);
        }
        schedule_once(token, &mut connection.is_write_scheduled, &mut self.scheduled_writes);

        let received_at = router.executor.get_iteration_time();
        while let Some((sequence, arguments)) =
            self.connections.get_mut(&token).and_then(ClientConnection::parse_next_request)
        {
            self.dispatch_request(ParsedRequest { token, sequence, arguments, received_at }, router);
        }
    }

    fn dispatch_request(&mut self, request: ParsedRequest, router: &mut RequestRouter) {
        let ParsedRequest { token, sequence, arguments, received_at } = request;
        let Some(connection) = self.connections.get_mut(&token) else { return };
        connection.set_barrier(None);
        if fastrand::u8(..LATENCY_SAMPLE_PERIOD) == 0 {
            connection.start_latency_sample(sequence, received_at);
        }

        let client = connection.get_client().clone();
        let client_key = ClientKey { loop_index: self.loop_index, id: token.0 };
        let request_id = RequestId { client: client_key, sequence, part_index: 0 };
        let deferred_for = router.executor.get_iteration_time().duration_since(received_at);
        let build_request = |call: Call, client, part_index: u32| Request {
            id: RequestId { part_index, ..request_id },
            call,
            client,
            received_at,
            was_held: !deferred_for.is_zero(),
        };

        let is_oldest_request = connection.is_oldest_request(sequence);
        let topology = router.executor.get_topology();
        let mut context = SessionContext { session: &mut connection.session, services: &self.services, topology };
        match plan_request(&mut context, arguments, deferred_for, is_oldest_request) {
            RequestPlan::Reply(reply) => {
                connection.update_reply_protocol(sequence);
                router.send_response(request_id, client.track_reply(reply));
            }
            RequestPlan::Execute(call) => router.route_request(build_request(call, client, 0)),
            RequestPlan::Split { calls, merge_strategy, call_indexes } => {
                let split_request = SplitRequest::new(merge_strategy, calls[0].is_write, call_indexes, calls.len());
                connection.mark_split(sequence, split_request);
                for (part_index, call) in (0..).zip(calls) {
                    router.route_request(build_request(call, client.clone(), part_index));
                }
            }
            RequestPlan::Defer(arguments) => {
                connection.set_barrier(Some(sequence));
                self.deferred_requests.push(ParsedRequest { token, sequence, arguments, received_at });
            }
            RequestPlan::Task(task) => {
                connection.set_barrier(Some(sequence));
                let agent = self.services.agent.clone();
                let mailboxes = self.mailboxes.clone();
                self.runtime.spawn(async move {
                    let response = task.run(agent, &client).await;
                    mailboxes.send(client_key.loop_index, LoopMessage::Response(request_id, response));
                });
            }
        }
    }

    fn close_connection(&mut self, token: Token) {
        self.services.metrics.client_count.fetch_sub(1, Relaxed);
        self.connections.remove(&token);
    }
}

fn schedule_once(token: Token, is_scheduled: &mut bool, scheduled_tokens: &mut Vec<Token>) {
    if !*is_scheduled {
        *is_scheduled = true;
        scheduled_tokens.push(token);
    }
}
