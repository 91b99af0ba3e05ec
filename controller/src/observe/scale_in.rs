//! Selects the hosts to remove when the group's desired size decreases, and checks that removing them is safe.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use bytesize::ByteSize;
use drystone_protocol::HostId;

use crate::fleet::{Group, GroupView, Instance};
use crate::observe::{HostStates, PlanningInputs, count_by_zone};

/// The free disk required for each byte of incoming data. Compaction and checkpoints need about as much as the data.
const DISK_HEADROOM_FACTOR: u64 = 2;

pub(crate) enum ScaleInDecision {
    /// Drain these surplus hosts. The list is empty if the group is not above its desired size.
    Drain(Vec<HostId>),
    /// The desired size can never hold the data, for this reason.
    Unsafe(String),
    /// Scale-in waits for the cluster to be healthy and out of maintenance mode, for this reason.
    Deferred(String),
}

type InstanceMap<'a> = BTreeMap<&'a HostId, &'a Instance>;

pub(crate) fn decide_scale_in(group: &Group, host_states: &HostStates, inputs: &PlanningInputs<'_>) -> ScaleInDecision {
    let desired_size = group.desired_size;
    let min_host_count = inputs.state.get_min_host_count();
    if desired_size < min_host_count {
        return ScaleInDecision::Unsafe(format!(
            "a desired size of {desired_size} cannot hold {min_host_count} replicas, so no host is drained"
        ));
    }

    let (retained_hosts, surplus_hosts) = choose_surplus_hosts(group, host_states, inputs.fleet);
    // The checks apply only until the surplus hosts' replicas have new targets. Their inputs change while replicas
    // move, and must not cancel a drain that is in progress.
    if surplus_hosts.keys().any(|id| host_states.hosts[*id].target_replica_count > 0) {
        if host_states.is_in_maintenance {
            return ScaleInDecision::Deferred(format!("scale-in to {desired_size} waits for maintenance mode to end"));
        }

        let iter_healthy_hosts =
            || retained_hosts.iter().filter(|(id, _)| host_states.hosts[**id].unhealthy_duration.is_none());
        let current_zone_count = count_by_zone(group.iter_in_service().map(|(_, instance)| &*instance.zone)).len();
        let remaining_zone_count = count_by_zone(iter_healthy_hosts().map(|(_, instance)| &*instance.zone)).len();
        // An instance refresh may have launched in a different zone from the host that it replaces, and cannot continue
        // until that host is released. Two zones are then sufficient.
        let is_refresh = surplus_hosts.values().all(|instance| instance.is_outdated);
        let min_zone_count = if is_refresh { min_host_count.min(2) } else { min_host_count };
        if iter_healthy_hosts().count() < min_host_count
            || remaining_zone_count < current_zone_count.min(min_zone_count)
        {
            return ScaleInDecision::Deferred(format!(
                "scale-in to {desired_size} waits: too few of the remaining hosts or zones are healthy"
            ));
        }

        if let Some(shortage) = find_disk_shortage(&retained_hosts, &surplus_hosts, inputs) {
            return ScaleInDecision::Unsafe(format!(
                "a desired size of {desired_size} has too little disk, so no host is drained: {shortage}"
            ));
        }
    }
    ScaleInDecision::Drain(surplus_hosts.into_keys().cloned().collect())
}

/// Splits the in-service instances into (retained, surplus), so that at most `desired_size` are retained.
///
/// Surplus hosts are chosen by these criteria, in order: being replaced by an instance refresh; in the largest zone;
/// already drained, which keeps the choice stable; unhealthy or under a termination notice; newest, because idle
/// clients know only the older hosts; fewest replicas.
pub(crate) fn choose_surplus_hosts<'a>(
    group: &'a Group,
    host_states: &HostStates,
    fleet: Option<&GroupView>,
) -> (InstanceMap<'a>, InstanceMap<'a>) {
    let mut retained_hosts: InstanceMap<'a> = group.iter_in_service().collect();
    let mut surplus_hosts: InstanceMap<'a> = InstanceMap::new();
    while retained_hosts.len() > group.desired_size {
        let zone_sizes = count_by_zone(retained_hosts.values().map(|instance| &*instance.zone));
        let get_removal_priority = |&(id, instance): &(&&HostId, &&Instance)| {
            let assessment = host_states.hosts.get(*id);
            let first_seen_time = fleet.and_then(|view| view.first_seen.get(*id));
            let replica_count = assessment.map_or(0, |assessment| assessment.target_replica_count);
            let is_impaired = assessment.is_none_or(|assessment| {
                assessment.unhealthy_duration.is_some() || assessment.termination_notice.is_some()
            });
            (
                instance.is_outdated,
                zone_sizes[&*instance.zone],
                replica_count == 0,
                is_impaired,
                first_seen_time,
                Reverse(replica_count),
            )
        };
        let Some((&id, _)) = retained_hosts.iter().max_by_key(get_removal_priority) else { break };
        surplus_hosts.extend(retained_hosts.remove_entry(id));
    }
    (retained_hosts, surplus_hosts)
}

/// Describes the first retained host with too little free disk, if any. A surplus host's data is assumed to be split
/// evenly among the retained hosts in its zone, or among all retained hosts if its zone has none.
fn find_disk_shortage(
    retained_hosts: &InstanceMap<'_>,
    surplus_hosts: &InstanceMap<'_>,
    inputs: &PlanningInputs<'_>,
) -> Option<String> {
    let get_health = |id: &HostId| inputs.observed.get_reporting_agent(id).map(|agent| &agent.health);
    let zone_sizes = count_by_zone(retained_hosts.values().map(|instance| &*instance.zone));
    retained_hosts.iter().find_map(|(id, instance)| {
        let get_incoming_bytes = |(surplus_id, surplus_instance): (&&HostId, &&Instance)| {
            let recipient_count = match zone_sizes.get(&*surplus_instance.zone) {
                None => retained_hosts.len(),
                Some(&zone_size) if surplus_instance.zone == instance.zone => zone_size,
                Some(_) => return None,
            };
            Some(get_health(surplus_id)?.data_bytes / recipient_count as u64)
        };
        let required_bytes = DISK_HEADROOM_FACTOR * surplus_hosts.iter().filter_map(get_incoming_bytes).sum::<u64>();
        let free_bytes = get_health(id)?.free_bytes;
        (required_bytes > free_bytes)
            .then(|| format!("{id} would need {}, and has {} free", ByteSize(required_bytes), ByteSize(free_bytes)))
    })
}
