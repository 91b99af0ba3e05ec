//! Hashes a replica's contents for `drystone verify`, on a thread of its own.

use std::sync::Arc;

use crossbeam_channel::Receiver;
use drystone_protocol::control::Digest;

use crate::report::Reporter;
use crate::stores::{ReplicaStore, StoreRegistry};

#[derive(Clone)]
pub struct DigestWorker {
    pub stores: Arc<StoreRegistry>,
    pub reporter: Arc<Reporter>,
}

/// The channel closes once the hashing thread has taken its snapshot.
pub struct RunningDigest(Receiver<()>);

impl DigestWorker {
    /// Reports the digest, or the error that prevented it, under `marker`.
    pub fn start_digest(&self, replica_store: Arc<ReplicaStore>, marker: u64) -> RunningDigest {
        let (snapshot_guard, snapshot_receiver) = crossbeam_channel::bounded::<()>(0);
        let build_failure = move |error: String| Digest { marker, error: Some(error), ..Digest::default() };
        let Self { stores, reporter } = self.clone();
        let spawn_result = std::thread::Builder::new().name("verify".to_owned()).spawn(move || {
            let scanner = replica_store.store.create_record_scanner();
            drop(snapshot_guard);
            reporter.add_digest(match scanner.compute_digest() {
                Ok((key_count, hash)) => Digest { marker, key_count, hash, error: None },
                Err(error) => build_failure(stores.handle_store_error(&replica_store, error).to_string()),
            });
        });
        if let Err(error) = spawn_result {
            self.reporter.add_digest(build_failure(format!("cannot start the verify thread: {error}")));
        }
        RunningDigest(snapshot_receiver)
    }
}

impl RunningDigest {
    /// After this returns, further writes to the store do not affect the digest.
    pub fn wait_for_snapshot(self) {
        self.0.recv().ok();
    }
}
