//! Builds the event messages for changes in the hosts' states.

use crate::observe::{HostStates, LifecycleState};

/// Returns an event message for each change from `old_states` to `new_states`.
pub(crate) fn build_host_events(old_states: &HostStates, new_states: &HostStates) -> Vec<String> {
    let mut events = Vec::new();
    for (id, current) in &new_states.hosts {
        let Some(previous) = old_states.hosts.get(id) else { continue };

        if let Some(notice) = &current.termination_notice
            && previous.termination_notice.is_none()
        {
            events.push(format!("{id} has notice of {notice}: moving its masters"));
        }
        if let Some(transition) = describe_transition(previous.lifecycle_state, current.lifecycle_state) {
            events.push(format!("{id} {transition}"));
        }
        if current.target_replica_count > 0 {
            match (previous.unhealthy_duration, current.unhealthy_duration) {
                (None, Some(_)) => events.push(format!("{id} is silent or unhealthy")),
                (Some(_), None) => events.push(format!("{id} is reporting")),
                _ => {}
            }
        }
    }

    let removed_hosts = old_states.hosts.keys().filter(|id| !new_states.hosts.contains_key(id));
    events.extend(removed_hosts.map(|id| format!("{id} is removed from the cluster")));

    if old_states.is_in_maintenance != new_states.is_in_maintenance {
        events.push(format!("maintenance mode {}", if new_states.is_in_maintenance { "begins" } else { "ends" }));
    }
    if old_states.scale_in_blocked_reason != new_states.scale_in_blocked_reason {
        events.extend(new_states.scale_in_blocked_reason.clone());
    }
    events
}

/// Returns the text that follows the host's id, if the transition is reported as an event.
fn describe_transition(previous: LifecycleState, current: LifecycleState) -> Option<&'static str> {
    if previous == current {
        return None;
    }

    match current {
        LifecycleState::Joining | LifecycleState::Drained => None,
        LifecycleState::Serving => Some("is in service"),
        LifecycleState::Surplus => Some("is selected for scale-in: draining it"),
        LifecycleState::Leaving if previous == LifecycleState::Joining => None,
        LifecycleState::Leaving => Some("is leaving the group"),
    }
}
