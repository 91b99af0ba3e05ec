//! The state that all simulated hosts share.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use drystone_commands::Commands;
use drystone_protocol::PartitionId;

use crate::checker::InvariantChecker;
use crate::network::Network;
use crate::safeguards::Safeguard;
use crate::store::StoreContents;

pub struct Environment {
    pub network: Network,
    pub checker: InvariantChecker,
    pub commands: Arc<Commands>,
    /// Each partition's newest backup.
    pub backups: BTreeMap<PartitionId, StoreContents>,
    /// The highest feature version that newly launched hosts support.
    pub image_feature_version: u32,
    pub max_fsync_latency: Duration,
    pub disabled_safeguard: Option<Safeguard>,
}
