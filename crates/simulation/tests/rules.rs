//! The twelve rules in docs/replication.md. In addition to each test's assertions, the simulation always checks
//! that no acknowledged write is lost, that replicas agree, and that only the active master serves.

use std::time::Duration;

use drystone_controller::Controller;
use drystone_controller::state::{ClusterState, PartitionRecord};
use drystone_protocol::admin::ProblemCode;
use drystone_protocol::control::{FromAgent, Register, ReplicaCommand, ReplicaReport, ReplicaReports};
use drystone_protocol::features::LATEST_FEATURE_VERSION;
use drystone_protocol::topology::HostInfo;
use drystone_protocol::{Cluster, ClusterId, Durability, Epoch, HostId, PartitionId, ReplicaIdentity, Time};
use drystone_simulation::{Simulation, SimulationConfig};

const SECOND: Duration = Duration::from_secs(1);
const MILLISECOND: Duration = Duration::from_millis(1);

/// Returns a cluster with one partition, and the hosts of its voters, master first.
fn create_cluster(seed: u64, durability: Durability) -> (Simulation, [HostId; 3]) {
    let sim =
        Simulation::new(&SimulationConfig { seed, durability, partition_count: 1, ..SimulationConfig::default() });
    let voters = sim.get_voters().try_into().unwrap();
    (sim, voters)
}

fn get_partition_record(sim: &Simulation) -> PartitionRecord {
    sim.get_stored_state().partitions.values().next().unwrap().clone()
}

fn get_active_epoch(sim: &Simulation) -> Epoch {
    get_partition_record(sim).active_config.unwrap().epoch
}

/// Runs for one second, and returns whether any write was acknowledged.
fn acknowledges_writes(sim: &mut Simulation) -> bool {
    let initial_acked_count = sim.get_acked_write_count();
    sim.run_for(SECOND);
    sim.get_acked_write_count() > initial_acked_count
}

#[test]
fn rule_1_a_superseded_epoch_never_activates() {
    let (mut sim, [master, ..]) = create_cluster(0, Durability::Sync);
    sim.pause_host(&master, 5 * SECOND);
    sim.run_until(SECOND, "an epoch to begin", |sim| get_partition_record(sim).newest_epoch > get_active_epoch(sim));
    let superseded_epoch = get_partition_record(&sim).newest_epoch;
    sim.start_controller();
    sim.run_until(3 * SECOND, "an epoch to activate", |sim| get_active_epoch(sim) >= superseded_epoch);
    assert!(get_active_epoch(&sim) > superseded_epoch);
    sim.assert_convergence();
}

#[test]
fn rule_2_masters_with_unreplicated_tails_rejoin_without_a_rebuild() {
    let (mut sim, _) = create_cluster(0, Durability::Sync);
    for _ in 0..2 {
        let master = sim.get_voters().remove(0);
        sim.isolate_from_peers(&master);
        sim.run_for(SECOND);
        assert_ne!(sim.get_voters()[0], master);
        sim.unblock_all_links();
        sim.run_until_settled(5 * SECOND);
    }
    sim.assert_convergence();
    assert!(sim.get_failed_request_count() > 0, "no request failed, so no master had an unreplicated tail to truncate");
    assert_eq!(sim.get_restore_count(), 0);
}

#[test]
fn rule_3_a_restarted_master_needs_a_new_epoch() {
    let (mut sim, [master, ..]) = create_cluster(0, Durability::Sync);
    let initial_epoch = get_active_epoch(&sim);
    sim.stop_controller();
    sim.crash_host(&master);
    sim.restart_host(&master);
    assert!(!acknowledges_writes(&mut sim));
    sim.start_controller();
    assert!(acknowledges_writes(&mut sim));
    assert!(get_active_epoch(&sim) > initial_epoch);
}

#[test]
fn rule_4_a_wiped_disk_is_a_new_replica() {
    let (mut sim, [master, wiped_follower, lagging_follower]) = create_cluster(0, Durability::Sync);
    // The newest writes are on the master and on one follower, which then loses its disk.
    sim.block_link(Some(&master), Some(&lagging_follower));
    sim.run_for(200 * MILLISECOND);
    sim.crash_host(&master);
    sim.wipe_host(&wiped_follower);
    sim.run_for(SECOND);
    assert!(!acknowledges_writes(&mut sim));
    assert!(sim.get_status().find_problem(ProblemCode::PartitionWaitingForVoters).is_some());
    sim.unblock_all_links();
    sim.restart_host(&master);
    sim.assert_convergence();
}

#[test]
fn rule_5_nothing_is_acknowledged_from_one_zone() {
    for durability in [Durability::Sync, Durability::SemiSync, Durability::Async] {
        let (mut sim, [master, first_follower, second_follower]) = create_cluster(0, durability);
        sim.crash_host(&first_follower);
        sim.run_for(SECOND);
        sim.crash_host(&second_follower);
        sim.run_for(SECOND);
        assert_eq!(sim.get_voters(), [master]);
        assert!(!acknowledges_writes(&mut sim));
        sim.restart_host(&first_follower);
        sim.run_for(SECOND);
        assert!(acknowledges_writes(&mut sim));
    }
}

#[test]
fn rule_6_a_new_master_waits_for_the_old_masters_lease_to_expire() {
    for seed in 0..20 {
        let (mut sim, [master, ..]) = create_cluster(seed, Durability::Sync);
        // The master's heartbeats continue while its log is stalled, so its lease is still valid when it is deposed.
        sim.stall_disk(&master, 5 * SECOND);
        sim.run_until(3 * SECOND, "the master to report itself unhealthy", |sim| {
            get_partition_record(sim).newest_epoch > get_active_epoch(sim)
        });
        sim.block_both_directions(&master, None);
        sim.run_until(SECOND, "a new master", |sim| sim.get_voters()[0] != master);
        sim.unblock_all_links();
        sim.assert_convergence();
    }
}

#[test]
fn rule_7_in_semi_sync_a_restarted_voter_does_not_count_towards_a_seal() {
    let (mut sim, [master, restarted_follower, lagging_follower]) = create_cluster(0, Durability::SemiSync);
    sim.block_link(Some(&master), Some(&lagging_follower));
    sim.stall_disk(&restarted_follower, 200 * MILLISECOND);
    sim.run_for(190 * MILLISECOND);
    sim.isolate_from_peers(&master);
    sim.block_both_directions(&master, None);
    sim.crash_host(&restarted_follower);
    sim.restart_host(&restarted_follower);
    sim.run_for(2 * SECOND);
    assert!(!acknowledges_writes(&mut sim));
    sim.unblock_all_links();
    sim.assert_convergence();
    assert_eq!(sim.get_lost_write_count(), 0);
}

#[test]
fn rule_8_a_reply_waits_for_the_tables_durability() {
    let is_write_acknowledged = |durability: Durability, followers_receive: bool| {
        let (mut sim, [master, followers @ ..]) = create_cluster(0, durability);
        for follower in &followers {
            sim.stall_disk(follower, SECOND);
            if !followers_receive {
                sim.block_link(Some(&master), Some(follower));
            }
        }
        sim.run_for(10 * MILLISECOND);
        let initial_acked_count = sim.get_acked_write_count();
        sim.run_for(200 * MILLISECOND);
        sim.get_acked_write_count() > initial_acked_count
    };
    assert_eq!(
        [true, false].map(|followers_receive| is_write_acknowledged(Durability::Sync, followers_receive)),
        [false, false]
    );
    assert_eq!(
        [true, false].map(|followers_receive| is_write_acknowledged(Durability::SemiSync, followers_receive)),
        [true, false]
    );
    assert_eq!(
        [true, false].map(|followers_receive| is_write_acknowledged(Durability::Async, followers_receive)),
        [true, true]
    );
}

#[test]
fn rule_9_requests_are_held_through_a_failover_and_not_sent_to_the_dead_master() {
    let (mut sim, [master, ..]) = create_cluster(0, Durability::Sync);
    sim.crash_host(&master);
    sim.run_for(310 * MILLISECOND);
    let initial_failed_count = sim.get_failed_request_count();
    let initial_epoch = get_active_epoch(&sim);
    sim.run_for(2 * SECOND);
    assert!(get_active_epoch(&sim) > initial_epoch);
    assert_eq!(sim.get_failed_request_count(), initial_failed_count);
}

#[test]
fn rule_10_the_controllers_own_loss_of_contact_begins_no_epoch() {
    let (mut sim, [master, ..]) = create_cluster(0, Durability::Sync);
    let initial_record = get_partition_record(&sim);
    sim.block_both_directions(&master, None);
    sim.run_for(20 * SECOND);
    sim.unblock_all_links();
    sim.assert_convergence();
    assert_eq!(get_partition_record(&sim), initial_record);
}

#[test]
fn rule_11_the_controller_halts_on_reports_inconsistent_with_its_store() {
    let (sim, [host, ..]) = create_cluster(0, Durability::Sync);
    let stored_cluster = sim.get_stored_state().cluster.clone().unwrap();
    let now = Time(0) + 5 * SECOND;

    // Registers an agent with a new controller and reports one replica. Returns `(is_registered, is_halted)`.
    let report_replica = |agent_cluster: Cluster, number: u32, promised_epoch: Epoch| {
        let state = ClusterState::from_records(sim.get_records().clone()).unwrap();
        let mut controller = Controller::new(sim.get_settings().clone(), state, ClusterId(9), false, Time(0));
        let info = HostInfo { id: host.clone(), ..HostInfo::default() };
        let registration = Register {
            cluster: Some(agent_cluster),
            host: info,
            max_feature_version: Some(LATEST_FEATURE_VERSION),
            ..Register::default()
        };
        let is_registered = controller.register_agent(registration, now).is_ok();

        let partition = PartitionId { table: 0, number };
        let identity = ReplicaIdentity { partition, ..ReplicaIdentity::default() };
        let reports = vec![ReplicaReport { identity, promised_epoch, ..ReplicaReport::default() }];
        let message = FromAgent { replicas: Some(ReplicaReports { reports }), ..FromAgent::default() };
        controller.handle_report(&host, message, now);

        let decisions = controller.step(now, 0);
        assert!(!decisions.orders.iter().any(|(_, order)| order.command == Some(ReplicaCommand::Drop(()))));
        let is_halted = controller.build_status(0).problems[0].code == ProblemCode::ControllerHalted;
        assert_eq!(is_halted, decisions.batch.is_empty() && decisions.orders.is_empty());
        (is_registered, is_halted)
    };

    let active_epoch = get_active_epoch(&sim);
    assert_eq!(report_replica(Cluster::default(), 0, active_epoch), (false, true), "agent of another cluster");
    assert_eq!(report_replica(stored_cluster.clone(), 0, active_epoch.next()), (true, true), "epoch that never began");
    assert_eq!(report_replica(stored_cluster, 77, active_epoch), (true, false), "unknown partition must be ignored");
}

#[test]
fn rule_12_an_instance_is_retained_while_its_replica_may_be_needed() {
    let (mut sim, [terminating_host, first_follower, second_follower]) = create_cluster(0, Durability::Sync);
    sim.crash_host(&first_follower);
    sim.crash_host(&second_follower);
    sim.terminate_instance(&terminating_host);
    sim.run_for(120 * SECOND);
    assert!(
        [&terminating_host, &first_follower, &second_follower].iter().all(|host| sim.get_host_ids().contains(host))
    );
    sim.restart_host(&first_follower);
    sim.run_until(30 * SECOND, "the instance to terminate", |sim| !sim.get_host_ids().contains(&terminating_host));
    assert!(get_partition_record(&sim).can_acknowledge_writes());
    sim.assert_convergence();
}

#[test]
fn rule_12_a_stale_replica_is_retained_when_every_voter_is_dead() {
    let (mut sim, [master, follower, lagging_follower]) = create_cluster(0, Durability::Sync);
    sim.crash_host(&lagging_follower);
    sim.run_for(SECOND);
    sim.kill_host(&master);
    sim.kill_host(&follower);
    sim.run_for(200 * SECOND);
    assert!(sim.get_host_ids().contains(&lagging_follower));
}

#[test]
fn rule_12_a_host_whose_hook_is_completed_never_votes_again() {
    for should_replace_controller in [false, true] {
        let (mut sim, [_, terminating_host, _]) = create_cluster(0, Durability::Sync);
        sim.group.faults.unavailable_zones = ["zone-0", "zone-1", "zone-2"].map(str::to_owned).into();
        sim.crash_host(&terminating_host);
        sim.run_for(SECOND);
        sim.terminate_instance(&terminating_host);
        sim.run_until(5 * SECOND, "the termination hook to complete", |sim| {
            sim.event_log.iter().any(|event| event.contains("termination hook"))
        });

        // The host restarts after its hook completes, but before the group removes the instance.
        sim.restart_host(&terminating_host);
        if should_replace_controller {
            sim.start_controller();
        }
        sim.run_until(5 * SECOND, "the instance to terminate", |sim| {
            assert!(!sim.get_voters().contains(&terminating_host));
            !sim.get_host_ids().contains(&terminating_host)
        });
    }
}
