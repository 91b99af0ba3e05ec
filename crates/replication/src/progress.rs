//! Progress tracking and flow control for sending a log to one receiver: from a master to a follower or learner, or
//! from a sealed replica to the new master during a log transfer.

use std::collections::VecDeque;
use std::time::Duration;

use drystone_protocol::peer::{Ack, Append, Entry, Reject};
use drystone_protocol::{Index, Member, Position, Time};

use crate::entries::{ReplicaLog, get_entry_size};

/// An append takes no further entries once it has reached this size.
const MAX_APPEND_BYTES: u64 = 512 << 10;
/// The limits on appends that have been sent but not acknowledged as durable. They bound the memory that an
/// unresponsive follower can consume.
const MAX_IN_FLIGHT_BYTES: u64 = 4 << 20;
const MAX_IN_FLIGHT_APPENDS: usize = 256;
const PROBE_INTERVAL: Duration = Duration::from_millis(100);
/// The gap between these thresholds is hysteresis: it prevents a slow replica from being repeatedly promoted and
/// demoted.
const CAUGHT_UP_THRESHOLD: Duration = Duration::from_millis(500);
const LAGGING_THRESHOLD: Duration = Duration::from_secs(3);

/// The state of the sending replica from which an [`Append`] is built.
pub(crate) struct SenderState<'a> {
    pub log: &'a ReplicaLog,
    pub commit_index: Index,
    pub retention_index: Index,
    pub ack_on_receive: bool,
}

pub(crate) enum SendAction {
    Send(Append),
    /// Read evicted entries from the host log, starting at this index.
    Read(Index),
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum LagStatus {
    Unknown,
    CaughtUp,
    Lagging,
}

/// The sender's view of one receiver.
pub(crate) struct FollowerProgress {
    pub member: Member,
    /// The highest value acknowledged for each index.
    pub ack: Ack,
    pub lag_status: LagStatus,
    sent_index: Index,
    rewind_count: u64,
    /// The last index and the size of each unacknowledged append.
    in_flight: VecDeque<(Index, u64)>,
    /// Set while the receiver must restore a backup before it can accept entries. Only probes are sent.
    is_paused: bool,
    /// The first index of the disk read in progress.
    pending_read_index: Option<Index>,
    last_response_at: Option<Time>,
    last_hint_index: Option<Index>,
    /// No entries are sent before this time.
    backoff_until: Time,
    last_sent_at: Option<Time>,
    /// The commit index and the retention index in the last append.
    last_sent_indexes: (Index, Index),
    /// The log's last index at a recent time. The lag is how long the receiver takes to fsync that index.
    lag_sample: Option<(Index, Time)>,
}

impl FollowerProgress {
    /// Assumes that `member` has the log up to `sent_index`, until it rejects an append.
    pub fn new(member: Member, sent_index: Index) -> Self {
        Self {
            member,
            ack: Ack::default(),
            lag_status: LagStatus::Unknown,
            sent_index,
            rewind_count: 0,
            in_flight: VecDeque::new(),
            is_paused: false,
            pending_read_index: None,
            last_response_at: None,
            last_hint_index: None,
            backoff_until: Time(0),
            last_sent_at: None,
            last_sent_indexes: (0, 0),
            lag_sample: None,
        }
    }

    /// Whether the receiver has responded within `LAGGING_THRESHOLD`.
    pub fn is_responsive(&self, now: Time) -> bool {
        self.last_response_at.is_some_and(|response_at| now.duration_since(response_at) < LAGGING_THRESHOLD)
    }

    /// Returns a lower bound on how long the receiver has been missing an entry.
    pub fn get_lag(&self, now: Time) -> Duration {
        self.lag_sample.map_or(Duration::ZERO, |(_, sampled_at)| now.duration_since(sampled_at))
    }

    /// Entries after the returned index have not been sent yet.
    pub fn get_sent_index(&self) -> Index {
        self.sent_index
    }

    /// Returns the next action. Call it until it returns `None`.
    ///
    /// An append that only updates the commit index or the retention index is sent only if `is_tick` is set.
    pub fn poll_action(&mut self, sender: &SenderState<'_>, is_tick: bool, now: Time) -> Option<SendAction> {
        let log = sender.log;
        let last_index = log.get_last_index();
        if self.ack.durable_index < last_index {
            let (_, sampled_at) = *self.lag_sample.get_or_insert((last_index, now));
            if now.duration_since(sampled_at) > LAGGING_THRESHOLD {
                self.lag_status = LagStatus::Lagging;
            }
        }

        if self.sent_index < log.span.get_base_position().index {
            self.pause(last_index);
        }

        if self.sent_index < last_index && self.can_send_entries(now) {
            if self.sent_index < log.get_evicted_index() {
                self.pending_read_index = Some(self.sent_index + 1);
                return Some(SendAction::Read(self.sent_index + 1));
            }
            return Some(SendAction::Send(self.build_append(sender, log.iter_after(self.sent_index), now)));
        }

        let is_probe_due = self.last_sent_at.is_none_or(|sent_at| now.duration_since(sent_at) >= PROBE_INTERVAL);
        let is_behind = self.ack.durable_index < last_index || self.ack.commit_index < sender.commit_index;
        let has_index_update =
            is_tick && !self.is_paused && self.last_sent_indexes != (sender.commit_index, sender.retention_index);
        if (is_probe_due && is_behind) || has_index_update {
            return Some(SendAction::Send(self.build_append(sender, [].iter(), now)));
        }
        None
    }

    /// Handles a completed disk read of `entries` from `first_index`. Ignores a read made for another receiver.
    pub fn handle_read(
        &mut self,
        sender: &SenderState<'_>,
        first_index: Index,
        entries: &[Entry],
        now: Time,
    ) -> Option<Append> {
        self.pending_read_index.take_if(|pending_index| *pending_index == first_index)?;

        let span = &sender.log.span;
        if self.is_paused || self.sent_index + 1 != first_index || self.sent_index < span.get_base_position().index {
            return None;
        }

        // The log may have been truncated since the read started.
        let is_in_log =
            |(index, entry): &(Index, &Entry)| span.contains(Position { epoch: entry.epoch, index: *index });
        let valid_entries = (first_index..).zip(entries).take_while(is_in_log).map(|(_, entry)| entry);
        Some(self.build_append(sender, valid_entries, now))
    }

    pub fn handle_ack(&mut self, ack: Ack, log: &ReplicaLog, now: Time) {
        self.last_response_at = Some(now);
        self.ack.received_index = self.ack.received_index.max(ack.received_index);
        self.ack.durable_index = self.ack.durable_index.max(ack.durable_index);
        self.ack.commit_index = self.ack.commit_index.max(ack.commit_index);
        if ack.received_index >= self.sent_index {
            self.is_paused = false;
        }
        while self.in_flight.pop_front_if(|(last_index, _)| *last_index <= ack.durable_index).is_some() {}

        let completed_sample = self.lag_sample.take_if(|(sampled_index, _)| *sampled_index <= ack.durable_index);
        let has_low_lag =
            completed_sample.is_some_and(|(_, sampled_at)| now.duration_since(sampled_at) <= CAUGHT_UP_THRESHOLD);
        // A receiver with the whole log never gets a lag sample, so the first condition marks it as caught up.
        if self.ack.durable_index >= log.get_last_index() || has_low_lag {
            self.lag_status = LagStatus::CaughtUp;
        }
    }

    /// Rewinds to the hint in `reject`. If the receiver must restore a backup instead, returns the minimum index of
    /// that backup.
    pub fn handle_reject(
        &mut self,
        reject: Reject,
        log: &ReplicaLog,
        restore_if_empty: bool,
        now: Time,
    ) -> Option<Index> {
        self.last_response_at = Some(now);
        if reject.rewind_count != self.rewind_count {
            return None;
        }

        let base_index = log.span.get_base_position().index;
        let needs_trimmed_entries = reject.rejected_index <= base_index || reject.last_index < base_index;
        if needs_trimmed_entries || (restore_if_empty && reject.last_index == 0) {
            self.pause(log.get_last_index());
            return Some(base_index.max(1));
        }

        // A repeated hint means that the receiver's store is stalled, so it would drop the same entries again.
        if self.last_hint_index.replace(reject.hint_index) == Some(reject.hint_index) {
            self.backoff_until = now + PROBE_INTERVAL;
        }
        self.rewind(reject.hint_index.clamp(base_index, log.get_last_index()));
        self.is_paused = false;
        None
    }

    fn pause(&mut self, last_index: Index) {
        self.rewind(last_index);
        self.is_paused = true;
    }

    fn rewind(&mut self, sent_index: Index) {
        self.sent_index = sent_index;
        self.rewind_count += 1;
        self.in_flight.clear();
    }

    fn can_send_entries(&self, now: Time) -> bool {
        !self.is_paused && self.pending_read_index.is_none() && self.has_window_capacity() && now >= self.backoff_until
    }

    fn has_window_capacity(&self) -> bool {
        let in_flight_bytes: u64 = self.in_flight.iter().map(|(_, bytes)| bytes).sum();
        in_flight_bytes < MAX_IN_FLIGHT_BYTES && self.in_flight.len() < MAX_IN_FLIGHT_APPENDS
    }

    /// Builds an append from a prefix of `unsent_entries`, and records it as sent.
    fn build_append<'a>(
        &mut self,
        sender: &SenderState<'_>,
        unsent_entries: impl Iterator<Item = &'a Entry>,
        now: Time,
    ) -> Append {
        let previous = sender.log.span.get_position(self.sent_index).expect("sent_index is within the log");

        let mut entries = Vec::new();
        let mut total_bytes = 0;
        for entry in unsent_entries {
            if total_bytes >= MAX_APPEND_BYTES {
                break;
            }
            total_bytes += get_entry_size(entry);
            entries.push(entry.clone());
        }

        if !entries.is_empty() {
            self.sent_index += entries.len() as u64;
            self.in_flight.push_back((self.sent_index, total_bytes));
        }
        self.last_sent_at = Some(now);
        self.last_sent_indexes = (sender.commit_index, sender.retention_index);

        Append {
            previous,
            entries,
            commit_index: sender.commit_index,
            retention_index: sender.retention_index,
            rewind_count: self.rewind_count,
            ack_on_receive: sender.ack_on_receive,
        }
    }
}

#[cfg(test)]
mod tests {
    use drystone_protocol::Epoch;

    use super::*;
    use crate::entries::LogSpan;

    #[test]
    fn receiver_with_complete_log_is_caught_up_before_first_append() {
        let log = ReplicaLog::new(LogSpan::new_after(Position { epoch: Epoch(1), index: 9 }), Vec::new());
        let mut progress = FollowerProgress::new(Member::default(), 9);
        progress.handle_ack(Ack { received_index: 9, durable_index: 9, commit_index: 0 }, &log, Time(1));
        assert!(progress.lag_status == LagStatus::CaughtUp);
    }
}
