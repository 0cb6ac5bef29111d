//! How near the sidecar is to its memory limit, as the kernel counts it.
//!
//! The kernel counts more than the process's own memory: what it keeps for each socket, and with cgroup v2 also the
//! bytes that wait in the sockets' buffers.

use std::{
    fs,
    path::{Path, PathBuf},
};

/// The names in which the two versions of cgroups differ.
struct Version {
    /// The controllers in the process's line of `/proc/self/cgroup`.
    controllers: &'static str,
    mount: &'static str,
    limit_file: &'static str,
    usage_file: &'static str,
    /// The line of `memory.stat` for the page cache, which the kernel can free by itself.
    page_cache: &'static str,
}

const V1: Version = Version {
    controllers: "memory",
    mount: "/sys/fs/cgroup/memory",
    limit_file: "memory.limit_in_bytes",
    usage_file: "memory.usage_in_bytes",
    page_cache: "cache",
};
const V2: Version = Version {
    controllers: "",
    mount: "/sys/fs/cgroup",
    limit_file: "memory.max",
    usage_file: "memory.current",
    page_cache: "file",
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pressure {
    #[default]
    Low,
    /// Buffers should stop growing.
    High,
    /// Memory must be freed.
    Critical,
    /// Buffers have grown faster than they were freed, and the kernel is about to kill the sidecar.
    Extreme,
}

pub struct Cgroup {
    directory: PathBuf,
    version: &'static Version,
}

impl Cgroup {
    /// Gives `None` where the process cannot see its memory cgroup.
    pub fn own() -> Option<Self> {
        let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
        for version in [&V1, &V2] {
            let Some(path) = path_of(&memberships, version.controllers) else { continue };
            // A container may have its own cgroup at the mount itself, though its path is the node's.
            let mount = Path::new(version.mount);
            for directory in [mount.join(path.trim_start_matches('/')), mount.into()] {
                if directory.join(version.limit_file).exists() {
                    return Some(Self { directory, version });
                }
            }
        }
        None
    }

    /// It is low where there is no limit. The limit is read each time, as a pod can be resized in place.
    pub fn pressure(&self) -> Pressure {
        self.read_pressure().unwrap_or(Pressure::Low)
    }

    pub fn limit(&self) -> Option<u64> {
        self.read(self.version.limit_file)?.trim().parse().ok()
    }

    fn read_pressure(&self) -> Option<Pressure> {
        let limit = self.limit()?;
        let usage: u64 = self.read(self.version.usage_file)?.trim().parse().ok()?;
        // The details cost the kernel far more than these two numbers.
        if usage < limit / 4 {
            return Some(Pressure::Low);
        }

        let stat = self.read("memory.stat")?;
        let socket_buffers = stat_value(&stat, "sock");
        let all_else = usage.saturating_sub(socket_buffers + stat_value(&stat, self.version.page_cache));
        let room = limit.saturating_sub(all_else);

        // Buffers fill fast, and without the sidecar's doing, so a quarter of the limit is kept free for the next moment.
        // A sidecar that is full of connections has less than that, and must still allow for some buffers.
        let allowed_buffers = room.saturating_sub(limit / 4).max(room / 8);
        let halfway_to_the_limit = allowed_buffers.midpoint(room);
        if socket_buffers > halfway_to_the_limit {
            Some(Pressure::Extreme)
        } else if socket_buffers > allowed_buffers || room < limit / 16 {
            Some(Pressure::Critical)
        } else if socket_buffers > allowed_buffers / 8 {
            Some(Pressure::High)
        } else {
            Some(Pressure::Low)
        }
    }

    fn read(&self, file: &str) -> Option<String> {
        fs::read_to_string(self.directory.join(file)).ok()
    }
}

/// Each line of `memberships` is `ID:CONTROLLERS:PATH`.
fn path_of<'a>(memberships: &'a str, controllers: &str) -> Option<&'a str> {
    memberships.lines().find_map(|line| {
        let (_id, rest) = line.split_once(':')?;
        rest.strip_prefix(controllers)?.strip_prefix(':')
    })
}

/// Each line of `stat` is `NAME BYTES`. A line that is missing counts as nothing.
fn stat_value(stat: &str, name: &str) -> u64 {
    let value = stat.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
    value.and_then(|bytes| bytes.parse().ok()).unwrap_or(0)
}

#[cfg(test)]
pub(super) mod tests {
    use tempfile::TempDir;

    use super::*;

    /// The files of a cgroup v2 with a limit of 128 MiB.
    pub struct FakeCgroup(TempDir);

    impl FakeCgroup {
        pub fn new() -> Self {
            let this = Self(TempDir::new().unwrap());
            this.write("memory.max", (128 << 20).to_string());
            this.set_mebibytes(0, 0, 0);
            this
        }

        pub fn cgroup(&self) -> Cgroup {
            Cgroup { directory: self.0.path().into(), version: &V2 }
        }

        pub fn set_mebibytes(&self, process: u64, page_cache: u64, socket_buffers: u64) {
            self.write("memory.current", format!("{}\n", (process + page_cache + socket_buffers) << 20));
            let stat = format!("file_mapped 1\nfile {}\nsock {}\n", page_cache << 20, socket_buffers << 20);
            self.write("memory.stat", stat);
        }

        fn write(&self, file: &str, text: String) {
            fs::write(self.0.path().join(file), text).unwrap();
        }
    }

    #[test]
    fn buffers_may_take_what_the_process_leaves_of_three_quarters_of_the_limit() {
        let fake = FakeCgroup::new();
        for (process, page_cache, socket_buffers, pressure) in [
            (8, 0, 1, Pressure::Low),
            (8, 119, 1, Pressure::Low),
            (60, 0, 1, Pressure::Low),
            (8, 0, 80, Pressure::High),
            (8, 0, 95, Pressure::Critical),
            (8, 0, 105, Pressure::Extreme),
            (100, 0, 3, Pressure::High),
            (100, 0, 4, Pressure::Critical),
            (122, 0, 0, Pressure::Critical),
        ] {
            fake.set_mebibytes(process, page_cache, socket_buffers);
            assert_eq!(fake.cgroup().pressure(), pressure, "{process} {page_cache} {socket_buffers}");
        }
    }

    #[test]
    fn there_is_no_pressure_without_a_limit() {
        let fake = FakeCgroup::new();
        fake.set_mebibytes(8, 0, 4000);
        fake.write("memory.max", "max\n".into());
        assert_eq!(fake.cgroup().pressure(), Pressure::Low);
    }

    #[test]
    fn each_version_has_its_own_line() {
        let memberships = "5:cpu,cpuacct:/a\n4:memory:/kubepods/pod:1\n0::/\n";
        assert_eq!(path_of(memberships, V1.controllers), Some("/kubepods/pod:1"));
        assert_eq!(path_of(memberships, V2.controllers), Some("/"));
    }
}
