//! The handle through which the program that embeds an agent reads and writes.

use std::sync::Arc;

use bytes::Bytes;
use drystone_commands::resp::Arguments;
use drystone_commands::{Abort, CROSS_SLOT_ERROR, Commands, Reply, Transaction};
use drystone_encoding::record::Value;
use drystone_partition::{Call, CallHandler, ClientState, Response, TableTarget};
use drystone_protocol::bulk::{EXPORT_COMMAND, Record, RecordBatch};
use drystone_protocol::topology::HostInfo;
use drystone_protocol::{TableKind, slot};
use drystone_replication::admission::REQUEST_HOLD_TIMEOUT;
use futures::{Stream, TryStreamExt, stream};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::oneshot;

use crate::cluster_view::ClusterView;
use crate::mailbox::{LibraryCall, LoopMessage, Mailboxes};

/// A handle to a running agent. Clones are cheap. A call waits through a failover, as a client's request does.
#[derive(Clone)]
pub struct Agent {
    pub(crate) cluster: Arc<ClusterView>,
    pub(crate) commands: Arc<Commands>,
    pub(crate) mailboxes: Arc<Mailboxes>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Nothing was written. The text is the error that a Redis client would have received.
    #[error("{0}")]
    Refused(String),
    /// Only [`Agent::update`] returns this. Nothing was written.
    #[error("another host is the key's master")]
    NotMaster,
    /// A master failed, or this agent is stopping.
    #[error("the command may or may not have been executed")]
    Unknown,
}

/// Closes the client when dropped, so that a queued call does not run after its caller has stopped waiting.
struct CancelOnDrop(Arc<ClientState>);

/// Where the next page of [`Agent::scan`] starts.
struct ScanPosition {
    /// Resolved for the first page, so that every page reads the same version of the table.
    target: Option<TableTarget>,
    slot: u16,
    cursor: Bytes,
}

impl Agent {
    /// This host's id, zone and addresses.
    pub fn host(&self) -> &HostInfo {
        self.cluster.get_local_host()
    }

    /// The host that serves `key`, according to this host's topology.
    pub async fn master_of(&self, table: &str, key: &[u8]) -> Result<Option<HostInfo>, Error> {
        let partition = self.resolve_table(table).await?.get_partition(slot::get_key_slot(key));
        let topology = self.cluster.get_topology();
        let master = topology.get_route(partition).and_then(|route| route.master.as_ref());
        Ok(master.and_then(|master| topology.get_host(master)).cloned())
    }

    /// Runs a data command, built in or your own, on whichever host serves its keys.
    pub async fn call(&self, table: &str, command: &[impl AsRef<[u8]>]) -> Result<Reply, Error> {
        let arguments: Arguments = command.iter().map(|argument| Bytes::copy_from_slice(argument.as_ref())).collect();
        let target = self.resolve_table(table).await?;
        let name = arguments.first().map_or(&[][..], |name| name);
        let Some(command_index) = self.commands.find_public_index(name) else {
            return Err(Error::Refused(format!("ERR '{}' is not a data command", String::from_utf8_lossy(name))));
        };
        let command = &self.commands.as_slice()[command_index];
        let slot = command.get_slot(&arguments)?.ok_or(Reply::error(CROSS_SLOT_ERROR))?;
        target.check_command(command)?;
        self.submit_call(target.build_call(slot, command, command_index, arguments)).await
    }

    /// Reads a string from whichever host serves it.
    pub async fn get(&self, table: &str, key: &[u8]) -> Result<Option<Bytes>, Error> {
        match self.call(table, &[b"GET", key]).await? {
            Reply::Bulk(data) => Ok(Some(data)),
            _ => Ok(None),
        }
    }

    /// The table's strings whose keys begin with `prefix`. Each page is a snapshot, but the whole scan is not.
    /// If `prefix` contains a whole `{hash tag}`, only one partition is read, and the keys come in order.
    pub fn scan<'a>(
        &'a self,
        table: &'a str,
        prefix: &'a [u8],
    ) -> impl Stream<Item = Result<(Bytes, Value), Error>> + 'a {
        let first_slot = slot::get_hash_tag(prefix).map_or(0, |_| slot::get_key_slot(prefix));
        let start = ScanPosition { target: None, slot: first_slot, cursor: Bytes::new() };
        let pages = stream::try_unfold(Some(start), move |position| async move {
            let Some(position) = position else { return Ok::<_, Error>(None) };
            let (records, next_position) = self.read_scan_page(table, prefix, position).await?;
            let strings = records.into_iter().filter_map(|record| {
                let value = Value { data: record.value?, expires_at: record.expires_at };
                Some(Ok((record.key, value)))
            });
            Ok(Some((stream::iter(strings), next_position)))
        });
        pages.try_flatten()
    }

    /// Runs `change` atomically on the partition of `key`, and returns once its writes are durable.
    /// It may run more than once, so it must change nothing but the transaction, and it must not block.
    ///
    /// A closure cannot be sent to another host, so this host must be the master. A [`crate::Command`] has no such limit.
    pub async fn update<T: Send + 'static>(
        &self,
        table: &str,
        key: &[u8],
        change: impl Fn(&mut Transaction<'_>) -> Result<T, Abort> + Send + Sync + 'static,
    ) -> Result<T, Error> {
        let target = self.resolve_table(table).await?;
        let slot = slot::get_key_slot(key);
        let last_result = Arc::new(Mutex::new(None));
        let result_writer = last_result.clone();
        let handler = CallHandler::Closure(Arc::new(move |transaction, _| {
            *result_writer.lock() = Some(change(transaction)?);
            Ok(Reply::OK)
        }));
        let call = Call {
            partition: target.get_partition(slot),
            slot,
            handler,
            arguments: Arguments::from([Bytes::new()]),
            is_write: true,
            allows_follower_read: target.kind == TableKind::Batch,
            should_forward: false,
        };
        self.submit_call(call).await?;
        last_result.lock().take().ok_or(Error::Unknown)
    }

    pub(crate) async fn submit_call(&self, call: Call) -> Result<Reply, Error> {
        let client = ClientState::new_internal();
        let _cancel_guard = CancelOnDrop(client.clone());
        let (response_sender, response_receiver) = oneshot::channel();
        let partition = call.partition;
        self.mailboxes
            .send_to_owner(partition, LoopMessage::LibraryCall(LibraryCall { client, call, response_sender }));
        match response_receiver.await {
            Ok(Response::Reply(error @ Reply::Error(_))) => Err(error.into()),
            Ok(Response::Reply(reply)) => Ok(reply),
            Ok(Response::NotExecuted) => Err(Error::NotMaster),
            Ok(Response::OutcomeUnknown) | Err(_) => Err(Error::Unknown),
        }
    }

    /// Returns the page's records, and the position of the next page unless this is the last.
    async fn read_scan_page(
        &self,
        table: &str,
        prefix: &[u8],
        position: ScanPosition,
    ) -> Result<(Vec<Record>, Option<ScanPosition>), Error> {
        let ScanPosition { target, slot, cursor } = position;
        let target = match target {
            Some(target) => target,
            None => self.resolve_table(table).await?,
        };
        let call =
            target.build_slot_call(slot, &self.commands, EXPORT_COMMAND, [cursor, Bytes::copy_from_slice(prefix)]);
        let [next_cursor, Reply::Bulk(page)] = self.submit_call(call).await?.into_pair() else {
            return Err(Error::Unknown);
        };
        let records = RecordBatch::decode(page).map_err(|_| Error::Unknown)?.records;

        if let Reply::Bulk(cursor) = next_cursor {
            return Ok((records, Some(ScanPosition { target: Some(target), slot, cursor })));
        }
        let next_slot = slot::get_slot_range(target.get_partition(slot).number, target.partition_count).end() + 1;
        let has_next_partition = slot::get_hash_tag(prefix).is_none() && u32::from(next_slot) < slot::SLOT_COUNT;
        let next_position = ScanPosition { target: Some(target), slot: next_slot, cursor: Bytes::new() };
        Ok((records, has_next_partition.then_some(next_position)))
    }

    /// Waits up to `REQUEST_HOLD_TIMEOUT` for the first topology.
    async fn resolve_table(&self, table: &str) -> Result<TableTarget, Error> {
        let mut topologies = self.cluster.subscribe_to_topology();
        let wait_for_topology = async { topologies.wait_for(|topology| !topology.hosts.is_empty()).await.is_ok() };
        tokio::time::timeout(REQUEST_HOLD_TIMEOUT, wait_for_topology).await.ok();
        Ok(TableTarget::from_table_name(&self.cluster.get_topology(), table)?)
    }
}

impl From<Reply> for Error {
    fn from(reply: Reply) -> Self {
        match reply {
            Reply::Error(message) => Self::Refused(message.into_owned()),
            _ => Self::Unknown,
        }
    }
}

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.mark_closed();
    }
}
