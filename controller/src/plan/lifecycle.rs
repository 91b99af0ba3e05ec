//! Decides the action to request from the group for each instance, and which of the group's processes to suspend.

use std::collections::BTreeSet;
use std::time::Duration;

use drystone_protocol::{HostId, TableKind, Time};

use crate::fleet::{Group, GroupAdjustment, Instance, InstanceAction, InstancePhase};
use crate::observe::{HostStates, LifecycleState, PlanningInputs};

/// How long a healthy host keeps running after its last replica is dropped, to redirect clients with stale routes.
const REDIRECT_GRACE_PERIOD: Duration = Duration::from_secs(2);
/// A launch hook gets heartbeats only once the launch has taken this long.
const LAUNCH_HEARTBEAT_DELAY: Duration = Duration::from_secs(3);
/// How long after maintenance mode ends the controller still tracks its suspensions, because a recent one may not yet
/// appear in the polled group.
const SUSPENSION_TRACKING_PERIOD: Duration = Duration::from_mins(1);
/// The Auto Scaling processes that are suspended in maintenance mode.
const MAINTENANCE_SUSPENDED_PROCESSES: [&str; 2] = ["AZRebalance", "ReplaceUnhealthy"];

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum AllowedActions {
    /// The controller cannot assess hosts yet. A hook that times out terminates its instance, so hooks are extended.
    /// Instances are still protected from scale-in.
    ExtendHooksOnly,
    /// An instance was marked unhealthy too recently to mark another.
    AllExceptReplacement,
    All,
}

/// Returns the action for each instance that needs one, and the new value of
/// [`crate::state::ClusterState::terminable_hosts`].
pub(crate) fn plan_actions(
    group: &Group,
    host_states: &HostStates,
    inputs: &PlanningInputs<'_>,
    allowed_actions: AllowedActions,
) -> (Vec<(HostId, InstanceAction)>, BTreeSet<HostId>) {
    let &PlanningInputs { state, observed, settings, now, .. } = inputs;

    // AWS does not rate-limit the replacement of instances that are marked unhealthy, so only one is marked at a time.
    let is_stable = |instance: &Instance| {
        instance.phase == InstancePhase::OutOfService || (instance.is_healthy && !instance.phase.is_terminating())
    };
    let mut can_replace = allowed_actions == AllowedActions::All
        && host_states.size_for_replacement.is_none()
        && group.instances.values().all(is_stable);
    let is_ready_to_reconcile = allowed_actions != AllowedActions::ExtendHooksOnly;
    let is_released = is_ready_to_reconcile && state.is_released();

    let mut actions = Vec::new();
    let mut terminable_hosts: BTreeSet<HostId> =
        state.terminable_hosts.iter().filter(|id| host_states.hosts.contains_key(id)).cloned().collect();
    for (id, instance) in &group.instances {
        let assessment = &host_states.hosts[id];
        let is_surplus = assessment.lifecycle_state == LifecycleState::Surplus;
        let can_terminate =
            || is_ready_to_reconcile && !host_states.is_in_maintenance && is_safe_to_terminate(id, inputs);
        let action = match (instance.phase, assessment.unhealthy_duration) {
            (InstancePhase::InService, _) if is_released || (is_surplus && can_terminate()) => {
                if !instance.is_protected {
                    continue;
                }
                InstanceAction::Unprotect
            }
            (InstancePhase::InService, _) if !instance.is_protected && instance.is_healthy => InstanceAction::Protect,
            (InstancePhase::InService, Some(_)) if assessment.is_considered_lost && can_replace && can_terminate() => {
                can_replace = false;
                InstanceAction::MarkUnhealthy
            }
            (InstancePhase::PendingWait | InstancePhase::WarmingWait, unhealthy_duration) => {
                let wait_duration = unhealthy_duration.unwrap_or(now.duration_since(observed.start_time));
                match unhealthy_duration {
                    None if is_ready_to_reconcile => InstanceAction::CompleteLaunch,
                    Some(duration) if duration > settings.launch_timeout && can_terminate() => {
                        InstanceAction::AbandonLaunch
                    }
                    _ if wait_duration > LAUNCH_HEARTBEAT_DELAY => InstanceAction::ExtendLaunch,
                    _ => continue,
                }
            }
            (InstancePhase::TerminatingWait, _) if is_released => InstanceAction::CompleteTermination,
            (InstancePhase::TerminatingWait, _) if can_terminate() => {
                terminable_hosts.insert(id.clone());
                // The host is stored as terminable first, so that no controller makes it a voter if it reports again.
                if !state.terminable_hosts.contains(id) {
                    continue;
                }
                InstanceAction::CompleteTermination
            }
            (InstancePhase::TerminatingWait, _) => InstanceAction::ExtendTermination,
            _ => continue,
        };
        actions.push((id.clone(), action));
    }
    (actions, terminable_hosts)
}

/// In maintenance mode, suspends the processes by which the group terminates instances itself, and resumes them after.
///
/// `owned_processes` are the stored processes that the controller is responsible for resuming. Returns their new value,
/// and the adjustment to request. A process is suspended only once it is stored there, and one that someone else
/// suspended is never added.
pub(crate) fn plan_suspensions(
    group: &Group,
    host_states: &HostStates,
    now: Time,
    owned_processes: &BTreeSet<String>,
) -> (BTreeSet<String>, Option<GroupAdjustment>) {
    let (suspended_processes, running_processes): (Vec<String>, Vec<String>) =
        owned_processes.iter().cloned().partition(|process| group.suspended_processes.contains(process));

    if host_states.is_in_maintenance {
        let processes_to_suspend = MAINTENANCE_SUSPENDED_PROCESSES
            .into_iter()
            .filter(|process| !group.suspended_processes.contains(*process))
            .map(str::to_owned);
        let adjustment = (!running_processes.is_empty()).then_some(GroupAdjustment::Suspend(running_processes));
        return (processes_to_suspend.chain(suspended_processes).collect(), adjustment);
    }

    if !suspended_processes.is_empty() {
        return (owned_processes.clone(), Some(GroupAdjustment::Resume(suspended_processes)));
    }
    let has_tracking_ended = host_states
        .out_of_maintenance_since
        .is_some_and(|end_time| now.duration_since(end_time) > SUSPENSION_TRACKING_PERIOD);
    if has_tracking_ended { (BTreeSet::new(), None) } else { (owned_processes.clone(), None) }
}

/// Whether every partition that `host` may hold is safe without it.
///
/// A healthy host is drained of all tables first. For any other host only replicated tables count, because a cache
/// can be lost and a batch table is in the bucket.
fn is_safe_to_terminate(host: &HostId, PlanningInputs { state, observed, now, .. }: &PlanningInputs<'_>) -> bool {
    let agent = observed.agents.get(host);
    let is_healthy = observed.is_healthy(host);
    if is_healthy && agent.is_some_and(|agent| now.duration_since(agent.last_nonempty_time) < REDIRECT_GRACE_PERIOD) {
        return false;
    }

    // A host that never registered holds nothing. One that reported only to an earlier controller may hold anything.
    let reported_replicas = agent.and_then(|agent| agent.replicas.as_ref());
    let may_hold = |id| reported_replicas.map_or(state.hosts.contains_key(host), |replicas| replicas.contains_key(id));
    state
        .partitions
        .iter()
        .filter(|(id, _)| is_healthy || state.get_table_kind(**id) == TableKind::Replicated)
        .all(|(id, record)| !record.has_voter_on(host) && (!may_hold(id) || observed.has_confirmed_quorum(*id, record)))
}

impl InstanceAction {
    /// Returns the minimum time before the same action is requested again for an instance.
    pub(crate) fn get_repeat_interval(self) -> Duration {
        match self {
            // A third of the shortest heartbeat timeout that a lifecycle hook can have.
            Self::ExtendLaunch | Self::ExtendTermination => Duration::from_secs(10),
            _ => Duration::from_secs(3),
        }
    }

    /// Returns the text that follows the host id in the event log, or `None` if the action is not logged.
    pub(crate) fn get_event_message(self) -> Option<&'static str> {
        Some(match self {
            Self::CompleteLaunch => "has registered: completing its launch hook",
            Self::AbandonLaunch => "did not become healthy within launch-timeout: abandoning its launch",
            Self::CompleteTermination => "holds no required replicas: completing its termination hook",
            Self::Unprotect => "is drained: removing its scale-in protection",
            Self::MarkUnhealthy => {
                "has been silent or has reported itself unhealthy for longer than rebalance-delay: marking it unhealthy"
            }
            Self::ExtendLaunch | Self::ExtendTermination | Self::Protect | Self::Terminate => return None,
        })
    }
}
