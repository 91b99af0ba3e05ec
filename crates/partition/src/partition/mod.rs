//! One partition's requests. Keeps each client's requests in order while they wait, and holds each reply until the
//! entry that it depends on is committed.

mod admin_commands;
mod execute;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use drystone_commands::{CacheMiss, Commands};
use drystone_encoding::key;
use drystone_protocol::peer::ForwardedCall;
use drystone_protocol::{Epoch, Index, PartitionId, Position, Time, slot};
use drystone_replication::CommitStatus;
use drystone_replication::admission::REQUEST_HOLD_TIMEOUT;

use self::execute::{BlockReason, Execution};
use crate::context::{LoopContext, PendingForward};
use crate::disk_read::{DiskRead, DiskReadKind, FetchedRecords};
use crate::request::{Call, CallHandler, ClientKey, Request, RequestId, Response};
use crate::request_queue::{FetchState, RequestQueue};
use crate::store::Store;
use crate::write_buffer::WriteBuffer;

/// If an entry is neither committed nor truncated within this time, the outcome of its requests is reported as unknown.
const COMMIT_TIMEOUT: Duration = REQUEST_HOLD_TIMEOUT.saturating_mul(2);

pub(crate) struct Partition<S> {
    id: PartitionId,
    /// `None` if this host has no replica, and only redirects or forwards the partition's requests.
    pub store: Option<Arc<S>>,
    write_buffer: WriteBuffer,
    queues: BTreeMap<ClientKey, RequestQueue>,
    /// In order of execution.
    uncommitted_replies: VecDeque<UncommittedReply>,
    last_verify_marker: Option<u64>,
}

struct UncommittedReply {
    request_id: RequestId,
    response: Response,
    /// The newest entry that the command wrote or read.
    dependency: Position,
    executed_at: Time,
}

impl<S: Store> Partition<S> {
    pub fn new(id: PartitionId) -> Self {
        Self {
            id,
            store: None,
            write_buffer: WriteBuffer::default(),
            queues: BTreeMap::new(),
            uncommitted_replies: VecDeque::new(),
            last_verify_marker: None,
        }
    }

    pub fn has_queued_requests(&self) -> bool {
        !self.queues.is_empty()
    }

    pub fn is_unused(&self) -> bool {
        self.store.is_none() && self.queues.is_empty() && self.uncommitted_replies.is_empty()
    }

    pub fn submit_request(&mut self, request: Request, context: &mut LoopContext<S>) {
        if let Some(queue) = self.queues.get_mut(&request.id.client) {
            queue.push(request);
            return;
        }
        if let Execution::Blocked(reason) = self.execute_request(&request, None, context) {
            self.suspend_queue(RequestQueue::new(request), reason, context);
        }
    }

    /// Retries every queue that is not waiting for another thread or host.
    pub fn retry_queued_requests(&mut self, context: &mut LoopContext<S>) {
        let idle_queues: Vec<_> = self.queues.extract_if(.., |_, queue| !queue.is_in_flight).collect();
        for (_, queue) in idle_queues {
            self.resume_queue(queue, context);
        }
    }

    pub fn handle_fetched_records(&mut self, client: ClientKey, records: FetchedRecords, context: &mut LoopContext<S>) {
        let Some(mut queue) = self.queues.remove(&client) else { return };
        if let Some(fetch) = &mut queue.fetch {
            fetch.records.extend(records);
        }
        self.resume_queue(queue, context);
    }

    pub fn build_forward_batch(&self, client: ClientKey) -> Vec<ForwardedCall> {
        self.queues[&client].build_forward_batch()
    }

    /// Completes the first requests of a client's queue with the responses of another thread or host.
    pub fn handle_responses(&mut self, client: ClientKey, responses: Vec<Response>, context: &mut LoopContext<S>) {
        let Some(mut queue) = self.queues.remove(&client) else { return };
        let initial_length = queue.requests.len();
        for response in responses.into_iter().take(initial_length) {
            let request = &queue.requests[0];
            match response {
                Response::Reply(reply) => context.send_reply(request, reply),
                Response::OutcomeUnknown => {
                    // The client's later requests must not overtake a write that may still take effect.
                    request.client.mark_closed();
                    context.outputs.responses.push((request.id, Response::OutcomeUnknown));
                }
                Response::NotExecuted => break,
            }
            queue.complete_first_request();
        }

        if queue.requests.len() < initial_length {
            self.resume_queue(queue, context);
        } else {
            self.suspend_queue(queue, BlockReason::NoMaster, context);
        }
    }

    /// Proposes the open entry, if there is one.
    pub fn close_entry(&mut self, context: &mut LoopContext<S>) {
        if self.write_buffer.get_open_entry_bytes() > 0
            && let Some(replica) = context.node.get_replica(self.id)
        {
            let payload = self.write_buffer.close_entry(replica.get_last_position().index + 1);
            context.node.propose(self.id, payload);
        }
    }

    /// Reacts to progress of the replica's commit index, applied index or epoch.
    pub fn handle_replica_change(&mut self, context: &mut LoopContext<S>) {
        self.send_committed_replies(context);
        self.trim_write_buffer(context);
    }

    fn send_committed_replies(&mut self, context: &mut LoopContext<S>) {
        let replica = context.node.get_replica(self.id);
        while let Some(reply) = self.uncommitted_replies.front() {
            let status = replica.map_or(CommitStatus::Unknown, |replica| replica.get_commit_status(reply.dependency));
            if status == CommitStatus::Pending && context.now.duration_since(reply.executed_at) < COMMIT_TIMEOUT {
                break;
            }
            let reply = self.uncommitted_replies.pop_front().expect("the queue has a first reply");
            let response = if status == CommitStatus::Safe { reply.response } else { Response::OutcomeUnknown };
            context.outputs.responses.push((reply.request_id, response));
        }
    }

    fn trim_write_buffer(&mut self, context: &LoopContext<S>) {
        match context.node.get_replica(self.id) {
            Some(replica) if replica.get_promised_epoch() == self.write_buffer.epoch => {
                // A disk read may have missed any entry that was applied after it started.
                let fetches = self.queues.values().filter_map(|queue| queue.fetch.as_ref());
                let trim_index = fetches.map(|fetch| fetch.applied_index).fold(replica.get_applied_index(), Index::min);
                self.write_buffer.remove_applied_entries(trim_index);
            }
            _ if self.write_buffer.epoch != Epoch(0) => self.write_buffer = WriteBuffer::default(),
            _ => {}
        }
    }

    fn resume_queue(&mut self, mut queue: RequestQueue, context: &mut LoopContext<S>) {
        while let Some(request) = queue.requests.front() {
            match self.execute_request(request, queue.fetch.as_ref(), context) {
                Execution::Completed => queue.complete_first_request(),
                Execution::Blocked(reason) => return self.suspend_queue(queue, reason, context),
            }
        }
    }

    /// Stores `queue`, and starts the work that its first request is blocked on.
    fn suspend_queue(&mut self, mut queue: RequestQueue, reason: BlockReason<S>, context: &mut LoopContext<S>) {
        let previous_fetch = queue.fetch.take().filter(|fetch| fetch.epoch == self.write_buffer.epoch);
        let request = &queue.requests[0];
        let client = request.id.client;
        queue.is_in_flight = !matches!(reason, BlockReason::NoMaster | BlockReason::Backpressure);
        match reason {
            BlockReason::Backpressure => {}
            BlockReason::NoMaster => queue.mark_held(),
            BlockReason::Forward(destination) => {
                context.queues_to_forward.push(PendingForward { partition: self.id, client, destination });
            }
            BlockReason::ExecuteOnDisk { store, slots } => {
                let kind = DiskReadKind::Execute { call: Box::new(request.call.clone()), slots };
                self.start_disk_read(store, client, kind, context);
            }
            BlockReason::CacheMiss { store, applied_index, mut miss } => {
                if previous_fetch.is_none() {
                    add_other_keys(&mut miss, &request.call, &context.commands);
                }
                self.start_disk_read(store, client, DiskReadKind::Fetch(miss), context);
                queue.fetch = Some(previous_fetch.unwrap_or_else(|| FetchState {
                    epoch: self.write_buffer.epoch,
                    applied_index,
                    started_at: context.now,
                    records: FetchedRecords::default(),
                }));
            }
        }
        self.queues.insert(client, queue);
    }

    fn start_disk_read(&self, store: Arc<S>, client: ClientKey, kind: DiskReadKind, context: &mut LoopContext<S>) {
        context.counters.disk_reads += 1;
        context.outputs.disk_reads.push(DiskRead { store, partition: self.id, client, kind });
    }
}

/// If one of a command's keys is not cached, the others probably are not either, so one disk read fetches them all.
fn add_other_keys(miss: &mut CacheMiss, call: &Call, commands: &Commands) {
    let CallHandler::Command(command_index) = call.handler else { return };
    let Some(missed_key) = miss.keys.first().cloned() else { return };
    for user_key in commands.as_slice()[command_index].get_keys(&call.arguments) {
        let storage_key = key::build_storage_key(slot::get_key_slot(user_key), user_key);
        if storage_key != missed_key {
            miss.keys.push(storage_key);
        }
    }
}
