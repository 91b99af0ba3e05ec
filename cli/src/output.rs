//! Writes to standard output: human-readable text or, with `--json`, one JSON document.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use serde::Serialize;
use serde_json::json;
use tabwriter::TabWriter;

/// Whether `--json` was passed. This is global because standard output is global to the process.
static JSON_MODE: AtomicBool = AtomicBool::new(false);

pub fn set_json_mode(is_enabled: bool) {
    JSON_MODE.store(is_enabled, Relaxed);
}

pub fn is_json_mode() -> bool {
    JSON_MODE.load(Relaxed)
}

/// Prints a command's result: `value` in JSON mode, otherwise the output of `write_text`, with tabs aligned as columns.
pub fn print_result_with<T: Serialize>(
    value: &T,
    write_text: impl FnOnce(&T, &mut dyn Write) -> io::Result<()>,
) -> Result<()> {
    if is_json_mode() {
        return print_raw(serde_json::to_string_pretty(value)?);
    }

    let mut writer = TabWriter::new(io::stdout().lock());
    write_text(value, &mut writer)?;
    writer.flush()?;
    Ok(())
}

/// Prints a command's result: `value` in JSON mode, otherwise `text`.
pub fn print_result(value: &impl Serialize, text: impl Display) -> Result<()> {
    print_result_with(value, |_, writer| writeln!(writer, "{text}"))
}

/// Prints a result that has no structured data. In JSON mode it is `{"message": text}`.
pub fn print_message(text: impl Display) -> Result<()> {
    print_result(&json!({"message": text.to_string()}), text)
}

/// Prints a line that precedes the result.
///
/// In JSON mode it goes to standard error, so that standard output stays one document. Write errors are ignored, so
/// that a closed pipe does not interrupt the command.
pub fn print_note(text: impl Display) {
    if is_json_mode() {
        writeln!(io::stderr(), "{text}").ok();
    } else {
        writeln!(io::stdout(), "{text}").ok();
    }
}

/// Prints `text` unchanged, with or without `--json`.
pub fn print_raw(text: impl Display) -> Result<()> {
    Ok(writeln!(io::stdout(), "{text}")?)
}
