//! The commands that are not data commands, and their handlers.

use bytes::Bytes;
use drystone_commands::{Reply, check_arity};

use super::arguments::build_unknown_command_error;
use super::keyspace::{self, KeyspaceCommand};
use super::request_plan::RequestPlan;
use super::state::{SessionContext, SessionHandler};
use super::{cluster, connection, introspection, transactions};

#[derive(Clone, Copy)]
pub(super) enum HandlerKind {
    /// Replies without reading a partition. After `MULTI`, it is queued until `EXEC`.
    Local(SessionHandler<Reply>),
    /// Controls the session or its transaction. It executes immediately, even after `MULTI`.
    Control(SessionHandler<RequestPlan>),
    /// Queries partitions sequentially in an asynchronous task. It is not allowed after `MULTI`.
    Keyspace(SessionHandler<KeyspaceCommand>),
}

/// The name, arity and handler of each command that is not a data command.
const SESSION_COMMANDS: [(&str, i32, HandlerKind); 26] = [
    ("asking", 1, HandlerKind::Local(|_, _| Ok(Reply::OK))),
    ("auth", -2, HandlerKind::Control(connection::handle_auth)),
    ("client", -2, HandlerKind::Local(connection::handle_client)),
    ("cluster", -2, HandlerKind::Local(cluster::handle_cluster)),
    ("command", -1, HandlerKind::Local(handle_command)),
    ("config", -2, HandlerKind::Local(introspection::handle_config)),
    ("dbsize", 1, HandlerKind::Keyspace(|_, _| Ok(KeyspaceCommand::DbSize))),
    ("discard", 1, HandlerKind::Control(transactions::handle_discard)),
    ("echo", 2, HandlerKind::Local(|_, args| Ok(Reply::Bulk(args[0].clone())))),
    ("exec", 1, HandlerKind::Control(transactions::handle_exec)),
    ("hello", -1, HandlerKind::Control(connection::handle_hello)),
    ("info", -1, HandlerKind::Local(introspection::handle_info)),
    ("keys", 2, HandlerKind::Keyspace(|_, args| Ok(KeyspaceCommand::Keys { pattern: args[0].clone() }))),
    ("multi", 1, HandlerKind::Control(transactions::handle_multi)),
    ("ping", -1, HandlerKind::Local(connection::handle_ping)),
    ("quit", -1, HandlerKind::Control(connection::handle_quit)),
    ("randomkey", 1, HandlerKind::Keyspace(|_, _| Ok(KeyspaceCommand::RandomKey))),
    ("readonly", 1, HandlerKind::Local(connection::handle_readonly)),
    ("readwrite", 1, HandlerKind::Local(connection::handle_readwrite)),
    ("reset", 1, HandlerKind::Control(connection::handle_reset)),
    ("scan", -2, HandlerKind::Keyspace(keyspace::handle_scan)),
    ("select", 2, HandlerKind::Local(connection::handle_select)),
    ("time", 1, HandlerKind::Local(introspection::handle_time)),
    ("unwatch", 1, HandlerKind::Local(transactions::handle_unwatch)),
    ("wait", 3, HandlerKind::Keyspace(keyspace::handle_wait)),
    ("watch", -2, HandlerKind::Control(transactions::handle_watch)),
];

/// Looks up `arguments[0]` in `SESSION_COMMANDS` and validates the arity. Returns the name and the handler.
pub(super) fn find_session_command(arguments: &[Bytes]) -> Result<(&'static str, HandlerKind), Reply> {
    let entry = SESSION_COMMANDS.iter().find(|(name, ..)| arguments[0].eq_ignore_ascii_case(name.as_bytes()));
    let Some(&(name, arity, handler_kind)) = entry else { return Err(build_unknown_command_error(arguments)) };

    check_arity(name, arity, arguments.len())?;
    Ok((name, handler_kind))
}

fn handle_command(context: &mut SessionContext<'_>, args: &[Bytes]) -> Result<Reply, Reply> {
    introspection::handle_command(context, args, &SESSION_COMMANDS.map(|(name, arity, _)| (name, arity)))
}
