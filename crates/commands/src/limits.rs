//! The limits on one client's requests. docs/commands.md lists them.

pub use drystone_protocol::limits::{MAX_KEY_BYTES, MAX_VALUE_BYTES};

pub const MAX_REQUEST_BYTES: usize = 64 << 20;
pub const MAX_ARGUMENT_COUNT: usize = 1 << 20;
pub const MAX_INLINE_BYTES: usize = 64 << 10;
/// Applies separately to what one command reads and to what it writes. The largest request fits, with its encoding.
pub const MAX_TRANSACTION_BYTES: usize = 96 << 20;
/// These two apply to each request until its client has authenticated.
pub const MAX_UNAUTHENTICATED_ARGUMENT_COUNT: usize = 16;
pub const MAX_UNAUTHENTICATED_REQUEST_BYTES: usize = 16 << 10;
