//! Reclaims the disk space of expired keys and deleted hashes. RocksDB would never compact them in an idle store.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use drystone_protocol::{ReplicaId, TableKind, get_unix_millis, slot};

use crate::cluster_view::ClusterView;
use crate::mailbox::{LoopMessage, Mailboxes};
use crate::stores::{ReplicaStore, StoreRegistry};

/// One store is sampled in each interval.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(500);
/// After a compaction, the store is skipped for this multiple of the compaction's duration, or `MIN_COOLDOWN` if longer.
const COOLDOWN_FACTOR: u32 = 50;
const MIN_COOLDOWN: Duration = Duration::from_mins(1);

#[derive(Clone)]
pub struct Compactor {
    pub cluster: Arc<ClusterView>,
    pub stores: Arc<StoreRegistry>,
    pub mailboxes: Arc<Mailboxes>,
}

impl Compactor {
    pub async fn run(&self) -> Infallible {
        let mut cooldown_deadlines = BTreeMap::new();
        let mut next_replica = ReplicaId(0);
        loop {
            tokio::time::sleep(SAMPLE_INTERVAL).await;
            cooldown_deadlines.retain(|_, deadline| Instant::now() < *deadline);
            let is_eligible = |replica| !cooldown_deadlines.contains_key(&replica);
            let Some(replica_store) = self.stores.find_next(next_replica, is_eligible) else { continue };
            let replica = replica_store.identity.replica;
            next_replica = ReplicaId(replica.0.wrapping_add(1));

            let compactor = self.clone();
            let started_at = Instant::now();
            let result = tokio::task::spawn_blocking(move || compactor.compact_if_needed(&replica_store)).await;
            if !matches!(result, Ok(Ok(false))) {
                let cooldown = MIN_COOLDOWN.max(started_at.elapsed() * COOLDOWN_FACTOR);
                cooldown_deadlines.insert(replica, Instant::now() + cooldown);
            }
        }
    }

    /// Returns whether it compacted the store.
    fn compact_if_needed(&self, replica_store: &ReplicaStore) -> Result<bool> {
        let partition = replica_store.identity.partition;
        let topology = self.cluster.get_topology();
        let table = topology.cluster.get_table(partition.table);
        let Some(table) = table.filter(|table| table.kind() != TableKind::Batch) else { return Ok(false) };
        let slots = slot::get_slot_range(partition.number, table.partition_count);
        let store = &replica_store.store;
        let handle_error = |error| self.stores.handle_store_error(replica_store, error);
        let exceeds_garbage_ratio_at =
            |time: u64| store.create_record_scanner().exceeds_garbage_ratio(&slots, time).map_err(handle_error);

        if !exceeds_garbage_ratio_at(get_unix_millis())? {
            return Ok(false);
        }
        // Compaction evaluates expiry against the log time, so the master must advance that first.
        if !exceeds_garbage_ratio_at(store.get_log_time())? {
            self.mailboxes.send_to_owner(partition, LoopMessage::AdvanceLogTime(partition));
            return Ok(false);
        }
        store.compact().map_err(handle_error)?;
        Ok(true)
    }
}
