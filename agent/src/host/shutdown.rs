//! A graceful stop: the host keeps serving until the controller has moved its masters.

use std::time::{Duration, Instant};

use drystone_protocol::topology::Topology;
use drystone_protocol::{HostId, TableKind};

use crate::cluster_view::ClusterView;
use crate::report::Reporter;

const HANDOVER_TIMEOUT: Duration = Duration::from_secs(10);
const HANDOVER_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// After the handover, the host keeps redirecting clients for this long.
const REDIRECT_GRACE_PERIOD: Duration = Duration::from_millis(500);

/// Returns early if there is no controller to move the masters, or after `HANDOVER_TIMEOUT`.
pub(super) async fn hand_over_masters(cluster: &ClusterView, reporter: &Reporter) {
    tracing::info!("stopping: handing over masters");
    reporter.update_status(|status| status.is_stopping = true);
    reporter.request_report();
    let deadline = Instant::now() + HANDOVER_TIMEOUT;
    while reporter.get_status().is_connected && Instant::now() < deadline {
        if !has_movable_masters(&cluster.get_topology(), &cluster.get_local_host().id) {
            return tokio::time::sleep(REDIRECT_GRACE_PERIOD).await;
        }
        tokio::time::sleep(HANDOVER_POLL_INTERVAL).await;
    }
}

/// A cache table's partitions have no other replica to move to.
fn has_movable_masters(topology: &Topology, host: &HostId) -> bool {
    let movable_tables = topology.cluster.tables.iter().filter(|table| table.kind() != TableKind::Cache);
    let mut routes = movable_tables.filter_map(|table| topology.get_table(table.id)).flat_map(|table| &table.routes);
    routes.any(|route| route.is_led_by(host))
}
