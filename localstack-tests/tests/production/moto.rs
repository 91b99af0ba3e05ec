//! Tests the controller's Auto Scaling and EC2 calls against moto, an emulator that is independent of the local cloud.

use std::process::Stdio;

use drystone_client::AdminClient;
use drystone_localstack_tests::process::{
    self, Signal, allocate_port, build_drystone_command, run_and_assert_success, send_signal,
};
use drystone_localstack_tests::{WAIT_TIMEOUT, wait_until};

#[tokio::test]
async fn a_controller_sets_the_protection_and_health_of_moto_instances() {
    let moto_port = allocate_port();
    let admin_port = allocate_port();
    let agent_port = allocate_port();
    let moto_url = format!("http://127.0.0.1:{moto_port}");
    let dir = tempfile::tempdir().unwrap();
    let mut moto_command = process::build_isolated_command("moto_server");
    moto_command.args(["-H", "127.0.0.1", "-p", &moto_port.to_string()]).stderr(Stdio::null());
    let _moto_process = moto_command.spawn().expect("cannot run moto_server (`make test` installs it)");
    let probe_moto = async || process::create_http_client().get(format!("{moto_url}/moto-api/")).send().await.ok();
    wait_until("moto responds", probe_moto).await;

    let run_aws = async |arguments: &[&str]| {
        run_and_assert_success(&mut process::build_aws_command(&moto_url, arguments)).await.trim().to_owned()
    };
    let image_id = run_aws(&["ec2", "describe-images", "--query=Images[0].ImageId"]).await;
    let template_data = format!(r#"{{"ImageId": "{image_id}", "InstanceType": "t3.micro"}}"#);
    run_aws(&[
        "ec2",
        "create-launch-template",
        "--launch-template-name=agents",
        "--launch-template-data",
        &template_data,
    ])
    .await;
    run_aws(&[
        "autoscaling",
        "create-auto-scaling-group",
        "--auto-scaling-group-name=g",
        "--launch-template=LaunchTemplateName=agents",
        "--min-size=0",
        "--max-size=9",
        "--desired-capacity=4",
        "--availability-zones=us-east-1a",
    ])
    .await;
    // `filter` is a JMESPath filter expression, or empty to select every instance.
    let list_instance_ids = async |filter: &str| {
        let query = format!("--query=AutoScalingGroups[0].Instances[{filter}].InstanceId");
        let output = run_aws(&["autoscaling", "describe-auto-scaling-groups", &query]).await;
        output.split_whitespace().map(str::to_owned).collect::<Vec<_>>()
    };

    let log_path = dir.path().join("controller.log");
    let mut controller = build_drystone_command();
    controller.args(["controller", "--group=g", "--partitions=4", "--poll-interval=500ms", "--set=rebalance-delay=5s"]);
    controller.arg("--dir").arg(dir.path().join("controller"));
    controller.arg(format!("--admin-listen=127.0.0.1:{admin_port}"));
    controller.arg(format!("--agent-listen=127.0.0.1:{agent_port}"));
    controller.env("AWS_ENDPOINT_URL", &moto_url).stderr(std::fs::File::create(&log_path).unwrap());
    let _controller_process = controller.spawn().unwrap();

    let mut agent_processes = Vec::new();
    for instance_id in list_instance_ids("").await {
        let mut agent = build_drystone_command();
        agent.args(["agent", "--id", &instance_id, "--zone=unknown"]);
        agent.args(["--listen=127.0.0.1:0", "--peer-listen=127.0.0.1:0"]);
        agent.args(["--http-listen=127.0.0.1:0", "--entry-listen=127.0.0.1:0"]);
        agent.arg("--dir").arg(dir.path().join(&instance_id));
        agent.arg(format!("--controller=127.0.0.1:{agent_port}"));
        agent.arg(format!("--backups=file://{}/backups", dir.path().display()));
        agent_processes.push((instance_id, agent.stderr(Stdio::null()).spawn().unwrap()));
    }

    let admin_client = AdminClient::new(&format!("127.0.0.1:{admin_port}")).unwrap();
    let status = admin_client.wait_until_settled(Some(4), WAIT_TIMEOUT).await.unwrap();
    assert!(status.hosts.iter().all(|host| host.zone == "us-east-1a"));
    let check_protected = async || (list_instance_ids("?ProtectedFromScaleIn").await.len() == 4).then_some(());
    wait_until("all four instances are protected", check_protected).await;

    admin_client.scale_group(3).await.unwrap();
    let find_unprotected = async || list_instance_ids("?!ProtectedFromScaleIn").await.pop();
    let unprotected_id = wait_until("an instance is unprotected", find_unprotected).await;
    assert_eq!(admin_client.get_status().await.unwrap().get_host_load(&unprotected_id.as_str().into()), (0, 0));
    // moto scales in when the desired capacity is set, but not when protection is removed, so set it again.
    admin_client.scale_group(3).await.unwrap();
    agent_processes.retain(|(instance_id, _)| *instance_id != unprotected_id);
    admin_client.wait_until_settled(Some(3), WAIT_TIMEOUT).await.unwrap();

    let (hung_id, hung_process) = &agent_processes[0];
    send_signal(hung_process.id().unwrap(), Signal::STOP);
    let find_unhealthy = async || list_instance_ids("?HealthStatus=='Unhealthy'").await.pop();
    let unhealthy_id = wait_until("an instance is marked unhealthy", find_unhealthy).await;
    assert_eq!(unhealthy_id, *hung_id);

    let log = std::fs::read_to_string(log_path).unwrap();
    assert!(!log.contains("cannot describe instances") && !log.contains("cannot read scheduled events"), "{log}");
}
