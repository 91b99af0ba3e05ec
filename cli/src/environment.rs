//! Assigns an environment variable to every flag.

use clap::{ArgAction, Command};

/// Gives each flag that declares no environment variable a generated one, such as `DRYSTONE_WAIT_TIMEOUT`.
///
/// The name includes the subcommand, so a variable that is set for a server does not affect operator commands on the
/// same machine.
pub fn add_flag_variables(command: Command, prefix: &str) -> Command {
    let build_variable_name = |suffix: &str| format!("{prefix}_{}", suffix.to_uppercase().replace('-', "_"));

    let command = command.mut_args(|arg| {
        let is_builtin = matches!(arg.get_action(), ArgAction::Help | ArgAction::Version);
        match arg.get_long().map(build_variable_name) {
            Some(variable_name) if arg.get_env().is_none() && !is_builtin => arg.env(variable_name),
            _ => arg,
        }
    });

    command.mut_subcommands(|subcommand| {
        let subcommand_prefix = build_variable_name(subcommand.get_name());
        add_flag_variables(subcommand, &subcommand_prefix)
    })
}
