//! A deterministic simulation of the real executor, commands, replicas, host log, leases and controller under seeded faults.
//!
//! Disks, stores, the network and clients are models. [`Simulation`] panics as soon as an invariant is violated, and a
//! seed always produces the same run. [`chaos::run_schedule`] injects random faults; `tests/` has scripted scenarios.

mod admin;
pub mod chaos;
mod checker;
mod clock;
mod controller;
mod disk;
mod environment;
mod faults;
mod host;
mod network;
mod safeguards;
mod simulation;
mod store;
mod workload;

pub use safeguards::Safeguard;
pub use simulation::{Simulation, SimulationConfig};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;
