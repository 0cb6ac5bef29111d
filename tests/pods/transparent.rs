//! Redirected traffic, both ways.

use std::process::Command;

use moorline_tests::*;
use serde_json::{Value, json};

use crate::Stage;

fn hello(pod: &str, port: u16) -> String {
    format!("hello from {pod} port {port}\n")
}

#[test]
#[ignore = "needs the lab: make test"]
fn the_mesh_is_encrypted_outsiders_are_refused_and_the_rest_passes_through() {
    let stage = Stage::new("bridge");
    let vault = App::new("vault");
    let caller = App::worker("teller");
    let kiosk = App::new("kiosk").outside_the_mesh();
    let recluse = App::worker("recluse").annotated("moorline.dev/mesh-destinations-only", "true");
    stage.apply(&[vault.service(), kiosk.service()]);
    stage.start(&[&vault, &caller, &kiosk, &recluse]);

    let capture = Process::start(
        Command::new("sh")
            .args(["-c", &format!("exec tcpdump -lnAi pods0 --immediate-mode host {} >&2", stage.address("teller"))]),
    );
    capture.await_log("listening on");
    assert_eq!(stage.await_answer("teller", "http://vault"), hello("vault", 8080));
    let addresses = stage.get("pods/vault")["status"]["podIPs"].clone();
    for host in
        [text(&addresses[0]["ip"]).into(), format!("[{}]", text(&addresses[1]["ip"])), "vault.service.consul".into()]
    {
        assert_eq!(stage.await_answer("teller", &format!("http://{host}:8080")), hello("vault", 8080));
        assert_eq!(stage.fetch("kiosk", &format!("http://{host}:8080")), None);
    }
    assert_eq!(stage.await_answer("teller", "http://kiosk"), hello("kiosk", 8080));
    // The last call shows that the capture would have seen plaintext.
    capture.await_log("hello from kiosk");
    assert!(capture.log().contains("vault.default.dc1.internal") && !capture.log().contains("hello from vault"));

    assert_eq!(stage.fetch("kiosk", "http://vault"), None);
    assert!(stage.fetch("teller", "http://10.10.0.1:8500/v1/status/leader").is_some());
    assert_eq!(stage.await_answer("recluse", "http://vault"), hello("vault", 8080));
    assert_eq!(stage.fetch("recluse", "http://kiosk"), None);
    for unknown in ["10.244.0.250", "10.96.255.250"] {
        assert_eq!(stage.fetch("teller", &format!("http://{unknown}")), None);
        assert_has(
            &stage.log("teller", "moorline-sidecar"),
            &[&format!("{unknown}:80: it is in the cluster's ranges")],
        );
    }
    let explained =
        run(binary("moorline").args(["explain", "-n", "bridge", "teller"]).env("CONSUL_HTTP_ADDR", "127.0.0.1:8500"));
    assert_has(&explained, &["): outside the mesh", "): mTLS to vault on port 80: 1 of 1 instances passing"]);
}

#[test]
#[ignore = "needs the lab: make test"]
fn every_port_is_carried_but_only_the_registered_one_reaches_loopback() {
    let stage = Stage::new("ports");
    let depot = App::new("depot").running(&["lab-app", "serve", "127.0.0.1:8080", "9090", "127.0.0.1:9091", "9100"]);
    let depot = depot.annotated("transparent-proxy-exclude-inbound-ports", "9100:9110");
    let depot = depot.annotated("connect-service-upstreams", "depot:7000:local_bind_address=0.0.0.0");
    let direct =
        App::worker("direct").running(&["lab-app", "serve", "8080", "9090"]).annotated("transparent-proxy", "false");
    let clerk = App::worker("clerk");
    let stranger = App::new("stranger").outside_the_mesh();
    let mut first_only = service("depot-first", "depot");
    first_only["metadata"]["labels"][key("service-ignore")] = "true".into();
    first_only["spec"]["selector"]["statefulset.kubernetes.io/pod-name"] = "depot-0".into();
    first_only["spec"]["ports"] =
        json!([{"name": "a", "port": 80, "targetPort": 8080}, {"name": "b", "port": 90, "targetPort": 9090}]);
    stage.apply(&[depot.service(), first_only, depot.stateful_set(2)]);
    stage.start(&[&clerk, &stranger, &direct]);
    stage.await_ready("depot", 2);

    stage.await_answer("clerk", "http://depot-first");
    let calls = "for i in 1 2 3 4; do wget -qO- http://depot-first; wget -qO- http://depot-first:90; done";
    assert_eq!(stage.exec("clerk", calls).unwrap(), (hello("depot-0", 8080) + &hello("depot-0", 9090)).repeat(4));
    assert_eq!(stage.await_answer("depot-0", "http://depot-first:90"), hello("depot-0", 9090));

    let answers = |caller, pod, ports: &[u16]| -> Vec<u16> {
        let address = stage.address(pod);
        let answered = |port: &u16| {
            stage
                .fetch(caller, &format!("http://{address}:{port}"))
                .inspect(|said| assert_eq!(*said, hello(pod, *port)))
        };
        ports.iter().copied().filter(|port| answered(port).is_some()).collect()
    };
    assert_eq!(answers("clerk", "depot-1", &[8080, 9090, 9091, 9100, 7000, 15001, 20600]), [8080, 9090, 9100]);
    assert_eq!(answers("stranger", "depot-1", &[8080, 9090, 9100]), [9100]);
    assert_eq!(answers("clerk", "direct", &[8080, 9090]), [8080]);
    stage.consul.intend("clerk", "depot", "deny");
    soon("an intention covers every port", || answers("clerk", "depot-1", &[9090]).is_empty());
}

#[test]
#[ignore = "needs the lab: make test"]
fn exclusions_bypass_the_proxy_and_a_permissive_service_takes_both_kinds_of_caller() {
    let stage = Stage::new("exclusions");
    let open = App::worker("lenient")
        .running(&["lab-app", "serve", "8080", "9090"])
        .annotated("moorline.dev/mutual-tls", "permissive");
    stage.start(&[&App::worker("inside"), &open]);
    let address = stage.address("lenient");
    let excluding =
        |name, what, value: &str| App::worker(name).annotated(&format!("transparent-proxy-exclude-{what}"), value);
    let by_user = excluding("by-user", "uids", "1200-1300").with_spec("securityContext", json!({"runAsUser": 1256}));
    let by_port = excluding("by-port", "outbound-ports", "1, 8000:9999");
    let by_network = excluding("by-network", "outbound-cidrs", &format!("2001:db8::/32,{address}"));
    stage.start(&[&by_user, &by_port, &by_network]);

    // The intention stops whoever goes through the mesh, and so shows who does not.
    let reaches = |caller| [8080, 9090].map(|port| stage.fetch(caller, &format!("http://{address}:{port}")).is_some());
    soon("the mesh gets in", || reaches("inside") == [true; 2]);
    stage.consul.intend("*", "lenient", "deny");
    soon("the mesh is denied", || reaches("inside") == [false; 2]);
    assert_eq!(["by-user", "by-port", "by-network"].map(reaches), [[true; 2]; 3]);
}

#[test]
#[ignore = "needs the lab: make test"]
fn probes_of_every_kind_reflect_the_app_and_open_nothing_else() {
    let stage = Stage::new("probes");
    let headers = json!([{"name": "X-Probe", "value": "yes"}]);
    let handlers = [
        ("8080", "httpGet", json!({"port": "http", "path": "/probe?deep=1", "httpHeaders": headers})),
        ("tls:8443", "httpGet", json!({"port": 8443, "scheme": "HTTPS"})),
        ("grpc:9000", "grpc", json!({"port": 9000, "service": "deep"})),
        ("7000", "tcpSocket", json!({"port": 7000})),
    ];
    let containers = handlers.iter().enumerate().map(|(index, (port, kind, handler))| {
        let command = format!("lab-app serve {port} & echo $! >/tmp/pid; exec sleep 600");
        let mut container = json!({"name": format!("c{index}"), "image": "busybox:lab", "command": ["sh", "-c", command],
            "readinessProbe": {*kind: handler, "periodSeconds": 1, "failureThreshold": 1, "timeoutSeconds": 5}});
        container["ports"] = if index == 0 { json!([{"name": "http", "containerPort": 8080}]) } else { Value::Null };
        container
    });
    let app = App::worker("probed").with_spec("containers", containers.collect());
    stage.start(&[&app.with_spec("terminationGracePeriodSeconds", 1.into()), &App::new("snoop").outside_the_mesh()]);
    assert_eq!(stage.fetch("snoop", &format!("http://{}:20400/admin", stage.address("probed"))).unwrap(), "");

    for (index, fault) in ["touch /tmp/unready"; 3].into_iter().chain(["kill $(cat /tmp/pid)"]).enumerate() {
        run(&mut stage.kubectl(&["exec", "probed", "-c", &format!("c{index}"), "--", "sh", "-c", fault]));
        soon("just that container turns unready", || {
            let pod = stage.get("pods/probed");
            items(&pod["status"]["containerStatuses"])
                .iter()
                .map(|status| status["ready"] == true)
                .eq((0..4).map(|other| other > index))
        });
    }
}

#[test]
#[ignore = "needs the lab: make test"]
fn etcd_forms_a_quorum_inside_the_mesh() {
    let stage = Stage::new("quorum");
    stage.apply(&App::new("quorum").etcd());
    stage.start(&[&App::worker("voter")]);
    stage.await_ready("quorum", 3);
    stage.assert_etcd_serves("voter", "quorum");
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_rerun_of_connect_init_leaves_the_same_rules() {
    let stage = Stage::new("rerun");
    stage.start(&[&App::worker("again")
        .running(&["lab-app", "serve", "8123"])
        .annotated("transparent-proxy-exclude-uids", "7")]);
    let pod = stage.get("pods/again");
    let found = run(Command::new("pgrep").args(["--newest", "--full", "--exact", "lab-app serve 8123"]));
    let pid = found.trim();
    let rules = || run(Command::new("nsenter").args(["--net", "--target", pid, "nft", "list", "ruleset"]));
    let before = rules();
    assert_has(&before, &["table inet moorline", "redirect to :15001", "redirect to :20000"]);

    let directory = tempfile::TempDir::new().unwrap();
    let mut rerun = Command::new("nsenter");
    rerun
        .args(["--net", "--target", pid, "setpriv", "--regid=5996", "--clear-groups"])
        .arg(binary("connect-init").get_program());
    rerun
        .envs(variables_of(&pod, 0))
        .env("CONSUL_HTTP_ADDR", "10.10.0.1:8500")
        .env("MOORLINE_DATA_DIR", directory.path());
    run(&mut rerun);
    // Outside the pod's files, it finds another name server.
    let but_dns = |rules: String| rules.lines().filter(|line| !line.contains(":8600")).collect::<String>();
    assert_eq!(but_dns(rules()), but_dns(before));
}
