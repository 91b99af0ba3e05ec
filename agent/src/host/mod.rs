//! Builds an agent from its components, runs it and stops it.

mod settings;
mod shutdown;
mod threads;

use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use drystone_protocol::Time;
use drystone_protocol::topology::HostInfo;
use drystone_replication::Leases;
use drystone_storage::StorageEngine;
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::sync::oneshot;

pub use self::settings::Settings;
use self::threads::{ThreadSpawner, spawn_thread};
use crate::agent::Agent;
use crate::backup::{BackupWorker, BucketClient, RestoreWorker, maintain_catalog};
use crate::cluster_view::ClusterView;
use crate::controller_client::{AgentInfo, ControllerClient};
use crate::failure::{FailureReceiver, create_failure_channel};
use crate::health::HealthMonitor;
use crate::http::HttpService;
use crate::mailbox::{LoopMessage, Mailboxes};
use crate::metrics::Metrics;
use crate::network::{ClientListener, HeartbeatService, PeerDialer};
use crate::report::Reporter;
use crate::session::SessionServices;
use crate::stores::{DataDirectory, StoreRegistry};
use crate::workers::compactor::Compactor;
use crate::workers::periodic_tasks::PeriodicTasks;

/// An agent that has recovered its data, and has not joined its cluster yet.
pub struct Host {
    agent: Agent,
    cluster_listener: TcpListener,
    entry_listener: TcpListener,
    http_listener: TcpListener,
    client_listener: ClientListener,
    http_service: HttpService,
    controller_client: ControllerClient,
    periodic_tasks: PeriodicTasks,
    compactor: Compactor,
    backup_worker: Arc<BackupWorker>,
    failures: FailureReceiver,
    threads: Vec<JoinHandle<()>>,
    stop_guard: StopGuard,
}

/// Dropping it stops the event loops and the heartbeats.
struct StopGuard {
    mailboxes: Arc<Mailboxes>,
    _heartbeat_shutdown: oneshot::Sender<()>,
}

impl Host {
    /// Requires a multi-threaded Tokio runtime.
    pub async fn start(settings: Settings) -> Result<Self> {
        settings.validate()?;
        let (directory, membership) = DataDirectory::open(&settings.dir, &settings.id)?;
        let cluster_listener = bind_listener(settings.listen).await?;
        let peer_listener = bind_listener(settings.peer_listen).await?;
        let entry_listener = bind_listener(settings.entry_listen).await?;
        let http_listener = bind_listener(settings.http_listen).await?;
        let bucket = settings.buckets.open(&settings.backups).await?;
        let engine = StorageEngine::new(settings.get_rocksdb_memory_bytes())?;
        let recovered_data = directory.recover_replicas(&engine, settings.build_retention_policy())?;
        let value_cache_bytes_per_loop = settings.get_value_cache_bytes_per_loop();

        let local_host = HostInfo {
            id: settings.id,
            zone: settings.zone,
            rack: settings.rack,
            address: cluster_listener.local_addr()?.to_string(),
            peer_address: peer_listener.local_addr()?.to_string(),
            entry_address: entry_listener.local_addr()?.to_string(),
        };
        let replica_count = recovered_data.replicas.len();
        tracing::info!(id = %local_host.id, address = local_host.address, replicas = replica_count, "the agent has started");

        let started_at = Instant::now();
        let guard = settings.guard;
        let (failure_sender, failures) = create_failure_channel();
        let (mailboxes, inboxes) = Mailboxes::create(settings.loops)?;
        let mailboxes = Arc::new(mailboxes);
        let cluster = Arc::new(ClusterView::new(local_host, membership));
        let commands = Arc::new(settings.commands);
        let leases = Leases::new_shared(Time::now(), fastrand::u64(..));
        let reporter = Arc::new(Reporter::new(settings.loops));
        let metrics = Arc::new(Metrics::new(settings.loops));
        let health = Arc::new(HealthMonitor::new(settings.loops));
        let stores = Arc::new(StoreRegistry::new(directory, engine, failure_sender.clone()));
        // The log writer trims the entries of any replica that it does not find here.
        for (replica_store, _) in &recovered_data.replicas {
            stores.insert(replica_store.clone());
        }

        let agent = Agent { cluster: cluster.clone(), commands: commands.clone(), mailboxes: mailboxes.clone() };
        let dialer = PeerDialer { cluster: cluster.clone(), guard: guard.clone() };
        let bucket_client = Arc::new(BucketClient::new(bucket.clone(), cluster.clone(), reporter.clone()));
        let backup_worker = Arc::new(BackupWorker {
            bucket: bucket_client.clone(),
            cluster: cluster.clone(),
            stores: stores.clone(),
            reporter: reporter.clone(),
            backup_interval: settings.backup_interval,
            runtime: Handle::current(),
        });
        let restore_worker = Arc::new(RestoreWorker {
            bucket: bucket_client,
            bucket_opener: settings.buckets,
            cluster: cluster.clone(),
            stores: stores.clone(),
            mailboxes: mailboxes.clone(),
            metrics: metrics.clone(),
            reporter: reporter.clone(),
            failures: failure_sender.clone(),
            runtime: Handle::current(),
        });
        let periodic_tasks =
            PeriodicTasks { cluster: cluster.clone(), stores: stores.clone(), reporter: reporter.clone(), started_at };
        periodic_tasks.measure_storage()?;

        let (heartbeat_shutdown, heartbeat_shutdown_receiver) = oneshot::channel();
        let stop_guard = StopGuard { mailboxes: mailboxes.clone(), _heartbeat_shutdown: heartbeat_shutdown };
        let spawner = ThreadSpawner {
            value_cache_bytes_per_loop,
            services: Arc::new(SessionServices {
                agent: agent.clone(),
                cluster: cluster.clone(),
                commands,
                guard: guard.clone(),
                leases: leases.clone(),
                metrics: metrics.clone(),
                stores: stores.clone(),
                started_at,
            }),
            mailboxes: mailboxes.clone(),
            reporter: reporter.clone(),
            health: health.clone(),
            dialer: dialer.clone(),
            backup_worker: backup_worker.clone(),
            restore_worker,
            failures: failure_sender.clone(),
        };
        let threads = spawner.spawn_threads(recovered_data, inboxes)?;
        let heartbeat_service = HeartbeatService {
            dialer,
            leases: leases.clone(),
            mailboxes: mailboxes.clone(),
            reporter: reporter.clone(),
            handshake_runtime: Handle::current(),
        };
        let peer_listener = peer_listener.into_std()?;
        spawn_thread("heartbeat", &failure_sender, || {
            heartbeat_service.run(peer_listener, heartbeat_shutdown_receiver)
        })?;

        Ok(Self {
            client_listener: ClientListener {
                guard: guard.clone(),
                require_tls: settings.require_tls,
                mailboxes: mailboxes.clone(),
                metrics: metrics.clone(),
            },
            http_service: HttpService {
                memory_budget_bytes: settings.memory_bytes,
                cluster: cluster.clone(),
                stores: stores.clone(),
                reporter: reporter.clone(),
                metrics: metrics.clone(),
                health: health.clone(),
            },
            compactor: Compactor { cluster: cluster.clone(), stores: stores.clone(), mailboxes: mailboxes.clone() },
            controller_client: ControllerClient {
                agent_info: AgentInfo {
                    pid: settings.report_pid.then(std::process::id),
                    backup_url: settings.backups,
                    http_address: http_listener.local_addr()?.to_string(),
                },
                leader_address: settings.controller,
                termination_notice: settings.notice,
                guard,
                bucket,
                leases,
                cluster,
                stores,
                mailboxes,
                reporter,
                metrics,
                health,
            },
            agent,
            cluster_listener,
            entry_listener,
            http_listener,
            periodic_tasks,
            backup_worker,
            failures,
            threads,
            stop_guard,
        })
    }

    pub fn agent(&self) -> Agent {
        self.agent.clone()
    }

    /// Serves until `stop` completes and the host's masters have been handed over, or until its disk fails.
    pub async fn run(mut self, stop: impl Future<Output = ()>) -> Result<()> {
        let ControllerClient { cluster, reporter, stores, guard, .. } = &self.controller_client;
        let stop_gracefully = async {
            stop.await;
            shutdown::hand_over_masters(cluster, reporter).await;
        };
        tokio::select! {
            () = stop_gracefully => {}
            Some(error) = self.failures.recv() => return Err(error),
            error = self.periodic_tasks.run() => return Err(error),
            never = self.controller_client.run() => match never {},
            never = self.http_service.serve(self.http_listener, guard.clone()) => match never {},
            never = maintain_catalog(&self.backup_worker.bucket, cluster) => match never {},
            never = self.compactor.run() => match never {},
            () = self.client_listener.accept_clients(&self.cluster_listener, false) => {}
            () = self.client_listener.accept_clients(&self.entry_listener, true) => {}
            () = self.backup_worker.run_schedule() => {}
        }

        drop(self.cluster_listener);
        drop(self.entry_listener);
        drop(self.stop_guard);
        let threads = self.threads;
        let stores = stores.clone();
        let close_stores = move || {
            for thread in threads {
                thread.join().ok();
            }
            stores.clear();
        };
        Ok(tokio::task::spawn_blocking(close_stores).await?)
    }
}

impl Drop for StopGuard {
    fn drop(&mut self) {
        self.mailboxes.broadcast(|| LoopMessage::Stop);
    }
}

async fn bind_listener(address: SocketAddr) -> Result<TcpListener> {
    ensure!(
        !address.ip().is_unspecified(),
        "cannot advertise {address} to other hosts: specify this host's own address"
    );
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))
}
