//! The harness of the whole-cluster tests and the benchmark: it runs a real `drystone dev`, and a workload whose
//! clients record which writes were acknowledged.
//!
//! The harness panics on any unexpected condition, which fails the calling test.

mod cluster;
pub mod localstack;
pub mod namespaced_cluster;
pub mod process;
mod production;
mod workload;
mod zookeeper;

pub use cluster::{Cluster, format_response, wait_until};
pub use production::{ControllerProcess, ProductionCluster, ZOOKEEPER_PASSWORD};
pub use workload::{Workload, WriteHistory};
pub use zookeeper::ZooKeeper;

use std::path::PathBuf;
use std::time::Duration;

/// The timeout of every wait. It only detects a hang: no test asserts a deadline in real time.
pub const WAIT_TIMEOUT: Duration = Duration::from_mins(2);

/// Resolves `relative_path` against this package's directory, which is the working directory of its tests.
///
/// `CARGO_MANIFEST_DIR` is not used, because the tests may have been compiled in another clone.
pub fn get_package_path(relative_path: &str) -> PathBuf {
    std::path::absolute(relative_path).unwrap()
}
