//! `LCS`: the longest common subsequence of two strings.

use bytes::Bytes;
use drystone_encoding::record::Body;

use crate::Reply;
use crate::{Abort, Transaction, parse_integer};

#[derive(Default)]
struct LcsOptions {
    /// `IDX`
    returns_indexes: bool,
    /// `LEN`
    returns_length: bool,
    /// `WITHMATCHLEN`
    includes_match_length: bool,
    /// `MINMATCHLEN`
    min_match_length: usize,
}

impl LcsOptions {
    fn parse(args: &[Bytes]) -> Result<Self, Abort> {
        let mut options = Self::default();
        let mut args = args.iter();
        while let Some(option) = args.next() {
            match &option.to_ascii_uppercase()[..] {
                b"IDX" => options.returns_indexes = true,
                b"LEN" => options.returns_length = true,
                b"WITHMATCHLEN" => options.includes_match_length = true,
                b"MINMATCHLEN" => {
                    let operand = args.next().ok_or_else(Abort::syntax_error)?;
                    options.min_match_length = parse_integer(operand)?.max(0) as usize;
                }
                _ => return Err(Abort::syntax_error()),
            }
        }

        if options.returns_indexes && options.returns_length {
            return Err(Abort::error("ERR If you want both the length and indexes, please just use IDX."));
        }
        Ok(options)
    }
}

pub(super) fn handle_lcs(txn: &mut Transaction<'_>, args: &[Bytes]) -> Result<Reply, Abort> {
    let left = get_string_or_empty(txn, &args[0])?;
    let right = get_string_or_empty(txn, &args[1])?;
    let options = LcsOptions::parse(&args[2..])?;

    let table_bytes = (left.len() + 1) * (right.len() + 1) * size_of::<u32>();
    txn.charge_read_bytes(table_bytes)?;
    let index_pairs = find_subsequence_indexes(&left, &right);

    if options.returns_indexes {
        let matches: Reply = index_pairs
            .chunk_by(|pair, preceding_pair| *pair == (preceding_pair.0 + 1, preceding_pair.1 + 1))
            .filter(|match_pairs| match_pairs.len() >= options.min_match_length)
            .map(|match_pairs| build_match_reply(match_pairs, options.includes_match_length))
            .collect();
        Ok(Reply::from_fields([("matches", matches), ("len", Reply::from(index_pairs.len()))]))
    } else if options.returns_length {
        Ok(Reply::from(index_pairs.len()))
    } else {
        Ok(Reply::Bulk(index_pairs.iter().rev().map(|(left_index, _)| left[*left_index]).collect()))
    }
}

fn get_string_or_empty(txn: &mut Transaction<'_>, key: &[u8]) -> Result<Bytes, Abort> {
    match txn.get_item(key)?.map(|item| item.body) {
        Some(Body::Hash { .. }) => Err(Abort::error("ERR The specified keys must contain string values")),
        Some(Body::String(data)) => Ok(data),
        None => Ok(Bytes::new()),
    }
}

/// Describes one contiguous match as its inclusive range in each string. `index_pairs` is in descending order.
fn build_match_reply(index_pairs: &[(usize, usize)], includes_match_length: bool) -> Reply {
    let (left_end, right_end) = index_pairs[0];
    let (left_start, right_start) = index_pairs[index_pairs.len() - 1];

    let mut elements = vec![
        Reply::Array(vec![Reply::from(left_start), Reply::from(left_end)]),
        Reply::Array(vec![Reply::from(right_start), Reply::from(right_end)]),
    ];
    if includes_match_length {
        elements.push(Reply::from(index_pairs.len()));
    }
    Reply::Array(elements)
}

/// Returns the indexes in `left` and `right` of each byte of the subsequence, in descending order.
fn find_subsequence_indexes(left: &[u8], right: &[u8]) -> Vec<(usize, usize)> {
    // The cell at (`row`, `column`) holds the LCS length of `left[..row]` and `right[..column]`.
    let get_cell_index = |row: usize, column: usize| row * (right.len() + 1) + column;
    let mut lengths = vec![0_u32; (left.len() + 1) * (right.len() + 1)];
    for (row, left_byte) in left.iter().enumerate() {
        for (column, right_byte) in right.iter().enumerate() {
            lengths[get_cell_index(row + 1, column + 1)] = if left_byte == right_byte {
                lengths[get_cell_index(row, column)] + 1
            } else {
                lengths[get_cell_index(row, column + 1)].max(lengths[get_cell_index(row + 1, column)])
            };
        }
    }

    let mut index_pairs = Vec::new();
    let mut row = left.len();
    let mut column = right.len();
    while row > 0 && column > 0 {
        if left[row - 1] == right[column - 1] {
            row -= 1;
            column -= 1;
            index_pairs.push((row, column));
        } else if lengths[get_cell_index(row - 1, column)] > lengths[get_cell_index(row, column - 1)] {
            row -= 1;
        } else {
            column -= 1;
        }
    }
    index_pairs
}
