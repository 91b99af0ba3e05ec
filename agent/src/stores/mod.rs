//! The data directory, and the RocksDB instances that are open in it.

mod data_directory;
mod registry;
mod replica_store;

pub use data_directory::{DataDirectory, Membership, RecoveredData};
pub use registry::StoreRegistry;
pub use replica_store::{ReplicaStore, RocksDbReader};
