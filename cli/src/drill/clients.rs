//! The drill's clients. They contend on a few keys, never retry, and record every request and its result.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Result, bail};
use drystone_client::{Connection, Response, Router, RouterError};
use drystone_protocol::Time;
use fastrand::Rng;
use tokio::time::{sleep, timeout};

use super::history::{HistoryEntry, RegisterOperation};

const REQUEST_INTERVAL: Duration = Duration::from_millis(5);
/// The request timeout of a cluster client. It adds to the measured stall when a host freezes.
const DIRECT_TIMEOUT: Duration = Duration::from_millis(300);
/// Replaces `DIRECT_TIMEOUT` for faults that stall writes for seconds, because every write that times out makes the
/// history more expensive to check.
const EXTENDED_DIRECT_TIMEOUT: Duration = Duration::from_secs(5);
const ENTRY_TIMEOUT: Duration = Duration::from_secs(2);

pub enum DrillClient {
    /// A cluster client, which sends each request to the key's master.
    Direct(Router),
    /// A client without cluster support, which connects to the load balancer at `address`.
    Entry { connection: Option<Connection>, address: String },
}

enum RequestOutcome {
    Completed(Response),
    NotExecuted,
    Unknown,
}

impl DrillClient {
    pub fn new_direct(entry_address: &str, use_extended_timeout: bool) -> Self {
        let request_timeout = if use_extended_timeout { EXTENDED_DIRECT_TIMEOUT } else { DIRECT_TIMEOUT };
        Self::Direct(Router::new(entry_address, request_timeout))
    }

    pub fn new_entry(entry_address: &str) -> Self {
        Self::Entry { connection: None, address: entry_address.to_owned() }
    }

    /// Sends random operations on `key` until `should_stop` is set, and returns their history.
    pub async fn run_workload(
        mut self,
        key: String,
        mut rng: Rng,
        should_stop: Arc<AtomicBool>,
    ) -> Result<Vec<HistoryEntry>> {
        let mut history = Vec::new();
        while !should_stop.load(Relaxed) {
            let candidates =
                [RegisterOperation::Get(0), RegisterOperation::Set(rng.i64(1..1 << 60)), RegisterOperation::Incr(None)];
            let operation = candidates[rng.usize(..3)];
            history.extend(self.execute_operation(&key, operation).await?);
            sleep(REQUEST_INTERVAL).await;
        }
        Ok(history)
    }

    /// Sends `operation` once. Returns `None` if it had no effect and observed no value.
    pub async fn execute_operation(&mut self, key: &str, operation: RegisterOperation) -> Result<Option<HistoryEntry>> {
        use RegisterOperation::{Get, Incr, Set};

        let request = match operation {
            Get(_) => vec!["GET".to_owned(), key.to_owned()],
            Set(value) => vec!["SET".to_owned(), key.to_owned(), value.to_string()],
            Incr(_) => vec!["INCR".to_owned(), key.to_owned()],
        };

        let call_time = Time::now().0 as i64;
        let response = match self.send_request(&request).await {
            RequestOutcome::Completed(response) => response,
            RequestOutcome::NotExecuted => return Ok(None),
            RequestOutcome::Unknown if matches!(operation, Get(_)) => return Ok(None),
            RequestOutcome::Unknown => return Ok(Some(HistoryEntry { operation, call_time, return_time: None })),
        };

        let operation = match (operation, response) {
            (Get(_), Response::Null) => Get(0),
            (Get(_), value @ Response::Bulk(_)) => Get(value.as_str().unwrap_or_default().parse()?),
            (Set(_), Response::Status(_)) => operation,
            (Incr(_), Response::Integer(new_value)) => Incr(Some(new_value)),
            (_, response) => bail!("unexpected response to {request:?}: {response:?}"),
        };
        Ok(Some(HistoryEntry { operation, call_time, return_time: Some(Time::now().0 as i64) }))
    }

    async fn send_request(&mut self, request: &[String]) -> RequestOutcome {
        let response = match self {
            Self::Direct(router) => match router.call(request).await {
                Ok(response) => response,
                Err(RouterError::Unknown(_)) => return RequestOutcome::Unknown,
                Err(_) => return RequestOutcome::NotExecuted,
            },
            Self::Entry { connection: cached_connection, address } => {
                let mut connection = match cached_connection.take() {
                    Some(connection) => connection,
                    None => match Connection::open(address).await {
                        Ok(connection) => connection,
                        Err(_) => return RequestOutcome::NotExecuted,
                    },
                };
                // After an error or a timeout the connection is dropped, because a late response could still arrive.
                let Ok(Ok(response)) = timeout(ENTRY_TIMEOUT, connection.call(request)).await else {
                    return RequestOutcome::Unknown;
                };
                *cached_connection = Some(connection);
                response
            }
        };
        if response.is_retryable() { RequestOutcome::NotExecuted } else { RequestOutcome::Completed(response) }
    }
}
