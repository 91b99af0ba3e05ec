//! Turns a parsed request into a [`RequestPlan`]: checks authentication, looks up the command, and routes its keys.

use std::time::Duration;

use bytes::Bytes;
use drystone_protocol::topology::Route;
use drystone_protocol::{Cluster, slot};
use drystone_replication::admission::{self, REQUEST_HOLD_TIMEOUT};
use foldhash::HashMap;

use super::command_table::{HandlerKind, find_session_command};
use super::keyspace::KeyspaceTask;
use super::request_plan::RequestPlan;
use super::state::SessionContext;
use super::{cluster, transactions};
use drystone_commands::resp::Arguments;
use drystone_commands::{CROSS_SLOT_ERROR, build_wrong_arity_error};
use drystone_commands::{Commands, Keys, Reply};

/// A client refreshes its slot map when a master fails, and the map from before the failover is useless to it.
/// While a master is suspect, a slot map request is therefore deferred for up to the duration of a failover.
const MAX_SLOT_MAP_DELAY: Duration = Duration::from_secs(1);

/// The result of looking up a request's command name.
enum CommandLookup {
    /// The index of a data command in the registry.
    Data(usize),
    /// The name and handler of a session command.
    Session(&'static str, HandlerKind),
    /// The error reply for an unknown command, or for a session command with the wrong arity.
    Invalid(Reply),
}

impl CommandLookup {
    fn new(commands: &Commands, arguments: &[Bytes]) -> Self {
        if let Some(command_index) = commands.find_public_index(&arguments[0]) {
            return Self::Data(command_index);
        }
        match find_session_command(arguments) {
            Ok((name, handler_kind)) => Self::Session(name, handler_kind),
            Err(error) => Self::Invalid(error),
        }
    }

    fn needs_authentication(&self) -> bool {
        !matches!(self, Self::Session("auth" | "hello" | "quit" | "reset", _))
    }

    fn needs_table(&self) -> bool {
        self.needs_authentication() && !matches!(self, Self::Invalid(_) | Self::Session(_, HandlerKind::Local(_)))
    }
}

/// `deferred_duration` is how long the request has been deferred so far. `is_oldest_request` is true if all of the
/// connection's earlier requests have their replies.
pub(crate) fn plan_request(
    context: &mut SessionContext<'_>,
    arguments: Arguments,
    deferred_duration: Duration,
    is_oldest_request: bool,
) -> RequestPlan {
    let lookup = CommandLookup::new(&context.services.commands, &arguments);

    context.revalidate_password();
    if !context.session.is_authenticated && lookup.needs_authentication() {
        context.session.fail_transaction();
        return RequestPlan::Reply(Reply::error("NOAUTH Authentication required."));
    }
    if should_defer(context, &lookup, &arguments, deferred_duration, is_oldest_request) {
        return RequestPlan::Defer(arguments);
    }

    let is_in_transaction = context.session.multi_state.is_some();
    let result = match lookup {
        // A control handler decides for itself whether its error fails the open transaction.
        CommandLookup::Session(_, HandlerKind::Control(handler)) => {
            return handler(context, &arguments[1..]).unwrap_or_else(RequestPlan::Reply);
        }
        CommandLookup::Invalid(Reply::Error(message)) if arguments[0].eq_ignore_ascii_case(b"exec") => {
            Err(context.session.abort_transaction(&message))
        }
        CommandLookup::Invalid(error) => Err(error),
        CommandLookup::Session(name, HandlerKind::Keyspace(_)) if is_in_transaction => {
            Err(transactions::build_not_allowed_error(name))
        }
        CommandLookup::Session(_, HandlerKind::Keyspace(handler)) => handler(context, &arguments[1..])
            .and_then(|command| KeyspaceTask::new(context, command))
            .map(RequestPlan::Task),
        CommandLookup::Session(_, HandlerKind::Local(handler)) if is_in_transaction => {
            transactions::queue_session_command(context, handler, &arguments)
        }
        CommandLookup::Session(_, HandlerKind::Local(handler)) => {
            handler(context, &arguments[1..]).map(RequestPlan::Reply)
        }
        CommandLookup::Data(command_index) if is_in_transaction => {
            transactions::queue_data_command(context, command_index, &arguments)
        }
        CommandLookup::Data(command_index) => plan_data_command(context, command_index, arguments),
    };

    result.unwrap_or_else(|error| {
        context.session.fail_transaction();
        RequestPlan::Reply(error)
    })
}

fn should_defer(
    context: &SessionContext<'_>,
    lookup: &CommandLookup,
    arguments: &[Bytes],
    deferred_duration: Duration,
    is_oldest_request: bool,
) -> bool {
    // A host that has just started has no topology until a controller sends one.
    let topology = context.topology;
    if lookup.needs_table() && topology.tables.is_empty() && topology.cluster == Cluster::default() {
        return deferred_duration < REQUEST_HOLD_TIMEOUT;
    }

    match lookup {
        CommandLookup::Data(_) => false,
        // A task must observe the connection's earlier writes.
        CommandLookup::Session(_, HandlerKind::Keyspace(_)) => !is_oldest_request,
        CommandLookup::Session(..) | CommandLookup::Invalid(_) => {
            cluster::is_slot_map_request(arguments)
                && deferred_duration < MAX_SLOT_MAP_DELAY
                && is_slot_map_unstable(context)
        }
    }
}

/// Returns whether the session's table is unknown, or has a partition whose master is missing or suspect.
fn is_slot_map_unstable(context: &SessionContext<'_>) -> bool {
    let topology = context.topology;
    let Some(table) = topology.get_table_by_name(&context.session.table_name) else { return true };

    let leases = context.services.leases.lock();
    let needs_failover =
        |route: &Route| route.master.as_ref().is_none_or(|master| admission::is_suspect(master, topology, &leases));
    table.routes.iter().any(needs_failover)
}

fn plan_data_command(
    context: &mut SessionContext<'_>,
    command_index: usize,
    arguments: Arguments,
) -> Result<RequestPlan, Reply> {
    let services = context.services;
    let command = &services.commands.as_slice()[command_index];
    let common_slot = command.get_slot(&arguments)?;
    let target = context.get_target()?;
    target.check_command(command)?;

    if let Some(slot) = common_slot {
        let call = target.build_call(slot, command, command_index, arguments);
        context.record_write(&call);
        return Ok(RequestPlan::Execute(call));
    }

    // The keys hash to different slots. Only the entry port splits such a request.
    let merge_strategy = match command.merge_strategy {
        Some(merge_strategy) if context.session.is_entry_port => merge_strategy,
        _ => return Err(Reply::error(CROSS_SLOT_ERROR)),
    };
    let arguments_per_key = if command.keys == Keys::Pairs { 2 } else { 1 };
    if !(arguments.len() - 1).is_multiple_of(arguments_per_key) {
        return Err(build_wrong_arity_error(command.name));
    }

    let mut calls = Vec::new();
    let mut call_indexes = Vec::new();
    let mut call_index_by_partition = HashMap::default();
    for key_arguments in arguments[1..].chunks(arguments_per_key) {
        let slot = slot::get_key_slot(&key_arguments[0]);
        let partition_number = slot::get_partition_number(slot, target.partition_count);
        let call_index: usize = *call_index_by_partition.entry(partition_number).or_insert_with(|| {
            let call = target.build_call(slot, command, command_index, Arguments::from(&arguments[..1]));
            context.record_write(&call);
            calls.push(call);
            calls.len() - 1
        });
        calls[call_index].arguments.extend(key_arguments.iter().cloned());
        call_indexes.push(call_index as u32);
    }
    Ok(RequestPlan::Split { calls, merge_strategy, call_indexes })
}
