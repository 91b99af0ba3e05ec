//! The executor's interface to a replica's store, and the tasks that it asks its driver to run on one.

use std::sync::Arc;

use bytes::Bytes;
use drystone_encoding::{ScanPage, ScanRequest};
use drystone_protocol::control::RecoveryPoint;
use drystone_protocol::{Index, ReplicaId, ReplicaIdentity};
use drystone_replication::ReplicaTask;

/// One replica's store. No method may block.
pub trait Store {
    fn get_replica_id(&self) -> ReplicaId;

    /// The timestamp of the last applied entry, in Unix milliseconds.
    fn get_log_time(&self) -> u64;

    /// Increases with every applied batch, no later than readers can see that batch.
    fn get_sequence(&self) -> u64;

    /// Returns a reader that fails wherever it would have to wait for the disk.
    fn create_cache_reader(&self) -> impl RecordReader;
}

/// Reads records in the encoding of [`drystone_encoding::record`].
pub trait RecordReader {
    type Error;

    fn get(&self, key: &[u8]) -> Result<Option<Bytes>, Self::Error>;

    fn read_range(&self, scan: &ScanRequest) -> Result<ScanPage, Self::Error>;

    /// Whether the store belongs to a batch table, whose keys are stored without their slots.
    fn is_batch_store(&self) -> bool;
}

pub struct StoreTask<S> {
    pub identity: ReplicaIdentity,
    pub store: Arc<S>,
    pub action: StoreAction,
}

pub enum StoreAction {
    /// A task of the replica's state machine. Pass its result to the node.
    Replication(ReplicaTask),
    /// Hash the store's contents now, and report the digest under `marker`. Only batch tables need this:
    /// other tables carry the marker in their log.
    ComputeDigest { marker: u64 },
    /// Ensure that the bucket has the log up to `last_index`, and report the result under `round`.
    /// With `should_verify`, also download that backup and check it.
    BackUp { last_index: Index, round: u64, should_verify: bool },
    /// Report `replica_point`, and the recovery point of the newest backup, under `marker`.
    ReportRecoveryPoints { marker: u64, replica_point: RecoveryPoint },
}
