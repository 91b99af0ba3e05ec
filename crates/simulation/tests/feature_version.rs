//! When the controller raises the cluster's feature version, and what that changes.

use std::time::Duration;

use drystone_protocol::admin::{ErrorCode, HostState};
use drystone_protocol::features::{INITIAL_FEATURE_VERSION, LATEST_FEATURE_VERSION};
use drystone_protocol::jobs::JobRequest;
use drystone_protocol::operations::Operation;
use drystone_simulation::{Simulation, SimulationConfig};

const UPGRADE_DELAY: Duration = Duration::from_secs(10);

fn set_setting(sim: &mut Simulation, name: &str, value: &str) {
    sim.apply_operation(Operation::Set { name: name.to_owned(), value: value.to_owned() }).unwrap();
}

fn create_old_cluster() -> Simulation {
    let config = SimulationConfig { image_feature_version: INITIAL_FEATURE_VERSION, ..SimulationConfig::default() };
    let mut sim = Simulation::new(&config);
    set_setting(&mut sim, "feature-upgrade-delay", "10s");
    sim
}

fn upgrade_hosts(sim: &mut Simulation, host_count: usize) {
    for host in &sim.get_host_ids()[..host_count] {
        sim.install_release(host, LATEST_FEATURE_VERSION);
        sim.run_until_settled(Duration::from_secs(10));
    }
}

fn assert_version_stays_initial(sim: &mut Simulation) {
    sim.run_for(2 * UPGRADE_DELAY);
    assert_eq!(sim.get_status().feature_version, INITIAL_FEATURE_VERSION);
    assert!(sim.get_records().values().all(|(_, json)| json.starts_with(r#"{"format":1,"#)));
}

fn assert_version_is_raised_after_the_delay(sim: &mut Simulation) {
    sim.run_for(UPGRADE_DELAY / 2);
    assert_eq!(sim.get_status().feature_version, INITIAL_FEATURE_VERSION);
    sim.run_for(UPGRADE_DELAY);
    assert_eq!(sim.get_status().feature_version, LATEST_FEATURE_VERSION);
}

#[test]
fn a_new_cluster_starts_at_the_latest_version() {
    let status = Simulation::new(&SimulationConfig::default()).get_status();
    assert_eq!((status.feature_version, status.feature_upgrade_blocker), (LATEST_FEATURE_VERSION, None));
}

#[test]
fn one_old_host_blocks_the_feature_version_upgrade_and_is_named_in_the_error() {
    let mut sim = create_old_cluster();
    upgrade_hosts(&mut sim, 2);
    sim.run_job(JobRequest::Backup { table: None }).unwrap();
    assert_version_stays_initial(&mut sim);

    let hosts = sim.get_host_ids();
    let error = sim.start_job(JobRequest::Decommission).unwrap_err();
    assert_eq!(error.code, ErrorCode::FeatureUnavailable);
    assert!(error.message.contains(&*hosts[2].0) && !error.message.contains(&*hosts[0].0), "{error}");
    assert!(!sim.get_stored_state().is_closed());

    upgrade_hosts(&mut sim, 3);
    assert_version_is_raised_after_the_delay(&mut sim);
    sim.run_job(JobRequest::Decommission).unwrap();
}

#[test]
fn an_offline_host_blocks_the_feature_version_upgrade() {
    let mut sim = create_old_cluster();
    upgrade_hosts(&mut sim, 3);
    let host = sim.get_host_ids().remove(0);
    sim.crash_host(&host);
    assert_version_stays_initial(&mut sim);
    sim.restart_host(&host);
    assert_version_is_raised_after_the_delay(&mut sim);
}

#[test]
fn a_deploy_or_max_feature_version_blocks_the_feature_version_upgrade() {
    let mut sim = create_old_cluster();
    sim.apply_operation(Operation::BeginDeploy { token: 1, resume: false }).unwrap();
    upgrade_hosts(&mut sim, 3);
    assert_version_stays_initial(&mut sim);

    set_setting(&mut sim, "max-feature-version", "1");
    sim.apply_operation(Operation::EndDeploy { token: Some(1) }).unwrap();
    assert_version_stays_initial(&mut sim);

    set_setting(&mut sim, "max-feature-version", "auto");
    assert_version_is_raised_after_the_delay(&mut sim);
}

#[test]
fn an_old_agent_is_refused_once_the_version_is_raised() {
    let mut sim = create_old_cluster();
    upgrade_hosts(&mut sim, 3);
    assert_version_is_raised_after_the_delay(&mut sim);

    let host = sim.get_host_ids().remove(0);
    sim.install_release(&host, INITIAL_FEATURE_VERSION);
    sim.run_for(Duration::from_secs(5));
    let status = sim.get_status();
    assert_eq!(status.hosts.iter().find(|status| status.id == host).unwrap().state, HostState::Silent);
    assert_eq!(status.feature_version, LATEST_FEATURE_VERSION);
}
