//! Restores and batch loads. Each creates a new version of a table, which replaces the serving version once all of
//! its partitions are ready.

use drystone_protocol::admin::{ErrorCode, OperationError};
use drystone_protocol::operations::LoadRequest;
use drystone_protocol::{Cluster, DiscardedTable, Table, TableKind, TableState};

use super::tables::{apply_table_settings, build_cluster_edit, build_table, build_unknown_table_error};
use super::{Edit, check_open};
use crate::observe::ClusterView;
use crate::state::Update;

/// How many of the most recently discarded tables the cluster record lists.
const MAX_DISCARDED_TABLES: usize = 32;
const MAX_DISCARD_REASON_CHARS: usize = 500;

/// Adds a version of a table that loads from `request.source`. Values that `request.settings` omits are copied from the
/// serving version. Fails unless `request.replaces` is the id of the serving version, or `None` if there is none.
pub(crate) fn begin_load(view: &ClusterView, request: LoadRequest) -> Result<Edit, OperationError> {
    check_open(view)?;
    let LoadRequest { name, kind, partitions: partition_count, source, settings, replaces: replaced_table_id } =
        request;
    let mut cluster = view.build_next_cluster();
    let mut table = build_table(view, name.clone(), kind, partition_count)?;
    let serving_table = cluster.get_table_by_name(&name);

    let is_backup_or_batch = source.cluster.is_some() || kind == TableKind::Batch;
    if kind == TableKind::Cache || source.checksums.is_empty() || !is_backup_or_batch {
        return Err(ErrorCode::InvalidArgument
            .with_message(format!("the source for table {name} is not a backup or a version of a batch table")));
    }
    if serving_table.map(|serving_table| serving_table.id) != replaced_table_id {
        return Err(ErrorCode::Conflict
            .with_message(format!("table {name} has changed since the load was prepared: check it, then retry")));
    }
    if let Some(serving_table) = serving_table {
        let serving_kind = serving_table.kind();
        if serving_kind != kind {
            return Err(ErrorCode::InvalidArgument
                .with_message(format!("{name} is a {serving_kind} table, not a {kind} one: choose another name")));
        }
        table.replication_factor = serving_table.replication_factor;
        table.durability = serving_table.durability;
        table.options = serving_table.options.clone();
    }
    if cluster.get_table_version(&name, TableState::Loading).is_some() {
        return Err(ErrorCode::Conflict.with_message(format!(
            "{name} is loading already: wait for the load to finish, or run `drystone table cancel-load {name}`"
        )));
    }

    let message = format!("table {name} is loading from {}", source.url);
    table.set_state(TableState::Loading);
    table.load_source = Some(source);
    cluster.tables.push(apply_table_settings(view, table, settings)?);
    build_cluster_edit(view, cluster, message)
}

pub(super) fn cancel_load(view: &ClusterView, name: &str) -> Result<Edit, OperationError> {
    let loading_table =
        view.state.cluster.as_ref().and_then(|cluster| cluster.get_table_version(name, TableState::Loading));
    let table = loading_table.ok_or_else(|| ErrorCode::Conflict.with_message(format!("{name} is not loading")))?;
    cancel_load_by_id(view, table.id)
}

pub(super) fn cancel_load_by_id(view: &ClusterView, table_id: u32) -> Result<Edit, OperationError> {
    let Some(table) = view.state.get_table(table_id).filter(|table| table.state() == TableState::Loading) else {
        return Err(ErrorCode::Conflict.with_message(format!("the load of table version {table_id} has already ended")));
    };
    let mut cluster = view.build_next_cluster();
    discard_tables(&mut cluster, |table| table.id == table_id, "it was cancelled");
    build_cluster_edit(view, cluster, format!("the load of {} is cancelled", table.name))
}

/// Swaps the serving and the previous version of table `name`.
pub(super) fn roll_back_table(view: &ClusterView, name: &str) -> Result<Edit, OperationError> {
    let mut cluster = view.build_next_cluster();
    cluster.get_table_by_name(name).ok_or_else(|| build_unknown_table_error(name))?;
    let previous_version = cluster
        .get_table_version(name, TableState::Previous)
        .ok_or_else(|| ErrorCode::NotFound.with_message(format!("{name} has no earlier version")))?;
    if !can_serve(view, previous_version, false) {
        return Err(ErrorCode::Unsafe.with_message(format!(
            "a partition of {name}'s earlier version has no replica ready: see `drystone status`"
        )));
    }

    let message = format!("table {name} serves {} again", get_source_url(previous_version));
    for table in cluster.tables.iter_mut().filter(|table| table.name == name) {
        match table.state() {
            TableState::Serving => table.set_state(TableState::Previous),
            TableState::Previous => table.set_state(TableState::Serving),
            TableState::Loading => {}
        }
    }
    build_cluster_edit(view, cluster, message)
}

/// Finds the first load that has failed or completed. Returns the edit that ends it.
pub(crate) fn finish_next_load(view: &ClusterView) -> Option<Edit> {
    for table in view.state.get_tables().iter().filter(|table| table.state() == TableState::Loading) {
        let source_url = get_source_url(table);
        let mut failed_loads = view.observed.agents.values().flat_map(|agent| &agent.health.failed_loads);
        if let Some(DiscardedTable { reason, .. }) = failed_loads.find(|failure| failure.table_id == table.id) {
            let mut cluster = view.build_next_cluster();
            discard_tables(&mut cluster, |version| version.id == table.id, reason);
            return Some(Edit::new(
                Update::Cluster(cluster),
                format!("table {} failed to load {source_url}: {reason}", table.name),
            ));
        }

        if can_serve(view, table, true) {
            let mut cluster = view.build_next_cluster();
            switch_to_version(&mut cluster, table);
            return Some(Edit::new(Update::Cluster(cluster), format!("table {} now serves {source_url}", table.name)));
        }
    }
    None
}

/// Whether every partition of `table` is available and, with `require_all_replicas`, has a voter on each healthy
/// host of its target.
fn can_serve(view: &ClusterView, table: &Table, require_all_replicas: bool) -> bool {
    view.state.iter_partitions(table).all(|(id, record)| {
        let mut required_hosts =
            record.target.replicas.iter().filter(|host| require_all_replicas && view.observed.is_healthy(host));
        view.is_partition_available(table, id, record) && required_hosts.all(|host| record.has_voter_on(host))
    })
}

/// Drops the tables that match `should_discard`, and marks their backups for deletion.
pub(super) fn discard_tables(cluster: &mut Cluster, should_discard: impl Fn(&Table) -> bool, reason: &str) {
    for table in cluster.tables.extract_if(.., |table| should_discard(table)) {
        let reason = reason.chars().take(MAX_DISCARD_REASON_CHARS).collect();
        cluster.dropped_table_ids.push(table.id);
        cluster.discarded_tables.push(DiscardedTable { table_id: table.id, reason });
    }

    let excess_count = cluster.discarded_tables.len().saturating_sub(MAX_DISCARDED_TABLES);
    cluster.discarded_tables.drain(..excess_count);
}

/// Makes `new_version` the serving version. A replaced batch table becomes the previous version. A replaced mutable
/// table is dropped but keeps its backups, so that the restore can be undone.
fn switch_to_version(cluster: &mut Cluster, new_version: &Table) {
    let is_mutable = new_version.kind() != TableKind::Batch;
    let is_version_in = |table: &Table, state: TableState| table.name == new_version.name && table.state() == state;
    discard_tables(cluster, |table| is_version_in(table, TableState::Previous), "two later versions have been loaded");

    let replaced_tables =
        cluster.tables.extract_if(.., |table| is_version_in(table, TableState::Serving) && is_mutable);
    cluster.dropped_table_ids.extend(replaced_tables.map(|table| table.id));

    for table in cluster.tables.iter_mut().filter(|table| table.name == new_version.name) {
        table.set_state(if table.id == new_version.id { TableState::Serving } else { TableState::Previous });
        if is_mutable {
            table.load_source = None;
        }
    }
}

fn get_source_url(table: &Table) -> &str {
    table.load_source.as_ref().map_or("", |source| &source.url)
}
