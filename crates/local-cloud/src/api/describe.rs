//! The read-only Auto Scaling actions.

use super::{ApiError, Query, Xml, format_zone_id};
use crate::group::{Group, Instance, InstanceRefresh, LifecycleHook};
use crate::{ACCOUNT_ID, REGION};

const DEFAULT_PAGE_SIZE: usize = 50;

pub fn handle_action(action: &str, query: &Query, group: &Group) -> Result<Xml, ApiError> {
    query.check_group_name(group)?;
    let mut items = Vec::new();
    let list_name = match action {
        "DescribeAutoScalingGroups" => {
            if is_selected(query, "AutoScalingGroupNames", &group.name) {
                items.push(describe_group(group));
            }
            "AutoScalingGroups"
        }
        "DescribeAutoScalingInstances" => {
            for instance in &group.instances {
                if !instance.state.is_warm() && is_selected(query, "InstanceIds", &instance.id) {
                    items.push(describe_instance(instance, true).with_text("AutoScalingGroupName", &group.name));
                }
            }
            "AutoScalingInstances"
        }
        "DescribeWarmPool" => {
            let warm_instances = group.instances.iter().filter(|instance| instance.state.is_warm());
            items.extend(warm_instances.map(|instance| describe_instance(instance, false)));
            "Instances"
        }
        "DescribeInstanceRefreshes" => {
            if let Some(refresh) = &group.refresh {
                items.push(describe_refresh(group, refresh));
            }
            "InstanceRefreshes"
        }
        "DescribeLifecycleHooks" => {
            for (hook, transition) in [(&group.launch_hook, "LAUNCHING"), (&group.termination_hook, "TERMINATING")] {
                if is_selected(query, "LifecycleHookNames", &hook.name) {
                    items.push(describe_hook(group, hook, transition));
                }
            }
            // This action is not paginated.
            return Ok(Xml::new().with_list("LifecycleHooks", "member", items));
        }
        _ => return Err(ApiError::from_unknown_action(action)),
    };

    let (page, next_token) = query.select_page(items, "MaxRecords", DEFAULT_PAGE_SIZE, group.faults.short_pages)?;
    Ok(Xml::new().with_list(list_name, "member", page).with_optional_text("NextToken", next_token))
}

/// Returns whether the list parameter `parameter` is empty or contains `name`.
fn is_selected(query: &Query, parameter: &str, name: &str) -> bool {
    let names = query.get_list(&format!("{parameter}.member"));
    names.is_empty() || names.contains(&name)
}

fn describe_group(group: &Group) -> Xml {
    let name = &group.name;
    let arn = format!(
        "arn:aws:autoscaling:{REGION}:{ACCOUNT_ID}:autoScalingGroup:{}:autoScalingGroupName/{name}",
        uuid::Uuid::nil()
    );
    let suspended_processes =
        group.suspended_processes.iter().map(|process| Xml::new().with_text("ProcessName", process));
    let instances = group.instances.iter().filter(|instance| !instance.state.is_warm());

    let mut xml = Xml::new();
    if let Some(size) = group.warm_pool_size {
        let configuration = Xml::new().with_text("MinSize", size).with_text("PoolState", "Running");
        xml = xml.with_child("WarmPoolConfiguration", configuration);
    }
    xml.with_text("AutoScalingGroupName", name)
        .with_text("AutoScalingGroupARN", arn)
        .with_text("MinSize", group.min_size)
        .with_text("MaxSize", group.max_size)
        .with_text("DesiredCapacity", group.desired_capacity)
        .with_text("DefaultCooldown", 0)
        .with_list("AvailabilityZones", "member", group.zones.iter().map(Xml::from_text))
        .with_list("SuspendedProcesses", "member", suspended_processes)
        .with_text("HealthCheckType", "EC2")
        .with_text("HealthCheckGracePeriod", 0)
        .with_text("NewInstancesProtectedFromScaleIn", true)
        .with_optional_text("PlacementGroup", group.racks_per_zone.map(|_| name))
        .with_time("CreatedTime", group.created_at)
        .with_list("Instances", "member", instances.map(|instance| describe_instance(instance, false)))
}

/// `uppercase_health` is for `DescribeAutoScalingInstances`, where AWS returns `HealthStatus` in upper case.
fn describe_instance(instance: &Instance, uppercase_health: bool) -> Xml {
    let health = if instance.healthy { "Healthy" } else { "Unhealthy" };
    Xml::new()
        .with_text("InstanceId", &instance.id)
        .with_text("AvailabilityZone", &instance.zone)
        .with_text("AvailabilityZoneId", format_zone_id(&instance.zone))
        .with_text("LifecycleState", instance.state.as_str())
        .with_text("HealthStatus", if uppercase_health { health.to_uppercase() } else { health.to_owned() })
        .with_text("ProtectedFromScaleIn", instance.protected)
}

fn describe_hook(group: &Group, hook: &LifecycleHook, transition: &str) -> Xml {
    Xml::new()
        .with_text("LifecycleHookName", &hook.name)
        .with_text("AutoScalingGroupName", &group.name)
        .with_text("LifecycleTransition", format!("autoscaling:EC2_INSTANCE_{transition}"))
        .with_text("HeartbeatTimeout", hook.heartbeat_timeout_seconds)
        .with_text("GlobalTimeout", hook.get_global_timeout_seconds())
        .with_text("DefaultResult", "ABANDON")
        .with_optional_text("NotificationTargetARN", hook.target_arn.as_ref())
}

fn describe_refresh(group: &Group, refresh: &InstanceRefresh) -> Xml {
    Xml::new()
        .with_text("InstanceRefreshId", refresh.started_at)
        .with_text("AutoScalingGroupName", &group.name)
        .with_text("Status", if refresh.finished_at.is_some() { "Successful" } else { "InProgress" })
        .with_time("StartTime", refresh.started_at)
}
