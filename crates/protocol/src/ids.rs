use std::fmt;

use bytes::{Buf, BufMut};
use prost::encoding::{self, DecodeContext, WireType};
use prost::{DecodeError, Message};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

/// An entry's place in a partition's log. The first entry is 1.
pub type Index = u64;

/// A partition's epoch. Each has at most one master.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Message, Serialize, Deserialize, JsonSchema)]
pub struct Epoch(#[prost(uint64, tag = 1)] pub u64);

/// Chosen at random by the agent that creates a replica, so a wiped disk can never pass for the old one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Message, Serialize, Deserialize)]
pub struct ReplicaId(#[prost(fixed64, tag = 1)] pub u64);

/// Chosen at random when a controller finds its store empty.
#[derive(Clone, Copy, PartialEq, Eq, Message, Serialize, Deserialize, JsonSchema)]
pub struct ClusterId(#[prost(fixed64, tag = 1)] pub u64);

/// The instance id, where there is an Auto Scaling group.
/// The text is held inline, as a controller compares and copies ids by the million.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub struct HostId(#[schemars(with = "String")] pub SmolStr);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Message, Serialize, Deserialize)]
pub struct PartitionId {
    #[prost(uint32, tag = 1)]
    pub table: u32,
    #[prost(uint32, tag = 2)]
    pub number: u32,
}

/// Names one entry. Of two logs, the one whose last position is greater is the more complete.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Message, Serialize, Deserialize, JsonSchema)]
pub struct Position {
    #[prost(message, required, tag = 1)]
    pub epoch: Epoch,
    #[prost(uint64, tag = 2)]
    pub index: Index,
}

/// What a replica is. Only a forced recovery changes its lineage.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct Identity {
    #[prost(message, required, tag = 1)]
    pub partition: PartitionId,
    #[prost(message, required, tag = 2)]
    pub replica: ReplicaId,
    /// Data of one lineage never mixes with another's.
    #[prost(uint32, tag = 3)]
    pub lineage: u32,
}

impl Epoch {
    #[must_use]
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

impl Position {
    /// Where the log of a table that starts with data begins. An empty replica is behind it, so it must restore a backup.
    pub const SEEDED: Self = Self { epoch: Epoch(0), index: 1 };
}

impl HostId {
    pub const RULE: &str = "use 1 to 64 letters, digits, dots, dashes or underscores";

    pub fn check(&self) -> Result<(), String> {
        if self.is_valid() { Ok(()) } else { Err(format!("{:?} is not a host id: {}", self.0, Self::RULE)) }
    }

    /// An id becomes part of record keys and of Redis's topology replies.
    pub fn is_valid(&self) -> bool {
        (1..=64).contains(&self.0.len())
            && self.0.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
    }
}

impl From<&str> for HostId {
    fn from(id: &str) -> Self {
        Self(id.into())
    }
}

impl From<String> for HostId {
    fn from(id: String) -> Self {
        Self(id.into())
    }
}

/// As a message whose field 1 is a string.
impl Message for HostId {
    fn encode_raw(&self, out: &mut impl BufMut) {
        encoding::encode_key(1, WireType::LengthDelimited, out);
        encoding::encode_varint(self.0.len() as u64, out);
        out.put_slice(self.0.as_bytes());
    }

    fn merge_field(
        &mut self,
        tag: u32,
        wire: WireType,
        input: &mut impl Buf,
        cx: DecodeContext,
    ) -> Result<(), DecodeError> {
        if tag != 1 {
            return encoding::skip_field(wire, tag, input, cx);
        }
        let mut text = String::new();
        encoding::string::merge(wire, &mut text, input, cx).map(|()| *self = text.into())
    }

    fn encoded_len(&self) -> usize {
        encoding::key_len(1) + encoding::encoded_len_varint(self.0.len() as u64) + self.0.len()
    }

    fn clear(&mut self) {
        *self = Self::default();
    }
}

impl fmt::Display for Epoch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for ReplicaId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl fmt::Display for ClusterId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl fmt::Display for HostId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for PartitionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.table, self.number)
    }
}
