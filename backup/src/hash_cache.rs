//! Computes and caches the BLAKE3 hashes of files.

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result};
use parking_lot::Mutex;

/// The hashes of one store's SST files, by file name. SST files are immutable, so a backup reads only new files.
/// Two stores can use the same name for different files, so they must not share a cache.
#[derive(Default)]
pub struct FileHashCache(Mutex<HashMap<String, String>>);

impl FileHashCache {
    pub(crate) async fn get_or_compute(&self, directory: &Path, file_name: &str) -> Result<String> {
        if let Some(cached_hash) = self.0.lock().get(file_name) {
            return Ok(cached_hash.clone());
        }

        let hash = hash_file(&directory.join(file_name)).await?;
        if file_name.ends_with(".sst") {
            self.0.lock().insert(file_name.to_owned(), hash.clone());
        }
        Ok(hash)
    }

    /// Evicts the hash of every file that is not in `file_names`.
    pub(crate) fn retain(&self, file_names: &[String]) {
        self.0.lock().retain(|name, _| file_names.contains(name));
    }
}

/// Returns the BLAKE3 hash of the file at `path`, in hex.
pub(crate) async fn hash_file(path: &Path) -> Result<String> {
    let owned_path = path.to_owned();
    let compute_hash = move || -> std::io::Result<String> {
        let file = File::open(owned_path)?;
        Ok(blake3::Hasher::new().update_reader(file)?.finalize().to_string())
    };
    tokio::task::spawn_blocking(compute_hash).await?.with_context(|| format!("cannot read {}", path.display()))
}
