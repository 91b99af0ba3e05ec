//! A counter service, implemented as two Redis commands. Each counter stores one count per minute for 24 hours.
//!
//! ```text
//! counter dev
//! redis-cli -p 7379 counter.add page-views 3     # this minute's count
//! redis-cli -p 7379 counter.sum page-views 60    # the total of the last 60 minutes
//! ```

use std::process::ExitCode;

use drystone::{Abort, Bytes, Command, Cursor, Keys, Program, Reply, Transaction, Value, integer};

const MILLIS_PER_MINUTE: u64 = 60_000;
const RETENTION_MINUTES: u64 = 24 * 60;
const SCAN_PAGE_KEY_COUNT: usize = 1000;

fn main() -> ExitCode {
    Program::default()
        .command(Command::new("counter.add", 3, Keys::First, handle_add))
        .command(Command::new("counter.sum", 3, Keys::First, handle_sum).read_only())
        .main()
}

/// `COUNTER.ADD name increment`: adds `increment` to the current minute's count, and replies with the new count.
fn handle_add(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let current_minute = txn.now() / MILLIS_PER_MINUTE;
    let mut key = build_key_prefix(&args[0])?;
    key.extend_from_slice(current_minute.to_string().as_bytes());

    let old_count = match txn.get(&key)? {
        Some(value) => integer(&value.data)?,
        None => 0,
    };
    let new_count = add_counts(old_count, integer(&args[1])?)?;

    let expires_at = (current_minute + RETENTION_MINUTES) * MILLIS_PER_MINUTE;
    txn.put(&key, &Value { data: new_count.to_string().into(), expires_at: Some(expires_at) })?;
    Ok(Reply::Integer(new_count))
}

/// `COUNTER.SUM name minutes`: replies with the total of the last `minutes` minutes, including the current one.
fn handle_sum(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let key_prefix = build_key_prefix(&args[0])?;
    let current_minute = (txn.now() / MILLIS_PER_MINUTE) as i64;
    let cutoff_minute = current_minute.saturating_sub(integer(&args[1])?);

    let mut total = 0;
    let mut next_cursor = Some(Cursor::default());
    while let Some(cursor) = next_cursor {
        let page = txn.scan(&key_prefix, &cursor, SCAN_PAGE_KEY_COUNT)?;
        for (key, value) in page.entries {
            let minute = integer(&key[key_prefix.len()..])?;
            if minute > cutoff_minute {
                total = add_counts(total, integer(&value.data)?)?;
            }
        }
        next_cursor = page.next;
    }
    Ok(Reply::Integer(total))
}

/// Returns `{counter_name}:`. The hash tag puts all of a counter's keys in the slot to which its commands are routed.
fn build_key_prefix(counter_name: &[u8]) -> Result<Vec<u8>, Abort> {
    if counter_name.is_empty() || counter_name.contains(&b'{') || counter_name.contains(&b'}') {
        return Err(Abort::error("ERR a counter name must not be empty or contain braces"));
    }
    Ok([b"{", counter_name, b"}:"].concat())
}

fn add_counts(count: i64, increment: i64) -> Result<i64, Abort> {
    count.checked_add(increment).ok_or_else(|| Abort::error("ERR the count would overflow"))
}
