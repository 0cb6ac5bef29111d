//! Pods as the API server lists them in protobuf.

use kube::api::ListParams;
use moorline_cluster::{api, pod_client};
use moorline_model::kubernetes::Pod;
use moorline_tests::*;
use serde_json::{Value, json};

#[test]
#[ignore = "needs the lab: make test"]
fn a_pod_reads_the_same_from_protobuf_as_from_json() {
    let namespace = Cluster::lab().namespace("listing");
    let container = |name: &str, id: u16| {
        json!([{"name": name, "image": "none", "ports": [{"name": name, "containerPort": id, "protocol": "UDP"}],
            "securityContext": {"runAsUser": id, "runAsGroup": id + 1, "privileged": true}}])
    };
    let full = namespace.create(&json!({"apiVersion": "v1", "kind": "Pod",
        "metadata": {"generateName": "full-", "labels": {"a": "b"}, "annotations": {"moorline.dev/c": "é"}},
        "spec": {"nodeName": "nowhere", "serviceAccountName": "default", "hostNetwork": true, "dnsPolicy": "None",
            "dnsConfig": {"nameservers": ["192.0.2.1"]}, "containers": container("app", 10),
            "initContainers": container("first", 20), "readinessGates": [{"conditionType": "example.com/gate"}],
            "securityContext": {"runAsUser": 0, "runAsGroup": 31}, "volumes": [{"name": "data", "emptyDir": {}}]}}));
    let path = format!("pods/{}", text(&full["metadata"]["name"]));
    let status = json!({"phase": "Running", "hostIP": "192.0.2.2", "podIP": "192.0.2.3",
        "podIPs": [{"ip": "192.0.2.3"}, {"ip": "2001:db8::3"}],
        "conditions": [{"type": "Ready", "status": "True", "reason": "Why", "message": "what"}],
        "containerStatuses": [{"name": "app", "ready": true, "image": "none", "imageID": "", "restartCount": 0}]});
    namespace.patch(&format!("{path}/status"), &json!({"status": status}));
    // No kubelet ends it, so it stays, with its time of deletion.
    namespace.send("DELETE", &path, &json!({"gracePeriodSeconds": 3600})).unwrap();
    namespace.create(&App::worker("bare").outside_the_mesh().with_spec("schedulerName", "none".into()).pod("bare"));

    namespace.cluster.with_client(async |client| {
        let compact = pod_client(client);
        let mut page = ListParams::default().limit(1);
        let mut pods = Vec::new();
        loop {
            let listed = api::<Pod>(&compact, Some("listing")).list(&page).await.unwrap();
            pods.extend(listed.items.into_iter().map(|item| item.object));
            match listed.metadata.continue_.filter(|token| !token.is_empty()) {
                Some(token) => page = page.continue_token(&token),
                None => break,
            }
        }
        assert_eq!(pods, moorline_cluster::list::<Pod>(client, Some("listing")).await.unwrap());

        // A field that the model gains fails here, until the pod above sets it and so proves its number.
        let shown = format!("{:?}", pods[1]).replace("details: None", "");
        for unset in [r#": """#, ": None", "[]", "{}", "false"] {
            assert!(!shown.contains(unset), "{unset} in {shown}");
        }
        let request = http::Request::get("/api/v1/namespaces/listing/pods").body(Vec::new()).unwrap();
        let raw: Value = compact.request(request).await.unwrap();
        assert!(items(&raw["items"]).len() == 2 && !raw.to_string().contains("image"), "it fell back to JSON");
    });
    namespace.remove(&path);
}
