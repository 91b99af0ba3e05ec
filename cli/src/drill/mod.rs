//! `drystone drill`: starts a local cluster, injects seeded faults under load, and checks the clients' histories for
//! linearizability.

mod clients;
mod cluster;
mod faults;
mod history;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use drystone_local_cloud::zookeeper;
use drystone_protocol::slot;
use fastrand::Rng;
use serde::Serialize;
use tokio::task::JoinSet;
use tokio::time::sleep;

use self::clients::DrillClient;
use self::cluster::DrillCluster;
use self::faults::Fault;
use self::history::{HistoryEntry, RegisterOperation};
use crate::exit::CheckFailed;
use crate::progress::ProgressReporter;
use crate::{options, output};

const PARTITION_COUNT: u32 = 6;
/// How long the workload runs before each fault, and again after the recovery.
const STEADY_LOAD_DURATION: Duration = Duration::from_millis(200);
/// The time for the killed processes to exit, which must happen before their directory can be removed.
const PROCESS_EXIT_DELAY: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
#[command(after_help = "Example:\n  drystone drill --faults 50 --only kill,freeze")]
pub struct DrillArgs {
    /// The number of faults to inject
    #[arg(long, value_name = "N", default_value_t = 12, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    faults: u32,
    /// The seed for the faults and the requests. It does not control process scheduling [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// The kinds of fault to inject [default: every kind]
    #[arg(long, value_name = "KIND", value_delimiter = ',')]
    only: Vec<Fault>,
}

#[derive(Default, Serialize)]
struct DrillReport {
    seed: u64,
    /// For each injected fault, the longest interval in which some partition acknowledged no write.
    stalls_ms: BTreeMap<Fault, Vec<u128>>,
    #[serde(rename = "requests")]
    request_count: usize,
    #[serde(rename = "unknown_outcomes")]
    unknown_outcome_count: usize,
    /// Histories that are not linearizable, as after a lost write or a stale read, and partitions whose replicas differ.
    violations: Vec<String>,
}

pub async fn run_drill(args: DrillArgs) -> Result<()> {
    let shutdown_signal = options::register_shutdown_signals()?;
    let directory = tempfile::Builder::new().prefix("drystone-drill-").tempdir()?;
    let seed = args.seed.unwrap_or_else(|| fastrand::u32(..).into());
    let mut report = DrillReport { seed, ..DrillReport::default() };
    let fault_kinds = if args.only.is_empty() { list_available_faults() } else { args.only };

    let result = tokio::select! {
        result = async {
            let use_zookeeper = fault_kinds.iter().any(|fault| fault.needs_zookeeper());
            let mut cluster = DrillCluster::start_processes(directory.path(), use_zookeeper).await?;
            run_fault_rounds(args.faults, &fault_kinds, &mut cluster, &mut report).await
        } => Some(result),
        () = shutdown_signal => None,
    };
    sleep(PROCESS_EXIT_DELAY).await;
    let result = result.context("the drill was interrupted by a signal")?;

    let print_result = output::print_result_with(&report, write_report);
    match result {
        Ok(()) if report.violations.is_empty() => print_result,
        Ok(()) => {
            bail!(CheckFailed(format!("consistency was violated; the logs are in {}", directory.keep().display())))
        }
        Err(error) => Err(error.context(format!("the drill failed; the logs are in {}", directory.keep().display()))),
    }
}

/// Returns every kind of fault that this machine supports, and prints a note if ZooKeeper is missing.
fn list_available_faults() -> Vec<Fault> {
    let has_zookeeper = zookeeper::is_installed();
    if !has_zookeeper {
        output::print_note(
            "ZooKeeper is not installed, so ZooKeeper and controller faults are skipped. Debian's package is `zookeeper`.",
        );
    }
    Fault::value_variants().iter().copied().filter(|fault| has_zookeeper || !fault.needs_zookeeper()).collect()
}

/// Injects `round_count` faults under load, then checks all histories and compares the replicas.
async fn run_fault_rounds(
    round_count: u32,
    fault_kinds: &[Fault],
    cluster: &mut DrillCluster,
    report: &mut DrillReport,
) -> Result<()> {
    let entry_address = &cluster.entry_address.clone();
    let mut rng = Rng::with_seed(report.seed);
    let mut histories = Vec::new();
    let mut pending_faults = Vec::new();
    let progress = ProgressReporter::new("Drilling", "faults", Some(round_count.into()));

    for round in 0..round_count {
        // Every kind is injected once, in random order, before any kind repeats.
        if pending_faults.is_empty() {
            pending_faults = fault_kinds.to_vec();
            rng.shuffle(&mut pending_faults);
        }
        let fault = pending_faults.pop().expect("fault_kinds is not empty");
        progress.set_progress(round.into(), format!("{fault:?}"));

        // Each round uses new keys, because every write with an unknown outcome makes a history more expensive to check.
        let keys = generate_keys(round);
        let should_stop = Arc::new(AtomicBool::new(false));
        let mut client_tasks = JoinSet::new();
        for (key_index, key) in keys.iter().enumerate() {
            let create_direct_client = || DrillClient::new_direct(entry_address, fault == Fault::KillWithController);
            for client in [create_direct_client(), create_direct_client(), DrillClient::new_entry(entry_address)] {
                let workload = client.run_workload(key.clone(), rng.fork(), should_stop.clone());
                client_tasks.spawn(async move { (key_index, workload.await) });
            }
        }

        sleep(STEADY_LOAD_DURATION).await;
        faults::inject_fault(fault, cluster, &mut rng).await.with_context(|| format!("fault {round}, {fault:?}"))?;
        sleep(STEADY_LOAD_DURATION).await;
        should_stop.store(true, Relaxed);

        let mut round_histories: Vec<Vec<HistoryEntry>> = vec![Vec::new(); keys.len()];
        for (key_index, client_history) in client_tasks.join_all().await {
            round_histories[key_index].extend(client_history?);
        }
        let longest_stall =
            round_histories.iter().map(|entries| history::find_longest_stall(entries)).max().unwrap_or_default();
        report.stalls_ms.entry(fault).or_default().push(longest_stall.as_millis());
        histories.extend(keys.into_iter().zip(round_histories));
    }

    // A final read of every key checks that each round's writes also survived all later faults.
    let mut reader = DrillClient::new_entry(entry_address);
    for (key, mut entries) in histories {
        ensure!(entries.iter().any(|entry| entry.return_time.is_some()), "no request for {key} got a response");
        let final_read = reader.execute_operation(&key, RegisterOperation::Get(0)).await?;
        entries.push(final_read.with_context(|| format!("the final read of {key} failed"))?);
        report.request_count += entries.len();
        report.unknown_outcome_count += entries.iter().filter(|entry| entry.return_time.is_none()).count();

        let is_linearizable = history::is_linearizable(&entries)
            .with_context(|| format!("the linearizability check of {key} timed out"))?;
        if !is_linearizable {
            std::fs::write(cluster.directory.join(format!("{key}.history")), format!("{entries:#?}"))?;
            report.violations.push(format!("the history of {key} is not linearizable"));
        }
    }

    for verify_result in cluster.admin.verify_replicas().await? {
        if let Some(problem) = verify_result.problem {
            report.violations.push(format!("partition {}: {problem}", verify_result.partition));
        }
    }
    Ok(())
}

/// Returns one key in each partition, with names that are unique to `round`.
fn generate_keys(round: u32) -> Vec<String> {
    let find_key_in_partition = |partition_number: u32| {
        (0..u32::MAX).map(|suffix| format!("fault-{round}-{suffix}")).find(|key| {
            slot::get_partition_number(slot::get_key_slot(key.as_bytes()), PARTITION_COUNT) == partition_number
        })
    };
    (0..PARTITION_COUNT).filter_map(find_key_in_partition).collect()
}

fn write_report(report: &DrillReport, writer: &mut dyn Write) -> io::Result<()> {
    writeln!(writer, "FAULT\tTIMES\tMEDIAN STALL\tLONGEST STALL")?;
    for (fault, stalls) in &report.stalls_ms {
        let flag_value = fault.to_possible_value().unwrap_or_default();
        let mut stalls = stalls.clone();
        stalls.sort_unstable();
        let median_stall = stalls[stalls.len() / 2];
        let longest_stall = stalls[stalls.len() - 1];
        writeln!(writer, "{}\t{}\t{median_stall} ms\t{longest_stall} ms", flag_value.get_name(), stalls.len())?;
    }

    let DrillReport { seed, request_count, unknown_outcome_count, violations, .. } = report;
    writeln!(
        writer,
        "\nSeed {seed}: {request_count} requests were checked, {unknown_outcome_count} of them writes with an unknown outcome."
    )?;
    writeln!(writer, "Lost writes, stale reads or replicas that differ: {}", violations.len())?;
    for violation in violations {
        writeln!(writer, "  {violation}")?;
    }
    Ok(())
}
