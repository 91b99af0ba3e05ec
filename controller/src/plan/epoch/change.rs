//! Runs one epoch change, from the write that begins it to its activation.
//!
//! Its progress is kept only in memory. A controller that finds an epoch begun but not activated begins a higher one.

use std::collections::BTreeMap;
use std::time::Duration;

use drystone_protocol::control::{BecomeMaster, MasterStage, ReplicaCommand};
use drystone_protocol::{Member, PartitionConfig, Position, Time};

use super::PartitionContext;
use super::plan::EpochProposal;

/// A change whose new master is not ready within this time is abandoned and retried.
const BASE_CHANGE_TIMEOUT: Duration = Duration::from_secs(1);
/// Each retry doubles the timeout, at most this many times.
const MAX_TIMEOUT_DOUBLINGS: u32 = 3;
/// Must exceed the duration of a lease.
const LEASE_EXPIRY_MARGIN: Duration = Duration::from_millis(600);

pub(crate) struct EpochChange {
    pub proposal: EpochProposal,
    /// The number of earlier attempts that were abandoned.
    pub attempt: u32,
    start_time: Time,
    seals: BTreeMap<Member, Seal>,
    /// The end of the log that the new master adopts, and the replica that has that log. It is chosen once.
    adopted_log: Option<(Position, Member)>,
}

/// A voter's promise to reject epochs below the proposed one.
struct Seal {
    last_position: Position,
    may_have_lost_writes: bool,
    /// Whether the voter is the old master and holds every acknowledged write, so that no other seal is needed.
    is_sufficient_alone: bool,
    /// When the last lease that the voter granted to the old master expires, on the controller's clock.
    lease_expiry: Time,
}

pub(crate) enum ChangeProgress {
    /// Send these commands, and call [`EpochChange::advance`] again after any report, or at the given time.
    InProgress(Vec<(Member, ReplicaCommand)>, Option<Time>),
    Activate,
    Abandon,
}

impl EpochChange {
    pub fn new(proposal: EpochProposal, attempt: u32, now: Time) -> Self {
        Self { proposal, attempt, start_time: now, seals: BTreeMap::new(), adopted_log: None }
    }

    /// Call it only once the proposed epoch is stored as the partition's newest.
    pub fn advance(&mut self, context: &PartitionContext<'_>, now: Time) -> ChangeProgress {
        let active_config = context.record.active_config.as_ref();
        let mut commands = match active_config {
            Some(active_config) => self.collect_seals(context, active_config, now),
            None => Vec::new(),
        };

        let new_config = &self.proposal.config;
        let new_master = &new_config.master;
        if self.adopted_log.is_none() {
            self.adopted_log = match active_config {
                Some(active_config) => self.find_highest_log(context, active_config),
                None if context.table.load_source.is_some() => {
                    Some((Position::INITIAL_LOAD_POSITION, new_master.clone()))
                }
                None => Some((Position::default(), new_master.clone())),
            };
        }

        let stage = context.observed.get_master_report(new_config, context.id).map(|report| report.stage());
        let is_ready = self.adopted_log.is_some() && stage >= Some(MasterStage::Ready);
        let is_usable =
            |voter: &Member| !context.is_lost(voter) && context.observed.are_connected(&new_master.host, &voter.host);
        let timeout = BASE_CHANGE_TIMEOUT * (1 << self.attempt.min(MAX_TIMEOUT_DOUBLINGS));
        let has_timed_out = now.duration_since(self.start_time) > timeout;
        let has_failed = !is_ready && (has_timed_out || !new_config.iter_members().all(is_usable));
        if !context.is_responsive(new_master) || has_failed {
            return ChangeProgress::Abandon;
        }

        if is_ready {
            let lease_expiry = active_config.map_or(now, |config| self.get_old_lease_expiry(context, config));
            return if now >= lease_expiry {
                ChangeProgress::Activate
            } else {
                ChangeProgress::InProgress(commands, Some(lease_expiry))
            };
        }

        if stage.is_none()
            && let Some((required_position, source)) = self.adopted_log.clone()
        {
            if source != *new_master {
                commands.push((source, ReplicaCommand::TransferLog(new_master.clone())));
            }
            let lead = BecomeMaster { config: new_config.clone(), required_position };
            commands.push((new_master.clone(), ReplicaCommand::BecomeMaster(lead)));
        }
        ChangeProgress::InProgress(commands, None)
    }

    /// Records newly reported seals, and returns a `Seal` command for each voter that has not sealed.
    fn collect_seals(
        &mut self,
        context: &PartitionContext<'_>,
        active_config: &PartitionConfig,
        now: Time,
    ) -> Vec<(Member, ReplicaCommand)> {
        let mut commands = Vec::new();
        for voter in active_config.iter_members() {
            if let Some(report) = context.observed.get_replica(voter, context.id)
                && report.promised_epoch == self.proposal.config.epoch
                && let Some(seal_report) = report.seal
            {
                let seal = Seal {
                    last_position: seal_report.last_position,
                    may_have_lost_writes: context.may_have_lost_writes(active_config, voter),
                    is_sufficient_alone: *voter == active_config.master
                        && context.is_master_log_complete(active_config),
                    lease_expiry: now + Duration::from_micros(seal_report.lease_micros),
                };
                self.seals.entry(voter.clone()).or_insert(seal);
            } else if !self.seals.contains_key(voter) {
                commands.push((voter.clone(), ReplicaCommand::Seal(active_config.master.host.clone())));
            }
        }
        commands
    }

    /// Returns the highest sealed log that the new master can fetch, or `None` until that log is certain to hold every
    /// acknowledged write.
    fn find_highest_log(
        &self,
        context: &PartitionContext<'_>,
        active_config: &PartitionConfig,
    ) -> Option<(Position, Member)> {
        let new_config = &self.proposal.config;
        let old_master = &active_config.master;

        // An old master that remains a voter may have writes in flight. Waiting for its seal preserves them, and avoids
        // waiting for its lease to expire.
        let should_wait_for_old_master = new_config.iter_members().any(|voter| voter == old_master)
            && (self.attempt == 0 || context.is_responsive(old_master));
        if should_wait_for_old_master && !self.seals.contains_key(old_master) {
            return None;
        }

        let is_reachable = |voter: &Member| {
            context.is_responsive(voter) && context.observed.are_connected(&voter.host, &new_config.master.host)
        };
        let reachable_seals = self.seals.iter().filter(|(voter, _)| is_reachable(voter));
        let (source, highest_seal) =
            reachable_seals.max_by_key(|(voter, seal)| (seal.last_position, **voter == new_config.master))?;

        // A seal counts only if the chosen log is at least as high as that voter's log.
        let is_covered =
            |voter: &Member| self.seals.get(voter).is_some_and(|seal| seal.last_position <= highest_seal.last_position);
        let may_have_lost_writes = |voter: &Member| self.seals.get(voter).is_some_and(|seal| seal.may_have_lost_writes);
        let is_master_seal_sufficient = is_covered(old_master) && self.seals[old_master].is_sufficient_alone;
        let is_complete =
            is_master_seal_sufficient || context.has_sufficient_seals(active_config, is_covered, may_have_lost_writes);
        is_complete.then(|| (highest_seal.last_position, source.clone()))
    }

    /// Returns the time from which the old master cannot hold a lease from any quorum.
    fn get_old_lease_expiry(&self, context: &PartitionContext<'_>, active_config: &PartitionConfig) -> Time {
        if context.record.is_rebuilt {
            // The real old master is unknown, so every lease that any voter may have granted must expire.
            return self.seals.values().map(|seal| seal.lease_expiry + LEASE_EXPIRY_MARGIN).max().unwrap_or(Time::MAX);
        }
        if self.seals.contains_key(&active_config.master) {
            return Time(0);
        }
        active_config.get_quorum_value(|voter| self.seals.get(voter).map_or(Time::MAX, |seal| seal.lease_expiry))
    }
}
