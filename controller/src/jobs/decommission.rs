//! A decommission stops writes, takes and verifies a final backup, and removes the instances' scale-in protection.
//!
//! The CLI then writes the marker that allows `terraform destroy`. No host's IAM role may write it.

use drystone_protocol::admin::{ErrorCode, OperationError};
use drystone_protocol::features::AGENT_DECOMMISSION_VERSION;
use drystone_protocol::jobs::JobId;

use super::backup::{BackupRun, list_tables_with_backups};
use super::{JobContext, JobOutput};
use crate::observe::ClusterView;
use crate::operations::decommission::{close_cluster, release_cluster};
use crate::plan::feature_version::describe_upgrade_blocker;
use crate::state::{JobStage, Update};

pub(super) fn plan_first_stage(view: &ClusterView) -> Result<(JobStage, Vec<Update>), OperationError> {
    if let Some(blocker) = describe_upgrade_blocker(view, AGENT_DECOMMISSION_VERSION) {
        let message = format!("a decommission needs feature version {AGENT_DECOMMISSION_VERSION}, but {blocker}");
        return Err(ErrorCode::FeatureUnavailable.with_message(message));
    }
    Ok((JobStage::StoppingWrites, close_cluster(view)?.updates))
}

pub(super) fn advance_write_stop(view: &ClusterView) -> JobOutput {
    if view.is_cluster_record_propagated() { JobStage::VerifyingFinalBackup.into() } else { JobOutput::Pending }
}

pub(super) fn start_final_backup(view: &ClusterView, job_id: JobId) -> BackupRun {
    BackupRun::for_tables(view, &list_tables_with_backups(view), job_id).with_verification()
}

pub(super) fn advance_final_backup(
    run: &mut BackupRun,
    context: &mut JobContext<'_>,
) -> Result<JobOutput, OperationError> {
    let Some(result) = run.advance(context)? else { return Ok(JobOutput::Pending) };
    let edit = release_cluster(context.view, true)?;
    Ok(JobOutput::Transition(JobStage::Succeeded(result), edit.updates))
}
