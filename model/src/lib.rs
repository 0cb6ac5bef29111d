//! Moorline's rules, as pure functions. The webhook, the controller, connect-init, the sidecar and the
//! command line all decide through this crate, so they cannot disagree.
//!
//! A pod goes [`decision`] → [`settings`] → [`identity`] → [`mesh`] → [`startup`].

pub mod acl;
pub mod advice;
pub mod assess;
pub mod book;
pub mod catalog;
pub mod chain;
pub mod cluster_ip;
pub mod cni_plugin;
pub mod config;
pub mod dataplane;
pub mod decision;
pub mod depends;
pub mod extras;
pub mod finding;
pub mod graph;
pub mod handoff;
pub mod identity;
pub mod intentions;
pub mod k8s;
pub mod keys;
pub mod lint;
pub mod mesh;
pub mod mismatch;
pub mod name;
pub mod plain;
pub mod preflight;
pub mod probe;
pub mod reach;
pub mod redirect;
pub mod selector;
pub mod servers;
pub mod settings;
pub mod spiffe;
pub mod standing;
pub mod startup;
pub mod sync;
pub mod upstream;
pub mod value;
pub mod version;
pub mod workload;
