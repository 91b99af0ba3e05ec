//! Measures the controller and the placement algorithm at the largest supported cluster size.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use drystone_client::AdminClient;
use drystone_controller::plan::placement::{CandidateHost, TableLayout, place_tables};
use drystone_controller::state::TargetPlacement;
use drystone_localstack_tests::{WAIT_TIMEOUT, ZOOKEEPER_PASSWORD, ZooKeeper, process, wait_until};
use drystone_protocol::HostId;
use drystone_protocol::operations::{Operation, TableSettings};
use drystone_protocol::topology::{HostInfo, Topology};

use crate::simulated_agents::SimulatedAgents;
use crate::{RUN_COUNT, compute_median, get_elapsed_millis, repeat_measurement, report_metric};

const HOST_COUNT: usize = 1000;
const PARTITION_COUNT: u32 = 10_000;
/// The maximum time that real hosts take to suspect a failed peer.
const FAILURE_DETECTION_DELAY: Duration = Duration::from_millis(500);

struct ControllerSample {
    table_creation_millis: f64,
    idle_cpu_percent: f64,
    status_millis: f64,
    /// From the zone failure until every partition has a live master.
    failover_millis: f64,
    /// From the zone failure until no failed host is a voter.
    voter_removal_millis: f64,
}

pub async fn run_benchmark() -> bool {
    let is_placement_target_met = run_placement_benchmark().await;

    println!(
        "\nOne controller, a real ZooKeeper, {HOST_COUNT} simulated hosts and {PARTITION_COUNT} partitions ({RUN_COUNT} runs)"
    );
    let samples = repeat_measurement(async || measure_zone_failure().await).await;
    let collect_values = |get_value: fn(&ControllerSample) -> f64| samples.iter().map(get_value).collect::<Vec<_>>();
    report_metric("creating the table, ms", &collect_values(|sample| sample.table_creation_millis), None);
    report_metric("the controller when settled, % of a core", &collect_values(|sample| sample.idle_cpu_percent), None);
    report_metric("status, ms", &collect_values(|sample| sample.status_millis), None);

    let failover_millis = collect_values(|sample| sample.failover_millis);
    let is_failover_target_met = compute_median(&failover_millis) < 2000.0;
    report_metric(
        "zone failure: every master live, ms",
        &failover_millis,
        Some(("under 2000", is_failover_target_met)),
    );
    report_metric(
        "zone failure: failed voters removed, ms",
        &collect_values(|sample| sample.voter_removal_millis),
        None,
    );

    is_placement_target_met && is_failover_target_met
}

async fn measure_zone_failure() -> ControllerSample {
    let zookeeper = ZooKeeper::start().await;
    let directory = tempfile::tempdir().unwrap();
    let admin_address = format!("127.0.0.1:{}", process::allocate_port());
    let agent_address = format!("127.0.0.1:{}", process::allocate_port());
    std::fs::write(directory.path().join("password"), ZOOKEEPER_PASSWORD).unwrap();

    let mut command = process::build_drystone_command();
    command.args([
        "controller",
        "--partitions=1",
        "--zookeeper",
        &zookeeper.address,
        "--zookeeper-password-file=password",
    ]);
    command.args(["--admin-listen", &admin_address, "--agent-listen", &agent_address]);
    command.env("DRYSTONE_LOG", "error").current_dir(&directory);
    let controller = command.spawn().unwrap();
    let admin = AdminClient::new(&admin_address).unwrap();
    wait_until("the controller to become leader", async || admin.get_status().await.ok()).await;
    let agents = SimulatedAgents::spawn_agents(HOST_COUNT, &agent_address);
    admin.wait_until_settled(Some(HOST_COUNT), WAIT_TIMEOUT).await.unwrap();

    let creation_start_time = Instant::now();
    let operation = Operation::CreateTable {
        name: "large".to_owned(),
        kind: Default::default(),
        partitions: Some(PARTITION_COUNT),
        settings: TableSettings::default(),
    };
    admin.apply_operation(&operation).await.unwrap();
    admin.wait_until_settled(Some(HOST_COUNT), WAIT_TIMEOUT).await.unwrap();
    let table_creation_millis = get_elapsed_millis(creation_start_time);

    let idle_cpu_percent = process::measure_cpu_percent(&[controller.id().unwrap()], Duration::from_secs(3)).await;
    let status_start_time = Instant::now();
    admin.get_status().await.unwrap();
    let status_millis = get_elapsed_millis(status_start_time);

    let failed_hosts: BTreeSet<HostId> =
        agents.hosts.iter().filter(|(host, _)| host.zone == "zone-1").map(|(host, _)| host.id.clone()).collect();
    let mut topology_receiver = agents.topology.clone();
    let failure_time = Instant::now();
    agents.kill_hosts(&failed_hosts, FAILURE_DETECTION_DELAY).await;

    let mut measure_millis_until = async |condition: &dyn Fn(&Topology) -> bool| {
        drop(tokio::time::timeout(WAIT_TIMEOUT, topology_receiver.wait_for(condition)).await.unwrap().unwrap());
        get_elapsed_millis(failure_time)
    };
    let failover_millis = measure_millis_until(&|topology| {
        topology.iter_routes().all(|route| route.master.as_ref().is_some_and(|host| !failed_hosts.contains(host)))
    })
    .await;
    let voter_removal_millis = measure_millis_until(&|topology| {
        topology.iter_routes().all(|route| route.iter_voters().all(|host| !failed_hosts.contains(host)))
    })
    .await;

    ControllerSample { table_creation_millis, idle_cpu_percent, status_millis, failover_millis, voter_removal_millis }
}

async fn run_placement_benchmark() -> bool {
    println!("\nPlacement of 10,000 partitions on 999 hosts, in ms ({RUN_COUNT} runs)");
    let build_host = |index: usize| CandidateHost {
        info: HostInfo {
            id: HostId::from(format!("i-{index:04}")),
            zone: (index % 3).to_string(),
            ..HostInfo::default()
        },
        accepts_replicas: true,
        can_lead: true,
    };
    let all_hosts: Vec<_> = (0..1002).map(build_host).collect();
    let empty_layouts = [TableLayout { replica_count: 3, partitions: vec![TargetPlacement::default(); 10_000] }];
    let settled_layouts = place_tables(&all_hosts[..999], &empty_layouts);

    let mut all_targets_met = true;
    for (name, hosts, initial_layouts, has_target) in [
        ("initial placement", &all_hosts[..999], &empty_layouts[..], true),
        ("one host added to each zone", &all_hosts[..], &settled_layouts[..], false),
        ("one host removed", &all_hosts[1..999], &settled_layouts[..], false),
    ] {
        let elapsed_millis = repeat_measurement(async || {
            let start_time = Instant::now();
            std::hint::black_box(place_tables(hosts, initial_layouts));
            get_elapsed_millis(start_time)
        })
        .await;
        let target = has_target.then(|| ("under 200", compute_median(&elapsed_millis) < 200.0));
        all_targets_met &= report_metric(name, &elapsed_millis, target);
    }
    all_targets_met
}
