//! A simulated host's reports to the controller.

use std::time::Duration;

use drystone_protocol::WIRE_VERSION;
use drystone_protocol::control::{FromAgent, HostHealth, Register, ReplicaReports};

use super::Host;
use crate::environment::Environment;
use crate::network::Event;

/// The disk usage that a host reports for each replica.
const REPLICA_BYTES: u64 = 1 << 30;
/// A host reports itself unhealthy while an fsync has been in progress for longer than this.
const FSYNC_STALL_THRESHOLD: Duration = Duration::from_secs(2);

impl Host {
    /// Sends the host's registration, health and replica reports to the controller.
    pub(super) fn send_report(&mut self, env: &mut Environment) {
        let now = self.clock.advance_to(env.network.now);
        let Some(agent) = &mut self.agent else { return };
        agent.last_reports = agent.get_node().build_reports();

        let is_log_stalled =
            agent.sync_started_at.is_some_and(|started_at| now.duration_since(started_at) > FSYNC_STALL_THRESHOLD);
        let cluster = &agent.executor.get_topology().cluster;
        let health = HostHealth {
            suspects: agent.leases.lock().get_suspects(),
            unhealthy_reason: is_log_stalled.then(|| "has a stalled log".to_owned()),
            stopping: agent.is_stopping,
            data_bytes: self.stores.len() as u64 * REPLICA_BYTES,
            free_bytes: self.free_bytes,
            revision: cluster.revision,
            ..HostHealth::default()
        };
        let registration = Register {
            version: WIRE_VERSION,
            backup_url: String::new(),
            host: self.info.clone(),
            cluster: self.cluster.clone(),
            run_id: agent.run_id,
            max_feature_version: Some(self.max_feature_version),
            ..Register::default()
        };

        let mut reports = agent.last_reports.clone();
        for report in &mut reports {
            agent.fake_seals.falsify_report(env.disabled_safeguard, report);
        }
        let report = FromAgent {
            health,
            replicas: Some(ReplicaReports { reports }),
            ..std::mem::take(&mut agent.unsent_results)
        };
        let build_event = || Event::Report(Box::new((registration.clone(), report.clone())));
        env.network.send_event(Some(self.info.id.clone()), None, build_event);
    }
}
