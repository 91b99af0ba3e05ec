//! Tests of whole clusters of real processes on real RocksDB. They share one test binary, so that it is linked once.

mod backups;
mod bad_input;
mod batch;
mod clients;
mod core_scenarios;
mod entry_port;
mod formats;
mod imports;
mod limits;
mod machine_faults;
mod observability;
mod operations;
mod recovery;
mod redis_rs;
mod security;
mod services;
mod upgrade;
