//! Reports progress on standard error: a progress bar on a terminal, otherwise one line every `LOG_INTERVAL`.

use std::io::IsTerminal;
use std::sync::Arc;
use std::time::Duration;

use indicatif::{HumanCount, ProgressBar, ProgressStyle};
use tokio::task::JoinHandle;

const LOG_INTERVAL: Duration = Duration::from_secs(5);

/// Shows the progress of one operation. Dropping it clears the progress bar.
pub struct ProgressReporter {
    bar: ProgressBar,
    log_task: JoinHandle<()>,
}

impl ProgressReporter {
    pub fn new(label: &str, unit: &'static str, total: Option<u64>) -> Self {
        Self::start_reporting(label, Some(unit), total)
    }

    /// Creates a reporter for an operation that has no countable units.
    pub fn new_indeterminate(label: &str) -> Self {
        Self::start_reporting(label, None, None)
    }

    fn start_reporting(label: &str, unit: Option<&'static str>, total: Option<u64>) -> Self {
        let position_template = if total.is_some() { "{bar:30} {human_pos} of {human_len}" } else { "{human_pos}" };
        let count_template = unit.map(|unit| format!(" {position_template} {unit}")).unwrap_or_default();
        let style = ProgressStyle::with_template(&format!("{{prefix}}{count_template}, {{elapsed}} {{wide_msg}}"));

        let bar = total.map_or_else(ProgressBar::no_length, ProgressBar::new).with_prefix(label.to_owned());
        bar.set_style(style.expect("the progress bar template is valid"));
        bar.enable_steady_tick(Duration::from_millis(200));

        let log_task = tokio::spawn(log_progress(bar.clone(), unit, total));
        Self { bar, log_task }
    }

    pub fn add_progress(&self, count: u64) {
        self.bar.inc(count);
    }

    pub fn set_progress(&self, position: u64, message: String) {
        self.bar.set_position(position);
        self.bar.set_message(message);
    }

    /// Returns a callback that adds its argument to this reporter's position.
    pub fn create_callback(&self) -> drystone_bulk::ProgressCallback {
        let bar = self.bar.clone();
        Arc::new(move |count| bar.inc(count))
    }
}

impl Drop for ProgressReporter {
    fn drop(&mut self) {
        self.log_task.abort();
        self.bar.finish_and_clear();
    }
}

/// Prints the state of `bar` every `LOG_INTERVAL`. Returns immediately if standard error is a terminal.
async fn log_progress(bar: ProgressBar, unit: Option<&'static str>, total: Option<u64>) {
    while !std::io::stderr().is_terminal() {
        tokio::time::sleep(LOG_INTERVAL).await;
        let total_text = total.map(|total| format!(" of {}", HumanCount(total))).unwrap_or_default();
        let count_text =
            unit.map(|unit| format!(" {}{total_text} {unit}", HumanCount(bar.position()))).unwrap_or_default();
        eprintln!("{}{count_text}... {}", bar.prefix(), bar.message());
    }
}
