//! Random fault schedules, and tests that the checker detects a disabled safeguard. `SEEDS=first..end` selects seeds.

use std::ops::Range;
use std::panic::catch_unwind;
use std::time::Duration;

use drystone_simulation::{Safeguard, Simulation, SimulationConfig, chaos};

/// Each thread stops after this many failing seeds.
const MAX_FAILURES_PER_THREAD: usize = 20;

fn get_seed_range() -> Range<u64> {
    let text = std::env::var("SEEDS").unwrap_or_else(|_| "0..400".to_owned());
    let (start, end) = text.split_once("..").expect("SEEDS must be a range, such as 0..1000");
    start.parse().unwrap()..end.parse().unwrap()
}

/// Returns whether the schedule for `seed` panics or acknowledges no write.
fn is_failing_seed(seed: u64) -> bool {
    !catch_unwind(|| chaos::run_schedule(seed, None).get_acked_write_count() > 0).unwrap_or(false)
}

#[test]
fn invariants_hold_under_random_faults() {
    let thread_count = std::thread::available_parallelism().unwrap().get();
    let failing_seeds: Vec<u64> = std::thread::scope(|scope| {
        let mut threads = Vec::new();
        for thread_index in 0..thread_count {
            threads.push(scope.spawn(move || {
                let seeds = get_seed_range().skip(thread_index).step_by(thread_count);
                seeds.filter(|seed| is_failing_seed(*seed)).take(MAX_FAILURES_PER_THREAD).collect::<Vec<_>>()
            }));
        }
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    assert!(failing_seeds.is_empty(), "failing seeds: {failing_seeds:?}");
}

#[test]
fn a_seed_replays_exactly() {
    let first_run = chaos::run_schedule(7, None);
    let second_run = chaos::run_schedule(7, None);
    assert_eq!(first_run.event_log, second_run.event_log);
    assert_eq!(first_run.get_acked_write_count(), second_run.get_acked_write_count());
    assert_eq!(first_run.get_failed_request_count(), second_run.get_failed_request_count());
}

/// Asserts that some seed loses an acknowledged write with `safeguard` disabled. Other invariant violations, which are
/// more common, do not count.
fn assert_write_loss_without(safeguard: Safeguard) {
    let get_panic_message =
        |seed| catch_unwind(|| drop(chaos::run_schedule(seed, Some(safeguard)))).err()?.downcast::<String>().ok();
    let seed =
        (0..2000).find(|seed| get_panic_message(*seed).is_some_and(|message| message.contains("acknowledged write")));
    let seed = seed.expect("no seed in 0..2000 lost a write");
    println!("seed {seed} loses a write with the safeguard {safeguard:?} disabled");
}

#[test]
fn without_the_seal_a_write_is_lost() {
    assert_write_loss_without(Safeguard::Seal);
}

/// Deposes a master whose followers still renew its lease. This scenario is scripted because a lease has usually
/// expired before its master is suspected, so few random schedules exercise the lease wait.
fn depose_master_with_valid_lease(disabled_safeguard: Option<Safeguard>) {
    let mut sim =
        Simulation::new(&SimulationConfig { partition_count: 1, disabled_safeguard, ..SimulationConfig::default() });
    let master = sim.get_voters().remove(0);
    sim.block_both_directions(&master, None);
    sim.run_for(Duration::from_secs(1));
    sim.terminate_instance(&master);
    sim.run_until(Duration::from_secs(5), "a new master", |sim| sim.get_voters()[0] != master);
}

#[test]
fn with_the_lease_wait_one_master_serves() {
    depose_master_with_valid_lease(None);
}

#[test]
#[should_panic(expected = "serves outside the active epoch")]
fn without_the_lease_wait_two_masters_serve() {
    depose_master_with_valid_lease(Some(Safeguard::LeaseWait));
}

#[test]
fn without_the_fsync_a_write_is_lost() {
    assert_write_loss_without(Safeguard::Fsync);
}
