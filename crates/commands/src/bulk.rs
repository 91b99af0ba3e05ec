//! The import and export commands that [`drystone_protocol::bulk`] specifies.

use bytes::Bytes;
use drystone_encoding::record::{Body, Item};
use drystone_protocol::bulk::{EXPORT_COMMAND, IMPORT_COMMAND, Record, RecordBatch};
use prost::Message;

use super::types::hash::Hash;
use super::{Abort, Command, Cursor, Keys, Transaction};
use crate::Reply;
use drystone_encoding::record::Value;

/// A page of this many keys occupies the event loop for about a millisecond.
const EXPORT_PAGE_KEY_COUNT: usize = 4000;

pub(crate) fn build_commands() -> Vec<Command> {
    vec![
        Command::new(IMPORT_COMMAND, 3, Keys::Slot, handle_import),
        Command::new(EXPORT_COMMAND, -4, Keys::Slot, handle_export).read_only(),
    ]
}

/// `DRYSTONE.IMPORT slot records`
fn handle_import(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let batch = RecordBatch::decode(args[1].clone())
        .map_err(|error| Abort::error(format!("ERR invalid record batch: {error}")))?;

    for Record { key, value, expires_at, fields, is_continuation } in batch.records {
        let expires_at = expires_at.map(|unix_millis| unix_millis.min(i64::MAX as u64));
        if let Some(data) = value {
            txn.put(&key, &Value { data, expires_at })?;
        } else {
            let mut hash = if is_continuation { Hash::open(txn, &key)? } else { Hash::create(txn, &key)? };
            hash.expires_at = expires_at;
            let updates: Vec<_> = fields.into_iter().map(|field| (field.name, Some(field.value))).collect();
            hash.update_fields(txn, &updates)?;
        }
    }
    Ok(Reply::OK)
}

/// `DRYSTONE.EXPORT slot cursor prefix [COUNT]`
fn handle_export(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let cursor = Cursor(args[1].clone());
    let page = txn.scan_items(&args[2], &cursor, EXPORT_PAGE_KEY_COUNT)?;

    let payload = match &args[3..] {
        [] => {
            let records = page.entries.into_iter().map(|(key, item)| build_record(key, item)).collect();
            Reply::Bulk(RecordBatch { records }.encode_to_vec().into())
        }
        [option] if option.eq_ignore_ascii_case(b"COUNT") => Reply::from(page.entries.len()),
        _ => return Err(Abort::syntax_error()),
    };
    let next_cursor = page.next.map(|cursor| cursor.0);
    Ok(Reply::Array(vec![Reply::from(next_cursor), payload]))
}

/// The record of a hash omits its fields, because their number is unbounded.
fn build_record(key: Bytes, item: Item) -> Record {
    let value = match item.body {
        Body::String(data) => Some(data),
        Body::Hash { .. } => None,
    };
    Record { key, value, expires_at: item.expires_at, ..Record::default() }
}
