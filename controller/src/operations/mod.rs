//! Operators' requests. Each is validated against the view, and becomes an [`Edit`] of the stored records.

pub(crate) mod decommission;
mod deploy;
mod host_stops;
mod hosts;
pub(crate) mod job_records;
pub(crate) mod loads;
pub(crate) mod rebuild;
pub(crate) mod tables;

use std::time::Duration;

use drystone_protocol::admin::{ErrorCode, OperationError};
use drystone_protocol::operations::Operation;

use crate::observe::ClusterView;
use crate::state::{OperatorSettings, Update};

/// Updates that are committed together. Each replaces a whole record, so an edit is valid only if no other edit is
/// queued or in flight when it is computed.
pub(crate) struct Edit {
    pub updates: Vec<Update>,
    /// Describes the change, for the operator and the event log.
    pub message: String,
}

impl Edit {
    pub fn new(update: Update, message: String) -> Self {
        Self { updates: vec![update], message }
    }
}

pub(crate) fn plan_operation(
    view: &ClusterView,
    operation: Operation,
    unix_millis: u64,
) -> Result<Edit, OperationError> {
    check_ready(view)?;
    let mut operator_settings = view.state.operator_settings.clone();
    let settings = &mut operator_settings;
    hosts::remove_stale_entries(view, settings, unix_millis);

    let message = match operation {
        Operation::CreateTable { name, kind, partitions, settings } => {
            check_open(view)?;
            return tables::create_table(view, name, kind, partitions, settings);
        }
        Operation::AlterTable { name, settings } => return tables::alter_table(view, &name, &settings),
        Operation::DropTable { name } => return tables::drop_table(view, &name),
        Operation::Load(request) => return loads::begin_load(view, request),
        Operation::CancelLoad { name } => return loads::cancel_load(view, &name),
        Operation::RollBack { name } => {
            check_open(view)?;
            return loads::roll_back_table(view, &name);
        }
        Operation::Close => return decommission::close_cluster(view),
        Operation::Release => return decommission::release_cluster(view, false),
        Operation::Reopen => return decommission::reopen_cluster(view),
        Operation::CancelJob { id } => return job_records::cancel_job(view, id),

        Operation::Set { name, value } => override_setting(view, settings, &name, value)?,
        Operation::Maintenance { on: is_enabled } => set_maintenance_mode(view, settings, is_enabled),
        Operation::Drain { host } => hosts::drain_host(view, settings, &host)?,
        Operation::Undrain { host } => hosts::undrain_host(view, settings, &host)?,
        Operation::Replace { host } => hosts::replace_host(view, settings, &host, unix_millis)?,
        Operation::CanStop { host, seconds } => {
            hosts::reserve_host_stop(view, settings, &host, Duration::from_secs(seconds), unix_millis)?
        }
        Operation::BeginDeploy { token, resume } => deploy::begin_deploy(settings, token, resume)?,
        Operation::PauseHosts { token, hosts, stall_small_tables } => {
            deploy::pause_hosts(view, settings, token, hosts, stall_small_tables)?
        }
        Operation::Deployed { token, host } => deploy::record_deployed_host(settings, token, host)?,
        Operation::HaltDeploy { token } => deploy::halt_deploy(settings, token)?,
        Operation::EndDeploy { token } => deploy::end_deploy(settings, token)?,
    };
    Ok(Edit::new(Update::OperatorSettings(operator_settings), message))
}

/// Fails if the controller has halted, or the cluster does not exist yet.
pub(crate) fn check_ready(view: &ClusterView) -> Result<(), OperationError> {
    match view.get_halt_reason() {
        Some(reason) => Err(ErrorCode::NotReady.with_message(format!("the controller has halted: {reason}"))),
        None if view.state.cluster.is_none() => {
            Err(ErrorCode::NotReady.with_message("the cluster has not been created yet"))
        }
        None => Ok(()),
    }
}

/// Data that is added to a closed cluster would be missing from its final backup.
fn check_open(view: &ClusterView) -> Result<(), OperationError> {
    if view.state.is_closed() {
        let message = "the cluster is being decommissioned: see `drystone decommission --undo`";
        return Err(ErrorCode::Conflict.with_message(message));
    }
    Ok(())
}

fn override_setting(
    view: &ClusterView,
    operator_settings: &mut OperatorSettings,
    name: &str,
    value: String,
) -> Result<String, OperationError> {
    let reject = |reason: String| ErrorCode::InvalidArgument.with_message(reason);
    if value == "default" {
        operator_settings.setting_overrides.remove(name);
    } else {
        // The value is validated on a copy, because `view.settings` changes only once the override is stored.
        view.settings.clone().set(name, &value).map_err(reject)?;
        operator_settings.setting_overrides.insert(name.to_owned(), value);
    }
    let new_settings = view.default_settings.with_overrides(&operator_settings.setting_overrides);
    Ok(format!("{name} is {}", new_settings.get(name).map_err(reject)?))
}

fn set_maintenance_mode(view: &ClusterView, operator_settings: &mut OperatorSettings, is_enabled: bool) -> String {
    operator_settings.maintenance = is_enabled;
    let message = if is_enabled {
        "maintenance mode is on: no replica is moved or dropped, and no instance terminated"
    } else if view.host_states.has_too_many_offline_hosts {
        "maintenance mode stays on until fewer hosts are offline: see max-offline-hosts"
    } else {
        "maintenance mode is off"
    };
    message.to_owned()
}
