//! Two real cluster peers, with mesh gateways that are real Envoys. Each test holds Envoys as sidecars to the same.

use moorline_tests::*;
use serde_json::{Value, json};

use crate::proxies::{Proxy, Running, ask, await_only, mesh_gateway};

const PAIRS: [(Proxy, Proxy); 3] =
    [(Proxy::Envoy, Proxy::Envoy), (Proxy::Moorline, Proxy::Moorline), (Proxy::Envoy, Proxy::Moorline)];

/// The shop knows the bank as `bank`, and the bank knows the shop as `shop`.
struct Peers {
    shop: Consul,
    bank: Consul,
    /// The shop's, and the bank's.
    gateways: [Envoy; 2],
}

impl Peers {
    /// The bank exports these services.
    fn start(exported: &[&str]) -> Self {
        let (shop, bank) = (Consul::start(), Consul::start_as_peer());
        shop.peer_with(&bank, "bank", "shop");
        let services: Vec<Value> =
            exported.iter().map(|name| json!({"Name": name, "Consumers": [{"Peer": "shop"}]})).collect();
        bank.configure("exported-services", "default", json!({"Services": services}));
        let gateways = [mesh_gateway(&shop, "mesh-gateway"), mesh_gateway(&bank, "mesh-gateway")];
        Self { shop, bank, gateways }
    }
}

fn in_the_bank(service: &str) -> Value {
    json!({"DestinationName": service, "DestinationPeer": "bank"})
}

fn status(port: u16, path: &str, headers: &[(&str, &str)]) -> Option<u16> {
    ask(port, path, headers).map(|answer| answer.status)
}

#[test]
#[ignore = "needs LAB_CONSUL: make test"]
fn a_tcp_service_is_called_across_a_peering_as_its_intentions_allow() {
    for (callers, callee) in PAIRS {
        let Peers { shop, bank, gateways } = Peers::start(&["ledger"]);
        shop.configure(
            "service-resolver",
            "accounts",
            json!({"Failover": {"*": {"Targets": [{"Service": "ledger", "Peer": "bank"}]}}}),
        );
        let mut running = Running::default();
        running.serve(callee, &bank, "ledger", "ledger");
        // The shop's gateway routes only to a peer's service that has an instance beside its proxy.
        bank.put("agent/service/register", &json!({"Name": "ledger"}));

        let what = format!("{callers:?} calls {callee:?}");
        let upstreams = [in_the_bank("ledger"), json!({"DestinationName": "accounts"})];
        let [ledger, accounts] = running.call(callers, &shop, "web", upstreams);
        await_only(&what, ledger, "ledger");
        await_only(&format!("{what} as a failover"), accounts, "ledger");
        assert_eq!(gateways[0].connections(), 0);

        let mut through_our_gateway = in_the_bank("ledger");
        through_our_gateway["MeshGateway"]["Mode"] = "local".into();
        let [of_other] = running.call(callers, &shop, "other", [through_our_gateway]);
        await_only(&format!("{what} through both gateways"), of_other, "ledger");
        assert!(gateways[0].connections() > 0);

        // Neither the wildcard nor the name without a peer is about the shop's services.
        let sources = json!([{"Name": "*", "Action": "deny"}, {"Name": "other", "Action": "deny"},
            {"Name": "web", "Peer": "shop", "Action": "deny"}]);
        bank.configure("service-intentions", "ledger", json!({"Sources": sources}));
        soon(&format!("{what} and is denied"), || status(ledger, "/", &[]).is_none());
        await_only(&format!("{what} by default"), of_other, "ledger");

        if callers == Proxy::Moorline && std::env::var_os("LAB_RECORD").is_some() {
            record(&shop, &bank);
        }
    }
}

/// What sidecars read of a peering, which the Consul of CI is too old to have.
fn record(shop: &Consul, bank: &Consul) {
    let replies = json!({
        "peerings": bank.get("peerings"),
        "exported-services": bank.get("config/exported-services"),
        "imported": shop.get("health/connect/ledger?peer=bank"),
    });
    std::fs::write(repository().join("tests/recorded/peering.json"), format!("{replies:#}\n")).unwrap();
}

#[test]
#[ignore = "needs LAB_CONSUL: make test"]
fn an_http_service_holds_each_peers_caller_to_its_permissions_behind_the_gateway() {
    for (callers, callee) in PAIRS {
        let Peers { shop, bank, gateways: _gateways } = Peers::start(&["vault"]);
        bank.configure("proxy-defaults", "global", json!({"Config": {"protocol": "http"}}));
        let permissions = json!([{"Action": "deny", "HTTP": {"PathPrefix": "/admin"}}, {"Action": "allow", "HTTP": {"PathPrefix": "/"}}]);
        let sources = json!([{"Name": "web", "Peer": "shop", "Permissions": permissions}, {"Name": "*", "Peer": "shop", "Action": "deny"}]);
        bank.configure("service-intentions", "vault", json!({"Sources": sources}));
        let mut running = Running::default();
        running.serve(callee, &bank, "vault", "vault");
        running.serve(callee, &bank, "archive", "archive");

        let what = format!("{callers:?} calls {callee:?}");
        let [web] = running.call(callers, &shop, "web", [in_the_bank("vault")]);
        await_only(&what, web, "vault");
        soon(&format!("{what} on a denied path"), || status(web, "/admin", &[]) == Some(403));
        let route = json!({"Match": {"HTTP": {"PathPrefix": "/old"}}, "Destination": {"Service": "archive"}});
        bank.configure("service-router", "vault", json!({"Routes": [route]}));
        soon(&format!("{what} as a new target of an exported chain"), || {
            let answer = ask(web, "/old", &[]).expect("an answer");
            assert!(callee == Proxy::Envoy || answer.status == 200, "{what}: {answer:?}");
            answer.app() == "archive"
        });
        let answer = ask(web, "/", &[]).expect("an answer");
        let certificate = text(&answer.seen["headers"]["x-forwarded-client-cert"]);
        assert!(certificate.split(',').next().is_some_and(|first| first.ends_with("/svc/web")), "{certificate}");

        let [intruder] = running.call(callers, &shop, "intruder", [in_the_bank("vault")]);
        soon(&format!("{what} as an intruder"), || status(intruder, "/", &[]) == Some(403));
        let refusal = ask(intruder, "/", &[]).expect("an answer").body;
        assert!(callee == Proxy::Envoy || refusal.contains("intruder.svc.shop.peer"), "{refusal}");
        let forged = [("x-forwarded-client-cert", certificate)];
        assert_eq!(status(intruder, "/", &forged), Some(403), "{what}");
    }
}
