//! Incremental backups of partitions, verified restores, and versions of batch tables.
//!
//! A backup consists of a RocksDB checkpoint's files and a manifest. The manifest is written last, and holds the log
//! position and the hash of every file. [`PartitionBackups`] manages one partition's backups in a [`Bucket`], and
//! [`TableBackups`] manages those of a whole table.

mod bucket;
mod directory;
mod hash_cache;
mod manifest;
mod partition_backups;
mod rate_limiter;
mod retention;
#[cfg(feature = "s3")]
mod s3;
mod table_backups;
#[cfg(test)]
mod tests;
pub mod version;

pub use bucket::{Bucket, BucketOpener, InvalidBackupError, ObjectInfo};
pub use directory::DirectoryBucket;
pub use hash_cache::FileHashCache;
pub use manifest::{BackupMetadata, BackupScope, Manifest, ManifestSummary};
pub use partition_backups::PartitionBackups;
pub use rate_limiter::RateLimiter;
pub use retention::TRANSFER_TIMEOUT;
#[cfg(feature = "s3")]
pub use s3::S3Bucket;
pub use table_backups::{BackupHistory, TableBackups, TableDescription};

/// The key of a marker object at the root of the bucket. Terraform destroys nothing until this object exists.
pub const DECOMMISSIONED_MARKER: &str = "decommissioned";
