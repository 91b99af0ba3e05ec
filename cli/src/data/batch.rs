//! `drystone batch`: builds, loads and rolls back the versions of a read-only table.

use std::collections::BTreeSet;

use crate::jobs;
use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use drystone_backup::version::{self, BatchFile, BatchVersion};
use drystone_client::AdminClient;
use drystone_protocol::jobs::JobRequest;
use drystone_protocol::operations::{LoadRequest, Operation, TableSettings};
use drystone_protocol::{LoadSource, TableKind};
use indicatif::HumanCount;
use serde_json::json;

use super::input::InputArgs;
use super::{find_table, propagation};
use crate::bucket_url::BucketUrl;
use crate::progress::ProgressReporter;
use crate::{options, output};

#[derive(clap::Subcommand)]
pub enum BatchCommand {
    /// Build a version from input files: SST files, split into partitions. No cluster is required
    #[command(
        after_help = "Example:\n  drystone batch build scores.parquet --key user --partitions 64 --output s3://data/scores/v2"
    )]
    Build {
        #[command(flatten)]
        input: InputArgs,
        /// The number of partitions
        #[arg(long, value_name = "N", value_parser = options::build_partition_count_parser())]
        partitions: u32,
        /// The output directory, for this version only: a path, or s3://BUCKET/PREFIX
        #[arg(long = "output", value_name = "URL", value_parser = BucketUrl::parse)]
        output_url: BucketUrl,
    },
    /// Load a version while the current one is served, and switch to it once all partitions are ready
    #[command(after_help = "Example:\n  drystone batch load scores s3://data/scores/v2")]
    Load(LoadArgs),
    /// Serve the previous version. A second rollback undoes the first
    #[command(after_help = "Example:\n  drystone batch rollback scores")]
    Rollback { table: String },
}

#[derive(clap::Args)]
pub struct LoadArgs {
    /// The table to load. The first load creates it
    table: String,
    /// The output of `batch build`, or any SST files named like part-00007-0.sst. Every host must be able to read it
    #[arg(value_parser = BucketUrl::parse)]
    url: BucketUrl,
    /// The number of partitions, for files that `batch build` did not write [default: the table's or, for a new table, inferred from the file names]
    #[arg(long, value_name = "N", value_parser = options::build_partition_count_parser())]
    partitions: Option<u32>,
    /// Treat a partition without files as empty instead of missing, for files that `batch build` did not write
    #[arg(long)]
    allow_empty_partitions: bool,
    /// The number of replicas of each partition [default: the table's or, for a new table, normally 3]
    #[arg(long)]
    replicas: Option<u32>,
}

pub async fn run_command(admin: &AdminClient, command: BatchCommand) -> Result<()> {
    match command {
        BatchCommand::Build { input, partitions, output_url } => build_version(input, partitions, &output_url).await,
        BatchCommand::Load(args) => load_version(admin, args).await,
        BatchCommand::Rollback { table } => {
            let result = admin.apply_operation(&Operation::RollBack { name: table }).await?;
            propagation::wait_for_table_propagation(admin).await?;
            output::print_result(&result, &result.message)
        }
    }
}

async fn build_version(input: InputArgs, partition_count: u32, output_url: &BucketUrl) -> Result<()> {
    let url = &output_url.text;
    let bucket = output_url.create_bucket().await?;
    BatchVersion::check_destination(&*bucket).await.with_context(|| format!("cannot write to {url}"))?;
    let records = input.read_sorted_records(Some(partition_count)).await?;

    let progress = ProgressReporter::new("Writing", "keys", Some(records.row_count));
    let (key_count, version) = drystone_bulk::build_version(records, &*bucket, progress.create_callback()).await?;
    drop(progress);

    let total_bytes: u64 = version.files.iter().map(|file| file.size).sum();
    let text = format!(
        "Built {} keys in {partition_count} partitions, {}, at {url}",
        HumanCount(key_count),
        ByteSize(total_bytes)
    );
    let result = json!({"keys": key_count, "partitions": partition_count, "bytes": total_bytes, "url": url});
    output::print_result(&result, text)
}

async fn load_version(admin: &AdminClient, args: LoadArgs) -> Result<()> {
    let status = admin.get_status().await?;
    let url = args.url.text.clone();
    let existing_table = find_table(&status, &args.table).ok();

    let inspect_version = async {
        let version = BatchVersion::load(&*args.url.open().await?).await?;
        let current_count = existing_table.map(|table| table.partitions.len() as u32);
        let partition_count = resolve_partition_count(&version, &args, current_count)?;
        anyhow::Ok((partition_count, version.compute_checksum()))
    };
    let (partition_count, checksum) = inspect_version.await.with_context(|| format!("cannot load {url}"))?;

    let request = LoadRequest {
        name: args.table.clone(),
        kind: TableKind::Batch,
        partitions: partition_count,
        source: LoadSource { url: url.clone(), checksums: vec![checksum], ..LoadSource::default() },
        settings: TableSettings { replicas: args.replicas, ..TableSettings::default() },
        replaces: existing_table.map(|table| table.id),
    };
    jobs::run_job(admin, &JobRequest::BatchLoad(request)).await?;

    output::print_result(
        &json!({"table": args.table, "url": url, "partitions": partition_count}),
        format!("Table {} now serves {url}", args.table),
    )
}

/// Returns the partition count of `version`, and checks its files against that count.
///
/// The sources, in order of precedence, are the version's manifest, `--partitions`, the table's `current_count`, and the
/// file names.
fn resolve_partition_count(version: &BatchVersion, args: &LoadArgs, current_count: Option<u32>) -> Result<u32> {
    let file_partitions: BTreeSet<u32> = version.files.iter().filter_map(BatchFile::get_partition).collect();
    let inferred_count = file_partitions.last().map_or(0, |last_number| last_number + 1);
    let partition_count = version.partition_count.or(args.partitions).or(current_count).unwrap_or(inferred_count);

    if let Some(requested_count) = args.partitions {
        ensure!(
            requested_count == partition_count,
            "the version was built with {partition_count} partitions, but --partitions is {requested_count}"
        );
    }
    ensure!(
        inferred_count <= partition_count,
        "the version has files for {inferred_count} partitions, not {partition_count}: pass --partitions"
    );

    // Without a manifest, an empty partition cannot be distinguished from one whose files are missing.
    if version.partition_count.is_none()
        && !args.allow_empty_partitions
        && let Some(missing_partition) = (0..partition_count).find(|number| !file_partitions.contains(number))
    {
        bail!(
            "the version is incomplete: of {partition_count} partitions, there is no {}-*.sst. If that is intended, pass --partitions or --allow-empty-partitions",
            version::build_file_stem(missing_partition)
        );
    }
    Ok(partition_count)
}
