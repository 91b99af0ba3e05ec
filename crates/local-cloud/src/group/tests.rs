//! Tests of the group's state machine.

use super::*;

const HOUR_MILLIS: u64 = 3_600_000;

/// Creates a group whose instances are all in `Pending:Wait`.
fn create_pending_group(size: usize) -> Group {
    let mut group = Group::new("g", ["a", "b", "c"].map(String::from).into(), size, 1, 0);
    run_ticks(&mut group, 2);
    group
}

fn create_in_service_group(size: usize) -> Group {
    let mut group = create_pending_group(size);
    for instance in group.instances.clone() {
        let token = instance.action.unwrap().token;
        group.complete_lifecycle_action("drystone-launch", ActionRef::Token(&token), true).unwrap();
    }
    group
}

/// Ticks the group without advancing time.
fn run_ticks(group: &mut Group, tick_count: usize) {
    for _ in 0..tick_count {
        group.tick(0);
    }
}

fn get_states(group: &Group) -> Vec<&str> {
    group.instances.iter().map(|instance| instance.state.as_str()).collect()
}

#[test]
fn scale_in_waits_for_protection_removal_and_then_for_the_termination_hook() {
    let mut group = create_in_service_group(2);
    let id = group.instances[1].id.clone();
    group.resize(None, None, Some(1)).unwrap();
    group.tick(0);
    assert_eq!(get_states(&group), ["InService", "InService"]);

    group.set_protection(&[&id], false).unwrap();
    run_ticks(&mut group, 3);
    assert_eq!(get_states(&group), ["InService", "Terminating:Wait"]);

    group.complete_lifecycle_action("drystone-drain", ActionRef::Instance(&id), true).unwrap();
    assert!(group.complete_lifecycle_action("drystone-drain", ActionRef::Instance(&id), true).is_err());
    group.tick(0);
    assert_eq!(get_states(&group), ["InService"]);
}

#[test]
fn a_dead_instance_is_replaced_in_its_zone_while_its_termination_hook_is_pending() {
    let mut group = create_in_service_group(3);
    group.instances[1].running = false;
    run_ticks(&mut group, 2);
    assert_eq!(get_states(&group), ["InService", "Terminating:Wait", "InService", "Pending:Wait"]);
    assert_eq!(group.instances[3].zone, "b");
}

#[test]
fn heartbeats_extend_a_lifecycle_action_until_the_global_timeout() {
    let mut group = create_pending_group(1);
    let id = group.instances[0].id.clone();
    for half_hours in 1..96 {
        let now = half_hours * HOUR_MILLIS / 2;
        group.tick(now);
        group.record_heartbeat("drystone-launch", ActionRef::Instance(&id), now).unwrap();
    }

    group.tick(48 * HOUR_MILLIS);
    assert_eq!(get_states(&group), ["Terminating", "Pending"]);
}
