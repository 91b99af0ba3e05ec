//! The HTTP server of a controller or an agent. With keys, it uses HTTPS, and its protected routes require a token.

use std::convert::Infallible;

use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use drystone_protocol::admin::ErrorCode;
use drystone_protocol::frame;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::{AUTH_TIMEOUT, Guard, Role, browser};

const TLS_REQUIRED_RESPONSE: &[u8] =
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close\r\n\r\n\
    {\"error\":\"this port takes only HTTPS: give --secrets-file, or --token-file and --ca-file\",\
    \"code\":\"unauthorized\"}";

const MAX_CONNECTIONS: usize = 4096;
const MAX_HEADER_BYTES: usize = 32 << 10;

/// The response to a malformed or unauthorized request: the status code, and the message for the `error` field.
pub struct HttpError(pub StatusCode, pub String);

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        let Self(status, message) = self;
        let code = match status {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => ErrorCode::Unauthorized,
            StatusCode::NOT_FOUND => ErrorCode::NotFound,
            _ => ErrorCode::InvalidArgument,
        };
        (status, Json(code.with_message(message))).into_response()
    }
}

/// Serves both sets of routes on `listener`. `public_routes` need no token, so they must not expose cluster data.
///
/// `MAX_CONNECTIONS`, `MAX_HEADER_BYTES` and [`AUTH_TIMEOUT`] bound the memory and time that unauthenticated clients use.
pub async fn serve(listener: TcpListener, guard: Guard, public_routes: Router, protected_routes: Router) -> Infallible {
    let routes = if guard.has_keys() {
        // Public routes disable keep-alive, so that unauthenticated clients cannot exhaust `MAX_CONNECTIONS`.
        let close_connection =
            middleware::map_response(async |response: Response| ([(header::CONNECTION, "close")], response));
        let require_token = middleware::from_fn_with_state(guard.clone(), authorize_request);
        protected_routes.layer(require_token).merge(public_routes.layer(close_connection))
    } else {
        protected_routes.merge(public_routes).layer(middleware::from_fn(browser::reject_cross_site_requests))
    };

    let mut connections = JoinSet::new();
    loop {
        let stream = frame::accept(&listener).await;
        while connections.try_join_next().is_some() {}
        if connections.len() >= MAX_CONNECTIONS {
            continue;
        }

        let guard = guard.clone();
        let routes = routes.clone();
        connections.spawn(async move {
            stream.set_nodelay(true)?;
            let socket = TokioIo::new(guard.accept_client(stream, Some(TLS_REQUIRED_RESPONSE)).await?);
            let mut builder = http1::Builder::new();
            builder.timer(TokioTimer::new()).header_read_timeout(AUTH_TIMEOUT).max_buf_size(MAX_HEADER_BYTES);
            anyhow::Ok(builder.serve_connection(socket, TowerToHyperService::new(routes)).await?)
        });
    }
}

async fn authorize_request(State(guard): State<Guard>, request: Request, next: Next) -> Response {
    let token =
        request.headers().get(header::AUTHORIZATION).and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));

    match token.and_then(|token| guard.get_token_role(token)) {
        Some(Role::Viewer) if request.method() != Method::GET => {
            let message = "the viewer token allows only GET requests: use the admin token";
            HttpError(StatusCode::FORBIDDEN, message.to_owned()).into_response()
        }
        Some(_) => next.run(request).await,
        None => {
            let message = "the bearer token is missing or invalid for this cluster: see `drystone secrets show`";
            let headers = [(header::WWW_AUTHENTICATE, "Bearer"), (header::CONNECTION, "close")];
            (headers, HttpError(StatusCode::UNAUTHORIZED, message.to_owned())).into_response()
        }
    }
}
