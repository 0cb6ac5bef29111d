//! The loops that a leader runs beside the planner.

pub(crate) mod imports;
pub(crate) mod tokens;
pub(crate) mod virtual_ips;
pub(crate) mod waiting_pods;
