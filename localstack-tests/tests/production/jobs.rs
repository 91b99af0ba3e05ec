//! Tests of admin requests whose caller or leader fails half-way.

use drystone_client::{AdminClient, AdminError};
use drystone_localstack_tests::process::{Signal, send_signal};
use drystone_localstack_tests::{ProductionCluster, wait_until};
use drystone_protocol::jobs::{JobRequest, JobState};

#[tokio::test]
async fn a_decommission_finishes_without_its_caller_after_the_leader_is_killed() {
    let mut production = ProductionCluster::start(&[], 2, &[]).await;
    let leader = production.take_leader().await;
    let cluster = &production.cluster;
    cluster.write_random_values(2).await;

    // Frozen agents keep the job from finishing under the first leader.
    let agent_pids: Vec<u32> = cluster.get_status().await.hosts.iter().filter_map(|host| host.pid).collect();
    let signal_agents = |signal| agent_pids.iter().for_each(|pid| send_signal(*pid, signal));
    signal_agents(Signal::STOP);
    let job = cluster.create_admin_client().start_job(&JobRequest::Decommission).await.unwrap();
    leader.send_signal(Signal::KILL);

    let standby_address = &production.controllers[0].admin_address;
    let standby = AdminClient::new(standby_address).unwrap();
    let resumed_job = wait_until("the new leader has the job", async || standby.get_job(job.id).await.ok()).await;
    signal_agents(Signal::CONT);
    assert!(matches!(resumed_job.state, JobState::Running { .. }), "{resumed_job:?}");
    wait_until("the job has finished", async || standby.get_status().await.ok()?.decommissioned.then_some(())).await;

    let marker_path = cluster.get_dir().join("backups/decommissioned");
    assert!(!marker_path.exists());
    let wait_command = format!("job wait {} --admin {standby_address}", job.id);
    cluster.run_cli(&wait_command).await;
    assert!(marker_path.exists());

    cluster.run_cli(&format!("decommission --undo --admin {standby_address}")).await;
    cluster.assert_cli_fails(&wait_command, "reopened").await;
    assert!(!marker_path.exists());
    cluster.assert_cli_fails(&format!("job wait 1 --json --admin {standby_address}"), r#""code":"not-found""#).await;
}

#[tokio::test]
async fn a_request_that_zookeeper_never_answers_is_not_reported_as_rejected() {
    let mut production = ProductionCluster::start(&[], 1, &[]).await;
    let leader = production.take_leader().await;
    production.zookeeper.send_signal(Signal::STOP);

    let result = AdminClient::new(&leader.admin_address).unwrap().start_job(&JobRequest::Verify).await;

    // `NoLeader` is correct only if the controller detected the outage before it received the request.
    let error = result.unwrap_err().downcast::<AdminError>().unwrap();
    assert!(matches!(error, AdminError::OutcomeUnknown(_) | AdminError::NoLeader(_)), "{error:?}");
}
