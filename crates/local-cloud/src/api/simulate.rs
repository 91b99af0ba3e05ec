//! Fault injection endpoints, which are not part of AWS.
//!
//! `PUT /simulate` sets the group's [`FaultConfig`], and `PUT /simulate/INSTANCE` an instance's [`InstanceNotices`].

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::put;
use axum::{Json, Router};

use crate::GroupStore;
use crate::group::{FaultConfig, Group, InstanceNotices, ValidationError};

type HandlerResult = Result<(), (StatusCode, String)>;

pub(super) fn build_router() -> Router<Arc<GroupStore>> {
    Router::new().route("/simulate", put(set_faults)).route("/simulate/{instance}", put(set_notices))
}

async fn set_faults(State(store): State<Arc<GroupStore>>, Json(faults): Json<FaultConfig>) -> HandlerResult {
    apply_update(&store, |group| {
        group.faults = faults;
        Ok(())
    })
}

async fn set_notices(
    State(store): State<Arc<GroupStore>>,
    Path(instance_id): Path<String>,
    Json(notices): Json<InstanceNotices>,
) -> HandlerResult {
    apply_update(&store, |group| {
        group.get_instance_mut(&instance_id)?.notices = notices;
        Ok(())
    })
}

fn apply_update(store: &GroupStore, mutate: impl FnOnce(&mut Group) -> Result<(), ValidationError>) -> HandlerResult {
    let result =
        store.update_group(mutate).map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}")))?;
    result.map_err(|ValidationError(message)| (StatusCode::NOT_FOUND, message))
}
