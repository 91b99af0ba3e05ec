//! Commands that configure a connection: authentication, protocol version, client name and follower reads.

use bytes::Bytes;
use drystone_protocol::DEFAULT_TABLE;

use super::arguments::{build_unknown_subcommand_error, to_keyword};
use super::request_plan::RequestPlan;
use super::state::{REDIS_VERSION, Session, SessionContext};
use super::transactions::check_outside_transaction;
use drystone_commands::Reply;
use drystone_commands::build_wrong_arity_error;
use drystone_commands::resp::{Protocol, parse_integer, truncate_for_error};

/// Bounds the memory that a session uses for its password. A cluster without keys accepts a password of any length.
const MAX_STORED_PASSWORD_BYTES: usize = 128;

pub(super) fn handle_ping(_: &mut SessionContext<'_>, args: &[Bytes]) -> Result<Reply, Reply> {
    match args {
        [] => Ok(Reply::status("PONG")),
        [message] => Ok(Reply::Bulk(message.clone())),
        _ => Err(build_wrong_arity_error("ping")),
    }
}

pub(super) fn handle_quit(context: &mut SessionContext<'_>, _: &[Bytes]) -> Result<RequestPlan, Reply> {
    context.session.should_close = true;
    Ok(RequestPlan::Reply(Reply::OK))
}

pub(super) fn handle_reset(context: &mut SessionContext<'_>, _: &[Bytes]) -> Result<RequestPlan, Reply> {
    *context.session = Session::new(context.session.id, context.session.is_entry_port, context.services);
    Ok(RequestPlan::Reply(Reply::status("RESET")))
}

pub(super) fn handle_readonly(context: &mut SessionContext<'_>, _: &[Bytes]) -> Result<Reply, Reply> {
    context.session.allows_follower_reads = true;
    Ok(Reply::OK)
}

pub(super) fn handle_readwrite(context: &mut SessionContext<'_>, _: &[Bytes]) -> Result<Reply, Reply> {
    context.session.allows_follower_reads = false;
    Ok(Reply::OK)
}

pub(super) fn handle_select(_: &mut SessionContext<'_>, args: &[Bytes]) -> Result<Reply, Reply> {
    match parse_integer(&args[0]) {
        Some(0) => Ok(Reply::OK),
        Some(_) => Err(Reply::error("ERR DB index is out of range")),
        None => Err(Reply::error("ERR value is not an integer or out of range")),
    }
}

/// `AUTH [user] password`. The user name selects the table.
pub(super) fn handle_auth(context: &mut SessionContext<'_>, args: &[Bytes]) -> Result<RequestPlan, Reply> {
    check_outside_transaction(context, "auth")?;
    match args {
        [password] => authenticate_session(context, DEFAULT_TABLE.as_bytes(), password)?,
        [user, password] => authenticate_session(context, user, password)?,
        _ => return Err(Reply::error("ERR syntax error")),
    }
    Ok(RequestPlan::Reply(Reply::OK))
}

/// Validates `password` for the table called `user`, and switches the session to that table.
fn authenticate_session(context: &mut SessionContext<'_>, user: &[u8], password: &[u8]) -> Result<(), Reply> {
    let table_name = truncate_for_error(user);
    // The generation is read first, so that a concurrent key rotation causes another validation on the next request.
    let key_generation = context.services.guard.get_key_generation();
    if !context.services.guard.is_password_valid(table_name.as_bytes(), password) {
        return Err(Reply::error("WRONGPASS invalid username-password pair or user is disabled."));
    }

    // A host that has just started may not have received the list of tables yet.
    let has_table_list = !context.topology.tables.is_empty();
    if has_table_list && context.topology.get_table_by_name(&table_name).is_none() {
        return Err(Reply::error(format!("WRONGPASS there is no table named {table_name}")));
    }

    let session = &mut *context.session;
    session.is_authenticated = true;
    session.password = password[..password.len().min(MAX_STORED_PASSWORD_BYTES)].to_vec();
    session.key_generation = key_generation;
    if session.table_name != table_name {
        session.table_name = table_name.into_owned();
        session.watch_state = None;
        session.written_partitions = Default::default();
    }
    Ok(())
}

/// `HELLO [version [AUTH user password] [SETNAME name]]`
pub(super) fn handle_hello(context: &mut SessionContext<'_>, args: &[Bytes]) -> Result<RequestPlan, Reply> {
    check_outside_transaction(context, "hello")?;
    let protocol = match args.first() {
        Some(version) => parse_protocol_version(version)?,
        None => context.session.protocol,
    };

    let mut option_args = args.get(1..).unwrap_or_default();
    while let Some((option, operands)) = option_args.split_first() {
        match (&*to_keyword(option), operands) {
            ("AUTH", [user, password, rest @ ..]) => {
                authenticate_session(context, user, password)?;
                option_args = rest;
            }
            ("SETNAME", [name, rest @ ..]) => {
                set_client_name(context, name)?;
                option_args = rest;
            }
            _ => {
                let option = truncate_for_error(option);
                return Err(Reply::error(format!("ERR Syntax error in HELLO option '{option}'")));
            }
        }
    }
    if !context.session.is_authenticated {
        return Err(Reply::error("NOAUTH HELLO must come after AUTH, or be given AUTH TABLE PASSWORD"));
    }

    context.session.protocol = protocol;
    Ok(RequestPlan::Reply(Reply::from_fields([
        ("server", Reply::from_text("redis")),
        ("version", Reply::from_text(REDIS_VERSION)),
        ("proto", Reply::Integer(protocol as i64)),
        ("id", Reply::Integer(context.session.id as i64)),
        ("mode", Reply::from_text("cluster")),
        ("role", Reply::from_text("master")),
        ("modules", Reply::Array(Vec::new())),
        ("availability_zone", Reply::from_text(&context.services.cluster.get_local_host().zone)),
    ])))
}

fn parse_protocol_version(version: &[u8]) -> Result<Protocol, Reply> {
    match parse_integer(version) {
        Some(2) => Ok(Protocol::Resp2),
        Some(3) => Ok(Protocol::Resp3),
        Some(_) => Err(Reply::error("NOPROTO unsupported protocol version")),
        None => Err(Reply::error("ERR Protocol version is not an integer or out of range")),
    }
}

pub(super) fn handle_client(context: &mut SessionContext<'_>, args: &[Bytes]) -> Result<Reply, Reply> {
    match (&*to_keyword(&args[0]), &args[1..]) {
        ("ID", []) => Ok(Reply::Integer(context.session.id as i64)),
        ("GETNAME", []) => Ok(Reply::from(context.session.client_name.clone())),
        ("SETNAME", [name]) => {
            set_client_name(context, name)?;
            Ok(Reply::OK)
        }
        // These are accepted for compatibility with client libraries, and have no effect.
        ("SETINFO", [_, _]) | ("CAPA", [_, ..]) | ("NO-EVICT" | "NO-TOUCH", [_]) => Ok(Reply::OK),
        ("INFO", []) => {
            let Session { id, table_name, client_name, protocol, .. } = &*context.session;
            let name = truncate_for_error(client_name.as_deref().unwrap_or_default());
            Ok(Reply::from_text(format!("id={id} name={name} db=0 user={table_name} resp={}\n", *protocol as u8)))
        }
        _ => Err(build_unknown_subcommand_error(&args[0])),
    }
}

/// An empty `name` removes the client name.
fn set_client_name(context: &mut SessionContext<'_>, name: &[u8]) -> Result<(), Reply> {
    if !name.iter().all(u8::is_ascii_graphic) {
        return Err(Reply::error("ERR Client names cannot contain spaces, newlines or special characters."));
    }
    context.session.client_name = (!name.is_empty()).then(|| Bytes::copy_from_slice(name));
    Ok(())
}
