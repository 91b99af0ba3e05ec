//! A data command on its way from a client to its partition, and the response on its way back.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use drystone_commands::resp::Arguments;
use drystone_commands::{CommandHandler, Commands, Reply};
use drystone_protocol::{PartitionId, Time};
use serde::{Deserialize, Serialize};

/// A client's requests pause while this many bytes of its requests, or of its replies, are buffered.
pub const MAX_IN_FLIGHT_BYTES: usize = 4 << 20;

/// Identifies a client within a host: a Redis connection, or one batch of an internal client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClientKey {
    /// The event loop that owns the client.
    pub loop_index: usize,
    /// Unique within that loop.
    pub id: usize,
}

/// Routes a response back to its request.
#[derive(Clone, Copy, PartialEq)]
pub struct RequestId {
    pub client: ClientKey,
    /// The request's position among its client's requests.
    pub sequence: u64,
    /// The index of the sub-request, if the request was split across partitions. Otherwise 0.
    pub part_index: u32,
}

/// The state of a client that is shared with the partitions that hold its requests, on any event loop.
#[derive(Default)]
pub struct ClientState {
    /// The client is another host, or the program that embeds this agent. It gets [`Response::NotExecuted`]
    /// where a Redis client would get `MOVED`.
    pub is_internal: bool,
    /// The client has closed its side of the connection, and may have timed out.
    pub is_half_closed: AtomicBool,
    /// The client will receive no more replies.
    pub is_closed: AtomicBool,
    /// The sequence number of the client's oldest request that has no response yet.
    pub oldest_pending_sequence: AtomicU64,
    /// The size of the replies that are waiting for the replies to earlier requests.
    pub queued_reply_bytes: AtomicUsize,
    /// The size of the encoded replies that the client has not read yet.
    pub output_buffer_bytes: AtomicUsize,
}

/// A command, and the partition to run it on.
#[derive(Clone)]
pub struct Call {
    pub partition: PartitionId,
    pub slot: u16,
    pub handler: CallHandler,
    /// Includes the command's name.
    pub arguments: Arguments,
    pub is_write: bool,
    pub allows_follower_read: bool,
    /// If another host must serve the call, forward it there instead of redirecting the client.
    pub should_forward: bool,
}

#[derive(Clone)]
pub enum CallHandler {
    /// An index into [`Commands::as_slice`].
    Command(usize),
    Closure(Arc<CommandHandler>),
}

pub struct Request {
    pub id: RequestId,
    pub call: Call,
    pub client: Arc<ClientState>,
    pub received_at: Time,
    /// The request has waited for its partition to have a master.
    pub was_held: bool,
}

/// Hosts exchange responses in postcard's encoding, so the order of the variants is part of the wire format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Response {
    Reply(Reply),
    /// The write may or may not have taken effect. No Redis reply can express that, so the connection is closed.
    OutcomeUnknown,
    /// The request was not executed, and none of this client's later requests to the partition will be.
    NotExecuted,
}

impl Response {
    pub fn estimate_size(&self) -> usize {
        match self {
            Self::Reply(reply) => reply.estimate_size(),
            Self::OutcomeUnknown | Self::NotExecuted => 0,
        }
    }
}

impl Call {
    pub(crate) fn get_handler<'a>(&'a self, commands: &'a Commands) -> &'a CommandHandler {
        match &self.handler {
            CallHandler::Command(command_index) => &*commands.as_slice()[*command_index].handler,
            CallHandler::Closure(closure) => &**closure,
        }
    }
}

impl Request {
    /// A client that has timed out may have retried its write and then sent a later one. The original request
    /// must not run after those.
    pub(crate) fn is_abandoned(&self) -> bool {
        self.client.is_closed.load(Relaxed) || (self.was_held && self.client.is_half_closed.load(Relaxed))
    }

    /// Whether the client has buffer space for a reply. Its oldest request is exempt from the limit on queued replies,
    /// because those are waiting for it.
    pub(crate) fn has_reply_capacity(&self) -> bool {
        let client = &*self.client;
        if client.output_buffer_bytes.load(Relaxed) >= MAX_IN_FLIGHT_BYTES {
            return false;
        }
        client.queued_reply_bytes.load(Relaxed) < MAX_IN_FLIGHT_BYTES
            || client.oldest_pending_sequence.load(Relaxed) == self.id.sequence
    }
}

impl ClientState {
    pub fn new_internal() -> Arc<Self> {
        Arc::new(Self { is_internal: true, ..Self::default() })
    }

    /// Adds `reply` to `queued_reply_bytes`. Every reply must be wrapped by this method.
    pub fn track_reply(&self, reply: Reply) -> Response {
        self.queued_reply_bytes.fetch_add(reply.estimate_size(), Relaxed);
        Response::Reply(reply)
    }

    pub fn mark_closed(&self) {
        self.is_closed.store(true, Relaxed);
    }

    /// Closes an internal client, so that the rest of its batch cannot overtake the rejected request.
    pub(crate) fn reject_request(&self) -> Response {
        if self.is_internal {
            self.mark_closed();
        }
        Response::NotExecuted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Hosts of the next wire version send responses to this one, and variants are identified by their order.
    #[test]
    fn responses_are_encoded_as_in_wire_version_1() {
        let build_pairs = || vec![(Reply::Null, Reply::NullArray)];
        let replies = [
            Reply::OK,
            Reply::error("E"),
            Reply::Integer(-2),
            Reply::Bulk("b".into()),
            Reply::Map(build_pairs()),
            Reply::Pairs(build_pairs()),
        ];
        let responses =
            vec![Response::Reply(Reply::Array(replies.into())), Response::OutcomeUnknown, Response::NotExecuted];
        let expected = b"\x03\x00\x05\x06\x00\x02OK\x01\x01E\x02\x03\x03\x01b\x06\x01\x04\x08\x07\x01\x04\x08\x01\x02";
        assert_eq!(postcard::to_vec(&responses).unwrap(), expected);
    }
}
