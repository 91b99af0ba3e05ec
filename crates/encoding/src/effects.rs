//! The encoding of a log entry's payload, which holds the effects of commands and not the commands themselves.
//! Integers are big-endian.
//!
//! ```text
//! payload = version:u8 time:u64 effect*       or empty, in the first entry of an epoch
//! effect  = 1 key value | 2 key | 3 marker:u64
//! ```
//!
//! Keys and values use the [`crate::record`] encoding, each prefixed with its length as a `u32`.

use bytes::{Buf, BufMut};

const FORMAT_VERSION: u8 = 1;
/// The length of `version:u8 time:u64`.
const HEADER_BYTES: usize = 9;
const PUT_TAG: u8 = 1;
const DELETE_TAG: u8 = 2;
const VERIFY_TAG: u8 = 3;

#[derive(Debug, thiserror::Error)]
#[error("the log entry is in a format that this release does not support")]
pub struct UnsupportedFormatError;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Effect<'a> {
    /// A key and its new value. `None` deletes the key.
    Write(&'a [u8], Option<&'a [u8]>),
    /// Every replica computes a digest of its store after applying this entry. It is the only effect in its entry.
    Verify(u64),
}

/// Appends the header to `payload`. `log_time` is the master's time in Unix milliseconds. All replicas evaluate
/// expiry against it, so that they agree.
pub fn encode_header(log_time: u64, payload: &mut Vec<u8>) {
    payload.put_u8(FORMAT_VERSION);
    payload.put_u64(log_time);
}

/// Appends `effect` to `payload`.
pub fn encode_effect(effect: Effect<'_>, payload: &mut Vec<u8>) {
    match effect {
        Effect::Write(key, value) => {
            payload.put_u8(if value.is_some() { PUT_TAG } else { DELETE_TAG });
            encode_length_prefixed(key, payload);
            if let Some(value) = value {
                encode_length_prefixed(value, payload);
            }
        }
        Effect::Verify(marker) => {
            payload.put_u8(VERIFY_TAG);
            payload.put_u64(marker);
        }
    }
}

/// Passes each effect to `visitor`, and returns the entry's timestamp, which is 0 for an empty payload.
pub fn decode<'a>(mut payload: &'a [u8], mut visitor: impl FnMut(Effect<'a>)) -> Result<u64, UnsupportedFormatError> {
    let Ok(version) = payload.try_get_u8() else { return Ok(0) };
    if version != FORMAT_VERSION {
        return Err(UnsupportedFormatError);
    }

    let log_time = payload.try_get_u64().map_err(|_| UnsupportedFormatError)?;
    while !payload.is_empty() {
        visitor(decode_effect(&mut payload).ok_or(UnsupportedFormatError)?);
    }
    Ok(log_time)
}

/// Returns the marker of an [`Effect::Verify`] entry, or `None` for any other entry.
pub fn get_verify_marker(payload: &[u8]) -> Option<u64> {
    match decode_effect(&mut payload.get(HEADER_BYTES..)?)? {
        Effect::Verify(marker) => Some(marker),
        Effect::Write(..) => None,
    }
}

fn encode_length_prefixed(bytes: &[u8], payload: &mut Vec<u8>) {
    payload.put_u32(bytes.len() as u32);
    payload.put_slice(bytes);
}

/// Consumes one effect from the start of `input`. Returns `None` if it is truncated or has an unknown tag.
fn decode_effect<'a>(input: &mut &'a [u8]) -> Option<Effect<'a>> {
    let tag = input.try_get_u8().ok()?;
    if tag == VERIFY_TAG {
        return input.try_get_u64().ok().map(Effect::Verify);
    }

    let mut decode_length_prefixed = || {
        let length = input.try_get_u32().ok()?;
        input.split_off(..length as usize)
    };
    match tag {
        PUT_TAG => Some(Effect::Write(decode_length_prefixed()?, Some(decode_length_prefixed()?))),
        DELETE_TAG => Some(Effect::Write(decode_length_prefixed()?, None)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn effects_round_trip(log_time: u64, writes: Vec<(Vec<u8>, Option<Vec<u8>>)>, marker: u64) {
            let writes = writes.iter().map(|(key, value)| Effect::Write(key, value.as_deref()));
            let effects: Vec<_> = writes.chain([Effect::Verify(marker)]).collect();
            let mut payload = Vec::new();
            encode_header(log_time, &mut payload);
            for effect in &effects {
                encode_effect(*effect, &mut payload);
            }

            let mut decoded_effects = Vec::new();
            prop_assert_eq!(decode(&payload, |effect| decoded_effects.push(effect)).unwrap(), log_time);
            prop_assert_eq!(decoded_effects, effects);
            prop_assert!(decode(&payload[..payload.len() - 1], drop).is_err());
        }
    }
}
