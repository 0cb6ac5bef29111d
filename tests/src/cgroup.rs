//! A memory limit on a process, as the kubelet sets one on a container.

use std::{fs, path::PathBuf};

use crate::process::Process;

/// A memory cgroup of the test's own. Making one needs root.
pub struct MemoryLimit {
    directory: PathBuf,
}

impl MemoryLimit {
    /// Only cgroup v2 counts the buffers of sockets.
    fn is_v2() -> bool {
        PathBuf::from("/sys/fs/cgroup/cgroup.controllers").exists()
    }

    pub fn of_mebibytes(limit: u64) -> Self {
        let (mount, limit_file, swap_file) = if Self::is_v2() {
            fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+memory").expect("this test needs root");
            ("/sys/fs/cgroup", "memory.max", "memory.swap.max")
        } else {
            ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.swappiness")
        };
        let directory = PathBuf::from(mount).join(format!("moorline-test-{}", fastrand::u32(..)));
        fs::create_dir(&directory).expect("this test needs root");
        fs::write(directory.join(limit_file), (limit << 20).to_string()).unwrap();
        // A kernel without swap lacks this file.
        let _ = fs::write(directory.join(swap_file), "0");
        Self { directory }
    }

    /// Starts `process` again, inside the cgroup from its first instruction.
    pub fn restart(&self, process: &mut Process) {
        let members = self.directory.join("cgroup.procs");
        process.restart_through(&["sh", "-c", r#"echo $$ >"$0" && exec "$@""#, members.to_str().unwrap()]);
    }

    /// The most that the kernel has counted, in MiB.
    pub fn peak(&self) -> u64 {
        let file = if Self::is_v2() { "memory.peak" } else { "memory.max_usage_in_bytes" };
        fs::read_to_string(self.directory.join(file)).unwrap().trim().parse::<u64>().unwrap() >> 20
    }
}

impl Drop for MemoryLimit {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.directory);
    }
}
