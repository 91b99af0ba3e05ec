//! A range read over storage keys, and its result.

use bytes::Bytes;

use crate::key;

/// A request for one page of the stored keys in `start_key..end_key`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ScanRequest {
    pub start_key: Vec<u8>,
    pub end_key: Vec<u8>,
    /// Selects the keys that have this prefix after their two slot bytes.
    pub prefix: Vec<u8>,
    /// The maximum number of records to examine, including those that do not match `prefix`.
    pub max_records: usize,
    /// The page ends once its keys and values total this many bytes.
    pub max_bytes: usize,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ScanPage {
    pub entries: Vec<(Bytes, Bytes)>,
    /// The `start_key` of the next page, or `None` if this is the last page.
    pub next_key: Option<Bytes>,
}

impl ScanRequest {
    /// Whether `storage_key` is in the range and matches `prefix`.
    pub fn contains_key(&self, storage_key: &[u8]) -> bool {
        *self.start_key <= *storage_key
            && *storage_key < *self.end_key
            && key::strip_slot(storage_key).starts_with(&self.prefix)
    }
}
