//! Size limits of a table.

pub const MAX_KEY_BYTES: usize = 64 << 10;
/// The maximum size of a string value, or of one hash field's value.
pub const MAX_VALUE_BYTES: usize = 16 << 20;
/// The maximum number of replicas per partition.
pub const MAX_REPLICAS: usize = 7;
