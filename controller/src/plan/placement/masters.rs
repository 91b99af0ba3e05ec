//! Chooses each partition's master among its replicas. Tables, hosts and partitions are indexes.

use super::balance::{HostLoads, MoveConstraints};
use super::{IndexedHost, IndexedPartition, compute_tie_breaker};

struct MasterPlacer<'a> {
    hosts: &'a [IndexedHost],
    partitions: &'a [IndexedPartition],
    /// The hosts of each partition's replicas.
    replica_hosts: &'a [Vec<usize>],
    /// The master assigned so far, by partition.
    masters: Vec<Option<usize>>,
}

/// Returns the master of each partition. Keeps the current masters where possible, and balances them as far as
/// `replica_hosts` allows.
pub(super) fn place_masters(
    hosts: &[IndexedHost],
    partitions: &[IndexedPartition],
    replica_hosts: &[Vec<usize>],
    table_count: usize,
) -> Vec<Option<usize>> {
    let mut placer = MasterPlacer { hosts, partitions, replica_hosts, masters: vec![None; partitions.len()] };
    let mut loads = HostLoads::new(table_count, hosts.len());

    // The first pass keeps current masters. The second assigns the least loaded host to each remaining partition.
    for is_first_pass in [true, false] {
        for (index, partition) in partitions.iter().enumerate() {
            if placer.masters[index].is_some() {
                continue;
            }
            let best_host = placer
                .iter_eligible_hosts(index)
                .filter(|&host| !is_first_pass || Some(host) == partition.current_master)
                .min_by_key(|&host| (loads.get_load(partition.table, host), compute_tie_breaker(index, host)));
            if let Some(host) = best_host {
                placer.masters[index] = Some(host);
                loads.add_partition(partition.table, host, index);
            }
        }
    }

    let eligible_hosts: Vec<usize> = (0..hosts.len()).filter(|&host| hosts[host].can_lead).collect();
    loads.balance_hosts(&eligible_hosts, &mut placer);
    placer.masters
}

impl MasterPlacer<'_> {
    fn iter_eligible_hosts(&self, partition: usize) -> impl Iterator<Item = usize> {
        self.replica_hosts[partition].iter().copied().filter(|&host| self.hosts[host].can_lead)
    }
}

impl MoveConstraints for MasterPlacer<'_> {
    fn find_candidate_hosts(
        &self,
        partition: usize,
        source: usize,
        host_filter: impl Fn(usize) -> bool,
        candidates: &mut Vec<usize>,
    ) {
        candidates.extend(self.iter_eligible_hosts(partition).filter(|&host| host != source && host_filter(host)));
    }

    fn is_original_host(&self, partition: usize, host: usize) -> bool {
        self.partitions[partition].current_master == Some(host)
    }

    fn apply_move(&mut self, partition: usize, _source: usize, destination: usize) {
        self.masters[partition] = Some(destination);
    }
}
