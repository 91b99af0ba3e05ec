//! Builds and starts the agent's threads: the log writer, the flusher, and each event loop with its applier.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::{Result, anyhow};
use crossbeam_channel::Sender;
use drystone_partition::{Executor, ExecutorConfig};
use drystone_replication::host_log::RecoveredReplica;
use tokio::runtime::Handle;

use crate::backup::{BackupWorker, RestoreWorker};
use crate::event_loop::{
    ClientConnections, EventLoop, EventLoopParts, LoopReporter, RequestRouter, SystemClock, TaskDispatcher,
};
use crate::failure::FailureSender;
use crate::health::HealthMonitor;
use crate::mailbox::{Inbox, Mailboxes};
use crate::network::{LoopDialer, PeerDialer};
use crate::report::Reporter;
use crate::session::SessionServices;
use crate::stores::{RecoveredData, ReplicaStore};
use crate::workers::applier::{Applier, ApplyJob};
use crate::workers::digest::DigestWorker;
use crate::workers::flusher::run_flusher;
use crate::workers::log_writer::{LogJob, LogWriter};
use crate::workers::store_tasks::StoreWorker;

pub(super) struct ThreadSpawner {
    pub value_cache_bytes_per_loop: usize,
    pub services: Arc<SessionServices>,
    pub mailboxes: Arc<Mailboxes>,
    pub reporter: Arc<Reporter>,
    pub health: Arc<HealthMonitor>,
    pub dialer: PeerDialer,
    pub backup_worker: Arc<BackupWorker>,
    pub restore_worker: Arc<RestoreWorker>,
    pub failures: FailureSender,
}

impl ThreadSpawner {
    /// The event loops exit on `LoopMessage::Stop`. Each other thread exits when the last sender of its jobs has.
    pub fn spawn_threads(&self, data: RecoveredData, inboxes: Vec<Inbox>) -> Result<Vec<JoinHandle<()>>> {
        let (log_sender, log_receiver) = crossbeam_channel::unbounded();
        let (flush_sender, flush_receiver) = crossbeam_channel::bounded(1);
        let log_writer = LogWriter {
            log: data.log,
            flush_requests: flush_sender,
            stores: self.services.stores.clone(),
            mailboxes: self.mailboxes.clone(),
            metrics: self.services.metrics.clone(),
            health: self.health.clone(),
            reporter: self.reporter.clone(),
            failures: self.failures.clone(),
            runtime: Handle::current(),
        };
        let stores = self.services.stores.clone();
        let mut threads = vec![
            spawn_thread("log", &self.failures, move || log_writer.run(&log_receiver))?,
            spawn_thread("flush", &self.failures, move || run_flusher(&stores, &flush_receiver))?,
        ];

        let mut replicas_by_loop: Vec<Vec<_>> = inboxes.iter().map(|_| Vec::new()).collect();
        for (replica_store, replica) in data.replicas {
            replicas_by_loop[self.mailboxes.get_owner_index(replica.identity.partition)].push((replica_store, replica));
        }
        for (loop_index, (inbox, replicas)) in inboxes.into_iter().zip(replicas_by_loop).enumerate() {
            let (apply_sender, apply_receiver) = crossbeam_channel::unbounded();
            let applier = Applier {
                loop_index,
                stores: self.services.stores.clone(),
                mailboxes: self.mailboxes.clone(),
                metrics: self.services.metrics.clone(),
                digest_worker: self.build_digest_worker(),
            };
            threads.push(spawn_thread("apply", &self.failures, move || applier.run(&apply_receiver))?);

            let tasks = self.build_task_dispatcher(loop_index, log_sender.clone(), apply_sender);
            let event_loop = self.build_event_loop(inbox, tasks, replicas)?;
            threads.push(spawn_thread("loop", &self.failures, move || event_loop.run())?);
        }
        Ok(threads)
    }

    fn build_event_loop(
        &self,
        inbox: Inbox,
        tasks: TaskDispatcher,
        replicas: Vec<(Arc<ReplicaStore>, RecoveredReplica)>,
    ) -> Result<EventLoop> {
        let loop_index = tasks.loop_index;
        let services = &self.services;
        let config = ExecutorConfig {
            local_host: services.cluster.get_local_host().clone(),
            commands: services.commands.clone(),
            leases: services.leases.clone(),
            clock: Box::new(SystemClock),
            value_cache_bytes: self.value_cache_bytes_per_loop,
        };
        let (replica_stores, recovered_replicas): (Vec<_>, Vec<_>) = replicas.into_iter().unzip();
        let mut executor = Executor::new(config, recovered_replicas);
        for replica_store in replica_stores {
            tasks.install_store(&mut executor, replica_store);
        }

        // This must precede the first report, which would otherwise tell the controller that the host has no replicas.
        let mut reporter = LoopReporter::new(loop_index, self.reporter.clone(), services.metrics.clone());
        reporter.publish_replica_states(&executor);

        let mailboxes = &self.mailboxes;
        let runtime = Handle::current();
        EventLoop::new(EventLoopParts {
            inbox,
            router: RequestRouter::new(executor, loop_index, mailboxes.clone()),
            clients: ClientConnections::new(loop_index, services.clone(), mailboxes.clone(), runtime.clone()),
            tasks,
            reporter,
            dialer: LoopDialer { loop_index, dialer: self.dialer.clone(), mailboxes: mailboxes.clone(), runtime },
            commands: services.commands.clone(),
            health: self.health.clone(),
        })
    }

    fn build_task_dispatcher(
        &self,
        loop_index: usize,
        log_jobs: Sender<LogJob>,
        apply_jobs: Sender<Vec<ApplyJob>>,
    ) -> TaskDispatcher {
        let store_worker = StoreWorker {
            stores: self.services.stores.clone(),
            mailboxes: self.mailboxes.clone(),
            commands: self.services.commands.clone(),
            failures: self.failures.clone(),
            runtime: Handle::current(),
        };
        TaskDispatcher {
            loop_index,
            log_jobs,
            apply_jobs,
            stores: self.services.stores.clone(),
            store_worker: Arc::new(store_worker),
            digest_worker: self.build_digest_worker(),
            backup_worker: self.backup_worker.clone(),
            restore_worker: self.restore_worker.clone(),
        }
    }

    fn build_digest_worker(&self) -> DigestWorker {
        DigestWorker { stores: self.services.stores.clone(), reporter: self.reporter.clone() }
    }
}

/// An error or a panic in `body` stops the agent. A host that kept sending heartbeats without one of its threads
/// would keep its partitions and never serve them.
pub(super) fn spawn_thread(
    name: &'static str,
    failures: &FailureSender,
    body: impl FnOnce() -> Result<()> + Send + 'static,
) -> Result<JoinHandle<()>> {
    let failures = failures.clone();
    let supervised_body = move || {
        let result = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|_| Err(anyhow!("the thread panicked")));
        if let Err(error) = result {
            failures.stop_agent(error.context(format!("the {name} thread failed")));
        }
    };
    Ok(thread::Builder::new().name(name.to_owned()).spawn(supervised_body)?)
}
