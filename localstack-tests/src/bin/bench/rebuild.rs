//! Measures the rebuild of a replacement host from MinIO, compared with `rclone copy` of the same objects.

use std::process::Stdio;
use std::time::{Duration, Instant};

use drystone_localstack_tests::process::{self, Signal, run_and_assert_success};
use drystone_localstack_tests::{Cluster, wait_until};
use drystone_protocol::admin::HostState;

use crate::client::{BenchmarkTarget, WorkloadSpec};
use crate::{RUN_COUNT, compute_median, report_metric};

const VALUE_BYTES: u64 = 16 << 10;

pub async fn run_benchmark(data_gigabytes: u64) -> bool {
    println!("\nRebuilding a host of {data_gigabytes} GB from MinIO, with no rate limit ({RUN_COUNT} runs)");
    let directory = tempfile::tempdir().unwrap();
    let minio_address = format!("127.0.0.1:{}", process::allocate_port());
    std::fs::create_dir_all(directory.path().join("minio/backups")).unwrap();

    let mut minio_command = process::build_isolated_command("minio");
    minio_command
        .args(["server", "--quiet", "--certs-dir=certs", "--address", &minio_address, "minio"])
        .current_dir(&directory)
        .stdout(Stdio::null());
    minio_command.envs([
        ("MINIO_ROOT_USER", "testing"),
        ("MINIO_ROOT_PASSWORD", "testing1234"),
        ("MINIO_BROWSER", "off"),
        ("MINIO_UPDATE", "off"),
    ]);
    let _minio_process = minio_command.spawn().unwrap();
    let endpoint = format!("http://{minio_address}");
    wait_until("MinIO to start", async || {
        let request = process::create_http_client().get(format!("{endpoint}/minio/health/cluster"));
        request.send().await.ok()?.error_for_status().ok()
    })
    .await;

    let mut cluster = Cluster::new(&["--backups=s3://backups", "--backup-interval=24h", "--set=transfer-rate=100GiB"]);
    cluster.s3_url = Some(endpoint.clone());
    cluster.start_dev().await;

    let target = BenchmarkTarget::from_cluster(&cluster, false).await;
    let workload = WorkloadSpec { value_bytes: VALUE_BYTES, key_count: 1 << 40, ..WorkloadSpec::new("SET", 1) };
    let request_count = data_gigabytes * 1_000_000_000 / VALUE_BYTES;
    let fill_output = target.build_client_command(workload, "-n", request_count).output().await;
    assert!(fill_output.unwrap().status.success());

    // Wait for compactions to finish, because they would take CPU from the measurement.
    let agent_pids = BenchmarkTarget::from_cluster(&cluster, false).await.pids;
    while process::measure_cpu_percent(&agent_pids, Duration::from_secs(2)).await > 10.0 {}
    cluster.run_cli("backup now").await;

    let mut rebuild_seconds = Vec::new();
    let mut rclone_seconds = Vec::new();
    let mut restored_gigabytes = Vec::new();
    let mut peak_memory_mib = Vec::new();
    for _ in 0..RUN_COUNT {
        run_and_assert_success(&mut process::build_isolated_command("sync")).await;
        let mut rclone_command = process::build_isolated_command("rclone");
        let copy_start_time = Instant::now();
        rclone_command.args([
            "copy",
            "--config=",
            "--s3-provider=Minio",
            "--s3-env-auth",
            "--s3-endpoint",
            &endpoint,
            ":s3:backups",
            "copy",
        ]);
        run_and_assert_success(rclone_command.current_dir(&directory)).await;
        rclone_seconds.push(copy_start_time.elapsed().as_secs_f64());
        std::fs::remove_dir_all(directory.path().join("copy")).unwrap();
        run_and_assert_success(&mut process::build_isolated_command("sync")).await;

        let old_hosts = cluster.get_status().await.hosts;
        process::send_signal(old_hosts[0].pid.unwrap(), Signal::KILL);
        let find_replacement = async || {
            let hosts = cluster.get_status().await.hosts;
            hosts
                .into_iter()
                .find(|host| host.state == HostState::Live && old_hosts.iter().all(|old_host| old_host.id != host.id))
        };
        wait_until("the replacement host to be live", find_replacement).await;

        let rebuild_start_time = Instant::now();
        wait_until("the rebuild to finish", async || {
            let tables = cluster.get_status().await.tables;
            tables.iter().all(|table| table.count_fully_replicated_partitions() == table.partitions.len()).then_some(())
        })
        .await;
        rebuild_seconds.push(rebuild_start_time.elapsed().as_secs_f64());

        cluster.wait_until_settled(3).await;
        let new_host = find_replacement().await.unwrap();
        restored_gigabytes.push(new_host.restored_bytes as f64 / 1e9);
        peak_memory_mib.push(process::read_proc_status_field(new_host.pid.unwrap(), "VmHWM") as f64 / 1024.0);
    }

    report_metric("downloaded, GB", &restored_gigabytes, None);
    report_metric("the new agent's peak memory, MiB", &peak_memory_mib, None);
    report_metric("rclone copy, seconds", &rclone_seconds, None);
    let is_target_met = compute_median(&rebuild_seconds) <= 1.25 * compute_median(&rclone_seconds);
    report_metric("the rebuild, seconds", &rebuild_seconds, Some(("within 1.25x", is_target_met)))
}
