//! Long operations, as state machines that each step advances.
//!
//! A job's stage is stored, so the job survives its caller's exit and a change of leader. Progress within a stage is
//! only in memory, and a new leader runs the stage again. A request that changes no record runs as a transient job,
//! which is not stored.

mod backup;
mod decommission;
mod recover;
mod restore;
mod runner;
mod verify;

use drystone_protocol::admin::OperationError;
use drystone_protocol::control::Order;
use drystone_protocol::jobs::{JobId, JobKind, JobRequest};
use drystone_protocol::{HostId, Time};
use fastrand::Rng;

pub(crate) use self::runner::JobRunner;
use crate::observe::ClusterView;
use crate::operations::job_records::{build_job_update, check_job_limits};
use crate::operations::{Edit, check_ready};
use crate::plan::partitions::PartitionPlanner;
use crate::state::{JobRecord, JobStage, Update};

/// What a job can use while it advances.
struct JobContext<'a> {
    view: &'a ClusterView,
    partitions: &'a PartitionPlanner,
    orders: &'a mut Vec<(HostId, Order)>,
    /// Generates the markers that match the agents' results to their orders.
    rng: &'a mut Rng,
    now: Time,
}

/// The output of one job step. The controller may be unable to store it now, so a job must produce it again
/// in every step until the stored state shows it.
enum JobOutput {
    Pending,
    /// Store the edit, and stay in this stage.
    Edit(Edit),
    /// Store the updates and the next stage together.
    Transition(JobStage, Vec<Update>),
}

impl From<JobStage> for JobOutput {
    fn from(stage: JobStage) -> Self {
        Self::Transition(stage, Vec::new())
    }
}

/// Validates `request`. Returns the job's id, and the updates that start it.
pub(crate) fn plan_job(
    view: &ClusterView,
    partitions: &PartitionPlanner,
    request: JobRequest,
    unix_millis: u64,
) -> Result<(JobId, Vec<Update>), OperationError> {
    check_ready(view)?;
    let jobs = &view.state.operator_settings.jobs;
    let (kind, table) = describe_request(&request);
    // Return the running job's id for these kinds. A second decommission would close the cluster again while the
    // first runs, and a replica tracks only one verification's marker.
    if matches!(kind, JobKind::Decommission | JobKind::Verify)
        && let Some(job) = jobs.iter().find(|job| job.kind == kind && job.is_running())
    {
        return Ok((job.id, Vec::new()));
    }

    let (stage, mut updates) = match request {
        JobRequest::Backup { table } => (backup::plan_first_stage(view, table.as_deref())?, Vec::new()),
        JobRequest::Restore(request) => restore::plan_first_stage(view, request, true)?,
        JobRequest::BatchLoad(request) => restore::plan_first_stage(view, request, false)?,
        JobRequest::Decommission => decommission::plan_first_stage(view)?,
        JobRequest::Verify => (JobStage::ComparingReplicas, Vec::new()),
        JobRequest::Recover(request) => (recover::plan_first_stage(view, partitions, request)?, Vec::new()),
    };
    let id = jobs.iter().map(|job| job.id + 1).fold(unix_millis, u64::max);
    let job = JobRecord { id, kind, table, stage };
    check_job_limits(view, &job)?;
    updates.push(build_job_update(view, job));
    Ok((id, updates))
}

/// Returns the job's kind, and its table if it has one.
fn describe_request(request: &JobRequest) -> (JobKind, Option<String>) {
    match request {
        JobRequest::Backup { table } => (JobKind::Backup, table.clone()),
        JobRequest::Restore(request) => (JobKind::Restore, Some(request.name.clone())),
        JobRequest::BatchLoad(request) => (JobKind::BatchLoad, Some(request.name.clone())),
        JobRequest::Decommission => (JobKind::Decommission, None),
        JobRequest::Verify => (JobKind::Verify, None),
        JobRequest::Recover(_) => (JobKind::Recover, None),
    }
}
