//! The internal commands that implement `WATCH`, `EXEC` and `WAIT` on a partition.

use bytes::Bytes;
use drystone_protocol::Epoch;
use serde::{Deserialize, Serialize};

use super::error::AbortReason;
use super::{Abort, CacheMiss, Command, Keys, Transaction, parse_integer};
use crate::Reply;
use crate::resp::truncate_for_error;

/// Arguments: `slot watcher_id key...`
pub const WATCH_COMMAND: &str = "drystone.watch";
/// Arguments: `slot transaction`, where `transaction` is a postcard-encoded [`QueuedTransaction`].
pub const EXEC_COMMAND: &str = "drystone.exec";
/// Arguments: `slot epoch [index]`. Replies with the result of [`super::Snapshot::count_followers`].
pub const FOLLOWERS_COMMAND: &str = "drystone.followers";

/// The commands between `MULTI` and `EXEC`. Postcard encodes fields and variants by position, so their order is part
/// of the wire format.
#[derive(Serialize, Deserialize)]
pub struct QueuedTransaction {
    pub watcher_id: u64,
    pub watched_keys: Vec<Bytes>,
    pub commands: Vec<QueuedCommand>,
}

#[derive(Serialize, Deserialize)]
pub enum QueuedCommand {
    /// The name and arguments of a data command. The session has validated its arity and slot.
    Execute(Vec<Bytes>),
    /// The reply to a session command, such as `PING`, which the session has already executed.
    Completed(Reply),
}

pub(crate) fn build_commands() -> Vec<Command> {
    vec![
        Command::new(WATCH_COMMAND, -4, Keys::Slot, handle_watch).internal(),
        Command::new(EXEC_COMMAND, 3, Keys::Slot, handle_exec).internal(),
        Command::new(FOLLOWERS_COMMAND, -3, Keys::Slot, handle_followers).internal(),
    ]
}

fn handle_watch(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let keys = &args[2..];
    let storage_keys = prefetch_keys(txn, keys)?;
    let watcher_id = parse_integer(&args[1])? as u64;

    for (key, storage_key) in keys.iter().zip(storage_keys) {
        let key_exists = txn.exists(key)?;
        txn.snapshot.watch_key(&storage_key, watcher_id, key_exists);
    }
    Ok(Reply::OK)
}

fn handle_exec(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let QueuedTransaction { watcher_id, watched_keys, commands } = postcard::from_bytes(&args[1])
        .map_err(|_| Abort::error("ERR cannot decode the transaction: check that all hosts run the same release"))?;

    let storage_keys = prefetch_keys(txn, &watched_keys)?;
    for (key, storage_key) in watched_keys.iter().zip(storage_keys) {
        let key_exists = txn.exists(key)?;
        if !txn.snapshot.is_unchanged(&storage_key, watcher_id, key_exists) {
            return Ok(Reply::NullArray);
        }
    }

    let mut cache_misses = CacheMiss::default();
    let result: Result<Reply, Abort> =
        commands.into_iter().map(|command| execute_queued_command(txn, command, &mut cache_misses)).collect();

    // Cache misses take precedence over an error, which may have been caused by the missing data.
    if !cache_misses.keys.is_empty() || !cache_misses.scans.is_empty() {
        return Err(Abort::cache_miss(cache_misses.keys, cache_misses.scans));
    }
    result
}

/// Returns the command's element of the `EXEC` reply. A cache miss is added to `cache_misses` instead of aborting.
fn execute_queued_command(
    txn: &mut Transaction<'_>,
    queued_command: QueuedCommand,
    cache_misses: &mut CacheMiss,
) -> Result<Reply, Abort> {
    let arguments = match queued_command {
        QueuedCommand::Execute(arguments) => arguments,
        QueuedCommand::Completed(reply) => return Ok(reply),
    };

    let registry = txn.commands;
    let Some(command_index) = registry.find_index(&arguments[0]) else {
        return Err(Abort::error(format!(
            "ERR unknown command '{}' on the executing host: run the same program on every host",
            truncate_for_error(&arguments[0])
        )));
    };
    let command = &registry.as_slice()[command_index];

    match txn.run_with_savepoint(|txn| (command.handler)(txn, &arguments[1..])) {
        Err(Abort(AbortReason::Error(message))) => Ok(Reply::Error(message)),
        // This execution will be discarded. It continues only to collect the cache misses of the remaining commands.
        Err(Abort(AbortReason::CacheMiss(cache_miss))) => {
            cache_misses.keys.extend(cache_miss.keys);
            cache_misses.scans.extend(cache_miss.scans);
            Ok(Reply::Null)
        }
        result => result,
    }
}

/// Reads all of `keys` at once, so that they cause at most one cache miss. Returns their storage keys.
fn prefetch_keys(txn: &mut Transaction<'_>, keys: &[Bytes]) -> Result<Vec<Vec<u8>>, Abort> {
    let storage_keys: Vec<Vec<u8>> = keys.iter().map(|key| txn.build_storage_key(key)).collect::<Result<_, _>>()?;
    txn.read_records(&storage_keys, false)?;
    Ok(storage_keys)
}

fn handle_followers(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let requested_index = match args.get(2) {
        Some(argument) => Some(parse_integer(argument)? as u64),
        None => None,
    };
    let epoch = Epoch(parse_integer(&args[1])? as u64);

    let Some((index, follower_count)) = txn.snapshot.count_followers(epoch, requested_index) else {
        return Ok(Reply::Null);
    };
    Ok(Reply::Array(vec![Reply::Integer(index as i64), Reply::from(follower_count)]))
}
