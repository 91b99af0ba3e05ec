//! One instance's metadata service, IMDSv2 only.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use axum::Router;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use axum::routing::{get, put};

use crate::{GroupStore, REGION};

const TTL_HEADER: &str = "x-aws-ec2-metadata-token-ttl-seconds";
const TOKEN_HEADER: &str = "x-aws-ec2-metadata-token";

struct MetadataService {
    store: Arc<GroupStore>,
    instance_id: String,
    token: String,
}

pub(crate) fn build_router(store: Arc<GroupStore>, instance_id: String) -> Router {
    let service = Arc::new(MetadataService { store, instance_id, token: uuid::Uuid::new_v4().to_string() });
    Router::new()
        .route("/latest/api/token", put(issue_token))
        .route("/latest/meta-data/{*path}", get(get_metadata))
        .with_state(service)
}

async fn issue_token(
    State(service): State<Arc<MetadataService>>,
    headers: HeaderMap,
) -> Result<impl IntoResponse, StatusCode> {
    let ttl = headers.get(TTL_HEADER).cloned().ok_or(StatusCode::BAD_REQUEST)?;
    Ok(([(TTL_HEADER, ttl)], service.token.clone()))
}

async fn get_metadata(
    State(service): State<Arc<MetadataService>>,
    Path(path): Path<String>,
    headers: HeaderMap,
) -> Result<String, StatusCode> {
    let has_valid_token = headers.get(TOKEN_HEADER).is_some_and(|token| *token == service.token);
    if !has_valid_token {
        return Err(StatusCode::UNAUTHORIZED);
    }

    let group = service.store.group.lock();
    let instance =
        group.instances.iter().find(|instance| instance.id == service.instance_id).ok_or(StatusCode::NOT_FOUND)?;
    let value = match &*path {
        "instance-id" => Some(instance.id.clone()),
        "local-ipv4" => Some("127.0.0.1".to_owned()),
        "placement/region" => Some(REGION.to_owned()),
        "placement/availability-zone" => Some(instance.zone.clone()),
        "placement/partition-number" => instance.rack.map(|rack| rack.to_string()),
        "spot/instance-action" => instance.notices.interrupted_at.map(format_spot_action),
        _ => None,
    };
    value.ok_or(StatusCode::NOT_FOUND)
}

fn format_spot_action(interrupted_at: u64) -> String {
    let time = humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(interrupted_at)).to_string();
    serde_json::json!({"action": "terminate", "time": time}).to_string()
}
