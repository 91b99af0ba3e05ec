//! The event queue, the simulated clock, and a network that drops, delays and duplicates messages.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use drystone_controller::fleet::{Group, InstanceAction};
use drystone_controller::state::store::RecordWrite;
use drystone_partition::{DiskRead, DiskReadResult, StoreTask};
use drystone_protocol::control::{FromAgent, Order, Register};
use drystone_protocol::peer::{Envelope, ForwardRequest, ForwardResponse, Ping, Pong};
use drystone_protocol::topology::Topology;
use drystone_protocol::{HostId, PartitionId, ReplicaIdentity, Time};
use drystone_replication::{RecordSequence, TaskResult};
use fastrand::Rng;

use crate::store::MemoryStore;
use crate::workload::ClientRequest;

/// Far above the queue length of a correct cluster, even with paused hosts. Reaching it indicates a message storm.
const MAX_QUEUED_EVENTS: usize = 100_000;
const MAX_LATENCY: Duration = Duration::from_millis(2);
const MAX_DELAYED_LATENCY: Duration = Duration::from_millis(700);
const MAX_DUPLICATE_LATENCY: Duration = Duration::from_secs(2);

pub enum Event {
    /// A message arrives at the host.
    Message(HostId, Message),
    /// An event for the host's agent process with this run id. A restarted agent ignores it.
    Agent(HostId, u64, AgentEvent),
    /// An agent's report arrives at the controller.
    Report(Box<(Register, FromAgent)>),
    /// An event for the controller with this term.
    Controller(u64, ControllerEvent),
    /// A call from the controller arrives at the Auto Scaling group.
    InstanceAction(HostId, InstanceAction),
    GroupTick,
    ClientTick,
}

/// A message to a host. The `HostId` in a variant is the sender.
#[derive(Clone)]
pub enum Message {
    Peer(HostId, Vec<Envelope>),
    Ping(HostId, Ping),
    Pong(HostId, Pong),
    Order(Order),
    Topology(Arc<Topology>),
    Request(ClientRequest),
    ForwardRequest(ForwardingLink, ForwardRequest),
    ForwardResponse(ForwardingLink, ForwardResponse),
    /// A forwarded request has reached a host that is down.
    ConnectionReset(ForwardingLink),
}

/// The connection on which one run of an agent forwards requests to another host.
#[derive(Clone)]
pub struct ForwardingLink {
    pub source: HostId,
    pub run_id: u64,
    pub destination: HostId,
}

/// A timer or an I/O completion inside an agent.
pub enum AgentEvent {
    /// The timer that was set for this time fires.
    Timer(Time),
    Heartbeat,
    /// The fsync of the oldest `record_count` unsynced records completes.
    SyncLog {
        sequence: RecordSequence,
        record_count: usize,
    },
    RunDiskRead(DiskRead<MemoryStore>),
    DiskReadFinished(DiskReadResult),
    RunTask(StoreTask<MemoryStore>),
    TaskFinished(ReplicaIdentity, TaskResult),
    CreateStore {
        partition: PartitionId,
        lineage: u32,
    },
}

pub enum ControllerEvent {
    /// The timer that was set for this time fires.
    Timer(Time),
    /// A batch of writes arrives at the controller's store.
    CommitBatch(Vec<RecordWrite>),
    /// The store's acknowledgement arrives at the controller.
    BatchSaved,
    GroupPolled(Result<Group, String>),
}

/// One end of a link. `None` is the controller.
pub type Endpoint = Option<HostId>;

pub struct Network {
    pub now: Time,
    pub rng: Rng,
    /// The probability of each of three independent faults: a message is dropped, duplicated or delayed.
    pub fault_probability: f64,
    /// The `(source, destination)` pairs whose messages are all dropped.
    pub blocked_links: BTreeSet<(Endpoint, Endpoint)>,
    /// The `(source, destination)` pairs whose pings are dropped. Heartbeats have a connection of their own.
    pub blocked_pings: BTreeSet<(Endpoint, Endpoint)>,
    /// The latest arrival time on each link, so that messages without a fault arrive in order, as with TCP.
    last_arrival_times: BTreeMap<(Endpoint, Endpoint), Time>,
    /// Keyed by time and sequence number, so that simultaneous events run in the order in which they were scheduled.
    queue: BTreeMap<(Time, u64), Event>,
    last_sequence: u64,
}

impl Network {
    pub fn new(seed: u64) -> Self {
        Self {
            now: Time(0),
            rng: Rng::with_seed(seed),
            fault_probability: 0.0,
            blocked_links: BTreeSet::new(),
            blocked_pings: BTreeSet::new(),
            last_arrival_times: BTreeMap::new(),
            queue: BTreeMap::new(),
            last_sequence: 0,
        }
    }

    /// Schedules `event` at `time`, or now if `time` has passed.
    pub fn schedule_at(&mut self, time: Time, event: Event) {
        self.last_sequence += 1;
        assert!(self.queue.len() < MAX_QUEUED_EVENTS, "message storm: {MAX_QUEUED_EVENTS} events are queued");
        self.queue.insert((time.max(self.now), self.last_sequence), event);
    }

    /// Schedules `event` after a random delay of 10% to 100% of `max_delay`.
    pub fn schedule_within(&mut self, max_delay: Duration, event: Event) {
        let time = self.sample_time_within(max_delay);
        self.schedule_at(time, event);
    }

    /// Schedules the event from `build_event` zero, one or two times, according to the link's faults.
    pub fn send_event(&mut self, source: Endpoint, destination: Endpoint, build_event: impl Fn() -> Event) {
        let link = (source, destination);
        if self.blocked_links.contains(&link) || self.sample_fault() {
            return;
        }
        if self.sample_fault() {
            self.schedule_within(MAX_DUPLICATE_LATENCY, build_event());
        }
        self.schedule_arrival(link, build_event());
    }

    /// Drops or delays `message` like any other, but never duplicates it, because executing it is not idempotent.
    pub fn send_to_host_once(&mut self, source: Endpoint, destination: &HostId, message: Message) {
        let link = (source, Some(destination.clone()));
        if !self.blocked_links.contains(&link) && !self.sample_fault() {
            self.schedule_arrival(link, Event::Message(destination.clone(), message));
        }
    }

    pub fn send_to_host(&mut self, source: Endpoint, destination: &HostId, message: &Message) {
        if matches!(message, Message::Ping(..))
            && self.blocked_pings.contains(&(source.clone(), Some(destination.clone())))
        {
            return;
        }
        self.send_event(source, Some(destination.clone()), || Event::Message(destination.clone(), message.clone()));
    }

    /// Removes the next event and advances the clock to its time. If no event is due by `deadline`, advances the clock
    /// to `deadline` and returns `None`.
    pub fn pop_event(&mut self, deadline: Time) -> Option<Event> {
        let Some(entry) = self.queue.first_entry().filter(|entry| entry.key().0 <= deadline) else {
            self.now = deadline;
            return None;
        };
        self.now = entry.key().0;
        Some(entry.remove())
    }

    /// Returns true with probability `fault_probability`.
    pub fn sample_fault(&mut self) -> bool {
        self.rng.f64() < self.fault_probability
    }

    fn schedule_arrival(&mut self, link: (Endpoint, Endpoint), event: Event) {
        if self.sample_fault() {
            return self.schedule_within(MAX_DELAYED_LATENCY, event);
        }
        let sampled_time = self.sample_time_within(MAX_LATENCY);
        let last_arrival_time = self.last_arrival_times.entry(link).or_insert(sampled_time);
        let arrival_time = sampled_time.max(*last_arrival_time);
        *last_arrival_time = arrival_time;
        self.schedule_at(arrival_time, event);
    }

    fn sample_time_within(&mut self, max_delay: Duration) -> Time {
        self.now + max_delay.mul_f64(0.1 + 0.9 * self.rng.f64())
    }
}
