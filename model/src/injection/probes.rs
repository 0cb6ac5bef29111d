//! Kubelet probes under transparent proxy. The kubelet has no certificate, so each probe moves to a port of its own,
//! where the sidecar carries out that one probe and tells only how it went.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    contract::probe::{Action, KINDS, MAX_CONTAINERS, Probe},
    kubernetes::{Pod, PortRef},
};

#[derive(Debug)]
pub struct Rewrite {
    /// The pointer to the container, and the field in it that becomes `replacement`.
    pub container: String,
    pub field: &'static str,
    pub replacement: Value,
    pub probe: Probe,
}

/// `raw` is the JSON that `pod` was read from. With `http_only`, for a proxy that can only pass HTTP on, a probe keeps
/// all but its port.
pub fn rewrites(pod: &Pod, raw: &Value, http_only: bool) -> Vec<Rewrite> {
    let lists = [("containers", &pod.spec.containers), ("initContainers", &pod.spec.init_containers)];
    let containers = lists.into_iter().flat_map(|(list, containers)| {
        containers.iter().enumerate().map(move |(index, container)| (format!("/spec/{list}/{index}"), container))
    });
    let mut rewrites = Vec::new();
    for (index, (pointer, container)) in (0..MAX_CONTAINERS).zip(containers) {
        let resolve = |port: &Value| match PortRef::deserialize(port).ok()? {
            PortRef::Number(number) => Some(number),
            PortRef::Name(name) => container.ports.iter().find(|own| own.name == name).map(|own| own.container_port),
        };
        for (field, first) in KINDS {
            let Some(Value::Object(original)) = raw.pointer(&pointer).and_then(|raw| raw.get(field)) else { continue };
            let (mut replacement, listener) = (original.clone(), first + index);
            let handler = ["httpGet", "tcpSocket", "grpc"].into_iter().find_map(|kind| {
                replacement.shift_remove(kind).filter(Value::is_object).map(|handler| (kind, handler))
            });
            // A probe with a host of its own does not come to the pod.
            let Some((kind, mut handler)) = handler.filter(|(_, handler)| text(&handler["host"]).is_empty()) else {
                continue;
            };
            let Some(port) = resolve(&handler["port"]).filter(|_| kind == "httpGet" || !http_only) else { continue };
            let action = action(kind, &handler);
            if kind != "httpGet" {
                handler = json!({"path": "/"});
            }
            if !http_only {
                handler["scheme"] = "HTTP".into();
            }
            handler["port"] = listener.into();
            replacement.insert("httpGet".into(), handler);
            let (container, replacement) = (pointer.clone(), replacement.into());
            rewrites.push(Rewrite { container, field, replacement, probe: Probe { listener, port, action } });
        }
    }
    rewrites
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn action(kind: &str, handler: &Value) -> Action {
    match kind {
        "tcpSocket" => Action::Tcp,
        "grpc" => Action::Grpc { service: text(&handler["service"]).into() },
        _ => {
            let path = text(&handler["path"]);
            Action::Http {
                tls: handler["scheme"] == "HTTPS",
                path: format!("/{}", path.strip_prefix('/').unwrap_or(path)),
                headers: Vec::deserialize(&handler["httpHeaders"]).unwrap_or_default(),
            }
        }
    }
}
