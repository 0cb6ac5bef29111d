//! What sidecars do, under load, while replicas, Consul or other sidecars fail.

use std::time::Instant;

use moorline_stream::wire::{MAX_SUBSCRIPTIONS, Subscription};
use moorline_tests::*;
use serde_json::{Value, json};

use crate::{
    await_stream, calling, deregister,
    load::Load,
    only_reaches, serving, sidecar,
    simulated::{Identity, instances_of, send_keys},
};

fn streams_opened(sidecar: &Sidecar) -> usize {
    sidecar.process.log().matches("the discovery stream is up").count()
}

/// Waits until each sidecar has opened `count` streams, and gives the seconds between the first and the last to do so.
fn await_return(sidecars: &[Sidecar], count: usize) -> f32 {
    soon("a sidecar is back", || sidecars.iter().any(|sidecar| streams_opened(sidecar) >= count));
    let first = Instant::now();
    soon("all are back", || sidecars.iter().all(|sidecar| streams_opened(sidecar) >= count));
    first.elapsed().as_secs_f32()
}

#[test]
#[ignore = "needs the lab: make test"]
fn when_a_replica_is_killed_or_stopped_no_call_fails_and_sidecars_return_spread_out() {
    let consul = Consul::start();
    let mut rig = Rig::new("killed", &consul);
    let mut second = rig.replica(free_port());
    Identity::of(&consul, "probe").open(rig.server());
    let replicas = [rig.server(), &second];
    let old = sidecar(&consul, &replicas, "api", serving("old"));
    let callers: Vec<Sidecar> = (0..16).map(|_| sidecar(&consul, &replicas, "web", calling("api"))).collect();
    let load = Load::through(&callers);

    rig.server.as_mut().unwrap().process.kill();
    let spread = await_return(&callers, 2);
    assert!(spread > 0.4, "after a kill they came back within {spread} s");

    rig.start();
    Identity::of(&consul, "probe").open(rig.server());
    second.process.signal("TERM");
    let spread = await_return(&callers, 3);
    assert!(spread > 0.4, "after a stop they came back within {spread} s");
    assert_eq!(second.process.await_exit(), 0);

    rig.server.as_mut().unwrap().process.restart();
    await_return(&callers, 4);
    let _new = sidecar(&consul, &[rig.server()], "api", serving("new"));
    deregister(&consul, "api", old.port);
    soon("the resumed streams bring changes", || callers.iter().all(|caller| only_reaches(caller, "new")));
    load.assert_lossless();
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_replica_that_freezes_is_left_for_another() {
    let consul = Consul::start();
    let rig = Rig::new("frozen", &consul);
    let second = rig.replica(free_port());
    let old = sidecar(&consul, &[&second], "api", serving("old"));
    Identity::of(&consul, "probe").open(rig.server());
    let web = sidecar(&consul, &[rig.server(), &second], "web", calling("api"));
    let load = Load::through([&web]);

    rig.server().process.signal("STOP");
    let _new = sidecar(&consul, &[&second], "api", serving("new"));
    deregister(&consul, "api", old.port);

    within(20, "the caller has the change", || only_reaches(&web, "new"));
    soon("it has a stream again", || streams_opened(&web) == 2);
    load.assert_lossless();
}

#[test]
#[ignore = "needs the lab: make test"]
fn without_any_replica_upstreams_work_and_change_denies_arrive_and_a_sidecar_restarts() {
    let consul = Consul::start();
    let mut rig = Rig::new("away", &consul);
    let old = sidecar(&consul, &[rig.server()], "api", serving("old"));
    let steady = sidecar(&consul, &[rig.server()], "steady", calling("api"));
    let mut web = sidecar(&consul, &[rig.server()], "web", calling("api"));
    let load = Load::through([&steady]);

    rig.server = None;
    web.process.await_log("no discovery stream; reading Consul instead");
    assert_has(&web.stream(), &["Connection refused"]);
    let intention = consul.create_intention("web", "api", "deny");
    within(1, "a deny arrives", || call(web.local_port, "").is_empty());
    consul.delete(&intention);

    let _new = Sidecar::serving(&consul, "api", echo("new"));
    deregister(&consul, "api", old.port);
    within(5, "a change of instances arrives", || only_reaches(&web, "new"));

    web.process.restart();
    web.process.await_log("listeners are up");
    assert_eq!(call(web.local_port, "first"), "new:first");

    rig.start();
    await_stream(&web);
    soon("its own reads of Consul are over", || web.process.connections_to(consul.http_port()) <= 6);
    load.assert_lossless();
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_sidecar_that_reads_nothing_or_asks_for_too_much_harms_no_other() {
    let consul = Consul::start();
    let rig = Rig::new("neighbours", &consul);
    let old = sidecar(&consul, &[rig.server()], "api", serving("old"));
    let web = sidecar(&consul, &[rig.server()], "web", calling("api"));
    let load = Load::through([&web]);

    // Its answers add up to some 60 MB, far more than any buffer holds.
    for port in 1..=300 {
        register_proxy(&consul, "large", port, json!({}));
    }
    let rude = Identity::of(&consul, "rude");
    let deaf = rude.open(rig.server());
    send_keys(&deaf.requests, &vec![instances_of("large", ""); 2000]);
    let before = rig.server().process.peak_memory();

    let one_too_many = rude.subscribe(rig.server(), &vec![instances_of("api", ""); MAX_SUBSCRIPTIONS + 1]);
    assert_has(&until("its stream is ended", || one_too_many.end()), &["8192 subscriptions at most"]);
    let confused = rude.subscribe(rig.server(), &[instances_of("api", "")]);
    let unknown = Subscription { id: 1, key: r#"{"of_a_later_release": 1}"#.into(), is_resumed: false };
    confused.requests.blocking_send(unknown).unwrap();
    soon("only the unknown key is refused", || confused.refusals().len() == 1 && confused.answer_count() == 1);

    let mut greedy = Vec::new();
    for round in 0..3 {
        let keys: Vec<_> = (0..6000).map(|index| instances_of(&format!("absent-{round}-{index}"), "")).collect();
        greedy.push(rude.subscribe(rig.server(), &keys));
    }
    soon("the service is past its limit", || greedy.iter().any(|stream| !stream.refusals().is_empty()));

    let _new = sidecar(&consul, &[rig.server()], "api", serving("new"));
    deregister(&consul, "api", old.port);
    within(5, "another sidecar gets a change", || only_reaches(&web, "new"));
    let _other = sidecar(&consul, &[rig.server()], "other", serving("other"));
    let newcomer = sidecar(&consul, &[rig.server()], "newcomer", calling("other"));
    assert_eq!(call(newcomer.local_port, ""), "other:");

    assert_eq!(streams_opened(&web), 1);
    load.assert_lossless();
    println!("from {before} to {} MiB", rig.server().process.peak_memory());
    drop((deaf, confused, greedy));
    soon("what they asked for is let go", || {
        rig.server().metric("moorline_discovery_consul_queries").is_some_and(|queries| queries < 20)
    });
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_replica_that_starts_without_consul_or_the_api_server_gives_no_answer() {
    let consul = Consul::start();
    let front_port = free_port();
    let front = Front::start(&consul, front_port);
    let values = json!({"consul": {"grpcPort": consul.grpc_port}});
    let mut rig = Rig::in_cluster(&Cluster::lab(), "blind", &front.url, values);
    let _api = sidecar(&consul, &[rig.server()], "api", serving("api"));
    let web = sidecar(&consul, &[rig.server()], "web", calling("api"));
    let load = Load::through([&web]);
    let identity = Identity::of(&consul, "probe");

    rig.deploy(&App::new("shop"));

    rig.server = None;
    drop(front);
    rig.start();
    assert!(identity.try_to_open(rig.server()).is_err());
    rig.server().await_metric("moorline_discovery_sidecars 1");
    rig.server().await_metric("moorline_discovery_sidecars_served 0");

    // This Consul gives a certificate, but no catalog.
    let failure = || http::Response::builder().status(500).body(b"No cluster leader".to_vec()).unwrap();
    let front =
        Front::answering(&consul, front_port, move |asked| asked.target.contains("/catalog/services").then(failure));
    let is_not_known_yet =
        |replica: &Server| identity.try_to_open(replica).is_err_and(|refusal| refusal.contains("not known yet"));
    soon("the replica says that it does not know yet", || is_not_known_yet(rig.server()));
    drop(front);
    let _front = Front::start(&consul, front_port);
    soon("the sidecar is back", || streams_opened(&web) == 2);

    let kubeconfig = std::fs::read_to_string(&rig.namespace.cluster.kubeconfig).unwrap();
    let elsewhere = rig.directory.path().join("kubeconfig");
    std::fs::write(&elsewhere, kubeconfig.replace("https://127.0.0.1:", "https://127.0.0.2:")).unwrap();
    rig.variables.push(("KUBECONFIG".into(), elsewhere.display().to_string()));
    let cut_off = rig.replica(free_port());
    soon("a replica without the API server says so too", || is_not_known_yet(&cut_off));
    assert_eq!(cut_off.status("readyz"), None);
    load.assert_lossless();
}

#[test]
#[ignore = "needs the lab: make test"]
fn sidecars_read_consul_themselves_while_only_their_replica_cannot() {
    let consul = Consul::start();
    let front_port = free_port();
    let front = Front::start(&consul, front_port);
    let values = json!({"consul": {"grpcPort": consul.grpc_port}});
    let rig = Rig::in_cluster(&Cluster::lab(), "cut-off", &front.url, values);
    let old = sidecar(&consul, &[rig.server()], "api", serving("old"));
    let web_front = Front::start(&consul, free_port());
    let web = Sidecar::start(&consul, "web", calling("api"), |command| {
        command.env("MOORLINE_DISCOVERY", rig.server().stream_address()).env("CONSUL_HTTP_ADDR", &web_front.url);
    });
    await_stream(&web);
    let load = Load::through([&web]);

    drop(front);
    let new = sidecar(&consul, &[rig.server()], "api", serving("new"));
    deregister(&consul, "api", old.port);
    within(5, "a change arrives", || only_reaches(&web, "new"));

    let _front = Front::start(&consul, front_port);
    let _newest = sidecar(&consul, &[rig.server()], "api", serving("newest"));
    // From here on, only the stream can bring this sidecar a change.
    drop(web_front);
    deregister(&consul, "api", new.port);
    soon("the stream brings changes again", || only_reaches(&web, "newest"));
    assert_eq!(streams_opened(&web), 1);
    load.assert_lossless();
}

#[test]
#[ignore = "needs the lab: make test"]
fn an_address_book_that_consul_loses_between_two_leaders_is_written_again_until_it_is_turned_off() {
    let consul = Consul::start();
    let values = json!({"connectInject": {"addressBook": true}});
    let mut rig = Rig::in_cluster(&Cluster::lab(), "book", &consul.url, values);
    let cluster = rig.namespace.cluster.clone();
    let lease_notes_it = || {
        let lease = cluster.send("GET", "/apis/coordination.k8s.io/v1/namespaces/book/leases/moorline", &Value::Null);
        lease.is_ok_and(|lease| lease["metadata"]["annotations"]["moorline.dev/address-book"] == "true")
    };
    let has_book = || !consul.instances("moorline-addresses").is_empty();
    let restart_with = |rig: &mut Rig, address_book: Value| {
        rig.server = None;
        rig.values["connectInject"]["addressBook"] = address_book;
        std::fs::write(rig.values_file(), rig.values.to_string()).unwrap();
        rig.start();
    };
    soon("the Lease notes the book", lease_notes_it);

    rig.server = None;
    consul.put("catalog/deregister", &json!({"Node": "k8s-addresses-moorline-book"}));
    assert!(!has_book());
    restart_with(&mut rig, "auto".into());
    soon("the book is back", has_book);

    restart_with(&mut rig, false.into());
    soon("the book and the note are gone", || !has_book() && !lease_notes_it());
}

#[test]
#[ignore = "needs the lab: make test"]
fn streams_hold_through_a_rotation_of_consuls_ca_and_open_again_after_it() {
    let consul = Consul::start();
    let mut rig = Rig::new("rotation", &consul);
    let old = sidecar(&consul, &[rig.server()], "api", serving("old"));
    let web = sidecar(&consul, &[rig.server()], "web", calling("api"));
    let load = Load::through([&web]);

    consul.rotate_ca();
    // The replica that starts now has a certificate of the new CA, and the sidecars may still have the old one's.
    rig.server = None;
    rig.start();
    soon("the sidecar is back", || streams_opened(&web) == 2);
    let _new = sidecar(&consul, &[rig.server()], "api", serving("new"));
    deregister(&consul, "api", old.port);
    within(5, "a change arrives", || only_reaches(&web, "new"));

    assert_eq!(web.stream(), "up");
    load.assert_lossless();
}

#[test]
#[ignore = "needs the lab: make test"]
fn when_consul_loses_its_data_callers_keep_their_instances_and_streams_return_under_the_new_ca() {
    let mut consul = Consul::start();
    let rig = Rig::new("amnesia", &consul);
    let proxy = serving("api");
    let api = sidecar(&consul, &[rig.server()], "api", proxy.clone());
    let web = sidecar(&consul, &[rig.server()], "web", calling("api"));
    let kept = connect(web.local_port).unwrap();
    let load = Load::through([&web]);

    consul.kill();
    rig.server().process.await_log("for sidecars; they try Consul themselves");
    assert_eq!(finish(kept, "kept"), "api:kept");
    load.assert_lossless();

    // The mesh has a new CA now, so calls can fail until both ends have new certificates.
    consul.restart_without_data();
    register_proxy(&consul, "api", api.port, proxy);
    soon("the sidecar has a new stream", || streams_opened(&web) >= 2 && web.stream() == "up");
    soon("calls arrive again", || only_reaches(&web, "api"));

    let _new = sidecar(&consul, &[rig.server()], "api", serving("new"));
    deregister(&consul, "api", api.port);
    within(5, "changes arrive, though Consul's index has fallen", || only_reaches(&web, "new"));
    assert_eq!(consul.get("catalog/services")["moorline-addresses"], Value::Null);
}
