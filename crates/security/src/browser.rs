//! Protects an unauthenticated loopback HTTP port from cross-site requests and DNS rebinding.

use std::net::IpAddr;

use axum::extract::Request;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

/// Middleware that responds with 403 to a request from another site's web page.
///
/// Such a request has a foreign `Origin` header or, after DNS rebinding, the site's domain in its `Host` header.
pub async fn reject_cross_site_requests(request: Request, next: Next) -> Response {
    if is_same_site(request.headers()) {
        return next.run(request).await;
    }

    let body = r#"{"error":"without a secrets file, this port rejects cross-origin requests, and the Host header must be localhost or an IP address"}"#;
    (StatusCode::FORBIDDEN, [(header::CONTENT_TYPE, "application/json")], body).into_response()
}

fn is_same_site(headers: &HeaderMap) -> bool {
    let get_header = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let host = get_header(header::HOST);
    let origin = get_header(header::ORIGIN);

    let is_host_allowed = host.is_none_or(is_localhost_or_ip_address);
    let is_origin_allowed = origin.is_none_or(|origin| host.is_some() && origin.strip_prefix("http://") == host);
    is_host_allowed && is_origin_allowed
}

fn is_localhost_or_ip_address(host_header: &str) -> bool {
    let Ok(authority) = host_header.parse::<Authority>() else { return false };
    let hostname = authority.host().trim_matches(['[', ']']);
    hostname.eq_ignore_ascii_case("localhost") || hostname.parse::<IpAddr>().is_ok()
}
