//! The RocksDB options that a table can set. None of them can cause data loss, and all can change on an open store.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use bytesize::ByteSize;

/// The values that an option accepts.
enum ValueType {
    /// Pairs of a user-facing name and the corresponding RocksDB name.
    Choice(&'static [(&'static str, &'static str)]),
    Bytes(RangeInclusive<u64>),
    Count(RangeInclusive<u64>),
}

const COMPRESSION_CHOICES: ValueType =
    ValueType::Choice(&[("none", "kNoCompression"), ("lz4", "kLZ4Compression"), ("zstd", "kZSTD")]);

/// The name, default value and type of each option.
const OPTIONS: [(&str, &str, ValueType); 5] = [
    ("compression", "lz4", COMPRESSION_CHOICES),
    ("block_size", "4KiB", ValueType::Bytes(1 << 10..=1 << 20)),
    ("write_buffer_size", "64MiB", ValueType::Bytes(1 << 20..=1 << 30)),
    ("target_file_size_base", "64MiB", ValueType::Bytes(1 << 20..=1 << 30)),
    ("level0_file_num_compaction_trigger", "4", ValueType::Count(1..=16)),
];

/// Validates `overrides`, and returns every option in the format of RocksDB's `SetOptions`. An option that is not in
/// `overrides` has its default value.
pub fn to_rocksdb_options(overrides: &BTreeMap<String, String>) -> Result<Vec<(&'static str, String)>, String> {
    let option_names = OPTIONS.map(|(name, ..)| name);
    if let Some(unknown_name) = overrides.keys().find(|name| !option_names.contains(&name.as_str())) {
        return Err(format!("{unknown_name:?} is not an option: choose from {}", option_names.join(", ")));
    }

    let mut rocksdb_options = Vec::with_capacity(option_names.len());
    for (name, default_value, value_type) in OPTIONS {
        let text = overrides.get(name).map_or(default_value, String::as_str);
        let value = value_type.parse_value(text).map_err(|constraint| format!("{name} must be {constraint}"))?;
        if name == "block_size" {
            rocksdb_options.push(("block_based_table_factory", format!("{{block_size={value}}}")));
        } else {
            rocksdb_options.push((name, value));
        }
    }
    Ok(rocksdb_options)
}

impl ValueType {
    /// Converts `text` to RocksDB's syntax. The error describes the accepted values.
    fn parse_value(&self, text: &str) -> Result<String, String> {
        match self {
            Self::Choice(choices) => match choices.iter().find(|(name, _)| *name == text) {
                Some((_, rocksdb_name)) => Ok((*rocksdb_name).to_owned()),
                None => {
                    let names: Vec<&str> = choices.iter().map(|(name, _)| *name).collect();
                    Err(format!("one of {}", names.join(", ")))
                }
            },
            Self::Bytes(range) => match text.parse::<ByteSize>() {
                Ok(size) if range.contains(&size.as_u64()) => Ok(size.as_u64().to_string()),
                _ => Err(format!("a size from {} to {}", ByteSize(*range.start()), ByteSize(*range.end()))),
            },
            Self::Count(range) => match text.parse::<u64>() {
                Ok(count) if range.contains(&count) => Ok(count.to_string()),
                _ => Err(format!("from {} to {}", range.start(), range.end())),
            },
        }
    }
}
