//! A replica under the largest objects that the API server takes, and under a flood of large bodies.

use std::{io::Write, net::Ipv4Addr};

use moorline_tests::*;
use serde_json::{Value, json};
use tokio_rustls::rustls::{ClientConnection, StreamOwned};

fn with_unknown_keys() -> App {
    let mut app = App::worker("keys");
    for number in 0..3000 {
        app = app.annotated(&format!("connect-service-upstreams-of-number-{number}"), "");
    }
    app
}

fn with_named_ports() -> App {
    let ports = (1..=14_000).map(|port| json!({"name": format!("p{port}"), "containerPort": port}));
    App::worker("ports").with_container("ports", ports.collect())
}

fn with_containers() -> App {
    let containers = (0..3000).map(|number| json!({"name": format!("c{number}"), "image": "none"}));
    App::worker("containers").with_spec("containers", containers.collect())
}

#[test]
#[ignore = "needs the lab: make test"]
fn huge_pods_are_reviewed_and_registered_while_others_are_admitted_and_the_lease_is_kept() {
    let consul = Consul::start();
    let rig = Rig::new("huge", &consul);

    std::thread::scope(|scope| {
        let huge = scope.spawn(|| {
            for app in [with_unknown_keys(), with_named_ports(), with_containers()] {
                for replica in 0..4 {
                    let name = format!("{}-{replica}", app.name);
                    rig.schedule(&app, &name);
                    rig.await_gate(&name, "Ok");
                }
            }
        });
        // The API server refuses a pod whose review takes 10 s.
        while !huge.is_finished() {
            rig.namespace.admit(&App::new("meanwhile").pod("meanwhile")).unwrap();
        }
    });

    assert_has(&rig.namespace.apply(&[with_unknown_keys().stateful_set(256)]), &["Warning: [unknown-key]"]);
    assert!(!rig.server().process.log().contains("no longer leading"));
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_flood_of_large_bodies_is_turned_away_and_ordinary_reviews_go_on() {
    const BODY: usize = 6 << 20;
    /// This is half of the chart's default memory limit, in MiB.
    const MEMORY_LIMIT: u64 = 256;
    let rig = Rig::in_cluster(&Cluster::lab(), "bodies", "http://127.0.0.1:1", Value::Object(Default::default()));
    let server = rig.server();

    // Each lacks its last byte, so the replica has to hold all of it.
    let request = format!("POST /mutate HTTP/1.1\r\nhost: x\r\ncontent-length: {BODY}\r\n\r\n{}", " ".repeat(BODY - 1));
    let send = || {
        let session = ClientConnection::new(moorline_identity::unchecked_client().unwrap(), Ipv4Addr::LOCALHOST.into());
        let mut stream = StreamOwned::new(session.unwrap(), connect(server.port).unwrap());
        let _ = stream.write_all(request.as_bytes());
        stream
    };
    let _held: Vec<_> = std::thread::scope(|scope| {
        let senders: Vec<_> = (0..100).map(|_| scope.spawn(send)).collect();
        senders.into_iter().map(|sender| sender.join().unwrap()).collect()
    });

    rig.namespace.admit(&App::new("meanwhile").pod("meanwhile")).unwrap();
    assert!(server.metric(r#"moorline_admission_reviews_total{hook="mutate",outcome="overloaded"}"#) > Some(0));
    let peak = server.process.peak_memory();
    println!("the replica peaks at {peak} MiB");
    assert!(peak < MEMORY_LIMIT);
}
