//! Renders the shard map in Rocksplicator's format, whose parser accepts only tables, hosts and `num_shards` as keys.

use std::collections::{BTreeMap, BTreeSet};

use drystone_protocol::topology::{HostInfo, Topology};
use drystone_protocol::{HostId, Table, TableKind, TableState};
use serde_json::{Map, Value};

/// Renders every serving table. `paused_hosts` and suspected hosts are listed only for partitions that they lead.
pub(crate) fn render_shard_map(topology: &Topology, paused_hosts: &BTreeSet<HostId>) -> Value {
    let excluded_followers: BTreeSet<&HostId> = paused_hosts.iter().chain(&topology.suspects).collect();

    let mut shard_map = Map::new();
    for table in &topology.cluster.tables {
        if table.state() == TableState::Serving {
            shard_map.insert(table.name.clone(), render_table(topology, table, &excluded_followers));
        }
    }
    Value::Object(shard_map)
}

fn render_table(topology: &Topology, table: &Table, excluded_followers: &BTreeSet<&HostId>) -> Value {
    let has_roles = table.kind() != TableKind::Batch;
    let master_suffix = if has_roles { ":M" } else { "" };
    let follower_suffix = if has_roles { ":S" } else { "" };

    let mut shards_by_host: BTreeMap<&HostId, Vec<String>> = BTreeMap::new();
    let routes = topology.get_table(table.id).into_iter().flat_map(|table_routes| &table_routes.routes);
    for (partition_number, route) in routes.enumerate() {
        if let Some(master) = &route.master {
            shards_by_host.entry(master).or_default().push(format!("{partition_number:05}{master_suffix}"));
        }
        for follower in route.followers.iter().filter(|host| !excluded_followers.contains(host)) {
            shards_by_host.entry(follower).or_default().push(format!("{partition_number:05}{follower_suffix}"));
        }
    }

    let mut entries = Map::new();
    for (host_id, shards) in shards_by_host {
        if let Some(host) = topology.get_host(host_id) {
            entries.insert(format_host_key(host), shards.into());
        }
    }
    entries.insert("num_shards".to_owned(), table.partition_count.into());
    Value::Object(entries)
}

fn format_host_key(host: &HostInfo) -> String {
    format!("{}:{}_{}", host.address, host.zone, host.rack.as_ref().unwrap_or(&host.zone))
}
