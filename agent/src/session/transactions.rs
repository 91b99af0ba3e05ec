//! The session's side of `MULTI`, `EXEC` and `WATCH`. `EXEC` sends the queued commands to their partition as one call.

use std::collections::BTreeSet;

use bytes::Bytes;
use drystone_protocol::{TableKind, slot};
use drystone_replication::admission;

use super::request_plan::RequestPlan;
use super::state::{MultiState, QueuedRequest, SessionContext, SessionHandler, WatchState};
use drystone_commands::multi::{EXEC_COMMAND, QueuedCommand, QueuedTransaction, WATCH_COMMAND};
use drystone_commands::{CROSS_SLOT_ERROR, build_too_large_error};
use drystone_commands::{Reply, limits};
use drystone_partition::Call;

/// The estimated memory use of a queued argument or watched key, excluding its data.
const ARGUMENT_OVERHEAD_BYTES: usize = 2 * size_of::<Bytes>();
/// The limit on a session's watched keys. It leaves room for one key of the maximum size.
const MAX_WATCHED_BYTES: usize = (64 << 10) + limits::MAX_KEY_BYTES;

pub(super) fn build_not_allowed_error(command_name: &str) -> Reply {
    Reply::error(format!("ERR Command '{command_name}' not allowed inside a transaction"))
}

/// If a transaction is open, marks it as failed and returns the error that `command_name` is not allowed in it.
pub(super) fn check_outside_transaction(context: &mut SessionContext<'_>, command_name: &str) -> Result<(), Reply> {
    if context.session.multi_state.is_some() {
        context.session.fail_transaction();
        return Err(build_not_allowed_error(command_name));
    }
    Ok(())
}

pub(super) fn handle_multi(context: &mut SessionContext<'_>, _: &[Bytes]) -> Result<RequestPlan, Reply> {
    check_outside_transaction(context, "multi")?;
    context.session.multi_state = Some(MultiState::default());
    Ok(RequestPlan::Reply(Reply::OK))
}

pub(super) fn handle_discard(context: &mut SessionContext<'_>, _: &[Bytes]) -> Result<RequestPlan, Reply> {
    if context.session.multi_state.is_none() {
        return Err(Reply::error("ERR DISCARD without MULTI"));
    }

    context.session.multi_state = None;
    context.session.watch_state = None;
    Ok(RequestPlan::Reply(Reply::OK))
}

pub(super) fn handle_unwatch(context: &mut SessionContext<'_>, _: &[Bytes]) -> Result<Reply, Reply> {
    context.session.watch_state = None;
    Ok(Reply::OK)
}

pub(super) fn handle_watch(context: &mut SessionContext<'_>, keys: &[Bytes]) -> Result<RequestPlan, Reply> {
    check_outside_transaction(context, "watch")?;
    let target = context.get_target()?;

    let slot = match &context.session.watch_state {
        Some(watch_state) => watch_state.slot,
        None => slot::get_key_slot(&keys[0]),
    };
    if keys.iter().any(|key| slot::get_key_slot(key) != slot) {
        return Err(Reply::error(CROSS_SLOT_ERROR));
    }
    check_redirect(context, slot)?;

    let existing_keys = context.session.watch_state.iter().flat_map(|watch_state| &watch_state.keys);
    let watched_bytes: usize = existing_keys.chain(keys).map(|key| key.len() + ARGUMENT_OVERHEAD_BYTES).sum();
    if watched_bytes > MAX_WATCHED_BYTES {
        return Err(Reply::error(format!("ERR too many watched keys: the limit is {} KiB", MAX_WATCHED_BYTES >> 10)));
    }

    // The id has 63 bits because the partition parses it as an `i64`.
    let watch_state = context.session.watch_state.get_or_insert_with(|| WatchState {
        watcher_id: fastrand::u64(..) >> 1,
        slot,
        keys: BTreeSet::new(),
    });

    // Only new keys are sent. Registering a key again would hide a write since its first `WATCH`.
    let mut args: Vec<Bytes> = vec![watch_state.watcher_id.to_string().into()];
    for key in keys {
        if watch_state.keys.insert(Bytes::copy_from_slice(key)) {
            args.push(key.clone());
        }
    }
    if args.len() == 1 {
        return Ok(RequestPlan::Reply(Reply::OK));
    }
    Ok(RequestPlan::Execute(target.build_slot_call(slot, &context.services.commands, WATCH_COMMAND, args)))
}

/// Adds the data command with the registry index `command_index` to the open transaction.
pub(super) fn queue_data_command(
    context: &mut SessionContext<'_>,
    command_index: usize,
    arguments: &[Bytes],
) -> Result<RequestPlan, Reply> {
    let command = &context.services.commands.as_slice()[command_index];
    let slot = command.get_slot(arguments)?.ok_or(Reply::error(CROSS_SLOT_ERROR))?;
    let target = context.get_target()?;
    target.check_command(command)?;
    if command.is_write || !target.allows_any_replica() {
        check_redirect(context, slot)?;
    }

    let multi_state = context.session.multi_state.as_mut().expect("commands are queued only after MULTI");
    let first_slot = *multi_state.slot.get_or_insert(slot);
    multi_state.has_multiple_slots |= slot != first_slot;
    multi_state.has_writes |= command.is_write;
    multi_state.requires_master |= command.requires_master;
    queue_request(multi_state, None, arguments)
}

pub(super) fn queue_session_command(
    context: &mut SessionContext<'_>,
    handler: SessionHandler<Reply>,
    arguments: &[Bytes],
) -> Result<RequestPlan, Reply> {
    let multi_state = context.session.multi_state.as_mut().expect("commands are queued only after MULTI");
    queue_request(multi_state, Some(handler), arguments)
}

fn queue_request(
    multi_state: &mut MultiState,
    session_handler: Option<SessionHandler<Reply>>,
    arguments: &[Bytes],
) -> Result<RequestPlan, Reply> {
    multi_state.queued_bytes +=
        arguments.iter().map(|argument| argument.len() + ARGUMENT_OVERHEAD_BYTES).sum::<usize>();
    if multi_state.queued_bytes > limits::MAX_REQUEST_BYTES {
        let limit_mib = limits::MAX_REQUEST_BYTES >> 20;
        return Err(Reply::error(format!("ERR transaction too large: the limit is {limit_mib} MiB")));
    }

    // The arguments are copied, because each one would otherwise keep a whole input buffer allocated.
    let arguments = arguments.iter().map(|argument| Bytes::copy_from_slice(argument)).collect();
    multi_state.requests.push(QueuedRequest { session_handler, arguments });
    Ok(RequestPlan::Reply(Reply::status("QUEUED")))
}

pub(super) fn handle_exec(context: &mut SessionContext<'_>, _: &[Bytes]) -> Result<RequestPlan, Reply> {
    let multi_state = context.session.multi_state.take().ok_or(Reply::error("ERR EXEC without MULTI"))?;
    let watch_state = context.session.watch_state.take();
    if multi_state.has_failed {
        return Err(Reply::error("EXECABORT Transaction discarded because of previous errors."));
    }

    let watched_slot = watch_state.as_ref().map(|watch_state| watch_state.slot);
    let slot = multi_state.slot.or(watched_slot);
    if multi_state.has_multiple_slots || (watched_slot.is_some() && watched_slot != slot) {
        return Err(Reply::error(CROSS_SLOT_ERROR));
    }

    let commands = execute_session_commands(context, multi_state.requests)?;
    let Some(slot) = slot else {
        // There are no data commands and no watched keys, so no partition is involved.
        let replies = commands.into_iter().filter_map(|command| match command {
            QueuedCommand::Completed(reply) => Some(reply),
            QueuedCommand::Execute(_) => None,
        });
        return Ok(RequestPlan::Reply(replies.collect()));
    };

    let target = context.get_target()?;
    let transaction = match watch_state {
        Some(WatchState { watcher_id, keys, .. }) => {
            QueuedTransaction { watcher_id, watched_keys: Vec::from_iter(keys), commands }
        }
        None => QueuedTransaction { watcher_id: 0, watched_keys: Vec::new(), commands },
    };

    // Only the master tracks watched keys. A batch table is immutable, so it needs no tracking.
    let needs_watch_check = !transaction.watched_keys.is_empty() && target.kind != TableKind::Batch;
    let requires_master = multi_state.has_writes || multi_state.requires_master || needs_watch_check;

    let encoded_transaction = postcard::to_vec(&transaction).expect("a QueuedTransaction is always serializable");
    let call = Call {
        is_write: multi_state.has_writes,
        allows_follower_read: !requires_master && target.allows_any_replica(),
        ..target.build_slot_call(slot, &context.services.commands, EXEC_COMMAND, [encoded_transaction.into()])
    };
    context.record_write(&call);
    Ok(RequestPlan::Execute(call))
}

/// Executes the session commands among `requests`, and leaves the data commands for the partition to execute.
fn execute_session_commands(
    context: &mut SessionContext<'_>,
    requests: Vec<QueuedRequest>,
) -> Result<Vec<QueuedCommand>, Reply> {
    let mut commands = Vec::new();
    let mut reply_bytes = 0;
    for QueuedRequest { session_handler, arguments } in requests {
        if let Some(handler) = session_handler {
            let reply = handler(context, &arguments[1..]).unwrap_or_else(|error| error);
            reply_bytes += reply.estimate_size();
            if reply_bytes > limits::MAX_VALUE_BYTES {
                return Err(build_too_large_error());
            }
            commands.push(QueuedCommand::Completed(reply));
        } else {
            commands.push(QueuedCommand::Execute(arguments));
        }
    }
    Ok(commands)
}

/// Fails with `MOVED` if another host is the master of `slot`, except on the entry port. Cluster clients expect the
/// redirect when they queue a command, not only at `EXEC`.
fn check_redirect(context: &SessionContext<'_>, slot: u16) -> Result<(), Reply> {
    let partition = context.get_target()?.get_partition(slot);
    let leases = context.services.leases.lock();
    match admission::find_redirect_target(
        &context.services.cluster.get_local_host().id,
        partition,
        None,
        context.topology,
        &leases,
    ) {
        Some(master) if !context.session.is_entry_port => Err(Reply::moved(slot, master)),
        _ => Ok(()),
    }
}
