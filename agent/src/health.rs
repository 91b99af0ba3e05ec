//! Detects threads that are stuck, so that the controller moves masters off a host that still sends heartbeats.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use drystone_protocol::Time;

/// The host is unhealthy while one write to the log, or one iteration of an event loop, has taken longer than this.
const STALL_THRESHOLD: Duration = Duration::from_secs(5);

pub struct HealthMonitor {
    log_timer: StallTimer,
    loop_timers: Vec<StallTimer>,
}

/// Holds the time at which a thread started its current unit of work, or 0 while it is idle.
#[derive(Default)]
pub struct StallTimer(AtomicU64);

impl HealthMonitor {
    pub fn new(loop_count: usize) -> Self {
        let loop_timers = (0..loop_count).map(|_| StallTimer::default()).collect();
        Self { log_timer: StallTimer::default(), loop_timers }
    }

    pub fn get_log_timer(&self) -> &StallTimer {
        &self.log_timer
    }

    pub fn get_loop_timer(&self, loop_index: usize) -> &StallTimer {
        &self.loop_timers[loop_index]
    }

    /// The result completes a sentence whose subject is the host.
    pub fn get_unhealthy_reason(&self, now: Time) -> Option<&'static str> {
        if self.log_timer.is_stalled(now) {
            Some("has a stalled log")
        } else if self.loop_timers.iter().any(|timer| timer.is_stalled(now)) {
            Some("has a stalled event loop")
        } else {
            None
        }
    }
}

impl StallTimer {
    pub fn start(&self, now: Time) {
        self.0.store(now.0, Relaxed);
    }

    pub fn stop(&self) {
        self.0.store(0, Relaxed);
    }

    fn is_stalled(&self, now: Time) -> bool {
        let started_at = self.0.load(Relaxed);
        started_at != 0 && now.duration_since(Time(started_at)) > STALL_THRESHOLD
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_unhealthy_only_while_one_unit_of_work_exceeds_the_threshold() {
        let monitor = HealthMonitor::new(2);
        let started_at = Time(1);
        let after_threshold = started_at + STALL_THRESHOLD + Duration::from_millis(1);
        assert_eq!(monitor.get_unhealthy_reason(after_threshold), None);

        for timer in [monitor.get_log_timer(), monitor.get_loop_timer(1)] {
            timer.start(started_at);
            assert_eq!(monitor.get_unhealthy_reason(started_at + STALL_THRESHOLD), None);
            assert!(monitor.get_unhealthy_reason(after_threshold).is_some());
            timer.stop();
            assert_eq!(monitor.get_unhealthy_reason(after_threshold), None);
        }
    }
}
