//! The demo's two stories where there is no node. `make demo` shows what these print.

use moorline_tests::*;
use serde_json::Value;

pub fn start_pod(rig: &Rig, app: &App) -> (Value, Process) {
    rig.namespace.create(&app.service());
    let pod = rig.schedule(app, &app.name);
    print!("{}", run(&mut rig.container(&pod, 0)));
    let sidecar = Process::start(&mut rig.container(&pod, 1));
    sidecar.await_log("listeners are up");
    rig.set_ready(&app.name, true);
    (rig.await_gate(&app.name, "Registered"), sidecar)
}

#[test]
#[ignore = "needs the lab: make test"]
fn one_web_calls_api_unless_an_intention_denies_it() {
    let consul = Consul::start();
    let rig = Rig::new("shop", &consul);
    let local = free_port();
    let _api = start_pod(&rig, &App::new("api").annotated("connect-service-port", &echo("hello from api").to_string()));
    let _web = start_pod(&rig, &App::new("web").annotated("connect-service-upstreams", &format!("api:{local}")));
    assert_eq!([consul.health("web"), consul.health("api")].concat(), ["passing"; 4]);
    soon("web and api are passing in Consul, and web gets an answer over mTLS", || {
        call(local, "") == "hello from api:"
    });
    println!("web and api are passing in Consul, and web gets an answer over mTLS: {}", call(local, " hi"));

    let intention = consul.create_intention("web", "api", "deny");
    within(1, "a deny intention stops new connections", || call(local, "").is_empty());
    consul.delete(&intention);
    within(1, "removing it lets them through", || !call(local, "").is_empty());
}

#[test]
#[ignore = "needs the lab: make test"]
fn two_a_second_service_stops_the_pod_until_the_printed_command_is_run() {
    let consul = Consul::start();
    let rig = Rig::new("books", &consul);
    let app = App::new("ledger");
    rig.namespace.apply(&[app.service(), app.headless_service()]);
    let pod = rig.schedule(&app, "ledger-0");
    let mut init = Process::start(rig.container(&pod, 0).env("MOORLINE_CONFLICT_GRACE_SECONDS", "120"));
    init.await_log("in case this is resolved");
    let conflict = init.log();
    assert_has(
        &conflict,
        &["multiple Consul services registered for this pod", "ledger        ClusterIP", "ledger-peers  headless"],
    );
    assert!(consul.health("ledger").is_empty() && init.exit_code().is_none());

    println!("\n{conflict}$ {}", printed_fix(&conflict));
    rig.namespace.cluster.shell(printed_fix(&conflict));
    assert_eq!(init.await_exit(), 0);
    println!("{}", &init.log()[conflict.len()..]);
    let proxy_id = std::fs::read_to_string(rig.pod_directory(&pod).join("proxyid")).unwrap();
    assert_eq!(consul.instances("ledger-sidecar-proxy")[0]["Service"]["ID"], proxy_id);
    soon("the verdict's entry is gone", || consul.instances("moorline-blocked").is_empty());
}
