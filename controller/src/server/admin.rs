//! The admin API's routes and handlers.

use std::sync::Arc;

use axum::http::StatusCode;
use axum::{Router, middleware};
use drystone_protocol::admin::{
    Confirmation, ErrorCode, Event, Hint, HostStatus, OperationError, Password, Rebuild, Scale, ScrapeTarget, Status,
};
use drystone_protocol::get_unix_millis;
use drystone_protocol::operations::{Operation, OperationResult, Setting};
use drystone_security::http_server::HttpError;
use schemars::JsonSchema;
use serde::Deserialize;

use super::api_builder::{ApiBuilder, ApiResult, EmptyRequest};
use super::{ServiceContext, Term, forward, group, jobs};
use crate::fleet::{GroupAdjustment, InstanceAction};
use crate::status::shard_map;

/// Every controller can derive a password, so requests for this path are not forwarded to the leader.
pub(super) const PASSWORD_PATH: &str = "/v1/password";

pub(super) fn build_routes(context: &Arc<ServiceContext>) -> Router<Arc<ServiceContext>> {
    ApiBuilder::new()
        .get("/v1/status", "Returns the problems, hosts, tables and moves", get_status)
        .get("/v1/events", "Lists the leader's latest decisions, oldest first", list_events)
        .get("/v1/config", "Lists the settings", list_settings)
        .get("/v1/shard-map", "Returns each partition's hosts, in Rocksplicator's format", get_shard_map)
        .get("/v1/resized", "Returns the status, with the hosts that the group would have at a size", preview_resize)
        .get("/v1/prometheus-targets", "Lists the agents' HTTP addresses, for http_sd_configs", list_scrape_targets)
        .get("/v1/jobs", "Lists the running and the most recent jobs", jobs::list_jobs)
        .get("/v1/job", "Returns a job's progress or result", jobs::get_job)
        .post("/v1/start-job", "Starts a job, and responds once it is stored", jobs::start_job)
        .post("/v1/scale", "Sets the group's desired size", set_desired_size)
        .post("/v1/operations", "Applies an operation, and responds once it is stored", apply_operation)
        .post("/v1/verify", "Compares each partition's replicas, reading all of their data", jobs::verify_replicas)
        .post("/v1/back-up", "Backs up one partition", jobs::back_up_partition)
        .post(
            "/v1/recover",
            "Plans the recovery of lost partitions, or executes a confirmed plan",
            jobs::recover_partitions,
        )
        .post("/v1/rebuild-state", "Rebuilds the controller's state from the agents", rebuild_state)
        .post("/v1/hints", "Forwards a lifecycle event from a standby controller to the leader", accept_hint)
        .post(PASSWORD_PATH, "Returns a table's password. It is a POST, so a viewer token is rejected", get_password)
        .build()
        .layer(middleware::from_fn_with_state(context.clone(), forward::forward_to_leader))
        .fallback(async || HttpError(StatusCode::NOT_FOUND, "no such path: /v1/openapi.json lists them".to_owned()))
}

impl ServiceContext {
    /// Returns the current term, or a 503 error if this controller is not the leader.
    pub(super) fn get_term(&self) -> ApiResult<Arc<Term>> {
        let message =
            "no controller is leading, so hosts keep serving but cannot fail over: check that ZooKeeper is up";
        self.term.lock().clone().ok_or_else(|| ErrorCode::Unavailable.with_message(message))
    }
}

#[derive(Deserialize, JsonSchema)]
struct StatusQuery {
    /// Poll the group first, in case it has just been changed.
    #[serde(default)]
    fresh: bool,
}

async fn get_status(context: Arc<ServiceContext>, query: StatusQuery) -> ApiResult<Status> {
    let term = context.get_term()?;
    if query.fresh {
        group::poll_group(&term).await;
    }
    term.wait_for_step().await;
    Ok(Status { controller: Some(context.addresses.admin_address.clone()), ..term.build_status() })
}

async fn list_scrape_targets(context: Arc<ServiceContext>, _: EmptyRequest) -> ApiResult<Vec<ScrapeTarget>> {
    let to_scrape_target = |host: HostStatus| ScrapeTarget {
        targets: vec![host.stats.http_address],
        labels: [("host".to_owned(), host.id.to_string()), ("zone".to_owned(), host.zone)].into(),
    };
    let hosts = context.get_term()?.build_status().hosts;
    Ok(hosts.into_iter().filter(|host| !host.stats.http_address.is_empty()).map(to_scrape_target).collect())
}

async fn get_password(context: Arc<ServiceContext>, Password { table, .. }: Password) -> ApiResult<Password> {
    Ok(Password { password: context.guard.get_password(&table), table })
}

async fn list_events(context: Arc<ServiceContext>, _: EmptyRequest) -> ApiResult<Vec<Event>> {
    Ok(context.events.lock().iter().cloned().collect())
}

async fn set_desired_size(context: Arc<ServiceContext>, Scale { hosts: host_count }: Scale) -> ApiResult<Scale> {
    let term = context.get_term()?;
    let fleet = term
        .fleet
        .as_ref()
        .ok_or_else(|| ErrorCode::Conflict.with_message("this controller has no group: start or stop agents"))?;
    let min_host_count = term.controller.lock().get_state().get_min_host_count();
    if host_count < min_host_count {
        return Err(ErrorCode::InvalidArgument
            .with_message(format!("{min_host_count} replicas need at least {min_host_count} hosts")));
    }

    fleet.adjust_group(&GroupAdjustment::Resize(host_count)).await.map_err(|error| convert_aws_error(&error))?;
    context.record_event(format!("the group's desired size is set to {host_count}"));
    group::poll_group(&term).await;
    Ok(Scale { hosts: host_count })
}

async fn accept_hint(context: Arc<ServiceContext>, hint: Hint) -> ApiResult<()> {
    let term = context.get_term()?;
    group::handle_hint(&term, hint);
    Ok(())
}

async fn rebuild_state(context: Arc<ServiceContext>, confirmation: Confirmation) -> ApiResult<Rebuild> {
    let summary = context.get_term()?.controller.lock().rebuild_state(confirmation)?;
    if confirmation.confirmed {
        context
            .record_event(format!("rebuilding the state of cluster {} from {} agents", summary.cluster, summary.hosts));
    }
    Ok(summary)
}

async fn list_settings(context: Arc<ServiceContext>, _: EmptyRequest) -> ApiResult<Vec<Setting>> {
    Ok(context.get_term()?.controller.lock().list_settings())
}

async fn apply_operation(context: Arc<ServiceContext>, operation: Operation) -> ApiResult<OperationResult> {
    let term = context.get_term()?;
    let result =
        term.commit_edit(|controller| controller.apply_operation(operation.clone(), get_unix_millis())).await?;

    if let Operation::Replace { host } = &operation
        && let Some(fleet) = &term.fleet
    {
        fleet.perform_action(host, InstanceAction::Terminate).await.map_err(|error| convert_aws_error(&error))?;
        group::poll_group(&term).await;
    }
    context.record_event(result.message.clone());
    Ok(result)
}

async fn get_shard_map(context: Arc<ServiceContext>, _: EmptyRequest) -> ApiResult<serde_json::Value> {
    let term = context.get_term()?;
    term.wait_for_step().await;
    let Some(snapshot) = term.topology_publisher.get_latest() else {
        let message = "there is no shard map, because the controller has no topology: see `drystone status`";
        return Err(ErrorCode::Unavailable.with_message(message));
    };

    let paused_hosts = term.controller.lock().get_paused_or_stopping_hosts();
    Ok(shard_map::render_shard_map(&snapshot.topology, &paused_hosts))
}

async fn preview_resize(context: Arc<ServiceContext>, Scale { hosts: host_count }: Scale) -> ApiResult<Status> {
    let term = context.get_term()?;
    term.wait_for_step().await;
    let status = term.controller.lock().preview_resize(host_count)?;
    Ok(status)
}

fn convert_aws_error(error: &anyhow::Error) -> OperationError {
    ErrorCode::AwsError.with_message(format!("{error:#}"))
}
