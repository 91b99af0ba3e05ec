//! Orders the masters of a set of partitions to take a backup, and collects their results.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use drystone_protocol::admin::{BackUp, ErrorCode, OperationError};
use drystone_protocol::control::{BackupResult, ReplicaCommand};
use drystone_protocol::jobs::{JobResult, TableBackup};
use drystone_protocol::{Member, PartitionId, Table, TableKind, TableState, Time};

use super::{JobContext, JobOutput};
use crate::observe::ClusterView;
use crate::operations::tables::build_unknown_table_error;
use crate::plan::replicas::build_probe_order;
use crate::state::JobStage;

/// Each host runs two backups at a time, and queues the rest.
const MAX_CONCURRENT_PARTITIONS: usize = 64;
const RESEND_INTERVAL: Duration = Duration::from_secs(1);
/// How long a partition may be without a master before the backup fails.
const MASTER_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct BackupRun {
    round: u64,
    should_verify: bool,
    table_ids: Vec<u32>,
    partition_count: usize,
    queued_partitions: VecDeque<PartitionId>,
    /// By partition: when its order was last sent or, before that, when it left the queue.
    active_partitions: BTreeMap<PartitionId, Time>,
    results: BTreeMap<PartitionId, BackupResult>,
    /// The first failure ends the run.
    error: Option<OperationError>,
}

pub(super) fn plan_first_stage(view: &ClusterView, table_name: Option<&str>) -> Result<JobStage, OperationError> {
    let table_ids = match table_name {
        Some(name) => vec![find_table_with_backups(view, name)?.id],
        None => list_tables_with_backups(view),
    };
    Ok(JobStage::BackingUp { table_ids })
}

pub(super) fn plan_partition_backup(view: &ClusterView, request: &BackUp) -> Result<JobStage, OperationError> {
    let table = find_table_with_backups(view, &request.table)?;
    if request.partition >= table.partition_count {
        let message = format!("there is no partition {}/{}", request.table, request.partition);
        return Err(ErrorCode::NotFound.with_message(message));
    }
    let partition = PartitionId { table: table.id, number: request.partition };
    Ok(JobStage::BackingUpPartition { partition, round: request.round })
}

pub(super) fn advance_backup(run: &mut BackupRun, context: &mut JobContext<'_>) -> Result<JobOutput, OperationError> {
    Ok(run.advance(context)?.map_or(JobOutput::Pending, |result| JobStage::Succeeded(result).into()))
}

/// Returns the ids of the serving tables, except cache tables.
pub(super) fn list_tables_with_backups(view: &ClusterView) -> Vec<u32> {
    let has_backups = |table: &&Table| table.state() == TableState::Serving && table.kind() != TableKind::Cache;
    view.state.get_tables().iter().filter(has_backups).map(|table| table.id).collect()
}

impl BackupRun {
    pub fn for_tables(view: &ClusterView, table_ids: &[u32], round: u64) -> Self {
        let tables = table_ids.iter().filter_map(|table_id| view.state.get_table(*table_id));
        Self::new(table_ids.to_vec(), tables.flat_map(Table::iter_partition_ids).collect(), round)
    }

    pub fn for_partition(partition: PartitionId, round: u64) -> Self {
        Self::new(vec![partition.table], [partition].into(), round)
    }

    /// Each master also downloads its backup, and checks every file and block.
    pub fn with_verification(self) -> Self {
        Self { should_verify: true, ..self }
    }

    pub fn count_partitions(&self) -> (usize, usize) {
        (self.results.len(), self.partition_count)
    }

    pub fn handle_results(&mut self, results: &[BackupResult]) {
        for result in results.iter().filter(|result| result.round == self.round) {
            if self.active_partitions.remove(&result.partition).is_none() {
                continue;
            }
            match &result.error {
                Some(error) => self.error = self.error.take().or(Some(ErrorCode::HostFailure.with_message(error))),
                None => _ = self.results.insert(result.partition, result.clone()),
            }
        }
    }

    /// Returns the result once every partition has been backed up.
    pub fn advance(&mut self, context: &mut JobContext<'_>) -> Result<Option<JobResult>, OperationError> {
        if self.error.is_none() {
            self.error = self.send_orders(context).err();
        }
        if let Some(error) = &self.error {
            return Err(error.clone());
        }
        if self.results.len() < self.partition_count {
            return Ok(None);
        }
        let tables = self.table_ids.iter().filter_map(|table_id| context.view.state.get_table(*table_id));
        Ok(Some(JobResult {
            backups: tables.map(|table| self.summarize_table(table)).collect(),
            ..JobResult::default()
        }))
    }

    fn new(table_ids: Vec<u32>, queued_partitions: VecDeque<PartitionId>, round: u64) -> Self {
        Self {
            round,
            should_verify: false,
            table_ids,
            partition_count: queued_partitions.len(),
            queued_partitions,
            active_partitions: BTreeMap::new(),
            results: BTreeMap::new(),
            error: None,
        }
    }

    fn send_orders(&mut self, context: &mut JobContext<'_>) -> Result<(), OperationError> {
        let JobContext { view, now, .. } = *context;
        if let Some(table_id) = self.table_ids.iter().find(|table_id| view.state.get_table(**table_id).is_none()) {
            let message =
                format!("the table with id {table_id} was dropped or replaced during the backup: run it again");
            return Err(ErrorCode::Conflict.with_message(message));
        }

        let command = if self.should_verify {
            ReplicaCommand::BackUpAndVerify(self.round)
        } else {
            ReplicaCommand::BackUp(self.round)
        };
        let mut try_send_order = |partition: PartitionId| {
            let order =
                find_master(view, partition).map(|master| build_probe_order(partition, master, command.clone()));
            let has_master = order.is_some();
            context.orders.extend(order);
            has_master
        };
        for (partition, last_sent_at) in &mut self.active_partitions {
            let elapsed = now.duration_since(*last_sent_at);
            if elapsed >= RESEND_INTERVAL && try_send_order(*partition) {
                *last_sent_at = now;
            } else if elapsed >= MASTER_TIMEOUT {
                let name = view.format_partition_name(*partition);
                return Err(ErrorCode::HostFailure.with_message(format!("{name} has no master: see `drystone status`")));
            }
        }
        while self.active_partitions.len() < MAX_CONCURRENT_PARTITIONS
            && let Some(partition) = self.queued_partitions.pop_front()
        {
            try_send_order(partition);
            self.active_partitions.insert(partition, now);
        }
        Ok(())
    }

    fn summarize_table(&self, table: &Table) -> TableBackup {
        let results = table.iter_partition_ids().filter_map(|partition| self.results.get(&partition));
        let mut summary = TableBackup { table: table.name.clone(), taken_at: 0, uploaded_bytes: 0 };
        for result in results {
            summary.taken_at = summary.taken_at.max(result.taken_at);
            summary.uploaded_bytes += result.uploaded_bytes;
        }
        summary
    }
}

fn find_table_with_backups<'a>(view: &'a ClusterView, name: &str) -> Result<&'a Table, OperationError> {
    let table = view.state.cluster.as_ref().and_then(|cluster| cluster.get_table_by_name(name));
    let table = table.ok_or_else(|| build_unknown_table_error(name))?;
    if table.kind() == TableKind::Cache {
        return Err(ErrorCode::InvalidArgument.with_message(format!("{name} is a cache table, which has no backups")));
    }
    Ok(table)
}

/// Returns the partition's master, if it is responsive and known to have every acknowledged write.
fn find_master(view: &ClusterView, partition: PartitionId) -> Option<&Member> {
    let record = view.state.partitions.get(&partition).filter(|record| record.can_acknowledge_writes())?;
    let master = &record.active_config.as_ref()?.master;
    view.observed.is_responsive(master, partition).then_some(master)
}
