//! Reads that missed the caches. The executor emits them, and its driver runs them where blocking is allowed.

use std::cell::Cell;
use std::ops::RangeInclusive;
use std::sync::Arc;

use bytes::Bytes;
use drystone_commands::limits::MAX_TRANSACTION_BYTES;
use drystone_commands::{
    Abort, CacheMiss, Commands, ReadResult, Reply, Snapshot, Transaction, TransactionBuffers, WriteSet,
};
use drystone_encoding::{ScanPage, ScanRequest};
use drystone_protocol::PartitionId;
use foldhash::HashMap;

use crate::request::{Call, ClientKey};
use crate::store::{RecordReader, Store};

pub(crate) const READ_ONLY_ERROR: &str = "READONLY You can't write against a batch table.";

pub struct DiskRead<S> {
    pub store: Arc<S>,
    pub(crate) partition: PartitionId,
    pub(crate) client: ClientKey,
    pub(crate) kind: DiskReadKind,
}

pub(crate) enum DiskReadKind {
    /// Reads the records that a command on the master missed, so that the command can run again.
    Fetch(Box<CacheMiss>),
    /// Runs a whole read-only command on the store alone.
    Execute { call: Box<Call>, slots: RangeInclusive<u16> },
}

pub struct DiskReadResult {
    pub partition: PartitionId,
    pub(crate) client: ClientKey,
    pub(crate) output: DiskReadOutput,
}

pub(crate) enum DiskReadOutput {
    Records(FetchedRecords),
    Reply(Reply),
}

/// The records that have been read from disk for one request.
#[derive(Default)]
pub(crate) struct FetchedRecords {
    pub values: WriteSet,
    pub pages: HashMap<ScanRequest, ScanPage>,
}

impl<S: Store> DiskRead<S> {
    /// `reader` must be a snapshot of `self.store`. `describe_error` builds the client's message for a failed read.
    pub fn run<R: RecordReader>(
        self,
        reader: R,
        commands: &Commands,
        unix_millis: u64,
        describe_error: impl FnOnce(R::Error) -> String,
    ) -> DiskReadResult {
        let result = match self.kind {
            DiskReadKind::Fetch(miss) => fetch_records(&reader, *miss).map(DiskReadOutput::Records),
            DiskReadKind::Execute { call, slots } => {
                let now = unix_millis.max(self.store.get_log_time());
                let buffers = &mut TransactionBuffers::default();
                execute_on_store(reader, commands, &call, slots, now, buffers).map(DiskReadOutput::Reply)
            }
        };
        let output = result
            .unwrap_or_else(|error| DiskReadOutput::Reply(Reply::error(format!("ERR {}", describe_error(error)))));
        DiskReadResult { partition: self.partition, client: self.client, output }
    }
}

impl FetchedRecords {
    pub fn extend(&mut self, other: Self) {
        self.values.extend(other.values);
        self.pages.extend(other.pages);
    }
}

/// Stops once it has read more than `MAX_TRANSACTION_BYTES`, at which the command fails as too large.
fn fetch_records<R: RecordReader>(reader: &R, miss: CacheMiss) -> Result<FetchedRecords, R::Error> {
    let mut records = FetchedRecords::default();
    let mut total_bytes = 0;
    for key in miss.keys {
        if total_bytes > MAX_TRANSACTION_BYTES {
            break;
        }
        let value = reader.get(&key)?;
        total_bytes += value.as_ref().map_or(0, Bytes::len);
        records.values.insert(key.into(), value);
    }
    for scan in miss.scans {
        if total_bytes > MAX_TRANSACTION_BYTES {
            break;
        }
        let page = reader.read_range(&scan)?;
        total_bytes += page.entries.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>();
        records.pages.insert(scan, page);
    }
    Ok(records)
}

/// Runs `call` without a write buffer, as a follower or a batch table does. `now` is in Unix milliseconds.
pub(crate) fn execute_on_store<R: RecordReader>(
    reader: R,
    commands: &Commands,
    call: &Call,
    slots: RangeInclusive<u16>,
    now: u64,
    buffers: &mut TransactionBuffers,
) -> Result<Reply, R::Error> {
    let snapshot = StoreSnapshot { reader, error: Cell::new(None) };
    let mut transaction = Transaction::new(&snapshot, commands, (call.partition.table, slots), now, buffers);
    let result = call.get_handler(commands)(&mut transaction, &call.arguments[1..]);
    if let Some(error) = snapshot.error.into_inner() {
        return Err(error);
    }
    Ok(match result.map_err(Abort::into_reply) {
        Ok(_) if !buffers.writes.is_empty() => Reply::error(READ_ONLY_ERROR),
        Ok(reply) | Err(Ok(reply)) => reply,
        // A cache miss sets `snapshot.error`, so only a handler that replays an earlier `Abort` gets here.
        Err(Err(_)) => Reply::Null,
    })
}

/// Presents a read error to the command as a cache miss, and keeps the error for the caller.
struct StoreSnapshot<R: RecordReader> {
    reader: R,
    error: Cell<Option<R::Error>>,
}

impl<R: RecordReader> StoreSnapshot<R> {
    fn record_error<T>(&self, result: Result<T, R::Error>) -> Option<ReadResult<T>> {
        match result {
            Ok(value) => Some((value, 0)),
            Err(error) => {
                self.error.set(Some(error));
                None
            }
        }
    }
}

impl<R: RecordReader> Snapshot for StoreSnapshot<R> {
    fn get(&self, key: &[u8]) -> Option<ReadResult<Option<Bytes>>> {
        self.record_error(self.reader.get(key))
    }

    fn read_range(&self, scan: &ScanRequest) -> Option<ReadResult<ScanPage>> {
        self.record_error(self.reader.read_range(scan))
    }

    fn is_batch_store(&self) -> bool {
        self.reader.is_batch_store()
    }
}
