//! Runs each instance as a child process, with a directory as its disk.

use std::collections::BTreeMap;
use std::fs::File;
use std::net::Ipv4Addr;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};
use tokio::net::TcpListener;
use tokio::process::{Child, Command};
use tokio::task::JoinSet;

use crate::group::{Group, Instance};
use crate::{GroupStore, metadata};

/// The delay before a killed process is reported as a dead instance. If the emulator is killed together with its
/// children, it exits within this delay and records no instance as dead.
const HEALTH_CHECK_DELAY: Duration = Duration::from_millis(500);
const RESTART_DELAY_AFTER_SUCCESS: Duration = Duration::from_millis(200);
const RESTART_DELAY_AFTER_FAILURE: Duration = Duration::from_secs(2);
/// The time between SIGTERM and SIGKILL at shutdown.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(3);

/// Builds the command that an instance runs, from its disk directory and the URL of its metadata service.
pub type Launcher = Box<dyn Fn(&Path, &str) -> Command + Send + Sync>;

enum ProcessState {
    Running(Child),
    /// The process exited and will be restarted, as systemd would do.
    Restarting {
        restart_at: Instant,
    },
    /// The process received SIGKILL, which emulates the loss of the machine.
    Killed {
        killed_at: Instant,
    },
}

pub struct Supervisor {
    directory: PathBuf,
    launcher: Launcher,
    store: Arc<GroupStore>,
    /// By instance id.
    processes: BTreeMap<String, ProcessState>,
    /// By instance id. Dropping a `JoinSet` stops that instance's metadata service.
    metadata_services: BTreeMap<String, JoinSet<()>>,
}

impl Supervisor {
    pub(crate) fn new(directory: PathBuf, launcher: Launcher, store: Arc<GroupStore>) -> Self {
        Self { directory, launcher, store, processes: BTreeMap::new(), metadata_services: BTreeMap::new() }
    }

    /// Records which processes have exited, and returns the ids of those killed at least `HEALTH_CHECK_DELAY` ago.
    pub fn reap_processes(&mut self) -> Vec<String> {
        let now = Instant::now();
        for (id, process) in &mut self.processes {
            let ProcessState::Running(child) = process else { continue };
            let Ok(Some(status)) = child.try_wait() else { continue };
            *process = if status.signal() == Some(Signal::KILL.as_raw()) {
                ProcessState::Killed { killed_at: now }
            } else if status.success() {
                ProcessState::Restarting { restart_at: now + RESTART_DELAY_AFTER_SUCCESS }
            } else {
                let log_path = self.directory.join(id).join("agent.log");
                tracing::warn!("{id} failed ({status}): see {}", log_path.display());
                ProcessState::Restarting { restart_at: now + RESTART_DELAY_AFTER_FAILURE }
            };
        }

        let mut dead_ids = Vec::new();
        for (id, process) in &self.processes {
            if let ProcessState::Killed { killed_at } = process
                && now >= *killed_at + HEALTH_CHECK_DELAY
            {
                dead_ids.push(id.clone());
            }
        }
        dead_ids
    }

    /// Starts the instances that should be running, kills those that should not, and deletes the disks of those that
    /// are no longer in `group`.
    pub async fn reconcile_processes(&mut self, group: &Group) -> Result<()> {
        for instance in group.instances.iter().filter(|instance| instance.running && !instance.has_broken_image) {
            let should_start = match self.processes.get(&instance.id) {
                None => true,
                Some(ProcessState::Restarting { restart_at }) => Instant::now() >= *restart_at,
                Some(ProcessState::Running(_) | ProcessState::Killed { .. }) => false,
            };
            if should_start {
                let child = self
                    .start_instance(instance)
                    .await
                    .with_context(|| format!("cannot start instance {}", instance.id))?;
                self.processes.insert(instance.id.clone(), ProcessState::Running(child));
            }
        }

        for instance in group.instances.iter().filter(|instance| !instance.running) {
            if let Some(ProcessState::Running(child)) = self.processes.get_mut(&instance.id) {
                child.kill().await?;
            }
        }

        let terminated_processes: Vec<_> =
            self.processes.extract_if(.., |id, _| group.instances.iter().all(|instance| instance.id != *id)).collect();
        for (id, process) in terminated_processes {
            if let ProcessState::Running(mut child) = process {
                child.kill().await?;
            }
            self.metadata_services.remove(&id);
            let disk_directory = self.directory.join(id);
            tokio::task::spawn_blocking(move || drystone_files::remove_dir(&disk_directory)).await??;
        }
        Ok(())
    }

    /// Sends SIGTERM to every process, and SIGKILL to those still running after `SHUTDOWN_TIMEOUT`.
    pub async fn stop_processes(self) {
        let mut children = Vec::new();
        for process in self.processes.into_values() {
            if let ProcessState::Running(child) = process {
                children.push(child);
            }
        }
        for pid in children.iter().filter_map(|child| Pid::from_raw(child.id()? as i32)) {
            kill_process(pid, Signal::TERM).ok();
        }

        let deadline = tokio::time::Instant::now() + SHUTDOWN_TIMEOUT;
        for mut child in children {
            if tokio::time::timeout_at(deadline, child.wait()).await.is_err() {
                child.kill().await.ok();
            }
        }
    }

    async fn start_instance(&mut self, instance: &Instance) -> Result<Child> {
        let disk_directory = self.directory.join(&instance.id);
        drystone_files::create_dir(&disk_directory)?;
        let log_file = File::options().append(true).create(true).open(disk_directory.join("agent.log"))?;

        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let metadata_url = format!("http://{}", listener.local_addr()?);
        let mut command = (self.launcher)(&disk_directory, &metadata_url);

        let router = metadata::build_router(self.store.clone(), instance.id.clone());
        let mut metadata_service = JoinSet::new();
        metadata_service.spawn(async { drop(axum::serve(listener, router).await) });
        self.metadata_services.insert(instance.id.clone(), metadata_service);

        command.stdin(Stdio::null()).stdout(log_file.try_clone()?).stderr(log_file).kill_on_drop(true);
        Ok(command.spawn()?)
    }
}
