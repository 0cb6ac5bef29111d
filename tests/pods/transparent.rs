//! Redirected traffic, both ways.

use std::process::Command;

use moorline_tests::*;
use serde_json::{Value, json};

use crate::{DATABASE, Stage, hello};

#[test]
#[ignore = "needs the lab: make test"]
fn a_call_into_the_mesh_is_encrypted_at_every_address_and_an_outsider_is_refused() {
    let stage = Stage::new("bridge");
    let vault = App::new("vault");
    let caller = App::worker("teller");
    let kiosk = App::new("kiosk").outside_the_mesh();
    stage.apply(&[vault.service(), kiosk.service()]);
    stage.start(&[&vault, &caller, &kiosk]);

    let capture = Process::start(
        Command::new("sh")
            .args(["-c", &format!("exec tcpdump -lnAi pods0 --immediate-mode host {} >&2", stage.address("teller"))]),
    );
    capture.await_log("listening on");
    assert_eq!(stage.await_answer("teller", "http://vault"), hello("vault", 8080));
    let addresses = stage.get("pods/vault")["status"]["podIPs"].clone();
    let ipv4 = text(&addresses[0]["ip"]);
    let ipv6 = format!("[{}]", text(&addresses[1]["ip"]));
    for host in [ipv4, &ipv6, "vault.service.consul"] {
        assert_eq!(stage.await_answer("teller", &format!("http://{host}:8080")), hello("vault", 8080));
        assert_eq!(stage.fetch("kiosk", &format!("http://{host}:8080")), None);
    }
    assert_eq!(stage.await_answer("teller", "http://kiosk"), hello("kiosk", 8080));
    // The last call shows that the capture would have seen plaintext.
    capture.await_log("hello from kiosk");
    assert!(capture.log().contains("vault.default.dc1.internal") && !capture.log().contains("hello from vault"));

    assert_eq!(stage.fetch("kiosk", "http://vault"), None);

    let explained =
        run(binary("moorline").args(["explain", "-n", "bridge", "teller"]).env("CONSUL_HTTP_ADDR", "127.0.0.1:8500"));
    assert_has(&explained, &["its sidecar has its discovery stream"]);
    assert_has(&explained, &["): outside the mesh", "): mTLS to vault on port 80: 1 of 1 instances passing"]);
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_call_out_of_the_cluster_passes_and_one_to_an_unknown_address_inside_is_refused() {
    let stage = Stage::new("unknown-addresses");
    stage.start(&[&App::worker("wanderer")]);

    stage.await_answer("wanderer", "http://10.10.0.1:8500/v1/status/leader");
    // One is in the pods' range, and one in the Services'.
    for unknown in ["10.244.0.250", "10.96.255.250"] {
        assert_eq!(stage.fetch("wanderer", &format!("http://{unknown}")), None);
        assert_has(
            &stage.log("wanderer", "moorline-sidecar"),
            &[&format!("{unknown}:80: it is in the cluster's ranges")],
        );
    }
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_name_server_and_an_outside_range_are_reached_though_they_lie_in_the_clusters_ranges() {
    const NAME_SERVER: &str = "10.96.0.53";
    /// Asks for the address of `consul.default.svc.cluster.local`, with the length in front that TCP needs.
    const QUERY: &str = r"\0\62\0\1\1\0\0\1\0\0\0\0\0\0\6consul\7default\3svc\7cluster\5local\0\0\1\0\1";

    let stage = Stage::new("shared-range");
    for address in [NAME_SERVER, DATABASE] {
        stage.cluster.shell(&format!("ip address replace {address}/32 dev node0"));
    }
    let port = free_port();
    let database = App::new("database").outside_the_mesh().running(&["lab-app", "serve", &port.to_string()]);
    let database = database.with_spec("hostNetwork", true.into()).with_container("ports", json!([]));
    let settings = json!({"nameservers": [NAME_SERVER], "searches": ["cluster.local"], "options": [{"name": "ndots", "value": "5"}]});
    let client = App::worker("client").with_spec("dnsPolicy", "None".into()).with_spec("dnsConfig", settings);
    stage.start(&[&database, &client]);

    assert_has(&stage.await_answer("client", &format!("http://{DATABASE}:{port}")), &["hello from"]);
    assert_eq!(stage.fetch("client", &format!("http://{NAME_SERVER}:{port}")), None);
    let answer = stage.exec("client", &format!("printf '{QUERY}' | nc {NAME_SERVER} 53")).unwrap();
    assert_has(&answer, &["cluster"]);
}

#[test]
#[ignore = "needs the lab: make test"]
fn consuls_mesh_entry_closes_the_way_out_and_its_mutual_tls_mode_opens_the_registered_port() {
    if !consul_is_at_least(1, 16) {
        return println!("NOT RUN: this test needs LAB_CONSUL to be Consul 1.16 or later");
    }
    let stage = Stage::alone("mesh-entry");
    let open = App::new("open").running(&["lab-app", "serve", "8080", "9090"]);
    let strict = App::worker("strict").annotated("moorline.dev/mutual-tls", "strict");
    stage.apply(&[open.service()]);
    stage.start(&[&open, &strict, &App::new("outsider").outside_the_mesh()]);
    let reaches =
        |caller, pod, port: u16| stage.fetch(caller, &format!("http://{}:{port}", stage.address(pod))).is_some();
    assert!(reaches("strict", "outsider", 8080) && !reaches("outsider", "open", 8080));

    let entry = json!({"Kind": "mesh", "AllowEnablingPermissiveMutualTLS": true, "TransparentProxy": {"MeshDestinationsOnly": true}});
    stage.consul.put("config", &entry);
    for name in ["strict", "open"] {
        stage.consul.put("config", &json!({"Kind": "service-defaults", "Name": name, "MutualTLSMode": "permissive"}));
    }
    within(5, "the way out is closed", || !reaches("strict", "outsider", 8080));
    within(5, "the registered port is open", || reaches("outsider", "open", 8080));
    assert!(
        reaches("strict", "open", 8080) && !reaches("outsider", "open", 9090) && !reaches("outsider", "strict", 8080)
    );

    for path in ["service-defaults/open", "service-defaults/strict", "mesh/mesh"] {
        stage.consul.delete(&format!("config/{path}"));
    }
    within(5, "both are as before", || reaches("strict", "outsider", 8080) && !reaches("outsider", "open", 8080));
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_pod_with_mesh_destinations_only_calls_nothing_outside_the_mesh() {
    let stage = Stage::new("mesh-only");
    let cloister = App::new("cloister");
    let market = App::new("market").outside_the_mesh();
    let recluse = App::worker("recluse").annotated("moorline.dev/mesh-destinations-only", "true");
    stage.apply(&[cloister.service(), market.service()]);
    stage.start(&[&cloister, &market, &recluse]);

    assert_eq!(stage.await_answer("recluse", "http://cloister"), hello("cloister", 8080));
    assert_eq!(stage.await_answer("cloister", "http://market"), hello("market", 8080));
    assert_eq!(stage.fetch("recluse", "http://market"), None);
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

    let open_ports = |caller, pod, ports: &[u16]| -> Vec<u16> {
        let address = stage.address(pod);
        let mut answering = Vec::new();
        for &port in ports {
            if let Some(answer) = stage.fetch(caller, &format!("http://{address}:{port}")) {
                assert_eq!(answer, hello(pod, port));
                answering.push(port);
            }
        }
        answering
    };
    assert_eq!(open_ports("clerk", "depot-1", &[8080, 9090, 9091, 9100, 7000, 15001, 20600]), [8080, 9090, 9100]);
    assert_eq!(open_ports("stranger", "depot-1", &[8080, 9090, 9100]), [9100]);
    assert_eq!(open_ports("clerk", "direct", &[8080, 9090]), [8080]);
    stage.consul.create_intention("clerk", "depot", "deny");
    soon("an intention covers every port", || open_ports("clerk", "depot-1", &[9090]).is_empty());
}

#[test]
#[ignore = "needs the lab: make test"]
fn each_kind_of_exclusion_reaches_a_permissive_service_without_the_proxy() {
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
    stage.consul.create_intention("*", "lenient", "deny");
    soon("the mesh is denied", || reaches("inside") == [false; 2]);
    assert_eq!(["by-user", "by-port", "by-network"].map(reaches), [[true; 2]; 3]);
}

#[test]
#[ignore = "needs the lab: make test"]
fn probes_of_every_kind_reflect_the_app_and_open_nothing_else() {
    struct Probed {
        /// The argument of `lab-app serve`.
        serves: &'static str,
        kind: &'static str,
        handler: Value,
        /// A shell line that makes the probe fail.
        fault: &'static str,
    }
    let stage = Stage::new("probes");
    let headers = json!([{"name": "X-Probe", "value": "yes"}]);
    let turn_unready = "touch /tmp/unready";
    let cases = [
        Probed {
            serves: "8080",
            kind: "httpGet",
            handler: json!({"port": "http", "path": "/probe?deep=1", "httpHeaders": headers}),
            fault: turn_unready,
        },
        Probed {
            serves: "tls:8443",
            kind: "httpGet",
            handler: json!({"port": 8443, "scheme": "HTTPS"}),
            fault: turn_unready,
        },
        Probed {
            serves: "grpc:9000",
            kind: "grpc",
            handler: json!({"port": 9000, "service": "deep"}),
            fault: turn_unready,
        },
        Probed { serves: "7000", kind: "tcpSocket", handler: json!({"port": 7000}), fault: "kill $(cat /tmp/pid)" },
    ];
    let mut containers = Vec::new();
    for (index, case) in cases.iter().enumerate() {
        let command = format!("lab-app serve {} & echo $! >/tmp/pid; exec sleep 600", case.serves);
        let probe = json!({case.kind: case.handler, "periodSeconds": 1, "failureThreshold": 1, "timeoutSeconds": 5});
        let mut container = json!({"name": format!("c{index}"), "image": "busybox:lab", "readinessProbe": probe});
        container["command"] = json!(["sh", "-c", command]);
        containers.push(container);
    }
    containers[0]["ports"] = json!([{"name": "http", "containerPort": 8080}]);
    let app = App::worker("probed").with_spec("containers", containers.into());
    stage.start(&[&app.with_spec("terminationGracePeriodSeconds", 1.into()), &App::new("snoop").outside_the_mesh()]);
    assert_eq!(stage.fetch("snoop", &format!("http://{}:20400/admin", stage.address("probed"))).unwrap(), "");

    let mut expected = [true; 4];
    for (index, case) in cases.iter().enumerate() {
        run(&mut stage.kubectl(&["exec", "probed", "-c", &format!("c{index}"), "--", "sh", "-c", case.fault]));
        expected[index] = false;
        soon("just that container turns unready", || {
            let pod = stage.get("pods/probed");
            let statuses = items(&pod["status"]["containerStatuses"]);
            let is_ready: Vec<bool> = statuses.iter().map(|status| status["ready"] == true).collect();
            is_ready == expected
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
    let is_for_dns = |line: &str| line.contains(":8600") || line.contains("notrack");
    let without_dns = |rules: String| rules.lines().filter(|line| !is_for_dns(line)).collect::<String>();
    assert_eq!(without_dns(rules()), without_dns(before));
}
