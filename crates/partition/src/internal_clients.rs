//! Requests without a Redis connection: batches that other hosts forward, and calls from the embedding program.

use std::sync::Arc;

use drystone_commands::{Commands, Reply};
use drystone_protocol::peer::{ForwardRequest, ForwardResponse, ForwardedCall};
use drystone_protocol::{PartitionId, Time};
use foldhash::HashMap;

use crate::request::{Call, CallHandler, ClientKey, ClientState, Request, RequestId, Response};

/// Collects the responses of each batch. `C` tells the driver where to send them.
pub struct InternalClients<C> {
    batches: HashMap<ClientKey, PendingBatch<C>>,
}

struct PendingBatch<C> {
    caller: C,
    client: Arc<ClientState>,
    responses: Vec<Response>,
    missing_response_count: usize,
}

impl<C> Default for InternalClients<C> {
    fn default() -> Self {
        Self { batches: HashMap::default() }
    }
}

impl<C> InternalClients<C> {
    /// Returns the requests to submit, in order. `client_key` must be unused.
    pub fn start_batch(
        &mut self,
        caller: C,
        client_key: ClientKey,
        client: Arc<ClientState>,
        calls: Vec<Call>,
        now: Time,
    ) -> impl Iterator<Item = Request> + use<C> {
        let batch = PendingBatch {
            caller,
            client: client.clone(),
            responses: vec![Response::NotExecuted; calls.len()],
            missing_response_count: calls.len(),
        };
        self.batches.insert(client_key, batch);
        (0..).zip(calls).map(move |(sequence, call)| Request {
            id: RequestId { client: client_key, sequence, part_index: 0 },
            call,
            client: client.clone(),
            received_at: now,
            was_held: false,
        })
    }

    /// Returns the batch's caller and all its responses, once `response` is the last one missing.
    pub fn record_response(&mut self, id: RequestId, response: Response) -> Option<(C, Vec<Response>)> {
        let batch = self.batches.get_mut(&id.client)?;
        batch.responses[id.sequence as usize] = response;
        batch.missing_response_count -= 1;
        if batch.missing_response_count > 0 {
            return None;
        }
        self.batches.remove(&id.client).map(|batch| (batch.caller, batch.responses))
    }

    /// Keeps the waiting requests of the matching callers from running. After a link breaks, the clients behind it
    /// may retry, and the original requests must not run after the retries.
    pub fn cancel_batches(&self, mut matches_caller: impl FnMut(&C) -> bool) {
        for batch in self.batches.values() {
            if matches_caller(&batch.caller) {
                batch.client.mark_closed();
            }
        }
    }
}

impl Call {
    /// Resolves the command names of a batch that another host has forwarded.
    pub fn from_forward_request(request: ForwardRequest, commands: &Commands) -> Vec<Self> {
        request.calls.into_iter().map(|call| resolve_forwarded_call(request.partition, call, commands)).collect()
    }
}

impl Response {
    pub fn encode_batch(batch_id: u64, responses: &[Self]) -> ForwardResponse {
        let replies = postcard::to_vec(responses).expect("serializing responses to memory cannot fail");
        ForwardResponse { id: batch_id, replies: replies.into() }
    }
}

/// During a deploy, the sender may have a command that this host lacks, or that takes other arguments here.
/// Such a call resolves to a handler that returns an error, so that it keeps its position in the batch.
fn resolve_forwarded_call(partition: PartitionId, call: ForwardedCall, commands: &Commands) -> Call {
    let ForwardedCall { arguments, is_write, allows_follower_read } = call;
    let command_index = arguments.first().and_then(|name| commands.find_index(name));
    let valid_index = command_index.filter(|index| commands.as_slice()[*index].get_slot(&arguments).is_ok());
    let (handler, arguments) = match valid_index {
        Some(index) => (CallHandler::Command(index), arguments.into()),
        None => {
            let error = Reply::error("ERR the partition's master does not have this command");
            let handler = CallHandler::Closure(Arc::new(move |_, _| Ok(error.clone())));
            (handler, [Default::default()].into_iter().collect())
        }
    };
    Call { partition, slot: 0, handler, arguments, is_write, allows_follower_read, should_forward: false }
}
