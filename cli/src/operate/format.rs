//! Formats the admin API's documents as text for a terminal. Tabs separate columns.

use std::io::{self, Write};
use std::time::Duration;

use bytesize::ByteSize;
use drystone_protocol::admin::{GroupStatus, HostState, Move, Problem, Status, VerifyResult};
use drystone_protocol::{TableKind, TableState};

/// Moves beyond this number are only counted.
const MAX_LISTED_MOVES: usize = 10;

pub fn write_status(status: &Status, writer: &mut dyn Write) -> io::Result<()> {
    writeln!(writer, "{}", status.summary)?;
    for Problem { severity, message, doing, next_step, .. } in &status.problems {
        writeln!(writer, "\n{:<9} {message}\n{:9} {doing}", severity.to_string().to_uppercase(), "")?;
        if let Some(next_step) = next_step {
            writeln!(writer, "{:9} What to do: {next_step}", "")?;
        }
    }

    let backup_age = humantime::format_duration(Duration::from_secs(status.signals.backup_age_seconds));
    let cluster_state = if status.settled { "settled" } else { "not settled" };
    writeln!(writer, "\nCluster {} is {cluster_state}. The backups are at most {backup_age} behind.", status.cluster)?;
    if let Some(GroupStatus { name, desired, in_service, hooks }) = &status.group {
        writeln!(writer, "Group {name} has {in_service} instances in service, of {desired} desired.")?;
        for open_hook in hooks {
            writeln!(writer, "  {} waits in its {} hook.", open_hook.instance, open_hook.hook)?;
        }
    }

    write_hosts(status, writer)?;
    writeln!(writer)?;
    write_tables(status, writer)?;
    write_moves(&status.moves, writer)
}

fn write_hosts(status: &Status, writer: &mut dyn Write) -> io::Result<()> {
    writeln!(writer, "\nHOST\tZONE\tRACK\tSTATE\tMASTERS\tREPLICAS\tREADS/S\tWRITES/S\tLAG\tDATA\tFREE\tADDRESS\tPID")?;
    let loads = status.get_host_loads();
    let mut hosts: Vec<_> = status.hosts.iter().collect();
    // Hosts that are not live are listed first.
    hosts.sort_by_key(|host| (host.state == HostState::Live, &host.zone, &host.rack));

    for host in hosts {
        let (master_count, replica_count) = loads[&host.id];
        let stats = &host.stats;
        let rack = host.rack.as_deref().unwrap_or("-");
        let pid = host.pid.map_or("-".to_owned(), |pid| pid.to_string());
        write!(writer, "{}\t{}\t{rack}\t{}\t{master_count}\t{replica_count}\t", host.id, host.zone, host.state)?;
        write!(writer, "{}\t{}\t{} ms\t", stats.reads_per_second, stats.writes_per_second, stats.lag_millis)?;
        writeln!(writer, "{}\t{}\t{}\t{pid}", ByteSize(stats.data_bytes), ByteSize(stats.free_bytes), host.address)?;
    }
    Ok(())
}

fn write_moves(moves: &[Move], writer: &mut dyn Write) -> io::Result<()> {
    if moves.is_empty() {
        return Ok(());
    }

    writeln!(writer, "\nMOVING\tFROM\tTO\tSTAGE")?;
    for Move { table, partition, to, from, stage, done_bytes, total_bytes } in moves.iter().take(MAX_LISTED_MOVES) {
        let source_host = from.as_ref().map_or("-", |host| &host.0);
        write!(writer, "{table}/{partition}\t{source_host}\t{to}\t{stage}")?;
        if *total_bytes > 0 {
            write!(writer, ", {} of {}", ByteSize(*done_bytes), ByteSize(*total_bytes))?;
        }
        writeln!(writer)?;
    }

    if moves.len() > MAX_LISTED_MOVES {
        writeln!(writer, "and {} more", moves.len() - MAX_LISTED_MOVES)?;
    }
    Ok(())
}

pub fn write_tables(status: &Status, writer: &mut dyn Write) -> io::Result<()> {
    writeln!(writer, "TABLE\tKIND\tDURABILITY\tREPLICAS\tPARTITIONS\tFULLY REPLICATED\tOPTIONS AND SOURCE")?;
    for table in status.tables.iter().chain(&status.versions) {
        let options = table.options.iter().map(|(name, value)| format!("{name}={value}"));
        let options_and_source = options.chain(table.source.clone()).collect::<Vec<_>>().join(" ");
        let replicated_count = table.count_fully_replicated_partitions();
        let state_suffix = match table.state {
            TableState::Serving => "",
            TableState::Loading => " (loading)",
            TableState::Previous => " (previous)",
        };
        let durability = if table.kind == TableKind::Batch { "-".to_owned() } else { table.durability.to_string() };

        write!(writer, "{}{state_suffix}\t{}\t{durability}\t{}\t", table.name, table.kind, table.replicas)?;
        writeln!(writer, "{}\t{replicated_count}\t{options_and_source}", table.partitions.len())?;
    }
    Ok(())
}

pub fn write_verify_results(results: &[VerifyResult], writer: &mut dyn Write) -> io::Result<()> {
    for result in results {
        let Some(problem) = &result.problem else { continue };
        writeln!(writer, "{}/{}: {problem}", result.table, result.partition)?;
        for replica in &result.replicas {
            writeln!(writer, "  {}\t{} keys\t{:.16}", replica.host, replica.keys, replica.hash)?;
        }
    }

    let consistent_results = results.iter().filter(|result| result.problem.is_none());
    let partition_count = consistent_results.clone().count();
    let key_count: u64 =
        consistent_results.filter_map(|result| result.replicas.first()).map(|replica| replica.keys).sum();
    let plural_suffix = if key_count == 1 { "" } else { "s" };
    writeln!(writer, "The replicas of {partition_count} partitions agree, on {key_count} key{plural_suffix}.")
}
