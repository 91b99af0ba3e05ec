//! Advances every running job, and holds the progress that is not stored.

use std::collections::BTreeMap;
use std::mem::{Discriminant, discriminant};
use std::time::Duration;

use drystone_protocol::admin::{BackUp, ErrorCode, OperationError};
use drystone_protocol::control::{FromAgent, Order};
use drystone_protocol::jobs::{JobId, JobKind, JobProgress, JobResult, JobState, JobStatus};
use drystone_protocol::operations::RecoverRequest;
use drystone_protocol::{HostId, Time};
use fastrand::Rng;

use super::backup::{self, BackupRun};
use super::recover::{self, RecoveryRun};
use super::verify::VerifyRun;
use super::{JobContext, JobOutput, decommission, restore};
use crate::observe::ClusterView;
use crate::operations::Edit;
use crate::operations::job_records::{build_job_update, build_unknown_job_error};
use crate::plan::partitions::PartitionPlanner;
use crate::state::{JobRecord, JobStage};

/// A controller of an older release leaves stored jobs untouched. A job that would replace data must not resume
/// when, long after a rollback, a newer release leads again.
const MAX_DESTRUCTIVE_JOB_AGE: Duration = Duration::from_hours(6);
/// Transient ids count up from here, far above any stored id.
const FIRST_TRANSIENT_ID: JobId = 1 << 62;

pub(crate) struct JobRunner {
    /// By job: the progress of its current stage.
    stage_runs: BTreeMap<JobId, StageRun>,
    transient_jobs: BTreeMap<JobId, JobRecord>,
    next_transient_id: JobId,
    /// The results of the jobs that this leader has finished, before they were shortened for the store.
    full_results: BTreeMap<JobId, JobResult>,
    rng: Rng,
}

struct StageRun {
    stage: Discriminant<JobStage>,
    work: StageTasks,
}

/// Each stage creates its work on first use.
#[derive(Default)]
struct StageTasks {
    backup: Option<BackupRun>,
    verification: Option<VerifyRun>,
    recovery: Option<RecoveryRun>,
}

impl JobRunner {
    pub fn new(random_seed: u64) -> Self {
        Self {
            stage_runs: BTreeMap::new(),
            transient_jobs: BTreeMap::new(),
            next_transient_id: FIRST_TRANSIENT_ID,
            full_results: BTreeMap::new(),
            rng: Rng::with_seed(random_seed),
        }
    }

    pub fn start_partition_backup(&mut self, view: &ClusterView, request: &BackUp) -> Result<JobId, OperationError> {
        Ok(self.add_transient_job(JobKind::Backup, backup::plan_partition_backup(view, request)?))
    }

    pub fn start_recovery_dry_run(
        &mut self,
        view: &ClusterView,
        partitions: &PartitionPlanner,
        request: RecoverRequest,
    ) -> Result<JobId, OperationError> {
        Ok(self.add_transient_job(JobKind::Recover, recover::plan_first_stage(view, partitions, request)?))
    }

    pub fn remove_transient_job(&mut self, id: JobId) {
        self.transient_jobs.remove(&id);
    }

    /// Passes the results in `report` to the jobs that ordered them. Returns whether `report` has any.
    pub fn handle_results(&mut self, host: &HostId, report: &FromAgent) -> bool {
        if report.backup_results.is_empty() && report.digests.is_empty() && report.recovery_reports.is_empty() {
            return false;
        }
        for StageRun { work, .. } in self.stage_runs.values_mut() {
            if let Some(run) = &mut work.backup {
                run.handle_results(&report.backup_results);
            }
            if let Some(run) = &mut work.verification {
                run.handle_digests(host, &report.digests);
            }
            if let Some(run) = &mut work.recovery {
                run.handle_reports(&report.recovery_reports);
            }
        }
        true
    }

    /// Appends the jobs' orders to `orders`, and returns the first edit that any of them needs.
    /// Stored jobs advance only if `can_edit` is set.
    pub fn step_jobs(
        &mut self,
        view: &ClusterView,
        partitions: &PartitionPlanner,
        orders: &mut Vec<(HostId, Order)>,
        can_edit: bool,
        now: Time,
        unix_millis: u64,
    ) -> Option<Edit> {
        let stored_jobs = &view.state.operator_settings.jobs;
        let is_running = |id: &JobId| {
            let job = self.transient_jobs.get(id).or_else(|| stored_jobs.iter().find(|job| job.id == *id));
            job.is_some_and(JobRecord::is_running)
        };
        self.stage_runs.retain(|id, _| is_running(id));
        self.full_results.retain(|id, _| stored_jobs.iter().any(|job| job.id == *id));
        // Until the agents have reconnected, every partition would appear to have no master.
        if view.startup_grace.is_some() {
            return None;
        }

        let mut context = JobContext { view, partitions, orders, rng: &mut self.rng, now };
        for job in self.transient_jobs.values_mut().filter(|job| job.is_running()) {
            if let JobOutput::Transition(stage, _) = advance_job(job, &mut self.stage_runs, &mut context) {
                job.stage = stage;
            }
        }
        // While an edit is pending, a job would validate its next step against state that is about to change.
        if !can_edit {
            return None;
        }

        let mut first_edit = None;
        for job in stored_jobs.iter().filter(|job| job.is_running()) {
            let output = match check_age(job, unix_millis) {
                Err(error) if !self.stage_runs.contains_key(&job.id) => JobStage::Failed(error).into(),
                _ => advance_job(job, &mut self.stage_runs, &mut context),
            };
            match output {
                JobOutput::Pending => {}
                _ if first_edit.is_some() => {}
                JobOutput::Edit(edit) => first_edit = Some(edit),
                JobOutput::Transition(stage, mut updates) => {
                    // A later stage carries only the shortened result, which must not replace the full one.
                    if let JobStage::Succeeded(result) = &stage
                        && !result.is_truncated
                    {
                        self.full_results.insert(job.id, result.clone());
                    }
                    let next_job = JobRecord { id: job.id, kind: job.kind, table: job.table.clone(), stage };
                    let message = describe_transition(&next_job);
                    updates.push(build_job_update(view, next_job));
                    first_edit = Some(Edit { updates, message });
                }
            }
        }
        first_edit
    }

    pub fn get_job(&self, view: &ClusterView, id: JobId) -> Result<JobStatus, OperationError> {
        let stored_job = view.state.operator_settings.jobs.iter().find(|job| job.id == id);
        let job = stored_job.or(self.transient_jobs.get(&id)).ok_or_else(|| build_unknown_job_error(id))?;
        let mut status = self.build_job_status(view, job);
        if let JobState::Succeeded { result } = &mut status.state
            && let Some(full_result) = self.full_results.get(&id)
        {
            result.clone_from(full_result);
        }
        Ok(status)
    }

    /// Lists the stored jobs, oldest first, with their stored results.
    pub fn list_jobs(&self, view: &ClusterView) -> Vec<JobStatus> {
        let mut jobs: Vec<_> =
            view.state.operator_settings.jobs.iter().map(|job| self.build_job_status(view, job)).collect();
        jobs.sort_by_key(|job| job.id);
        jobs
    }

    fn add_transient_job(&mut self, kind: JobKind, stage: JobStage) -> JobId {
        let id = self.next_transient_id;
        self.next_transient_id += 1;
        self.transient_jobs.insert(id, JobRecord { id, kind, table: None, stage });
        id
    }

    fn build_job_status(&self, view: &ClusterView, job: &JobRecord) -> JobStatus {
        let state = match &job.stage {
            JobStage::Succeeded(result) => JobState::Succeeded { result: result.clone() },
            JobStage::Failed(failure) => JobState::Failed { failure: failure.clone() },
            JobStage::Loading { table_id, result } => {
                let progress = restore::measure_load(view, *table_id, result);
                JobState::Running { progress: JobProgress { stage: describe_stage(&job.stage).to_owned(), ..progress } }
            }
            stage => {
                let stage_run = self.stage_runs.get(&job.id).filter(|run| run.stage == discriminant(stage));
                let (done_partitions, total_partitions) = stage_run.map_or((0, 0), |run| run.work.count_partitions());
                let stage = describe_stage(stage).to_owned();
                JobState::Running { progress: JobProgress { stage, done_partitions, total_partitions, warning: None } }
            }
        };
        JobStatus { id: job.id, kind: job.kind, table: job.table.clone(), state }
    }
}

impl StageTasks {
    /// Returns the number of finished partitions, and the total.
    fn count_partitions(&self) -> (usize, usize) {
        let backup_counts = self.backup.as_ref().map(BackupRun::count_partitions);
        let verification_counts = self.verification.as_ref().map(VerifyRun::count_partitions);
        let recovery_counts = self.recovery.as_ref().map(RecoveryRun::count_partitions);
        backup_counts.or(verification_counts).or(recovery_counts).unwrap_or_default()
    }
}

fn advance_job(job: &JobRecord, stage_runs: &mut BTreeMap<JobId, StageRun>, context: &mut JobContext<'_>) -> JobOutput {
    let stage = discriminant(&job.stage);
    if stage_runs.get(&job.id).is_some_and(|run| run.stage != stage) {
        stage_runs.remove(&job.id);
    }
    let new_run = || StageRun { stage, work: StageTasks::default() };
    let StageRun { work, .. } = stage_runs.entry(job.id).or_insert_with(new_run);

    // A stored job's id is its backup round, so a stage that runs again adds to the same restore point.
    let view = context.view;
    let result = match &job.stage {
        JobStage::BackingUp { table_ids } => {
            let run = work.backup.get_or_insert_with(|| BackupRun::for_tables(view, table_ids, job.id));
            backup::advance_backup(run, context)
        }
        JobStage::BackingUpPartition { partition, round } => {
            let run = work.backup.get_or_insert_with(|| BackupRun::for_partition(*partition, *round));
            backup::advance_backup(run, context)
        }
        JobStage::BackingUpReplacedTable { request } => {
            let run =
                work.backup.get_or_insert_with(|| BackupRun::for_tables(view, request.replaces.as_slice(), job.id));
            restore::advance_undo_backup(run, request, context)
        }
        JobStage::Loading { table_id, result } => restore::advance_load(view, *table_id, result),
        JobStage::StoppingWrites => Ok(decommission::advance_write_stop(view)),
        JobStage::VerifyingFinalBackup => {
            let run = work.backup.get_or_insert_with(|| decommission::start_final_backup(view, job.id));
            decommission::advance_final_backup(run, context)
        }
        JobStage::ComparingReplicas => {
            Ok(work.verification.get_or_insert_with(|| VerifyRun::new(view, context.now)).advance(context))
        }
        JobStage::Recovering { targets } => {
            work.recovery.get_or_insert_with(|| RecoveryRun::new(targets)).advance(context)
        }
        JobStage::Succeeded(_) | JobStage::Failed(_) => Ok(JobOutput::Pending),
    };
    result.unwrap_or_else(|error| JobStage::Failed(error).into())
}

fn check_age(job: &JobRecord, unix_millis: u64) -> Result<(), OperationError> {
    let is_destructive = matches!(job.stage, JobStage::BackingUpReplacedTable { .. } | JobStage::Recovering { .. });
    if is_destructive && Duration::from_millis(unix_millis.saturating_sub(job.id)) > MAX_DESTRUCTIVE_JOB_AGE {
        let max_age = humantime::format_duration(MAX_DESTRUCTIVE_JOB_AGE);
        let message = format!("the job was not resumed, because it started more than {max_age} ago: start it again");
        return Err(ErrorCode::Cancelled.with_message(message));
    }
    Ok(())
}

fn describe_stage(stage: &JobStage) -> &'static str {
    match stage {
        JobStage::BackingUp { .. } | JobStage::BackingUpPartition { .. } => "backing up",
        JobStage::BackingUpReplacedTable { .. } => "backing up the table to be replaced",
        JobStage::Loading { .. } => "loading",
        JobStage::StoppingWrites => "stopping writes",
        JobStage::VerifyingFinalBackup => "taking and verifying the final backup",
        JobStage::ComparingReplicas => "comparing replicas",
        JobStage::Recovering { .. } => "recovering",
        JobStage::Succeeded(_) => "finished",
        JobStage::Failed(_) => "failed",
    }
}

fn describe_transition(job: &JobRecord) -> String {
    let detail = match &job.stage {
        JobStage::Failed(error) => format!(": {error}"),
        JobStage::Loading { result: JobResult { backup_error: Some(error), .. }, .. } => {
            format!(", without a backup of the latest writes: {error}")
        }
        JobStage::Succeeded(JobResult { failed_partition_count: count @ 1.., .. }) => {
            format!(", and {count} partitions failed verification")
        }
        _ => String::new(),
    };
    format!("{} job {}: {}{detail}", job.kind, job.id, describe_stage(&job.stage))
}
