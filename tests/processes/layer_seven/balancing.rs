//! Each request finds its own way, also on a kept connection.

use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use super::*;

/// Makes that many requests, and counts each app's answers.
fn tally(client: &mut HttpClient, requests: usize) -> BTreeMap<String, usize> {
    let mut answers = BTreeMap::new();
    for _ in 0..requests {
        *answers.entry(client.get("/").app()).or_default() += 1;
    }
    answers
}

/// The config entries of the page on traffic rules, by the names on their first lines.
fn example(name: &str) -> Value {
    let page = std::fs::read_to_string(repository().join("docs/traffic-rules.md")).unwrap();
    let (_, rest) = page.split_once(&format!("```yaml\n# {name}\n")).expect("an example of that name");
    serde_saphyr::from_str(rest.split("```").next().unwrap()).unwrap()
}

#[test]
#[ignore = "needs the lab: make test"]
fn the_manuals_canary_its_route_and_its_rollback_apply_on_kept_connections() {
    let mesh = Mesh::start();
    mesh.consul.put("config", &example("protocol"));
    mesh.consul.put("config", &example("subsets"));
    let _instances = ["v1", "v2"].map(|version| mesh.instance(version));
    let web = mesh.caller();
    let mut clients = [web.http_1(), web.http_2()];
    assert!(clients.iter_mut().all(|client| tally(client, 20).keys().eq(["v1"])));

    mesh.consul.put("config", &example("canary"));
    for client in &mut clients {
        soon("the canary gets a request", || tally(client, 20).contains_key("v2"));
        // A tenth of 500 is 50, and the range is six standard deviations either way.
        let answers = tally(client, 500);
        assert!((10..=90).contains(&answers["v2"]), "{answers:?}");
    }

    mesh.consul.put("config", &example("rollback"));
    mesh.consul.put("config", &example("route"));
    let is_routed = |client: &mut HttpClient| client.get_with("/", &[("x-beta", "yes")]).app() == "v2";
    soon("the route applies", || (0..20).all(|_| is_routed(&mut clients[0])));
    assert!(clients.iter_mut().all(|client| tally(client, 200).keys().eq(["v1"])));
    let retried = clients[0].get_with("/reports", &[("x-id", "a"), ("x-status", "503"), ("x-fail-times", "2")]);
    assert_eq!((retried.status, &retried.seen["try"]), (200, &json!(3)));
}

#[test]
#[ignore = "needs the lab: make test"]
fn one_connections_requests_are_spread_evenly_over_pooled_connections() {
    let mesh = Mesh::start();
    let _instances = ["a", "b", "c"].map(|name| mesh.instance(name));
    let web = mesh.caller();
    assert_eq!(tally(&mut web.http_2(), 90).into_values().collect::<Vec<_>>(), [30, 30, 30]);

    let to_apps: BTreeSet<String> = (0..30).map(|_| web.http_1().get("/").seen["connection"].to_string()).collect();
    assert!(to_apps.len() < 10, "30 connections of the app have taken {} to the instances", to_apps.len());
}

#[test]
#[ignore = "needs the lab: make test"]
fn an_instance_that_keeps_failing_is_ejected_but_the_last_one_is_still_tried() {
    let mesh = Mesh::start();
    let [(bad, _bad), (good, _good)] = ["bad", "good"].map(|name| mesh.instance(name));
    let web = mesh.caller();
    let mut client = web.http_1();

    bad.set_failing(true);
    assert_eq!(tally(&mut client, 60)["bad"], 5);
    web.sidecar.process.await_log("ejected an instance");

    good.set_failing(true);
    assert!(!tally(&mut client, 30).contains_key(""), "no request is refused by the sidecar");
}

#[test]
#[ignore = "needs the lab: make test"]
fn an_ejected_target_fails_over_and_comes_back() {
    let mesh = Mesh::start();
    let check = json!({"MaxFailures": 2, "BaseEjectionTime": 2_000_000_000});
    mesh.configure_newer(
        "service-defaults",
        "web",
        json!({"UpstreamConfig": {"Defaults": {"PassiveHealthCheck": check}}}),
    );
    let mut resolver = example("subsets");
    resolver["Failover"] = json!({"v1": {"ServiceSubset": "v2"}});
    mesh.consul.put("config", &resolver);
    let [(first, _first), _second] = ["v1", "v2"].map(|version| mesh.instance(version));
    let web = mesh.caller();
    let mut client = web.http_1();

    first.set_failing(true);
    assert_eq!([(); 2].map(|()| client.get("/").status), [500, 500]);
    soon("the other target answers", || client.get("/").app() == "v2");
    first.set_failing(false);
    soon("the first is tried again", || client.get("/").app() == "v1");
}

#[test]
#[ignore = "needs the lab: make test"]
fn limits_make_requests_wait_and_then_refuse_them() {
    let mesh = Mesh::start();
    let limits = json!({"MaxConnections": 1, "MaxPendingRequests": 1, "MaxConcurrentRequests": 2});
    let overrides = json!([{"Name": "api", "Limits": limits}]);
    mesh.configure_newer("service-defaults", "web", json!({"UpstreamConfig": {"Overrides": overrides}}));
    let (app, _api) = mesh.instance("api");
    let web = mesh.caller();

    std::thread::scope(|scope| {
        let hold = |mut client: HttpClient| scope.spawn(move || client.get_with("/", &[("x-hold", "1")]));
        let first = hold(web.http_1());
        soon("the one connection is taken", || app.held() == 1);
        let [second, third] = [hold(web.http_1()), hold(web.http_1())];
        soon("one request waits, and the other is refused", || second.is_finished() || third.is_finished());

        let stream = hold(web.http_2());
        soon("HTTP/2 needs no connection of its own", || app.held() == 2);
        assert_has(&web.http_2().get("/").body, &["MaxConcurrentRequests of 2"]);

        app.release();
        let answers = [first, second, third, stream].map(|request| request.join().unwrap());
        let refused: Vec<&Answer> = answers.iter().filter(|answer| answer.status != 200).collect();
        assert!(matches!(refused[..], [one] if one.body.contains("MaxPendingRequests of 1")), "{answers:?}");
    });
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_rollout_under_load_fails_no_request_and_a_sidecar_stops_once_its_requests_have_ended() {
    let mesh = Mesh::start();
    let (mut app, mut api) = mesh.instance("0");
    let web = mesh.caller();
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let shared = web.http_2();
        let loads = [web.http_1(), web.http_1(), shared.share(), shared].map(|mut client| {
            let is_over = &is_over;
            scope.spawn(move || {
                let mut failures = Vec::new();
                while !is_over.load(Relaxed) {
                    let answer = client.send("POST", "/", &[], vec![0; 100]);
                    failures.extend(Some(answer).filter(|answer| !answer.as_ref().is_ok_and(|one| one.status == 200)));
                }
                failures
            })
        });
        // The loads must end also when a wait fails.
        let rollout = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            for generation in 1..4 {
                let mut slow = web.send("GET / HTTP/1.1\r\nhost: api\r\nx-hold: 1\r\n\r\n");
                soon("the old instance has a slow request", || app.held() == 1);
                let (new_app, new_api) = mesh.instance(&generation.to_string());
                let id = format!("api-sidecar-proxy-{}", api.sidecar.port);
                mesh.consul.put("catalog/deregister", &json!({"Node": "test", "ServiceID": id}));
                soon("the old one gets no new request", || {
                    tally(&mut web.http_1(), 20).keys().eq([&generation.to_string()])
                });

                api.sidecar.process.signal("TERM");
                soon("the sidecar drains", || connect(api.sidecar.port).is_err());
                app.release();
                assert_has(&read_head(&mut slow), &["200 OK"]);
                assert_eq!(api.sidecar.process.await_exit(), 0);
                (app, api) = (new_app, new_api);
            }
        }));
        is_over.store(true, Relaxed);
        let failures: Vec<_> = loads.into_iter().flat_map(|load| load.join().unwrap()).collect();
        assert!(rollout.is_ok() && failures.is_empty(), "{failures:?}");
    });
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_tcp_upstream_is_held_to_its_max_connections() {
    let mesh = Mesh::start();
    mesh.consul.configure("service-defaults", "api", json!({"Protocol": "tcp"}));
    let settings = json!({"Protocol": "tcp", "Limits": {"MaxConnections": 2}});
    mesh.configure_newer("service-defaults", "web", json!({"UpstreamConfig": {"Defaults": settings}}));
    let _api = mesh.callee(raw_app(|mut stream| {
        let _ = stream.write_all(b"hello\n");
        ends(&mut stream);
    }));
    let web = mesh.caller();

    let is_greeted = |stream: &mut TcpStream| read_until(stream, "\n") == "hello\n";
    let [mut first, mut second] = [web.send(""), web.send("")];
    assert!(is_greeted(&mut first) && is_greeted(&mut second) && !is_greeted(&mut web.send("")));
    web.sidecar.process.await_log("MaxConnections of 2 is reached");
    drop(first);
    soon("a closed connection frees its place", || is_greeted(&mut web.send("")));
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_caller_that_prefers_its_zone_leaves_it_only_for_lack_of_a_sound_instance_there() {
    let mesh = Mesh::start();
    let instances = [("near", "a"), ("also-near", "a"), ("far", "b")].map(|(name, zone)| (mesh.instance(name), zone));
    let mut listed = mesh.consul.get("health/connect/api");
    for entry in listed.as_array_mut().unwrap() {
        let (_, zone) =
            instances.iter().find(|((_, proxy), _)| entry["Service"]["Port"] == proxy.sidecar.port).unwrap();
        entry["Service"]["Locality"] = json!({"Region": "eu", "Zone": zone});
        if consul_is_at_least(1, 16) {
            // Consul ignores a write that changes only the locality.
            entry["Service"]["Meta"]["placed"] = "true".into();
            mesh.consul
                .put("catalog/register", &json!({"Node": "test", "Address": "127.0.0.1", "Service": entry["Service"]}));
        }
    }
    if !consul_is_at_least(1, 16) {
        mesh.replies.lock().unwrap().insert("/health/connect/api".into(), listed);
    }
    let all_may_be_ejected = json!({"Defaults": {"PassiveHealthCheck": {"MaxEjectionPercent": 100}}});
    mesh.configure_newer("service-defaults", "web", json!({"Protocol": "http", "UpstreamConfig": all_may_be_ejected}));

    let upstream = json!({"DestinationName": "api", "LocalBindPort": free_port()});
    let web = Sidecar::start(&mesh.consul, "web", json!({"Upstreams": [upstream]}), |command| {
        let file = Sidecar::data_directory(command).join("proxies.json");
        let mut proxies: Value = serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
        proxies[0]["Locality"] = json!({"Region": "eu", "Zone": "a"});
        std::fs::write(file, proxies.to_string()).unwrap();
        command.env("CONSUL_HTTP_ADDR", &mesh.front.url).env("MOORLINE_PREFER_OWN_ZONE", "true");
    });
    let mut client = HttpClient::http_1(web.local_port);
    assert_eq!(json!(tally(&mut client, 20)), json!({"also-near": 10, "near": 10}));
    assert_eq!(tally(&mut mesh.caller().http_1(), 30).len(), 3, "another caller uses every zone");

    for ((app, _), _) in &instances[..2] {
        app.set_failing(true);
    }
    assert_eq!(json!(tally(&mut client, 30)), json!({"also-near": 5, "near": 5, "far": 20}));
}
