//! Decides whether to hold or redirect a client request that this host cannot currently serve.

use std::time::Duration;

use drystone_protocol::topology::{HostInfo, Topology};
use drystone_protocol::{HostId, PartitionId};

use crate::{Leases, Replica};

/// How long a request is held before it is rejected. This covers a master failover plus a controller failover.
pub const REQUEST_HOLD_TIMEOUT: Duration = Duration::from_secs(10);

/// Whether the controller or the local heartbeats indicate that `host` is down. Clients are not sent to such a host.
pub fn is_suspect(host: &HostId, topology: &Topology, leases: &Leases) -> bool {
    topology.suspects.contains(host) || leases.is_unresponsive(host)
}

/// Finds another voter of `partition` in the zone of `local_host`, to serve a follower read.
pub fn find_same_zone_replica<'a>(
    local_host: &HostInfo,
    partition: PartitionId,
    topology: &'a Topology,
    leases: &Leases,
) -> Option<&'a HostInfo> {
    let route = topology.get_route(partition)?;
    let mut voters = route.iter_voters().filter_map(|host| topology.get_host(host));
    voters.find(|host| {
        host.zone == local_host.zone && host.id != local_host.id && !is_suspect(&host.id, topology, leases)
    })
}

/// Finds the master to which an unexecuted request should be sent. `None` means hold the request and retry later.
pub fn find_redirect_target<'a>(
    local_host: &HostId,
    partition: PartitionId,
    replica: Option<&Replica>,
    topology: &'a Topology,
    leases: &Leases,
) -> Option<&'a HostInfo> {
    let route = topology.get_route(partition)?;
    let master = route.master.as_ref()?;

    // During a takeover, the old master already redirects clients to this host. Redirecting them back would loop.
    let is_taking_over =
        replica.is_some_and(|replica| replica.is_leading() && replica.get_promised_epoch() >= route.epoch);
    if master == local_host || is_taking_over || is_suspect(master, topology, leases) {
        return None;
    }
    topology.get_host(master)
}
