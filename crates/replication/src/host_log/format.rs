//! The on-disk format of a log segment. Integers are little-endian.
//!
//! ```text
//! segment = "DRYL" version:u32 salt:u32 crc:u32  frame*  0*       only the last segment has trailing zeros
//! frame   = length:u32 crc:u32  record*            one write and one fsync
//! record  = length:u32 crc:u32  protobuf
//! ```
//!
//! A frame's checksum covers the salt, the frame's offset and its length. A frame header can therefore be recognised
//! at any offset in a damaged file. Clients do not know the salt, so a stored value cannot be mistaken for a header.

use bytes::{Buf, BufMut, Bytes};
use drystone_protocol::peer::Entry;
use drystone_protocol::{Epoch, Position, ReplicaId, ReplicaIdentity};
use prost::{Message, Oneof};

const MAGIC: &[u8; 4] = b"DRYL";
pub const FORMAT_VERSION: u32 = 1;
pub const SEGMENT_HEADER_BYTES: usize = 16;
/// The size of a frame header, and of a record header.
pub const HEADER_BYTES: usize = 8;

/// One change to one replica's durable state.
#[derive(Clone, PartialEq, Message)]
pub struct LogRecord {
    #[prost(message, required, tag = 1)]
    pub(super) replica: ReplicaId,
    #[prost(oneof = "RecordBody", tags = "2, 3, 4, 5")]
    pub(super) body: Option<RecordBody>,
}

#[derive(Clone, PartialEq, Oneof)]
pub(super) enum RecordBody {
    /// Sets the promised epoch, and creates the replica if it is new. Every segment starts with one per replica.
    #[prost(message, tag = 2)]
    Promise(PromiseRecord),
    /// Truncates the replica's log after `previous`, and appends an entry.
    #[prost(message, tag = 3)]
    Entry(EntryRecord),
    /// Discards all the replica's entries, because a restored backup has replaced them.
    #[prost(message, tag = 4)]
    Reset(()),
    /// Deletes the replica.
    #[prost(message, tag = 5)]
    Remove(()),
}

#[derive(Clone, Copy, PartialEq, Message)]
pub(super) struct PromiseRecord {
    #[prost(message, required, tag = 1)]
    pub identity: ReplicaIdentity,
    #[prost(message, required, tag = 2)]
    pub epoch: Epoch,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct EntryRecord {
    #[prost(message, required, tag = 1)]
    pub previous: Position,
    #[prost(message, required, tag = 2)]
    pub entry: Entry,
}

impl LogRecord {
    pub(crate) fn new_promise(identity: ReplicaIdentity, epoch: Epoch) -> Self {
        Self { replica: identity.replica, body: Some(RecordBody::Promise(PromiseRecord { identity, epoch })) }
    }

    pub(crate) fn new_entry(replica: ReplicaId, previous: Position, entry: Entry) -> Self {
        Self { replica, body: Some(RecordBody::Entry(EntryRecord { previous, entry })) }
    }

    pub(crate) fn new_reset(replica: ReplicaId) -> Self {
        Self { replica, body: Some(RecordBody::Reset(())) }
    }

    pub(crate) fn new_remove(replica: ReplicaId) -> Self {
        Self { replica, body: Some(RecordBody::Remove(())) }
    }
}

pub fn encode_segment_header(salt: u32) -> Vec<u8> {
    let mut header = [*MAGIC, FORMAT_VERSION.to_le_bytes(), salt.to_le_bytes()].concat();
    header.put_u32_le(crc32fast::hash(&header));
    header
}

/// Returns the format version and the salt, or `None` if the header is incomplete or corrupt.
pub fn parse_segment_header(segment: &[u8]) -> Option<(u32, u32)> {
    let mut fields = segment.get(..SEGMENT_HEADER_BYTES)?.strip_prefix(MAGIC)?;
    let version = fields.get_u32_le();
    let salt = fields.get_u32_le();
    let crc = fields.get_u32_le();
    (crc == crc32fast::hash(&segment[..SEGMENT_HEADER_BYTES - 4])).then_some((version, salt))
}

/// Replaces the contents of `buffer` with a frame to be written at `frame_offset`. Returns each record's file offset.
pub fn encode_frame(salt: u32, frame_offset: u64, records: &[LogRecord], buffer: &mut Vec<u8>) -> Vec<u64> {
    buffer.clear();
    buffer.put_bytes(0, HEADER_BYTES);

    let mut record_offsets = Vec::with_capacity(records.len());
    for record in records {
        let record_start = buffer.len();
        record_offsets.push(frame_offset + record_start as u64);
        buffer.put_bytes(0, HEADER_BYTES);
        record.encode_raw(buffer);
        let crc = crc32fast::hash(&buffer[record_start + HEADER_BYTES..]);
        write_header(&mut buffer[record_start..], crc);
    }

    let crc = compute_frame_crc(salt, frame_offset, buffer.len() - HEADER_BYTES);
    write_header(buffer, crc);
    record_offsets
}

/// Returns the end offset of the frame at `frame_offset`, or `None` if there is no valid frame header there.
pub fn find_frame_end(salt: u32, segment: &[u8], frame_offset: usize) -> Option<usize> {
    let (length, crc) = parse_header(segment.get(frame_offset..)?)?;
    (crc == compute_frame_crc(salt, frame_offset as u64, length)).then_some(frame_offset + HEADER_BYTES + length)
}

/// Returns the records of the frame at `frame_offset`, each with its file offset, and the frame's end offset. Returns
/// `None` if any part of the frame is missing or corrupt.
pub fn decode_frame(salt: u32, segment: &Bytes, frame_offset: usize) -> Option<(Vec<(u64, LogRecord)>, usize)> {
    let frame_end = find_frame_end(salt, segment, frame_offset).filter(|&end| end <= segment.len())?;

    let mut records = Vec::new();
    let mut record_offset = frame_offset + HEADER_BYTES;
    while record_offset < frame_end {
        let (length, crc) = parse_header(&segment[record_offset..frame_end])?;
        let body_start = record_offset + HEADER_BYTES;
        let body_end = body_start + length;
        if body_end > frame_end {
            return None;
        }

        let record = decode_record(segment.slice(body_start..body_end), crc)?;
        records.push((record_offset as u64, record));
        record_offset = body_end;
    }
    Some((records, frame_end))
}

/// Returns the length and the checksum from a frame header or a record header.
pub fn parse_header(bytes: &[u8]) -> Option<(usize, u32)> {
    let mut header = bytes.get(..HEADER_BYTES)?;
    Some((header.get_u32_le() as usize, header.get_u32_le()))
}

pub fn decode_record(bytes: Bytes, expected_crc: u32) -> Option<LogRecord> {
    if crc32fast::hash(&bytes) != expected_crc {
        return None;
    }
    // Zeroed space parses as an empty record with a valid checksum, so a record without a body is rejected.
    LogRecord::decode(bytes).ok().filter(|record| record.body.is_some())
}

/// Writes the length and `crc` into the first `HEADER_BYTES` of `bytes`, which is a complete frame or record.
fn write_header(bytes: &mut [u8], crc: u32) {
    let length = u32::try_from(bytes.len() - HEADER_BYTES).expect("backlog limits keep a frame far below 4 GiB");
    bytes[..4].copy_from_slice(&length.to_le_bytes());
    bytes[4..HEADER_BYTES].copy_from_slice(&crc.to_le_bytes());
}

fn compute_frame_crc(salt: u32, offset: u64, length: usize) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(salt);
    hasher.update(&(u128::from(offset) << 64 | length as u128).to_le_bytes());
    hasher.finalize()
}
