//! The sidecar as a process, beside a real Consul: identities, intentions, balancing, overload and stopping.

use std::{collections::BTreeSet, io::Read, process::Command};

use moorline_tests::*;
use serde_json::json;

/// Consul's own proxy, `consul connect proxy`.
fn builtin_proxy(consul: &Consul, arguments: &str) -> Process {
    Process::start(
        Command::new("consul")
            .args(["connect", "proxy"])
            .args(arguments.split(' '))
            .env("CONSUL_HTTP_ADDR", &consul.url),
    )
}

/// Starts `lab-app serve`, and gives the process and its port.
pub fn web_server() -> (Process, u16) {
    let port = free_port();
    let process =
        Process::start(Command::new(env!("CARGO_BIN_EXE_lab-app")).args(["serve", &format!("127.0.0.1:{port}")]));
    soon("the app listens", || get(port).is_some());
    (process, port)
}

#[test]
#[ignore = "needs the lab: make test"]
fn consuls_own_proxy_talks_to_ours_in_both_directions() {
    let consul = Consul::start();
    let (_app, app_port) = web_server();
    let theirs = free_port();
    let their_upstream = free_port();
    register_proxy(&consul, "theirs", theirs, json!({}));
    let _server = builtin_proxy(
        &consul,
        &format!("-service theirs -service-addr 127.0.0.1:{app_port} -listen 127.0.0.1:{theirs}"),
    );
    let caller = Sidecar::calling(&consul, "our-caller", "theirs");
    assert_has(&until("ours calls theirs", || get(caller.local_port)), &["hello from"]);

    let _ours = Sidecar::serving(&consul, "ours", app_port);
    let _client = builtin_proxy(&consul, &format!("-service their-caller -upstream ours:{their_upstream}"));
    assert_has(&until("theirs calls ours", || get(their_upstream)), &["hello from"]);
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_caller_without_a_certificate_of_the_meshs_ca_is_refused() {
    let consul = Consul::start();
    let foreign = Consul::start();
    let (_app, app_port) = web_server();
    let api = Sidecar::serving(&consul, "api", app_port);
    assert_eq!(get(api.port), None);

    let directory = tempfile::tempdir().unwrap();
    let curl = |certificate: &str, key: &str| {
        std::fs::write(directory.path().join("both.pem"), format!("{certificate}\n{key}")).unwrap();
        let url = format!("https://127.0.0.1:{}", api.port);
        output(Command::new("curl").current_dir(&directory).args(["-sk", "--cert", "./both.pem", &url]), "").printed
    };
    let leaf = consul.get("agent/connect/ca/leaf/web");
    assert_has(&curl(text(&leaf["CertPEM"]), text(&leaf["PrivateKeyPEM"])), &["hello from"]);
    // This certificate has the very same identity, so that only its signature is wrong.
    let mut forged = rcgen::CertificateParams::default();
    let key = rcgen::KeyPair::generate().unwrap();
    forged.subject_alt_names = vec![rcgen::SanType::URI(text(&leaf["ServiceURI"]).try_into().unwrap())];
    assert_eq!(curl(&forged.self_signed(&key).unwrap().pem(), &key.serialize_pem()), "");
    let leaf = foreign.get("agent/connect/ca/leaf/web");
    assert_eq!(curl(text(&leaf["CertPEM"]), text(&leaf["PrivateKeyPEM"])), "");
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_server_with_another_services_identity_is_not_called() {
    let consul = Consul::start();
    let (_app, app_port) = web_server();
    let api = Sidecar::serving(&consul, "api", app_port);
    register_proxy(&consul, "vault", api.port, json!({}));

    let web = Sidecar::calling(&consul, "web", "vault");
    assert_eq!(get(web.local_port), None);
    web.process.await_log("the server has the wrong identity");
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_server_with_a_certificate_of_a_foreign_ca_is_not_called() {
    let consul = Consul::start();
    let foreign = Consul::start();
    let (_app, app_port) = web_server();
    let impostor = Sidecar::serving(&foreign, "bank", app_port);
    register_proxy(&consul, "bank", impostor.port, json!({}));
    let web = Sidecar::calling(&consul, "web", "bank");
    assert_eq!(get(web.local_port), None);
    web.process.await_log("invalid peer certificate");
}

#[test]
#[ignore = "needs the lab: make test"]
fn calls_are_spread_over_passing_instances_and_tried_on_another() {
    let consul = Consul::start();
    let servers = ["one", "two", "sick"].map(|name| Sidecar::serving(&consul, "api", echo(name)));
    let sick = json!({"CheckID": "sick", "Name": "sick", "Status": "critical",
        "ServiceID": format!("api-sidecar-proxy-{}", servers[2].port)});
    consul.put("catalog/register", &json!({"Node": "test", "Address": "127.0.0.1", "Check": sick}));
    let nothing_listens_here = free_port();
    register_proxy(&consul, "api", nothing_listens_here, json!({}));

    let web = Sidecar::calling(&consul, "web", "api");
    let answers: BTreeSet<String> = (0..12).map(|_| call(web.local_port, "")).collect();
    assert_eq!(answers, BTreeSet::from(["one:".into(), "two:".into()]));
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_large_answer_that_begins_after_a_half_close_arrives_whole() {
    let consul = Consul::start();
    let _api = Sidecar::serving(&consul, "api", echo("api"));
    let web = Sidecar::calling(&consul, "web", "api");

    // 8 MiB is far more than any buffer on the way holds.
    let large = "0123456789abcdef".repeat(512 * 1024);
    assert!(call(web.local_port, &large) == format!("api:{large}"));
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_prepared_query_is_an_upstream() {
    let consul = Consul::start();
    let _api = Sidecar::serving(&consul, "api", echo("api"));
    consul.send("POST", "query", &json!({"Name": "nearest", "Service": {"Service": "api"}})).unwrap();
    let upstream =
        json!({"DestinationType": "prepared_query", "DestinationName": "nearest", "LocalBindPort": free_port()});
    assert_eq!(call(Sidecar::start(&consul, "web", json!({"Upstreams": [upstream]}), |_| {}).local_port, "?"), "api:?");
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_new_deny_closes_the_open_connections_of_that_caller_alone() {
    let consul = Consul::start();
    let api = Sidecar::serving(&consul, "api", echo("api"));
    let [web, other] = ["web", "other"].map(|name| Sidecar::calling(&consul, name, "api"));
    let [mut denied, spared] = [&web, &other].map(|caller| connect(caller.local_port).unwrap());
    assert_eq!([call(web.local_port, ""), call(other.local_port, "")], ["api:"; 2]);

    consul.create_intention("web", "api", "deny");
    match denied.read(&mut [0]) {
        Ok(bytes) => assert_eq!(bytes, 0),
        Err(error) => assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset),
    }
    api.process.await_log(r#"denied a connection: an intention denies it source="web" destination="api""#);
    assert_eq!(finish(spared, "still here"), "api:still here");
}

#[test]
#[ignore = "needs the lab: make test"]
fn the_last_intentions_hold_while_consul_is_away() {
    let consul = Consul::start();
    consul.create_intention("web", "api", "deny");
    let api = Sidecar::serving(&consul, "api", echo("api"));
    let [web, other] = ["web", "other"].map(|name| Sidecar::calling(&consul, name, "api"));
    assert_eq!([call(web.local_port, ""), call(other.local_port, "")], ["", "api:"]);

    drop(consul);
    api.process.await_log("cannot read intentions");
    assert_eq!([call(web.local_port, ""), call(other.local_port, "")], ["", "api:"]);
}

#[test]
#[ignore = "needs the lab: make test"]
fn nothing_listens_and_the_hook_holds_until_consul_has_answered() {
    let consul = Consul::start();
    let late = free_port();
    let lifecycle = free_port().to_string();
    let api = Sidecar::spawn(&consul, "api", json!({"LocalServicePort": echo("api")}), |command| {
        command.env("CONSUL_HTTP_ADDR", format!("http://127.0.0.1:{late}")).env("MOORLINE_LIFECYCLE_PORT", &lifecycle);
    });
    let mut hook = Process::start(binary("moorline-sidecar").arg("await").env("MOORLINE_LIFECYCLE_PORT", &lifecycle));
    api.process.await_log("cannot read the mesh's roots");
    assert!(hook.exit_code().is_none() && connect(api.port).is_err());

    let _front = Front::start(&consul, late);
    assert_eq!(hook.await_exit(), 0);
    assert!(connect(api.port).is_ok());
}

#[test]
#[ignore = "needs the lab: make test"]
fn the_default_holds_again_when_a_wildcard_is_removed() {
    let consul = Consul::start();
    let _api = Sidecar::serving(&consul, "api", echo("api"));
    let web = Sidecar::calling(&consul, "web", "api");
    for destination in ["api", "*", "api", "*"] {
        let wildcard = consul.create_intention("*", destination, "deny");
        within(1, "the wildcard denies", || call(web.local_port, "").is_empty());
        consul.delete(&wildcard);
        within(1, "the default allows", || call(web.local_port, "") == "api:");
    }
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_pod_on_a_silent_node_is_the_last_resort_and_an_unready_one_is_none() {
    let consul = Consul::start();
    let rig = Rig::new("silent", &consul);
    let _api =
        crate::stories::start_pod(&rig, &App::new("api").annotated("connect-service-port", &echo("api").to_string()));
    rig.set_node_ready(false);
    consul.await_health("api", &["critical"; 2]);
    let web = Sidecar::calling(&consul, "web", "api");
    assert_eq!(call(web.local_port, ""), "api:");
    rig.set_ready("api", false);
    soon("the unready pod gets no calls", || call(web.local_port, "").is_empty());
}

#[test]
#[ignore = "needs the lab: make test"]
fn an_answer_that_breaks_off_does_not_look_complete() {
    let consul = Consul::start();
    let app = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let _api = Sidecar::serving(&consul, "api", app.local_addr().unwrap().port());
    let web = Sidecar::calling(&consul, "web", "api");
    let mut caller = connect(web.local_port).unwrap();
    std::io::Write::write_all(&mut caller, b"question").unwrap();
    // A close with unread input is a reset.
    app.accept().unwrap().0.peek(&mut [0]).unwrap();
    assert_eq!(caller.read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
}

#[test]
#[ignore = "needs the lab: make test"]
fn stalled_handshakes_and_a_want_of_descriptors_do_not_shut_out_other_callers() {
    let consul = Consul::start();
    let api = Sidecar::serving(&consul, "api", echo("api"));
    let web = Sidecar::calling(&consul, "web", "api");
    let descriptors = || std::fs::read_dir(format!("/proc/{}/fd", api.process.id())).unwrap().count();
    let stall = |count| (0..count).map(|_| connect(api.port).unwrap()).collect::<Vec<_>>();
    let mut flood = stall(400);
    assert_eq!(call(web.local_port, ""), "api:");
    // The sidecar holds 256 unfinished handshakes at most, and has a few descriptors of its own.
    assert!(descriptors() < 256 + 32, "{} descriptors", descriptors());
    assert_eq!(flood[399].read(&mut [0]).unwrap(), 0);

    run(Command::new("prlimit").args([format!("--pid={}", api.process.id()), "--nofile=48".into()]));
    flood = stall(100);
    api.process.await_log("cannot accept a connection");
    drop(flood);
    soon("it serves again", || call(web.local_port, "") == "api:");
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_stopping_sidecar_finishes_its_connections_and_then_leaves() {
    let consul = Consul::start();
    let metrics = free_port();
    let mut api = Sidecar::start(&consul, "api", json!({"LocalServicePort": echo("api")}), |command| {
        let scrape = json!({"own": {"port": metrics, "path": "/"}});
        command.env("MOORLINE_DRAIN_SECONDS", "600").env("MOORLINE_METRICS", scrape.to_string());
    });
    let web = Sidecar::calling(&consul, "web", "api");
    let open = connect(web.local_port).unwrap();
    soon("it is carried", || get(metrics).is_some_and(|text| text.contains(r#"peer="web"} 1"#)));
    api.process.signal("TERM");
    soon("it takes no more", || connect(api.port).is_err());
    assert_eq!(finish(open, "late"), "api:late");
    assert_eq!(api.process.await_exit(), 0);
}

#[test]
#[ignore = "needs the lab: make test"]
fn an_https_probe_takes_a_certificate_of_version_one() {
    let consul = Consul::start();
    let directory = tempfile::tempdir().unwrap();
    let [app_port, listener] = [free_port(), free_port()];
    let openssl = |line: &str| {
        let mut command = Command::new("openssl");
        command.current_dir(&directory).args(line.split(' '));
        command
    };
    run(&mut openssl("req -new -noenc -newkey rsa:2048 -subj /CN=app -keyout key.pem -out request.pem"));
    // OpenSSL writes version 1 only if it is asked to from 3.2 on, and does not know that option before.
    if output(&mut openssl("req -config /dev/null -in request.pem -x509v1 -key key.pem -out cert.pem"), "").code != 0 {
        run(&mut openssl("x509 -req -in request.pem -key key.pem -out cert.pem"));
    }
    assert_has(&run(&mut openssl("x509 -in cert.pem -noout -text")), &["Version: 1"]);
    let path = directory.path().display();
    let serve = format!("s_server -www -accept 127.0.0.1:{app_port} -cert {path}/cert.pem -key {path}/key.pem");
    let _app = Process::start(&mut openssl(&serve));

    let action = json!({"http": {"tls": true, "path": "/", "headers": []}});
    let _sidecar = Sidecar::start(&consul, "api", json!({}), |command| {
        command.env("MOORLINE_PROBES", json!([{"listener": listener, "port": app_port, "action": action}]).to_string());
    });

    soon("the probe passes", || get(listener).is_some());
}
