//! The stored formats of keys, values and log entries. It does not depend on RocksDB.

pub mod effects;
pub mod key;
pub mod record;
mod scan;

pub use scan::{ScanPage, ScanRequest};
