//! Merges the responses to a multi-key request that the entry port has split across partitions.

use drystone_commands::limits::MAX_TRANSACTION_BYTES;
use drystone_commands::{MergeStrategy, Reply, build_too_large_error};
use drystone_partition::Response;

pub struct SplitRequest {
    merge_strategy: MergeStrategy,
    is_write: bool,
    /// For each key, in the request's order: the index of the part that contains it.
    part_index_by_key: Vec<u32>,
    responses: Vec<Response>,
    missing_response_count: usize,
    response_bytes: usize,
}

impl SplitRequest {
    pub fn new(merge_strategy: MergeStrategy, is_write: bool, part_index_by_key: Vec<u32>, part_count: usize) -> Self {
        Self {
            merge_strategy,
            is_write,
            part_index_by_key,
            responses: vec![Response::NotExecuted; part_count],
            missing_response_count: part_count,
            response_bytes: 0,
        }
    }

    /// Returns the response to the whole request, once `response` is the last one missing.
    pub(super) fn add_response(&mut self, part_index: u32, response: Response) -> Option<Response> {
        self.response_bytes += response.estimate_size();
        let is_too_large = self.response_bytes > MAX_TRANSACTION_BYTES;
        self.responses[part_index as usize] =
            if is_too_large { Response::Reply(build_too_large_error()) } else { response };
        self.missing_response_count -= 1;
        if self.missing_response_count > 0 {
            return None;
        }

        let mut replies = Vec::with_capacity(self.responses.len());
        for response in std::mem::take(&mut self.responses) {
            let Response::Reply(reply) = response else { return Some(Response::OutcomeUnknown) };
            replies.push(reply);
        }
        Some(Response::Reply(self.merge_replies(replies)))
    }

    fn merge_replies(&self, replies: Vec<Reply>) -> Reply {
        let is_error = |reply: &Reply| matches!(reply, Reply::Error(_));
        if let Some(Reply::Error(error)) = replies.iter().find(|reply| is_error(reply)) {
            if self.is_write && !replies.iter().all(is_error) {
                return Reply::error(format!("ERR only some of the keys were written; for the rest: {error}"));
            }
            return Reply::Error(error.clone());
        }
        match self.merge_strategy {
            MergeStrategy::AllOk => Reply::OK,
            MergeStrategy::Sum => {
                let get_count = |reply: &Reply| if let Reply::Integer(count) = reply { *count } else { 0 };
                Reply::Integer(replies.iter().map(get_count).sum())
            }
            MergeStrategy::ByKey => {
                let into_items = |reply: Reply| if let Reply::Array(items) = reply { items } else { Vec::new() };
                let mut items_by_part: Vec<_> =
                    replies.into_iter().map(|reply| into_items(reply).into_iter()).collect();
                let take_item = |part_index: &u32| items_by_part[*part_index as usize].next().unwrap_or(Reply::Null);
                self.part_index_by_key.iter().map(take_item).collect()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_array(values: &[i64]) -> Response {
        Response::Reply(values.iter().copied().map(Reply::Integer).collect())
    }

    #[test]
    fn values_are_merged_in_the_order_of_the_keys() {
        let mut request = SplitRequest::new(MergeStrategy::ByKey, false, vec![0, 1, 0], 2);
        assert_eq!(request.add_response(1, build_array(&[2])), None);
        assert_eq!(request.add_response(0, build_array(&[1, 3])), Some(build_array(&[1, 2, 3])));
    }

    #[test]
    fn a_sub_request_without_a_reply_makes_the_request_outcome_unknown() {
        let mut request = SplitRequest::new(MergeStrategy::AllOk, true, vec![0, 1], 2);
        request.add_response(0, Response::Reply(Reply::OK));
        assert_eq!(request.add_response(1, Response::NotExecuted), Some(Response::OutcomeUnknown));
    }
}
