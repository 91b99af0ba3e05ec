//! Forwards admin API requests from a standby controller to the leader.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::body::to_bytes;
use axum::extract::{Request, State};
use axum::http::{Method, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use drystone_protocol::admin::ErrorCode;
use drystone_security::Trust;
use reqwest::RequestBuilder;

use super::api_builder::to_error_response;
use super::{ServiceContext, admin};
use crate::state::store::ControllerAddresses;

/// Marks a forwarded request. It prevents a loop when two controllers each consider the other to be the leader.
const FORWARDED_HEADER: &str = "x-drystone-forwarded";
const MAX_BODY_BYTES: usize = 1 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const LEADER_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Middleware that proxies `request` to the leader, if that is another controller.
pub(super) async fn forward_to_leader(
    State(context): State<Arc<ServiceContext>>,
    request: Request,
    next: Next,
) -> Response {
    let should_handle_locally = context.term.lock().is_some()
        || request.headers().contains_key(FORWARDED_HEADER)
        || request.uri().path() == admin::PASSWORD_PATH;
    let Some(leader) = context.store.get_leader().filter(|_| !should_handle_locally) else {
        return next.run(request).await;
    };

    let is_read_only = request.method() == Method::GET;
    let result = tokio::select! {
        result = proxy_request(&context, &leader, request) => result,
        // The request has no timeout, so a frozen leader would otherwise block it forever.
        () = wait_for_leader_change(&context, &leader) => Err(anyhow::anyhow!("it is no longer the leader")),
    };
    result.unwrap_or_else(|error| {
        let message =
            format!("the leading controller, at {}, did not respond: {}", leader.admin_address, error.root_cause());
        let was_not_sent = error.downcast_ref().is_some_and(reqwest::Error::is_connect);
        to_error_response(if is_read_only || was_not_sent {
            ErrorCode::Unavailable.with_message(message)
        } else {
            ErrorCode::OutcomeUnknown.with_message(format!("{message}. The request may or may not have taken effect"))
        })
    })
}

/// Builds a request to `leader` with this controller's admin token. The caller can replace that header.
pub(super) fn build_leader_request(
    context: &ServiceContext,
    leader: &ControllerAddresses,
    method: Method,
    path: &str,
) -> Result<RequestBuilder> {
    let trust = context.guard.get_trust();
    let client = Trust::create_http_client_builder(trust.as_ref())?.connect_timeout(CONNECT_TIMEOUT).build()?;
    Ok(match context.guard.get_admin_token() {
        Some(token) => client.request(method, format!("https://{}{path}", leader.admin_address)).bearer_auth(token),
        None => client.request(method, format!("http://{}{path}", leader.admin_address)),
    })
}

async fn proxy_request(context: &ServiceContext, leader: &ControllerAddresses, request: Request) -> Result<Response> {
    let (parts, body) = request.into_parts();
    let path = parts.uri.path_and_query().map_or("/", |path| path.as_str());
    let leader_request =
        build_leader_request(context, leader, parts.method, path)?.headers(parts.headers).header(FORWARDED_HEADER, "1");

    let response = leader_request.body(to_bytes(body, MAX_BODY_BYTES).await?).send().await?;
    Ok((response.status(), [(header::CONTENT_TYPE, "application/json")], response.bytes().await?).into_response())
}

async fn wait_for_leader_change(context: &ServiceContext, leader: &ControllerAddresses) {
    while context.store.get_leader().as_ref() == Some(leader) {
        tokio::time::sleep(LEADER_POLL_INTERVAL).await;
    }
}
