//! The embedded store: one file, which each commit replaces atomically.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use async_trait::async_trait;
use drystone_files::DirLock;
use tokio::sync::Mutex;

use super::{ControllerAddresses, Leadership, RecordWrite, Records, Store};

/// A store for a single controller. The process that holds the directory lock is the leader.
pub struct FileStore {
    path: PathBuf,
    records: Mutex<Records>,
    _lock: DirLock,
}

impl FileStore {
    pub fn open(directory: &Path) -> Result<Self> {
        let lock = DirLock::acquire(directory)?;
        Ok(Self { path: directory.join("state.json"), records: Mutex::default(), _lock: lock })
    }
}

#[async_trait]
impl Store for FileStore {
    async fn acquire_leadership(&self, _: &ControllerAddresses) -> Result<Leadership> {
        let records: Records = match drystone_files::read_if_exists(&self.path)? {
            Some(bytes) => {
                serde_json::from_slice(&bytes).with_context(|| format!("{} is damaged", self.path.display()))?
            }
            None => Records::new(),
        };
        *self.records.lock().await = records.clone();
        Ok(Leadership { records, live_agents: BTreeSet::new() })
    }

    async fn wait_for_leadership_loss(&self) -> anyhow::Error {
        std::future::pending().await
    }

    fn get_leader(&self) -> Option<ControllerAddresses> {
        None
    }

    async fn commit(&self, batch: Vec<RecordWrite>) -> Result<()> {
        if batch.is_empty() {
            return Ok(());
        }

        let mut records = self.records.lock().await;
        super::apply_batch(&mut records, batch)?;
        let path = self.path.clone();
        let bytes = serde_json::to_vec(&*records)?;
        tokio::task::spawn_blocking(move || drystone_files::replace_file(&path, &bytes)).await?
    }
}
