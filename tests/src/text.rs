//! Reads JSON and the messages that the product prints.

pub mod page;

/// An annotation or label of consul-k8s.
pub fn key(name: &str) -> String {
    format!("consul.hashicorp.com/{name}")
}

/// The items of a JSON list; none for anything else.
pub fn items(value: &serde_json::Value) -> &[serde_json::Value] {
    value.as_array().map(Vec::as_slice).unwrap_or_default()
}

pub fn text(value: &serde_json::Value) -> &str {
    value.as_str().unwrap_or_default()
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is missing from:\n{text}");
    }
}

/// The command that a message offers as its fix.
#[track_caller]
pub fn printed_fix(message: &str) -> &str {
    let is_fix = |line: &&str| line.starts_with("kubectl") && line.contains(" label ");
    message.lines().map(str::trim).find(is_fix).unwrap_or_else(|| panic!("no command in:\n{message}"))
}
