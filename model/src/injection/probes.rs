//! Kubelet probes under transparent proxy. The kubelet has no certificate, so each probe moves to a port of its own,
//! where the sidecar carries out that one probe and tells only how it went.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    contract::probe::{Action, HttpGet, KINDS, MAX_CONTAINERS, Probe},
    kubernetes::{Container, Pod, PortRef},
};

/// One probe that moves.
#[derive(Debug)]
pub struct Rewrite {
    /// The JSON pointer to the container.
    pub container: String,
    /// The container's field that becomes `replacement`.
    pub field: &'static str,
    pub replacement: Value,
    /// What the sidecar does when the kubelet calls the replacement.
    pub probe: Probe,
}

/// Finds the probes that move. `raw` is the JSON that `pod` was read from. Envoy can only pass HTTP on, so for it only
/// an `httpGet` probe moves, and keeps all but its port.
pub fn rewrites(pod: &Pod, raw: &Value, has_envoy: bool) -> Vec<Rewrite> {
    let mut rewrites = Vec::new();
    for (index, placed) in (0..MAX_CONTAINERS).zip(pod.placed_containers()) {
        let Some(raw_container) = raw.pointer(&placed.pointer) else { continue };
        for kind in KINDS {
            let Some(mut fields) = raw_container[kind.field].as_object().cloned() else { continue };
            let Some(handler) = Handler::take_from(&mut fields) else { continue };
            let Some(port) = handler.port_of(placed.container) else { continue };
            if has_envoy && !handler.is_http() {
                continue;
            }
            let probe = Probe { listener: kind.first_port + index, port, action: handler.action() };
            fields.insert("httpGet".into(), handler.moved_to(probe.listener, has_envoy));
            let container = placed.pointer.clone();
            rewrites.push(Rewrite { container, field: kind.field, replacement: fields.into(), probe });
        }
    }
    rewrites
}

/// The part of a probe that says what to call.
struct Handler {
    /// `httpGet`, `tcpSocket` or `grpc`.
    kind: &'static str,
    fields: Value,
}

impl Handler {
    /// Removes the handler from a probe's fields. An `exec` probe has none that uses the network.
    fn take_from(probe: &mut serde_json::Map<String, Value>) -> Option<Self> {
        for kind in ["httpGet", "tcpSocket", "grpc"] {
            if let Some(fields) = probe.shift_remove(kind)
                && fields.is_object()
            {
                return Some(Self { kind, fields });
            }
        }
        None
    }

    fn is_http(&self) -> bool {
        self.kind == "httpGet"
    }

    /// The container's port that is called. A probe with a host of its own does not come to the pod at all.
    fn port_of(&self, container: &Container) -> Option<u16> {
        if !text(&self.fields["host"]).is_empty() {
            return None;
        }
        let port = PortRef::deserialize(&self.fields["port"]).ok()?;
        container.own_port(&port)
    }

    fn action(&self) -> Action {
        match self.kind {
            "tcpSocket" => Action::Tcp,
            "grpc" => Action::Grpc { service: text(&self.fields["service"]).into() },
            _ => Action::Http(http_get(&self.fields)),
        }
    }

    /// The `httpGet` with which the kubelet calls the sidecar's `listener` instead.
    fn moved_to(self, listener: u16, has_envoy: bool) -> Value {
        let mut http_get = if self.is_http() { self.fields } else { json!({"path": "/"}) };
        if !has_envoy {
            http_get["scheme"] = "HTTP".into();
        }
        http_get["port"] = listener.into();
        http_get
    }
}

/// Reads the fields of an `httpGet`.
pub(super) fn http_get(fields: &Value) -> HttpGet {
    HttpGet {
        tls: fields["scheme"] == "HTTPS",
        path: requested_path(text(&fields["path"])),
        headers: Vec::deserialize(&fields["httpHeaders"]).unwrap_or_default(),
    }
}

/// The kubelet reads `path` as a URL, and puts its own scheme and host in place of any that it has.
fn requested_path(path: &str) -> String {
    let without_scheme = path.strip_prefix("http:").or(path.strip_prefix("https:")).unwrap_or(path);
    let path = match without_scheme.strip_prefix("//") {
        Some(from_host_on) if !from_host_on.starts_with('/') => {
            from_host_on.trim_start_matches(|character| !matches!(character, '/' | '?' | '#'))
        }
        _ => without_scheme,
    };
    format!("/{}", path.strip_prefix('/').unwrap_or(path))
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_read_as_the_kubelet_reads_it() {
        for (written, requested) in [
            ("", "/"),
            ("healthz?full=1", "/healthz?full=1"),
            ("http://localhost:8080/healthz", "/healthz"),
            ("https://localhost?full=1", "/?full=1"),
            ("//ready", "/"),
            ("///ready", "///ready"),
            ("/a//b?to=http://c", "/a//b?to=http://c"),
        ] {
            assert_eq!(requested_path(written), requested, "{written}");
        }
    }
}
