//! Argument parsing and validation, with Redis's error replies.

use bytes::Bytes;

use super::{Abort, build_wrong_arity_error};
use crate::{Reply, resp};

/// Both `arity` and `argument_count` include the command name. A negative `arity` is a minimum.
pub fn check_arity(command_name: &str, arity: i32, argument_count: usize) -> Result<(), Reply> {
    let required_count = arity.unsigned_abs() as usize;
    let is_valid = if arity < 0 { argument_count >= required_count } else { argument_count == required_count };
    if is_valid { Ok(()) } else { Err(build_wrong_arity_error(command_name)) }
}

/// Fails with an arity error unless `args` has an even length.
pub(crate) fn check_pairs(command_name: &str, args: &[Bytes]) -> Result<(), Abort> {
    if args.len().is_multiple_of(2) { Ok(()) } else { Err(Abort::wrong_arity(command_name)) }
}

/// Parses a decimal integer by Redis's rules, or fails with Redis's error.
pub fn parse_integer(text: &[u8]) -> Result<i64, Abort> {
    resp::parse_integer(text).ok_or_else(|| Abort::error("ERR value is not an integer or out of range"))
}

/// Parses an integer in `min..=max`.
pub(crate) fn parse_integer_in_range(text: &[u8], min: i64, max: i64) -> Result<i64, Abort> {
    let value = parse_integer(text)?;
    if !(min..=max).contains(&value) {
        return Err(Abort::error(format!("ERR value is out of range, value must between {min} and {max}")));
    }
    Ok(value)
}
