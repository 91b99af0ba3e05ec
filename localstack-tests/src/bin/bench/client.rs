//! Runs `valkey-benchmark`, which is the load generator for every server.

use std::time::Duration;

use drystone_localstack_tests::{Cluster, process};
use tokio::process::Command;

use crate::compute_median;

/// In cluster mode, `valkey-benchmark` adds a random hash tag to each key. There is one tag for each slot.
const HASH_TAG_COUNT: u64 = 16_384;
const FILL_TIMEOUT: Duration = Duration::from_mins(30);

/// The server that `valkey-benchmark` connects to.
#[derive(Clone)]
pub struct BenchmarkTarget {
    pub address: String,
    pub is_cluster_mode: bool,
    /// Every server process that stores a copy of the data.
    pub pids: Vec<u32>,
    /// Additional flags for `valkey-benchmark`.
    pub client_flags: Vec<String>,
}

#[derive(Clone, Copy)]
pub struct WorkloadSpec {
    /// A built-in test of `valkey-benchmark`, such as `SET`, or a command with its arguments.
    pub command: &'static str,
    pub pipeline_depth: u32,
    pub value_bytes: u64,
    pub key_count: u64,
    pub duration_seconds: u64,
    /// In requests per second. `None` is unlimited.
    pub rate_limit: Option<u64>,
}

/// The result of one run of a workload.
#[derive(Clone, Copy)]
pub struct Sample {
    /// In requests per second.
    pub request_rate: f64,
    pub p99_millis: f64,
    /// The CPU time per request, summed over all server processes.
    pub cpu_micros: f64,
}

impl WorkloadSpec {
    pub const fn new(command: &'static str, pipeline_depth: u32) -> Self {
        Self {
            command,
            pipeline_depth,
            value_bytes: 100,
            key_count: 61 * HASH_TAG_COUNT,
            duration_seconds: 4,
            rate_limit: None,
        }
    }
}

impl Sample {
    /// Computes the median of each field independently.
    pub fn compute_median(samples: &[Self]) -> Self {
        let compute_field_median =
            |get_field: fn(&Self) -> f64| compute_median(&samples.iter().map(get_field).collect::<Vec<_>>());
        Self {
            request_rate: compute_field_median(|sample| sample.request_rate),
            p99_millis: compute_field_median(|sample| sample.p99_millis),
            cpu_micros: compute_field_median(|sample| sample.cpu_micros),
        }
    }
}

impl BenchmarkTarget {
    /// Targets the first host, not the load balancer, because `valkey-benchmark` treats the address as a node's own.
    pub async fn from_cluster(cluster: &Cluster, use_entry_port: bool) -> Self {
        let hosts = cluster.get_status().await.hosts;
        let address = if use_entry_port { &hosts[0].entry_address } else { &hosts[0].address };
        Self {
            address: address.clone(),
            is_cluster_mode: !use_entry_port,
            pids: hosts.iter().filter_map(|host| host.pid).collect(),
            client_flags: Vec::new(),
        }
    }

    pub async fn measure_workload(&self, workload: WorkloadSpec) -> Sample {
        let initial_cpu_time = process::get_cpu_time(&self.pids);
        let mut command = self.build_client_command(workload, "--duration", workload.duration_seconds);
        let output = process::run_and_assert_success(&mut command).await;
        let cpu_time = process::get_cpu_time(&self.pids) - initial_cpu_time;

        let csv_row = output.lines().last().expect("valkey-benchmark prints a CSV row for the command");
        let parse_column = |index_from_end: usize| {
            csv_row.rsplit(',').nth(index_from_end).unwrap().trim_matches('"').parse::<f64>().unwrap()
        };
        let request_rate = parse_column(6);
        let request_count = request_rate * workload.duration_seconds as f64;
        Sample { request_rate, p99_millis: parse_column(1), cpu_micros: cpu_time.as_secs_f64() * 1e6 / request_count }
    }

    /// Sends `2 * workload.key_count` writes to random keys, which creates about 86% of the keys.
    pub async fn fill_keys(&self, workload: WorkloadSpec) {
        let pipeline_depth = (65_536 / workload.value_bytes).clamp(1, 16) as u32;
        let workload = WorkloadSpec { command: "SET", pipeline_depth, ..workload };
        let mut command = self.build_client_command(workload, "-n", 2 * workload.key_count);
        let output = tokio::time::timeout(FILL_TIMEOUT, command.output()).await;
        assert!(output.unwrap().unwrap().status.success());
    }

    /// `limit_flag` says what ends the run: `-n` for `limit` requests, or `--duration` for `limit` seconds.
    pub fn build_client_command(&self, workload: WorkloadSpec, limit_flag: &str, limit: u64) -> Command {
        let (host, port) = self.address.split_once(':').unwrap();
        let mut command = process::build_isolated_command("valkey-benchmark");
        command.args(["-c", "50", "--csv", "-h", host, "-p", port]).args(&self.client_flags);

        let mut key_range = workload.key_count;
        if self.is_cluster_mode {
            command.arg("--cluster");
            key_range = key_range.div_ceil(HASH_TAG_COUNT);
        }

        let numeric_flags = [
            ("-r", key_range),
            ("-d", workload.value_bytes),
            ("-P", workload.pipeline_depth.into()),
            (limit_flag, limit),
        ];
        for (flag, value) in numeric_flags {
            command.arg(flag).arg(value.to_string());
        }
        if let Some(rate_limit) = workload.rate_limit {
            command.arg("--rps").arg(rate_limit.to_string());
        }

        let is_builtin_test = !workload.command.contains(' ');
        if is_builtin_test {
            command.arg("-t");
        }
        command.args(workload.command.split(' '));
        command
    }
}
