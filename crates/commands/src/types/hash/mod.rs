//! The hash type: its storage layout and its commands.

mod commands;
mod storage;

pub(crate) use self::commands::build_commands;
pub(crate) use self::storage::Hash;
