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

pub fn lab() -> Command {
    Command::new(repository().join("tests/lab/cluster"))
}

/// Below the ports that the kernel hands out, and never the same twice.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| fastrand::u16(10_000..17_000).into());
    until("a free port", || {
        Some(NEXT.fetch_add(1, Relaxed)).filter(|&port| TcpListener::bind(("0.0.0.0", port)).is_ok())
    })
}

/// The exit code, and standard output followed by standard error.
pub fn output(command: &mut Command, input: &str) -> (i32, String) {
    let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = piped.spawn().unwrap_or_else(|error| panic!("cannot start a program: {error}"));
    let _ = child.stdin.take().expect("piped").write_all(input.as_bytes());
    let ended = child.wait_with_output().expect("a child can be waited for");
    (ended.status.code().unwrap_or(-1), String::from_utf8_lossy(&[ended.stdout, ended.stderr].concat()).into())
}

#[track_caller]
pub fn run(command: &mut Command) -> String {
    let (code, printed) = output(command, "");
    assert_eq!(code, 0, "{command:?} failed:\n{printed}");
    printed
}

/// Killed on drop, which shows the end of its log if the test has failed.
pub struct Process {
    child: Child,
    log: NamedTempFile,
    name: String,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let log = NamedTempFile::new().expect("a temporary file");
        let stream = || log.as_file().try_clone().expect("a file can be shared");
        let child = command.stdin(Stdio::null()).stdout(stream()).stderr(stream()).spawn().expect("the program starts");
        Self { child, log, name: command.get_program().to_string_lossy().into() }
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.log.path()).expect("the log is readable")).into()
    }

    /// For reading a long log piece by piece.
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

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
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
