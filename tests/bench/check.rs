//! `moorline check` on workloads with a Service each, beside jq only reading and printing them as JSON.

use std::{
    process::{Command, Stdio},
    time::Instant,
};

use moorline_tests::*;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::report::{Target, record};

const ROUNDS: usize = 5;

/// All share a namespace and a label, which is the worst case for matching selectors.
fn workload(index: usize) -> [Value; 2] {
    let name = format!("app-{index}");
    let labels = json!({"all": "same", "app": name});
    let service = json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name},
        "spec": {"selector": labels, "ports": [{"port": 80}]}});
    let template = json!({"metadata": {"labels": labels, "annotations": {key("connect-inject"): "true"}},
        "spec": {"containers": [{"name": "app", "image": "app", "ports": [{"containerPort": 80}]}]}});
    let deployment = json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": {"template": template}});
    [service, deployment]
}

fn seconds(command: &mut Command) -> f64 {
    let started = Instant::now();
    assert!(command.stdout(Stdio::null()).status().unwrap().success());
    started.elapsed().as_secs_f64()
}

pub fn measure() {
    let directory = TempDir::new().unwrap();
    let (yaml_file, json_file) = (directory.path().join("all.yaml"), directory.path().join("all.json"));
    for (count, label, target) in [(10_000, "10,000", Target::None), (100_000, "100,000", Target::AtMost(3.0))] {
        let (mut yaml, mut json) = (String::new(), String::new());
        for object in (0..count).flat_map(workload) {
            yaml += &format!("---\n{}", serde_saphyr::to_string(&object).unwrap());
            json += &format!("{object}\n");
        }
        std::fs::write(&yaml_file, yaml).unwrap();
        std::fs::write(&json_file, json).unwrap();

        let mut ours = Vec::new();
        let mut of_jq = Vec::new();
        for _ in 0..ROUNDS {
            ours.push(seconds(binary("moorline").arg("check").arg(&yaml_file)));
            of_jq.push(seconds(Command::new("jq").args(["-c", "."]).arg(&json_file)));
        }
        record(&format!("`moorline check` on {label} workloads and Services, s"), &ours, "jq", &of_jq, target);
    }
}
