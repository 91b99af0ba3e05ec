//! The assignment of partitions to hosts. Agents route requests by it, but a master needs a lease to serve them.

use prost::Message;
use serde::{Deserialize, Serialize};

use crate::{Cluster, Epoch, HostId, PartitionId};

#[derive(Clone, PartialEq, Message)]
pub struct Topology {
    #[prost(message, required, tag = 1)]
    pub cluster: Cluster,
    /// Sorted by id.
    #[prost(message, repeated, tag = 2)]
    pub hosts: Vec<HostInfo>,
    /// Hosts that are unreachable from both the controller and their peers.
    #[prost(message, repeated, tag = 3)]
    pub suspects: Vec<HostId>,
    #[prost(message, repeated, tag = 4)]
    pub tables: Vec<TableRoutes>,
    /// Each host's rate limit for bucket uploads and downloads, in bytes per second.
    #[prost(uint64, tag = 5)]
    pub transfer_rate: u64,
    /// Whether every partition has all its replicas and none was recovered by force. If so, agents may delete
    /// quarantined files.
    #[prost(bool, tag = 6)]
    pub fully_replicated: bool,
    /// How long a backup is retained after a newer one has been taken.
    #[prost(uint64, tag = 7)]
    pub retention_millis: u64,
}

#[derive(Clone, PartialEq, Eq, Message, Serialize, Deserialize)]
pub struct HostInfo {
    #[prost(message, required, tag = 1)]
    pub id: HostId,
    #[prost(string, tag = 2)]
    pub zone: String,
    /// The EC2 placement group partition.
    #[prost(string, optional, tag = 3)]
    pub rack: Option<String>,
    /// The address for Redis Cluster clients.
    #[prost(string, tag = 4)]
    pub address: String,
    #[prost(string, tag = 5)]
    pub peer_address: String,
    /// The entry port's address, to which a load balancer sends clients that are not cluster-aware.
    #[prost(string, tag = 6)]
    pub entry_address: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct TableRoutes {
    #[prost(uint32, tag = 1)]
    pub id: u32,
    /// Indexed by partition number.
    #[prost(message, repeated, tag = 2)]
    pub routes: Vec<Route>,
}

/// The hosts of one partition's replicas.
#[derive(Clone, PartialEq, Message)]
pub struct Route {
    #[prost(message, required, tag = 1)]
    pub epoch: Epoch,
    /// In a batch table, which has no master, this is the preferred replica for clients.
    #[prost(message, optional, tag = 2)]
    pub master: Option<HostId>,
    /// The voters other than the master.
    #[prost(message, repeated, tag = 3)]
    pub followers: Vec<HostId>,
    /// Hosts that are assigned a replica and are not yet voters.
    #[prost(message, repeated, tag = 4)]
    pub learners: Vec<HostId>,
}

/// The difference between two consecutive topologies. A large cluster's topology is too big to resend on every change.
#[derive(Clone, PartialEq, Message)]
pub struct TopologyDelta {
    /// Hosts that were added or changed.
    #[prost(message, repeated, tag = 1)]
    pub hosts: Vec<HostInfo>,
    #[prost(message, repeated, tag = 2)]
    pub removed_hosts: Vec<HostId>,
    /// The complete new list.
    #[prost(message, repeated, tag = 3)]
    pub suspects: Vec<HostId>,
    #[prost(message, repeated, tag = 4)]
    pub routes: Vec<RouteUpdate>,
    #[prost(bool, tag = 5)]
    pub fully_replicated: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct RouteUpdate {
    #[prost(message, required, tag = 1)]
    pub partition: PartitionId,
    #[prost(message, required, tag = 2)]
    pub route: Route,
}

impl HostInfo {
    /// Returns the host and port of `address`, as Redis replies format them: an IPv6 address has no brackets.
    pub fn get_client_endpoint(&self) -> (&str, u16) {
        split_host_port(&self.address)
    }

    /// Returns the host and port of `entry_address`.
    pub fn get_entry_endpoint(&self) -> (&str, u16) {
        split_host_port(&self.entry_address)
    }
}

/// Splits `HOST:PORT`, and strips the brackets from an IPv6 address. An invalid port becomes 0.
pub fn split_host_port(address: &str) -> (&str, u16) {
    let (host, port) = address.rsplit_once(':').unwrap_or_default();
    (host.trim_matches(['[', ']']), port.parse().unwrap_or(0))
}

impl Route {
    pub fn is_led_by(&self, host: &HostId) -> bool {
        self.master.as_ref() == Some(host)
    }

    /// Yields the master, then the followers.
    pub fn iter_voters(&self) -> impl Iterator<Item = &HostId> {
        self.master.iter().chain(&self.followers)
    }

    fn iter_hosts(&self) -> impl Iterator<Item = &HostId> {
        self.iter_voters().chain(&self.learners)
    }
}

impl Topology {
    pub fn get_host(&self, id: &HostId) -> Option<&HostInfo> {
        let index = self.hosts.binary_search_by(|host| host.id.cmp(id)).ok()?;
        Some(&self.hosts[index])
    }

    /// Returns the routes of the serving version of the table `name`.
    pub fn get_table_by_name(&self, name: &str) -> Option<&TableRoutes> {
        self.get_table(self.cluster.get_table_by_name(name)?.id)
    }

    pub fn get_table(&self, id: u32) -> Option<&TableRoutes> {
        self.tables.iter().find(|table| table.id == id)
    }

    pub fn get_route(&self, partition: PartitionId) -> Option<&Route> {
        self.get_table(partition.table)?.routes.get(partition.number as usize)
    }

    /// Whether the revision or any partition's epoch is lower than in `other`. These values never decrease, unless the
    /// controller's state store has been rolled back.
    pub fn is_behind(&self, other: &Self) -> bool {
        let has_older_epoch = |table: &TableRoutes| {
            let Some(other_table) = other.get_table(table.id) else { return false };
            table.routes.iter().zip(&other_table.routes).any(|(route, other_route)| route.epoch < other_route.epoch)
        };
        self.cluster.revision < other.cluster.revision || self.tables.iter().any(has_older_epoch)
    }

    /// Returns the delta from `self` to `next`. Returns `None` if the cluster record or a setting differs, in which
    /// case `next` must be sent in full.
    pub fn compute_delta(&self, next: &Self) -> Option<TopologyDelta> {
        if self.cluster != next.cluster
            || self.transfer_rate != next.transfer_rate
            || self.retention_millis != next.retention_millis
        {
            return None;
        }

        let mut routes = Vec::new();
        for (old_table, new_table) in self.tables.iter().zip(&next.tables) {
            for (number, (old_route, new_route)) in (0..).zip(old_table.routes.iter().zip(&new_table.routes)) {
                if old_route != new_route {
                    let partition = PartitionId { table: new_table.id, number };
                    routes.push(RouteUpdate { partition, route: new_route.clone() });
                }
            }
        }

        let changed_hosts = next.hosts.iter().filter(|host| self.get_host(&host.id) != Some(host));
        let removed_hosts = self.hosts.iter().map(|host| &host.id).filter(|id| next.get_host(id).is_none());
        Some(TopologyDelta {
            hosts: changed_hosts.cloned().collect(),
            removed_hosts: removed_hosts.cloned().collect(),
            suspects: next.suspects.clone(),
            routes,
            fully_replicated: next.fully_replicated,
        })
    }

    pub fn apply_delta(&mut self, delta: TopologyDelta) {
        let TopologyDelta { hosts, removed_hosts, suspects, routes, fully_replicated } = delta;
        self.suspects = suspects;
        self.fully_replicated = fully_replicated;

        self.hosts.retain(|host| !removed_hosts.contains(&host.id));
        for host in hosts {
            match self.hosts.binary_search_by(|existing_host| existing_host.id.cmp(&host.id)) {
                Ok(index) => self.hosts[index] = host,
                Err(index) => self.hosts.insert(index, host),
            }
        }

        for RouteUpdate { partition, route } in routes {
            if let Some(table) = self.tables.iter_mut().find(|table| table.id == partition.table)
                && let Some(existing_route) = table.routes.get_mut(partition.number as usize)
            {
                *existing_route = route;
            }
        }
    }

    pub fn iter_routes(&self) -> impl Iterator<Item = &Route> {
        self.tables.iter().flat_map(|table| &table.routes)
    }

    /// Yields the hosts that share a partition with `host`, once for each shared partition.
    pub fn iter_peers<'a>(&'a self, host: &'a HostId) -> impl Iterator<Item = &'a HostId> {
        let shared_routes = self.iter_routes().filter(move |route| route.iter_hosts().any(|member| member == host));
        shared_routes.flat_map(Route::iter_hosts).filter(move |peer| *peer != host)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn generate_host_id() -> impl Strategy<Value = HostId> {
        "[a-f]".prop_map(HostId::from)
    }

    fn generate_route() -> impl Strategy<Value = Route> {
        let master = prop::option::of(generate_host_id());
        let followers = prop::collection::vec(generate_host_id(), 0..2);
        (0..3u64, master, followers).prop_map(|(epoch, master, followers)| Route {
            epoch: Epoch(epoch),
            master,
            followers,
            learners: Vec::new(),
        })
    }

    fn generate_topology() -> impl Strategy<Value = Topology> {
        let hosts = prop::collection::btree_map(generate_host_id(), "[xy]", 0..6);
        let suspects = prop::collection::vec(generate_host_id(), 0..3);
        let routes = prop::collection::vec(generate_route(), 5);
        (hosts, suspects, routes, any::<bool>()).prop_map(|(hosts, suspects, routes, fully_replicated)| Topology {
            hosts: hosts.into_iter().map(|(id, address)| HostInfo { id, address, ..HostInfo::default() }).collect(),
            suspects,
            tables: vec![TableRoutes { id: 7, routes }],
            fully_replicated,
            ..Topology::default()
        })
    }

    proptest! {
        #[test]
        fn applying_delta_yields_next_topology(mut topology in generate_topology(), next in generate_topology()) {
            let encoded_delta = topology.compute_delta(&next).unwrap().encode_to_vec();
            topology.apply_delta(TopologyDelta::decode(&encoded_delta[..]).unwrap());
            prop_assert_eq!(&topology, &next);
            prop_assert_eq!(topology.compute_delta(&Topology { transfer_rate: 1, ..next }), None);
        }
    }
}
