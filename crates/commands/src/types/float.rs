//! Floating-point arithmetic that matches Valkey, which adds in x86's 80-bit `long double` and prints 17 decimal
//! places. With that precision, 0.1 + 0.2 prints as 0.3.

use num_bigint::BigUint;
use rustc_apfloat::ieee::X87DoubleExtended;
use rustc_apfloat::{Float as _, Round, Status};

const DECIMAL_PLACES: usize = 17;
/// Input of this length or longer is rejected.
const TEXT_LENGTH_LIMIT: usize = 5 << 10;
const EXPONENT_MASK: i64 = 0x7fff;
const EXPONENT_BIAS: i64 = 16_383;
/// The 64-bit significand has an explicit integer bit, followed by this many fraction bits.
const FRACTION_BITS: i64 = 63;

#[derive(Clone, Copy)]
pub(super) struct LongDouble(X87DoubleExtended);

impl LongDouble {
    /// Parses a decimal or hexadecimal number, or an infinity. Rejects NaN, overflow, and underflow to zero.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let text = str::from_utf8(text).ok().filter(|text| text.len() < TEXT_LENGTH_LIMIT)?;

        let unsigned_text = text.trim_start_matches(['+', '-']);
        let is_hexadecimal = unsigned_text.get(..2).is_some_and(|prefix| prefix.eq_ignore_ascii_case("0x"));
        if is_hexadecimal {
            // `rustc_apfloat` requires a binary exponent, which is optional in C.
            let has_exponent = text.contains(['p', 'P']);
            return if has_exponent { Self::parse_finite(text) } else { Self::parse_finite(&format!("{text}p0")) };
        }

        // Parsing as `f64` validates the syntax. The only valid non-NaN inputs without digits are infinities.
        let approximation = text.parse::<f64>().ok().filter(|number| !number.is_nan())?;
        if !text.bytes().any(|byte| byte.is_ascii_digit()) {
            let infinity = X87DoubleExtended::INFINITY;
            return Some(Self(if approximation < 0.0 { -infinity } else { infinity }));
        }
        Self::parse_finite(text)
    }

    fn parse_finite(text: &str) -> Option<Self> {
        let result = X87DoubleExtended::from_str_r(text, Round::NearestTiesToEven).ok()?;
        let has_underflowed_to_zero = result.status.contains(Status::UNDERFLOW) && result.value.is_zero();
        (result.value.is_finite() && !has_underflowed_to_zero).then_some(Self(result.value))
    }

    pub fn is_finite(self) -> bool {
        self.0.is_finite()
    }

    /// Returns `self + addend` as decimal text without trailing zeros, or `None` if the sum is infinite or NaN.
    pub fn format_sum(self, addend: Self) -> Option<String> {
        let sum = (self.0 + addend.0).value;
        if !sum.is_finite() {
            return None;
        }

        // The magnitude is `significand * 2^exponent`. Subnormals use the exponent of the smallest normal number.
        let bits = sum.to_bits();
        let significand = BigUint::from(bits as u64);
        let exponent = ((bits >> 64) as i64 & EXPONENT_MASK).max(1) - EXPONENT_BIAS - FRACTION_BITS;

        let scaled_significand = significand * BigUint::from(10_u8).pow(DECIMAL_PLACES as u32);
        let scaled_magnitude = if exponent >= 0 {
            scaled_significand << exponent
        } else {
            shift_right_rounding_to_even(&scaled_significand, -exponent as u64)
        };

        let digits = format!("{scaled_magnitude:0>width$}", width = DECIMAL_PLACES + 1);
        let (integer_digits, fraction_digits) = digits.split_at(digits.len() - DECIMAL_PLACES);
        let fraction_digits = fraction_digits.trim_end_matches('0');
        let sign = if sum.is_negative() && scaled_magnitude != BigUint::ZERO { "-" } else { "" };
        let decimal_point = if fraction_digits.is_empty() { "" } else { "." };
        Some(format!("{sign}{integer_digits}{decimal_point}{fraction_digits}"))
    }
}

/// Divides `number` by `2^bit_count`, rounding to the nearest integer with ties to even.
fn shift_right_rounding_to_even(number: &BigUint, bit_count: u64) -> BigUint {
    let is_tie = number.trailing_zeros() == Some(bit_count - 1);
    let should_round_up = number.bit(bit_count - 1) && (!is_tie || number.bit(bit_count));
    (number >> bit_count) + u8::from(should_round_up)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_number(number: i32) -> LongDouble {
        LongDouble::parse(number.to_string().as_bytes()).unwrap()
    }

    proptest::proptest! {
        #[test]
        fn integers_add_exactly(left: i32, right: i32) {
            let expected_sum = (i64::from(left) + i64::from(right)).to_string();
            assert_eq!(parse_number(left).format_sum(parse_number(right)), Some(expected_sum));
        }

        #[test]
        fn formatted_sums_parse_as_finite_numbers(text in "[-+]{0,2}(0x)?[0-9a.]{0,5}([ep][-+]?[0-9]{0,12})?") {
            let sum = LongDouble::parse(text.as_bytes()).and_then(|number| number.format_sum(number));
            assert!(sum.is_none_or(|sum| LongDouble::parse(sum.as_bytes()).is_some_and(LongDouble::is_finite)));
        }
    }
}
