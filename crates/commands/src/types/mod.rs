//! The built-in commands, grouped by the data type on which they operate.

pub(super) mod counter;
mod expiry;
mod float;
pub(super) mod generic;
pub(super) mod hash;
mod lcs;
pub(super) mod string;
