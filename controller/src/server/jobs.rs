//! The admin API's handlers for jobs, including the requests that start a job and respond with its result.

use std::sync::Arc;

use drystone_protocol::admin::{BackUp, BackedUp, ErrorCode, VerifyResult};
use drystone_protocol::get_unix_millis;
use drystone_protocol::jobs::{JobId, JobRequest, JobResult, JobState, JobStatus};
use drystone_protocol::operations::{RecoverRequest, Recovery};
use schemars::JsonSchema;
use serde::Deserialize;

use super::api_builder::{ApiResult, EmptyRequest};
use super::{ServiceContext, Term};

#[derive(Deserialize, JsonSchema)]
pub(super) struct JobQuery {
    id: JobId,
}

/// Removes a transient job when its request ends, even if the client has disconnected.
struct TransientJobGuard<'a> {
    term: &'a Term,
    id: JobId,
}

pub(super) async fn start_job(context: Arc<ServiceContext>, request: JobRequest) -> ApiResult<JobStatus> {
    let term = context.get_term()?;
    let id = store_job(&context, &term, request).await?;
    term.controller.lock().get_job(id)
}

pub(super) async fn get_job(context: Arc<ServiceContext>, JobQuery { id }: JobQuery) -> ApiResult<JobStatus> {
    context.get_term()?.controller.lock().get_job(id)
}

pub(super) async fn list_jobs(context: Arc<ServiceContext>, _: EmptyRequest) -> ApiResult<Vec<JobStatus>> {
    Ok(context.get_term()?.controller.lock().list_jobs())
}

pub(super) async fn verify_replicas(context: Arc<ServiceContext>, _: EmptyRequest) -> ApiResult<Vec<VerifyResult>> {
    Ok(run_stored_job(&context, JobRequest::Verify).await?.verified_partitions)
}

pub(super) async fn recover_partitions(
    context: Arc<ServiceContext>,
    request: RecoverRequest,
) -> ApiResult<Vec<Recovery>> {
    if !request.confirm.is_empty() {
        return Ok(run_stored_job(&context, JobRequest::Recover(request)).await?.recoveries);
    }
    let term = context.get_term()?;
    let id = term.controller.lock().start_recovery_dry_run(request.partitions)?;
    Ok(wait_for_transient_job(&context, &term, id).await?.recoveries)
}

pub(super) async fn back_up_partition(context: Arc<ServiceContext>, request: BackUp) -> ApiResult<BackedUp> {
    let term = context.get_term()?;
    let id = term.controller.lock().start_partition_backup(&request)?;
    let backup = &wait_for_transient_job(&context, &term, id).await?.backups[0];
    Ok(BackedUp { taken: backup.taken_at, uploaded_bytes: backup.uploaded_bytes })
}

async fn store_job(context: &ServiceContext, term: &Term, request: JobRequest) -> ApiResult<JobId> {
    let id = term.commit_edit(|controller| controller.start_job(request, get_unix_millis())).await?;
    let JobStatus { kind, table, .. } = term.controller.lock().get_job(id)?;
    let table_text = table.map(|table| format!(" for table {table}")).unwrap_or_default();
    context.record_event(format!("{kind} job {id}: started{table_text}"));
    Ok(id)
}

async fn run_stored_job(context: &ServiceContext, request: JobRequest) -> ApiResult<JobResult> {
    let term = context.get_term()?;
    let id = store_job(context, &term, request).await?;
    wait_for_job(context, &term, id).await?.ok_or_else(|| {
        let message =
            format!("the leader has changed, and the next one continues job {id}: run `drystone job wait {id}`");
        ErrorCode::OutcomeUnknown.with_message(message)
    })
}

async fn wait_for_transient_job(context: &ServiceContext, term: &Arc<Term>, id: JobId) -> ApiResult<JobResult> {
    let _guard = TransientJobGuard { term, id };
    term.step_requested.notify_one();
    let result = wait_for_job(context, term, id).await?;
    result.ok_or_else(|| ErrorCode::OutcomeUnknown.with_message("the leader has changed: send the request again"))
}

/// Returns `None` if `term` ends before the job does.
async fn wait_for_job(context: &ServiceContext, term: &Arc<Term>, id: JobId) -> ApiResult<Option<JobResult>> {
    while context.get_term().is_ok_and(|current_term| Arc::ptr_eq(&current_term, term)) {
        let next_step = term.subscribe_to_step();
        let job = term.controller.lock().get_job(id)?;
        match job.state {
            JobState::Running { .. } => next_step.await,
            JobState::Succeeded { result } => return Ok(Some(result)),
            JobState::Failed { failure } => return Err(failure),
        }
    }
    Ok(None)
}

impl Drop for TransientJobGuard<'_> {
    fn drop(&mut self) {
        self.term.controller.lock().remove_transient_job(self.id);
    }
}
