//! Tests of the host log's replay, trimming and corruption detection, on real files.

use std::fs;
use std::path::Path;

use drystone_protocol::PartitionId;
use proptest::prelude::*;

use super::*;

const SMALL_SEGMENTS: RetentionPolicy = RetentionPolicy {
    segment_bytes: 300,
    preallocation_bytes: 1000,
    min_retained_bytes: 0,
    max_retained_bytes: 100_000,
};
const LARGE_SEGMENTS: RetentionPolicy = RetentionPolicy { segment_bytes: 1 << 20, ..SMALL_SEGMENTS };
const IDENTITY: ReplicaIdentity =
    ReplicaIdentity { partition: PartitionId { table: 0, number: 3 }, replica: ReplicaId(7), lineage: 0 };

fn make_position(epoch: u64, index: Index) -> Position {
    Position { epoch: Epoch(epoch), index }
}

fn make_entry_record(previous: Position, epoch: u64) -> LogRecord {
    let entry = Entry { epoch: Epoch(epoch), payload: vec![epoch as u8; 40].into() };
    LogRecord::new_entry(IDENTITY.replica, previous, entry)
}

fn open_log(dir: &Path, retention: RetentionPolicy) -> Result<HostLog<DirectoryDisk>, LogError> {
    HostLog::open(DirectoryDisk(dir.into()), retention, 99)
}

/// Creates a log with a promise of epoch 5, then ten entries of epoch 1, each in its own frame.
fn create_populated_log(dir: &Path, retention: RetentionPolicy) -> HostLog<DirectoryDisk> {
    let mut log = open_log(dir, retention).unwrap();
    log.append(&[LogRecord::new_promise(IDENTITY, Epoch(5))]).unwrap();
    for index in 0..10 {
        log.append(&[make_entry_record(make_position(index.min(1), index), 1)]).unwrap();
    }
    log
}

fn trim_log(
    log: &mut HostLog<DirectoryDisk>,
    applied_index: Index,
    flushed_index: Index,
    retention_indexes: RetentionIndexes,
) -> TrimResult {
    log.trim(|_| ReplicaWatermarks { applied_index, flushed_index, retention_indexes }).unwrap()
}

fn reopen_and_recover(dir: &Path, store_position: Position) -> Option<RecoveredReplica> {
    open_log(dir, SMALL_SEGMENTS).unwrap().recover_replica(IDENTITY.replica, Some(store_position)).unwrap()
}

#[test]
fn truncation_is_replayed() {
    let dir = tempfile::tempdir().unwrap();
    create_populated_log(dir.path(), SMALL_SEGMENTS).append(&[make_entry_record(make_position(1, 4), 2)]).unwrap();

    let replica = reopen_and_recover(dir.path(), make_position(1, 3)).unwrap();
    assert_eq!(replica.span.get_last_position(), make_position(2, 5));
    assert_eq!(replica.unapplied_entries.iter().map(|entry| entry.payload[0]).collect::<Vec<_>>(), [1, 2]);
}

#[test]
fn trim_respects_retention_and_flushed_indexes_and_preserves_promises() {
    let dir = tempfile::tempdir().unwrap();
    let mut log = create_populated_log(dir.path(), SMALL_SEGMENTS);
    assert_eq!(trim_log(&mut log, 10, 10, RetentionIndexes::default()), TrimResult::default());
    assert_eq!(
        trim_log(&mut log, 10, 0, RetentionIndexes::NONE),
        TrimResult { trimmed: vec![], replicas_to_flush: vec![IDENTITY] }
    );

    let (_, trimmed_index) = *trim_log(&mut log, 10, 8, RetentionIndexes::NONE).trimmed.last().unwrap();
    assert!((1..=8).contains(&trimmed_index));
    assert!(log.prepare_read(IDENTITY.replica, trimmed_index).read().unwrap().is_empty());
    let retained_entries = log.prepare_read(IDENTITY.replica, trimmed_index + 1).read().unwrap();
    assert_eq!(retained_entries.len() as u64, 10 - trimmed_index);

    let replica = reopen_and_recover(dir.path(), make_position(1, 8)).unwrap();
    assert_eq!(replica.promised_epoch, Epoch(5));
    assert_eq!(replica.span.get_last_position(), make_position(1, 10));
}

#[test]
fn old_entries_are_flushed_while_log_is_retained_for_another_host() {
    let dir = tempfile::tempdir().unwrap();
    let mut log = create_populated_log(dir.path(), RetentionPolicy { min_retained_bytes: 600, ..SMALL_SEGMENTS });
    assert_eq!(
        trim_log(&mut log, 10, 0, RetentionIndexes::default()),
        TrimResult { trimmed: vec![], replicas_to_flush: vec![IDENTITY] }
    );
    assert_eq!(trim_log(&mut log, 10, 9, RetentionIndexes::default()), TrimResult::default());
}

#[test]
fn above_max_size_entries_are_retained_only_for_responsive_replicas() {
    let dir = tempfile::tempdir().unwrap();
    let mut log = create_populated_log(dir.path(), RetentionPolicy { max_retained_bytes: 600, ..SMALL_SEGMENTS });

    let retention_indexes = RetentionIndexes { all_replicas: 0, responsive_replicas: 0 };
    assert!(trim_log(&mut log, 10, 10, retention_indexes).trimmed.is_empty());

    assert!(!trim_log(&mut log, 10, 10, RetentionIndexes::default()).trimmed.is_empty());
    assert!(log.get_size() <= 600);
}

#[test]
fn above_max_size_unapplied_entries_are_rewritten() {
    let dir = tempfile::tempdir().unwrap();
    let retention = RetentionPolicy { max_retained_bytes: 2000, ..SMALL_SEGMENTS };
    let mut log = create_populated_log(dir.path(), retention);

    let other_identity = ReplicaIdentity { replica: ReplicaId(8), ..IDENTITY };
    for epoch in 0..200 {
        log.append(&[LogRecord::new_promise(other_identity, Epoch(epoch))]).unwrap();
        trim_log(&mut log, 7, 7, RetentionIndexes::default());
        assert!(log.get_size() < 2 * retention.max_retained_bytes);
    }
    assert_eq!(reopen_and_recover(dir.path(), make_position(1, 7)).unwrap().unapplied_entries.len(), 3);
}

#[test]
fn replica_is_removed_if_store_is_behind_log_base() {
    let dir = tempfile::tempdir().unwrap();
    trim_log(&mut create_populated_log(dir.path(), SMALL_SEGMENTS), 10, 8, RetentionIndexes::NONE);
    assert!(reopen_and_recover(dir.path(), make_position(1, 1)).is_none());
    assert!(open_log(dir.path(), SMALL_SEGMENTS).unwrap().get_identities().is_empty());
}

#[test]
fn restored_store_replaces_conflicting_log() {
    let dir = tempfile::tempdir().unwrap();
    create_populated_log(dir.path(), SMALL_SEGMENTS);

    let replica = reopen_and_recover(dir.path(), make_position(6, 4)).unwrap();
    assert_eq!(replica.promised_epoch, Epoch(6));
    assert_eq!(replica.span.get_last_position(), make_position(6, 4));
    assert!(replica.unapplied_entries.is_empty());
}

#[test]
fn missing_segment_is_corruption() {
    let dir = tempfile::tempdir().unwrap();
    create_populated_log(dir.path(), SMALL_SEGMENTS);
    fs::remove_file(dir.path().join("0000000002.log")).unwrap();
    assert!(matches!(open_log(dir.path(), SMALL_SEGMENTS), Err(LogError::Corrupt { .. })));
}

#[test]
fn small_frames_use_preallocated_space_which_is_not_corruption() {
    let dir = tempfile::tempdir().unwrap();
    let mut log = create_populated_log(dir.path(), RetentionPolicy { preallocation_bytes: 10_000, ..LARGE_SEGMENTS });
    let get_file_size = || fs::metadata(dir.path().join("0000000001.log")).unwrap().len();

    let initial_file_size = get_file_size();
    log.append(&[make_entry_record(make_position(1, 10), 1)]).unwrap();
    assert_eq!(get_file_size(), initial_file_size);
    assert!(initial_file_size > log.get_size());

    for _ in 0..2 {
        let replica = reopen_and_recover(dir.path(), make_position(0, 0)).unwrap();
        assert_eq!(replica.span.get_last_position(), make_position(1, 11));
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn corrupt_last_frame_is_truncated_and_other_corruption_is_reported(
        byte_selector in any::<prop::sample::Index>(),
        is_in_last_frame: bool
    ) {
        let dir = tempfile::tempdir().unwrap();
        let mut log = create_populated_log(dir.path(), LARGE_SEGMENTS);
        let last_frame_offset = log.get_size() as usize;
        log.append(&[make_entry_record(make_position(1, 10), 1), make_entry_record(make_position(1, 11), 1)]).unwrap();

        let corrupt_offset = if is_in_last_frame {
            last_frame_offset + byte_selector.index(log.get_size() as usize - last_frame_offset)
        } else {
            byte_selector.index(last_frame_offset)
        };
        let path = dir.path().join("0000000001.log");
        let mut bytes = fs::read(&path).unwrap();
        bytes[corrupt_offset] ^= 0x40;
        fs::write(&path, bytes).unwrap();

        if is_in_last_frame {
            let replica = reopen_and_recover(dir.path(), make_position(0, 0)).unwrap();
            prop_assert_eq!(replica.span.get_last_position(), make_position(1, 10));
        } else {
            let is_corrupt = matches!(open_log(dir.path(), LARGE_SEGMENTS), Err(LogError::Corrupt { .. }));
            prop_assert!(is_corrupt);
        }
    }
}
