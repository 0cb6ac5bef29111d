//! The discovery stream, as far as both of its ends need it.
//!
//! A sidecar subscribes to a [`key`], and gets an [`answer`] and then its changes. [`wire`] has the messages that carry
//! both, and [`client`] opens a stream. [`query`] reads answers from Consul, for a replica and for a sidecar that has no
//! stream.

pub mod answer;
pub mod client;
pub mod key;
pub mod query;
pub mod wire;
