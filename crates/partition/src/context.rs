//! The state that all partitions of one event loop share.

use std::sync::Arc;

use drystone_commands::{Commands, Reply, TransactionBuffers};
use drystone_protocol::topology::{HostInfo, Topology};
use drystone_protocol::{HostId, PartitionId, Time};
use drystone_replication::{Node, SharedLeases};

use crate::disk_read::DiskRead;
use crate::request::{ClientKey, Request, RequestId, Response};
use crate::store::StoreTask;
use crate::value_cache::ValueCache;

/// The executor reads the time itself, because a lease must be checked after the data has been read.
pub trait Clock: Send {
    fn get_monotonic_time(&self) -> Time;

    fn get_unix_millis(&self) -> u64;
}

/// The work that the executor's driver must drain after each iteration, in addition to the node's outbox.
pub struct Outputs<S> {
    pub responses: Vec<(RequestId, Response)>,
    /// Run each off the event loop, then call [`crate::Executor::handle_disk_read_result`].
    pub disk_reads: Vec<DiskRead<S>>,
    pub store_tasks: Vec<StoreTask<S>>,
}

/// Totals since the executor was created.
#[derive(Clone, Copy, Default)]
pub struct RequestCounters {
    pub reads: u64,
    pub writes: u64,
    /// The number of times that a request had to wait for the disk.
    pub disk_reads: u64,
    /// Requests that were rejected after waiting for a master.
    pub unavailable_replies: u64,
}

pub(crate) struct LoopContext<S> {
    pub local_host: HostInfo,
    pub commands: Arc<Commands>,
    pub leases: SharedLeases,
    pub clock: Box<dyn Clock>,
    pub node: Node,
    pub topology: Arc<Topology>,
    pub tables_changed_at: Time,
    /// The clocks at the start of the current iteration.
    pub now: Time,
    pub unix_millis: u64,
    /// The monotonic clock after the most recent command.
    pub last_command_end: Time,
    /// The client whose requests ran most recently, and when its uninterrupted run began.
    pub time_slice: Option<(ClientKey, Time)>,
    /// Partitions with an open log entry. Each must be closed before the node receives any other input.
    pub partitions_with_open_entry: Vec<PartitionId>,
    /// Forwarding is delayed to the end of the iteration, when these queues are at their longest.
    pub queues_to_forward: Vec<PendingForward>,
    pub transaction_buffers: TransactionBuffers,
    pub value_cache: ValueCache,
    pub counters: RequestCounters,
    pub outputs: Outputs<S>,
}

pub(crate) struct PendingForward {
    pub partition: PartitionId,
    pub client: ClientKey,
    pub destination: HostId,
}

impl<S> LoopContext<S> {
    pub fn send_reply(&mut self, request: &Request, reply: Reply) {
        self.outputs.responses.push((request.id, request.client.track_reply(reply)));
    }

    pub fn reject_request(&mut self, request: &Request) {
        self.outputs.responses.push((request.id, request.client.reject_request()));
    }
}
