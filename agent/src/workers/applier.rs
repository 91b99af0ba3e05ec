//! The thread that writes one event loop's committed entries to RocksDB, in one batch for each partition.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Result;
use crossbeam_channel::{Receiver, RecvTimeoutError};
use drystone_encoding::effects;
use drystone_protocol::peer::Entry;
use drystone_protocol::{Position, get_unix_millis};
use drystone_replication::TaskResult;

use super::digest::DigestWorker;
use crate::mailbox::{LoopMessage, Mailboxes};
use crate::metrics::Metrics;
use crate::stores::{ReplicaStore, StoreRegistry};

const STALL_RETRY_INTERVAL: Duration = Duration::from_millis(5);
/// An older verify marker occurs only while replaying the log or catching up, when nothing is waiting for its digest.
const MAX_MARKER_AGE_MILLIS: u64 = 600_000;

pub struct ApplyJob {
    pub replica_store: Arc<ReplicaStore>,
    pub entries: Vec<Entry>,
    /// The position of the last of `entries`.
    pub last_position: Position,
}

pub struct Applier {
    pub loop_index: usize,
    pub stores: Arc<StoreRegistry>,
    pub mailboxes: Arc<Mailboxes>,
    pub metrics: Arc<Metrics>,
    pub digest_worker: DigestWorker,
}

impl Applier {
    /// Returns when the sender of `job_receiver` is dropped.
    pub fn run(self, job_receiver: &Receiver<Vec<ApplyJob>>) -> Result<()> {
        // The job of a stalled store waits here, so that it delays no other store.
        let mut pending_jobs: Vec<ApplyJob> = Vec::new();
        loop {
            let timeout = if pending_jobs.is_empty() { Duration::MAX } else { STALL_RETRY_INTERVAL };
            match job_receiver.recv_timeout(timeout) {
                Ok(jobs) => pending_jobs.extend(jobs),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            }
            let mut results = Vec::new();
            for mut job in std::mem::take(&mut pending_jobs) {
                if self.try_apply_entries(&mut job)? {
                    let result = TaskResult::Applied(job.last_position.index);
                    results.push(LoopMessage::TaskFinished(job.replica_store.identity, result));
                } else {
                    self.metrics.write_stall_count.fetch_add(1, Relaxed);
                    pending_jobs.push(job);
                }
            }
            self.mailboxes.send_all(self.loop_index, results);
        }
    }

    /// Returns false if RocksDB is stalling writes, and leaves the unapplied entries in `job`.
    fn try_apply_entries(&self, job: &mut ApplyJob) -> Result<bool> {
        let store = &job.replica_store.store;
        while !job.entries.is_empty() {
            // A batch ends at a verify marker, so that every replica hashes the same contents.
            let marker_offset =
                job.entries.iter().position(|entry| effects::get_verify_marker(&entry.payload).is_some());
            let batch_length = marker_offset.map_or(job.entries.len(), |offset| offset + 1);
            let last_entry = &job.entries[batch_length - 1];
            let marker = effects::get_verify_marker(&last_entry.payload);
            let last_index = job.last_position.index - (job.entries.len() - batch_length) as u64;
            let last_position = Position { epoch: last_entry.epoch, index: last_index };

            if self.stores.get_engine().should_stall_writes() {
                return Ok(false);
            }
            let payloads = job.entries[..batch_length].iter().map(|entry| &entry.payload[..]);
            let result = store.apply_entries(payloads, last_position);
            if !result.map_err(|error| self.stores.handle_store_error(&job.replica_store, error))? {
                return Ok(false);
            }
            job.entries.drain(..batch_length);

            if let Some(marker) = marker
                && store.get_log_time() + MAX_MARKER_AGE_MILLIS > get_unix_millis()
            {
                self.digest_worker.start_digest(job.replica_store.clone(), marker).wait_for_snapshot();
            }
        }
        Ok(true)
    }
}
