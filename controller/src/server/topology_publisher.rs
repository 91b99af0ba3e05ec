//! Broadcasts the topology to the agents: a full snapshot first, then deltas. Each message is encoded once.

use std::sync::{Arc, OnceLock};

use bytes::{Bytes, BytesMut};
use drystone_protocol::control::ToAgent;
use drystone_protocol::frame;
use drystone_protocol::topology::Topology;
use tokio::sync::{broadcast, watch};

/// A connection that lags by more frames than this restarts from a full snapshot.
const MAX_QUEUED_FRAMES: usize = 64;

pub(super) struct TopologyPublisher {
    latest: watch::Sender<Option<Arc<TopologySnapshot>>>,
    frames: broadcast::Sender<Bytes>,
}

/// One version of the topology, with its lazily encoded frame.
pub(super) struct TopologySnapshot {
    pub topology: Topology,
    frame: OnceLock<Bytes>,
}

impl Default for TopologyPublisher {
    fn default() -> Self {
        Self { latest: watch::Sender::default(), frames: broadcast::Sender::new(MAX_QUEUED_FRAMES) }
    }
}

impl TopologyPublisher {
    pub fn get_latest(&self) -> Option<Arc<TopologySnapshot>> {
        self.latest.borrow().clone()
    }

    /// Broadcasts `topology` if it has changed. `None` sends nothing, so agents keep their current topology.
    pub fn publish(&self, topology: Option<Topology>) {
        self.latest.send_if_modified(|latest| {
            if latest.as_ref().map(|snapshot| &snapshot.topology) == topology.as_ref() {
                return false;
            }

            let snapshot = topology.map(|topology| Arc::new(TopologySnapshot { topology, frame: OnceLock::new() }));
            let previous = std::mem::replace(latest, snapshot);
            if let Some(current) = latest {
                let frame = match previous.and_then(|previous| previous.topology.compute_delta(&current.topology)) {
                    Some(delta) => encode_frame(&ToAgent { changes: Some(delta), ..ToAgent::default() }),
                    None => current.get_frame(),
                };
                self.frames.send(frame).ok();
            }
            true
        });
    }

    /// Waits until there is a topology. Returns its full frame, and a receiver of every later frame.
    pub async fn subscribe(&self) -> (Bytes, broadcast::Receiver<Bytes>) {
        let mut receiver = self.latest.subscribe();
        // This read guard blocks `publish`, so no frame is lost between the snapshot and the subscription.
        let latest = receiver.wait_for(Option::is_some).await.expect("`self` owns the sender");
        let snapshot_frame = latest.as_ref().expect("`wait_for` returned a snapshot").get_frame();
        (snapshot_frame, self.frames.subscribe())
    }
}

impl TopologySnapshot {
    fn get_frame(&self) -> Bytes {
        self.frame
            .get_or_init(|| encode_frame(&ToAgent { topology: Some(self.topology.clone()), ..ToAgent::default() }))
            .clone()
    }
}

fn encode_frame(message: &ToAgent) -> Bytes {
    let mut buffer = BytesMut::new();
    frame::encode(message, &mut buffer);
    buffer.freeze()
}
