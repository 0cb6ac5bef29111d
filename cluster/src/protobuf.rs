//! Lists pods as protobuf, which costs the API server a fraction of what JSON does. Each page is handed on as JSON with
//! only the fields of the model's `Pod`, so the watcher and the model read it like any other.

use std::collections::BTreeMap;

use bytes::Bytes;
use http::{HeaderValue, Request, Response, header::ACCEPT};
use k8s_openapi::jiff::Timestamp;
use kube::{Client, client::Body};
use prost::Message;
use serde::{Serialize, Serializer};

const MEDIA_TYPE: HeaderValue = HeaderValue::from_static("application/vnd.kubernetes.protobuf");
const MAGIC: &[u8] = b"k8s\0";

/// A client for lists and watches of pods, and nothing else.
pub fn pod_client(client: &Client) -> Client {
    let inner = client.clone();
    Client::new(tower::service_fn(move |request| send(inner.clone(), request)), client.default_namespace())
}

async fn send(client: Client, request: Request<Body>) -> kube::Result<Response<Body>> {
    let is_watch = request.uri().query().is_some_and(|query| query.split('&').any(|pair| pair == "watch=true"));
    if !is_watch {
        let mut compact = Request::new(Body::empty());
        *compact.uri_mut() = request.uri().clone();
        compact.headers_mut().insert(ACCEPT, MEDIA_TYPE);
        let answer = client.send(compact).await?;
        if answer.status().is_success()
            && let Some(json) = to_json(answer.into_body().collect_bytes().await?)
        {
            return Ok(Response::new(json.into()));
        }
    }
    // JSON is also asked for after a refusal, which only it can explain to the watcher, and where a proxy passes no
    // protobuf.
    client.send(request).await
}

fn to_json(body: Bytes) -> Option<Vec<u8>> {
    let Envelope { object } = Envelope::decode(body.slice_ref(body.strip_prefix(MAGIC)?)).ok()?;
    let list = PodList::decode(object).ok()?;
    // A page that is not understood must not pass for an empty one.
    if list.metadata.as_ref()?.resource_version.is_empty() {
        return None;
    }
    serde_json::to_vec(&list).ok()
}

#[derive(Message)]
struct Envelope {
    #[prost(bytes = "bytes", tag = 2)]
    object: Bytes,
}

#[derive(Message)]
struct Time {
    #[prost(int64, tag = 1)]
    seconds: i64,
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&Timestamp::from_second(self.seconds).map_err(serde::ser::Error::custom)?)
    }
}

/// Declares messages that are read from protobuf and written as JSON. Each field has its number from Kubernetes'
/// `generated.proto`, which never changes, and after `as` its name in JSON if that is an odd one.
macro_rules! messages {
    ($($name:ident { $([$($proto:tt)+] $field:ident $(as $json:literal)?: $kind:ty,)* })+) => {$(
        #[derive(Message, Serialize)]
        #[serde(rename_all = "camelCase")]
        struct $name { $(#[prost($($proto)+)] $(#[serde(rename = $json)])? $field: $kind,)* }
    )+};
}

messages! {
    PodList {
        [message, optional, tag = 1] metadata: Option<ListMeta>,
        [message, repeated, tag = 2] items: Vec<Pod>,
    }
    ListMeta {
        [string, tag = 2] resource_version: String,
        [string, tag = 3] next as "continue": String,
    }
    Pod {
        [message, required, tag = 1] metadata: Meta,
        [message, required, tag = 2] spec: Spec,
        [message, required, tag = 3] status: Status,
    }
    Meta {
        [string, tag = 1] name: String,
        [string, tag = 2] generate_name: String,
        [string, tag = 3] namespace: String,
        [string, tag = 5] uid: String,
        [string, tag = 6] resource_version: String,
        [message, optional, tag = 9] deletion_timestamp: Option<Time>,
        [btree_map = "string, string", tag = 11] labels: BTreeMap<String, String>,
        [btree_map = "string, string", tag = 12] annotations: BTreeMap<String, String>,
    }
    Spec {
        [message, repeated, tag = 1] volumes: Vec<Volume>,
        [message, repeated, tag = 2] containers: Vec<Container>,
        [string, tag = 6] dns_policy: String,
        [string, tag = 8] service_account_name: String,
        [string, tag = 9] service_account: String,
        [string, tag = 10] node_name: String,
        [bool, tag = 11] host_network: bool,
        [message, required, tag = 14] security_context: PodSecurity,
        [message, repeated, tag = 20] init_containers: Vec<Container>,
        [message, optional, tag = 26] dns_config: Option<DnsConfig>,
        [message, repeated, tag = 28] readiness_gates: Vec<Gate>,
    }
    Volume {
        [string, tag = 1] name: String,
    }
    Container {
        [string, tag = 1] name: String,
        [message, repeated, tag = 6] ports: Vec<Port>,
        [message, required, tag = 15] security_context: ContainerSecurity,
    }
    Port {
        [string, tag = 1] name: String,
        [int32, tag = 3] container_port: i32,
        [string, tag = 4] protocol: String,
    }
    PodSecurity {
        [int64, optional, tag = 2] run_as_user: Option<i64>,
        [int64, optional, tag = 6] run_as_group: Option<i64>,
    }
    ContainerSecurity {
        [bool, optional, tag = 2] privileged: Option<bool>,
        [int64, optional, tag = 4] run_as_user: Option<i64>,
        [int64, optional, tag = 8] run_as_group: Option<i64>,
    }
    DnsConfig {}
    Gate {
        [string, tag = 1] condition_type: String,
    }
    Status {
        [string, tag = 1] phase: String,
        [message, repeated, tag = 2] conditions: Vec<Condition>,
        [string, tag = 5] host_ip as "hostIP": String,
        [string, tag = 6] pod_ip as "podIP": String,
        [message, repeated, tag = 8] container_statuses: Vec<ContainerStatus>,
        [message, repeated, tag = 12] pod_ips as "podIPs": Vec<Address>,
    }
    Condition {
        [string, tag = 1] kind as "type": String,
        [string, tag = 2] status: String,
        [string, tag = 5] reason: String,
        [string, tag = 6] message: String,
    }
    ContainerStatus {
        [string, tag = 1] name: String,
        [bool, tag = 4] ready: bool,
    }
    Address {
        [string, tag = 1] ip: String,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_no_whole_list_is_not_passed_on() {
        let metadata = Some(ListMeta { resource_version: "7".into(), next: String::new() });
        let object = PodList { metadata, items: vec![Pod::default()] }.encode_to_vec().into();
        let whole = Bytes::from([MAGIC, &Envelope { object }.encode_to_vec()].concat());
        assert!(to_json(whole.clone()).is_some());
        assert!((0..whole.len()).all(|cut| to_json(whole.slice(..cut)).is_none()));
        assert!(to_json(Bytes::from_static(br#"{"items": []}"#)).is_none());
    }
}
