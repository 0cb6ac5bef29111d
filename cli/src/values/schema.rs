//! Holds values against the chart's schema, as far as the names of their keys go.

use serde_json::Value;

const SCHEMA: &str = include_str!("../../../helm/values.schema.json");
/// The chart adds this to the values that it installs.
const DERIVED: &str = "consul.tls.caCert.namespace";

pub fn unknown_keys(values: &Value) -> Vec<String> {
    let root: Value = serde_json::from_str(SCHEMA).unwrap_or_default();
    let (mut unknown, mut open) = (Vec::new(), vec![(String::new(), values, &root)]);
    while let Some((parent, value, schema)) = open.pop() {
        let referred = schema["$ref"].as_str().and_then(|target| root.pointer(target.strip_prefix('#')?));
        let schema = referred.unwrap_or(schema);
        for (key, member) in value.as_object().into_iter().flatten().filter(|(_, member)| !member.is_null()) {
            let path = format!("{parent}{key}");
            match schema["properties"].get(key) {
                Some(inner) => open.push((path + ".", member, inner)),
                None if schema["additionalProperties"] == false && path != DERIVED => unknown.push(path),
                None => {}
            }
        }
    }
    unknown.sort();
    unknown
}
