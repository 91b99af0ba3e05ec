//! Subcommands that move data into and out of a cluster.

mod backup;
mod batch;
mod catalog;
mod decommission;
mod input;
mod propagation;
mod transfer;
mod verify;

use anyhow::{Context, Result};
use drystone_client::AdminClient;
use drystone_protocol::admin::{Status, TableStatus};

#[derive(clap::Subcommand)]
pub enum DataCommand {
    /// Create, list, verify or restore backups
    #[command(subcommand)]
    Backup(backup::BackupCommand),
    /// Write keys from files, RocksDB or a running Redis into a table
    Import(transfer::ImportArgs),
    /// Export a table as JSON Lines, which `import` reads back without loss
    Export(transfer::ExportArgs),
    /// Build, load or roll back the versions of a read-only table
    #[command(subcommand)]
    Batch(batch::BatchCommand),
    /// Stop all writes, create and verify a final backup, and allow the group to be destroyed
    #[command(after_help = "Examples:\n  drystone decommission\n  drystone decommission --undo")]
    Decommission(decommission::DecommissionArgs),
}

pub async fn run_command(admin: &AdminClient, command: DataCommand) -> Result<()> {
    match command {
        DataCommand::Backup(command) => backup::run_command(admin, command).await,
        DataCommand::Import(args) => transfer::import_table(admin, args).await,
        DataCommand::Export(args) => transfer::export_table(admin, args).await,
        DataCommand::Batch(command) => batch::run_command(admin, command).await,
        DataCommand::Decommission(args) => decommission::decommission_cluster(admin, args).await,
    }
}

fn find_table<'a>(status: &'a Status, name: &str) -> Result<&'a TableStatus> {
    let table = status.tables.iter().find(|table| table.name == name);
    table.with_context(|| {
        format!("there is no table named {name}: see `drystone table list`, or `drystone table create`")
    })
}
