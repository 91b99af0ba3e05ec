//! The payloads of the bulk import and export commands on the Redis port. `slot` is any slot of the target partition.
//!
//! ```text
//! DRYSTONE.IMPORT slot records                => OK
//! DRYSTONE.EXPORT slot cursor prefix [COUNT]  => [next cursor or null, records or record count]
//! ```
//!
//! `records` is a [`RecordBatch`]. An export starts with an empty `cursor`.

use bytes::Bytes;
use prost::Message;

pub const IMPORT_COMMAND: &str = "drystone.import";
pub const EXPORT_COMMAND: &str = "drystone.export";

#[derive(Clone, PartialEq, Message)]
pub struct RecordBatch {
    #[prost(message, repeated, tag = 1)]
    pub records: Vec<Record>,
}

/// One key, with either a string value or hash fields.
#[derive(Clone, PartialEq, Message)]
pub struct Record {
    #[prost(bytes = "bytes", tag = 1)]
    pub key: Bytes,
    /// The string value. `None` for a hash.
    #[prost(bytes = "bytes", optional, tag = 2)]
    pub value: Option<Bytes>,
    /// The expiry time, in Unix milliseconds.
    #[prost(uint64, optional, tag = 3)]
    pub expires_at: Option<u64>,
    /// The hash's fields. An export response omits them, because their number is unbounded.
    #[prost(message, repeated, tag = 4)]
    pub fields: Vec<Field>,
    /// Whether `fields` extends the hash that the previous record started.
    #[prost(bool, tag = 5)]
    pub is_continuation: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct Field {
    #[prost(bytes = "bytes", tag = 1)]
    pub name: Bytes,
    #[prost(bytes = "bytes", tag = 2)]
    pub value: Bytes,
}

impl Record {
    pub fn new_string(key: impl Into<Bytes>, value: impl Into<Bytes>) -> Self {
        Self { key: key.into(), value: Some(value.into()), ..Self::default() }
    }
}
