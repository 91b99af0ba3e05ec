//! Prompts for confirmation before an irreversible operation.

use std::io::{self, IsTerminal};

use anyhow::{Result, ensure};

#[derive(clap::Args)]
pub struct ConfirmationArgs {
    /// Do not prompt for confirmation
    #[arg(long)]
    yes: bool,
}

impl ConfirmationArgs {
    /// Prints `prompt` and returns an error unless the user enters `y` or `yes`. `--yes` skips the prompt.
    ///
    /// The response can be piped in. End of input counts as a refusal.
    pub fn require_confirmation(&self, prompt: &str) -> Result<()> {
        if self.yes {
            return Ok(());
        }

        eprint!("{prompt} [y/N] ");
        let response = io::stdin().lines().next().transpose()?.unwrap_or_default();
        if !io::stdin().is_terminal() {
            eprintln!();
        }

        let is_confirmed = matches!(&*response.trim().to_lowercase(), "y" | "yes");
        ensure!(is_confirmed, "not confirmed, so nothing was changed: enter y, or pass --yes");
        Ok(())
    }
}
