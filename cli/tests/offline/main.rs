//! The command line, on files.

mod calls;
mod check;
mod findings;
mod graph;
mod inject;
mod input;
mod manual;
mod released;
mod resources;

use std::{
    io::Write,
    process::{Command, Stdio},
};

use serde_json::Value;

const WEB_AND_API: &str = include_str!("../../../examples/web-and-api.yaml");
const TWO_SERVICES: &str = include_str!("../../../examples/two-services.yaml");

/// A command's exit code, standard output and standard error.
struct Ran {
    code: i32,
    out: String,
    err: String,
}

fn moorline(arguments: &[&str], input: impl AsRef<[u8]>) -> Ran {
    let mut command = Command::new(env!("CARGO_BIN_EXE_moorline"));
    command.env_clear();
    let mut child = command
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .expect("it starts");
    let _ = child.stdin.take().expect("piped").write_all(input.as_ref());
    let ended = child.wait_with_output().expect("it ends");
    let text = |bytes| String::from_utf8(bytes).expect("UTF-8");
    Ran { code: ended.status.code().expect("no signal"), out: text(ended.stdout), err: text(ended.stderr) }
}

/// Runs a command on `manifests`, with a file that has these chart values.
fn with_values(command: &str, values: &str, manifests: &str) -> Ran {
    let file = tempfile::NamedTempFile::new().expect("a file");
    std::fs::write(&file, values).expect("it is writable");
    moorline(&[command, "--values", file.path().to_str().expect("UTF-8"), "-"], manifests)
}

/// What `moorline check` says of the input, as JSON.
fn report(input: impl AsRef<[u8]>) -> Value {
    let ran = moorline(&["check", "-o", "json", "-"], input);
    serde_json::from_str(&ran.out).unwrap_or_else(|_| panic!("{}", ran.err))
}

/// A Deployment that asks for injection, on one line each for its annotations and its spec.
fn deployment(name: &str, annotations: &str) -> String {
    format!(
        "---\napiVersion: apps/v1\nkind: Deployment\nmetadata: {{name: {name}}}\n\
         spec:\n  template:\n    metadata:\n      labels: {{app: {name}}}\n      \
         annotations: {{consul.hashicorp.com/connect-inject: 'true', {annotations}}}\n    spec: {{containers: \
          [{{name: app, ports: [{{containerPort: 80}}]}}]}}\n"
    )
}

fn service(name: &str, selector: &str) -> String {
    format!("---\napiVersion: v1\nkind: Service\nmetadata: {{name: {name}}}\nspec:\n  selector: {{{selector}}}\n")
}

/// A custom resource of consul-k8s's, whose spec begins on its sixth line.
fn resource(kind: &str, name: &str, spec: &str) -> String {
    format!(
        "---\napiVersion: consul.hashicorp.com/v1alpha1\nkind: {kind}\nmetadata: {{name: {name}}}\nspec:\n  {spec}\n"
    )
}

fn typed<T: serde::de::DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).expect("a valid object")
}
