//! Commands that span partitions: `SCAN`, `KEYS`, `DBSIZE`, `RANDOMKEY` and `WAIT`.
//!
//! On the entry port they cover the whole table. On a host's client port they cover the partitions of which that host
//! is the master, because cluster clients query every master and merge the replies.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytes::Bytes;
use drystone_protocol::bulk::EXPORT_COMMAND;
use drystone_protocol::{Epoch, Time, slot};

use super::state::SessionContext;
use crate::agent::{Agent, Error};
use drystone_commands::multi::FOLLOWERS_COMMAND;
use drystone_commands::scan::{self, PARTITION_SCAN_COMMAND, ScanOptions};
use drystone_commands::{Abort, Reply, limits, resp};
use drystone_commands::{build_too_large_error, parse_integer};
use drystone_partition::{ClientState, Response, TableTarget};

/// The assumed maximum age of a client's slot map when the client opens a connection.
const MAX_SLOT_MAP_AGE: Duration = Duration::from_mins(10);
const WAIT_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// A parsed command that spans partitions.
pub(crate) enum KeyspaceCommand {
    Scan { cursor: u64, count: usize, option_args: Vec<Bytes> },
    Keys { pattern: Bytes },
    DbSize,
    RandomKey,
    Wait { min_follower_count: i64, deadline: Option<Instant>, written_partitions: Vec<(u32, Epoch)> },
}

/// A [`KeyspaceCommand`] with the partitions that it covers. It runs outside the event loop.
pub(crate) struct KeyspaceTask {
    command: KeyspaceCommand,
    target: TableTarget,
    partition_numbers: BTreeSet<u32>,
}

/// Sends internal commands to partitions, one at a time, on behalf of `client`.
struct MultiPartitionQuery<'a> {
    agent: Agent,
    client: &'a ClientState,
    target: TableTarget,
    partition_numbers: BTreeSet<u32>,
}

pub(super) fn handle_scan(_: &mut SessionContext<'_>, args: &[Bytes]) -> Result<KeyspaceCommand, Reply> {
    let cursor = scan::parse_cursor(&args[0]).map_err(into_error_reply)?;
    let options = ScanOptions::parse(&args[1..], false).map_err(into_error_reply)?;
    Ok(KeyspaceCommand::Scan { cursor, count: options.count, option_args: args[1..].to_vec() })
}

pub(super) fn handle_wait(context: &mut SessionContext<'_>, args: &[Bytes]) -> Result<KeyspaceCommand, Reply> {
    let min_follower_count = parse_integer(&args[0]).map_err(into_error_reply)?;
    let deadline = match resp::parse_integer(&args[1]) {
        None => return Err(Reply::error("ERR timeout is not an integer or out of range")),
        Some(..0) => return Err(Reply::error("ERR timeout is negative")),
        Some(0) => None,
        Some(timeout_millis) => Instant::now().checked_add(Duration::from_millis(timeout_millis as u64)),
    };

    let written_partitions = context.session.written_partitions.drain().collect();
    Ok(KeyspaceCommand::Wait { min_follower_count, deadline, written_partitions })
}

fn into_error_reply(abort: Abort) -> Reply {
    abort.into_reply().expect("argument parsing cannot cause a cache miss")
}

impl KeyspaceTask {
    pub(super) fn new(context: &SessionContext<'_>, command: KeyspaceCommand) -> Result<Self, Reply> {
        let target = TableTarget { should_forward: true, ..context.get_target()? };

        let routes = context.topology.get_table(target.table_id).into_iter().flat_map(|table| &table.routes);
        let mut partition_numbers: BTreeSet<u32> = (0..)
            .zip(routes)
            .filter(|(_, route)| {
                context.session.is_entry_port || route.is_led_by(&context.services.cluster.get_local_host().id)
            })
            .map(|(partition_number, _)| partition_number)
            .collect();

        // `SCAN` may return duplicates but must not skip keys, so it also covers partitions of which this host was
        // recently the master. A client with a stale slot map may not scan the new master, or may have scanned it
        // before the partition moved.
        if let KeyspaceCommand::Scan { .. } = command {
            let is_recent = |last_led_time: Time| {
                last_led_time >= context.session.opened_at
                    || Time::now().duration_since(last_led_time) < MAX_SLOT_MAP_AGE
            };
            partition_numbers.extend(context.services.cluster.find_recently_led_partitions(target.table_id, is_recent));
        }
        Ok(Self { command, target, partition_numbers })
    }

    pub async fn run(self, agent: Agent, client: &ClientState) -> Response {
        let Self { command, target, partition_numbers } = self;
        let query = MultiPartitionQuery { agent, client, target, partition_numbers };
        match query.execute_command(command).await {
            Ok(reply) => client.track_reply(reply),
            Err(Error::Refused(message)) => client.track_reply(Reply::error(message)),
            Err(_) => Response::OutcomeUnknown,
        }
    }
}

impl MultiPartitionQuery<'_> {
    async fn execute_command(&self, command: KeyspaceCommand) -> Result<Reply, Error> {
        match command {
            KeyspaceCommand::Scan { cursor, count, option_args } => {
                let (next_cursor, keys) = self.scan_keys(cursor, count, &option_args).await?;
                Ok(scan::build_scan_reply(next_cursor, Reply::Array(keys)))
            }
            KeyspaceCommand::Keys { pattern } => self.list_keys(pattern).await,
            KeyspaceCommand::DbSize => self.count_keys().await,
            KeyspaceCommand::RandomKey => self.pick_random_key().await,
            KeyspaceCommand::Wait { min_follower_count, deadline, written_partitions } => {
                self.wait_for_followers(min_follower_count, deadline, &written_partitions).await
            }
        }
    }

    /// Scans consecutive partitions until it has at least `count` keys, or a page ends within a partition.
    /// Returns the next cursor and the keys.
    async fn scan_keys(
        &self,
        mut cursor: u64,
        count: usize,
        option_args: &[Bytes],
    ) -> Result<(u64, Vec<Reply>), Error> {
        let mut keys = Vec::new();
        let mut partition_number = self.get_cursor_partition(cursor);
        while let Some(&next_partition_number) = self.partition_numbers.range(partition_number..).next() {
            // Skip the partitions that this query does not cover.
            if next_partition_number != partition_number {
                partition_number = next_partition_number;
                cursor = scan::get_slot_start_cursor(self.get_first_slot(partition_number).into());
            }
            if keys.len() >= count {
                return Ok((cursor, keys));
            }

            let args = [Bytes::from(cursor.to_string())].into_iter().chain(option_args.iter().cloned());
            let reply = self.call_partition(partition_number, PARTITION_SCAN_COMMAND, args).await?;
            let [Reply::Bulk(next_cursor), Reply::Array(page_keys)] = reply else { return Err(Error::Unknown) };
            keys.extend(page_keys);

            cursor = scan::parse_cursor(&next_cursor).map_err(|_| Error::Unknown)?;
            if cursor == 0 || self.get_cursor_partition(cursor) == partition_number {
                return Ok((cursor, keys));
            }
            partition_number += 1;
        }
        Ok((0, keys))
    }

    async fn list_keys(&self, pattern: Bytes) -> Result<Reply, Error> {
        let option_args = ["MATCH".into(), pattern, "COUNT".into(), "4000".into()];
        // The set removes the duplicates that a scan can return.
        let mut unique_keys = BTreeSet::new();
        let mut reply_bytes = 0;
        let mut cursor = 0;
        loop {
            let (next_cursor, keys) = self.scan_keys(cursor, 1, &option_args).await?;
            for key in keys {
                reply_bytes += size_of::<Reply>() + key.estimate_size();
                if let Reply::Bulk(key) = key {
                    unique_keys.insert(key);
                }
            }

            if reply_bytes > limits::MAX_TRANSACTION_BYTES {
                return Ok(build_too_large_error());
            }
            if next_cursor == 0 {
                return Ok(unique_keys.into_iter().map(Reply::Bulk).collect());
            }
            cursor = next_cursor;
        }
    }

    /// Picks a key from the first non-empty page after a random slot, wrapping around to slot 0 if there is none.
    async fn pick_random_key(&self) -> Result<Reply, Error> {
        let random_cursor = scan::get_slot_start_cursor(fastrand::u32(..slot::SLOT_COUNT));
        for mut cursor in [random_cursor, 0] {
            loop {
                let (next_cursor, mut keys) = self.scan_keys(cursor, 1, &[]).await?;
                if !keys.is_empty() {
                    return Ok(keys.swap_remove(fastrand::usize(..keys.len())));
                }
                if next_cursor == 0 {
                    break;
                }
                cursor = next_cursor;
            }
        }
        Ok(Reply::Null)
    }

    async fn count_keys(&self) -> Result<Reply, Error> {
        let mut key_count = 0;
        for &partition_number in &self.partition_numbers {
            let mut next_cursor = Reply::Bulk(Bytes::new());
            while let Reply::Bulk(cursor) = next_cursor {
                let args = [cursor, Bytes::new(), "COUNT".into()];
                let reply = self.call_partition(partition_number, EXPORT_COMMAND, args).await?;
                let [cursor_reply, Reply::Integer(page_key_count)] = reply else { return Err(Error::Unknown) };
                key_count += page_key_count;
                next_cursor = cursor_reply;
            }
        }
        Ok(Reply::Integer(key_count))
    }

    /// Waits until the writes to each of `written_partitions` have reached `min_follower_count` followers, or until
    /// `deadline`. Replies with the smallest follower count among the partitions, or 0 if writes may have been lost.
    async fn wait_for_followers(
        &self,
        min_follower_count: i64,
        deadline: Option<Instant>,
        written_partitions: &[(u32, Epoch)],
    ) -> Result<Reply, Error> {
        if written_partitions.is_empty() {
            return Ok(Reply::Integer(self.get_min_follower_count()));
        }

        let mut smallest_count = i64::MAX;
        for &(partition_number, epoch) in written_partitions {
            // The table may have been replaced by one with fewer partitions.
            if partition_number >= self.target.partition_count {
                continue;
            }

            let mut args: Vec<Bytes> = vec![epoch.to_string().into()];
            loop {
                let reply = self.call_partition(partition_number, FOLLOWERS_COMMAND, args.clone()).await?;
                let [Reply::Integer(log_index), Reply::Integer(follower_count)] = reply else {
                    return Ok(Reply::Integer(0));
                };
                if follower_count >= min_follower_count || deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                    smallest_count = smallest_count.min(follower_count);
                    break;
                }
                if self.client.is_half_closed.load(Relaxed) {
                    return Err(Error::Unknown);
                }

                // Later polls pass the index from the first reply, so that newer writes do not extend the wait.
                if args.len() == 1 {
                    args.push(log_index.to_string().into());
                }
                tokio::time::sleep(WAIT_POLL_INTERVAL).await;
            }
        }
        Ok(Reply::Integer(if smallest_count == i64::MAX { 0 } else { smallest_count }))
    }

    /// Returns the smallest number of followers that any partition of the table has.
    fn get_min_follower_count(&self) -> i64 {
        let topology = self.agent.cluster.get_topology();
        let routes = topology.get_table(self.target.table_id).into_iter().flat_map(|table| &table.routes);
        routes.map(|route| route.followers.len() as i64).min().unwrap_or(0)
    }

    /// Sends `command_name slot args...` to a partition. Returns the reply's two elements, or two nulls if the reply
    /// is not a pair.
    async fn call_partition(
        &self,
        partition_number: u32,
        command_name: &'static str,
        args: impl IntoIterator<Item = Bytes>,
    ) -> Result<[Reply; 2], Error> {
        if self.client.is_closed.load(Relaxed) {
            return Err(Error::Unknown);
        }

        let slot = self.get_first_slot(partition_number);
        let call = self.target.build_slot_call(slot, &self.agent.commands, command_name, args);
        Ok(self.agent.submit_call(call).await?.into_pair())
    }

    fn get_cursor_partition(&self, cursor: u64) -> u32 {
        self.target.get_partition(scan::get_cursor_slot(cursor)).number
    }

    fn get_first_slot(&self, partition_number: u32) -> u16 {
        *slot::get_slot_range(partition_number, self.target.partition_count).start()
    }
}
