//! Tests of group events that are delivered through SQS, SNS and EventBridge.
//!
//! With `--poll-interval=1h`, the controller can detect a change to the group only through an event.

use std::time::Duration;

use drystone_localstack_tests::localstack::{self, run_aws};
use drystone_localstack_tests::process::{Signal, allocate_port, create_http_client, send_signal};
use drystone_localstack_tests::{Cluster, ProductionCluster, WAIT_TIMEOUT, Workload, wait_until};
use drystone_protocol::admin::ProblemCode;
use serde_json::{Value, json};

use crate::run_group_command;

const WEBHOOK_KEY: &str = "a-key-only-for-these-tests";

/// Creates a cluster, not yet started, whose local cloud sends its events to LocalStack.
async fn create_production_cluster() -> ProductionCluster {
    ProductionCluster::new(&["--events-endpoint", &localstack::get_endpoint()]).await
}

/// Starts the cluster with a controller that polls frequently, and then replaces it with two that poll hourly.
///
/// Only the standby, `controllers[1]`, gets `event_flags`, so events arrive at a controller that is not the leader.
async fn start_event_driven(production: &mut ProductionCluster, event_flags: &[&str]) {
    production.add_controller(&[]);
    production.cluster.start_dev().await;

    production.add_controller(&["--poll-interval=1h"]);
    production.take_leader().await.send_signal(Signal::TERM);
    production.cluster.wait_until_settled(3).await;

    production.add_controller(&[event_flags, &["--poll-interval=1h"]].concat());
    wait_until("the standby controller responds", async || production.controllers[1].get_leader().await).await;
}

/// Sets `target_arn` as the notification target of both lifecycle hooks.
async fn set_hook_target(cluster: &Cluster, target_arn: &str) {
    for hook_name in ["drystone-launch", "drystone-drain"] {
        let arguments =
            ["put-lifecycle-hook", "--lifecycle-hook-name", hook_name, "--notification-target-arn", target_arn];
        run_group_command(cluster, &arguments).await;
    }
}

/// Sets the desired capacity. It waits for the hosts before it runs `drystone wait`, which would trigger a poll.
async fn resize_group(cluster: &Cluster, host_count: usize) {
    run_group_command(cluster, &["set-desired-capacity", "--desired-capacity", &host_count.to_string()]).await;
    let check_resized = async || (cluster.get_status().await.iter_live_hosts().count() == host_count).then_some(());
    wait_until("the number of live hosts equals the desired capacity", check_resized).await;
    cluster.wait_until_settled(host_count).await;
}

/// Creates an SQS queue, and returns its URL and ARN.
async fn create_queue() -> (String, String) {
    let url = run_aws(&["sqs", "create-queue", "--queue-name", &localstack::generate_unique_name()]).await;
    let arguments = [
        "sqs",
        "get-queue-attributes",
        "--queue-url",
        &url,
        "--attribute-names=QueueArn",
        "--query=Attributes.QueueArn",
    ];
    let arn = run_aws(&arguments).await;
    (url, arn)
}

async fn create_topic() -> String {
    run_aws(&["sns", "create-topic", "--name", &localstack::generate_unique_name()]).await
}

fn build_spot_warning(instance_id: &str) -> Value {
    json!({"source": "aws.ec2", "detail-type": "EC2 Spot Instance Interruption Warning",
        "detail": {"instance-id": instance_id}})
}

#[tokio::test]
async fn a_queue_delivers_events_and_its_test_and_invalid_messages_are_deleted() {
    let (queue_url, queue_arn) = create_queue().await;
    let mut production = create_production_cluster().await;
    for body in [
        "not json",
        r#"{"Event": "autoscaling:SOMETHING_NEW", "AutoScalingGroupName": "another"}"#,
        &build_spot_warning("i-0").to_string(),
    ] {
        run_aws(&["sqs", "send-message", "--queue-url", &queue_url, "--message-body", body]).await;
    }
    start_event_driven(&mut production, &["--queue-url", &queue_url]).await;
    let cluster = &production.cluster;
    let workload = Workload::start(cluster, WAIT_TIMEOUT).await;

    set_hook_target(cluster, &queue_arn).await;
    let query = "--query=Attributes.[ApproximateNumberOfMessages, ApproximateNumberOfMessagesNotVisible]";
    let count_arguments = ["sqs", "get-queue-attributes", "--queue-url", &queue_url, "--attribute-names=All", query];
    wait_until("the queue is empty", async || (run_aws(&count_arguments).await == "0\t0").then_some(())).await;
    resize_group(cluster, 4).await;

    let killed_host = cluster.get_master("key").await;
    send_signal(killed_host.pid.unwrap(), Signal::KILL);
    cluster.wait_until_host_removed_and_settled(&killed_host, 4).await;
    workload.finish(cluster).await;
}

#[tokio::test]
async fn lost_duplicated_and_delayed_events_change_no_outcome() {
    let (queue_url, queue_arn) = create_queue().await;
    let mut production = create_production_cluster().await;
    for _ in 0..2 {
        production.add_controller(&["--queue-url", &queue_url, "--poll-interval=3s"]);
    }
    production.cluster.start_dev().await;
    let cluster = &production.cluster;
    let workload = Workload::start(cluster, WAIT_TIMEOUT).await;

    cluster.set_cloud_faults("", json!({"unreliable_events": 0.5})).await;
    set_hook_target(cluster, &queue_arn).await;
    resize_group(cluster, 9).await;
    resize_group(cluster, 3).await;
    workload.finish_without_errors(cluster).await;
}

#[tokio::test]
async fn the_webhook_accepts_only_messages_that_sns_signed_for_its_topic() {
    let topic_arn = create_topic().await;
    let other_topic_arn = create_topic().await;
    let mut production = create_production_cluster().await;
    let listen_address = format!("127.0.0.1:{}", allocate_port());
    let webhook_url = format!("http://{listen_address}/sns");
    let sns_endpoint = localstack::get_endpoint();
    let event_flags = ["--webhook-listen", &listen_address, "--sns-topic", &topic_arn, "--sns-endpoint", &sns_endpoint];
    start_event_driven(&mut production, &event_flags).await;
    let cluster = &production.cluster;
    let workload = Workload::start(cluster, WAIT_TIMEOUT).await;

    // SNS delivers no notification until the webhook has confirmed the subscription.
    run_aws(&[
        "sns",
        "subscribe",
        "--topic-arn",
        &topic_arn,
        "--protocol=http",
        "--notification-endpoint",
        &webhook_url,
    ])
    .await;
    wait_until("the webhook has confirmed the subscription", async || {
        cluster.read_log(&production.controllers[1].admin_address).contains("confirmed the webhook").then_some(())
    })
    .await;
    set_hook_target(cluster, &topic_arn).await;
    for (signature_version, host_count) in [("1", 4), ("2", 5)] {
        run_aws(&[
            "sns",
            "set-topic-attributes",
            "--topic-arn",
            &topic_arn,
            "--attribute-name=SignatureVersion",
            "--attribute-value",
            signature_version,
        ])
        .await;
        // The sleep lets the controller return to its hourly poll interval.
        tokio::time::sleep(Duration::from_secs(6)).await;
        resize_group(cluster, host_count).await;
    }

    // A subscribed queue provides envelopes with real SNS signatures.
    let target_host = cluster.get_master("key").await;
    let (queue_url, queue_arn) = create_queue().await;
    let fetch_signed_envelope = async |topic: &str, message: &str| -> Value {
        run_aws(&["sns", "subscribe", "--topic-arn", topic, "--protocol=sqs", "--notification-endpoint", &queue_arn])
            .await;
        run_aws(&["sns", "publish", "--topic-arn", topic, "--subject=A subject", "--message", message]).await;
        let body = run_aws(&[
            "sqs",
            "receive-message",
            "--queue-url",
            &queue_url,
            "--wait-time-seconds=20",
            "--visibility-timeout=900",
            "--query=Messages[0].Body",
        ])
        .await;
        serde_json::from_str(&body).unwrap()
    };
    let spot_warning = build_spot_warning(&target_host.id.0).to_string();
    let valid_envelope = fetch_signed_envelope(&topic_arn, "héllo\n").await;
    let other_topic_envelope = fetch_signed_envelope(&other_topic_arn, &spot_warning).await;

    let post_envelope = async |envelope: &Value| {
        create_http_client().post(&webhook_url).body(envelope.to_string()).send().await.unwrap().status().as_u16()
    };
    let replace_field = |envelope: &Value, field: &str, value: &str| {
        let mut modified_envelope = envelope.clone();
        modified_envelope[field] = value.into();
        modified_envelope
    };
    let untrusted_certificate_url = format!("{}/a.pem", cluster.cloud_url);
    assert_eq!(post_envelope(&valid_envelope).await, 200);
    assert_eq!(post_envelope(&replace_field(&valid_envelope, "Message", &spot_warning)).await, 403);
    assert_eq!(post_envelope(&replace_field(&valid_envelope, "SigningCertURL", &untrusted_certificate_url)).await, 403);
    assert_eq!(post_envelope(&other_topic_envelope).await, 403);
    assert_eq!(post_envelope(&replace_field(&other_topic_envelope, "TopicArn", &topic_arn)).await, 403);
    assert_eq!(post_envelope(&build_spot_warning(&target_host.id.0)).await, 400);
    assert_eq!(post_envelope(&replace_field(&valid_envelope, "Message", &"x".repeat(520 << 10))).await, 413);

    workload.finish_without_errors(cluster).await;
    assert!(!cluster.get_events().await.contains("has notice"));
}

#[tokio::test]
async fn an_api_destination_with_the_key_delivers_a_spot_interruption_warning() {
    let mut production = create_production_cluster().await;
    let listen_address = format!("127.0.0.1:{}", allocate_port());
    let key_file = production.cluster.get_dir().join("key");
    let resource_name = localstack::generate_unique_name();
    // The key file has a byte order mark and a CRLF line ending.
    std::fs::write(&key_file, format!("\u{feff}{WEBHOOK_KEY}\r\n")).unwrap();
    let event_flags = ["--webhook-listen", &listen_address, "--webhook-key-file", key_file.to_str().unwrap()];
    start_event_driven(&mut production, &event_flags).await;
    let cluster = &production.cluster;
    let workload = Workload::start(cluster, WAIT_TIMEOUT).await;

    let webhook_url = format!("http://{listen_address}/eventbridge");
    let hosts = cluster.get_status().await.hosts;
    let build_request = || create_http_client().post(&webhook_url).json(&build_spot_warning(&hosts[0].id.0));
    for unauthorized_request in [build_request(), build_request().header("x-api-key", &WEBHOOK_KEY[1..])] {
        assert_eq!(unauthorized_request.send().await.unwrap().status(), 403);
    }

    let auth_parameters =
        json!({"ApiKeyAuthParameters": {"ApiKeyName": "x-api-key", "ApiKeyValue": WEBHOOK_KEY}}).to_string();
    let connection_arn = run_aws(&[
        "events",
        "create-connection",
        "--name",
        &resource_name,
        "--authorization-type=API_KEY",
        "--auth-parameters",
        &auth_parameters,
        "--query=ConnectionArn",
    ])
    .await;
    // The URL is passed as JSON, because the AWS CLI fetches a URL that is given as a flag's value.
    let endpoint_json = json!({"InvocationEndpoint": webhook_url}).to_string();
    let destination_arn = run_aws(&[
        "events",
        "create-api-destination",
        "--name",
        &resource_name,
        "--connection-arn",
        &connection_arn,
        "--cli-input-json",
        &endpoint_json,
        "--http-method=POST",
        "--query=ApiDestinationArn",
    ])
    .await;
    run_aws(&["events", "put-rule", "--name", &resource_name, "--event-pattern", r#"{"source": ["aws.ec2"]}"#]).await;
    let targets =
        json!([{"Id": "1", "Arn": destination_arn, "RoleArn": "arn:aws:iam::000000000000:role/events"}]).to_string();
    run_aws(&["events", "put-targets", "--rule", &resource_name, "--targets", &targets]).await;

    let warning = build_spot_warning(&hosts[1].id.0);
    let entries = json!([{"Source": warning["source"], "DetailType": warning["detail-type"],
        "Detail": warning["detail"].to_string()}]);
    run_aws(&["events", "put-events", "--entries", &entries.to_string()]).await;

    cluster.wait_for_problem(ProblemCode::HostTerminationNotice).await;
    let status = cluster.wait_until_settled(3).await;
    let host_loads: Vec<_> = hosts.iter().map(|host| status.get_host_load(&host.id)).collect();
    assert_eq!(host_loads, [(4, 8), (0, 8), (4, 8)]);
    workload.finish_without_errors(cluster).await;
}
