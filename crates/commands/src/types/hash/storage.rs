//! Stores a hash as one metadata record and one record per field.
//!
//! The storage keys of the fields contain a random hash id. Deleting or replacing a hash therefore writes only the
//! metadata record, and compaction later removes the orphaned fields.

use bytes::Bytes;
use drystone_encoding::ScanRequest;
use drystone_encoding::key;
use drystone_encoding::record::{Body, Item};
use foldhash::HashMap;

use crate::limits;
use crate::transaction::{MAX_PAGE_BYTES, check_key_size, check_value_size};
use crate::{Abort, Cursor, EntryPage, Transaction};

/// A handle to a hash within one transaction. An absent key is a hash with a `field_count` of 0.
pub(crate) struct Hash<'k> {
    key: &'k [u8],
    id: u64,
    /// The common prefix of the storage keys of the fields.
    field_prefix: Vec<u8>,
    pub field_count: usize,
    pub expires_at: Option<u64>,
}

impl<'k> Hash<'k> {
    /// Reads the metadata record at `key`. Fails with `WRONGTYPE` if the key holds a string.
    pub fn open(txn: &mut Transaction<'_>, key: &'k [u8]) -> Result<Self, Abort> {
        match txn.get_item(key)? {
            None => Self::create(txn, key),
            Some(Item { body: Body::String(_), .. }) => Err(Abort::wrong_type()),
            Some(Item { body: Body::Hash { id, field_count }, expires_at }) => {
                let field_prefix = key::build_field_prefix(&txn.build_storage_key(key)?, id);
                Ok(Self { key, id, field_prefix, field_count: field_count as usize, expires_at })
            }
        }
    }

    /// Returns an empty hash with a new id. It replaces the value at `key` when its first field is written.
    pub fn create(txn: &mut Transaction<'_>, key: &'k [u8]) -> Result<Self, Abort> {
        let id = fastrand::u64(..);
        txn.created_hash_ids.insert(id);

        let field_prefix = key::build_field_prefix(&txn.build_storage_key(key)?, id);
        Ok(Self { key, id, field_prefix, field_count: 0, expires_at: None })
    }

    pub fn get_field(&self, txn: &mut Transaction<'_>, field: &Bytes) -> Result<Option<Bytes>, Abort> {
        Ok(self.get_fields(txn, [field].into_iter())?.remove(0))
    }

    /// Returns the value of each of `fields`, in the same order.
    pub fn get_fields<'f>(
        &self,
        txn: &mut Transaction<'_>,
        fields: impl ExactSizeIterator<Item = &'f Bytes>,
    ) -> Result<Vec<Option<Bytes>>, Abort> {
        // Every storage key repeats the prefix, so a long key with many fields must count against the limit.
        txn.charge_read_bytes(fields.len() * self.field_prefix.len())?;
        if self.field_count == 0 {
            return Ok(vec![None; fields.len()]);
        }

        let storage_keys: Vec<_> = fields.map(|field| self.build_field_key(field)).collect();
        let is_new_hash = txn.created_hash_ids.contains(&self.id);
        txn.read_records(&storage_keys, is_new_hash)
    }

    /// Applies `updates` in order. A value of `None` deletes the field.
    /// Returns, for each update, the value that the field had immediately before it.
    pub fn update_fields(
        mut self,
        txn: &mut Transaction<'_>,
        updates: &[(Bytes, Option<Bytes>)],
    ) -> Result<Vec<Option<Bytes>>, Abort> {
        let mut old_values = self.get_fields(txn, updates.iter().map(|(field, _)| field))?;
        let mut written_fields: HashMap<&Bytes, &Option<Bytes>> = HashMap::default();
        for ((field, new_value), old_value) in updates.iter().zip(&mut old_values) {
            // A field can occur more than once in `updates`.
            if let Some(&written_value) = written_fields.get(field) {
                old_value.clone_from(written_value);
            }
            if new_value.is_none() && old_value.is_none() {
                continue;
            }

            check_key_size("field", field)?;
            check_value_size(new_value.as_ref().map_or(0, Bytes::len))?;
            self.field_count = self.field_count + usize::from(new_value.is_some()) - usize::from(old_value.is_some());
            txn.write_record(self.build_field_key(field).into(), new_value.clone())?;
            written_fields.insert(field, new_value);
        }

        // The metadata record is written even if its value is unchanged, because `WATCH` tracks only that record.
        if !written_fields.is_empty() {
            self.write_metadata(txn)?;
        }
        Ok(old_values)
    }

    /// Returns one page of fields and values. A `cursor` from an earlier hash at the same key restarts the scan.
    pub fn scan_fields(
        &self,
        txn: &mut Transaction<'_>,
        cursor: &Cursor,
        max_records: usize,
    ) -> Result<EntryPage<Bytes>, Abort> {
        self.read_page(txn, cursor, max_records, MAX_PAGE_BYTES)
    }

    /// Returns every field with its value.
    pub fn get_all_entries(&self, txn: &mut Transaction<'_>) -> Result<Vec<(Bytes, Bytes)>, Abort> {
        // The margin makes one page sufficient in almost all cases. The rounding keeps the scan request identical if
        // the field count changes slightly before a retry, so that the retry can use the page read from disk.
        let max_records = (self.field_count + 256).next_power_of_two();

        let mut entries = Vec::new();
        let mut next_cursor = Some(Cursor::default());
        while let Some(cursor) = next_cursor {
            let page = self.read_page(txn, &cursor, max_records, limits::MAX_TRANSACTION_BYTES)?;
            entries.extend(page.entries);
            next_cursor = page.next;
        }
        Ok(entries)
    }

    fn read_page(
        &self,
        txn: &mut Transaction<'_>,
        cursor: &Cursor,
        max_records: usize,
        max_bytes: usize,
    ) -> Result<EntryPage<Bytes>, Abort> {
        if self.field_count == 0 {
            return Ok(EntryPage { entries: Vec::new(), next: None });
        }

        let prefix = &self.field_prefix;
        let start_key = if cursor.0.starts_with(prefix) { cursor.0.to_vec() } else { prefix.clone() };
        let request =
            ScanRequest { start_key, end_key: self.build_end_key(), prefix: Vec::new(), max_records, max_bytes };
        let is_new_hash = txn.created_hash_ids.contains(&self.id);
        let page = txn.read_page(request, is_new_hash)?;

        let entries = page.entries.into_iter().map(|(key, value)| (key.slice(prefix.len()..), value)).collect();
        Ok(EntryPage { entries, next: page.next_key.map(Cursor) })
    }

    /// Writes the metadata record, or deletes it if the hash has no fields.
    fn write_metadata(&self, txn: &mut Transaction<'_>) -> Result<(), Abort> {
        if self.field_count == 0 {
            return txn.delete(self.key);
        }

        let body = Body::Hash { id: self.id, field_count: self.field_count as u64 };
        txn.put_item(self.key, &Item { body, expires_at: self.expires_at })
    }

    fn build_field_key(&self, field: &[u8]) -> Vec<u8> {
        [&self.field_prefix, field].concat()
    }

    /// Returns the smallest storage key that is greater than every key that starts with `field_prefix`.
    fn build_end_key(&self) -> Vec<u8> {
        let prefix = &self.field_prefix;
        let index = prefix.iter().rposition(|byte| *byte < u8::MAX).expect("the first byte of a slot is below 0xff");
        let mut end_key = prefix[..=index].to_vec();
        end_key[index] += 1;
        end_key
    }
}
