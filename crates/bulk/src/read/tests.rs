//! Tests of the CSV and JSON Lines readers.

use super::*;

/// Reads `contents` as the file `file_name`. Returns the records as space-separated `LINE:KEY=VALUE`, or the error
/// message without its leading path.
fn read_source(file_name: &str, contents: &[u8], key_column: &str, value_column: Option<&str>) -> String {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join(file_name);
    fs::write(&path, contents).unwrap();
    let options =
        SourceOptions { key: Some(key_column.into()), value: value_column.map(Into::into), ..SourceOptions::default() };
    let sources = Source::resolve_location(path.to_str().unwrap(), None).unwrap();

    let mut formatted_records = Vec::new();
    let result = sources[0].read_records(&options, directory.path(), &mut |line_number, record| {
        let key = String::from_utf8(record.key.to_vec()).unwrap();
        let value = String::from_utf8(record.value.unwrap().to_vec()).unwrap();
        formatted_records.push(format!("{line_number}:{key}={value}"));
        Ok(())
    });
    match result {
        Ok(_) => formatted_records.join(" "),
        Err(error) => format!("{error:#}").split_once(": ").unwrap().1.to_owned(),
    }
}

#[test]
fn csv_records_do_not_depend_on_encoding_delimiter_or_line_ending() {
    let plain_csv = "id,name\n007,\"Zoë, Z\"\n2,x\n";
    let utf16_csv: Vec<u8> =
        "\u{feff}id\tname\r\n007\tZoë, Z\r\n2\tx".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let variants = [
        plain_csv.into(),
        format!("\u{feff}{}", plain_csv.replace('\n', "\r\n")).into_bytes(),
        plain_csv.replace('\n', "\r").into(),
        "id;name;;\n007;Zoë, Z;;\n2;x;;\n;;;\n\n".into(),
        "id | name\n007 | Zoë, Z\n2 | x\nid | name\n".into(),
        utf16_csv,
    ];
    for contents in variants {
        let records = read_source("a.csv", &contents, "id", Some("name"));
        assert_eq!(records, "2:007=Zoë, Z 3:2=x", "{}", contents.escape_ascii());
    }
    assert_eq!(
        read_source("a.csv", b"sep=;\nz;id\n\"a\nb\";1\n\nc;2", "id", None),
        r#"3:1={"z":"a\nb","id":"1"} 6:2={"z":"c","id":"2"}"#
    );
}

#[test]
fn csv_errors_report_the_line_and_cause() {
    let cases: [(&[u8], &str); 10] = [
        (b"id,name\n1,a\n2,\"b\n3,c\n", "line 3: a quote is not closed"),
        (b"id,name\r\n1,a\r\n2,\"b\r\n3,c\r\n", "line 3: a quote is not closed"),
        (b"id,name\r\n1,a\r\n\r\n2,b,c\r\n", "line 4: the row has 3 cells, but the header has 2"),
        (b"id,name\n1,\"Al\n2,b\n3,\"Jr\"\n", "line 2: a quote is not closed, or text follows"),
        (b"", "the file is empty"),
        (b"id,name\n1\n", "line 2: the row has 1 cells"),
        (b"id,name\n,a", "line 2: key column \"id\" is empty"),
        (b"id,name\n1,Zo\xeb\n", "line 2: the text is not UTF-8"),
        (b"id,name,name\n", "line 1: two columns are named \"name\""),
        (
            b"Report\n\nid;name\n",
            "line 1: there is no column named \"id\", only \"Report\". Line 3 looks like the header; pass --skip-lines 2",
        ),
    ];
    for (contents, expected_prefix) in cases {
        let message = read_source("a.csv", contents, "id", Some("name"));
        assert!(message.starts_with(expected_prefix), "{message}");
    }
}

#[test]
fn json_lines_preserve_number_precision_and_errors_report_the_line_and_cause() {
    let rows = b"{\"id\": 12345678901234567890123, \"v\": {\"a\":1.10}}\r\n\n{\"v\":\"\\u00e9\",\"id\":\"b\"}";
    assert_eq!(read_source("a.jsonl", rows, "id", Some("v")), "1:12345678901234567890123={\"a\":1.10} 3:b=é");
    assert_eq!(read_source("a.jsonl", b" {\"id\":1} \n", "id", None), "1:1={\"id\":1}");

    let cases: [(&[u8], &str); 4] = [
        (b"{\"id\":1}\n{\"id\":null}", "line 2: column \"id\" is null"),
        (b"{\"id\":1}\n{\"id\":", "line 2: the line is not a JSON object"),
        (b"{\"ID\":1}", "line 1: there is no column named \"id\", only \"ID\""),
        (b"[\n{\"id\":1}\n]", "line 1: JSON Lines requires one complete object"),
    ];
    for (contents, expected_prefix) in cases {
        let message = read_source("a.json", contents, "id", None);
        assert!(message.starts_with(expected_prefix), "{message}");
    }
}

proptest::proptest! {
    #[test]
    fn rows_round_trip_through_csv_and_json_writers(
        rows in proptest::collection::vec(("[0-9][a-z\",;é ]{0,6}x", "x[a-z\",;|\t\né ]{0,12}x"), 1..8),
        delimiter in proptest::sample::select(&b",;\t"[..]),
    ) {
        let mut csv_writer = ::csv::WriterBuilder::new().delimiter(delimiter).from_writer(Vec::new());
        csv_writer.write_record(["id", "name"]).unwrap();
        let mut csv_line_number = 2;
        let mut expected_csv_records = Vec::new();
        let mut json_lines = String::new();
        let mut expected_json_records = Vec::new();
        for (row_index, (key, value)) in rows.iter().enumerate() {
            csv_writer.write_record([key, value]).unwrap();
            expected_csv_records.push(format!("{csv_line_number}:{key}={value}"));
            csv_line_number += value.lines().count();

            json_lines += &format!("{}\n", serde_json::json!({"id": key, "name": value}));
            expected_json_records.push(format!("{}:{key}={value}", row_index + 1));
        }

        let csv_records = read_source("a.csv", &csv_writer.into_inner().unwrap(), "id", Some("name"));
        proptest::prop_assert_eq!(csv_records, expected_csv_records.join(" "));
        let json_records = read_source("a.jsonl", json_lines.as_bytes(), "id", Some("name"));
        proptest::prop_assert_eq!(json_records, expected_json_records.join(" "));
    }
}
