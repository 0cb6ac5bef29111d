//! Every name that the first release offered still exists. The `upgrade` suite does the same for metrics and routes.

use moorline_model::{
    contract::keys,
    finding::{Code, Verdict},
};
use serde_json::{Value, json};

use crate::{TWO_SERVICES, moorline, report};

fn released() -> Value {
    serde_json::from_str(include_str!("../../../tests/released/0ab53bc/names.json")).expect("JSON")
}

fn names(list: &Value) -> Vec<&str> {
    let names: Vec<&str> = list.as_array().expect("a list").iter().filter_map(Value::as_str).collect();
    assert!(!names.is_empty());
    names
}

#[test]
fn every_command_has_its_flags() {
    for (command, flags) in released()["flags"].as_object().unwrap() {
        let help = moorline(&[command, "--help"], "");
        assert_eq!(help.code, 0, "{command}: {}", help.err);
        let (_, options) = help.out.split_once("Options:").unwrap();
        let option_lines = options.lines().map(str::trim_start).filter(|line| line.starts_with('-'));
        let offered: Vec<&str> = option_lines.flat_map(|line| line.split([' ', ',']).take(3)).collect();
        for flag in names(flags) {
            assert!(offered.contains(&flag), "moorline {command} has lost {flag}");
        }
    }
}

#[test]
fn every_output_format_is_accepted() {
    for (command, formats) in released()["outputFormats"].as_object().unwrap() {
        for format in names(formats) {
            let ran = moorline(&[command, "-o", format, "-"], crate::WEB_AND_API);
            assert_eq!(ran.code, 0, "moorline {command} -o {format}: {}", ran.err);
        }
    }
}

#[test]
fn the_chart_has_every_value() {
    let root: Value = serde_json::from_str(include_str!("../../../helm/values.schema.json")).unwrap();
    for path in names(&released()["values"]) {
        let mut schema = &root;
        for key in path.split('.') {
            if let Some(target) = schema["$ref"].as_str() {
                schema = root.pointer(target.trim_start_matches('#')).unwrap();
            }
            schema = &schema["properties"][key];
        }
        assert!(schema.is_object(), "the chart has lost {path}");
    }
}

#[test]
fn every_key_is_read_where_it_was() {
    let released = &released()["keys"];
    for key in names(&released["pods"]) {
        assert!(keys::is_read_on_pods(key), "{key}");
    }
    for key in names(&released["services"]) {
        assert!(keys::ON_SERVICES.contains(&key), "{key}");
    }
    for key in names(&released["namespaces"]) {
        assert!(keys::ON_NAMESPACES.contains(&key), "{key}");
    }
}

#[test]
fn every_finding_has_its_code_and_severity() {
    for (name, severity) in released()["findings"].as_object().unwrap() {
        let code = Code::ALL.iter().find(|code| code.as_str() == name);
        assert_eq!(code.map(|code| json!(code.severity())).as_ref(), Some(severity), "{name}");
    }
    for name in names(&released()["verdicts"]) {
        assert!(Verdict::ALL.iter().any(|verdict| verdict.as_str() == name), "{name}");
    }
}

#[test]
fn the_json_output_has_every_field() {
    // The misspelt label gives a finding that belongs to no workload.
    let namespace = "---\n{apiVersion: v1, kind: Namespace, metadata: {name: a, labels: {moorline.dev/identiy: auto}}}";
    let checked = report(format!("{TWO_SERVICES}{namespace}"));
    let drawn = moorline(&["graph", "-o", "json", "-"], include_str!("../../../examples/dependencies.yaml"));
    let drawn: Value = serde_json::from_str(&drawn.out).unwrap();

    for (command, output) in [("check", checked), ("graph", drawn)] {
        for field in names(&released()["json"][command]) {
            assert!(output.pointer(field).is_some(), "moorline {command} -o json has lost {field}");
        }
    }
}
