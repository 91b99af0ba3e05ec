//! Limits the bandwidth of a host's uploads and downloads.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// A limit on bytes per second, shared by uploads and downloads. It can be changed while transfers are running.
pub struct RateLimiter(Mutex<LimiterState>);

struct LimiterState {
    bytes_per_second: u64,
    /// The time by which all bytes reserved so far would have been transferred at `bytes_per_second`.
    reserved_until: Instant,
}

impl Default for RateLimiter {
    fn default() -> Self {
        Self(Mutex::new(LimiterState { bytes_per_second: u64::MAX, reserved_until: Instant::now() }))
    }
}

impl RateLimiter {
    /// Sets the limit. A change of the limit discards earlier reservations.
    pub fn set_rate(&self, bytes_per_second: u64) {
        let mut state = self.0.lock();
        if state.bytes_per_second != bytes_per_second {
            *state = LimiterState { bytes_per_second: bytes_per_second.max(1), reserved_until: Instant::now() };
        }
    }

    /// Reserves bandwidth for `byte_count` bytes, and returns how long the caller must sleep.
    pub(crate) fn reserve_bytes(&self, byte_count: u64) -> Duration {
        let mut state = self.0.lock();
        let now = Instant::now();
        let transfer_time = Duration::from_secs_f64(byte_count as f64 / state.bytes_per_second as f64);
        state.reserved_until = state.reserved_until.max(now) + transfer_time;
        state.reserved_until - now
    }
}
