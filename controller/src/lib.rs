//! The controller. [`Controller`] makes every decision, with no I/O, clock or randomness of its own.
//!
//! | Module | Job |
//! | --- | --- |
//! | [`state`] | The stored records, and the file and ZooKeeper stores |
//! | `observe` | Builds a view of the cluster from those records, the agents' reports and the [`fleet`] |
//! | [`plan`] | Decides failovers, placement, replica moves and lifecycle actions from that view |
//! | `operations` | Turns an operator's request into an update of the records |
//! | `jobs` | Runs backups, restores, decommissions, verifications and recoveries as stored state machines |
//! | [`status`] | Describes the cluster to operators |
//! | [`server`] | Performs the I/O: agent connections, AWS calls, commits to the store and the admin API |

mod controller;
pub mod fleet;
mod jobs;
mod observe;
mod operations;
pub mod plan;
pub mod server;
pub mod settings;
pub mod state;
pub mod status;

pub use controller::Controller;
pub use plan::Decisions;
pub use settings::ControllerSettings;
