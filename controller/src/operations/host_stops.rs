//! Checks whether hosts can stop safely, and reserves them so that later checks count them as stopped.

use std::collections::BTreeSet;
use std::time::Duration;

use drystone_protocol::admin::{ErrorCode, OperationError};
use drystone_protocol::{HostId, PartitionId, Table, TableKind};

use crate::observe::ClusterView;
use crate::observe::LifecycleState;
use crate::state::{OperatorSettings, PartitionRecord, Reservation};

/// Counts `host` as stopped for `duration`, or until its agent restarts.
pub(super) fn reserve_host(
    view: &ClusterView,
    host: &HostId,
    duration: Duration,
    unix_millis: u64,
    operator_settings: &mut OperatorSettings,
) {
    let run_id = view.observed.agents.get(host).map_or(0, |agent| agent.registration.run_id);
    let expires_at = unix_millis + duration.as_millis() as u64;
    operator_settings.reservations.insert(host.clone(), Reservation { expires_at, run_id });
}

/// Fails unless every partition with a replica on `hosts` keeps a quorum without them, and without the other
/// hosts that may stop at any time.
///
/// A table with too few replicas to tolerate any stop never passes. `skip_small_tables` excludes such tables.
pub(super) fn check_can_stop(
    view: &ClusterView,
    hosts: &BTreeSet<HostId>,
    operator_settings: &OperatorSettings,
    skip_small_tables: bool,
) -> Result<(), OperationError> {
    let may_stop = |host: &HostId| {
        operator_settings.reservations.contains_key(host)
            || operator_settings.is_paused(host)
            || view.observed.is_stopping(host)
            || view.host_states.hosts.get(host).is_none_or(|assessment| {
                assessment.lifecycle_state == LifecycleState::Leaving || assessment.termination_notice.is_some()
            })
    };
    let is_at_risk = |table: &Table, id: PartitionId, record: &PartitionRecord| {
        let is_batch = table.kind() == TableKind::Batch;
        let Some(active_config) = &record.active_config else { return false };
        let master_report = view.observed.get_master_report(active_config, id);
        let caught_up_replicas = master_report.map_or(&[][..], |report| &report.caught_up);

        let mut remaining_config = active_config.clone();
        remaining_config.voters.retain(|voter| {
            let member = &voter.member;
            let is_caught_up =
                is_batch || *member == active_config.master || caught_up_replicas.contains(&member.replica);
            is_caught_up
                && view.observed.is_responsive(member, id)
                && !hosts.contains(&member.host)
                && !may_stop(&member.host)
        });
        let can_accept_writes = remaining_config.meets_min_copies()
            && (is_batch || active_config.is_quorum(|voter| remaining_config.has_host(&voter.host)));

        // A target host counts too: it may become a voter between this check and the moment that it stops.
        let is_affected =
            hosts.iter().any(|host| active_config.has_host(host) || record.target.replicas.contains(host));
        is_affected && !can_accept_writes
    };

    let mut at_risk_ids: Vec<PartitionId> = Vec::new();
    for table in view.state.get_tables() {
        let is_small = !table.kind().can_tolerate_host_stop(table.get_replica_count());
        if table.kind() == TableKind::Cache || (is_small && skip_small_tables) {
            continue;
        }
        for (id, record) in view.state.iter_partitions(table) {
            if is_at_risk(table, id, record) {
                at_risk_ids.push(id);
            }
        }
    }
    if at_risk_ids.is_empty() {
        return Ok(());
    }

    let other_hosts: Vec<&str> = view
        .state
        .hosts
        .keys()
        .filter(|host| !hosts.contains(host) && (may_stop(host) || !view.observed.is_healthy(host)))
        .map(|host| &*host.0)
        .collect();
    let cause = if other_hosts.is_empty() {
        String::new()
    } else {
        format!(", as {} may be stopped too", other_hosts.join(", "))
    };
    Err(ErrorCode::Unsafe.with_message(format!(
        "{} would have too few copies to take writes{cause}",
        view.format_partition_list(&at_risk_ids)
    )))
}
