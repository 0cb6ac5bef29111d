//! Two meshes with a CA each, whose sidecars read of their peering in replies that a newer Consul has given.

use http::Response;
use moorline_tests::*;
use serde_json::{Value, json};

fn recorded(name: &str) -> Value {
    let text = std::fs::read_to_string(repository().join("tests/recorded/peering.json")).unwrap();
    serde_json::from_str::<Value>(&text).unwrap()[name].take()
}

/// The recording must have the field.
fn replace(reply: &mut Value, pointer: &str, value: impl Into<Value>) {
    *reply.pointer_mut(pointer).expect("a recorded field") = value.into();
}

fn peerings(name: &str, peer: &Consul) -> Value {
    let mut reply = recorded("peerings");
    replace(&mut reply, "/0/Name", name);
    replace(&mut reply, "/0/PeerCAPems/0", peer.get("connect/ca/roots")["Roots"][0]["RootCert"].take());
    reply
}

/// The bank's `ledger` as the shop sees it, behind a gateway on that port.
fn imported(bank: &Consul, gateway_port: u16) -> Value {
    let trust_domain = bank.get("connect/ca/roots")["TrustDomain"].take();
    let id = format!("spiffe://{}/ns/default/dc/dc1/svc/ledger", text(&trust_domain));
    let mut reply = recorded("imported");
    replace(&mut reply, "/0/Service/Port", gateway_port);
    replace(&mut reply, "/0/Service/Connect/PeerMeta/SpiffeID", json!([id]));
    reply
}

/// Each reply is for the requests whose target contains its key.
fn front(consul: &Consul, replies: Vec<(&'static str, Value)>) -> Front {
    Front::answering(consul, free_port(), move |asked| {
        let (_, reply) = replies.iter().find(|(part, _)| asked.target.contains(part))?;
        Some(Response::builder().header("x-consul-index", "1").body(reply.to_string().into()).unwrap())
    })
}

fn sidecar(consul: &Consul, front: &Front, service: &str, proxy: Value) -> Sidecar {
    let sidecar = Sidecar::spawn(consul, service, json!({}), |command| {
        // An old server would refuse to register an upstream with a peer.
        let file = Sidecar::data_directory(command).join("proxies.json");
        let mut proxies: Value = serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
        proxies[0]["Proxy"].as_object_mut().unwrap().extend(proxy.as_object().unwrap().clone());
        std::fs::write(file, proxies.to_string()).unwrap();
        command.env("CONSUL_HTTP_ADDR", &front.url);
    });
    sidecar.process.await_log("listeners are up");
    sidecar
}

/// A caller in the shop, which takes the bank's roots to be those of `trusted`. Gives its local port too.
fn caller(shop: &Consul, name: &str, trusted: &Consul, imported: Value) -> (u16, Sidecar, Front) {
    let front = front(shop, vec![("/peerings", peerings("bank", trusted)), ("ledger?peer=bank", imported)]);
    let port = free_port();
    let upstream = json!({"DestinationName": "ledger", "DestinationPeer": "bank", "LocalBindPort": port});
    (port, sidecar(shop, &front, name, json!({"Upstreams": [upstream]})), front)
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_peers_call_needs_an_export_each_others_roots_and_no_deny_for_that_peer() {
    let [shop, bank, stranger] = [(); 3].map(|()| Consul::start());
    let intentions = json!({"ledger": [{"SourceName": "intruder", "SourcePeer": "shop", "Action": "deny"},
        {"SourceName": "web", "Action": "deny"}]});
    let replies = vec![
        ("/peerings", peerings("shop", &shop)),
        ("/config/exported-services", recorded("exported-services")),
        ("by=destination&name=ledger", intentions),
    ];
    let banks_front = front(&bank, replies);
    let ledger = sidecar(&bank, &banks_front, "ledger", json!({"LocalServicePort": echo("ledger")}));
    let gateway = Relay::to(ledger.port);

    let (port, _web, _front) = caller(&shop, "web", &bank, imported(&bank, gateway.port));
    soon("the peer answers", || call(port, "hi") == "ledger:hi");
    assert!(gateway.count("ledger.default.default.shop.external.") > 0);

    let (port, _intruder, _front) = caller(&shop, "intruder", &bank, imported(&bank, gateway.port));
    assert_eq!(call(port, "hi"), "");
    ledger.process.await_log("intruder.svc.shop.peer");

    let (port, _of_another_mesh, _front) = caller(&stranger, "web", &bank, imported(&bank, gateway.port));
    assert_eq!(call(port, "hi"), "");
    ledger.process.await_log("refused a caller without a valid certificate");

    let (port, misled, _front) = caller(&shop, "web", &stranger, imported(&bank, gateway.port));
    assert_eq!(call(port, "hi"), "");
    misled.process.await_log("invalid peer certificate");

    let kept_at_home = sidecar(&bank, &banks_front, "payroll", json!({"LocalServicePort": echo("payroll")}));
    let mut to_payroll = imported(&bank, kept_at_home.port);
    let id = to_payroll[0]["Service"]["Connect"]["PeerMeta"]["SpiffeID"][0].take();
    replace(&mut to_payroll, "/0/Service/Connect/PeerMeta/SpiffeID/0", text(&id).replace("ledger", "payroll"));
    let (port, _web, _front) = caller(&shop, "web", &bank, to_payroll);
    assert_eq!(call(port, "hi"), "");
    kept_at_home.process.await_log("refused a caller without a valid certificate");
}
