//! The JSON Lines format of an export. Data that is not UTF-8 is base64-encoded, in a field with the suffix `_base64`.
//!
//! ```text
//! {"key":"a","value":"1","expires_at":1800000000000}
//! {"key_base64":"/w==","fields":{"name":"Ada"}}
//! ```

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::{self, Write};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use drystone_protocol::bulk::{Field, Record};
use serde::{Deserialize, Serialize};

/// An `expires_at` of at most this value (March 1973 in milliseconds) is rejected, as it is probably in seconds.
const MAX_IMPLAUSIBLE_EXPIRY_MILLIS: u64 = 100_000_000_000;

type Text<'a> = Cow<'a, str>;

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ExportLine<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<Text<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    key_base64: Option<Text<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<Text<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    value_base64: Option<Text<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    fields: Option<BTreeMap<Text<'a>, Text<'a>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    fields_base64: Option<BTreeMap<Text<'a>, Text<'a>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    expires_at: Option<u64>,
}

/// Appends `record` to `output` as one line.
pub fn write_record(record: &Record, output: &mut Vec<u8>) -> io::Result<()> {
    let mut line = ExportLine { expires_at: record.expires_at, ..ExportLine::default() };
    line.key = as_utf8(&record.key);
    if line.key.is_none() {
        line.key_base64 = Some(encode_base64(&record.key));
    }

    if let Some(value) = &record.value {
        line.value = as_utf8(value);
        if line.value.is_none() {
            line.value_base64 = Some(encode_base64(value));
        }
    } else {
        // If any field's name or value is not UTF-8, all fields are base64-encoded.
        line.fields = record.fields.iter().map(|field| as_utf8(&field.name).zip(as_utf8(&field.value))).collect();
        if line.fields.is_none() {
            let encoded_fields =
                record.fields.iter().map(|field| (encode_base64(&field.name), encode_base64(&field.value)));
            line.fields_base64 = Some(encoded_fields.collect());
        }
    }

    serde_json::to_writer(&mut *output, &line)?;
    writeln!(output)
}

pub fn parse_record(text: &str) -> Result<Record> {
    let line: ExportLine<'_> = serde_json::from_str(text)
        .context("the line is not in the export format; pass --key to read other JSON objects")?;
    ensure!(
        line.expires_at.is_none_or(|expires_at| expires_at > MAX_IMPLAUSIBLE_EXPIRY_MILLIS),
        "expires_at is too small to be a Unix time in milliseconds"
    );
    let key =
        decode_plain_or_base64("key", line.key, line.key_base64)?.context("the line has neither key nor key_base64")?;
    let value = decode_plain_or_base64("value", line.value, line.value_base64)?;

    let mut fields = Vec::new();
    for (name, value) in line.fields.into_iter().flatten() {
        fields.push(Field { name: into_bytes(name), value: into_bytes(value) });
    }
    for (name, value) in line.fields_base64.into_iter().flatten() {
        fields.push(Field { name: decode_base64(&name)?, value: decode_base64(&value)? });
    }
    ensure!(value.is_some() == fields.is_empty(), "the line must have either a value or at least one field, not both");
    Ok(Record { key, value, expires_at: line.expires_at, fields, is_continuation: false })
}

/// Decodes whichever of the JSON fields `NAME` and `NAME_base64` is present.
fn decode_plain_or_base64(
    name: &str,
    plain_text: Option<Text<'_>>,
    base64_text: Option<Text<'_>>,
) -> Result<Option<Bytes>> {
    match (plain_text, base64_text) {
        (Some(_), Some(_)) => bail!("the line has both {name} and {name}_base64"),
        (None, Some(base64_text)) => decode_base64(&base64_text).map(Some),
        (plain_text, None) => Ok(plain_text.map(into_bytes)),
    }
}

fn as_utf8(bytes: &[u8]) -> Option<Text<'_>> {
    str::from_utf8(bytes).ok().map(Cow::from)
}

fn into_bytes(text: Text<'_>) -> Bytes {
    text.into_owned().into()
}

fn encode_base64(bytes: &[u8]) -> Text<'static> {
    BASE64_STANDARD.encode(bytes).into()
}

fn decode_base64(text: &str) -> Result<Bytes> {
    Ok(BASE64_STANDARD.decode(text).context("a _base64 field contains invalid base64")?.into())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_record_round_trips(
            key in prop_oneof![any::<Vec<u8>>(), any::<String>().prop_map(String::into_bytes)],
            value: Vec<u8>,
            fields: BTreeMap<Vec<u8>, Vec<u8>>,
            expires_at in prop::option::of(1_u64 << 40..),
        ) {
            let fields: Vec<Field> =
                fields.into_iter().map(|(name, value)| Field { name: name.into(), value: value.into() }).collect();
            let value: Option<Bytes> = fields.is_empty().then(|| value.into());
            let record = Record { key: key.into(), value, expires_at, fields, is_continuation: false };
            let mut line = Vec::new();
            write_record(&record, &mut line).unwrap();
            prop_assert_eq!(line.iter().filter(|byte| **byte == b'\n').count(), 1);

            let mut parsed_record = parse_record(str::from_utf8(&line).unwrap()).unwrap();
            parsed_record.fields.sort_by(|left, right| left.name.cmp(&right.name));
            prop_assert_eq!(parsed_record, record);
        }
    }
}
