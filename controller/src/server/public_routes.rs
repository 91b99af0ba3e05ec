//! The admin port's routes that need no token: health checks, and the dashboard's static files, which contain no data.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Path, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use include_dir::{Dir, include_dir};

use super::ServiceContext;

static DASHBOARD_FILES: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/dashboard");
const CONTENT_SECURITY_POLICY: &str = "default-src 'self'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'";

pub(super) fn build_routes() -> Router<Arc<ServiceContext>> {
    Router::new()
        .route("/", get(async || serve_file("index.html")))
        .route("/dashboard/{name}", get(async |Path(name): Path<String>| serve_file(&name)))
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(check_readiness))
}

async fn check_readiness(State(context): State<Arc<ServiceContext>>) -> (StatusCode, &'static str) {
    let has_leader = context.term.lock().is_some() || context.store.get_leader().is_some();
    if has_leader { (StatusCode::OK, "ok\n") } else { (StatusCode::SERVICE_UNAVAILABLE, "no controller is leading\n") }
}

fn serve_file(name: &str) -> Response {
    let Some(file) = DASHBOARD_FILES.get_file(name) else { return StatusCode::NOT_FOUND.into_response() };

    let content_type = match name.rsplit('.').next() {
        Some("js") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/html; charset=utf-8",
    };
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-cache"),
    ];
    (headers, file.contents()).into_response()
}
