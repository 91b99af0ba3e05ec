//! Epoch changes. Failover, planned handover and any change of voters use the same procedure: `plan` decides when
//! to change and to which configuration, and `change` runs the begin, seal, transfer and activate phases.

mod change;
mod config;
mod failover;
mod plan;

use drystone_protocol::{Durability, Member, PartitionConfig, PartitionId, Table};

pub(crate) use self::change::{ChangeProgress, EpochChange};
pub(crate) use self::failover::UNFINISHED_CHANGE_REASON;
pub(crate) use self::plan::{EpochPlan, Urgency, WaitReason, plan_epoch};
use crate::observe::HostStates;
use crate::observe::ObservedState;
use crate::state::{ClusterState, PartitionRecord};

/// One partition, with the stored and observed state that decisions about it read.
pub(crate) struct PartitionContext<'a> {
    pub id: PartitionId,
    pub record: &'a PartitionRecord,
    pub table: &'a Table,
    pub state: &'a ClusterState,
    pub observed: &'a ObservedState,
    pub host_states: &'a HostStates,
    /// Whether the cluster has, or its group is configured for, hosts in several zones.
    pub is_multi_zone: bool,
}

impl PartitionContext<'_> {
    /// Whether `member` is known to be unusable: its host no longer has it, is considered lost, or reports itself
    /// unhealthy. A missing report alone is not enough.
    pub fn is_lost(&self, member: &Member) -> bool {
        let agent = self.observed.get_reporting_agent(&member.host);
        self.observed.is_missing(member, self.id)
            || self.host_states.is_considered_lost(&member.host)
            || agent.is_some_and(|agent| agent.health.unhealthy_reason.is_some())
    }

    /// Whether `member` can receive and execute an order.
    pub fn is_responsive(&self, member: &Member) -> bool {
        self.observed.is_responsive(member, self.id)
    }

    /// Whether `member` has reported that it has its table's initial data, or other data.
    pub fn has_data(&self, member: &Member) -> bool {
        self.observed.get_replica(member, self.id).is_some_and(|report| report.has_data)
    }

    /// A master that has not restarted holds every write that it acknowledged, so its seal alone is sufficient.
    fn is_master_log_complete(&self, active_config: &PartitionConfig) -> bool {
        let report = self.observed.get_replica(&active_config.master, self.id);
        !self.record.is_rebuilt && report.is_some_and(|report| report.restart_epoch.is_none())
    }

    /// With `semi-sync` durability a restart can lose an acknowledged write, so a restarted voter's log may lack one.
    fn may_have_lost_writes(&self, active_config: &PartitionConfig, member: &Member) -> bool {
        active_config.durability() == Durability::SemiSync
            && self.observed.get_replica(member, self.id).is_some_and(|report| report.restart_epoch.is_some())
    }

    /// Whether some sealed voter must hold every acknowledged write. That is so if all voters are sealed, or if those
    /// that are unsealed or may have lost writes are too few to form a quorum. A rebuilt record needs every seal.
    fn has_sufficient_seals(
        &self,
        active_config: &PartitionConfig,
        is_sealed: impl Fn(&Member) -> bool,
        may_have_lost_writes: impl Fn(&Member) -> bool,
    ) -> bool {
        if active_config.iter_members().all(&is_sealed) {
            return true;
        }
        !self.record.is_rebuilt && !active_config.is_quorum(|voter| !is_sealed(voter) || may_have_lost_writes(voter))
    }
}
