//! TLS, authentication and key management.
//!
//! A cluster has one secret: a file of [`Keys`]. The certificate authority, the API tokens and the table passwords are
//! all derived from a key, so that file is the only thing to distribute and to rotate.

pub mod browser;
mod certificates;
mod guard;
pub mod http_server;
mod keys;
mod socket;

pub use certificates::Trust;
pub use guard::{AUTH_TIMEOUT, Guard};
pub use keys::{Keys, Role};
pub use socket::{DetachedSocket, Socket, detach_socket};
pub use tokio_rustls::rustls;
