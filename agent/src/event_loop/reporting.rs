//! Publishes an event loop's replica states and counters to the other threads.

use std::sync::Arc;
use std::time::Duration;

use drystone_partition::Executor;
use drystone_protocol::Time;
use drystone_protocol::control::ReplicaReport;

use crate::metrics::Metrics;
use crate::report::Reporter;
use crate::stores::ReplicaStore;

/// For this long after an order, replica states are published in every iteration instead of every tick.
const IMMEDIATE_REPORT_WINDOW: Duration = Duration::from_millis(100);
const METRICS_INTERVAL: Duration = Duration::from_secs(1);

pub struct LoopReporter {
    loop_index: usize,
    reporter: Arc<Reporter>,
    metrics: Arc<Metrics>,
    last_reports: Vec<ReplicaReport>,
    immediate_reporting_deadline: Time,
    metrics_published_at: Time,
}

impl LoopReporter {
    pub fn new(loop_index: usize, reporter: Arc<Reporter>, metrics: Arc<Metrics>) -> Self {
        let now = Time::now();
        Self {
            loop_index,
            reporter,
            metrics,
            last_reports: Vec::new(),
            immediate_reporting_deadline: now,
            metrics_published_at: now,
        }
    }

    /// Also publishes the log indexes that each replica needs retained.
    pub fn publish_replica_states(&mut self, executor: &Executor<ReplicaStore>) {
        let node = executor.get_node();
        for replica in node.iter_replicas() {
            if let Some(replica_store) = executor.get_store(replica.get_identity().partition) {
                *replica_store.retention_indexes.lock() = replica.get_retention_indexes();
            }
        }
        let reports = node.build_reports();
        if reports != self.last_reports {
            self.last_reports.clone_from(&reports);
            self.reporter.set_replica_reports(self.loop_index, reports);
        }
    }

    pub(super) fn start_immediate_reporting(&mut self, now: Time) {
        self.immediate_reporting_deadline = now + IMMEDIATE_REPORT_WINDOW;
    }

    /// Call at the end of every iteration.
    pub(super) fn publish_updates(&mut self, executor: &Executor<ReplicaStore>) {
        let now = executor.get_iteration_time();
        if executor.has_ticked() || now < self.immediate_reporting_deadline {
            self.publish_replica_states(executor);
        }
        let elapsed = now.duration_since(self.metrics_published_at);
        if elapsed >= METRICS_INTERVAL {
            self.metrics_published_at = now;
            let lags = executor.get_node().iter_replicas().flat_map(|replica| replica.iter_follower_lags(now));
            let lags = lags.map(|(follower, lag)| (follower.clone(), lag.as_millis() as u64));
            let value_cache_bytes = executor.get_value_cache_bytes();
            self.metrics.publish_loop_metrics(
                self.loop_index,
                elapsed,
                executor.get_counters(),
                value_cache_bytes,
                lags,
            );
        }
    }
}
