//! One Redis client's connection. Its requests may complete in any order, and its replies are sent in request order.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use drystone_commands::Reply;
use drystone_commands::limits::{MAX_INLINE_BYTES, MAX_REQUEST_BYTES};
use drystone_commands::resp::{Arguments, ParseOutcome, Protocol, RequestParser};
use drystone_partition::{ClientState, MAX_IN_FLIGHT_BYTES, Response};
use drystone_protocol::Time;
use drystone_security::AUTH_TIMEOUT;
use mio::event::Event;

use super::buffered_socket::BufferedSocket;
use super::split_request::SplitRequest;
use crate::session::Session;

/// No more requests are parsed while this many are waiting for their replies to be sent.
const MAX_IN_FLIGHT_REQUESTS: usize = 1024;

struct PendingRequest {
    /// The protocol version that was in effect when the request was parsed.
    protocol: Protocol,
    request_bytes: usize,
    response: Option<Response>,
    split_request: Option<Box<SplitRequest>>,
    /// What the request's replies have added to the client's `queued_reply_bytes`.
    reply_bytes: usize,
}

#[derive(PartialEq)]
enum ConnectionState {
    Open,
    /// No more requests are parsed. The output is shut down once the pending replies have been sent.
    Closing,
    /// Input is discarded until EOF. Closing with unread input would send a TCP reset, which can destroy the last reply.
    Draining,
}

pub struct ClientConnection {
    pub session: Session,
    /// Whether the connection is on its event loop's lists of connections to read and to write.
    pub is_read_scheduled: bool,
    pub is_write_scheduled: bool,
    socket: BufferedSocket,
    client: Arc<ClientState>,
    parser: RequestParser,
    state: ConnectionState,
    pending_requests: VecDeque<PendingRequest>,
    /// The sequence number of the first of `pending_requests`.
    first_sequence: u64,
    /// The size of the requests that have no response yet.
    in_flight_bytes: usize,
    /// Parsing stopped because `has_capacity` was false.
    is_paused: bool,
    /// No later request is parsed until the request with this sequence number has its response.
    barrier_sequence: Option<u64>,
    unauthenticated_since: Option<Time>,
    /// The sequence number and the arrival time of the request whose latency is being sampled.
    latency_sample: Option<(u64, Time)>,
}

impl ClientConnection {
    pub fn new(socket: BufferedSocket, session: Session) -> Self {
        Self {
            session,
            is_read_scheduled: false,
            is_write_scheduled: false,
            socket,
            client: Arc::default(),
            parser: RequestParser::default(),
            state: ConnectionState::Open,
            pending_requests: VecDeque::new(),
            first_sequence: 0,
            in_flight_bytes: 0,
            is_paused: false,
            barrier_sequence: None,
            unauthenticated_since: None,
            latency_sample: None,
        }
    }

    pub fn get_client(&self) -> &Arc<ClientState> {
        &self.client
    }

    pub fn record_readiness(&mut self, event: &Event) {
        self.socket.record_readiness(event);
    }

    /// Some clients write a whole pipeline before they read any reply, so input is buffered even while parsing is paused.
    pub fn read_input(&mut self, read_buffer: &mut [u8]) -> io::Result<()> {
        if self.state != ConnectionState::Open {
            self.socket.input.clear();
        }
        if self.can_read_input() {
            self.socket.read_input(read_buffer)?;
        }
        self.client.is_half_closed.store(self.socket.is_peer_closed || self.socket.is_at_eof, Relaxed);
        Ok(())
    }

    /// Whether reading the connection again would make progress without a new readiness event.
    pub fn can_make_progress(&self) -> bool {
        self.can_read_input() || (self.is_paused && self.has_capacity())
    }

    /// Returns the next request and its sequence number, which must be passed to [`Self::add_response`].
    pub fn parse_next_request(&mut self) -> Option<(u64, Arguments)> {
        loop {
            if self.session.should_close && self.state == ConnectionState::Open {
                self.state = ConnectionState::Closing;
            }
            self.is_paused = self.state == ConnectionState::Open && !self.has_capacity();
            if self.is_paused || self.state != ConnectionState::Open {
                return None;
            }
            let error = match self.parser.parse_next(&mut self.socket.input, self.session.is_authenticated)? {
                ParseOutcome::Request(arguments) => {
                    let request_bytes = arguments.iter().map(|argument| argument.len()).sum();
                    return Some((self.add_pending_request(request_bytes), arguments));
                }
                ParseOutcome::TooLarge(error) => error,
                ParseOutcome::Malformed(reason) => {
                    self.state = ConnectionState::Closing;
                    format!("ERR Protocol error: {reason}")
                }
            };
            let sequence = self.add_pending_request(0);
            self.session.fail_transaction();
            self.add_response(sequence, 0, self.client.track_reply(Reply::error(error)));
        }
    }

    /// The reply to `HELLO` uses the protocol version that it has just selected.
    pub fn update_reply_protocol(&mut self, sequence: u64) {
        let protocol = self.session.protocol;
        if let Some(request) = self.get_pending_request(sequence) {
            request.protocol = protocol;
        }
    }

    /// Whether the replies to all requests before `sequence` have been sent.
    pub fn is_oldest_request(&self, sequence: u64) -> bool {
        self.first_sequence == sequence
    }

    pub fn set_barrier(&mut self, sequence: Option<u64>) {
        self.barrier_sequence = sequence;
    }

    pub fn mark_split(&mut self, sequence: u64, split_request: SplitRequest) {
        if let Some(request) = self.get_pending_request(sequence) {
            request.split_request = Some(Box::new(split_request));
        }
    }

    /// Has no effect while another request is being sampled.
    pub fn start_latency_sample(&mut self, sequence: u64, received_at: Time) {
        self.latency_sample.get_or_insert((sequence, received_at));
    }

    /// Returns the arrival time of the sampled request, once its reply has been sent.
    pub fn finish_latency_sample(&mut self) -> Option<Time> {
        let sample = self.latency_sample.take_if(|(sequence, _)| *sequence < self.first_sequence);
        sample.map(|(_, received_at)| received_at)
    }

    /// Returns true once the connection has been unauthenticated at every call for longer than `AUTH_TIMEOUT`.
    pub fn check_auth_timeout(&mut self, now: Time) -> bool {
        if self.session.is_authenticated {
            self.unauthenticated_since = None;
            return false;
        }
        now.duration_since(*self.unauthenticated_since.get_or_insert(now)) > AUTH_TIMEOUT
    }

    pub fn add_response(&mut self, sequence: u64, part_index: u32, response: Response) {
        self.barrier_sequence.take_if(|barrier_sequence| *barrier_sequence == sequence);
        let Some(request) = self.get_pending_request(sequence) else { return };
        request.reply_bytes += response.estimate_size();
        request.response = match &mut request.split_request {
            Some(split_request) => split_request.add_response(part_index, response),
            None => Some(response),
        };
        if request.response.is_some() {
            self.in_flight_bytes -= request.request_bytes;
        }
    }

    /// Sends the replies that are next in order. Returns whether the connection is still open.
    pub fn flush(&mut self) -> bool {
        self.encode_ready_replies();
        if self.socket.flush().is_err() {
            return false;
        }
        self.client.output_buffer_bytes.store(self.socket.output.len(), Relaxed);
        self.client.oldest_pending_sequence.store(self.first_sequence, Relaxed);

        let is_idle = self.pending_requests.is_empty() && self.socket.is_flushed() && !self.is_paused;
        if is_idle && self.state == ConnectionState::Closing {
            self.state = ConnectionState::Draining;
            return self.socket.shut_down_output().is_ok() && !self.socket.is_at_eof;
        }
        !(is_idle && self.socket.is_at_eof)
    }

    fn encode_ready_replies(&mut self) {
        while let Some(request) = self.pending_requests.pop_front_if(|request| request.response.is_some()) {
            self.first_sequence += 1;
            if let Some(Response::Reply(reply)) = request.response {
                reply.encode(request.protocol, &mut self.socket.output);
                self.client.queued_reply_bytes.fetch_sub(request.reply_bytes, Relaxed);
            } else {
                // Close the connection, because the client would match the next reply to this request.
                self.client.mark_closed();
                self.first_sequence += self.pending_requests.drain(..).len() as u64;
                self.state = ConnectionState::Closing;
                self.is_paused = false;
            }
        }
    }

    fn get_pending_request(&mut self, sequence: u64) -> Option<&mut PendingRequest> {
        self.pending_requests.get_mut(sequence.checked_sub(self.first_sequence)? as usize)
    }

    fn can_read_input(&self) -> bool {
        let max_input_bytes = if self.session.is_authenticated { MAX_REQUEST_BYTES } else { MAX_INLINE_BYTES };
        self.socket.is_readable && self.socket.input.len() < max_input_bytes
    }

    fn has_capacity(&self) -> bool {
        let buffered_bytes =
            self.in_flight_bytes + self.client.queued_reply_bytes.load(Relaxed) + self.socket.output.len();
        let max_buffered_bytes = if self.session.is_authenticated { MAX_IN_FLIGHT_BYTES } else { MAX_INLINE_BYTES };
        self.pending_requests.len() < MAX_IN_FLIGHT_REQUESTS
            && buffered_bytes < max_buffered_bytes
            && self.barrier_sequence.is_none()
    }

    /// Returns the request's sequence number.
    fn add_pending_request(&mut self, request_bytes: usize) -> u64 {
        self.in_flight_bytes += request_bytes;
        self.pending_requests.push_back(PendingRequest {
            protocol: self.session.protocol,
            request_bytes,
            response: None,
            split_request: None,
            reply_bytes: 0,
        });
        self.first_sequence + self.pending_requests.len() as u64 - 1
    }
}

impl Drop for ClientConnection {
    fn drop(&mut self) {
        self.client.mark_closed();
    }
}
