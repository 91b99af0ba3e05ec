//! `drystone job`, and the progress display of every subcommand that starts a job.

use std::cell::RefCell;

use anyhow::{Context, Result, ensure};
use drystone_backup::DECOMMISSIONED_MARKER;
use drystone_client::AdminClient;
use drystone_protocol::jobs::{JobId, JobKind, JobProgress, JobRequest, JobResult, JobState, JobStatus};
use drystone_protocol::operations::Operation;

use crate::bucket_url::BucketUrl;
use crate::exit::CheckFailed;
use crate::output;
use crate::progress::ProgressReporter;

#[derive(clap::Subcommand)]
pub enum JobCommand {
    /// List the running and the most recent jobs
    #[command(after_help = "Example:\n  drystone job list")]
    List,
    /// Show a job's progress until it ends
    #[command(after_help = "Example:\n  drystone job wait 1799400000000")]
    Wait { id: JobId },
    /// Stop a running job
    #[command(after_help = "Example:\n  drystone job cancel 1799400000000")]
    Cancel { id: JobId },
}

pub async fn run_command(admin: &AdminClient, command: JobCommand) -> Result<()> {
    match command {
        JobCommand::List => output::print_result_with(&admin.list_jobs().await?, |jobs, writer| {
            writeln!(writer, "ID\tKIND\tTABLE\tSTATE")?;
            for JobStatus { id, kind, table, state } in jobs {
                writeln!(writer, "{id}\t{kind}\t{}\t{}", table.as_deref().unwrap_or("-"), describe_state(state))?;
            }
            Ok(())
        }),
        JobCommand::Wait { id } => {
            let result = wait_for_job(admin, id).await?;
            if admin.get_job(id).await?.kind == JobKind::Decommission {
                write_decommission_marker(admin).await?;
            }
            let print_result = output::print_result(&result, format!("Job {id} {}.", describe_result(&result)));
            check_verification(&result)?;
            print_result
        }
        JobCommand::Cancel { id } => {
            output::print_message(admin.apply_operation(&Operation::CancelJob { id }).await?.message)
        }
    }
}

/// Starts a job and shows its progress until it ends. The job continues if this process exits.
pub async fn run_job(admin: &AdminClient, request: &JobRequest) -> Result<JobResult> {
    wait_for_job(admin, admin.start_job(request).await?.id).await
}

/// Completes a decommission job. The marker allows `terraform destroy`, so only an operator's credentials may write it.
pub async fn write_decommission_marker(admin: &AdminClient) -> Result<()> {
    let status = admin.get_status().await?;
    ensure!(status.decommissioned, "the cluster was reopened or closed again: run `drystone decommission`");
    let url = status.backups.context("no host has reported the backup URL")?;
    let bucket = BucketUrl::parse(&url)?.open().await?;
    let result = bucket.put(DECOMMISSIONED_MARKER, status.cluster.into_bytes()).await;
    result.with_context(|| format!("cannot write the decommission marker to {url}"))
}

/// Fails with exit code 4 if the job has found a partition whose replicas could not be shown to match.
pub fn check_verification(result: &JobResult) -> Result<()> {
    let JobResult { failed_partition_count, partition_count, .. } = result;
    ensure!(
        *failed_partition_count == 0,
        CheckFailed(format!("{failed_partition_count} of {partition_count} partitions failed"))
    );
    Ok(())
}

pub async fn wait_for_job(admin: &AdminClient, id: JobId) -> Result<JobResult> {
    // Each stage has its own label and total, so it gets its own progress bar.
    let current_display: RefCell<Option<((String, usize), ProgressReporter)>> = RefCell::default();
    let show_progress = |progress: &JobProgress| {
        let display_key = (progress.stage.clone(), progress.total_partitions);
        let mut current_display = current_display.borrow_mut();
        current_display.take_if(|(key, _)| *key != display_key);
        let (_, reporter) = current_display.get_or_insert_with(|| (display_key, create_reporter(id, progress)));
        reporter.set_progress(progress.done_partitions as u64, progress.warning.clone().unwrap_or_default());
    };
    admin.wait_for_job(id, show_progress).await
}

fn create_reporter(id: JobId, progress: &JobProgress) -> ProgressReporter {
    let label = format!("Job {id}: {}", progress.stage);
    match progress.total_partitions {
        0 => ProgressReporter::new_indeterminate(&label),
        total => ProgressReporter::new(&label, "partitions", Some(total as u64)),
    }
}

fn describe_state(state: &JobState) -> String {
    match state {
        JobState::Running { progress: JobProgress { stage, total_partitions: 0, .. } } => stage.clone(),
        JobState::Running { progress: JobProgress { stage, done_partitions, total_partitions, .. } } => {
            format!("{stage}, {done_partitions} of {total_partitions} partitions")
        }
        JobState::Succeeded { result } => describe_result(result),
        JobState::Failed { failure } => format!("failed: {failure}"),
    }
}

fn describe_result(result: &JobResult) -> String {
    match result {
        JobResult { failed_partition_count: count @ 1.., .. } => {
            format!("finished, and {count} partitions failed verification")
        }
        JobResult { backup_error: Some(error), .. } => {
            format!("finished, without a backup of the replaced table: {error}")
        }
        _ => "finished".to_owned(),
    }
}
