//! `CLUSTER`: presents the topology as a Redis Cluster.
//!
//! A Redis Cluster node is either a master or a replica, and clients cache one role per address. A Drystone host has
//! both roles, so it appears as two nodes: a master at its client port, and a replica at its entry port.

use std::fmt::Write;
use std::ops::RangeInclusive;

use bytes::Bytes;
use drystone_protocol::topology::{HostInfo, Route, Topology};
use drystone_protocol::{HostId, slot};

use super::arguments::{build_unknown_subcommand_error, to_keyword};
use super::state::SessionContext;
use drystone_commands::Reply;

/// The number of hexadecimal digits in a Redis Cluster node id.
const NODE_ID_LENGTH: usize = 40;

/// One of the two Redis Cluster nodes that represent a host.
struct ClusterNode<'a> {
    host: &'a HostInfo,
    id: String,
    ip: &'a str,
    port: u16,
    is_master: bool,
}

/// Returns whether `arguments` is `CLUSTER SLOTS`, `CLUSTER SHARDS` or `CLUSTER NODES`.
pub(super) fn is_slot_map_request(arguments: &[Bytes]) -> bool {
    let [command, subcommand] = arguments else { return false };
    to_keyword(command) == "CLUSTER" && matches!(&*to_keyword(subcommand), "SLOTS" | "SHARDS" | "NODES")
}

pub(super) fn handle_cluster(context: &mut SessionContext<'_>, args: &[Bytes]) -> Result<Reply, Reply> {
    let topology = context.topology;
    let local_host_id = &context.services.cluster.get_local_host().id;
    let routes = topology.get_table_by_name(&context.session.table_name).map_or(&[][..], |table| &table.routes);

    let reply = match (&*to_keyword(&args[0]), &args[1..]) {
        ("SLOTS", []) => {
            iter_assigned_ranges(routes).map(|(slots, route)| build_slots_entry(topology, slots, route)).collect()
        }
        ("SHARDS", []) => {
            iter_assigned_ranges(routes).map(|(slots, route)| build_shard_entry(topology, slots, route)).collect()
        }
        ("NODES", []) => {
            // Clients reach the `myself` node at the address to which they connected. On the entry port that is the
            // load balancer, so no node gets the flag.
            let myself_id = (!context.session.is_entry_port).then_some(local_host_id);
            let lines = topology.hosts.iter().map(|host| format_node_line(topology, routes, host, myself_id));
            Reply::from_text(lines.collect::<String>())
        }
        ("INFO", []) => Reply::from_text(format_cluster_info(topology, routes)),
        ("MYID", []) => Reply::from_text(compute_node_id(local_host_id)),
        ("KEYSLOT", [key]) => Reply::Integer(slot::get_key_slot(key).into()),
        _ => return Err(build_unknown_subcommand_error(&args[0])),
    };
    Ok(reply)
}

/// Yields the slot range and route of each partition that has a master.
fn iter_assigned_ranges(routes: &[Route]) -> impl Iterator<Item = (RangeInclusive<u16>, &Route)> {
    let partition_count = routes.len() as u32;
    (0..)
        .zip(routes)
        .filter(|(_, route)| route.master.is_some())
        .map(move |(partition_number, route)| (slot::get_slot_range(partition_number, partition_count), route))
}

/// Yields the master of `route`, then its followers that are not suspected of having failed.
fn iter_nodes<'a>(topology: &'a Topology, route: &'a Route) -> impl Iterator<Item = ClusterNode<'a>> {
    let followers = route.followers.iter().filter(|host_id| !topology.suspects.contains(host_id));
    let hosts = route.master.iter().chain(followers).filter_map(|host_id| topology.get_host(host_id));
    hosts.map(|host| ClusterNode::new(host, route.is_led_by(&host.id)))
}

impl<'a> ClusterNode<'a> {
    fn new(host: &'a HostInfo, is_master: bool) -> Self {
        let (ip, port) = if is_master { host.get_client_endpoint() } else { host.get_entry_endpoint() };
        let id = if is_master {
            compute_node_id(&host.id)
        } else {
            compute_node_id(&HostId::from(format!("{}/replica", host.id)))
        };
        Self { host, id, ip, port, is_master }
    }
}

fn compute_node_id(host_id: &HostId) -> String {
    blake3::hash(host_id.0.as_bytes()).to_hex()[..NODE_ID_LENGTH].to_owned()
}

fn build_slot_bounds(slots: &RangeInclusive<u16>) -> [Reply; 2] {
    [slots.start(), slots.end()].map(|slot| Reply::Integer((*slot).into()))
}

/// Builds one element of the `CLUSTER SLOTS` reply.
fn build_slots_entry(topology: &Topology, slots: RangeInclusive<u16>, route: &Route) -> Reply {
    let nodes = iter_nodes(topology, route).map(|node| {
        Reply::Array(vec![
            Reply::from_text(node.ip),
            Reply::Integer(node.port.into()),
            Reply::from_text(node.id),
            Reply::from_fields([("availability-zone", Reply::from_text(&node.host.zone))]),
        ])
    });
    build_slot_bounds(&slots).into_iter().chain(nodes).collect()
}

/// Builds one element of the `CLUSTER SHARDS` reply.
fn build_shard_entry(topology: &Topology, slots: RangeInclusive<u16>, route: &Route) -> Reply {
    let nodes = iter_nodes(topology, route).map(|node| {
        let role = if node.is_master { "master" } else { "replica" };
        let health = if topology.suspects.contains(&node.host.id) { "fail" } else { "online" };
        Reply::from_fields([
            ("id", Reply::from_text(node.id)),
            ("port", Reply::Integer(node.port.into())),
            ("ip", Reply::from_text(node.ip)),
            ("endpoint", Reply::from_text(node.ip)),
            ("role", Reply::from_text(role)),
            ("replication-offset", Reply::Integer(0)),
            ("health", Reply::from_text(health)),
            ("availability-zone", Reply::from_text(&node.host.zone)),
        ])
    });
    Reply::from_fields([("slots", Reply::Array(build_slot_bounds(&slots).into())), ("nodes", nodes.collect())])
}

/// Formats the `CLUSTER NODES` line of `host`. `myself_id` is the host, if any, that gets the `myself` flag.
fn format_node_line(topology: &Topology, routes: &[Route], host: &HostInfo, myself_id: Option<&HostId>) -> String {
    let iter_master_ranges = || iter_assigned_ranges(routes).filter(|(_, route)| route.is_led_by(&host.id));
    let epoch = iter_master_ranges().map(|(_, route)| route.epoch).max().unwrap_or_default();
    let (flags, link_state) = if myself_id == Some(&host.id) {
        ("myself,master", "connected")
    } else if topology.suspects.contains(&host.id) {
        ("master,fail", "disconnected")
    } else {
        ("master", "connected")
    };

    let node_id = compute_node_id(&host.id);
    let (ip, port) = host.get_client_endpoint();
    let bus_port = host.peer_address.rsplit(':').next().unwrap_or("0");
    let mut line = format!("{node_id} {ip}:{port}@{bus_port} {flags} - 0 0 {epoch} {link_state}");
    for (slots, _) in iter_master_ranges() {
        write!(line, " {}-{}", slots.start(), slots.end()).expect("writing to a String cannot fail");
    }
    line + "\n"
}

fn format_cluster_info(topology: &Topology, routes: &[Route]) -> String {
    let mut assigned_slot_count = 0_usize;
    let mut failed_slot_count = 0_usize;
    for (slots, route) in iter_assigned_ranges(routes) {
        assigned_slot_count += slots.len();
        if route.master.as_ref().is_some_and(|master| topology.suspects.contains(master)) {
            failed_slot_count += slots.len();
        }
    }
    let healthy_slot_count = assigned_slot_count - failed_slot_count;
    let state = if healthy_slot_count == slot::SLOT_COUNT as usize { "ok" } else { "fail" };

    let is_master = |host: &&HostInfo| routes.iter().any(|route| route.is_led_by(&host.id));
    let master_count = topology.hosts.iter().filter(is_master).count();
    let current_epoch = topology.iter_routes().map(|route| route.epoch).max().unwrap_or_default();

    let fields = [
        ("state", state.to_owned()),
        ("slots_assigned", assigned_slot_count.to_string()),
        ("slots_ok", healthy_slot_count.to_string()),
        ("slots_pfail", "0".to_owned()),
        ("slots_fail", failed_slot_count.to_string()),
        ("known_nodes", topology.hosts.len().to_string()),
        ("size", master_count.to_string()),
        ("current_epoch", current_epoch.to_string()),
    ];
    fields.map(|(name, value)| format!("cluster_{name}:{value}\r\n")).concat()
}
