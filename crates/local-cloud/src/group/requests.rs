//! The API requests that modify a group, and their validation.

use super::{Group, Instance, LifecycleHook, LifecycleState};

/// The message of a request that AWS rejects with the code `ValidationError`.
#[derive(Debug, PartialEq)]
pub struct ValidationError(pub String);

/// Identifies a lifecycle action by its token or by its instance's id.
#[derive(Clone, Copy)]
pub enum ActionRef<'a> {
    Token(&'a str),
    Instance(&'a str),
}

impl Group {
    /// Sets the sizes that are given, as `UpdateAutoScalingGroup` does. If `desired_capacity` is `None`, the current
    /// desired capacity is clamped to the new bounds.
    pub fn resize(
        &mut self,
        min_size: Option<usize>,
        max_size: Option<usize>,
        desired_capacity: Option<usize>,
    ) -> Result<(), ValidationError> {
        let min_size = min_size.unwrap_or(self.min_size);
        let max_size = max_size.unwrap_or(self.max_size);
        if min_size > max_size {
            return Err(ValidationError(format!(
                "Max bound, {max_size}, must be greater than or equal to min bound, {min_size}"
            )));
        }

        let desired_capacity = desired_capacity.unwrap_or(self.desired_capacity.clamp(min_size, max_size));
        if desired_capacity > max_size {
            return Err(ValidationError(format!(
                "New SetDesiredCapacity value {desired_capacity} is above max value {max_size} for the AutoScalingGroup."
            )));
        }
        if desired_capacity < min_size {
            return Err(ValidationError(format!(
                "New SetDesiredCapacity value {desired_capacity} is below min value {min_size} for the AutoScalingGroup."
            )));
        }

        self.min_size = min_size;
        self.max_size = max_size;
        self.desired_capacity = desired_capacity;
        Ok(())
    }

    /// Completes the action with the result `CONTINUE` if `should_continue`, otherwise with `ABANDON`.
    pub fn complete_lifecycle_action(
        &mut self,
        hook_name: &str,
        action_ref: ActionRef<'_>,
        should_continue: bool,
    ) -> Result<(), ValidationError> {
        self.find_waiting_instance(hook_name, action_ref)?.complete_action(should_continue);
        Ok(())
    }

    pub fn record_heartbeat(
        &mut self,
        hook_name: &str,
        action_ref: ActionRef<'_>,
        now: u64,
    ) -> Result<(), ValidationError> {
        let instance = self.find_waiting_instance(hook_name, action_ref)?;
        if let Some(action) = &mut instance.action {
            action.last_heartbeat_at = now;
        }
        Ok(())
    }

    /// Sets scale-in protection on all of `ids`, or on none if any of them is not `InService`.
    pub fn set_protection(&mut self, ids: &[&str], protected: bool) -> Result<(), ValidationError> {
        for id in ids {
            if self.get_instance_mut(id)?.state != LifecycleState::InService {
                return Err(ValidationError(format!(
                    "The instance {id} is not in InService or EnteringStandby or Standby."
                )));
            }
        }

        for instance in &mut self.instances {
            if ids.contains(&instance.id.as_str()) {
                instance.protected = protected;
            }
        }
        Ok(())
    }

    pub fn set_health(&mut self, id: &str, healthy: bool) -> Result<(), ValidationError> {
        let instance = self.get_instance_mut(id)?;
        if healthy && !instance.state.is_active() {
            return Err(ValidationError(format!("The instance {id} is already terminating.")));
        }
        instance.healthy = healthy;
        Ok(())
    }

    /// Terminates the instance even if it is protected from scale-in.
    pub fn terminate_instance(&mut self, id: &str, decrement_capacity: bool) -> Result<(), ValidationError> {
        if self.get_instance_mut(id)?.state.is_active() && decrement_capacity {
            self.resize(None, None, Some(self.desired_capacity.saturating_sub(1)))?;
        }
        self.get_instance_mut(id)?.terminate();
        Ok(())
    }

    pub fn get_instance_mut(&mut self, id: &str) -> Result<&mut Instance, ValidationError> {
        self.instances.iter_mut().find(|instance| instance.id == id).ok_or_else(|| {
            ValidationError(format!("Instance Id not found - No managed instance found for instance ID: {id}"))
        })
    }

    pub fn enter_standby(&mut self, id: &str, decrement_capacity: bool) -> Result<(), ValidationError> {
        self.check_state(id, LifecycleState::InService)?;
        self.resize(None, None, Some(self.desired_capacity.saturating_sub(decrement_capacity.into())))?;
        self.get_instance_mut(id)?.state = LifecycleState::Standby;
        Ok(())
    }

    pub fn exit_standby(&mut self, id: &str) -> Result<(), ValidationError> {
        self.check_state(id, LifecycleState::Standby)?;
        self.resize(None, None, Some(self.desired_capacity + 1))?;
        self.get_instance_mut(id)?.state = LifecycleState::Pending;
        Ok(())
    }

    /// Updates one of the group's two hooks; it cannot create a hook. An empty `target_arn` removes the target.
    pub fn put_hook(
        &mut self,
        name: &str,
        heartbeat_timeout_seconds: Option<u64>,
        target_arn: Option<String>,
    ) -> Result<(), ValidationError> {
        if heartbeat_timeout_seconds.is_some_and(|seconds| !(30..=7200).contains(&seconds)) {
            return Err(ValidationError("HeartbeatTimeout must be from 30 to 7200".to_owned()));
        }

        let hook = self.get_hook_mut(name)?;
        hook.heartbeat_timeout_seconds = heartbeat_timeout_seconds.unwrap_or(hook.heartbeat_timeout_seconds);
        hook.target_arn = target_arn.or(hook.target_arn.take()).filter(|arn| !arn.is_empty());
        Ok(())
    }

    fn get_hook_mut(&mut self, name: &str) -> Result<&mut LifecycleHook, ValidationError> {
        let hook = [&mut self.launch_hook, &mut self.termination_hook].into_iter().find(|hook| hook.name == name);
        hook.ok_or_else(|| {
            ValidationError(format!("No Lifecycle Hook found with name '{name}' for group '{}'", self.name))
        })
    }

    fn check_state(&mut self, id: &str, expected_state: LifecycleState) -> Result<(), ValidationError> {
        if self.get_instance_mut(id)?.state != expected_state {
            return Err(ValidationError(format!("The instance {id} is not in {}.", expected_state.as_str())));
        }
        Ok(())
    }

    /// Finds the instance whose lifecycle action belongs to the hook `hook_name` and matches `action_ref`.
    fn find_waiting_instance(
        &mut self,
        hook_name: &str,
        action_ref: ActionRef<'_>,
    ) -> Result<&mut Instance, ValidationError> {
        self.get_hook_mut(hook_name)?;
        let is_termination_hook = hook_name == self.termination_hook.name;
        let is_waiting_on_hook = |instance: &Instance| {
            instance.action.is_some() && (instance.state == LifecycleState::TerminatingWait) == is_termination_hook
        };
        let is_referenced = |instance: &Instance| match action_ref {
            ActionRef::Token(token) => instance.action.as_ref().is_some_and(|action| action.token == token),
            ActionRef::Instance(id) => instance.id == id,
        };

        let instance =
            self.instances.iter_mut().find(|instance| is_waiting_on_hook(instance) && is_referenced(instance));
        instance.ok_or_else(|| {
            ValidationError(match action_ref {
                ActionRef::Token(token) => format!("No active Lifecycle Action found with token {token}"),
                ActionRef::Instance(id) => format!("No active Lifecycle Action found with instance ID {id}"),
            })
        })
    }
}
