//! A real API server and real Consul servers, with our binaries as processes. The tests play the kubelet.

mod certificates;
mod command_line;
mod controller;
mod init;
mod mesh;
mod modern_consul;
mod rig;
mod sidecar;
mod stories;
mod sync;
mod webhook;
