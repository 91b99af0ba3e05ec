//! Clients for a Drystone cluster: [`AdminClient`] for the controller's admin API, and [`Router`] for Redis commands.

mod admin;
mod connection;
mod response;
mod router;

pub use admin::{AdminClient, AdminError, Credentials};
pub use connection::{Connection, Login};
pub use drystone_security::Trust;
pub use response::Response;
pub use router::{Node, Router, RouterError, fetch_slot_map};
