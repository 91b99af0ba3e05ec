//! This host's cached cluster membership and topology. Only the controller client writes it.

use std::collections::BTreeMap;
use std::sync::Arc;

use drystone_protocol::topology::{HostInfo, Topology};
use drystone_protocol::{ClusterId, PartitionId, Table, Time};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::stores::Membership;

pub struct ClusterView {
    local_host: HostInfo,
    /// A copy of what `host.json` holds, so it is known before any controller has been reached.
    membership: Mutex<Membership>,
    topology: watch::Sender<Arc<Topology>>,
    /// The last time at which the topology named this host as each partition's master.
    last_led_times: Mutex<BTreeMap<PartitionId, Time>>,
}

impl ClusterView {
    pub fn new(local_host: HostInfo, membership: Membership) -> Self {
        Self {
            local_host,
            membership: Mutex::new(membership),
            topology: watch::Sender::default(),
            last_led_times: Mutex::default(),
        }
    }

    pub fn get_local_host(&self) -> &HostInfo {
        &self.local_host
    }

    /// Returns `None` until this host has joined a cluster.
    pub fn get_cluster_id(&self) -> Option<ClusterId> {
        self.membership.lock().cluster.as_ref().map(|cluster| cluster.id)
    }

    pub fn get_membership(&self) -> Membership {
        self.membership.lock().clone()
    }

    /// Calls `save` first if `membership` differs from the current one.
    pub fn update_membership(
        &self,
        membership: Membership,
        save: impl FnOnce(&Membership) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        if *self.membership.lock() != membership {
            save(&membership)?;
            *self.membership.lock() = membership;
        }
        Ok(())
    }

    pub fn get_topology(&self) -> Arc<Topology> {
        self.topology.borrow().clone()
    }

    pub fn subscribe_to_topology(&self) -> watch::Receiver<Arc<Topology>> {
        self.topology.subscribe()
    }

    /// Call this before any event loop can see `next_topology`, so that a scan never misses a partition that has just moved.
    pub fn record_led_partitions(&self, next_topology: &Topology, now: Time) {
        let topology = self.get_topology();
        let mut last_led_times = self.last_led_times.lock();
        for partition in topology.cluster.tables.iter().flat_map(Table::iter_partition_ids) {
            if topology.get_route(partition).is_some_and(|route| route.is_led_by(&self.local_host.id)) {
                last_led_times.insert(partition, now);
            }
        }
        last_led_times.retain(|partition, _| next_topology.get_route(*partition).is_some());
    }

    pub fn set_topology(&self, topology: Arc<Topology>) {
        self.topology.send_replace(topology);
    }

    /// The numbers of the table's partitions for which this host was last the master at a time that `is_recent` accepts.
    pub fn find_recently_led_partitions(&self, table_id: u32, is_recent: impl Fn(Time) -> bool) -> Vec<u32> {
        let last_led_times = self.last_led_times.lock();
        let matches =
            last_led_times.iter().filter(|(partition, time)| partition.table == table_id && is_recent(**time));
        matches.map(|(partition, _)| partition.number).collect()
    }
}
