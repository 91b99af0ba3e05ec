//! The threads and tasks that wait for the local disk. They report to the event loops by message.

pub mod applier;
pub mod compactor;
pub mod digest;
pub mod flusher;
pub mod log_writer;
pub mod periodic_tasks;
pub mod store_tasks;
