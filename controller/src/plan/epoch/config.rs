//! Builds an epoch's configuration from its master and voters.

use drystone_protocol::{Member, PartitionConfig, Voter};

use super::PartitionContext;
use crate::state::FailureDomainLevel;

/// Builds the next epoch's configuration. Its failure domain level is the widest at which `members` span two domains,
/// and is never narrower than the record's.
pub(super) fn build_config(
    context: &PartitionContext<'_>,
    master: &Member,
    members: &[&Member],
) -> (PartitionConfig, FailureDomainLevel) {
    let record = context.record;
    let build_for_level = |level: FailureDomainLevel| {
        let build_voter = |member: &&Member| {
            let domain = context.state.hosts.get(&member.host).map(|host| level.get_domain(host));
            Voter { member: (*member).clone(), domain: domain.unwrap_or_default() }
        };
        PartitionConfig {
            epoch: record.newest_epoch.next(),
            master: master.clone(),
            voters: members.iter().map(build_voter).collect(),
            min_copies: context.table.get_min_copies(),
            durability: context.table.durability,
        }
    };

    let is_first_epoch = record.active_config.is_none();
    let min_level =
        if is_first_epoch && context.is_multi_zone { FailureDomainLevel::Zone } else { record.domain_level };
    let domain_level = [FailureDomainLevel::Zone, FailureDomainLevel::Rack]
        .into_iter()
        .filter(|level| *level > min_level)
        .find(|level| PartitionConfig { min_copies: 2, ..build_for_level(*level) }.meets_min_copies())
        .unwrap_or(min_level);

    let mut config = build_for_level(domain_level);
    // After a table's replica count is raised, the old `min_copies` applies until the new replicas are voters.
    if let Some(active_config) = &record.active_config
        && !config.meets_min_copies()
    {
        config.min_copies = config.min_copies.min(active_config.min_copies);
    }
    (config, domain_level)
}
