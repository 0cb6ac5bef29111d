//! Consul's own types, in the shape of its API.

pub mod catalog;
pub mod dns_name;
pub mod expose;
pub mod peering;
pub mod servers;
pub mod spiffe;
pub mod upstream;
pub mod version;
