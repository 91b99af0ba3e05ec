//! Executes one request: on the master, on any replica, or by finding the host that can serve it.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use drystone_commands::limits::MAX_TRANSACTION_BYTES;
use drystone_commands::{Abort, CacheMiss, Reply, Transaction, build_too_large_error};
use drystone_protocol::{HostId, Index, Position, TableKind, slot};
use drystone_replication::CommitStatus;
use drystone_replication::admission::{self, REQUEST_HOLD_TIMEOUT};

use super::{Partition, UncommittedReply};
use crate::context::LoopContext;
use crate::disk_read::execute_on_store;
use crate::request::Request;
use crate::request_queue::FetchState;
use crate::store::Store;
use crate::write_buffer::{MasterSnapshot, WriteBuffer};

/// An entry is closed early at this size, so that one iteration's writes fit in a few messages.
const MAX_ENTRY_BYTES: usize = 256 << 10;
/// After one client's requests have run for this long without interruption, the rest wait for a later iteration.
const CLIENT_TIME_SLICE: Duration = Duration::from_millis(10);
/// Hosts learn of a batch table's new version at different times, and could redirect a client in a loop.
/// So for this long after a table changes, they forward its requests instead.
const TABLE_SWITCH_WINDOW: Duration = Duration::from_secs(2);

pub(super) enum Execution<S> {
    /// The response has been sent, or is waiting for its entry to commit.
    Completed,
    Blocked(BlockReason<S>),
}

pub(super) enum BlockReason<S> {
    /// No host can serve the request now.
    NoMaster,
    /// The client must read some replies first, or has used its time slice.
    Backpressure,
    /// The command must run again after a disk read. `applied_index` is the store's, before that read.
    CacheMiss {
        store: Arc<S>,
        applied_index: Index,
        miss: Box<CacheMiss>,
    },
    /// A follower read that the caches cannot serve.
    ExecuteOnDisk {
        store: Arc<S>,
        slots: RangeInclusive<u16>,
    },
    Forward(HostId),
}

/// Why this host cannot serve a request as the master now.
#[derive(Clone, Copy)]
enum Unavailable {
    NoMaster,
    TooFewReplicas,
    BacklogFull,
}

impl Unavailable {
    fn build_reply(self) -> Reply {
        let cause = match self {
            Self::NoMaster => "CLUSTERDOWN The partition has no master with a quorum",
            Self::TooFewReplicas => "NOREPLICAS The partition has too few copies to take writes",
            Self::BacklogFull => "TRYAGAIN The partition's disks are not keeping up",
        };
        Reply::error(format!("{cause}; the command was not executed"))
    }
}

impl<S: Store> Partition<S> {
    /// `fetch` holds the records that earlier disk reads have fetched for `request`.
    pub(super) fn execute_request(
        &mut self,
        request: &Request,
        fetch: Option<&FetchState>,
        context: &mut LoopContext<S>,
    ) -> Execution<S> {
        let has_reply_capacity = request.has_reply_capacity();
        // An internal client reads nothing until its whole batch has completed, so it cannot wait for buffer space.
        if request.is_abandoned() || (!has_reply_capacity && request.client.is_internal) {
            context.reject_request(request);
            return Execution::Completed;
        }
        if !has_reply_capacity || !claim_time_slice(request, context) {
            return Execution::Blocked(BlockReason::Backpressure);
        }
        if request.id.part_index > 0 && request.client.queued_reply_bytes.load(Relaxed) > MAX_TRANSACTION_BYTES {
            return complete_with_reply(request, build_too_large_error(), context);
        }

        match self.execute_on_master(request, fetch, context) {
            Ok(execution) => execution,
            Err(cause) => match self.execute_on_replica(request, context) {
                Some(execution) => execution,
                None => self.redirect_or_forward(request, cause, context),
            },
        }
    }

    /// If this replica is the active master, brings the write buffer up to its epoch and returns its last position.
    pub(super) fn prepare_write_buffer(&mut self, context: &mut LoopContext<S>) -> Option<Position> {
        let replica = context.node.get_replica(self.id).filter(|replica| replica.is_active())?;
        let epoch = replica.get_promised_epoch();
        // A forced recovery does not fence a quorum, so old voters that reconnect could otherwise keep serving.
        if context.topology.get_route(self.id).is_some_and(|route| route.epoch > epoch) {
            return None;
        }
        if self.write_buffer.epoch != epoch {
            self.write_buffer = WriteBuffer::from_replica(replica, self.store.as_ref()?.get_log_time());
            self.write_buffer.cache_generation = context.value_cache.allocate_generation();
        }
        self.write_buffer.log_time = self.write_buffer.log_time.max(context.unix_millis);
        Some(replica.get_last_position())
    }

    pub(super) fn is_batch_table(&self, context: &LoopContext<S>) -> bool {
        context.topology.cluster.get_table(self.id.table).is_some_and(|table| table.kind() == TableKind::Batch)
    }

    fn execute_on_master(
        &mut self,
        request: &Request,
        fetch: Option<&FetchState>,
        context: &mut LoopContext<S>,
    ) -> Result<Execution<S>, Unavailable> {
        let last_position = self.prepare_write_buffer(context).ok_or(Unavailable::NoMaster)?;
        let store = self.store.as_ref().ok_or(Unavailable::NoMaster)?;
        let table = context.topology.cluster.get_table(self.id.table).ok_or(Unavailable::NoMaster)?;
        let snapshot = MasterSnapshot {
            write_buffer: &self.write_buffer,
            value_cache: &context.value_cache,
            fetched_records: fetch.filter(|fetch| fetch.epoch == last_position.epoch).map(|fetch| &fetch.records),
            store: &**store,
            replica: context.node.get_replica(self.id).ok_or(Unavailable::NoMaster)?,
            durability: table.durability(),
        };
        let slots = slot::get_slot_range(self.id.number, table.partition_count);
        let log_time = self.write_buffer.log_time;
        let buffers = &mut context.transaction_buffers;
        let mut transaction = Transaction::new(&snapshot, &context.commands, (table.id, slots), log_time, buffers);
        let result = request.call.get_handler(&context.commands)(&mut transaction, &request.call.arguments[1..]);
        let mut dependency_index = transaction.dependency_index;
        // An expiry that the command observed must reach the log, or a master with a slower clock could undo it.
        let must_advance_log_time = transaction.max_observed_expiry > store.get_log_time();

        // The lease is checked after the reads, so that a pause during them cannot make a stale value look current.
        context.last_command_end = context.clock.get_monotonic_time();
        if !context.node.has_lease(self.id, context.last_command_end) {
            return Err(Unavailable::NoMaster);
        }

        let replica = context.node.get_replica(self.id).ok_or(Unavailable::NoMaster)?;
        let reply = match result.map_err(Abort::into_reply) {
            Ok(reply) => reply,
            Err(Ok(error_reply)) => {
                context.transaction_buffers.writes.clear();
                error_reply
            }
            Err(Err(miss)) => {
                if fetch.is_some_and(|fetch| context.now.duration_since(fetch.started_at) > REQUEST_HOLD_TIMEOUT) {
                    let error = "TRYAGAIN The command took too long to read from disk, and was not executed";
                    return Ok(complete_with_reply(request, Reply::error(error), context));
                }
                let applied_index = replica.get_applied_index();
                return Ok(Execution::Blocked(BlockReason::CacheMiss { store: store.clone(), applied_index, miss }));
            }
        };

        let has_writes = !context.transaction_buffers.writes.is_empty();
        if has_writes && context.topology.cluster.closed {
            let error = Reply::error("READONLY The cluster is being decommissioned.");
            return Ok(complete_with_reply(request, error, context));
        }
        if has_writes || must_advance_log_time {
            if !replica.meets_min_copies() {
                return Err(Unavailable::TooFewReplicas);
            }
            if !replica.has_backlog_capacity() {
                return Err(Unavailable::BacklogFull);
            }
            if self.write_buffer.get_open_entry_bytes() == 0 {
                context.partitions_with_open_entry.push(self.id);
            }
            dependency_index = last_position.index + 1;
            let writes = &mut context.transaction_buffers.writes;
            self.write_buffer.append_writes(dependency_index, writes, &mut context.value_cache);
        }

        if request.call.is_write {
            context.counters.writes += 1;
        } else {
            context.counters.reads += 1;
        }
        let open_entry_position = Position { epoch: last_position.epoch, index: dependency_index };
        let dependency = replica.get_position(dependency_index).unwrap_or(open_entry_position);
        let response = request.client.track_reply(reply);
        if dependency_index <= replica.get_applied_index()
            || replica.get_commit_status(dependency) == CommitStatus::Safe
        {
            context.outputs.responses.push((request.id, response));
        } else {
            let executed_at = context.now;
            let reply = UncommittedReply { request_id: request.id, response, dependency, executed_at };
            self.uncommitted_replies.push_back(reply);
        }
        if self.write_buffer.get_open_entry_bytes() > MAX_ENTRY_BYTES {
            self.close_entry(context);
        }
        Ok(Execution::Completed)
    }

    /// Serves a follower read, or any read of a batch table. Returns `None` if this replica may not serve `request`.
    fn execute_on_replica(&self, request: &Request, context: &mut LoopContext<S>) -> Option<Execution<S>> {
        let store = self.store.as_ref()?;
        let replica = context.node.get_replica(self.id)?;
        let table = context.topology.cluster.get_table(self.id.table)?;
        let route = context.topology.get_route(self.id)?;
        let local_id = &context.local_host.id;
        let call = &request.call;
        let may_serve = match table.kind() {
            TableKind::Batch => replica.has_data() && (call.allows_follower_read || route.is_led_by(local_id)),
            TableKind::Replicated | TableKind::Cache => {
                call.allows_follower_read && replica.is_readable() && route.iter_voters().any(|voter| voter == local_id)
            }
        };
        if !may_serve {
            return None;
        }

        let slots = slot::get_slot_range(self.id.number, table.partition_count);
        let sequence_before_read = store.get_sequence();
        let now = context.clock.get_unix_millis().max(store.get_log_time());
        let buffers = &mut context.transaction_buffers;
        let result =
            execute_on_store(store.create_cache_reader(), &context.commands, call, slots.clone(), now, buffers);
        context.last_command_end = context.clock.get_monotonic_time();
        context.counters.reads += 1;

        // If a batch of entries was applied during the command, the command may have seen only part of that batch.
        Some(match result {
            Ok(reply) if store.get_sequence() == sequence_before_read => complete_with_reply(request, reply, context),
            _ => Execution::Blocked(BlockReason::ExecuteOnDisk { store: store.clone(), slots }),
        })
    }

    fn redirect_or_forward(&self, request: &Request, cause: Unavailable, context: &mut LoopContext<S>) -> Execution<S> {
        let call = &request.call;
        let topology = &context.topology;
        if topology.get_table(self.id.table).is_none() && topology.cluster.dropped_table_ids.contains(&self.id.table) {
            let error = Reply::error("TRYAGAIN The table was dropped or replaced; the command was not executed");
            return complete_with_reply(request, error, context);
        }

        let destination = {
            let leases = context.leases.lock();
            let local_host = &context.local_host;
            let replica = context.node.get_replica(self.id);
            // A request that a follower has rejected counts as held, and goes to the master next.
            let prefers_same_zone = call.should_forward && call.allows_follower_read && !request.was_held;
            let same_zone_replica = match prefers_same_zone {
                true => admission::find_same_zone_replica(local_host, self.id, topology, &leases),
                false => None,
            };
            same_zone_replica
                .or_else(|| admission::find_redirect_target(&local_host.id, self.id, replica, topology, &leases))
        };
        let is_switching_version = self.is_batch_table(context)
            && !request.client.is_internal
            && context.now.duration_since(context.tables_changed_at) < TABLE_SWITCH_WINDOW;
        let should_forward = call.should_forward || is_switching_version;
        let has_timed_out = request.was_held && context.now.duration_since(request.received_at) >= REQUEST_HOLD_TIMEOUT;

        match destination {
            Some(_) if !should_forward && request.client.is_internal => {
                context.reject_request(request);
                Execution::Completed
            }
            Some(host) if !should_forward => complete_with_reply(request, Reply::moved(call.slot, host), context),
            _ if has_timed_out => {
                context.counters.unavailable_replies += 1;
                complete_with_reply(request, cause.build_reply(), context)
            }
            Some(host) => Execution::Blocked(BlockReason::Forward(host.id.clone())),
            None => Execution::Blocked(BlockReason::NoMaster),
        }
    }
}

/// Returns false if the request's client has used up its `CLIENT_TIME_SLICE`.
fn claim_time_slice<S>(request: &Request, context: &mut LoopContext<S>) -> bool {
    match context.time_slice {
        Some((client, started_at)) if client == request.id.client => {
            context.last_command_end.duration_since(started_at) <= CLIENT_TIME_SLICE
        }
        _ => {
            context.time_slice = Some((request.id.client, context.last_command_end));
            true
        }
    }
}

fn complete_with_reply<S>(request: &Request, reply: Reply, context: &mut LoopContext<S>) -> Execution<S> {
    context.send_reply(request, reply);
    Execution::Completed
}
