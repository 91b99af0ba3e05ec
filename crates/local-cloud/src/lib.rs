//! An Auto Scaling group emulator for one machine. It serves AWS's wire protocol, and its instances are processes.
//!
//! [`group`] is the state machine. `api` serves Auto Scaling and EC2 over HTTP, `supervisor` runs the processes, each
//! with its own `metadata` service, `events` publishes lifecycle hook notifications, and [`balancer`] is a TCP load
//! balancer. Drills and tests can also run a [`zookeeper`] server.

mod api;
pub mod balancer;
mod events;
pub mod group;
mod isolation;
mod metadata;
mod supervisor;
pub mod zookeeper;

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use drystone_protocol::get_unix_millis;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::Notify;

use self::events::EventPublisher;
use self::group::Group;
pub use self::isolation::{allocate_port, build_isolated_command};
pub use self::supervisor::Launcher;
use self::supervisor::Supervisor;

pub const REGION: &str = "us-east-1";
const ACCOUNT_ID: &str = "123456789012";
/// How many previous versions of the group are kept for stale reads.
const MAX_PREVIOUS_VERSIONS: usize = 3;
const TICK_INTERVAL: Duration = Duration::from_millis(100);

/// The emulator: one group, with its state and its instances' disks under `directory`.
pub struct Cloud {
    directory: PathBuf,
    store: Arc<GroupStore>,
}

/// The group's current state, persisted at `path`.
struct GroupStore {
    path: PathBuf,
    group: Mutex<Group>,
    /// Newest first.
    previous_versions: Mutex<VecDeque<Group>>,
    change_notifier: Notify,
}

impl Cloud {
    /// Resumes the group stored in `directory`, or starts with `initial_group` if there is none.
    pub fn open(directory: &Path, initial_group: Group) -> Result<Self> {
        let path = directory.join("group.json");
        let group: Group = match drystone_files::read_if_exists(&path)? {
            Some(bytes) => serde_json::from_slice(&bytes).with_context(|| format!("{} is damaged", path.display()))?,
            None => initial_group,
        };

        let store = GroupStore {
            path,
            group: Mutex::new(group),
            previous_versions: Mutex::default(),
            change_notifier: Notify::new(),
        };
        store.update_group(|group| group.resume(get_unix_millis()))?;
        Ok(Self { directory: directory.to_owned(), store: Arc::new(store) })
    }

    pub fn get_group(&self) -> Group {
        self.store.group.lock().clone()
    }

    /// Runs until `shutdown` completes, then stops every process and keeps every instance's disk.
    /// Hooks that have a target ARN publish to the SNS and SQS emulator at `events_endpoint`.
    pub async fn run(
        self,
        listener: TcpListener,
        launcher: Launcher,
        events_endpoint: Option<String>,
        shutdown: impl Future<Output = ()>,
    ) -> Result<()> {
        let mut supervisor = Supervisor::new(self.directory.join("instances"), launcher, self.store.clone());
        let mut publisher = events_endpoint.map(EventPublisher::new).transpose()?;
        let supervision_loop = async {
            loop {
                let dead_ids = supervisor.reap_processes();
                self.store.update_group(|group| {
                    for instance in &mut group.instances {
                        instance.running &= !dead_ids.contains(&instance.id);
                    }
                    group.tick(get_unix_millis());
                })?;

                let group = self.get_group();
                supervisor.reconcile_processes(&group).await?;
                if let Some(publisher) = &mut publisher {
                    publisher.publish_new_events(&group);
                }
                tokio::time::timeout(TICK_INTERVAL, self.store.change_notifier.notified()).await.ok();
            }
        };

        let result = tokio::select! {
            () = shutdown => Ok(()),
            result = axum::serve(listener, api::build_router(self.store.clone())) => result.map_err(Into::into),
            result = supervision_loop => result,
        };
        supervisor.stop_processes().await;
        result
    }
}

impl GroupStore {
    /// Returns the group for a `Describe*` action: a previous version with probability `FaultConfig::stale_reads`,
    /// otherwise the current one. Its `faults` are always current.
    fn get_possibly_stale_group(&self) -> Group {
        let group = self.group.lock();
        let previous_version = fastrand::choice(self.previous_versions.lock().clone());
        let stale_version = previous_version.filter(|_| fastrand::f64() < group.faults.stale_reads);
        let mut snapshot = stale_version.unwrap_or_else(|| group.clone());
        snapshot.faults.clone_from(&group.faults);
        snapshot
    }

    /// Applies `mutate` to a copy of the group, and persists the copy before any reader can see it.
    fn update_group<T>(&self, mutate: impl FnOnce(&mut Group) -> T) -> Result<T> {
        let mut group = self.group.lock();
        let mut updated_group = group.clone();
        let output = mutate(&mut updated_group);
        if updated_group != *group {
            drystone_files::replace_file(&self.path, &serde_json::to_vec_pretty(&updated_group)?)?;
            let mut previous_versions = self.previous_versions.lock();
            previous_versions.push_front(std::mem::replace(&mut *group, updated_group));
            previous_versions.truncate(MAX_PREVIOUS_VERSIONS);
            self.change_notifier.notify_one();
        }
        Ok(output)
    }
}
