//! Auto Scaling lifecycle events, and recovery from the loss of the controller's store.

use std::collections::BTreeSet;
use std::time::Duration;

use drystone_local_cloud::group::{LifecycleState, ProtectedInstancePolicy, ScheduledEvent};
use drystone_protocol::HostId;
use drystone_protocol::admin::{ErrorCode, ProblemCode};
use drystone_simulation::{Simulation, SimulationConfig};

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_mins(1);

fn create_cluster(host_count: usize) -> Simulation {
    Simulation::new(&SimulationConfig { host_count, partition_count: 6, ..SimulationConfig::default() })
}

fn assert_convergence_without_errors(sim: &mut Simulation) {
    sim.assert_convergence();
    assert_eq!((sim.get_failed_request_count(), sim.get_lost_write_count()), (0, 0));
}

fn has_problem(sim: &Simulation, code: ProblemCode) -> bool {
    sim.get_status().find_problem(code).is_some()
}

/// Returns the host's `(master_count, replica_count)`.
fn get_host_load(sim: &Simulation, host: &HostId) -> (usize, usize) {
    sim.get_status().get_host_load(host)
}

#[test]
fn a_refresh_replaces_every_host_without_client_errors() {
    for (launch_first, protected_policy) in [
        (true, ProtectedInstancePolicy::Wait),
        (true, ProtectedInstancePolicy::Refresh),
        (false, ProtectedInstancePolicy::Refresh),
    ] {
        for host_count in [3, 6] {
            let mut sim = create_cluster(host_count);
            let initial_hosts = sim.get_host_ids();
            sim.group.start_refresh(launch_first, protected_policy, sim.get_now_millis()).unwrap();
            sim.run_until(5 * MINUTE, "the outdated hosts to terminate", |sim| {
                assert!(sim.get_voters().len() >= 3);
                sim.get_host_ids().iter().all(|host| !initial_hosts.contains(host))
            });
            assert_convergence_without_errors(&mut sim);
            assert_eq!(sim.get_host_ids().len(), host_count);
        }
    }
}

#[test]
fn an_image_whose_agent_cannot_start_removes_no_healthy_host() {
    let mut sim = create_cluster(3);
    let initial_hosts = sim.get_host_ids();
    sim.group.faults.broken_image = true;
    sim.group.start_refresh(true, ProtectedInstancePolicy::Refresh, sim.get_now_millis()).unwrap();
    sim.run_for(2 * MINUTE);
    assert!(sim.event_log.iter().filter(|event| event.contains("abandoning its launch")).count() >= 3);
    assert_eq!((sim.get_host_ids(), sim.get_failed_request_count()), (initial_hosts, 0));
}

#[test]
fn a_replacement_in_another_zone_takes_over_until_the_zone_returns() {
    let mut sim = create_cluster(3);
    let lost_instance = sim.group.instances[0].clone();
    let count_zones = |sim: &Simulation| {
        sim.get_status().iter_live_hosts().map(|host| host.zone.clone()).collect::<BTreeSet<_>>().len()
    };
    sim.group.faults.unavailable_zones = vec![lost_instance.zone];
    sim.kill_host(&HostId::from(lost_instance.id));
    sim.run_until_settled(MINUTE);
    assert_eq!((sim.get_voters().len(), count_zones(&sim)), (3, 2));

    let initial_failed_count = sim.get_failed_request_count();
    sim.group.faults.unavailable_zones.clear();
    sim.run_for(5 * SECOND);
    sim.assert_convergence();
    assert_eq!(
        (sim.get_host_ids().len(), count_zones(&sim), sim.get_failed_request_count()),
        (3, 3, initial_failed_count)
    );
}

#[test]
fn a_scheduled_event_moves_masters_off_a_host_but_not_its_replicas() {
    let mut sim = create_cluster(3);
    let host = sim.get_voters().remove(0);
    let event = ScheduledEvent { code: "instance-retirement".to_owned(), not_before: sim.get_now_millis() + 30_000 };
    sim.group.get_instance_mut(&host.0).unwrap().notices.scheduled_event = Some(event);
    sim.run_for(SECOND);
    assert_eq!(get_host_load(&sim, &host), (0, 6));
    sim.run_until(MINUTE, "the host to terminate", |sim| !sim.get_host_ids().contains(&host));
    assert_convergence_without_errors(&mut sim);
}

#[test]
fn warm_and_standby_instances_hold_no_partitions() {
    let mut sim = create_cluster(4);
    let standby_host = HostId::from(sim.group.instances[0].id.clone());
    sim.group.warm_pool_size = Some(1);
    sim.group.enter_standby(&standby_host.0, true).unwrap();
    sim.run_until_settled(MINUTE);
    let warm_instance = sim.group.instances.iter().find(|instance| instance.state == LifecycleState::Warm).unwrap();
    let warm_host = HostId::from(warm_instance.id.clone());
    assert_eq!((get_host_load(&sim, &standby_host), get_host_load(&sim, &warm_host)), ((0, 0), (0, 0)));

    sim.group.exit_standby(&standby_host.0).unwrap();
    sim.scale_group(5);
    sim.run_for(5 * SECOND);
    assert_convergence_without_errors(&mut sim);
    assert!(sim.get_status().iter_live_hosts().all(|host| get_host_load(&sim, &host.id).1 > 0));
}

#[test]
fn insufficient_disk_space_blocks_an_entire_scale_in() {
    let mut sim = create_cluster(6);
    sim.set_free_bytes(5 << 30);
    sim.scale_group(3);
    sim.run_for(MINUTE);
    assert!(
        has_problem(&sim, ProblemCode::ScaleInBlocked) && sim.get_host_ids().len() == 6 && sim.get_restore_count() == 0
    );
    sim.set_free_bytes(6 << 30);
    assert_convergence_without_errors(&mut sim);
    assert_eq!(sim.get_host_ids().len(), 3);
}

#[test]
fn dead_and_hung_hosts_are_replaced_while_a_scale_in_is_blocked() {
    let faults: [fn(&mut Simulation, &HostId); 2] =
        [Simulation::kill_host, |sim, host| sim.pause_host(host, 60 * MINUTE)];
    for (host_count, inject_fault) in [3, 6].into_iter().flat_map(|host_count| faults.map(|fault| (host_count, fault)))
    {
        let mut sim = create_cluster(host_count);
        sim.scale_group(0);
        sim.run_for(5 * SECOND);
        let failed_host = sim.get_voters().remove(0);
        inject_fault(&mut sim, &failed_host);
        sim.assert_convergence();
        assert_eq!(
            (sim.get_host_ids().len(), sim.group.desired_capacity, sim.get_restore_count() as usize),
            (host_count, host_count, 18 / host_count)
        );
    }
}

#[test]
fn hung_hosts_are_replaced_one_at_a_time() {
    let mut sim = create_cluster(6);
    let zone = sim.group.zones[0].clone();
    let hung_hosts: Vec<HostId> =
        sim.get_status().hosts.into_iter().filter(|host| host.zone == zone).map(|host| host.id).collect();
    for host in &hung_hosts {
        sim.pause_host(host, 60 * MINUTE);
    }
    let count_hung_hosts =
        |sim: &Simulation| hung_hosts.iter().filter(|host| sim.get_host_ids().contains(host)).count();
    sim.run_until(2 * MINUTE, "the first hung host to terminate", |sim| count_hung_hosts(sim) < 2);
    sim.run_for(50 * SECOND);
    assert_eq!(count_hung_hosts(&sim), 1);
    sim.assert_convergence();
    assert_eq!(count_hung_hosts(&sim), 0);
}

#[test]
fn a_group_reduced_to_one_zone_during_scale_in_returns_to_two_zones() {
    let mut sim = Simulation::new(&SimulationConfig { host_count: 4, zone_count: 2, ..SimulationConfig::default() });
    sim.group.faults.unavailable_zones = vec!["zone-0".to_owned()];
    for host in sim.get_status().hosts {
        if host.zone == "zone-0" {
            sim.terminate_instance(&host.id);
        }
    }
    sim.run_for(10 * SECOND);
    sim.scale_group(3);
    sim.run_for(10 * SECOND);
    sim.group.faults.unavailable_zones.clear();
    assert_convergence_without_errors(&mut sim);
}

#[test]
fn a_hundred_terminations_leak_no_records() {
    let mut sim = Simulation::new(&SimulationConfig { partition_count: 1, ..SimulationConfig::default() });
    sim.is_workload_enabled = false;
    for _ in 0..100 {
        let oldest_host = HostId::from(sim.group.instances[0].id.clone());
        sim.terminate_instance(&oldest_host);
        sim.run_until_settled(MINUTE);
    }
    assert_eq!(
        (sim.get_records().len(), sim.get_status().hosts.len(), sim.get_status().maintenance),
        (1 + 3 + 1, 3, false)
    );
}

#[test]
fn a_leader_that_dies_at_any_step_of_a_move_is_replaced_and_the_move_finishes() {
    for batch_count in 1..=12 {
        let mut sim =
            Simulation::new(&SimulationConfig { seed: batch_count, partition_count: 2, ..SimulationConfig::default() });
        let initial_batch_count = sim.batch_count;
        let terminating_host = sim.get_voters().remove(0);
        sim.terminate_instance(&terminating_host);
        sim.run_until(MINUTE / 10, "the controller to send `batch_count` batches", |sim| {
            sim.batch_count >= initial_batch_count + batch_count || !sim.get_host_ids().contains(&terminating_host)
        });
        sim.stop_controller();
        sim.run_for(6 * SECOND);
        sim.start_controller();
        sim.run_until(10 * SECOND, "the host to terminate", |sim| !sim.get_host_ids().contains(&terminating_host));
        assert_convergence_without_errors(&mut sim);
    }
}

#[test]
fn a_lost_store_halts_the_controller_until_it_is_rebuilt() {
    for seed in 0..20 {
        let mut sim = Simulation::new(&SimulationConfig { seed, host_count: 6, ..SimulationConfig::default() });
        let initial_cluster = sim.get_status().cluster;
        let master = sim.get_voters().remove(0);
        assert!(sim.rebuild_state().is_err());

        // Half of the seeds wipe the store during a move. Independently, half also kill a master.
        if seed % 2 == 0 {
            sim.scale_group(3);
            sim.run_for(Duration::from_millis(500 + 50 * seed));
        }
        sim.wipe_controller_store();
        if seed % 4 < 2 {
            sim.kill_host(&master);
        }
        sim.run_for(20 * SECOND);
        assert!(has_problem(&sim, ProblemCode::ControllerHalted) && sim.get_records().is_empty());
        sim.rebuild_state().unwrap();
        sim.assert_convergence();
        assert_eq!(sim.get_status().cluster, initial_cluster);
    }
}

#[test]
fn a_state_rebuild_is_rejected_while_two_zones_are_offline() {
    let mut sim = create_cluster(3);
    let offline_hosts = sim.get_voters()[..2].to_vec();
    sim.wipe_controller_store();
    for host in &offline_hosts {
        sim.crash_host(host);
    }
    sim.run_for(5 * SECOND);
    assert_eq!(sim.rebuild_state().unwrap_err().code, ErrorCode::Unsafe);
    sim.restart_host(&offline_hosts[0]);
    sim.run_for(SECOND);
    assert_eq!(sim.rebuild_state().unwrap().missing, offline_hosts[1..]);
    sim.run_for(5 * SECOND);
    sim.restart_host(&offline_hosts[1]);
    sim.assert_convergence();
}
