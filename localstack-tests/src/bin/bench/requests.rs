//! Measures requests per second through each interface, for different commands, value sizes and partition counts.

use std::time::Instant;

use drystone_client::Response;
use drystone_localstack_tests::Cluster;

use crate::client::{BenchmarkTarget, Sample, WorkloadSpec};
use crate::{RUN_COUNT, get_elapsed_millis, repeat_measurement, report_metric};

#[derive(Clone, Copy, PartialEq)]
enum ClientInterface {
    Direct,
    Entry,
    Tls,
    /// The example service `counter`, which is built on the library, through the entry port.
    Service,
}

const fn build_workload(command: &'static str, pipeline_depth: u32, value_bytes: u64, key_count: u64) -> WorkloadSpec {
    WorkloadSpec { value_bytes, key_count, duration_seconds: 2, ..WorkloadSpec::new(command, pipeline_depth) }
}

const fn build_default_workload(command: &'static str, pipeline_depth: u32) -> WorkloadSpec {
    build_workload(command, pipeline_depth, 100, 1 << 18)
}

const BASIC_WORKLOADS: &[WorkloadSpec] = &[
    build_default_workload("SET", 16),
    build_default_workload("SET", 1),
    build_default_workload("GET", 16),
    build_default_workload("GET", 1),
];
const PIPELINED_WORKLOADS: &[WorkloadSpec] = &[build_default_workload("SET", 16), build_default_workload("GET", 16)];

/// Each case has a name, flags for `dev`, an interface and workloads. It runs on a new cluster, which is filled before
/// the first `GET` workload.
const CASES: [(&str, &[&str], ClientInterface, &[WorkloadSpec]); 13] = [
    ("hosts' own ports", &[], ClientInterface::Direct, BASIC_WORKLOADS),
    ("entry port", &[], ClientInterface::Entry, BASIC_WORKLOADS),
    ("TLS", &[], ClientInterface::Tls, BASIC_WORKLOADS),
    (
        "semi-sync",
        &["--durability=semi-sync"],
        ClientInterface::Direct,
        &[build_default_workload("SET", 16), build_default_workload("SET", 1)],
    ),
    (
        "a service's command",
        &[],
        ClientInterface::Service,
        &[build_default_workload("counter.add c:__rand_int__ 1", 16)],
    ),
    (
        "hashes",
        &[],
        ClientInterface::Direct,
        &[
            build_default_workload("HSET h:{tag} f:__rand_int__ __data__", 16),
            build_default_workload("HGET h:{tag} f:__rand_int__", 16),
            build_default_workload("HGETALL h:{tag}", 16),
        ],
    ),
    (
        "one hot key",
        &[],
        ClientInterface::Entry,
        &[build_default_workload("INCR hot", 16), build_default_workload("GET hot", 16)],
    ),
    (
        "16-byte values",
        &[],
        ClientInterface::Direct,
        &[build_workload("SET", 16, 16, 1 << 18), build_workload("GET", 16, 16, 1 << 18)],
    ),
    (
        "4 KiB values",
        &[],
        ClientInterface::Direct,
        &[build_workload("SET", 16, 4096, 1 << 14), build_workload("GET", 16, 4096, 1 << 14)],
    ),
    (
        "1 MiB values",
        &[],
        ClientInterface::Entry,
        &[build_workload("SET", 1, 1 << 20, 128), build_workload("GET", 1, 1 << 20, 128)],
    ),
    (
        "data ten times the memory",
        &["--memory=32MiB"],
        ClientInterface::Direct,
        &[build_workload("GET", 16, 2048, 12 << 14), build_workload("GET", 1, 2048, 12 << 14)],
    ),
    ("256 partitions", &["--partitions=256"], ClientInterface::Direct, PIPELINED_WORKLOADS),
    ("1,024 partitions", &["--partitions=1024"], ClientInterface::Direct, PIPELINED_WORKLOADS),
];

/// Runs the cases whose names contain the environment variable `ONLY`, or all cases if it is not set.
pub async fn run_benchmark() -> bool {
    println!("\nRequests per second: `sync`, 50 connections ({RUN_COUNT} runs)");
    let name_filter = std::env::var("ONLY").unwrap_or_default();
    for (name, dev_flags, interface, workloads) in CASES {
        if !name.contains(&name_filter) {
            continue;
        }

        let mut cluster = Cluster::new(dev_flags);
        cluster.program = if interface == ClientInterface::Service { "counter" } else { "drystone" };
        let mut client_flags = Vec::new();
        if interface == ClientInterface::Tls {
            cluster = cluster.with_keys().await;
            std::fs::write(cluster.get_path("ca.pem"), cluster.run_cli("secrets show ca").await).unwrap();
            let password = cluster.get_login("default").password;
            let ca_path = cluster.get_path("ca.pem").display().to_string();
            client_flags = ["-a", &password, "--tls", "--cacert", &ca_path].map(str::to_owned).into();
        }
        cluster.start_dev().await;

        let use_entry_port = matches!(interface, ClientInterface::Entry | ClientInterface::Service);
        let target = BenchmarkTarget { client_flags, ..BenchmarkTarget::from_cluster(&cluster, use_entry_port).await };
        let mut is_filled = false;
        for &workload in workloads {
            if workload.command == "GET" && !is_filled {
                target.fill_keys(workload).await;
                is_filled = true;
            }
            report_workload(name, &cluster, &target, workload).await;
        }

        if name == CASES[0].0 {
            let scan_rates = repeat_measurement(async || measure_scan_rate(&cluster).await).await;
            report_metric("SCAN through the entry port, keys per second", &scan_rates, None);

            let measure_status_latency = async || {
                let start_time = Instant::now();
                cluster.run_cli("status").await;
                get_elapsed_millis(start_time)
            };
            report_metric("`drystone status`, ms", &repeat_measurement(measure_status_latency).await, None);
        }
        cluster.wait_until_settled(3).await;
    }
    true
}

async fn report_workload(case_name: &str, cluster: &Cluster, target: &BenchmarkTarget, workload: WorkloadSpec) {
    let request: Vec<&str> = workload.command.split(' ').collect();
    if request.len() > 1 {
        // `valkey-benchmark` counts an error reply as a completed request, so a custom command is checked once.
        let response = cluster.connect("default").await.call(&request).await.unwrap();
        assert!(!matches!(response, Response::Error(_)), "{response:?}");
    }

    let samples = repeat_measurement(async || target.measure_workload(workload).await).await;
    let rates: Vec<f64> = samples.iter().map(|sample| sample.request_rate).collect();
    let Sample { p99_millis, cpu_micros, .. } = Sample::compute_median(&samples);
    let metric_name = format!(
        "{case_name}: {} x{} (p99 {p99_millis:.1} ms, {cpu_micros:.1} µs)",
        request[0], workload.pipeline_depth
    );
    report_metric(&metric_name, &rates, None);
}

/// Scans the whole default table, and returns the rate in keys per second.
async fn measure_scan_rate(cluster: &Cluster) -> f64 {
    let mut connection = cluster.connect("default").await;
    let mut cursor = "0".to_owned();
    let mut key_count = 0;
    let start_time = Instant::now();
    loop {
        let page = connection.call(&["SCAN", &cursor, "COUNT", "1000"]).await.unwrap();
        let [next_cursor, keys] = page.as_array().unwrap() else { panic!("unexpected SCAN response: {page:?}") };
        cursor = next_cursor.as_str().unwrap().to_owned();
        key_count += keys.as_array().unwrap().len();
        if cursor == "0" {
            return key_count as f64 / start_time.elapsed().as_secs_f64();
        }
    }
}
