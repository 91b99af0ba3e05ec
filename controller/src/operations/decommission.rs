//! Closes, releases and reopens the cluster.

use drystone_protocol::admin::{ErrorCode, OperationError};
use drystone_protocol::jobs::JobKind;
use drystone_protocol::{Cluster, TableState};

use super::Edit;
use super::job_records::cancel_running_jobs;
use super::tables::build_cluster_edit;
use crate::observe::ClusterView;

/// A closed cluster rejects writes.
pub(crate) fn close_cluster(view: &ClusterView) -> Result<Edit, OperationError> {
    if let Some(table) = view.state.get_tables().iter().find(|table| table.state() == TableState::Loading) {
        return Err(ErrorCode::Conflict.with_message(format!(
            "{} is loading: wait for the load to finish, or run `drystone table cancel-load`",
            table.name
        )));
    }
    let cluster =
        Cluster { closed: true, released: false, has_verified_final_backup: false, ..view.build_next_cluster() };
    build_cluster_edit(view, cluster, "the cluster no longer accepts writes".to_owned())
}

/// A released cluster lets the group terminate its instances.
pub(crate) fn release_cluster(view: &ClusterView, has_verified_final_backup: bool) -> Result<Edit, OperationError> {
    let mut cluster = view.build_next_cluster();
    if !cluster.closed {
        return Err(
            ErrorCode::Conflict.with_message("the cluster has been reopened: run `drystone decommission` again")
        );
    }
    cluster.released = true;
    cluster.has_verified_final_backup |= has_verified_final_backup;
    build_cluster_edit(view, cluster, "the cluster is decommissioned: the group may terminate its instances".to_owned())
}

/// Also fails any running decommission job, whose backup would miss the writes that follow.
pub(super) fn reopen_cluster(view: &ClusterView) -> Result<Edit, OperationError> {
    let cluster =
        Cluster { closed: false, released: false, has_verified_final_backup: false, ..view.build_next_cluster() };
    let mut edit = build_cluster_edit(view, cluster, "the cluster accepts writes again".to_owned())?;
    edit.updates
        .extend(cancel_running_jobs(view, "the cluster has been reopened", |job| job.kind == JobKind::Decommission));
    Ok(edit)
}
