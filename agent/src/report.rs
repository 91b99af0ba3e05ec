//! Collects what the agent has to report to the controller.

use drystone_protocol::control::{
    BackupResult, Digest, FromAgent, HostHealth, MasterStage, RecoveryReport, ReplicaReport, ReplicaReports,
};
use drystone_protocol::topology::Topology;
use drystone_protocol::{DiscardedTable, HostId, ReplicaIdentity, Table, TableKind};
use parking_lot::Mutex;
use tokio::sync::Notify;

pub struct Reporter {
    pending: Mutex<PendingReport>,
    has_update: Notify,
}

/// The state that every report repeats.
#[derive(Clone, Default)]
pub struct HostStatus {
    pub bucket_error: Option<String>,
    pub data_bytes: u64,
    pub free_bytes: u64,
    /// The bucket has the writes of every partition that this host leads up to this time, in Unix milliseconds.
    pub backed_up_until: Option<u64>,
    pub is_stopping: bool,
    pub is_connected: bool,
}

#[derive(Default)]
struct PendingReport {
    status: HostStatus,
    replicas_by_loop: Vec<Vec<ReplicaReport>>,
    have_replicas_changed: bool,
    failed_loads: Vec<DiscardedTable>,
    /// `digests`, `recovery_reports` and `backup_results` are cleared after one report.
    digests: Vec<Digest>,
    recovery_reports: Vec<RecoveryReport>,
    backup_results: Vec<BackupResult>,
}

impl Reporter {
    pub fn new(loop_count: usize) -> Self {
        let pending = PendingReport { replicas_by_loop: vec![Vec::new(); loop_count], ..PendingReport::default() };
        Self { pending: Mutex::new(pending), has_update: Notify::new() }
    }

    pub fn get_status(&self) -> HostStatus {
        self.pending.lock().status.clone()
    }

    /// The change goes out with the next periodic report, unless [`Self::request_report`] is called too.
    pub fn update_status(&self, update: impl FnOnce(&mut HostStatus)) {
        update(&mut self.pending.lock().status);
    }

    pub fn request_report(&self) {
        self.has_update.notify_one();
    }

    pub async fn wait_for_update(&self) {
        self.has_update.notified().await;
    }

    pub fn set_replica_reports(&self, loop_index: usize, reports: Vec<ReplicaReport>) {
        self.update_report(|pending| {
            pending.replicas_by_loop[loop_index] = reports;
            pending.have_replicas_changed = true;
        });
    }

    /// Includes the replicas in the next report even if they are unchanged, as a new connection requires.
    pub fn resend_replica_reports(&self) {
        self.pending.lock().have_replicas_changed = true;
    }

    pub fn add_digest(&self, digest: Digest) {
        self.update_report(|pending| pending.digests.push(digest));
    }

    pub fn add_recovery_report(&self, report: RecoveryReport) {
        self.update_report(|pending| pending.recovery_reports.push(report));
    }

    pub fn add_backup_result(&self, result: BackupResult) {
        self.update_report(|pending| pending.backup_results.push(result));
    }

    /// The failure is repeated in every report until the controller has removed the table.
    pub fn add_failed_load(&self, failure: DiscardedTable) {
        self.update_report(|pending| pending.failed_loads.push(failure));
    }

    pub fn has_load_failed(&self, table_id: u32) -> bool {
        self.pending.lock().failed_loads.iter().any(|failure| failure.table_id == table_id)
    }

    pub fn get_replica_reports(&self) -> Vec<ReplicaReport> {
        self.pending.lock().replicas_by_loop.concat()
    }

    /// The replicas that this host backs up. A batch table has no master, so its preferred replica counts as one.
    pub fn find_master_replicas(&self, topology: &Topology, local_id: &HostId) -> Vec<ReplicaIdentity> {
        let is_master = |report: &&ReplicaReport| {
            let partition = report.identity.partition;
            match topology.cluster.get_table(partition.table).map(Table::kind) {
                Some(TableKind::Replicated) => {
                    report.master.as_ref().is_some_and(|master| master.stage() == MasterStage::Active)
                }
                Some(TableKind::Batch) => {
                    report.has_data && topology.get_route(partition).is_some_and(|route| route.is_led_by(local_id))
                }
                Some(TableKind::Cache) | None => false,
            }
        };
        let pending = self.pending.lock();
        pending.replicas_by_loop.iter().flatten().filter(is_master).map(|report| report.identity).collect()
    }

    /// Fills in the fields of the report that this type owns, and clears those that are sent once.
    pub fn take_report(&self, topology: &Topology) -> FromAgent {
        let mut pending = self.pending.lock();
        pending.failed_loads.retain(|failure| topology.cluster.get_table(failure.table_id).is_some());
        let have_replicas_changed = std::mem::take(&mut pending.have_replicas_changed);
        FromAgent {
            health: HostHealth {
                stopping: pending.status.is_stopping,
                bucket_error: pending.status.bucket_error.clone(),
                data_bytes: pending.status.data_bytes,
                free_bytes: pending.status.free_bytes,
                revision: topology.cluster.revision,
                backed_up_until: pending.status.backed_up_until,
                failed_loads: pending.failed_loads.clone(),
                ..HostHealth::default()
            },
            replicas: have_replicas_changed.then(|| ReplicaReports { reports: pending.replicas_by_loop.concat() }),
            digests: std::mem::take(&mut pending.digests),
            recovery_reports: std::mem::take(&mut pending.recovery_reports),
            backup_results: std::mem::take(&mut pending.backup_results),
            activity: None,
        }
    }

    fn update_report(&self, update: impl FnOnce(&mut PendingReport)) {
        update(&mut self.pending.lock());
        self.request_report();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replicas_and_results_are_reported_once_and_the_status_every_time() {
        let reporter = Reporter::new(2);
        let topology = Topology::default();
        reporter.set_replica_reports(1, vec![ReplicaReport::default()]);
        reporter.add_digest(Digest::default());
        reporter.update_status(|status| status.free_bytes = 7);

        let first_report = reporter.take_report(&topology);
        assert_eq!(first_report.replicas.unwrap().reports.len(), 1);
        assert_eq!(first_report.digests.len(), 1);

        let second_report = reporter.take_report(&topology);
        assert_eq!(second_report.replicas, None);
        assert_eq!(second_report.digests, []);
        assert_eq!(second_report.health.free_bytes, 7);

        reporter.resend_replica_reports();
        assert_eq!(reporter.take_report(&topology).replicas.unwrap().reports.len(), 1);
    }

    #[test]
    fn a_failed_load_is_reported_until_its_table_is_removed() {
        let reporter = Reporter::new(1);
        let mut topology = Topology::default();
        topology.cluster.tables.push(Table { id: 4, ..Table::default() });
        reporter.add_failed_load(DiscardedTable { table_id: 4, reason: "corrupt".to_owned() });

        assert_eq!(reporter.take_report(&topology).health.failed_loads.len(), 1);
        assert!(reporter.has_load_failed(4));
        assert_eq!(reporter.take_report(&Topology::default()).health.failed_loads, []);
    }
}
