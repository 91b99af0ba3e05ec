//! Crash-safe file operations and directory locks.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use tempfile::NamedTempFile;

/// An exclusive lock on a directory. It is released on drop, or when the process exits.
pub struct DirLock {
    _file: File,
}

impl DirLock {
    /// Locks `dir`, creating it if necessary. Fails immediately if another process has the lock.
    pub fn acquire(dir: &Path) -> Result<Self> {
        create_dir(dir)?;
        let file = File::create(dir.join("lock")).with_context(|| format!("cannot write in {}", dir.display()))?;
        match file.try_lock() {
            Ok(()) => Ok(Self { _file: file }),
            Err(TryLockError::WouldBlock) => bail!("{} is in use by another Drystone process", dir.display()),
            Err(TryLockError::Error(error)) => Err(error).with_context(|| format!("cannot lock {}", dir.display())),
        }
    }
}

/// A temporary file that atomically replaces `path` on [`Self::commit`]. Dropping it leaves `path` unchanged.
pub struct AtomicFile {
    path: PathBuf,
    file: NamedTempFile,
}

impl AtomicFile {
    /// Creates the temporary file in the parent directory of `path`, creating that directory if necessary.
    pub fn create(path: &Path) -> Result<Self> {
        let dir = get_parent_dir(path);
        create_dir(dir)?;
        let file = NamedTempFile::new_in(dir).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self { path: path.to_owned(), file })
    }

    pub fn get_file_mut(&mut self) -> &mut File {
        self.file.as_file_mut()
    }

    /// Fsyncs the temporary file, renames it to `path`, and fsyncs the directory.
    pub fn commit(self) -> Result<()> {
        let Self { path, file } = self;
        let format_error = || format!("cannot write {}", path.display());
        file.as_file().sync_all().with_context(format_error)?;
        file.persist(&path).map_err(io::Error::from).with_context(format_error)?;
        sync_parent_dir(&path).with_context(format_error)
    }
}

/// Durably creates `dir` and any missing ancestors.
pub fn create_dir(dir: &Path) -> Result<()> {
    let missing_dirs: Vec<&Path> =
        dir.ancestors().take_while(|path| !path.as_os_str().is_empty() && !path.exists()).collect();
    let result = fs::create_dir_all(dir).and_then(|()| missing_dirs.into_iter().try_for_each(sync_parent_dir));
    result.with_context(|| format!("cannot create the directory {}", dir.display()))
}

/// Atomically replaces the contents of `path` with `bytes`, creating the parent directory if necessary.
pub fn replace_file(path: &Path, bytes: &[u8]) -> Result<()> {
    replace_file_with(path, |file| file.write_all(bytes))
}

/// Like [`replace_file`], but `write_contents` writes the new contents.
pub fn replace_file_with(path: &Path, write_contents: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
    let mut atomic_file = AtomicFile::create(path)?;
    write_contents(atomic_file.get_file_mut()).with_context(|| format!("cannot write {}", path.display()))?;
    atomic_file.commit()
}

/// Renames `from` to `to`, and fsyncs both parent directories.
pub fn rename(from: &Path, to: &Path) -> Result<()> {
    let result = fs::rename(from, to).and_then(|()| sync_parent_dir(to)).and_then(|()| sync_parent_dir(from));
    result.with_context(|| format!("cannot move {} to {}", from.display(), to.display()))
}

/// Removes `dir` recursively. Succeeds if it does not exist.
pub fn remove_dir(dir: &Path) -> Result<()> {
    ignore_not_found(fs::remove_dir_all(dir)).with_context(|| format!("cannot remove {}", dir.display()))?;
    Ok(())
}

/// Reads the file at `path`. Returns `None` if it does not exist.
pub fn read_if_exists(path: &Path) -> Result<Option<Vec<u8>>> {
    ignore_not_found(fs::read(path)).with_context(|| format!("cannot read {}", path.display()))
}

/// Converts a `NotFound` error to `Ok(None)`.
pub fn ignore_not_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Makes the creation, renaming and removal of the files in `dir` durable.
pub fn sync_dir(dir: &Path) -> io::Result<()> {
    File::open(dir)?.sync_all()
}

fn sync_parent_dir(path: &Path) -> io::Result<()> {
    sync_dir(get_parent_dir(path))
}

fn get_parent_dir(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
