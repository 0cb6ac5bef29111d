//! Programs that a test starts.

use std::{
    io::Write,
    net::TcpListener,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::{
        LazyLock,
        atomic::{AtomicU16, Ordering::Relaxed},
    },
};

use tempfile::NamedTempFile;

use crate::wait::{soon, until};

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("tests/ has a parent")
}

/// One of the three binaries of the image, with none of the lab's `CONSUL_*` variables.
pub fn binary(name: &str) -> Command {
    let directory = std::env::var_os("MOORLINE_BIN").expect("these tests need the lab: run `make test`");
    let mut command = Command::new(PathBuf::from(directory).join(name));
    command.env_remove("CONSUL_HTTP_ADDR");
    command
}

/// The script that starts and stops the lab.
pub fn lab() -> Command {
    Command::new(repository().join("tests/lab/cluster"))
}

/// A port that nothing listens on. It is below those that the kernel hands out, and is never given twice.
pub fn free_port() -> u16 {
    // A random start keeps two suites on one machine apart.
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| fastrand::u16(10_000..17_000).into());
    until("a free port", || {
        let port = NEXT.fetch_add(1, Relaxed);
        TcpListener::bind(("0.0.0.0", port)).ok()?;
        Some(port)
    })
}

/// How a program ended.
#[derive(Debug)]
pub struct Output {
    /// The exit code, or -1 if a signal ended the program.
    pub code: i32,
    /// Standard output, followed by standard error.
    pub printed: String,
}

/// Runs a program to its end, with `input` as its standard input.
pub fn output(command: &mut Command, input: &str) -> Output {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap_or_else(|error| panic!("cannot start a program: {error}"));
    // A program may end without reading its input.
    let _ = child.stdin.take().expect("piped").write_all(input.as_bytes());

    let ended = child.wait_with_output().expect("a child can be waited for");
    let both_streams = [ended.stdout, ended.stderr].concat();
    Output { code: ended.status.code().unwrap_or(-1), printed: String::from_utf8_lossy(&both_streams).into() }
}

/// Runs a program that must succeed, and gives what it printed.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    let Output { code, printed } = output(command, "");
    assert_eq!(code, 0, "{command:?} failed:\n{printed}");
    printed
}

/// A program in the background. Dropping it kills the program, and shows the end of its log if the test has failed.
pub struct Process {
    child: Child,
    log: NamedTempFile,
    name: String,
    /// This is for a restart.
    command: Command,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let log = NamedTempFile::new().expect("a temporary file");
        let stream = || log.as_file().try_clone().expect("a file can be shared");
        let child = command.stdin(Stdio::null()).stdout(stream()).stderr(stream()).spawn().expect("the program starts");
        let copy = with_arguments_and_variables_of(command, Command::new(command.get_program()));
        Self { child, log, name: command.get_program().to_string_lossy().into(), command: copy }
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    /// Kills the program if it still runs, and starts it again with an empty log.
    pub fn restart(&mut self) {
        self.kill();
        *self = Self::start(&mut self.command);
    }

    /// Restarts the program as the last arguments of `wrapper`, which must `exec` it.
    pub(crate) fn restart_through(&mut self, wrapper: &[&str]) {
        let mut wrapped = Command::new(wrapper[0]);
        wrapped.args(&wrapper[1..]).arg(self.command.get_program());
        self.command = with_arguments_and_variables_of(&self.command, wrapped);
        self.restart();
    }

    /// How many connections the program has open to a port.
    pub fn connections_to(&self, port: u16) -> usize {
        let filter = format!("dport = :{port}");
        let sockets = run(Command::new("ss").args(["-Htnp", "state", "established", &filter]));
        sockets.matches(&format!("pid={},", self.id())).count()
    }

    /// The most memory that the program has had, in MiB.
    pub fn peak_memory(&self) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id())).expect("the program runs");
        let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).expect("a peak");
        kibibytes.trim_end_matches("kB").trim().parse::<u64>().expect("a number") / 1024
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.log.path()).expect("the log is readable")).into()
    }

    /// A handle of its own on the log, for reading a long one piece by piece.
    pub fn follow_log(&self) -> std::fs::File {
        self.log.reopen().expect("the log is readable")
    }

    #[track_caller]
    pub fn await_log(&self, text: &str) {
        soon(&format!("{text:?} in the log of {}", self.name), || self.log().contains(text));
    }

    pub fn signal(&self, name: &str) {
        run(Command::new("sh").args(["-c", &format!("kill -{name} {}", self.child.id())]));
    }

    pub fn exit_code(&mut self) -> Option<i32> {
        self.child.try_wait().expect("a child can be waited for").map(|status| status.code().unwrap_or(-1))
    }

    #[track_caller]
    pub fn await_exit(&mut self) -> i32 {
        until("the process ends", || self.exit_code())
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }
}

fn with_arguments_and_variables_of(command: &Command, mut copy: Command) -> Command {
    copy.args(command.get_args());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => copy.env(name, value),
            None => copy.env_remove(name),
        };
    }
    copy
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<&str> = log.lines().collect();
            println!("--- {}\n{}", self.name, lines[lines.len().saturating_sub(8)..].join("\n"));
        }
    }
}

/// A file of those that were frozen at the first release.
pub fn released_file(name: &str) -> std::path::PathBuf {
    repository().join("tests/released/0ab53bc").join(name)
}
