//! What a process takes of the machine.

use std::time::Duration;

use moorline_tests::Process;

fn mebibytes(pid: u32, file: &str, field: &str) -> f64 {
    let text = std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
    let kibibytes = text.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    kibibytes.trim_end_matches("kB").trim().parse::<f64>().unwrap() / 1024.0
}

/// In MiB. It includes the pages of the program's own file.
pub fn resident(process: &Process) -> f64 {
    mebibytes(process.id(), "status", "VmRSS:")
}

/// The most that [`resident`] has been.
pub fn peak_resident(process: &Process) -> f64 {
    mebibytes(process.id(), "status", "VmHWM:")
}

/// In MiB, with the process's children. A page that several processes share counts for each in part, so a sum is true.
pub fn proportional(process: &Process) -> f64 {
    let mut pids = vec![process.id()];
    for children in of_each_thread(process, "children") {
        pids.extend(children.split_whitespace().map(|pid| pid.parse::<u32>().unwrap()));
    }
    pids.into_iter().map(|pid| mebibytes(pid, "smaps_rollup", "Pss:")).sum()
}

/// In the process and in the kernel on its behalf.
pub fn processor_time(process: &Process) -> Duration {
    let mut nanoseconds = 0;
    for statistics in of_each_thread(process, "schedstat") {
        nanoseconds += statistics.split(' ').next().unwrap().parse::<u64>().unwrap();
    }
    Duration::from_nanos(nanoseconds)
}

fn of_each_thread(process: &Process, file: &str) -> Vec<String> {
    let threads = std::fs::read_dir(format!("/proc/{}/task", process.id())).unwrap();
    threads.flatten().filter_map(|thread| std::fs::read_to_string(thread.path().join(file)).ok()).collect()
}
