//! The encoding of values in RocksDB. Integers are big-endian. A hash field's value is stored as it is.
//!
//! ```text
//! item = type:u8 [expiry:u64] body
//! ```
//!
//! The top bit of `type` is set if `expiry` is present. A string's body is its bytes, and a hash's body is
//! `id:u64 field_count:u64`. A hash gets a new id each time it is created, so deleting or overwriting it writes only
//! one record. Compaction removes the orphaned fields.

use bytes::{Buf, BufMut, Bytes};

const STRING_TYPE: u8 = 1;
const HASH_TYPE: u8 = 2;
const EXPIRY_FLAG: u8 = 0x80;

/// A string value and its expiry.
#[derive(Clone, Debug, PartialEq)]
pub struct Value {
    pub data: Bytes,
    /// Unix milliseconds. The value is expired at and after this time.
    pub expires_at: Option<u64>,
}

/// A value of any type, and its expiry.
#[derive(Clone, Debug, PartialEq)]
pub struct Item {
    pub body: Body,
    pub expires_at: Option<u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Body {
    String(Bytes),
    Hash { id: u64, field_count: u64 },
}

/// Whether the encoded item has expired at `now`, in Unix milliseconds.
pub fn is_expired(mut encoded: &[u8], now: u64) -> bool {
    let has_expiry = encoded.try_get_u8().is_ok_and(|type_byte| type_byte & EXPIRY_FLAG != 0);
    has_expiry && encoded.try_get_u64().is_ok_and(|expires_at| expires_at <= now)
}

/// Encodes a batch store's raw value as a string with no expiry.
pub fn add_string_header(raw_value: &[u8]) -> Bytes {
    [&[STRING_TYPE], raw_value].concat().into()
}

impl From<Bytes> for Value {
    fn from(data: Bytes) -> Self {
        Self { data, expires_at: None }
    }
}

impl From<Value> for Item {
    fn from(Value { data, expires_at }: Value) -> Self {
        Self { body: Body::String(data), expires_at }
    }
}

impl Item {
    pub fn encode(&self) -> Bytes {
        let (value_type, body_length) = match &self.body {
            Body::String(data) => (STRING_TYPE, data.len()),
            Body::Hash { .. } => (HASH_TYPE, 16),
        };
        let expiry_length = if self.expires_at.is_some() { 8 } else { 0 };
        let mut encoded = Vec::with_capacity(1 + expiry_length + body_length);

        if let Some(expires_at) = self.expires_at {
            encoded.put_u8(value_type | EXPIRY_FLAG);
            encoded.put_u64(expires_at);
        } else {
            encoded.put_u8(value_type);
        }
        match &self.body {
            Body::String(data) => encoded.put_slice(data),
            Body::Hash { id, field_count } => {
                encoded.put_u64(*id);
                encoded.put_u64(*field_count);
            }
        }
        encoded.into()
    }

    /// Returns `None` if `encoded` is truncated, or has a type that this release does not support.
    pub fn decode(mut encoded: Bytes) -> Option<Self> {
        let type_byte = encoded.try_get_u8().ok()?;
        let expires_at = if type_byte & EXPIRY_FLAG == 0 { None } else { Some(encoded.try_get_u64().ok()?) };
        let body = match type_byte & !EXPIRY_FLAG {
            STRING_TYPE => Body::String(encoded),
            HASH_TYPE => Body::Hash { id: encoded.try_get_u64().ok()?, field_count: encoded.try_get_u64().ok()? },
            _ => return None,
        };
        Some(Self { body, expires_at })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn an_item_round_trips(data: Vec<u8>, hash: Option<(u64, u64)>, expires_at: Option<u64>, now: u64) {
            let body = hash.map_or(Body::String(data.into()), |(id, field_count)| Body::Hash { id, field_count });
            let item = Item { body, expires_at };
            prop_assert_eq!(is_expired(&item.encode(), now), expires_at.is_some_and(|expiry| expiry <= now));
            prop_assert_eq!(Item::decode(item.encode()), Some(item));
        }
    }
}
