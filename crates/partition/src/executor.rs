//! Drives the partitions of one event loop.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use drystone_commands::{Commands, TransactionBuffers};
use drystone_protocol::control::{Order, ReplicaCommand};
use drystone_protocol::peer::{ForwardRequest, ForwardResponse};
use drystone_protocol::topology::{HostInfo, Topology};
use drystone_protocol::{HostId, PartitionId, Time};
use drystone_replication::host_log::RecoveredReplica;
use drystone_replication::{Node, ReplicaTask, SharedLeases};
use foldhash::HashMap;

use crate::context::{Clock, LoopContext, Outputs, PendingForward, RequestCounters};
use crate::disk_read::{DiskReadOutput, DiskReadResult};
use crate::forwarding::{CompletedBatch, Forwarder};
use crate::partition::Partition;
use crate::request::{Request, Response};
use crate::store::{Store, StoreAction, StoreTask};
use crate::value_cache::ValueCache;

/// Queued requests are retried at this interval, because the renewal of a lease does not notify the executor.
const RETRY_INTERVAL: Duration = Duration::from_millis(5);

pub struct ExecutorConfig {
    pub local_host: HostInfo,
    pub commands: Arc<Commands>,
    pub leases: SharedLeases,
    pub clock: Box<dyn Clock>,
    pub value_cache_bytes: usize,
}

/// The driver runs each iteration in this order:
///
/// 1. [`Self::begin_iteration`].
/// 2. Every input that can change a replica's role: the `handle_*` methods, and those of [`Self::get_node_mut`].
/// 3. [`Self::begin_requests`], then [`Self::submit`] for each new request, then [`Self::end_requests`].
///    The node must receive no input in between, because an open log entry assumes that roles do not change.
/// 4. Drain the node's outbox, [`Self::get_outputs_mut`] and [`Self::drain_forward_requests`].
pub struct Executor<S> {
    context: LoopContext<S>,
    partitions: HashMap<PartitionId, Partition<S>>,
    /// A superset of the partitions that have queued requests.
    partitions_to_retry: BTreeSet<PartitionId>,
    next_retry_time: Time,
    forwarder: Forwarder,
    /// Results that arrived in step 2. They resume requests, so they are processed in step 3.
    completed_batches: Vec<CompletedBatch>,
    disk_read_results: Vec<DiskReadResult>,
    has_ticked: bool,
}

impl<S: Store> Executor<S> {
    /// Each recovered replica also needs a call of [`Self::install_store`].
    pub fn new(config: ExecutorConfig, replicas: Vec<RecoveredReplica>) -> Self {
        let now = config.clock.get_monotonic_time();
        let context = LoopContext {
            local_host: config.local_host,
            commands: config.commands,
            node: Node::new(config.leases.clone(), replicas, now),
            leases: config.leases,
            topology: Arc::default(),
            tables_changed_at: now,
            now,
            unix_millis: config.clock.get_unix_millis(),
            clock: config.clock,
            last_command_end: now,
            time_slice: None,
            partitions_with_open_entry: Vec::new(),
            queues_to_forward: Vec::new(),
            transaction_buffers: TransactionBuffers::default(),
            value_cache: ValueCache::new(config.value_cache_bytes),
            counters: RequestCounters::default(),
            outputs: Outputs { responses: Vec::new(), disk_reads: Vec::new(), store_tasks: Vec::new() },
        };
        Self {
            context,
            partitions: HashMap::default(),
            partitions_to_retry: BTreeSet::new(),
            next_retry_time: now,
            forwarder: Forwarder::default(),
            completed_batches: Vec::new(),
            disk_read_results: Vec::new(),
            has_ticked: false,
        }
    }

    pub fn get_node(&self) -> &Node {
        &self.context.node
    }

    pub fn get_node_mut(&mut self) -> &mut Node {
        &mut self.context.node
    }

    pub fn get_outputs_mut(&mut self) -> &mut Outputs<S> {
        &mut self.context.outputs
    }

    pub fn get_topology(&self) -> &Topology {
        &self.context.topology
    }

    pub fn get_store(&self, partition: PartitionId) -> Option<&Arc<S>> {
        self.partitions.get(&partition)?.store.as_ref()
    }

    pub fn get_counters(&self) -> RequestCounters {
        self.context.counters
    }

    pub fn get_value_cache_bytes(&self) -> u64 {
        self.context.value_cache.get_used_bytes()
    }

    /// The monotonic time at which the current iteration began.
    pub fn get_iteration_time(&self) -> Time {
        self.context.now
    }

    /// Whether the node has run its periodic work in the current iteration.
    pub fn has_ticked(&self) -> bool {
        self.has_ticked
    }

    /// The driver must run an iteration by this time, even without input.
    pub fn get_wakeup_time(&self) -> Time {
        if !self.completed_batches.is_empty() {
            return self.context.now;
        }
        let next_tick_time = self.context.node.get_next_tick_time();
        if self.partitions_to_retry.is_empty() { next_tick_time } else { next_tick_time.min(self.next_retry_time) }
    }

    /// Makes `store` the store of the local replica of `partition`, and returns the store that it replaces.
    pub fn install_store(&mut self, partition: PartitionId, store: Arc<S>) -> Option<Arc<S>> {
        self.partitions.entry(partition).or_insert_with(|| Partition::new(partition)).store.replace(store)
    }

    pub fn begin_iteration(&mut self) {
        let context = &mut self.context;
        context.now = context.clock.get_monotonic_time();
        context.unix_millis = context.clock.get_unix_millis();
        context.last_command_end = context.now;
        context.time_slice = None;
        self.has_ticked = false;
    }

    pub fn handle_topology(&mut self, topology: Arc<Topology>) {
        if topology.cluster.revision != self.context.topology.cluster.revision {
            self.context.tables_changed_at = self.context.now;
        }
        self.context.topology = topology;
        self.next_retry_time = self.context.now;
    }

    pub fn handle_order(&mut self, order: Order) {
        self.next_retry_time = self.context.now;
        let id = order.partition;
        match order.command {
            Some(ReplicaCommand::Verify(marker)) => {
                self.update_partition(id, |partition, context| partition.start_verification(marker, context));
            }
            Some(ReplicaCommand::ReportRecoveryPoints(marker)) => {
                self.update_partition(id, |partition, context| partition.report_recovery_points(marker, context));
            }
            Some(ReplicaCommand::BackUp(round)) => {
                self.update_partition(id, |partition, context| partition.start_backup(round, false, context));
            }
            Some(ReplicaCommand::BackUpAndVerify(round)) => {
                self.update_partition(id, |partition, context| partition.start_backup(round, true, context));
            }
            _ => self.context.node.handle_command(order, self.context.now),
        }
    }

    /// If this host is the master of `partition`, appends an entry that carries only the current time.
    pub fn advance_log_time(&mut self, partition: PartitionId) {
        self.update_partition(partition, Partition::advance_log_time);
    }

    pub fn handle_disk_read_result(&mut self, result: DiskReadResult) {
        self.disk_read_results.push(result);
    }

    pub fn handle_forward_response(&mut self, destination: &HostId, response: &ForwardResponse) {
        self.completed_batches.extend(self.forwarder.complete_batch(destination, response));
    }

    /// Fails the batches in flight to `destination`. Unlike the other handlers, it may be called in any step.
    pub fn handle_forward_link_closed(&mut self, destination: &HostId, was_connected: bool) {
        self.completed_batches.extend(self.forwarder.fail_batches(destination, was_connected));
    }

    /// The driver must close its forwarding links to these hosts.
    pub fn find_unresponsive_destinations(&self) -> Vec<HostId> {
        self.forwarder.find_unresponsive_destinations(&self.context.topology, self.context.now)
    }

    /// Acts on the inputs so far, and resumes the requests that were waiting for them.
    pub fn begin_requests(&mut self) {
        self.advance_node();
        if self.context.now >= self.next_retry_time {
            self.next_retry_time = self.context.now + RETRY_INTERVAL;
            for id in std::mem::take(&mut self.partitions_to_retry) {
                self.update_partition(id, Partition::retry_queued_requests);
            }
        }
        for DiskReadResult { partition: id, client, output } in std::mem::take(&mut self.disk_read_results) {
            self.update_partition(id, |partition, context| match output {
                DiskReadOutput::Records(records) => partition.handle_fetched_records(client, records, context),
                DiskReadOutput::Reply(reply) => {
                    partition.handle_responses(client, vec![Response::Reply(reply)], context)
                }
            });
        }
        for CompletedBatch { partition: id, client, responses } in std::mem::take(&mut self.completed_batches) {
            self.update_partition(id, |partition, context| partition.handle_responses(client, responses, context));
        }
    }

    /// Executes, queues, redirects or forwards `request`. Its response appears in [`Outputs::responses`].
    pub fn submit(&mut self, request: Request) {
        self.update_partition(request.call.partition, |partition, context| partition.submit_request(request, context));
    }

    /// Proposes one log entry for each partition that the requests have written.
    pub fn end_requests(&mut self) {
        while let Some(id) = self.context.partitions_with_open_entry.pop() {
            self.update_partition(id, Partition::close_entry);
        }
        self.advance_node();
    }

    /// Each batch must end in [`Self::handle_forward_response`] or [`Self::handle_forward_link_closed`].
    pub fn drain_forward_requests(&mut self) -> Vec<(HostId, ForwardRequest)> {
        let mut requests = Vec::new();
        for PendingForward { partition, client, destination } in self.context.queues_to_forward.drain(..) {
            let calls = self.partitions[&partition].build_forward_batch(client);
            let request = self.forwarder.start_batch(destination.clone(), partition, client, calls, self.context.now);
            requests.push((destination, request));
        }
        requests
    }

    fn advance_node(&mut self) {
        self.has_ticked |= self.context.node.advance(self.context.now);
        while let Some(id) = self.context.node.outbox.changed_partitions.pop() {
            self.update_partition(id, Partition::handle_replica_change);
        }
        self.attach_stores_to_tasks();
    }

    /// Moves the node's tasks to [`Outputs::store_tasks`], and drops any whose replica no longer has a store.
    fn attach_stores_to_tasks(&mut self) {
        for (identity, task) in self.context.node.outbox.tasks.drain(..) {
            let Some(partition) = self.partitions.get_mut(&identity.partition) else { continue };
            let Some(store) = partition.store.clone().filter(|store| store.get_replica_id() == identity.replica) else {
                continue;
            };
            if matches!(task, ReplicaTask::Destroy | ReplicaTask::Quarantine) {
                partition.store = None;
            }
            self.context.outputs.store_tasks.push(StoreTask {
                identity,
                store,
                action: StoreAction::Replication(task),
            });
        }
    }

    /// Creates the partition's state on demand, and removes it once it is unused.
    fn update_partition(&mut self, id: PartitionId, update: impl FnOnce(&mut Partition<S>, &mut LoopContext<S>)) {
        let partition = self.partitions.entry(id).or_insert_with(|| Partition::new(id));
        update(partition, &mut self.context);
        if partition.has_queued_requests() {
            self.partitions_to_retry.insert(id);
        } else if partition.is_unused() {
            self.partitions.remove(&id);
        }
    }
}
