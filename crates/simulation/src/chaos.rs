//! Injects a random schedule of faults, then clears them and checks that the cluster converges.

use std::time::Duration;

use drystone_local_cloud::group::ProtectedInstancePolicy;
use drystone_protocol::jobs::JobRequest;
use drystone_protocol::operations::{Operation, TableSettings};
use drystone_protocol::{Durability, HostId};
use fastrand::Rng;

use crate::{Safeguard, Simulation, SimulationConfig};

const FAULT_COUNT: usize = 24;
/// The upper bound on the duration of a host pause or a disk stall.
const MAX_FAULT_MILLIS: u64 = 4000;

/// Runs the schedule for `seed`, and panics if an invariant is violated. Returns the simulation, to compare runs.
pub fn run_schedule(seed: u64, disabled_safeguard: Option<Safeguard>) -> Simulation {
    let mut rng = Rng::with_seed(!seed);
    let config = SimulationConfig {
        seed,
        disabled_safeguard,
        host_count: rng.usize(3..=5),
        zone_count: [1, 2, 3, 3, 3][rng.usize(..5)],
        racks_per_zone: rng.bool().then_some(3),
        partition_count: rng.u32(1..=3),
        replication_factor: [2, 3, 3, 3][rng.usize(..4)],
        durability: [Durability::Sync, Durability::Sync, Durability::SemiSync, Durability::Async][rng.usize(..4)],
        rebalance_delay: Duration::from_secs([3, 60][rng.usize(..2)]),
        max_fsync_latency: Duration::from_millis([2, 10, 60][rng.usize(..3)]),
        ..SimulationConfig::default()
    };
    let mut sim = Simulation::new(&config);

    sim.set_network_fault_probability([0.0, 0.01, 0.08][rng.usize(..3)]);
    for _ in 0..FAULT_COUNT {
        inject_random_fault(&mut sim, &config, &mut rng);
        // With a short gap, the next fault occurs during the epoch change that this fault causes.
        let max_gap_millis = [10, 600, 1500][rng.usize(..3)];
        sim.run_for(Duration::from_millis(rng.u64(1..max_gap_millis)));
    }

    sim.set_network_fault_probability(0.0);
    clear_faults(&mut sim);
    sim.run_until(Duration::from_millis(2 * MAX_FAULT_MILLIS), "host pauses and disk stalls to end", |sim| {
        sim.hosts.values().all(|host| host.paused_until.max(host.disk_stalled_until) <= sim.env.network.now)
    });
    sim.run_until_settled(Duration::from_secs(200));

    let initial_acked_count = sim.get_acked_write_count();
    sim.run_for(Duration::from_millis(500));
    assert!(
        sim.get_acked_write_count() > initial_acked_count,
        "no write was acknowledged in 500 ms after all faults were cleared"
    );
    // A request joins a running verify job, whose results would date from the faults.
    let id = sim.start_job(JobRequest::Verify).expect("a settled cluster starts a verify job");
    sim.apply_operation(Operation::CancelJob { id }).ok();
    let verification = sim.run_job(JobRequest::Verify).expect("a settled cluster runs a verify job");
    assert_eq!(verification.failed_partition_count, 0, "the replicas differ: {verification:?}");
    sim.assert_convergence();
    sim
}

fn inject_random_fault(sim: &mut Simulation, config: &SimulationConfig, rng: &mut Rng) {
    let host = rng.choice(sim.get_host_ids()).expect("the group is never empty");
    let peer = rng.choice(sim.get_host_ids()).expect("the group is never empty");
    let duration = Duration::from_millis(rng.u64(50..MAX_FAULT_MILLIS));
    match rng.u8(..26) {
        0 | 1 => sim.crash_host(&host),
        2 | 3 => {
            sim.crash_host(&host);
            sim.restart_host(&host);
        }
        4 => {
            for host in sim.get_host_ids() {
                sim.crash_host(&host);
            }
        }
        5 if can_tolerate_disk_loss(sim, config) => sim.wipe_host(&host),
        6 if can_tolerate_disk_loss(sim, config) => sim.kill_host(&host),
        7 => sim.pause_host(&host, duration),
        8 => sim.stall_disk(&host, duration),
        9 => sim.block_link(Some(&host), Some(&peer)),
        10 => sim.isolate_from_peers(&host),
        11 => sim.block_both_directions(&host, None),
        12 if rng.bool() => sim.stop_controller(),
        12 | 13 => sim.start_controller(),
        14 => sim.scale_group(rng.usize(3..=6)),
        15 => sim.terminate_instance(&host),
        16 => {
            let policy = [ProtectedInstancePolicy::Wait, ProtectedInstancePolicy::Refresh][rng.usize(..2)];
            let now_millis = sim.get_now_millis();
            sim.group.start_refresh(true, policy, now_millis).ok();
        }
        17 => sim.group.faults.unavailable_zones = vec!["zone-0".to_owned()],
        18 => {
            // The checker applies the initial durability mode throughout, so only an `async` table may change mode.
            let is_async = config.durability == Durability::Async;
            let durability = is_async.then(|| [Durability::Sync, Durability::Async][rng.usize(..2)]);
            let settings = TableSettings { replicas: Some(rng.u32(2..=3)), durability, ..TableSettings::default() };
            sim.apply_operation(Operation::AlterTable { name: "default".to_owned(), settings }).ok();
        }
        19 => {
            let operation = if rng.bool() { Operation::Drain { host } } else { Operation::Undrain { host } };
            sim.apply_operation(operation).ok();
        }
        20 => {
            let request = if rng.bool() { JobRequest::Verify } else { JobRequest::Backup { table: None } };
            sim.start_job(request).ok();
        }
        _ => clear_faults(sim),
    }
}

/// Restores all links and zones, and restarts crashed hosts and a stopped controller.
fn clear_faults(sim: &mut Simulation) {
    sim.unblock_all_links();
    sim.group.faults.unavailable_zones.clear();
    for host in sim.get_host_ids() {
        sim.restart_host(&host);
    }
    if sim.leader.is_none() {
        sim.start_controller();
    }
}

/// Returns whether every partition can recover from the loss of one disk. Losing a second replica before the first is
/// rebuilt correctly blocks a partition indefinitely. In `semi-sync`, so does losing one while another restarts.
fn can_tolerate_disk_loss(sim: &Simulation, config: &SimulationConfig) -> bool {
    if config.durability == Durability::SemiSync {
        return false;
    }
    let has_store =
        |host_id: &HostId, replica_id| sim.hosts.get(host_id).is_some_and(|host| host.stores.contains_key(replica_id));
    sim.stored_state.partitions.values().all(|record| {
        let mut voters = record.active_config.iter().flat_map(|active_config| active_config.iter_members());
        record.can_acknowledge_writes() && voters.all(|voter| has_store(&voter.host, &voter.replica))
    })
}
