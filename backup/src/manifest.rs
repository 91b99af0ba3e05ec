//! The manifest format, and the layout of object keys in the bucket.
//!
//! ```text
//! CLUSTER/TABLE/table.json
//!               restoring-TIME        empty marker, rewritten while a restore reads the backup of that time
//!               PARTITION/LINEAGE/manifests/INDEX-TIME-ROUND-HASH.json
//!                                 files/BACKUP-NAME
//!                                 bad/BACKUP-NAME     empty marker: a restore found that file corrupt or missing
//! ```

use anyhow::{Result, ensure};
use drystone_protocol::{ClusterId, PartitionId, Position};
use serde::{Deserialize, Serialize};

use crate::ObjectInfo;

pub(crate) const FORMAT_VERSION: u32 = 1;

pub(crate) const MANIFESTS_DIRECTORY: &str = "manifests";
pub(crate) const FILES_DIRECTORY: &str = "files";
pub(crate) const BAD_MARKERS_DIRECTORY: &str = "bad";

/// The cluster, partition and lineage that a backup belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct BackupScope {
    pub cluster: ClusterId,
    pub partition: PartitionId,
    pub lineage: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    format: u32,
    pub scope: BackupScope,
    #[serde(flatten)]
    pub metadata: BackupMetadata,
    pub files: Vec<BackupFile>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BackupMetadata {
    pub position: Position,
    /// Unix milliseconds. The backup contains no write from after this time.
    #[serde(rename = "taken")]
    pub taken_at: u64,
    /// Shared by all backups of one `backup now` command, or of one period of the schedule.
    pub round: u64,
    /// Whether the backup contains no keys.
    #[serde(rename = "empty")]
    pub is_empty: bool,
}

/// The fields of a manifest that are available from a listing, without reading the object.
#[derive(Clone, Debug)]
pub struct ManifestSummary {
    pub scope: BackupScope,
    pub name: String,
    pub taken_at: u64,
    pub round: u64,
    pub checksum: u64,
    /// The upload time by the bucket's clock, in Unix milliseconds.
    pub(crate) modified_at: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BackupFile {
    /// The file's name in the checkpoint.
    pub name: String,
    /// The object's name under [`FILES_DIRECTORY`].
    pub object: String,
    pub size: u64,
    /// BLAKE3, in hex.
    pub hash: String,
}

/// Parsed before the full manifest, whose other fields may differ in a newer format.
#[derive(Deserialize)]
struct FormatHeader {
    format: u32,
}

impl BackupScope {
    pub(crate) fn build_prefix(&self, directory: &str) -> String {
        let Self { cluster, partition: PartitionId { table, number }, lineage } = self;
        format!("{cluster}/{table}/{number:05}/{lineage}/{directory}")
    }

    pub(crate) fn build_key(&self, directory: &str, name: &str) -> String {
        format!("{}/{name}", self.build_prefix(directory))
    }
}

impl ManifestSummary {
    /// Returns `None` if the object's name does not have the form `INDEX-TIME-ROUND-HASH.json`.
    pub(crate) fn parse(scope: BackupScope, ObjectInfo { name, modified_at, .. }: ObjectInfo) -> Option<Self> {
        let name_fields: Vec<&str> = name.strip_suffix(".json")?.split('-').collect();
        let [_index, taken_at, round, checksum] = name_fields[..] else { return None };
        let taken_at = taken_at.parse().ok()?;
        let round = round.parse().ok()?;
        let checksum = u64::from_str_radix(checksum, 16).ok()?;
        Some(Self { scope, name, taken_at, round, checksum, modified_at })
    }
}

impl Manifest {
    pub(crate) fn new(scope: BackupScope, metadata: BackupMetadata, files: Vec<BackupFile>) -> Self {
        Self { format: FORMAT_VERSION, scope, metadata, files }
    }

    pub fn get_total_bytes(&self) -> u64 {
        self.files.iter().map(|file| file.size).sum()
    }

    /// Returns the object's name and contents. Names sort oldest first, and end in a checksum of the contents.
    pub(crate) fn encode(&self) -> (String, Vec<u8>) {
        let bytes = serde_json::to_vec_pretty(self).expect("serializing a manifest cannot fail");
        let BackupMetadata { position, taken_at, round, .. } = self.metadata;
        let name = format!("{:020}-{taken_at:013}-{round}-{}", position.index, build_checksum_suffix(&bytes));
        (name, bytes)
    }

    /// Returns `None` if `bytes` does not match the checksum in `name`, if the manifest belongs to another scope, or
    /// if it has a file name that could escape its directory.
    pub(crate) fn decode(scope: BackupScope, name: &str, bytes: &[u8]) -> Result<Option<Self>> {
        if !name.ends_with(&build_checksum_suffix(bytes)) {
            return Ok(None);
        }
        let FormatHeader { format } = serde_json::from_slice(bytes)?;
        ensure!(format <= FORMAT_VERSION, "the manifest {name} has format {format}, which a newer release wrote");

        let manifest: Self = serde_json::from_slice(bytes)?;
        let is_safe_name = |name: &str| !name.starts_with('.') && !name.contains('/');
        let has_safe_names = manifest.files.iter().all(|file| is_safe_name(&file.name) && is_safe_name(&file.object));
        Ok((manifest.scope == scope && has_safe_names).then_some(manifest))
    }
}

fn build_checksum_suffix(bytes: &[u8]) -> String {
    format!("{:.16}.json", blake3::hash(bytes).to_hex().as_str())
}

#[cfg(test)]
mod tests {
    use drystone_protocol::Epoch;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_manifest_round_trips_and_corruption_is_detected(
            [cluster, epoch, index, taken_at, round]: [u64; 5],
            files in prop::collection::vec(("[0-9A-Z][-.0-9a-z]{0,9}", any::<u64>()), 0..4),
            corrupt_byte_index: prop::sample::Index,
            xor_mask in 1..=255u8,
        ) {
            let scope = BackupScope { cluster: ClusterId(cluster), partition: PartitionId::default(), lineage: 0 };
            let position = Position { epoch: Epoch(epoch), index };
            let metadata = BackupMetadata { position, taken_at, round, is_empty: false };
            let build_file =
                |(name, size): (String, u64)| BackupFile { object: name.clone(), hash: name.clone(), name, size };
            let manifest = Manifest::new(scope, metadata, files.into_iter().map(build_file).collect());
            let (name, mut bytes) = manifest.encode();

            let object = ObjectInfo { name: name.clone(), size: 0, modified_at: 0 };
            let summary = ManifestSummary::parse(scope, object).unwrap();
            prop_assert_eq!((summary.taken_at, summary.round), (taken_at, round));
            prop_assert_eq!(Manifest::decode(scope, &name, &bytes).unwrap(), Some(manifest));
            prop_assert_eq!(Manifest::decode(BackupScope { lineage: 1, ..scope }, &name, &bytes).unwrap(), None);

            *corrupt_byte_index.get_mut(&mut bytes) ^= xor_mask;
            prop_assert_eq!(Manifest::decode(scope, &name, &bytes).unwrap(), None);
        }
    }
}
