//! The progress record: a store's applied log position and log time. It is part of every write batch, and is encoded
//! as `version:u8 epoch:u64 index:u64 time:u64`.

use bytes::{Buf, BufMut};
use drystone_protocol::{Epoch, Position};
use rust_rocksdb::{DB, ReadOptions};

use crate::StoreError;

/// Sorts after every user key and hash field.
pub(crate) const PROGRESS_KEY: &[u8] = b"\xff\xffprogress";
const FORMAT_VERSION: u8 = 1;

pub(crate) fn encode(position: Position, log_time: u64) -> Vec<u8> {
    let mut encoded = vec![FORMAT_VERSION];
    encoded.put_u64(position.epoch.0);
    encoded.put_u64(position.index);
    encoded.put_u64(log_time);
    encoded
}

/// Returns the applied position and the log time. Both are zero if no entry has been applied.
pub(crate) fn read_progress(db: &DB, options: &ReadOptions) -> Result<(Position, u64), StoreError> {
    match db.get_opt(PROGRESS_KEY, options)? {
        Some(encoded) => decode(&encoded),
        None => Ok((Position::default(), 0)),
    }
}

fn decode(encoded: &[u8]) -> Result<(Position, u64), StoreError> {
    let mut fields = encoded
        .strip_prefix(&[FORMAT_VERSION])
        .filter(|fields| fields.len() == 24)
        .ok_or(StoreError::UnsupportedFormat)?;
    let epoch = Epoch(fields.get_u64());
    let index = fields.get_u64();
    let log_time = fields.get_u64();
    Ok((Position { epoch, index }, log_time))
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn progress_round_trips_and_other_lengths_and_versions_are_rejected(
            [epoch, index, log_time]: [u64; 3],
            truncated_length in 0..25usize,
        ) {
            let position = Position { epoch: Epoch(epoch), index };
            let mut encoded = encode(position, log_time);
            assert_eq!(decode(&encoded).unwrap(), (position, log_time));
            assert!(decode(&encoded[..truncated_length]).is_err());

            encoded[0] += 1;
            assert!(decode(&encoded).is_err());
        }
    }
}
