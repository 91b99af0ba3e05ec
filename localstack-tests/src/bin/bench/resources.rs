//! Measures an agent's memory and idle CPU, and the effect of a rebalance or of saturation on the cluster.

use std::time::{Duration, Instant};

use drystone_localstack_tests::{Cluster, process};
use drystone_protocol::Epoch;
use futures::future::join_all;

use crate::client::{BenchmarkTarget, WorkloadSpec};
use crate::{RUN_COUNT, compute_median, repeat_measurement, report_metric};

/// The default of `dev --memory`.
const MEMORY_BUDGET_MIB: f64 = 512.0;

struct RebalanceSample {
    duration_seconds: f64,
    baseline_p99_millis: f64,
    rebalance_p99_millis: f64,
}

pub async fn run_benchmark() -> bool {
    let mut all_targets_met = run_agent_benchmark().await;

    // One machine performs the transfers of all six hosts. The lower rate limits it to about the load of one real host.
    for (transfer_rate, window_seconds) in [("250MiB", 3), ("16MiB", 10)] {
        println!(
            "\nSET through the entry port at 5,000 per second, while scaling from 3 to 6 hosts at a transfer-rate of {transfer_rate} ({RUN_COUNT} runs)"
        );
        let samples = repeat_measurement(async || measure_rebalance(transfer_rate, window_seconds).await).await;
        let collect_values = |get_value: fn(&RebalanceSample) -> f64| samples.iter().map(get_value).collect::<Vec<_>>();
        let baseline_p99_millis = collect_values(|sample| sample.baseline_p99_millis);
        let rebalance_p99_millis = collect_values(|sample| sample.rebalance_p99_millis);
        let is_target_met = compute_median(&rebalance_p99_millis) <= 2.0 * compute_median(&baseline_p99_millis);

        report_metric("the rebalance, seconds", &collect_values(|sample| sample.duration_seconds), None);
        report_metric("p99 before, ms", &baseline_p99_millis, None);
        all_targets_met &= report_metric(
            &format!("p99 in its first {window_seconds} s, ms"),
            &rebalance_p99_millis,
            Some(("within 2x", is_target_met)),
        );
    }
    all_targets_met
}

/// Measures each agent's idle CPU, and its peak memory under skewed writes.
async fn run_agent_benchmark() -> bool {
    println!("\nAn agent with 256 replicas and a budget of {MEMORY_BUDGET_MIB} MiB (each of three)");
    let cluster = Cluster::start(&["--partitions=256"]).await;
    let direct_target = BenchmarkTarget::from_cluster(&cluster, false).await;
    let entry_target = BenchmarkTarget::from_cluster(&cluster, true).await;

    let cpu_measurements =
        direct_target.pids.chunks(1).map(|pid| process::measure_cpu_percent(pid, Duration::from_secs(10)));
    let idle_cpu_percent = join_all(cpu_measurements).await;
    let is_cpu_target_met = compute_median(&idle_cpu_percent) < 2.0;
    report_metric("idle, % of a core", &idle_cpu_percent, Some(("under 2", is_cpu_target_met)));

    // The GET workload fills the caches.
    let build_workload = |command: &'static str| WorkloadSpec {
        value_bytes: 1024,
        duration_seconds: 45,
        ..WorkloadSpec::new(command, 16)
    };
    tokio::join!(
        entry_target.measure_workload(build_workload("SET {hot}:__rand_int__ __data__")),
        direct_target.measure_workload(build_workload("SET")),
        direct_target.measure_workload(build_workload("GET"))
    );

    let budget_ratios: Vec<f64> = direct_target
        .pids
        .iter()
        .map(|pid| process::read_proc_status_field(*pid, "VmHWM") as f64 / 1024.0 / MEMORY_BUDGET_MIB)
        .collect();
    let is_memory_target_met = budget_ratios.iter().all(|ratio| *ratio <= 1.25);
    report_metric(
        "peak memory under skewed writes, ratio to the budget",
        &budget_ratios,
        Some(("within 1.25", is_memory_target_met)),
    );

    is_cpu_target_met && is_memory_target_met
}

/// Scales from 3 to 6 hosts, and measures write latency during the first `window_seconds`.
async fn measure_rebalance(transfer_rate: &str, window_seconds: u64) -> RebalanceSample {
    let cluster = Cluster::start(&[]).await;
    let fill_workload = WorkloadSpec { value_bytes: 16 << 10, key_count: 1 << 14, ..WorkloadSpec::new("SET", 1) };
    BenchmarkTarget::from_cluster(&cluster, false).await.fill_keys(fill_workload).await;
    cluster.run_cli("backup now").await;
    cluster.run_cli(&format!("config set transfer-rate {transfer_rate}")).await;

    let entry_target = BenchmarkTarget::from_cluster(&cluster, true).await;
    let workload =
        WorkloadSpec { rate_limit: Some(5000), duration_seconds: window_seconds, ..WorkloadSpec::new("SET", 1) };
    let baseline_sample = entry_target.measure_workload(WorkloadSpec { duration_seconds: 3, ..workload }).await;

    let start_time = Instant::now();
    let scale_out = async {
        cluster.run_cli("scale 6").await;
        cluster.wait_until_settled(6).await;
        start_time.elapsed().as_secs_f64()
    };
    let (duration_seconds, rebalance_sample) = tokio::join!(scale_out, entry_target.measure_workload(workload));
    RebalanceSample {
        duration_seconds,
        baseline_p99_millis: baseline_sample.p99_millis,
        rebalance_p99_millis: rebalance_sample.p99_millis,
    }
}

/// Checks that saturation is not mistaken for a failure: no partition may change its epoch.
pub async fn run_saturation_benchmark() -> bool {
    println!("\nTen minutes of writes, reads and backups, with no rate limit");
    let cluster = Cluster::start(&["--backup-interval=2m"]).await;
    let direct_target = BenchmarkTarget::from_cluster(&cluster, false).await;
    let entry_target = BenchmarkTarget::from_cluster(&cluster, true).await;
    let get_epochs =
        async || cluster.get_status().await.iter_partitions().map(|partition| partition.epoch).collect::<Vec<Epoch>>();
    let initial_epochs = get_epochs().await;

    let small_writes = WorkloadSpec { duration_seconds: 60, ..WorkloadSpec::new("SET", 16) };
    let reads = WorkloadSpec { duration_seconds: 60, ..WorkloadSpec::new("GET", 16) };
    let large_writes = WorkloadSpec {
        value_bytes: 16 << 10,
        key_count: 10_000,
        duration_seconds: 60,
        ..WorkloadSpec::new("SET large:__rand_int__ __data__", 1)
    };

    let mut request_rates = Vec::new();
    let mut busy_cpu_percent = Vec::new();
    for _ in 0..10 {
        let (initial_idle_ticks, initial_total_ticks) = read_cpu_ticks();
        let (small_write_sample, read_sample, large_write_sample) = tokio::join!(
            direct_target.measure_workload(small_writes),
            entry_target.measure_workload(reads),
            entry_target.measure_workload(large_writes)
        );
        request_rates
            .push(small_write_sample.request_rate + read_sample.request_rate + large_write_sample.request_rate);

        let (idle_ticks, total_ticks) = read_cpu_ticks();
        busy_cpu_percent.push(100.0 - 100.0 * (idle_ticks - initial_idle_ticks) / (total_ticks - initial_total_ticks));
    }
    report_metric("requests per second, by minute", &request_rates, None);
    report_metric("the machine's CPU, % busy", &busy_cpu_percent, None);

    let final_epochs = get_epochs().await;
    let changed_count =
        final_epochs.iter().zip(&initial_epochs).filter(|(new_epoch, old_epoch)| new_epoch != old_epoch).count();
    if changed_count > 0 {
        println!("{}", cluster.get_events().await);
    }
    report_metric("partitions that changed epoch", &[changed_count as f64], Some(("none", changed_count == 0)))
}

/// Returns the machine's idle ticks, including I/O wait, and its total ticks, from `/proc/stat`.
fn read_cpu_ticks() -> (f64, f64) {
    let stat = std::fs::read_to_string("/proc/stat").unwrap();
    let ticks: Vec<f64> = stat.split_whitespace().skip(1).take(8).map(|field| field.parse().unwrap()).collect();
    (ticks[3] + ticks[4], ticks.iter().sum())
}
