//! Runs a [`Controller`]: passes it the agents' reports and the group's state, and executes its decisions.

mod admin;
mod agents;
mod api_builder;
mod forward;
mod group;
mod jobs;
mod metrics;
mod public_routes;
mod term;
mod topology_publisher;

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use axum::routing::get;
use drystone_protocol::admin::{Event, Hint};
use drystone_protocol::{ClusterId, Time, get_unix_millis};
use drystone_security::{Guard, http_server};
use futures::future::{Fuse, FutureExt, try_join_all};
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use self::metrics::Metrics;
use self::term::Term;
use crate::fleet::Fleet;
use crate::state::ClusterState;
use crate::state::store::{ControllerAddresses, Leadership, MAX_BATCH_WRITES, Store};
use crate::status::shard_map;
use crate::{Controller, ControllerSettings};

/// A step that takes longer than this is followed by a cooldown.
const SLOW_STEP_THRESHOLD: Duration = Duration::from_millis(2);
const MAX_STEP_COOLDOWN: Duration = Duration::from_millis(50);
const MAX_IDLE_INTERVAL: Duration = Duration::from_millis(500);
/// The delay between the end of a term and the next election.
const REELECTION_DELAY: Duration = Duration::from_millis(200);
const MAX_EVENTS: usize = 1000;
const SHARD_MAP_PUBLISH_INTERVAL: Duration = Duration::from_millis(200);
const SHARD_MAP_RETRY_INTERVAL: Duration = Duration::from_secs(20);

/// The configuration and dependencies of one controller process.
pub struct ControllerService {
    pub settings: ControllerSettings,
    pub store: Arc<dyn Store>,
    /// With `None`, the controller manages every agent that registers.
    pub fleet: Option<Arc<dyn Fleet>>,
    /// The interval between polls of a group that is not changing.
    pub poll_interval: Duration,
    /// Hints from the webhook and the queue. A standby forwards them to the leader.
    pub hints: mpsc::Receiver<Hint>,
    pub agent_listener: TcpListener,
    pub admin_listener: TcpListener,
    /// If it has no keys, both listeners must be on loopback addresses.
    pub guard: Guard,
}

/// The state that the service's tasks share, and that outlives a term.
struct ServiceContext {
    addresses: ControllerAddresses,
    store: Arc<dyn Store>,
    guard: Guard,
    /// `None` while this controller is not the leader.
    term: Mutex<Option<Arc<Term>>>,
    events: Mutex<VecDeque<Event>>,
    metrics: Metrics,
}

impl ControllerService {
    /// Returns only on a fatal error: the stored state is unreadable, or `guard` does not allow a listener's address.
    pub async fn run(self) -> Result<()> {
        let Self { settings, store, fleet, poll_interval, hints, agent_listener, admin_listener, guard } = self;
        guard.check_listener(agent_listener.local_addr()?)?;
        guard.check_listener(admin_listener.local_addr()?)?;

        let addresses = ControllerAddresses {
            agent_address: agent_listener.local_addr()?.to_string(),
            admin_address: admin_listener.local_addr()?.to_string(),
        };
        let context = Arc::new(ServiceContext {
            addresses,
            store,
            guard: guard.clone(),
            term: Mutex::default(),
            events: Mutex::default(),
            metrics: Metrics::default(),
        });

        let leadership_loop = async {
            let admin_address = &context.addresses.admin_address;
            loop {
                let Leadership { records, live_agents } = tokio::select! {
                    leadership = context.store.acquire_leadership(&context.addresses) => leadership?,
                    never = agents::reject_connections(&agent_listener) => match never {},
                    never = group::extend_hooks_without_leader(fleet.as_deref(), &*context.store) => match never {},
                };

                let state = ClusterState::from_records(records)?;
                let new_cluster_id = ClusterId(fastrand::u64(..));
                let controller = Controller::new(settings.clone(), state, new_cluster_id, fleet.is_some(), Time::now())
                    .with_expected_hosts(live_agents);
                let term = Arc::new(Term::new(controller, fleet.clone()));
                *context.term.lock() = Some(term.clone());
                context.record_event(format!("the controller at {admin_address} leads"));

                let error = tokio::select! {
                    // A process that resumes after a pause must detect the loss of leadership before it does anything else.
                    biased;
                    error = context.store.wait_for_leadership_loss() => error,
                    error = run_step_loop(&term, &context) => error,
                    never = agents::accept_connections(&term, &context.guard, &agent_listener) => match never {},
                    never = run_shard_map_publisher(&term, &*context.store) => match never {},
                    never = group::run_poll_loop(&term, poll_interval) => match never {},
                };

                *context.term.lock() = None;
                context.record_event(format!("the controller at {admin_address} stops leading: {error:#}"));
                tokio::time::sleep(REELECTION_DELAY).await;
            }
        };

        let public_routes = public_routes::build_routes().with_state(context.clone());
        let protected_routes =
            admin::build_routes(&context).route("/metrics", get(metrics::handle_scrape)).with_state(context.clone());
        tokio::select! {
            result = leadership_loop => result,
            never = group::receive_hints(&context, hints) => match never {},
            never = http_server::serve(admin_listener, guard, public_routes, protected_routes) => match never {},
        }
    }
}

/// Steps the controller and executes its decisions, until a commit to the store fails. Returns that error.
async fn run_step_loop(term: &Arc<Term>, context: &ServiceContext) -> anyhow::Error {
    let mut pending_commit = Fuse::terminated();
    let mut fleet_tasks = JoinSet::new();
    loop {
        let (step_start, decisions, topology, has_epoch_changes) = {
            let mut controller = term.controller.lock();
            let now = Time::now();
            let decisions = controller.step(now, get_unix_millis());
            (now, decisions, controller.build_topology(), controller.has_epoch_changes())
        };
        term.topology_publisher.publish(topology);
        term.step_finished.notify_waiters();

        let step_duration = Time::now().duration_since(step_start);
        let (fault_epoch_count, planned_epoch_count) = decisions.activated_epoch_counts;
        context.metrics.step_durations.observe(step_duration.as_secs_f64());
        context.metrics.fault_epoch_count.fetch_add(fault_epoch_count, Relaxed);
        context.metrics.planned_epoch_count.fetch_add(planned_epoch_count, Relaxed);

        for (host, order) in decisions.orders {
            term.send_order(&host, order);
        }
        for event in decisions.events {
            context.record_event(event);
        }
        if !decisions.actions.is_empty() || !decisions.adjustments.is_empty() {
            let store = context.store.clone();
            fleet_tasks.spawn(group::perform_actions(term.clone(), store, decisions.actions, decisions.adjustments));
        }
        while fleet_tasks.try_join_next().is_some() {}
        if !decisions.batch.is_empty() {
            let commits: Vec<_> =
                decisions.batch.chunks(MAX_BATCH_WRITES).map(|writes| context.store.commit(writes.to_vec())).collect();
            pending_commit = try_join_all(commits).fuse();
        }

        // After a slow step, the lock stays released for `step_duration` (at most `MAX_STEP_COOLDOWN`), to process reports.
        let cooldown =
            if step_duration > SLOW_STEP_THRESHOLD { step_duration.min(MAX_STEP_COOLDOWN) } else { Duration::ZERO };
        // With no epoch change in progress there is no imminent deadline, so a large cluster can be stepped less often.
        let idle_interval =
            if has_epoch_changes { Duration::ZERO } else { (10 * step_duration).min(MAX_IDLE_INTERVAL) };
        let wake_time = decisions.wake_time;
        let wait_for_next_step = async {
            if !cooldown.is_zero() {
                tokio::time::sleep(cooldown).await;
            }
            tokio::select! {
                () = term.step_requested.notified() => {}
                () = tokio::time::sleep(wake_time.duration_since(Time::now()).max(idle_interval)) => {}
            }
        };
        tokio::select! {
            result = &mut pending_commit => match result {
                Ok(_) => term.controller.lock().handle_batch_saved(),
                Err(error) => return error,
            },
            () = wait_for_next_step => {}
        }
    }
}

/// Publishes the shard map to `store` whenever the topology or the set of paused hosts changes.
async fn run_shard_map_publisher(term: &Term, store: &dyn Store) -> Infallible {
    let mut last_published = None;
    let mut delay = SHARD_MAP_PUBLISH_INTERVAL;
    loop {
        tokio::time::sleep(delay).await;
        let Some(snapshot) = term.topology_publisher.get_latest() else { continue };
        let paused_hosts = term.controller.lock().get_paused_or_stopping_hosts();
        let is_up_to_date = last_published.as_ref().is_some_and(|(last_snapshot, last_paused_hosts)| {
            Arc::ptr_eq(last_snapshot, &snapshot) && *last_paused_hosts == paused_hosts
        });
        if is_up_to_date {
            continue;
        }

        let shard_map_json = shard_map::render_shard_map(&snapshot.topology, &paused_hosts).to_string();
        match store.publish_shard_map(&shard_map_json).await {
            Ok(()) => {
                last_published = Some((snapshot, paused_hosts));
                delay = SHARD_MAP_PUBLISH_INTERVAL;
            }
            Err(error) => {
                tracing::warn!("cannot publish the shard map: {error:#}");
                last_published = None;
                delay = SHARD_MAP_RETRY_INTERVAL;
            }
        }
    }
}

impl ServiceContext {
    /// Logs `message`, and appends it to the last `MAX_EVENTS` events.
    fn record_event(&self, message: String) {
        tracing::info!("{message}");
        let mut events = self.events.lock();
        if events.len() == MAX_EVENTS {
            events.pop_front();
        }
        events.push_back(Event { time: humantime::format_rfc3339_millis(SystemTime::now()).to_string(), message });
    }
}
