//! `make bench`: measures the figures in docs/performance.md, in real time, on this machine.
//!
//! `ARGS` selects parts by name. The exit code is 1 if a target is missed.

mod benchmark_peer;
mod bulk;
mod client;
mod control;
mod peers;
mod rebuild;
mod requests;
mod resources;
mod simulated_agents;
mod stalls;

use std::process::ExitCode;
use std::time::Instant;

const RUN_COUNT: usize = 3;
const DEFAULT_PARTS: [&str; 7] = ["peers", "stalls", "requests", "resources", "control", "bulk", "rebuild"];
/// These parts are slow, so they run only when named.
const OPTIONAL_PARTS: [&str; 2] = ["rebuild-10", "saturation"];

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    drystone_localstack_tests::process::raise_file_limit();

    let mut parts: Vec<String> = std::env::args().skip(1).collect();
    if parts.is_empty() {
        parts = DEFAULT_PARTS.map(str::to_owned).into();
    }

    // Each benchmark returns whether it met all of its targets.
    let mut all_targets_met = true;
    for part in parts {
        all_targets_met &= match &*part {
            "peers" => peers::run_benchmark().await,
            "stalls" => stalls::run_benchmark().await,
            "requests" => requests::run_benchmark().await,
            "resources" => resources::run_benchmark().await,
            "control" => control::run_benchmark().await,
            "bulk" => bulk::run_benchmark().await,
            "rebuild" => rebuild::run_benchmark(2).await,
            "rebuild-10" => rebuild::run_benchmark(10).await,
            "saturation" => resources::run_saturation_benchmark().await,
            _ => panic!("unknown part {part:?}: expected one of {DEFAULT_PARTS:?} or {OPTIONAL_PARTS:?}"),
        };
    }
    if all_targets_met { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Calls `measure` `RUN_COUNT` times, and returns the results.
async fn repeat_measurement<T>(mut measure: impl AsyncFnMut() -> T) -> Vec<T> {
    let mut results = Vec::new();
    for _ in 0..RUN_COUNT {
        results.push(measure().await);
    }
    results
}

fn get_elapsed_millis(start_time: Instant) -> f64 {
    start_time.elapsed().as_secs_f64() * 1000.0
}

fn to_sorted(values: &[f64]) -> Vec<f64> {
    let mut sorted_values = values.to_vec();
    sorted_values.sort_by(f64::total_cmp);
    sorted_values
}

fn compute_median(values: &[f64]) -> f64 {
    to_sorted(values)[values.len() / 2]
}

/// Prints the median and the range of `values`.
///
/// `target` is the description of a target and whether it was met. Returns false only if there is a missed target.
fn report_metric(name: &str, values: &[f64], target: Option<(&str, bool)>) -> bool {
    let median = compute_median(values);
    let precision = if median < 10.0 { 2 } else { 0 };
    let range_text = match to_sorted(values)[..] {
        [min, .., max] => format!("  range {min:.precision$} to {max:.precision$}"),
        _ => String::new(),
    };
    let target_text = target.map(|(description, is_met)| format_target(description, is_met)).unwrap_or_default();

    println!("  {name:<60} {median:>9.precision$}{range_text}{target_text}");
    target.is_none_or(|(_, is_met)| is_met)
}

fn format_target(description: &str, is_met: bool) -> String {
    format!("  {description}: {}", if is_met { "met" } else { "MISSED" })
}
