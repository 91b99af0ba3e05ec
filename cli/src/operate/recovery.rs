//! `drystone recover` and `drystone rebuild-state`: recoveries that the controller cannot prove safe, and that an
//! operator must therefore confirm.

use anyhow::Result;
use drystone_client::AdminClient;
use drystone_protocol::admin::{Confirmation, Rebuild};
use drystone_protocol::operations::{RecoverRequest, Recovery};

use crate::confirmation::ConfirmationArgs;
use crate::jobs;
use crate::output::{self, print_message, print_note};
use drystone_protocol::jobs::JobRequest;

/// A job stores its plans, and this many fit within the limit on the size of running jobs.
const MAX_PLANS_PER_JOB: usize = 1000;

#[derive(clap::Args)]
pub struct RecoverArgs {
    /// The partitions to recover, such as default/3 [default: every partition that is waiting for its voters]
    partitions: Vec<String>,
    #[command(flatten)]
    confirmation: ConfirmationArgs,
}

#[derive(clap::Args)]
pub struct RebuildStateArgs {
    /// Proceed even though missing hosts may have the only copies of some writes
    #[arg(long)]
    accept_loss: bool,
    #[command(flatten)]
    confirmation: ConfirmationArgs,
}

pub async fn recover_partitions(admin: &AdminClient, args: RecoverArgs) -> Result<()> {
    let RecoverArgs { partitions, confirmation } = args;

    // A request with an empty `confirm` list is a dry run.
    let proposals = admin.recover_partitions(&RecoverRequest { partitions, confirm: Vec::new() }).await?;
    if proposals.is_empty() {
        return output::print_result(&proposals, "No partition is waiting for its voters.");
    }

    for Recovery { partition, absent, host, from_backup, complete_until, .. } in &proposals {
        let absent_hosts = absent.iter().map(|host| &*host.0).collect::<Vec<_>>().join(" and ");
        let source = if *from_backup { "the newest backup".to_owned() } else { format!("the replica on {host}") };
        let consequence = match complete_until {
            Some(time) => format!("The best copy is {source}: writes after about {time} may be lost."),
            None => "No replica or backup contains a write: the partition would restart empty.".to_owned(),
        };
        print_note(format!("{partition} is waiting for {absent_hosts}. {consequence}"));
    }
    confirmation.require_confirmation(
        "Are those hosts permanently lost? If one returns, its replicas of these partitions are quarantined.",
    )?;

    let mut recoveries = Vec::new();
    for plans in proposals.chunks(MAX_PLANS_PER_JOB) {
        let request = JobRequest::Recover(RecoverRequest { partitions: Vec::new(), confirm: plans.to_vec() });
        recoveries.extend(jobs::run_job(admin, &request).await?.recoveries);
    }
    let text =
        format!("Recovered {} partitions. `drystone wait` returns when they are fully replicated.", proposals.len());
    output::print_result(&recoveries, text)
}

pub async fn rebuild_state(admin: &AdminClient, args: RebuildStateArgs) -> Result<()> {
    let RebuildStateArgs { accept_loss, confirmation } = args;

    // An unconfirmed request is a dry run.
    let Rebuild { cluster, partitions, hosts, missing } =
        admin.rebuild_state(Confirmation { confirmed: false, accept_loss }).await?;
    print_note(format!("{hosts} agents of cluster {cluster} have replicas of all {partitions} partitions."));
    for host in &missing {
        print_note(format!("{host} is not reporting. Make sure that it is not still serving."));
    }
    confirmation.require_confirmation("Rebuild the state from these agents? Writes pause for about a second.")?;

    admin.rebuild_state(Confirmation { confirmed: true, accept_loss }).await?;
    print_message("Rebuilding. `drystone wait` returns when it is done.")
}
