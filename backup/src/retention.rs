//! The retention policy, which decides what cleanup may delete.

use std::time::Duration;

/// The timeout for one backup, or for the restore of one replica. `GRACE_PERIOD_MILLIS` depends on it.
pub const TRANSFER_TIMEOUT: Duration = Duration::from_hours(1);
/// A younger object may be in use by a running transfer. The 900 s allow for clock skew between hosts and the bucket.
const GRACE_PERIOD_MILLIS: u64 = (TRANSFER_TIMEOUT.as_secs() + 900) * 1000;
/// A table restore rewrites its marker for each partition. The TTL of one day allows for host outages in between.
pub(crate) const RESTORE_MARKER_TTL_MILLIS: u64 = 86_400_000;
const MIN_RETAINED_MANIFESTS: usize = 2;

pub(crate) fn is_past_grace_period(modified_at: u64, now: u64) -> bool {
    modified_at + GRACE_PERIOD_MILLIS < now
}

/// Returns how many of the oldest manifests can be deleted, given their `upload_times`, oldest first. A manifest is
/// the restore point for every time until its successor, so its age is measured from the successor's upload time.
pub(crate) fn count_expired_manifests(upload_times: &[u64], retention_millis: u64, now: u64) -> usize {
    let is_expired =
        |superseded_at: u64| is_past_grace_period(superseded_at, now) && superseded_at + retention_millis < now;
    let expired_count = upload_times.iter().skip(1).take_while(|superseded_at| is_expired(**superseded_at)).count();
    expired_count.min(upload_times.len().saturating_sub(MIN_RETAINED_MANIFESTS))
}
