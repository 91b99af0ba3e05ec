//! An in-memory disk that can lose unsynced writes on power failure.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;

use drystone_replication::host_log::{Disk, DiskFile};
use fastrand::Rng;

#[derive(Clone, Default)]
pub struct MemoryDisk {
    files: Rc<RefCell<BTreeMap<u64, MemoryFile>>>,
    /// How many more fsyncs succeed before the power fails. `None` means that all succeed.
    pub remaining_syncs: Rc<Cell<Option<u32>>>,
}

#[derive(Clone)]
pub struct MemoryFile {
    contents: Rc<RefCell<Vec<u8>>>,
    /// The file's length at the last fsync.
    synced_length: Rc<Cell<usize>>,
    /// The offset of the first write since the last fsync.
    first_dirty_offset: Rc<Cell<Option<usize>>>,
    remaining_syncs: Rc<Cell<Option<u32>>>,
}

impl MemoryDisk {
    /// Keeps a random prefix of each file's unsynced bytes, possibly with a zeroed range inside it.
    /// The remaining unsynced bytes are zeroed or truncated.
    pub fn simulate_power_failure(&self, rng: &mut Rng) {
        self.remaining_syncs.set(None);
        for file in self.files.borrow().values() {
            let mut contents = file.contents.borrow_mut();
            let length = contents.len();
            let dirty_start = file.first_dirty_offset.take().unwrap_or(length);
            let last_nonzero_offset = contents.iter().rposition(|byte| *byte != 0);
            let dirty_end = last_nonzero_offset.map_or(0, |offset| offset + 1).max(dirty_start);

            let persisted_end = if rng.bool() { dirty_end } else { rng.usize(dirty_start..=dirty_end) };
            contents[persisted_end..].fill(0);
            if rng.bool() {
                let hole_start = rng.usize(dirty_start..=persisted_end);
                let hole_end = rng.usize(hole_start..=persisted_end);
                contents[hole_start..hole_end].fill(0);
            }

            let new_length = if rng.bool() { length } else { rng.usize(file.synced_length.get()..=length) };
            contents.truncate(new_length);
            file.synced_length.set(contents.len());
        }
    }
}

impl Disk for MemoryDisk {
    type File = MemoryFile;

    fn list_files(&self) -> io::Result<Vec<u64>> {
        Ok(self.files.borrow().keys().copied().collect())
    }

    fn open(&self, number: u64) -> io::Result<MemoryFile> {
        let create_file = || MemoryFile {
            contents: Rc::default(),
            synced_length: Rc::default(),
            first_dirty_offset: Rc::default(),
            remaining_syncs: self.remaining_syncs.clone(),
        };
        Ok(self.files.borrow_mut().entry(number).or_insert_with(create_file).clone())
    }

    fn remove(&self, number: u64) -> io::Result<()> {
        self.files.borrow_mut().remove(&number);
        Ok(())
    }
}

impl DiskFile for MemoryFile {
    fn get_size(&self) -> io::Result<u64> {
        Ok(self.contents.borrow().len() as u64)
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        buffer.copy_from_slice(&self.contents.borrow()[offset as usize..][..buffer.len()]);
        Ok(())
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let mut contents = self.contents.borrow_mut();
        let start = offset as usize;
        assert!(
            contents[start..].iter().all(|byte| *byte == 0),
            "write at offset {offset} is neither at the end of the log nor in its preallocated space"
        );

        let new_length = contents.len().max(start + bytes.len());
        contents.resize(new_length, 0);
        contents[start..][..bytes.len()].copy_from_slice(bytes);
        self.first_dirty_offset.set(self.first_dirty_offset.get().or(Some(start)));
        Ok(())
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.contents.borrow_mut().truncate(size as usize);
        self.synced_length.set(self.synced_length.get().min(size as usize));
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        match self.remaining_syncs.get() {
            Some(0) => return Err(io::Error::other("simulated power failure")),
            Some(count) => self.remaining_syncs.set(Some(count - 1)),
            None => {}
        }
        self.synced_length.set(self.contents.borrow().len());
        self.first_dirty_offset.set(None);
        Ok(())
    }
}
