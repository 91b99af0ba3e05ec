//! Reads Parquet. String and binary cells are stored unchanged, and other types in their JSON representation.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use drystone_protocol::bulk::Record;
use parquet::basic::{LogicalType, TimeUnit};
use parquet::column::reader::ColumnReader;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::reader::{FileReader, RowGroupReader, SerializedFileReader};
use parquet::record::Field;
use parquet::schema::types::{Type, TypePtr};
use serde_json::Value;

use super::{RecordSink, SourceOptions, encode_json_object};

/// `path_columns` holds the `(column, value)` pairs from the names of the parent directories. Those that are not in
/// the file's schema are appended to every row.
pub fn read_records(
    path: &Path,
    path_columns: &[(String, String)],
    options: &SourceOptions,
    sink: RecordSink<'_>,
) -> Result<()> {
    let reader = SerializedFileReader::new(File::open(path)?)?;
    let schema = reader.metadata().file_metadata().schema();
    let mut columns = schema.get_fields().to_vec();
    let path_columns: Vec<_> =
        path_columns.iter().filter(|(name, _)| columns.iter().all(|column| column.name() != name)).collect();
    let find_column_indexes = |columns: &[TypePtr]| {
        let mut column_names: Vec<&str> = columns.iter().map(|column| column.name()).collect();
        column_names.extend(path_columns.iter().map(|(name, _)| name.as_str()));
        options.find_column_indexes(&column_names)
    };

    // If the key and value columns are both in the file, only those columns are decoded.
    if let (key_index, Some(value_index)) = find_column_indexes(&columns)?
        && key_index.max(value_index) < columns.len()
    {
        columns = vec![columns[key_index].clone(), columns[value_index].clone()];
        columns.dedup();
    }
    let (key_index, value_index) = find_column_indexes(&columns)?;
    let projection = Type::group_type_builder(schema.name()).with_fields(columns.clone()).build()?;

    let mut row_number = 0;
    for row_group_index in 0..reader.num_row_groups() {
        let row_group = reader.get_row_group(row_group_index)?;
        let mut int96_columns: Vec<_> =
            columns.iter().map(|column| read_int96_micros(&*row_group, column.name())).collect::<Result<_>>()?;
        for row in row_group.get_row_iter(Some(projection.clone()))? {
            row_number += 1;
            let mut cells = row.with_context(|| format!("row {row_number}"))?.into_columns();

            // The row API returns nanosecond timestamps as integers, and truncates INT96 timestamps to milliseconds.
            for (((_, cell), column), int96_micros) in cells.iter_mut().zip(&columns).zip(&mut int96_columns) {
                match *cell {
                    Field::Long(nanos) if is_nanosecond_timestamp(column) => *cell = format_nanosecond_timestamp(nanos),
                    Field::TimestampMillis(_) if let Some(micros) = int96_micros.next() => {
                        *cell = Field::TimestampMicros(micros)
                    }
                    _ => {}
                }
            }
            cells.extend(path_columns.iter().map(|(name, value)| (name.clone(), Field::Str(value.clone()))));

            let record = build_record(&cells, key_index, value_index).with_context(|| format!("row {row_number}"))?;
            sink(row_number, record)?;
        }
    }
    Ok(())
}

fn is_nanosecond_timestamp(column: &Type) -> bool {
    let logical_type = column.get_basic_info().logical_type_ref();
    matches!(logical_type, Some(LogicalType::Timestamp(timestamp)) if timestamp.unit == TimeUnit::NANOS)
}

/// Returns the non-null values of an INT96 column, which Spark uses for timestamps, in microseconds. The iterator is
/// empty for a column of any other type.
fn read_int96_micros(row_group: &dyn RowGroupReader, column_name: &str) -> Result<std::vec::IntoIter<i64>> {
    let metadata = row_group.metadata();
    let is_requested_column = |column: &ColumnChunkMetaData| {
        column.column_type() == parquet::basic::Type::INT96 && column.column_path().parts() == [column_name]
    };

    let mut values = Vec::new();
    let mut definition_levels = Vec::new();
    if let Some(column_index) = metadata.columns().iter().position(is_requested_column)
        && let ColumnReader::Int96ColumnReader(mut reader) = row_group.get_column_reader(column_index)?
    {
        reader.read_records(metadata.num_rows().try_into()?, Some(&mut definition_levels), None, &mut values)?;
    }
    Ok(values.iter().map(|value| value.to_micros()).collect::<Vec<_>>().into_iter())
}

/// Formats `unix_nanos` like a microsecond timestamp, with three more digits unless they are zero.
fn format_nanosecond_timestamp(unix_nanos: i64) -> Field {
    let text = Field::TimestampMicros(unix_nanos.div_euclid(1000)).to_string();
    let remainder_nanos = unix_nanos.rem_euclid(1000);
    Field::Str(if remainder_nanos == 0 { text } else { text.replace(" +", &format!("{remainder_nanos:03} +")) })
}

fn build_record(cells: &[(String, Field)], key_index: usize, value_index: Option<usize>) -> Result<Record> {
    let key = encode_cell(&cells[key_index])?;
    let value = match value_index {
        Some(index) => encode_cell(&cells[index])?,
        None => Bytes::from(encode_json_object(cells.iter().map(|(name, cell)| (name.as_str(), to_json(cell))))?),
    };
    ensure!(!key.is_empty(), "key column {:?} is empty", cells[key_index].0);
    Ok(Record::new_string(key, value))
}

fn encode_cell((column_name, cell): &(String, Field)) -> Result<Bytes> {
    match cell {
        Field::Str(text) => Ok(Bytes::copy_from_slice(text.as_bytes())),
        Field::Bytes(bytes) => Ok(Bytes::copy_from_slice(bytes.data())),
        _ => match to_json(cell) {
            Value::Null => bail!("column {column_name:?} is null"),
            Value::String(text) => Ok(text.into()),
            json => Ok(json.to_string().into()),
        },
    }
}

fn to_json(cell: &Field) -> Value {
    match cell {
        // Converting through text keeps the `f32` 0.1 as 0.1. A cast to `f64` would print 0.10000000149011612.
        Field::Float(number) => to_json(&Field::Double(number.to_string().parse().expect("an f32 parses as an f64"))),
        Field::Double(number) if !number.is_finite() => number.to_string().into(),
        Field::Decimal(_) => cell.to_string().trim_end_matches('.').into(),
        Field::ListInternal(list) => list.elements().iter().map(to_json).collect(),
        Field::Group(row) => row.get_column_iter().map(|(name, cell)| (name.clone(), to_json(cell))).collect(),
        _ => cell.to_json_value(),
    }
}
