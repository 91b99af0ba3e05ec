//! Measures the commands that transfer a whole table: import, export, backup, restore and batch load.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::time::Instant;

use drystone_localstack_tests::Cluster;

use crate::{RUN_COUNT, get_elapsed_millis, report_metric};

const COMMAND_LINES: [&str; 8] = [
    "import default rows.csv --key k --value v",
    "export default --output rows.jsonl",
    "backup now",
    "backup verify",
    "backup restore --table default --as same",
    "backup restore --table default --as cut --partitions 5",
    "batch build rows.csv --key k --value v --partitions 16 --output v1",
    "batch load scores v1",
];

pub async fn run_benchmark() -> bool {
    for (row_count, value_bytes) in [(1000, 100), (2_000_000, 100), (20_000, 10_000)] {
        println!("\nTime for {row_count} rows of {value_bytes} bytes, in ms ({RUN_COUNT} runs)");
        let mut millis_by_command = COMMAND_LINES.map(|_| Vec::new());
        for _ in 0..RUN_COUNT {
            let cluster = Cluster::start(&[]).await;
            write_random_csv(&cluster.get_path("rows.csv"), row_count, value_bytes);

            for (command_line, elapsed_millis) in COMMAND_LINES.iter().zip(&mut millis_by_command) {
                let start_time = Instant::now();
                cluster.run_cli(command_line).await;
                elapsed_millis.push(get_elapsed_millis(start_time));
            }
        }

        for (command_line, elapsed_millis) in COMMAND_LINES.iter().zip(millis_by_command) {
            report_metric(&format!("{command_line:.44}"), &elapsed_millis, None);
        }
    }
    true
}

fn write_random_csv(path: &Path, row_count: usize, value_bytes: usize) {
    let mut writer = BufWriter::new(File::create(path).unwrap());
    writeln!(writer, "k,v").unwrap();
    for row_index in 0..row_count {
        let value: String = (0..value_bytes).map(|_| fastrand::alphanumeric()).collect();
        writeln!(writer, "key:{row_index},{value}").unwrap();
    }
    writer.flush().unwrap();
}
