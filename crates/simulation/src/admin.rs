//! The admin API's requests, as the controller's server would make them.

use std::time::Duration;

use drystone_controller::Controller;
use drystone_protocol::admin::{Confirmation, ErrorCode, OperationError, Rebuild};
use drystone_protocol::jobs::{JobId, JobRequest, JobResult, JobState};
use drystone_protocol::operations::{Operation, Recovery};

use crate::Simulation;

const EDIT_TIMEOUT: Duration = Duration::from_secs(1);
const JOB_TIMEOUT: Duration = Duration::from_mins(2);

impl Simulation {
    /// Acts as `drystone rebuild-state --yes`.
    pub fn rebuild_state(&mut self) -> Result<Rebuild, OperationError> {
        self.get_controller_mut()?.rebuild_state(Confirmation { confirmed: true, accept_loss: false })
    }

    /// Runs until `operation` is stored, or the controller is replaced. Returns the message for the operator.
    pub fn apply_operation(&mut self, operation: Operation) -> Result<String, OperationError> {
        let result = self.commit_edit(|controller, unix_millis| controller.apply_operation(operation, unix_millis))?;
        Ok(result.message)
    }

    /// Runs until the job is stored, or the controller is replaced.
    pub fn start_job(&mut self, request: JobRequest) -> Result<JobId, OperationError> {
        self.commit_edit(|controller, unix_millis| controller.start_job(request, unix_millis))
    }

    /// Returns `None` while no controller is running, and if the job does not exist.
    pub fn get_job_state(&self, id: JobId) -> Option<JobState> {
        Some(self.leader.as_ref()?.controller.get_job(id).ok()?.state)
    }

    pub fn wait_for_job(&mut self, id: JobId) -> Result<JobResult, OperationError> {
        self.run_until(JOB_TIMEOUT, "the job to end", |sim| {
            sim.get_job_state(id).is_some_and(|state| !matches!(state, JobState::Running { .. }))
        });
        match self.get_job_state(id) {
            Some(JobState::Succeeded { result }) => Ok(result),
            Some(JobState::Failed { failure }) => Err(failure),
            state => unreachable!("job {id} has ended, but its state is {state:?}"),
        }
    }

    pub fn run_job(&mut self, request: JobRequest) -> Result<JobResult, OperationError> {
        let id = self.start_job(request)?;
        self.wait_for_job(id)
    }

    /// Acts as the first half of `drystone recover`.
    pub fn plan_recovery(&mut self) -> Result<Vec<Recovery>, OperationError> {
        let id = self.get_controller_mut()?.start_recovery_dry_run(Vec::new())?;
        let result = self.wait_for_job(id);
        self.get_controller_mut()?.remove_transient_job(id);
        Ok(result?.recoveries)
    }

    fn commit_edit<T>(
        &mut self,
        edit: impl FnOnce(&mut Controller, u64) -> Result<T, OperationError>,
    ) -> Result<T, OperationError> {
        self.wait_for_pending_edits();
        let unix_millis = self.get_now_millis();
        let output = edit(self.get_controller_mut()?, unix_millis)?;
        self.step_controller();
        self.wait_for_pending_edits();
        Ok(output)
    }

    fn wait_for_pending_edits(&mut self) {
        self.run_until(EDIT_TIMEOUT, "the edit to be stored", |sim| {
            sim.leader.as_ref().is_none_or(|leader| !leader.controller.has_pending_edits())
        });
    }

    fn get_controller_mut(&mut self) -> Result<&mut Controller, OperationError> {
        let leader =
            self.leader.as_mut().ok_or_else(|| ErrorCode::Unavailable.with_message("no controller is running"))?;
        Ok(&mut leader.controller)
    }
}
