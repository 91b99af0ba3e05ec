//! Commands that read and write hashes. `HINCRBY` and `HINCRBYFLOAT` are in `counter`, and `HSCAN` is in `scan`.

use bytes::Bytes;

use super::Hash;
use crate::Reply;
use crate::arguments::{check_pairs, parse_integer_in_range};
use crate::{Abort, Command, Keys, Transaction, parse_integer};

pub(crate) fn build_commands() -> Vec<Command> {
    vec![
        Command::new("hget", 3, Keys::First, handle_hget).read_only(),
        Command::new("hexists", 3, Keys::First, handle_hexists).read_only(),
        Command::new("hstrlen", 3, Keys::First, handle_hstrlen).read_only(),
        Command::new("hgetall", 2, Keys::First, handle_hgetall).read_only(),
        Command::new("hkeys", 2, Keys::First, handle_hkeys).read_only(),
        Command::new("hvals", 2, Keys::First, handle_hvals).read_only(),
        Command::new("hlen", 2, Keys::First, handle_hlen).read_only(),
        Command::new("hmget", -3, Keys::First, handle_hmget).read_only(),
        Command::new("hrandfield", -2, Keys::First, handle_hrandfield).read_only(),
        Command::new("hset", -4, Keys::First, handle_hset),
        Command::new("hmset", -4, Keys::First, handle_hmset),
        Command::new("hsetnx", 4, Keys::First, handle_hsetnx),
        Command::new("hdel", -3, Keys::First, handle_hdel),
        Command::new("hgetdel", -5, Keys::First, handle_hgetdel),
    ]
}

fn handle_hget(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let value = Hash::open(txn, &args[0])?.get_field(txn, &args[1])?;
    Ok(Reply::from(value))
}

fn handle_hexists(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let value = Hash::open(txn, &args[0])?.get_field(txn, &args[1])?;
    Ok(Reply::from(value.is_some()))
}

fn handle_hstrlen(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let value = Hash::open(txn, &args[0])?.get_field(txn, &args[1])?;
    Ok(Reply::from(value.unwrap_or_default().len()))
}

fn handle_hgetall(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let entries = Hash::open(txn, &args[0])?.get_all_entries(txn)?;
    Ok(Reply::Map(entries.into_iter().map(into_reply_pair).collect()))
}

fn handle_hkeys(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let entries = Hash::open(txn, &args[0])?.get_all_entries(txn)?;
    Ok(entries.into_iter().map(|(field, _)| Reply::Bulk(field)).collect())
}

fn handle_hvals(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let entries = Hash::open(txn, &args[0])?.get_all_entries(txn)?;
    Ok(entries.into_iter().map(|(_, value)| Reply::Bulk(value)).collect())
}

fn handle_hlen(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let hash = Hash::open(txn, &args[0])?;
    Ok(Reply::from(hash.field_count))
}

fn handle_hmget(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let values = Hash::open(txn, &args[0])?.get_fields(txn, args[1..].iter())?;
    Ok(values.into_iter().map(Reply::from).collect())
}

/// `HRANDFIELD key [count [WITHVALUES]]`. A negative `count` samples with replacement.
fn handle_hrandfield(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let count = args.get(1).map(|count| parse_integer_in_range(count, -i64::MAX, i64::MAX)).transpose()?;
    let includes_values = match args.get(2..).unwrap_or_default() {
        [] => false,
        [option] if option.eq_ignore_ascii_case(b"WITHVALUES") => true,
        _ => return Err(Abort::syntax_error()),
    };

    let mut entries = Hash::open(txn, &args[0])?.get_all_entries(txn)?;
    let Some(count) = count else {
        return Ok(Reply::from(fastrand::choice(entries).map(|(field, _)| field)));
    };

    let samples = if count >= 0 {
        fastrand::shuffle(&mut entries);
        entries.truncate(count as usize);
        entries
    } else {
        sample_with_replacement(txn, &entries, count.unsigned_abs())?
    };

    if includes_values {
        Ok(Reply::Pairs(samples.into_iter().map(into_reply_pair).collect()))
    } else {
        Ok(samples.into_iter().map(|(field, _)| Reply::Bulk(field)).collect())
    }
}

/// Charges each sample against the read limit, because the size of the hash does not bound `sample_count`.
fn sample_with_replacement(
    txn: &mut Transaction<'_>,
    entries: &[(Bytes, Bytes)],
    sample_count: u64,
) -> Result<Vec<(Bytes, Bytes)>, Abort> {
    let mut samples = Vec::new();
    for _ in 0..sample_count {
        let Some((field, value)) = fastrand::choice(entries) else { break };
        txn.charge_read_bytes(size_of::<(Reply, Reply)>() + field.len() + value.len())?;
        samples.push((field.clone(), value.clone()));
    }
    Ok(samples)
}

fn handle_hset(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    check_pairs("hset", &args[1..])?;
    set_fields(txn, &args[0], &args[1..]).map(Reply::from)
}

fn handle_hmset(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    check_pairs("hmset", &args[1..])?;
    set_fields(txn, &args[0], &args[1..])?;
    Ok(Reply::OK)
}

fn handle_hsetnx(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let old_value = Hash::open(txn, &args[0])?.get_field(txn, &args[1])?;
    if old_value.is_some() {
        return Ok(Reply::from(false));
    }
    set_fields(txn, &args[0], &args[1..]).map(Reply::from)
}

fn handle_hdel(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let old_values = delete_fields(txn, &args[0], &args[1..])?;
    Ok(Reply::from(old_values.iter().flatten().count()))
}

/// `HGETDEL key FIELDS numfields field...`
fn handle_hgetdel(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let fields = &args[3..];
    if parse_integer(&args[2])? != fields.len() as i64 {
        return Err(Abort::error("ERR numfields should be greater than 0 and match the provided number of fields"));
    }

    let old_values = delete_fields(txn, &args[0], fields)?;
    Ok(old_values.into_iter().map(Reply::from).collect())
}

/// Writes `pairs`, which alternates fields and values. Returns the number of fields that were added.
fn set_fields(txn: &mut Transaction<'_>, key: &[u8], pairs: &[Bytes]) -> Result<usize, Abort> {
    let updates: Vec<_> = pairs.chunks(2).map(|pair| (pair[0].clone(), Some(pair[1].clone()))).collect();
    let old_values = Hash::open(txn, key)?.update_fields(txn, &updates)?;
    Ok(old_values.iter().filter(|old_value| old_value.is_none()).count())
}

/// Returns the previous value of each of `fields`.
fn delete_fields(txn: &mut Transaction<'_>, key: &[u8], fields: &[Bytes]) -> Result<Vec<Option<Bytes>>, Abort> {
    let updates: Vec<_> = fields.iter().map(|field| (field.clone(), None)).collect();
    Hash::open(txn, key)?.update_fields(txn, &updates)
}

fn into_reply_pair((field, value): (Bytes, Bytes)) -> (Reply, Reply) {
    (Reply::Bulk(field), Reply::Bulk(value))
}
