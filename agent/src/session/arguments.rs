//! Keyword matching, and the error replies that quote a request's arguments.

use bytes::Bytes;
use drystone_commands::Reply;
use drystone_commands::resp::truncate_for_error;

/// The error for an unknown command quotes about this many bytes of the arguments, as Redis does.
const MAX_QUOTED_ARGUMENTS_BYTES: usize = 128;

/// Converts a subcommand or option name to uppercase, for case-insensitive matching.
pub(super) fn to_keyword(argument: &[u8]) -> String {
    truncate_for_error(argument).to_ascii_uppercase()
}

pub(super) fn build_unknown_command_error(arguments: &[Bytes]) -> Reply {
    let mut quoted_arguments = String::new();
    for argument in &arguments[1..] {
        let remaining_bytes = MAX_QUOTED_ARGUMENTS_BYTES.saturating_sub(quoted_arguments.len());
        if remaining_bytes == 0 {
            break;
        }
        // Redis prints each argument as a C string, which ends at the first NUL byte.
        let length = argument.iter().take(remaining_bytes).take_while(|byte| **byte != 0).count();
        quoted_arguments += &format!("'{}' ", truncate_for_error(&argument[..length]));
    }

    let name = truncate_for_error(&arguments[0]);
    Reply::error(format!("ERR unknown command '{name}', with args beginning with: {quoted_arguments}"))
}

pub(super) fn build_unknown_subcommand_error(subcommand: &[u8]) -> Reply {
    let subcommand = truncate_for_error(subcommand);
    Reply::error(format!("ERR unknown subcommand or wrong number of arguments for '{subcommand}'"))
}
