//! Tests of a cluster with its production dependencies: ZooKeeper, and LocalStack's S3, SQS, SNS and EventBridge.
//!
//! No open-source emulator implements lifecycle hooks, so the local cloud provides the Auto Scaling group.

mod events;
mod jobs;
mod lifecycle;
mod moto;
mod s3;
mod zookeeper;

use drystone_localstack_tests::Cluster;
use drystone_localstack_tests::process::run_and_assert_success;
use drystone_protocol::admin::HostStatus;

/// Runs `aws autoscaling` with `arguments` and the name of the cluster's group. Returns its trimmed stdout.
async fn run_group_command(cluster: &Cluster, arguments: &[&str]) -> String {
    let mut command = cluster.build_autoscaling_command(arguments);
    command.arg("--auto-scaling-group-name=drystone-dev");
    run_and_assert_success(&mut command).await.trim().to_owned()
}

/// Terminates `host` through the Auto Scaling API, without reducing the group's desired capacity.
async fn terminate_instance(cluster: &Cluster, host: &HostStatus) {
    let arguments = ["terminate-instance-in-auto-scaling-group", "--no-should-decrement-desired-capacity"];
    run_and_assert_success(cluster.build_autoscaling_command(&arguments).args(["--instance-id", &host.id.0])).await;
}
