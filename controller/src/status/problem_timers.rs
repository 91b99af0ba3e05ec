//! Measures how long transient conditions have lasted, so that the status can escalate those that persist.

use std::collections::BTreeMap;
use std::time::Duration;

use drystone_protocol::operations::Deploy;
use drystone_protocol::{PartitionId, Time};

use super::StatusView;
use super::partitions::iter_unavailable_partitions;

const UPDATE_INTERVAL: Duration = Duration::from_secs(1);
/// A partition that is unavailable for longer than this is critical. A failover takes a fraction of this time, even
/// after a controller election.
pub(super) const OUTAGE_THRESHOLD: Duration = Duration::from_secs(30);
/// A deploy without progress for longer than this may have halted. The controller cannot observe the deploy's commands.
pub(super) const DEPLOY_STALL_THRESHOLD: Duration = Duration::from_mins(5);

#[derive(Default)]
pub(crate) struct ProblemTimers {
    /// The time of the last update. Every duration is measured up to this time.
    pub updated_at: Time,
    unavailable_since: BTreeMap<PartitionId, Time>,
    /// The state of the current deploy, and the time at which it last changed.
    deploy_progress: Option<(Deploy, Time)>,
}

impl ProblemTimers {
    /// Returns zero for a partition that is available.
    pub fn get_outage_duration(&self, id: PartitionId) -> Duration {
        self.unavailable_since.get(&id).map_or(Duration::ZERO, |start_time| self.updated_at.duration_since(*start_time))
    }

    pub fn is_deploy_stalled(&self) -> bool {
        self.deploy_progress
            .as_ref()
            .is_some_and(|(_, changed_at)| self.updated_at.duration_since(*changed_at) > DEPLOY_STALL_THRESHOLD)
    }

    /// Returns the successor of `view.problem_timers`, at most once per `UPDATE_INTERVAL`.
    pub fn compute_next(view: &StatusView<'_>, now: Time) -> Option<Self> {
        let previous_timers = view.problem_timers;
        if now.duration_since(previous_timers.updated_at) < UPDATE_INTERVAL {
            return None;
        }

        let unavailable_since = iter_unavailable_partitions(view)
            .map(|id| (id, previous_timers.unavailable_since.get(&id).copied().unwrap_or(now)))
            .collect();
        let deploy_progress = view.state.operator_settings.deploy.as_ref().map(|deploy| {
            let changed_at = match &previous_timers.deploy_progress {
                Some((previous_deploy, changed_at)) if previous_deploy == deploy => *changed_at,
                _ => now,
            };
            (deploy.clone(), changed_at)
        });
        Some(Self { updated_at: now, unavailable_since, deploy_progress })
    }
}
