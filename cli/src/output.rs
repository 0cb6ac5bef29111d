//! What the commands print, and how.

use std::io::{self, Write};

use moorline_model::finding::Finding;
use serde_json::{Value, json};

/// What a command has to say. It is printed whole, so that a closed pipe cannot change the exit code.
#[derive(Default)]
pub struct Report {
    pub text: String,
    pub has_errors: bool,
}

pub fn print(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_bytes())?;
    stdout.flush()
}

/// Colour is used only on a terminal, and not under `NO_COLOR`.
pub fn wants_colour() -> bool {
    anstream::AutoStream::choice(&io::stdout()) != anstream::ColorChoice::Never
}

/// Writes to standard error, which may be closed too.
pub fn note(text: &str) {
    let _ = writeln!(io::stderr(), "{}", printable(text));
}

/// Replaces control characters, so that users' text cannot steer the terminal.
pub fn printable(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() && !matches!(c, '\n' | '\t') { char::REPLACEMENT_CHARACTER } else { c })
        .collect()
}

/// A finding as `-o json` prints it.
pub fn finding_json(finding: &Finding) -> Value {
    json!({"code": finding.code, "severity": finding.code.severity(), "message": finding.message, "fix": finding.fix})
}
