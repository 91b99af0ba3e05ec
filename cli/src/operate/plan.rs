//! `drystone plan`: previews the placement of a live cluster or of a saved status document.

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use drystone_client::AdminClient;
use drystone_controller::status::preview;
use drystone_protocol::admin::Status;

use crate::output;

const MAX_FILE_BYTES: u64 = 64 << 20;

#[derive(clap::Args)]
pub struct PlanArgs {
    /// The output of `drystone status --json`, optionally with hosts added or removed, or - for standard input [default: the live cluster]
    file: Option<PathBuf>,
    /// Preview the live cluster with this many hosts
    #[arg(long, value_name = "N", conflicts_with = "file")]
    hosts: Option<usize>,
}

pub async fn print_plan(admin: &AdminClient, PlanArgs { file, hosts }: PlanArgs) -> Result<()> {
    let current_status = if let Some(path) = file {
        read_status_file(&path).with_context(|| format!("cannot read {}", path.display()))?
    } else if let Some(host_count) = hosts {
        admin.preview_resize(host_count).await?
    } else {
        admin.get_status().await?
    };

    let planned_status = preview::preview_placement(current_status.clone()).map_err(|reason| anyhow!(reason))?;
    output::print_result_with(&planned_status, |planned_status, writer| {
        write_plan(&current_status, planned_status, writer)
    })
}

fn read_status_file(path: &Path) -> Result<Status> {
    let reader: Box<dyn Read> =
        if path == Path::new("-") { Box::new(io::stdin()) } else { Box::new(std::fs::File::open(path)?) };
    let text = io::read_to_string(reader.take(MAX_FILE_BYTES))?;
    ensure!((text.len() as u64) < MAX_FILE_BYTES, "the file must be smaller than {} MiB", MAX_FILE_BYTES >> 20);

    let status: Status = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .context("the file is not a status document from `drystone status --json`")?;
    ensure!(
        !status.hosts.is_empty() && !status.tables.is_empty(),
        "the status document must list at least one host and one table"
    );
    Ok(status)
}

fn write_plan(current_status: &Status, planned_status: &Status, writer: &mut dyn Write) -> io::Result<()> {
    writeln!(writer, "HOST\tZONE\tRACK\tMASTERS\tREPLICAS")?;
    let current_loads = current_status.get_host_loads();
    let planned_loads = planned_status.get_host_loads();
    for host in &planned_status.hosts {
        let (old_masters, old_replicas) = current_loads.get(&host.id).copied().unwrap_or_default();
        let (new_masters, new_replicas) = planned_loads.get(&host.id).copied().unwrap_or_default();
        let rack = host.rack.as_deref().unwrap_or("-");
        write!(writer, "{}\t{}\t{rack}\t", host.id, host.zone)?;
        writeln!(writer, "{old_masters} -> {new_masters}\t{old_replicas} -> {new_replicas}")?;
    }

    let mut new_replica_count = 0;
    let mut master_change_count = 0;
    for (old_partition, new_partition) in current_status.iter_partitions().zip(planned_status.iter_partitions()) {
        new_replica_count += new_partition
            .iter_hosts()
            .filter(|new_host| old_partition.iter_hosts().all(|old_host| old_host != *new_host))
            .count();
        if old_partition.master != new_partition.master {
            master_change_count += 1;
        }
    }
    writeln!(writer, "\n{new_replica_count} replicas would be built, and {master_change_count} masters would change.")
}
