//! What layer 7 means for the ports of a redirected pod beside the registered one.

use http::Response;
use moorline_tests::*;
use serde_json::json;

use crate::redirected_process::{RedirectedProcess, redirect};

/// The connections to this address are redirected, as those to a pod's are.
const POD_ADDRESS: &str = "127.0.79.1";

#[test]
#[ignore = "needs the lab: make test"]
fn another_port_is_closed_to_a_caller_under_permissions_and_an_exposed_one_is_open_to_all() {
    let consul = Consul::start();
    let (registered, other) = (HttpApp::start("registered"), HttpApp::start("other"));
    let exposed_port = free_port();
    let exposed = json!({"ListenerPort": exposed_port, "Path": "/metrics", "LocalPathPort": other.port});
    consul.configure("service-defaults", "api", json!({"Protocol": "http", "Expose": {"Paths": [exposed]}}));
    let front = Front::answering(&consul, free_port(), |asked| {
        let all_paths = json!({"Action": "allow", "HTTP": {"PathPrefix": "/"}});
        let reply = json!({"api": [{"SourceName": "judged", "Permissions": [all_paths]}]});
        asked
            .target
            .contains("by=destination&name=api")
            .then(|| Response::builder().header("x-consul-index", "1").body(reply.to_string().into()).unwrap())
    });
    let api =
        RedirectedProcess::start(&consul, &front, "api", json!({"LocalServicePort": registered.port}), &json!({}));
    redirect("other_ports", &format!("ip daddr {POD_ADDRESS}"), api.sidecar.port);

    let mut moved = register_proxy(&consul, "api", api.sidecar.port, json!({}));
    moved["Address"] = POD_ADDRESS.into();
    moved["Port"] = other.port.into();
    consul.put("catalog/register", &json!({"Node": "test", "Address": "127.0.0.1", "Service": moved}));
    let [trusted, judged] = ["trusted", "judged"].map(|name| Sidecar::calling(&consul, name, "api"));
    assert_eq!(HttpClient::http_1(trusted.local_port).get("/").app(), "other");
    assert_eq!(HttpClient::http_1(judged.local_port).get("/").status, 503);
    api.sidecar.process.await_log("admit only HTTP requests to the registered port");

    let plain = |path: &str| http_get(&format!("http://{POD_ADDRESS}:{exposed_port}{path}"));
    assert!(plain("/metrics").is_some() && plain("/").is_none());
    assert_eq!((registered.requests(), other.requests()), (0, 2));
}
