//! No path, port, protocol switch or upgrade leads around a permission.

use super::*;

const UPGRADE: &str = "HTTP/1.1\r\nhost: api\r\nconnection: upgrade\r\nupgrade";

fn all_but_admin() -> Value {
    json!({"Permissions": [
        {"Action": "deny", "HTTP": {"PathPrefix": "/admin"}},
        {"Action": "deny", "HTTP": {"Header": [{"Name": "x-role", "Exact": "root"}]}},
        {"Action": "deny", "HTTP": {"Header": [{"Name": "host", "Exact": "internal"}]}},
        {"Action": "deny", "HTTP": {"Methods": ["DELETE"]}},
        {"Action": "allow", "HTTP": {"PathPrefix": "/"}},
    ]})
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_denied_path_is_denied_however_it_is_written() {
    let mesh = Mesh::start();
    mesh.intend(all_but_admin());
    let (app, _api) = mesh.instance("api");
    let web = mesh.caller_in_mode("tcp");

    for mut client in [web.http_1(), web.http_2()] {
        for path in [
            "/admin",
            "/x/../admin",
            "/%61dmin",
            "//admin",
            "/x/%2e%2E/admin",
            "/x/..%2Fadmin",
            "/x/..;/admin",
            "/x/..%2Fadmin/..;%2F..%2Fsecret",
        ] {
            let answer = client.get(path);
            assert_eq!((answer.status, answer.header("moorline-error")), (403, "inbound denied"), "{path}");
        }
        assert_eq!(client.send("delete", "/", &[], Vec::new()).unwrap().status, 403);
        assert_eq!(client.get_with("/", &[("x-role", "root"), ("x-role", "user")]).status, 403);
    }
    for target in ["http://api/admin", "/x\\..\\admin", "/admin#/../open", "http://user@internal/", "http://INTERNAL/"]
    {
        assert_has(&read_head(&mut web.send(&format!("GET {target} HTTP/1.1\r\nhost: api\r\n\r\n"))), &["403"]);
    }
    assert_has(&read_head(&mut web.send("GET admin HTTP/1.1\r\nhost: api\r\n\r\n")), &["400"]);
    assert_eq!(app.requests(), 0);
    assert_eq!(web.http_1().get("/admin/../%6Fpen/a%2Fb?q=../x").seen["path"], "/open/a%2Fb?q=../x");
}

#[test]
#[ignore = "needs the lab: make test"]
fn under_permissions_only_requests_that_can_be_checked_reach_the_app() {
    let mesh = Mesh::start();
    mesh.intend(all_but_admin());
    let (app, api) = mesh.instance("api");
    let web = mesh.caller_in_mode("tcp");

    assert!(ends(&mut web.send("GET /admin\r\n")));
    api.sidecar.process.await_log("admit only HTTP requests");
    assert_has(&read_head(&mut web.send("CONNECT api:80 HTTP/1.1\r\nhost: api:80\r\n\r\n")), &["403"]);
    assert_has(&read_head(&mut web.send(&format!("GET /admin {UPGRADE}: websocket\r\n\r\n"))), &["403"]);
    assert_eq!(app.requests(), 0);

    for protocol in ["h2c", "websocket, H2C", "TLS/1.2"] {
        let mut stream =
            web.send(&format!("GET / {UPGRADE}: {protocol}\r\n\r\nGET /admin HTTP/1.1\r\nhost: api\r\n\r\n"));
        assert_has(&read_head(&mut stream), &["200 OK"]);
        assert_has(&read_head(&mut stream), &["403 Forbidden"]);
    }
    assert_has(&read_head(&mut web.send(&format!("GET / {UPGRADE}: websocket\r\n\r\n"))), &["101"]);
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_new_permission_cuts_what_it_denies_and_nothing_else() {
    let mesh = Mesh::start();
    let (app, _api) = mesh.instance("api");
    let web = mesh.caller();
    let upgraded = |path: &str, protocol: &str| {
        let mut stream = web.send(&format!("GET {path} {UPGRADE}: {protocol}\r\n\r\n"));
        assert_has(&read_head(&mut stream), &["101"]);
        stream
    };
    let [mut denied, mut unchecked, allowed] =
        [upgraded("/admin", "websocket"), upgraded("/", "h2c"), upgraded("/", "websocket")];
    let [mut slow, mut roundabout] = ["/admin", "/x/../admin"]
        .map(|path| web.send(&format!("GET {path} HTTP/1.1\r\nhost: api\r\nx-hold: 1\r\n\r\n")));
    soon("the app has the slow requests", || app.held() == 2);
    let mut kept = web.http_2();
    assert_eq!(kept.get("/admin").status, 200);

    mesh.intend(all_but_admin());
    assert_has(&read_head(&mut slow), &["403"]);
    assert_has(&read_head(&mut roundabout), &["403"]);
    assert!(ends(&mut denied) && ends(&mut unchecked));
    assert_eq!([kept.get("/admin").status, kept.get("/").status], [403, 200]);
    assert_eq!(finish(allowed, "still open"), "still open");

    mesh.intend(json!({"Action": "deny"}));
    soon("every request is denied", || kept.get("/").body.contains("an intention denies it"));
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_new_deny_cuts_an_upload_that_has_been_answered_already() {
    let mesh = Mesh::start();
    let (sender, uploads) = std::sync::mpsc::channel();
    let api = mesh.callee(raw_app(move |mut stream| {
        if !read_head(&mut stream).is_empty() {
            stream.write_all(b"HTTP/1.1 202 Accepted\r\ncontent-length: 0\r\n\r\n").unwrap();
            sender.send(read_until(&mut stream, "late")).unwrap();
        }
    }));
    let web = mesh.caller_in_mode("tcp");
    let mut upload = web.send("POST / HTTP/1.1\r\nhost: api\r\ntransfer-encoding: chunked\r\n\r\n5\r\nearly\r\n");
    assert_has(&read_head(&mut upload), &["202"]);

    mesh.intend(json!({"Action": "deny"}));
    api.sidecar.process.await_log("an intention denies it");
    upload.write_all(b"4\r\nlate\r\n").unwrap();
    assert_eq!(uploads.recv().unwrap(), "5\r\nearly\r\n");
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_sidecar_that_is_held_to_tcp_denies_and_so_does_a_permission_that_cannot_be_checked() {
    let app = HttpApp::start("api");
    let mesh = Mesh::start();
    mesh.intend(all_but_admin());
    let _api = mesh.callee_in_mode(app.port, "tcp");
    assert_eq!(mesh.caller().http_1().get("/").header("moorline-error"), "outbound reset");

    let mesh = Mesh::start();
    mesh.intend(json!({"Permissions": [{"Action": "deny", "HTTP": {"PathRegex": "/(a{1000}){1000}"}}]}));
    let api = mesh.callee(app.port);
    assert_eq!(mesh.caller().http_1().get("/").status, 403);
    api.sidecar.process.await_log("[needs-dataplane] a permission denies all requests that reach it, as the regex");
    assert_eq!(app.requests(), 0);
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_caller_cannot_forge_its_certificate_and_an_http_only_pod_takes_nothing_else() {
    let mesh = Mesh::start();
    let app = HttpApp::start("api");
    let api = mesh.callee_in_mode(app.port, "http-only");
    let web = mesh.caller_in_mode("tcp");

    let forged = [
        ("x-forwarded-client-cert", "URI=forged"),
        ("x_forwarded_client_cert", "URI=forged"),
        ("connection", "x-forwarded-client-cert"),
    ];
    let answer = web.http_1().get_with("/", &forged);
    assert!(text(&answer.seen["headers"]["x-forwarded-client-cert"]).ends_with("/svc/web"), "{answer:?}");
    assert!(!answer.body.contains("forged"), "{answer:?}");

    assert!(ends(&mut web.send("not HTTP\r\n")));
    api.sidecar.process.await_log("this pod takes nothing else");
    assert_has(&read_head(&mut web.send(&format!("GET / {UPGRADE}: h2c\r\n\r\n"))), &["200 OK"]);
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_required_extension_refuses_requests_and_bytes() {
    let mesh = Mesh::start();
    let arguments =
        json!({"ProxyType": "connect-proxy", "Listener": "inbound", "Script": "function envoy_on_request(r) end"});
    let extensions = json!([{"Name": "builtin/lua", "Required": true, "Arguments": arguments}]);
    mesh.configure_newer("service-defaults", "api", json!({"Protocol": "http", "EnvoyExtensions": extensions}));
    let (app, _api) = mesh.instance("api");
    let web = mesh.caller();

    assert_has(&web.http_1().get("/").body, &["[needs-dataplane]", "builtin/lua"]);
    assert_eq!(call(web.local_port(), "not HTTP\r\n"), "");
    assert_eq!(app.requests(), 0);
}
