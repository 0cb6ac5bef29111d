//! `httpGet` lifecycle hooks under transparent proxy. The kubelet has no certificate, so each moves to the sidecar, which
//! makes the request for a caller that knows the pod's token.

use serde_json::{Value, json};

use super::probes::http_get;
use crate::{
    contract::{
        hook::{self, Hook},
        redirect::Redirect,
    },
    kubernetes::Pod,
};

/// One hook that moves.
pub struct Rewrite {
    /// The JSON pointer to the hook, whose `httpGet` is replaced.
    pub pointer: String,
    pub hook: Hook,
}

/// `raw` is the JSON that `pod` was read from. A hook on an excluded port reaches the app as it is.
pub fn rewrites(pod: &Pod, raw: &Value, redirect: &Redirect) -> Vec<Rewrite> {
    let mut rewrites = Vec::new();
    for placed in pod.placed_containers() {
        for call in placed.container.hook_calls() {
            let pointer = format!("{}/{}", placed.pointer, call.field);
            if !redirect.excludes_inbound(call.port)
                && let Some(handler) = raw.pointer(&pointer)
            {
                let hook = Hook { port: call.port, request: http_get(&handler["httpGet"]) };
                rewrites.push(Rewrite { pointer, hook });
            }
        }
    }
    rewrites
}

/// The `httpGet` with which the kubelet sets off the hook of that index. The token is in a header, because the kubelet
/// quotes the URL of a failed hook in its log.
pub fn replacement(index: usize, token: &str) -> Value {
    let headers = json!([{"name": hook::TOKEN_HEADER, "value": token}]);
    json!({"path": format!("/{index}"), "port": hook::PORT, "scheme": "HTTP", "httpHeaders": headers})
}
