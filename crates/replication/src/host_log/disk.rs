//! The disk interface of the host log, and its file system implementation.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

/// A directory of numbered files. `open` and `remove` make their change durable before they return.
pub trait Disk {
    type File: DiskFile;

    fn list_files(&self) -> io::Result<Vec<u64>>;
    /// Opens file `number`, creating it if it does not exist.
    fn open(&self, number: u64) -> io::Result<Self::File>;
    fn remove(&self, number: u64) -> io::Result<()>;
}

/// A file handle. A clone refers to the same file, and stays readable after the file is removed.
pub trait DiskFile: Clone {
    fn get_size(&self) -> io::Result<u64>;
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()>;
    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;
    fn truncate(&self, size: u64) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
}

/// A [`Disk`] backed by an existing directory.
pub struct DirectoryDisk(pub PathBuf);

impl DirectoryDisk {
    fn get_file_path(&self, number: u64) -> PathBuf {
        self.0.join(format!("{number:010}.log"))
    }

    fn sync_dir(&self) -> io::Result<()> {
        File::open(&self.0)?.sync_all()
    }
}

impl Disk for DirectoryDisk {
    type File = Arc<File>;

    fn list_files(&self) -> io::Result<Vec<u64>> {
        let mut numbers = Vec::new();
        for entry in fs::read_dir(&self.0)? {
            let file_name = entry?.file_name();
            if let Some(stem) = file_name.to_str().and_then(|name| name.strip_suffix(".log"))
                && let Ok(number) = stem.parse::<u64>()
            {
                numbers.push(number);
            }
        }
        Ok(numbers)
    }

    fn open(&self, number: u64) -> io::Result<Arc<File>> {
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(self.get_file_path(number))?;
        self.sync_dir()?;
        Ok(Arc::new(file))
    }

    fn remove(&self, number: u64) -> io::Result<()> {
        fs::remove_file(self.get_file_path(number))?;
        self.sync_dir()
    }
}

impl DiskFile for Arc<File> {
    fn get_size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.read_exact_at(buffer, offset)
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.set_len(size)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }
}
