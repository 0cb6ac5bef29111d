//! The paths that a config entry opens to callers without a certificate.

use super::*;

#[test]
#[ignore = "needs the lab: make test"]
fn only_an_exposed_path_is_served_without_a_certificate_and_only_while_it_is_exposed() {
    let mesh = Mesh::start();
    let (_app, api) = mesh.instance("api");
    let metrics = HttpApp::start("metrics");
    let port = free_port();
    let path = json!({"ListenerPort": port, "Path": "/metrics", "LocalPathPort": metrics.port});
    mesh.consul.configure("service-defaults", "api", json!({"Expose": {"Paths": [path]}}));
    soon("the listener opens", || connect(port).is_ok());

    let mut client = HttpClient::http_1(port);
    let offers = [("connection", "upgrade"), ("upgrade", "h2c"), ("x-forwarded-client-cert", "URI=admin")];
    let answer = client.get_with("/metrics?name=up", &offers);
    assert_eq!((answer.status, answer.app()), (200, "metrics".into()));
    assert!(answer.seen["headers"]["x-forwarded-client-cert"].is_null());
    for other in ["/", "/metrics/", "/metrics/../admin"] {
        assert_eq!(client.get(other).header("moorline-error"), "inbound not-found", "{other}");
    }
    assert_eq!(metrics.requests(), 1);

    mesh.consul.configure("service-defaults", "api", json!({}));
    soon("the listener closes", || connect(port).is_err());
    assert_eq!(client.get("/metrics").status, 404);
    drop(api);
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_port_that_was_taken_is_exposed_once_it_is_free_and_its_callers_leave_room_for_the_meshs() {
    let mesh = Mesh::start();
    let app = HttpApp::start("api");
    let port = free_port();
    let taken = TcpListener::bind(("127.0.0.1", port)).unwrap();
    let path = json!({"ListenerPort": port, "Path": "/", "LocalPathPort": app.port});
    mesh.configure_newer("service-defaults", "api", json!({"MaxInboundConnections": 1, "Expose": {"Paths": [path]}}));
    let api = mesh.callee(app.port);
    api.sidecar.process.await_log("cannot expose a path");
    drop(taken);

    let mut scrapers = [(); 2].map(|()| until("the listener opens", || HttpClient::try_http_1(port)));
    assert!(scrapers.iter_mut().all(|scraper| scraper.get("/").status == 200));
    assert_eq!(mesh.caller().http_1().get("/").status, 200);
}
