//! The programs that Moorline is measured beside.

pub mod consul_k8s;
pub mod consul_proxy;
pub mod dataplane;
pub mod envoy;
pub mod haproxy;

/// Whether a proxy is faster with one thread or with one for each core depends on the load, so each peer runs with both.
pub const THREADS: [usize; 2] = [1, 2];

fn with_threads(name: &str, threads: usize) -> String {
    if threads == 1 { format!("{name}, 1 thread") } else { format!("{name}, {threads} threads") }
}
