//! Converts between expiry arguments and Unix milliseconds.

use crate::{Abort, parse_integer};

/// The unit and origin of an expiry argument or reply.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct ExpiryFormat {
    unit_millis: i64,
    /// Whether the value counts from the Unix epoch instead of the current time.
    is_absolute: bool,
}

impl ExpiryFormat {
    pub const SECONDS: Self = Self { unit_millis: 1000, is_absolute: false };
    pub const MILLIS: Self = Self { unit_millis: 1, is_absolute: false };
    pub const UNIX_SECONDS: Self = Self { unit_millis: 1000, is_absolute: true };
    pub const UNIX_MILLIS: Self = Self { unit_millis: 1, is_absolute: true };

    /// Returns the format that the option `EX`, `PX`, `EXAT` or `PXAT` selects.
    pub fn from_option(option: &[u8]) -> Option<Self> {
        [("EX", Self::SECONDS), ("PX", Self::MILLIS), ("EXAT", Self::UNIX_SECONDS), ("PXAT", Self::UNIX_MILLIS)]
            .into_iter()
            .find(|(name, _)| option.eq_ignore_ascii_case(name.as_bytes()))
            .map(|(_, format)| format)
    }

    /// Converts `argument` to Unix milliseconds. Fails if it is less than `min_amount`, or if the result overflows.
    pub fn parse_expiry_time(
        self,
        command_name: &str,
        argument: &[u8],
        min_amount: i64,
        now_millis: u64,
    ) -> Result<u64, Abort> {
        let amount = parse_integer(argument)?;
        let origin_millis = self.get_origin_millis(now_millis);
        let expires_at = amount.checked_mul(self.unit_millis).and_then(|millis| millis.checked_add(origin_millis));

        match expires_at {
            Some(expires_at) if amount >= min_amount => Ok(expires_at.max(0) as u64),
            _ => Err(Abort::error(format!("ERR invalid expire time in '{command_name}' command"))),
        }
    }

    /// Converts `expires_at`, which must be after `now_millis`, to this format. Rounds to the nearest unit.
    pub fn convert_expiry_time(self, expires_at: u64, now_millis: u64) -> i64 {
        let unit_millis = self.unit_millis as u64;
        let offset_millis = expires_at - self.get_origin_millis(now_millis) as u64;
        ((offset_millis + unit_millis / 2) / unit_millis) as i64
    }

    fn get_origin_millis(self, now_millis: u64) -> i64 {
        if self.is_absolute { 0 } else { now_millis as i64 }
    }
}
