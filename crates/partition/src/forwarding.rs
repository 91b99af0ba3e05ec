//! Tracks the batches of requests that this loop has forwarded to other hosts.
//!
//! A client has at most one batch in flight to each partition, which keeps its requests in order across a change of
//! master. Batches complete in any order, so a partition without a master delays no other.

use std::collections::BTreeMap;
use std::time::Duration;

use drystone_protocol::peer::{ForwardRequest, ForwardResponse, ForwardedCall};
use drystone_protocol::topology::Topology;
use drystone_protocol::{HostId, PartitionId, Time};
use drystone_replication::admission::REQUEST_HOLD_TIMEOUT;

use crate::request::{ClientKey, Response};

/// Longer than a responsive host holds any request.
const FORWARD_TIMEOUT: Duration = REQUEST_HOLD_TIMEOUT.saturating_mul(4);

#[derive(Default)]
pub(crate) struct Forwarder {
    /// By destination, then by batch id. A destination stays until its link closes.
    batches: BTreeMap<HostId, BTreeMap<u64, InFlightBatch>>,
    last_batch_id: u64,
}

struct InFlightBatch {
    partition: PartitionId,
    client: ClientKey,
    /// The number of calls if any is a write, and otherwise 0: a batch of reads can be sent again.
    non_retryable_call_count: usize,
    sent_at: Time,
}

/// The responses to the first requests of a client's queue. Requests without a response were not executed.
pub(crate) struct CompletedBatch {
    pub partition: PartitionId,
    pub client: ClientKey,
    pub responses: Vec<Response>,
}

impl Forwarder {
    pub fn start_batch(
        &mut self,
        destination: HostId,
        partition: PartitionId,
        client: ClientKey,
        calls: Vec<ForwardedCall>,
        now: Time,
    ) -> ForwardRequest {
        self.last_batch_id += 1;
        let has_writes = calls.iter().any(|call| call.is_write);
        let non_retryable_call_count = if has_writes { calls.len() } else { 0 };
        let batch = InFlightBatch { partition, client, non_retryable_call_count, sent_at: now };
        self.batches.entry(destination).or_default().insert(self.last_batch_id, batch);
        ForwardRequest { id: self.last_batch_id, partition, calls }
    }

    /// Returns `None` if the batch has already failed.
    pub fn complete_batch(&mut self, destination: &HostId, response: &ForwardResponse) -> Option<CompletedBatch> {
        let batch = self.batches.get_mut(destination)?.remove(&response.id)?;
        let responses = postcard::from_bytes(&response.replies).unwrap_or_else(|_| batch.build_lost_responses());
        Some(CompletedBatch { partition: batch.partition, client: batch.client, responses })
    }

    /// Fails every batch for `destination`. If the link never connected, none was sent, so all can be retried.
    pub fn fail_batches(&mut self, destination: &HostId, was_connected: bool) -> Vec<CompletedBatch> {
        let batches = self.batches.remove(destination).unwrap_or_default();
        let fail_batch = |batch: InFlightBatch| CompletedBatch {
            partition: batch.partition,
            client: batch.client,
            responses: if was_connected { batch.build_lost_responses() } else { Vec::new() },
        };
        batches.into_values().map(fail_batch).collect()
    }

    /// A frozen host keeps its connections open without responding, so the socket never reports its failure.
    pub fn find_unresponsive_destinations(&self, topology: &Topology, now: Time) -> Vec<HostId> {
        let mut destinations = Vec::new();
        for (destination, batches) in &self.batches {
            let is_suspect = topology.get_host(destination).is_none() || topology.suspects.contains(destination);
            let oldest_batch = batches.values().next();
            let has_timed_out = oldest_batch.is_some_and(|batch| now.duration_since(batch.sent_at) >= FORWARD_TIMEOUT);
            if is_suspect || has_timed_out {
                destinations.push(destination.clone());
            }
        }
        destinations
    }
}

impl InFlightBatch {
    fn build_lost_responses(&self) -> Vec<Response> {
        vec![Response::OutcomeUnknown; self.non_retryable_call_count]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fail_one_batch(writes: &[bool], was_connected: bool) -> Vec<Response> {
        let mut forwarder = Forwarder::default();
        let destination = HostId::from("i-1");
        let calls = writes.iter().map(|&is_write| ForwardedCall { is_write, ..ForwardedCall::default() }).collect();
        let client = ClientKey { loop_index: 0, id: 1 };
        forwarder.start_batch(destination.clone(), PartitionId::default(), client, calls, Time(0));
        forwarder.fail_batches(&destination, was_connected).remove(0).responses
    }

    #[test]
    fn a_batch_with_a_write_is_not_retried_once_it_may_have_been_sent() {
        assert_eq!(fail_one_batch(&[false, true], true), vec![Response::OutcomeUnknown; 2]);
    }

    #[test]
    fn reads_and_unsent_writes_are_retried() {
        assert_eq!(fail_one_batch(&[false, false], true), []);
        assert_eq!(fail_one_batch(&[true], false), []);
    }
}
