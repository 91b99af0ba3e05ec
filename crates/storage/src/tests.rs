//! Tests of stores on real RocksDB instances in temporary directories.

use bytes::Bytes;
use drystone_protocol::{Epoch, Index, Position, slot};

use crate::initial_store::PartitionSpec;
use crate::*;
use drystone_encoding::effects::{self, Effect};
use drystone_encoding::record::{Body, Item};
use drystone_encoding::{ScanRequest, key};

fn build_stored_key(key: &str) -> Vec<u8> {
    let mut stored_key = Vec::new();
    key::encode_storage_key(slot::get_key_slot(key.as_bytes()), key.as_bytes(), &mut stored_key);
    stored_key
}

fn apply_writes(store: &Store, index: Index, log_time: u64, writes: Vec<(Vec<u8>, Option<Bytes>)>) {
    let mut payload = Vec::new();
    effects::encode_header(log_time, &mut payload);
    for (key, value) in &writes {
        effects::encode_effect(Effect::Write(key, value.as_deref()), &mut payload);
    }
    assert!(store.apply_entries([&payload[..]].into_iter(), Position { epoch: Epoch(1), index }).unwrap());
}

/// Writes a string for each `(key, expires_at)`. Its value is its offset in `keys`.
fn put_strings(store: &Store, index: Index, log_time: u64, keys: &[(&str, Option<u64>)]) {
    let mut writes = Vec::new();
    for (offset, (key, expires_at)) in keys.iter().enumerate() {
        let item = Item { body: Body::String(offset.to_string().into()), expires_at: *expires_at };
        writes.push((build_stored_key(key), Some(item.encode())));
    }
    apply_writes(store, index, log_time, writes);
}

/// Returns the writes for a hash's own record and for its single field.
fn build_hash_writes(key: &str, id: u64, expires_at: Option<u64>) -> Vec<(Vec<u8>, Option<Bytes>)> {
    let hash_record = Item { body: Body::Hash { id, field_count: 1 }, expires_at }.encode();
    let field_key = key::build_field_prefix(&build_stored_key(key), id);
    vec![(build_stored_key(key), Some(hash_record)), (field_key, Some(Bytes::from_static(b"\xff\0\0\0\0\0\0\0\0")))]
}

fn get_body(store: &Store, key: &str) -> Option<Body> {
    let encoded = store.create_snapshot_reader().get(&build_stored_key(key)).unwrap()?;
    Some(Item::decode(encoded).unwrap().body)
}

fn has_field(store: &Store, key: &str, id: u64) -> bool {
    let field_key = key::build_field_prefix(&build_stored_key(key), id);
    store.create_snapshot_reader().get(&field_key).unwrap().is_some()
}

fn compute_digest(store: &Store) -> (u64, String) {
    store.create_record_scanner().compute_digest().unwrap()
}

fn create_store() -> (tempfile::TempDir, StorageEngine, Store) {
    let directory = tempfile::tempdir().unwrap();
    let engine = StorageEngine::new(16 << 20).unwrap();
    let store = Store::create(&engine, &directory.path().join("db")).unwrap();
    (directory, engine, store)
}

#[test]
fn a_reopened_store_is_at_its_last_flushed_position() {
    let (directory, engine, store) = create_store();
    put_strings(&store, 1, 5, &[("k", None), ("j", None), ("k", None)]);
    store.flush().unwrap();
    put_strings(&store, 2, 6, &[("unflushed", None)]);
    assert_eq!((store.get_flushed_index(), store.get_applied_index()), (1, 2));
    drop(store);

    let (store, position) = Store::open(&engine, &directory.path().join("db")).unwrap();
    assert_eq!((position.index, store.get_log_time(), get_body(&store, "unflushed")), (1, 5, None));
    assert_eq!(get_body(&store, "k"), Some(Body::String("2".into())));
}

#[test]
fn a_checkpoint_includes_unflushed_writes() {
    let (directory, engine, store) = create_store();
    put_strings(&store, 7, 0, &[("k", None)]);
    let checkpoint_path = directory.path().join("checkpoint");
    store.create_checkpoint(&checkpoint_path).unwrap();
    assert_eq!(
        Store::inspect_checkpoint(&engine, &checkpoint_path, true).unwrap(),
        (Position { epoch: Epoch(1), index: 7 }, false)
    );
}

#[test]
fn expiry_uses_the_log_time_and_compaction_preserves_the_digest() {
    let (_directory, _engine, store) = create_store();
    put_strings(&store, 1, 100, &[("expired", Some(100)), ("live", Some(101))]);
    let hash_writes = [
        build_hash_writes("expired-hash", 1, Some(100)),
        build_hash_writes("recreated", 1, None),
        build_hash_writes("recreated", 2, None),
    ];
    apply_writes(&store, 2, 100, hash_writes.concat());
    let digest_before = compute_digest(&store);
    assert!(store.create_record_scanner().exceeds_garbage_ratio(&(0..=16_383), 100).unwrap());

    store.compact().unwrap();
    assert!(!store.create_record_scanner().exceeds_garbage_ratio(&(0..=16_383), 100).unwrap());
    assert!(get_body(&store, "expired").is_none());
    assert!(get_body(&store, "live").is_some());
    assert!(!has_field(&store, "expired-hash", 1));
    assert!(!has_field(&store, "recreated", 1));
    assert!(has_field(&store, "recreated", 2));
    assert_eq!(digest_before.0, 2);
    assert_eq!(compute_digest(&store), digest_before);
}

#[test]
fn table_options_are_applied_to_rocksdb() {
    let (directory, _engine, store) = create_store();
    let table_options =
        [("compression", "zstd"), ("block_size", "16KiB")].map(|(name, value)| (name.into(), value.into())).into();
    store.set_options(&drystone_protocol::options::to_rocksdb_options(&table_options).unwrap()).unwrap();

    let paths = std::fs::read_dir(directory.path().join("db")).unwrap().map(|entry| entry.unwrap().path());
    let newest_options_path = paths.filter(|path| path.to_string_lossy().contains("OPTIONS")).max().unwrap();
    let options_text = std::fs::read_to_string(newest_options_path).unwrap();
    for expected in [" compression=kZSTD", " block_size=16384", "filter_policy=bloomfilter"] {
        assert!(options_text.contains(expected), "{expected:?} is missing from {options_text}");
    }
}

#[test]
fn opening_a_store_detects_a_missing_file() {
    let (directory, engine, store) = create_store();
    drop(store);
    std::fs::remove_file(directory.path().join("db/CURRENT")).unwrap();
    let error = Store::open(&engine, &directory.path().join("db")).err().unwrap();
    assert!(error.is_corruption_or_missing_file());
}

#[test]
fn the_compaction_filter_ignores_unflushed_writes() {
    let (directory, engine, store) = create_store();
    let hash_writes = [build_hash_writes("h", 1, Some(100)), build_hash_writes("deleted", 1, None)];
    apply_writes(&store, 1, 50, hash_writes.concat());
    store.flush().unwrap();

    apply_writes(&store, 2, 60, vec![build_hash_writes("h", 1, None).remove(0), (build_stored_key("deleted"), None)]);
    apply_writes(&store, 3, 200, Vec::new());
    store.compact_files();
    drop(store);

    let (store, position) = Store::open(&engine, &directory.path().join("db")).unwrap();
    assert_eq!(position.index, 1);
    assert!(get_body(&store, "h").is_some());
    assert!(has_field(&store, "h", 1));
    assert!(has_field(&store, "deleted", 1));
}

#[test]
fn a_paginated_prefix_scan_covers_every_slot() {
    let (_directory, _engine, store) = create_store();
    let keys: Vec<String> = (0..300).map(|number| format!("{}:{number}", ["a", "b", "c"][number % 3])).collect();
    put_strings(&store, 1, 0, &keys.iter().map(|key| (key.as_str(), None)).collect::<Vec<_>>());

    let mut request = ScanRequest {
        start_key: vec![0, 0],
        end_key: vec![0x40, 0],
        prefix: b"b:".into(),
        max_records: 7,
        max_bytes: 999,
    };
    let mut match_count = 0;
    loop {
        let page = store.create_cache_reader().scan(&request).unwrap();
        assert!(page.entries.len() <= 7);
        assert!(page.entries.iter().all(|(key, _)| request.contains_key(key)));
        match_count += page.entries.len();
        let Some(next_key) = page.next_key else { break };
        request.start_key = next_key.into();
    }
    assert_eq!(match_count, 100);
}

#[test]
fn splitting_and_merging_a_checkpoint_preserves_hashes() {
    let (directory, engine, store) = create_store();
    apply_writes(&store, 9, 70, (0..100).flat_map(|id| build_hash_writes(&format!("h{id}"), id, None)).collect());
    let checkpoint_path = directory.path().join("checkpoint");
    store.create_checkpoint(&checkpoint_path).unwrap();

    let mut sst_paths = Vec::new();
    for number in 0..3 {
        let partition = PartitionSpec { number, partition_count: 3 };
        let path_prefix = directory.path().join(format!("p{number}"));
        let (paths, _) = initial_store::extract_partition(&engine, &checkpoint_path, partition, path_prefix).unwrap();
        sst_paths.extend(paths);
    }
    let merged_path = directory.path().join("merged");
    initial_store::create_mutable_store(&engine, &merged_path, &sst_paths, 70).unwrap();
    initial_store::reset_log_position(&engine, &checkpoint_path, 0).unwrap();

    let (merged_store, position) = Store::open(&engine, &merged_path).unwrap();
    let (original_store, _) = Store::open(&engine, &checkpoint_path).unwrap();
    assert_eq!((sst_paths.len(), position, merged_store.get_log_time()), (3, Position::INITIAL_LOAD_POSITION, 70));
    assert_eq!(compute_digest(&merged_store), compute_digest(&original_store));
}

#[test]
fn batch_files_are_validated_and_read_in_the_record_encoding() {
    let (directory, engine, _store) = create_store();
    let write_sst_file = |file_stem: &str, keys: &[&str]| {
        let mut writer = sst::SstWriter::new(directory.path().join(file_stem));
        for key in keys {
            writer.put(key.as_bytes(), b"\x81 not a header").unwrap();
        }
        writer.finish().unwrap().remove(0)
    };
    let outer_range_file = write_sst_file("1", &["a", "z"]);
    let inner_range_file = write_sst_file("2", &["m"]);
    let duplicate_key_file = write_sst_file("3", &["z"]);
    let load_files = |store_name: &str, sst_paths: &[_], partition_count| {
        let partition = PartitionSpec { number: 0, partition_count };
        initial_store::create_batch_store(&engine, &directory.path().join(store_name), sst_paths, partition)
    };

    let error = load_files("misplaced", std::slice::from_ref(&outer_range_file), 2).unwrap_err();
    assert!(error.to_string().contains("belongs in partition 1 of 2"));
    let error = load_files("duplicate", &[outer_range_file.clone(), duplicate_key_file], 1).unwrap_err();
    assert!(error.to_string().contains("repeat"));
    load_files("valid", &[outer_range_file, inner_range_file], 1).unwrap();

    let checkpoint_path = directory.path().join("checkpoint");
    Store::open(&engine, &directory.path().join("valid")).unwrap().0.create_checkpoint(&checkpoint_path).unwrap();
    let (store, position) = Store::open(&engine, &checkpoint_path).unwrap();
    assert_eq!((position, compute_digest(&store).0), (Position::INITIAL_LOAD_POSITION, 3));
    assert_eq!(get_body(&store, "m"), Some(Body::String(Bytes::from_static(b"\x81 not a header"))));

    let request =
        ScanRequest { start_key: vec![0, 7], end_key: vec![0, 8], prefix: b"m".into(), max_records: 9, max_bytes: 999 };
    let page = store.create_snapshot_reader().scan(&request).unwrap();
    assert_eq!((page.entries.len(), &page.entries[0].0[..], page.next_key), (1, &b"\0\x07m"[..], None));
}
