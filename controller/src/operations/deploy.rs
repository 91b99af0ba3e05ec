//! The stored steps of a rolling deploy. The `drystone deploy` process drives them, and identifies itself by a token.

use std::collections::BTreeSet;

use drystone_protocol::HostId;
use drystone_protocol::admin::{ErrorCode, OperationError};
use drystone_protocol::operations::Deploy;

use super::host_stops::check_can_stop;
use crate::observe::ClusterView;
use crate::state::OperatorSettings;

/// This and the other steps change `operator_settings`, and return the message for the operator.
pub(super) fn begin_deploy(
    operator_settings: &mut OperatorSettings,
    token: u64,
    should_resume: bool,
) -> Result<String, OperationError> {
    operator_settings.deploy = Some(match operator_settings.deploy.take() {
        Some(unfinished_deploy) if should_resume => Deploy { token, halted: false, ..unfinished_deploy },
        Some(_) => {
            let message = "a deploy has not finished: pass --resume to continue it, or --abort";
            return Err(ErrorCode::Conflict.with_message(message));
        }
        None if should_resume => return Err(ErrorCode::NotFound.with_message("there is no deploy to resume")),
        None => Deploy { token, ..Deploy::default() },
    });
    Ok(format!("a deploy {}", if should_resume { "resumes" } else { "begins" }))
}

pub(super) fn pause_hosts(
    view: &ClusterView,
    operator_settings: &mut OperatorSettings,
    token: u64,
    hosts: BTreeSet<HostId>,
    stall_small_tables: bool,
) -> Result<String, OperationError> {
    let paused_hosts = std::mem::take(&mut get_deploy_mut(operator_settings, token)?.paused);
    // Hosts that are already paused are not checked again: they may be partly deployed, and down.
    if !hosts.is_subset(&paused_hosts) {
        check_can_stop(view, &hosts, operator_settings, stall_small_tables)?;
    }
    let host_list = hosts.iter().map(|host| &*host.0).collect::<Vec<_>>().join(", ");
    get_deploy_mut(operator_settings, token)?.paused = hosts;
    Ok(format!("the deploy pauses {}", if host_list.is_empty() { "no host" } else { &host_list }))
}

pub(super) fn record_deployed_host(
    operator_settings: &mut OperatorSettings,
    token: u64,
    host: HostId,
) -> Result<String, OperationError> {
    let message = format!("{host} is deployed");
    get_deploy_mut(operator_settings, token)?.done.insert(host);
    Ok(message)
}

pub(super) fn halt_deploy(operator_settings: &mut OperatorSettings, token: u64) -> Result<String, OperationError> {
    get_deploy_mut(operator_settings, token)?.halted = true;
    Ok("the deploy has halted".to_owned())
}

/// Without a `token`, aborts whichever deploy is in progress.
pub(super) fn end_deploy(
    operator_settings: &mut OperatorSettings,
    token: Option<u64>,
) -> Result<String, OperationError> {
    if let Some(token) = token {
        get_deploy_mut(operator_settings, token)?;
    }
    operator_settings.deploy.take().ok_or_else(|| ErrorCode::NotFound.with_message("there is no deploy"))?;
    Ok(format!("the deploy is {}", if token.is_some() { "finished" } else { "aborted" }))
}

/// Returns the deploy in progress, if `token` identifies it.
fn get_deploy_mut(operator_settings: &mut OperatorSettings, token: u64) -> Result<&mut Deploy, OperationError> {
    let deploy = operator_settings.deploy.as_mut().filter(|deploy| deploy.token == token);
    deploy.ok_or_else(|| {
        ErrorCode::Conflict.with_message("this deploy was aborted, or taken over by another `drystone deploy`")
    })
}
