//! The controller's stored jobs, with a change of leader at every point in their progress.

use std::time::Duration;

use drystone_protocol::admin::{ErrorCode, ProblemCode};
use drystone_protocol::jobs::{JobId, JobRequest, JobResult, JobState};
use drystone_protocol::operations::{LoadRequest, Operation, RecoverRequest, TableSettings};
use drystone_protocol::{LoadSource, PartitionId, TableKind};
use drystone_simulation::{Simulation, SimulationConfig};

const PARTITION_COUNT: u32 = 3;

fn create_cluster(seed: u64) -> Simulation {
    Simulation::new(&SimulationConfig { seed, partition_count: PARTITION_COUNT, ..SimulationConfig::default() })
}

fn iter_partitions() -> impl Iterator<Item = PartitionId> {
    (0..PARTITION_COUNT).map(|number| PartitionId { table: 0, number })
}

/// The first delays are dense, because the stages that only wait for the store take a few milliseconds.
fn iter_failover_delays() -> impl Iterator<Item = (u64, Duration)> {
    (0..24).map(|seed| (seed, Duration::from_millis(seed * seed * 2)))
}

fn run_job_through_failover(sim: &mut Simulation, request: JobRequest, delay: Duration) -> JobResult {
    let id = sim.start_job(request).unwrap();
    sim.run_for(delay);
    sim.stop_controller();
    sim.run_for(Duration::from_millis(200));
    sim.start_controller();
    sim.wait_for_job(id).unwrap_or_else(|error| panic!("failed after a failover at {delay:?}: {error}"))
}

fn get_observed_indexes(sim: &Simulation) -> Vec<u64> {
    iter_partitions().map(|partition| sim.get_observed_index(partition)).collect()
}

fn assert_backed_up(sim: &Simulation, min_indexes: &[u64]) {
    for (partition, min_index) in iter_partitions().zip(min_indexes) {
        assert!(*min_index > 0 && sim.get_backup_index(partition) >= *min_index, "{partition} lacks index {min_index}");
    }
}

fn build_restore_request(sim: &Simulation) -> JobRequest {
    let cluster = sim.get_stored_state().cluster.as_ref().map(|cluster| cluster.id);
    JobRequest::Restore(LoadRequest {
        name: "default".to_owned(),
        kind: TableKind::Replicated,
        partitions: PARTITION_COUNT,
        source: LoadSource { cluster, checksums: vec![0; PARTITION_COUNT as usize], ..LoadSource::default() },
        settings: TableSettings::default(),
        replaces: Some(0),
    })
}

fn get_table_ids(sim: &Simulation) -> Vec<u32> {
    sim.get_stored_state().get_tables().iter().map(|table| table.id).collect()
}

fn compute_hashes(sim: &mut Simulation) -> Vec<String> {
    let result = sim.run_job(JobRequest::Verify).unwrap();
    assert_eq!(result.failed_partition_count, 0, "{result:?}");
    result.verified_partitions.iter().map(|partition| partition.replicas[0].hash.clone()).collect()
}

fn stop_workload(sim: &mut Simulation) {
    sim.is_workload_enabled = false;
    sim.run_for(Duration::from_secs(1));
}

fn kill_all_hosts_and_plan_recovery(sim: &mut Simulation) -> JobRequest {
    for host in sim.get_host_ids() {
        sim.kill_host(&host);
    }
    sim.run_for(Duration::from_secs(30));
    assert!(sim.get_status().find_problem(ProblemCode::PartitionWaitingForVoters).is_some());
    JobRequest::Recover(RecoverRequest { partitions: Vec::new(), confirm: sim.plan_recovery().unwrap() })
}

fn assert_job_fails(sim: &mut Simulation, id: JobId, expected_code: ErrorCode) {
    assert_eq!(sim.wait_for_job(id).unwrap_err().code, expected_code);
}

#[test]
fn a_backup_survives_a_change_of_leader_and_has_every_earlier_write() {
    for (seed, delay) in iter_failover_delays() {
        let mut sim = create_cluster(seed);
        let acked_indexes = get_observed_indexes(&sim);
        let result = run_job_through_failover(&mut sim, JobRequest::Backup { table: None }, delay);
        assert_eq!(result.backups.len(), 1);
        assert_backed_up(&sim, &acked_indexes);
    }
}

#[test]
fn a_backup_continues_after_a_failover_and_fails_without_a_master() {
    let mut sim = create_cluster(0);
    let acked_indexes = get_observed_indexes(&sim);
    let voters = sim.get_voters();
    sim.crash_host(&voters[0]);
    sim.run_job(JobRequest::Backup { table: None }).unwrap();
    assert_backed_up(&sim, &acked_indexes);

    sim.crash_host(&voters[1]);
    sim.crash_host(&voters[2]);
    assert_eq!(sim.run_job(JobRequest::Backup { table: None }).unwrap_err().code, ErrorCode::HostFailure);
}

#[test]
fn a_verification_survives_a_change_of_leader_under_writes() {
    for (seed, delay) in iter_failover_delays() {
        let result = run_job_through_failover(&mut create_cluster(seed), JobRequest::Verify, delay);
        assert_eq!((result.partition_count, result.failed_partition_count), (PARTITION_COUNT as usize, 0));
        assert!(result.verified_partitions.iter().all(|partition| partition.replicas.len() == 3));
    }
}

#[test]
fn a_second_verification_joins_the_running_one() {
    let mut sim = create_cluster(0);
    let id = sim.start_job(JobRequest::Verify).unwrap();
    assert_eq!(sim.start_job(JobRequest::Verify).unwrap(), id);
    sim.wait_for_job(id).unwrap();
    assert_ne!(sim.start_job(JobRequest::Verify).unwrap(), id);
}

#[test]
fn a_rebuild_does_not_resume_a_restore_from_an_outdated_store() {
    let mut sim = create_cluster(0);
    let id = sim.start_job(build_restore_request(&sim)).unwrap();
    let outdated_records = sim.get_records().clone();
    sim.apply_operation(Operation::CancelJob { id }).unwrap();
    sim.apply_operation(Operation::Close).unwrap();
    sim.apply_operation(Operation::Reopen).unwrap();
    sim.run_for(Duration::from_secs(1));

    sim.replace_controller_store(outdated_records);
    sim.run_for(Duration::from_secs(20));
    sim.rebuild_state().unwrap();
    assert_job_fails(&mut sim, id, ErrorCode::Cancelled);
    assert_eq!(get_table_ids(&sim), [0]);
}

#[test]
fn a_restore_survives_a_change_of_leader_and_loads_exactly_once() {
    for (seed, delay) in iter_failover_delays() {
        let mut sim = create_cluster(seed);
        stop_workload(&mut sim);
        let expected_hashes = compute_hashes(&mut sim);
        let request = build_restore_request(&sim);

        // The only backup is the one that the job takes of the replaced table, so the restore must reproduce that table.
        let result = run_job_through_failover(&mut sim, request, delay);
        assert_eq!((result.backups.len(), result.backup_error), (1, None));
        assert_eq!(get_table_ids(&sim), [1]);
        sim.run_until_settled(Duration::from_secs(30));
        assert_eq!(compute_hashes(&mut sim), expected_hashes);
    }
}

#[test]
fn a_cancelled_restore_leaves_the_table_in_place() {
    for is_loading in [false, true] {
        let mut sim = create_cluster(0);
        let id = sim.start_job(build_restore_request(&sim)).unwrap();
        if is_loading {
            sim.run_until(Duration::from_secs(5), "the load to begin", |sim| get_table_ids(sim) == [0, 1]);
        }
        sim.apply_operation(Operation::CancelJob { id }).unwrap();
        assert_job_fails(&mut sim, id, ErrorCode::Cancelled);
        sim.run_for(Duration::from_secs(5));
        assert_eq!(get_table_ids(&sim), [0]);
    }
}

#[test]
fn a_restore_is_not_resumed_hours_after_it_was_requested() {
    let mut sim = Simulation::new(&SimulationConfig::default());
    let id = sim.start_job(build_restore_request(&sim)).unwrap();
    sim.stop_controller();
    for host in sim.get_host_ids() {
        sim.crash_host(&host);
    }
    sim.is_workload_enabled = false;
    sim.run_for(Duration::from_hours(7));

    for host in sim.get_host_ids() {
        sim.restart_host(&host);
    }
    sim.start_controller();
    assert_job_fails(&mut sim, id, ErrorCode::Cancelled);
    assert_eq!(get_table_ids(&sim), [0]);
}

#[test]
fn a_decommission_survives_a_change_of_leader_and_backs_up_the_last_write() {
    for (seed, delay) in iter_failover_delays() {
        let mut sim = create_cluster(seed);
        run_job_through_failover(&mut sim, JobRequest::Decommission, delay);
        assert!(sim.get_stored_state().is_released() && sim.get_status().decommissioned);

        sim.run_for(Duration::from_secs(1));
        assert_backed_up(&sim, &get_observed_indexes(&sim));
    }
}

#[test]
fn reopening_the_cluster_ends_its_decommission() {
    let mut sim = create_cluster(0);
    let id = sim.start_job(JobRequest::Decommission).unwrap();
    assert_eq!(sim.start_job(JobRequest::Decommission).unwrap(), id);
    sim.apply_operation(Operation::Reopen).unwrap();
    sim.apply_operation(Operation::Close).unwrap();

    assert_job_fails(&mut sim, id, ErrorCode::Cancelled);
    sim.run_for(Duration::from_secs(5));
    assert!(!sim.get_stored_state().is_released() && !sim.get_status().decommissioned);
}

#[test]
fn a_recovery_survives_a_change_of_leader_and_starts_one_new_lineage() {
    for (seed, delay) in iter_failover_delays() {
        let mut sim = create_cluster(seed);
        stop_workload(&mut sim);
        let expected_hashes = compute_hashes(&mut sim);
        sim.run_job(JobRequest::Backup { table: None }).unwrap();
        let request = kill_all_hosts_and_plan_recovery(&mut sim);

        let result = run_job_through_failover(&mut sim, request, delay);
        assert_eq!(result.recoveries.len(), PARTITION_COUNT as usize);
        sim.run_until_settled(Duration::from_secs(60));
        assert!(sim.get_stored_state().partitions.values().all(|record| record.lineage == 1));
        assert_eq!(compute_hashes(&mut sim), expected_hashes);
    }
}

#[test]
fn a_new_leader_has_the_counts_and_the_failures_of_a_large_result() {
    let mut sim = Simulation::new(&SimulationConfig { partition_count: 40, ..SimulationConfig::default() });
    let id = sim.start_job(JobRequest::Verify).unwrap();
    assert_eq!(sim.wait_for_job(id).unwrap().verified_partitions.len(), 40);

    sim.start_controller();
    let result = sim.wait_for_job(id).unwrap();
    assert!(result.is_truncated && result.verified_partitions.len() < 40);
    assert_eq!((result.partition_count, result.failed_partition_count), (40, 0));
}

#[test]
fn only_the_most_recent_jobs_are_stored() {
    let mut sim = create_cluster(0);
    let mut ids = Vec::new();
    for _ in 0..20 {
        ids.push(sim.start_job(JobRequest::Verify).unwrap());
        sim.wait_for_job(ids[ids.len() - 1]).unwrap();
    }
    assert!(sim.get_job_state(ids[3]).is_none());
    assert!(matches!(sim.get_job_state(ids[4]), Some(JobState::Succeeded { .. })));
}
