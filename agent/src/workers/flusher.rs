//! The thread that flushes the memtables that keep the log from being trimmed, and the largest ones when memory is low.

use std::time::Duration;

use anyhow::Result;
use crossbeam_channel::{Receiver, RecvTimeoutError};
use drystone_protocol::ReplicaIdentity;

use crate::stores::{ReplicaStore, StoreRegistry};

const MEMORY_CHECK_INTERVAL: Duration = Duration::from_millis(20);

/// Returns when the sender of `flush_requests` is dropped.
pub fn run_flusher(stores: &StoreRegistry, flush_requests: &Receiver<Vec<ReplicaIdentity>>) -> Result<()> {
    loop {
        match flush_requests.recv_timeout(MEMORY_CHECK_INTERVAL) {
            Ok(identities) => {
                for replica_store in identities.iter().filter_map(|identity| stores.get(identity.replica)) {
                    flush_store(stores, &replica_store)?;
                }
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
        if stores.get_engine().needs_flush() {
            flush_largest_memtables(stores)?;
        }
    }
}

fn flush_largest_memtables(stores: &StoreRegistry) -> Result<()> {
    let mut replica_stores = stores.list_stores();
    replica_stores.sort_by_cached_key(|replica_store| replica_store.store.get_memtable_bytes());
    for replica_store in replica_stores.iter().rev() {
        if !stores.get_engine().needs_flush() {
            break;
        }
        flush_store(stores, replica_store)?;
    }
    Ok(())
}

fn flush_store(stores: &StoreRegistry, replica_store: &ReplicaStore) -> Result<()> {
    replica_store.store.flush().map_err(|error| stores.handle_store_error(replica_store, error))
}
