//! Keeps the bucket's table descriptions current, and deletes a stale decommission marker and discarded tables' backups.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::{Duration, Instant};

use drystone_backup::{DECOMMISSIONED_MARKER, TableDescription};
use drystone_protocol::topology::Topology;
use drystone_protocol::{HostId, PartitionId, TableKind, get_unix_millis};
use tokio::time::timeout;

use super::bucket_client::{BucketClient, OperationKind};
use crate::cluster_view::ClusterView;

/// Writes are repeated at this interval, because a slow host may have overwritten them with older state.
const REWRITE_INTERVAL: Duration = Duration::from_mins(1);
const POLL_INTERVAL: Duration = Duration::from_secs(10);
/// A discarded table is purged at once, and again after this delay, when uploads that were in progress have ended.
const SECOND_PURGE_DELAY: Duration = Duration::from_mins(10);

struct CatalogMaintainer<'a> {
    bucket: &'a BucketClient,
    /// By table id: what this host last wrote, and when.
    written_descriptions: BTreeMap<u32, (TableDescription, Instant)>,
    marker_deleted_at: Option<Instant>,
    last_purge_times: BTreeMap<u32, Instant>,
    fully_purged_tables: BTreeSet<u32>,
}

pub async fn maintain_catalog(bucket: &BucketClient, cluster: &ClusterView) -> Infallible {
    let local_id = &cluster.get_local_host().id;
    let mut topologies = cluster.subscribe_to_topology();
    let mut maintainer = CatalogMaintainer {
        bucket,
        written_descriptions: BTreeMap::new(),
        marker_deleted_at: None,
        last_purge_times: BTreeMap::new(),
        fully_purged_tables: BTreeSet::new(),
    };
    loop {
        timeout(POLL_INTERVAL, topologies.changed()).await.ok();
        let topology = topologies.borrow_and_update().clone();
        maintainer.write_descriptions(&topology, local_id).await;
        maintainer.marker_deleted_at.take_if(|time| topology.cluster.closed || time.elapsed() > REWRITE_INTERVAL);

        // The responsive host with the lowest id does the cleanup for the whole cluster.
        let cleanup_host = topology.hosts.iter().map(|host| &host.id).find(|id| !topology.suspects.contains(id));
        if cleanup_host == Some(local_id) {
            maintainer.delete_decommissioned_marker(&topology).await;
            maintainer.purge_discarded_tables(&topology).await;
        }
    }
}

impl CatalogMaintainer<'_> {
    async fn write_descriptions(&mut self, topology: &Topology, local_id: &HostId) {
        for table in topology.cluster.tables.iter().filter(|table| table.kind() != TableKind::Cache) {
            let first_route = topology.get_route(PartitionId { table: table.id, number: 0 });
            if !first_route.is_some_and(|route| route.is_led_by(local_id)) {
                self.written_descriptions.remove(&table.id);
                continue;
            }
            let description = TableDescription::from(table);
            if let Some((written_description, written_at)) = self.written_descriptions.get(&table.id)
                && *written_description == description
                && written_at.elapsed() <= REWRITE_INTERVAL
            {
                continue;
            }
            let write = self.bucket.write_table_description(table.id, true);
            let name = format!("writing the description of table {}", table.name);
            if self.bucket.run_operation(OperationKind::Catalog, &name, write).await.is_ok() {
                self.written_descriptions.insert(table.id, (description, Instant::now()));
            }
        }
    }

    /// A writable cluster must have no decommission marker, regardless of which host wrote it.
    async fn delete_decommissioned_marker(&mut self, topology: &Topology) {
        if topology.cluster.closed || self.marker_deleted_at.is_some() {
            return;
        }
        let delete = self.bucket.get_bucket().delete(DECOMMISSIONED_MARKER);
        if self.bucket.run_operation(OperationKind::Catalog, "deleting the decommission marker", delete).await.is_ok() {
            self.marker_deleted_at = Some(Instant::now());
        }
    }

    async fn purge_discarded_tables(&mut self, topology: &Topology) {
        for table_id in topology.cluster.discarded_tables.iter().map(|table| table.table_id) {
            let is_due = self.last_purge_times.get(&table_id).is_none_or(|time| time.elapsed() > SECOND_PURGE_DELAY);
            if !is_due || self.fully_purged_tables.contains(&table_id) {
                continue;
            }
            let bucket = self.bucket;
            let purge = async { bucket.get_table_backups(table_id)?.delete_all(get_unix_millis()).await };
            let name = format!("deleting the backups of discarded table {table_id}");
            let Ok(is_deleted) = bucket.run_operation(OperationKind::Catalog, &name, purge).await else { continue };
            let was_purged_before = self.last_purge_times.insert(table_id, Instant::now()).is_some();
            if was_purged_before && is_deleted {
                self.fully_purged_tables.insert(table_id);
            }
        }
    }
}
