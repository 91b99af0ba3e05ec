//! Drains, replaces and reserves hosts. Each function changes `operator_settings`, and returns the operator's message.

use std::time::Duration;

use drystone_protocol::HostId;
use drystone_protocol::admin::{ErrorCode, OperationError};

use super::host_stops::{check_can_stop, reserve_host};
use crate::observe::ClusterView;
use crate::state::OperatorSettings;

const MAX_RESERVATION_DURATION: Duration = Duration::from_hours(24);

pub(super) fn drain_host(
    view: &ClusterView,
    operator_settings: &mut OperatorSettings,
    host: &HostId,
) -> Result<String, OperationError> {
    check_host_exists(view, host)?;
    operator_settings.drained_hosts.insert(host.clone());
    Ok(format!("draining host {host}"))
}

pub(super) fn undrain_host(
    view: &ClusterView,
    operator_settings: &mut OperatorSettings,
    host: &HostId,
) -> Result<String, OperationError> {
    check_host_exists(view, host)?;
    operator_settings.drained_hosts.remove(host);
    operator_settings.reservations.remove(host);
    Ok(format!("undrained host {host}"))
}

/// Only reserves the host. The server terminates its instance once the reservation is stored.
pub(super) fn replace_host(
    view: &ClusterView,
    operator_settings: &mut OperatorSettings,
    host: &HostId,
    unix_millis: u64,
) -> Result<String, OperationError> {
    if !view.get_group().is_some_and(|group| group.instances.contains_key(host)) {
        return Err(ErrorCode::NotFound.with_message(format!("{host} is not in a group")));
    }
    if view.host_states.is_in_maintenance {
        let message = format!("cannot replace {host}: no instance is terminated in maintenance mode");
        return Err(ErrorCode::Conflict.with_message(message));
    }
    // The host is drained before it terminates, so even a table with one replica is safe.
    check_can_stop(view, &[host.clone()].into(), operator_settings, true)?;
    reserve_host(view, host, view.settings.launch_timeout, unix_millis, operator_settings);
    Ok(format!("draining and replacing host {host}"))
}

pub(super) fn reserve_host_stop(
    view: &ClusterView,
    operator_settings: &mut OperatorSettings,
    host: &HostId,
    duration: Duration,
    unix_millis: u64,
) -> Result<String, OperationError> {
    let duration = duration.min(MAX_RESERVATION_DURATION);
    check_host_exists(view, host)?;
    check_can_stop(view, &[host.clone()].into(), operator_settings, false)?;
    reserve_host(view, host, duration, unix_millis, operator_settings);
    Ok(format!(
        "{host} can stop, and counts as stopped until it restarts, or for {}",
        humantime::format_duration(duration)
    ))
}

/// Removes the entries of deleted hosts, and the reservations that have expired or whose agent has restarted.
pub(super) fn remove_stale_entries(view: &ClusterView, operator_settings: &mut OperatorSettings, unix_millis: u64) {
    operator_settings.drained_hosts.retain(|host| view.state.hosts.contains_key(host));
    let get_run_id = |host: &HostId| view.observed.agents.get(host).map(|agent| agent.registration.run_id);
    operator_settings.reservations.retain(|host, reservation| {
        unix_millis < reservation.expires_at
            && view.state.hosts.contains_key(host)
            && get_run_id(host).is_none_or(|run_id| run_id == reservation.run_id)
    });
}

fn check_host_exists(view: &ClusterView, host: &HostId) -> Result<(), OperationError> {
    if !view.state.hosts.contains_key(host) {
        return Err(ErrorCode::NotFound.with_message(format!("there is no host {host}: `drystone status` lists them")));
    }
    Ok(())
}
