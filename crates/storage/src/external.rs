//! Reads RocksDB databases and SST files that another program wrote, without modifying them.

use std::path::Path;

use anyhow::{Result, ensure};
use rust_rocksdb::{DB, DBRecoveryMode, DEFAULT_COLUMN_FAMILY_NAME, Options, ReadOptions};

use crate::{progress, sst};

/// Receives each key and value.
type RecordVisitor<'a> = &'a mut dyn FnMut(&[u8], &[u8]) -> Result<()>;

/// Visits every key of `column_family`, including keys that are only in the write-ahead log. `column_family` may be
/// `None` if the database has only one.
pub fn read_database(directory: &Path, column_family: Option<&str>, visitor: RecordVisitor<'_>) -> Result<()> {
    let mut options = Options::default();
    // In the default recovery mode, RocksDB silently drops the rest of the write-ahead log after a record that it
    // cannot replay, such as a merge.
    options.set_wal_recovery_mode(DBRecoveryMode::TolerateCorruptedTailRecords);

    let family_names = DB::list_cf(&options, directory)?;
    let family_list = family_names.join(", ");
    ensure!(
        column_family.is_some() || family_names.len() == 1,
        "the database has several column families; pass --column-family with one of: {family_list}"
    );
    let column_family = column_family.unwrap_or(DEFAULT_COLUMN_FAMILY_NAME);
    ensure!(
        family_names.iter().any(|name| name == column_family),
        "the database has no column family {column_family}; pass --column-family with one of: {family_list}"
    );

    let db = DB::open_cf_for_read_only(&options, directory, [column_family], false)?;
    visit_records(&db, column_family, visitor)
}

/// Visits every key of the SST file at `path`, by ingesting it into a new database in the empty `temp_directory`.
pub fn read_sst_file(path: &Path, temp_directory: &Path, visitor: RecordVisitor<'_>) -> Result<()> {
    let mut options = Options::default();
    options.create_if_missing(true);
    options.set_disable_auto_compactions(true);
    let db = DB::open_cf(&options, temp_directory, [DEFAULT_COLUMN_FAMILY_NAME])?;
    sst::ingest_file(&db, path)?;
    ensure!(
        db.live_files()?.iter().all(|file| file.num_deletions == 0),
        "the SST file contains deletions, which apply to other files; pass the whole RocksDB directory"
    );
    visit_records(&db, DEFAULT_COLUMN_FAMILY_NAME, visitor)
}

fn visit_records(db: &DB, column_family: &str, visitor: RecordVisitor<'_>) -> Result<()> {
    ensure!(
        db.get(progress::PROGRESS_KEY)?.is_none(),
        "the source is one of Drystone's own stores; use `export` or `backup restore`"
    );

    let mut options = ReadOptions::default();
    options.fill_cache(false);
    let mut iterator =
        db.raw_iterator_cf_opt(&db.cf_handle(column_family).expect("the caller opened the column family"), options);
    iterator.seek_to_first();
    while let Some((key, value)) = iterator.item() {
        visitor(key, value)?;
        iterator.next();
    }
    Ok(iterator.status()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_ahead_log_that_cannot_be_fully_replayed_is_rejected() {
        let directory = tempfile::tempdir().unwrap();
        let mut options = Options::default();
        options.create_if_missing(true);
        options.set_merge_operator_associative("last", |_, _, operands| operands.iter().last().map(Vec::from));
        let db = DB::open(&options, &directory).unwrap();
        db.put("a", "1").unwrap();
        db.merge("b", "2").unwrap();
        db.put("c", "3").unwrap();
        drop(db);

        let error = read_database(directory.path(), None, &mut |_, _| Ok(())).unwrap_err();
        assert!(error.to_string().to_lowercase().contains("merge"), "{error}");
    }
}
