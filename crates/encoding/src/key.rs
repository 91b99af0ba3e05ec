//! The layout of storage keys, which no other module depends on. Integers are big-endian.
//!
//! ```text
//! slot:u16 key                                   a user key
//! slot|0x4000:u16 length:u32 key id:u64 field    a field of the hash with that key and id
//! ```
//!
//! The slot comes first, so that a partition's keys form one contiguous range, which can be split by slot.

use bytes::{Buf, BufMut, Bytes};
use drystone_protocol::slot::SLOT_COUNT;

const SLOT_BYTES: usize = size_of::<u16>();
/// Added to the slot in a hash field's key, so that a scan of user keys never reads a field.
pub const FIELD_SLOT_OFFSET: u16 = SLOT_COUNT as u16;

/// Appends the storage key of `user_key` to `output`.
pub fn encode_storage_key(slot: u16, user_key: &[u8], output: &mut Vec<u8>) {
    output.put_u16(slot);
    output.put_slice(user_key);
}

pub fn build_storage_key(slot: u16, user_key: &[u8]) -> Vec<u8> {
    let mut storage_key = Vec::with_capacity(SLOT_BYTES + user_key.len());
    encode_storage_key(slot, user_key, &mut storage_key);
    storage_key
}

/// The smallest storage key in `slot`.
pub fn build_slot_start_key(slot: u16) -> Vec<u8> {
    build_storage_key(slot, &[])
}

/// Whether `bytes`, which may come from a client, are long enough for the other functions of this module.
pub fn has_slot(bytes: &[u8]) -> bool {
    bytes.len() >= SLOT_BYTES
}

/// For a hash field, the result includes `FIELD_SLOT_OFFSET`.
pub fn get_slot(storage_key: &[u8]) -> u16 {
    storage_key.first_chunk().map_or(0, |slot_bytes| u16::from_be_bytes(*slot_bytes))
}

/// Returns the encoded slot, and everything after it.
pub fn split_slot(storage_key: &[u8]) -> (&[u8], &[u8]) {
    storage_key.split_at(SLOT_BYTES)
}

pub fn strip_slot(storage_key: &[u8]) -> &[u8] {
    split_slot(storage_key).1
}

/// As [`strip_slot`], sharing the allocation.
pub fn into_user_key(storage_key: Bytes) -> Bytes {
    storage_key.slice(SLOT_BYTES..)
}

/// Returns the common prefix of the storage keys of a hash's fields. `storage_key` is the key of the hash itself.
pub fn build_field_prefix(storage_key: &[u8], hash_id: u64) -> Vec<u8> {
    let slot = get_slot(storage_key) + FIELD_SLOT_OFFSET;
    let user_key = strip_slot(storage_key);
    [&slot.to_be_bytes()[..], &(user_key.len() as u32).to_be_bytes(), user_key, &hash_id.to_be_bytes()].concat()
}

/// Whether `storage_key` is a user key, as opposed to a hash field or the progress record.
pub fn is_user_key(storage_key: &[u8]) -> bool {
    get_slot(storage_key) < FIELD_SLOT_OFFSET
}

/// Returns the storage key and the id of the hash that a field belongs to, or `None` if `storage_key` is not a field.
pub fn get_parent_hash(mut storage_key: &[u8]) -> Option<(Vec<u8>, u64)> {
    let field_slot = storage_key.try_get_u16().ok()?;
    let slot = field_slot.checked_sub(FIELD_SLOT_OFFSET).filter(|slot| *slot < FIELD_SLOT_OFFSET)?;
    let key_length = storage_key.try_get_u32().ok()?;
    let hash_key = build_storage_key(slot, storage_key.split_off(..key_length as usize)?);
    let hash_id = storage_key.try_get_u64().ok()?;
    Some((hash_key, hash_id))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_field_key_identifies_its_hash(slot in 0..FIELD_SLOT_OFFSET, user_key: Vec<u8>, id: u64, field: Vec<u8>) {
            let storage_key = build_storage_key(slot, &user_key);
            prop_assert_eq!(strip_slot(&storage_key), user_key);
            prop_assert_eq!(get_parent_hash(&storage_key), None);

            let field_key = [build_field_prefix(&storage_key, id), field].concat();
            prop_assert_eq!(get_parent_hash(&field_key), Some((storage_key, id)));
        }
    }
}
