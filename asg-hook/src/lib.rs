//! Implements the controller's [`Fleet`](drystone_controller::fleet::Fleet) on EC2 Auto Scaling.
//!
//! Polling is the source of truth for a group's state. Events from the [`webhook`] or the [`queue`] only trigger an
//! earlier poll. [`InstanceMetadata`] reads an instance's own identity and Spot interruption notice.

mod aws;
mod ec2;
mod events;
mod group;
mod metadata;
pub mod queue;
mod sns;
pub mod webhook;

pub use aws::{Endpoint, load_config};
pub use aws_config::SdkConfig;
pub use group::AutoScalingGroup;
pub use metadata::{InstanceIdentity, InstanceMetadata};
pub use sns::Topic;
