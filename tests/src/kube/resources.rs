//! Custom resources, as a user applies and reads them.

use serde_json::{Value, json};

use crate::{
    kube::{Namespace, condition},
    process::{repository, run},
    text::text,
    wait::until,
};

pub fn resource(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": "consul.hashicorp.com/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec})
}

/// A ServiceIntentions that has its destination's name. Each source is a name and an action.
pub fn intentions(destination: &str, sources: &[(&str, &str)]) -> Value {
    let sources: Value = sources.iter().map(|(name, action)| json!({"name": name, "action": action})).collect();
    resource("ServiceIntentions", destination, json!({"destination": {"name": destination}, "sources": sources}))
}

/// One resource of each kind, with every field that Consul 1.16 has.
pub fn with_every_field() -> Vec<Value> {
    let manifests = std::fs::read_to_string(repository().join("tests/recorded/resources.yaml")).expect("the file");
    serde_saphyr::from_multiple(&manifests).expect("manifests")
}

impl Namespace {
    /// `name` is such as `servicedefaults/api`. Gives null for what is not there.
    pub fn resource(&self, name: &str) -> Value {
        let path = format!("/apis/consul.hashicorp.com/v1alpha1/namespaces/{}/{name}", self.name);
        self.cluster.send("GET", &path, &Value::Null).unwrap_or_default()
    }

    /// Waits until the `Synced` condition of the resource's present generation has this reason, and gives its message.
    #[track_caller]
    pub fn await_reason(&self, name: &str, reason: &str) -> String {
        let mut last_shown = Value::Null;
        until(&format!("{name} is {reason}"), || {
            let resource = self.resource(name);
            let synced = condition(&resource, "Synced");
            if synced["reason"] == reason && synced["observedGeneration"] == resource["metadata"]["generation"] {
                return Some(text(&synced["message"]).into());
            }
            if *synced != last_shown {
                println!("{name}: {synced}");
                last_shown = synced.clone();
            }
            None
        })
    }

    /// Runs `kubectl delete` with these words, and waits until the objects are gone.
    #[track_caller]
    pub fn delete(&self, words: &str) {
        run(self.kubectl(&["delete", "--timeout=2m"]).args(words.split(' ')));
    }
}
