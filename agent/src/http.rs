//! An agent's health checks and metrics. docs/monitoring.md lists them.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use drystone_metrics::Scrape;
use drystone_protocol::Time;
use drystone_security::{Guard, http_server};
use tokio::net::TcpListener;

use crate::cluster_view::ClusterView;
use crate::health::HealthMonitor;
use crate::metrics::Metrics;
use crate::report::Reporter;
use crate::stores::StoreRegistry;

pub struct HttpService {
    pub memory_budget_bytes: usize,
    pub cluster: Arc<ClusterView>,
    pub stores: Arc<StoreRegistry>,
    pub reporter: Arc<Reporter>,
    pub metrics: Arc<Metrics>,
    pub health: Arc<HealthMonitor>,
}

type ServiceState = State<Arc<HttpService>>;

impl HttpService {
    pub async fn serve(self, listener: TcpListener, guard: Guard) -> Infallible {
        let service = Arc::new(self);
        let public_routes = Router::new().route("/healthz", get(check_health)).route("/readyz", get(check_readiness));
        let protected_routes = Router::new().route("/metrics", get(scrape_metrics));
        http_server::serve(
            listener,
            guard,
            public_routes.with_state(service.clone()),
            protected_routes.with_state(service),
        )
        .await
    }

    /// The agent stays ready after it loses the controller, because it keeps serving.
    fn get_unready_reason(&self) -> Option<&'static str> {
        if let Some(reason) = self.health.get_unhealthy_reason(Time::now()) {
            Some(reason)
        } else if self.reporter.get_status().is_stopping {
            Some("is stopping")
        } else if self.cluster.get_topology().get_host(&self.cluster.get_local_host().id).is_none() {
            Some("has not received a topology from a controller")
        } else {
            None
        }
    }

    fn add_request_metrics(&self, scrape: &mut Scrape) {
        let metrics = &self.metrics;
        let read_count = metrics.sum_over_loops(|metrics| metrics.counters.reads);
        let write_count = metrics.sum_over_loops(|metrics| metrics.counters.writes);
        let unavailable_count = metrics.sum_over_loops(|metrics| metrics.counters.unavailable_replies);
        let disk_read_count = metrics.sum_over_loops(|metrics| metrics.counters.disk_reads);
        scrape.add_counter_family(
            "requests",
            "Data commands executed on this host",
            "kind",
            &[("read", read_count), ("write", write_count)],
        );
        scrape.add_histogram(
            "request_duration_seconds",
            "Time from reading a request to replying, for a sample of requests",
            &metrics.request_durations,
        );
        scrape.add_counter("unavailable_replies", "Requests rejected after waiting for a master", unavailable_count);
        scrape.add_counter("disk_reads", "Times that a request had to wait for the disk", disk_read_count);
        scrape.add_gauge("clients", "Open client connections", metrics.client_count.load(Relaxed) as f64);
    }

    fn add_replication_metrics(&self, scrape: &mut Scrape) {
        let metrics = &self.metrics;
        let lags = metrics.get_lag_millis_by_follower().into_iter();
        scrape.add_gauge_family(
            "follower_lag_seconds",
            "A follower's largest lag in the partitions that this host leads",
            ["follower"],
            lags.map(|(follower, lag_millis)| ([follower], lag_millis as f64 / 1000.0)),
        );
        scrape.add_histogram(
            "log_fsync_duration_seconds",
            "Time for one write to the host log, including its fsync",
            &metrics.fsync_durations,
        );
        scrape.add_gauge("log_bytes", "The size of the host log", metrics.log_bytes.load(Relaxed) as f64);
        let write_stall_count = metrics.write_stall_count.load(Relaxed);
        scrape.add_counter("write_stalls", "Times that RocksDB stalled a batch of writes", write_stall_count);
        scrape.add_counter("restored_bytes", "Bytes downloaded from backups", metrics.restored_bytes.load(Relaxed));
    }

    fn add_memory_metrics(&self, scrape: &mut Scrape) {
        let (memtable_bytes, block_cache_bytes) = self.stores.get_engine().get_memory_usage();
        let value_cache_bytes = self.metrics.sum_over_loops(|metrics| metrics.value_cache_bytes);
        let usage = [
            (["memtables"], memtable_bytes as f64),
            (["blocks"], block_cache_bytes as f64),
            (["values"], value_cache_bytes as f64),
        ];
        scrape.add_gauge_family("memory_bytes", "Memory in use, by component", ["use"], usage);
        scrape.add_gauge("memory_budget_bytes", "The value of --memory", self.memory_budget_bytes as f64);
    }

    fn add_host_metrics(&self, scrape: &mut Scrape) {
        let reports = self.reporter.get_replica_reports();
        let master_count = reports.iter().filter(|report| report.master.is_some()).count();
        let replica_counts = [(["master"], master_count as f64), (["follower"], (reports.len() - master_count) as f64)];
        scrape.add_gauge_family("replicas", "Replicas on this host", ["role"], replica_counts);

        let status = self.reporter.get_status();
        scrape.add_gauge("data_bytes", "The size of the replicas' files", status.data_bytes as f64);
        scrape.add_gauge("disk_free_bytes", "Free space on the data directory's disk", status.free_bytes as f64);
        scrape.add_bool_gauge("bucket_failing", "Whether requests to the bucket fail", status.bucket_error.is_some());
        scrape.add_bool_gauge(
            "controller_connected",
            "Whether the agent is connected to the leading controller",
            status.is_connected,
        );
    }
}

async fn check_health(State(service): ServiceState) -> (StatusCode, String) {
    build_check_response(service.health.get_unhealthy_reason(Time::now()))
}

async fn check_readiness(State(service): ServiceState) -> (StatusCode, String) {
    build_check_response(service.get_unready_reason())
}

fn build_check_response(failure_reason: Option<&str>) -> (StatusCode, String) {
    match failure_reason {
        None => (StatusCode::OK, "ok\n".to_owned()),
        Some(reason) => (StatusCode::SERVICE_UNAVAILABLE, format!("the agent {reason}\n")),
    }
}

async fn scrape_metrics(State(service): ServiceState) -> Scrape {
    let mut scrape = Scrape::default();
    service.add_request_metrics(&mut scrape);
    service.add_replication_metrics(&mut scrape);
    service.add_memory_metrics(&mut scrape);
    service.add_host_metrics(&mut scrape);
    scrape
}
