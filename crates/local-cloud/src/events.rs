//! Publishes each lifecycle hook's notifications to its SQS queue or SNS topic on an emulator.

use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::group::{Group, LifecycleState};
use crate::{ACCOUNT_ID, REGION};

/// The delay of a duplicate delivery, which `FaultConfig::unreliable_events` injects.
const DUPLICATE_DELAY: Duration = Duration::from_secs(3);

pub(crate) struct EventPublisher {
    http_client: reqwest::Client,
    /// The URL of the SNS and SQS emulator.
    endpoint: String,
    /// Deduplication keys of the notifications already published: the hook name and target ARN for a test
    /// notification, and the token for a lifecycle action.
    published_keys: HashSet<String>,
}

impl EventPublisher {
    pub fn new(endpoint: String) -> Result<Self> {
        Ok(Self {
            http_client: reqwest::Client::builder().no_proxy().tls_certs_only([]).build()?,
            endpoint,
            published_keys: HashSet::new(),
        })
    }

    /// Publishes a notification for each hook target and lifecycle action in `group` that is new since the last call.
    pub fn publish_new_events(&mut self, group: &Group) {
        let mut notifications = Vec::new();
        for (hook, transition) in [(&group.launch_hook, "LAUNCHING"), (&group.termination_hook, "TERMINATING")] {
            let Some(target_arn) = &hook.target_arn else { continue };
            let test_message = json!({"Event": "autoscaling:TEST_NOTIFICATION"});
            notifications.push((format!("{} {target_arn}", hook.name), target_arn, test_message));

            let is_termination_hook = transition == "TERMINATING";
            for instance in &group.instances {
                let Some(action) = &instance.action else { continue };
                let is_terminating = instance.state == LifecycleState::TerminatingWait;
                if is_terminating != is_termination_hook {
                    continue;
                }
                let message = json!({
                    "LifecycleHookName": hook.name,
                    "LifecycleTransition": format!("autoscaling:EC2_INSTANCE_{transition}"),
                    "LifecycleActionToken": action.token,
                    "EC2InstanceId": instance.id,
                });
                notifications.push((action.token.clone(), target_arn, message));
            }
        }

        for (key, target_arn, message) in &notifications {
            if !self.published_keys.contains(key) {
                self.publish_event(group, target_arn, message.clone());
            }
        }
        self.published_keys = notifications.into_iter().map(|(key, ..)| key).collect();
    }

    fn publish_event(&self, group: &Group, target_arn: &str, mut message: Value) {
        message["Service"] = "AWS Auto Scaling".into();
        message["AccountId"] = ACCOUNT_ID.into();
        message["AutoScalingGroupName"] = group.name.clone().into();
        message["RequestId"] = uuid::Uuid::new_v4().to_string().into();
        message["Time"] = humantime::format_rfc3339_millis(SystemTime::now()).to_string().into();

        let is_dropped = fastrand::f64() < group.faults.unreliable_events;
        let is_duplicated = fastrand::f64() < group.faults.unreliable_events;
        if !is_dropped {
            self.spawn_delivery(target_arn, &message, Duration::ZERO);
        }
        if is_duplicated {
            self.spawn_delivery(target_arn, &message, DUPLICATE_DELAY);
        }
    }

    fn spawn_delivery(&self, target_arn: &str, message: &Value, delay: Duration) {
        let request = self.build_request(target_arn, &message.to_string());
        tokio::spawn(async move {
            tokio::time::sleep(delay).await;
            let result = async { anyhow::Ok(request?.send().await?.error_for_status()?) }.await;
            if let Err(error) = result {
                tracing::warn!("the local cloud cannot publish an event: {error:#}");
            }
        });
    }

    fn build_request(&self, target_arn: &str, message: &str) -> Result<reqwest::RequestBuilder> {
        let arn_fields: Vec<&str> = target_arn.split(':').collect();
        let [_, _, service, _, account_id, resource_name] = <[&str; 6]>::try_from(arn_fields)
            .ok()
            .with_context(|| format!("notification target {target_arn} is not an ARN"))?;
        let queue_url = format!("{}/{account_id}/{resource_name}", self.endpoint.trim_end_matches('/'));
        let form = match service {
            "sns" => [("Action", "Publish"), ("Version", "2010-03-31"), ("TopicArn", target_arn), ("Message", message)],
            _ => [
                ("Action", "SendMessage"),
                ("Version", "2012-11-05"),
                ("QueueUrl", &queue_url),
                ("MessageBody", message),
            ],
        };

        // Emulators do not verify the signature, but they read the service and the region from its credential scope.
        let authorization = format!(
            "AWS4-HMAC-SHA256 Credential=testing/20200101/{REGION}/{service}/aws4_request, SignedHeaders=host, Signature=0"
        );
        Ok(self.http_client.post(&self.endpoint).header("authorization", authorization).form(&form))
    }
}
