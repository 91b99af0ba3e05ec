//! Compares Drystone with Kvrocks and Valkey: the same client, three copies of the data, and one product at a time.

use std::time::Duration;

use drystone_localstack_tests::{Cluster, process};

use crate::benchmark_peer::{BenchmarkPeer, PeerProduct};
use crate::client::{BenchmarkTarget, Sample, WorkloadSpec};
use crate::{RUN_COUNT, format_target, repeat_measurement, report_metric};

/// Each workload is paired with its target: the minimum ratio of Drystone's throughput to Kvrocks's.
const SYNC_CASES: [(WorkloadSpec, f64); 2] = [(WorkloadSpec::new("SET", 1), 2.5), (WorkloadSpec::new("SET", 16), 10.0)];
const ASYNC_CASES: [(WorkloadSpec, f64); 4] = [
    (WorkloadSpec::new("SET", 1), 1.6),
    (WorkloadSpec::new("SET", 16), 2.0),
    (WorkloadSpec::new("GET", 1), 1.3),
    (WorkloadSpec::new("GET", 16), 2.0),
];
/// The index of pipelined `SET` in both `SYNC_CASES` and `ASYNC_CASES`.
const PIPELINED_SET_INDEX: usize = 1;

/// The Kvrocks worker counts to try without fsync.
const KVROCKS_WORKER_COUNTS: &[u32] = &[1, 2, 4];
/// These are higher because a worker that is blocked in fsync serves no other connection.
const KVROCKS_FSYNC_WORKER_COUNTS: &[u32] = &[4, 16, 50];
/// A run with more follower lag than this has deferred replication work, which would overstate its throughput.
const MAX_LAG_MILLIS: u64 = 500;
/// Slightly below the fraction of the key space that `fill_keys` creates on Kvrocks and Valkey.
const MIN_HIT_RATE: f64 = 0.858;

struct ProductResults {
    /// The samples of all runs, for each workload.
    samples: Vec<Vec<Sample>>,
    /// The fraction of the key space that exists, which equals the fraction of reads that hit.
    hit_rate: f64,
}

pub async fn run_benchmark() -> bool {
    let mut all_targets_met = true;
    for (durability, cases) in [("sync", &SYNC_CASES[..]), ("async", &ASYNC_CASES[..])] {
        all_targets_met &= compare_products(durability, cases).await;
    }
    all_targets_met
}

async fn compare_products(durability: &str, cases: &[(WorkloadSpec, f64)]) -> bool {
    let use_fsync = durability == "sync";
    println!(
        "\n`{durability}`, and the others {} fsync: 50 connections, 100-byte values, a million keys ({RUN_COUNT} runs)",
        if use_fsync { "with" } else { "without" }
    );
    let mut workloads: Vec<WorkloadSpec> = cases.iter().map(|(workload, _)| *workload).collect();
    let kvrocks = measure_peer(PeerProduct::Kvrocks, use_fsync, &workloads).await;
    let valkey = measure_peer(PeerProduct::Valkey, use_fsync, &workloads).await;

    // Drystone runs pipelined SET once more, limited to Kvrocks's rate, to compare latency at equal throughput.
    let kvrocks_set_sample = Sample::compute_median(&kvrocks.samples[PIPELINED_SET_INDEX]);
    let rate_limited_workload =
        WorkloadSpec { rate_limit: Some(kvrocks_set_sample.request_rate as u64), ..workloads[PIPELINED_SET_INDEX] };
    workloads.push(rate_limited_workload);
    let (drystone, max_lag_millis) = measure_drystone(durability, &workloads).await;

    let mut all_targets_met = true;
    for (case_index, (workload, min_ratio)) in cases.iter().enumerate() {
        println!("  {}, pipeline {}", workload.command, workload.pipeline_depth);
        let drystone_rate = Sample::compute_median(&drystone.samples[case_index]).request_rate;
        for (name, results) in [("Drystone", &drystone), ("Kvrocks", &kvrocks), ("Valkey", &valkey)] {
            let samples = &results.samples[case_index];
            let Sample { request_rate, p99_millis, cpu_micros } = Sample::compute_median(samples);
            let min_rate = samples.iter().map(|sample| sample.request_rate).fold(f64::MAX, f64::min);
            let max_rate = samples.iter().map(|sample| sample.request_rate).fold(0.0, f64::max);
            let ratio = drystone_rate / request_rate;

            let mut target_text = String::new();
            if name == "Kvrocks" {
                let is_target_met = ratio >= *min_ratio;
                target_text = format_target(&format!("at least {min_ratio}x"), is_target_met);
                all_targets_met &= is_target_met;
            }
            println!(
                "    {name:<9} {request_rate:>8.0}/s ({min_rate:.0} to {max_rate:.0})  p99 {p99_millis:.1} ms  server CPU {cpu_micros:.1} µs  {ratio:.2}x{target_text}"
            );
        }
    }

    let drystone_p99_millis = Sample::compute_median(&drystone.samples[cases.len()]).p99_millis;
    let kvrocks_p99_millis = kvrocks_set_sample.p99_millis;
    all_targets_met &= report_metric(
        "p99 of pipelined SET at Kvrocks's rate, ms",
        &[drystone_p99_millis],
        Some((&format!("under its {kvrocks_p99_millis:.1}"), drystone_p99_millis < kvrocks_p99_millis)),
    );
    all_targets_met &= report_metric(
        "maximum follower lag, ms",
        &[max_lag_millis as f64],
        Some((&format!("under {MAX_LAG_MILLIS}"), max_lag_millis < MAX_LAG_MILLIS)),
    );
    if durability == "async" {
        let hit_rates = [drystone.hit_rate, kvrocks.hit_rate, valkey.hit_rate];
        let are_rates_equal = hit_rates.iter().all(|hit_rate| (hit_rate - drystone.hit_rate).abs() < 0.02);
        all_targets_met &= report_metric("hit rates", &hit_rates, Some(("equal within 0.02", are_rates_equal)));
    }
    all_targets_met
}

/// Groups consecutive workloads that have the same command. Each group runs on a new server.
///
/// Reads therefore follow the same fill for every product, and a product with faster writes does not get more keys.
fn group_by_command(workloads: &[WorkloadSpec]) -> impl Iterator<Item = &[WorkloadSpec]> {
    workloads.chunk_by(|left, right| left.command == right.command)
}

/// Runs `workloads` on `product`. For Kvrocks, each workload's result is from its fastest worker count.
async fn measure_peer(product: PeerProduct, use_fsync: bool, workloads: &[WorkloadSpec]) -> ProductResults {
    let worker_counts: &[u32] = match product {
        PeerProduct::Kvrocks if use_fsync => KVROCKS_FSYNC_WORKER_COUNTS,
        PeerProduct::Kvrocks => KVROCKS_WORKER_COUNTS,
        PeerProduct::Valkey => &[1],
    };

    let mut results = ProductResults { samples: Vec::new(), hit_rate: 0.0 };
    for group in group_by_command(workloads) {
        let peer = BenchmarkPeer::start_servers(product, use_fsync).await;
        if group[0].command == "GET" {
            peer.target.fill_keys(group[0]).await;
            results.hit_rate = peer.count_keys().await as f64 / group[0].key_count as f64;
            // This run only warms the caches.
            peer.target.measure_workload(WorkloadSpec { pipeline_depth: 16, ..group[0] }).await;
        }

        let mut trials_by_workload = vec![Vec::new(); group.len()];
        for &worker_count in worker_counts {
            peer.increase_worker_count(worker_count).await;
            for (&workload, trials) in group.iter().zip(&mut trials_by_workload) {
                let measure_run = async || {
                    peer.wait_for_replication().await;
                    peer.target.measure_workload(workload).await
                };
                trials.push((worker_count, repeat_measurement(measure_run).await));
            }
        }

        for (workload, trials) in group.iter().zip(trials_by_workload) {
            let (best_worker_count, samples) = trials
                .into_iter()
                .max_by_key(|(_, samples)| Sample::compute_median(samples).request_rate as u64)
                .unwrap();
            if product == PeerProduct::Kvrocks {
                println!(
                    "  (Kvrocks is fastest at {}, pipeline {}, with {best_worker_count} workers)",
                    workload.command, workload.pipeline_depth
                );
            }
            results.samples.push(samples);
        }
    }
    results
}

/// Runs `workloads` on Drystone. Also returns the maximum follower lag, in milliseconds.
async fn measure_drystone(durability: &str, workloads: &[WorkloadSpec]) -> (ProductResults, u64) {
    let mut results = ProductResults { samples: Vec::new(), hit_rate: 0.0 };
    let mut max_lag_millis = 0;
    for group in group_by_command(workloads) {
        let cluster = Cluster::start(&["--durability", durability]).await;
        let target = BenchmarkTarget::from_cluster(&cluster, false).await;
        if group[0].command == "GET" {
            target.fill_keys(group[0]).await;
            // In cluster mode all requests of a pipeline share one hash tag, so the same number of writes creates fewer
            // keys. More are written until the hit rate matches the other products'.
            loop {
                let key_count = cluster.call_command("default", "DBSIZE").await.parse::<f64>().unwrap();
                results.hit_rate = key_count / group[0].key_count as f64;
                if results.hit_rate > MIN_HIT_RATE {
                    break;
                }
                let mut command = target.build_client_command(WorkloadSpec::new("SET", 16), "-n", 100_000);
                process::run_and_assert_success(&mut command).await;
            }
            // This run only warms the caches.
            target.measure_workload(WorkloadSpec { pipeline_depth: 16, ..group[0] }).await;
        }

        for &workload in group {
            let monitor_lag = async {
                loop {
                    tokio::time::sleep(Duration::from_secs(1)).await;
                    let hosts = cluster.get_status().await.hosts;
                    max_lag_millis = hosts.iter().map(|host| host.stats.lag_millis).fold(max_lag_millis, u64::max);
                }
            };
            tokio::select! {
                samples = repeat_measurement(async || target.measure_workload(workload).await) => {
                    results.samples.push(samples);
                }
                () = monitor_lag => {}
            }
        }
        cluster.run_cli("verify").await;
    }
    (results, max_lag_millis)
}
