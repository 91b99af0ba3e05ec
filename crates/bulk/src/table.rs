//! Imports into and exports from a running table. Every request is idempotent, so a failover only causes retries.

use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use backon::{BackoffBuilder, ExponentialBuilder};
use bytes::Bytes;
use drystone_client::{Login, Response, Router, RouterError};
use drystone_protocol::bulk::{EXPORT_COMMAND, IMPORT_COMMAND, Record, RecordBatch};
use drystone_protocol::slot;
use futures::future::try_join_all;
use prost::Message;
use tokio::sync::{Mutex, mpsc};

use crate::redis::FieldCollector;
use crate::{ProgressCallback, SortedRecords, export_format};

/// A batch of this size occupies the master's event loop for about a millisecond.
const MAX_BATCH_BYTES: usize = 256 << 10;
const MAX_BATCH_RECORDS: usize = 2000;
/// An export worker writes its output buffer once it exceeds this size, and at the end of each page.
const MAX_EXPORT_BUFFER_BYTES: usize = 8 * MAX_BATCH_BYTES;
const WORKER_COUNT: usize = 8;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(25);
/// A request is not retried once this time has passed since its first attempt.
const RETRY_TIMEOUT: Duration = Duration::from_mins(2);
const RETRY_BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(20))
    .with_max_delay(Duration::from_millis(50))
    .with_jitter()
    .without_max_times();

/// The connection parameters for one table.
pub struct TableEndpoint {
    /// Comma-separated host addresses.
    pub hosts: String,
    pub login: Login,
    pub partition_count: u32,
}

/// Batches that one worker must send in order to the partition that owns `slot`.
struct ImportTask {
    slot: u16,
    batches: Vec<RecordBatch>,
}

/// Writes `records` to `table`, overwriting existing keys with the same names. Returns the number of keys written.
pub async fn import_records(
    records: SortedRecords,
    table: &TableEndpoint,
    on_progress: ProgressCallback,
) -> Result<u64> {
    let (task_sender, task_receiver) = mpsc::channel(WORKER_COUNT);
    let partition_count = table.partition_count;
    let producer = tokio::task::spawn_blocking(move || {
        build_import_tasks(&records, partition_count, &|task| Ok(task_sender.blocking_send(task)?))
    });

    let task_receiver = Mutex::new(task_receiver);
    let run_worker = async |_| {
        let mut router = table.create_router();
        let mut key_count: u64 = 0;
        loop {
            let Some(ImportTask { slot, batches }) = task_receiver.lock().await.recv().await else {
                return anyhow::Ok(key_count);
            };
            let slot_text = slot.to_string();
            for batch in batches {
                let payload = batch.encode_to_vec();
                call_with_retry(&mut router, slot, &[IMPORT_COMMAND.as_bytes(), slot_text.as_bytes(), &payload])
                    .await?;

                let batch_key_count = batch.records.iter().filter(|record| !record.is_continuation).count() as u64;
                on_progress(batch_key_count);
                key_count += batch_key_count;
            }
        }
    };
    let key_counts = try_join_all((0..WORKER_COUNT).map(&run_worker)).await?;
    producer.await??;
    Ok(key_counts.into_iter().sum())
}

/// Writes every key of `table` to `output` as a line in the export format. Returns the number of keys.
pub async fn export_table(
    table: &TableEndpoint,
    output: &mut (dyn Write + Send),
    on_progress: ProgressCallback,
) -> Result<u64> {
    let pending_partitions = Mutex::new(0..table.partition_count);
    let output = Mutex::new(output);
    let run_worker = async |_| {
        let mut router = table.create_router();
        let mut key_count: u64 = 0;
        loop {
            let Some(partition_number) = pending_partitions.lock().await.next() else { return anyhow::Ok(key_count) };
            let slot = *slot::get_slot_range(partition_number, table.partition_count).start();
            let slot_text = slot.to_string();

            // The first cursor is empty, and the last page returns a null cursor.
            let mut next_cursor = Response::Bulk(Bytes::new());
            while let Response::Bulk(cursor) = next_cursor {
                let response = call_with_retry(
                    &mut router,
                    slot,
                    &[EXPORT_COMMAND.as_bytes(), slot_text.as_bytes(), &cursor, b""],
                )
                .await?;
                let Some([response_cursor, Response::Bulk(page)]) = response.as_array() else {
                    bail!(
                        "invalid {EXPORT_COMMAND} response for partition {partition_number}: \
                         expected a cursor and records"
                    )
                };

                let mut buffer = Vec::with_capacity(2 * page.len());
                let previous_key_count = key_count;
                for mut record in RecordBatch::decode(page.clone())?.records {
                    if record.value.is_some() || fetch_hash_fields(&mut router, &mut record).await? {
                        export_format::write_record(&record, &mut buffer)?;
                        key_count += 1;
                    }
                    if buffer.len() > MAX_EXPORT_BUFFER_BYTES {
                        output.lock().await.write_all(&std::mem::take(&mut buffer))?;
                    }
                }
                output.lock().await.write_all(&buffer)?;
                on_progress(key_count - previous_key_count);
                next_cursor = response_cursor.clone();
            }
        }
    };
    let key_counts = try_join_all((0..WORKER_COUNT).map(&run_worker)).await?;
    Ok(key_counts.into_iter().sum())
}

impl TableEndpoint {
    fn create_router(&self) -> Router {
        Router::new(&self.hosts, REQUEST_TIMEOUT).with_login(self.login.clone())
    }
}

impl ImportTask {
    fn from_records(slot: u16, records: Vec<Record>) -> Self {
        Self { slot, batches: vec![RecordBatch { records }] }
    }
}

/// Groups `records` into batches that each belong to one partition, and passes them to `send_task`.
fn build_import_tasks(
    records: &SortedRecords,
    partition_count: u32,
    send_task: &dyn Fn(ImportTask) -> Result<()>,
) -> Result<()> {
    let mut batch_records: Vec<Record> = Vec::new();
    let mut batch_bytes: usize = 0;
    let mut batch_slot: u16 = 0;
    records.visit_records(|slot, record| {
        let record_bytes = record.encoded_len();
        let is_same_partition = slot::get_partition_number(slot, partition_count)
            == slot::get_partition_number(batch_slot, partition_count);
        let is_batch_full = batch_bytes + record_bytes > MAX_BATCH_BYTES || batch_records.len() >= MAX_BATCH_RECORDS;
        if !batch_records.is_empty() && (!is_same_partition || is_batch_full) {
            send_task(ImportTask::from_records(batch_slot, std::mem::take(&mut batch_records)))?;
            batch_bytes = 0;
        }

        if record_bytes > MAX_BATCH_BYTES && record.fields.len() > 1 {
            return send_task(ImportTask { slot, batches: split_hash(record) });
        }
        batch_records.push(record);
        batch_bytes += record_bytes;
        batch_slot = slot;
        Ok(())
    })?;

    if !batch_records.is_empty() {
        send_task(ImportTask::from_records(batch_slot, batch_records))?;
    }
    Ok(())
}

/// Splits a large hash into batches of one record each. Every record after the first has `is_continuation` set.
fn split_hash(mut hash: Record) -> Vec<RecordBatch> {
    let mut batches: Vec<RecordBatch> = Vec::new();
    let mut batch_bytes: usize = 0;
    for field in std::mem::take(&mut hash.fields) {
        // A field's stored key includes the key of its hash.
        let field_bytes = field.encoded_len() + hash.key.len() + 16;
        if batches.is_empty() || batch_bytes + field_bytes > MAX_BATCH_BYTES {
            let record = Record { is_continuation: !batches.is_empty(), ..hash.clone() };
            batches.push(RecordBatch { records: vec![record] });
            batch_bytes = 0;
        }
        batch_bytes += field_bytes;
        batches.last_mut().expect("the first field starts a batch").records[0].fields.push(field);
    }
    batches
}

/// Reads a hash's fields into `hash.fields`. Returns false if the key has been deleted, or replaced by a string, since
/// it was listed.
async fn fetch_hash_fields(router: &mut Router, hash: &mut Record) -> Result<bool> {
    let slot = slot::get_key_slot(&hash.key);
    let mut collector = FieldCollector::default();
    let mut next_cursor = Some(Bytes::from("0"));
    while let Some(cursor) = next_cursor {
        next_cursor = match call_with_retry(router, slot, &[b"HSCAN", &hash.key, &cursor, b"COUNT", b"4000"]).await {
            Err(error) if matches!(error.downcast_ref(), Some(ErrorReply::WrongType(_))) => return Ok(false),
            response => collector.add_page(response?)?,
        };
    }
    hash.fields = collector.into_fields();
    Ok(!hash.fields.is_empty())
}

/// Sends `command` to the master of `slot`, and retries transient failures until `RETRY_TIMEOUT`. An error reply that
/// is not transient is returned as an [`ErrorReply`].
async fn call_with_retry(router: &mut Router, slot: u16, command: &[&[u8]]) -> Result<Response> {
    let start_time = Instant::now();
    let mut delays = RETRY_BACKOFF.build();
    loop {
        let error = match router.call_on(slot, command).await {
            Ok(response) if response.is_retryable() => anyhow!("{response:?}"),
            Ok(Response::Error(error)) => bail!(ErrorReply::from(error)),
            Ok(response) => return Ok(response),
            Err(error @ RouterError::Denied(_)) => bail!(error),
            Err(error) => error.into(),
        };
        match delays.next() {
            Some(delay) if start_time.elapsed() <= RETRY_TIMEOUT => tokio::time::sleep(delay).await,
            _ => return Err(error),
        }
    }
}

#[derive(Debug, thiserror::Error)]
enum ErrorReply {
    #[error("{0}")]
    WrongType(String),
    #[error("{0}")]
    Other(String),
}

impl From<String> for ErrorReply {
    /// The first word of a Redis error is its code.
    fn from(message: String) -> Self {
        if message.split(' ').next() == Some("WRONGTYPE") { Self::WrongType(message) } else { Self::Other(message) }
    }
}
