//! Balances replicas, or masters, over hosts with the cheapest chains of moves.
//!
//! An overloaded host may be able to pass load to an underloaded one only through other hosts, and a partition that
//! has already moved can move again at no extra cost. That makes this a minimum-cost flow problem, which is solved
//! one shortest path at a time. Tables, hosts and partitions are indexes.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// The partitions assigned to each host.
pub(super) struct HostLoads {
    /// Indexed by table, then by host.
    partitions: Vec<Vec<Vec<usize>>>,
    /// The number of partitions over all tables, by host.
    total_counts: Vec<usize>,
}

/// Defines which moves are allowed and what they cost, for replicas or for masters.
pub(super) trait MoveConstraints {
    /// Appends to `candidates` the hosts that could take `partition` from `source`. Hosts that fail `host_filter` need
    /// not be checked.
    fn find_candidate_hosts(
        &self,
        partition: usize,
        source: usize,
        host_filter: impl Fn(usize) -> bool,
        candidates: &mut Vec<usize>,
    );
    /// Whether `host` had `partition` before this placement, so that assigning it there costs no move.
    fn is_original_host(&self, partition: usize, host: usize) -> bool;
    fn apply_move(&mut self, partition: usize, source: usize, destination: usize);
}

struct PartitionMove {
    table: usize,
    partition: usize,
    source: usize,
    destination: usize,
}

/// The end of a chain of moves that leaves `host` with one extra partition to keep or pass on.
#[derive(Clone, Copy)]
struct SearchNode {
    host: usize,
    /// The table from which `host` may pass on a partition, or `None` for any table.
    table: Option<usize>,
    /// The net number of moves that the chain adds.
    cost: i32,
    /// The index of the previous node of the chain.
    parent: Option<usize>,
    /// The partition that moves from the parent's host to `host`.
    moved_partition: Option<usize>,
    /// The number of partitions of `table` on the host at which the chain entered `table`.
    entry_count: usize,
}

impl HostLoads {
    pub fn new(table_count: usize, host_count: usize) -> Self {
        Self { partitions: vec![vec![Vec::new(); host_count]; table_count], total_counts: vec![0; host_count] }
    }

    /// Returns the number of partitions on `host`, as (in `table`, in all tables).
    pub fn get_load(&self, table: usize, host: usize) -> (usize, usize) {
        (self.partitions[table][host].len(), self.total_counts[host])
    }

    pub fn add_partition(&mut self, table: usize, host: usize, partition: usize) {
        self.partitions[table][host].push(partition);
        self.total_counts[host] += 1;
    }

    pub fn remove_partition(&mut self, table: usize, host: usize, partition: usize) {
        self.partitions[table][host].retain(|&other_partition| other_partition != partition);
        self.total_counts[host] -= 1;
    }

    /// Balances `hosts` in each table and then in total, and repeats until a whole round moves nothing.
    pub fn balance_hosts(&mut self, hosts: &[usize], constraints: &mut impl MoveConstraints) {
        loop {
            let mut has_moved = false;
            for scope in (0..self.partitions.len()).map(Some).chain([None]) {
                has_moved |= self.balance_scope(scope, hosts, constraints);
            }
            if !has_moved {
                return;
            }
        }
    }

    /// Balances `hosts` in the table `scope`, or in total if it is `None`, without making any table less balanced.
    /// Returns whether any partition moved.
    fn balance_scope(&mut self, scope: Option<usize>, hosts: &[usize], constraints: &mut impl MoveConstraints) -> bool {
        let mut hosts = hosts.to_vec();
        let mut has_moved = false;
        loop {
            let iter_counts = || hosts.iter().map(|&host| self.count_partitions(scope, host));
            let Some(min_count) = iter_counts().min() else { return has_moved };
            let Some(max_count) = iter_counts().max() else { return has_moved };
            if max_count < min_count + 2 {
                return has_moved;
            }

            let Some(chain) = self.find_cheapest_chain(scope, &hosts, (min_count, max_count), constraints) else {
                // The most loaded hosts cannot be unloaded, so balance the others without them.
                hosts.retain(|&host| self.count_partitions(scope, host) < max_count);
                continue;
            };
            for PartitionMove { table, partition, source, destination } in chain {
                self.remove_partition(table, source, partition);
                self.add_partition(table, destination, partition);
                constraints.apply_move(partition, source, destination);
            }
            has_moved = true;
        }
    }

    fn count_partitions(&self, scope: Option<usize>, host: usize) -> usize {
        scope.map_or(self.total_counts[host], |table| self.partitions[table][host].len())
    }

    /// Finds the cheapest chain of moves from any host with `max_count` partitions to the least loaded reachable host.
    fn find_cheapest_chain(
        &self,
        scope: Option<usize>,
        hosts: &[usize],
        (min_count, max_count): (usize, usize),
        constraints: &impl MoveConstraints,
    ) -> Option<Vec<PartitionMove>> {
        let table_count = self.partitions.len();
        let host_count = self.total_counts.len();
        let mut search = PathSearch {
            nodes: Vec::new(),
            queue: BinaryHeap::new(),
            best_costs: vec![i32::MIN; (table_count + 1) * host_count],
            host_count,
        };
        for table in (0..table_count).map(Some).chain([None]).filter(|table| scope.is_none() || *table == scope) {
            for &host in hosts {
                *search.get_cost_mut(table, host) = i32::MAX;
            }
        }
        for &host in hosts.iter().filter(|&&host| self.count_partitions(scope, host) == max_count) {
            search.try_push(SearchNode {
                host,
                table: scope,
                cost: 0,
                parent: None,
                moved_partition: None,
                entry_count: max_count,
            });
        }

        // A host with a table's minimum count cannot give up a partition of it without making it less balanced.
        let get_min_count =
            |table: usize| hosts.iter().map(|&host| self.partitions[table][host].len()).min().unwrap_or(0);
        let min_count_by_table: Vec<usize> = (0..table_count).map(get_min_count).collect();
        let get_rank =
            |node: &SearchNode| (self.count_partitions(scope, node.host), node.cost, self.total_counts[node.host]);

        let mut best_end_index: Option<usize> = None;
        let mut ranked_node_count = 0;
        let mut candidates = Vec::new();
        while let Some(Reverse((cost, node_index))) = search.queue.pop() {
            let node = search.nodes[node_index];
            if let Some(end_index) = best_end_index {
                let (end_count, end_cost, _) = get_rank(&search.nodes[end_index]);
                if end_count == min_count && (end_cost <= 0 || end_cost < cost) {
                    break;
                }
            }
            if cost > *search.get_cost_mut(node.table, node.host) {
                // A cheaper chain to the same host and table was found after this node was queued.
                continue;
            }

            let child = SearchNode { parent: Some(node_index), moved_partition: None, ..node };
            match node.table {
                None => {
                    for (table, &table_min_count) in min_count_by_table.iter().enumerate() {
                        let entry_count = self.partitions[table][node.host].len();
                        if entry_count > table_min_count {
                            search.try_push(SearchNode { table: Some(table), entry_count, ..child });
                        }
                    }
                }
                Some(table) => {
                    // The chain may leave `table` only at a host with fewer of its partitions than where it entered.
                    if scope.is_none() && self.partitions[table][node.host].len() < node.entry_count {
                        search.try_push(SearchNode { table: None, ..child });
                    }
                    for &partition in &self.partitions[table][node.host] {
                        // Leaving an original host adds a move, and returning to one cancels a move.
                        let cost_after_leaving = cost + i32::from(constraints.is_original_host(partition, node.host));
                        let get_arrival_cost =
                            |host: usize| cost_after_leaving - i32::from(constraints.is_original_host(partition, host));
                        let best_costs = search.get_table_costs(node.table);
                        constraints.find_candidate_hosts(
                            partition,
                            node.host,
                            |host| best_costs[host] >= cost_after_leaving && get_arrival_cost(host) < best_costs[host],
                            &mut candidates,
                        );
                        for host in candidates.drain(..) {
                            search.try_push(SearchNode {
                                host,
                                cost: get_arrival_cost(host),
                                moved_partition: Some(partition),
                                ..child
                            });
                        }
                    }
                }
            }

            // A chain improves the balance only if it ends at a host with at most `max_count - 2` partitions.
            let new_end_indexes = (ranked_node_count..search.nodes.len())
                .filter(|&index| search.nodes[index].table == scope)
                .filter(|&index| self.count_partitions(scope, search.nodes[index].host) + 1 < max_count);
            best_end_index =
                best_end_index.into_iter().chain(new_end_indexes).min_by_key(|&index| get_rank(&search.nodes[index]));
            ranked_node_count = search.nodes.len();
        }

        let end_index = best_end_index?;
        let to_move = |node: SearchNode| {
            Some(PartitionMove {
                table: node.table?,
                partition: node.moved_partition?,
                source: search.nodes[node.parent?].host,
                destination: node.host,
            })
        };
        Some(search.iter_path(Some(end_index)).filter_map(to_move).collect())
    }
}

/// The state of one shortest-path search over (table, host) pairs.
struct PathSearch {
    nodes: Vec<SearchNode>,
    /// The nodes to expand, as (cost, index in `nodes`), cheapest first.
    queue: BinaryHeap<Reverse<(i32, usize)>>,
    /// The lowest cost so far of each pair: one row of `host_count` entries for `None`, then one for each table. It is
    /// `i32::MIN` for pairs that are excluded from the search.
    best_costs: Vec<i32>,
    host_count: usize,
}

impl PathSearch {
    fn get_row_offset(&self, table: Option<usize>) -> usize {
        table.map_or(0, |table| table + 1) * self.host_count
    }

    fn get_table_costs(&self, table: Option<usize>) -> &[i32] {
        &self.best_costs[self.get_row_offset(table)..][..self.host_count]
    }

    fn get_cost_mut(&mut self, table: Option<usize>, host: usize) -> &mut i32 {
        let index = self.get_row_offset(table) + host;
        &mut self.best_costs[index]
    }

    /// Iterates over a chain backwards, from the node at `end_index` to its start.
    fn iter_path(&self, end_index: Option<usize>) -> impl Iterator<Item = SearchNode> {
        let end_node = end_index.map(|index| self.nodes[index]);
        std::iter::successors(end_node, |node| node.parent.map(|index| self.nodes[index]))
    }

    /// Queues `node` if it is the cheapest chain to its host and table so far.
    ///
    /// A chain must not visit a pair twice. It must not move a partition twice either, because each move was checked
    /// against the constraints without the others.
    fn try_push(&mut self, node: SearchNode) {
        let conflicts_with = |ancestor: SearchNode| {
            (ancestor.host == node.host && ancestor.table == node.table)
                || (node.moved_partition.is_some() && ancestor.moved_partition == node.moved_partition)
        };
        if node.cost < *self.get_cost_mut(node.table, node.host) && !self.iter_path(node.parent).any(conflicts_with) {
            *self.get_cost_mut(node.table, node.host) = node.cost;
            self.queue.push(Reverse((node.cost, self.nodes.len())));
            self.nodes.push(node);
        }
    }
}
