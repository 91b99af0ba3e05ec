//! The controller's `/metrics` endpoint. docs/monitoring.md lists the metrics.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use axum::extract::State;
use drystone_metrics::{Histogram, Scrape};
use drystone_protocol::admin::{Hook, HostState, MoveStage, PartitionHealth, Severity, Status};

use super::ServiceContext;

/// The metrics that accumulate across terms.
pub(super) struct Metrics {
    pub fault_epoch_count: AtomicU64,
    pub planned_epoch_count: AtomicU64,
    pub step_durations: Histogram,
}

impl Default for Metrics {
    fn default() -> Self {
        Self {
            fault_epoch_count: 0.into(),
            planned_epoch_count: 0.into(),
            step_durations: drystone_metrics::new_duration_histogram(),
        }
    }
}

pub(super) async fn handle_scrape(State(context): State<Arc<ServiceContext>>) -> Scrape {
    let mut scrape = Scrape::default();
    let term = context.term.lock().clone();
    scrape.add_bool_gauge("leader", "Whether this controller is the leader", term.is_some());
    let Some(term) = term else { return scrape };

    let metrics = &context.metrics;
    let epoch_counts =
        [("fault", metrics.fault_epoch_count.load(Relaxed)), ("planned", metrics.planned_epoch_count.load(Relaxed))];
    scrape.add_counter_family("epoch_changes", "Epochs activated", "cause", &epoch_counts);
    scrape.add_histogram("step_duration_seconds", "The duration of one controller step", &metrics.step_durations);

    let is_halted = term.controller.lock().is_halted();
    scrape.add_bool_gauge("halted", "Whether the controller has halted", is_halted);
    add_status_metrics(&term.build_status(), &mut scrape);
    scrape
}

fn add_status_metrics(status: &Status, scrape: &mut Scrape) {
    use HostState::{Draining, Joining, Live, Silent};
    use PartitionHealth::{Degraded, Moving, Ok, Unavailable};

    let host_counts = status.hosts.iter().flat_map(|host| {
        count_by_variant([Joining, Live, Draining, Silent], [host.state])
            .map(|([state], count)| ([host.zone.clone(), state], count))
    });
    scrape.add_gauge_family("hosts", "Hosts", ["zone", "state"], host_counts);

    let partition_counts = status.tables.iter().flat_map(|table| {
        let health_values = table.partitions.iter().map(|partition| partition.health);
        count_by_variant([Ok, Moving, Degraded, Unavailable], health_values)
            .map(|([health], count)| ([table.name.clone(), health], count))
    });
    scrape.add_gauge_family("partitions", "Partitions of serving tables", ["table", "health"], partition_counts);

    let severities = status.problems.iter().map(|problem| problem.severity);
    let problem_counts = count_by_variant([Severity::Critical, Severity::Warning, Severity::Working], severities);
    scrape.add_gauge_family("problems", "Problems that the status lists", ["severity"], problem_counts);

    let stages = status.moves.iter().map(|replica_move| replica_move.stage);
    let move_counts = count_by_variant([MoveStage::Waiting, MoveStage::Restoring, MoveStage::CatchingUp], stages);
    scrape.add_gauge_family("moves", "Replica builds that are running or queued", ["stage"], move_counts);

    scrape.add_gauge(
        "backup_age_seconds",
        "The age of the oldest write that may not be in the bucket",
        status.signals.backup_age_seconds as f64,
    );
    scrape.add_bool_gauge("maintenance", "Whether the cluster is in maintenance mode", status.maintenance);
    scrape.add_bool_gauge(
        "scale_in_held",
        "Whether scale-in to the group's desired size is blocked",
        status.signals.scale_in_held,
    );

    if let Some(group) = &status.group {
        scrape.add_gauge("group_desired_instances", "The group's desired size", group.desired as f64);
        scrape.add_gauge("group_in_service_instances", "Healthy instances in service", group.in_service as f64);
        let open_hooks = group.hooks.iter().map(|open_hook| open_hook.hook);
        let hook_counts = count_by_variant([Hook::Launch, Hook::Termination], open_hooks);
        scrape.add_gauge_family("open_hooks", "Instances that wait in a lifecycle hook", ["hook"], hook_counts);
    }
}

/// Returns a label and a count for each of `variants`: its number of occurrences in `values`, which can be zero.
fn count_by_variant<T: PartialEq + ToString, const N: usize>(
    variants: [T; N],
    values: impl IntoIterator<Item = T> + Clone,
) -> [([String; 1], f64); N] {
    variants.map(|variant| {
        let count = values.clone().into_iter().filter(|value| *value == variant).count();
        ([variant.to_string()], count as f64)
    })
}
