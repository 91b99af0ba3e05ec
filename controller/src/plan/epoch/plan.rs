//! Decides whether a partition needs a new epoch, and with which master and voters.

use drystone_protocol::control::MasterStage;
use drystone_protocol::{HostId, Member, PartitionConfig};

use super::PartitionContext;
use super::config::build_config;
use super::failover::{MemberSelector, find_failover_reason};
use crate::state::FailureDomainLevel;

pub(crate) enum EpochPlan {
    /// Keep the active configuration.
    Keep,
    /// The partition needs a new epoch, but cannot safely begin one.
    Wait(WaitReason),
    Change(EpochProposal),
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum WaitReason {
    /// Until one of these hosts responds, a new master may lack acknowledged writes.
    AbsentVoters(Vec<HostId>),
    /// A voter has not yet switched to the lineage of a forced recovery.
    LineageUpdate,
    /// The replicas have not yet loaded the table's initial data.
    InitialLoad,
    /// Too few replicas exist for the first epoch.
    InitialReplicas,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Urgency {
    /// Client requests are blocked until the change completes.
    Outage,
    /// The partition is serving, but has a faulty voter.
    Repair,
    Planned,
}

pub(crate) struct EpochProposal {
    pub config: PartitionConfig,
    pub domain_level: FailureDomainLevel,
    pub urgency: Urgency,
    /// The cause of the change, for the event log.
    pub reason: String,
}

pub(crate) fn plan_epoch(context: &PartitionContext<'_>) -> EpochPlan {
    let &PartitionContext { id, record, observed, .. } = context;
    let Some(active_config) = &record.active_config else { return plan_first_epoch(context) };
    let old_master = &active_config.master;
    let wait_for_voters = || EpochPlan::Wait(WaitReason::AbsentVoters(find_absent_hosts(context, active_config)));

    let has_old_lineage =
        |voter: &Member| observed.get_replica(voter, id).is_some_and(|report| report.identity.lineage < record.lineage);
    if active_config.iter_members().any(has_old_lineage) {
        return EpochPlan::Wait(WaitReason::LineageUpdate);
    }

    let master_fault = find_failover_reason(context, active_config);
    let master_report = if master_fault.is_none() { observed.get_master_report(active_config, id) } else { None };
    if master_fault.is_none() && !context.is_responsive(old_master) {
        // The master is not reporting, but it is still serving if a responsive voter receives its heartbeats.
        let has_responsive_voter = active_config.iter_members().any(|voter| context.is_responsive(voter));
        return if has_responsive_voter { EpochPlan::Keep } else { wait_for_voters() };
    }

    let selector = MemberSelector::new(context, active_config, master_report);
    let Some(master) = selector.select_master() else { return wait_for_voters() };
    let voters = selector.select_voters(master);
    let (config, domain_level) = build_config(context, master, &voters);

    let removed_voter = active_config.iter_members().find(|voter| !voters.contains(voter));
    let faulty_voter = removed_voter.filter(|voter| !selector.find_eligible_voters(master).contains(voter));
    let urgency = match faulty_voter {
        _ if master_fault.is_some() || !active_config.meets_min_copies() => Urgency::Outage,
        Some(_) if master == old_master && active_config.is_quorum(|voter| voters.contains(&voter)) => Urgency::Repair,
        Some(_) => Urgency::Outage,
        None => Urgency::Planned,
    };
    let is_urgent = urgency != Urgency::Planned;

    let was_voter = |member: &Member| active_config.iter_members().any(|voter| voter == member);
    let has_restarted = |voter: &&Member| {
        observed.get_replica(voter, id).is_some_and(|report| report.restart_epoch >= Some(active_config.epoch))
    };
    let reason = if let Some(master_fault) = master_fault {
        master_fault
    } else if let Some(voter) = faulty_voter {
        format!("{} is lagging behind or disconnected from {}", voter.host, master.host)
    } else if master != old_master {
        format!("{} transfers the master role", old_master.host)
    } else if let Some(voter) = voters.iter().find(|voter| !was_voter(voter)) {
        format!("{} has caught up", voter.host)
    } else if let Some(voter) = removed_voter {
        format!("{} is leaving", voter.host)
    } else if let Some(voter) = active_config.iter_members().find(has_restarted) {
        // The restart also lost the voter's commit index, which an idle master would never send again.
        format!("{} has restarted", voter.host)
    } else if config.meets_min_copies() && !active_config.meets_min_copies() {
        "its voters now span enough zones".to_owned()
    } else if config.durability != active_config.durability || config.min_copies != active_config.min_copies {
        "the table's settings have changed".to_owned()
    } else {
        return EpochPlan::Keep;
    };

    // The old master's seal alone is used only if every unresponsive voter is known to be lost. Until then, those
    // voters could still replace it.
    let is_master_seal_sufficient = context.is_responsive(old_master)
        && context.is_master_log_complete(active_config)
        && active_config.iter_members().all(|voter| context.is_responsive(voter) || context.is_lost(voter));
    let can_seal = is_master_seal_sufficient
        || context.has_sufficient_seals(
            active_config,
            |voter| context.is_responsive(voter),
            |voter| context.may_have_lost_writes(active_config, voter),
        );
    if !can_seal {
        return if master_report.is_some() && !is_urgent { EpochPlan::Keep } else { wait_for_voters() };
    }
    if !is_urgent && master_report.is_some_and(|report| report.stage() != MasterStage::Active) {
        return EpochPlan::Keep;
    }
    EpochPlan::Change(EpochProposal { config, domain_level, urgency, reason })
}

/// The first epoch begins once every healthy target host has its replica, and those replicas meet `min_copies`.
fn plan_first_epoch(context: &PartitionContext<'_>) -> EpochPlan {
    let &PartitionContext { id, record, table, state, observed, .. } = context;
    let target = &record.target;
    let has_load_source = table.load_source.is_some();
    let iter_target_hosts = || target.replicas.iter().filter(|host| !state.terminable_hosts.contains(host));
    let ready_members: Vec<Member> = iter_target_hosts()
        .filter_map(|host| observed.get_member_on_host(host, id, record.lineage))
        .filter(|member| context.is_responsive(member) && (!has_load_source || context.has_data(member)))
        .collect();
    let healthy_host_count = iter_target_hosts().filter(|host| observed.is_healthy(host)).count();

    if let Some(master) = ready_members.iter().find(|member| Some(&member.host) == target.master.as_ref()) {
        let (config, domain_level) = build_config(context, master, &ready_members.iter().collect::<Vec<_>>());
        if ready_members.len() >= healthy_host_count && config.meets_min_copies() {
            return EpochPlan::Change(EpochProposal {
                config,
                domain_level,
                urgency: Urgency::Outage,
                reason: "the table is new".to_owned(),
            });
        }
    }
    EpochPlan::Wait(if has_load_source { WaitReason::InitialLoad } else { WaitReason::InitialReplicas })
}

/// Returns the hosts of the unresponsive voters, sorted.
fn find_absent_hosts(context: &PartitionContext<'_>, active_config: &PartitionConfig) -> Vec<HostId> {
    let absent_voters = active_config.iter_members().filter(|voter| !context.is_responsive(voter));
    let mut absent_hosts: Vec<HostId> = absent_voters.map(|voter| voter.host.clone()).collect();
    absent_hosts.sort();
    absent_hosts
}
