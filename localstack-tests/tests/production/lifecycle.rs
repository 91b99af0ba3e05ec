//! Tests of the Auto Scaling lifecycle (refreshes, zone outages, interruptions, standby), through the real AWS SDK.

use std::collections::BTreeSet;
use std::time::Duration;

use drystone_localstack_tests::process::{Signal, send_signal};
use drystone_localstack_tests::{Cluster, WAIT_TIMEOUT, Workload, wait_until};
use drystone_protocol::admin::{ProblemCode, Status};
use drystone_protocol::{HostId, get_unix_millis};
use serde_json::json;

use crate::run_group_command;

/// Starts a cluster of six partitions with `flags`, and a workload on it.
async fn start_with_workload(flags: &[&str]) -> (Cluster, Workload) {
    let cluster = Cluster::start(&[flags, &["--partitions=6"]].concat()).await;
    let workload = Workload::start(&cluster, WAIT_TIMEOUT).await;
    (cluster, workload)
}

fn get_host_ids(status: &Status) -> BTreeSet<HostId> {
    status.hosts.iter().map(|host| host.id.clone()).collect()
}

/// Starts an instance refresh whose `ScaleInProtectedInstances` preference is `protection_policy`.
async fn start_instance_refresh(cluster: &Cluster, protection_policy: &str) {
    let preferences = json!({"MinHealthyPercentage": 100, "MaxHealthyPercentage": 110, "ScaleInProtectedInstances": protection_policy});
    run_group_command(cluster, &["start-instance-refresh", "--preferences", &preferences.to_string()]).await;
}

#[tokio::test]
async fn a_refresh_replaces_every_host_and_no_request_fails() {
    let (cluster, workload) = start_with_workload(&[]).await;
    for protection_policy in ["Refresh", "Wait"] {
        let old_host_ids = get_host_ids(&cluster.get_status().await);
        start_instance_refresh(&cluster, protection_policy).await;
        let check_replaced =
            async || get_host_ids(&cluster.get_status().await).is_disjoint(&old_host_ids).then_some(());
        wait_until("every old host is terminated", check_replaced).await;
        cluster.wait_until_settled(3).await;
    }
    workload.finish_without_errors(&cluster).await;
}

#[tokio::test]
async fn a_launch_whose_agent_never_starts_is_abandoned_and_no_healthy_host_is_terminated() {
    let (cluster, workload) = start_with_workload(&["--set=launch-timeout=5s"]).await;
    let initial_host_ids = get_host_ids(&cluster.get_status().await);

    cluster.set_cloud_faults("", json!({"broken_image": true})).await;
    start_instance_refresh(&cluster, "Refresh").await;
    wait_until("two launches are abandoned", async || {
        (cluster.get_events().await.matches("abandoning its launch").count() >= 2).then_some(())
    })
    .await;
    assert_eq!(get_host_ids(&cluster.get_status().await), initial_host_ids);
    workload.finish_without_errors(&cluster).await;
}

#[tokio::test]
async fn replicas_move_to_other_racks_during_a_zone_outage_and_back_afterwards() {
    let (cluster, workload) = start_with_workload(&["--racks=2"]).await;
    let killed_host = cluster.get_master("key").await;
    cluster.set_cloud_faults("", json!({"unavailable_zones": [killed_host.zone]})).await;
    send_signal(killed_host.pid.unwrap(), Signal::KILL);
    let hosts = cluster.wait_until_host_removed_and_settled(&killed_host, 3).await.hosts;
    let racks: BTreeSet<_> = hosts.into_iter().map(|host| (host.zone, host.rack.unwrap())).collect();
    assert!(racks.len() == 3 && racks.iter().all(|(zone, _)| *zone != killed_host.zone), "{racks:?}");
    workload.finish(&cluster).await;

    let workload = Workload::start(&cluster, WAIT_TIMEOUT).await;
    cluster.set_cloud_faults("", json!({})).await;
    wait_until("the group launches a host in the recovered zone", async || {
        cluster.get_status().await.hosts.into_iter().find(|host| host.zone == killed_host.zone)
    })
    .await;
    let status = cluster.wait_until_settled(3).await;
    let zones: BTreeSet<_> = status.hosts.iter().map(|host| &host.zone).collect();
    assert_eq!(zones.len(), 3);
    workload.finish_without_errors(&cluster).await;
}

#[tokio::test]
async fn masters_move_before_a_spot_interruption_or_a_scheduled_event() {
    let (cluster, workload) = start_with_workload(&[]).await;
    let build_interruption = |time_millis: u64| json!({"interrupted_at": time_millis});
    let build_retirement =
        |time_millis: u64| json!({"event": {"code": "instance-retirement", "not_before": time_millis}});
    let cases: [(&dyn Fn(u64) -> serde_json::Value, &str); 2] =
        [(&build_interruption, "a Spot interruption"), (&build_retirement, "a scheduled instance-retirement")];

    for (build_fault, expected_notice) in cases {
        let host = cluster.get_master("key").await;
        let instance_path = format!("/{}", host.id);
        cluster.set_cloud_faults(&instance_path, build_fault(get_unix_millis() + 600_000)).await;
        // The notice of the previous case's instance may still be listed.
        wait_until(expected_notice, async || {
            let problems = cluster.get_status().await.problems;
            let mut notices = problems.iter().filter(|problem| problem.code == ProblemCode::HostTerminationNotice);
            notices.any(|problem| problem.message.contains(expected_notice)).then_some(())
        })
        .await;
        assert_eq!(cluster.wait_until_settled(3).await.get_host_load(&host.id), (0, 6));

        // Once every writer has made progress, each has been redirected away from `host` before it terminates.
        workload.wait_for_progress().await;
        cluster.set_cloud_faults(&instance_path, build_fault(get_unix_millis())).await;
        cluster.wait_until_host_removed_and_settled(&host, 3).await;
    }
    workload.finish_without_errors(&cluster).await;
}

#[tokio::test]
async fn warm_and_standby_instances_get_no_partitions() {
    let (cluster, workload) = start_with_workload(&["--hosts=4"]).await;
    // us-east-1a has two hosts. Taking one from another zone would make the group rebalance its zones.
    let standby_id = cluster.get_status().await.hosts.into_iter().find(|host| host.zone == "us-east-1a").unwrap().id;
    run_group_command(&cluster, &["put-warm-pool", "--min-size=1"]).await;
    let find_warm_instance = async || {
        let arguments = ["describe-warm-pool", "--query=Instances[?LifecycleState=='Warmed:Running'].InstanceId"];
        Some(run_group_command(&cluster, &arguments).await).filter(|instance_id| !instance_id.is_empty())
    };
    let warm_id = HostId::from(wait_until("the warm instance's launch hook is completed", find_warm_instance).await);

    run_group_command(
        &cluster,
        &["enter-standby", "--instance-ids", &standby_id.0, "--should-decrement-desired-capacity"],
    )
    .await;
    let status = cluster.wait_until_settled(3).await;
    assert!(get_host_ids(&status).contains(&warm_id));
    assert_eq!(status.get_host_load(&standby_id), (0, 0));
    assert_eq!(status.get_host_load(&warm_id), (0, 0));

    run_group_command(&cluster, &["exit-standby", "--instance-ids", &standby_id.0]).await;
    run_group_command(&cluster, &["set-desired-capacity", "--desired-capacity=5"]).await;
    let status = cluster.wait_until_settled(5).await;
    for host_id in [&standby_id, &warm_id] {
        let (_, replica_count) = status.get_host_load(host_id);
        assert!(replica_count > 0, "host {host_id} has no replicas");
    }
    workload.finish_without_errors(&cluster).await;
}

#[tokio::test]
async fn a_desired_capacity_of_zero_drains_nothing_and_a_dead_host_is_still_replaced() {
    let (cluster, workload) = start_with_workload(&[]).await;
    run_group_command(&cluster, &["set-desired-capacity", "--desired-capacity=0"]).await;
    cluster.wait_for_problem(ProblemCode::ScaleInBlocked).await;

    let killed_host = cluster.wait_until_settled(3).await.hosts.remove(0);
    send_signal(killed_host.pid.unwrap(), Signal::KILL);
    cluster.wait_until_host_removed_and_settled(&killed_host, 3).await;
    assert!(cluster.get_events().await.contains("raising the desired size to 3"));
    workload.finish(&cluster).await;
}

#[tokio::test]
async fn failed_stale_and_paginated_responses_are_not_treated_as_host_failures() {
    let (cluster, workload) = start_with_workload(&["--set=rebalance-delay=2s"]).await;
    let initial_status = cluster.get_status().await;
    cluster.set_cloud_faults("", json!({"failing_calls": 1.0})).await;
    cluster.wait_for_problem(ProblemCode::GroupUnreadable).await;
    // The sleep is twice `rebalance-delay`.
    tokio::time::sleep(Duration::from_secs(4)).await;
    assert_eq!(json!(cluster.wait_until_settled(3).await.tables), json!(initial_status.tables));

    cluster.set_cloud_faults("", json!({"failing_calls": 0.3, "stale_reads": 0.3, "short_pages": true})).await;
    for host_count in [6, 3] {
        wait_until("the scale request succeeds", async || {
            cluster.create_admin_client().scale_group(host_count).await.ok()
        })
        .await;
        let is_resized = |status: &Status| status.settled && status.hosts.len() == host_count;
        wait_until("the cluster settles at the new size", async || Some(cluster.get_status().await).filter(is_resized))
            .await;
    }
    assert!(!cluster.get_events().await.contains("marking it unhealthy"));

    cluster.set_cloud_faults("", json!({})).await;
    cluster.wait_until_settled(3).await;
    workload.finish_without_errors(&cluster).await;
}
