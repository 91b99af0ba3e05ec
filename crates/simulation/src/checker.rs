//! Checks the safety invariants on every event, and counts the outcomes of client requests.

use std::collections::BTreeMap;
use std::time::Duration;

use drystone_protocol::peer::Entry;
use drystone_protocol::{Durability, Epoch, Index, PartitionConfig, PartitionId, Position, Time};

use bytes::Bytes;
use drystone_encoding::effects::{self, Effect};
use drystone_encoding::key;
use drystone_encoding::record::{Body, Item};
use drystone_replication::Replica;

use crate::clock::DriftingClock;
use crate::workload::{KeyType, Operation};

/// One key of the workload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Register {
    pub partition: PartitionId,
    pub key_type: KeyType,
    pub is_cold: bool,
}

/// The unique value that one write stores.
#[derive(Clone, Copy, Debug)]
pub struct WriteId(u32);

/// A state of a register that a client has seen. Observations are ordered as the log orders those states.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Observation {
    index: Index,
    /// The write's position within its entry.
    offset: usize,
    is_expired: bool,
    expires_at: Option<u64>,
}

#[derive(Debug, PartialEq)]
enum WriteState {
    Sent,
    Proposed { position: Position, offset: usize, expires_at: Option<u64> },
    Rejected,
}

impl WriteId {
    pub fn encode(self) -> Bytes {
        self.0.to_be_bytes().to_vec().into()
    }

    pub fn decode(value: &[u8]) -> Self {
        Self(u32::from_be_bytes(value.try_into().expect("every stored value is a write id")))
    }
}

#[derive(Default)]
struct PartitionHistory {
    /// The entries that any replica has applied, starting at index 1. All replicas must apply the same entries.
    applied_entries: Vec<Entry>,
    /// `InvariantChecker::crash_count` at the time when each entry was proposed.
    crash_counts_at_proposal: BTreeMap<Position, u32>,
    /// For each index that no replica has applied yet, the epochs of the entries that clients have observed there.
    unapplied_observations: BTreeMap<Index, Vec<Epoch>>,
    /// By epoch: the last index that `record_proposals` has seen.
    last_proposed_indexes: BTreeMap<Epoch, Index>,
    activated_configs: BTreeMap<Epoch, PartitionConfig>,
    last_ack_time: Time,
}

#[derive(Default)]
pub struct InvariantChecker {
    pub durability: Durability,
    histories: BTreeMap<PartitionId, PartitionHistory>,
    /// Indexed by `WriteId`.
    writes: Vec<WriteState>,
    latest_observations: BTreeMap<Register, Observation>,
    pub crash_count: u32,
    /// Whether any fault has been injected. Until then, even `async` durability must lose no write.
    pub has_injected_fault: bool,
    pub acked_write_count: u64,
    /// Acknowledged writes that were lost in ways that `durability` permits.
    pub lost_write_count: u64,
    /// Requests that were rejected, timed out or were disconnected.
    pub failed_request_count: u64,
    longest_stall: Duration,
}

impl InvariantChecker {
    /// Records `config` as activated, and checks that its epoch has no other configuration.
    pub fn record_activation(&mut self, partition: PartitionId, config: &PartitionConfig) {
        let history = self.get_history_mut(partition);
        let recorded_config = history.activated_configs.entry(config.epoch).or_insert_with(|| config.clone());
        assert_eq!(recorded_config, config, "{partition}: one epoch was activated with two configurations");
    }

    /// Checks that `epoch`, in which a master holds a lease, is the partition's newest activated epoch.
    pub fn check_serving_epoch(&mut self, partition: PartitionId, epoch: Epoch) {
        let active_epoch = self.get_history_mut(partition).activated_configs.last_key_value().map(|(epoch, _)| *epoch);
        assert_eq!(Some(epoch), active_epoch, "{partition}: a master serves outside the active epoch");
    }

    pub fn allocate_write_id(&mut self) -> WriteId {
        self.writes.push(WriteState::Sent);
        WriteId(self.writes.len() as u32 - 1)
    }

    pub fn get_latest_observation(&self, register: Register) -> Option<Observation> {
        self.latest_observations.get(&register).copied()
    }

    pub fn get_max_observed_index(&self, partition: PartitionId) -> Index {
        let observations = self.latest_observations.iter().filter(|(register, _)| register.partition == partition);
        observations.map(|(_, observation)| observation.index).max().unwrap_or(0)
    }

    /// The log of a partition that is loaded from a backup starts after `Position::INITIAL_LOAD_POSITION`.
    pub fn record_load(&mut self, partition: PartitionId) {
        let applied_entries = &mut self.get_history_mut(partition).applied_entries;
        let base_length = applied_entries.len().max(Position::INITIAL_LOAD_POSITION.index as usize);
        applied_entries.resize(base_length, Entry::default());
    }

    /// Records the writes in the entries that `master` has appended since the last call, and checks that no write is
    /// executed twice, or after its client was told that it had not been executed.
    pub fn record_proposals(&mut self, master: &Replica) {
        let partition = master.get_identity().partition;
        let last_position = master.get_last_position();
        let last_proposed_indexes = &mut self.get_history_mut(partition).last_proposed_indexes;
        let recorded_index = last_proposed_indexes.insert(last_position.epoch, last_position.index).unwrap_or(0);
        if recorded_index == last_position.index {
            return;
        }

        let is_new = |position: &Position| position.epoch == last_position.epoch && position.index > recorded_index;
        for (position, entry) in master.iter_unapplied_entries().filter(|(position, _)| is_new(position)) {
            let crash_count = self.crash_count;
            self.get_history_mut(partition).crash_counts_at_proposal.insert(position, crash_count);
            for (offset, (write_id, expires_at)) in decode_writes(&entry.payload).into_iter().enumerate() {
                let proposal = WriteState::Proposed { position, offset, expires_at };
                let previous_state = std::mem::replace(&mut self.writes[write_id.0 as usize], proposal);
                assert_eq!(previous_state, WriteState::Sent, "{partition}: {write_id:?} was executed at {position:?}");
            }
        }
    }

    /// Checks that a read is not older than `min_observation`, which only `sync` durability guarantees.
    /// `value` is `None` if the key did not exist. Returns what the read has observed.
    pub fn check_read(
        &mut self,
        register: Register,
        value: Option<WriteId>,
        min_observation: Option<Observation>,
        now: Time,
    ) -> Option<Observation> {
        let observation = match value {
            Some(write_id) => self.observe_write(register, write_id),
            // Any later write expires later, so the key can be missing only if the observed write has expired.
            None => Observation { is_expired: true, ..min_observation? },
        };
        if self.durability == Durability::Sync {
            let may_have_expired =
                observation.expires_at.is_some_and(|time| time <= DriftingClock::get_max_unix_millis(now));
            assert!(!observation.is_expired || may_have_expired, "{register:?}: {observation:?} is missing at {now:?}");
            assert!(
                Some(observation) >= min_observation,
                "{register:?}: read {observation:?} after {min_observation:?}"
            );
        }
        self.record_observation(register, observation);
        Some(observation)
    }

    /// Records the acknowledgement of a write, and checks that the log orders it after `min_observation`.
    pub fn check_write(
        &mut self,
        register: Register,
        write_id: WriteId,
        min_observation: Option<Observation>,
        now: Time,
    ) -> Observation {
        let observation = self.observe_write(register, write_id);
        assert!(
            Some(observation) > min_observation || self.durability != Durability::Sync,
            "{register:?}: {min_observation:?} is lost, because a later write is {observation:?}"
        );
        self.record_observation(register, observation);

        self.acked_write_count += 1;
        let previous_ack_time = std::mem::replace(&mut self.get_history_mut(register.partition).last_ack_time, now);
        self.longest_stall = self.longest_stall.max(now.duration_since(previous_ack_time));
        observation
    }

    /// Records an error reply, which promises that the operation was not executed and never will be.
    pub fn record_rejection(&mut self, operation: Operation, error: &str) {
        self.failed_request_count += 1;
        if let Operation::Write(write_id) = operation {
            let previous_state = std::mem::replace(&mut self.writes[write_id.0 as usize], WriteState::Rejected);
            assert_eq!(previous_state, WriteState::Sent, "{write_id:?} was rejected with {error:?}");
        }
    }

    /// Records that a replica applied `entry` at `index`, and checks it against other replicas and client observations.
    pub fn record_applied_entry(&mut self, partition: PartitionId, index: Index, entry: &Entry) {
        let history = self.get_history_mut(partition);
        if let Some(expected_entry) = history.applied_entries.get(index as usize - 1) {
            assert_eq!(expected_entry, entry, "{partition}: replicas applied different entries at index {index}");
            return;
        }

        let expected_index = history.applied_entries.len() + 1;
        assert_eq!(
            index as usize, expected_index,
            "{partition}: index {index} was applied before index {expected_index}"
        );
        let can_commit = history.activated_configs.range(entry.epoch..).any(|(_, config)| config.meets_min_copies());
        assert!(can_commit, "{partition}: index {index} was applied, but no activated epoch can commit it");
        history.applied_entries.push(entry.clone());

        for epoch in history.unapplied_observations.remove(&index).unwrap_or_default() {
            self.check_durability(partition, Position { epoch, index }, entry.epoch);
        }
    }

    /// Returns the highest index that any replica has applied. With `sync` durability, returns `None` while a client
    /// has observed an entry that no replica has applied.
    pub fn get_final_index(&self, partition: PartitionId) -> Option<Index> {
        let history = self.histories.get(&partition)?;
        let is_complete = history.unapplied_observations.is_empty() || self.durability != Durability::Sync;
        is_complete.then_some(history.applied_entries.len() as u64)
    }

    /// Returns the longest interval in which any partition acknowledged no write, since the previous call.
    pub fn take_longest_stall(&mut self, now: Time) -> Duration {
        let mut longest_stall = std::mem::take(&mut self.longest_stall);
        for history in self.histories.values_mut() {
            longest_stall = longest_stall.max(now.duration_since(history.last_ack_time));
            history.last_ack_time = now;
        }
        longest_stall
    }

    /// A client has seen the write, so its entry must be applied in the end, unless the durability mode permits a loss.
    fn observe_write(&mut self, register: Register, write_id: WriteId) -> Observation {
        let WriteState::Proposed { position, offset, expires_at } = self.writes[write_id.0 as usize] else {
            panic!("{register:?}: a client observed {write_id:?}, which no master has executed");
        };
        let history = self.get_history_mut(register.partition);
        match history.applied_entries.get(position.index as usize - 1).map(|entry| entry.epoch) {
            Some(applied_epoch) => self.check_durability(register.partition, position, applied_epoch),
            None => history.unapplied_observations.entry(position.index).or_default().push(position.epoch),
        }
        Observation { index: position.index, offset, is_expired: false, expires_at }
    }

    fn record_observation(&mut self, register: Register, observation: Observation) {
        let latest_observation = self.latest_observations.entry(register).or_insert(observation);
        *latest_observation = observation.max(*latest_observation);
    }

    /// A write that a client observed at `position` is lost if the entry applied at that index has another epoch.
    /// Panics unless the durability mode permits the loss.
    fn check_durability(&mut self, partition: PartitionId, position: Position, applied_epoch: Epoch) {
        let crash_count_at_proposal = self.get_history_mut(partition).crash_counts_at_proposal[&position];
        let is_loss_permitted = match self.durability {
            Durability::Sync => false,
            Durability::SemiSync => self.crash_count >= crash_count_at_proposal + 2,
            Durability::Async => self.has_injected_fault,
        };
        if position.epoch != applied_epoch {
            // `tests/chaos.rs` matches on the words "is lost".
            assert!(is_loss_permitted, "{partition}: the acknowledged write at {position:?} is lost");
            self.lost_write_count += 1;
        }
    }

    fn get_history_mut(&mut self, partition: PartitionId) -> &mut PartitionHistory {
        self.histories.entry(partition).or_default()
    }
}

/// Returns the id and the expiry time of each of the workload's writes in an entry's payload, in order.
fn decode_writes(payload: &Bytes) -> Vec<(WriteId, Option<u64>)> {
    let mut writes = Vec::new();
    let result = effects::decode(payload, |effect| {
        let Effect::Write(storage_key, Some(value)) = effect else { return };
        if !key::is_user_key(storage_key) {
            writes.push((WriteId::decode(value), None));
        } else if let Some(Item { body: Body::String(data), expires_at }) = Item::decode(payload.slice_ref(value)) {
            writes.push((WriteId::decode(&data), expires_at));
        }
    });
    result.expect("the executor writes valid entries");
    writes
}
