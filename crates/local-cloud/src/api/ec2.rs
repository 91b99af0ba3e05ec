//! The EC2 actions.

use axum::http::StatusCode;

use super::{ApiError, Query, Xml, format_zone_id};
use crate::ACCOUNT_ID;
use crate::group::{Group, Instance, ScheduledEvent};

pub const VERSION: &str = "2016-11-15";
pub const NAMESPACE: &str = "http://ec2.amazonaws.com/doc/2016-11-15/";
const DEFAULT_PAGE_SIZE: usize = 1000;

pub fn handle_action(action: &str, query: &Query, group: &Group) -> Result<Xml, ApiError> {
    let (list_name, describe_item): (&str, fn(&Instance, &Group) -> Xml) = match action {
        "DescribeInstances" => ("reservationSet", describe_reservation),
        "DescribeInstanceStatus" => ("instanceStatusSet", |instance, _| describe_status(instance)),
        _ => return Err(ApiError::from_unknown_action(action)),
    };

    let instances = select_instances(query, group)?;
    if instances.iter().any(|instance| group.faults.unavailable_zones.contains(&instance.zone)) {
        return Err(ApiError::new("Unavailable", "The zone is impaired").with_status(StatusCode::SERVICE_UNAVAILABLE));
    }

    let (page, next_token) = query.select_page(instances, "MaxResults", DEFAULT_PAGE_SIZE, group.faults.short_pages)?;
    let items = page.into_iter().map(|instance| describe_item(instance, group));
    Ok(Xml::new().with_list(list_name, "item", items).with_optional_text("nextToken", next_token))
}

fn describe_reservation(instance: &Instance, group: &Group) -> Xml {
    Xml::new().with_text("reservationId", instance.id.replacen('i', "r", 1)).with_text("ownerId", ACCOUNT_ID).with_list(
        "instancesSet",
        "item",
        [describe_instance(instance, group)],
    )
}

fn describe_status(instance: &Instance) -> Xml {
    Xml::new().with_text("instanceId", &instance.id).with_text("availabilityZone", &instance.zone).with_list(
        "eventsSet",
        "item",
        instance.notices.scheduled_event.iter().map(describe_event),
    )
}

fn describe_event(event: &ScheduledEvent) -> Xml {
    Xml::new()
        .with_text("code", &event.code)
        .with_text("description", "Scheduled by the local cloud")
        .with_time("notBefore", event.not_before)
}

/// Applies the `InstanceId` and `Filter` parameters. An unknown id in `InstanceId` fails the whole call, whereas an
/// unknown id in a filter matches nothing.
fn select_instances<'a>(query: &Query, group: &'a Group) -> Result<Vec<&'a Instance>, ApiError> {
    let ids = query.get_list("InstanceId");
    if let Some(unknown_id) = ids.iter().find(|id| group.instances.iter().all(|instance| instance.id != **id)) {
        let message = format!("The instance ID '{unknown_id}' does not exist");
        return Err(ApiError::new("InvalidInstanceID.NotFound", message));
    }
    if !ids.is_empty() && query.get("MaxResults").is_some() {
        return Err(ApiError::new(
            "InvalidParameterCombination",
            "The parameter instancesSet cannot be used with the parameter maxResults",
        ));
    }

    let mut instances: Vec<&Instance> =
        group.instances.iter().filter(|instance| ids.is_empty() || ids.contains(&instance.id.as_str())).collect();
    for filter_number in 1_u32.. {
        let Some(name) = query.get(&format!("Filter.{filter_number}.Name")) else { break };
        let get_field: for<'b> fn(&'b Instance, &'b Group) -> &'b str = match name {
            "instance-id" => |instance, _| &instance.id,
            "availability-zone" => |instance, _| &instance.zone,
            "instance-state-name" => |instance, _| get_state_code_and_name(instance).1,
            "tag:aws:autoscaling:groupName" => |_, group| &group.name,
            _ => return Err(ApiError::new("InvalidParameterValue", format!("The filter '{name}' is invalid"))),
        };
        let values = query.get_list(&format!("Filter.{filter_number}.Value"));
        instances.retain(|instance| values.contains(&get_field(instance, group)));
    }
    Ok(instances)
}

fn get_state_code_and_name(instance: &Instance) -> (u32, &'static str) {
    if instance.running { (16, "running") } else { (48, "terminated") }
}

fn describe_instance(instance: &Instance, group: &Group) -> Xml {
    let placement = Xml::new()
        .with_text("availabilityZone", &instance.zone)
        .with_text("availabilityZoneId", format_zone_id(&instance.zone))
        .with_text("groupName", instance.rack.map_or("", |_| &group.name))
        .with_optional_text("partitionNumber", instance.rack);
    let (state_code, state_name) = get_state_code_and_name(instance);
    let group_tag = Xml::new().with_text("key", "aws:autoscaling:groupName").with_text("value", &group.name);

    Xml::new()
        .with_text("instanceId", &instance.id)
        .with_child("instanceState", Xml::new().with_text("code", state_code).with_text("name", state_name))
        .with_text("privateIpAddress", "127.0.0.1")
        .with_time("launchTime", instance.launched_at)
        .with_child("placement", placement)
        .with_list("tagSet", "item", [group_tag])
}
