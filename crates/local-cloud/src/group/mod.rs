//! The state machine of an Auto Scaling group, with no I/O. Times are Unix milliseconds.

mod instance;
mod refresh;
mod requests;

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

pub use self::instance::{Instance, InstanceNotices, LifecycleState, ScheduledEvent};
pub use self::refresh::{InstanceRefresh, ProtectedInstancePolicy};
pub use self::requests::{ActionRef, ValidationError};

const MAX_GLOBAL_TIMEOUT_SECONDS: u64 = 48 * 3600;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    pub name: String,
    pub zones: Vec<String>,
    #[serde(rename = "min")]
    pub min_size: usize,
    #[serde(rename = "max")]
    pub max_size: usize,
    #[serde(rename = "desired")]
    pub desired_capacity: usize,
    /// The number of placement group partitions in each zone, or `None` without a placement group.
    #[serde(rename = "racks")]
    pub racks_per_zone: Option<u32>,
    pub launch_hook: LifecycleHook,
    pub termination_hook: LifecycleHook,
    /// In launch order.
    pub instances: Vec<Instance>,
    /// `None` without a warm pool.
    #[serde(rename = "warm_pool")]
    pub warm_pool_size: Option<usize>,
    /// The most recent instance refresh, which may have finished.
    pub refresh: Option<InstanceRefresh>,
    /// Only `ReplaceUnhealthy` and `AZRebalance` have an effect.
    #[serde(rename = "suspended")]
    pub suspended_processes: BTreeSet<String>,
    pub faults: FaultConfig,
    #[serde(rename = "created")]
    pub created_at: u64,
    /// The state of the random generator for instance ids and action tokens.
    #[serde(rename = "seed")]
    rng_state: u64,
}

/// A lifecycle hook. Its default result is always `ABANDON`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LifecycleHook {
    pub name: String,
    #[serde(rename = "heartbeat_seconds")]
    pub heartbeat_timeout_seconds: u64,
    /// The SQS queue or SNS topic that receives the hook's notifications.
    #[serde(rename = "target")]
    pub target_arn: Option<String>,
}

/// The AWS faults to inject. Probabilities are from 0 to 1.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FaultConfig {
    /// No instance launches in these zones, and EC2 fails any call about an instance in them.
    pub unavailable_zones: Vec<String>,
    /// Instances that launch while this is set never start their agent.
    pub broken_image: bool,
    /// The probability that a call is throttled, or fails after taking effect.
    pub failing_calls: f64,
    /// The probability that a `Describe*` action returns a previous version of the group.
    pub stale_reads: f64,
    /// Paginated actions return an empty first page, then one item per page.
    pub short_pages: bool,
    /// The probability that a notification is dropped and, independently, that a delayed duplicate is delivered.
    pub unreliable_events: f64,
}

impl LifecycleHook {
    /// Returns the maximum duration of a lifecycle action, regardless of heartbeats.
    pub fn get_global_timeout_seconds(&self) -> u64 {
        MAX_GLOBAL_TIMEOUT_SECONDS.min(100 * self.heartbeat_timeout_seconds)
    }
}

impl Group {
    /// Creates a group that protects new instances from scale-in, and has both hooks before its first launch.
    pub fn new(name: &str, zones: Vec<String>, desired_capacity: usize, seed: u64, now: u64) -> Self {
        let create_hook =
            |name: &str| LifecycleHook { name: name.to_owned(), heartbeat_timeout_seconds: 3600, target_arn: None };
        Self {
            name: name.to_owned(),
            zones,
            min_size: 0,
            max_size: desired_capacity.max(32),
            desired_capacity,
            racks_per_zone: None,
            launch_hook: create_hook("drystone-launch"),
            termination_hook: create_hook("drystone-drain"),
            instances: Vec::new(),
            warm_pool_size: None,
            refresh: None,
            suspended_processes: BTreeSet::new(),
            faults: FaultConfig::default(),
            created_at: now,
            rng_state: seed,
        }
    }

    /// Advances each instance by one transition, then launches or terminates instances to reach the desired capacity.
    pub fn tick(&mut self, now: u64) {
        self.instances.retain(|instance| instance.state != LifecycleState::TerminatingProceed);
        let mut rng = fastrand::Rng::with_seed(self.rng_state);
        let replace_unhealthy = !self.suspended_processes.contains("ReplaceUnhealthy");
        for instance in &mut self.instances {
            let is_terminating = instance.state == LifecycleState::TerminatingWait;
            let hook = if is_terminating { &self.termination_hook } else { &self.launch_hook };
            instance.advance_state(hook, replace_unhealthy, &mut rng, now);
        }

        let capacity = self.desired_capacity + self.advance_refresh(now);
        while self.count_active_instances() < capacity + usize::from(self.needs_zone_rebalancing(capacity)) {
            if !self.launch_instance(false, &mut rng, now) {
                break;
            }
        }
        while self.count_warm_instances() < self.warm_pool_size.unwrap_or(0) {
            if !self.launch_instance(true, &mut rng, now) {
                break;
            }
        }

        while self.count_active_instances() > capacity
            && !self.has_pending_launch()
            && let Some(index) = self.find_termination_candidate(|instance| !instance.protected)
        {
            self.instances[index].terminate();
        }
        self.rng_state = rng.get_seed();
    }

    /// Prepares a stored group for a restart of the emulator. Lifecycle action timeouts restart at `now`, so that
    /// downtime does not count against them, and an instance that had failed can start again on its disk.
    pub fn resume(&mut self, now: u64) {
        for instance in &mut self.instances {
            instance.running = true;
            if let Some(action) = &mut instance.action {
                action.started_at = now;
                action.last_heartbeat_at = now;
            }
        }
    }

    /// Iterates over the instances that count towards the desired capacity.
    fn iter_active_instances(&self) -> impl Iterator<Item = &Instance> {
        self.instances.iter().filter(|instance| instance.state.is_active())
    }

    fn count_active_instances(&self) -> usize {
        self.iter_active_instances().count()
    }

    fn count_warm_instances(&self) -> usize {
        self.instances.iter().filter(|instance| instance.state.is_warm()).count()
    }

    fn get_zone_size(&self, zone: &str) -> usize {
        self.iter_active_instances().filter(|instance| instance.zone == zone).count()
    }

    fn get_rack_size(&self, zone: &str, rack: u32) -> usize {
        self.iter_active_instances().filter(|instance| instance.zone == zone && instance.rack == Some(rack)).count()
    }

    fn has_pending_launch(&self) -> bool {
        self.iter_active_instances().any(|instance| instance.state != LifecycleState::InService)
    }

    fn iter_available_zones(&self) -> impl Iterator<Item = &String> {
        self.zones.iter().filter(|zone| !self.faults.unavailable_zones.contains(zone))
    }

    /// Zone rebalancing launches one instance above `capacity`. Scale-in then terminates one in the largest zone.
    fn needs_zone_rebalancing(&self, capacity: usize) -> bool {
        let iter_zone_sizes = || self.iter_available_zones().map(|zone| self.get_zone_size(zone));
        !self.suspended_processes.contains("AZRebalance")
            && self.count_active_instances() == capacity
            && !self.has_pending_launch()
            && iter_zone_sizes().max() > iter_zone_sizes().min().map(|min_size| min_size + 1)
    }

    /// Launches an instance in the smallest zone and rack. A launch into service uses a warm instance if there is one.
    /// Returns false if no zone is available.
    fn launch_instance(&mut self, into_warm_pool: bool, rng: &mut fastrand::Rng, now: u64) -> bool {
        if !into_warm_pool
            && let Some(instance) = self.instances.iter_mut().find(|instance| instance.state == LifecycleState::Warm)
        {
            instance.state = LifecycleState::Pending;
            return true;
        }

        let Some(zone) = self.iter_available_zones().min_by_key(|zone| self.get_zone_size(zone)).cloned() else {
            return false;
        };
        let rack = self
            .racks_per_zone
            .and_then(|rack_count| (1..=rack_count).min_by_key(|rack| self.get_rack_size(&zone, *rack)));
        self.instances.push(Instance {
            id: format!("i-0{:016x}", rng.u64(..)),
            zone,
            rack,
            state: if into_warm_pool { LifecycleState::WarmPending } else { LifecycleState::Pending },
            healthy: true,
            protected: false,
            running: true,
            has_broken_image: self.faults.broken_image,
            launched_at: now,
            action: None,
            notices: InstanceNotices::default(),
        });
        true
    }

    /// Returns the index of the oldest eligible `InService` instance in the largest zone that has one.
    fn find_termination_candidate(&self, is_eligible: impl Fn(&Instance) -> bool) -> Option<usize> {
        // `max_by_key` returns the last maximum, so the reversal makes the oldest instance win a tie.
        let newest_first = self.instances.iter().enumerate().rev();
        let candidates =
            newest_first.filter(|(_, instance)| instance.state == LifecycleState::InService && is_eligible(instance));
        candidates.max_by_key(|(_, instance)| self.get_zone_size(&instance.zone)).map(|(index, _)| index)
    }
}

#[cfg(test)]
mod tests;
