//! The thread that owns the host log. Records that arrive during one fsync are written together in the next.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use drystone_protocol::{Index, ReplicaIdentity, Time};
use drystone_replication::host_log::{DirectoryDisk, HostLog, LogRecord, ReplicaWatermarks, RetentionIndexes};
use drystone_replication::{RecordSequence, TaskResult};
use tokio::runtime::Handle;

use crate::failure::FailureSender;
use crate::health::HealthMonitor;
use crate::mailbox::{LoopMessage, Mailboxes};
use crate::metrics::Metrics;
use crate::report::Reporter;
use crate::stores::{ReplicaStore, StoreRegistry};

const TRIM_INTERVAL: Duration = Duration::from_millis(200);

pub enum LogJob {
    /// `last_sequence` is sent back to the loop once `records` are on disk.
    Append {
        loop_index: usize,
        last_sequence: RecordSequence,
        records: Vec<LogRecord>,
    },
    Read {
        identity: ReplicaIdentity,
        first_index: Index,
    },
}

pub struct LogWriter {
    pub log: HostLog<DirectoryDisk>,
    pub flush_requests: Sender<Vec<ReplicaIdentity>>,
    pub stores: Arc<StoreRegistry>,
    pub mailboxes: Arc<Mailboxes>,
    pub metrics: Arc<Metrics>,
    pub health: Arc<HealthMonitor>,
    pub reporter: Arc<Reporter>,
    pub failures: FailureSender,
    pub runtime: Handle,
}

impl LogWriter {
    /// Returns when every sender of `job_receiver` has been dropped.
    pub fn run(mut self, job_receiver: &Receiver<LogJob>) -> Result<()> {
        let mut batch = Vec::new();
        let mut last_sequence_by_loop = vec![None; self.mailboxes.get_loop_count()];
        let mut next_trim_time = Instant::now();
        loop {
            let first_job = match job_receiver.recv_deadline(next_trim_time) {
                Ok(job) => Some(job),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            };
            for job in first_job.into_iter().chain(job_receiver.try_iter().take(job_receiver.len())) {
                match job {
                    LogJob::Append { loop_index, last_sequence, mut records } => {
                        batch.append(&mut records);
                        last_sequence_by_loop[loop_index] = Some(last_sequence);
                    }
                    LogJob::Read { identity, first_index } => self.start_read(identity, first_index),
                }
            }
            if !batch.is_empty() {
                self.write_batch(&batch, &mut last_sequence_by_loop)?;
                batch.clear();
            }
            if Instant::now() >= next_trim_time {
                self.trim_log()?;
                next_trim_time = Instant::now() + TRIM_INTERVAL;
            }
        }
    }

    fn write_batch(&mut self, batch: &[LogRecord], last_sequence_by_loop: &mut [Option<RecordSequence>]) -> Result<()> {
        let started_at = Time::now();
        self.health.get_log_timer().start(started_at);
        self.log.append(batch).context("cannot write the log")?;
        self.health.get_log_timer().stop();
        for (loop_index, last_sequence) in last_sequence_by_loop.iter_mut().enumerate() {
            if let Some(last_sequence) = last_sequence.take() {
                self.mailboxes.send(loop_index, LoopMessage::LogSynced(last_sequence));
            }
        }
        self.metrics.fsync_durations.observe(Time::now().duration_since(started_at).as_secs_f64());
        Ok(())
    }

    /// Reads on the blocking pool, so that a follower that is catching up does not delay fsyncs.
    fn start_read(&self, identity: ReplicaIdentity, first_index: Index) {
        let pending_read = self.log.prepare_read(identity.replica, first_index);
        let mailboxes = self.mailboxes.clone();
        let failures = self.failures.clone();
        self.runtime.spawn_blocking(move || match pending_read.read() {
            Ok(entries) => {
                let result = TaskResult::Read { first_index, entries };
                mailboxes.send_to_owner(identity.partition, LoopMessage::TaskFinished(identity, result));
            }
            Err(error) => failures.stop_agent(anyhow::Error::new(error).context("cannot read the log")),
        });
    }

    fn trim_log(&mut self) -> Result<()> {
        let log_bytes = self.log.get_size();
        self.metrics.log_bytes.store(log_bytes, Relaxed);
        // The log grows past its cap for a rebuild only while that cannot fill the disk.
        let may_exceed_cap = self.reporter.get_status().free_bytes > log_bytes;
        let get_watermarks = |replica| {
            self.stores.inspect(replica, |store| get_replica_watermarks(store, may_exceed_cap)).unwrap_or_default()
        };
        let result = self.log.trim(get_watermarks).context("cannot trim the log")?;

        for (identity, trimmed_index) in result.trimmed {
            let message = LoopMessage::TaskFinished(identity, TaskResult::Trimmed(trimmed_index));
            self.mailboxes.send_to_owner(identity.partition, message);
        }
        if !result.replicas_to_flush.is_empty() {
            // This fails while the flusher is busy. The next trim repeats the request.
            self.flush_requests.try_send(result.replicas_to_flush).ok();
        }
        Ok(())
    }
}

fn get_replica_watermarks(replica_store: &ReplicaStore, may_exceed_cap: bool) -> ReplicaWatermarks {
    let mut retention_indexes = *replica_store.retention_indexes.lock();
    if !may_exceed_cap {
        retention_indexes.responsive_replicas = RetentionIndexes::NONE.responsive_replicas;
    }
    ReplicaWatermarks {
        applied_index: replica_store.store.get_applied_index(),
        flushed_index: replica_store.store.get_flushed_index(),
        retention_indexes,
    }
}
