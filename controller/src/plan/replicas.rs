//! Builds the orders that create, load, fence and drop replicas, so that partitions converge on their targets.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use drystone_protocol::control::{Activate, MasterStage, Order, ReplicaCommand};
use drystone_protocol::{Epoch, HostId, Member, PartitionId, TableKind};

use crate::observe::ObservedState;
use crate::plan::epoch::PartitionContext;
use crate::plan::targets::TargetPlanner;
use crate::settings::ControllerSettings;
use crate::state::{ClusterState, PartitionRecord};

/// The replica builds that are running or pending in one step.
#[derive(Default)]
pub(crate) struct ReplicaBuilds {
    running_counts: BTreeMap<HostId, usize>,
    /// `Create` orders that are subject to the move limits, each with the number of copies that its partition lacks.
    /// A count of 0 means that the move only rebalances.
    pending_builds: Vec<(usize, HostId, Order)>,
    /// `Create` orders for partitions with no responsive voter. A forced recovery needs a replica to start from.
    recovery_orders: Vec<(HostId, Order)>,
}

pub(crate) fn build_order(
    partition: PartitionId,
    epoch: Epoch,
    recipient: Member,
    command: ReplicaCommand,
) -> (HostId, Order) {
    (recipient.host, Order { partition, replica: Some(recipient.replica), epoch, command: Some(command) })
}

/// Builds an order with the maximum epoch, so that `member` accepts it whichever epoch it has promised. `command`
/// must be one that does not make the replica promise the order's epoch.
pub(crate) fn build_probe_order(id: PartitionId, member: &Member, command: ReplicaCommand) -> (HostId, Order) {
    build_order(id, Epoch(u64::MAX), member.clone(), command)
}

impl ReplicaBuilds {
    /// Records the replicas that the partition's target lacks, and orders the master to replicate to the target
    /// replicas that exist but are not yet voters.
    pub fn add_partition(&mut self, context: &PartitionContext<'_>, orders: &mut Vec<(HostId, Order)>) {
        let &PartitionContext { id, record, table, observed, .. } = context;
        let iter_voters = || record.active_config.iter().flat_map(|config| config.iter_members());

        // A forced recovery names voters that are still in the old lineage. They must switch lineage and keep their
        // data, whereas a `Create` order would quarantine them.
        let old_lineage_voters: Vec<&Member> = iter_voters()
            .filter(|voter| {
                observed.get_replica(voter, id).is_some_and(|report| report.identity.lineage < record.lineage)
            })
            .collect();
        for &voter in &old_lineage_voters {
            orders.push(build_order(
                id,
                record.newest_epoch,
                voter.clone(),
                ReplicaCommand::SetLineage(record.lineage),
            ));
        }

        let kind = table.kind();
        let has_data_source = record.active_config.as_ref().is_some_and(|config| {
            kind == TableKind::Batch || (!record.is_rebuilt && observed.is_responsive(&config.master, id))
        });
        if table.load_source.is_some() && (kind == TableKind::Batch || record.active_config.is_none()) {
            orders.extend(build_load_orders(context));
        }

        let mut learners = Vec::new();
        for host in &record.target.replicas {
            if old_lineage_voters.iter().any(|voter| voter.host == *host) {
                continue;
            }
            match observed.get_member_on_host(host, id, record.lineage) {
                Some(member) if iter_voters().any(|voter| *voter == member) => {}
                Some(member) => {
                    let is_building = has_data_source && observed.is_healthy(host);
                    *self.running_counts.entry(host.clone()).or_default() += usize::from(is_building);
                    if kind == TableKind::Replicated {
                        learners.push(member);
                    }
                }
                None if observed.is_healthy(host) => {
                    let command = Some(ReplicaCommand::Create(record.lineage));
                    let create_order = Order { partition: id, replica: None, epoch: record.newest_epoch, command };
                    let responsive_count = iter_voters().filter(|voter| observed.is_responsive(voter, id)).count();
                    if kind == TableKind::Cache || record.active_config.is_none() {
                        orders.push((host.clone(), create_order));
                    } else if has_data_source {
                        let missing_count = table.get_replica_count().saturating_sub(responsive_count);
                        self.pending_builds.push((missing_count, host.clone(), create_order));
                    } else if responsive_count == 0 {
                        self.recovery_orders.push((host.clone(), create_order));
                    }
                }
                None => {}
            }
        }

        if let Some(active_config) = &record.active_config
            && let Some(master_report) = observed.get_master_report(active_config, id)
            && (master_report.stage() != MasterStage::Active || master_report.learners != learners)
        {
            let command = ReplicaCommand::Activate(Activate { learners });
            orders.push(build_order(id, active_config.epoch, active_config.master.clone(), command));
        }
    }

    /// Starts as many builds as `moves_per_host` and `moves_per_cluster` allow, repairs first. In maintenance mode it
    /// starts only repairs. Each step selects the same builds until their hosts report the new replicas.
    pub fn start_builds(
        mut self,
        settings: &ControllerSettings,
        is_in_maintenance: bool,
        has_grace_ended: bool,
        orders: &mut Vec<(HostId, Order)>,
    ) {
        if has_grace_ended {
            orders.extend(self.recovery_orders);
        }

        self.pending_builds.sort_by_key(|(missing_count, ..)| Reverse(*missing_count));
        let mut cluster_build_count: usize = self.running_counts.values().sum();
        for (missing_count, host, create_order) in self.pending_builds {
            if is_in_maintenance && missing_count == 0 {
                continue;
            }
            let host_build_count = self.running_counts.entry(host.clone()).or_default();
            if *host_build_count < settings.moves_per_host && cluster_build_count < settings.moves_per_cluster {
                *host_build_count += 1;
                cluster_build_count += 1;
                orders.push((host, create_order));
            }
        }
    }
}

/// Orders one replica to create the partition's first backup from the load source, and then the others to restore it.
fn build_load_orders(context: &PartitionContext<'_>) -> Vec<(HostId, Order)> {
    let &PartitionContext { id, record, observed, .. } = context;
    let (loaded_members, empty_members): (Vec<Member>, Vec<Member>) = record
        .target
        .replicas
        .iter()
        .filter_map(|host| observed.get_member_on_host(host, id, record.lineage))
        .filter(|member| context.is_responsive(member))
        .partition(|member| context.has_data(member));
    let is_restoring = |member: &Member| observed.get_replica(member, id).is_some_and(|report| report.restoring);
    let mut voters = record.active_config.iter().flat_map(|config| config.iter_members());
    let has_first_backup = !loaded_members.is_empty() || voters.any(|voter| context.is_responsive(voter));

    let recipients = if has_first_backup {
        empty_members
    } else {
        // The target master loads first if its host is healthy, even if the others must wait for its replica to exist.
        // A replica that has already started loading takes precedence.
        let preferred_host = record.target.master.as_ref().filter(|host| observed.is_healthy(host));
        let candidates = empty_members
            .into_iter()
            .filter(|member| is_restoring(member) || preferred_host.is_none_or(|host| *host == member.host));
        Vec::from_iter(candidates.max_by_key(is_restoring))
    };
    recipients
        .into_iter()
        .filter(|member| !is_restoring(member))
        .map(|member| build_order(id, record.newest_epoch, member, ReplicaCommand::LoadInitialData(!has_first_backup)))
        .collect()
}

/// Seals the old-lineage replicas that a forced recovery has excluded, so that they stop serving immediately and not
/// only when they are quarantined.
pub(crate) fn build_fence_orders<'a>(
    state: &'a ClusterState,
    observed: &'a ObservedState,
) -> impl Iterator<Item = (HostId, Order)> {
    observed.get_live_replicas().filter_map(|(host, report)| {
        let id = report.identity.partition;
        let record = state.partitions.get(&id)?;
        if report.identity.lineage >= record.lineage || report.promised_epoch >= record.newest_epoch {
            return None;
        }

        let active_config = record.active_config.as_ref()?;
        let member = Member { host: host.clone(), replica: report.identity.replica };
        if active_config.iter_members().any(|voter| *voter == member) {
            return None;
        }
        Some(build_order(id, record.newest_epoch, member, ReplicaCommand::Seal(active_config.master.host.clone())))
    })
}

/// Drops the replicas of dropped tables, and those that their partitions no longer need. A replica of a partition that
/// is merely absent from `state` is never dropped.
pub(crate) fn build_drop_orders(
    state: &ClusterState,
    observed: &ObservedState,
    targets: &TargetPlanner,
) -> Vec<(HostId, Order)> {
    let orders = observed.get_live_replicas().filter_map(|(host, report)| {
        let id = report.identity.partition;
        let build_member = || Member { host: host.clone(), replica: report.identity.replica };
        if state.cluster.as_ref()?.dropped_table_ids.contains(&id.table) {
            return Some(build_order(id, report.promised_epoch, build_member(), ReplicaCommand::Drop(())));
        }

        let record = state.partitions.get(&id)?;
        let is_obsolete = !record.target.replicas.contains(host)
            && !record.has_voter_on(host)
            && has_reached_target(record)
            && observed.has_confirmed_quorum(id, record)
            && targets.get_unsaved_target(id, record).is_none();
        if !is_obsolete {
            return None;
        }

        // `Create` quarantines a replica of an older lineage. A later step drops the empty replica that replaces it.
        let command = if report.identity.lineage < record.lineage {
            ReplicaCommand::Create(record.lineage)
        } else {
            ReplicaCommand::Drop(())
        };
        Some(build_order(id, record.newest_epoch, build_member(), command))
    });
    orders.collect()
}

/// Whether every target host has a voter in a configuration that can acknowledge writes.
pub(crate) fn has_reached_target(record: &PartitionRecord) -> bool {
    record.can_acknowledge_writes() && record.target.replicas.iter().all(|host| record.has_voter_on(host))
}
