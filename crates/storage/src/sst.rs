//! Writes SST files, and ingests them into a database.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use rust_rocksdb::{DB, IngestExternalFileOptions, Options, SstFileWriter};

use crate::{StoreError, engine};

const TARGET_FILE_BYTES: u64 = 256 << 20;

static SST_OPTIONS: LazyLock<Options> = LazyLock::new(|| engine::build_sst_options(None));

/// Writes keys, which must be in ascending order, to `PATH_PREFIX-0000.sst`, `PATH_PREFIX-0001.sst` and so on.
/// A file is closed once it reaches `TARGET_FILE_BYTES`.
pub struct SstWriter {
    path_prefix: PathBuf,
    current_file: Option<SstFileWriter<'static>>,
    file_paths: Vec<PathBuf>,
}

impl SstWriter {
    pub fn new(path_prefix: PathBuf) -> Self {
        Self { path_prefix, current_file: None, file_paths: Vec::new() }
    }

    pub fn put(&mut self, key: &[u8], value: &[u8]) -> Result<(), StoreError> {
        let file = match &mut self.current_file {
            Some(file) => file,
            current_file => {
                let mut path = self.path_prefix.clone();
                path.as_mut_os_string().push(format!("-{:04}.sst", self.file_paths.len()));
                let mut file = SstFileWriter::create(&SST_OPTIONS);
                file.open(&path)?;
                self.file_paths.push(path);
                current_file.insert(file)
            }
        };
        file.put(key, value)?;

        if let Some(mut full_file) = self.current_file.take_if(|file| file.file_size() >= TARGET_FILE_BYTES) {
            full_file.finish()?;
        }
        Ok(())
    }

    /// Closes the last file, and returns the paths of all files. The list is empty if no key was written.
    pub fn finish(mut self) -> Result<Vec<PathBuf>, StoreError> {
        if let Some(file) = &mut self.current_file {
            file.finish()?;
        }
        Ok(self.file_paths)
    }
}

/// Hard-links or copies the SST file at `path` into `db`. The original is not modified.
pub(crate) fn ingest_file(db: &DB, path: &Path) -> Result<(), StoreError> {
    let mut options = IngestExternalFileOptions::default();
    options.set_link_files(true);
    match db.ingest_external_file_opts(&options, vec![path]) {
        // The file was written by a database, not by `SstFileWriter`. `allow_db_generated_files` forbids overlapping
        // key ranges, so it is only the fallback.
        Err(error) if error.as_ref().contains("External file version not found") => {
            options.set_allow_db_generated_files(true);
            Ok(db.ingest_external_file_opts(&options, vec![path])?)
        }
        result => Ok(result?),
    }
}
