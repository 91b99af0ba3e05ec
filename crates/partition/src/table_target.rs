//! Turns a table's name and a command into a [`Call`] on one partition.

use bytes::Bytes;
use drystone_commands::resp::Arguments;
use drystone_commands::{Command, Commands, Reply};
use drystone_protocol::topology::Topology;
use drystone_protocol::{Cluster, PartitionId, TableKind, slot};

use crate::disk_read::READ_ONLY_ERROR;
use crate::request::{Call, CallHandler};

/// A table, and how a client's requests to it are routed.
#[derive(Clone, Copy)]
pub struct TableTarget {
    pub table_id: u32,
    pub partition_count: u32,
    pub kind: TableKind,
    /// The client has sent `READONLY`.
    pub allows_follower_reads: bool,
    /// As [`Call::should_forward`].
    pub should_forward: bool,
}

impl TableTarget {
    pub fn from_table_name(topology: &Topology, table_name: &str) -> Result<Self, Reply> {
        match topology.cluster.get_table_by_name(table_name) {
            Some(table) => Ok(Self {
                table_id: table.id,
                partition_count: table.partition_count,
                kind: table.kind(),
                allows_follower_reads: false,
                should_forward: true,
            }),
            None if topology.cluster == Cluster::default() => {
                Err(Reply::error("CLUSTERDOWN This host has not received the topology from a controller yet"))
            }
            None => Err(Reply::error(format!("ERR there is no table named {table_name}"))),
        }
    }

    /// Rejects a write to a batch table.
    pub fn check_command(self, command: &Command) -> Result<(), Reply> {
        if command.is_write && self.kind == TableKind::Batch {
            return Err(Reply::error(READ_ONLY_ERROR));
        }
        Ok(())
    }

    pub fn get_partition(self, slot: u16) -> PartitionId {
        PartitionId { table: self.table_id, number: slot::get_partition_number(slot, self.partition_count) }
    }

    pub fn allows_any_replica(self) -> bool {
        self.allows_follower_reads || self.kind == TableKind::Batch
    }

    /// `command_index` is the index of `command` in [`Commands::as_slice`].
    pub fn build_call(self, slot: u16, command: &Command, command_index: usize, arguments: Arguments) -> Call {
        Call {
            partition: self.get_partition(slot),
            slot,
            handler: CallHandler::Command(command_index),
            arguments,
            is_write: command.is_write,
            allows_follower_read: !command.is_write && !command.requires_master && self.allows_any_replica(),
            should_forward: self.should_forward,
        }
    }

    /// Builds a call of a built-in command whose first argument is a slot number.
    pub fn build_slot_call(
        self,
        slot: u16,
        commands: &Commands,
        name: &'static str,
        other_arguments: impl IntoIterator<Item = Bytes>,
    ) -> Call {
        let command_index = commands.find_index(name.as_bytes()).expect("the command is built in");
        let arguments = [Bytes::from(name), slot.to_string().into()].into_iter().chain(other_arguments).collect();
        self.build_call(slot, &commands.as_slice()[command_index], command_index, arguments)
    }
}
