//! Measures how long writes stall during a failover, a drain and a deploy.

use std::time::Duration;

use drystone_localstack_tests::process::{self, Signal};
use drystone_localstack_tests::{Cluster, WAIT_TIMEOUT, Workload};

use crate::{RUN_COUNT, compute_median, repeat_measurement, report_metric};

/// The request timeout after which a client tries another host. It adds to the measured stall of a frozen master.
const CLIENT_TIMEOUT: Duration = Duration::from_millis(100);

pub async fn run_benchmark() -> bool {
    let mut all_targets_met = true;
    println!("\nLongest write stall of any partition, in ms ({RUN_COUNT} runs)");
    for (name, signal, limit_millis) in [
        ("killed master", Signal::KILL, 700.0),
        ("frozen master", Signal::STOP, 700.0),
        ("SIGTERM", Signal::TERM, 50.0),
    ] {
        let stall_millis = repeat_measurement(async || measure_signal_stall(signal).await.as_secs_f64() * 1000.0).await;
        all_targets_met &= report_stalls(name, &stall_millis, limit_millis);
    }

    // A deploy has a higher limit because it also restarts the agents, which reopen their stores on one shared disk.
    let deploy_args = ["deploy", "--", "sh", "-c", "kill $DRYSTONE_HOST_PID"];
    for (name, host_count, limit_millis) in [("host drain", 3, 50.0), ("deploy of six hosts", 6, 200.0)] {
        let measure_stall = async || {
            let cluster = Cluster::start(&[&format!("--hosts={host_count}")]).await;
            let workload = Workload::start(&cluster, WAIT_TIMEOUT).await;
            let first_host_id = cluster.get_status().await.hosts.remove(0).id;
            let drain_args = ["host", "drain", &first_host_id.0];
            let cli_args: &[&str] = if host_count == 3 { &drain_args } else { &deploy_args };

            process::run_and_assert_success(&mut cluster.build_cli_command(cli_args)).await;
            cluster.run_cli("wait").await;
            workload.finish(&cluster).await.get_longest_stall().as_secs_f64() * 1000.0
        };
        let stall_millis = repeat_measurement(measure_stall).await;
        all_targets_met &= report_stalls(name, &stall_millis, limit_millis);
    }
    all_targets_met
}

fn report_stalls(name: &str, stall_millis: &[f64], limit_millis: f64) -> bool {
    let is_target_met = compute_median(stall_millis) < limit_millis;
    report_metric(name, stall_millis, Some((&format!("under {limit_millis}"), is_target_met)))
}

/// Sends `signal` to a master under load, and returns the longest write stall.
async fn measure_signal_stall(signal: Signal) -> Duration {
    let cluster = Cluster::start(&[]).await;
    let workload = Workload::start(&cluster, CLIENT_TIMEOUT).await;

    // The stall depends on the fault's phase within the heartbeat interval, so the phase is randomized.
    tokio::time::sleep(Duration::from_millis(fastrand::u64(..100))).await;
    let master_pid = cluster.get_master("any").await.pid.unwrap();
    process::send_signal(master_pid, signal);
    tokio::time::sleep(Duration::from_secs(2)).await;
    workload.wait_for_progress().await;

    if signal == Signal::STOP {
        process::send_signal(master_pid, Signal::CONT);
    }
    cluster.wait_until_settled(3).await;
    workload.finish(&cluster).await.get_longest_stall()
}
