//! What injection keeps of a workload, and the warnings about what it cannot keep.

use moorline_model::{
    annotations::settings::{self, Settings, Size},
    checks::assess,
    finding::{Code, Verdict},
    kubernetes::{
        Pod, Service,
        workload::{self, Workload},
    },
};
use serde_json::{Value, json};

use crate::{config, judge};

/// A pod of `orders` that asks for injection. `app` are further fields of its one container, and `spec` of its spec.
fn pod(annotations: &[(&str, &str)], mut app: Value, mut spec: Value) -> Pod {
    app["name"] = "orders".into();
    if app["ports"].is_null() {
        app["ports"] = json!([{"name": "api", "containerPort": 7000}]);
    }
    spec["containers"] = json!([app]);
    let mut pod = workload::read_pod(&json!({"spec": spec}), "").expect("a pod");
    pod.metadata = crate::pod(annotations).metadata;
    pod
}

fn settings_of(pod: &Pod, values: Value) -> Settings {
    let read = settings::read(pod, None, &config(values));
    assert_eq!(read.findings, []);
    read.settings
}

fn codes(pod: &Pod, services: &[&str], values: Value) -> Vec<Code> {
    judge(pod, services, &config(values)).findings.iter().map(|finding| finding.code).collect()
}

fn equal(cpu: &str, memory: &str) -> Value {
    json!({"requests": {"cpu": cpu, "memory": memory}, "limits": {"cpu": cpu, "memory": memory}})
}

#[test]
fn a_guaranteed_pod_gets_containers_whose_requests_equal_their_limits() {
    let two_spellings =
        json!({"requests": {"cpu": 0.3, "memory": "1Gi"}, "limits": {"cpu": "300m", "memory": "1024Mi"}});
    let only_limits = json!({"limits": {"cpu": 1, "memory": "1Gi"}});
    for resources in [two_spellings, only_limits] {
        let guaranteed = |annotations| pod(annotations, json!({"resources": resources}), json!({}));
        let sidecar = |annotations, values| json!(settings_of(&guaranteed(annotations), values).sidecar_size);
        let of_chart = json!({"requests": {"cpu": "5m"}, "limits": {"cpu": "100m"}});

        assert_eq!(sidecar(&[], json!({})), equal("250m", "128Mi"));
        assert_eq!(sidecar(&[("sidecar-proxy-memory-request", "1Gi")], json!({})), equal("250m", "1Gi"));
        assert_eq!(
            sidecar(&[], json!({"connectInject": {"sidecarProxy": {"resources": of_chart}}})),
            equal("100m", "128Mi")
        );
        assert!(Size::of_init_container(&Default::default(), &guaranteed(&[])).is_guaranteed());
    }
}

#[test]
fn one_container_without_limits_makes_a_pod_burstable_already() {
    let burstable = pod(&[], json!({"resources": equal("1", "1Gi")}), json!({"initContainers": [{"name": "first"}]}));
    assert_eq!(json!(settings_of(&burstable, json!({})).sidecar_size)["requests"]["cpu"], "10m");
}

#[test]
fn a_pod_with_resources_of_its_own_gets_only_what_its_annotations_ask_for() {
    let shared = pod(&[("sidecar-proxy-memory-limit", "64Mi")], json!({}), json!({"resources": equal("1", "1Gi")}));
    assert_eq!(json!(settings_of(&shared, json!({})).sidecar_size), json!({"limits": {"memory": "64Mi"}}));
    assert_eq!(json!(Size::of_init_container(&Default::default(), &shared)), json!({}));
}

#[test]
fn a_windows_pod_is_left_alone_unless_it_asks_and_is_then_refused() {
    let terms = json!([{"matchExpressions": [{"key": "kubernetes.io/os", "operator": "In", "values": ["windows"]}]}]);
    let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
    let affinity = json!({"affinity": {"nodeAffinity": required}});
    for spec in [json!({"os": {"name": "windows"}}), json!({"nodeSelector": {"kubernetes.io/os": "windows"}}), affinity]
    {
        let by_default = config(json!({"connectInject": {"default": true}}));
        let verdict = |pod: &Pod| judge(pod, &["orders"], &by_default).verdict;
        let mut windows = pod(&[], json!({}), spec);
        assert_eq!(verdict(&windows), Verdict::Invalid);

        windows.metadata.annotations.clear();
        assert_eq!(verdict(&windows), Verdict::NotInjected);

        windows.metadata.annotations.insert("moorline.dev/depends-on".into(), "db".into());
        assert_eq!(verdict(&windows), Verdict::Invalid);
    }
}

#[test]
fn merging_goes_where_the_pod_says_and_to_the_apps_port_only_if_the_pod_itself_asks() {
    let merged = |annotations: &[(&str, &str)], ports: Value| {
        let values = json!({"connectInject": {"metrics": {"defaultEnabled": true, "defaultEnableMerging": true}}});
        let app = settings_of(&pod(annotations, json!({"ports": ports}), json!({})), values).scrape?.app?;
        Some(format!("{}{}{}", if app.tls { "tls:" } else { "" }, app.port, app.path))
    };
    let redis = || json!([{"containerPort": 6379}]);
    let with_exporter = || json!([{"containerPort": 6379}, {"name": "metrics", "containerPort": 9121}]);
    let stated = [("prometheus.io/port", "9000"), ("prometheus.io/path", "stats"), ("prometheus.io/scheme", "https")];

    assert_eq!(merged(&[], redis()), None);
    assert_eq!(merged(&[("prometheus.io/scrape", "false")], with_exporter()), None);
    assert_eq!(merged(&[], with_exporter()).as_deref(), Some("9121/metrics"));
    assert_eq!(merged(&stated, with_exporter()).as_deref(), Some("tls:9000/stats"));
    assert_eq!(merged(&[stated[0], ("service-metrics-port", "9001")], redis()).as_deref(), Some("9001/metrics"));
    assert_eq!(merged(&[("enable-metrics-merging", "true")], redis()).as_deref(), Some("6379/metrics"));
}

#[test]
fn before_mesh_names_the_first_init_containers_and_none_that_runs_on() {
    let spec = json!({"initContainers": [{"name": "a"}, {"name": "b"}, {"name": "c", "restartPolicy": "Always"}]});
    let read = |names| {
        settings::read(&pod(&[("moorline.dev/before-mesh", names)], json!({}), spec.clone()), None, &config(json!({})))
    };
    assert_eq!(read("b, a").settings.before_mesh, 2);
    for (names, cause) in [("b", "name a too"), ("a,b,c", "c runs on"), ("orders", "this pod's init containers")] {
        assert!(read(names).findings[0].message.contains(cause), "{names}");
    }
}

#[test]
fn under_a_cni_plugin_a_container_before_the_mesh_needs_a_user_of_its_own() {
    let read = |user: Value| {
        let spec = json!({"securityContext": {"runAsUser": 1000},
            "initContainers": [{"name": "a", "securityContext": {"runAsUser": user}}]});
        let values = json!({"connectInject": {"cni": {"enabled": true}}});
        settings::read(&pod(&[("moorline.dev/before-mesh", "a")], json!({}), spec), None, &config(values))
    };
    for shared in [Value::Null, json!(1000), json!(0)] {
        assert!(read(shared).findings[0].fix.contains("runAsUser"));
    }
    assert!(read(json!(1001)).settings.redirect.unwrap().exempts_user(1001));
}

#[test]
fn only_a_wait_for_a_redirected_port_draws_a_warning() {
    let is_warned = |script: &str, annotations: &[(&str, &str)]| {
        let spec = json!({"initContainers": [{"name": "wait", "command": ["bash", "-euc"], "args": [script]}]});
        codes(&pod(annotations, json!({}), spec), &["orders"], json!({})) == [Code::PortWait]
    };
    for wait in [
        "until nc -w 2 db 5432 -e true; do sleep 1; done",
        "for i in 1 2 3; do /usr/bin/nc -vz $HOST $PORT && exit; done",
        "while ! (echo >/dev/tcp/db/5432); do sleep 1; done",
        "./wait-for-it.sh db:5432 -- migrate",
        "dockerize -wait tcp://db:5432",
        "wait4x tcp db:5432",
        "timeout 2 bash -c '</dev/tcp/db/5432'",
        "nc -w 2 db 5432 < /dev/null || exit 1",
        "until socat - TCP:db:5432; do sleep 1; done",
        "until curl telnet://db:5432; do sleep 1; done",
        "/wait && migrate",
        "hostname=db; until nc -z $hostname 5432; do sleep 1; done",
        "until nc -zv db 5432 | grep open; do sleep 1; done",
        "for i in $(seq 60); do nc -w1 db 5432 && exit; done",
    ] {
        assert!(is_warned(wait, &[]), "{wait}");
    }
    for other in [
        "until nslookup db; do sync; done",
        "until pg_isready -h db; do sleep 1; done",
        "while true; do nc -l -p 80; done",
        "until nc -z localhost 80; do sleep 1; done",
        "dockerize -wait http://api/health",
        "until echo ruok | nc zk 2181 | grep imok; do sleep 1; done",
        "nc -z \\\n localhost 80",
        "nc -z ${MY_POD_IP} 80",
        "for i in 1 2; do echo open TCP: $i; done",
    ] {
        assert!(!is_warned(other, &[]), "{other}");
    }
    for way_out in [
        ("moorline.dev/before-mesh", "wait"),
        ("transparent-proxy-exclude-outbound-ports", "5432"),
        ("transparent-proxy", "false"),
    ] {
        assert!(!is_warned("nc -z db 5432", &[way_out]), "{way_out:?}");
    }
}

#[test]
fn each_fix_for_outside_callers_ends_the_warning() {
    let assess = |annotations: &[(&str, &str)]| -> assess::Assessment {
        judge(&pod(annotations, json!({}), json!({})), &["orders-public"], &config(json!({})))
    };
    let finding = &assess(&[("transparent-proxy-exclude-inbound-ports", "9100")]).findings[0];
    assert!(finding.code == Code::OutsideCallers && finding.fix.contains("exclude-inbound-ports: \"9100,7000\""));
    for fix in [("transparent-proxy-exclude-inbound-ports", "9100,7000"), ("moorline.dev/mutual-tls", "permissive")] {
        assert_eq!(assess(&[fix]).findings, []);
    }
}

#[test]
fn the_exclusion_in_a_fix_has_every_port_or_is_left_out() {
    let fix_for = |ports: Vec<u16>| {
        let ports: Value = ports.into_iter().map(|port| json!({"containerPort": port})).collect();
        let on_two_networks = pod(&[("k8s.v1.cni.cncf.io/networks", "storage")], json!({"ports": ports}), json!({}));
        judge(&on_two_networks, &["orders"], &config(json!({}))).findings.remove(0).fix
    };
    assert!(fix_for((7000..=7100).chain([9000]).collect()).contains("exclude-inbound-ports: \"7000:7100,9000\""));
    assert!(!fix_for((7000..7200).step_by(2).collect()).contains("exclude-inbound-ports"));
}

#[test]
fn a_node_port_counts_however_many_services_are_alike() {
    let service = |name: String, kind: &str| -> Service {
        serde_json::from_value(json!({"metadata": {"name": name}, "spec": {"type": kind}})).unwrap()
    };
    let mut alike: Vec<Service> = (0..1000).map(|number| service(format!("a{number}"), "ClusterIP")).collect();
    alike.push(service("z".into(), "NodePort"));
    let decisive = assess::decisive_services(alike.iter().collect());
    assert_eq!((decisive.len(), decisive[64].name()), (65, "z"));
}

#[test]
fn a_short_grace_period_draws_a_warning_only_where_the_delay_takes_from_it_unasked() {
    let is_warned = |grace: u32, annotations: &[(&str, &str)], app: Value| {
        let pod = pod(annotations, app, json!({"terminationGracePeriodSeconds": grace}));
        codes(&pod, &["orders"], json!({})) == [Code::ShortGracePeriod]
    };
    assert!(is_warned(10, &[], json!({})));
    assert!(!is_warned(30, &[], json!({})) && !is_warned(1, &[], json!({})));
    assert!(!is_warned(10, &[], json!({"lifecycle": {"preStop": {"exec": {}}}})));
    assert!(!is_warned(13, &[("moorline.dev/shutdown-delay-seconds", "3")], json!({})));
}

#[test]
fn only_a_redirected_pod_under_gvisor_draws_a_warning() {
    let is_warned = |runtime_class: &str, annotations: &[(&str, &str)]| {
        let pod = pod(annotations, json!({}), json!({"runtimeClassName": runtime_class}));
        codes(&pod, &["orders"], json!({})) == [Code::SandboxRuntime]
    };
    assert!(is_warned("gvisor", &[]));
    assert!(!is_warned("nvidia", &[]) && !is_warned("gvisor", &[("transparent-proxy", "false")]));
}

#[test]
fn only_a_probe_that_is_not_moved_draws_a_warning() {
    let probed = |annotations: &[(&str, &str)]| {
        let app = json!({"readinessProbe": {"tcpSocket": {"port": "api"}}});
        codes(&pod(annotations, app, json!({})), &["orders"], json!({}))
    };
    let envoy = ("moorline.dev/sidecar", "dataplane");
    assert_eq!(probed(&[]), []);
    assert_eq!(probed(&[("transparent-proxy-overwrite-probes", "false")]), [Code::KubeletRefused]);
    assert_eq!(probed(&[envoy]), [Code::KubeletRefused]);
    assert_eq!(probed(&[envoy, ("transparent-proxy-exclude-inbound-ports", "api")]), []);
}

#[test]
fn a_pod_whose_dns_settings_cannot_find_consul_draws_a_warning() {
    let is_warned = |address: &str, spec: Value| {
        let pod = pod(&[("transparent-proxy", "false")], json!({}), spec);
        codes(&pod, &["orders"], json!({"consul": {"address": address}})) == [Code::DnsPolicy]
    };
    let [short, full] = ["http://consul.consul.svc:8500", "https://consul.consul.svc.cluster.local:8501"];
    let own = |searches: &[&str]| json!({"dnsPolicy": "None", "dnsConfig": {"searches": searches}});

    assert!(is_warned(short, json!({"dnsPolicy": "Default"})) && is_warned(full, json!({"hostNetwork": true})));
    assert!(is_warned(short, own(&["corp.example"])));
    assert!(!is_warned(short, own(&["cluster.local"])) && !is_warned(full, own(&[])));
    assert!(!is_warned(short, json!({"hostNetwork": true, "dnsPolicy": "ClusterFirstWithHostNet"})));
    assert!(!is_warned("http://consul.corp.example:8500", json!({"dnsPolicy": "Default"})));
}

#[test]
fn a_limit_range_moves_the_defaults_but_not_what_the_pod_asks_for() {
    let range = json!({"spec": {"limits": [{"type": "Pod", "max": {"cpu": "1m"}},
        {"type": "Container", "max": {"cpu": "500m"}, "min": {"memory": "32Mi"}, "maxLimitRequestRatio": {"cpu": "4"}}]}});
    let ranges = [serde_json::from_value(range).unwrap()];
    let fitted = |annotations| {
        let mut size = settings_of(&pod(annotations, json!({}), json!({})), json!({})).sidecar_size;
        size.fit(&ranges);
        json!(size)
    };
    assert_eq!(
        fitted(&[]),
        json!({"requests": {"cpu": "125m", "memory": "32Mi"}, "limits": {"cpu": "500m", "memory": "128Mi"}})
    );
    assert_eq!(fitted(&[("sidecar-proxy-cpu-limit", "2")])["limits"]["cpu"], "2");
}

#[test]
fn a_port_of_the_sidecars_cannot_be_registered_as_the_apps() {
    let on_port = |port| codes(&pod(&[("connect-service-port", port)], json!({}), json!({})), &["orders"], json!({}));
    assert_eq!(on_port("15001"), [Code::InvalidAnnotation]);
    assert_eq!(on_port("15002"), []);
}

#[test]
fn the_fix_for_prometheus_never_leaves_merging_to_guess_the_port() {
    let fix_for = |annotations: &[(&str, &str)], of_service: &[(&str, &str)]| {
        let redis = pod(annotations, json!({"ports": [{"containerPort": 6379}, {"containerPort": 9121}]}), json!({}));
        let mut service = crate::service("orders");
        for (key, value) in of_service {
            service.metadata.annotations.insert((*key).into(), (*value).into());
        }
        let mut assessment = assess::workload(&Workload::of_pod(redis), None, |_| vec![&service], &config(json!({})));
        assessment.findings.remove(0).fix
    };
    let scraped = ("prometheus.io/scrape", "true");
    assert!(fix_for(&[scraped], &[]).contains("service-metrics-port: PORT"));

    let fix = fix_for(
        &[],
        &[scraped, ("prometheus.io/port", "9121"), ("prometheus.io/path", "/stats"), ("prometheus.io/scheme", "https")],
    );
    for part in [
        "prometheus.io/scheme: https",
        "from the Service",
        "service-metrics-port: \"9121\"",
        "service-metrics-path: \"/stats\"",
    ] {
        assert!(fix.contains(part), "{fix}");
    }
}

#[test]
fn only_a_check_of_datadogs_that_calls_the_pod_draws_a_warning() {
    let warnings = |key, text| codes(&pod(&[(key, text)], json!({}), json!({})), &["orders"], json!({}));
    assert_eq!(warnings("ad.datadoghq.com/orders.checks", r#"{"host": "%%host%%"}"#), [Code::OutsideCallers]);
    assert_eq!(warnings("ad.datadoghq.com/orders.logs", r#"[{"source": "java"}]"#), []);
}

#[test]
fn a_namespace_that_asks_for_another_mesh_draws_a_warning_unless_the_pod_stays_out_of_that() {
    let is_warned = |of_namespace: Value, annotations: &[(&str, &str)]| {
        let namespace = serde_json::from_value(json!({"name": "shop", "labels": of_namespace})).unwrap();
        let workload = Workload::of_pod(pod(annotations, json!({}), json!({})));
        let service = crate::service("orders");
        let assessment = assess::workload(&workload, Some(&namespace), |_| vec![&service], &config(json!({})));
        assessment.findings.iter().any(|finding| finding.code == Code::OtherInjector)
    };
    for (key, on, way_out) in [
        ("istio-injection", "enabled", ("sidecar.istio.io/inject", "false")),
        ("istio.io/rev", "canary", ("sidecar.istio.io/inject", "false")),
        ("istio.io/dataplane-mode", "ambient", ("istio.io/dataplane-mode", "none")),
        ("linkerd.io/inject", "enabled", ("linkerd.io/inject", "disabled")),
    ] {
        assert!(is_warned(json!({key: on}), &[]), "{key}");
        assert!(!is_warned(json!({key: on}), &[way_out]), "{key}");
    }
}

#[test]
fn a_wait_is_offered_only_the_fixes_that_would_be_accepted() {
    let wait = json!({"name": "wait", "command": ["nc", "-z", "db", "5432"]});
    let fix = |app: Value, init_containers: Value, has_cni_plugin: bool| {
        let pod = pod(&[], app, json!({"initContainers": init_containers}));
        let values = json!({"connectInject": {"cni": {"enabled": has_cni_plugin}}});
        judge(&pod, &["orders"], &config(values)).findings.remove(0).fix
    };
    assert!(fix(json!({}), json!([{"name": "a"}, wait]), false).ends_with("before-mesh: a,wait"));
    assert!(fix(json!({}), json!([wait]), true).contains("runAsUser"));
    assert!(!fix(json!({}), json!([{"name": "a", "restartPolicy": "Always"}, wait]), false).contains("before-mesh"));
    assert!(!fix(json!({"startupProbe": {"exec": wait}}), json!([]), false).contains("before-mesh"));
}

#[test]
fn only_the_port_that_a_check_of_datadogs_names_is_to_be_opened() {
    for check in [r#"{"url": "http://%%host%%:9090/metrics"}"#, r#"{"host": "%%host%%", "port": "9090"}"#] {
        let checked = pod(&[("ad.datadoghq.com/orders.instances", check)], json!({}), json!({}));
        let fix = judge(&checked, &["orders"], &config(json!({}))).findings.remove(0).fix;
        assert!(fix.contains("exclude-inbound-ports: \"9090\""), "{fix}");
    }
}

#[test]
fn a_probe_of_the_containers_own_port_is_no_wait() {
    let app = json!({"readinessProbe": {"exec": {"command": ["nc", "-z", "$(ADDRESS)", "7000"]}}});
    assert_eq!(codes(&pod(&[], app, json!({})), &["orders"], json!({})), []);
}
