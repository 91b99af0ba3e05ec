//! The interface to the Auto Scaling group that runs the cluster, and the controller's cached view of that group.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use drystone_protocol::{HostId, Time};

/// An instance that disappears without terminating is removed from the view only after this many consecutive polls omit
/// it, because one response can be stale.
const MAX_MISSED_POLLS: u32 = 3;
/// A Spot warning comes two minutes before the interruption. An instance that outlives this TTL was not interrupted.
const SPOT_WARNING_TTL: Duration = Duration::from_mins(5);
/// The termination notice of an instance that has received a Spot warning.
pub const SPOT_NOTICE: &str = "a Spot interruption";

/// The cloud operations that the controller needs.
#[async_trait]
pub trait Fleet: Send + Sync {
    /// Polls the group. An error implies nothing about the state of any instance.
    async fn describe_group(&self) -> Result<Group>;
    /// Applies `action` to `instance`. It is idempotent, and only a later `describe_group` confirms its effect.
    async fn perform_action(&self, instance: &HostId, action: InstanceAction) -> Result<()>;
    async fn adjust_group(&self, adjustment: &GroupAdjustment) -> Result<()>;
}

/// The result of one poll of the group.
#[derive(Clone, Debug, Default)]
pub struct Group {
    pub name: String,
    pub desired_size: usize,
    pub zones: Vec<String>,
    /// The names of the suspended Auto Scaling processes.
    pub suspended_processes: BTreeSet<String>,
    pub instances: BTreeMap<HostId, Instance>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Instance {
    pub zone: String,
    pub rack: Option<String>,
    pub phase: InstancePhase,
    pub is_healthy: bool,
    /// Whether it has scale-in protection.
    pub is_protected: bool,
    /// Whether an instance refresh in progress will replace it.
    pub is_outdated: bool,
    /// The description of an imminent event that AWS has scheduled for it.
    pub notice: Option<String>,
}

/// Auto Scaling's lifecycle states, reduced to those that the controller distinguishes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum InstancePhase {
    #[default]
    Pending,
    /// The launch hook is open.
    PendingWait,
    InService,
    /// The termination hook is open. The host may be alive or dead.
    TerminatingWait,
    Terminating,
    /// The launch hook is open, and the instance is entering a warm pool.
    WarmingWait,
    /// In standby, detaching, in a warm pool, or in a state that this release does not recognize.
    OutOfService,
}

/// An operation on one instance.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum InstanceAction {
    CompleteLaunch,
    AbandonLaunch,
    ExtendLaunch,
    CompleteTermination,
    ExtendTermination,
    Protect,
    /// Removes scale-in protection, so that the group terminates this instance and no other.
    Unprotect,
    MarkUnhealthy,
    /// Starts termination. The group launches a replacement, and the termination hook drains this instance.
    Terminate,
}

/// An operation on the whole group.
#[derive(Clone, Debug, PartialEq)]
pub enum GroupAdjustment {
    /// Sets the desired size.
    Resize(usize),
    /// Suspends the named Auto Scaling processes.
    Suspend(Vec<String>),
    /// Resumes the named Auto Scaling processes.
    Resume(Vec<String>),
}

/// The group's state, merged from successive polls so that a stale response has no effect.
#[derive(Default)]
pub(crate) struct GroupView {
    pub group: Option<Group>,
    /// The error of the latest poll, if it failed.
    pub error: Option<String>,
    pub first_seen: BTreeMap<HostId, Time>,
    /// The number of consecutive polls that have omitted each instance.
    missed_polls: BTreeMap<HostId, u32>,
    spot_warning_times: BTreeMap<HostId, Time>,
}

impl InstancePhase {
    /// Converts the name of an Auto Scaling lifecycle state.
    pub fn from_state(state: &str) -> Self {
        match state {
            "Pending" | "Pending:Proceed" => Self::Pending,
            "Pending:Wait" => Self::PendingWait,
            "InService" => Self::InService,
            "Terminating:Wait" | "Warmed:Terminating:Wait" => Self::TerminatingWait,
            "Terminating" | "Terminating:Proceed" | "Terminated" => Self::Terminating,
            "Warmed:Pending:Wait" => Self::WarmingWait,
            _ => Self::OutOfService,
        }
    }

    /// Whether the instance has entered service, and may still be running.
    pub(crate) fn is_launched(self) -> bool {
        matches!(self, Self::InService | Self::TerminatingWait)
    }

    pub(crate) fn is_terminating(self) -> bool {
        matches!(self, Self::TerminatingWait | Self::Terminating)
    }
}

impl Group {
    /// Iterates over the instances that are in service and healthy.
    pub(crate) fn iter_in_service(&self) -> impl Iterator<Item = (&HostId, &Instance)> {
        self.instances.iter().filter(|(_, instance)| instance.phase == InstancePhase::InService && instance.is_healthy)
    }
}

impl GroupView {
    /// Records a Spot interruption warning for `instance`, and removes expired warnings.
    pub fn record_interruption(&mut self, instance: HostId, now: Time) {
        self.spot_warning_times.retain(|_, warning_time| now.duration_since(*warning_time) < SPOT_WARNING_TTL);
        self.spot_warning_times.insert(instance, now);
    }

    /// Describes the Spot interruption or scheduled event that is imminent for `instance`, if any.
    pub fn get_notice(&self, instance: &HostId, now: Time) -> Option<String> {
        if let Some(warning_time) = self.spot_warning_times.get(instance)
            && now.duration_since(*warning_time) < SPOT_WARNING_TTL
        {
            return Some(SPOT_NOTICE.to_owned());
        }
        self.group.as_ref()?.instances.get(instance)?.notice.clone()
    }

    /// Merges `poll_result` into the view. A failed poll keeps the previous state of the group.
    pub fn update(&mut self, poll_result: Result<Group, String>, now: Time) {
        let mut group = match poll_result {
            Ok(group) => group,
            Err(error) => {
                self.error = Some(error);
                return;
            }
        };

        let previous_instances = self.group.take().map(|previous| previous.instances).unwrap_or_default();
        let mut missed_polls = BTreeMap::new();
        for (id, previous) in previous_instances {
            // The launch timeout restarts when an instance leaves a warm pool or standby.
            if previous.phase == InstancePhase::OutOfService {
                self.first_seen.remove(&id);
            }

            let missed_count = self.missed_polls.get(&id).map_or(1, |count| count + 1);
            match group.instances.get_mut(&id) {
                // Termination is irreversible, so a response that shows the instance in service again is stale.
                Some(current) if previous.phase.is_terminating() && current.phase == InstancePhase::InService => {
                    *current = previous;
                }
                None if !previous.phase.is_terminating() && missed_count < MAX_MISSED_POLLS => {
                    missed_polls.insert(id.clone(), missed_count);
                    group.instances.insert(id, previous);
                }
                _ => {}
            }
        }

        self.first_seen =
            group.instances.keys().map(|id| (id.clone(), self.first_seen.get(id).copied().unwrap_or(now))).collect();
        self.group = Some(group);
        self.error = None;
        self.missed_polls = missed_polls;
    }
}
