//! Instance refresh, which replaces one instance at a time.
//!
//! It does not wait for termination hooks to complete, which is the harder case for the controller.

use serde::{Deserialize, Serialize};

use super::{Group, Instance, ValidationError};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InstanceRefresh {
    #[serde(rename = "started")]
    pub started_at: u64,
    #[serde(rename = "finished")]
    pub finished_at: Option<u64>,
    /// Each replacement is in service before the instance that it replaces is terminated.
    pub launch_first: bool,
    #[serde(rename = "protected")]
    pub protected_policy: ProtectedInstancePolicy,
}

/// How a refresh treats instances that are protected from scale-in: AWS's `ScaleInProtectedInstances`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum ProtectedInstancePolicy {
    Wait,
    Refresh,
}

impl Group {
    pub fn start_refresh(
        &mut self,
        launch_first: bool,
        protected_policy: ProtectedInstancePolicy,
        now: u64,
    ) -> Result<(), ValidationError> {
        if self.refresh.as_ref().is_some_and(|refresh| refresh.finished_at.is_none()) {
            return Err(ValidationError("An Instance Refresh is already in progress".to_owned()));
        }
        self.refresh = Some(InstanceRefresh { started_at: now, finished_at: None, launch_first, protected_policy });
        Ok(())
    }

    /// Terminates at most one outdated instance. Returns how many instances to run above the desired capacity.
    pub(super) fn advance_refresh(&mut self, now: u64) -> usize {
        let Some(refresh) = self.refresh.clone().filter(|refresh| refresh.finished_at.is_none()) else { return 0 };
        let is_outdated = |instance: &Instance| instance.launched_at < refresh.started_at;
        let ignores_protection = refresh.protected_policy == ProtectedInstancePolicy::Refresh;
        let is_replaceable = |instance: &Instance| is_outdated(instance) && (ignores_protection || !instance.protected);
        let surge_capacity = usize::from(refresh.launch_first);

        if !self.has_pending_launch()
            && self.count_active_instances() >= self.desired_capacity + surge_capacity
            && let Some(index) = self.find_termination_candidate(is_replaceable)
        {
            self.instances[index].terminate();
        }
        if self.iter_active_instances().any(is_outdated) {
            return surge_capacity;
        }

        if !self.has_pending_launch() && self.count_active_instances() >= self.desired_capacity {
            self.refresh = Some(InstanceRefresh { finished_at: Some(now), ..refresh });
        }
        0
    }
}
