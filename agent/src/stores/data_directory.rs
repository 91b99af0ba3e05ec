//! The layout of the data directory, and recovery from it at startup.
//!
//! ```text
//! host.json                the host and cluster that the directory belongs to
//! log/                     the host log
//! replicas/REPLICA-INDEX/  a store; INDEX is that of the backup that it was restored from, or 0
//! restoring/REPLICA/       a restore in progress
//! checkpoints/             backups in progress
//! damaged/                 corrupt or incomplete replicas, kept until every partition is fully replicated again
//! set-aside/               replicas of an older lineage, which only an operator may delete
//! ```

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use drystone_files::{self as files, DirLock};
use drystone_protocol::features::{INITIAL_FEATURE_VERSION, LATEST_FEATURE_VERSION};
use drystone_protocol::topology::HostInfo;
use drystone_protocol::{Cluster, HostId, Index, ReplicaId, get_unix_millis};
use drystone_replication::host_log::{DirectoryDisk, HostLog, LogError, RecoveredReplica, RetentionPolicy};
use drystone_storage::{StorageEngine, Store};
use serde::{Deserialize, Serialize};

use super::replica_store::ReplicaStore;

const HOST_FILE: &str = "host.json";
const SUBDIRECTORIES: [&str; 5] = ["log", "replicas", "restoring", "checkpoints", "damaged"];

/// The contents of `host.json`.
#[derive(Serialize, Deserialize)]
struct HostFile {
    /// The cluster's feature version, so that an older agent refuses to open data that it may not understand.
    format: u32,
    host: HostId,
    #[serde(flatten)]
    membership: Membership,
}

/// What a host stores about its cluster, so that the controller's state can be rebuilt if it is lost.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Membership {
    /// `None` until the host has joined a cluster.
    pub cluster: Option<Cluster>,
    pub peers: Vec<HostInfo>,
}

pub struct DataDirectory {
    root: PathBuf,
    host: HostId,
    _lock: DirLock,
}

pub struct RecoveredData {
    pub log: HostLog<DirectoryDisk>,
    pub replicas: Vec<(Arc<ReplicaStore>, RecoveredReplica)>,
}

impl DataDirectory {
    /// Locks `root`, and initializes it if it has no `host.json`.
    pub fn open(root: &Path, host: &HostId) -> Result<(Self, Membership)> {
        let directory = Self { _lock: DirLock::acquire(root)?, root: root.to_owned(), host: host.clone() };
        let path = root.join(HOST_FILE);
        let Some(contents) = files::read_if_exists(&path)? else {
            if let Some(name) = SUBDIRECTORIES.iter().find(|name| root.join(name).exists()) {
                bail!(
                    "{} has a subdirectory named {name}, but no host.json: use a dedicated data directory for the agent",
                    root.display()
                );
            }
            directory.save_membership(&Membership::default())?;
            return Ok((directory, Membership::default()));
        };

        let host_file: HostFile =
            serde_json::from_slice(&contents).with_context(|| format!("{} is damaged", path.display()))?;
        ensure!(
            host_file.format <= LATEST_FEATURE_VERSION,
            "{} was written by a newer release, in format {} (this release reads up to {LATEST_FEATURE_VERSION}): upgrade the agent",
            root.display(),
            host_file.format
        );
        ensure!(
            host_file.host == *host,
            "{} belongs to host {}, not {host}: start the agent with that id, or with another directory",
            root.display(),
            host_file.host
        );
        Ok((directory, host_file.membership))
    }

    pub fn save_membership(&self, membership: &Membership) -> Result<()> {
        let format = membership.cluster.as_ref().map_or(INITIAL_FEATURE_VERSION, Cluster::get_feature_version);
        let host_file = HostFile { format, host: self.host.clone(), membership: membership.clone() };
        files::replace_file(&self.root.join(HOST_FILE), &serde_json::to_vec(&host_file)?)
    }

    pub fn get_free_bytes(&self) -> Result<u64> {
        let filesystem = rustix::fs::statvfs(&self.root)
            .with_context(|| format!("cannot get the free space of {}", self.root.display()))?;
        Ok(filesystem.f_bavail * filesystem.f_frsize)
    }

    /// `restored_index` is the index of the backup that the store was restored from, or 0.
    pub fn get_store_path(&self, replica: ReplicaId, restored_index: Index) -> PathBuf {
        self.root.join(format!("replicas/{replica}-{restored_index:020}"))
    }

    pub fn get_restore_path(&self, replica: ReplicaId) -> PathBuf {
        self.root.join(format!("restoring/{replica}"))
    }

    /// Returns an unused path. Anything left there is deleted at the next start.
    pub fn generate_checkpoint_path(&self) -> PathBuf {
        self.root.join(format!("checkpoints/{:016x}", fastrand::u64(..)))
    }

    pub fn quarantine_replica(&self, store_path: &Path, reason: &str) -> Result<()> {
        self.move_to_subdirectory("set-aside", store_path, reason)
    }

    pub fn delete_damaged_replicas(&self) -> Result<()> {
        files::remove_dir(&self.root.join("damaged"))
    }

    /// Opens the log and every store. A replica that is corrupt or incomplete moves to `damaged/`, and loses its id.
    pub fn recover_replicas(&self, engine: &StorageEngine, retention: RetentionPolicy) -> Result<RecoveredData> {
        files::remove_dir(&self.root.join("checkpoints"))?;
        for name in SUBDIRECTORIES {
            files::create_dir(&self.root.join(name))?;
        }
        let log_path = self.root.join("log");
        let mut log = match HostLog::open(DirectoryDisk(log_path.clone()), retention, fastrand::u32(..)) {
            Err(error @ LogError::Corrupt { .. }) => {
                self.move_to_subdirectory("damaged", &log_path, &error.to_string())?;
                return self.recover_replicas(engine, retention);
            }
            result => result.with_context(|| format!("cannot open the log in {}", log_path.display()))?,
        };

        let mut store_paths = self.find_newest_stores()?;
        let mut replicas = Vec::new();
        for identity in log.get_identities() {
            let store_path = store_paths.remove(&identity.replica.to_string());
            let opened_store = match store_path.as_ref().map(|path| Store::open(engine, path)).transpose() {
                Err(error) if error.is_corruption_or_missing_file() => {
                    tracing::error!(partition = %identity.partition, "the store is corrupt: {error}");
                    None
                }
                result => result.with_context(|| format!("cannot open partition {}", identity.partition))?,
            };
            let store_position = opened_store.as_ref().map(|(_, position)| *position);
            let recovered_replica = log.recover_replica(identity.replica, store_position)?;
            if let Some(((store, _), recovered_replica)) = opened_store.zip(recovered_replica) {
                replicas.push((ReplicaStore::new(identity, store), recovered_replica));
            } else if let Some(path) = store_path {
                self.move_to_subdirectory("damaged", &path, "the replica is corrupt or incomplete")?;
            }
        }
        for path in store_paths.values() {
            self.move_to_subdirectory("damaged", path, "the log has no record of this store")?;
        }

        for entry in fs::read_dir(self.root.join("restoring"))? {
            let path = entry?.path();
            let has_replica = replicas.iter().any(|(store, _)| self.get_restore_path(store.identity.replica) == path);
            if !has_replica {
                files::remove_dir(&path)?;
            }
        }
        Ok(RecoveredData { log, replicas })
    }

    /// Returns the path of each replica's store, by replica id. Deletes any store that a restore has replaced.
    fn find_newest_stores(&self) -> Result<BTreeMap<String, PathBuf>> {
        let entries = fs::read_dir(self.root.join("replicas"))?;
        let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
        paths.sort();
        let mut newest_stores = BTreeMap::new();
        for path in paths {
            let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            if let Some(replica) = parse_store_name(&name)
                && let Some(replaced_path) = newest_stores.insert(replica.to_owned(), path)
            {
                files::remove_dir(&replaced_path)?;
            }
        }
        Ok(newest_stores)
    }

    fn move_to_subdirectory(&self, subdirectory: &str, path: &Path, reason: &str) -> Result<()> {
        let parent = self.root.join(subdirectory);
        let destination =
            parent.join(format!("{}-{}", get_unix_millis(), path.file_name().unwrap_or_default().display()));
        tracing::error!("{reason}: moving {} to {}", path.display(), destination.display());
        files::create_dir(&parent)?;
        files::rename(path, &destination)
    }
}

/// Returns the replica id in `REPLICA-INDEX`. Any other name, such as that of an operator's copy, is not a store.
fn parse_store_name(name: &str) -> Option<&str> {
    let (replica, index) = name.split_once('-')?;
    (replica.len() == 16 && index.len() == 20 && index.parse::<Index>().is_ok()).then_some(replica)
}
