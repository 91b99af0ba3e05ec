//! Failover, host replacement and scaling, with their deadlines in simulated time.

use std::time::Duration;

use drystone_protocol::admin::ProblemCode;
use drystone_protocol::{Durability, HostId};
use drystone_simulation::{Simulation, SimulationConfig};

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_mins(1);

/// Creates 12 clusters with different seeds, four for each durability mode.
fn create_clusters() -> impl Iterator<Item = Simulation> {
    let durability_modes = [Durability::Sync, Durability::SemiSync, Durability::Async].into_iter().cycle();
    (0..12).zip(durability_modes).map(|(seed, durability)| {
        Simulation::new(&SimulationConfig { seed, durability, partition_count: 6, ..SimulationConfig::default() })
    })
}

/// Returns `(master_count, replica_count)` for each live host.
fn get_host_loads(sim: &Simulation) -> Vec<(usize, usize)> {
    let status = sim.get_status();
    status.iter_live_hosts().map(|host| status.get_host_load(&host.id)).collect()
}

#[test]
fn writes_resume_within_a_second_of_a_masters_death_freeze_or_isolation() {
    let faults: [fn(&mut Simulation, &HostId); 3] =
        [Simulation::kill_host, |sim, host| sim.pause_host(host, 4 * SECOND), Simulation::isolate_from_peers];
    for inject_fault in faults {
        for mut sim in create_clusters() {
            let master = sim.get_voters().remove(0);
            inject_fault(&mut sim, &master);
            sim.run_for(3 * SECOND);
            let stall = sim.take_longest_stall();
            assert!(stall < SECOND, "writes stalled for {stall:?}");
            sim.unblock_all_links();
            sim.assert_convergence();
        }
    }
}

#[test]
fn a_dead_hosts_replicas_move_directly_to_its_replacement() {
    let mut sim =
        Simulation::new(&SimulationConfig { host_count: 6, partition_count: 12, ..SimulationConfig::default() });
    let dead_host = sim.get_voters().remove(0);
    sim.kill_host(&dead_host);
    sim.run_until_settled(MINUTE);
    assert_eq!(get_host_loads(&sim), [(2, 6); 6]);
    assert_eq!(sim.get_restore_count(), 6);
}

#[test]
fn scale_out_and_scale_in_fail_no_request() {
    for mut sim in create_clusters() {
        sim.scale_group(6);
        sim.run_until_settled(MINUTE);
        assert_eq!(get_host_loads(&sim), [(1, 3); 6]);
        assert_eq!(sim.get_restore_count(), 9);
        sim.scale_group(3);
        sim.run_until_settled(MINUTE);
        assert_eq!(get_host_loads(&sim), [(2, 6); 3]);
        assert!(sim.take_longest_stall() < SECOND / 2);
        sim.assert_convergence();
        assert_eq!((sim.get_failed_request_count(), sim.get_lost_write_count()), (0, 0));
    }
}

#[test]
fn a_terminated_instance_is_drained_before_its_hook_ends() {
    for mut sim in create_clusters() {
        let terminating_host = sim.get_voters().remove(0);
        sim.terminate_instance(&terminating_host);
        sim.run_until(MINUTE, "the instance to terminate", |sim| {
            assert!(sim.get_voters().len() >= 3);
            !sim.get_host_ids().contains(&terminating_host)
        });
        sim.assert_convergence();
        assert_eq!((sim.get_failed_request_count(), sim.get_lost_write_count()), (0, 0));
    }
}

#[test]
fn two_host_failures_in_quick_succession_lose_no_write() {
    for (seed, gap_seconds) in (0..).zip([1, 2, 5]) {
        let mut sim = Simulation::new(&SimulationConfig { seed, ..SimulationConfig::default() });
        let voters = sim.get_voters();
        sim.kill_host(&voters[0]);
        sim.run_for(gap_seconds * SECOND);
        sim.kill_host(&voters[1]);
        sim.assert_convergence();
        assert_eq!(sim.get_voters().len(), 3);
    }
}

#[test]
fn a_cluster_wide_power_failure_loses_no_write_and_moves_no_replica() {
    let mut sim = Simulation::new(&SimulationConfig { host_count: 6, ..SimulationConfig::default() });
    sim.stop_controller();
    for host in &sim.get_host_ids() {
        sim.crash_host(host);
    }
    sim.run_for(SECOND);
    for host in &sim.get_host_ids() {
        sim.restart_host(host);
    }
    sim.start_controller();
    sim.assert_convergence();
    assert_eq!(sim.get_restore_count(), 0);
}

#[test]
fn a_stopping_agent_transfers_its_roles_before_it_exits() {
    for mut sim in create_clusters() {
        let stopping_host = sim.get_voters().remove(0);
        sim.request_shutdown(&stopping_host);
        sim.run_until(SECOND, "the stopping host to leave every configuration", |sim| {
            !sim.get_stored_state().partitions.values().any(|record| record.has_voter_on(&stopping_host))
        });
        sim.run_for(SECOND / 10);
        sim.crash_host(&stopping_host);
        sim.restart_host(&stopping_host);
        sim.assert_convergence();
        assert_eq!((sim.get_failed_request_count(), sim.get_lost_write_count(), sim.get_restore_count()), (0, 0, 0));
    }
}

#[test]
fn a_master_role_returns_to_a_restarted_host_only_once_the_current_master_is_connected_to_it() {
    let mut sim = Simulation::new(&SimulationConfig { partition_count: 12, ..SimulationConfig::default() });
    let [restarted_host, reconnecting_host, _] = sim.get_voters().try_into().unwrap();
    sim.request_shutdown(&restarted_host);
    sim.run_for(SECOND);
    sim.crash_host(&restarted_host);
    sim.block_pings(&reconnecting_host, &restarted_host);
    sim.run_for(SECOND);
    sim.restart_host(&restarted_host);

    // A master that is removed from the voters cannot learn whether its last writes were committed.
    for _ in 0..300 {
        sim.run_for(SECOND / 100);
        assert!(sim.get_stored_state().partitions.values().all(|record| record.has_voter_on(&reconnecting_host)));
    }
    sim.unblock_all_links();
    sim.assert_convergence();
    assert_eq!(sim.get_failed_request_count(), 0);
}

#[test]
fn a_hung_host_is_replaced_only_after_the_rebalance_delay() {
    let mut sim = Simulation::new(&SimulationConfig::default());
    let hung_host = sim.get_voters().remove(0);
    sim.pause_host(&hung_host, 60 * MINUTE);
    sim.run_for(MINUTE - SECOND);
    assert_eq!((sim.get_host_ids().len(), sim.get_restore_count()), (3, 0));
    sim.assert_convergence();
    assert!(!sim.get_host_ids().contains(&hung_host));
    assert_eq!(get_host_loads(&sim), [(1, 3); 3]);
}

#[test]
fn a_group_size_below_the_replication_factor_drains_no_host() {
    let mut sim = Simulation::new(&SimulationConfig { host_count: 6, ..SimulationConfig::default() });
    let initial_hosts = sim.get_host_ids();
    let initial_batch_count = sim.batch_count;
    sim.scale_group(0);
    sim.run_for(MINUTE);
    assert_eq!((sim.get_host_ids(), sim.batch_count), (initial_hosts, initial_batch_count));
    assert_eq!(sim.get_status().problems[0].code, ProblemCode::ScaleInBlocked);
}

#[test]
fn hosts_serve_without_a_controller_and_a_new_one_changes_nothing() {
    let mut sim = Simulation::new(&SimulationConfig::default());
    let initial_batch_count = sim.batch_count;
    sim.stop_controller();
    sim.run_for(10 * SECOND);
    sim.start_controller();
    sim.run_for(10 * SECOND);
    assert!(sim.take_longest_stall() < SECOND / 2);
    assert_eq!((sim.batch_count, sim.get_failed_request_count()), (initial_batch_count, 0));
}

#[test]
fn a_follower_offline_beyond_log_retention_is_rebuilt() {
    let mut sim = Simulation::new(&SimulationConfig::default());
    let follower = sim.get_voters().remove(1);
    sim.crash_host(&follower);
    sim.run_for(20 * SECOND);
    sim.restart_host(&follower);
    sim.assert_convergence();
    assert!(sim.get_restore_count() >= 3);
}

#[test]
fn a_master_that_outlives_both_followers_rebuilds_them() {
    let mut sim = Simulation::new(&SimulationConfig { partition_count: 1, ..SimulationConfig::default() });
    for follower in &sim.get_voters()[1..] {
        sim.kill_host(follower);
    }
    sim.assert_convergence();
    assert_eq!(sim.get_restore_count(), 2);
}

#[test]
fn a_master_that_restarts_while_disconnected_from_the_controller_is_replaced() {
    let mut sim = Simulation::new(&SimulationConfig::default());
    let master = sim.get_voters().remove(0);
    sim.block_both_directions(&master, None);
    sim.crash_host(&master);
    sim.restart_host(&master);
    sim.run_for(3 * SECOND);
    assert!(sim.take_longest_stall() < SECOND);
}
