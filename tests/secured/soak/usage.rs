//! Samples what one container's process holds, and tells whether that is level.

use std::fs;

use moorline_tests::*;
use serde_json::Value;

/// Those of the servers in `servers.rs`: for HTTPS and for gRPC.
const CONSULS_PORTS: [u16; 2] = [18501, 8503];
/// This is how `/proc/net/tcp` shows the state of an established connection.
const ESTABLISHED: &str = "01";

struct Measure {
    name: &'static str,
    read: fn(u32) -> usize,
    /// It may grow by a tenth and by this much, as pools and the allocator move from one sample to the next.
    slack: usize,
}

const MEASURES: [Measure; 3] = [
    Measure { name: "KiB of its own", read: own_memory, slack: 256 },
    Measure { name: "descriptors", read: descriptors, slack: 4 },
    Measure { name: "connections to Consul", read: connections_to_consul, slack: 2 },
];

pub struct Observed {
    pod: String,
    /// A restart would end this process, and with it the soak.
    pid: u32,
    /// These are in the order of [`MEASURES`].
    samples: [Vec<usize>; 3],
}

impl Observed {
    pub fn new(pod: &Value, container: &str) -> Self {
        let statuses = ["initContainerStatuses", "containerStatuses"].map(|list| items(&pod["status"][list])).concat();
        let status = statuses.iter().find(|status| status["name"] == container).expect("the container");
        let id = text(&status["containerID"]).trim_start_matches("containerd://");
        Self { pod: text(&pod["metadata"]["name"]).into(), pid: process_in(id), samples: Default::default() }
    }

    pub fn take_sample(&mut self) {
        for (measure, samples) in MEASURES.iter().zip(&mut self.samples) {
            samples.push((measure.read)(self.pid));
        }
    }

    /// Compares the last sixth of the samples with the second, as the first still warms up. It prints each sixth.
    pub fn what_has_grown(&self) -> Vec<String> {
        let mut grown = Vec::new();
        for (measure, samples) in MEASURES.iter().zip(&self.samples) {
            let length = samples.len();
            assert!(length >= 6, "the soak was too short to tell");
            let sixths: Vec<usize> = (0..6).map(|n| median(&samples[n * length / 6..(n + 1) * length / 6])).collect();
            let line = format!("{}, {}: {sixths:?}", self.pod, measure.name);
            println!("{line}");
            if sixths[5] > sixths[1] + sixths[1] / 10 + measure.slack {
                grown.push(line);
            }
        }
        grown
    }
}

fn median(samples: &[usize]) -> usize {
    let mut sorted = samples.to_vec();
    sorted.sort_unstable();
    sorted[sorted.len() / 2]
}

/// A container's id is part of the name of its cgroup.
fn process_in(container_id: &str) -> u32 {
    for process in fs::read_dir("/proc").unwrap().flatten() {
        let cgroups = fs::read_to_string(process.path().join("cgroup")).unwrap_or_default();
        if cgroups.contains(container_id) {
            return process.file_name().to_string_lossy().parse().unwrap();
        }
    }
    panic!("container {container_id} has no process");
}

/// This leaves out the pages of its program, which the kernel loads and drops as it likes.
fn own_memory(pid: u32) -> usize {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).expect("the process still runs");
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    kibibytes.trim_end_matches("kB").trim().parse().unwrap()
}

fn descriptors(pid: u32) -> usize {
    fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}

fn connections_to_consul(pid: u32) -> usize {
    let mut count = 0;
    for socket in fs::read_to_string(format!("/proc/{pid}/net/tcp")).unwrap().lines() {
        let fields: Vec<&str> = socket.split_whitespace().collect();
        let [_, _, remote, state, ..] = fields[..] else { continue };
        if state == ESTABLISHED && CONSULS_PORTS.iter().any(|port| remote.ends_with(&format!(":{port:04X}"))) {
            count += 1;
        }
    }
    assert!(count > 0, "every sidecar and replica has a connection to Consul");
    count
}
