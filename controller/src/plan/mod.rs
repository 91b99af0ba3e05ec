//! Decides what the cluster should do next. A failover is decided in `epoch/plan.rs`.

pub(crate) mod epoch;
pub(crate) mod feature_version;
pub(crate) mod group;
pub(crate) mod lifecycle;
pub(crate) mod partitions;
pub mod placement;
pub(crate) mod records;
pub(crate) mod replicas;
pub(crate) mod targets;
pub(crate) mod throttle;
pub(crate) mod topology;
pub(crate) mod unreplicated;

use drystone_protocol::control::Order;
use drystone_protocol::{HostId, Time};

use crate::fleet::{GroupAdjustment, InstanceAction};
use crate::state::store::RecordWrite;

/// The output of one [`crate::Controller::step`], which the caller executes.
#[derive(Default)]
pub struct Decisions {
    /// Commit these writes to the store, then call [`crate::Controller::handle_batch_saved`]. If the commit fails, create a
    /// new controller. Writes past the first `MAX_BATCH_WRITES` are all partition records, and may be split over
    /// several commits.
    pub batch: Vec<RecordWrite>,
    pub orders: Vec<(HostId, Order)>,
    pub actions: Vec<(HostId, InstanceAction)>,
    pub adjustments: Vec<GroupAdjustment>,
    pub events: Vec<String>,
    /// The number of epochs that `batch` activates, as (caused by a fault, planned).
    pub activated_epoch_counts: (u64, u64),
    /// The deadline for the next step, even if no input arrives.
    pub wake_time: Time,
}
