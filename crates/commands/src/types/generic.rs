//! Commands on keys of any type: existence, deletion, renaming, copying and expiry.

use bytes::Bytes;
use drystone_encoding::record::{Body, Item};

use super::expiry::ExpiryFormat;
use super::hash::Hash;
use crate::Reply;
use crate::arguments::parse_integer_in_range;
use crate::resp::truncate_for_error;
use crate::{Abort, Command, Keys, MergeStrategy, Transaction};

pub(crate) fn build_commands() -> Vec<Command> {
    let mut commands = vec![
        Command::new("del", -2, Keys::All, handle_del).with_merge_strategy(MergeStrategy::Sum),
        Command::new("unlink", -2, Keys::All, handle_del).with_merge_strategy(MergeStrategy::Sum),
        Command::new("exists", -2, Keys::All, handle_exists).read_only().with_merge_strategy(MergeStrategy::Sum),
        Command::new("touch", -2, Keys::All, handle_exists).read_only().with_merge_strategy(MergeStrategy::Sum),
        Command::new("type", 2, Keys::First, handle_type).read_only(),
        Command::new("rename", 3, Keys::FirstTwo, handle_rename),
        Command::new("renamenx", 3, Keys::FirstTwo, handle_renamenx),
        Command::new("copy", -3, Keys::FirstTwo, handle_copy),
        Command::new("persist", 2, Keys::First, handle_persist),
    ];

    let expiry_commands = [
        (ExpiryFormat::SECONDS, "expire", "ttl"),
        (ExpiryFormat::MILLIS, "pexpire", "pttl"),
        (ExpiryFormat::UNIX_SECONDS, "expireat", "expiretime"),
        (ExpiryFormat::UNIX_MILLIS, "pexpireat", "pexpiretime"),
    ];
    for (format, setter_name, getter_name) in expiry_commands {
        let setter =
            Command::new(setter_name, -3, Keys::First, move |txn, args| handle_expire(txn, args, setter_name, format));
        let getter = Command::new(getter_name, 2, Keys::First, move |txn, args| handle_ttl(txn, args, format));
        commands.push(setter);
        commands.push(getter.read_only());
    }
    commands
}

fn handle_del(txn: &mut Transaction<'_>, keys: &[Bytes]) -> Result<Reply, Abort> {
    let mut deleted_count = 0;
    for key in keys {
        if txn.exists(key)? {
            txn.delete(key)?;
            deleted_count += 1;
        }
    }
    Ok(Reply::Integer(deleted_count))
}

fn handle_exists(txn: &mut Transaction<'_>, keys: &[Bytes]) -> Result<Reply, Abort> {
    let mut existing_count = 0;
    for key in keys {
        if txn.exists(key)? {
            existing_count += 1;
        }
    }
    Ok(Reply::Integer(existing_count))
}

fn handle_type(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let item = txn.get_item(&args[0])?;
    Ok(Reply::status(item.as_ref().map_or("none", get_type_name)))
}

pub(crate) fn get_type_name(item: &Item) -> &'static str {
    match item.body {
        Body::String(_) => "string",
        Body::Hash { .. } => "hash",
    }
}

fn handle_rename(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    rename_key(txn, &args[0], &args[1], true)?;
    Ok(Reply::OK)
}

fn handle_renamenx(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    rename_key(txn, &args[0], &args[1], false).map(Reply::from)
}

/// Returns whether the key was renamed. An existing `destination` is overwritten only with `should_replace`.
fn rename_key(
    txn: &mut Transaction<'_>,
    source: &[u8],
    destination: &[u8],
    should_replace: bool,
) -> Result<bool, Abort> {
    if !txn.exists(source)? {
        return Err(Abort::error("ERR no such key"));
    }

    let was_copied = source != destination && copy_key(txn, source, destination, should_replace)?;
    if was_copied {
        txn.delete(source)?;
    }
    Ok(was_copied)
}

fn handle_copy(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let mut should_replace = false;
    let mut option_args = args[2..].iter();
    while let Some(option) = option_args.next() {
        match &option.to_ascii_uppercase()[..] {
            b"REPLACE" => should_replace = true,
            b"DB" => {
                let operand = option_args.next().ok_or_else(Abort::syntax_error)?;
                let database_index = parse_integer_in_range(operand, i32::MIN.into(), i32::MAX.into())?;
                if database_index != 0 {
                    return Err(Abort::error("ERR DB index is out of range"));
                }
            }
            _ => return Err(Abort::syntax_error()),
        }
    }

    if args[0] == args[1] {
        return Err(Abort::error("ERR source and destination objects are the same"));
    }
    copy_key(txn, &args[0], &args[1], should_replace).map(Reply::from)
}

/// Returns whether the key was copied. An existing `destination` is overwritten only with `should_replace`.
fn copy_key(txn: &mut Transaction<'_>, source: &[u8], destination: &[u8], should_replace: bool) -> Result<bool, Abort> {
    let Some(item) = txn.get_item(source)? else { return Ok(false) };
    if !should_replace && txn.exists(destination)? {
        return Ok(false);
    }

    match item.body {
        Body::String(_) => txn.put_item(destination, &item)?,
        Body::Hash { .. } => {
            let entries = Hash::open(txn, source)?.get_all_entries(txn)?;
            let updates: Vec<_> = entries.into_iter().map(|(field, value)| (field, Some(value))).collect();

            let mut destination_hash = Hash::create(txn, destination)?;
            destination_hash.expires_at = item.expires_at;
            destination_hash.update_fields(txn, &updates)?;
        }
    }
    Ok(true)
}

/// The options of `EXPIRE` and its variants. A key without an expiry time compares as if it expired last.
#[derive(Default)]
struct ExpireConditions {
    /// `NX`
    if_unset: bool,
    /// `XX`
    if_set: bool,
    /// `GT`
    if_later: bool,
    /// `LT`
    if_earlier: bool,
}

impl ExpireConditions {
    fn parse(args: &[Bytes]) -> Result<Self, Abort> {
        let mut conditions = Self::default();
        for option in args {
            match &option[..] {
                name if name.eq_ignore_ascii_case(b"NX") => conditions.if_unset = true,
                name if name.eq_ignore_ascii_case(b"XX") => conditions.if_set = true,
                name if name.eq_ignore_ascii_case(b"GT") => conditions.if_later = true,
                name if name.eq_ignore_ascii_case(b"LT") => conditions.if_earlier = true,
                name => return Err(Abort::error(format!("ERR Unsupported option {}", truncate_for_error(name)))),
            }
        }

        if conditions.if_unset && (conditions.if_set || conditions.if_later || conditions.if_earlier) {
            return Err(Abort::error("ERR NX and XX, GT or LT options at the same time are not compatible"));
        }
        if conditions.if_later && conditions.if_earlier {
            return Err(Abort::error("ERR GT and LT options at the same time are not compatible"));
        }
        Ok(conditions)
    }

    fn allows_update(&self, old_expiry: Option<u64>, new_expiry: u64) -> bool {
        match old_expiry {
            Some(old_expiry) => {
                !self.if_unset
                    && (!self.if_later || new_expiry > old_expiry)
                    && (!self.if_earlier || new_expiry < old_expiry)
            }
            None => !self.if_set && !self.if_later,
        }
    }
}

fn handle_expire(
    txn: &mut Transaction<'_>,
    args: &[Bytes],
    command_name: &str,
    format: ExpiryFormat,
) -> Result<Reply, Abort> {
    let key = &args[0];
    let conditions = ExpireConditions::parse(&args[2..])?;
    let expires_at = format.parse_expiry_time(command_name, &args[1], i64::MIN, txn.now())?;

    let Some(item) = txn.get_item(key)? else { return Ok(Reply::from(false)) };
    let should_update = conditions.allows_update(item.expires_at, expires_at);
    if should_update {
        txn.put_item(key, &Item { expires_at: Some(expires_at), ..item })?;
    }
    Ok(Reply::from(should_update))
}

/// Replies -2 if the key does not exist, and -1 if it has no expiry time.
fn handle_ttl(txn: &mut Transaction<'_>, args: &[Bytes], format: ExpiryFormat) -> Result<Reply, Abort> {
    let Some(item) = txn.get_item(&args[0])? else { return Ok(Reply::Integer(-2)) };
    let Some(expires_at) = item.expires_at else { return Ok(Reply::Integer(-1)) };
    Ok(Reply::Integer(format.convert_expiry_time(expires_at, txn.now())))
}

fn handle_persist(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let key = &args[0];
    let Some(item) = txn.get_item(key)? else { return Ok(Reply::from(false)) };

    let has_expiry = item.expires_at.is_some();
    if has_expiry {
        txn.put_item(key, &Item { expires_at: None, ..item })?;
    }
    Ok(Reply::from(has_expiry))
}
