//! consul-k8s's custom resources, and the config entries in Consul that they stand for.
//!
//! A [`Resource`] is read along its kind's [`shape`] into the entry that it wants. [`sync`] then compares that with the
//! [`entry`] that Consul has, and says what to do.

pub mod consul_k8s;
pub mod definition;
pub mod entry;
mod fault;
mod kind;
pub mod old_intentions;
pub mod owned;
pub mod refusal;
pub mod resolver_cycle;
mod resource;
mod shape;
mod specs;
pub mod status;
pub mod sync;
mod validate;

pub use kind::{API_VERSION, EntryKey, GROUP, Kind};
pub use resource::{FINALIZER, MIGRATE, Resource};
pub(crate) use validate::Part;
