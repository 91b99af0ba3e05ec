//! Simulates thousands of agents without disks or clients. Each runs the real replica state machines, and connects to a
//! real controller.
//!
//! Log writes are durable immediately, peer messages go through channels, and the benchmark injects failure detection.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use drystone_protocol::control::{FromAgent, HostHealth, Order, REPORT_INTERVAL, Register, ReplicaReports, ToAgent};
use drystone_protocol::features::LATEST_FEATURE_VERSION;
use drystone_protocol::peer::Envelope;
use drystone_protocol::topology::{HostInfo, Topology};
use drystone_protocol::{HostId, ReplicaId, ReplicaIdentity, Time, WIRE_VERSION, frame};
use drystone_replication::{Leases, Node, ReplicaTask, TaskResult};
use prost::Message;
use tokio::io::AsyncReadExt;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinHandle;

type AgentSenders = HashMap<HostId, mpsc::UnboundedSender<AgentMessage>>;

pub struct SimulatedAgents {
    pub hosts: Vec<(HostInfo, JoinHandle<io::Result<()>>)>,
    /// The first agent's topology. The others receive it too but skip it, because one machine cannot decode a thousand
    /// copies fast enough.
    pub topology: watch::Receiver<Topology>,
    senders: Arc<AgentSenders>,
}

enum AgentMessage {
    /// Replication messages, and the host that sent them.
    Peer(HostId, Vec<Envelope>),
    /// The peers that the agent must report as suspects.
    Suspects(Vec<HostId>),
}

/// Decodes only the `orders` field of a [`ToAgent`].
#[derive(Message)]
struct OrdersOnlyMessage {
    #[prost(message, repeated, tag = 2)]
    orders: Vec<Order>,
}

impl SimulatedAgents {
    pub fn spawn_agents(agent_count: usize, controller_address: &str) -> Self {
        let mut senders = AgentSenders::new();
        let mut receivers = Vec::new();
        for index in 0..agent_count {
            let host = build_host_info(index);
            let (sender, receiver) = mpsc::unbounded_channel();
            senders.insert(host.id.clone(), sender);
            receivers.push((host, receiver));
        }
        let senders = Arc::new(senders);

        // Only the first agent gets `topology_sender`.
        let (topology_sender, topology) = watch::channel(Topology::default());
        let mut topology_sender = Some(topology_sender);
        let mut hosts = Vec::new();
        for (host, receiver) in receivers {
            let agent = run_agent(
                host.clone(),
                controller_address.to_owned(),
                receiver,
                senders.clone(),
                topology_sender.take(),
            );
            hosts.push((host, tokio::spawn(agent)));
        }
        Self { hosts, topology, senders }
    }

    /// Stops `failed_hosts`. After `detection_delay`, each voter suspects those of them that share a partition with it.
    pub async fn kill_hosts(&self, failed_hosts: &BTreeSet<HostId>, detection_delay: Duration) {
        let mut suspects_by_host: HashMap<HostId, BTreeSet<HostId>> = HashMap::new();
        for route in self.topology.borrow().iter_routes() {
            for voter in route.iter_voters() {
                let failed_voters = route.iter_voters().filter(|peer| failed_hosts.contains(peer)).cloned();
                suspects_by_host.entry(voter.clone()).or_default().extend(failed_voters);
            }
        }

        for (host, task) in &self.hosts {
            if failed_hosts.contains(&host.id) {
                task.abort();
            }
        }

        tokio::time::sleep(detection_delay).await;
        for (host_id, suspects) in suspects_by_host {
            self.senders[&host_id].send(AgentMessage::Suspects(Vec::from_iter(suspects))).ok();
        }
    }
}

impl Drop for SimulatedAgents {
    fn drop(&mut self) {
        for (_, task) in &self.hosts {
            task.abort();
        }
    }
}

/// The addresses are only reported to the controller. Nothing connects to them.
fn build_host_info(index: usize) -> HostInfo {
    let format_address = |port: u16| format!("10.0.{}.{}:{port}", index / 250, index % 250);
    HostInfo {
        id: format!("i-0{:016x}", fastrand::u64(..)).into(),
        zone: format!("zone-{}", index % 3),
        rack: None,
        address: format_address(7379),
        peer_address: format_address(7383),
        entry_address: format_address(7384),
    }
}

async fn run_agent(
    host: HostInfo,
    controller_address: String,
    mut receiver: mpsc::UnboundedReceiver<AgentMessage>,
    senders: Arc<AgentSenders>,
    topology_sender: Option<watch::Sender<Topology>>,
) -> io::Result<()> {
    let mut stream = loop {
        match frame::connect(&controller_address).await {
            Ok(stream) => break stream,
            Err(_) => tokio::time::sleep(REPORT_INTERVAL).await,
        }
    };
    let host_id = host.id.clone();
    frame::write(
        &mut stream,
        &Register {
            version: WIRE_VERSION,
            max_feature_version: Some(LATEST_FEATURE_VERSION),
            host,
            ..Register::default()
        },
    )
    .await?;

    let mut node = Node::new(Leases::new_shared(Time::now(), 0), Vec::new(), Time::now());
    let mut health = HostHealth { free_bytes: u64::MAX, ..HostHealth::default() };
    let mut last_sent_reports = None;
    let mut read_buffer = BytesMut::new();
    let mut report_timer = tokio::time::interval(REPORT_INTERVAL);
    report_timer.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);

    loop {
        let mut should_report = false;
        read_buffer.reserve(32 << 10);
        tokio::select! {
            biased;
            Some(first_message) = receiver.recv() => {
                let queued_messages = std::iter::from_fn(|| receiver.try_recv().ok());
                for message in std::iter::once(first_message).chain(queued_messages) {
                    match message {
                        AgentMessage::Peer(sender_id, envelopes) => {
                            for envelope in envelopes {
                                node.handle_message(&sender_id, envelope, Time::now());
                            }
                        }
                        AgentMessage::Suspects(suspects) => {
                            health.suspects = suspects;
                            should_report = true;
                        }
                    }
                }
            }
            _ = report_timer.tick() => should_report = true,
            read_result = stream.read_buf(&mut read_buffer) => {
                assert!(read_result? > 0, "the controller closed the connection");
            }
        }

        while let Some(orders) = decode_orders(&mut read_buffer, topology_sender.as_ref())? {
            for order in orders {
                node.handle_command(order, Time::now());
            }
        }
        while complete_disk_work(&mut node) {}
        for (recipient_id, envelopes) in std::mem::take(&mut node.outbox.messages) {
            senders[&recipient_id].send(AgentMessage::Peer(host_id.clone(), envelopes)).ok();
        }

        // The replica reports are included only if they have changed.
        let current_reports = node.build_reports();
        let has_changed = last_sent_reports.as_ref() != Some(&current_reports);
        if should_report || has_changed {
            let replicas = has_changed.then(|| ReplicaReports { reports: current_reports.clone() });
            last_sent_reports = Some(current_reports);
            frame::write(&mut stream, &FromAgent { health: health.clone(), replicas, ..FromAgent::default() }).await?;
        }
    }
}

/// Decodes one controller message from `read_buffer` and returns its orders, or `None` if the frame is incomplete.
///
/// With a `topology_sender`, also publishes the message's topology or topology delta.
fn decode_orders(
    read_buffer: &mut BytesMut,
    topology_sender: Option<&watch::Sender<Topology>>,
) -> io::Result<Option<Vec<Order>>> {
    let Some(topology_sender) = topology_sender else {
        return Ok(frame::decode(read_buffer)?.map(|message: OrdersOnlyMessage| message.orders));
    };

    let Some(ToAgent { topology, changes, orders, .. }) = frame::decode(read_buffer)? else { return Ok(None) };
    if let Some(topology) = topology {
        topology_sender.send_replace(topology);
    }
    if let Some(delta) = changes {
        topology_sender.send_modify(|topology| topology.apply_delta(delta));
    }
    Ok(Some(orders))
}

/// Immediately completes the log writes, store creations and applies in the outbox of `node`.
///
/// Returns whether the outbox had any disk work.
fn complete_disk_work(node: &mut Node) -> bool {
    let now = Time::now();
    node.advance(now);
    node.outbox.changed_partitions.clear();
    let records = std::mem::take(&mut node.outbox.records);
    let tasks = std::mem::take(&mut node.outbox.tasks);
    let stores_to_create = std::mem::take(&mut node.outbox.stores_to_create);
    let has_work = !records.is_empty() || !tasks.is_empty() || !stores_to_create.is_empty();

    node.handle_log_synced(node.outbox.get_last_sequence());
    for (partition, lineage) in stores_to_create {
        node.handle_store_created(ReplicaIdentity { partition, replica: ReplicaId(fastrand::u64(..)), lineage }, now);
    }
    for (identity, task) in tasks {
        if let ReplicaTask::Apply { last_position, .. } = task {
            node.handle_task_result(identity, TaskResult::Applied(last_position.index), now);
        }
    }
    has_work
}
