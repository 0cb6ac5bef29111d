//! Moorline's rules, as pure functions. The webhook, the controller, connect-init, the sidecar and the
//! command line all decide through this crate, so they cannot disagree.
//!
//! The modules are layers, and each uses only those before it: [`text`], [`contract`], [`kubernetes`], [`consul`],
//! [`finding`], [`config`], [`routing`], [`resources`], [`annotations`], [`injection`], [`identity`],
//! [`registration`], [`address_index`] and [`checks`].

pub mod address_index;
pub mod annotations;
pub mod checks;
pub mod config;
pub mod consul;
pub mod contract;
pub mod finding;
pub mod identity;
pub mod injection;
pub mod kubernetes;
pub mod registration;
pub mod resources;
pub mod routing;
pub mod text;
