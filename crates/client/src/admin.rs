//! An HTTP client for the controller's admin API.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use backon::{BackoffBuilder, ExponentialBuilder, Retryable};
use drystone_protocol::admin::{
    Confirmation, ErrorCode, Event, OperationError, Password, Rebuild, Scale, Status, VerifyResult,
};
use drystone_protocol::jobs::{JobId, JobProgress, JobRequest, JobResult, JobState, JobStatus};
use drystone_protocol::operations::{Operation, OperationResult, RecoverRequest, Recovery, Setting};
use drystone_security::Trust;
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use reqwest::{Method, RequestBuilder, StatusCode};
use serde::de::DeserializeOwned;
use tokio::time::Instant;
use url::Url;

use crate::Login;

const PASSWORD_PATH: &str = "/v1/password";
const MIN_JOB_POLL_INTERVAL: Duration = Duration::from_millis(10);
const MAX_JOB_POLL_INTERVAL: Duration = Duration::from_millis(500);
/// Waiting for a job fails if no controller has responded for this long.
const LEADER_TIMEOUT: Duration = Duration::from_mins(1);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Applies to every request except recovery and verification, whose durations depend on the amount of data.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The time that one poll may take even if the deadline has passed, so that a wait with a zero timeout polls once.
const MIN_POLL_TIMEOUT: Duration = Duration::from_secs(1);
/// Longer timeouts are clamped to this, so that computing the deadline cannot overflow.
const MAX_WAIT_TIMEOUT: Duration = Duration::from_secs(u32::MAX as u64);

/// A client for the controller's admin API.
#[derive(Clone)]
pub struct AdminClient {
    http_client: reqwest::Client,
    base_url: Url,
    trust: Option<Trust>,
}

/// The errors that callers distinguish, by downcasting an [`anyhow::Error`].
#[derive(Debug, thiserror::Error)]
pub enum AdminError {
    /// No controller is reachable, or none is the leader. The request had no effect.
    #[error("{0}")]
    NoLeader(String),
    /// The controller rejected a well-formed request (HTTP 409).
    #[error("{0}")]
    Rejected(OperationError),
    /// The request reached a controller, and may or may not have taken effect.
    #[error("{0}")]
    OutcomeUnknown(String),
    #[error("{0}")]
    JobFailed(OperationError),
    /// The cluster has not settled, or has an unexpected number of live hosts.
    #[error("{0}")]
    Unsettled(String),
}

impl AdminError {
    pub fn get_code(&self) -> ErrorCode {
        match self {
            Self::Rejected(error) | Self::JobFailed(error) => error.code,
            Self::NoLeader(_) => ErrorCode::Unavailable,
            Self::OutcomeUnknown(_) => ErrorCode::OutcomeUnknown,
            Self::Unsettled(_) => ErrorCode::NotReady,
        }
    }
}

/// The certificate authority and bearer token for a cluster that has keys.
pub struct Credentials {
    pub trust: Trust,
    pub token: String,
}

impl AdminClient {
    /// `address` is a URL or `HOST:PORT`.
    pub fn new(address: &str) -> Result<Self> {
        Self::with_credentials(address, None)
    }

    /// Like [`Self::new`]. The scheme must be HTTPS with `credentials`, and HTTP without them.
    pub fn with_credentials(address: &str, credentials: Option<Credentials>) -> Result<Self> {
        let default_scheme = if credentials.is_some() { "https" } else { "http" };
        let url = if address.contains("://") { address.to_owned() } else { format!("{default_scheme}://{address}") };
        let base_url = Url::parse(&url)
            .with_context(|| format!("invalid controller address {address:?}: expected a URL or HOST:PORT"))?;
        match (base_url.scheme(), &credentials) {
            ("http", Some(_)) => {
                bail!("refusing to send a token to {base_url} without TLS: use https, or omit the credentials")
            }
            ("https", None) => {
                bail!("{base_url} requires credentials: pass --secrets-file, or --token-file and --ca-file")
            }
            _ => {}
        }

        let mut headers = HeaderMap::new();
        if let Some(Credentials { token, .. }) = &credentials {
            let mut authorization = HeaderValue::try_from(format!("Bearer {token}"))?;
            authorization.set_sensitive(true);
            headers.insert(AUTHORIZATION, authorization);
        }

        let trust = credentials.map(|credentials| credentials.trust);
        let http_client = Trust::create_http_client_builder(trust.as_ref())?
            .default_headers(headers)
            .connect_timeout(CONNECT_TIMEOUT)
            .build()?;
        Ok(Self { http_client, base_url, trust })
    }

    /// Returns the login for `table_name`. If the cluster has keys, it includes the password and enables TLS.
    pub async fn get_login(&self, table_name: &str) -> Result<Login> {
        let body = Password { table: table_name.to_owned(), password: String::new() };
        let request = self.build_post(PASSWORD_PATH)?.json(&body).timeout(REQUEST_TIMEOUT);
        let Password { password, .. } = self.send_request(request).await?;
        Ok(Login { trust: self.trust.clone(), ..Login::new(table_name, &password) })
    }

    pub async fn get_status(&self) -> Result<Status> {
        self.get_json("/v1/status").await
    }

    /// Returns the controller's events, oldest first.
    pub async fn get_events(&self) -> Result<Vec<Event>> {
        self.get_json("/v1/events").await
    }

    /// Sets the desired size of the group to `host_count`.
    pub async fn scale_group(&self, host_count: usize) -> Result<()> {
        let request = self.build_post("/v1/scale")?.json(&Scale { hosts: host_count }).timeout(REQUEST_TIMEOUT);
        self.send_request::<Scale>(request).await?;
        Ok(())
    }

    /// Rebuilds the controller's state from the agents' reports. Without confirmation, this is a dry run that
    /// describes the inputs to the rebuild.
    pub async fn rebuild_state(&self, confirmation: Confirmation) -> Result<Rebuild> {
        let request = self.build_post("/v1/rebuild-state")?.json(&confirmation).timeout(REQUEST_TIMEOUT);
        self.send_request(request).await
    }

    pub async fn get_config(&self) -> Result<Vec<Setting>> {
        self.get_json("/v1/config").await
    }

    /// Returns once the controller has stored the change. The result describes the change for the operator.
    pub async fn apply_operation(&self, operation: &Operation) -> Result<OperationResult> {
        let request = self.build_post("/v1/operations")?.json(operation).timeout(REQUEST_TIMEOUT);
        self.send_request(request).await
    }

    /// Returns once the controller has stored the job, which then runs without this client.
    pub async fn start_job(&self, request: &JobRequest) -> Result<JobStatus> {
        self.send_request(self.build_post("/v1/start-job")?.json(request).timeout(REQUEST_TIMEOUT)).await
    }

    pub async fn list_jobs(&self) -> Result<Vec<JobStatus>> {
        self.get_json("/v1/jobs").await
    }

    pub async fn get_job(&self, id: JobId) -> Result<JobStatus> {
        self.get_json(&format!("/v1/job?id={id}")).await
    }

    /// Polls job `id` until it ends, through any change of leader. A failed job is an [`AdminError::JobFailed`].
    pub async fn wait_for_job(&self, id: JobId, on_progress: impl Fn(&JobProgress)) -> Result<JobResult> {
        let is_leader_missing = |error: &anyhow::Error| matches!(error.downcast_ref(), Some(AdminError::NoLeader(_)));
        let poll_backoff = ExponentialBuilder::new().with_min_delay(MIN_JOB_POLL_INTERVAL).without_max_times();
        let poll_backoff = poll_backoff.with_max_delay(MAX_JOB_POLL_INTERVAL);
        for poll_interval in poll_backoff.with_factor(1.2).build() {
            let fetch_job = || self.get_job(id);
            let job =
                fetch_job.retry(poll_backoff.with_total_delay(Some(LEADER_TIMEOUT))).when(is_leader_missing).await;
            match job
                .with_context(|| format!("cannot read the progress of job {id}, which may still be running"))?
                .state
            {
                JobState::Running { progress } => on_progress(&progress),
                JobState::Succeeded { result } => return Ok(result),
                JobState::Failed { failure } => bail!(AdminError::JobFailed(failure)),
            }
            tokio::time::sleep(poll_interval).await;
        }
        unreachable!("the backoff has no limit")
    }

    pub async fn get_shard_map(&self) -> Result<serde_json::Value> {
        self.get_json("/v1/shard-map").await
    }

    /// Returns the status with the hosts that the group would have at a size of `host_count`. Changes nothing.
    pub async fn preview_resize(&self, host_count: usize) -> Result<Status> {
        self.get_json(&format!("/v1/resized?hosts={host_count}")).await
    }

    /// Has no timeout, because it waits for any backups to be restored.
    pub async fn recover_partitions(&self, request: &RecoverRequest) -> Result<Vec<Recovery>> {
        self.send_request(self.build_post("/v1/recover")?.json(request)).await
    }

    /// Has no timeout, because it waits for every replica to be read.
    pub async fn verify_replicas(&self) -> Result<Vec<VerifyResult>> {
        let request = self.build_post("/v1/verify")?.json(&serde_json::json!({}));
        self.send_request(request).await
    }

    /// Polls until the cluster is settled and, if `expected_host_count` is given, exactly that many hosts are live.
    /// Errors, including an unreachable controller, are retried until `timeout`.
    pub async fn wait_until_settled(&self, expected_host_count: Option<usize>, timeout: Duration) -> Result<Status> {
        self.wait_until_settled_with_progress(expected_host_count, timeout, |_| {}).await
    }

    /// Like [`Self::wait_until_settled`], and calls `on_progress` with the error of each unsuccessful poll.
    pub async fn wait_until_settled_with_progress(
        &self,
        expected_host_count: Option<usize>,
        timeout: Duration,
        on_progress: impl Fn(&anyhow::Error),
    ) -> Result<Status> {
        let deadline = Instant::now() + timeout.min(MAX_WAIT_TIMEOUT);
        let mut last_error =
            anyhow!(AdminError::NoLeader(format!("the controller at {} did not respond", self.base_url)));
        loop {
            let poll_deadline = deadline.max(Instant::now() + MIN_POLL_TIMEOUT);
            match tokio::time::timeout_at(poll_deadline, self.confirm_settled(expected_host_count)).await {
                Ok(Ok(status)) => return Ok(status),
                Ok(Err(error)) => last_error = error,
                Err(_elapsed) => break,
            }

            on_progress(&last_error);
            if Instant::now() >= deadline {
                break;
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Err(last_error.context(format!("the cluster has not settled after {timeout:?}")))
    }

    /// The controller's view of the group can be stale, so a settled status is checked again with `fresh=true`, which
    /// makes the controller poll the group first.
    async fn confirm_settled(&self, expected_host_count: Option<usize>) -> Result<Status> {
        self.get_settled_status("/v1/status", expected_host_count).await?;
        self.get_settled_status("/v1/status?fresh=true", expected_host_count).await
    }

    /// Fails with [`AdminError::Unsettled`] unless the status at `path` is settled with the expected host count.
    async fn get_settled_status(&self, path: &str, expected_host_count: Option<usize>) -> Result<Status> {
        let status: Status = self.get_json(path).await?;
        let live_count = status.iter_live_hosts().count();
        let count_mismatch = expected_host_count
            .filter(|expected_count| *expected_count != live_count)
            .map(|expected_count| format!("{live_count} hosts are live, not {expected_count}"));
        if status.settled && count_mismatch.is_none() {
            return Ok(status);
        }

        let reasons: Vec<&str> = count_mismatch.as_deref().into_iter().chain(status.get_problem_messages()).collect();
        bail!(AdminError::Unsettled(reasons.join("; ")))
    }

    fn build_post(&self, path: &str) -> Result<RequestBuilder> {
        Ok(self.http_client.post(self.base_url.join(path)?))
    }

    async fn get_json<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        let request = self.http_client.get(self.base_url.join(path)?).timeout(REQUEST_TIMEOUT);
        self.send_request(request).await
    }

    async fn send_request<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        let request = request.build()?;
        let is_read_only = request.method() == Method::GET || request.url().path() == PASSWORD_PATH;
        let to_connection_error = |error: reqwest::Error| {
            let had_no_effect = is_read_only || error.is_connect();
            let cause = anyhow::Error::new(error).root_cause().to_string();
            let url = &self.base_url;
            if had_no_effect {
                AdminError::NoLeader(format!(
                    "cannot reach a controller at {url} ({cause}): check that it is running and that --admin is correct"
                ))
            } else {
                AdminError::OutcomeUnknown(format!(
                    "the controller at {url} did not respond ({cause}), so the request may or may not have taken \
                     effect: check `drystone status` before you retry"
                ))
            }
        };
        let response = self.http_client.execute(request).await.map_err(to_connection_error)?;
        let status_code = response.status();
        let body = response.bytes().await.map_err(to_connection_error)?;

        let describe_invalid_body = || {
            format!("{} returned HTTP {status_code} with a body that is not a Drystone admin response", self.base_url)
        };
        if !status_code.is_success() {
            let error: OperationError = serde_json::from_slice(&body).with_context(describe_invalid_body)?;
            return Err(match status_code {
                _ if error.code == ErrorCode::OutcomeUnknown => AdminError::OutcomeUnknown(error.message).into(),
                // A controller of an older release sends no code, even if the leader may have executed the request.
                StatusCode::SERVICE_UNAVAILABLE if error.code == ErrorCode::Other && !is_read_only => {
                    AdminError::OutcomeUnknown(error.message).into()
                }
                StatusCode::SERVICE_UNAVAILABLE => AdminError::NoLeader(error.message).into(),
                StatusCode::CONFLICT => AdminError::Rejected(error).into(),
                _ => anyhow!(error.message),
            });
        }
        serde_json::from_slice(&body).with_context(describe_invalid_body)
    }
}
