//! The tasks that use the bucket. A failure of the bucket is reported, and stops nothing else.

mod bucket_client;
mod catalog;
mod load;
mod restore;
mod upload;
mod verify;

pub use bucket_client::BucketClient;
pub use catalog::maintain_catalog;
pub use restore::RestoreWorker;
pub use upload::BackupWorker;
