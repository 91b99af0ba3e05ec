//! Redis Cluster hash slots, and their assignment to a table's partitions.

use std::ops::RangeInclusive;

use crc::{CRC_16_XMODEM, Crc, Table};

pub const SLOT_COUNT: u32 = 16_384;

static CRC: Crc<u16, Table<16>> = Crc::<u16, Table<16>>::new(&CRC_16_XMODEM);

/// Returns the slot of `key`. If the key has a hash tag, only the tag is hashed.
pub fn get_key_slot(key: &[u8]) -> u16 {
    CRC.checksum(get_hash_tag(key).unwrap_or(key)) % SLOT_COUNT as u16
}

/// Returns the bytes between the first `{` in `key` and the next `}`, unless that range is missing or empty.
pub fn get_hash_tag(key: &[u8]) -> Option<&[u8]> {
    let brace_index = key.iter().position(|&byte| byte == b'{')?;
    let after_brace = &key[brace_index + 1..];
    let tag_length = after_brace.iter().position(|&byte| byte == b'}')?;
    (tag_length > 0).then_some(&after_brace[..tag_length])
}

/// Returns the number of the partition that owns `slot`, in a table of `partition_count` partitions.
pub fn get_partition_number(slot: u16, partition_count: u32) -> u32 {
    u32::from(slot) * partition_count / SLOT_COUNT
}

/// Returns the slots that partition `partition_number` owns, in a table of `partition_count` partitions.
pub fn get_slot_range(partition_number: u32, partition_count: u32) -> RangeInclusive<u16> {
    let get_first_slot = |number: u32| (number * SLOT_COUNT).div_ceil(partition_count) as u16;
    get_first_slot(partition_number)..=get_first_slot(partition_number + 1) - 1
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn slots_match_redis() {
        assert_eq!(get_key_slot(b"123456789"), 0x31c3);
        assert_eq!(get_key_slot(b"foo"), 12182);
        assert_eq!(get_key_slot(b"a{foo}b{c}"), 12182);
        assert_eq!(get_key_slot(b"x{{foo}}"), get_key_slot(b"{foo"));
        assert_ne!(get_key_slot(b"x{}{foo}"), 12182);
    }

    proptest! {
        #[test]
        fn slot_belongs_to_exactly_one_partition(slot in 0..SLOT_COUNT as u16, partition_count in 1..=SLOT_COUNT) {
            let owner = get_partition_number(slot, partition_count);
            for candidate in owner.saturating_sub(1)..partition_count.min(owner + 2) {
                prop_assert_eq!(get_slot_range(candidate, partition_count).contains(&slot), candidate == owner);
            }
        }
    }
}
