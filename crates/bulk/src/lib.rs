//! Bulk import, export and batch builds.
//!
//! [`sort_sources`] reads every [`Source`] into one external sorter, which detects duplicate keys and invalid rows
//! before anything is written. The resulting [`SortedRecords`] go to a table with [`import_records`], or to a bucket
//! with [`build_version`].

mod build;
mod export_format;
mod read;
mod redis;
mod sort;
mod table;

use std::sync::Arc;

pub use build::build_version;
pub use read::{Source, SourceFormat, SourceOptions};
pub use sort::{DuplicatePolicy, SortOptions, SortedRecords, sort_sources};
pub use table::{TableEndpoint, export_table, import_records};

/// Called periodically with the number of keys processed since the previous call.
pub type ProgressCallback = Arc<dyn Fn(u64) + Send + Sync>;

/// The number of records between calls to a [`ProgressCallback`] while sorting or building.
const PROGRESS_INTERVAL_RECORDS: u64 = 1024;
