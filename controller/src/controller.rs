//! The controller's state machine: it takes observations as input, and each [`Controller::step`] returns [`Decisions`].

use std::collections::{BTreeSet, VecDeque};
use std::mem::{self, Discriminant};
use std::time::Duration;

use drystone_protocol::admin::{BackUp, Confirmation, ErrorCode, OperationError, Rebuild, Status};
use drystone_protocol::control::{FromAgent, Order, Register, ReplicaCommand};
use drystone_protocol::features::INITIAL_FEATURE_VERSION;
use drystone_protocol::jobs::{JobId, JobRequest, JobStatus};
use drystone_protocol::operations::{Operation, OperationResult, RecoverRequest, Setting};
use drystone_protocol::topology::Topology;
use drystone_protocol::{Cluster, ClusterId, HostId, PartitionId, Time};

use crate::fleet::Group;
use crate::jobs::{self, JobRunner};
use crate::observe::ClusterView;
use crate::operations::{self, Edit, loads, rebuild};
use crate::plan::feature_version::FeatureVersionPlanner;
use crate::plan::group::GroupPlanner;
use crate::plan::partitions::PartitionPlanner;
use crate::plan::throttle::Throttle;
use crate::plan::{Decisions, records, replicas, topology};
use crate::settings::ControllerSettings;
use crate::state::store::MAX_BATCH_WRITES;
use crate::state::{ClusterState, Update};
use crate::status::{self, ProblemTimers, StatusView, preview};

/// The maximum time between two steps.
const STEP_INTERVAL: Duration = Duration::from_millis(100);
const ORDER_REPEAT_INTERVAL: Duration = Duration::from_millis(250);

/// Makes every decision about the cluster. It does no I/O: the caller passes in time and randomness.
pub struct Controller {
    /// The id to use if the store has no cluster record yet.
    new_cluster_id: ClusterId,
    view: ClusterView,
    partitions: PartitionPlanner,
    group: GroupPlanner,
    feature_version: FeatureVersionPlanner,
    jobs: JobRunner,
    problem_timers: ProblemTimers,
    order_throttle: Throttle<(HostId, PartitionId, Option<Discriminant<ReplicaCommand>>), Order>,
    /// The batch that the store has not yet confirmed. At most one batch is in flight.
    in_flight_updates: Vec<Update>,
    /// The updates of operations and jobs that are not yet in a batch.
    queued_edits: VecDeque<Update>,
    /// Whether `in_flight_updates` came from `queued_edits`.
    is_saving_edits: bool,
}

impl Controller {
    /// `new_cluster_id` must be random. If `has_fleet` is false, the controller manages whichever agents register.
    pub fn new(
        settings: ControllerSettings,
        state: ClusterState,
        new_cluster_id: ClusterId,
        has_fleet: bool,
        now: Time,
    ) -> Self {
        Self {
            new_cluster_id,
            view: ClusterView::new(settings, state, has_fleet, now),
            partitions: PartitionPlanner::default(),
            group: GroupPlanner::default(),
            feature_version: FeatureVersionPlanner::default(),
            jobs: JobRunner::new(new_cluster_id.0),
            problem_timers: ProblemTimers::default(),
            order_throttle: Throttle::default(),
            in_flight_updates: Vec::new(),
            queued_edits: VecDeque::new(),
            is_saving_edits: false,
        }
    }

    /// Extends the startup grace period until `expected_hosts`, whose agents are known to be running, have reported,
    /// for at most `EXPECTED_HOST_GRACE_PERIOD`.
    #[must_use]
    pub fn with_expected_hosts(mut self, expected_hosts: BTreeSet<HostId>) -> Self {
        self.view.startup_grace = Some(expected_hosts);
        self
    }

    /// Handles a new agent connection. The error is the reason that the agent is rejected.
    pub fn register_agent(&mut self, registration: Register, now: Time) -> Result<(), OperationError> {
        let host_id = &registration.host.id;
        host_id.validate().map_err(|reason| ErrorCode::InvalidArgument.with_message(reason))?;
        if let Some(existing_agent) = self.view.observed.get_reporting_agent(host_id)
            && existing_agent.registration.host != registration.host
        {
            let address = &existing_agent.registration.host.address;
            let message = format!("another agent, at {address}, is already reporting as {host_id}");
            return Err(ErrorCode::AlreadyExists.with_message(message));
        }

        let halt_state = &mut self.view.halt_state;
        let result = halt_state.check_registration(&registration, &self.view.state, now);
        result.map_err(|reason| ErrorCode::Conflict.with_message(reason))?;
        let supported_version = registration.get_supported_feature_version();
        let required_version = self.get_required_feature_version();
        if supported_version < required_version {
            return Err(ErrorCode::FeatureUnavailable.with_message(format!(
                "the cluster has feature version {required_version}, and the agent on {host_id} supports only \
                 {supported_version}: upgrade the agent"
            )));
        }
        self.view.observed.register_agent(registration, now);
        Ok(())
    }

    /// Records an agent's report. Returns whether it changed anything that calls for an immediate step.
    pub fn handle_report(&mut self, host: &HostId, report: FromAgent, now: Time) -> bool {
        for replica_report in report.replicas.iter().flat_map(|replicas| &replicas.reports) {
            self.view.halt_state.check_replica_report(host, replica_report, &self.view.state);
        }
        let has_job_results = self.jobs.handle_results(host, &report);
        self.view.observed.handle_report(host, report, now) || has_job_results
    }

    pub fn handle_disconnect(&mut self, host: &HostId) {
        self.view.observed.handle_disconnect(host);
    }

    pub fn handle_group_poll(&mut self, poll_result: Result<Group, String>, now: Time) {
        if let Some(group_view) = &mut self.view.fleet {
            group_view.update(poll_result, now);
        }
    }

    /// Records a Spot interruption warning for `instance`, which may not belong to the group.
    pub fn handle_spot_interruption(&mut self, instance: HostId, now: Time) {
        if let Some(group_view) = &mut self.view.fleet {
            group_view.record_interruption(instance, now);
        }
    }

    /// Applies the in-flight batch to the state. Call it once the store has committed [`Decisions::batch`].
    pub fn handle_batch_saved(&mut self) {
        for update in mem::take(&mut self.in_flight_updates) {
            // The cluster record is the last write of a state rebuild.
            if self.view.halt_state.is_rebuilding() && matches!(update, Update::Cluster(_)) {
                self.view.halt_state = Default::default();
                self.partitions = PartitionPlanner::default();
            }
            self.view.apply_committed(update);
        }
        self.partitions.remove_finished_changes(&self.view.state);
        self.is_saving_edits = false;
    }

    /// Computes what to store, what to order from agents and what to request from the group.
    pub fn step(&mut self, now: Time, unix_millis: u64) -> Decisions {
        let mut decisions = Decisions { wake_time: now + STEP_INTERVAL, ..Decisions::default() };
        let previous_host_states = self.view.refresh(now);
        let view = &self.view;
        let is_halted = view.get_halt_reason().is_some();
        let is_ready_to_reconcile = view.is_ready_to_reconcile();
        if is_ready_to_reconcile {
            decisions.events = status::build_host_events(&previous_host_states, &view.host_states);
            self.partitions.targets.update_targets(&view.host_states, &view.get_planning_inputs(now));
        }
        let group_updates = self.group.step_group(view, &mut decisions, now);

        // Edits get a batch of their own, so that no other write is based on a record that they replace.
        let mut batch = Vec::new();
        let is_store_idle = self.in_flight_updates.is_empty() && !self.has_pending_edits();
        if self.in_flight_updates.is_empty() && !self.queued_edits.is_empty() {
            let edit_count = self.queued_edits.len().min(MAX_BATCH_WRITES);
            batch.extend(self.queued_edits.drain(..edit_count));
            self.is_saving_edits = true;
        } else if is_store_idle && !is_halted {
            batch = records::build_record_updates(view, &self.partitions, self.new_cluster_id);
            batch.extend(group_updates);
        }

        if !is_halted {
            self.partitions.step_partitions(view, is_store_idle, &mut batch, &mut decisions, now);
        }
        if is_ready_to_reconcile && !view.host_states.is_in_maintenance {
            decisions.orders.extend(replicas::build_drop_orders(&view.state, &view.observed, &self.partitions.targets));
        }
        decisions.batch = batch.iter().map(|update| view.state.build_write(update)).collect();
        self.in_flight_updates.extend(batch);

        self.throttle_orders(&mut decisions, now);
        self.plan_edits(&mut decisions, now, unix_millis);
        if let Some(problem_timers) = ProblemTimers::compute_next(&self.get_status_view(), now) {
            self.problem_timers = problem_timers;
        }
        decisions
    }

    /// Whether an edit is queued or in flight. No other edit may be made until it has been stored.
    pub fn has_pending_edits(&self) -> bool {
        !self.queued_edits.is_empty() || self.is_saving_edits
    }

    /// Validates `operation` and queues its edit. Send the result once [`Self::has_pending_edits`] is false again.
    pub fn apply_operation(
        &mut self,
        operation: Operation,
        unix_millis: u64,
    ) -> Result<OperationResult, OperationError> {
        self.check_no_pending_edits()?;
        let table = matches!(operation, Operation::Load(_)).then(|| self.view.get_next_table_id());
        let Edit { updates, message } = operations::plan_operation(&self.view, operation, unix_millis)?;
        self.queued_edits.extend(updates);
        Ok(OperationResult { message, table })
    }

    /// Validates `request` and queues the job's record. The job exists once [`Self::has_pending_edits`] is false again.
    pub fn start_job(&mut self, request: JobRequest, unix_millis: u64) -> Result<JobId, OperationError> {
        self.check_no_pending_edits()?;
        let (id, updates) = jobs::plan_job(&self.view, &self.partitions, request, unix_millis)?;
        self.queued_edits.extend(updates);
        Ok(id)
    }

    /// Starts a job that is not stored. The caller must end it with [`Self::remove_transient_job`].
    pub fn start_partition_backup(&mut self, request: &BackUp) -> Result<JobId, OperationError> {
        self.jobs.start_partition_backup(&self.view, request)
    }

    /// Starts a job that is not stored. The caller must end it with [`Self::remove_transient_job`].
    pub fn start_recovery_dry_run(&mut self, partition_names: Vec<String>) -> Result<JobId, OperationError> {
        let request = RecoverRequest { partitions: partition_names, confirm: Vec::new() };
        self.jobs.start_recovery_dry_run(&self.view, &self.partitions, request)
    }

    pub fn remove_transient_job(&mut self, id: JobId) {
        self.jobs.remove_transient_job(id);
    }

    pub fn get_job(&self, id: JobId) -> Result<JobStatus, OperationError> {
        self.jobs.get_job(&self.view, id)
    }

    pub fn list_jobs(&self) -> Vec<JobStatus> {
        self.jobs.list_jobs(&self.view)
    }

    /// Returns a summary of the hosts and partitions that a rebuild would use, and begins the rebuild if confirmed.
    pub fn rebuild_state(&mut self, confirmation: Confirmation) -> Result<Rebuild, OperationError> {
        let (summary, updates) = rebuild::plan_rebuild(&self.view, confirmation.accept_loss)?;
        if confirmation.confirmed {
            self.queued_edits = updates.into();
            self.view.halt_state.begin_rebuild();
        }
        Ok(summary)
    }

    pub fn get_state(&self) -> &ClusterState {
        &self.view.state
    }

    pub fn is_halted(&self) -> bool {
        self.view.get_halt_reason().is_some()
    }

    pub fn has_epoch_changes(&self) -> bool {
        !self.partitions.epoch_changes.is_empty()
    }

    /// Returns `None` before the cluster is created and while the controller is halted.
    pub fn build_topology(&self) -> Option<Topology> {
        topology::build_topology(&self.view)
    }

    pub fn build_status(&self, unix_millis: u64) -> Status {
        let mut status = status::build_status(&self.get_status_view());
        let backup_age_millis = self.view.get_backup_time().map_or(0, |time| unix_millis.saturating_sub(time));
        status.signals.backup_age_seconds = backup_age_millis / 1000;
        status
    }

    pub fn preview_resize(&self, desired_size: usize) -> Result<Status, OperationError> {
        preview::preview_resize(&self.get_status_view(), desired_size)
    }

    pub fn list_settings(&self) -> Vec<Setting> {
        self.view.settings.list_settings()
    }

    pub fn get_paused_or_stopping_hosts(&self) -> BTreeSet<HostId> {
        self.view.get_paused_or_stopping_hosts()
    }

    /// Advances the loads, the jobs and the feature version, and queues at most one of their edits. The others are
    /// computed again in a later step, from the state that this one produces.
    fn plan_edits(&mut self, decisions: &mut Decisions, now: Time, unix_millis: u64) {
        let view = &self.view;
        let can_edit = view.is_ready_to_reconcile() && !self.has_pending_edits();
        let upgrade = self.feature_version.plan_upgrade(view, now).map(|cluster| {
            let message = format!("the feature version is raised to {}", cluster.get_feature_version());
            Edit::new(Update::Cluster(cluster), message)
        });
        let job_edit = self.jobs.step_jobs(view, &self.partitions, &mut decisions.orders, can_edit, now, unix_millis);
        if can_edit && let Some(edit) = loads::finish_next_load(view).or(job_edit).or(upgrade) {
            self.queued_edits.extend(edit.updates);
            decisions.events.push(edit.message);
            decisions.wake_time = now;
        }
    }

    /// Removes the orders that were sent recently, and those for hosts that are not reporting.
    fn throttle_orders(&mut self, decisions: &mut Decisions, now: Time) {
        self.order_throttle.remove_expired(now);
        decisions.orders.retain(|(host, order)| {
            let key = (host.clone(), order.partition, order.command.as_ref().map(mem::discriminant));
            self.view.observed.get_reporting_agent(host).is_some()
                && self.order_throttle.try_admit(key, order, ORDER_REPEAT_INTERVAL, now)
        });
    }

    /// Includes a version that is being stored, because an agent that registers now stays connected after the commit.
    fn get_required_feature_version(&self) -> u32 {
        let pending_updates = self.queued_edits.iter().chain(&self.in_flight_updates);
        let pending_clusters = pending_updates.filter_map(|update| match update {
            Update::Cluster(cluster) => Some(cluster),
            _ => None,
        });
        let clusters = pending_clusters.chain(&self.view.state.cluster);
        clusters.map(Cluster::get_feature_version).fold(INITIAL_FEATURE_VERSION, u32::max)
    }

    fn check_no_pending_edits(&self) -> Result<(), OperationError> {
        if self.has_pending_edits() {
            let message = "the controller's store has not confirmed an earlier change: check ZooKeeper, then retry";
            return Err(ErrorCode::Unavailable.with_message(message));
        }
        Ok(())
    }

    fn get_status_view(&self) -> StatusView<'_> {
        StatusView { cluster: &self.view, partitions: &self.partitions, problem_timers: &self.problem_timers }
    }
}
