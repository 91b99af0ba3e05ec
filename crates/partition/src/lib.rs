//! Executes client requests on the partitions of one event loop. It performs no I/O.
//!
//! [`Executor`] takes requests, replication messages and the results of I/O. It produces responses, log entries,
//! disk reads and batches to forward. The agent drives it with sockets and RocksDB, and the simulation with models of both.
//!
//! A `SET` enters at [`Executor::submit`], and runs in `partition/execute.rs`.

mod context;
mod disk_read;
mod executor;
mod forwarding;
mod internal_clients;
mod partition;
mod request;
mod request_queue;
mod store;
mod table_target;
mod value_cache;
mod watches;
mod write_buffer;

pub use context::{Clock, Outputs, RequestCounters};
pub use disk_read::{DiskRead, DiskReadResult};
pub use executor::{Executor, ExecutorConfig};
pub use internal_clients::InternalClients;
pub use request::{Call, CallHandler, ClientKey, ClientState, MAX_IN_FLIGHT_BYTES, Request, RequestId, Response};
pub use store::{RecordReader, Store, StoreAction, StoreTask};
pub use table_target::TableTarget;
