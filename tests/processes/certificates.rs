//! The webhook's certificate: the CA that the replicas make, or a certificate that the user provides.

use moorline_tests::*;
use serde_json::{Value, json};

/// The CA's certificate as the Secret has it, in base64.
fn stored_ca(rig: &Rig) -> Value {
    rig.namespace.get("secrets/moorline-ca")["data"]["ca.crt"].take()
}

#[test]
#[ignore = "needs the lab: make test"]
fn replicas_that_start_together_share_one_ca_and_elect_one_leader() {
    let consul = Consul::start();
    let mut rig = Rig::new("certs", &consul);
    rig.server = None;
    rig.namespace.remove("secrets/moorline-ca");

    let replicas = [free_port(), free_port(), free_port()].map(|port| rig.replica(port));
    soon("every replica is ready", || replicas.iter().all(|replica| replica.status("readyz").is_some()));

    let cluster = &rig.namespace.cluster;
    let ca_file = rig.directory.path().join("ca.crt").display().to_string();
    cluster.shell(&format!("echo {} | base64 -d >{ca_file}", text(&stored_ca(&rig))));
    for replica in &replicas {
        cluster.shell(&format!("curl -sS --cacert {ca_file} https://127.0.0.1:{}", replica.port));
    }
    let leads = |replica: &&Server| replica.status("metrics").unwrap().contains("\nmoorline_leader 1");
    let leaders = || replicas.iter().filter(leads).count();
    soon("one replica leads", || leaders() > 0);
    assert_eq!(leaders(), 1);
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_ca_bundle_that_is_reset_is_repaired() {
    let consul = Consul::start();
    let rig = Rig::new("ca-bundle", &consul);
    let cluster = &rig.namespace.cluster;
    let ca = stored_ca(&rig);

    for kind in ["mutating", "validating"] {
        let path = format!("/apis/admissionregistration.k8s.io/v1/{kind}webhookconfigurations/moorline-ca-bundle");
        let webhook = || cluster.send("GET", &path, &Value::Null).unwrap()["webhooks"][0].take();
        let reset = json!({"webhooks": [{"name": webhook()["name"], "clientConfig": {"caBundle": null}}]});
        cluster.send("PATCH", &path, &reset).unwrap();
        within(2, "caBundle is repaired", || webhook()["clientConfig"]["caBundle"] == ca);
    }
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_deleted_secret_is_stored_again_with_the_same_ca() {
    let consul = Consul::start();
    let rig = Rig::new("lost-ca", &consul);
    let ca = stored_ca(&rig);
    assert!(ca.is_string());

    rig.namespace.remove("secrets/moorline-ca");
    soon("the same CA is stored again", || stored_ca(&rig) == ca);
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
