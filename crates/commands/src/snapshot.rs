//! The read interface between a transaction and a partition's data.

use bytes::Bytes;
use drystone_encoding::{ScanPage, ScanRequest};
use drystone_protocol::{Epoch, Index};
use foldhash::HashMap;

/// New values by storage key. `None` is a deletion.
pub type WriteSet = HashMap<Box<[u8]>, Option<Bytes>>;

/// The data that was read, and the index of the last unapplied log entry that wrote any of it (0 if there is none).
pub type ReadResult<T> = (T, Index);

/// A read-only view of one partition.
///
/// `get` and `read_range` return `None` if the read cannot complete, as on a cache miss or a storage error.
pub trait Snapshot {
    fn get(&self, storage_key: &[u8]) -> Option<ReadResult<Option<Bytes>>>;

    fn read_range(&self, request: &ScanRequest) -> Option<ReadResult<ScanPage>>;

    /// Whether the store belongs to a batch table. It has no slot prefixes, so a scan returns every key with the slot
    /// of the request's `start_key`.
    fn is_batch_store(&self) -> bool;

    /// Registers a `WATCH`. Only a master tracks watches, so the default does nothing.
    fn watch_key(&self, _storage_key: &[u8], _watcher_id: u64, _key_exists: bool) {}

    /// Returns whether the key has been neither written nor expired since [`Self::watch_key`].
    fn is_unchanged(&self, _storage_key: &[u8], _watcher_id: u64, _key_exists: bool) -> bool {
        true
    }

    /// Returns `index`, which defaults to the last log index, and the number of followers that have reached it.
    /// Returns `None` if writes that were acknowledged in `epoch` may since have been lost.
    fn count_followers(&self, _epoch: Epoch, _index: Option<Index>) -> Option<(Index, usize)> {
        None
    }
}

/// Applies to `page` those `writes` that fall within its key range. The writes must be newer than the page.
pub fn merge_writes_into_page<'a>(
    page: &mut ScanPage,
    request: &ScanRequest,
    writes: impl Iterator<Item = (&'a [u8], &'a Option<Bytes>)>,
) {
    let is_in_page =
        |key: &[u8]| request.contains_key(key) && page.next_key.as_ref().is_none_or(|next_key| *key < **next_key);
    let page_writes: HashMap<&[u8], &Option<Bytes>> = writes.filter(|(key, _)| is_in_page(key)).collect();
    if page_writes.is_empty() {
        return;
    }

    page.entries.retain(|(key, _)| !page_writes.contains_key(&**key));
    for (key, value) in page_writes {
        if let Some(value) = value {
            page.entries.push((Bytes::copy_from_slice(key), value.clone()));
        }
    }
    page.entries.sort_by(|left, right| left.0.cmp(&right.0));
}
