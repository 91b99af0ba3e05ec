//! How other threads send messages to the event loops.

use std::io;
use std::sync::Arc;

use crossbeam_channel::{Receiver, Sender};
use drystone_partition::{Call, ClientState, DiskReadResult, Request, RequestId, Response};
use drystone_protocol::control::Order;
use drystone_protocol::peer::Envelope;
use drystone_protocol::topology::Topology;
use drystone_protocol::{HostId, PartitionId, Position, ReplicaIdentity};
use drystone_replication::{RecordSequence, TaskResult};
use drystone_security::DetachedSocket;
use mio::{Poll, Token, Waker};
use tokio::sync::oneshot;

use crate::stores::ReplicaStore;

/// Socket tokens start after this one.
pub const WAKER_TOKEN: Token = Token(0);

/// What a connection between two hosts' event loops carries.
#[derive(Clone, Copy, PartialEq)]
pub enum LinkKind {
    Replication,
    Forwarding,
}

pub enum LoopMessage {
    ClientAccepted {
        socket: DetachedSocket,
        is_entry_port: bool,
    },
    LinkAccepted {
        kind: LinkKind,
        peer: HostId,
        socket: DetachedSocket,
    },
    /// `socket` is `None` if the connection failed.
    DialFinished {
        kind: LinkKind,
        token: Token,
        socket: Option<DetachedSocket>,
    },
    Topology(Arc<Topology>),
    Order(Order),
    LogSynced(RecordSequence),
    TaskFinished(ReplicaIdentity, TaskResult),
    StoreCreated(Arc<ReplicaStore>),
    /// The new store and its position, or `None` if the restore failed.
    RestoreFinished(ReplicaIdentity, Option<(Arc<ReplicaStore>, Position)>),
    DiskReadFinished(DiskReadResult),
    AdvanceLogTime(PartitionId),
    LibraryCall(LibraryCall),
    /// A replication message that arrived on a loop that does not own its partition.
    Replication(HostId, Envelope),
    /// A request whose client is connected to another loop.
    Request(Request),
    Response(RequestId, Response),
    Stop,
}

/// A call that was made through [`crate::Agent`].
pub struct LibraryCall {
    pub client: Arc<ClientState>,
    pub call: Call,
    pub response_sender: oneshot::Sender<Response>,
}

/// The sending side for every event loop. The channels are unbounded: each kind of message is limited at its source.
pub struct Mailboxes(Vec<Mailbox>);

struct Mailbox {
    sender: Sender<LoopMessage>,
    waker: Waker,
}

/// The receiving side for one event loop. A message wakes `poll`.
pub struct Inbox {
    pub receiver: Receiver<LoopMessage>,
    pub poll: Poll,
}

impl Mailboxes {
    pub fn create(loop_count: usize) -> io::Result<(Self, Vec<Inbox>)> {
        let mut mailboxes = Vec::new();
        let mut inboxes = Vec::new();
        for _ in 0..loop_count {
            let poll = Poll::new()?;
            let (sender, receiver) = crossbeam_channel::unbounded();
            mailboxes.push(Mailbox { sender, waker: Waker::new(poll.registry(), WAKER_TOKEN)? });
            inboxes.push(Inbox { receiver, poll });
        }
        Ok((Self(mailboxes), inboxes))
    }

    pub fn get_loop_count(&self) -> usize {
        self.0.len()
    }

    /// The index of the event loop that owns `partition`.
    pub fn get_owner_index(&self, partition: PartitionId) -> usize {
        (partition.table + partition.number) as usize % self.0.len()
    }

    /// Messages to a loop that has stopped are dropped.
    pub fn send_all(&self, loop_index: usize, messages: impl IntoIterator<Item = LoopMessage>) {
        let mailbox = &self.0[loop_index];
        let mut has_sent = false;
        for message in messages {
            has_sent |= mailbox.sender.send(message).is_ok();
        }
        if has_sent {
            mailbox.waker.wake().ok();
        }
    }

    pub fn send(&self, loop_index: usize, message: LoopMessage) {
        self.send_all(loop_index, [message]);
    }

    pub fn send_to_owner(&self, partition: PartitionId, message: LoopMessage) {
        self.send(self.get_owner_index(partition), message);
    }

    pub fn broadcast(&self, build_message: impl Fn() -> LoopMessage) {
        for loop_index in 0..self.0.len() {
            self.send(loop_index, build_message());
        }
    }
}
