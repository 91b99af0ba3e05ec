//! The write-ahead log that all of a host's replicas share, so that one write and one fsync cover every partition.

mod catalog;
mod disk;
mod format;
mod replay;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::io;

use drystone_protocol::peer::Entry;
use drystone_protocol::{Epoch, Index, Position, ReplicaId, ReplicaIdentity};

use self::catalog::{Catalog, CatalogEntry, RecordLocation};
pub use self::disk::{DirectoryDisk, Disk, DiskFile};
pub use self::format::LogRecord;
use self::format::{HEADER_BYTES, RecordBody};
pub use crate::entries::LogSpan;

/// A read stops once it has reached this size, which is the size of one append to a follower.
const MAX_READ_BYTES: usize = 512 << 10;
const MAX_READ_ENTRIES: usize = 4096;
/// While a replica is being rebuilt, the log may grow to this multiple of `max_retained_bytes`. If the entries that the
/// replica needs were trimmed, its rebuild would restart.
const REBUILD_RETENTION_FACTOR: u64 = 16;

#[derive(Debug, thiserror::Error)]
pub enum LogError {
    #[error(transparent)]
    Io(#[from] io::Error),
    /// Promise records may have been lost, so no replica in this log may keep its id.
    #[error("segment {segment} is corrupt at byte {offset}")]
    Corrupt { segment: u32, offset: u64 },
    #[error("the log has format {0}, which a newer release wrote")]
    UnsupportedVersion(u32),
}

#[derive(Clone, Copy)]
pub struct RetentionPolicy {
    /// A new segment is started once the last one has reached this size.
    pub segment_bytes: u64,
    /// Segments are preallocated with zeros in steps of this size, and small frames overwrite the zeros. An fsync that
    /// does not update the file size takes about half as long.
    pub preallocation_bytes: u64,
    /// Up to this log size nothing is trimmed, so that stores are not flushed early and a replica can catch up from
    /// the log after a short outage.
    pub min_retained_bytes: u64,
    /// Above this log size, no entries are retained for unresponsive replicas.
    pub max_retained_bytes: u64,
}

/// The indexes that determine how much of a replica's log can be trimmed.
#[derive(Clone, Copy, Default)]
pub struct ReplicaWatermarks {
    /// The last index that the store has applied.
    pub applied_index: Index,
    /// The last index that the store has flushed to disk.
    pub flushed_index: Index,
    pub retention_indexes: RetentionIndexes,
}

/// The indexes after which the partition's other replicas still need entries.
#[derive(Clone, Copy)]
pub struct RetentionIndexes {
    /// The minimum durable index over all replicas.
    pub all_replicas: Index,
    /// The minimum durable index over the replicas that are responding, including those restoring or catching up.
    pub responsive_replicas: Index,
}

impl RetentionIndexes {
    /// No other replica needs any entry.
    pub const NONE: Self = Self { all_replicas: Index::MAX, responsive_replicas: Index::MAX };
}

impl Default for RetentionIndexes {
    /// Until the other replicas' progress is known, assumes that an unresponsive replica needs every entry.
    fn default() -> Self {
        Self { all_replicas: 0, ..Self::NONE }
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct TrimResult {
    /// Each replica that had entries removed, with the last removed index.
    pub trimmed: Vec<(ReplicaIdentity, Index)>,
    /// Replicas whose stores must be flushed.
    pub replicas_to_flush: Vec<ReplicaIdentity>,
}

/// A replica's state, recovered from the log and the store at startup.
pub struct RecoveredReplica {
    pub identity: ReplicaIdentity,
    pub promised_epoch: Epoch,
    pub store_position: Position,
    pub span: LogSpan,
    /// The entries after `store_position`.
    pub unapplied_entries: Vec<Entry>,
}

struct Segment<F> {
    number: u32,
    file: F,
    /// The size in bytes, excluding preallocated space.
    size: u64,
}

pub struct HostLog<D: Disk> {
    disk: D,
    retention: RetentionPolicy,
    /// The checksum salt of the segments that this process writes.
    salt: u32,
    segments: VecDeque<Segment<D::File>>,
    catalog: Catalog,
    frame_buffer: Vec<u8>,
    /// The offset at which the last segment's preallocated space ends, or 0 if it has had none.
    preallocated_end: u64,
}

/// The files and locations of the entries to read. It does not borrow the log, so it can run on another thread.
pub struct PendingRead<F>(Vec<(F, RecordLocation)>);

impl<D: Disk> HostLog<D> {
    /// Replays the log, and truncates a torn final frame. `salt` must be random.
    pub fn open(disk: D, retention: RetentionPolicy, salt: u32) -> Result<Self, LogError> {
        let (segments, catalog) = replay::replay_segments(&disk)?;
        let mut log = Self { disk, retention, salt, segments, catalog, frame_buffer: Vec::new(), preallocated_end: 0 };
        log.start_segment()?;
        Ok(log)
    }

    pub fn get_identities(&self) -> Vec<ReplicaIdentity> {
        self.catalog.replicas.values().map(|catalog_entry| catalog_entry.promise.identity).collect()
    }

    /// Reconciles the log of `replica` with its store. `store_position` is `None` if the store is lost.
    ///
    /// If the store is lost or ends before the log's base, removes the replica and returns `None`. The host can then
    /// create a replica of the partition with a new id.
    pub fn recover_replica(
        &mut self,
        replica: ReplicaId,
        store_position: Option<Position>,
    ) -> Result<Option<RecoveredReplica>, LogError> {
        let catalog_entry = &self.catalog.replicas[&replica];
        let promise = catalog_entry.promise;
        let mut span = catalog_entry.span.clone();

        let base_index = span.get_base_position().index;
        let Some(store_position) = store_position.filter(|position| position.index >= base_index) else {
            self.append(&[LogRecord::new_remove(replica)])?;
            return Ok(None);
        };

        let identity = promise.identity;
        let promised_epoch = promise.epoch.max(store_position.epoch);
        if !span.contains(store_position) {
            // Either all the replica's entries were trimmed, or the process exited after restoring a backup and before
            // writing the reset record.
            self.append(&[LogRecord::new_reset(replica), LogRecord::new_promise(identity, promised_epoch)])?;
            span = LogSpan::new_after(store_position);
        }

        let unapplied_entries = self.read_entries_after(replica, store_position.index)?;
        Ok(Some(RecoveredReplica { identity, promised_epoch, store_position, span, unapplied_entries }))
    }

    /// Writes and fsyncs `records`. After an error the disk's state is unknown, and the log must not be used again.
    pub fn append(&mut self, records: &[LogRecord]) -> io::Result<()> {
        if self.segments.back().is_some_and(|segment| segment.size >= self.retention.segment_bytes) {
            self.start_segment()?;
        }
        self.write_frame(records)
    }

    /// Locates up to `MAX_READ_ENTRIES` entries from `first_index`. The read is empty if that index has been trimmed.
    pub fn prepare_read(&self, replica: ReplicaId, first_index: Index) -> PendingRead<D::File> {
        let Some(catalog_entry) = self.catalog.replicas.get(&replica) else { return PendingRead(Vec::new()) };
        let first_retained_index = catalog_entry.span.get_base_position().index + 1;
        let Some(skip_count) = first_index.checked_sub(first_retained_index) else { return PendingRead(Vec::new()) };

        let locations = catalog_entry.locations.iter().skip(skip_count as usize).take(MAX_READ_ENTRIES);
        PendingRead(locations.map(|location| (self.get_segment(location.segment).file.clone(), *location)).collect())
    }

    /// Returns the total size of the segments in bytes, excluding preallocated space.
    pub fn get_size(&self) -> u64 {
        self.segments.iter().map(|segment| segment.size).sum()
    }

    /// Removes the oldest segments, as far as the retention policy and each replica's watermarks allow.
    pub fn trim(&mut self, get_watermarks: impl Fn(ReplicaId) -> ReplicaWatermarks) -> Result<TrimResult, LogError> {
        let replicas_to_flush = self.find_replicas_to_flush(&get_watermarks);
        let mut trimmed = Vec::new();

        while self.segments.len() > 1 && self.get_size() > self.retention.min_retained_bytes {
            let oldest_segment = self.segments[0].number;
            let exceeds_max_size = self.get_size() > self.retention.max_retained_bytes;
            let last_indexes = self.catalog.get_last_indexes_through(oldest_segment);

            let is_needed_by_peer = last_indexes.iter().any(|(identity, last_index)| {
                self.select_retention_index(get_watermarks(identity.replica).retention_indexes) < *last_index
            });
            if is_needed_by_peer {
                break;
            }

            let unflushed_replicas: Vec<(ReplicaId, ReplicaWatermarks)> = last_indexes
                .iter()
                .filter_map(|(identity, last_index)| {
                    let watermarks = get_watermarks(identity.replica);
                    (watermarks.flushed_index < *last_index).then_some((identity.replica, watermarks))
                })
                .collect();
            if !unflushed_replicas.is_empty() {
                for (replica, watermarks) in unflushed_replicas {
                    if exceeds_max_size && watermarks.flushed_index >= watermarks.applied_index {
                        self.rewrite_entries_after(replica, watermarks.flushed_index)?;
                    }
                }
                break;
            }

            self.disk.remove(oldest_segment.into())?;
            self.segments.pop_front();
            for (identity, last_index) in last_indexes {
                if let Some(catalog_entry) = self.catalog.replicas.get_mut(&identity.replica) {
                    catalog_entry.trim_through(last_index);
                }
                trimmed.push((identity, last_index));
            }
        }
        Ok(TrimResult { trimmed, replicas_to_flush })
    }

    fn get_segment(&self, number: u32) -> &Segment<D::File> {
        &self.segments[(number - self.segments[0].number) as usize]
    }

    /// Returns the index after which entries are retained for other replicas, at the log's current size.
    fn select_retention_index(&self, indexes: RetentionIndexes) -> Index {
        let log_size = self.get_size();
        if log_size <= self.retention.max_retained_bytes {
            indexes.all_replicas
        } else if log_size <= REBUILD_RETENTION_FACTOR * self.retention.max_retained_bytes {
            indexes.responsive_replicas
        } else {
            Index::MAX
        }
    }

    /// Finds the replicas that have applied but unflushed entries more than `min_retained_bytes` from the log's end.
    ///
    /// They are flushed even while the log is retained for another host, because a restart reads all unflushed entries
    /// into memory.
    fn find_replicas_to_flush(&self, get_watermarks: impl Fn(ReplicaId) -> ReplicaWatermarks) -> Vec<ReplicaIdentity> {
        let Some(flush_segment) = self.find_flush_boundary() else { return Vec::new() };
        let needs_flush = |catalog_entry: &&CatalogEntry| {
            let watermarks = get_watermarks(catalog_entry.promise.identity.replica);
            let last_index = catalog_entry.get_last_index_through(flush_segment);
            last_index.is_some_and(|index| watermarks.flushed_index < index.min(watermarks.applied_index))
        };
        self.catalog.replicas.values().filter(needs_flush).map(|catalog_entry| catalog_entry.promise.identity).collect()
    }

    /// Returns the number of the newest closed segment that starts more than `min_retained_bytes` from the log's end.
    fn find_flush_boundary(&self) -> Option<u32> {
        let active_segment = self.segments.back()?.number;
        let mut bytes_from_end = 0;
        for segment in self.segments.iter().rev() {
            bytes_from_end += segment.size;
            if bytes_from_end > self.retention.min_retained_bytes && segment.number != active_segment {
                return Some(segment.number);
            }
        }
        None
    }

    fn read_entries_after(&self, replica: ReplicaId, index: Index) -> Result<Vec<Entry>, LogError> {
        let mut entries = Vec::new();
        loop {
            let next_index = index + entries.len() as u64 + 1;
            let batch = self.prepare_read(replica, next_index).read()?;
            if batch.is_empty() {
                return Ok(entries);
            }
            entries.extend(batch);
        }
    }

    /// Copies the entries of `replica` after `index` to the end of the log, in one frame.
    ///
    /// An isolated replica cannot learn whether those entries were committed. It never applies them, so no flush would
    /// free their segment.
    fn rewrite_entries_after(&mut self, replica: ReplicaId, index: Index) -> Result<(), LogError> {
        let Some(mut previous) = self.catalog.replicas[&replica].span.get_position(index) else { return Ok(()) };

        let entries = self.read_entries_after(replica, index)?;
        let mut records = Vec::with_capacity(entries.len());
        for entry in entries {
            let position = Position { epoch: entry.epoch, index: previous.index + 1 };
            records.push(LogRecord::new_entry(replica, previous, entry));
            previous = position;
        }
        Ok(self.append(&records)?)
    }

    /// Starts a new segment. Its first frame repeats every replica's promise, so that older segments can be removed.
    fn start_segment(&mut self) -> io::Result<()> {
        if let Some(last_segment) = self.segments.back()
            && self.preallocated_end > last_segment.size
        {
            // Remove the preallocated space: replay requires every segment but the last to end with a complete frame.
            last_segment.file.truncate(last_segment.size)?;
            last_segment.file.sync()?;
        }
        self.preallocated_end = 0;

        let number = self.segments.back().map_or(1, |segment| segment.number + 1);
        let file = self.disk.open(number.into())?;
        let header = format::encode_segment_header(self.salt);
        file.write_at(0, &header)?;
        file.sync()?;
        self.segments.push_back(Segment { number, file, size: header.len() as u64 });

        let promises = self.catalog.replicas.values().map(|catalog_entry| catalog_entry.promise);
        let records: Vec<LogRecord> =
            promises.map(|promise| LogRecord::new_promise(promise.identity, promise.epoch)).collect();
        self.write_frame(&records)
    }

    fn write_frame(&mut self, records: &[LogRecord]) -> io::Result<()> {
        let segment = self.segments.back_mut().expect("an open log has a segment");
        let offsets = format::encode_frame(self.salt, segment.size, records, &mut self.frame_buffer);
        let frame_bytes = self.frame_buffer.len() as u64;

        // Preallocation writes every byte twice. For a large frame, that costs more than the faster fsync saves.
        let preallocation_bytes = self.retention.preallocation_bytes;
        if segment.size + frame_bytes > self.preallocated_end && frame_bytes <= preallocation_bytes / 8 {
            self.frame_buffer.resize((frame_bytes + preallocation_bytes) as usize, 0);
            self.preallocated_end = segment.size + frame_bytes + preallocation_bytes;
        }

        segment.file.write_at(segment.size, &self.frame_buffer)?;
        segment.file.sync()?;
        segment.size += frame_bytes;

        for (record, offset) in records.iter().zip(offsets) {
            let offset = u32::try_from(offset).map_err(io::Error::other)?;
            self.catalog.apply_record(record, RecordLocation { segment: segment.number, offset });
        }
        Ok(())
    }
}

impl<F: DiskFile> PendingRead<F> {
    /// Reads the entries and verifies their checksums. Stops once their total size reaches `MAX_READ_BYTES`.
    pub fn read(self) -> Result<Vec<Entry>, LogError> {
        let mut entries = Vec::new();
        let mut total_bytes = 0;
        for (file, RecordLocation { segment, offset }) in self.0 {
            let offset = u64::from(offset);
            let corruption_error = || LogError::Corrupt { segment, offset };

            let mut header = [0; HEADER_BYTES];
            file.read_at(offset, &mut header)?;
            let (length, crc) = format::parse_header(&header).ok_or_else(corruption_error)?;
            // Check a large length against the file size before allocating, because the header may be corrupt.
            if length > MAX_READ_BYTES && offset + length as u64 > file.get_size()? {
                return Err(corruption_error());
            }

            let mut body = vec![0; length];
            file.read_at(offset + HEADER_BYTES as u64, &mut body)?;
            match format::decode_record(body.into(), crc).and_then(|record| record.body) {
                Some(RecordBody::Entry(entry_record)) => entries.push(entry_record.entry),
                _ => return Err(corruption_error()),
            }

            total_bytes += length;
            if total_bytes >= MAX_READ_BYTES {
                break;
            }
        }
        Ok(entries)
    }
}
