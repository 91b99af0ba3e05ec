//! Client sessions: per-connection state, request planning, and the commands that are not data commands.

mod arguments;
mod cluster;
mod command_table;
mod connection;
mod introspection;
mod keyspace;
mod plan;
mod request_plan;
mod state;
mod transactions;

pub(crate) use self::plan::plan_request;
pub(crate) use self::request_plan::RequestPlan;
pub(crate) use self::state::{Session, SessionContext, SessionServices};
