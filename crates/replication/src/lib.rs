//! Replication, implemented as state machines that do no I/O and read no clock or random source.
//!
//! - [`Node`] owns replicas. Its inputs are messages, orders and task results, and its output is an [`Outbox`].
//! - [`Leases`] is a host's heartbeat and lease state, shared by all its nodes.
//! - [`admission`] decides whether a request that cannot be served locally is held or redirected.
//! - [`host_log`] is the write-ahead log that all of a host's replicas share, on a disk that tests can simulate.

pub mod admission;
mod entries;
pub mod host_log;
mod leases;
mod node;
mod outbox;
mod progress;
mod replica;

pub use leases::{HEARTBEAT_INTERVAL, Leases, SharedLeases};
pub use node::Node;
pub use outbox::{Outbox, RecordSequence, ReplicaTask, RestoreSource, TaskResult};
pub use replica::{CommitStatus, Replica};
