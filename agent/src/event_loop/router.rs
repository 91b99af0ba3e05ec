//! Sends each request, response and replication message to the event loop that owns its partition or its client.

use std::sync::Arc;

use drystone_partition::{Executor, Request, RequestId, Response};
use drystone_protocol::HostId;
use drystone_protocol::peer::Envelope;

use crate::mailbox::{LoopMessage, Mailboxes};
use crate::stores::ReplicaStore;

pub struct RequestRouter {
    /// Executes the requests for this loop's own partitions.
    pub(super) executor: Executor<ReplicaStore>,
    loop_index: usize,
    mailboxes: Arc<Mailboxes>,
    /// By loop index. They are sent at the end of the iteration, so that each loop is woken once.
    outgoing_messages: Vec<Vec<LoopMessage>>,
}

impl RequestRouter {
    pub fn new(executor: Executor<ReplicaStore>, loop_index: usize, mailboxes: Arc<Mailboxes>) -> Self {
        let outgoing_messages = (0..mailboxes.get_loop_count()).map(|_| Vec::new()).collect();
        Self { executor, loop_index, mailboxes, outgoing_messages }
    }

    pub(super) fn get_loop_index(&self) -> usize {
        self.loop_index
    }

    pub(super) fn route_request(&mut self, request: Request) {
        let owner_index = self.mailboxes.get_owner_index(request.call.partition);
        if owner_index == self.loop_index {
            self.executor.submit(request);
        } else {
            self.outgoing_messages[owner_index].push(LoopMessage::Request(request));
        }
    }

    /// A message arrives on another loop than its partition's if `peer` runs a different number of loops.
    pub(super) fn route_replication_message(&mut self, peer: &HostId, message: Envelope) {
        let owner_index = self.mailboxes.get_owner_index(message.partition);
        if owner_index == self.loop_index {
            let now = self.executor.get_iteration_time();
            self.executor.get_node_mut().handle_message(peer, message, now);
        } else {
            self.outgoing_messages[owner_index].push(LoopMessage::Replication(peer.clone(), message));
        }
    }

    /// Queues a response that did not come from this loop's executor, for [`Self::deliver_responses`].
    pub(super) fn send_response(&mut self, request_id: RequestId, response: Response) {
        self.executor.get_outputs_mut().responses.push((request_id, response));
    }

    /// Passes the responses for this loop's clients to `deliver_locally`, and queues the rest for their loops.
    pub(super) fn deliver_responses(&mut self, mut deliver_locally: impl FnMut(RequestId, Response)) {
        for (request_id, response) in self.executor.get_outputs_mut().responses.drain(..) {
            let client_loop_index = request_id.client.loop_index;
            if client_loop_index == self.loop_index {
                deliver_locally(request_id, response);
            } else {
                self.outgoing_messages[client_loop_index].push(LoopMessage::Response(request_id, response));
            }
        }
    }

    pub(super) fn flush_loop_messages(&mut self) {
        for (loop_index, messages) in self.outgoing_messages.iter_mut().enumerate() {
            self.mailboxes.send_all(loop_index, messages.drain(..));
        }
    }
}
