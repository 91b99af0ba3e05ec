//! A partition's configuration, and its quorum rule.

use prost::{Enumeration, Message};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Epoch, HostId, ReplicaId};

/// When a write is acknowledged to the client.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Enumeration,
    Serialize,
    Deserialize,
    JsonSchema,
    strum::Display,
    strum::EnumString,
)]
#[strum(serialize_all = "kebab-case", parse_err_ty = String, parse_err_fn = describe_invalid_durability)]
#[serde(rename_all = "kebab-case")]
pub enum Durability {
    /// After a quorum has fsynced the write.
    Sync = 0,
    /// After a quorum has received it.
    SemiSync = 1,
    /// As soon as the master has executed it.
    Async = 2,
}

/// A replica and the host that stores it.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Message, Serialize, Deserialize)]
pub struct Member {
    #[prost(message, required, tag = 1)]
    pub host: HostId,
    #[prost(message, required, tag = 2)]
    pub replica: ReplicaId,
}

#[derive(Clone, PartialEq, Eq, Message, Serialize, Deserialize)]
pub struct Voter {
    #[prost(message, required, tag = 1)]
    pub member: Member,
    /// The voter's failure domain: its zone or, in a single-zone cluster, its rack or host.
    #[prost(string, tag = 2)]
    pub domain: String,
}

/// The master and the voters of a partition in one epoch.
#[derive(Clone, PartialEq, Eq, Message, Serialize, Deserialize)]
pub struct PartitionConfig {
    #[prost(message, required, tag = 1)]
    pub epoch: Epoch,
    #[prost(message, required, tag = 2)]
    pub master: Member,
    /// Includes the master.
    #[prost(message, repeated, tag = 3)]
    pub voters: Vec<Voter>,
    /// The number of failure domains that must store a write before it is acknowledged.
    #[prost(uint32, tag = 4)]
    pub min_copies: u32,
    #[prost(enumeration = "Durability", tag = 5)]
    pub durability: i32,
}

impl PartitionConfig {
    pub fn iter_members(&self) -> impl Iterator<Item = &Member> {
        self.voters.iter().map(|voter| &voter.member)
    }

    pub fn has_host(&self, host: &HostId) -> bool {
        self.iter_members().any(|member| member.host == *host)
    }

    /// Whether the voters span at least `min_copies` failure domains. If not, no write may be acknowledged.
    pub fn meets_min_copies(&self) -> bool {
        self.count_domains(&|_| true) >= self.min_copies as usize
    }

    /// Whether the voters that satisfy `is_selected` are a majority, and span either `min_copies` failure domains or
    /// every domain in the configuration.
    pub fn is_quorum(&self, is_selected: impl Fn(&Member) -> bool) -> bool {
        let selected_count = self.iter_members().filter(|member| is_selected(member)).count();
        let domain_count = self.count_domains(&is_selected);
        let is_majority = selected_count * 2 > self.voters.len();
        is_majority && (domain_count >= self.min_copies as usize || domain_count == self.count_domains(&|_| true))
    }

    /// Returns the greatest value for which the voters with at least that value form a quorum.
    pub fn get_quorum_value<T: Ord + Copy + Default>(&self, get_value: impl Fn(&Member) -> T) -> T {
        let has_quorum = |&candidate: &T| self.is_quorum(|member| get_value(member) >= candidate);
        self.iter_members().map(&get_value).filter(has_quorum).max().unwrap_or_default()
    }

    /// Counts the distinct failure domains of the voters that satisfy `is_selected`, without allocating.
    fn count_domains(&self, is_selected: &impl Fn(&Member) -> bool) -> usize {
        let is_first_in_domain = |&(index, voter): &(usize, &Voter)| {
            let is_duplicate = |other: &Voter| other.domain == voter.domain && is_selected(&other.member);
            is_selected(&voter.member) && !self.voters[..index].iter().any(is_duplicate)
        };
        self.voters.iter().enumerate().filter(is_first_in_domain).count()
    }
}

fn describe_invalid_durability(_: &str) -> String {
    "expected sync, semi-sync or async".to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_config(domains: &[&str]) -> PartitionConfig {
        let build_voter = |(id, domain): (u64, &&str)| Voter {
            member: Member { host: HostId::from(id.to_string()), replica: ReplicaId(id) },
            domain: domain.to_string(),
        };
        PartitionConfig {
            voters: (0..).zip(domains).map(build_voter).collect(),
            min_copies: 2,
            ..PartitionConfig::default()
        }
    }

    #[test]
    fn majority_in_one_zone_is_not_a_quorum() {
        let config = build_config(&["a", "a", "b"]);
        assert!(!config.is_quorum(|member| member.replica.0 != 2));
        assert!(config.is_quorum(|member| member.replica.0 != 0));
        assert_eq!(config.get_quorum_value(|member| [9, 8, 3][member.replica.0 as usize]), 3);
    }

    #[test]
    fn single_voter_is_a_quorum_but_does_not_meet_min_copies() {
        let config = build_config(&["a"]);
        assert!(config.is_quorum(|_| true));
        assert!(!config.meets_min_copies());
    }
}
