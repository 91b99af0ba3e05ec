//! Changes to the stored list of jobs, which must stay small enough for one ZooKeeper node.

use drystone_protocol::admin::{ErrorCode, OperationError};
use drystone_protocol::jobs::{JobId, JobResult};

use super::{Edit, loads};
use crate::observe::ClusterView;
use crate::state::{JobRecord, JobStage, OperatorSettings, Update};

const MAX_RUNNING_JOBS: usize = 16;
const MAX_FINISHED_JOBS: usize = 16;
const MAX_RUNNING_JOB_BYTES: usize = 448 << 10;
/// Applies to each list in a stored result.
const MAX_STORED_RESULT_ITEMS: usize = 16;
const MAX_STORED_MESSAGE_CHARS: usize = 500;

/// Returns the update that adds `job`, or replaces the job with its id.
pub(crate) fn build_job_update(view: &ClusterView, job: JobRecord) -> Update {
    let mut operator_settings = view.state.operator_settings.clone();
    store_job(&mut operator_settings, job);
    Update::OperatorSettings(operator_settings)
}

pub(crate) fn check_job_limits(view: &ClusterView, new_job: &JobRecord) -> Result<(), OperationError> {
    let mut running_jobs: Vec<&JobRecord> =
        view.state.operator_settings.jobs.iter().filter(|job| job.is_running()).collect();
    running_jobs.push(new_job);
    if running_jobs.len() > MAX_RUNNING_JOBS {
        return Err(ErrorCode::LimitExceeded
            .with_message(format!("{MAX_RUNNING_JOBS} jobs are running: wait for one, or see `drystone job list`")));
    }
    let byte_count = serde_json::to_vec(&running_jobs).expect("records always serialize to JSON").len();
    if byte_count > MAX_RUNNING_JOB_BYTES {
        return Err(ErrorCode::LimitExceeded.with_message(format!(
            "the running jobs would take {byte_count} bytes in the store, and the limit is {MAX_RUNNING_JOB_BYTES}: \
             wait for the others to finish, or name fewer partitions"
        )));
    }
    Ok(())
}

pub(super) fn cancel_job(view: &ClusterView, id: JobId) -> Result<Edit, OperationError> {
    let job =
        view.state.operator_settings.jobs.iter().find(|job| job.id == id).ok_or_else(|| build_unknown_job_error(id))?;
    if !job.is_running() {
        return Err(ErrorCode::Conflict.with_message(format!("job {id} has already finished")));
    }

    let stage = JobStage::Failed(ErrorCode::Cancelled.with_message("an operator cancelled the job"));
    let mut edit =
        Edit::new(build_job_update(view, JobRecord { stage, ..job.clone() }), format!("job {id} is cancelled"));
    match &job.stage {
        JobStage::Loading { table_id, .. } => edit.updates.extend(loads::cancel_load_by_id(view, *table_id)?.updates),
        JobStage::StoppingWrites | JobStage::VerifyingFinalBackup => {
            edit.message.push_str("; writes stay stopped until `drystone decommission --undo`");
        }
        _ => {}
    }
    Ok(edit)
}

/// Returns the update that cancels each running job that matches `predicate`, or `None` if there is no such job.
pub(super) fn cancel_running_jobs(
    view: &ClusterView,
    reason: &str,
    predicate: impl Fn(&JobRecord) -> bool,
) -> Option<Update> {
    let mut operator_settings = view.state.operator_settings.clone();
    for job in view.state.operator_settings.jobs.iter().filter(|job| job.is_running() && predicate(job)) {
        let stage = JobStage::Failed(ErrorCode::Cancelled.with_message(reason));
        store_job(&mut operator_settings, JobRecord { stage, ..job.clone() });
    }
    (operator_settings != view.state.operator_settings).then_some(Update::OperatorSettings(operator_settings))
}

pub(crate) fn build_unknown_job_error(id: JobId) -> OperationError {
    ErrorCode::NotFound.with_message(format!("there is no job {id}: `drystone job list` shows the most recent ones"))
}

/// Shortens the job's result, and removes the finished jobs beyond `MAX_FINISHED_JOBS`, oldest first.
fn store_job(operator_settings: &mut OperatorSettings, mut job: JobRecord) {
    match &mut job.stage {
        JobStage::Succeeded(result) | JobStage::Loading { result, .. } => truncate_result(result),
        JobStage::Failed(error) => truncate_message(&mut error.message),
        _ => {}
    }

    // The list is in order of last change, so a long job is not removed as soon as it finishes.
    let jobs = &mut operator_settings.jobs;
    jobs.retain(|other_job| other_job.id != job.id);
    jobs.push(job);
    let finished_count = jobs.iter().filter(|job| !job.is_running()).count();
    let excess_count = finished_count.saturating_sub(MAX_FINISHED_JOBS);
    jobs.extract_if(.., |job| !job.is_running()).take(excess_count).for_each(drop);
}

fn truncate_result(result: &mut JobResult) {
    let longest_length = result.backups.len().max(result.verified_partitions.len()).max(result.recoveries.len());
    if longest_length > MAX_STORED_RESULT_ITEMS {
        result.is_truncated = true;
        result.verified_partitions.sort_by_key(|partition| partition.problem.is_none());
        result.verified_partitions.truncate(MAX_STORED_RESULT_ITEMS);
        result.backups.truncate(MAX_STORED_RESULT_ITEMS);
        result.recoveries.truncate(MAX_STORED_RESULT_ITEMS);
    }
    let problems = result.verified_partitions.iter_mut().filter_map(|partition| partition.problem.as_mut());
    for message in problems.chain(&mut result.backup_error) {
        truncate_message(message);
    }
}

fn truncate_message(message: &mut String) {
    if let Some((byte_offset, _)) = message.char_indices().nth(MAX_STORED_MESSAGE_CHARS) {
        message.truncate(byte_offset);
    }
}
