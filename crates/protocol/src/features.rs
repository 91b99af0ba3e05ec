//! The cluster feature version, which keeps a release from writing what an older one in the same cluster cannot read.
//!
//! The controller raises the cluster's version once every host supports a higher one. Until then the cluster can be
//! rolled back. Afterwards it refuses older agents and controllers.

pub const INITIAL_FEATURE_VERSION: u32 = 1;
/// Agents verify a decommission's final backup.
pub const AGENT_DECOMMISSION_VERSION: u32 = 2;
/// The highest version that this release supports.
pub const LATEST_FEATURE_VERSION: u32 = AGENT_DECOMMISSION_VERSION;
