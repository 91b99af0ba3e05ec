//! Caches the instance details that only EC2 provides: placement-group partition, launch time and scheduled events.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use anyhow::Result;
use aws_config::SdkConfig;
use aws_sdk_ec2::Client;
use aws_sdk_ec2::types::{InstanceStatus, InstanceStatusEvent};
use drystone_controller::fleet::{Instance, InstancePhase};
use drystone_protocol::{HostId, get_unix_millis};
use futures::stream::{FuturesUnordered, StreamExt};
use tokio::sync::Mutex;

use crate::aws::convert_sdk_error;

/// The limit of `DescribeInstanceStatus`.
const MAX_IDS_PER_CALL: usize = 100;
/// The longest that EC2 calls can delay a poll of the group, on which the lifecycle hooks depend.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(5);
/// AWS schedules events days ahead, so they are fetched only once in this many polls.
const POLLS_PER_EVENT_REFRESH: u64 = 12;
/// An instance's masters move this long before its scheduled event.
const EVENT_NOTICE_SECONDS: i64 = 15 * 60;

pub(crate) struct InstanceDetailsCache {
    client: Client,
    state: Mutex<CacheState>,
}

#[derive(Default)]
struct CacheState {
    details: HashMap<HostId, InstanceDetails>,
    poll_count: u64,
}

/// An instance never moves, so `rack` and `launch_time_millis` are fetched only once.
struct InstanceDetails {
    rack: Option<String>,
    launch_time_millis: Option<i64>,
    next_event: Option<ScheduledEvent>,
}

struct ScheduledEvent {
    code: String,
    /// The earliest start, in Unix seconds.
    start_time: i64,
}

impl InstanceDetailsCache {
    pub fn new(config: &SdkConfig) -> Self {
        Self { client: Client::new(config), state: Mutex::default() }
    }

    /// Updates the cache, then sets `rack`, `is_outdated` and `notice` in each of `instances` that it has details for.
    ///
    /// `instance_refresh_start` is the start of the running instance refresh, if any, in Unix milliseconds.
    pub async fn annotate_instances(
        &self,
        instances: &mut BTreeMap<HostId, Instance>,
        instance_refresh_start: Option<i64>,
    ) {
        let mut state = self.state.lock().await;
        state.details.retain(|id, _| instances.contains_key(id));
        if tokio::time::timeout(REFRESH_TIMEOUT, self.refresh_cache(&mut state, instances)).await.is_err() {
            tracing::warn!("EC2 did not describe the instances within {REFRESH_TIMEOUT:?}; using cached details");
        }

        let now_seconds = (get_unix_millis() / 1000) as i64;
        for (id, instance) in instances.iter_mut() {
            let Some(details) = state.details.get(id) else { continue };
            instance.rack.clone_from(&details.rack);
            instance.is_outdated = details
                .launch_time_millis
                .zip(instance_refresh_start)
                .is_some_and(|(launch_time, refresh_start)| launch_time < refresh_start);

            let imminent_event =
                details.next_event.as_ref().filter(|event| event.start_time - now_seconds < EVENT_NOTICE_SECONDS);
            instance.notice = imminent_event.map(|event| format!("a scheduled {}", event.code));
        }
    }

    async fn refresh_cache(&self, state: &mut CacheState, instances: &BTreeMap<HostId, Instance>) {
        let uncached_batches = batch_ids_by_zone(instances, |id, _| !state.details.contains_key(id));
        let mut responses: FuturesUnordered<_> =
            uncached_batches.into_iter().map(|ids| self.fetch_details(ids)).collect();
        while let Some(response) = responses.next().await {
            match response {
                Ok(details) => state.details.extend(details),
                Err(error) => tracing::warn!("cannot describe instances: {error:#}"),
            }
        }

        state.poll_count += 1;
        if state.poll_count % POLLS_PER_EVENT_REFRESH == 1 {
            self.refresh_scheduled_events(state, instances).await;
        }
    }

    async fn refresh_scheduled_events(&self, state: &mut CacheState, instances: &BTreeMap<HostId, Instance>) {
        let batches = batch_ids_by_zone(instances, |id, instance| {
            instance.phase == InstancePhase::InService && state.details.contains_key(id)
        });
        for ids in batches {
            let request = self.client.describe_instance_status().set_instance_ids(Some(ids));
            let pages = request.into_paginator().items().send();
            match pages.try_collect().await {
                Ok(statuses) => {
                    for status in &statuses {
                        let id = HostId::from(status.instance_id().unwrap_or_default());
                        if let Some(details) = state.details.get_mut(&id) {
                            details.next_event = find_next_event(status);
                        }
                    }
                }
                Err(error) => tracing::warn!("cannot read scheduled events: {:#}", convert_sdk_error(error)),
            }
        }
    }

    /// The call fails if any of `ids` is not visible yet. A filter would avoid that, but fails during any zone's outage.
    async fn fetch_details(&self, ids: Vec<String>) -> Result<Vec<(HostId, InstanceDetails)>> {
        let pages = self.client.describe_instances().set_instance_ids(Some(ids)).into_paginator().items().send();
        let reservations = pages.try_collect().await.map_err(convert_sdk_error)?;
        Ok(reservations.iter().flat_map(|reservation| reservation.instances()).filter_map(extract_details).collect())
    }
}

fn extract_details(instance: &aws_sdk_ec2::types::Instance) -> Option<(HostId, InstanceDetails)> {
    let details = InstanceDetails {
        rack: instance.placement()?.partition_number().map(|number| number.to_string()),
        launch_time_millis: instance.launch_time().and_then(|time| time.to_millis().ok()),
        next_event: None,
    };
    Some((instance.instance_id()?.into(), details))
}

/// Splits the ids of the instances that satisfy `predicate` into batches of up to `MAX_IDS_PER_CALL`.
///
/// Each batch is from one zone, because during a zone's outage a call that names any instance there fails entirely.
fn batch_ids_by_zone(
    instances: &BTreeMap<HostId, Instance>,
    predicate: impl Fn(&HostId, &Instance) -> bool,
) -> Vec<Vec<String>> {
    let mut ids_by_zone: BTreeMap<&str, Vec<String>> = BTreeMap::new();
    for (id, instance) in instances.iter().filter(|(id, instance)| predicate(id, instance)) {
        ids_by_zone.entry(&instance.zone).or_default().push(id.to_string());
    }
    ids_by_zone.values().flat_map(|ids| ids.chunks(MAX_IDS_PER_CALL)).map(<[String]>::to_vec).collect()
}

fn find_next_event(status: &InstanceStatus) -> Option<ScheduledEvent> {
    // A finished event stays listed for a week, with `[Completed]` or `[Canceled]` before its description.
    let pending_events =
        status.events().iter().filter(|event| !event.description().unwrap_or_default().starts_with('['));
    let to_scheduled_event = |event: &InstanceStatusEvent| {
        Some(ScheduledEvent { code: event.code()?.as_str().to_owned(), start_time: event.not_before()?.secs() })
    };
    pending_events.filter_map(to_scheduled_event).min_by_key(|event| event.start_time)
}
