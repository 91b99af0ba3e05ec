//! The history of the drill's requests on one key, and its linearizability check.

use std::time::Duration;

use porcupine_rs::{CheckResult, Model, Operation, check_operations_timeout};

const CHECK_TIMEOUT: Duration = Duration::from_mins(1);

/// The sequential model of a key: an integer register whose initial value is 0.
#[derive(Clone, Debug)]
pub struct Register;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RegisterOperation {
    /// A read, with the value that it returned.
    Get(i64),
    Set(i64),
    /// An increment, with the value that it returned, if a response arrived.
    Incr(Option<i64>),
}

/// One request. Times are in microseconds.
#[derive(Clone, Copy, Debug)]
pub struct HistoryEntry {
    pub operation: RegisterOperation,
    pub call_time: i64,
    /// `None` if the outcome is unknown: the operation may have run at any time after `call_time`, or never.
    pub return_time: Option<i64>,
}

impl Model for Register {
    type State = i64;
    type Op = RegisterOperation;
    type Metadata = ();

    fn init() -> i64 {
        0
    }

    fn step(state: &i64, operation: &RegisterOperation) -> (bool, i64) {
        match *operation {
            RegisterOperation::Get(value) => (value == *state, *state),
            RegisterOperation::Set(value) => (true, value),
            RegisterOperation::Incr(result) => (result.is_none_or(|value| value == state + 1), state + 1),
        }
    }
}

/// Returns `None` if the check exceeds `CHECK_TIMEOUT`.
pub fn is_linearizable(history: &[HistoryEntry]) -> Option<bool> {
    let operations: Vec<Operation<Register>> = history
        .iter()
        .map(|entry| Operation {
            client_id: None,
            call_time: entry.call_time,
            return_time: entry.return_time.unwrap_or(i64::MAX),
            op: entry.operation,
            metadata: None,
        })
        .collect();

    match check_operations_timeout(&operations, CHECK_TIMEOUT) {
        CheckResult::Ok => Some(true),
        CheckResult::Illegal => Some(false),
        CheckResult::Unknown => None,
    }
}

/// Returns the longest interval between two consecutive write acknowledgements.
pub fn find_longest_stall(history: &[HistoryEntry]) -> Duration {
    let mut ack_times: Vec<i64> = history
        .iter()
        .filter(|entry| !matches!(entry.operation, RegisterOperation::Get(_)))
        .filter_map(|entry| entry.return_time)
        .collect();
    ack_times.sort_unstable();

    let longest_gap_micros = ack_times.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(0);
    Duration::from_micros(longest_gap_micros as u64)
}

#[cfg(test)]
mod tests {
    use super::RegisterOperation::{Get, Incr, Set};
    use super::*;

    /// Checks non-overlapping operations. Each is paired with whether its response arrived.
    fn check_sequence(operations: &[(RegisterOperation, bool)]) -> bool {
        let mut history = Vec::new();
        for (index, &(operation, has_response)) in operations.iter().enumerate() {
            let call_time = 2 * index as i64;
            history.push(HistoryEntry { operation, call_time, return_time: has_response.then_some(call_time + 1) });
        }
        is_linearizable(&history).unwrap()
    }

    #[test]
    fn lost_writes_stale_reads_and_duplicate_writes_are_rejected_and_unknown_outcomes_accepted() {
        assert!(!check_sequence(&[(Set(5), true), (Get(0), true)]));
        assert!(!check_sequence(&[(Set(5), false), (Get(5), true), (Get(0), true)]));
        assert!(!check_sequence(&[(Incr(None), false), (Get(2), true)]));
        assert!(check_sequence(&[(Incr(None), false), (Get(0), true), (Incr(Some(2)), true)]));
        assert!(check_sequence(&[(Set(5), false), (Get(0), true)]));
    }
}
