//! The admin API's errors.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The body of every error response, and the reason that a job has failed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema, thiserror::Error)]
#[schemars(rename = "Failure")]
#[error("{message}")]
pub struct OperationError {
    #[serde(rename = "error")]
    pub message: String,
    #[serde(default)]
    pub code: ErrorCode,
}

/// The kind of an error. Unlike messages, codes are stable across releases.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ErrorCode {
    /// The request is malformed, or a value in it is not allowed.
    InvalidArgument,
    /// The token is missing or invalid, or does not allow the request.
    Unauthorized,
    /// The table, partition, host, setting or job does not exist.
    NotFound,
    AlreadyExists,
    LimitExceeded,
    /// The cluster's state does not allow the request, or has changed since the request was prepared.
    Conflict,
    /// The request could lose data or make a partition unavailable.
    Unsafe,
    /// The request needs a higher feature version than the cluster has.
    FeatureUnavailable,
    /// The controller has halted, or is still starting.
    NotReady,
    /// A host did not complete its part of a job.
    HostFailure,
    Cancelled,
    /// A call to AWS failed.
    AwsError,
    /// No leader could take the request, so it had no effect.
    Unavailable,
    /// The request may or may not have taken effect.
    OutcomeUnknown,
    /// No code, or one from a newer release.
    #[default]
    #[serde(other)]
    Other,
}

impl ErrorCode {
    pub fn with_message(self, message: impl Into<String>) -> OperationError {
        OperationError { message: message.into(), code: self }
    }
}
