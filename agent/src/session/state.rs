//! The state of a session, and the context in which its commands run.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use drystone_commands::resp::Protocol;
use drystone_commands::{Commands, Reply};
use drystone_partition::{Call, TableTarget};
use drystone_protocol::topology::Topology;
use drystone_protocol::{DEFAULT_TABLE, Epoch, Time};
use drystone_replication::SharedLeases;
use drystone_security::Guard;
use foldhash::HashMap;

use crate::agent::Agent;
use crate::cluster_view::ClusterView;
use crate::metrics::Metrics;
use crate::stores::StoreRegistry;

/// The version that `HELLO` and `INFO` report. Clients use it to detect features.
pub(super) const REDIS_VERSION: &str = "7.2.0";

/// The state of one client connection.
#[derive(Default)]
pub(crate) struct Session {
    pub id: u64,
    pub protocol: Protocol,
    pub(super) opened_at: Time,
    /// Set by `QUIT`.
    pub should_close: bool,
    /// The client has sent its table's password, or the cluster requires none.
    pub is_authenticated: bool,
    /// Kept so that it can be validated again after a key rotation.
    pub(super) password: Vec<u8>,
    /// The generation of the cluster keys against which `password` was last validated.
    pub(super) key_generation: u64,
    /// The client connected to the entry port, so it sees the whole table and is never redirected.
    pub(super) is_entry_port: bool,
    /// Selected by the user name of `AUTH`.
    pub(super) table_name: String,
    pub(super) client_name: Option<Bytes>,
    /// Set by `READONLY`, and cleared by `READWRITE`.
    pub(super) allows_follower_reads: bool,
    /// `Some` between `MULTI` and `EXEC` or `DISCARD`.
    pub(super) multi_state: Option<MultiState>,
    pub(super) watch_state: Option<WatchState>,
    /// The number of each partition written since the last `WAIT`, with its epoch at the first of those writes.
    pub(super) written_partitions: HashMap<u32, Epoch>,
}

impl Session {
    pub fn new(id: u64, is_entry_port: bool, services: &SessionServices) -> Self {
        Self {
            id,
            opened_at: Time::now(),
            is_entry_port,
            is_authenticated: !services.guard.has_keys(),
            table_name: DEFAULT_TABLE.to_owned(),
            ..Self::default()
        }
    }
}

/// The components of the agent that session commands read.
pub(crate) struct SessionServices {
    pub agent: Agent,
    pub cluster: Arc<ClusterView>,
    pub commands: Arc<Commands>,
    pub guard: Guard,
    pub leases: SharedLeases,
    pub metrics: Arc<Metrics>,
    pub stores: Arc<StoreRegistry>,
    pub started_at: Instant,
}

/// The state that a session command can access.
pub(crate) struct SessionContext<'a> {
    pub session: &'a mut Session,
    pub services: &'a SessionServices,
    pub topology: &'a Topology,
}

/// Receives the arguments after the command name. `Err` contains an error reply.
pub(super) type SessionHandler<T> = fn(&mut SessionContext<'_>, &[Bytes]) -> Result<T, Reply>;

/// A transaction that `MULTI` has opened.
#[derive(Default)]
pub(super) struct MultiState {
    pub(super) requests: Vec<QueuedRequest>,
    pub(super) queued_bytes: usize,
    /// The slot of the first data command.
    pub(super) slot: Option<u16>,
    pub(super) has_multiple_slots: bool,
    pub(super) has_writes: bool,
    pub(super) requires_master: bool,
    /// A command could not be queued, so `EXEC` replies `EXECABORT`.
    pub(super) has_failed: bool,
}

pub(super) struct QueuedRequest {
    /// The handler of a session command, or `None` for a data command.
    pub(super) session_handler: Option<SessionHandler<Reply>>,
    pub(super) arguments: Vec<Bytes>,
}

/// The keys that a session watches. All of them hash to `slot`.
pub(super) struct WatchState {
    /// Identifies the session's watches on the master.
    pub(super) watcher_id: u64,
    pub(super) slot: u16,
    pub(super) keys: BTreeSet<Bytes>,
}

impl Session {
    /// Discards the transaction and the watched keys after an invalid `EXEC` request. Returns the `EXECABORT` reply.
    pub(super) fn abort_transaction(&mut self, error_message: &str) -> Reply {
        self.multi_state = None;
        self.watch_state = None;

        let reason = error_message.trim_start_matches("ERR ");
        Reply::error(format!("EXECABORT Transaction discarded because of: {reason}"))
    }

    /// Marks the open transaction, if there is one, as failed because a command could not be queued.
    pub fn fail_transaction(&mut self) {
        if let Some(multi_state) = &mut self.multi_state {
            *multi_state = MultiState { has_failed: true, ..MultiState::default() };
        }
    }
}

impl SessionContext<'_> {
    /// Returns the session's table, with the session's routing options.
    pub(super) fn get_target(&self) -> Result<TableTarget, Reply> {
        Ok(TableTarget {
            allows_follower_reads: self.session.allows_follower_reads,
            should_forward: self.session.is_entry_port,
            ..TableTarget::from_table_name(self.topology, &self.session.table_name)?
        })
    }

    /// If `call` is a write, records its partition and the partition's current epoch for the next `WAIT`.
    pub(super) fn record_write(&mut self, call: &Call) {
        if call.is_write {
            let get_epoch = || self.topology.get_route(call.partition).map(|route| route.epoch).unwrap_or_default();
            self.session.written_partitions.entry(call.partition.number).or_insert_with(get_epoch);
        }
    }

    /// Validates the session's password again if the cluster keys have changed, because its key may have been retired.
    pub(super) fn revalidate_password(&mut self) {
        let guard = &self.services.guard;
        let session = &mut *self.session;
        let key_generation = guard.get_key_generation();
        if session.key_generation != key_generation {
            session.key_generation = key_generation;
            session.is_authenticated &= guard.is_password_valid(session.table_name.as_bytes(), &session.password);
        }
    }
}
