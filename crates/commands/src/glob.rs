//! Redis glob patterns: `*`, `?`, `[a-z]`, `[^a]`, and `\` to escape the next byte.

use super::{Abort, Transaction};
use crate::limits;

/// Returns the bytes before the first metacharacter. Every match starts with them.
pub(crate) fn get_literal_prefix(pattern: &[u8]) -> &[u8] {
    let prefix_length = pattern.iter().position(|byte| b"*?[\\".contains(byte)).unwrap_or(pattern.len());
    &pattern[..prefix_length]
}

/// Matches `text` against `pattern`, and charges the matching steps against the read limit of `txn`.
pub(crate) fn is_match(txn: &mut Transaction<'_>, pattern: &[u8], text: &[u8]) -> Result<bool, Abort> {
    let mut total_cost = 0;
    let has_matched = is_match_within_budget(pattern, text, &mut |cost| {
        total_cost += cost;
        total_cost <= limits::MAX_TRANSACTION_BYTES
    });
    txn.charge_read_bytes(total_cost)?;
    Ok(has_matched)
}

/// Calls `try_charge` with the cost of each step, and returns `false` as soon as `try_charge` does.
pub(crate) fn is_match_within_budget(
    mut pattern: &[u8],
    mut text: &[u8],
    try_charge: &mut impl FnMut(usize) -> bool,
) -> bool {
    // The pattern after the most recent `*`, and the text at which it was last tried. Backtracking to earlier stars
    // is never necessary, so matching takes at most quadratic time.
    let mut backtrack_point: Option<(&[u8], &[u8])> = None;
    loop {
        let step_cost = if pattern.starts_with(b"[") { pattern.len() } else { 1 };
        if !try_charge(step_cost) {
            return false;
        }

        if let [b'*', pattern_after_star @ ..] = pattern {
            if pattern_after_star.is_empty() {
                return true;
            }
            pattern = pattern_after_star;
            backtrack_point = Some((pattern, text));
            continue;
        }

        let Some((&byte, remaining_text)) = text.split_first() else { return pattern.is_empty() };
        if let Some(remaining_pattern) = match_first_token(pattern, byte) {
            pattern = remaining_pattern;
            text = remaining_text;
        } else if let Some((pattern_after_star, [_, retry_text @ ..])) = backtrack_point {
            // The star consumes one more byte.
            pattern = pattern_after_star;
            text = retry_text;
            backtrack_point = Some((pattern, text));
        } else {
            return false;
        }
    }
}

/// Returns the rest of `pattern` if its first token matches `byte`.
fn match_first_token(pattern: &[u8], byte: u8) -> Option<&[u8]> {
    let (mut class, is_negated) = match pattern {
        [] => return None,
        [b'?', rest @ ..] => return Some(rest),
        [b'[', b'^', class @ ..] => (class, true),
        [b'[', class @ ..] => (class, false),
        [b'\\', literal, rest @ ..] | [literal, rest @ ..] => return (*literal == byte).then_some(rest),
    };

    let mut is_in_class = false;
    loop {
        let (range_start, range_end, rest) = match class {
            [] => return (is_in_class != is_negated).then_some(class),
            [b'\\', literal, rest @ ..] => (literal, literal, rest),
            [b']', rest @ ..] => return (is_in_class != is_negated).then_some(rest),
            [range_start, b'-', range_end, rest @ ..] => (range_start, range_end, rest),
            [literal, rest @ ..] => (literal, literal, rest),
        };
        // The bounds of a range may be in either order.
        is_in_class |= (*range_start.min(range_end)..=*range_start.max(range_end)).contains(&byte);
        class = rest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The reference implementation. It backtracks to every star, so it takes exponential time.
    fn is_match_by_brute_force(pattern: &[u8], text: &[u8]) -> bool {
        match (pattern, text) {
            ([b'*', rest @ ..], _) => (0..=text.len()).any(|offset| is_match_by_brute_force(rest, &text[offset..])),
            (_, [byte, remaining_text @ ..]) => {
                match_first_token(pattern, *byte).is_some_and(|rest| is_match_by_brute_force(rest, remaining_text))
            }
            (_, []) => pattern.is_empty(),
        }
    }

    proptest::proptest! {
        #[test]
        fn backtracking_to_the_last_star_agrees_with_brute_force(
            pattern in r"(a|b|\*|\*|\?|\[|\]|\^|-|\\){0,7}",
            text in "[ab*]{0,4}",
        ) {
            let pattern = pattern.as_bytes();
            let text = text.as_bytes();
            let has_matched = is_match_within_budget(pattern, text, &mut |_| true);
            assert_eq!(has_matched, is_match_by_brute_force(pattern, text));
            assert!(!has_matched || text.starts_with(get_literal_prefix(pattern)));
        }
    }
}
