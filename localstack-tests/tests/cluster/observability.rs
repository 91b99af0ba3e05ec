//! Tests of the dashboard, metrics, health checks, logs, and the CLI's output and exit codes.

use std::collections::BTreeSet;

use drystone_localstack_tests::process::{self, Signal, run_and_assert_success};
use drystone_localstack_tests::{Cluster, WAIT_TIMEOUT, Workload, get_package_path, wait_until};
use drystone_protocol::admin::ProblemCode;
use drystone_security::Trust;
use serde_json::Value;

/// Sends a GET request to `url`, and returns the status code and the body.
async fn fetch_url(url: &str) -> (u16, String) {
    let response = process::create_http_client().get(url).send().await.unwrap();
    (response.status().as_u16(), response.text().await.unwrap())
}

/// Returns the value of `series` in `metrics`, which is in Prometheus's text format.
fn get_sample(metrics: &str, series: &str) -> f64 {
    metrics
        .lines()
        .find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
        .unwrap_or_else(|| panic!("series {series} is not in {metrics}"))
}

fn extract_metric_names(text: &str) -> BTreeSet<&str> {
    text.split(|character: char| !character.is_ascii_alphanumeric() && character != '_')
        .filter(|word| word.len() > "drystone_".len() && word.starts_with("drystone_"))
        .collect()
}

async fn get_exit_code(cluster: &Cluster, command_line: &str) -> i32 {
    let arguments: Vec<&str> = command_line.split(' ').collect();
    process::capture_output(&mut cluster.build_cli_command(&arguments)).await.status.code().unwrap()
}

#[tokio::test]
async fn the_dashboard_shows_and_drives_a_real_cluster() {
    let cluster = Cluster::start(&[]).await;
    let workload = Workload::start(&cluster, WAIT_TIMEOUT).await;
    run_and_assert_success(&mut cluster.build_script_command("node", "../controller/dashboard-tests/live.js")).await;
    cluster.wait_until_settled(4).await;
    workload.finish_without_errors(&cluster).await;
}

#[tokio::test]
async fn metrics_reflect_the_cluster_and_cover_every_alert_and_panel() {
    let cluster = Cluster::start(&["--partitions=3"]).await;
    let (_, targets_json) = fetch_url(&format!("{}/v1/prometheus-targets", cluster.admin_url)).await;
    let target_groups: Vec<Value> = serde_json::from_str(&targets_json).unwrap();
    let agent_urls: Vec<String> =
        target_groups.iter().map(|group| format!("http://{}", group["targets"][0].as_str().unwrap())).collect();
    for base_url in agent_urls.iter().chain([&cluster.admin_url]) {
        for path in ["healthz", "readyz"] {
            let (status_code, _) = fetch_url(&format!("{base_url}/{path}")).await;
            assert_eq!(status_code, 200, "{base_url}/{path}");
        }
    }

    let scrape_metrics = async |base_url: &str| fetch_url(&format!("{base_url}/metrics")).await.1;
    let mut router = cluster.create_router();
    for number in 0..500 {
        let command_name = if number % 5 == 0 { "INCR" } else { "GET" };
        router.call(&[command_name, &format!("{number}")]).await.unwrap();
    }
    let check_request_counts = async || {
        let scrapes = futures::future::join_all(agent_urls.iter().map(|url| scrape_metrics(url))).await;
        let sum_series = |series: &str| scrapes.iter().map(|metrics| get_sample(metrics, series)).sum::<f64>();
        let read_count = sum_series(r#"drystone_requests_total{kind="read"}"#);
        let write_count = sum_series(r#"drystone_requests_total{kind="write"}"#);
        let is_up_to_date =
            read_count == 400.0 && write_count == 100.0 && sum_series(r#"drystone_replicas{role="follower"}"#) == 6.0;
        is_up_to_date.then(|| scrapes.concat())
    };
    let agent_metrics: String = wait_until("every request is counted", check_request_counts).await;
    let all_metrics = agent_metrics + &scrape_metrics(&cluster.admin_url).await;
    assert_eq!(get_sample(&all_metrics, r#"drystone_partitions{table="default",health="ok"}"#), 3.0);

    let repository_root = get_package_path("..");
    let [alerts, panels, documentation] = ["monitoring/alerts.yml", "monitoring/grafana.json", "docs/monitoring.md"]
        .map(|path| std::fs::read_to_string(repository_root.join(path)).unwrap());
    let referencing_text = [alerts, panels, documentation.clone()].concat();
    let referenced_names = extract_metric_names(&referencing_text);
    let exported_names = extract_metric_names(&all_metrics);
    let missing_names: Vec<_> = referenced_names.difference(&exported_names).collect();
    assert!(missing_names.is_empty(), "metrics are referenced but not exported: {missing_names:?}");
    let family_names = all_metrics.lines().filter_map(|line| line.strip_prefix("# TYPE drystone_")?.split(' ').next());
    let undocumented_names: Vec<&str> = family_names.filter(|name| !documentation.contains(name)).collect();
    assert!(undocumented_names.is_empty(), "metrics are not in docs/monitoring.md: {undocumented_names:?}");

    let workload = Workload::start(&cluster, WAIT_TIMEOUT / 200).await;
    let frozen_host = cluster.get_status().await.hosts.remove(0);
    process::send_signal(frozen_host.pid.unwrap(), Signal::STOP);
    let silent_series = format!(r#"drystone_hosts{{zone="{}",state="silent"}}"#, frozen_host.zone);
    wait_until("the metrics and the status report the frozen host", async || {
        let metrics = scrape_metrics(&cluster.admin_url).await;
        let status = cluster.get_status().await;
        let is_degraded = get_sample(&metrics, r#"drystone_partitions{table="default",health="degraded"}"#) == 3.0;
        let is_silent = get_sample(&metrics, &silent_series) == 1.0;
        let is_lagging = status.hosts[0].stats.lag_millis > 0;
        let is_other_host_writing = status.hosts[1].stats.writes_per_second > 0;
        (is_degraded && is_silent && is_lagging && is_other_host_writing).then_some(())
    })
    .await;
    let output = cluster.run_cli("status --check").await;
    assert!(output.starts_with("Drystone is working on") && output.contains("the group replaces it"), "{output}");
    process::send_signal(frozen_host.pid.unwrap(), Signal::CONT);
    workload.stop().await;
}

#[tokio::test]
async fn with_keys_only_pages_and_health_checks_need_no_token() {
    let mut cluster = Cluster::new(&["--hosts=1", "--zones=1", "--partitions=1"]).with_keys().await;
    cluster.start_dev().await;
    let trust = Trust::from_pem(&cluster.run_cli("secrets show ca").await).unwrap();
    let http_client = Trust::create_http_client_builder(Some(&trust)).unwrap().build().unwrap();
    let token = cluster.run_cli("secrets show viewer-token").await;
    let admin_url = &cluster.admin_url;
    let agent_url = &format!("https://{}", cluster.get_status().await.hosts[0].stats.http_address);

    let endpoints = [
        (admin_url, "/", 200),
        (admin_url, "/dashboard/main.js", 200),
        (admin_url, "/healthz", 200),
        (admin_url, "/readyz", 200),
        (agent_url, "/healthz", 200),
        (agent_url, "/readyz", 200),
        (admin_url, "/metrics", 401),
        (admin_url, "/v1/status", 401),
        (admin_url, "/v1/openapi.json", 401),
        (admin_url, "/v1/prometheus-targets", 401),
        (agent_url, "/metrics", 401),
    ];
    for (base_url, path, expected_without_token) in endpoints {
        let url = format!("{base_url}{path}");
        assert_eq!(http_client.get(&url).send().await.unwrap().status(), expected_without_token, "{url}");
        assert_eq!(http_client.get(&url).bearer_auth(token.trim()).send().await.unwrap().status(), 200, "{url}");
    }
    assert_eq!(http_client.get(format!("{admin_url}/dashboard/..%2FCargo.toml")).send().await.unwrap().status(), 404);
}

#[tokio::test]
async fn the_api_conforms_to_its_openapi_description() {
    let cluster = Cluster::start(&["--partitions=2"]).await;
    run_and_assert_success(&mut cluster.build_python_command("openapi.py")).await;
}

#[tokio::test]
async fn commands_print_one_json_document_and_exit_codes_identify_the_failure() {
    let cluster = Cluster::start(&["--partitions=2"]).await;
    let host_id = cluster.get_status().await.hosts[0].id.clone();
    let drain_command = format!("host drain {host_id}");
    let undrain_command = format!("host undrain {host_id}");
    let command_lines = [
        "status",
        "wait",
        "scale 3",
        "verify",
        "events",
        "config get",
        "config set moves-per-host 2",
        "table create t --partitions 1",
        "table list",
        "table alter t --durability async",
        "export t --output t.jsonl",
        "backup now",
        "backup list",
        "backup verify",
        "table drop t --yes",
        "backup prune --yes",
        "shard-map",
        "plan",
        "recover",
        &drain_command,
        &undrain_command,
        "wait",
        "deploy -- echo noise",
        "secrets create keys",
        "secrets password t --secrets-file keys",
        "decommission --yes",
        "decommission --undo",
        "maintenance on",
    ];
    for command_line in command_lines {
        let output = cluster.run_cli(&format!("--json {command_line}")).await;
        let document = serde_json::from_str::<Value>(&output);
        assert!(document.is_ok_and(|value| value.is_object() || value.is_array()), "{command_line}: {output}");
    }
    assert!(cluster.run_cli("status").await.contains("What to do: Run `drystone maintenance off`"));

    cluster.run_cli(&format!("host can-stop {host_id}")).await;
    let second_can_stop_command = format!("host can-stop {}", cluster.get_status().await.hosts[1].id);
    let expected_exit_codes = [
        ("scale 1", 1),
        ("scale many", 2),
        ("status --admin 127.0.0.1:1", 3),
        ("wait --timeout 0s --admin 127.0.0.1:1", 3),
        ("status --check", 4),
        ("wait --hosts 9 --timeout 0s", 4),
        (&second_can_stop_command, 4),
    ];
    for (command_line, expected_code) in expected_exit_codes {
        assert_eq!(get_exit_code(&cluster, command_line).await, expected_code, "{command_line}");
    }

    cluster.run_cli(&undrain_command).await;
    cluster.assert_cli_fails("deploy -- false", "--abort").await;
    assert!(cluster.get_status().await.find_problem(ProblemCode::DeployHalted).unwrap().next_step.is_some());
    assert!(cluster.run_cli("deploy --abort").await.contains("the deploy is aborted"));
    cluster.assert_cli_fails("scale 1 --json", r#""code":"invalid-argument""#).await;
}

#[tokio::test]
async fn logs_can_be_json() {
    let cluster = Cluster::start(&["--hosts=1", "--zones=1", "--partitions=1", "--log-format=json"]).await;
    let host_dir = cluster.get_host_dir(&cluster.get_status().await.hosts[0]);
    let agent_log = std::fs::read_to_string(host_dir.join("agent.log")).unwrap();
    for (log, expected_message) in [(cluster.read_log("dev"), "leads"), (agent_log, "the agent has started")] {
        let records: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        let is_expected_record = |record: &Value| {
            record["level"] == "INFO" && record["message"].as_str().unwrap().contains(expected_message)
        };
        assert!(records.iter().any(is_expected_record));
    }
}
