//! Tests of the `redis` crate's cluster client, with its default settings and with those of docs/clients.md.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use drystone_localstack_tests::process::{Signal, send_signal};
use drystone_localstack_tests::{Cluster, wait_until};
use redis::AsyncCommands;
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;

async fn replace_every_host(cluster: &Cluster) {
    for host in cluster.get_status().await.hosts {
        cluster.run_cli(&format!("host replace {}", host.id)).await;
        cluster.wait_until_host_removed_and_settled(&host, 3).await;
    }
}

#[tokio::test]
async fn a_client_with_default_settings_sees_no_error_in_a_rolling_replacement() {
    let cluster = Cluster::start(&[]).await;
    let url = format!("redis://{}", cluster.redis_address);
    let mut cluster_connection = ClusterClient::new([&*url]).unwrap().get_async_connection().await.unwrap();
    let (added_count, hash): (i64, HashMap<String, i64>) =
        redis::pipe().atomic().hset("h", "a", 1).hgetall("h").query_async(&mut cluster_connection).await.unwrap();
    assert_eq!((added_count, hash["a"]), (1, 1));

    let mut standalone_connection = redis::Client::open(url).unwrap().get_multiplexed_async_connection().await.unwrap();
    let () = standalone_connection.mset(&[("a", 1), ("b", 2)]).await.unwrap();
    assert_eq!(cluster_connection.mget::<_, Vec<i64>>(&["a", "b"]).await.unwrap(), [1, 2]);

    let is_done = AtomicBool::new(false);
    let increment_counters = async {
        for round in (1..).take_while(|_| !is_done.load(Relaxed)) {
            for number in 0..32 {
                assert_eq!(cluster_connection.incr::<_, _, i64>(format!("count-{number}"), 1).await.unwrap(), round);
            }
        }
    };
    let replace_hosts = async {
        replace_every_host(&cluster).await;
        is_done.store(true, Relaxed);
    };
    tokio::join!(increment_counters, replace_hosts);
}

/// A client that is configured as docs/clients.md recommends: no retries, and a new connection after an error.
struct CounterClient {
    url: String,
    connection: Option<ClusterConnection>,
    /// The counter's value in the last reply.
    last_count: i64,
    /// The number of increments that may or may not have been executed, and that `last_count` does not include.
    unknown_increments: i64,
}

impl CounterClient {
    /// Sends one `INCR`, and asserts that its result is possible. Returns `None` after an error.
    async fn increment_counter(&mut self) -> Option<()> {
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => {
                let builder = ClusterClient::builder([&*self.url])
                    .retries(0)
                    .connection_timeout(Duration::from_secs(1))
                    .response_timeout(Duration::from_secs(2));
                builder.build().unwrap().get_async_connection().await.ok()?
            }
        };

        self.unknown_increments += 1;
        let count: i64 = connection.incr("count", 1).await.ok()?;
        let max_count = self.last_count + self.unknown_increments;
        assert!((self.last_count + 1..=max_count).contains(&count));

        self.last_count = count;
        self.unknown_increments = max_count - count;
        self.connection = Some(connection);
        Some(())
    }
}

#[tokio::test]
async fn a_client_with_documented_settings_survives_a_kill_a_freeze_and_replacing_every_host() {
    let cluster = Cluster::start(&["--partitions=4"]).await;
    let url = format!("redis://{}", cluster.redis_address);
    let mut client = CounterClient { url, connection: None, last_count: 0, unknown_increments: 0 };

    for signal in [Signal::KILL, Signal::STOP] {
        wait_until("a write succeeds", async || client.increment_counter().await).await;
        let master = cluster.get_master("count").await;
        send_signal(master.pid.unwrap(), signal);
        wait_until("writes resume", async || client.increment_counter().await).await;
        if signal == Signal::STOP {
            send_signal(master.pid.unwrap(), Signal::CONT);
            cluster.wait_until_settled(3).await;
        } else {
            cluster.wait_until_host_removed_and_settled(&master, 3).await;
        }
    }

    replace_every_host(&cluster).await;
    wait_until("writes resume", async || client.increment_counter().await).await;
}
