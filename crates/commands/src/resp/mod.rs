//! The Redis serialization protocol (RESP): request parsing and reply encoding.

mod inline;
mod reply;
mod request;

pub use reply::Reply;
pub use reply::{Protocol, truncate_for_error};
pub use request::{Arguments, ParseOutcome, RequestParser, parse_integer};
