//! Placement: a pure function from the hosts and the current layout to the next layout.
//!
//! Its goals, in order of priority: a partition's replicas are in different zones, then in different racks; replicas
//! are balanced over hosts, per table and in total; masters are balanced likewise; as few replicas as possible move.

mod balance;
mod masters;
mod replicas;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use drystone_protocol::HostId;
use drystone_protocol::topology::HostInfo;

use crate::state::TargetPlacement;

/// A host that placement may use.
#[derive(Clone, Debug, PartialEq)]
pub struct CandidateHost {
    pub info: HostInfo,
    /// If false, the host keeps its current replicas, but is assigned no more.
    pub accepts_replicas: bool,
    /// Whether the host may be assigned masters.
    pub can_lead: bool,
}

/// The placement of one table's partitions.
#[derive(Clone, Debug, PartialEq)]
pub struct TableLayout {
    pub replica_count: usize,
    pub partitions: Vec<TargetPlacement>,
}

/// A [`CandidateHost`] whose zone and rack are indexes. The algorithms refer to a host by its index in the host list.
struct IndexedHost {
    zone: usize,
    rack: usize,
    accepts_replicas: bool,
    can_lead: bool,
}

/// A partition whose table and hosts are indexes. The partitions of all tables share one index space.
struct IndexedPartition {
    table: usize,
    replica_count: usize,
    current_hosts: Vec<usize>,
    current_master: Option<usize>,
}

/// Assigns each partition its table's `replica_count` hosts, or as many as are available, and a master among them.
pub fn place_tables(hosts: &[CandidateHost], tables: &[TableLayout]) -> Vec<TableLayout> {
    let mut zone_indexes = BTreeMap::new();
    let mut rack_indexes = BTreeMap::new();
    let mut indexed_hosts = Vec::with_capacity(hosts.len());
    for (host_index, host) in hosts.iter().enumerate() {
        let next_zone_index = zone_indexes.len();
        let zone = *zone_indexes.entry(&host.info.zone).or_insert(next_zone_index);
        // A rack's index is that of its first host. A host without a rack counts as a rack of its own.
        let rack = match &host.info.rack {
            Some(rack_name) => *rack_indexes.entry((&host.info.zone, rack_name)).or_insert(host_index),
            None => host_index,
        };
        indexed_hosts.push(IndexedHost {
            zone,
            rack,
            accepts_replicas: host.accepts_replicas,
            can_lead: host.can_lead,
        });
    }

    let host_indexes: BTreeMap<&HostId, usize> =
        hosts.iter().enumerate().map(|(index, host)| (&host.info.id, index)).collect();
    let get_host_index = |host: &HostId| host_indexes.get(host).copied();
    let mut partitions = Vec::new();
    for (table, layout) in tables.iter().enumerate() {
        partitions.extend(layout.partitions.iter().map(|target| IndexedPartition {
            table,
            replica_count: layout.replica_count,
            current_hosts: target.replicas.iter().filter_map(get_host_index).collect(),
            current_master: target.master.as_ref().and_then(get_host_index),
        }));
    }

    let replica_hosts = replicas::place_replicas(&indexed_hosts, &partitions, tables.len());
    let masters = masters::place_masters(&indexed_hosts, &partitions, &replica_hosts, tables.len());

    let get_host_id = |index: usize| hosts[index].info.id.clone();
    let mut targets = replica_hosts.into_iter().zip(masters).map(|(replicas, master)| TargetPlacement {
        replicas: replicas.into_iter().map(get_host_id).collect(),
        master: master.map(get_host_id),
    });
    let build_layout = |table: &TableLayout| TableLayout {
        replica_count: table.replica_count,
        partitions: targets.by_ref().take(table.partitions.len()).collect(),
    };
    tables.iter().map(build_layout).collect()
}

/// Hashes a partition index and a host index. Breaking ties by this hash makes each host share partitions with many
/// others, so that the load of its failure is spread over all of them.
pub(crate) fn compute_tie_breaker(partition: usize, host: usize) -> u64 {
    let hash = ((partition as u64) << 32 | host as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (hash ^ hash >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93)
}
