//! Commands that increment numbers stored in strings and hash fields.

use bytes::Bytes;

use super::float::LongDouble;
use super::hash::Hash;
use crate::{Abort, Command, Keys, Transaction, parse_integer};
use crate::{Reply, resp};
use drystone_encoding::record::Value;

/// The value of an absent key or field.
const ZERO: Bytes = Bytes::from_static(b"0");

pub(crate) fn build_commands() -> Vec<Command> {
    vec![
        Command::new("incr", 2, Keys::First, |txn, args| increment_key(txn, &args[0], 1)),
        Command::new("decr", 2, Keys::First, |txn, args| increment_key(txn, &args[0], -1)),
        Command::new("incrby", 3, Keys::First, handle_incrby),
        Command::new("decrby", 3, Keys::First, handle_decrby),
        Command::new("incrbyfloat", 3, Keys::First, handle_incrbyfloat),
        Command::new("hincrby", 4, Keys::First, handle_hincrby),
        Command::new("hincrbyfloat", 4, Keys::First, handle_hincrbyfloat),
    ]
}

fn handle_incrby(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let increment = parse_integer(&args[1])?;
    increment_key(txn, &args[0], increment)
}

fn handle_decrby(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let decrement = parse_integer(&args[1])?;
    let increment = decrement.checked_neg().ok_or_else(|| Abort::error("ERR decrement would overflow"))?;
    increment_key(txn, &args[0], increment)
}

/// Adds `increment` to the integer at `key`, and preserves the key's expiry time.
fn increment_key(txn: &mut Transaction<'_>, key: &[u8], increment: i64) -> Result<Reply, Abort> {
    let old_value = txn.get(key)?.unwrap_or(ZERO.into());
    let sum = add_integers(parse_integer(&old_value.data)?, increment)?;

    txn.put(key, &Value { data: sum.to_string().into(), ..old_value })?;
    Ok(Reply::Integer(sum))
}

fn handle_incrbyfloat(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let key = &args[0];
    let old_value = txn.get(key)?.unwrap_or(ZERO.into());
    let sum = add_floats(parse_float(&old_value.data)?, parse_float(&args[1])?)?;

    txn.put(key, &Value { data: sum.clone(), ..old_value })?;
    Ok(Reply::Bulk(sum))
}

fn handle_hincrby(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let field = &args[1];
    let increment = parse_integer(&args[2])?;

    let hash = Hash::open(txn, &args[0])?;
    let old_value = hash.get_field(txn, field)?.unwrap_or(ZERO);
    let old_number = resp::parse_integer(&old_value).ok_or_else(|| Abort::error("ERR hash value is not an integer"))?;
    let sum = add_integers(old_number, increment)?;

    hash.update_fields(txn, &[(field.clone(), Some(sum.to_string().into()))])?;
    Ok(Reply::Integer(sum))
}

fn handle_hincrbyfloat(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let field = &args[1];
    let increment = parse_float(&args[2])?;
    if !increment.is_finite() {
        return Err(Abort::error("ERR value is NaN or Infinity"));
    }

    let hash = Hash::open(txn, &args[0])?;
    let old_value = hash.get_field(txn, field)?.unwrap_or(ZERO);
    let old_number = LongDouble::parse(&old_value).ok_or_else(|| Abort::error("ERR hash value is not a float"))?;
    let sum = add_floats(old_number, increment)?;

    hash.update_fields(txn, &[(field.clone(), Some(sum.clone()))])?;
    Ok(Reply::Bulk(sum))
}

fn add_integers(number: i64, increment: i64) -> Result<i64, Abort> {
    number.checked_add(increment).ok_or_else(|| Abort::error("ERR increment or decrement would overflow"))
}

fn parse_float(text: &[u8]) -> Result<LongDouble, Abort> {
    LongDouble::parse(text).ok_or_else(|| Abort::error("ERR value is not a valid float"))
}

/// Returns the sum as decimal text.
fn add_floats(number: LongDouble, increment: LongDouble) -> Result<Bytes, Abort> {
    let sum = number.format_sum(increment);
    sum.map(Bytes::from).ok_or_else(|| Abort::error("ERR increment would produce NaN or Infinity"))
}
