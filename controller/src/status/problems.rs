//! Finds the problems in the status. Each has a description, the controller's response and any next step for an operator.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use drystone_protocol::admin::{HostState, Problem, ProblemCode, Severity};
use drystone_protocol::control::ReplicaReport;
use drystone_protocol::operations::Deploy;
use drystone_protocol::{HostId, PartitionId};
use humantime::format_duration;

use super::partitions::{PartitionCondition, get_partition_condition};
use super::problem_timers::{DEPLOY_STALL_THRESHOLD, OUTAGE_THRESHOLD};
use super::{StatusView, get_host_state};
use crate::fleet::{Group, InstancePhase};
use crate::observe::{HostAssessment, LifecycleState, PlacementEligibility};
use crate::plan::epoch::WaitReason;
use crate::plan::records;

/// If more hosts than this have the same problem, they share one entry in the status.
const MAX_LISTED_HOSTS: usize = 3;

fn new_auto_resolving_problem(code: ProblemCode, message: impl Into<String>, response: impl Into<String>) -> Problem {
    Problem { code, severity: Severity::Working, message: message.into(), doing: response.into(), next_step: None }
}

fn new_warning(
    code: ProblemCode,
    message: impl Into<String>,
    response: impl Into<String>,
    next_step: impl Into<String>,
) -> Problem {
    Problem {
        severity: Severity::Warning,
        next_step: Some(next_step.into()),
        ..new_auto_resolving_problem(code, message, response)
    }
}

fn new_critical(
    code: ProblemCode,
    message: impl Into<String>,
    response: impl Into<String>,
    next_step: impl Into<String>,
) -> Problem {
    Problem { severity: Severity::Critical, ..new_warning(code, message, response, next_step) }
}

/// Counts the problems of the highest severity. `problems` must be sorted with the most severe first.
pub(super) fn summarize_problems(problems: &[Problem]) -> String {
    let Some(severity) = problems.first().map(|problem| problem.severity) else { return "No problems.".to_owned() };

    let count = problems.iter().filter(|problem| problem.severity == severity).count();
    let plural_suffix = if count == 1 { "" } else { "s" };
    match severity {
        Severity::Critical => format!("{count} critical problem{plural_suffix}. Action required."),
        Severity::Warning => format!("{count} warning{plural_suffix}."),
        Severity::Working => format!("Drystone is working on {count} problem{plural_suffix}. No action required."),
    }
}

/// Finds the problems that keep the cluster from being settled. `drystone wait` returns when there are none.
pub(super) fn find_unsettled_problems(view: &StatusView<'_>) -> Vec<Problem> {
    let mut problems = Vec::new();
    if let Some(reason) = view.get_halt_reason() {
        problems.push(new_critical(
            ProblemCode::ControllerHalted,
            format!("the controller has halted: {reason}"),
            "The controller makes no changes, because they could destroy data. Hosts keep serving, but cannot fail over.",
            "Do not restart any agent. Check the controller's ZooKeeper address and root, then follow the message.",
        ));
    } else if view.state.cluster.is_none() {
        problems.push(describe_pending_creation(view));
    } else if view.startup_grace.is_some() {
        // During the grace period, every host that has not reported yet would appear to be lost.
        return vec![new_auto_resolving_problem(
            ProblemCode::AgentsConnecting,
            "agents are connecting to this controller, which has just become the leader",
            "They keep serving meanwhile.",
        )];
    }

    if view.host_states.has_too_many_offline_hosts {
        problems.push(new_critical(
            ProblemCode::TooManyHostsOffline,
            "maintenance mode: too many hosts are silent, so none is replaced",
            "Failover and repairs continue, and no instance is terminated. The mode ends when the hosts report.",
            "Check the network between the controller and the hosts. Do not terminate any of them.",
        ));
    }
    problems.extend(find_partition_problems(view));
    problems.extend(collect_host_problems(view, |id, assessment| find_unsettled_host_problems(view, id, assessment)));
    problems.extend(view.get_group().and_then(|group| find_group_problem(view, group)));

    if problems.is_empty() && !view.host_states.is_in_maintenance && has_replicas_to_drop(view) {
        problems.push(new_auto_resolving_problem(
            ProblemCode::ReplicasDropping,
            "replicas that have moved are being dropped",
            "Their files are being deleted.",
        ));
    }
    problems
}

/// Finds the problems that a settled cluster can have.
pub(super) fn find_steady_state_problems(view: &StatusView<'_>) -> Vec<Problem> {
    let mut problems = Vec::new();
    if let Some(reason) = &view.host_states.scale_in_blocked_reason {
        problems.push(new_warning(
            ProblemCode::ScaleInBlocked,
            reason,
            "The group stays above its desired size.",
            "Set a sufficient size with `drystone scale`, or fix the cause. Do not remove scale-in protection.",
        ));
    }
    if view.state.is_closed() {
        problems.push(new_warning(
            ProblemCode::ClusterDecommissioning,
            "the cluster is being decommissioned, and rejects writes",
            "It still serves reads.",
            "Finish with `drystone decommission`, or run `drystone decommission --undo`.",
        ));
    }
    if view.state.operator_settings.maintenance {
        problems.push(new_warning(
            ProblemCode::MaintenanceMode,
            "maintenance mode is on",
            "Failover and repairs continue. Nothing is rebalanced, dropped or terminated.",
            "Run `drystone maintenance off` when the work is done.",
        ));
    }
    if let Some(deploy) = &view.state.operator_settings.deploy {
        problems.push(describe_deploy(view, deploy));
    }
    if let Some(error) = view.fleet.as_ref().and_then(|view| view.error.as_ref()) {
        problems.push(new_warning(
            ProblemCode::GroupUnreadable,
            format!("cannot read the group: {error}"),
            "The controller keeps retrying. Failover continues, but no host is added or replaced.",
            "If the error persists, check the controller's IAM role and AWS's service health.",
        ));
    }

    problems
        .extend(collect_host_problems(view, |id, assessment| find_steady_state_host_problems(view, id, assessment)));
    problems
}

fn describe_pending_creation(view: &StatusView<'_>) -> Problem {
    let blocker = records::get_creation_blocker(view).unwrap_or_else(|| "the store".to_owned());
    let message = format!("cluster creation is waiting for {blocker}");
    let response = "The controller then creates the cluster.";

    let wait_duration = view.problem_timers.updated_at.duration_since(view.observed.start_time);
    if wait_duration > view.settings.launch_timeout {
        let next_step = "Read the agents' logs, and check that they can reach ZooKeeper and this controller.";
        new_warning(ProblemCode::ClusterCreationPending, message, response, next_step)
    } else {
        new_auto_resolving_problem(ProblemCode::ClusterCreationPending, message, response)
    }
}

/// Whether a reporting host has a replica that is not in its partition's target, or whose table has been dropped.
fn has_replicas_to_drop(view: &StatusView<'_>) -> bool {
    let should_drop = |(host, report): (&HostId, &ReplicaReport)| {
        let id = report.identity.partition;
        let is_table_dropped =
            view.state.cluster.as_ref().is_some_and(|cluster| cluster.dropped_table_ids.contains(&id.table));
        is_table_dropped || view.state.partitions.get(&id).is_some_and(|record| !record.target.replicas.contains(host))
    };
    view.observed.get_live_replicas().any(should_drop)
}

fn describe_deploy(view: &StatusView<'_>, deploy: &Deploy) -> Problem {
    let done_count = deploy.done.len();
    let response = "The hosts that the deploy has paused have no masters meanwhile.";
    let next_step = "Run `drystone deploy` again with --resume, or with --abort.";

    if deploy.halted {
        new_warning(
            ProblemCode::DeployHalted,
            format!("a deploy has halted, with {done_count} hosts done"),
            response,
            next_step,
        )
    } else if view.problem_timers.is_deploy_stalled() {
        let threshold = format_duration(DEPLOY_STALL_THRESHOLD);
        let message = format!("a deploy may have halted, with {done_count} hosts done and no progress for {threshold}");
        new_warning(ProblemCode::DeployStalled, message, response, next_step)
    } else {
        new_auto_resolving_problem(
            ProblemCode::DeployRunning,
            format!("a deploy is running, with {done_count} hosts done"),
            response,
        )
    }
}

/// Returns one problem for each distinct condition, which lists the partitions that have it.
fn find_partition_problems(view: &StatusView<'_>) -> Vec<Problem> {
    let mut ids_by_condition: BTreeMap<PartitionCondition<'_>, Vec<PartitionId>> = BTreeMap::new();
    for table in view.state.get_tables() {
        for (id, record) in view.state.iter_partitions(table) {
            if let Some(condition) = get_partition_condition(view, table, id, record) {
                ids_by_condition.entry(condition).or_default().push(id);
            }
        }
    }

    let mut problems = Vec::new();
    for (condition, ids) in ids_by_condition {
        let longest_outage =
            ids.iter().map(|id| view.problem_timers.get_outage_duration(*id)).max().unwrap_or_default();
        let mut problem = describe_condition(&condition);
        if let Some((severity, next_step)) = get_escalation(view, &condition, longest_outage) {
            problem.severity = severity;
            problem.next_step = Some(next_step.to_owned());
        }
        problem.message = format!("{}: {}", view.format_partition_list(&ids), problem.message);
        problems.push(problem);
    }
    problems
}

/// Returns a higher severity and a next step, if `condition` is no longer expected to resolve without an operator.
fn get_escalation(
    view: &StatusView<'_>,
    condition: &PartitionCondition<'_>,
    outage_duration: Duration,
) -> Option<(Severity, &'static str)> {
    let is_long_outage = outage_duration > OUTAGE_THRESHOLD;
    let is_scaling_out = view.host_states.scale_out_since.is_some();
    match condition {
        PartitionCondition::ChangingEpoch
        | PartitionCondition::FirstReplicaSilent
        | PartitionCondition::MasterUnconfirmed
        | PartitionCondition::Waiting(WaitReason::LineageUpdate)
            if is_long_outage =>
        {
            Some((
                Severity::Critical,
                "This should take under a second. Read `drystone events`, and check the network between the hosts.",
            ))
        }
        PartitionCondition::Waiting(WaitReason::InitialReplicas) if is_long_outage && !is_scaling_out => {
            Some((Severity::Critical, "Start hosts in two zones."))
        }
        PartitionCondition::NoEligibleHost if !is_scaling_out => Some((Severity::Warning, "Add a host.")),
        _ => None,
    }
}

/// Calls `find_problems` for each host, and prefixes each message with the host's id.
///
/// A problem that more than `MAX_LISTED_HOSTS` hosts have, as in a zone outage, is reported once.
fn collect_host_problems<const N: usize>(
    view: &StatusView<'_>,
    find_problems: impl Fn(&HostId, &HostAssessment) -> [Option<Problem>; N],
) -> Vec<Problem> {
    let mut hosts_by_problem: BTreeMap<(String, String), (Problem, Vec<&HostId>)> = BTreeMap::new();
    for (id, assessment) in &view.host_states.hosts {
        for problem in find_problems(id, assessment).into_iter().flatten() {
            let key = (problem.message.clone(), problem.doing.clone());
            let (_, hosts) = hosts_by_problem.entry(key).or_insert((problem, Vec::new()));
            hosts.push(id);
        }
    }

    let mut problems = Vec::new();
    for (problem, hosts) in hosts_by_problem.into_values() {
        if hosts.len() > MAX_LISTED_HOSTS {
            let other_count = hosts.len() - 1;
            let message = format!("{} {}; {other_count} more hosts have the same problem", hosts[0], problem.message);
            problems.push(Problem { message, ..problem });
        } else {
            for id in hosts {
                problems.push(Problem { message: format!("{id} {}", problem.message), ..problem.clone() });
            }
        }
    }
    problems
}

fn find_unsettled_host_problems(
    view: &StatusView<'_>,
    id: &HostId,
    assessment: &HostAssessment,
) -> [Option<Problem>; 2] {
    let unhealthy_reason =
        view.observed.get_reporting_agent(id).and_then(|agent| agent.health.unhealthy_reason.as_ref());
    let health_problem =
        unhealthy_reason.map(|reason| describe_unhealthy_host(view, ProblemCode::HostUnhealthy, reason, assessment));

    let phase = view.get_group().and_then(|group| group.instances.get(id)).map(|instance| instance.phase);
    let state_problem = match (get_host_state(view, id), phase) {
        (HostState::Draining, _) if assessment.lifecycle_state == LifecycleState::Drained => None,
        (HostState::Live, _)
        | (_, Some(InstancePhase::OutOfService | InstancePhase::WarmingWait))
        | (HostState::Joining, None) => None,
        (_, Some(InstancePhase::Pending | InstancePhase::PendingWait)) => Some(new_auto_resolving_problem(
            ProblemCode::HostLaunching,
            "is launching",
            format!(
                "It gets partitions once its agent reports. The launch is abandoned after {}.",
                format_duration(view.settings.launch_timeout)
            ),
        )),
        (HostState::Silent, _) => Some(describe_unhealthy_host(view, ProblemCode::HostSilent, "is silent", assessment)),
        (HostState::Draining, _) => Some(new_auto_resolving_problem(
            ProblemCode::HostDraining,
            "is draining",
            "Its masters are moving to other hosts. If it is leaving the group, its replicas move too.",
        )),
        (HostState::Joining, _) => Some(new_auto_resolving_problem(
            ProblemCode::HostJoining,
            "is joining",
            "It gets partitions once its instance is in service.",
        )),
    };
    [health_problem, state_problem]
}

fn find_steady_state_host_problems(
    view: &StatusView<'_>,
    id: &HostId,
    assessment: &HostAssessment,
) -> [Option<Problem>; 4] {
    let disk_problem = assessment.is_low_on_disk.then(|| {
        new_warning(
            ProblemCode::HostLowOnDisk,
            "is low on disk space, and is assigned no new replicas",
            "It keeps serving its current replicas.",
            "Add disk space, or add hosts with `drystone scale`.",
        )
    });

    let is_drain_blocked = assessment.lifecycle_state == LifecycleState::Drained
        && assessment.eligibility == PlacementEligibility::RetainOnly;
    let drain_problem = is_drain_blocked.then(|| {
        new_warning(
            ProblemCode::HostDrainBlocked,
            "has no masters, but keeps its replicas: there is no other host for them",
            "The replicas move when another host is available.",
            "Add a host with `drystone scale`, or run `drystone host undrain`.",
        )
    });

    let notice_problem = assessment.termination_notice.as_ref().map(|notice| {
        new_auto_resolving_problem(
            ProblemCode::HostTerminationNotice,
            format!("is assigned no masters, ahead of {notice}"),
            "Its masters move to other hosts.",
        )
    });

    let bucket_error = view.observed.agents.get(id).and_then(|agent| agent.health.bucket_error.as_ref());
    let bucket_problem = bucket_error.map(|error| {
        new_warning(
            ProblemCode::HostBucketFailing,
            format!("cannot use the backups: {error}"),
            "It keeps serving, and retries. Meanwhile no replica can be rebuilt.",
            "Check the bucket, and the hosts' access to it.",
        )
    });

    [disk_problem, drain_problem, notice_problem, bucket_problem]
}

fn describe_unhealthy_host(
    view: &StatusView<'_>,
    code: ProblemCode,
    message: &str,
    assessment: &HostAssessment,
) -> Problem {
    let delay = format_duration(view.settings.rebalance_delay);
    if assessment.lifecycle_state == LifecycleState::Leaving {
        new_auto_resolving_problem(code, message, "It is leaving the group, and its replicas move to other hosts.")
    } else if view.host_states.is_in_maintenance {
        new_auto_resolving_problem(code, message, "Its masters move. In maintenance mode it is not replaced.")
    } else if view.fleet.is_some() {
        new_auto_resolving_problem(
            code,
            message,
            format!("Its masters move. If it is not healthy within {delay}, the group replaces it."),
        )
    } else {
        new_warning(
            code,
            message,
            format!("Its masters move now, and its replicas move after {delay}."),
            "Restart its agent, or start another host.",
        )
    }
}

fn find_group_problem(view: &StatusView<'_>, group: &Group) -> Option<Problem> {
    let in_service_count = group.iter_in_service().count();
    if in_service_count < group.desired_size {
        let message = format!("the group has {in_service_count} of {} instances in service", group.desired_size);
        return Some(if view.host_states.is_scale_out_overdue {
            new_warning(
                ProblemCode::GroupBelowDesiredSize,
                message,
                "Replicas are placed on the existing hosts.",
                "Check the group's activity history for failed launches.",
            )
        } else if view.host_states.is_in_maintenance {
            new_auto_resolving_problem(
                ProblemCode::GroupBelowDesiredSize,
                message,
                "In maintenance mode the group does not replace dead instances.",
            )
        } else {
            new_auto_resolving_problem(ProblemCode::GroupBelowDesiredSize, message, "The group is launching more.")
        });
    }

    let zones_in_service: BTreeSet<&str> =
        group.iter_in_service().map(|(_, instance)| instance.zone.as_str()).collect();
    let needs_second_zone = group.zones.len() > 1 && zones_in_service.len() == 1 && view.state.get_min_host_count() > 1;
    needs_second_zone.then(|| {
        new_critical(
            ProblemCode::GroupInOneZone,
            "every instance is in one zone, and writes need two",
            "The controller waits for a host in another zone.",
            "Raise the desired size with `drystone scale`.",
        )
    })
}

/// Returns the problem for `condition` at its initial severity, before any escalation.
fn describe_condition(condition: &PartitionCondition<'_>) -> Problem {
    match condition {
        PartitionCondition::Waiting(WaitReason::AbsentVoters(absent_hosts)) => {
            let host_list = absent_hosts.iter().map(|host| &*host.0).collect::<Vec<_>>().join(" or ");
            new_critical(
                ProblemCode::PartitionWaitingForVoters,
                format!("waiting for {host_list}, without which acknowledged writes may be missing"),
                "The controller promotes no other replica to master, and terminates none of those hosts.",
                "Start a listed host's agent on its own data directory. If all are permanently lost, run `drystone recover`.",
            )
        }
        PartitionCondition::Waiting(WaitReason::InitialReplicas) => new_auto_resolving_problem(
            ProblemCode::PartitionWaitingForHosts,
            "waiting for enough hosts to start",
            "The partitions start once there are hosts in two zones.",
        ),
        PartitionCondition::Waiting(WaitReason::LineageUpdate) => new_auto_resolving_problem(
            ProblemCode::PartitionRecovering,
            "starting a new lineage",
            "A recovery is in progress.",
        ),
        PartitionCondition::Waiting(WaitReason::InitialLoad) | PartitionCondition::Loading => {
            new_auto_resolving_problem(ProblemCode::PartitionLoading, "loading", "Hosts are fetching the data.")
        }
        PartitionCondition::ChangingEpoch => new_auto_resolving_problem(
            ProblemCode::PartitionChangingEpoch,
            "changing epoch",
            "Requests are queued until the master is serving.",
        ),
        PartitionCondition::FirstReplicaSilent => new_auto_resolving_problem(
            ProblemCode::PartitionFirstReplicaSilent,
            "its first replica is silent",
            "Clients are being redirected to another replica.",
        ),
        PartitionCondition::MasterUnconfirmed => new_auto_resolving_problem(
            ProblemCode::PartitionMasterUnconfirmed,
            "the master is not known to be serving",
            "If its followers cannot reach it either, one of them is promoted.",
        ),
        PartitionCondition::TooFewCopies => new_critical(
            ProblemCode::PartitionTooFewCopies,
            "too few copies, so writes are refused until another has caught up",
            "Reads are still served. A new replica is built as soon as a host is available.",
            "Unless a replica is being built, start a host in a second zone.",
        ),
        PartitionCondition::Restoring => new_auto_resolving_problem(
            ProblemCode::PartitionRestoring,
            "restoring a replica from backup",
            "The other replicas serve meanwhile.",
        ),
        PartitionCondition::UnderReplicated => new_auto_resolving_problem(
            ProblemCode::PartitionUnderReplicated,
            "a replica is missing or catching up",
            "The other replicas serve meanwhile.",
        ),
        PartitionCondition::NoEligibleHost => new_auto_resolving_problem(
            ProblemCode::PartitionNoEligibleHost,
            "a replica is missing, and no host can take it",
            "The replica is built as soon as a host is available.",
        ),
        PartitionCondition::Moving => new_auto_resolving_problem(
            ProblemCode::PartitionMoving,
            "moving",
            "Each new replica is built before the old one is dropped.",
        ),
    }
}
