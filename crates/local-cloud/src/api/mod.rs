//! AWS's Query protocol: form-encoded requests and XML responses. Signatures are not verified.

mod autoscaling;
mod describe;
mod ec2;
mod query;
mod simulate;
mod xml;

use std::sync::Arc;

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Form, Router};

use self::query::Query;
use self::xml::Xml;
use crate::GroupStore;
use crate::group::ValidationError;

/// An AWS error response.
struct ApiError {
    status: StatusCode,
    code: &'static str,
    message: String,
}

impl ApiError {
    fn new(code: &'static str, message: impl Into<String>) -> Self {
        Self { status: StatusCode::BAD_REQUEST, code, message: message.into() }
    }

    fn from_unknown_action(action: &str) -> Self {
        Self::new("InvalidAction", format!("The local cloud does not implement {action}"))
    }

    fn from_internal_failure(message: impl Into<String>) -> Self {
        Self::new("InternalFailure", message).with_status(StatusCode::INTERNAL_SERVER_ERROR)
    }

    fn with_status(self, status: StatusCode) -> Self {
        Self { status, ..self }
    }

    fn into_xml(self) -> Xml {
        Xml::new().with_text("Type", "Sender").with_text("Code", self.code).with_text("Message", self.message)
    }
}

impl From<ValidationError> for ApiError {
    fn from(ValidationError(message): ValidationError) -> Self {
        Self::new("ValidationError", message)
    }
}

pub(crate) fn build_router(store: Arc<GroupStore>) -> Router {
    Router::new()
        .route("/", post(handle_request))
        .merge(simulate::build_router())
        .layer(axum::middleware::from_fn(drystone_security::browser::reject_cross_site_requests))
        .with_state(store)
}

async fn handle_request(
    State(store): State<Arc<GroupStore>>,
    headers: HeaderMap,
    Form(query): Form<Query>,
) -> Response {
    // Auto Scaling and EC2 share this endpoint. Each has one API version, so `Version` identifies the service.
    let is_ec2 = query.get("Version") == Some(ec2::VERSION);
    let action = query.get("Action").unwrap_or_default();

    // AWS requires this header too. It also rejects requests from web pages, which cannot send it cross-origin.
    let result = if headers.contains_key(header::AUTHORIZATION) {
        dispatch_action(&store, action, &query, is_ec2)
    } else {
        let error = ApiError::new("MissingAuthenticationToken", "Request is missing Authentication Token");
        Err(error.with_status(StatusCode::FORBIDDEN))
    };

    let request_id = uuid::Uuid::new_v4().to_string();
    let status = result.as_ref().map_or_else(|error| error.status, |_| StatusCode::OK);
    let document = if is_ec2 {
        format_ec2_response(action, result, &request_id)
    } else {
        format_autoscaling_response(action, result, &request_id)
    };
    (status, [("content-type", "text/xml"), ("x-amzn-requestid", &request_id)], document).into_response()
}

fn format_ec2_response(action: &str, result: Result<Xml, ApiError>, request_id: &str) -> String {
    match result {
        Ok(body) => body.with_text("requestId", request_id).into_document(&format!("{action}Response"), ec2::NAMESPACE),
        Err(error) => Xml::new()
            .with_list("Errors", "Error", [error.into_xml()])
            .with_text("RequestID", request_id)
            .into_document("Response", ec2::NAMESPACE),
    }
}

fn format_autoscaling_response(action: &str, result: Result<Xml, ApiError>, request_id: &str) -> String {
    match result {
        Ok(body) => Xml::new()
            .with_child(&format!("{action}Result"), body)
            .with_child("ResponseMetadata", Xml::new().with_text("RequestId", request_id))
            .into_document(&format!("{action}Response"), autoscaling::NAMESPACE),
        Err(error) => Xml::new()
            .with_child("Error", error.into_xml())
            .with_text("RequestId", request_id)
            .into_document("ErrorResponse", autoscaling::NAMESPACE),
    }
}

/// Runs `action`. Of the failures that `FaultConfig::failing_calls` injects, half are throttling errors before the
/// action runs, and half are internal errors after it has taken effect.
fn dispatch_action(store: &GroupStore, action: &str, query: &Query, is_ec2: bool) -> Result<Xml, ApiError> {
    let should_fail = fastrand::f64() < store.group.lock().faults.failing_calls;
    if should_fail && fastrand::bool() {
        return Err(ApiError::new(if is_ec2 { "RequestLimitExceeded" } else { "Throttling" }, "Rate exceeded"));
    }

    let result = if is_ec2 {
        ec2::handle_action(action, query, &store.get_possibly_stale_group())
    } else if action.starts_with("Describe") {
        describe::handle_action(action, query, &store.get_possibly_stale_group())
    } else {
        store
            .update_group(|group| autoscaling::handle_action(action, query, group))
            .map_err(|error| ApiError::from_internal_failure(format!("{error:#}")))?
    };

    if should_fail {
        return Err(ApiError::from_internal_failure("The request failed, and may have taken effect"));
    }
    result
}

/// Returns the id of `zone`, such as `use1-az2` for `us-east-1b`.
fn format_zone_id(zone: &str) -> String {
    let zone_number = zone.bytes().last().map_or(0, |letter| letter.saturating_sub(b'a') + 1);
    format!("use1-az{zone_number}")
}
