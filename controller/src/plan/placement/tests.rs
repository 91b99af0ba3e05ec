//! Tests that placement spreads replicas over failure domains, balances them, and moves the minimum number.

use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn build_host(id: &str, zone: usize, rack: Option<usize>) -> CandidateHost {
    let zone = zone.to_string();
    let rack = rack.map(|rack| rack.to_string());
    let info = HostInfo { id: id.into(), zone, rack, ..HostInfo::default() };
    CandidateHost { info, accepts_replicas: true, can_lead: true }
}

/// Builds `zone_sizes[zone]` hosts in each zone, with ids of the form `zone-index`.
fn build_hosts(zone_sizes: &[usize]) -> Vec<CandidateHost> {
    let mut hosts = Vec::new();
    for (zone, &host_count) in zone_sizes.iter().enumerate() {
        hosts.extend((0..host_count).map(|index| build_host(&format!("{zone}-{index}"), zone, None)));
    }
    hosts
}

/// Places one new table with 3 replicas for each entry of `partition_counts`.
fn place_new_tables(hosts: &[CandidateHost], partition_counts: &[usize]) -> Vec<TableLayout> {
    let empty_layouts: Vec<TableLayout> = partition_counts
        .iter()
        .map(|&count| TableLayout { replica_count: 3, partitions: vec![TargetPlacement::default(); count] })
        .collect();
    place_tables(hosts, &empty_layouts)
}

fn iter_targets(tables: &[TableLayout]) -> impl Iterator<Item = &TargetPlacement> {
    tables.iter().flat_map(|table| &table.partitions)
}

fn count_replicas(tables: &[TableLayout], host: &CandidateHost) -> usize {
    iter_targets(tables).filter(|target| target.replicas.contains(&host.info.id)).count()
}

fn count_masters(tables: &[TableLayout], host: &CandidateHost) -> usize {
    iter_targets(tables).filter(|target| target.master.as_ref() == Some(&host.info.id)).count()
}

fn count_moves(old_layouts: &[TableLayout], new_layouts: &[TableLayout]) -> usize {
    let count_added_hosts = |(old_target, new_target): (&TargetPlacement, &TargetPlacement)| {
        new_target.replicas.iter().filter(|host| !old_target.replicas.contains(host)).count()
    };
    iter_targets(old_layouts).zip(iter_targets(new_layouts)).map(count_added_hosts).sum()
}

/// Returns the maximum of `counts` minus the minimum.
fn compute_imbalance(counts: impl Iterator<Item = usize>) -> usize {
    let counts: BTreeSet<usize> = counts.collect();
    counts.last().unwrap() - counts.first().unwrap()
}

fn assert_valid_placement(hosts: &[CandidateHost], tables: &[TableLayout]) {
    let zones: BTreeSet<&String> = hosts.iter().map(|host| &host.info.zone).collect();
    let zone_by_host: BTreeMap<&HostId, &String> = hosts.iter().map(|host| (&host.info.id, &host.info.zone)).collect();
    for table in tables {
        for target in &table.partitions {
            let replica_hosts: BTreeSet<_> = target.replicas.iter().collect();
            let replica_zones: BTreeSet<_> = target.replicas.iter().map(|id| zone_by_host[id]).collect();
            assert_eq!(replica_hosts.len(), table.replica_count);
            assert_eq!(replica_zones.len(), zones.len().min(table.replica_count));
            assert!(target.replicas.contains(target.master.as_ref().unwrap()));
        }
    }

    // Check each table separately, then all tables together.
    for table_subset in tables.chunks(1).chain([tables]) {
        for zone in &zones {
            let zone_hosts = hosts.iter().filter(|host| host.info.zone == **zone);
            let replica_imbalance = compute_imbalance(zone_hosts.map(|host| count_replicas(table_subset, host)));
            assert!(replica_imbalance <= 1, "replica counts in zone {zone} differ by {replica_imbalance}");
        }
        let master_imbalance = compute_imbalance(hosts.iter().map(|host| count_masters(table_subset, host)));
        assert!(master_imbalance <= 1, "master counts differ by {master_imbalance}");
    }
    assert_eq!(place_tables(hosts, tables), tables, "a balanced layout must be a fixed point of placement");
}

/// Generates three zones of independent sizes, or a single zone.
fn generate_zone_sizes() -> impl Strategy<Value = Vec<usize>> {
    prop_oneof![prop::collection::vec(2..7usize, 3), prop::collection::vec(5..16usize, 1)]
}

/// Generates the partition counts of one to three tables.
fn generate_partition_counts() -> impl Strategy<Value = Vec<usize>> {
    prop::collection::vec(48..100usize, 1..4)
}

proptest! {
    // The search is heuristic in edge cases, so the seed is fixed. Set PROPTEST_CASES to run more cases.
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn adding_hosts_moves_only_their_share_of_replicas(
        zone_sizes in generate_zone_sizes(),
        partition_counts in generate_partition_counts(),
        added_host_count in 1..4usize,
    ) {
        let mut hosts = build_hosts(&zone_sizes);
        let old_host_count = hosts.len();
        let old_layouts = place_new_tables(&hosts, &partition_counts);
        assert_valid_placement(&hosts, &old_layouts);

        for index in 0..added_host_count {
            hosts.push(build_host(&format!("new-{index}"), index % zone_sizes.len(), None));
        }
        let new_layouts = place_tables(&hosts, &old_layouts);
        assert_valid_placement(&hosts, &new_layouts);

        // Each old host keeps one replica of the remainder. Any that are left over must move to new hosts.
        let remainder_move_count = if zone_sizes.len() == 1 {
            (3 * partition_counts.iter().sum::<usize>() % hosts.len()).saturating_sub(old_host_count)
        } else {
            0
        };
        // The fewest replicas that `new_host` can have while it is within one of the other hosts in its zone.
        let get_min_share = |new_host: &CandidateHost| {
            let zone_hosts: Vec<_> = hosts.iter().filter(|host| host.info.zone == new_host.info.zone).collect();
            zone_hosts.iter().map(|host| count_replicas(&new_layouts, host)).sum::<usize>() / zone_hosts.len()
        };
        let share_move_count: usize = hosts[old_host_count..].iter().map(get_min_share).sum();
        prop_assert_eq!(count_moves(&old_layouts, &new_layouts), share_move_count + remainder_move_count);
    }

    #[test]
    fn removing_a_host_moves_only_its_replicas(
        zone_sizes in generate_zone_sizes(),
        partition_counts in generate_partition_counts(),
        removed_index: prop::sample::Index,
        is_replaced: bool
    ) {
        let mut hosts = build_hosts(&zone_sizes);
        let old_layouts = place_new_tables(&hosts, &partition_counts);

        let removed_host = hosts.remove(removed_index.index(hosts.len()));
        if is_replaced {
            hosts.push(build_host("new", removed_host.info.zone.parse().unwrap(), None));
        }
        let new_layouts = place_tables(&hosts, &old_layouts);

        assert_valid_placement(&hosts, &new_layouts);
        prop_assert_eq!(count_moves(&old_layouts, &new_layouts), count_replicas(&old_layouts, &removed_host));
    }

    #[test]
    fn replicas_are_spread_over_any_number_of_zones(
        zone_sizes in prop::collection::vec(2..6usize, 2..6),
        partition_counts in generate_partition_counts(),
    ) {
        let hosts = build_hosts(&zone_sizes);
        assert_valid_placement(&hosts, &place_new_tables(&hosts, &partition_counts));
    }

    #[test]
    fn replicas_in_one_zone_are_placed_in_different_racks(
        rack_sizes in prop::collection::vec(1..5usize, 3..7),
        partition_counts in generate_partition_counts(),
    ) {
        // Each zone of `build_hosts` becomes a rack of zone 0, so the first character of a host id is its rack.
        let mut hosts = build_hosts(&rack_sizes);
        let hosts_without_racks: Vec<_> = hosts.iter().map(|host| build_host(&host.info.id.0, 0, None)).collect();
        let layouts_without_racks = place_new_tables(&hosts_without_racks, &partition_counts);
        for host in &mut hosts {
            *host = build_host(&host.info.id.0, 0, host.info.zone.parse().ok());
        }

        let new_layouts = place_new_tables(&hosts, &partition_counts);
        let migrated_layouts = place_tables(&hosts, &layouts_without_racks);
        for target in iter_targets(&new_layouts).chain(iter_targets(&migrated_layouts)) {
            let racks: BTreeSet<_> = target.replicas.iter().map(|id| &id.0[..1]).collect();
            prop_assert_eq!(racks.len(), 3);
        }
    }
}

#[test]
fn the_largest_cluster_moves_the_minimum_number_of_replicas() {
    let mut hosts = build_hosts(&[333; 3]);
    let old_layouts = place_new_tables(&hosts, &[10_000]);
    assert_valid_placement(&hosts, &old_layouts);

    let scaled_in_layouts = place_tables(&hosts[1..], &old_layouts);
    assert_eq!(count_moves(&old_layouts, &scaled_in_layouts), count_replicas(&old_layouts, &hosts[0]));

    hosts.extend((0..3).map(|zone| build_host(&format!("new-{zone}"), zone, None)));
    let scaled_out_layouts = place_tables(&hosts, &old_layouts);
    assert_eq!(count_moves(&old_layouts, &scaled_out_layouts), 3 * (10_000 / 334));
}

#[test]
fn a_retain_only_host_keeps_its_replicas_and_has_no_masters() {
    let mut hosts = build_hosts(&[2; 3]);
    let old_layouts = place_new_tables(&hosts, &[16]);

    hosts[0].accepts_replicas = false;
    hosts[0].can_lead = false;
    let new_layouts = place_tables(&hosts, &old_layouts);

    assert_eq!(count_moves(&old_layouts, &new_layouts), 0);
    assert_eq!(count_masters(&new_layouts, &hosts[0]), 0);
}

#[test]
fn a_recovered_zone_receives_one_replica_of_each_partition() {
    let hosts = build_hosts(&[2; 3]);
    let old_layouts = place_new_tables(&hosts[..4], &[48]);

    let new_layouts = place_tables(&hosts, &old_layouts);

    assert_valid_placement(&hosts, &new_layouts);
    assert_eq!(count_moves(&old_layouts, &new_layouts), 48);
}

#[test]
fn lowering_the_replica_count_moves_no_replicas() {
    let hosts = build_hosts(&[2; 3]);
    let mut old_layouts = place_new_tables(&hosts, &[48]);

    old_layouts[0].replica_count = 2;
    let new_layouts = place_tables(&hosts, &old_layouts);

    assert_valid_placement(&hosts, &new_layouts);
    assert_eq!(count_moves(&old_layouts, &new_layouts), 0);
}
