//! Rebuilds the stored state from the agents' reports.
//!
//! The voter sets are lost, so each partition gets a provisional configuration of every replica found, all of which
//! must seal. An acknowledged write is in two zones, so the highest log has it unless two replicas are missing.

use std::collections::{BTreeMap, BTreeSet};

use drystone_protocol::admin::Rebuild;
use drystone_protocol::admin::{ErrorCode, OperationError};
use drystone_protocol::control::ReplicaReport;
use drystone_protocol::topology::HostInfo;
use drystone_protocol::{
    Cluster, Epoch, HostId, Member, PartitionConfig, PartitionId, Table, TableKind, TableState, Voter,
};

use crate::observe::ClusterView;
use crate::state::{FailureDomainLevel, PartitionRecord, TargetPlacement, Update};

/// Added to the highest known epoch, because a missing host may have promised epochs that no other host has seen.
pub(crate) const EPOCH_GAP: u64 = 1000;

/// Returns a summary of the hosts and partitions that a rebuild would use, and the updates that perform it.
pub(crate) fn plan_rebuild(view: &ClusterView, accept_loss: bool) -> Result<(Rebuild, Vec<Update>), OperationError> {
    if view.halt_state.is_rebuilding() {
        return Err(ErrorCode::Conflict.with_message("a rebuild is already in progress"));
    }
    let has_rebuilt_partition = view.state.partitions.values().any(|record| record.is_rebuilt);
    if !view.halt_state.is_store_outdated(&view.state) && !has_rebuilt_partition {
        return Err(
            ErrorCode::Conflict.with_message("the store is not behind the agents, so there is nothing to rebuild")
        );
    }
    let mut cluster = find_newest_cluster(view)?;
    let missing_hosts = find_missing_hosts(view, accept_loss)?;

    // Loading tables are dropped but keep their backups: a missing host may know that one had begun serving.
    let loading_tables = cluster.tables.extract_if(.., |table| table.state() == TableState::Loading);
    cluster.dropped_table_ids.extend(loading_tables.map(|table| table.id));
    cluster.revision += 1;

    let hosts: BTreeMap<HostId, HostInfo> = view.get_reporting_hosts().map(|info| (info.id.clone(), info)).collect();
    let domain_level =
        if view.is_multi_zone(hosts.values()) { FailureDomainLevel::Zone } else { FailureDomainLevel::Host };
    let mut replicas_by_partition: BTreeMap<PartitionId, Vec<(&HostInfo, &ReplicaReport)>> = BTreeMap::new();
    for (host, report) in view.observed.get_live_replicas().filter(|(host, _)| view.observed.is_healthy(host)) {
        replicas_by_partition.entry(report.identity.partition).or_default().push((&hosts[host], report));
    }
    let highest_epoch =
        view.observed.get_live_replicas().map(|(_, report)| report.promised_epoch).max().unwrap_or_default();

    let mut updates: Vec<Update> = hosts.values().cloned().map(Update::Host).collect();
    for table in &cluster.tables {
        for id in table.iter_partition_ids() {
            let stored_epoch = view.state.partitions.get(&id).map(|record| record.newest_epoch).unwrap_or_default();
            let mut replicas = replicas_by_partition.remove(&id).unwrap_or_default();
            let build_fallback = || build_lost_partition_record(table, domain_level, highest_epoch);
            let record = match table.kind() {
                TableKind::Replicated => {
                    match build_provisional_record(table, replicas, domain_level, stored_epoch, accept_loss) {
                        Some(record) => record,
                        None if accept_loss => build_fallback(),
                        None => {
                            return Err(ErrorCode::Unsafe.with_message(format!(
                                "too few replicas of {}/{} were found to be sure of its writes: start more agents, or pass --accept-loss",
                                table.name, id.number
                            )));
                        }
                    }
                }
                TableKind::Batch => {
                    let replica_hosts = replicas.iter().map(|(host, _)| host.id.clone()).collect();
                    let target = TargetPlacement { replicas: replica_hosts, master: None };
                    PartitionRecord { target, ..PartitionRecord::default() }
                }
                TableKind::Cache => {
                    replicas.sort_by_key(|(_, report)| report.promised_epoch);
                    let newest_replica = Vec::from_iter(replicas.pop());
                    build_provisional_record(table, newest_replica, domain_level, stored_epoch, false)
                        .unwrap_or_else(build_fallback)
                }
            };
            updates.push(Update::Partition(id, record));
        }
    }

    let summary = Rebuild {
        cluster: cluster.id.to_string(),
        partitions: updates.len() - hosts.len(),
        hosts: hosts.len(),
        missing: missing_hosts,
    };
    // An outdated store may list a job as running that has since finished or been cancelled.
    updates.extend(super::job_records::cancel_running_jobs(view, "the controller's state has been rebuilt", |_| true));
    // The cluster record is written last, so that a controller that takes over before then also halts.
    updates.push(Update::Cluster(cluster));
    Ok((summary, updates))
}

/// Returns the highest revision of the cluster record among the reporting agents and the store. Fails if they
/// have different cluster ids.
fn find_newest_cluster(view: &ClusterView) -> Result<Cluster, OperationError> {
    let reporting_agents = view.observed.agents.values().filter(|agent| agent.is_reporting);
    let clusters: Vec<&Cluster> =
        reporting_agents.filter_map(|agent| agent.registration.cluster.as_ref()).chain(&view.state.cluster).collect();
    let newest_cluster = clusters
        .iter()
        .max_by_key(|cluster| cluster.revision)
        .ok_or_else(|| ErrorCode::NotReady.with_message("no agent that holds data is reporting"))?;

    match clusters.iter().find(|cluster| cluster.id != newest_cluster.id) {
        Some(other_cluster) => Err(ErrorCode::Conflict.with_message(format!(
            "agents of two clusters are reporting, {} and {}: stop the agents of one cluster",
            newest_cluster.id, other_cluster.id
        ))),
        None => Ok((*newest_cluster).clone()),
    }
}

/// Returns the hosts that the group or an agent lists, and that are not healthy. Without `accept_loss`, fails if
/// they span several failure domains.
fn find_missing_hosts(view: &ClusterView, accept_loss: bool) -> Result<Vec<HostId>, OperationError> {
    if view.startup_grace.is_some() || (view.fleet.is_some() && view.get_group().is_none()) {
        return Err(
            ErrorCode::NotReady.with_message("the controller is still discovering hosts: try again in a few seconds")
        );
    }

    let instances = view.get_group().into_iter().flat_map(|group| &group.instances);
    let launched_instances = instances.filter(|(_, instance)| instance.phase.is_launched());
    let reporting_agents = view.observed.agents.values().filter(|agent| agent.is_reporting);
    let peers = reporting_agents.flat_map(|agent| &agent.registration.peers);
    let mut zone_by_host: BTreeMap<&HostId, &str> =
        launched_instances.map(|(id, instance)| (id, &*instance.zone)).collect();
    zone_by_host.extend(peers.map(|peer| (&peer.id, &*peer.zone)));
    let is_multi_zone = zone_by_host.values().collect::<BTreeSet<_>>().len() > 1;

    zone_by_host.retain(|id, _| !view.observed.is_healthy(id));
    let missing_domains: BTreeSet<&str> =
        zone_by_host.iter().map(|(id, zone)| if is_multi_zone { *zone } else { &*id.0 }).collect();
    if missing_domains.len() > 1 && !accept_loss {
        let host_list = zone_by_host.keys().map(|id| &*id.0).collect::<Vec<_>>().join(", ");
        return Err(ErrorCode::Unsafe.with_message(format!(
            "{host_list} are not reporting, and may hold the only copies of some writes: start them, or pass --accept-loss"
        )));
    }
    Ok(zone_by_host.into_keys().cloned().collect())
}

/// Builds the record of a partition with no replica left. Its only voter is a placeholder that never reports, so the
/// partition waits until `drystone recover` restores it from a backup.
fn build_lost_partition_record(
    table: &Table,
    domain_level: FailureDomainLevel,
    highest_epoch: Epoch,
) -> PartitionRecord {
    let epoch = Epoch(highest_epoch.0 + EPOCH_GAP);
    let master = Member { host: "its lost hosts".into(), ..Member::default() };
    let voters = vec![Voter { member: master.clone(), domain: String::new() }];
    let config =
        PartitionConfig { epoch, master, voters, min_copies: table.get_min_copies(), durability: table.durability };
    PartitionRecord {
        newest_epoch: epoch,
        active_config: Some(config),
        domain_level,
        is_rebuilt: true,
        ..PartitionRecord::default()
    }
}

/// Builds a record whose voters are all of the `replicas` in the newest lineage. Returns `None` if `replicas` is
/// empty, or if more than one replica is missing and `accept_loss` is false.
fn build_provisional_record(
    table: &Table,
    mut replicas: Vec<(&HostInfo, &ReplicaReport)>,
    domain_level: FailureDomainLevel,
    stored_epoch: Epoch,
    accept_loss: bool,
) -> Option<PartitionRecord> {
    let get_rank = |(_, report): &(&HostInfo, &ReplicaReport)| {
        (report.identity.lineage, report.promised_epoch, report.master.is_some())
    };
    let (master_host, newest_report) = *replicas.iter().max_by_key(|replica| get_rank(replica))?;
    replicas.retain(|(_, report)| report.identity.lineage == newest_report.identity.lineage);

    // With `accept_loss`, the missing hosts may have writes that these logs lack. A new lineage keeps them apart.
    let lineage = newest_report.identity.lineage + u32::from(accept_loss);
    let complete_replica_count =
        replicas.iter().filter(|(_, report)| !report.restoring && report.promised_epoch > Epoch(0)).count();
    if complete_replica_count + 1 < table.get_replica_count() && !accept_loss {
        return None;
    }

    let build_member =
        |host: &HostInfo, report: &ReplicaReport| Member { host: host.id.clone(), replica: report.identity.replica };
    let epoch = Epoch(newest_report.promised_epoch.max(stored_epoch).0 + EPOCH_GAP);
    let config = PartitionConfig {
        epoch,
        master: build_member(master_host, newest_report),
        voters: replicas
            .iter()
            .map(|(host, report)| Voter { member: build_member(host, report), domain: domain_level.get_domain(host) })
            .collect(),
        min_copies: table.get_min_copies(),
        durability: table.durability,
    };
    let target = TargetPlacement {
        replicas: replicas.iter().map(|(host, _)| host.id.clone()).collect(),
        master: Some(master_host.id.clone()),
    };
    Some(PartitionRecord {
        lineage,
        newest_epoch: epoch,
        active_config: Some(config),
        domain_level,
        target,
        is_rebuilt: true,
    })
}
