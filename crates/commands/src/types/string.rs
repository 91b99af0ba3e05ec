//! Commands that read and write strings.

use bytes::Bytes;
use drystone_encoding::record::Body;

use super::expiry::ExpiryFormat;
use super::lcs::handle_lcs;
use crate::arguments::check_pairs;
use crate::transaction::check_value_size;
use crate::{Abort, Command, Keys, MergeStrategy, Transaction, parse_integer};
use crate::{Reply, resp};
use drystone_encoding::record::Value;

pub(crate) fn build_commands() -> Vec<Command> {
    vec![
        Command::new("get", 2, Keys::First, handle_get).read_only(),
        Command::new("mget", -2, Keys::All, handle_mget).read_only().with_merge_strategy(MergeStrategy::ByKey),
        Command::new("strlen", 2, Keys::First, handle_strlen).read_only(),
        Command::new("getrange", 4, Keys::First, handle_getrange).read_only(),
        Command::new("substr", 4, Keys::First, handle_getrange).read_only(),
        Command::new("lcs", -3, Keys::FirstTwo, handle_lcs).read_only(),
        Command::new("set", -3, Keys::First, handle_set),
        Command::new("setnx", 3, Keys::First, put_pairs_if_absent),
        Command::new("setex", 4, Keys::First, |txn, args| handle_setex(txn, args, "setex", ExpiryFormat::SECONDS)),
        Command::new("psetex", 4, Keys::First, |txn, args| handle_setex(txn, args, "psetex", ExpiryFormat::MILLIS)),
        Command::new("mset", -3, Keys::Pairs, handle_mset).with_merge_strategy(MergeStrategy::AllOk),
        Command::new("msetnx", -3, Keys::Pairs, handle_msetnx),
        Command::new("msetex", -4, Keys::CountedPairs, handle_msetex),
        Command::new("getset", 3, Keys::First, handle_getset),
        Command::new("getdel", 2, Keys::First, handle_getdel),
        Command::new("delifeq", 3, Keys::First, handle_delifeq),
        Command::new("getex", -2, Keys::First, handle_getex),
        Command::new("append", 3, Keys::First, handle_append),
        Command::new("setrange", 4, Keys::First, handle_setrange),
    ]
}

/// The options of `SET`, `GETEX` and `MSETEX`.
#[derive(Default)]
struct SetOptions<'a> {
    /// `Some(true)` for `XX`, and `Some(false)` for `NX`.
    must_exist: Option<bool>,
    /// The operand of `IFEQ`.
    expected_value: Option<&'a [u8]>,
    /// `GET`
    returns_old_value: bool,
    /// `KEEPTTL` for `SET` and `MSETEX`, or `PERSIST` for `GETEX`. Both exclude `expiry`.
    has_ttl_flag: bool,
    /// `EX`, `PX`, `EXAT` or `PXAT`, with its unparsed operand.
    expiry: Option<(ExpiryFormat, &'a [u8])>,
}

impl<'a> SetOptions<'a> {
    /// `allowed_options` lists the options that the command accepts in addition to `EX`, `PX`, `EXAT` and `PXAT`.
    fn parse(args: &'a [Bytes], allowed_options: &[&str]) -> Result<Self, Abort> {
        let mut options = Self::default();
        let mut args = args.iter();
        while let Some(option) = args.next() {
            let mut take_operand = || args.next().map(|operand| &**operand).ok_or_else(Abort::syntax_error);
            let option_name = allowed_options.iter().find(|name| option.eq_ignore_ascii_case(name.as_bytes())).copied();
            let has_ifeq = options.expected_value.is_some();

            // An option that conflicts with an earlier one reaches the last arm, which rejects it.
            match option_name {
                Some("NX") if !has_ifeq && options.must_exist != Some(true) => options.must_exist = Some(false),
                Some("XX") if !has_ifeq && options.must_exist != Some(false) => options.must_exist = Some(true),
                Some("IFEQ") if !has_ifeq && options.must_exist.is_none() => {
                    options.expected_value = Some(take_operand()?);
                }
                Some("GET") => options.returns_old_value = true,
                Some("KEEPTTL" | "PERSIST") if options.expiry.is_none() => options.has_ttl_flag = true,
                _ => {
                    let format = ExpiryFormat::from_option(option).ok_or_else(Abort::syntax_error)?;
                    let has_other_format = options.expiry.is_some_and(|(old_format, _)| old_format != format);
                    if options.has_ttl_flag || has_other_format {
                        return Err(Abort::syntax_error());
                    }
                    options.expiry = Some((format, take_operand()?));
                }
            }
        }
        Ok(options)
    }

    /// Returns the requested expiry time in Unix milliseconds, if there is one.
    fn parse_expiry_time(&self, command_name: &str, now_millis: u64) -> Result<Option<u64>, Abort> {
        self.expiry.map(|(format, operand)| format.parse_expiry_time(command_name, operand, 1, now_millis)).transpose()
    }

    /// Reads the old value only with `KEEPTTL`, so that a plain `SET` never waits for a disk read.
    fn put_string(
        &self,
        txn: &mut Transaction<'_>,
        key: &[u8],
        data: &Bytes,
        expires_at: Option<u64>,
    ) -> Result<(), Abort> {
        let old_expiry = if self.has_ttl_flag { txn.get_item(key)?.and_then(|item| item.expires_at) } else { None };
        txn.put(key, &Value { data: data.clone(), expires_at: expires_at.or(old_expiry) })
    }
}

fn handle_get(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    get_string(txn, &args[0]).map(Reply::from)
}

/// Unlike `GET`, replies null instead of `WRONGTYPE` for a key of another type.
fn handle_mget(txn: &mut Transaction<'_>, keys: &[Bytes]) -> Result<Reply, Abort> {
    let mut replies = Vec::with_capacity(keys.len());
    for key in keys {
        let reply = match txn.get_item(key)?.map(|item| item.body) {
            Some(Body::String(data)) => Reply::Bulk(data),
            _ => Reply::Null,
        };
        replies.push(reply);
    }
    Ok(Reply::Array(replies))
}

fn handle_strlen(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let data = get_string(txn, &args[0])?.unwrap_or_default();
    Ok(Reply::from(data.len()))
}

fn handle_getrange(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let start_offset = parse_integer(&args[1])?;
    let end_offset = parse_integer(&args[2])?;
    let data = get_string(txn, &args[0])?.unwrap_or_default();

    // Both offsets are inclusive, and a negative offset counts from the end of the string.
    let to_index = |offset: i64| if offset < 0 { (offset + data.len() as i64).max(0) } else { offset } as usize;
    let start_index = to_index(start_offset);
    let end_index = to_index(end_offset).saturating_add(1).min(data.len());

    let is_empty_range = start_index >= end_index || (start_offset < 0 && end_offset < start_offset);
    Ok(Reply::Bulk(if is_empty_range { Bytes::new() } else { data.slice(start_index..end_index) }))
}

fn handle_set(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let key = &args[0];
    let options = SetOptions::parse(&args[2..], &["NX", "XX", "IFEQ", "GET", "KEEPTTL"])?;
    let expires_at = options.parse_expiry_time("set", txn.now())?;

    let needs_old_value = options.returns_old_value || options.expected_value.is_some();
    let old_value = if needs_old_value { get_string(txn, key)? } else { None };
    let should_write = match options.must_exist {
        Some(must_exist) => txn.exists(key)? == must_exist,
        None => options.expected_value.is_none_or(|expected_value| old_value.as_deref() == Some(expected_value)),
    };
    if should_write {
        options.put_string(txn, key, &args[1], expires_at)?;
    }

    if options.returns_old_value {
        Ok(Reply::from(old_value))
    } else if should_write {
        Ok(Reply::OK)
    } else {
        Ok(Reply::Null)
    }
}

fn handle_setex(
    txn: &mut Transaction<'_>,
    args: &[Bytes],
    command_name: &str,
    format: ExpiryFormat,
) -> Result<Reply, Abort> {
    let expires_at = format.parse_expiry_time(command_name, &args[1], 1, txn.now())?;
    txn.put(&args[0], &Value { data: args[2].clone(), expires_at: Some(expires_at) })?;
    Ok(Reply::OK)
}

fn handle_mset(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    check_pairs("mset", args)?;
    put_pairs(txn, args)?;
    Ok(Reply::OK)
}

fn handle_msetnx(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    check_pairs("msetnx", args)?;
    put_pairs_if_absent(txn, args)
}

fn handle_msetex(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let pair_count = resp::parse_integer(&args[0])
        .filter(|count| (1..=i64::from(i32::MAX)).contains(count))
        .ok_or_else(|| Abort::error("ERR invalid numkeys value or out of range"))?;
    let (pairs, option_args) = args[1..].split_at_checked(2 * pair_count as usize).ok_or_else(Abort::syntax_error)?;
    let options = SetOptions::parse(option_args, &["NX", "XX", "KEEPTTL"])?;
    let expires_at = options.parse_expiry_time("msetex", txn.now())?;

    let should_write = match options.must_exist {
        Some(must_exist) => is_existence_condition_met(txn, pairs, must_exist)?,
        None => true,
    };
    if should_write {
        for pair in pairs.chunks(2) {
            options.put_string(txn, &pair[0], &pair[1], expires_at)?;
        }
    }
    Ok(Reply::from(should_write))
}

fn handle_getset(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let old_value = get_string(txn, &args[0])?;
    put_pairs(txn, args)?;
    Ok(Reply::from(old_value))
}

fn handle_getdel(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let key = &args[0];
    let old_value = get_string(txn, key)?;
    if old_value.is_some() {
        txn.delete(key)?;
    }
    Ok(Reply::from(old_value))
}

fn handle_delifeq(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let key = &args[0];
    let is_equal = get_string(txn, key)?.is_some_and(|data| data == args[1]);
    if is_equal {
        txn.delete(key)?;
    }
    Ok(Reply::from(is_equal))
}

fn handle_getex(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let key = &args[0];
    let options = SetOptions::parse(&args[1..], &["PERSIST"])?;
    let expires_at = options.parse_expiry_time("getex", txn.now())?;

    let Some(value) = txn.get(key)? else { return Ok(Reply::Null) };
    let should_remove_expiry = options.has_ttl_flag && value.expires_at.is_some();
    if expires_at.is_some() || should_remove_expiry {
        txn.put(key, &Value { data: value.data.clone(), expires_at })?;
    }
    Ok(Reply::Bulk(value.data))
}

fn handle_append(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let key = &args[0];
    let old_value = txn.get(key)?.unwrap_or_else(|| Bytes::new().into());
    let new_value = Value { data: [&*old_value.data, &*args[1]].concat().into(), ..old_value };

    txn.put(key, &new_value)?;
    Ok(Reply::from(new_value.data.len()))
}

fn handle_setrange(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let key = &args[0];
    let offset = usize::try_from(parse_integer(&args[1])?).map_err(|_| Abort::error("ERR offset is out of range"))?;
    let replacement = &args[2];

    let old_value = txn.get(key)?.unwrap_or_else(|| Bytes::new().into());
    if replacement.is_empty() {
        return Ok(Reply::from(old_value.data.len()));
    }

    let end_offset = offset + replacement.len();
    check_value_size(end_offset)?;
    let new_length = old_value.data.len().max(end_offset);
    let mut data = old_value.data.to_vec();
    data.resize(new_length, 0);
    data[offset..end_offset].copy_from_slice(replacement);

    txn.put(key, &Value { data: data.into(), ..old_value })?;
    Ok(Reply::from(new_length))
}

fn get_string(txn: &mut Transaction<'_>, key: &[u8]) -> Result<Option<Bytes>, Abort> {
    Ok(txn.get(key)?.map(|value| value.data))
}

/// Writes `pairs`, which alternates keys and values, without expiry times.
fn put_pairs(txn: &mut Transaction<'_>, pairs: &[Bytes]) -> Result<(), Abort> {
    for pair in pairs.chunks(2) {
        txn.put(&pair[0], &pair[1].clone().into())?;
    }
    Ok(())
}

/// Writes `pairs` only if none of its keys exists. Replies 1 if it wrote them, and 0 otherwise.
fn put_pairs_if_absent(txn: &mut Transaction<'_>, pairs: &[Bytes]) -> Result<Reply, Abort> {
    let are_all_absent = is_existence_condition_met(txn, pairs, false)?;
    if are_all_absent {
        put_pairs(txn, pairs)?;
    }
    Ok(Reply::from(are_all_absent))
}

/// Returns whether every key in `pairs` exists, if `must_exist`, or else whether none does.
fn is_existence_condition_met(txn: &mut Transaction<'_>, pairs: &[Bytes], must_exist: bool) -> Result<bool, Abort> {
    for pair in pairs.chunks(2) {
        if txn.exists(&pair[0])? != must_exist {
            return Ok(false);
        }
    }
    Ok(true)
}
