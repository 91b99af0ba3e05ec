//! The simulated clients: the Redis commands that they send, and what they do with the replies.
//!
//! Each key is a register. Every write stores a unique id, so the checker can tell which write a read has returned.

use std::collections::BTreeMap;

use bytes::Bytes;
use drystone_commands::resp::Arguments;
use drystone_commands::{Commands, Reply};
use drystone_partition::{Call, Response, TableTarget};
use drystone_protocol::{HostId, PartitionId, TableKind, slot};
use fastrand::Rng;

use crate::checker::{Observation, Register, WriteId};
use crate::environment::Environment;
use crate::network::Message;

/// The default limit in Redis client libraries.
const MAX_REDIRECTS: u32 = 5;
/// Longer than the usual gap between writes to a hot key, and shorter than that of a cold key.
const TTL_MILLIS: &str = "150";

/// The key's type decides which commands read and write it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum KeyType {
    String,
    ExpiringString,
    Hash,
}

#[derive(Clone, Copy)]
pub enum Operation {
    Read,
    Write(WriteId),
}

/// A pipeline of operations on one key, from a connection of its own.
#[derive(Clone)]
pub struct ClientRequest {
    pub register: Register,
    pub operations: Vec<Operation>,
    /// What clients had observed of the key when the pipeline was sent. No read may return anything older.
    min_observation: Option<Observation>,
    key: Bytes,
    target: TableTarget,
    redirect_count: u32,
}

/// Generates requests for one table.
#[derive(Default)]
pub struct Workload {
    /// By partition: a hash tag that maps to it.
    hash_tags: BTreeMap<PartitionId, String>,
}

impl Workload {
    /// Three in four operations are writes, and half of the requests use the entry port.
    pub fn generate_request(
        &mut self,
        partition: PartitionId,
        partition_count: u32,
        env: &mut Environment,
    ) -> ClientRequest {
        let rng = &mut env.network.rng;
        let key_type = [KeyType::String, KeyType::ExpiringString, KeyType::Hash][rng.usize(..3)];
        // A cold key leaves the write buffer between its writes, so its reads reach the caches and the disk.
        let register = Register { partition, key_type, is_cold: rng.u8(..6) == 0 };
        let hash_tag =
            self.hash_tags.entry(partition).or_insert_with(|| find_hash_tag(partition.number, partition_count));
        let key = format!("{{{hash_tag}}}{}{}", key_type as u8, u8::from(register.is_cold));

        let operation_count = if rng.u8(..8) == 0 { 2 } else { 1 };
        let generate_operation =
            |_| if rng.u8(..4) == 0 { Operation::Read } else { Operation::Write(env.checker.allocate_write_id()) };
        let operations: Vec<Operation> = (0..operation_count).map(generate_operation).collect();
        ClientRequest {
            register,
            min_observation: env.checker.get_latest_observation(register),
            key: key.into(),
            target: generate_target(partition.table, partition_count, &operations, rng),
            operations,
            redirect_count: 0,
        }
    }
}

impl ClientRequest {
    pub fn build_calls(&self, commands: &Commands) -> Vec<Call> {
        let build_call = |operation: &Operation| {
            let arguments = self.build_arguments(*operation);
            let command_index = commands.find_public_index(&arguments[0]).expect("the command is built in");
            let command = &commands.as_slice()[command_index];
            self.target.build_call(slot::get_key_slot(&self.key), command, command_index, arguments)
        };
        self.operations.iter().map(build_call).collect()
    }

    /// Passes each outcome to the checker, and follows `MOVED` replies as a cluster client does.
    pub fn handle_responses(mut self, host_id: &HostId, responses: Vec<Response>, env: &mut Environment) {
        let mut redirect_target = None;
        for (operation, response) in std::mem::take(&mut self.operations).into_iter().zip(responses) {
            match response {
                Response::Reply(Reply::Error(error)) => match parse_redirect(&error) {
                    Some(target) if self.redirect_count < MAX_REDIRECTS => {
                        redirect_target = Some(target);
                        self.operations.push(operation);
                    }
                    _ => env.checker.record_rejection(operation, &error),
                },
                Response::Reply(reply) => self.check_reply(operation, reply, env),
                Response::OutcomeUnknown | Response::NotExecuted => env.checker.failed_request_count += 1,
            }
        }
        if let Some(target) = redirect_target {
            self.redirect_count += 1;
            env.network.send_to_host_once(Some(host_id.clone()), &target, Message::Request(self));
        }
    }

    fn build_arguments(&self, operation: Operation) -> Arguments {
        let key = self.key.clone();
        let arguments: Vec<Bytes> = match (operation, self.register.key_type) {
            (Operation::Read, KeyType::String | KeyType::ExpiringString) => vec!["GET".into(), key],
            (Operation::Read, KeyType::Hash) => vec!["HGETALL".into(), key],
            (Operation::Write(id), KeyType::String) => vec!["SET".into(), key, id.encode(), "GET".into()],
            (Operation::Write(id), KeyType::ExpiringString) => {
                vec!["SET".into(), key, id.encode(), "PX".into(), TTL_MILLIS.into()]
            }
            (Operation::Write(id), KeyType::Hash) => vec!["HSET".into(), key, "f".into(), id.encode()],
        };
        arguments.into()
    }

    fn check_reply(&mut self, operation: Operation, reply: Reply, env: &mut Environment) {
        let now = env.network.now;
        // `SET ... GET` is a read as well as a write.
        if matches!(operation, Operation::Read) || self.register.key_type == KeyType::String {
            let value = parse_value(reply);
            let min_observation = self.min_observation.filter(|_| !self.target.allows_follower_reads);
            let observation = env.checker.check_read(self.register, value, min_observation, now);
            self.min_observation = self.min_observation.max(observation);
        }
        if let Operation::Write(write_id) = operation {
            self.min_observation = Some(env.checker.check_write(self.register, write_id, self.min_observation, now));
        }
    }
}

/// One in four read-only pipelines allows follower reads.
fn generate_target(table_id: u32, partition_count: u32, operations: &[Operation], rng: &mut Rng) -> TableTarget {
    let is_read_only = operations.iter().all(|operation| matches!(operation, Operation::Read));
    TableTarget {
        table_id,
        partition_count,
        kind: TableKind::Replicated,
        allows_follower_reads: is_read_only && rng.u8(..4) == 0,
        should_forward: rng.bool(),
    }
}

fn find_hash_tag(partition_number: u32, partition_count: u32) -> String {
    let maps_to_partition = |tag: &String| {
        slot::get_partition_number(slot::get_key_slot(tag.as_bytes()), partition_count) == partition_number
    };
    (0..).map(|number: u32| number.to_string()).find(maps_to_partition).expect("every partition has a slot")
}

/// A simulated host's address is its id and a port.
fn parse_redirect(error: &str) -> Option<HostId> {
    let (_slot, address) = error.strip_prefix("MOVED ")?.split_once(' ')?;
    Some(HostId::from(address.rsplit_once(':')?.0.to_owned()))
}

/// Returns `None` if the key does not exist.
fn parse_value(reply: Reply) -> Option<WriteId> {
    match reply {
        Reply::Null => None,
        Reply::Bulk(value) => Some(WriteId::decode(&value)),
        Reply::Map(fields) => fields.into_iter().next().and_then(|(_, value)| parse_value(value)),
        reply => panic!("a read returned {reply:?}"),
    }
}
