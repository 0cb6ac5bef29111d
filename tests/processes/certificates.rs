use moorline_tests::*;
use serde_json::{Value, json};

#[test]
#[ignore = "needs the lab: make test"]
fn replicas_share_one_ca_and_repair_what_is_reset() {
    let consul = Consul::start();
    let mut rig = Rig::new("certs", &consul);
    let cluster = rig.namespace.cluster.clone();
    let paths = ["mutating", "validating"]
        .map(|kind| format!("/apis/admissionregistration.k8s.io/v1/{kind}webhookconfigurations/moorline-certs"));
    let hook = |path: &str| cluster.send("GET", path, &Value::Null).unwrap()["webhooks"][0].clone();
    let stored = |rig: &Rig| rig.namespace.get("secrets/moorline-ca")["data"]["ca.crt"].clone();

    // Three replicas race for a Secret that is not there.
    rig.server = None;
    rig.namespace.remove("secrets/moorline-ca");
    let replicas = [free_port(), free_port(), free_port()].map(|port| rig.replica(port));
    soon("every replica is ready", || replicas.iter().all(|replica| replica.status("readyz").is_some()));
    let ca = stored(&rig);
    cluster.shell(&format!("echo {} | base64 -d >{}/ca.crt", text(&ca), rig.directory.path().display()));
    for replica in &replicas {
        cluster.shell(&format!(
            "curl -sS --cacert {}/ca.crt https://127.0.0.1:{}",
            rig.directory.path().display(),
            replica.port
        ));
    }
    let leaders =
        || replicas.iter().filter(|replica| replica.status("metrics").unwrap().contains("\nmoorline_leader 1")).count();
    soon("one replica leads", || leaders() > 0);
    assert_eq!(leaders(), 1);

    for path in &paths {
        cluster
            .send(
                "PATCH",
                path,
                &json!({"webhooks": [{"name": hook(path)["name"], "clientConfig": {"caBundle": null}}]}),
            )
            .unwrap();
        within(2, "caBundle is repaired", || hook(path)["clientConfig"]["caBundle"] == ca);
    }
    rig.namespace.remove("secrets/moorline-ca");
    soon("the same CA is stored again", || stored(&rig) == ca);
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_provided_certificate_is_served_published_and_followed() {
    let consul = Consul::start();
    let cluster = Cluster::lab();
    let provide = |host: &str| {
        let made = rcgen::generate_simple_self_signed([host.into()]).unwrap();
        let data =
            json!({"tls.crt": made.cert.pem(), "ca.crt": made.cert.pem(), "tls.key": made.signing_key.serialize_pem()});
        cluster
            .namespace("provided")
            .apply(&[json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "own"}, "stringData": data})]);
    };
    provide("127.0.0.1");
    let rig = Rig::in_cluster(&cluster, "provided", &consul.url, json!({"webhook": {"tls": {"secretName": "own"}}}));
    assert!(rig.namespace.get("secrets/moorline-ca").is_null());
    provide("example.com");
    rig.server().process.await_log("tls.crt is not for moorline.provided.svc");
    rig.namespace.admit(&App::new("a").pod("a")).unwrap();

    provide("127.0.0.1");
    let path = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/moorline-provided";
    let bundle = || cluster.send("GET", path, &Value::Null).unwrap()["webhooks"][0]["clientConfig"]["caBundle"].take();
    soon("the new CA is published", || bundle() == rig.namespace.get("secrets/own")["data"]["ca.crt"]);
    soon("the new certificate is served", || {
        rig.server().process.log().matches("serving a new certificate").count() == 2
    });
    soon("the API server trusts it", || rig.namespace.admit(&App::new("a").pod("a")).is_ok());
}
