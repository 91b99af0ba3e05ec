//! Decides whether a partition's master has failed, and selects the next master and its voters.
//!
//! A planned transfer uses the same selection.

use std::cmp::Reverse;

use drystone_protocol::control::MasterReport;
use drystone_protocol::{HostId, Member, PartitionConfig};

use super::PartitionContext;
use super::config::build_config;
use crate::plan::placement::compute_tie_breaker;

pub(crate) const UNFINISHED_CHANGE_REASON: &str = "an earlier change did not finish";

/// Returns why the master of `active_config` is not serving, or `None` if there is no evidence of a fault.
pub(super) fn find_failover_reason(context: &PartitionContext<'_>, active_config: &PartitionConfig) -> Option<String> {
    let master = &active_config.master;
    let observed = context.observed;
    let mut responsive_followers =
        active_config.iter_members().filter(|voter| *voter != master && context.is_responsive(voter)).peekable();
    let is_suspected_by_all = responsive_followers.peek().is_some()
        && responsive_followers.all(|follower| observed.is_suspecting(&follower.host, &master.host));
    let unhealthy_reason =
        observed.get_reporting_agent(&master.host).and_then(|agent| agent.health.unhealthy_reason.as_deref());

    let fault = if context.record.is_rebuilt {
        return Some("its voters were chosen by a rebuild or a recovery".to_owned());
    } else if let Some(reason) = unhealthy_reason {
        reason
    } else if is_suspected_by_all {
        "is silent"
    } else if context.is_lost(master) {
        "is lost"
    } else if context.record.newest_epoch > active_config.epoch {
        return Some(UNFINISHED_CHANGE_REASON.to_owned());
    } else if context.is_responsive(master) && observed.get_master_report(active_config, context.id).is_none() {
        "has restarted"
    } else {
        return None;
    };
    Some(format!("master {} {fault}", master.host))
}

/// Selects the master and the voters of the next configuration.
pub(super) struct MemberSelector<'a> {
    context: &'a PartitionContext<'a>,
    active_config: &'a PartitionConfig,
    /// The current master's report, unless that master has a fault.
    master_report: Option<&'a MasterReport>,
    /// The current voters and the caught-up learners, except those that are lost.
    candidates: Vec<&'a Member>,
}

impl<'a> MemberSelector<'a> {
    pub fn new(
        context: &'a PartitionContext<'a>,
        active_config: &'a PartitionConfig,
        master_report: Option<&'a MasterReport>,
    ) -> Self {
        let promotable_learners = master_report.into_iter().flat_map(|report| {
            let is_promotable = |learner: &&Member| {
                report.caught_up.contains(&learner.replica)
                    && context.is_responsive(learner)
                    && context.record.target.replicas.contains(&learner.host)
                    && !context.state.terminable_hosts.contains(&learner.host)
            };
            report.learners.iter().filter(is_promotable)
        });
        // A rebuilt configuration lists every replica that was found, including those that are still restoring.
        let is_incomplete = |member: &Member| {
            context.record.is_rebuilt
                && context.observed.get_replica(member, context.id).is_some_and(|report| report.restoring)
        };
        let candidates = active_config
            .iter_members()
            .chain(promotable_learners)
            .filter(|member| !context.is_lost(member) && !is_incomplete(member))
            .collect();
        Self { context, active_config, master_report, candidates }
    }

    /// Returns the candidates that could be voters under `master`, including `master` itself.
    pub fn find_eligible_voters(&self, master: &Member) -> Vec<&'a Member> {
        let is_eligible = |member: &&Member| {
            *member == master
                || (self.context.observed.are_connected(&master.host, &member.host) && !self.is_lagging(member))
        };
        self.candidates.iter().copied().filter(is_eligible).collect()
    }

    fn is_lagging(&self, member: &Member) -> bool {
        self.master_report.is_some_and(|report| report.lagging.contains(&member.replica))
    }

    /// Without a master's report, every member counts as caught up.
    fn is_caught_up(&self, member: &Member) -> bool {
        *member == self.active_config.master
            || self.master_report.is_none_or(|report| report.caught_up.contains(&member.replica))
    }

    /// Whether a configuration with `members` as its voters could acknowledge writes.
    fn meets_min_copies(&self, members: &[&Member]) -> bool {
        // The choice of master does not affect the result.
        let Some(master) = members.first() else { return false };
        let (config, _) = build_config(self.context, master, members);
        config.meets_min_copies()
    }

    pub fn select_master(&self) -> Option<&'a Member> {
        let context = self.context;
        let current_master = &self.active_config.master;
        let target = &context.record.target;
        let current_voter_count =
            if self.master_report.is_some() { self.find_eligible_voters(current_master).len() } else { 0 };
        let is_target_master = |host: &HostId| match &target.master {
            Some(target_master) => target_master == host,
            None => target.replicas.contains(host),
        };

        // The criteria, from the highest priority to the lowest.
        let get_rank = |&(index, member): &(usize, &&Member)| {
            let voters = self.find_eligible_voters(member);
            let keeps_voter_count = voters.len() >= current_voter_count;
            // A healthy master that is not a voter of the next epoch cannot answer its in-flight writes.
            let keeps_current_master = self.master_report.is_none() || voters.contains(&current_master);
            (
                self.meets_min_copies(&voters),
                self.is_caught_up(member),
                !context.observed.is_stopping(&member.host),
                is_target_master(&member.host) && keeps_voter_count && keeps_current_master,
                // A departing host transfers the master role without waiting for the target master, which may be slow to catch up.
                !context.host_states.is_departing(&member.host) && keeps_voter_count,
                *member == current_master,
                target.replicas.contains(&member.host),
                Reverse(compute_tie_breaker(context.id.number as usize, index)),
            )
        };
        let is_restoring =
            |member: &Member| context.observed.get_replica(member, context.id).is_some_and(|report| report.restoring);
        let eligible_masters =
            self.candidates.iter().enumerate().filter(|(_, member)| {
                context.is_responsive(member) && !is_restoring(member) && !self.is_lagging(member)
            });

        // Fast path for the common case: the current master stays if it meets the first four criteria.
        let is_optimal_current_master = |candidate: &(usize, &&Member)| {
            *candidate.1 == current_master && matches!(get_rank(candidate), (true, true, true, true, ..))
        };
        eligible_masters
            .clone()
            .find(is_optimal_current_master)
            .or_else(|| eligible_masters.max_by_key(get_rank))
            .map(|(_, member)| *member)
    }

    pub fn select_voters(&self, master: &'a Member) -> Vec<&'a Member> {
        let context = self.context;
        let target_hosts = &context.record.target.replicas;
        let eligible_voters = self.find_eligible_voters(master);

        // A move adds the new replica before it removes the old one.
        let is_target_caught_up = target_hosts
            .iter()
            .all(|host| eligible_voters.iter().any(|member| member.host == *host && self.is_caught_up(member)));
        // A master that steps down remains a voter for one more epoch, to learn that its last writes were committed.
        let may_have_pending_replies = |member: &Member| {
            *member == self.active_config.master
                || context.observed.get_replica(member, context.id).is_some_and(|report| report.has_pending_replies)
        };
        let should_leave = |member: &Member| {
            context.observed.is_stopping(&member.host)
                || (is_target_caught_up && self.master_report.is_some() && !target_hosts.contains(&member.host))
        };
        let should_stay =
            |member: &&Member| *member == master || may_have_pending_replies(member) || !should_leave(member);
        let staying_voters: Vec<&Member> = eligible_voters.iter().copied().filter(should_stay).collect();
        if self.meets_min_copies(&staying_voters) {
            return staying_voters;
        }

        // Keep only the leaving voters that help to meet `min_copies`. The group may not launch an instance in another
        // zone until the others have left.
        let is_required = |member: &&Member| {
            should_stay(member) || self.meets_min_copies(&[&staying_voters[..], &[*member]].concat())
        };
        let required_voters: Vec<&Member> = eligible_voters.iter().copied().filter(is_required).collect();
        if self.meets_min_copies(&required_voters) { required_voters } else { eligible_voters }
    }
}
