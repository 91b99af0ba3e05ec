//! `drystone decommission`: stops writes and verifies a final backup, so that a cluster with data can be destroyed.

use anyhow::{Context, Result};
use drystone_backup::DECOMMISSIONED_MARKER;
use drystone_client::{AdminClient, AdminError};
use drystone_protocol::admin::ErrorCode;
use drystone_protocol::features::AGENT_DECOMMISSION_VERSION;
use drystone_protocol::jobs::JobRequest;
use drystone_protocol::operations::Operation;

use super::catalog::format_time;
use super::propagation;
use crate::bucket_url::BucketUrl;
use crate::confirmation::ConfirmationArgs;
use crate::jobs;
use crate::output::{print_message, print_note};

#[derive(clap::Args)]
pub struct DecommissionArgs {
    /// Accept writes again, and protect the remaining instances
    #[arg(long)]
    undo: bool,
    #[command(flatten)]
    confirmation: ConfirmationArgs,
}

pub async fn decommission_cluster(admin: &AdminClient, args: DecommissionArgs) -> Result<()> {
    let status = admin.get_status().await?;
    let url = status.backups.context("no host has reported the backup URL")?;
    let bucket = BucketUrl::parse(&url)?.open().await?;

    if args.undo {
        bucket.delete(DECOMMISSIONED_MARKER).await?;
        let result = admin.apply_operation(&Operation::Reopen).await?;
        propagation::wait_for_table_propagation(admin).await?;
        return print_message(result.message);
    }

    let prompt = format!("Stop all writes to cluster {}, so that it can be destroyed?", status.cluster);
    args.confirmation.require_confirmation(&prompt)?;
    // The marker of an earlier decommission must not outlive a failure of this one. Below that feature version, the
    // controller refuses the job, and the marker stays valid.
    if status.feature_version >= AGENT_DECOMMISSION_VERSION {
        bucket.delete(DECOMMISSIONED_MARKER).await.with_context(|| format!("this machine needs access to {url}"))?;
    }

    let job = admin.start_job(&JobRequest::Decommission).await?;
    let result = jobs::wait_for_job(admin, job.id).await.map_err(|error| match error.downcast_ref() {
        Some(AdminError::JobFailed(failure)) if failure.code != ErrorCode::Cancelled => {
            error.context("writes are stopped, but the cluster is not ready to destroy. Run this again, or with --undo")
        }
        _ => error,
    })?;
    jobs::write_decommission_marker(admin).await?;
    for backup in result.backups {
        print_note(format!("{} is backed up and verified, as of {}.", backup.table, format_time(backup.taken_at)));
    }
    print_message(format!(
        "The cluster can be destroyed. To restore a table: drystone backup restore --from {url} --table NAME"
    ))
}
