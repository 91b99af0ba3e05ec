//! What an agent is started with, and how its memory budget is divided.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use drystone_backup::BucketOpener;
use drystone_commands::Commands;
use drystone_protocol::HostId;
use drystone_replication::host_log::RetentionPolicy;
use drystone_security::Guard;
use tokio::sync::watch;

/// The part of the memory budget for the program, its buffers and entries in flight, if that is at most a third.
const RESERVED_MEMORY_BYTES: usize = 160 << 20;
const LOG_PREALLOCATION_BYTES: u64 = 512 << 10;
const MAX_LOG_SEGMENT_BYTES: u64 = 64 << 20;

pub struct Settings {
    pub id: HostId,
    pub zone: String,
    /// The placement-group partition.
    pub rack: Option<String>,
    /// The data directory.
    pub dir: PathBuf,
    /// For cluster clients. Every listen address is advertised to other hosts, so it must name one interface.
    pub listen: SocketAddr,
    /// For clients that do not support Redis Cluster.
    pub entry_listen: SocketAddr,
    /// For other agents.
    pub peer_listen: SocketAddr,
    /// For metrics and health checks.
    pub http_listen: SocketAddr,
    /// The `HOST:PORT` on which the leading controller accepts agents, while one is known.
    pub controller: watch::Receiver<Option<String>>,
    /// The reason for the instance's imminent termination, once there is one. The controller then moves its masters.
    pub notice: watch::Receiver<Option<String>>,
    /// The URL of the cluster's own bucket.
    pub backups: String,
    /// Opens that bucket, and any other that a table is loaded from.
    pub buckets: Arc<dyn BucketOpener>,
    pub backup_interval: Duration,
    /// The number of event loops.
    pub loops: usize,
    /// The memory budget of the whole agent.
    pub memory_bytes: usize,
    /// Past this size the log is trimmed even if an absent replica still needs it.
    pub log_bytes: u64,
    /// Show the process id in `status`.
    pub report_pid: bool,
    pub commands: Commands,
    /// If it has no keys, the agent listens only on loopback.
    pub guard: Guard,
    /// Reject Redis clients that do not use TLS.
    pub require_tls: bool,
}

impl Settings {
    pub(super) fn validate(&self) -> Result<()> {
        self.id.validate().map_err(anyhow::Error::msg)?;
        ensure!(self.loops > 0, "an agent needs at least one event loop: set --loops to 1 or more");
        ensure!(self.guard.has_keys() || !self.require_tls, "TLS requires keys: pass --secrets-file");
        for address in [self.listen, self.entry_listen, self.peer_listen, self.http_listen] {
            self.guard.check_listener(address)?;
        }
        Ok(())
    }

    pub(super) fn get_rocksdb_memory_bytes(&self) -> usize {
        self.get_unreserved_memory_bytes() / 4 * 3
    }

    pub(super) fn get_value_cache_bytes_per_loop(&self) -> usize {
        self.get_unreserved_memory_bytes() / 4 / self.loops
    }

    /// The log retains about as much as the memtables hold, so that trimming it seldom forces an early flush.
    pub(super) fn build_retention_policy(&self) -> RetentionPolicy {
        let min_retained_bytes = (self.memory_bytes as u64 / 2).min(self.log_bytes / 2);
        RetentionPolicy {
            preallocation_bytes: LOG_PREALLOCATION_BYTES,
            segment_bytes: (min_retained_bytes / 4).min(MAX_LOG_SEGMENT_BYTES),
            min_retained_bytes,
            max_retained_bytes: self.log_bytes,
        }
    }

    fn get_unreserved_memory_bytes(&self) -> usize {
        self.memory_bytes - RESERVED_MEMORY_BYTES.min(self.memory_bytes / 3)
    }
}
