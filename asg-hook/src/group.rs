//! Implements [`Fleet`] with the Auto Scaling API.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use async_trait::async_trait;
use aws_config::SdkConfig;
use aws_sdk_autoscaling::Client;
use aws_sdk_autoscaling::types::InstanceRefreshStatus;
use drystone_controller::fleet::{Fleet, Group, GroupAdjustment, Instance, InstanceAction, InstancePhase};
use drystone_protocol::HostId;

use crate::aws::convert_sdk_error;
use crate::ec2::InstanceDetailsCache;

/// The number of consecutive polls that an error from `DescribeInstanceRefreshes` can fail.
const MAX_REFRESH_LOOKUP_FAILURES: u64 = 4;

/// A client for one Auto Scaling group.
pub struct AutoScalingGroup {
    client: Client,
    instance_details: InstanceDetailsCache,
    name: String,
    launch_hook: String,
    termination_hook: String,
    refresh_lookup_failures: AtomicU64,
}

impl AutoScalingGroup {
    /// Only `launch_hook` and `termination_hook` are ever completed, so the group can have hooks for other purposes.
    pub fn new(config: &SdkConfig, name: String, launch_hook: String, termination_hook: String) -> Self {
        Self {
            client: Client::new(config),
            instance_details: InstanceDetailsCache::new(config),
            name,
            launch_hook,
            termination_hook,
            refresh_lookup_failures: 0.into(),
        }
    }

    /// Identifies the lifecycle action by `instance_id`, because the event that has the action's token may never arrive.
    async fn complete_hook(&self, hook_name: &str, instance_id: &str, result: &str) -> Result<()> {
        let request = self
            .client
            .complete_lifecycle_action()
            .auto_scaling_group_name(&self.name)
            .lifecycle_hook_name(hook_name)
            .instance_id(instance_id)
            .lifecycle_action_result(result);
        request.send().await.map_err(convert_sdk_error)?;
        Ok(())
    }

    async fn extend_hook(&self, hook_name: &str, instance_id: &str) -> Result<()> {
        let request = self
            .client
            .record_lifecycle_action_heartbeat()
            .auto_scaling_group_name(&self.name)
            .lifecycle_hook_name(hook_name)
            .instance_id(instance_id);
        request.send().await.map_err(convert_sdk_error)?;
        Ok(())
    }

    /// Returns the start time of the running instance refresh, if any, in Unix milliseconds.
    async fn fetch_refresh_start(&self) -> Result<Option<i64>> {
        let request = self.client.describe_instance_refreshes().auto_scaling_group_name(&self.name).max_records(1);
        let mut pages = request.into_paginator().send();
        while let Some(page) = pages.try_next().await.map_err(convert_sdk_error)? {
            // AWS lists the newest refresh first.
            if let Some(refresh) = page.instance_refreshes().first() {
                let is_running = refresh.status() == Some(&InstanceRefreshStatus::InProgress);
                return Ok(refresh.start_time().filter(|_| is_running).and_then(|time| time.to_millis().ok()));
            }
        }
        Ok(None)
    }

    /// Calls `fetch_refresh_start`, but assumes no refresh after `MAX_REFRESH_LOOKUP_FAILURES` consecutive errors.
    ///
    /// Without the start time, scale-in could remove a refresh's new instance instead of the old one, so the first
    /// errors fail the poll. The fallback keeps a persistent error from blocking scale-in forever.
    async fn fetch_refresh_start_with_fallback(&self) -> Result<Option<i64>> {
        match self.fetch_refresh_start().await {
            Ok(start_time) => {
                self.refresh_lookup_failures.store(0, Relaxed);
                Ok(start_time)
            }
            Err(error) => {
                let previous_failures = self.refresh_lookup_failures.fetch_add(1, Relaxed);
                if previous_failures < MAX_REFRESH_LOOKUP_FAILURES {
                    return Err(error);
                }
                tracing::warn!("cannot read instance refreshes: {error:#}");
                Ok(None)
            }
        }
    }
}

#[async_trait]
impl Fleet for AutoScalingGroup {
    async fn describe_group(&self) -> Result<Group> {
        let pages = self.client.describe_auto_scaling_groups().auto_scaling_group_names(&self.name).into_paginator();
        let groups = pages.items().send().try_collect().await.map_err(convert_sdk_error)?;
        let group = groups.first().with_context(|| format!("there is no Auto Scaling group named {}", self.name))?;

        // A separate call lists the warm pool's instances, whose hooks must be completed too.
        let mut warm_instances = Vec::new();
        if group.warm_pool_configuration().is_some() {
            let pages = self.client.describe_warm_pool().auto_scaling_group_name(&self.name).into_paginator();
            warm_instances = pages.items().send().try_collect().await.map_err(convert_sdk_error)?;
        }
        let instances: Option<BTreeMap<HostId, Instance>> =
            group.instances().iter().chain(&warm_instances).map(convert_instance).collect();
        let mut instances = instances.context("an instance's description is incomplete")?;
        let desired_size: usize = group.desired_capacity().context("the group has no desired capacity")?.try_into()?;

        // `Instance::is_outdated` is needed only to choose hosts for scale-in.
        let in_service_count = instances.values().filter(|instance| instance.phase == InstancePhase::InService).count();
        let refresh_start =
            if in_service_count > desired_size { self.fetch_refresh_start_with_fallback().await? } else { None };
        self.instance_details.annotate_instances(&mut instances, refresh_start).await;

        let suspended_processes =
            group.suspended_processes().iter().filter_map(|process| Some(process.process_name()?.to_owned())).collect();
        Ok(Group {
            name: self.name.clone(),
            desired_size,
            zones: group.availability_zones().to_vec(),
            suspended_processes,
            instances,
        })
    }

    async fn perform_action(&self, instance: &HostId, action: InstanceAction) -> Result<()> {
        let instance_id = instance.0.as_str();
        match action {
            InstanceAction::CompleteLaunch => self.complete_hook(&self.launch_hook, instance_id, "CONTINUE").await,
            InstanceAction::AbandonLaunch => self.complete_hook(&self.launch_hook, instance_id, "ABANDON").await,
            InstanceAction::ExtendLaunch => self.extend_hook(&self.launch_hook, instance_id).await,
            InstanceAction::CompleteTermination => {
                self.complete_hook(&self.termination_hook, instance_id, "CONTINUE").await
            }
            InstanceAction::ExtendTermination => self.extend_hook(&self.termination_hook, instance_id).await,
            InstanceAction::Protect | InstanceAction::Unprotect => {
                let request = self
                    .client
                    .set_instance_protection()
                    .auto_scaling_group_name(&self.name)
                    .instance_ids(instance_id)
                    .protected_from_scale_in(action == InstanceAction::Protect);
                request.send().await.map(drop).map_err(convert_sdk_error)
            }
            InstanceAction::Terminate => {
                let request = self
                    .client
                    .terminate_instance_in_auto_scaling_group()
                    .instance_id(instance_id)
                    .should_decrement_desired_capacity(false);
                request.send().await.map(drop).map_err(convert_sdk_error)
            }
            InstanceAction::MarkUnhealthy => {
                let request = self
                    .client
                    .set_instance_health()
                    .instance_id(instance_id)
                    .health_status("Unhealthy")
                    .should_respect_grace_period(false);
                request.send().await.map(drop).map_err(convert_sdk_error)
            }
        }
    }

    async fn adjust_group(&self, adjustment: &GroupAdjustment) -> Result<()> {
        match adjustment.clone() {
            GroupAdjustment::Resize(desired_size) => {
                let request = self
                    .client
                    .set_desired_capacity()
                    .auto_scaling_group_name(&self.name)
                    .desired_capacity(desired_size.try_into()?)
                    .honor_cooldown(false);
                request.send().await.map(drop).map_err(convert_sdk_error)
            }
            GroupAdjustment::Suspend(processes) => {
                let request = self.client.suspend_processes().auto_scaling_group_name(&self.name);
                request.set_scaling_processes(Some(processes)).send().await.map(drop).map_err(convert_sdk_error)
            }
            GroupAdjustment::Resume(processes) => {
                let request = self.client.resume_processes().auto_scaling_group_name(&self.name);
                request.set_scaling_processes(Some(processes)).send().await.map(drop).map_err(convert_sdk_error)
            }
        }
    }
}

/// Returns `None` if `description` lacks a required field.
fn convert_instance(description: &aws_sdk_autoscaling::types::Instance) -> Option<(HostId, Instance)> {
    let instance = Instance {
        zone: description.availability_zone()?.to_owned(),
        phase: InstancePhase::from_state(description.lifecycle_state()?.as_str()),
        is_healthy: !description.health_status()?.eq_ignore_ascii_case("unhealthy"),
        is_protected: description.protected_from_scale_in().unwrap_or(false),
        ..Instance::default()
    };
    Some((description.instance_id()?.into(), instance))
}
