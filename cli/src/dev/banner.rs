//! The banner and the warnings that `dev` prints once the cluster is ready.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::Result;
use drystone_local_cloud::group::Group;
use drystone_protocol::admin::Status;
use serde_json::json;

use super::{DevArgs, GROUP_NAME};
use crate::output;

/// Warns about each flag that applies only to a new cluster and differs from the resumed cluster's value.
pub(super) fn warn_about_ignored_flags(args: &DevArgs, group: &Group, status: &Status) {
    let table = &status.tables[0];
    warn_if_ignored("--hosts", args.hosts.map(usize::from), group.desired_capacity);
    warn_if_ignored("--zones", args.zones.map(usize::from), group.zones.len());
    warn_if_ignored("--partitions", args.partitions.map(|count| count as usize), table.partitions.len());
    warn_if_ignored("--durability", args.durability, table.durability);
}

fn warn_if_ignored<T: PartialEq + std::fmt::Display>(flag: &str, requested_value: Option<T>, actual_value: T) {
    if requested_value.is_some_and(|value| value != actual_value) {
        tracing::warn!("{flag} applies only to a new cluster: the cluster in this directory has {actual_value}");
    }
}

pub(super) fn print_banner(
    directory: &Path,
    [redis_address, admin_address, cloud_address]: [SocketAddr; 3],
    status: &Status,
    has_keys: bool,
) -> Result<()> {
    let scheme = if has_keys { "https" } else { "http" };
    if output::is_json_mode() {
        // The document is one line, so that a reader can parse it while `dev` keeps running.
        return output::print_raw(json!({
            "redis": redis_address,
            "admin": format!("{scheme}://{admin_address}"),
            "cloud": format!("http://{cloud_address}"),
        }));
    }

    let table = &status.tables[0];
    let redis_port = redis_address.port();
    let password_flag = if has_keys { " -a \"$(drystone secrets password default)\"" } else { "" };
    let program = std::env::args().next().unwrap_or_else(|| "drystone".to_owned());
    let cli_prefix = if admin_address.port() == 7380 { program } else { format!("{program} --admin {admin_address}") };
    let agent_pid = status.iter_live_hosts().find_map(|host| host.pid).unwrap_or_default();
    let host_count = status.hosts.len();
    let scaled_host_count = (host_count * 2).min(32);

    output::print_raw(format!(
        "
Drystone is ready: {host_count} hosts, {} partitions, {} replicas of each, {} writes.

  Redis         redis://{redis_address}
  Dashboard     {scheme}://{admin_address}
  Auto Scaling  http://{cloud_address}  (group {GROUP_NAME})
  Directory     {}

Try these in another terminal:

  redis-cli -c -p {redis_port}{password_flag} set greeting hello
  {cli_prefix} status
  kill -9 {agent_pid}    # a host dies: its masters move, and the group replaces it
  {cli_prefix} scale {scaled_host_count}
  {cli_prefix} wait
  {cli_prefix} verify

Ctrl-C stops the cluster. Starting it again resumes it, with its data.

",
        table.partitions.len(),
        table.replicas,
        table.durability,
        directory.display(),
    ))
}
