//! The result of planning a request.

use drystone_commands::resp::Arguments;
use drystone_commands::{MergeStrategy, Reply};
use drystone_partition::Call;

use super::keyspace::KeyspaceTask;

/// What the event loop must do with a request.
pub(crate) enum RequestPlan {
    /// Send this reply.
    Reply(Reply),
    /// Execute the call on its partition.
    Execute(Call),
    /// Execute one call per partition, and merge the replies.
    Split {
        calls: Vec<Call>,
        merge_strategy: MergeStrategy,
        /// For each key of the request, the index in `calls` of the call that contains it.
        call_indexes: Vec<u32>,
    },
    /// Plan the request again later. Until then, start none of the connection's later requests.
    Defer(Arguments),
    /// Run a task that queries several partitions.
    Task(KeyspaceTask),
}
