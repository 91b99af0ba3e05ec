//! A host's clock, which drifts from simulated time.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use drystone_partition::Clock;
use drystone_protocol::Time;
use fastrand::Rng;

const MAX_DRIFT: f64 = 0.04;
const START_TIME_MICROS: u64 = 1_000_000;

/// Clones show the same time. The wall clock drifts with the monotonic one, so hosts disagree about expiry.
#[derive(Clone)]
pub struct DriftingClock {
    /// The clock's speed relative to simulated time.
    rate: f64,
    local_micros: Arc<AtomicU64>,
}

impl DriftingClock {
    pub fn new(rng: &mut Rng) -> Self {
        Self { rate: 1.0 - MAX_DRIFT + 2.0 * MAX_DRIFT * rng.f64(), local_micros: Arc::default() }
    }

    /// No host's wall clock shows more than this at `simulated_time`.
    pub fn get_max_unix_millis(simulated_time: Time) -> u64 {
        convert_to_local_micros(simulated_time, 1.0 + MAX_DRIFT) / 1000
    }

    /// Returns the local time.
    pub fn advance_to(&self, simulated_time: Time) -> Time {
        self.local_micros.store(convert_to_local_micros(simulated_time, self.rate), Relaxed);
        self.get_monotonic_time()
    }

    pub fn convert_to_simulated(&self, local_duration: Duration) -> Duration {
        local_duration.div_f64(self.rate)
    }
}

impl Clock for DriftingClock {
    fn get_monotonic_time(&self) -> Time {
        Time(self.local_micros.load(Relaxed))
    }

    fn get_unix_millis(&self) -> u64 {
        self.local_micros.load(Relaxed) / 1000
    }
}

fn convert_to_local_micros(simulated_time: Time, rate: f64) -> u64 {
    START_TIME_MICROS + (simulated_time.0 as f64 * rate) as u64
}
