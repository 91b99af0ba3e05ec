//! The ways in which a command can fail, and the error replies that several commands share.

use std::borrow::Cow;

use drystone_encoding::ScanRequest;

use crate::{Reply, limits};

pub const CROSS_SLOT_ERROR: &str = "CROSSSLOT Keys in request don't hash to the same slot";

/// Ends a command and discards its writes. A handler must propagate it with `?`, because it can be a cache miss.
#[derive(Debug)]
pub struct Abort(pub(crate) AbortReason);

#[derive(Debug)]
pub(crate) enum AbortReason {
    /// The command fails with this error reply.
    Error(Cow<'static, str>),
    /// The command read or wrote more than `limits::MAX_TRANSACTION_BYTES`.
    TooLarge,
    /// The caller must read the missing data from disk, then execute the command again.
    CacheMiss(Box<CacheMiss>),
}

/// The storage keys and key ranges that could not be read without disk I/O.
#[derive(Debug, Default)]
pub struct CacheMiss {
    pub keys: Vec<Vec<u8>>,
    pub scans: Vec<ScanRequest>,
}

impl Abort {
    /// Fails the command with an error reply. `message` starts with an uppercase error code, such as `ERR`.
    pub fn error(message: impl Into<Cow<'static, str>>) -> Self {
        Self(AbortReason::Error(message.into()))
    }

    /// Returns the error reply for the client, or `Err` for a cache miss, which has no reply.
    pub fn into_reply(self) -> Result<Reply, Box<CacheMiss>> {
        match self.0 {
            AbortReason::Error(message) => Ok(Reply::Error(message)),
            AbortReason::TooLarge => Ok(build_too_large_error()),
            AbortReason::CacheMiss(cache_miss) => Err(cache_miss),
        }
    }

    pub(crate) fn cache_miss(keys: Vec<Vec<u8>>, scans: Vec<ScanRequest>) -> Self {
        Self(AbortReason::CacheMiss(Box::new(CacheMiss { keys, scans })))
    }

    pub(crate) fn syntax_error() -> Self {
        Self::error("ERR syntax error")
    }

    pub(crate) fn wrong_type() -> Self {
        Self::error("WRONGTYPE Operation against a key holding the wrong kind of value")
    }

    pub(crate) fn wrong_arity(command_name: &str) -> Self {
        Self::error(format!("ERR wrong number of arguments for '{command_name}' command"))
    }
}

pub fn build_wrong_arity_error(command_name: &str) -> Reply {
    Abort::wrong_arity(command_name).into_reply().expect("an arity error is not a cache miss")
}

pub fn build_too_large_error() -> Reply {
    Reply::error(format!("ERR command too large: the limit is {} MiB", limits::MAX_TRANSACTION_BYTES >> 20))
}
