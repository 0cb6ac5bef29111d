//! Entries that consul-k8s registered, served by Consul's own proxy on the node.

use std::process::Command;

use moorline_tests::*;
use serde_json::json;

use crate::Stage;

#[test]
#[ignore = "needs the lab: make test"]
fn our_pods_call_theirs_by_every_kind_of_address_and_are_called_back() {
    let stage = Stage::new("neighbours");
    let ours = App::new("newcomer");
    stage.apply(&[ours.service(), service("veteran-svc", "veteran")]);
    let cluster_ip = stage.get("services/veteran-svc")["spec"]["clusterIP"].clone();
    let app = free_port();
    let public = free_port();
    let local = free_port();
    let _app = Process::start(Command::new(env!("CARGO_BIN_EXE_lab-app")).args(["serve", &app.to_string()]));
    let mut proxy = Command::new("consul");
    proxy.args(["connect", "proxy", "-service=veteran", &format!("-service-addr=127.0.0.1:{app}")]);
    let _proxy =
        Process::start(proxy.args([format!("-listen=10.10.0.1:{public}"), format!("-upstream=newcomer:{local}")]));
    let mut entry = their_proxy("neighbours", "veteran", "10.10.0.1", public);
    entry["Service"]["Meta"]["k8s-service-name"] = "veteran-svc".into();
    entry["Service"]["TaggedAddresses"] = json!({"virtual": {"Address": cluster_ip, "Port": 80}, "consul-virtual": {"Address": "240.0.0.9", "Port": public}});
    stage.consul.put("catalog/register", &entry);
    stage.start(&[&ours]);

    // From 1.11 Consul puts an address of its own choice in place of the one above.
    let stored = stage.consul.instances("veteran-sidecar-proxy")[0]["Service"]["TaggedAddresses"].take();
    let by_virtual_ip = format!("http://{}", text(&stored["consul-virtual"]["Address"]));
    for url in ["http://veteran-svc", &by_virtual_ip, "http://veteran.virtual.consul:1234"] {
        assert_has(&stage.await_answer("newcomer", url), &[&format!("port {app}")]);
    }
    assert_eq!(stage.fetch("newcomer", "http://veteran-svc:81"), None);
    let call = || ureq::get(format!("http://127.0.0.1:{local}")).call().ok()?.body_mut().read_to_string().ok();
    assert_eq!(until("their proxy calls ours", call), "hello from newcomer port 8080\n");
}
