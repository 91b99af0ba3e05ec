//! A workload that writes to every partition, and records which writes were acknowledged.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use drystone_client::{Response, Router, RouterError};
use drystone_protocol::slot;
use tokio::task::JoinSet;

use crate::{Cluster, wait_until};

/// The delay between a writer's requests.
const REQUEST_INTERVAL: Duration = Duration::from_millis(4);
/// How many more writes each partition must acknowledge in [`Workload::wait_for_progress`].
const PROGRESS_WRITE_COUNT: u64 = 20;

/// One writer for each partition. Each repeatedly sets a new key, increments its counter, and reads the counter.
pub struct Workload {
    should_stop: Arc<AtomicBool>,
    /// The number of acknowledged writes of each partition.
    write_counts: Vec<Arc<AtomicU64>>,
    writers: JoinSet<PartitionWriter>,
}

#[derive(Default)]
struct PartitionWriter {
    /// A hash tag that maps to the partition. It is the counter's key, and the prefix of the other keys.
    hash_tag: String,
    /// The numeric suffixes of the keys whose `SET` was acknowledged.
    acknowledged_keys: Vec<u64>,
    /// The counter's value is in `min_counter..=min_counter + unknown_increments`.
    min_counter: i64,
    /// The number of `INCR` commands that may or may not have been executed.
    unknown_increments: i64,
    errors: Vec<String>,
    longest_stall: Duration,
}

/// The results of a stopped [`Workload`].
pub struct WriteHistory(Vec<PartitionWriter>);

impl Workload {
    /// Starts the writers, and waits until each has made progress. `request_timeout` is the timeout of their routers.
    pub async fn start(cluster: &Cluster, request_timeout: Duration) -> Self {
        let partition_count = cluster.get_status().await.tables[0].partitions.len() as u32;
        let mut workload = Self { should_stop: Arc::default(), write_counts: Vec::new(), writers: JoinSet::new() };
        let run_id = fastrand::u32(..);

        for partition in 0..partition_count {
            let is_in_partition = |tag: &String| {
                slot::get_partition_number(slot::get_key_slot(tag.as_bytes()), partition_count) == partition
            };
            let hash_tag = (0..u32::MAX).map(|number| format!("{{{run_id}-{number}}}")).find(is_in_partition).unwrap();
            let writer = PartitionWriter { hash_tag, ..PartitionWriter::default() };
            let write_count = Arc::<AtomicU64>::default();
            let router = Router::new(&cluster.redis_address, request_timeout).with_login(cluster.get_login("default"));

            workload.write_counts.push(write_count.clone());
            workload.writers.spawn(writer.run_until_stopped(router, write_count, workload.should_stop.clone()));
        }

        workload.wait_for_progress().await;
        workload
    }

    /// Waits until every partition has acknowledged `PROGRESS_WRITE_COUNT` more writes.
    pub async fn wait_for_progress(&self) {
        let target_counts: Vec<u64> =
            self.write_counts.iter().map(|count| count.load(Relaxed) + PROGRESS_WRITE_COUNT).collect();
        wait_until("every partition acknowledges writes", async || {
            let mut counts = self.write_counts.iter().zip(&target_counts);
            counts.all(|(count, target_count)| count.load(Relaxed) >= *target_count).then_some(())
        })
        .await;
    }

    pub async fn stop(self) -> WriteHistory {
        self.should_stop.store(true, Relaxed);
        WriteHistory(self.writers.join_all().await)
    }

    /// Calls [`Self::finish`], and also asserts that no request failed.
    pub async fn finish_without_errors(self, cluster: &Cluster) {
        assert_eq!(self.finish(cluster).await.get_errors(), [""; 0]);
    }

    /// Checks that every partition still accepts writes, stops the writers, and verifies their writes.
    pub async fn finish(self, cluster: &Cluster) -> WriteHistory {
        self.wait_for_progress().await;
        let history = self.stop().await;
        history.verify_writes(cluster).await;
        history
    }
}

impl PartitionWriter {
    async fn run_until_stopped(
        mut self,
        mut router: Router,
        write_count: Arc<AtomicU64>,
        should_stop: Arc<AtomicBool>,
    ) -> Self {
        let counter_key = self.hash_tag.clone();
        let mut last_acknowledged_at = Instant::now();

        for request_number in (0..).take_while(|_| !should_stop.load(Relaxed)) {
            let key = format!("{}{request_number}", self.hash_tag);
            let value = build_value(request_number);
            let commands: [&[&str]; 3] = [&["SET", &key, &value], &["INCR", &counter_key], &["GET", &counter_key]];
            let command = commands[request_number as usize % 3];
            let command_name = command[0];

            match router.call(command).await {
                Err(RouterError::Unknown(error)) => {
                    if command_name == "INCR" {
                        self.unknown_increments += 1;
                    }
                    self.errors.push(error.to_string());
                }
                Err(error) => self.errors.push(error.to_string()),
                Ok(Response::Error(error)) => self.errors.push(error),
                Ok(response) if command_name == "GET" => self.record_counter(parse_counter(&response)),
                Ok(response) => {
                    if let Response::Integer(counter) = response {
                        self.min_counter += 1;
                        self.record_counter(counter);
                    } else {
                        self.acknowledged_keys.push(request_number);
                    }

                    let stall = std::mem::replace(&mut last_acknowledged_at, Instant::now()).elapsed();
                    self.longest_stall = self.longest_stall.max(stall);
                    write_count.fetch_add(1, Relaxed);
                }
            }
            tokio::time::sleep(REQUEST_INTERVAL).await;
        }
        self
    }

    /// Asserts that the observed `counter` is in the possible range, and makes it the range's lower bound.
    fn record_counter(&mut self, counter: i64) {
        let expected_range = self.min_counter..=self.min_counter + self.unknown_increments;
        assert!(
            expected_range.contains(&counter),
            "counter {} is {counter}, expected {expected_range:?}",
            self.hash_tag
        );
        self.min_counter = counter;
        self.unknown_increments = expected_range.end() - counter;
    }
}

impl WriteHistory {
    /// Returns the error of each request that got an error reply or no reply.
    fn get_errors(&self) -> Vec<&str> {
        self.0.iter().flat_map(|writer| &writer.errors).map(String::as_str).collect()
    }

    /// Returns the longest interval in which some partition acknowledged no write.
    pub fn get_longest_stall(&self) -> Duration {
        self.0.iter().map(|writer| writer.longest_stall).max().unwrap_or_default()
    }

    /// Asserts that every acknowledged write is readable, and that `drystone verify` finds all replicas identical.
    pub async fn verify_writes(&self, cluster: &Cluster) {
        let mut router = cluster.create_router();
        for PartitionWriter { hash_tag, acknowledged_keys, min_counter, unknown_increments, .. } in &self.0 {
            for key_numbers in acknowledged_keys.chunks(500) {
                let mut command = vec!["MGET".to_owned()];
                command.extend(key_numbers.iter().map(|number| format!("{hash_tag}{number}")));
                let expected = key_numbers.iter().map(|number| Response::Bulk(build_value(*number).into())).collect();
                let response = router.call(&command).await.unwrap();
                assert!(response == Response::Array(expected), "acknowledged writes to hash tag {hash_tag} were lost");
            }

            let counter = parse_counter(&router.call(&["GET", hash_tag]).await.unwrap());
            let expected_range = *min_counter..=min_counter + unknown_increments;
            assert!(expected_range.contains(&counter), "counter {hash_tag} is {counter}, expected {expected_range:?}");
        }
        cluster.run_cli("verify").await;
    }
}

fn build_value(key_number: u64) -> String {
    format!("{key_number:0>200}")
}

/// Parses the reply to a `GET` of a counter. A missing key counts as 0.
fn parse_counter(response: &Response) -> i64 {
    if *response == Response::Null { 0 } else { response.as_str().unwrap().parse().unwrap() }
}
