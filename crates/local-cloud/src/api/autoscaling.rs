//! The Auto Scaling actions that modify the group.

use drystone_protocol::get_unix_millis;

use super::{ApiError, Query, Xml};
use crate::group::{ActionRef, Group, ProtectedInstancePolicy, ValidationError};

pub const NAMESPACE: &str = "http://autoscaling.amazonaws.com/doc/2011-01-01/";

pub fn handle_action(action: &str, query: &Query, group: &mut Group) -> Result<Xml, ApiError> {
    query.check_group_name(group)?;
    match action {
        "SetDesiredCapacity" => group.resize(None, None, Some(query.parse_required("DesiredCapacity")?))?,
        "UpdateAutoScalingGroup" => {
            let min_size = query.parse_optional("MinSize")?;
            let max_size = query.parse_optional("MaxSize")?;
            let desired_capacity = query.parse_optional("DesiredCapacity")?;
            group.resize(min_size, max_size, desired_capacity)?;
        }
        "CompleteLifecycleAction" => {
            let hook_name: String = query.parse_required("LifecycleHookName")?;
            let action_ref = parse_action_ref(query)?;
            let should_continue = parse_binary_enum(query, "LifecycleActionResult", "CONTINUE", "ABANDON")?;
            group.complete_lifecycle_action(&hook_name, action_ref, should_continue)?;
        }
        "RecordLifecycleActionHeartbeat" => {
            let hook_name: String = query.parse_required("LifecycleHookName")?;
            group.record_heartbeat(&hook_name, parse_action_ref(query)?, get_unix_millis())?;
        }
        "SetInstanceProtection" => {
            let instance_ids = query.get_list("InstanceIds.member");
            group.set_protection(&instance_ids, query.parse_required("ProtectedFromScaleIn")?)?;
        }
        "SetInstanceHealth" => {
            let instance_id: String = query.parse_required("InstanceId")?;
            let is_healthy = parse_binary_enum(query, "HealthStatus", "Healthy", "Unhealthy")?;
            group.set_health(&instance_id, is_healthy)?;
        }
        "TerminateInstanceInAutoScalingGroup" => return terminate_instance(query, group),
        "EnterStandby" => {
            let decrement_capacity = query.parse_required("ShouldDecrementDesiredCapacity")?;
            for instance_id in query.get_list("InstanceIds.member") {
                group.enter_standby(instance_id, decrement_capacity)?;
            }
        }
        "ExitStandby" => {
            for instance_id in query.get_list("InstanceIds.member") {
                group.exit_standby(instance_id)?;
            }
        }
        "PutLifecycleHook" => {
            let hook_name: String = query.parse_required("LifecycleHookName")?;
            let heartbeat_timeout_seconds = query.parse_optional("HeartbeatTimeout")?;
            let target_arn = query.parse_optional("NotificationTargetARN")?;
            group.put_hook(&hook_name, heartbeat_timeout_seconds, target_arn)?;
        }
        "SuspendProcesses" => {
            let processes = query.get_list("ScalingProcesses.member");
            group.suspended_processes.extend(processes.into_iter().map(str::to_owned));
        }
        "ResumeProcesses" => {
            for process in query.get_list("ScalingProcesses.member") {
                group.suspended_processes.remove(process);
            }
        }
        "PutWarmPool" => {
            let min_size: Option<usize> = query.parse_optional("MinSize")?;
            group.warm_pool_size = Some(min_size.unwrap_or(0).min(group.max_size));
        }
        "StartInstanceRefresh" => return start_instance_refresh(query, group),
        _ => return Err(ApiError::from_unknown_action(action)),
    }
    Ok(Xml::new())
}

fn terminate_instance(query: &Query, group: &mut Group) -> Result<Xml, ApiError> {
    let instance_id: String = query.parse_required("InstanceId")?;
    group.terminate_instance(&instance_id, query.parse_required("ShouldDecrementDesiredCapacity")?)?;

    let activity = Xml::new()
        .with_text("ActivityId", uuid::Uuid::new_v4())
        .with_text("AutoScalingGroupName", &group.name)
        .with_text("Description", format!("Terminating EC2 instance: {instance_id}"))
        .with_text("Cause", "Terminated in response to a user request")
        .with_time("StartTime", get_unix_millis())
        .with_text("StatusCode", "InProgress");
    Ok(Xml::new().with_child("Activity", activity))
}

fn start_instance_refresh(query: &Query, group: &mut Group) -> Result<Xml, ApiError> {
    let max_healthy_percentage: Option<u32> = query.parse_optional("Preferences.MaxHealthyPercentage")?;
    let launch_first = max_healthy_percentage.is_some_and(|percentage| percentage > 100);

    let policy_parameter = "Preferences.ScaleInProtectedInstances";
    let should_wait =
        query.get(policy_parameter).is_none() || parse_binary_enum(query, policy_parameter, "Wait", "Refresh")?;
    let policy = if should_wait { ProtectedInstancePolicy::Wait } else { ProtectedInstancePolicy::Refresh };

    let now = get_unix_millis();
    group
        .start_refresh(launch_first, policy, now)
        .map_err(|ValidationError(message)| ApiError::new("InstanceRefreshInProgress", message))?;
    Ok(Xml::new().with_text("InstanceRefreshId", now))
}

/// Parses the required parameter `name`, whose only valid values are `true_value` and `false_value`.
fn parse_binary_enum(query: &Query, name: &str, true_value: &str, false_value: &str) -> Result<bool, ValidationError> {
    let value: String = query.parse_required(name)?;
    if value != true_value && value != false_value {
        return Err(ValidationError(format!("Valid values for {name} are: {true_value}, {false_value}")));
    }
    Ok(value == true_value)
}

fn parse_action_ref(query: &Query) -> Result<ActionRef<'_>, ValidationError> {
    if let Some(token) = query.get("LifecycleActionToken") {
        return Ok(ActionRef::Token(token));
    }
    if let Some(instance_id) = query.get("InstanceId") {
        return Ok(ActionRef::Instance(instance_id));
    }
    Err(ValidationError("Either a lifecycle action token or an instance ID must be specified".to_owned()))
}
