//! One client's waiting requests for one partition. Once a request has to wait, later ones queue behind it.

use std::collections::VecDeque;

use drystone_protocol::peer::ForwardedCall;
use drystone_protocol::{Epoch, Index, Time};

use crate::disk_read::FetchedRecords;
use crate::request::Request;

/// A forwarded batch takes no more requests once it has reached this size.
const MAX_FORWARD_BATCH_BYTES: usize = 1 << 20;
/// The estimated size of an argument's framing.
const ARGUMENT_OVERHEAD_BYTES: usize = 8;

pub(crate) struct RequestQueue {
    pub requests: VecDeque<Request>,
    /// What has been read from disk for the first request.
    pub fetch: Option<FetchState>,
    /// Another thread or host is working on the first request, and will report its result.
    pub is_in_flight: bool,
}

/// `records` cannot go stale, because the write buffer keeps every entry after `applied_index` while this exists.
pub(crate) struct FetchState {
    pub epoch: Epoch,
    /// The store's applied index before the first disk read.
    pub applied_index: Index,
    pub started_at: Time,
    pub records: FetchedRecords,
}

impl RequestQueue {
    pub fn new(request: Request) -> Self {
        Self { requests: [request].into(), fetch: None, is_in_flight: false }
    }

    /// `request` counts as held if the request at the head of the queue does.
    pub fn push(&mut self, mut request: Request) {
        request.was_held |= self.requests[0].was_held;
        self.requests.push_back(request);
    }

    pub fn complete_first_request(&mut self) {
        self.requests.pop_front();
        self.fetch = None;
    }

    pub fn mark_held(&mut self) {
        for request in &mut self.requests {
            request.was_held = true;
        }
    }

    /// Returns the longest prefix of the queue that can go to the first request's destination in one batch.
    pub fn build_forward_batch(&self) -> Vec<ForwardedCall> {
        let may_go_to_follower = self.requests[0].call.allows_follower_read;
        let mut calls = Vec::new();
        let mut batch_bytes = 0;
        for Request { call, .. } in &self.requests {
            if batch_bytes >= MAX_FORWARD_BATCH_BYTES || (may_go_to_follower && !call.allows_follower_read) {
                break;
            }
            batch_bytes +=
                call.arguments.iter().map(|argument| argument.len() + ARGUMENT_OVERHEAD_BYTES).sum::<usize>();
            calls.push(ForwardedCall {
                arguments: call.arguments.to_vec(),
                is_write: call.is_write,
                allows_follower_read: call.allows_follower_read,
            });
        }
        calls
    }
}
