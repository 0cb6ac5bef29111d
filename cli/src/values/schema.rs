//! Holds values against the chart's schema, as far as the names of their keys go.

use serde_json::Value;

const SCHEMA: &str = include_str!("../../../helm/values.schema.json");
/// The chart adds this to the values that it installs.
const DERIVED: &str = "consul.tls.caCert.namespace";

/// The paths of the keys that the schema does not allow, such as `connectInject.defualt`.
pub fn unknown_keys(values: &Value) -> Vec<String> {
    let root: Value = serde_json::from_str(SCHEMA).unwrap_or_default();
    let mut unknown = Vec::new();
    find_unknown_keys(values, &root, "", &root, &mut unknown);
    unknown.sort();
    unknown
}

fn find_unknown_keys(value: &Value, schema: &Value, prefix: &str, root: &Value, unknown: &mut Vec<String>) {
    let Some(members) = value.as_object() else { return };
    let referred = schema["$ref"].as_str().and_then(|target| root.pointer(target.strip_prefix('#')?));
    let schema = referred.unwrap_or(schema);
    for (key, member) in members.iter().filter(|(_, member)| !member.is_null()) {
        let path = format!("{prefix}{key}");
        if let Some(members_schema) = schema["properties"].get(key) {
            find_unknown_keys(member, members_schema, &format!("{path}."), root, unknown);
        } else if schema["additionalProperties"] == false && path != DERIVED {
            unknown.push(path);
        }
    }
}
