//! Failure scenarios reported in other systems. docs/testing.md cites each report, and lists those tested elsewhere.

use std::time::Duration;

use drystone_protocol::HostId;
use drystone_protocol::admin::{MoveStage, PartitionHealth, ProblemCode, Severity};
use drystone_simulation::{Simulation, SimulationConfig};

const SECOND: Duration = Duration::from_secs(1);

/// Returns a cluster with one partition, and the hosts of its voters, master first.
fn create_single_partition_cluster(seed: u64, host_count: usize) -> (Simulation, [HostId; 3]) {
    let sim =
        Simulation::new(&SimulationConfig { seed, host_count, partition_count: 1, ..SimulationConfig::default() });
    let voters = sim.get_voters().try_into().unwrap();
    (sim, voters)
}

/// Runs for one second, and returns whether any write was acknowledged.
fn acknowledges_writes(sim: &mut Simulation) -> bool {
    let initial_acked_count = sim.get_acked_write_count();
    sim.run_for(SECOND);
    sim.get_acked_write_count() > initial_acked_count
}

fn has_move_in_stage(sim: &Simulation, stage: MoveStage) -> bool {
    sim.get_status().moves.iter().any(|replica_move| replica_move.stage == stage)
}

#[test]
fn a_write_survives_a_follower_restart_and_then_a_master_crash() {
    for seed in 0..20 {
        let (mut sim, [master, current_follower, lagging_follower]) = create_single_partition_cluster(seed, 3);
        sim.block_link(Some(&master), Some(&lagging_follower));
        let initial_acked_count = sim.get_acked_write_count();
        sim.run_until(SECOND, "a write that only one follower has", |sim| {
            sim.get_acked_write_count() > initial_acked_count + 1
        });
        sim.crash_host(&current_follower);
        sim.restart_host(&current_follower);
        sim.kill_host(&master);
        sim.run_for(SECOND);
        assert!(acknowledges_writes(&mut sim));
        sim.assert_convergence();
    }
}

#[test]
fn unresponsive_followers_block_only_their_own_partitions() {
    let mut sim =
        Simulation::new(&SimulationConfig { host_count: 9, partition_count: 12, ..SimulationConfig::default() });
    let [_, first_follower, second_follower] = sim.get_voters().try_into().unwrap();
    for host in [&first_follower, &second_follower] {
        sim.pause_host(host, 30 * SECOND);
    }
    sim.run_for(SECOND);
    let status = sim.get_status();
    let unaffected_partition = status
        .iter_partitions()
        .find(|partition| partition.health == PartitionHealth::Ok)
        .expect("some partition has no replica on the paused hosts");
    assert!(status.iter_partitions().any(|partition| partition.health == PartitionHealth::Unavailable));

    // Failover of the unaffected partition still completes within the usual deadline.
    let partition_index = unaffected_partition.id as usize;
    let master = unaffected_partition.master.clone().unwrap();
    sim.crash_host(&master);
    sim.run_until(SECOND, "a new master", |sim| {
        let partition = &sim.get_status().tables[0].partitions[partition_index];
        partition.master != Some(master.clone()) && partition.health == PartitionHealth::Degraded
    });
    assert!(acknowledges_writes(&mut sim));
    sim.restart_host(&master);
    sim.assert_convergence();
}

#[test]
fn a_master_and_a_learner_do_not_form_a_quorum() {
    let (mut sim, [master, first_follower, second_follower]) = create_single_partition_cluster(0, 3);
    sim.crash_host(&first_follower);
    sim.run_for(SECOND);

    // The restarted follower replicates from the master as a learner, but the controller never promotes it to voter.
    sim.restart_host(&first_follower);
    sim.block_link(Some(&first_follower), None);
    sim.run_for(SECOND);
    sim.stop_controller();
    assert_eq!(sim.get_voters(), [master, second_follower.clone()]);
    sim.crash_host(&second_follower);
    sim.run_for(SECOND / 10);
    assert!(!acknowledges_writes(&mut sim));
    sim.unblock_all_links();
    sim.restart_host(&second_follower);
    sim.start_controller();
    sim.assert_convergence();
}

#[test]
fn a_survivor_that_is_still_restoring_is_not_promoted_and_status_reports_the_reason() {
    let (mut sim, [master, killed_follower, crashed_follower]) = create_single_partition_cluster(0, 3);
    sim.kill_host(&killed_follower);
    sim.run_until(10 * SECOND, "a restore", |sim| has_move_in_stage(sim, MoveStage::Restoring));
    sim.crash_host(&master);
    sim.crash_host(&crashed_follower);
    sim.run_for(20 * SECOND);
    assert!(!acknowledges_writes(&mut sim));
    assert_eq!(sim.get_voters(), [master.clone(), crashed_follower.clone()]);
    let status = sim.get_status();
    let problem = status.find_problem(ProblemCode::PartitionWaitingForVoters).unwrap();
    assert!(problem.severity == Severity::Critical && problem.message.contains(&*master.0), "{problem:?}");
    assert!(status.summary.contains("Action required") && problem.next_step.is_some());
    sim.restart_host(&master);
    sim.restart_host(&crashed_follower);
    sim.assert_convergence();
}

#[test]
fn voters_do_not_shrink_until_the_new_configuration_is_stored() {
    let (mut sim, [master, first_follower, second_follower]) = create_single_partition_cluster(0, 3);
    sim.stop_controller();
    sim.crash_host(&first_follower);
    sim.run_for(10 * SECOND);
    assert!(acknowledges_writes(&mut sim));
    assert_eq!(sim.get_voters().len(), 3);

    // If the master had removed `first_follower` without the controller, it and `second_follower` would now be the
    // entire configuration.
    sim.crash_host(&second_follower);
    sim.run_for(SECOND / 10);
    assert!(!acknowledges_writes(&mut sim));
    sim.restart_host(&first_follower);
    sim.start_controller();
    sim.run_for(5 * SECOND);
    assert!(acknowledges_writes(&mut sim));
    assert!(sim.get_voters().contains(&master) && !sim.get_voters().contains(&second_follower));
    sim.restart_host(&second_follower);
    sim.assert_convergence();
}

#[test]
fn a_move_terminates_automatically_if_its_source_or_target_dies() {
    for (seed, should_kill_source) in (0..25).flat_map(|seed| [(seed, true), (seed, false)]) {
        let (mut sim, [source, ..]) = create_single_partition_cluster(seed, 3);
        sim.terminate_instance(&source);
        sim.run_until(10 * SECOND, "the move to begin", |sim| !sim.get_status().moves.is_empty());
        let target = sim.get_status().moves.remove(0).to;

        // Each seed kills the host at a different stage of the move.
        sim.run_for(Duration::from_millis(2 * seed * seed));
        sim.kill_host(if should_kill_source { &source } else { &target });
        sim.assert_convergence();
        assert!(sim.get_voters().len() == 3 && !sim.get_host_ids().contains(&source));
    }
}

#[test]
fn a_persistent_outage_requires_operator_action() {
    let (mut sim, voters) = create_single_partition_cluster(0, 3);
    sim.crash_host(&voters[0]);
    sim.run_for(2 * SECOND);
    assert!(!sim.get_status().needs_operator_action() && sim.get_status().summary.ends_with("No action required."));
    sim.restart_host(&voters[0]);
    sim.run_until_settled(10 * SECOND);
    assert_eq!(sim.get_status().summary, "No problems.");

    sim.block_link(Some(&sim.get_voters()[0]), None);
    sim.run_for(5 * SECOND);
    assert!(!sim.get_status().needs_operator_action());
    sim.run_for(30 * SECOND);
    assert_eq!(
        sim.get_status().find_problem(ProblemCode::PartitionMasterUnconfirmed).unwrap().severity,
        Severity::Critical
    );
}
