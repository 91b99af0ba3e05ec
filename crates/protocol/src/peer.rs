//! Messages between agents. Any message may be lost, delayed or duplicated.

use bytes::Bytes;
use prost::{Message, Oneof};

use crate::{ClusterId, Epoch, HostId, Index, PartitionId, Position, ReplicaId};

/// The first frame of a peer connection.
///
/// A replication connection then carries [`Envelope`]s in one direction. A heartbeat connection carries [`Ping`]s and
/// [`Pong`]s.
#[derive(Clone, PartialEq, Message)]
pub struct Hello {
    #[prost(uint32, tag = 1)]
    pub version: u32,
    #[prost(message, required, tag = 2)]
    pub cluster: ClusterId,
    #[prost(message, required, tag = 3)]
    pub from: HostId,
    /// The receiver checks this id, because an address can be reassigned to another host.
    #[prost(message, required, tag = 4)]
    pub to: HostId,
    /// The index of the sender's event loop. `None` on a heartbeat connection.
    #[prost(uint32, optional, tag = 5)]
    pub loop_index: Option<u32>,
    /// Whether the connection carries [`ForwardRequest`]s and [`ForwardResponse`]s.
    #[prost(bool, tag = 6)]
    pub is_forwarding: bool,
}

/// A batch of one client's calls to one partition. If a call is rejected without being executed, so are all later
/// calls in the batch.
#[derive(Clone, PartialEq, Message)]
pub struct ForwardRequest {
    #[prost(uint64, tag = 1)]
    pub id: u64,
    #[prost(message, required, tag = 2)]
    pub partition: PartitionId,
    #[prost(message, repeated, tag = 3)]
    pub calls: Vec<ForwardedCall>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ForwardedCall {
    #[prost(bytes = "bytes", repeated, tag = 1)]
    pub arguments: Vec<Bytes>,
    #[prost(bool, tag = 2)]
    pub is_write: bool,
    #[prost(bool, tag = 3)]
    pub allows_follower_read: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct ForwardResponse {
    /// The `id` of the [`ForwardRequest`].
    #[prost(uint64, tag = 1)]
    pub id: u64,
    /// One reply per call, in an encoding that the agent crate defines.
    #[prost(bytes = "bytes", tag = 2)]
    pub replies: Bytes,
}

/// A heartbeat, which also requests a lease.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Ping {
    /// The send time on the sender's monotonic clock, in microseconds. The lease is measured from this time.
    #[prost(uint64, tag = 1)]
    pub sent_at: u64,
    /// The last [`Pong::version`] that the sender received from this peer.
    #[prost(fixed64, optional, tag = 2)]
    pub known_version: Option<u64>,
}

/// The response to a [`Ping`]. For each of the responder's replicas, it grants a lease to a master whose epoch is at
/// least that replica's promised epoch.
#[derive(Clone, PartialEq, Message)]
pub struct Pong {
    #[prost(message, required, tag = 1)]
    pub ping: Ping,
    /// The version of the responder's set of promises.
    #[prost(fixed64, tag = 2)]
    pub version: u64,
    /// The promises of all the responder's replicas. Empty if `ping.known_version` equals `version`.
    #[prost(message, repeated, tag = 3)]
    pub promises: Vec<ReplicaPromise>,
    /// Whether the responder has received no topology from a controller since it started. If so, it is not the
    /// master of any partition, even one that it led before the restart.
    #[prost(bool, tag = 4)]
    pub awaiting_controller: bool,
}

/// A replica's promise to reject epochs lower than `promised_epoch`.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct ReplicaPromise {
    #[prost(message, required, tag = 1)]
    pub replica: ReplicaId,
    #[prost(message, required, tag = 2)]
    pub promised_epoch: Epoch,
}

/// A replication message from one replica of a partition to another.
#[derive(Clone, PartialEq, Message)]
pub struct Envelope {
    #[prost(message, required, tag = 1)]
    pub partition: PartitionId,
    #[prost(message, required, tag = 2)]
    pub epoch: Epoch,
    #[prost(message, required, tag = 3)]
    pub from: ReplicaId,
    #[prost(message, required, tag = 4)]
    pub to: ReplicaId,
    #[prost(oneof = "MessageBody", tags = "5, 6, 7, 8, 9")]
    pub body: Option<MessageBody>,
}

#[derive(Clone, PartialEq, Oneof)]
pub enum MessageBody {
    #[prost(message, tag = 5)]
    Append(Append),
    #[prost(message, tag = 6)]
    Ack(Ack),
    #[prost(message, tag = 7)]
    Reject(Reject),
    /// Instructs the receiver to restore a backup at this index or later.
    #[prost(uint64, tag = 8)]
    Restore(Index),
    /// Requests a new backup, because the sender found no valid backup at this index or later.
    #[prost(uint64, tag = 9)]
    RequestBackup(Index),
}

/// One log entry. The first entry of each epoch has an empty payload.
#[derive(Clone, PartialEq, Message)]
pub struct Entry {
    #[prost(message, required, tag = 1)]
    pub epoch: Epoch,
    #[prost(bytes = "bytes", tag = 2)]
    pub payload: Bytes,
}

/// Replicates the `entries` that follow `previous`. An append with no entries is a probe, which always gets a response.
#[derive(Clone, PartialEq, Message)]
pub struct Append {
    #[prost(message, required, tag = 1)]
    pub previous: Position,
    #[prost(message, repeated, tag = 2)]
    pub entries: Vec<Entry>,
    #[prost(uint64, tag = 3)]
    pub commit_index: Index,
    /// At least one replica lacks the entries after this index. Followers retain them too, because any follower may
    /// become the next master.
    #[prost(uint64, tag = 4)]
    pub retention_index: Index,
    /// How many times the sender has rewound. A [`Reject`] echoes it, so that the sender ignores rejections of
    /// appends sent before its last rewind.
    #[prost(uint64, tag = 5)]
    pub rewind_count: u64,
    /// Whether to acknowledge on receipt, as well as after the fsync.
    #[prost(bool, tag = 6)]
    pub ack_on_receive: bool,
}

/// How much of the sender's log a follower has received, fsynced and seen committed.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Ack {
    #[prost(uint64, tag = 1)]
    pub received_index: Index,
    #[prost(uint64, tag = 2)]
    pub durable_index: Index,
    #[prost(uint64, tag = 3)]
    pub commit_index: Index,
}

/// The response to an [`Append`] whose `previous` position is not in the receiver's log.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Reject {
    /// Copied from the append.
    #[prost(uint64, tag = 1)]
    pub rewind_count: u64,
    /// The append's `previous.index`.
    #[prost(uint64, tag = 2)]
    pub rejected_index: Index,
    /// The `previous.index` to use in the next append.
    #[prost(uint64, tag = 3)]
    pub hint_index: Index,
    /// The last index in the rejecting replica's log.
    #[prost(uint64, tag = 4)]
    pub last_index: Index,
}
