//! Assesses each host: its lifecycle state, its health, and whether placement may use it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use drystone_protocol::topology::HostInfo;
use drystone_protocol::{HostId, Time};

use crate::fleet::{Group, GroupView, InstancePhase};
use crate::observe::ObservedState;
use crate::observe::scale_in::{self, ScaleInDecision};
use crate::settings::ControllerSettings;
use crate::state::{ClusterState, FailureDomainLevel};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum LifecycleState {
    /// The group has not yet put the instance in service.
    Joining,
    Serving,
    /// Selected for removal, because the group's desired size has decreased.
    Surplus,
    /// Drained by an operator. The instance stays in the group.
    Drained,
    /// The group is removing the instance, and is expected to launch a replacement.
    Leaving,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum PlacementEligibility {
    /// The host may be assigned replicas and masters.
    Eligible,
    /// The host stays in the targets that include it, but is assigned no masters and no more replicas.
    RetainOnly,
    /// The host is removed from every target.
    Ineligible,
}

#[derive(Clone, Debug)]
pub(crate) struct HostAssessment {
    pub lifecycle_state: LifecycleState,
    pub eligibility: PlacementEligibility,
    /// How long the host has been silent or has reported itself unhealthy. `None` if it is healthy.
    pub unhealthy_duration: Option<Duration>,
    /// Whether the host is not expected to return, so that failover need not wait for its peers to suspect it.
    pub is_considered_lost: bool,
    /// Why the instance is about to be terminated or stopped, although it is still running.
    pub termination_notice: Option<String>,
    /// Whether the host has less free disk than `min_free_disk`.
    pub is_low_on_disk: bool,
    /// The number of stored targets that include the host.
    pub target_replica_count: usize,
    /// When the host entered [`LifecycleState::Leaving`].
    leaving_since: Option<Time>,
}

/// The assessment of every host, and the cluster-wide conditions derived from them. Each step recomputes it.
#[derive(Default)]
pub(crate) struct HostStates {
    pub hosts: BTreeMap<HostId, HostAssessment>,
    /// Whether more than `max_offline_hosts` are unhealthy. The fault is then more likely in the network or in this
    /// controller, so no host is considered lost for exceeding `rebalance_delay`.
    pub has_too_many_offline_hosts: bool,
    /// Set by `has_too_many_offline_hosts`, or by an operator.
    pub is_in_maintenance: bool,
    /// Since when `is_in_maintenance` has been false.
    pub out_of_maintenance_since: Option<Time>,
    /// Why the controller is not scaling in to the group's desired size.
    pub scale_in_blocked_reason: Option<String>,
    /// The group's desired size, if it is too small ever to hold the data.
    rejected_size: Option<usize>,
    /// The desired size that makes the group replace a host that was lost while `rejected_size` was set.
    pub size_for_replacement: Option<usize>,
    /// The time since which the group's instance deficit has exceeded its expected replacements.
    pub scale_out_since: Option<Time>,
    /// Whether `scale_out_since` is at least `launch_timeout` ago.
    pub is_scale_out_overdue: bool,
}

/// The read-only inputs of one step's host and placement decisions.
pub(crate) struct PlanningInputs<'a> {
    pub state: &'a ClusterState,
    pub observed: &'a ObservedState,
    pub fleet: Option<&'a GroupView>,
    pub settings: &'a ControllerSettings,
    pub now: Time,
}

impl HostStates {
    /// Computes the next step's host states. While `is_in_startup_grace`, agents are still connecting to this
    /// controller, so a leaving host is not considered lost for being silent.
    pub fn compute_next(&self, inputs: &PlanningInputs<'_>, is_in_startup_grace: bool) -> Self {
        let &PlanningInputs { state, observed, fleet, settings, now } = inputs;
        let group = fleet.and_then(|view| view.group.as_ref());
        let mut replica_counts: foldhash::HashMap<&HostId, usize> = Default::default();
        for host in state.partitions.values().flat_map(|partition| &partition.target.replicas) {
            *replica_counts.entry(host).or_default() += 1;
        }

        let mut next_states = Self::default();
        let unregistered_hosts =
            group.into_iter().flat_map(|group| group.instances.keys()).filter(|id| !state.hosts.contains_key(id));
        for id in state.hosts.keys().chain(unregistered_hosts) {
            let target_replica_count = replica_counts.get(id).copied().unwrap_or(0);
            let lifecycle_state = get_lifecycle_state(id, target_replica_count, fleet, observed);
            let first_seen_time =
                fleet.and_then(|view| view.first_seen.get(id)).copied().unwrap_or(observed.start_time);
            let last_healthy_time =
                observed.agents.get(id).map_or(first_seen_time, |agent| agent.last_healthy_time.max(first_seen_time));
            let previous_leaving_since = self.hosts.get(id).and_then(|assessment| assessment.leaving_since);
            let reporting_agent = observed.get_reporting_agent(id);

            let assessment = HostAssessment {
                lifecycle_state,
                eligibility: PlacementEligibility::Ineligible,
                unhealthy_duration: (!observed.is_healthy(id)).then(|| now.duration_since(last_healthy_time)),
                is_considered_lost: false,
                is_low_on_disk: reporting_agent.is_some_and(|agent| agent.health.free_bytes < settings.min_free_disk),
                termination_notice: reporting_agent
                    .and_then(|agent| agent.health.termination_notice.clone())
                    .or_else(|| fleet?.get_notice(id, now)),
                target_replica_count,
                leaving_since: (lifecycle_state == LifecycleState::Leaving)
                    .then(|| previous_leaving_since.unwrap_or(now)),
            };
            next_states.hosts.insert(id.clone(), assessment);
        }

        next_states.has_too_many_offline_hosts = !state.is_released() && next_states.exceeds_max_offline_hosts(inputs);
        let is_in_maintenance = next_states.has_too_many_offline_hosts || state.operator_settings.maintenance;
        next_states.is_in_maintenance = is_in_maintenance;
        next_states.out_of_maintenance_since =
            (!is_in_maintenance).then(|| self.out_of_maintenance_since.unwrap_or(now));

        for (id, assessment) in &mut next_states.hosts {
            let is_unhealthy = assessment.unhealthy_duration.is_some();
            let has_timed_out = !is_in_maintenance
                && assessment.unhealthy_duration.is_some_and(|duration| duration > settings.rebalance_delay);
            let has_left =
                assessment.lifecycle_state == LifecycleState::Leaving && is_unhealthy && !is_in_startup_grace;
            let is_restricted = is_unhealthy
                || assessment.termination_notice.is_some()
                || observed.is_stopping(id)
                || state.operator_settings.is_paused(id);

            assessment.is_considered_lost = has_timed_out || has_left;
            assessment.eligibility = match assessment.lifecycle_state {
                LifecycleState::Serving if has_timed_out || !state.hosts.contains_key(id) => {
                    PlacementEligibility::Ineligible
                }
                LifecycleState::Serving if is_restricted => PlacementEligibility::RetainOnly,
                LifecycleState::Serving => PlacementEligibility::Eligible,
                LifecycleState::Joining
                | LifecycleState::Surplus
                | LifecycleState::Drained
                | LifecycleState::Leaving => PlacementEligibility::Ineligible,
            };
        }

        if let Some(group) = group
            && !state.is_released()
        {
            next_states.apply_desired_size(group, self, inputs);
        }
        next_states.apply_drains(state);
        if let Some(group) = group {
            let is_scaling_out = next_states.retain_hosts_until_replaced(group, inputs) > 0;
            next_states.scale_out_since = is_scaling_out.then(|| self.scale_out_since.unwrap_or(now));
            next_states.is_scale_out_overdue = next_states
                .scale_out_since
                .is_some_and(|start_time| now.duration_since(start_time) >= settings.launch_timeout);
        }
        next_states
    }

    /// An unknown host is considered lost.
    pub fn is_considered_lost(&self, host: &HostId) -> bool {
        self.hosts.get(host).is_none_or(|assessment| assessment.is_considered_lost)
    }

    /// Whether `host` may terminate soon or is drained, so that its masters should move without delay.
    pub fn is_departing(&self, host: &HostId) -> bool {
        self.hosts.get(host).is_some_and(|assessment| {
            matches!(assessment.lifecycle_state, LifecycleState::Leaving | LifecycleState::Drained)
                || assessment.termination_notice.is_some()
        })
    }

    fn exceeds_max_offline_hosts(&self, PlanningInputs { state, settings, .. }: &PlanningInputs<'_>) -> bool {
        let iter_serving_hosts =
            || self.hosts.iter().filter(|(_, assessment)| assessment.lifecycle_state == LifecycleState::Serving);
        let zone_sizes =
            count_by_zone(iter_serving_hosts().filter_map(|(id, _)| Some(state.hosts.get(id)?.zone.as_str())));
        let offline_count = iter_serving_hosts()
            .filter(|(_, assessment)| assessment.unhealthy_duration.is_some() && assessment.target_replica_count > 0)
            .count();

        // The default tolerates the loss of the largest zone. In a single-zone cluster, it is half the host count.
        let default_limit = if zone_sizes.len() > 1 {
            zone_sizes.into_values().max().unwrap_or(0)
        } else {
            iter_serving_hosts().count() / 2
        };
        offline_count > settings.max_offline_hosts.unwrap_or(default_limit)
    }

    /// Marks the hosts that an operator has drained. They lose their masters immediately, but keep their replicas while
    /// the other hosts, zones or racks are too few.
    fn apply_drains(&mut self, state: &ClusterState) {
        let drained_hosts = &state.operator_settings.drained_hosts;
        if drained_hosts.is_empty() {
            return;
        }

        let iter_usable_hosts =
            || state.hosts.values().filter(|host| self.hosts[&host.id].eligibility != PlacementEligibility::Ineligible);
        let iter_remaining_hosts = || iter_usable_hosts().filter(|host| !drained_hosts.contains(&host.id));
        let has_enough_domains = |level: FailureDomainLevel| {
            let count_domains = |hosts: &mut dyn Iterator<Item = &HostInfo>| {
                hosts.map(|host| level.get_domain(host)).collect::<BTreeSet<_>>().len()
            };
            count_domains(&mut iter_remaining_hosts()) >= count_domains(&mut iter_usable_hosts()).min(2)
        };
        let can_move_replicas = iter_remaining_hosts().count() >= state.get_min_host_count()
            && has_enough_domains(FailureDomainLevel::Zone)
            && has_enough_domains(FailureDomainLevel::Rack);
        let eligibility =
            if can_move_replicas { PlacementEligibility::Ineligible } else { PlacementEligibility::RetainOnly };

        for (id, assessment) in &mut self.hosts {
            if drained_hosts.contains(id) && assessment.eligibility != PlacementEligibility::Ineligible {
                assessment.lifecycle_state = LifecycleState::Drained;
                assessment.eligibility = eligibility;
            }
        }
    }

    /// Marks the hosts beyond the group's desired size as surplus, or records why scale-in is blocked.
    fn apply_desired_size(&mut self, group: &Group, previous_states: &Self, inputs: &PlanningInputs<'_>) {
        let decision = scale_in::decide_scale_in(group, self, inputs);
        let iter_assigned_hosts = || self.hosts.values().filter(|assessment| assessment.target_replica_count > 0);
        let full_size = iter_assigned_hosts().count().max(inputs.state.get_min_host_count());
        let remaining_count = iter_assigned_hosts()
            .filter(|assessment| {
                !assessment.is_considered_lost && assessment.lifecycle_state != LifecycleState::Leaving
            })
            .count();
        let has_lost_hosts = (1..full_size).contains(&remaining_count);

        // The loss of a host can shrink the group to a rejected size. That size is still unsafe, so it stays rejected.
        let is_still_rejected = has_lost_hosts && previous_states.rejected_size == Some(group.desired_size);
        if matches!(decision, ScaleInDecision::Unsafe(_)) || is_still_rejected {
            let required_size = previous_states.size_for_replacement.unwrap_or(full_size);
            self.rejected_size = Some(group.desired_size);
            self.size_for_replacement = (has_lost_hosts && required_size > group.desired_size).then_some(required_size);
        }

        match decision {
            ScaleInDecision::Unsafe(reason) | ScaleInDecision::Deferred(reason) => {
                self.scale_in_blocked_reason = Some(reason);
            }
            ScaleInDecision::Drain(_) if self.size_for_replacement.is_some() => {}
            ScaleInDecision::Drain(surplus_hosts) => {
                for (_, assessment) in self.hosts.iter_mut().filter(|(id, _)| surplus_hosts.contains(id)) {
                    assessment.lifecycle_state = LifecycleState::Surplus;
                    assessment.eligibility = PlacementEligibility::Ineligible;
                }
            }
        }
    }

    /// Keeps a lost or leaving host in its targets while a replacement is expected, for at most `launch_timeout`. Its
    /// replicas then move once, to the replacement, and not first to other hosts.
    ///
    /// Returns how many instances the group has yet to add beyond those replacements.
    fn retain_hosts_until_replaced(&mut self, group: &Group, inputs: &PlanningInputs<'_>) -> usize {
        let PlanningInputs { state, settings, now, .. } = inputs;
        let get_zone = |id: &HostId| state.hosts.get(id).map_or("", |host| host.zone.as_str());
        let iter_usable_hosts =
            || self.hosts.iter().filter(|(_, assessment)| assessment.eligibility != PlacementEligibility::Ineligible);
        let mut zone_sizes = count_by_zone(iter_usable_hosts().map(|(id, _)| get_zone(id)));
        let drained_count = self
            .hosts
            .values()
            .filter(|assessment| assessment.lifecycle_state == LifecycleState::Drained)
            .filter(|assessment| assessment.eligibility == PlacementEligibility::Ineligible)
            .count();
        let expected_size = self.size_for_replacement.unwrap_or(group.desired_size);
        let mut pending_launch_count = expected_size.saturating_sub(iter_usable_hosts().count() + drained_count);

        let is_awaiting_replacement = |(_, assessment): &(&HostId, &HostAssessment)| {
            let wait_duration =
                match (assessment.lifecycle_state, assessment.leaving_since, assessment.unhealthy_duration) {
                    (LifecycleState::Leaving, Some(leaving_since), _) => now.duration_since(leaving_since),
                    (LifecycleState::Serving, _, Some(duration)) => duration.saturating_sub(settings.rebalance_delay),
                    _ => Duration::MAX,
                };
            assessment.eligibility == PlacementEligibility::Ineligible
                && assessment.target_replica_count > 0
                && wait_duration < settings.launch_timeout
        };
        let mut awaiting_hosts: BTreeSet<HostId> =
            self.hosts.iter().filter(is_awaiting_replacement).map(|(id, _)| id.clone()).collect();

        // The group launches in its smallest zone first.
        while pending_launch_count > 0 {
            let Some(id) = awaiting_hosts.iter().min_by_key(|id| zone_sizes.get(get_zone(id))).cloned() else { break };
            awaiting_hosts.remove(&id);
            *zone_sizes.entry(get_zone(&id)).or_default() += 1;
            if let Some(assessment) = self.hosts.get_mut(&id) {
                assessment.eligibility = PlacementEligibility::RetainOnly;
            }
            pending_launch_count -= 1;
        }
        pending_launch_count
    }
}

/// Derives `Joining`, `Serving` or `Leaving` from the group. The caller sets `Surplus` and `Drained` afterwards.
fn get_lifecycle_state(
    id: &HostId,
    target_replica_count: usize,
    fleet: Option<&GroupView>,
    observed: &ObservedState,
) -> LifecycleState {
    let has_replicas = target_replica_count > 0;
    let Some(view) = fleet else { return LifecycleState::Serving };
    // Until the first successful poll, the current placement stays unchanged.
    let Some(group) = &view.group else {
        return if has_replicas { LifecycleState::Serving } else { LifecycleState::Joining };
    };

    match group.instances.get(id) {
        Some(instance) if instance.phase.is_terminating() || !instance.is_healthy => LifecycleState::Leaving,
        Some(instance) if instance.phase == InstancePhase::InService => LifecycleState::Serving,
        // An instance never returns to a pending phase, so this poll result is stale.
        Some(instance)
            if matches!(instance.phase, InstancePhase::Pending | InstancePhase::PendingWait) && has_replicas =>
        {
            LifecycleState::Serving
        }
        _ if has_replicas => LifecycleState::Leaving,
        None if observed.get_reporting_agent(id).is_none() => LifecycleState::Leaving,
        _ => LifecycleState::Joining,
    }
}

/// Counts the occurrences of each zone in `zones`.
pub(crate) fn count_by_zone<'a>(zones: impl Iterator<Item = &'a str>) -> BTreeMap<&'a str, usize> {
    let mut counts = BTreeMap::new();
    for zone in zones {
        *counts.entry(zone).or_default() += 1;
    }
    counts
}
