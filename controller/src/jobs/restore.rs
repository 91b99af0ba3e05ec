//! A restore backs up the table that it replaces, and then loads the new version. A batch load only loads.

use drystone_protocol::TableState;
use drystone_protocol::admin::{ErrorCode, OperationError};
use drystone_protocol::jobs::{JobProgress, JobResult};
use drystone_protocol::operations::LoadRequest;

use super::backup::BackupRun;
use super::{JobContext, JobOutput};
use crate::observe::ClusterView;
use crate::operations::loads;
use crate::state::{JobStage, Update};

/// Validates `request` now, so that an invalid one is rejected before any backup is taken.
pub(super) fn plan_first_stage(
    view: &ClusterView,
    request: LoadRequest,
    should_back_up_first: bool,
) -> Result<(JobStage, Vec<Update>), OperationError> {
    let load = begin_load(view, request.clone(), JobResult::default())?;
    if should_back_up_first && request.replaces.is_some() {
        return Ok((JobStage::BackingUpReplacedTable { request }, Vec::new()));
    }
    Ok(load)
}

/// The load begins even if the backup fails, because a restore is often the remedy for a table that has no master.
pub(super) fn advance_undo_backup(
    run: &mut BackupRun,
    request: &LoadRequest,
    context: &mut JobContext<'_>,
) -> Result<JobOutput, OperationError> {
    let result = match run.advance(context) {
        Ok(None) => return Ok(JobOutput::Pending),
        Ok(Some(result)) => result,
        Err(error) => JobResult { backup_error: Some(error.message), ..JobResult::default() },
    };
    let (stage, updates) = begin_load(context.view, request.clone(), result)?;
    Ok(JobOutput::Transition(stage, updates))
}

/// The controller switches to the new version by itself. The job ends once every host knows of the switch.
pub(super) fn advance_load(view: &ClusterView, table_id: u32, result: &JobResult) -> Result<JobOutput, OperationError> {
    match view.state.get_table(table_id) {
        Some(table) if table.state() == TableState::Loading || !view.is_cluster_record_propagated() => {
            Ok(JobOutput::Pending)
        }
        Some(_) => Ok(JobStage::Succeeded(result.clone()).into()),
        None => {
            let mut discarded_tables = view.state.cluster.iter().flat_map(|cluster| &cluster.discarded_tables);
            Err(match discarded_tables.find(|table| table.table_id == table_id) {
                Some(table) => ErrorCode::HostFailure
                    .with_message(format!("the load failed, and nothing has changed: {}", table.reason)),
                None => ErrorCode::Conflict.with_message("the loaded table has been dropped: see `drystone events`"),
            })
        }
    }
}

pub(super) fn measure_load(view: &ClusterView, table_id: u32, result: &JobResult) -> JobProgress {
    let Some(table) = view.state.get_table(table_id) else { return JobProgress::default() };
    let configs = view.state.iter_partitions(table).filter_map(|(_, record)| record.active_config.as_ref());
    let mut agents = view.observed.agents.iter();
    let bucket_warning =
        agents.find_map(|(host, agent)| Some(format!("{host}: {}", agent.health.bucket_error.as_ref()?)));
    let backup_warning = result.backup_error.as_ref().map(|error| {
        format!("the latest writes could not be backed up first, and only `drystone job cancel` keeps them: {error}")
    });
    JobProgress {
        done_partitions: configs.filter(|config| config.voters.len() >= table.get_replica_count()).count(),
        total_partitions: table.partition_count as usize,
        warning: backup_warning.or(bucket_warning),
        ..JobProgress::default()
    }
}

fn begin_load(
    view: &ClusterView,
    request: LoadRequest,
    result: JobResult,
) -> Result<(JobStage, Vec<Update>), OperationError> {
    let stage = JobStage::Loading { table_id: view.get_next_table_id(), result };
    Ok((stage, loads::begin_load(view, request)?.updates))
}
