//! Maps a command's result to an error message and an exit code.

use std::io::{self, ErrorKind};
use std::process::ExitCode;

use anyhow::Result;
use drystone_client::AdminError;
use drystone_protocol::admin::ErrorCode;

use crate::output;

pub const EXIT_CODES_HELP: &str =
    "Exit codes: 0 success, 1 failure, 2 usage error, 3 no controller responded, 4 a check failed.";

/// The command ran to completion, but the condition that it checks is false. The exit code is 4.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct CheckFailed(pub String);

/// Prints the error in `result`, if any, and returns the exit code.
pub fn report_result(result: Result<()>) -> ExitCode {
    let Err(error) = result else { return ExitCode::SUCCESS };

    // A reader such as `head` closes the pipe once it has enough output, which is not a failure.
    if error.downcast_ref::<io::Error>().is_some_and(|io_error| io_error.kind() == ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }

    if output::is_json_mode() {
        let code = error.downcast_ref().map_or(ErrorCode::Other, AdminError::get_code);
        eprintln!("{}", serde_json::json!(code.with_message(format!("{error:#}"))));
    } else {
        eprintln!("error: {error:#}");
    }

    ExitCode::from(match error.downcast_ref() {
        Some(AdminError::NoLeader(_) | AdminError::OutcomeUnknown(_)) => 3,
        Some(AdminError::Unsettled(_)) => 4,
        _ if error.is::<CheckFailed>() => 4,
        _ => 1,
    })
}
