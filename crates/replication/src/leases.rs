//! Heartbeats between pairs of hosts, which grant master leases and detect failed peers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use drystone_protocol::peer::{Ping, Pong, ReplicaPromise};
use drystone_protocol::{Epoch, HostId, Member, PartitionConfig, ReplicaId, Time};
use parking_lot::Mutex;

pub const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(100);
/// The lease duration that a master uses. It is short enough to expire before a silent master is suspected.
const LEASE_DURATION: Duration = Duration::from_millis(400);
/// The lease duration that the granting host uses, with 10% added for clock drift.
const LEASE_DURATION_WITH_DRIFT: Duration = Duration::from_millis(440);
/// A peer is reported to the controller after this many unanswered pings. Counting pings instead of elapsed time
/// prevents a host that was itself paused from suspecting its peers when it resumes.
const SUSPECT_PING_COUNT: u32 = 5;
/// Clients are no longer sent to a peer after this many unanswered pings, which is before it is suspected.
const UNRESPONSIVE_PING_COUNT: u32 = 3;

pub type SharedLeases = Arc<Mutex<Leases>>;

/// The leases that this host has granted and received.
pub struct Leases {
    started_at: Time,
    /// Set until the first topology provides this host's peers.
    awaiting_controller: bool,
    /// Changes whenever `promises` changes.
    promises_version: u64,
    /// The promised epoch of each local replica.
    promises: BTreeMap<ReplicaId, Epoch>,
    /// When each host was last granted a lease. Entries are removed after the lease expires.
    grant_times: BTreeMap<HostId, Time>,
    peers: BTreeMap<HostId, PeerState>,
}

#[derive(Default)]
struct PeerState {
    unanswered_ping_count: u32,
    is_disconnected: bool,
    /// The send time of the newest ping that the peer responded to.
    renewed_at: Time,
    promises_version: Option<u64>,
    /// The promised epoch of each of the peer's replicas.
    promises: BTreeMap<ReplicaId, Epoch>,
}

impl Leases {
    /// `initial_version` must be random, so that peers do not confuse this process's promises with those that they
    /// cached before it restarted.
    pub fn new_shared(now: Time, initial_version: u64) -> SharedLeases {
        Arc::new(Mutex::new(Self {
            started_at: now,
            awaiting_controller: true,
            promises_version: initial_version,
            promises: BTreeMap::new(),
            grant_times: BTreeMap::new(),
            peers: BTreeMap::new(),
        }))
    }

    pub fn set_peers<'a>(&mut self, peers: impl Iterator<Item = &'a HostId>) {
        self.awaiting_controller = false;
        let peers: BTreeSet<&HostId> = peers.collect();
        self.peers.retain(|host, _| peers.contains(host));
        for host in peers {
            self.peers.entry(host.clone()).or_default();
        }
    }

    /// Returns a ping for each peer, and counts it as unanswered. Call this once every [`HEARTBEAT_INTERVAL`].
    pub fn build_pings(&mut self, now: Time) -> Vec<(HostId, Ping)> {
        self.grant_times.retain(|_, &mut granted_at| now < granted_at + LEASE_DURATION_WITH_DRIFT);

        let mut pings = Vec::with_capacity(self.peers.len());
        for (host, peer) in &mut self.peers {
            peer.unanswered_ping_count = peer.unanswered_ping_count.saturating_add(1);
            pings.push((host.clone(), Ping { sent_at: now.0, known_version: peer.promises_version }));
        }
        pings
    }

    /// Grants a lease to `sender`, and returns the response to send.
    pub fn handle_ping(&mut self, sender: &HostId, ping: Ping, now: Time) -> Pong {
        self.grant_times.insert(sender.clone(), now);

        let promises = if ping.known_version == Some(self.promises_version) {
            Vec::new()
        } else {
            self.promises.iter().map(|(&replica, &promised_epoch)| ReplicaPromise { replica, promised_epoch }).collect()
        };
        Pong { ping, version: self.promises_version, promises, awaiting_controller: self.awaiting_controller }
    }

    /// Renews the lease from `sender`, unless `pong` is stale.
    pub fn handle_pong(&mut self, sender: &HostId, pong: Pong) {
        let Some(peer) = self.peers.get_mut(sender) else { return };
        let sent_at = Time(pong.ping.sent_at);
        if sent_at <= peer.renewed_at {
            return;
        }

        if pong.ping.known_version != Some(pong.version) {
            peer.promises = pong.promises.iter().map(|promise| (promise.replica, promise.promised_epoch)).collect();
            peer.promises_version = Some(pong.version);
        } else if peer.promises_version != Some(pong.version) {
            // The pong omits the promises, and the cached ones are of a different version.
            return;
        }

        peer.renewed_at = sent_at;
        if !pong.awaiting_controller {
            peer.unanswered_ping_count = 0;
            peer.is_disconnected = false;
        }
    }

    /// Records that the heartbeat connection to `host` has failed.
    pub fn mark_disconnected(&mut self, host: &HostId) {
        if let Some(peer) = self.peers.get_mut(host) {
            peer.is_disconnected = true;
        }
    }

    /// Returns the peers with at least `SUSPECT_PING_COUNT` unanswered pings.
    pub fn get_suspects(&self) -> Vec<HostId> {
        let suspects = self.peers.iter().filter(|(_, peer)| peer.unanswered_ping_count >= SUSPECT_PING_COUNT);
        suspects.map(|(host, _)| host.clone()).collect()
    }

    /// Whether `host` is disconnected, or has at least `UNRESPONSIVE_PING_COUNT` unanswered pings.
    pub fn is_unresponsive(&self, host: &HostId) -> bool {
        let Some(peer) = self.peers.get(host) else { return false };
        peer.is_disconnected || peer.unanswered_ping_count >= UNRESPONSIVE_PING_COUNT
    }

    /// Restricts future lease grants for `replica` to masters of `promised_epoch` or later.
    pub(crate) fn record_promise(&mut self, replica: ReplicaId, promised_epoch: Epoch) {
        self.promises.insert(replica, promised_epoch);
        self.promises_version = self.promises_version.wrapping_add(1);
    }

    pub(crate) fn remove_replica(&mut self, replica: ReplicaId) {
        self.promises.remove(&replica);
        self.promises_version = self.promises_version.wrapping_add(1);
    }

    /// Returns how long `master` may still rely on a lease from this host. With no recorded grant, the lease is
    /// measured from `started_at`, because the previous process may have granted one just before it exited.
    pub(crate) fn get_remaining_lease(&self, master: &HostId, now: Time) -> Duration {
        let granted_at = self.grant_times.get(master).copied().unwrap_or(self.started_at);
        (granted_at + LEASE_DURATION_WITH_DRIFT).duration_since(now)
    }

    /// Returns when the master of `config`, which must be on this host, stops having leases from a quorum.
    pub(crate) fn get_lease_expiry(&self, config: &PartitionConfig) -> Time {
        config.get_quorum_value(|voter: &Member| {
            if *voter == config.master {
                return Time::MAX;
            }
            let Some(peer) = self.peers.get(&voter.host) else { return Time(0) };
            let is_granted = peer.promises.get(&voter.replica).is_some_and(|&epoch| epoch <= config.epoch);
            if is_granted { peer.renewed_at + LEASE_DURATION } else { Time(0) }
        })
    }
}
