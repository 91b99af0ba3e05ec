//! Chooses the hosts of each partition's replicas. Tables, hosts and partitions are indexes.

use std::collections::BTreeSet;

use super::balance::{HostLoads, MoveConstraints};
use super::{IndexedHost, IndexedPartition, compute_tie_breaker};

struct ReplicaPlacer<'a> {
    hosts: &'a [IndexedHost],
    partitions: &'a [IndexedPartition],
    /// The hosts that accept replicas, by zone.
    hosts_by_zone: Vec<Vec<usize>>,
    /// The hosts assigned so far, by partition.
    assigned_hosts: Vec<Vec<usize>>,
}

/// For each zone, its hosts as (load in one table, tie-breaker, host), least loaded first. Breaking ties by total load
/// instead would assign every partition to the same few sets of hosts.
type ZoneQueues = Vec<BTreeSet<(usize, u64, usize)>>;

/// How many of a partition's replicas are in a host's (zone, rack). Lower is better, and the zone count comes first.
type Colocation = (usize, usize);

/// Returns the hosts of each partition.
pub(super) fn place_replicas(
    hosts: &[IndexedHost],
    partitions: &[IndexedPartition],
    table_count: usize,
) -> Vec<Vec<usize>> {
    let zone_count = hosts.iter().map(|host| host.zone + 1).max().unwrap_or(0);
    let mut hosts_by_zone = vec![Vec::new(); zone_count];
    for (host_index, host) in hosts.iter().enumerate() {
        if host.accepts_replicas {
            hosts_by_zone[host.zone].push(host_index);
        }
    }
    let assigned_hosts = partitions.iter().map(|partition| partition.current_hosts.clone()).collect();
    let mut placer = ReplicaPlacer { hosts, partitions, hosts_by_zone, assigned_hosts };

    let mut loads = HostLoads::new(table_count, hosts.len());
    for (partition_index, partition) in partitions.iter().enumerate() {
        for &host in &partition.current_hosts {
            loads.add_partition(partition.table, host, partition_index);
        }
    }

    for table in 0..table_count {
        let iter_table_partitions = || (0..partitions.len()).filter(move |&index| partitions[index].table == table);
        for partition in iter_table_partitions() {
            placer.remove_misplaced_replicas(partition, &mut loads);
        }

        let build_entry = |&host: &usize| (loads.get_load(table, host).0, compute_tie_breaker(table, host), host);
        let mut queues: ZoneQueues =
            placer.hosts_by_zone.iter().map(|zone_hosts| zone_hosts.iter().map(build_entry).collect()).collect();
        for partition in iter_table_partitions() {
            placer.add_missing_replicas(partition, &mut loads, &mut queues);
        }
    }

    // With one replica in every zone, no replica can move between zones, and it is faster to balance each separately.
    let has_one_replica_per_zone = partitions.iter().all(|partition| partition.replica_count == zone_count);
    let host_groups =
        if has_one_replica_per_zone { placer.hosts_by_zone.clone() } else { vec![placer.hosts_by_zone.concat()] };
    for host_group in &host_groups {
        loads.balance_hosts(host_group, &mut placer);
    }
    placer.assigned_hosts
}

impl ReplicaPlacer<'_> {
    /// Counts the partition's replicas, except one on `excluded_host`, that share a zone and a rack with `host`.
    fn get_colocation(&self, partition: usize, host: usize, excluded_host: usize) -> Colocation {
        let IndexedHost { zone, rack, .. } = self.hosts[host];
        let mut same_zone_count = 0;
        let mut same_rack_count = 0;
        for &other_host in &self.assigned_hosts[partition] {
            if other_host != excluded_host {
                same_zone_count += usize::from(self.hosts[other_host].zone == zone);
                same_rack_count += usize::from(self.hosts[other_host].rack == rack);
            }
        }
        (same_zone_count, same_rack_count)
    }

    /// Returns the hosts that pass `host_filter`, and could replace `source` without exceeding `max_colocation`.
    fn iter_replacement_hosts(
        &self,
        partition: usize,
        source: usize,
        max_colocation: Colocation,
        host_filter: impl Fn(usize) -> bool,
    ) -> impl Iterator<Item = usize> {
        // All hosts of a zone have the same zone count, so its first host decides for the zone.
        let is_zone_eligible = move |zone_hosts: &&Vec<usize>| {
            zone_hosts.first().is_some_and(|&host| self.get_colocation(partition, host, source).0 <= max_colocation.0)
        };
        let is_host_eligible = move |&host: &usize| {
            host_filter(host)
                && !self.assigned_hosts[partition].contains(&host)
                && self.get_colocation(partition, host, source) <= max_colocation
        };
        self.hosts_by_zone.iter().filter(is_zone_eligible).flatten().copied().filter(is_host_eligible)
    }

    /// Removes the replicas beyond `replica_count`, and those that share a zone or rack while another host would not.
    fn remove_misplaced_replicas(&mut self, partition: usize, loads: &mut HostLoads) {
        let IndexedPartition { table, replica_count, current_master, .. } = self.partitions[partition];
        // Each replica that is removed for colocation needs its own destination. A placeholder occupies that
        // destination until the loop ends, and `add_missing_replicas` makes the final choice.
        let mut placeholders = Vec::new();
        loop {
            let has_excess = self.assigned_hosts[partition].len() > replica_count;
            let find_better_host = |source: usize| {
                let colocation = self.get_colocation(partition, source, source);
                if colocation == (0, 0) || !self.hosts[source].accepts_replicas {
                    return None;
                }
                self.iter_replacement_hosts(partition, source, colocation, |_| true)
                    .find(|&destination| self.get_colocation(partition, destination, source) < colocation)
            };
            let removable_hosts = self.assigned_hosts[partition]
                .iter()
                .copied()
                .filter(|&host| has_excess || find_better_host(host).is_some());
            let worst_host = removable_hosts.max_by_key(|&host| {
                (self.get_colocation(partition, host, host), Some(host) != current_master, loads.get_load(table, host))
            });
            let Some(source) = worst_host else { break };

            let placeholder = if has_excess { None } else { find_better_host(source) };
            self.assigned_hosts[partition].retain(|&host| host != source);
            self.assigned_hosts[partition].extend(placeholder);
            if let Some(index) = placeholders.iter().position(|&host| host == source) {
                placeholders.swap_remove(index);
            } else {
                loads.remove_partition(table, source, partition);
            }
            placeholders.extend(placeholder);
        }
        self.assigned_hosts[partition].retain(|host| !placeholders.contains(host));
    }

    /// Adds replicas up to `replica_count`, each on the host with the lowest colocation, then the lowest load.
    fn add_missing_replicas(&mut self, partition: usize, loads: &mut HostLoads, queues: &mut ZoneQueues) {
        let IndexedPartition { table, replica_count, .. } = self.partitions[partition];
        while self.assigned_hosts[partition].len() < replica_count {
            let best_per_zone = queues.iter().filter_map(|queue| {
                let iter_unassigned = || {
                    queue.iter().filter(|(.., host)| !self.assigned_hosts[partition].contains(host)).map(
                        |&(load, tie_breaker, host)| {
                            (self.get_colocation(partition, host, host), (load, tie_breaker, host))
                        },
                    )
                };
                iter_unassigned()
                    .find(|((_, same_rack_count), _)| *same_rack_count == 0)
                    .or_else(|| iter_unassigned().min())
            });
            let Some((_, entry @ (.., host))) = best_per_zone.min() else { return };

            self.assigned_hosts[partition].push(host);
            loads.add_partition(table, host, partition);

            let queue = &mut queues[self.hosts[host].zone];
            queue.remove(&entry);
            queue.insert((loads.get_load(table, host).0, compute_tie_breaker(partition, host), host));
        }
    }
}

impl MoveConstraints for ReplicaPlacer<'_> {
    fn find_candidate_hosts(
        &self,
        partition: usize,
        source: usize,
        host_filter: impl Fn(usize) -> bool,
        candidates: &mut Vec<usize>,
    ) {
        let current_colocation = self.get_colocation(partition, source, source);
        candidates.extend(self.iter_replacement_hosts(partition, source, current_colocation, host_filter));
    }

    fn is_original_host(&self, partition: usize, host: usize) -> bool {
        self.partitions[partition].current_hosts.contains(&host)
    }

    fn apply_move(&mut self, partition: usize, source: usize, destination: usize) {
        for host in &mut self.assigned_hosts[partition] {
            if *host == source {
                *host = destination;
            }
        }
    }
}
