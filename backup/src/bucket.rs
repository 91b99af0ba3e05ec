//! The object store interface, which S3 and local directories implement.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;

use crate::RateLimiter;

#[derive(Clone, Debug)]
pub struct ObjectInfo {
    /// Relative to the listed prefix.
    pub name: String,
    pub size: u64,
    /// Unix milliseconds.
    pub modified_at: u64,
}

/// An object store for backups. Keys are `/`-separated paths. Writing an object is atomic.
#[async_trait]
pub trait Bucket: Send + Sync {
    /// Returns the rate limiter that applies to `upload` and `download`.
    fn get_rate_limiter(&self) -> &RateLimiter;
    /// Lists the objects directly under `prefix`, in any order. `prefix` has no trailing `/`, and is
    /// empty for the root.
    async fn list_objects(&self, prefix: &str) -> Result<Vec<ObjectInfo>>;
    /// Lists the names of the child prefixes directly under `prefix`, in any order.
    async fn list_prefixes(&self, prefix: &str) -> Result<Vec<String>>;

    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>>;
    async fn put(&self, key: &str, bytes: Vec<u8>) -> Result<()>;
    async fn upload(&self, key: &str, source_path: &Path) -> Result<()>;
    /// Writes the object to `destination_path` and fsyncs that file. Returns false if the object does not exist.
    async fn download(&self, key: &str, expected_size: u64, destination_path: &Path) -> Result<bool>;
    /// Succeeds if the object does not exist.
    async fn delete(&self, key: &str) -> Result<()>;
}

/// Opens buckets other than the cluster's own, as the source of a restore or a batch load.
#[async_trait]
pub trait BucketOpener: Send + Sync {
    async fn open(&self, url: &str) -> Result<Arc<dyn Bucket>>;
}

/// The bucket's contents are invalid, so a retry would fail in the same way.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct InvalidBackupError(pub String);
