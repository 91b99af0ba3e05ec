//! One RocksDB instance per replica under a shared memory budget.

mod engine;
pub mod external;
pub mod initial_store;
mod progress;
mod reader;
mod reclaim;
pub mod sst;
mod store;
#[cfg(test)]
mod tests;

pub use engine::StorageEngine;
pub use reader::StoreReader;
pub use reclaim::RecordScanner;
pub use store::{Store, StoreError};
