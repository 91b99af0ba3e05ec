//! The agent's sockets: client connections, links to other hosts, and heartbeats.

mod buffered_socket;
mod client_connection;
mod client_listener;
mod dialer;
mod forwarding_links;
mod heartbeat;
mod link;
mod replication_links;
mod split_request;

pub use buffered_socket::{READ_BUFFER_BYTES, SocketRegistry};
pub use client_connection::ClientConnection;
pub use client_listener::ClientListener;
pub use dialer::{LoopDialer, PeerDialer};
pub use forwarding_links::{ForwardingEvent, InboundForwardingLinks, OutboundForwardingLinks};
pub use heartbeat::HeartbeatService;
pub use replication_links::ReplicationLinks;
pub use split_request::SplitRequest;
