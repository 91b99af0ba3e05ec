//! Models the work that an agent does off its event loop: disk reads, applying entries, backups and restores.

use std::time::Duration;

use drystone_encoding::effects;
use drystone_partition::{Clock, DiskRead, StoreAction, StoreTask};
use drystone_protocol::control::{BackupResult, RecoveryPoint, RecoveryReport};
use drystone_protocol::peer::Entry;
use drystone_protocol::topology::Topology;
use drystone_protocol::{Index, PartitionId, Position, ReplicaId, ReplicaIdentity, Time};
use drystone_replication::host_log::ReplicaWatermarks;
use drystone_replication::{Replica, ReplicaTask, RestoreSource, TaskResult};

use super::{AgentProcess, Host};
use crate::environment::Environment;
use crate::network::AgentEvent;
use crate::store::MemoryStore;

const MAX_READ_LATENCY: Duration = Duration::from_millis(2);
/// Long enough for entries to be applied, and for the epoch to change, before the result arrives.
const MAX_DELAYED_READ_LATENCY: Duration = Duration::from_secs(3);

impl Host {
    /// Reads the store now, and delivers the result later.
    pub(super) fn run_disk_read(&self, disk_read: DiskRead<MemoryStore>, env: &mut Environment) {
        let store = disk_read.store.clone();
        let unix_millis = self.clock.get_unix_millis();
        let result =
            disk_read.run(store.create_disk_reader(), &env.commands, unix_millis, |error| format!("{error:?}"));
        self.deliver_read_result(AgentEvent::DiskReadFinished(result), env);
    }

    pub(super) fn run_store_task(&mut self, task: StoreTask<MemoryStore>, env: &mut Environment) {
        let StoreTask { identity, store, action } = task;
        let Some(agent) = self.agent.as_mut().filter(|_| self.stores.contains_key(&identity.replica)) else { return };
        let partition = identity.partition;
        match action {
            StoreAction::Replication(ReplicaTask::Apply { entries, last_position }) => {
                agent.apply_entries(partition, &store, &entries, last_position, env);
                agent.finish_task(identity, TaskResult::Applied(last_position.index));
            }
            StoreAction::Replication(ReplicaTask::Read(first_index)) => {
                let pending_read = agent.log.prepare_read(identity.replica, first_index);
                let entries = pending_read.read().expect("the host log is readable");
                let result = TaskResult::Read { first_index, entries };
                self.deliver_read_result(AgentEvent::TaskFinished(identity, result), env);
            }
            StoreAction::Replication(ReplicaTask::Restore { min_index, source }) => {
                if source == RestoreSource::BackupsOrLoadSource {
                    load_from_source(partition, agent.executor.get_topology(), env);
                }
                self.restore_backup(identity, min_index, env);
            }
            StoreAction::Replication(ReplicaTask::Backup(min_index)) => {
                back_up_store(partition, &store, min_index, env)
            }
            StoreAction::Replication(ReplicaTask::Destroy | ReplicaTask::Quarantine) => {
                self.stores.remove(&identity.replica);
            }
            StoreAction::ComputeDigest { marker } => agent.unsent_results.digests.push(store.compute_digest(marker)),
            // The agent would wait for the entries to be applied. Here the controller's next order tries again.
            StoreAction::BackUp { last_index, .. } if store.get_applied_position().index < last_index => {}
            StoreAction::BackUp { last_index, round, .. } => {
                back_up_store(partition, &store, last_index, env);
                let taken_at = self.clock.get_unix_millis();
                let result = BackupResult { partition, round, taken_at, uploaded_bytes: 0, error: None };
                agent.unsent_results.backup_results.push(result);
            }
            StoreAction::ReportRecoveryPoints { marker, replica_point } => {
                let backup = env.backups.get(&partition);
                let backup =
                    backup.map(|backup| RecoveryPoint { last_position: backup.position, time: backup.log_time });
                let report = RecoveryReport { marker, replica: replica_point, backup, error: None };
                agent.unsent_results.recovery_reports.push(report);
            }
        }
    }

    /// Trims the host log, and flushes the stores whose unflushed entries prevent further trimming.
    pub(super) fn trim_log(&mut self, now: Time) {
        let Some(agent) = &mut self.agent else { return };
        let get_watermarks = |replica_id: ReplicaId| {
            let Some(store) = self.stores.get(&replica_id) else { return ReplicaWatermarks::default() };
            let replica =
                agent.executor.get_node().iter_replicas().find(|replica| replica.get_identity().replica == replica_id);
            ReplicaWatermarks {
                applied_index: store.get_applied_position().index,
                flushed_index: store.get_flushed_position().index,
                retention_indexes: replica.map(Replica::get_retention_indexes).unwrap_or_default(),
            }
        };
        let trim_result = agent.log.trim(get_watermarks).expect("the simulated disk fails only during a crash");

        for (identity, trimmed_through) in trim_result.trimmed {
            agent.executor.get_node_mut().handle_task_result(identity, TaskResult::Trimmed(trimmed_through), now);
        }
        for identity in trim_result.replicas_to_flush {
            if let Some(store) = self.stores.get(&identity.replica) {
                store.flush();
            }
        }
    }

    fn restore_backup(&mut self, identity: ReplicaIdentity, min_index: Index, env: &Environment) {
        let Some(agent) = &mut self.agent else { return };
        let replica = agent.get_node().get_replica(identity.partition);
        if replica.is_none_or(|replica| replica.get_identity().replica != identity.replica) {
            return;
        }
        let backup = env.backups.get(&identity.partition).filter(|backup| backup.position.index >= min_index);
        if let Some(backup) = backup {
            let store = MemoryStore::new(identity.replica, backup.clone());
            self.stores.insert(identity.replica, store.clone());
            agent.executor.install_store(identity.partition, store);
            self.restore_count += 1;
        }
        agent.finish_task(identity, TaskResult::Restored(backup.map(|backup| backup.position)));
    }

    fn deliver_read_result(&self, event: AgentEvent, env: &mut Environment) {
        let Some(agent) = &self.agent else { return };
        let max_latency = if env.network.sample_fault() { MAX_DELAYED_READ_LATENCY } else { MAX_READ_LATENCY };
        env.network.schedule_within(max_latency, agent.wrap_event(&self.info.id, event));
    }
}

impl AgentProcess {
    fn apply_entries(
        &mut self,
        partition: PartitionId,
        store: &MemoryStore,
        entries: &[Entry],
        last_position: Position,
        env: &mut Environment,
    ) {
        let applied_index = store.get_applied_position().index;
        assert_eq!(
            applied_index + entries.len() as u64,
            last_position.index,
            "{partition}: the entries to apply do not start after the store's index {applied_index}"
        );
        for (index, entry) in (applied_index + 1..).zip(entries) {
            env.checker.record_applied_entry(partition, index, entry);
            store.apply_entry(Position { epoch: entry.epoch, index }, &entry.payload);
            if let Some(marker) = effects::get_verify_marker(&entry.payload) {
                self.unsent_results.digests.push(store.compute_digest(marker));
            }
        }
    }

    fn finish_task(&mut self, identity: ReplicaIdentity, result: TaskResult) {
        let now = self.executor.get_iteration_time();
        self.executor.get_node_mut().handle_task_result(identity, result, now);
    }
}

/// Initializes the backup of `partition` from the newest backup of the same partition number in the source table.
fn load_from_source(partition: PartitionId, topology: &Topology, env: &mut Environment) {
    let Some(source) = topology.cluster.get_table(partition.table).and_then(|table| table.load_source.as_ref()) else {
        return;
    };
    let mut contents = env.backups[&PartitionId { table: source.table_id, ..partition }].clone();
    contents.position = Position::INITIAL_LOAD_POSITION;
    env.backups.entry(partition).or_insert(contents);
    env.checker.record_load(partition);
}

/// Replaces the partition's backup, unless that already reaches `min_index` or the store's own position.
fn back_up_store(partition: PartitionId, store: &MemoryStore, min_index: Index, env: &mut Environment) {
    let newest_backup = env.backups.entry(partition).or_default();
    if newest_backup.position.index < min_index.min(store.get_applied_position().index) {
        *newest_backup = store.create_checkpoint();
    }
}
