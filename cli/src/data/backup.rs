//! `drystone backup`: creates, lists, verifies, restores and prunes backups.

use anyhow::{Context, Result};
use bytesize::ByteSize;
use drystone_client::AdminClient;
use drystone_protocol::jobs::{JobRequest, JobResult, TableBackup};
use drystone_protocol::operations::{LoadRequest, TableSettings};
use drystone_protocol::{LoadSource, TableKind, get_unix_millis};
use serde::Serialize;
use serde_json::json;

use super::catalog::{self, BackupCatalog, BackupLocationArgs, CatalogEntry, RestorePoint, format_time};
use super::{find_table, verify};
use crate::confirmation::ConfirmationArgs;
use crate::{jobs, options, output};

#[derive(clap::Subcommand)]
pub enum BackupCommand {
    /// Back up all writes up to now. An unchanged partition uploads nothing
    #[command(after_help = "Example:\n  drystone backup now --table users")]
    Now {
        /// The table to back up [default: all except cache tables]
        #[arg(long)]
        table: Option<String>,
    },
    /// List the times that tables can be restored to
    #[command(after_help = "Examples:\n  drystone backup list\n  drystone backup list --from s3://bucket/prod")]
    List {
        /// The table to list [default: all]
        #[arg(long)]
        table: Option<String>,
        #[command(flatten)]
        location: BackupLocationArgs,
    },
    /// Download a backup to this machine, a few partitions at a time, and check every file and block
    #[command(after_help = "Example:\n  drystone backup verify --table users")]
    Verify {
        /// The table to verify [default: all]
        #[arg(long)]
        table: Option<String>,
        #[command(flatten)]
        restore_point: RestorePointArgs,
    },
    /// Create or replace a table from a backup. It is served under its name once all partitions are ready
    #[command(after_help = "Examples:
  drystone backup restore --from s3://bucket/prod --table users       # into a new cluster
  drystone backup restore --table users --as users-copy --partitions 64
  drystone backup restore --table users --at 2027-01-31T09:30:00Z     # to an earlier time")]
    Restore(RestoreArgs),
    /// Delete the backups of this cluster's tables that were dropped, or that a restore replaced
    #[command(after_help = "Example:\n  drystone backup prune")]
    Prune(ConfirmationArgs),
}

#[derive(clap::Args)]
pub struct RestorePointArgs {
    #[command(flatten)]
    location: BackupLocationArgs,
    /// Use the last backup at or before this time, in UTC [default: the newest]
    #[arg(long = "at", value_name = "TIME", value_parser = catalog::parse_time)]
    target_time: Option<u64>,
}

#[derive(clap::Args)]
pub struct RestoreArgs {
    /// The table's name in the backup
    #[arg(long)]
    table: String,
    /// The name of the restored table [default: the same as --table]
    #[arg(long = "as", value_name = "NAME")]
    target_name: Option<String>,
    #[command(flatten)]
    restore_point: RestorePointArgs,
    /// The number of partitions [default: as in the backup]
    #[arg(long, value_name = "N", value_parser = options::build_partition_count_parser())]
    partitions: Option<u32>,
    /// The number of replicas of each partition [default: as in the backup]
    #[arg(long)]
    replicas: Option<u32>,
    #[command(flatten)]
    confirmation: ConfirmationArgs,
}

/// The result of `backup now` for one table.
#[derive(Serialize)]
struct BackupSummary {
    table: String,
    time: String,
    uploaded_bytes: u64,
}

/// One row of `backup list`.
#[derive(Serialize)]
struct RestorePointRow {
    cluster: String,
    table: String,
    kind: TableKind,
    partitions: u32,
    time: String,
}

pub async fn run_command(admin: &AdminClient, command: BackupCommand) -> Result<()> {
    match command {
        BackupCommand::Now { table } => back_up_tables(admin, table).await,
        BackupCommand::List { table, location } => list_restore_points(admin, table.as_deref(), &location).await,
        BackupCommand::Verify { table, restore_point } => {
            let RestorePointArgs { location, target_time } = restore_point;
            let reports = verify::verify_backups(admin, table.as_deref(), &location, target_time).await?;
            let print_result =
                output::print_result_with(&reports, |reports, writer| verify::write_reports(reports, writer));
            verify::ensure_no_problems(&reports)?;
            print_result
        }
        BackupCommand::Restore(args) => restore_table(admin, args).await,
        BackupCommand::Prune(confirmation) => prune_backups(admin, &confirmation).await,
    }
}

async fn back_up_tables(admin: &AdminClient, table: Option<String>) -> Result<()> {
    let result = jobs::run_job(admin, &JobRequest::Backup { table }).await?;
    let summarize_backup = |backup: TableBackup| BackupSummary {
        table: backup.table,
        time: format_time(backup.taken_at),
        uploaded_bytes: backup.uploaded_bytes,
    };
    let summaries: Vec<BackupSummary> = result.backups.into_iter().map(summarize_backup).collect();
    if result.is_truncated {
        eprintln!("Every table is backed up. The leader has changed, so only some are listed.");
    }
    output::print_result_with(&summaries, |summaries, writer| {
        for BackupSummary { table, time, uploaded_bytes } in summaries {
            writeln!(writer, "{table}\tis backed up as of {time}\t{} uploaded", ByteSize(*uploaded_bytes))?;
        }
        Ok(())
    })
}

async fn list_restore_points(
    admin: &AdminClient,
    table_name: Option<&str>,
    location: &BackupLocationArgs,
) -> Result<()> {
    let mut rows = Vec::new();
    for CatalogEntry { backups, description, history } in location.load_catalog(admin, table_name).await?.entries {
        for backup_time in history.list_restore_points() {
            rows.push(RestorePointRow {
                cluster: backups.cluster.to_string(),
                table: description.name.clone(),
                kind: description.kind,
                partitions: description.partition_count,
                time: format_time(backup_time),
            });
        }
    }

    output::print_result_with(&rows, |rows, writer| {
        writeln!(writer, "CLUSTER\tTABLE\tKIND\tPARTITIONS\tTIME")?;
        for RestorePointRow { cluster, table, kind, partitions, time } in rows {
            writeln!(writer, "{cluster}\t{table}\t{kind}\t{partitions}\t{time}")?;
        }
        Ok(())
    })
}

async fn restore_table(admin: &AdminClient, args: RestoreArgs) -> Result<()> {
    let status = admin.get_status().await?;
    let target_name = args.target_name.unwrap_or_else(|| args.table.clone());
    let BackupCatalog { url, entries, .. } = args.restore_point.location.load_catalog(admin, Some(&args.table)).await?;
    let restore_point = catalog::select_restore_point(entries, args.restore_point.target_time, &status.cluster)
        .await
        .with_context(|| format!("cannot restore {}", args.table))?;

    // The marker keeps retention and `backup prune` from deleting this backup during the restore.
    let RestorePoint { backups, description, manifests } = &restore_point;
    let taken_at = restore_point.get_time();
    backups.write_restore_marker(taken_at).await;

    let time_text = format_time(taken_at);
    let size = ByteSize(restore_point.get_total_bytes());
    let source_text = format!("{} of cluster {}, as of {time_text} ({size})", args.table, backups.cluster);
    let existing_table = find_table(&status, &target_name).ok();
    if existing_table.is_some() {
        let prompt = format!("Replace table {target_name}, and all its data, with {source_text}?");
        args.confirmation.require_confirmation(&prompt)?;
    }

    let partition_count = args.partitions.unwrap_or(description.partition_count);
    let checksums = manifests.iter().map(|(summary, _)| summary.checksum).collect();
    let request = LoadRequest {
        name: target_name.clone(),
        kind: description.kind,
        partitions: partition_count,
        source: LoadSource { url, cluster: Some(backups.cluster), table_id: backups.table, checksums, taken_at },
        settings: TableSettings {
            replicas: args.replicas.or(Some(description.replication_factor)),
            durability: Some(description.durability),
            options: description.options.clone(),
        },
        replaces: existing_table.map(|table| table.id),
    };
    let JobResult { backups: undo_backups, backup_error, .. } =
        jobs::run_job(admin, &JobRequest::Restore(request)).await?;
    if let Some(undo_backup) = undo_backups.first() {
        let undo_time = format_time(undo_backup.taken_at);
        eprintln!("To undo this: drystone backup restore --table {target_name} --at {undo_time}");
    }
    if let Some(error) = backup_error {
        eprintln!("The latest writes to {target_name} could not be backed up first: {error}");
    }

    let result = json!({
        "table": target_name,
        "partitions": partition_count,
        "cluster": backups.cluster.to_string(),
        "time": time_text,
    });
    output::print_result(&result, format!("Restored table {target_name} from {source_text}."))
}

async fn prune_backups(admin: &AdminClient, confirmation: &ConfirmationArgs) -> Result<()> {
    let BackupCatalog { mut entries, cluster_status, .. } =
        BackupLocationArgs::default().load_catalog(admin, None).await?;
    entries.retain(|entry| cluster_status.as_ref().is_some_and(|status| status.dropped.contains(&entry.backups.table)));
    if entries.is_empty() {
        return output::print_result(&json!({"deleted": []}), "No dropped or replaced table has backups.");
    }

    for entry in &entries {
        output::print_note(format!("{} ({})", entry.description.name, entry.describe_latest_backup()));
    }
    confirmation.require_confirmation("These tables were dropped or replaced. Delete their backups permanently?")?;

    let mut deleted_tables = Vec::new();
    for CatalogEntry { backups, description, .. } in entries {
        if backups.delete_all(get_unix_millis()).await? {
            deleted_tables.push(description.name);
        } else {
            output::print_note(format!(
                "Kept the backups of {}, because a restore has read them in the last day.",
                description.name
            ));
        }
    }
    let text = format!("Deleted the backups of {} tables.", deleted_tables.len());
    output::print_result(&json!({"deleted": deleted_tables}), text)
}
