//! Operator commands and settings, in simulated time.

use std::cell::Cell;
use std::time::Duration;

use drystone_protocol::operations::{Operation, TableSettings};
use drystone_protocol::{Durability, HostId, TableKind};
use drystone_simulation::{Simulation, SimulationConfig};

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_mins(1);

fn create_cluster(host_count: usize, partition_count: u32) -> Simulation {
    Simulation::new(&SimulationConfig { host_count, partition_count, ..SimulationConfig::default() })
}

fn change_setting(sim: &mut Simulation, name: &str, value: &str) {
    sim.apply_operation(Operation::Set { name: name.to_owned(), value: value.to_owned() }).unwrap();
}

fn get_hosts_in_zone(sim: &Simulation, zone: &str) -> Vec<HostId> {
    sim.get_status().hosts.into_iter().filter(|host| host.zone == zone).map(|host| host.id).collect()
}

fn can_stop(sim: &mut Simulation, host: &HostId) -> bool {
    sim.apply_operation(Operation::CanStop { host: host.clone(), seconds: 30 }).is_ok()
}

#[test]
fn writes_to_a_settled_cluster_cause_no_controller_activity() {
    let mut sim = create_cluster(3, 3);
    let initial_report_count = sim.changed_report_count;
    let initial_batch_count = sim.batch_count;
    let initial_acked_count = sim.get_acked_write_count();
    sim.run_for(5 * SECOND);
    assert_eq!((sim.changed_report_count, sim.batch_count), (initial_report_count, initial_batch_count));
    assert!(sim.get_acked_write_count() > initial_acked_count);
}

#[test]
fn a_terminating_host_that_is_slow_to_reconnect_to_a_new_controller_remains_a_voter() {
    let mut sim = create_cluster(3, 3);
    let terminating_host = sim.get_voters().remove(0);
    sim.group.faults.unavailable_zones = ["zone-0", "zone-1", "zone-2"].map(str::to_owned).into();
    sim.terminate_instance(&terminating_host);
    sim.run_for(2 * SECOND);
    sim.block_both_directions(&terminating_host, None);
    sim.start_controller();
    sim.run_for(2 * SECOND);
    assert!(sim.get_stored_state().partitions.values().all(|record| record.has_voter_on(&terminating_host)));
}

#[test]
fn a_drained_host_stops_leading_before_its_replicas_have_moved() {
    let mut sim = create_cluster(3, 12);
    let initial_hosts = sim.get_host_ids();
    sim.scale_group(4);
    sim.run_until(5 * SECOND, "a fourth host", |sim| sim.get_status().iter_live_hosts().count() == 4);
    let new_host = sim.get_status().hosts.into_iter().find(|host| !initial_hosts.contains(&host.id)).unwrap();
    let drained_host =
        get_hosts_in_zone(&sim, &new_host.zone).into_iter().find(|host| initial_hosts.contains(host)).unwrap();

    sim.stall_disk(&new_host.id, SECOND);
    sim.apply_operation(Operation::Drain { host: drained_host.clone() }).unwrap();
    sim.run_for(SECOND / 2);
    assert_eq!(sim.get_status().get_host_load(&drained_host), (0, 12));
    sim.assert_convergence();
}

#[test]
fn a_host_that_is_briefly_offline_causes_no_data_movement() {
    let mut sim = create_cluster(6, 6);
    let offline_host = sim.get_voters().remove(0);
    sim.is_workload_enabled = false;
    sim.crash_host(&offline_host);
    sim.run_for(50 * SECOND);
    assert!(sim.get_replica_builds().values().all(Vec::is_empty));
    sim.restart_host(&offline_host);
    sim.assert_convergence();
    assert_eq!((sim.get_restore_count(), sim.get_status().get_host_load(&offline_host)), (0, (1, 3)));
}

#[test]
fn min_active_replicas_overrides_the_rebalance_delay() {
    let mut sim = create_cluster(6, 6);
    change_setting(&mut sim, "min-active-replicas", "3");
    let offline_host = sim.get_voters().remove(0);
    sim.crash_host(&offline_host);
    sim.run_for(6 * SECOND);
    assert!(sim.get_status().iter_partitions().all(|partition| partition.followers.len() == 2));
    assert_eq!(sim.get_restore_count(), 3);
}

#[test]
fn losing_a_zone_keeps_every_partition_writable_and_replaces_one_host_at_a_time() {
    let mut sim = create_cluster(9, 9);
    for host in &get_hosts_in_zone(&sim, "zone-0") {
        sim.pause_host(host, 60 * MINUTE);
    }
    sim.run_for(55 * SECOND);
    assert!(sim.take_longest_stall() < SECOND && !sim.get_status().maintenance);
    assert_eq!((sim.get_restore_count(), sim.group.instances.len()), (0, 9));
    sim.run_for(15 * SECOND);
    assert_eq!(sim.event_log.iter().filter(|event| event.contains("marking it unhealthy")).count(), 1);
    assert_eq!(sim.get_restore_count(), 3);
}

#[test]
fn automatic_maintenance_mode_replaces_no_host_and_ends_when_hosts_return() {
    let mut sim = create_cluster(9, 9);
    change_setting(&mut sim, "max-offline-hosts", "1");
    sim.group.suspended_processes.insert("AZRebalance".to_owned());
    let initial_hosts = sim.get_host_ids();
    let offline_hosts = get_hosts_in_zone(&sim, "zone-0")[..2].to_vec();
    for host in &offline_hosts {
        sim.crash_host(host);
    }
    sim.run_for(2 * MINUTE);
    assert!(sim.get_status().maintenance && sim.take_longest_stall() < SECOND);
    assert_eq!(
        (sim.get_host_ids(), sim.get_restore_count(), sim.group.suspended_processes.len()),
        (initial_hosts, 0, 2)
    );

    sim.start_controller();
    for host in &offline_hosts {
        sim.restart_host(host);
    }
    sim.assert_convergence();
    assert!(!sim.get_status().maintenance);
    assert_eq!(
        Vec::from_iter(&sim.group.suspended_processes),
        ["AZRebalance"],
        "a process that the controller did not suspend must stay suspended"
    );
}

#[test]
fn manual_maintenance_mode_suspends_balancing() {
    let mut sim = create_cluster(3, 6);
    sim.apply_operation(Operation::Maintenance { on: true }).unwrap();
    sim.scale_group(6);
    sim.run_for(20 * SECOND);
    assert_eq!((sim.get_status().iter_live_hosts().count(), sim.get_restore_count()), (6, 0));
    sim.apply_operation(Operation::Maintenance { on: false }).unwrap();
    sim.assert_convergence();
    assert_eq!((sim.get_restore_count(), sim.get_failed_request_count()), (9, 0));
}

#[test]
fn concurrent_moves_respect_host_and_cluster_limits() {
    for (setting, limit, expected_peaks) in [("moves-per-host", "1", (1, 3)), ("moves-per-cluster", "2", (2, 2))] {
        let mut sim = create_cluster(3, 24);
        let peak_host_builds = Cell::new(0_usize);
        let peak_cluster_builds = Cell::new(0_usize);
        change_setting(&mut sim, setting, limit);
        sim.scale_group(6);
        sim.run_until(MINUTE / 2, "36 replicas to move", |sim| {
            let build_counts: Vec<usize> = sim.get_replica_builds().values().map(Vec::len).collect();
            peak_host_builds.set(peak_host_builds.get().max(*build_counts.iter().max().unwrap()));
            peak_cluster_builds.set(peak_cluster_builds.get().max(build_counts.iter().sum()));
            sim.get_restore_count() == 36
        });
        assert_eq!((peak_host_builds.get(), peak_cluster_builds.get()), expected_peaks);
    }
}

#[test]
fn repairs_take_priority_over_balancing() {
    let mut sim = create_cluster(3, 24);
    change_setting(&mut sim, "moves-per-cluster", "1");
    let dead_host = sim.get_voters().remove(0);
    sim.scale_group(6);
    sim.run_until(MINUTE, "balancing to begin", |sim| sim.get_restore_count() > 0);
    sim.kill_host(&dead_host);
    sim.run_for(3 * SECOND);

    let count_fully_replicated = |sim: &Simulation| {
        let records = sim.get_stored_state().partitions.values();
        records.filter(|record| record.active_config.as_ref().unwrap().voters.len() >= 3).count()
    };
    let under_replicated_count = 24 - count_fully_replicated(&sim);
    let initial_restore_count = sim.get_restore_count();
    sim.run_until(MINUTE, "all partitions to be fully replicated", |sim| count_fully_replicated(sim) == 24);
    assert!(
        under_replicated_count > 10
            && (sim.get_restore_count() - initial_restore_count) as usize <= under_replicated_count + 1
    );
    assert!(!sim.get_status().settled, "balancing must still be in progress when the repairs finish");
    sim.assert_convergence();
}

#[test]
fn a_host_with_low_disk_space_receives_no_new_replicas() {
    let mut sim = create_cluster(6, 12);
    let [full_host, dead_host] = get_hosts_in_zone(&sim, "zone-0").try_into().unwrap();
    sim.set_free_bytes(1 << 20);
    sim.group.resize(None, None, Some(5)).unwrap();
    sim.kill_host(&dead_host);
    sim.run_for(MINUTE);
    assert_eq!((sim.get_status().get_host_load(&full_host).1, sim.get_restore_count()), (6, 0));
    sim.set_free_bytes(1 << 40);
    sim.assert_convergence();
    assert_eq!(sim.get_status().get_host_load(&full_host).1, 12);
}

#[test]
fn a_drained_host_is_emptied_only_if_another_host_can_take_its_replicas() {
    for (host_count, expected_replica_count) in [(3, 6), (6, 0)] {
        let mut sim = create_cluster(host_count, 6);
        let host = sim.get_voters().remove(0);
        sim.apply_operation(Operation::Drain { host: host.clone() }).unwrap();
        sim.run_until_settled(MINUTE);
        assert_eq!(
            (sim.get_status().get_host_load(&host), sim.get_host_ids().len()),
            ((0, expected_replica_count), host_count)
        );
        sim.apply_operation(Operation::Undrain { host: host.clone() }).unwrap();
        sim.assert_convergence();
        assert_eq!(
            (sim.get_status().get_host_load(&host), sim.get_failed_request_count()),
            ((6 / host_count, 18 / host_count), 0)
        );
    }
}

#[test]
fn can_stop_holds_a_reservation_until_the_host_restarts_or_it_expires() {
    let mut sim = create_cluster(3, 3);
    let [first_host, second_host, third_host] = sim.get_voters().try_into().unwrap();
    assert!(can_stop(&mut sim, &first_host));
    sim.start_controller();
    sim.run_for(SECOND);
    assert!(!can_stop(&mut sim, &second_host));
    sim.crash_host(&first_host);
    sim.run_for(SECOND);
    assert!(!can_stop(&mut sim, &second_host));
    sim.restart_host(&first_host);
    sim.run_until_settled(MINUTE);
    assert!(can_stop(&mut sim, &second_host) && !can_stop(&mut sim, &third_host));
    sim.run_for(30 * SECOND);
    assert!(can_stop(&mut sim, &third_host));
}

#[test]
fn replicas_and_durability_change_while_the_table_serves() {
    for zone_count in [1, 3] {
        let mut sim = Simulation::new(&SimulationConfig {
            host_count: 6,
            zone_count,
            partition_count: 6,
            ..SimulationConfig::default()
        });
        for (replicas, durability) in [(5, Durability::Async), (1, Durability::Sync), (3, Durability::SemiSync)] {
            let settings =
                TableSettings { replicas: Some(replicas), durability: Some(durability), ..TableSettings::default() };
            sim.apply_operation(Operation::AlterTable { name: "default".to_owned(), settings }).unwrap();
            sim.run_until_settled(MINUTE);
            for config in sim.get_stored_state().partitions.values().flat_map(|record| &record.active_config) {
                assert_eq!(
                    (config.voters.len() as u32, config.min_copies, config.durability()),
                    (replicas, replicas.min(2), durability)
                );
            }
        }
        assert!(sim.take_longest_stall() < SECOND / 2);
        sim.assert_convergence();
        assert_eq!(sim.get_failed_request_count(), 0);
    }
}

#[test]
fn a_dropped_table_leaves_no_record_or_replica_even_on_a_host_that_was_offline() {
    let mut sim = create_cluster(3, 3);
    let initial_record_count = sim.get_records().len();
    let offline_host = sim.get_voters().remove(1);
    sim.apply_operation(Operation::CreateTable {
        name: "extra".to_owned(),
        kind: TableKind::Replicated,
        partitions: Some(100),
        settings: TableSettings::default(),
    })
    .unwrap();
    sim.run_until_settled(MINUTE);
    sim.crash_host(&offline_host);
    sim.apply_operation(Operation::DropTable { name: "extra".to_owned() }).unwrap();
    sim.start_controller();
    sim.run_for(5 * SECOND);
    sim.restart_host(&offline_host);
    sim.assert_convergence();
    assert_eq!((sim.get_records().len(), sim.get_status().tables.len()), (initial_record_count, 1));
}
