//! Parses lifecycle events in each of their formats: Auto Scaling's own, an SNS envelope and an EventBridge event.

use drystone_protocol::admin::Hint;
use serde_json::Value;

/// Returns `None` for a test notification, an event of a group other than `group_name`, and unrecognized text.
pub(crate) fn parse_hint(text: &str, group_name: &str) -> Option<Hint> {
    let mut event: Value = serde_json::from_str(text).ok()?;
    // SNS wraps an event in an envelope when it delivers the event to a queue.
    if let Some(message) = event["Message"].as_str() {
        event = serde_json::from_str(message).ok()?;
    }
    if event["detail-type"] == "EC2 Spot Instance Interruption Warning" {
        return Some(Hint::Interrupted(event["detail"]["instance-id"].as_str()?.into()));
    }

    let detail = event.get("detail").unwrap_or(&event);
    let is_own_group = detail["AutoScalingGroupName"] == group_name;
    let is_test = detail["Event"] == "autoscaling:TEST_NOTIFICATION";
    (is_own_group && !is_test).then_some(Hint::Changed)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_event_format_yields_the_same_hint() {
        let raw_event =
            json!({"AutoScalingGroupName": "g", "LifecycleTransition": "autoscaling:EC2_INSTANCE_LAUNCHING", "New": 1});
        for event in
            [json!({"Type": "Notification", "Message": raw_event.to_string()}), json!({"detail": raw_event}), raw_event]
        {
            assert_eq!(parse_hint(&event.to_string(), "g"), Some(Hint::Changed));
            assert_eq!(parse_hint(&event.to_string(), "other"), None);
        }

        let spot_event =
            json!({"detail-type": "EC2 Spot Instance Interruption Warning", "detail": {"instance-id": "i-1"}});
        assert_eq!(parse_hint(&spot_event.to_string(), "g"), Some(Hint::Interrupted("i-1".into())));
    }

    #[test]
    fn test_notifications_and_malformed_input_yield_no_hint() {
        let test_notification = r#"{"AutoScalingGroupName": "g", "Event": "autoscaling:TEST_NOTIFICATION"}"#;
        for text in
            [test_notification, "", "[]", "7", r#"{"Message": "hello"}"#, r#"{"detail": null}"#, &"[".repeat(100_000)]
        {
            assert_eq!(parse_hint(text, "g"), None);
        }
    }
}
