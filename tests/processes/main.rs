//! A real API server and real Consul servers, with our binaries as processes. The tests play the kubelet.

mod certificates;
mod chart;
mod command_line;
mod controller;
mod dataplane;
mod entries;
mod envoy;
mod init;
mod layer_seven;
mod listing;
mod migration;
mod mismatch;
mod modern_consul;
mod other_lab;
mod peers;
mod resources;
mod sidecar;
mod stories;
mod sync;
mod traffic_rules;
mod webhook;
