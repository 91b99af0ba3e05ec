//! The Auto Scaling part of a step: lifecycle actions, suspended processes and the desired size.

use std::mem::{self, Discriminant};
use std::time::Duration;

use drystone_protocol::{HostId, Time};

use super::Decisions;
use super::lifecycle::{self, AllowedActions};
use super::throttle::Throttle;
use crate::fleet::{GroupAdjustment, InstanceAction};
use crate::observe::ClusterView;
use crate::state::Update;

const ADJUSTMENT_REPEAT_INTERVAL: Duration = Duration::from_secs(5);
/// The minimum time between two [`InstanceAction::MarkUnhealthy`] actions.
const MIN_REPLACEMENT_INTERVAL: Duration = Duration::from_mins(1);

#[derive(Default)]
pub(crate) struct GroupPlanner {
    action_throttle: Throttle<HostId, InstanceAction>,
    adjustment_throttle: Throttle<Discriminant<GroupAdjustment>, GroupAdjustment>,
    /// When an instance was last marked unhealthy.
    last_replacement_time: Option<Time>,
}

impl GroupPlanner {
    /// Adds actions, adjustments and their events to `decisions`. Returns the records that must change with them.
    pub fn step_group(&mut self, view: &ClusterView, decisions: &mut Decisions, now: Time) -> Vec<Update> {
        let Some(group) = view.get_group() else { return Vec::new() };
        let ClusterView { state, host_states, .. } = view;
        let is_ready_to_reconcile = view.is_ready_to_reconcile();
        let mut updates = Vec::new();
        if is_ready_to_reconcile {
            decisions.adjustments.extend(host_states.size_for_replacement.map(GroupAdjustment::Resize));
            let (suspended_processes, adjustment) =
                lifecycle::plan_suspensions(group, host_states, now, &state.suspended_processes);
            decisions.adjustments.extend(adjustment);
            if suspended_processes != state.suspended_processes {
                updates.push(Update::SuspendedProcesses(suspended_processes));
            }
        }

        let allowed_actions = match self.last_replacement_time {
            _ if !is_ready_to_reconcile => AllowedActions::ExtendHooksOnly,
            Some(time) if now.duration_since(time) < MIN_REPLACEMENT_INTERVAL => AllowedActions::AllExceptReplacement,
            _ => AllowedActions::All,
        };
        let (actions, terminable_hosts) =
            lifecycle::plan_actions(group, host_states, &view.get_planning_inputs(now), allowed_actions);
        decisions.actions = actions;
        if terminable_hosts != state.terminable_hosts {
            updates.push(Update::TerminableHosts(terminable_hosts));
        }

        self.throttle_decisions(decisions, now);
        updates
    }

    /// Removes the actions and adjustments that were issued recently, and adds an event for each that remains.
    fn throttle_decisions(&mut self, decisions: &mut Decisions, now: Time) {
        self.action_throttle.remove_expired(now);
        decisions.actions.retain(|(host, action)| {
            self.action_throttle.try_admit(host.clone(), action, action.get_repeat_interval(), now)
        });
        for (host, action) in &decisions.actions {
            if let Some(message) = action.get_event_message() {
                decisions.events.push(format!("{host} {message}"));
            }
            if *action == InstanceAction::MarkUnhealthy {
                self.last_replacement_time = Some(now);
            }
        }

        decisions.adjustments.retain(|adjustment| {
            let key = mem::discriminant(adjustment);
            self.adjustment_throttle.try_admit(key, adjustment, ADJUSTMENT_REPEAT_INTERVAL, now)
        });
        decisions.events.extend(decisions.adjustments.iter().map(|adjustment| match adjustment {
            GroupAdjustment::Resize(size) => {
                format!("raising the desired size to {size}: below that, the group would not replace a lost host")
            }
            GroupAdjustment::Suspend(processes) => format!("suspending the group's {}", processes.join(" and ")),
            GroupAdjustment::Resume(processes) => format!("resuming the group's {}", processes.join(" and ")),
        }));
    }
}
