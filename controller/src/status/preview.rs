//! Computes the layout that a cluster would converge on, from a status document.

use std::collections::BTreeSet;

use drystone_protocol::admin::{ErrorCode, HostState, HostStatus, OperationError, PartitionStatus, Status};
use drystone_protocol::limits::MAX_REPLICAS;
use drystone_protocol::topology::HostInfo;
use drystone_protocol::{HostId, TableKind};

use super::{StatusView, build_status};
use crate::observe::count_by_zone;
use crate::observe::scale_in;
use crate::plan::placement::{self, CandidateHost, TableLayout};
use crate::state::TargetPlacement;

const MAX_HOSTS: usize = 10_000;

/// Returns `status` with the masters and followers that placement would choose.
///
/// A draining host loses its replicas, and a silent host keeps those that it has. A host that a partition names but
/// `status.hosts` does not list is treated as removed.
pub fn preview_placement(mut status: Status) -> Result<Status, String> {
    let mut host_ids = BTreeSet::new();
    if let Some(duplicate_host) = status.hosts.iter().find(|host| !host_ids.insert(&host.id)) {
        return Err(format!("host {} is listed twice", duplicate_host.id));
    }

    let mut hosts: Vec<CandidateHost> = Vec::new();
    for host in status.hosts.iter().filter(|host| host.state != HostState::Draining) {
        let info =
            HostInfo { id: host.id.clone(), zone: host.zone.clone(), rack: host.rack.clone(), ..HostInfo::default() };
        let is_available = host.state != HostState::Silent;
        hosts.push(CandidateHost { info, accepts_replicas: is_available, can_lead: is_available });
    }
    hosts.sort_by(|left, right| left.info.id.cmp(&right.info.id));

    let mut layouts = Vec::new();
    for table in &status.tables {
        if !(1..=MAX_REPLICAS).contains(&table.replicas) {
            return Err(format!("table {} has {} replicas, not from 1 to {MAX_REPLICAS}", table.name, table.replicas));
        }
        if table.replicas > hosts.len() {
            return Err(format!(
                "table {} has {} replicas, and there are only {} hosts for them",
                table.name,
                table.replicas,
                hosts.len()
            ));
        }

        let build_target = |partition: &PartitionStatus| {
            let replicas: Vec<HostId> = partition.iter_hosts().cloned().collect();
            let distinct_host_count = replicas.iter().collect::<BTreeSet<_>>().len();
            if distinct_host_count == replicas.len() {
                Ok(TargetPlacement { replicas, master: partition.master.clone() })
            } else {
                Err(format!("partition {}/{} names a host twice", table.name, partition.id))
            }
        };
        layouts.push(TableLayout {
            replica_count: table.replicas,
            partitions: table.partitions.iter().map(build_target).collect::<Result<_, _>>()?,
        });
    }

    for (table, layout) in status.tables.iter_mut().zip(placement::place_tables(&hosts, &layouts)) {
        let has_masters = table.kind != TableKind::Batch;
        for (partition, target) in table.partitions.iter_mut().zip(layout.partitions) {
            let master = if has_masters { target.master } else { None };
            partition.followers = target.replicas;
            partition.followers.retain(|host| Some(host) != master.as_ref());
            partition.master = master;
        }
    }
    Ok(status)
}

/// Returns the status with the hosts that the group would have at `desired_size`. New hosts are named `new-1`,
/// `new-2` and so on, and each is added to the smallest zone.
pub(crate) fn preview_resize(view: &StatusView<'_>, desired_size: usize) -> Result<Status, OperationError> {
    let mut group = view
        .get_group()
        .ok_or_else(|| ErrorCode::Conflict.with_message("this controller has no group to resize"))?
        .clone();
    let min_size = view.state.get_min_host_count();
    if !(min_size..=MAX_HOSTS).contains(&desired_size) {
        return Err(ErrorCode::InvalidArgument
            .with_message(format!("this cluster's size can be from {min_size} to {MAX_HOSTS}")));
    }

    group.desired_size = desired_size;
    let (retained_hosts, _) = scale_in::choose_surplus_hosts(&group, &view.host_states, view.fleet.as_ref());
    let mut status = build_status(view);
    for host in &mut status.hosts {
        let is_drained = view.state.operator_settings.drained_hosts.contains(&host.id);
        if is_drained || !retained_hosts.contains_key(&host.id) {
            host.state = HostState::Draining;
        } else if host.state != HostState::Silent {
            host.state = HostState::Live;
        }
    }

    let mut zone_sizes = count_by_zone(retained_hosts.values().map(|instance| &*instance.zone));
    for zone in &group.zones {
        zone_sizes.entry(zone).or_default();
    }
    for number in 1..=desired_size - retained_hosts.len() {
        let Some((zone, host_count)) = zone_sizes.iter_mut().min_by_key(|(_, count)| **count) else { break };
        *host_count += 1;
        status.hosts.push(HostStatus {
            id: HostId::from(format!("new-{number}")),
            zone: (*zone).to_owned(),
            state: HostState::Joining,
            ..HostStatus::default()
        });
    }
    Ok(status)
}
