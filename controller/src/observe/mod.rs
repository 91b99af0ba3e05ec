//! Collects what the store, the agents and the Auto Scaling group report into a [`ClusterView`].

mod agents;
mod halt;
mod host_states;
pub(crate) mod scale_in;
mod view;

pub(crate) use self::agents::ObservedState;
pub(crate) use self::host_states::{
    HostAssessment, HostStates, LifecycleState, PlacementEligibility, PlanningInputs, count_by_zone,
};
pub(crate) use self::view::ClusterView;
