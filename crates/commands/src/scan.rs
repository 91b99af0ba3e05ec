//! `HSCAN`, and the internal command that implements `SCAN` on one partition.
//!
//! A `SCAN` cursor has a slot in its high bits and a cursor cache id in its low `CURSOR_ID_BITS` bits.

use bytes::Bytes;
use drystone_encoding::key;
use drystone_protocol::slot;

use super::cursor_cache::CURSOR_ID_BITS;
use super::types::generic::get_type_name;
use super::types::hash::Hash;
use super::{Abort, Command, Cursor, Keys, Transaction, glob, parse_integer};
use crate::Reply;
use crate::resp::truncate_for_error;

/// Arguments: `slot cursor [option...]`. Replies like `SCAN`. A partition's last page returns the cursor at which the
/// next partition starts.
pub const PARTITION_SCAN_COMMAND: &str = "drystone.scan";
const DEFAULT_SCAN_COUNT: usize = 10;
const MAX_SCAN_COUNT: usize = 10_000;
/// For a hash with at most this many fields, `HSCAN` ignores `COUNT`, as Valkey does.
const MAX_SMALL_HASH_FIELD_COUNT: usize = 128;
/// The names that the `TYPE` option accepts, including types that Drystone does not store.
const TYPE_NAMES: [&str; 6] = ["string", "hash", "list", "set", "zset", "stream"];

pub(crate) fn build_commands() -> Vec<Command> {
    vec![
        Command::new("hscan", -3, Keys::First, handle_hscan).read_only_on_master(),
        Command::new(PARTITION_SCAN_COMMAND, -3, Keys::Slot, handle_partition_scan).internal(),
    ]
}

/// The options of `SCAN` and `HSCAN`.
pub struct ScanOptions<'a> {
    pub count: usize,
    pattern: &'a [u8],
    type_name: Option<&'static str>,
    includes_values: bool,
}

impl<'a> ScanOptions<'a> {
    /// `args` are the arguments after the cursor.
    pub fn parse(mut args: &'a [Bytes], is_hscan: bool) -> Result<Self, Abort> {
        let mut options = Self { count: DEFAULT_SCAN_COUNT, pattern: b"*", type_name: None, includes_values: true };
        while let Some(option) = args.split_off_first() {
            let mut take_operand = || args.split_off_first().ok_or_else(Abort::syntax_error);
            match &option.to_ascii_uppercase()[..] {
                b"COUNT" => match parse_integer(take_operand()?)? {
                    count @ 1.. => options.count = MAX_SCAN_COUNT.min(count as usize),
                    _ => return Err(Abort::syntax_error()),
                },
                b"MATCH" => options.pattern = take_operand()?,
                b"TYPE" if !is_hscan => options.type_name = Some(parse_type_name(take_operand()?)?),
                b"NOVALUES" if is_hscan => options.includes_values = false,
                b"NOVALUES" => return Err(Abort::error("ERR NOVALUES option can only be used in HSCAN")),
                _ => return Err(Abort::syntax_error()),
            }
        }
        Ok(options)
    }
}

fn parse_type_name(text: &[u8]) -> Result<&'static str, Abort> {
    TYPE_NAMES
        .into_iter()
        .find(|type_name| text.eq_ignore_ascii_case(type_name.as_bytes()))
        .ok_or_else(|| Abort::error(format!("ERR unknown type name '{}'", truncate_for_error(text))))
}

pub fn parse_cursor(text: &[u8]) -> Result<u64, Abort> {
    str::from_utf8(text).ok().and_then(|text| text.parse().ok()).ok_or_else(|| Abort::error("ERR invalid cursor"))
}

/// Returns the cursor at the start of `slot`. One past the last slot wraps to cursor 0, which ends the scan.
pub fn get_slot_start_cursor(slot: u32) -> u64 {
    u64::from(slot % slot::SLOT_COUNT) << CURSOR_ID_BITS
}

pub fn get_cursor_slot(client_cursor: u64) -> u16 {
    ((client_cursor >> CURSOR_ID_BITS) % u64::from(slot::SLOT_COUNT)) as u16
}

pub fn build_scan_reply(next_cursor: u64, elements: Reply) -> Reply {
    Reply::Array(vec![Reply::from_text(next_cursor.to_string()), elements])
}

fn handle_partition_scan(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let client_cursor = parse_cursor(&args[1])?;
    let options = ScanOptions::parse(&args[2..], false)?;

    // Without a cached cursor in the same slot, the scan restarts at the beginning of the slot.
    let slot = if txn.snapshot.is_batch_store() { *txn.slots.start() } else { get_cursor_slot(client_cursor) };
    let start_cursor = match txn.commands.cursor_cache.get(txn.table_id, client_cursor) {
        Some(cursor) if key::get_slot(&cursor.0) == slot => cursor,
        _ => Cursor(key::build_slot_start_key(slot).into()),
    };
    let page = txn.scan_items(glob::get_literal_prefix(options.pattern), &start_cursor, options.count)?;

    let next_cursor = match page.next {
        Some(cursor) => {
            let slot_bits = get_slot_start_cursor(key::get_slot(&cursor.0).into());
            slot_bits | txn.commands.cursor_cache.insert(txn.table_id, cursor)
        }
        None => get_slot_start_cursor(u32::from(*txn.slots.end()) + 1),
    };

    let mut keys = Vec::new();
    for (key, item) in page.entries {
        let has_requested_type = options.type_name.is_none_or(|type_name| type_name == get_type_name(&item));
        if has_requested_type && glob::is_match(txn, options.pattern, &key)? {
            keys.push(Reply::Bulk(key));
        }
    }
    Ok(build_scan_reply(next_cursor, Reply::Array(keys)))
}

fn handle_hscan(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let client_cursor = parse_cursor(&args[1])?;
    let hash = Hash::open(txn, &args[0])?;
    // Like Valkey, this does not validate the options if the key does not exist.
    let option_args: &[Bytes] = if hash.field_count == 0 { &[] } else { &args[2..] };
    let options = ScanOptions::parse(option_args, true)?;

    let limit = if hash.field_count <= MAX_SMALL_HASH_FIELD_COUNT { MAX_SCAN_COUNT } else { options.count };
    let start_cursor = txn.commands.cursor_cache.get(txn.table_id, client_cursor).unwrap_or_default();
    let page = hash.scan_fields(txn, &start_cursor, limit)?;

    let mut elements = Vec::new();
    for (field, value) in page.entries {
        if glob::is_match(txn, options.pattern, &field)? {
            elements.push(Reply::Bulk(field));
            if options.includes_values {
                elements.push(Reply::Bulk(value));
            }
        }
    }

    let next_cursor = match page.next {
        Some(cursor) => txn.commands.cursor_cache.insert(txn.table_id, cursor),
        None => 0,
    };
    Ok(build_scan_reply(next_cursor, Reply::Array(elements)))
}
