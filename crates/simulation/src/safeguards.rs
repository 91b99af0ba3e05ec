//! Disables one safety mechanism on every host, to show that the simulation detects the resulting violation.

use std::collections::BTreeMap;

use drystone_protocol::control::{Order, ReplicaCommand, ReplicaReport, SealReport};
use drystone_protocol::{Epoch, PartitionId, Position};
use drystone_replication::Node;

/// A safety mechanism that `SimulationConfig::disabled_safeguard` can disable.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Safeguard {
    /// When disabled, a voter reports its last position as sealed, but continues to accept entries of the old epoch.
    Seal,
    /// When disabled, a sealed voter reports that the old master's lease has already expired.
    LeaseWait,
    /// When disabled, entries count as durable before their fsync.
    Fsync,
}

/// The seals that a host has reported without applying them: the epoch and last position for each partition.
#[derive(Default)]
pub struct FakeSeals(BTreeMap<PartitionId, (Epoch, Position)>);

impl FakeSeals {
    /// Records a fake seal if `order` seals a replica of `node`. Returns true if the replica must not receive `order`.
    pub fn intercept_order(&mut self, order: &Order, node: &Node) -> bool {
        if !matches!(order.command, Some(ReplicaCommand::Seal(_))) {
            return false;
        }
        let Some(replica) = node.get_replica(order.partition) else { return false };
        self.0.insert(order.partition, (order.epoch, replica.get_last_position()));
        true
    }

    /// Rewrites `report` to show any fake seal, and to show no remaining lease if `Safeguard::LeaseWait` is disabled.
    pub fn falsify_report(&self, disabled_safeguard: Option<Safeguard>, report: &mut ReplicaReport) {
        if let Some(&(epoch, last_position)) = self.0.get(&report.identity.partition)
            && epoch > report.promised_epoch
        {
            report.promised_epoch = epoch;
            report.seal = Some(SealReport { last_position, lease_micros: 440_000 });
            report.master = None;
        }
        if disabled_safeguard == Some(Safeguard::LeaseWait)
            && let Some(seal) = &mut report.seal
        {
            seal.lease_micros = 0;
        }
    }
}
