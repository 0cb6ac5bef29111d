//! Who gets a stream, and who can serve one.

use std::process::Command;

use moorline_tests::*;
use serde_json::{Value, json};

use crate::{
    calling, serving, sidecar,
    simulated::{Identity, chain_of},
};

const SERVERS_IDENTITY: &str = "moorline:discovery";

#[test]
#[ignore = "needs the lab: make test"]
fn a_client_without_a_certificate_of_this_datacenter_gets_nothing() {
    let [home, west] = Consul::federation();
    let rig = Rig::new("strangers", &home);
    let identity = Identity::of(&home, "web");
    let member = identity.subscribe(rig.server(), &[chain_of("api")]);
    soon("a member is answered", || member.answer_count() == 1);
    let refused = || rig.server().metric(r#"moorline_discovery_refusals_total{reason="handshake"}"#).unwrap();
    let url = format!("https://{}/moorline.discovery.v1.Discovery/Subscribe", rig.server().stream_address());
    let assert_refused = |arguments: &[String]| {
        let before = refused();
        let mut curl = Command::new("curl");
        curl.args(["--silent", "--include", "--insecure", "--noproxy", "*", "--data", "", &url]).args(arguments);
        let Output { code, printed } = output(&mut curl, "");
        assert!(code != 0 && printed.is_empty(), "{printed}");
        soon("the refusal is counted", || refused() > before);
    };
    let certificate_from = |consul: &Consul| {
        let leaf = until("a certificate", || consul.send("GET", "agent/connect/ca/leaf/web", &Value::Null).ok());
        let file = rig.directory.path().join("client.pem");
        std::fs::write(&file, format!("{}\n{}", text(&leaf["CertPEM"]), text(&leaf["PrivateKeyPEM"]))).unwrap();
        ["--cert".to_owned(), file.display().to_string()]
    };

    assert_refused(&[]);
    assert_refused(&certificate_from(&Consul::start()));
    assert_refused(&certificate_from(&west));
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_sidecar_takes_no_stream_from_a_server_with_another_identity() {
    let consul = Consul::start();
    let rig = Rig::new("impostor", &consul);
    let impostor = sidecar(&consul, &[rig.server()], "moorline", serving("impostor"));

    let web = Sidecar::start(&consul, "web", calling("moorline"), |command| {
        command.env("MOORLINE_DISCOVERY", format!("127.0.0.1:{}", impostor.port));
    });

    soon("the sidecar names the cause", || web.stream().contains("the server has the wrong identity"));
    assert_eq!(call(web.local_port, ""), "impostor:");
}

#[test]
#[ignore = "needs the lab: make test"]
fn under_acls_no_service_identity_can_get_the_servers_certificate() {
    let consul = Consul::start_with_acls();
    let token_of = |service: &str| {
        let made = consul.send("PUT", "acl/token", &json!({"ServiceIdentities": [{"ServiceName": service}]}))?;
        anyhow::Ok(Consul::at(&consul.url, text(&made["SecretID"])))
    };
    let get_leaf =
        |client: &Consul, service: &str| client.send("GET", &format!("agent/connect/ca/leaf/{service}"), &Value::Null);

    // Every auth method, ours and consul-k8s's, gives a pod a service identity.
    assert_has(&token_of(SERVERS_IDENTITY).err().unwrap().to_string(), &["invalid name"]);
    for service in ["moorline", "discovery", "moorline-discovery"] {
        let tenant = token_of(service).unwrap();
        get_leaf(&tenant, service).unwrap();
        assert_has(&get_leaf(&tenant, SERVERS_IDENTITY).unwrap_err().to_string(), &["Permission denied"]);
    }
}
