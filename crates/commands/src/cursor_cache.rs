//! Maps the integer cursors that Redis clients expect to the storage keys at which scans resume.
//!
//! Each host caches its most recent cursors. After an eviction, `SCAN` restarts at the cursor's slot and `HSCAN` at
//! the first field, so a scan can return duplicates but never skips a key.

use std::collections::VecDeque;

use parking_lot::Mutex;

use super::Cursor;

/// With the 14 bits of a slot, a client's cursor has 53 bits, which a JavaScript number represents exactly.
pub(crate) const CURSOR_ID_BITS: u32 = 39;
const CURSOR_ID_MODULUS: u64 = 1 << CURSOR_ID_BITS;
const CAPACITY_BYTES: usize = 8 << 20;
/// The estimated memory use of an entry, excluding its storage key.
const ENTRY_OVERHEAD_BYTES: usize = 64;

/// A FIFO cache of cursors with consecutive ids.
pub(crate) struct CursorCache(Mutex<CursorQueue>);

struct CursorQueue {
    /// The id of the oldest cursor. It starts at a random value, so that another host's ids do not match here.
    first_id: u64,
    /// Each cursor with its table id. A cursor contains a key, which clients of other tables must not learn.
    cursors: VecDeque<(u32, Cursor)>,
    size_bytes: usize,
}

impl Default for CursorCache {
    fn default() -> Self {
        let first_id = fastrand::u64(..CURSOR_ID_MODULUS);
        Self(Mutex::new(CursorQueue { first_id, cursors: VecDeque::new(), size_bytes: 0 }))
    }
}

impl CursorCache {
    /// Stores `cursor` and returns its id. The id is never 0, which clients interpret as the end of a scan.
    pub fn insert(&self, table_id: u32, cursor: Cursor) -> u64 {
        let mut queue = self.0.lock();
        while queue.size_bytes > CAPACITY_BYTES {
            if let Some((_, evicted_cursor)) = queue.cursors.pop_front() {
                queue.size_bytes -= evicted_cursor.0.len() + ENTRY_OVERHEAD_BYTES;
            }
            queue.first_id += 1;
        }

        loop {
            let cursor_id = (queue.first_id + queue.cursors.len() as u64) % CURSOR_ID_MODULUS;
            queue.size_bytes += cursor.0.len() + ENTRY_OVERHEAD_BYTES;
            queue.cursors.push_back((table_id, cursor.clone()));
            if cursor_id > 0 {
                return cursor_id;
            }
        }
    }

    /// Looks up the id in the low `CURSOR_ID_BITS` bits of `client_cursor`.
    /// Returns `None` if the id is 0, was evicted, or belongs to another table.
    pub fn get(&self, table_id: u32, client_cursor: u64) -> Option<Cursor> {
        if client_cursor.is_multiple_of(CURSOR_ID_MODULUS) {
            return None;
        }

        let queue = self.0.lock();
        let index = client_cursor.wrapping_sub(queue.first_id) % CURSOR_ID_MODULUS;
        let (cursor_table_id, cursor) = queue.cursors.get(index as usize)?;
        (*cursor_table_id == table_id).then(|| cursor.clone())
    }
}
