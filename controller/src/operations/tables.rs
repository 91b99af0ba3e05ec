//! Creates, alters and drops tables, and enforces the cluster's size limits.

use drystone_protocol::admin::{ErrorCode, OperationError};
use drystone_protocol::operations::TableSettings;
use drystone_protocol::{Cluster, Durability, HostId, Table, TableKind, TableState, limits, options, slot};

use super::Edit;
use crate::observe::ClusterView;
use crate::observe::PlacementEligibility;
use crate::state::Update;

/// The names of all partition records must fit in one ZooKeeper packet.
const MAX_PARTITIONS: u32 = 32_768;
/// Even an empty replica uses file descriptors and memory.
const MAX_REPLICAS_PER_HOST: usize = 2048;
/// The cluster record must fit in one ZooKeeper node.
const MAX_RECORD_BYTES: usize = 768 << 10;

pub(super) fn create_table(
    view: &ClusterView,
    name: String,
    kind: TableKind,
    partition_count: Option<u32>,
    settings: TableSettings,
) -> Result<Edit, OperationError> {
    let mut cluster = view.build_next_cluster();
    if cluster.tables.iter().any(|table| table.name == name) {
        return Err(ErrorCode::AlreadyExists.with_message(format!("there is a table named {name} already")));
    }
    if kind == TableKind::Batch {
        return Err(
            ErrorCode::InvalidArgument.with_message("a batch table is created by its first `drystone batch load`")
        );
    }

    let partition_count = partition_count.unwrap_or(view.settings.first_table.partition_count);
    let table = build_table(view, name, kind, partition_count)?;
    let table = apply_table_settings(view, table, settings)?;
    cluster.tables.push(table.clone());
    build_cluster_edit(view, cluster, format_table_summary(&table, "created"))
}

/// Applies `settings` to every version of table `name`. The message describes the serving version, if any.
pub(super) fn alter_table(view: &ClusterView, name: &str, settings: &TableSettings) -> Result<Edit, OperationError> {
    let mut cluster = view.build_next_cluster();
    let mut message = None;
    for table in cluster.tables.iter_mut().filter(|table| table.name == name) {
        *table = apply_table_settings(view, table.clone(), settings.clone())?;
        if message.is_none() || table.state() == TableState::Serving {
            message = Some(format_table_summary(table, "altered"));
        }
    }

    let message = message.ok_or_else(|| build_unknown_table_error(name))?;
    build_cluster_edit(view, cluster, message)
}

/// Drops every version of table `name`. Only the serving version keeps its backups.
pub(super) fn drop_table(view: &ClusterView, name: &str) -> Result<Edit, OperationError> {
    let mut cluster = view.build_next_cluster();
    let table_id = cluster.get_table_by_name(name).ok_or_else(|| build_unknown_table_error(name))?.id;
    cluster.dropped_table_ids.push(table_id);
    cluster.tables.retain(|table| table.id != table_id);
    super::loads::discard_tables(&mut cluster, |table| table.name == name, "its table was dropped");

    Ok(Edit::new(Update::Cluster(cluster), format!("table {name} is dropped; its backups stay in the bucket")))
}

/// Validates `name` and `partition_count`, and builds a table with the default settings of `kind`.
pub(super) fn build_table(
    view: &ClusterView,
    name: String,
    kind: TableKind,
    partition_count: u32,
) -> Result<Table, OperationError> {
    // A table name is also a Redis user name and a key in the shard map.
    if !HostId::from(name.clone()).is_valid() {
        return Err(
            ErrorCode::InvalidArgument.with_message(format!("{name:?} is not a table name: {}", HostId::FORMAT_HINT))
        );
    }
    if !(1..=slot::SLOT_COUNT).contains(&partition_count) {
        return Err(
            ErrorCode::InvalidArgument.with_message(format!("a table has from 1 to {} partitions", slot::SLOT_COUNT))
        );
    }

    let (replication_factor, durability) = match kind {
        TableKind::Cache => (1, Durability::Async),
        TableKind::Replicated | TableKind::Batch => (view.settings.first_table.replication_factor, Durability::Sync),
    };
    Ok(Table {
        id: view.get_next_table_id(),
        name,
        kind: kind.into(),
        ..Table::new_default(partition_count, replication_factor, durability)
    })
}

/// Validates `settings`, and returns `table` with them applied.
pub(super) fn apply_table_settings(
    view: &ClusterView,
    mut table: Table,
    settings: TableSettings,
) -> Result<Table, OperationError> {
    let max_replica_count = count_usable_hosts(view).min(limits::MAX_REPLICAS);
    if settings.replicas.is_some_and(|count| !(1..=max_replica_count).contains(&(count as usize))) {
        return Err(ErrorCode::InvalidArgument
            .with_message(format!("with these hosts, a table has from 1 to {max_replica_count} replicas")));
    }
    table.replication_factor = settings.replicas.unwrap_or(table.replication_factor);
    if table.kind() == TableKind::Cache && table.replication_factor > 1 {
        return Err(ErrorCode::InvalidArgument
            .with_message("a cache table has one replica of each partition: for more, use a replicated table"));
    }

    table.set_durability(settings.durability.unwrap_or(table.durability()));
    table.options.extend(settings.options);
    table.options.retain(|_, value| value != "default");
    options::to_rocksdb_options(&table.options).map_err(|reason| ErrorCode::InvalidArgument.with_message(reason))?;
    Ok(table)
}

/// Checks `cluster` against the limits on partitions, replicas and record size.
pub(super) fn build_cluster_edit(
    view: &ClusterView,
    cluster: Cluster,
    message: String,
) -> Result<Edit, OperationError> {
    if cluster.tables.iter().map(|table| table.partition_count).sum::<u32>() > MAX_PARTITIONS {
        return Err(
            ErrorCode::LimitExceeded.with_message(format!("a cluster has at most {MAX_PARTITIONS} partitions in all"))
        );
    }

    let count_replicas = |tables: &[Table]| {
        tables.iter().map(|table| table.partition_count as usize * table.get_replica_count()).sum::<usize>()
    };
    // A cluster that is already over capacity still accepts updates that do not add replicas.
    let replica_capacity = MAX_REPLICAS_PER_HOST * count_usable_hosts(view);
    if count_replicas(&cluster.tables) > replica_capacity.max(count_replicas(view.state.get_tables())) {
        return Err(ErrorCode::LimitExceeded.with_message(format!(
            "a host holds at most {MAX_REPLICAS_PER_HOST} replicas: use fewer partitions, or more hosts"
        )));
    }

    let update = Update::Cluster(cluster);
    if view.state.build_write(&update).value.is_some_and(|json| json.len() > MAX_RECORD_BYTES) {
        return Err(ErrorCode::LimitExceeded
            .with_message("the list of tables would not fit ZooKeeper: wait for loads to finish, or drop tables"));
    }
    Ok(Edit::new(update, message))
}

/// Counts the hosts that may hold replicas.
fn count_usable_hosts(view: &ClusterView) -> usize {
    let assessments = view.host_states.hosts.values();
    assessments.filter(|assessment| assessment.eligibility != PlacementEligibility::Ineligible).count()
}

pub(crate) fn build_unknown_table_error(name: &str) -> OperationError {
    ErrorCode::NotFound.with_message(format!("there is no table named {name}"))
}

/// `action` is a past participle, such as "created".
fn format_table_summary(table: &Table, action: &str) -> String {
    let Table { name, partition_count, replication_factor, .. } = table;
    let write_mode =
        if table.kind() == TableKind::Batch { "read-only".to_owned() } else { table.durability().to_string() };
    format!("table {name} is {action}: {partition_count} partitions, {replication_factor} replicas, {write_mode}")
}
