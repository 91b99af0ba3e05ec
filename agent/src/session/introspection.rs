//! Commands that describe the server: `INFO`, `TIME`, `CONFIG GET` and `COMMAND`.

use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use bytes::Bytes;

use super::arguments::{build_unknown_subcommand_error, to_keyword};
use super::state::{REDIS_VERSION, SessionContext};
use drystone_commands::{Command, Commands, Keys, Reply};

/// The parameters that `CONFIG GET` reports. Benchmark tools read these two before they start.
const CONFIG_PARAMETERS: [(&str, &str); 2] = [("appendonly", "yes"), ("save", "")];

/// The index of a command's first key, the index of its last key (-1 for the last argument), and the step.
type KeyPositions = [i64; 3];

const NO_KEY_POSITIONS: KeyPositions = [0, 0, 0];

pub(super) fn handle_info(context: &mut SessionContext<'_>, section_names: &[Bytes]) -> Result<Reply, Reply> {
    let services = context.services;
    let host = services.cluster.get_local_host();
    let master_count = context.topology.iter_routes().filter(|route| route.is_led_by(&host.id)).count();
    let replica_count = services.stores.count_stores();
    let restored_bytes = services.metrics.restored_bytes.load(Relaxed);

    let sections = [
        (
            "Server",
            vec![
                format!("redis_version:{REDIS_VERSION}"),
                "redis_mode:cluster".to_owned(),
                "server_name:drystone".to_owned(),
                format!("drystone_version:{}", env!("CARGO_PKG_VERSION")),
                format!("host_id:{}", host.id),
                format!("availability_zone:{}", host.zone),
                format!("process_id:{}", std::process::id()),
                format!("uptime_in_seconds:{}", services.started_at.elapsed().as_secs()),
            ],
        ),
        ("Clients", vec![format!("connected_clients:{}", services.metrics.client_count.load(Relaxed))]),
        ("Persistence", vec!["loading:0".to_owned(), format!("restored_bytes:{restored_bytes}")]),
        (
            "Replication",
            vec!["role:master".to_owned(), format!("masters:{master_count}"), format!("replicas:{replica_count}")],
        ),
        ("Cluster", vec!["cluster_enabled:1".to_owned()]),
    ];

    let is_requested = |name: &str| section_names.iter().any(|argument| argument.eq_ignore_ascii_case(name.as_bytes()));
    let includes_all = section_names.is_empty() || ["all", "default", "everything"].into_iter().any(is_requested);
    let formatted_sections: Vec<String> = sections
        .iter()
        .filter(|(name, _)| includes_all || is_requested(name))
        .map(|(name, lines)| format!("# {name}\r\n{}\r\n", lines.join("\r\n")))
        .collect();
    Ok(Reply::from_text(formatted_sections.join("\r\n")))
}

pub(super) fn handle_time(_: &mut SessionContext<'_>, _: &[Bytes]) -> Result<Reply, Reply> {
    let unix_time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let seconds = Reply::from_text(unix_time.as_secs().to_string());
    let microseconds = Reply::from_text(unix_time.subsec_micros().to_string());
    Ok(Reply::Array(vec![seconds, microseconds]))
}

pub(super) fn handle_config(_: &mut SessionContext<'_>, args: &[Bytes]) -> Result<Reply, Reply> {
    if to_keyword(&args[0]) != "GET" || args.len() < 2 {
        return Err(build_unknown_subcommand_error(&args[0]));
    }

    let patterns = &args[1..];
    let is_requested =
        |name: &str| patterns.iter().any(|pattern| pattern == "*" || pattern.eq_ignore_ascii_case(name.as_bytes()));
    let parameters = CONFIG_PARAMETERS.into_iter().filter(|(name, _)| is_requested(name));
    Ok(Reply::from_fields(parameters.map(|(name, value)| (name, Reply::from_text(value)))))
}

/// Cluster clients use `COMMAND` to learn which arguments of each command are keys.
/// `session_commands` has the name and arity of each command that is not a data command.
pub(super) fn handle_command(
    context: &mut SessionContext<'_>,
    args: &[Bytes],
    session_commands: &[(&'static str, i32)],
) -> Result<Reply, Reply> {
    let commands = &context.services.commands;
    let descriptions = describe_all_commands(commands, session_commands);
    let find_description = |requested_name: &Bytes| {
        let entry = descriptions.iter().find(|(name, _)| requested_name.eq_ignore_ascii_case(name.as_bytes()));
        entry.map_or(Reply::Null, |(_, description)| description.clone())
    };

    let subcommand = args.first().map(|argument| to_keyword(argument));
    let operands = args.get(1..).unwrap_or_default();
    match (subcommand.as_deref(), operands) {
        (None | Some("INFO"), []) => Ok(descriptions.into_iter().map(|(_, description)| description).collect()),
        (Some("INFO"), names) => Ok(names.iter().map(find_description).collect()),
        (Some("GETKEYS"), request @ [name, ..]) => {
            let command_index =
                commands.find_index(name).ok_or(Reply::error("ERR The command has no key arguments"))?;
            let command = &commands.as_slice()[command_index];
            // This validates the arity, on which `get_keys` relies.
            command.get_slot(request)?;
            Ok(command.get_keys(request).cloned().map(Reply::Bulk).collect())
        }
        (Some("COUNT"), []) => Ok(Reply::from(descriptions.len())),
        (Some("LIST"), []) => Ok(descriptions.iter().map(|(name, _)| Reply::from_text(*name)).collect()),
        _ => Err(build_unknown_subcommand_error(&args[0])),
    }
}

/// Returns the name and `COMMAND INFO` entry of each public data command and each session command.
fn describe_all_commands(commands: &Commands, session_commands: &[(&'static str, i32)]) -> Vec<(&'static str, Reply)> {
    let mut descriptions = Vec::new();
    for command in commands.as_slice().iter().filter(|command| !command.is_internal) {
        descriptions.push((command.name, describe_data_command(command)));
    }
    for &(name, arity) in session_commands {
        let key_positions = if name == "watch" { [1, -1, 1] } else { NO_KEY_POSITIONS };
        descriptions.push((name, build_description(name, arity, &["stale"], key_positions)));
    }
    descriptions
}

fn describe_data_command(command: &Command) -> Reply {
    let key_positions = match command.keys {
        Keys::First => [1, 1, 1],
        Keys::All => [1, -1, 1],
        Keys::Pairs => [1, -1, 2],
        Keys::FirstTwo => [1, 2, 1],
        Keys::CountedPairs | Keys::Slot => NO_KEY_POSITIONS,
    };

    let mut flags = vec![if command.is_write { "write" } else { "readonly" }];
    if command.keys == Keys::CountedPairs {
        flags.push("movablekeys");
    }
    build_description(command.name, command.arity, &flags, key_positions)
}

fn build_description(name: &'static str, arity: i32, flags: &[&'static str], key_positions: KeyPositions) -> Reply {
    let flags: Reply = flags.iter().copied().map(Reply::status).collect();
    let mut elements = vec![Reply::from_text(name), Reply::Integer(arity.into()), flags];
    elements.extend(key_positions.map(Reply::Integer));
    // The ACL categories, tips, key specifications and subcommands are empty.
    elements.extend(std::iter::repeat_n(Reply::Array(Vec::new()), 4));
    Reply::Array(elements)
}
