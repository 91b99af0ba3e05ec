//! Tests of the agent as a library: the example services, and agents that run inside the test process.

use std::sync::Arc;
use std::time::Duration;

use drystone::{Abort, Error, UrlBucketOpener, Value, integer};
use drystone_agent::{Commands, Host, Settings};
use drystone_client::{Response, RouterError};
use drystone_localstack_tests::process::{self, Signal};
use drystone_localstack_tests::{Cluster, wait_until};
use futures::TryStreamExt;
use tokio::sync::{oneshot, watch};

/// Starts a cluster whose hosts run the example binary `program`.
async fn start_service(program: &'static str) -> Cluster {
    let mut cluster = Cluster::new(&["--partitions=4"]);
    cluster.program = program;
    cluster.start_dev().await;
    cluster
}

#[tokio::test]
async fn the_counter_service_loses_no_count_in_a_failover() {
    let cluster = start_service("counter").await;
    let master = cluster.get_master("views").await;
    let mut router = cluster.create_router();
    let mut acknowledged_count = 0;
    let mut unknown_count = 0;
    for attempt in 0..400 {
        if attempt == 200 {
            process::send_signal(master.pid.unwrap(), Signal::KILL);
        }
        match router.call(&["COUNTER.ADD", "views", "1"]).await {
            Ok(Response::Integer(_)) => acknowledged_count += 1,
            Err(RouterError::Unknown(_)) => unknown_count += 1,
            _ => {}
        }
    }

    cluster.wait_until_host_removed_and_settled(&master, 3).await;
    assert!(cluster.call_command("default", "COUNTER.ADD views 1").await.parse::<i64>().is_ok());
    let total: i64 = cluster.call_command("default", "COUNTER.SUM views 60").await.parse().unwrap();
    let expected_range = acknowledged_count..=acknowledged_count + unknown_count;
    assert!(
        acknowledged_count > 200 && expected_range.contains(&(total - 1)),
        "the total is {total} after {acknowledged_count} + 1 acknowledged and {unknown_count} unknown increments"
    );
    cluster.run_cli("verify").await;
}

#[tokio::test]
async fn the_dedup_service_gives_each_event_to_one_worker_through_a_failover() {
    let cluster = start_service("dedup").await;
    let hosts = cluster.get_status().await.hosts;
    let wait_for_address = async |host_index: usize| {
        let command_line = format!("HGET dedup:addresses {}", hosts[host_index].id);
        let read_address =
            async || Some(cluster.call_command("default", &command_line).await).filter(|reply| reply != "nil");
        wait_until("the service has published its address", read_address).await
    };
    let addresses = [wait_for_address(0).await, wait_for_address(1).await];
    let http_client = process::create_http_client();
    let claim_event = async |worker: usize, event: u32| {
        let url = format!("http://{}/orders/{event}/worker-{worker}", addresses[worker]);
        wait_until("the claim gets a status other than 503", async || {
            let status_code = http_client.put(&url).send().await.unwrap().status().as_u16();
            (status_code != 503).then_some(status_code)
        })
        .await
    };

    let mut expected_claims = Vec::new();
    for event in 0..200 {
        if event == 100 {
            process::send_signal(hosts[2].pid.unwrap(), Signal::KILL);
        }
        let status_codes = tokio::join!(claim_event(0, event), claim_event(1, event));
        assert!([(200, 409), (409, 200)].contains(&status_codes), "{status_codes:?}");
        let successful_worker = u8::from(status_codes.1 == 200);
        expected_claims.push(format!("{event} worker-{successful_worker}"));
    }

    let response = http_client.get(format!("http://{}/orders", addresses[0])).send().await.unwrap();
    let body = response.text().await.unwrap();
    let mut stored_claims: Vec<&str> = body.lines().collect();
    stored_claims.sort_by_key(|line| line.split(' ').next().unwrap().parse::<u32>().unwrap());
    assert_eq!(stored_claims, expected_claims);
}

#[tokio::test(flavor = "multi_thread")]
async fn in_process_agents_update_atomically_and_transfer_masters_on_shutdown() {
    let dir = tempfile::tempdir().unwrap();
    let controller_address = format!("127.0.0.1:{}", process::allocate_port());
    let mut command = process::build_drystone_command();
    command.args(["controller", "--partitions=3", "--admin-listen=127.0.0.1:0", "--agent-listen", &controller_address]);
    command.arg("--dir").arg(dir.path().join("controller")).env("DRYSTONE_LOG", "error");
    let _controller_process = command.spawn().unwrap();

    let mut running_agents = Vec::new();
    for name in ["a", "b", "c"] {
        let ephemeral_address = "127.0.0.1:0".parse().unwrap();
        let settings = Settings {
            id: name.into(),
            zone: name.to_owned(),
            rack: None,
            dir: dir.path().join(name),
            listen: ephemeral_address,
            entry_listen: ephemeral_address,
            peer_listen: ephemeral_address,
            http_listen: ephemeral_address,
            controller: watch::channel(Some(controller_address.clone())).1,
            notice: watch::channel(None).1,
            backups: dir.path().display().to_string(),
            buckets: Arc::new(UrlBucketOpener),
            backup_interval: Duration::from_mins(15),
            loops: 1,
            memory_bytes: 16 << 20,
            log_bytes: 16 << 20,
            report_pid: false,
            commands: Commands::default(),
            guard: Default::default(),
            require_tls: false,
        };
        let host = Host::start(settings).await.unwrap();
        let agent = host.agent();
        let (stop_sender, stop_receiver) = oneshot::channel::<()>();
        let host_task = tokio::spawn(host.run(async { stop_receiver.await.unwrap_or(()) }));
        running_agents.push((agent, stop_sender, host_task));
    }

    // Moves 1 between two balances, and aborts if the destination's balance would exceed 2.
    let transfer_unit = |transaction: &mut drystone::Transaction<'_>| {
        let mut balance = 0;
        for (key, amount) in [(&b"{bank}:from"[..], -1), (b"{bank}:to", 1)] {
            balance = transaction.get(key)?.map_or(Ok(0), |old_value| integer(&old_value.data))? + amount;
            transaction.put(key, &Value { data: balance.to_string().into(), expires_at: None })?;
        }
        if balance > 2 { Err(Abort::error("ERR overdrawn")) } else { Ok(balance) }
    };
    for expected_result in ["Ok(1)", "Ok(2)", "Err(Refused(\"ERR overdrawn\"))"] {
        let (master_index, result) = wait_until("an agent runs the update as master", async || {
            for (index, (agent, ..)) in running_agents.iter().enumerate() {
                match agent.update("default", b"bank", transfer_unit).await {
                    Err(Error::NotMaster) => {}
                    Err(Error::Refused(message)) if !message.starts_with("ERR") => {}
                    result => return Some((index, result)),
                }
            }
            None
        })
        .await;
        assert_eq!(format!("{result:?}"), expected_result);

        // The master is shut down after the first update.
        if running_agents.len() == 3 {
            let (_, stop_sender, host_task) = running_agents.remove(master_index);
            drop(stop_sender);
            host_task.await.unwrap().unwrap();
        }
    }

    for (agent, ..) in &running_agents {
        assert_eq!(agent.get("default", b"{bank}:to").await.unwrap().unwrap(), "2");
        let balances: Vec<_> =
            agent.scan("default", b"{bank}:").map_ok(|(_, value)| value.data).try_collect().await.unwrap();
        assert_eq!(balances, ["-2", "2"]);
    }
}
