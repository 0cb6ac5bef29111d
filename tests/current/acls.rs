//! Sidecars with the tokens that logins give.

use std::process::Command;

use moorline_tests::*;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::proxies::{ask, await_only, mesh_gateway};

/// An auth method in Consul for the accounts of one namespace.
struct Logins {
    namespace: Namespace,
    directory: TempDir,
}

impl Logins {
    fn set_up(consul: &Consul, name: &str) -> Self {
        let cluster = Cluster::lab();
        let directory = TempDir::new().expect("a folder");
        let namespace = cluster.namespace(name);
        let folder = directory.path().display().to_string();
        cluster.shell(&format!(
            "kubectl create clusterrolebinding {name} --clusterrole=cluster-admin --serviceaccount={name}:default \
             && kubectl -n {name} create token default >{folder}/token && cp $LAB_DIR/ca.crt {folder}"
        ));
        let host = cluster.shell("kubectl config view -o 'jsonpath={.clusters[0].cluster.server}'");
        let mut setup = binary("moorline");
        setup.args(["acl-setup", "--namespace", name, "--reviewer", &folder, "--kubernetes-host", &host]);
        run(setup.env("CONSUL_HTTP_ADDR", &consul.url).env("CONSUL_HTTP_TOKEN", ROOT_TOKEN));
        Self { namespace, directory }
    }

    /// Starts a sidecar that logs in with a new account of its service's name.
    fn sidecar(&self, consul: &Consul, service: &str, proxy: Value) -> Sidecar {
        let namespace = &self.namespace.name;
        let file = self.directory.path().join(service);
        self.namespace.cluster.shell(&format!(
            "kubectl -n {namespace} create serviceaccount {service} && kubectl -n {namespace} create token {service} >{}",
            file.display()
        ));
        Sidecar::start(consul, service, proxy, |command: &mut Command| {
            command.envs([("POD_NAMESPACE", namespace.as_str()), ("POD_NAME", service), ("POD_UID", service)]);
            command.env("CONSUL_LOGIN_AUTH_METHOD", "moorline").env("CONSUL_LOGIN_BEARER_TOKEN_FILE", &file);
        })
    }
}

#[test]
#[ignore = "needs LAB_CONSUL: make test"]
fn a_logout_leaves_no_stream_behind_that_fills_consuls_log() {
    let consul = Consul::start_with_acls();
    let logins = Logins::set_up(&consul, "logout");
    consul.create_intention("web", "api", "allow");
    let _api = logins.sidecar(&consul, "api", json!({"LocalServicePort": echo("api")}));
    let upstreams = json!({"Upstreams": [{"DestinationName": "api", "LocalBindPort": free_port()}]});
    let mut web = logins.sidecar(&consul, "web", upstreams);
    assert_eq!(call(web.local_port, "hi"), "api:hi");

    // This client streams, so its errors show when Consul has got round to the deleted tokens.
    let control = consul.put("acl/token", &json!({"ServiceIdentities": [{"ServiceName": "control"}]}));
    Consul::at(&consul.url, text(&control["SecretID"])).get("health/connect/control?index=1&wait=1ms");
    web.process.signal("TERM");
    assert_eq!(web.process.await_exit(), 0);
    consul.delete(&format!("acl/token/{}", text(&control["AccessorID"])));

    let failures_for = |key: &str| {
        let log = consul.log();
        log.lines()
            .filter(|line| line.contains("subscribe call failed") && line.contains(&format!("key={key} ")))
            .count()
    };
    soon("Consul fails to reopen the other client's stream", || failures_for("control") >= 2);
    assert_eq!(failures_for("api"), 0);
}

#[test]
#[ignore = "needs LAB_CONSUL: make test"]
fn another_datacenter_is_reached_once_its_anonymous_token_may_read() {
    let [home, west] = Consul::federation_with_acls();
    soon("the datacenters know each other", || home.send("GET", "catalog/nodes?dc=west", &Value::Null).is_ok());
    let logins = Logins::set_up(&home, "datacenters");
    home.create_intention("web", "api", "allow");
    soon("the first token has reached the second datacenter", || west.send("GET", "acl/tokens", &Value::Null).is_ok());
    let _api = Sidecar::start(&west, "api", json!({"LocalServicePort": echo("west")}), |command| {
        command.env("CONSUL_HTTP_TOKEN", ROOT_TOKEN);
    });
    let upstream = json!({"DestinationName": "api", "Datacenter": "west", "LocalBindPort": free_port()});
    let web = logins.sidecar(&home, "web", json!({"Upstreams": [upstream]}));

    assert_eq!(call(web.local_port, "hi"), "");
    web.process.await_log("west answers this pod as the anonymous token");

    let rules = r#"node_prefix "" { policy = "read" } service_prefix "" { policy = "read" }"#;
    let policy = home.put("acl/policy", &json!({"Name": "anonymous-reads", "Rules": rules}));
    home.put("acl/token/00000000-0000-0000-0000-000000000002", &json!({"Policies": [{"ID": policy["ID"]}]}));
    soon("the call arrives", || call(web.local_port, "hi") == "west:hi");
}

#[test]
#[ignore = "needs LAB_CONSUL: make test"]
fn a_sidecar_with_its_services_own_token_calls_a_peer_and_is_called_by_it_through_its_stream() {
    let (shop, bank) = (Consul::start_with_acls(), Consul::start_as_peer());
    shop.peer_with(&bank, "bank", "shop");
    let export = |name: &str, peer: &str| json!({"Services": [{"Name": name, "Consumers": [{"Peer": peer}]}]});
    shop.configure("exported-services", "default", export("till", "bank"));
    bank.configure("exported-services", "default", export("ledger", "shop"));
    let _gateways = [&shop, &bank].map(|cluster| mesh_gateway(cluster, "mesh-gateway"));
    let apps = ["ledger", "till"].map(HttpApp::start);
    let proxy = |app: &HttpApp, upstream: &str, peer: &str| {
        let upstream = json!({"DestinationName": upstream, "DestinationPeer": peer, "LocalBindPort": free_port()});
        json!({"LocalServicePort": app.port, "Upstreams": [upstream]})
    };
    let ledger = Sidecar::start(&bank, "ledger", proxy(&apps[0], "till", "shop"), |_| {});

    let mut rig = Rig::new("peers", &shop);
    let policy = moorline_model::identity::acl::controller_policy(&Default::default(), &Default::default());
    rig.variables.push(("CONSUL_HTTP_TOKEN".into(), shop.token_with(&policy)));
    let replica = rig.replica(free_port());
    let own_token = shop.put("acl/token", &json!({"ServiceIdentities": [{"ServiceName": "till"}]}));
    let till = Sidecar::start(&shop, "till", proxy(&apps[1], "ledger", "bank"), |command| {
        command.env("CONSUL_HTTP_TOKEN", text(&own_token["SecretID"]));
        command.env("MOORLINE_DISCOVERY", replica.stream_address());
    });

    await_only("the shop calls the bank", till.local_port, "ledger");
    soon("the default policy denies the bank", || {
        assert!(ask(ledger.local_port, "/", &[]).is_none());
        till.process.log().contains("ledger.svc.bank.peer")
    });
    shop.configure(
        "service-intentions",
        "till",
        json!({"Sources": [{"Name": "ledger", "Peer": "bank", "Action": "allow"}]}),
    );
    await_only("the bank calls the shop", ledger.local_port, "till");
}
