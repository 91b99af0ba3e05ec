//! An instance and its lifecycle state machine.

use serde::{Deserialize, Serialize};

use super::LifecycleHook;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Instance {
    pub id: String,
    pub zone: String,
    pub rack: Option<u32>,
    pub state: LifecycleState,
    pub healthy: bool,
    /// Whether the instance is protected from scale-in.
    pub protected: bool,
    /// False once the machine has failed or been interrupted.
    pub running: bool,
    /// The machine runs, but its agent never starts.
    #[serde(rename = "broken")]
    pub has_broken_image: bool,
    #[serde(rename = "launched")]
    pub launched_at: u64,
    /// The lifecycle action that the instance is waiting on.
    pub action: Option<LifecycleAction>,
    #[serde(rename = "fate")]
    pub notices: InstanceNotices,
}

/// A lifecycle action that has neither been completed nor timed out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LifecycleAction {
    pub token: String,
    #[serde(rename = "opened")]
    pub(super) started_at: u64,
    #[serde(rename = "extended")]
    pub(super) last_heartbeat_at: u64,
}

/// The interruptions that AWS has announced for an instance.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct InstanceNotices {
    /// The time at which a Spot interruption stops the machine.
    pub interrupted_at: Option<u64>,
    #[serde(rename = "event")]
    pub scheduled_event: Option<ScheduledEvent>,
}

/// An EC2 scheduled event. The group marks the instance unhealthy at `not_before`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ScheduledEvent {
    pub code: String,
    pub not_before: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum LifecycleState {
    Pending,
    PendingWait,
    InService,
    Standby,
    Terminating,
    TerminatingWait,
    TerminatingProceed,
    WarmPending,
    WarmPendingWait,
    Warm,
}

impl LifecycleState {
    /// Returns the state's name in the Auto Scaling API.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pending => "Pending",
            Self::PendingWait => "Pending:Wait",
            Self::InService => "InService",
            Self::Standby => "Standby",
            Self::Terminating => "Terminating",
            Self::TerminatingWait => "Terminating:Wait",
            Self::TerminatingProceed => "Terminating:Proceed",
            Self::WarmPending => "Warmed:Pending",
            Self::WarmPendingWait => "Warmed:Pending:Wait",
            Self::Warm => "Warmed:Running",
        }
    }

    pub fn is_warm(self) -> bool {
        matches!(self, Self::WarmPending | Self::WarmPendingWait | Self::Warm)
    }

    /// Returns whether an instance in this state counts towards the desired capacity.
    pub(super) fn is_active(self) -> bool {
        matches!(self, Self::Pending | Self::PendingWait | Self::InService)
    }
}

impl LifecycleAction {
    fn is_timed_out(&self, hook: &LifecycleHook, now: u64) -> bool {
        let heartbeat_deadline = self.last_heartbeat_at + hook.heartbeat_timeout_seconds * 1000;
        let global_deadline = self.started_at + hook.get_global_timeout_seconds() * 1000;
        now >= heartbeat_deadline.min(global_deadline)
    }
}

impl Instance {
    /// Makes at most one state transition. `hook` supplies the timeouts of the current lifecycle action, if any.
    pub(super) fn advance_state(
        &mut self,
        hook: &LifecycleHook,
        replace_unhealthy: bool,
        rng: &mut fastrand::Rng,
        now: u64,
    ) {
        let is_interrupted = self.notices.interrupted_at.is_some_and(|interrupted_at| now >= interrupted_at);
        let is_event_due = self.notices.scheduled_event.as_ref().is_some_and(|event| now >= event.not_before);
        self.running &= !is_interrupted;
        self.healthy &= self.running && !is_event_due;

        let is_replaceable = self.state.is_active() || self.state.is_warm();
        if is_replaceable && !self.healthy && replace_unhealthy {
            self.terminate();
            return;
        }

        self.state = match self.state {
            LifecycleState::Pending => LifecycleState::PendingWait,
            LifecycleState::WarmPending => LifecycleState::WarmPendingWait,
            LifecycleState::Terminating => LifecycleState::TerminatingWait,
            _ => {
                if self.action.as_ref().is_some_and(|action| action.is_timed_out(hook, now)) {
                    self.complete_action(false);
                }
                return;
            }
        };
        let token = uuid::Builder::from_random_bytes(rng.u128(..).to_le_bytes()).into_uuid().to_string();
        self.action = Some(LifecycleAction { token, started_at: now, last_heartbeat_at: now });
    }

    pub(super) fn terminate(&mut self) {
        if !matches!(self.state, LifecycleState::TerminatingWait | LifecycleState::TerminatingProceed) {
            self.state = LifecycleState::Terminating;
            self.action = None;
        }
    }

    /// Ends the lifecycle action with the result `CONTINUE` if `should_continue`, otherwise with `ABANDON`.
    pub(super) fn complete_action(&mut self, should_continue: bool) {
        self.action = None;
        match self.state {
            LifecycleState::TerminatingWait => self.state = LifecycleState::TerminatingProceed,
            LifecycleState::PendingWait if should_continue => {
                self.state = LifecycleState::InService;
                self.protected = true;
            }
            LifecycleState::WarmPendingWait if should_continue => self.state = LifecycleState::Warm,
            _ => self.terminate(),
        }
    }
}
