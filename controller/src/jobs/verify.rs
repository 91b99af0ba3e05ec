//! Compares replicas. The master appends a marker to the log, and each replica hashes its data when it applies the marker.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use drystone_protocol::admin::{ReplicaDigest, VerifyResult};
use drystone_protocol::control::{Digest, ReplicaCommand};
use drystone_protocol::jobs::JobResult;
use drystone_protocol::{HostId, PartitionConfig, PartitionId, Table, TableKind, TableState, Time};

use super::{JobContext, JobOutput};
use crate::observe::ClusterView;
use crate::plan::replicas::build_order;
use crate::state::JobStage;

/// Verifying a partition reads a whole replica on each of its hosts.
const MAX_CONCURRENT_PARTITIONS: usize = 4;
const DIGEST_TIMEOUT: Duration = Duration::from_mins(30);
/// How long to wait for a partition to finish an epoch change.
const STABLE_CONFIG_TIMEOUT: Duration = Duration::from_secs(3);
/// The maximum number of retries after the configuration changes during verification.
const MAX_RETRIES: u32 = 5;
const RESEND_INTERVAL: Duration = Duration::from_millis(250);

pub(super) struct VerifyRun {
    /// The serving tables when the run started, by id.
    tables: BTreeMap<u32, Table>,
    started_at: Time,
    queued_partitions: VecDeque<PartitionId>,
    active_partitions: BTreeMap<PartitionId, PartitionVerification>,
    results: BTreeMap<PartitionId, VerifyResult>,
}

struct PartitionVerification {
    /// `None` while the partition has no stable configuration.
    attempt: Option<Attempt>,
    stable_config_deadline: Time,
    retry_count: u32,
}

struct Attempt {
    config: PartitionConfig,
    marker: u64,
    digests: BTreeMap<HostId, Digest>,
    started_at: Time,
    next_send_time: Time,
}

/// The digest of every voter, or the reason that they could not be collected.
type DigestResult = Result<BTreeMap<HostId, Digest>, &'static str>;

impl VerifyRun {
    pub fn new(view: &ClusterView, now: Time) -> Self {
        let serving_tables = view.state.get_tables().iter().filter(|table| table.state() == TableState::Serving);
        Self {
            queued_partitions: serving_tables.clone().flat_map(Table::iter_partition_ids).collect(),
            tables: serving_tables.map(|table| (table.id, table.clone())).collect(),
            started_at: now,
            active_partitions: BTreeMap::new(),
            results: BTreeMap::new(),
        }
    }

    pub fn count_partitions(&self) -> (usize, usize) {
        (self.results.len(), self.results.len() + self.active_partitions.len() + self.queued_partitions.len())
    }

    pub fn handle_digests(&mut self, host: &HostId, digests: &[Digest]) {
        for attempt in self.active_partitions.values_mut().filter_map(|partition| partition.attempt.as_mut()) {
            if let Some(digest) = digests.iter().find(|digest| digest.marker == attempt.marker)
                && attempt.config.has_host(host)
            {
                attempt.digests.insert(host.clone(), digest.clone());
            }
        }
    }

    pub fn advance(&mut self, context: &mut JobContext<'_>) -> JobOutput {
        for (partition, verification) in std::mem::take(&mut self.active_partitions) {
            self.advance_partition(partition, verification, context);
        }
        while self.active_partitions.len() < MAX_CONCURRENT_PARTITIONS
            && let Some(partition) = self.queued_partitions.pop_front()
        {
            // All partitions share one deadline, so that the timeouts of unavailable partitions do not accumulate.
            let stable_config_deadline = self.started_at + STABLE_CONFIG_TIMEOUT;
            let verification = PartitionVerification { attempt: None, stable_config_deadline, retry_count: 0 };
            self.advance_partition(partition, verification, context);
        }
        if !self.active_partitions.is_empty() {
            return JobOutput::Pending;
        }

        let result = JobResult {
            partition_count: self.results.len(),
            failed_partition_count: self.results.values().filter(|result| result.problem.is_some()).count(),
            verified_partitions: self.results.values().cloned().collect(),
            ..JobResult::default()
        };
        JobStage::Succeeded(result).into()
    }

    /// Adds the partition to `results` if it has finished, and otherwise to `active_partitions`.
    fn advance_partition(
        &mut self,
        partition: PartitionId,
        mut verification: PartitionVerification,
        context: &mut JobContext<'_>,
    ) {
        let table = &self.tables[&partition.table];
        match verification.advance(partition, table, context) {
            Some(digests) => _ = self.results.insert(partition, build_result(partition, table, digests)),
            None => _ = self.active_partitions.insert(partition, verification),
        }
    }
}

impl PartitionVerification {
    fn advance(&mut self, partition: PartitionId, table: &Table, context: &mut JobContext<'_>) -> Option<DigestResult> {
        let now = context.now;
        let stable_config = get_stable_config(context.view, partition);
        if let Some(attempt) = &mut self.attempt {
            if attempt.digests.len() == attempt.config.voters.len() {
                return Some(Ok(std::mem::take(&mut attempt.digests)));
            }
            if now.duration_since(attempt.started_at) > DIGEST_TIMEOUT {
                return Some(Err("timed out waiting for its replicas' digests"));
            }
            if stable_config != Some(&attempt.config) {
                if self.retry_count == MAX_RETRIES {
                    return Some(Err("its epoch keeps changing"));
                }
                self.retry_count += 1;
                self.stable_config_deadline = now + STABLE_CONFIG_TIMEOUT;
                self.attempt = None;
            }
        }

        let Some(config) = stable_config else {
            let has_timed_out = now > self.stable_config_deadline;
            return has_timed_out.then_some(Err("it is not accepting writes, or one of its voters is silent"));
        };
        let attempt = self.attempt.get_or_insert_with(|| Attempt {
            config: config.clone(),
            marker: context.rng.u64(..),
            digests: BTreeMap::new(),
            started_at: now,
            next_send_time: now,
        });
        if now >= attempt.next_send_time {
            attempt.next_send_time = now + RESEND_INTERVAL;
            // A batch table has no log to replicate the marker, so each of its replicas gets its own order.
            for voter in
                config.iter_members().filter(|voter| table.kind() == TableKind::Batch || **voter == config.master)
            {
                let command = ReplicaCommand::Verify(attempt.marker);
                context.orders.push(build_order(partition, config.epoch, voter.clone(), command));
            }
        }
        None
    }
}

/// Returns the active configuration, if it can acknowledge writes and all of its voters are healthy.
fn get_stable_config(view: &ClusterView, partition: PartitionId) -> Option<&PartitionConfig> {
    let record = view.state.partitions.get(&partition).filter(|record| record.can_acknowledge_writes())?;
    let config = record.active_config.as_ref()?;
    config.iter_members().all(|voter| view.observed.is_healthy(&voter.host)).then_some(config)
}

fn build_result(partition: PartitionId, table: &Table, digests: DigestResult) -> VerifyResult {
    let problem = match &digests {
        Ok(digests) => find_digest_problem(digests, table.get_replica_count()),
        Err(reason) => Some((*reason).to_owned()),
    };
    let digests = digests.unwrap_or_default().into_iter();
    let replicas = digests.map(|(host, digest)| ReplicaDigest { host, keys: digest.key_count, hash: digest.hash });
    VerifyResult { table: table.name.clone(), partition: partition.number, replicas: replicas.collect(), problem }
}

fn find_digest_problem(digests: &BTreeMap<HostId, Digest>, expected_count: usize) -> Option<String> {
    if let Some((host, error)) = digests.iter().find_map(|(host, digest)| Some((host, digest.error.as_ref()?))) {
        Some(format!("{host} cannot read its replica: {error}"))
    } else if digests.values().zip(digests.values().skip(1)).any(|(digest, next)| digest.hash != next.hash) {
        Some("its replicas differ".to_owned())
    } else if digests.len() < expected_count {
        Some(format!("only {} of its {expected_count} replicas could be compared", digests.len()))
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn verification_passes_only_when_all_digests_are_present_and_equal() {
        let build_digests = |hashes: &[&str]| {
            let build_digest = |hash: &&str| Digest { hash: hash.to_string(), ..Digest::default() };
            (0..).map(|index: u32| HostId::from(index.to_string())).zip(hashes.iter().map(build_digest)).collect()
        };
        assert_eq!(find_digest_problem(&build_digests(&["a", "a", "a"]), 3), None);
        assert_eq!(find_digest_problem(&build_digests(&["a", "a", "b"]), 3).unwrap(), "its replicas differ");
        assert!(find_digest_problem(&build_digests(&["a", "a"]), 3).unwrap().contains("only 2"));
    }
}
