//! One replica's RocksDB instance, with the state that background tasks keep for it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use bytes::Bytes;
use drystone_backup::FileHashCache;
use drystone_encoding::{ScanPage, ScanRequest};
use drystone_partition::RecordReader;
use drystone_protocol::{ReplicaId, ReplicaIdentity};
use drystone_replication::host_log::RetentionIndexes;
use drystone_storage::{Store, StoreError, StoreReader};
use parking_lot::Mutex;

/// A restore replaces the whole value. Dropping the last reference closes RocksDB, which can block.
pub struct ReplicaStore {
    /// The identity when the store was opened. The replica may have moved to a newer lineage since.
    pub identity: ReplicaIdentity,
    pub store: Store,
    /// What the replica needs the host log to retain, as of its event loop's last tick.
    pub retention_indexes: Mutex<RetentionIndexes>,
    /// The table options that have been applied to `store`.
    pub applied_options: Mutex<BTreeMap<String, String>>,
    pub backup_state: BackupState,
}

/// Times are in Unix milliseconds.
#[derive(Default)]
pub struct BackupState {
    pub file_hashes: FileHashCache,
    /// Held for the duration of a backup.
    pub upload_lock: tokio::sync::Mutex<()>,
    /// The rounds of the on-demand backups that are running.
    pub active_rounds: Mutex<BTreeSet<u64>>,
    /// When the checksums of all the store's blocks were last verified.
    pub verified_at: AtomicU64,
    /// When expired backups were last deleted.
    pub cleaned_at: AtomicU64,
    /// On a master: the time up to which the bucket has its writes or, until that is known, when it became the master.
    /// On any other replica: 0.
    pub backed_up_until: AtomicU64,
}

/// Adapts a RocksDB reader to the executor's interface.
pub struct RocksDbReader<'a>(pub StoreReader<'a>);

impl ReplicaStore {
    pub fn new(identity: ReplicaIdentity, store: Store) -> Arc<Self> {
        Arc::new(Self {
            identity,
            store,
            retention_indexes: Mutex::default(),
            applied_options: Mutex::default(),
            backup_state: BackupState::default(),
        })
    }
}

impl drystone_partition::Store for ReplicaStore {
    fn get_replica_id(&self) -> ReplicaId {
        self.identity.replica
    }

    fn get_log_time(&self) -> u64 {
        self.store.get_log_time()
    }

    fn get_sequence(&self) -> u64 {
        self.store.get_sequence()
    }

    fn create_cache_reader(&self) -> impl RecordReader {
        RocksDbReader(self.store.create_cache_reader())
    }
}

impl RecordReader for RocksDbReader<'_> {
    type Error = StoreError;

    fn get(&self, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        self.0.get(key)
    }

    fn read_range(&self, scan: &ScanRequest) -> Result<ScanPage, StoreError> {
        self.0.scan(scan)
    }

    fn is_batch_store(&self) -> bool {
        self.0.is_batch_store()
    }
}
