//! A [`Bucket`] that stores its objects as files in a local directory.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result};
use async_trait::async_trait;
use drystone_files::ignore_not_found;

use crate::{Bucket, ObjectInfo, RateLimiter};

const COPY_CHUNK_BYTES: u64 = 1 << 20;

pub struct DirectoryBucket {
    root: PathBuf,
    rate_limiter: Arc<RateLimiter>,
}

impl DirectoryBucket {
    pub fn new(root: PathBuf) -> Self {
        Self { root, rate_limiter: Arc::default() }
    }

    /// Runs `operation` on the path of `key` in the blocking pool, and adds that path to any error.
    async fn run_blocking<T: Send + 'static>(
        &self,
        key: &str,
        operation: impl FnOnce(&Path) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let path = self.root.join(key);
        tokio::task::spawn_blocking(move || operation(&path).with_context(|| path.display().to_string())).await?
    }
}

#[async_trait]
impl Bucket for DirectoryBucket {
    fn get_rate_limiter(&self) -> &RateLimiter {
        &self.rate_limiter
    }

    async fn list_objects(&self, prefix: &str) -> Result<Vec<ObjectInfo>> {
        self.run_blocking(prefix, |directory| {
            let mut objects = Vec::new();
            for entry in ignore_not_found(fs::read_dir(directory))?.into_iter().flatten() {
                let entry = entry?;
                if let Some(metadata) = ignore_not_found(fs::metadata(entry.path()))?.filter(fs::Metadata::is_file) {
                    let name = entry.file_name().to_string_lossy().into_owned();
                    let modified_at = metadata.modified()?.duration_since(UNIX_EPOCH)?.as_millis() as u64;
                    objects.push(ObjectInfo { name, size: metadata.len(), modified_at });
                }
            }
            Ok(objects)
        })
        .await
    }

    async fn list_prefixes(&self, prefix: &str) -> Result<Vec<String>> {
        self.run_blocking(prefix, |directory| {
            let mut names = Vec::new();
            for entry in ignore_not_found(fs::read_dir(directory))?.into_iter().flatten() {
                let entry = entry?;
                if entry.path().is_dir() {
                    names.push(entry.file_name().to_string_lossy().into_owned());
                }
            }
            Ok(names)
        })
        .await
    }

    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.run_blocking(key, drystone_files::read_if_exists).await
    }

    async fn put(&self, key: &str, bytes: Vec<u8>) -> Result<()> {
        self.run_blocking(key, move |path| drystone_files::replace_file(path, &bytes)).await
    }

    async fn upload(&self, key: &str, source_path: &Path) -> Result<()> {
        let source_path = source_path.to_owned();
        let rate_limiter = self.rate_limiter.clone();
        self.run_blocking(key, move |path| {
            drystone_files::replace_file_with(path, |destination| {
                copy_file(&File::open(source_path)?, destination, &rate_limiter)
            })
        })
        .await
    }

    async fn download(&self, key: &str, _expected_size: u64, destination_path: &Path) -> Result<bool> {
        let destination_path = destination_path.to_owned();
        let rate_limiter = self.rate_limiter.clone();
        self.run_blocking(key, move |path| {
            let Some(source) = ignore_not_found(File::open(path))? else { return Ok(false) };
            let mut destination = File::create(destination_path)?;
            copy_file(&source, &mut destination, &rate_limiter)?;
            destination.sync_all()?;
            Ok(true)
        })
        .await
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.run_blocking(key, |path| {
            ignore_not_found(fs::remove_file(path))?;
            Ok(())
        })
        .await
    }
}

fn copy_file(source: &File, destination: &mut File, rate_limiter: &RateLimiter) -> io::Result<()> {
    loop {
        let copied_bytes = io::copy(&mut source.take(COPY_CHUNK_BYTES), destination)?;
        if copied_bytes == 0 {
            return Ok(());
        }
        std::thread::sleep(rate_limiter.reserve_bytes(copied_bytes));
    }
}
