//! The built-in data commands, and the API that both they and user-defined commands are written against.
//!
//! A command is a synchronous function over a [`Transaction`], which reads through a [`Snapshot`]. It performs no I/O.
//! `types/` has one module for each data type.

mod arguments;
mod bulk;
mod cursor_cache;
mod error;
mod glob;
pub mod limits;
pub mod multi;
mod registry;
pub mod resp;
pub mod scan;
mod snapshot;
#[cfg(test)]
mod tests;
mod transaction;
mod types;

pub use self::arguments::check_arity;
pub use self::arguments::parse_integer;
pub use self::error::Abort;
pub use self::error::{CROSS_SLOT_ERROR, CacheMiss, build_too_large_error, build_wrong_arity_error};
pub use self::registry::{Command, Commands, Keys};
pub use self::registry::{CommandHandler, MergeStrategy};
pub use self::resp::Reply;
pub use self::snapshot::{ReadResult, Snapshot, WriteSet, merge_writes_into_page};
pub use self::transaction::TransactionBuffers;
pub use self::transaction::{Cursor, EntryPage, Transaction};
