//! Forced recovery: a partition whose voters are permanently lost starts a new lineage from its newest surviving copy.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, UNIX_EPOCH};

use drystone_protocol::admin::{ErrorCode, OperationError};
use drystone_protocol::control::{RecoveryPoint, RecoveryReport, ReplicaCommand};
use drystone_protocol::jobs::JobResult;
use drystone_protocol::operations::{RecoverRequest, Recovery};
use drystone_protocol::{Epoch, HostId, Member, PartitionConfig, PartitionId, TableKind, Time, Voter};

use super::{JobContext, JobOutput};
use crate::observe::ClusterView;
use crate::operations::rebuild::EPOCH_GAP;
use crate::operations::{Edit, check_ready};
use crate::plan::partitions::PartitionPlanner;
use crate::plan::replicas::build_probe_order;
use crate::state::{JobStage, PartitionRecord, RecoveryTarget, Update};

const MAX_CONCURRENT_PARTITIONS: usize = 8;
const RESEND_INTERVAL: Duration = Duration::from_secs(1);
const RESTORE_POLL_INTERVAL: Duration = Duration::from_millis(250);
const REPORT_TIMEOUT: Duration = Duration::from_mins(1);
const RESTORE_TIMEOUT: Duration = Duration::from_hours(1);

pub(super) struct RecoveryRun {
    queued_targets: VecDeque<RecoveryTarget>,
    active_recoveries: Vec<PartitionRecovery>,
    results: BTreeMap<PartitionId, Recovery>,
    /// The first failure ends the run. Partitions that have already been recovered stay so.
    error: Option<OperationError>,
}

struct PartitionRecovery {
    target: RecoveryTarget,
    phase: Phase,
}

enum Phase {
    /// Every surviving replica reports its own recovery point, and that of the newest backup.
    Probing {
        absent_hosts: Vec<HostId>,
        probes: Vec<Probe>,
    },
    /// The backup is newer than every replica, so the probed replica restores it.
    Restoring {
        plan: Recovery,
        probe: Probe,
        started_at: Time,
    },
    /// The partition's new record is waiting to be stored.
    Storing {
        plan: Recovery,
        survivor: Member,
    },
    Finished(Recovery),
}

/// A request for one replica's recovery points.
struct Probe {
    member: Member,
    marker: u64,
    created_at: Time,
    next_send_time: Time,
    report: Option<RecoveryReport>,
}

/// Selects the stuck partitions that `request` names, or all of them if it names none.
pub(super) fn plan_first_stage(
    view: &ClusterView,
    partitions: &PartitionPlanner,
    request: RecoverRequest,
) -> Result<JobStage, OperationError> {
    check_ready(view)?;
    if view.startup_grace.is_some() {
        return Err(
            ErrorCode::NotReady.with_message("the controller is still discovering hosts: try again in a few seconds")
        );
    }

    let mut plans: BTreeMap<String, Recovery> =
        request.confirm.into_iter().map(|plan| (plan.partition.clone(), plan)).collect();
    let mut unmatched_names: BTreeSet<String> = request.partitions.into_iter().chain(plans.keys().cloned()).collect();
    let selects_all = unmatched_names.is_empty();
    let mut targets = Vec::new();
    for &partition in partitions.wait_reasons.keys() {
        let name = view.format_partition_name(partition);
        if !find_absent_voters(view, partitions, partition).is_empty() && (unmatched_names.remove(&name) || selects_all)
        {
            let lineage = view.state.partitions[&partition].lineage;
            targets.push(RecoveryTarget { partition, lineage, confirmed_plan: plans.remove(&name) });
        }
    }
    match unmatched_names.first() {
        Some(name) => Err(ErrorCode::Conflict.with_message(format!(
            "{name} is not a partition that is waiting for its voters: `drystone status` lists them"
        ))),
        None => Ok(JobStage::Recovering { targets }),
    }
}

impl RecoveryRun {
    pub fn new(targets: &[RecoveryTarget]) -> Self {
        Self {
            queued_targets: targets.iter().cloned().collect(),
            active_recoveries: Vec::new(),
            results: BTreeMap::new(),
            error: None,
        }
    }

    pub fn count_partitions(&self) -> (usize, usize) {
        (self.results.len(), self.results.len() + self.active_recoveries.len() + self.queued_targets.len())
    }

    pub fn handle_reports(&mut self, reports: &[RecoveryReport]) {
        for recovery in &mut self.active_recoveries {
            let probes = match &mut recovery.phase {
                Phase::Probing { probes, .. } => probes,
                Phase::Restoring { probe, .. } => std::slice::from_mut(probe),
                Phase::Storing { .. } | Phase::Finished(_) => continue,
            };
            for probe in probes {
                if let Some(report) = reports.iter().find(|report| report.marker == probe.marker) {
                    probe.report = Some(report.clone());
                }
            }
        }
    }

    pub fn advance(&mut self, context: &mut JobContext<'_>) -> Result<JobOutput, OperationError> {
        if let Some(error) = &self.error {
            return Err(error.clone());
        }
        self.advance_partitions(context).inspect_err(|error| self.error = Some(error.clone()))
    }

    fn advance_partitions(&mut self, context: &mut JobContext<'_>) -> Result<JobOutput, OperationError> {
        for recovery in std::mem::take(&mut self.active_recoveries) {
            self.advance_partition(recovery, context)?;
        }
        while self.active_recoveries.len() < MAX_CONCURRENT_PARTITIONS
            && let Some(target) = self.queued_targets.pop_front()
        {
            let phase = start_recovery(&target, context)?;
            self.advance_partition(PartitionRecovery { target, phase }, context)?;
        }

        let mut updates = Vec::new();
        let mut messages = Vec::new();
        for PartitionRecovery { target, phase } in &self.active_recoveries {
            if let Phase::Storing { plan, survivor } = phase {
                updates.push(build_recovery_update(context, target.partition, survivor)?);
                messages.push(format!("partition {} is recovered by force, on {}", plan.partition, plan.host));
            }
        }
        if !updates.is_empty() {
            return Ok(JobOutput::Edit(Edit { updates, message: messages.join("; ") }));
        }
        if !self.active_recoveries.is_empty() {
            return Ok(JobOutput::Pending);
        }
        let recoveries: Vec<Recovery> = self.results.values().cloned().collect();
        Ok(JobStage::Succeeded(JobResult { partition_count: recoveries.len(), recoveries, ..JobResult::default() })
            .into())
    }

    /// Adds the partition to `results` if it has finished, and otherwise to `active_recoveries`.
    fn advance_partition(
        &mut self,
        recovery: PartitionRecovery,
        context: &mut JobContext<'_>,
    ) -> Result<(), OperationError> {
        let PartitionRecovery { target, phase } = recovery;
        let phase = match phase {
            Phase::Probing { absent_hosts, probes } => advance_probes(&target, absent_hosts, probes, context)?,
            Phase::Restoring { plan, probe, started_at } => {
                advance_restore(target.partition, plan, probe, started_at, context)?
            }
            Phase::Storing { plan, .. } if is_recovered(context.view, &target) => Phase::Finished(plan),
            phase => phase,
        };
        match phase {
            Phase::Finished(plan) => _ = self.results.insert(target.partition, plan),
            phase => self.active_recoveries.push(PartitionRecovery { target, phase }),
        }
        Ok(())
    }
}

impl Probe {
    fn new(member: Member, first_send_time: Time, context: &mut JobContext<'_>) -> Self {
        Self {
            member,
            marker: context.rng.u64(..),
            created_at: context.now,
            next_send_time: first_send_time,
            report: None,
        }
    }

    /// Sends the order if it is due. Returns the report once it has arrived.
    fn poll_report(
        &mut self,
        partition: PartitionId,
        context: &mut JobContext<'_>,
    ) -> Result<Option<RecoveryReport>, OperationError> {
        let host = &self.member.host;
        if let Some(report) = &self.report {
            // A backup may be newer than every replica, so the newest copy is unknown while the bucket is unreadable.
            return match &report.error {
                Some(error) => {
                    Err(ErrorCode::HostFailure.with_message(format!("{host} cannot read the backups: {error}")))
                }
                None => Ok(Some(report.clone())),
            };
        }
        if context.now.duration_since(self.created_at) > REPORT_TIMEOUT {
            let message =
                format!("{host} did not report its recovery points within {REPORT_TIMEOUT:?}: see `drystone status`");
            return Err(ErrorCode::HostFailure.with_message(message));
        }
        if context.now >= self.next_send_time {
            self.next_send_time = context.now + RESEND_INTERVAL;
            context.orders.push(build_probe_order(
                partition,
                &self.member,
                ReplicaCommand::ReportRecoveryPoints(self.marker),
            ));
        }
        Ok(None)
    }
}

fn start_recovery(target: &RecoveryTarget, context: &mut JobContext<'_>) -> Result<Phase, OperationError> {
    let view = context.view;
    let partition = target.partition;
    // An earlier leader has recovered the partition.
    if let Some(plan) = &target.confirmed_plan
        && is_recovered(view, target)
    {
        return Ok(Phase::Finished(plan.clone()));
    }

    let absent_hosts = find_absent_voters(view, context.partitions, partition);
    if absent_hosts.is_empty() || is_recovered(view, target) {
        return Err(build_changed_error(view, partition));
    }
    // Non-voters and empty replicas count too: an empty one can restore a backup.
    let healthy_hosts = view.observed.agents.keys().filter(|host| view.observed.is_healthy(host));
    let survivors = healthy_hosts.filter_map(|host| view.observed.get_member_on_host(host, partition, target.lineage));
    let probes = survivors.map(|member| Probe::new(member, context.now, context)).collect();
    Ok(Phase::Probing { absent_hosts, probes })
}

/// Once every survivor has reported, chooses the newest copy, and checks it against the confirmed plan.
fn advance_probes(
    target: &RecoveryTarget,
    absent_hosts: Vec<HostId>,
    mut probes: Vec<Probe>,
    context: &mut JobContext<'_>,
) -> Result<Phase, OperationError> {
    let mut reports = Vec::new();
    for probe in &mut probes {
        reports.extend(probe.poll_report(target.partition, context)?);
    }
    if reports.len() < probes.len() {
        return Ok(Phase::Probing { absent_hosts, probes });
    }

    let name = context.view.format_partition_name(target.partition);
    let Some((probe, report)) = probes.into_iter().zip(reports).max_by_key(|(_, report)| report.replica.last_position)
    else {
        let message = format!("no host has a replica of {name}, empty or otherwise: wait for the group's replacements");
        return Err(ErrorCode::NotReady.with_message(message));
    };
    let newer_backup = report.backup.filter(|backup| backup.last_position > report.replica.last_position);
    let RecoveryPoint { last_position, time } = newer_backup.unwrap_or(report.replica);
    let format_time = || humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(time)).to_string();
    let plan = Recovery {
        partition: name,
        absent: absent_hosts,
        host: probe.member.host.clone(),
        from_backup: newer_backup.is_some(),
        last: last_position,
        complete_until: (time > 0).then(format_time),
    };

    let Some(confirmed_plan) = &target.confirmed_plan else { return Ok(Phase::Finished(plan)) };
    if plan.last < confirmed_plan.last || plan.absent.iter().any(|host| !confirmed_plan.absent.contains(host)) {
        return Err(ErrorCode::Conflict.with_message(format!(
            "{} has lost more data or hosts since the plan was made: run `drystone recover` again",
            plan.partition
        )));
    }
    if plan.from_backup {
        let started_at = context.now;
        return Ok(order_restore(target.partition, plan, probe.member, started_at, context));
    }
    Ok(Phase::Storing { plan, survivor: probe.member })
}

/// Orders `member` to restore the plan's backup, and schedules the next check of its position.
fn order_restore(
    partition: PartitionId,
    plan: Recovery,
    member: Member,
    started_at: Time,
    context: &mut JobContext<'_>,
) -> Phase {
    context.orders.push(build_probe_order(partition, &member, ReplicaCommand::ForceRestore(plan.last.index)));
    let probe = Probe::new(member, context.now + RESTORE_POLL_INTERVAL, context);
    Phase::Restoring { plan, probe, started_at }
}

fn advance_restore(
    partition: PartitionId,
    plan: Recovery,
    mut probe: Probe,
    started_at: Time,
    context: &mut JobContext<'_>,
) -> Result<Phase, OperationError> {
    let Some(report) = probe.poll_report(partition, context)? else {
        return Ok(Phase::Restoring { plan, probe, started_at });
    };
    if report.replica.last_position >= plan.last {
        return Ok(Phase::Storing { plan, survivor: probe.member });
    }
    if report.backup.is_none() {
        let message = format!("the backup that {} was restoring is damaged: run `drystone recover` again", plan.host);
        return Err(ErrorCode::HostFailure.with_message(message));
    }
    if context.now.duration_since(started_at) > RESTORE_TIMEOUT {
        let timeout = humantime::format_duration(RESTORE_TIMEOUT);
        let message =
            format!("the restore of partition {} timed out after {timeout}: see `drystone status`", plan.partition);
        return Err(ErrorCode::HostFailure.with_message(message));
    }
    Ok(order_restore(partition, plan, probe.member, started_at, context))
}

/// Builds the update that makes `survivor` the partition's only voter, in a new lineage.
fn build_recovery_update(
    context: &JobContext<'_>,
    partition: PartitionId,
    survivor: &Member,
) -> Result<Update, OperationError> {
    let view = context.view;
    let build_error = || build_changed_error(view, partition);
    if !context.partitions.wait_reasons.contains_key(&partition) {
        return Err(build_error());
    }
    let record = view.state.partitions.get(&partition).ok_or_else(build_error)?;
    let active_config = record.active_config.as_ref().ok_or_else(build_error)?;
    let host = view.state.hosts.get(&survivor.host).ok_or_else(build_error)?;

    let epoch = Epoch(record.newest_epoch.0 + EPOCH_GAP);
    let voters = vec![Voter { member: survivor.clone(), domain: record.domain_level.get_domain(host) }];
    let new_record = PartitionRecord {
        lineage: record.lineage + 1,
        newest_epoch: epoch,
        active_config: Some(PartitionConfig { epoch, master: survivor.clone(), voters, ..active_config.clone() }),
        is_rebuilt: true,
        ..record.clone()
    };
    Ok(Update::Partition(partition, new_record))
}

/// Returns the hosts of the unresponsive voters, if `partition` is replicated and cannot begin an epoch.
fn find_absent_voters(view: &ClusterView, partitions: &PartitionPlanner, partition: PartitionId) -> Vec<HostId> {
    let is_waiting = partitions.wait_reasons.contains_key(&partition);
    if !is_waiting || view.state.get_table_kind(partition) != TableKind::Replicated {
        return Vec::new();
    }
    let active_config = view.state.partitions.get(&partition).and_then(|record| record.active_config.as_ref());
    let voters = active_config.into_iter().flat_map(PartitionConfig::iter_members);
    voters.filter(|voter| !view.observed.is_responsive(voter, partition)).map(|voter| voter.host.clone()).collect()
}

fn is_recovered(view: &ClusterView, target: &RecoveryTarget) -> bool {
    view.state.partitions.get(&target.partition).is_some_and(|record| record.lineage > target.lineage)
}

fn build_changed_error(view: &ClusterView, partition: PartitionId) -> OperationError {
    let name = view.format_partition_name(partition);
    ErrorCode::Conflict.with_message(format!("{name} changed during the recovery: run `drystone recover` again"))
}
