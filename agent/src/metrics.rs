//! What an agent measures, for Prometheus and for the controller's status.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use drystone_metrics::{Histogram, new_duration_histogram};
use drystone_partition::RequestCounters;
use drystone_protocol::control::{Activity, RestoreProgress};
use drystone_protocol::{HostId, PartitionId};
use parking_lot::Mutex;

pub struct Metrics {
    /// Observes a sample of the requests.
    pub request_durations: Histogram,
    pub fsync_durations: Histogram,
    pub client_count: AtomicUsize,
    pub log_bytes: AtomicU64,
    pub write_stall_count: AtomicU64,
    pub restored_bytes: AtomicU64,
    /// By loop index. Each loop counts in memory of its own, and publishes a copy every second.
    loops: Vec<Mutex<LoopMetrics>>,
    restores: Mutex<BTreeMap<PartitionId, RestoreProgress>>,
}

#[derive(Default)]
pub struct LoopMetrics {
    pub counters: RequestCounters,
    pub reads_per_second: u64,
    pub writes_per_second: u64,
    pub value_cache_bytes: u64,
    lag_millis_by_follower: BTreeMap<HostId, u64>,
}

impl Metrics {
    pub fn new(loop_count: usize) -> Self {
        Self {
            request_durations: new_duration_histogram(),
            fsync_durations: new_duration_histogram(),
            client_count: AtomicUsize::new(0),
            log_bytes: AtomicU64::new(0),
            write_stall_count: AtomicU64::new(0),
            restored_bytes: AtomicU64::new(0),
            loops: (0..loop_count).map(|_| Mutex::default()).collect(),
            restores: Mutex::default(),
        }
    }

    /// `elapsed` is the time since the loop's previous call. A follower may appear in `follower_lags` many times.
    pub fn publish_loop_metrics(
        &self,
        loop_index: usize,
        elapsed: Duration,
        counters: RequestCounters,
        value_cache_bytes: u64,
        follower_lags: impl Iterator<Item = (HostId, u64)>,
    ) {
        let lag_millis_by_follower = find_max_lags(follower_lags);
        let compute_rate = |count: u64| (count as f64 / elapsed.as_secs_f64()).round() as u64;
        let mut metrics = self.loops[loop_index].lock();
        *metrics = LoopMetrics {
            reads_per_second: compute_rate(counters.reads - metrics.counters.reads),
            writes_per_second: compute_rate(counters.writes - metrics.counters.writes),
            counters,
            value_cache_bytes,
            lag_millis_by_follower,
        };
    }

    pub fn sum_over_loops(&self, get_value: impl Fn(&LoopMetrics) -> u64) -> u64 {
        self.loops.iter().map(|metrics| get_value(&metrics.lock())).sum()
    }

    /// Each follower's largest lag, over all partitions that this host leads.
    pub fn get_lag_millis_by_follower(&self) -> BTreeMap<HostId, u64> {
        find_max_lags(self.loops.iter().flat_map(|metrics| metrics.lock().lag_millis_by_follower.clone()))
    }

    pub fn build_activity(&self) -> Activity {
        let nonzero_lags = self.get_lag_millis_by_follower().into_iter().filter(|(_, lag_millis)| *lag_millis > 0);
        Activity {
            client_count: self.client_count.load(Relaxed) as u64,
            reads_per_second: self.sum_over_loops(|metrics| metrics.reads_per_second),
            writes_per_second: self.sum_over_loops(|metrics| metrics.writes_per_second),
            lag_millis_by_host: nonzero_lags.map(|(host, lag_millis)| (host.to_string(), lag_millis)).collect(),
            restores: self.restores.lock().values().copied().collect(),
        }
    }

    pub fn start_restore(&self, partition: PartitionId, total_bytes: u64) {
        self.restores.lock().insert(partition, RestoreProgress { partition, done_bytes: 0, total_bytes });
    }

    pub fn record_restored_bytes(&self, partition: PartitionId, byte_count: u64) {
        self.restored_bytes.fetch_add(byte_count, Relaxed);
        if let Some(progress) = self.restores.lock().get_mut(&partition) {
            progress.done_bytes += byte_count;
        }
    }

    pub fn finish_restore(&self, partition: PartitionId) {
        self.restores.lock().remove(&partition);
    }
}

fn find_max_lags(lags: impl Iterator<Item = (HostId, u64)>) -> BTreeMap<HostId, u64> {
    let mut max_lags = BTreeMap::new();
    for (host, lag_millis) in lags {
        let max_lag = max_lags.entry(host).or_insert(0);
        *max_lag = lag_millis.max(*max_lag);
    }
    max_lags
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn activity_sums_the_latest_rates_and_keeps_each_followers_largest_lag() {
        let metrics = Metrics::new(2);
        let publish = |loop_index, reads, lag_millis| {
            let counters = RequestCounters { reads, ..RequestCounters::default() };
            let lags = [(HostId::from("i-1"), lag_millis), (HostId::from("i-2"), 0)];
            metrics.publish_loop_metrics(loop_index, Duration::from_secs(2), counters, 0, lags.into_iter());
        };
        publish(0, 1000, 90);
        publish(0, 1200, 5);
        publish(1, 60, 7);

        let activity = metrics.build_activity();
        assert_eq!(activity.reads_per_second, 130);
        assert_eq!(activity.lag_millis_by_host, [("i-1".to_owned(), 7)].into());
    }
}
