//! Reassigns the partitions of batch and cache tables. They have no writes to preserve, so they need no seal.

use drystone_protocol::control::{Order, ReplicaCommand};
use drystone_protocol::{Epoch, HostId, Member, PartitionConfig, Voter};

use crate::plan::epoch::PartitionContext;
use crate::plan::replicas::build_order;
use crate::state::PartitionRecord;

/// Returns the new record of a batch partition, if it should change. Its voters are the replicas that serve reads, and
/// its epoch is always 0.
pub(crate) fn plan_batch_partition(context: &PartitionContext<'_>) -> Option<PartitionRecord> {
    let PartitionContext { id, record, observed, .. } = *context;
    let is_ready = |member: &Member| {
        context.is_responsive(member) && context.has_data(member) && !observed.is_stopping(&member.host)
    };
    let target_members =
        record.target.replicas.iter().filter_map(|host| observed.get_member_on_host(host, id, record.lineage));
    let mut members: Vec<Member> = target_members.filter(is_ready).collect();

    // Until every target replica is ready, the current members keep serving. A missing report alone removes none.
    if members.len() < record.target.replicas.len() {
        let is_unavailable = |member: &Member| {
            context.is_lost(member) || observed.is_stopping(&member.host) || observed.is_unreachable(&member.host)
        };
        let current_members = record.active_config.iter().flat_map(PartitionConfig::iter_members);
        members.extend(current_members.filter(|member| !is_unavailable(member)).cloned());
    }
    members.sort();
    members.dedup();

    let get_master_rank = |member: &&Member| {
        let is_current_master = record.active_config.as_ref().is_some_and(|config| config.master == **member);
        let is_target_master = record.target.master.as_ref() == Some(&member.host);
        (is_target_master && is_ready(member), is_current_master, is_ready(member))
    };
    let master = members.iter().max_by_key(get_master_rank)?;
    let active_config = Some(build_config(context, Epoch(0), master, &members));
    (active_config != record.active_config).then(|| PartitionRecord { active_config, ..record.clone() })
}

/// Returns the new record of a cache partition, if it should restart from an empty replica on its target host. An
/// ordinary epoch change then makes that replica serve.
pub(crate) fn plan_cache_reset(
    context: &PartitionContext<'_>,
    orders: &mut Vec<(HostId, Order)>,
) -> Option<PartitionRecord> {
    let PartitionContext { id, record, observed, .. } = *context;
    let target_host = record.target.replicas.first()?;
    let member = observed.get_member_on_host(target_host, id, record.lineage)?;
    if !context.is_responsive(&member) || record.active_config.as_ref()?.master == member {
        return None;
    }

    let promised_epoch = observed.get_replica(&member, id)?.promised_epoch;
    if promised_epoch > Epoch(0) {
        // This replica served the partition in an earlier epoch, so its data is stale.
        orders.push(build_order(id, promised_epoch, member, ReplicaCommand::Drop(())));
        return None;
    }

    let config = build_config(context, record.newest_epoch.next(), &member, std::slice::from_ref(&member));
    Some(PartitionRecord {
        newest_epoch: config.epoch,
        active_config: Some(config),
        is_rebuilt: false,
        ..record.clone()
    })
}

fn build_config(context: &PartitionContext<'_>, epoch: Epoch, master: &Member, members: &[Member]) -> PartitionConfig {
    let voters =
        members.iter().map(|member| Voter { member: member.clone(), domain: member.host.to_string() }).collect();
    PartitionConfig { epoch, master: master.clone(), voters, min_copies: 1, durability: context.table.durability }
}
