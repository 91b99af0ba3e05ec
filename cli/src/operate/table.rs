//! `drystone table`: creates, lists, alters and drops tables.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use drystone_client::AdminClient;
use drystone_protocol::operations::{Operation, TableSettings};
use drystone_protocol::{Durability, TableKind};

use super::{format, run_operation};
use crate::confirmation::ConfirmationArgs;
use crate::{options, output};

/// The timeout for every partition of a new table to get a master, which is fast unless hosts are missing.
const TABLE_STARTUP_TIMEOUT: Duration = Duration::from_mins(1);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(clap::Subcommand)]
pub enum TableCommand {
    /// Create a table. Clients select it with their user name: redis://NAME:PASSWORD@HOST
    #[command(
        after_help = "Examples:\n  drystone table create users --partitions 64\n  drystone table create pages --kind cache"
    )]
    Create {
        name: String,
        /// A `cache` table has one replica and no backups, and a partition that is lost or moved restarts empty
        #[arg(long, default_value = "replicated", value_parser = ["replicated", "cache"])]
        kind: String,
        /// The number of partitions. Only a restore can change it [default: the controller's --partitions, normally 256]
        #[arg(long)]
        partitions: Option<u32>,
        #[command(flatten)]
        settings: TableSettingArgs,
    },
    /// List the tables
    #[command(after_help = "Example:\n  drystone table list")]
    List,
    /// Change a table's settings while it is online
    #[command(after_help = "Example:\n  drystone table alter users --durability semi-sync --option compression=zstd")]
    Alter {
        name: String,
        #[command(flatten)]
        settings: TableSettingArgs,
    },
    /// Cancel a restore or a batch load that is in progress
    #[command(after_help = "Example:\n  drystone table cancel-load scores")]
    CancelLoad { name: String },
    /// Delete a table and its data. Its backups stay in the bucket
    #[command(after_help = "Example:\n  drystone table drop users")]
    Drop {
        name: String,
        #[command(flatten)]
        confirmation: ConfirmationArgs,
    },
}

#[derive(clap::Args)]
pub struct TableSettingArgs {
    /// The number of replicas of each partition. A new table defaults to the first table's initial count, normally 3
    #[arg(long)]
    replicas: Option<u32>,
    /// When writes are acknowledged: sync, semi-sync or async. A new table defaults to sync
    #[arg(long)]
    durability: Option<Durability>,
    /// A RocksDB option: compression, block_size, write_buffer_size, target_file_size_base
    /// or level0_file_num_compaction_trigger
    #[arg(long = "option", value_name = "NAME=VALUE", value_delimiter = ',', value_parser = options::parse_name_value)]
    options: Vec<(String, String)>,
}

impl From<TableSettingArgs> for TableSettings {
    fn from(TableSettingArgs { replicas, durability, options }: TableSettingArgs) -> Self {
        Self { replicas, durability, options: options.into_iter().collect() }
    }
}

pub async fn run_command(admin: &AdminClient, command: TableCommand) -> Result<()> {
    match command {
        TableCommand::Create { name, kind, partitions, settings } => {
            let kind = if kind == "cache" { TableKind::Cache } else { TableKind::Replicated };
            let operation = Operation::CreateTable { name: name.clone(), kind, partitions, settings: settings.into() };
            run_operation(admin, operation).await?;

            tokio::time::timeout(TABLE_STARTUP_TIMEOUT, wait_for_masters(admin, &name)).await.with_context(|| {
                let timeout = humantime::format_duration(TABLE_STARTUP_TIMEOUT);
                format!("some partitions of table {name} have no master after {timeout}: see `drystone status`")
            })?
        }
        TableCommand::List => {
            let status = admin.get_status().await?;
            output::print_result_with(&status.tables, |_, writer| format::write_tables(&status, writer))
        }
        TableCommand::CancelLoad { name } => run_operation(admin, Operation::CancelLoad { name }).await,
        TableCommand::Alter { name, settings } => {
            let has_changes =
                settings.replicas.is_some() || settings.durability.is_some() || !settings.options.is_empty();
            ensure!(has_changes, "nothing to alter: pass --replicas, --durability or --option");
            run_operation(admin, Operation::AlterTable { name, settings: settings.into() }).await
        }
        TableCommand::Drop { name, confirmation } => {
            let status = admin.get_status().await?;
            ensure!(status.tables.iter().any(|table| table.name == name), "there is no table named {name}");
            confirmation
                .require_confirmation(&format!("Drop table {name}, and delete all its data from the hosts?"))?;
            run_operation(admin, Operation::DropTable { name }).await
        }
    }
}

/// Polls the status until every partition of `table_name` has a master.
async fn wait_for_masters(admin: &AdminClient, table_name: &str) -> Result<()> {
    loop {
        let status = admin.get_status().await?;
        let has_all_masters = status
            .tables
            .iter()
            .filter(|table| table.name == table_name)
            .flat_map(|table| &table.partitions)
            .all(|partition| partition.master.is_some());
        if has_all_masters {
            return Ok(());
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
