//! One host: drives replication and storage, and serves the Redis protocol. It is also a library to build on.
//!
//! - [`Host`] starts an agent in your process, and gives you an [`Agent`] to read and write with.
//! - A [`Command`] is a synchronous function over one partition's [`Transaction`], as the built-in commands are.
//!   Its writes are replicated, fail over and are backed up like any others.
//!
//! Each module uses only those in the rows below it:
//!
//! | Modules | Job |
//! | --- | --- |
//! | `host` | Builds the others and starts their threads |
//! | `event_loop`, `controller_client`, `http` | Poll sockets and drive the `drystone_partition` executor; talk to the controller; serve metrics |
//! | `network` | Client connections, links to other hosts and heartbeats |
//! | `session` | Per-connection state and request planning |
//! | `agent`, `workers`, `backup` | The library handle; everything that waits for the disk or the bucket |
//! | `mailbox`, `cluster_view` | Messages to the event loops; the latest topology |
//! | `stores` | The data directory and the open RocksDB instances |
//! | `failure`, `health`, `metrics`, `report` | State that other modules write and the controller or Prometheus reads |

mod agent;
mod backup;
mod cluster_view;
mod controller_client;
mod event_loop;
mod failure;
mod health;
mod host;
mod http;
#[cfg(test)]
mod layering_tests;
mod mailbox;
mod metrics;
mod network;
mod report;
mod session;
mod stores;
mod workers;

pub use agent::{Agent, Error};
pub use bytes::Bytes;
pub use drystone_commands::{
    Abort, Command, Commands, Cursor, EntryPage, Keys, Reply, Transaction, parse_integer as integer,
};
pub use drystone_encoding::record::Value;
pub use host::{Host, Settings};
