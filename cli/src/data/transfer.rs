//! `drystone import` and `drystone export`: bulk transfers through the hosts' Redis ports.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use drystone_bulk::TableEndpoint;
use drystone_client::AdminClient;
use drystone_protocol::TableKind;
use drystone_protocol::admin::{HostState, TableStatus};
use indicatif::HumanCount;
use serde_json::json;

use super::find_table;
use super::input::InputArgs;
use crate::confirmation::ConfirmationArgs;
use crate::output;
use crate::progress::ProgressReporter;

const STDOUT_PATHS: [&str; 3] = ["-", "/dev/stdout", "/dev/fd/1"];

#[derive(clap::Args)]
#[command(
    after_help = "Imported keys overwrite existing ones, and the table's other keys are kept. Nothing is written if any row is invalid.

Examples:
  drystone import users users.csv --key id
  drystone import default redis://old-host:6379
  drystone import copy users.jsonl"
)]
pub struct ImportArgs {
    table: String,
    #[command(flatten)]
    input: InputArgs,
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  drystone export users --output users.jsonl")]
pub struct ExportArgs {
    table: String,
    /// The output file, which is created atomically when the export completes [default: standard output]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    confirmation: ConfirmationArgs,
}

pub async fn import_table(admin: &AdminClient, ImportArgs { table: table_name, input }: ImportArgs) -> Result<()> {
    let start_time = Instant::now();
    let (table, _) = resolve_table(admin, &table_name).await?;
    ensure!(
        table.kind != TableKind::Batch,
        "{table_name} is a batch table: use `drystone batch build` and `batch load`"
    );

    let records = input.read_sorted_records(None).await?;
    let row_count = records.row_count;

    // The table is resolved again, because the set of hosts may have changed while the input was read.
    let (table, endpoint) = resolve_table(admin, &table_name).await?;
    let progress = ProgressReporter::new("Writing", "keys", Some(row_count));
    let write_records = async {
        let key_count = drystone_bulk::import_records(records, &endpoint, progress.create_callback()).await?;
        ensure_table_not_replaced(admin, &table).await?;
        anyhow::Ok(key_count)
    };
    let key_count = write_records.await.context("only some of the keys were written; it is safe to import again")?;
    drop(progress);

    output::print_result(
        &json!({"table": table_name, "rows": row_count, "keys": key_count}),
        format!("Imported {} keys into {table_name} in {:.1?}.", HumanCount(key_count), start_time.elapsed()),
    )
}

pub async fn export_table(admin: &AdminClient, args: ExportArgs) -> Result<()> {
    let ExportArgs { table: table_name, output: output_path, confirmation } = args;
    let (table, endpoint) = resolve_table(admin, &table_name).await?;
    let write_records = async |writer: &mut (dyn Write + Send)| {
        let progress = ProgressReporter::new("Exporting", "keys", None);
        let key_count = drystone_bulk::export_table(&endpoint, writer, progress.create_callback()).await?;
        writer.flush()?;
        ensure_table_not_replaced(admin, &table).await?;
        anyhow::Ok(key_count)
    };

    let output_path = output_path.filter(|path| STDOUT_PATHS.iter().all(|name| path != Path::new(name)));
    let is_stream = output_path.as_deref().is_none_or(is_special_file);
    let key_count = match output_path {
        None => write_records(&mut std::io::stdout()).await?,
        Some(path) if is_special_file(&path) => write_records(&mut std::fs::File::create(path)?).await?,
        Some(path) => {
            if path.exists() {
                confirmation.require_confirmation(&format!("Replace {}?", path.display()))?;
            }
            let mut output_file = drystone_files::AtomicFile::create(&path)?;
            let key_count = write_records(output_file.get_file_mut()).await?;
            output_file.commit()?;
            key_count
        }
    };

    let text = format!("Exported {} keys from {table_name}.", HumanCount(key_count));
    if is_stream {
        // Standard output may carry the records, so the summary goes to standard error.
        Ok(writeln!(std::io::stderr(), "{text}")?)
    } else {
        output::print_result(&json!({"table": table_name, "keys": key_count}), text)
    }
}

/// Whether `path` exists and is not a regular file, such as a FIFO or a device, which a rename must not replace.
fn is_special_file(path: &Path) -> bool {
    path.exists() && !path.is_file()
}

/// Returns the status of `table_name`, and the addresses and login for connecting to it. Silent hosts are excluded.
async fn resolve_table(admin: &AdminClient, table_name: &str) -> Result<(TableStatus, TableEndpoint)> {
    let status = admin.get_status().await?;
    let table = find_table(&status, table_name)?.clone();
    let addresses: Vec<&str> =
        status.hosts.iter().filter(|host| host.state != HostState::Silent).map(|host| &*host.address).collect();

    let endpoint = TableEndpoint {
        hosts: addresses.join(","),
        login: admin.get_login(table_name).await?,
        partition_count: table.partitions.len() as u32,
    };
    Ok((table, endpoint))
}

/// Fails if the name of `table` now refers to a different table id.
async fn ensure_table_not_replaced(admin: &AdminClient, table: &TableStatus) -> Result<()> {
    let status = admin.get_status().await?;
    let current_id = find_table(&status, &table.name)?.id;
    ensure!(current_id == table.id, "a load or a restore replaced table {} during the transfer", table.name);
    Ok(())
}
