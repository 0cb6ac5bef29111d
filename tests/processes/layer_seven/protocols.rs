//! Whatever passes at layer 4 still passes when Consul says `http`.

use std::net::Shutdown;

use super::*;

#[test]
#[ignore = "needs the lab: make test"]
fn other_protocols_and_a_server_that_speaks_first_are_carried_as_tcp() {
    let mesh = Mesh::start();
    let _api = mesh.callee(raw_app(|mut stream| {
        stream.write_all(b"220 ready\r\n").unwrap();
        let _ = std::io::copy(&mut stream.try_clone().unwrap(), &mut stream);
    }));
    let web = mesh.caller();

    let mut waiting = web.send("");
    assert_eq!(read_until(&mut waiting, "\n"), "220 ready\r\n");
    assert_eq!(finish(waiting, "GET / HTTP/1.1\r\n"), "GET / HTTP/1.1\r\n");

    for opening in ["\x16\x03\x01 like TLS", "GET key\r\n", "OPTIONS * RTSP/1.0\r\n", "GET"] {
        assert_eq!(read_until(&mut web.send(opening), opening), format!("220 ready\r\n{opening}"));
    }
}

#[test]
#[ignore = "needs the lab: make test"]
fn an_app_gets_the_version_that_it_speaks_whatever_the_caller_and_consul_say() {
    for (in_consul, app, version) in [
        ("http", HttpApp::only_http_1("api"), "HTTP/1.1"),
        ("http2", HttpApp::only_http_1("api"), "HTTP/1.1"),
        ("http2", HttpApp::only_http_2("api"), "HTTP/2.0"),
    ] {
        // A callee at layer 4 stands for a sidecar of the first release.
        for mode in ["consul", "tcp"] {
            let mesh = Mesh::start();
            mesh.consul.configure("service-defaults", "api", json!({"Protocol": in_consul}));
            let _api = mesh.callee_in_mode(app.port, mode);
            let web = mesh.caller();
            for mut client in [web.http_1(), web.http_2()] {
                let answer = client.send("POST", "/", &[("cookie", "a=1")], vec![0; 100_000]).unwrap();
                assert_eq!((text(&answer.seen["version"]), &answer.seen["length"]), (version, &json!(100_000)));
            }
        }
    }
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_connection_that_is_silent_at_first_is_still_read_as_http() {
    let mesh = Mesh::start();
    let (app, api) = mesh.instance("api");
    let web = mesh.caller();
    let mut client = web.http_1();
    soon("both sidecars wait for the app to speak", || api.sidecar.process.connections_to(app.port) == 1);
    assert!(client.get("/").seen["headers"]["x-request-id"].is_string());
}

#[test]
#[ignore = "needs the lab: make test"]
fn bodies_stream_both_ways_with_expect_and_trailers() {
    let mesh = Mesh::start();
    let _api = mesh.callee(raw_app(|mut stream| {
        let head = read_head(&mut stream);
        let reply = "HTTP/1.1 200 Very Well\r\nX-Odd-CASE: 1\r\nTransfer-Encoding: chunked\r\nTrailer: x-sum\r\n\r\n";
        if head.contains("X-Own-CASE: 1") && stream.write_all(reply.as_bytes()).is_ok() {
            let _ = std::io::copy(&mut stream.try_clone().unwrap(), &mut stream);
        }
    }));
    let web = mesh.caller();

    let mut stream = web.send(
        "POST / HTTP/1.1\r\nHost: api\r\nX-Own-CASE: 1\r\nExpect: 100-continue\r\nTransfer-Encoding: chunked\r\n\
         TE: trailers\r\nTrailer: x-sum\r\n\r\n",
    );
    assert_has(&read_head(&mut stream), &["100 Continue"]);
    assert_has(&read_head(&mut stream), &["200 Very Well", "X-Odd-CASE: 1"]);
    for chunk in ["3\r\none\r\n", "3\r\ntwo\r\n", "0\r\nx-sum: 6\r\n\r\n"] {
        stream.write_all(chunk.as_bytes()).unwrap();
        assert_eq!(read_until(&mut stream, chunk), chunk);
    }
}

#[test]
#[ignore = "needs the lab: make test"]
fn http_1_0_an_early_answer_and_an_answer_that_ends_with_its_connection_pass() {
    let mesh = Mesh::start();
    let _api = mesh.callee(raw_app(|mut stream| {
        let head = read_head(&mut stream);
        let reply = if head.starts_with("POST") {
            "HTTP/1.1 413 Too Large\r\ncontent-length: 0\r\n\r\n".into()
        } else {
            format!("HTTP/1.0 200 OK\r\n\r\n{}", head.lines().next().unwrap_or_default())
        };
        let _ = stream.write_all(reply.as_bytes());
    }));
    let web = mesh.caller();

    assert!(read_until(&mut web.send("GET /old HTTP/1.0\r\n\r\n"), "never").ends_with("\r\n\r\nGET /old HTTP/1.0"));
    assert_eq!(web.http_1().get("/new").body, "GET /new HTTP/1.1");
    let upload = format!("POST / HTTP/1.1\r\nhost: api\r\ncontent-length: 9000000\r\n\r\n{}", "x".repeat(500_000));
    assert_has(&read_head(&mut web.send(&upload)), &["413 Too Large"]);
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_half_close_reaches_the_app_and_an_answer_that_breaks_off_does_not_look_whole() {
    let mesh = Mesh::start();
    let _api = mesh.callee(raw_app(|mut stream| {
        if read_head(&mut stream).contains("/broken") {
            let _ = stream.write_all(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n4\r\nhalf\r\n");
            return;
        }
        let mut body = String::new();
        let _ = stream.read_to_string(&mut body);
        let _ = write!(stream, "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}", body.len());
    }));
    let web = mesh.caller();

    let mut stream = web.send("POST / HTTP/1.1\r\nhost: api\r\ncontent-length: 4\r\n\r\nbody");
    stream.shutdown(Shutdown::Write).unwrap();
    assert!(read_until(&mut stream, "never").ends_with("\r\n\r\nbody"));

    // The break may come before the status has been passed on.
    let broken = web.http_1().send("GET", "/broken", &[], Vec::new());
    assert!(!broken.as_ref().is_ok_and(|answer| answer.status == 200), "{broken:?}");
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_caller_that_leaves_ends_its_request_at_the_app() {
    for protocol in ["http", "http2"] {
        let mesh = Mesh::start();
        mesh.consul.configure("service-defaults", "api", json!({"Protocol": protocol}));
        let (app, _api) = mesh.instance("api");
        let web = mesh.caller();
        let waiting = web.send("GET / HTTP/1.1\r\nhost: api\r\nx-hold: 1\r\n\r\n");
        soon("the app has the request", || app.held() == 1);
        drop(waiting);
        soon("the app sees the caller leave", || app.held() == 0);
    }
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_url_with_json_in_it_and_a_response_with_an_odd_header_pass() {
    let mesh = Mesh::start();
    let _api = mesh.callee(raw_app(|mut stream| {
        while let Some(line) = read_head(&mut stream).lines().next() {
            let _ = write!(stream, "HTTP/1.1 200 OK\r\nX Odd: 1\r\ncontent-length: {}\r\n\r\n{line}", line.len());
        }
    }));
    let web = mesh.caller();
    let mut stream = web.send("");
    for _ in 0..2 {
        stream.write_all(b"GET /a?q={\"a\":1}&b=<\xe9> HTTP/1.1\r\nhost: api\r\n\r\n").unwrap();
        assert_has(&read_head(&mut stream), &["200 OK"]);
        assert_eq!(read_until(&mut stream, "HTTP/1.1"), "GET /a?q={%22a%22:1}&b=%3C%E9%3E HTTP/1.1");
    }
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_timeout_frees_the_app_from_a_caller_that_does_not_read() {
    let mesh = Mesh::start();
    mesh.configure_newer("service-defaults", "api", json!({"Protocol": "http", "LocalRequestTimeoutMs": 2000}));
    let (sender, ended) = std::sync::mpsc::channel();
    let _api = mesh.callee(raw_app(move |mut stream| {
        if !read_head(&mut stream).is_empty() {
            let _ = stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n");
            let _ = sender.send(std::io::copy(&mut std::io::repeat(0), &mut stream).is_err());
        }
    }));
    let web = mesh.caller();
    let _stalled = web.send("GET / HTTP/1.1\r\nhost: api\r\n\r\n");
    soon("the app can write no more", || ended.try_recv() == Ok(true));
}

#[test]
#[ignore = "needs the lab: make test"]
fn both_sidecars_write_the_access_log_that_consul_asks_for() {
    let mesh = Mesh::start();
    let log = tempfile::NamedTempFile::new().unwrap();
    let logs = json!({"Enabled": true, "Type": "file", "Path": log.path()});
    mesh.consul.configure("service-defaults", "api", json!({"Protocol": "http"}));
    mesh.configure_newer(
        "proxy-defaults",
        "global",
        json!({"Name": "global", "Config": {"protocol": "http"}, "AccessLogs": logs}),
    );
    let (_app, api) = mesh.instance("api");
    let answer = mesh.caller().http_1().send("PUT", "/a?b", &[("x-status", "201")], vec![0; 7]).unwrap();

    let of_callee: Value = until("the callee's line", || {
        let text = std::fs::read_to_string(&log).unwrap();
        text.lines().find(|line| line.contains("local_app"))?.parse().ok()
    });
    let fields = ["method", "path", "response_code", "bytes_received", "bytes_sent", "request_id"];
    let expected = json!(["PUT", "/a?b", 201, 7, answer.body.len(), answer.seen["headers"]["x-request-id"]]);
    assert_eq!(json!(fields.map(|field| &of_callee[field])), expected);

    let web = mesh.caller();
    web.http_1().get("/");
    let host = format!(r#""upstream_host":"127.0.0.1:{}","upstream_cluster":"api""#, api.sidecar.port);
    soon("the caller's line", || std::fs::read_to_string(&log).unwrap().contains(&host));

    let bytes = mesh.proxy("bytes", "any", json!({"LocalServicePort": echo("bytes")}), "tcp");
    let caller = Sidecar::calling(&mesh.consul, "web", "bytes");
    assert_eq!(call(caller.local_port, "\0\0\0"), "bytes:\0\0\0");
    let of_connection: Value = until("a connection's line", || {
        let text = std::fs::read_to_string(&log).unwrap();
        text.lines().find(|line| line.contains(r#""method":null"#) && line.contains("local_app"))?.parse().ok()
    });
    assert_eq!([&of_connection["bytes_received"], &of_connection["bytes_sent"]], [3, 9]);
    drop(bytes);
}

#[test]
#[ignore = "needs the lab: make test"]
fn the_access_log_names_the_caller_of_a_request_and_of_a_denied_connection() {
    let mesh = Mesh::start();
    let log = tempfile::NamedTempFile::new().unwrap();
    let format = "%DOWNSTREAM_PEER_URI_SAN% %RESPONSE_CODE_DETAILS% %UPSTREAM_HOST%";
    let logs = json!({"Enabled": true, "Type": "file", "Path": log.path(), "TextFormat": format});
    let defaults = json!({"Name": "global", "Config": {"protocol": "http"}, "AccessLogs": logs});
    mesh.configure_newer("proxy-defaults", "global", defaults);
    mesh.consul.create_intention("intruder", "api", "deny");
    let (app, _api) = mesh.instance("api");

    mesh.caller().http_1().get("/");
    call(Sidecar::calling(&mesh.consul, "intruder", "api").local_port, "\0");
    for line in [format!("/svc/web via_upstream 127.0.0.1:{}\n", app.port), "/svc/intruder denied -\n".into()] {
        soon(&line, || std::fs::read_to_string(&log).unwrap().contains(&line));
    }
}

#[test]
#[ignore = "needs the lab: make test"]
fn an_access_log_that_nobody_reads_holds_up_no_request() {
    let mesh = Mesh::start();
    let folder = tempfile::TempDir::new().unwrap();
    let pipe = folder.path().join("pipe");
    run(std::process::Command::new("mkfifo").arg(&pipe));
    let logs = json!({"Enabled": true, "Type": "file", "Path": pipe});
    let defaults = json!({"Name": "global", "Config": {"protocol": "http"}, "AccessLogs": logs});
    mesh.configure_newer("proxy-defaults", "global", defaults);
    let (_app, api) = mesh.instance("api");
    let web = mesh.caller_in_mode("tcp");

    let mut client = web.http_1();
    let long_path = format!("/{}", "a".repeat(40_000));
    assert!((0..120).all(|_| client.get(&long_path).status == 200));
    let _reader = Process::start(std::process::Command::new("cat").arg(&pipe));
    api.sidecar.process.await_log("dropped lines of the access log");
}

#[test]
#[ignore = "needs the lab: make test"]
fn every_upgrade_and_connect_are_carried_with_the_bytes_that_follow_at_once() {
    let mesh = Mesh::start();
    let (_app, _api) = mesh.instance("api");
    let web = mesh.caller();
    for (request, status) in [
        ("GET / HTTP/1.1\r\nhost: api\r\nconnection: upgrade\r\nupgrade: SPDY/3.1\r\n\r\n", "101"),
        ("GET / HTTP/1.1\r\nhost: api\r\nconnection: upgrade\r\nupgrade: h2c\r\n\r\n", "101"),
        ("CONNECT db:5432 HTTP/1.1\r\nhost: db:5432\r\n\r\n", "200"),
    ] {
        let mut stream = web.send(&format!("{request}early "));
        assert_has(&read_head(&mut stream), &[&format!("HTTP/1.1 {status}")]);
        assert_eq!(finish(stream, "late"), "early late", "{request}");
    }
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_reader_that_stalls_holds_the_sender_back() {
    let mesh = Mesh::start();
    let (_app, api) = mesh.instance("api");
    let web = mesh.caller();
    let mut stream = web.send("POST /echo HTTP/1.1\r\nhost: api\r\ncontent-length: 2000000000\r\n\r\n");
    stream.set_write_timeout(Some(std::time::Duration::from_secs(1))).unwrap();
    let mebibyte = vec![0; 1 << 20];
    let taken = (0..1000).take_while(|_| stream.write_all(&mebibyte).is_ok()).count();
    assert!(taken < 200, "{taken} MiB were taken");
    assert!([api, web].iter().all(|proxy| proxy.sidecar.process.peak_memory() < 48));
}

#[test]
#[ignore = "needs the lab: make test"]
fn requests_are_counted_on_both_sides_and_a_refusal_names_its_side() {
    let mesh = Mesh::start();
    let (app, api) = mesh.instance("api");
    let web = mesh.caller();
    let mut client = web.http_2();
    client.get("/");
    client.get("/");
    client.get_with("/", &[("x-status", "404")]);
    client.get_with("/", &[("x-grpc-status", "5")]);

    for (proxy, labels) in [
        (&web, r#"direction="outbound",peer="api",target="api""#),
        (&api, r#"direction="inbound",peer="web",target="""#),
    ] {
        proxy.await_metric(&format!(r#"requests_total{{{labels},code="200",grpc_status=""}} 2"#));
        proxy.await_metric(&format!(r#"requests_total{{{labels},code="404",grpc_status=""}} 1"#));
        proxy.await_metric(&format!(r#"requests_total{{{labels},code="200",grpc_status="5"}} 1"#));
        proxy.await_metric(&format!("request_duration_seconds_count{{{labels}}} 4"));
    }

    drop(app);
    let answer = until("the callee has no connection to the app left", || {
        Some(client.get("/")).filter(|answer| answer.header("moorline-error") == "inbound unreachable")
    });
    assert_eq!(answer.status, 503);
    assert_has(&answer.body, &["the callee's sidecar", "the app does not answer"]);
    drop(api);
    soon("the caller says so itself", || client.get("/").header("moorline-error") == "outbound unreachable");
}
