//! Applies the printed fixes as a user would, and holds them to doing no harm.

use std::collections::BTreeSet;

use moorline_model::{
    annotations::settings,
    checks::assess,
    config::Config,
    finding::{Code, Finding},
    kubernetes::{
        Service,
        workload::{Kind, Workload},
    },
};
use proptest::{prelude::*, sample::subsequence};
use serde_json::{Value, json};

use crate::config;

const MAIN_PORT: u16 = 9092;
const EXCLUDE: &str = "consul.hashicorp.com/transparent-proxy-exclude-inbound-ports";
const IGNORE: &str = "consul.hashicorp.com/service-ignore";
const SERVICE_KINDS: [&str; 10] =
    ["kafka", "headless", "public", "admin", "metrics", "jmx", "ignored", "broker", "broker-public", "second-name"];

/// A StatefulSet of three brokers, and its Services.
#[derive(Clone, Debug)]
struct Chart {
    set: Value,
    services: Vec<Value>,
    config: Config,
}

fn services_of_kind(kind: &str) -> Vec<Value> {
    let service = |name: &str, kind: &str, port: u16| {
        let spec = json!({"type": kind, "selector": {"app": "kafka"}, "ports": [{"port": 80, "targetPort": port}]});
        json!({"metadata": {"namespace": "shop", "name": name}, "spec": spec})
    };
    let name = format!("kafka-{kind}");
    let mut one = match kind {
        "kafka" => service(kind, "ClusterIP", MAIN_PORT),
        "public" | "broker-public" => service(&name, "NodePort", MAIN_PORT),
        "admin" => service(&name, "LoadBalancer", 9000),
        "metrics" => service(&name, "ClusterIP", 9404),
        _ => service(&name, "ClusterIP", MAIN_PORT),
    };
    match kind {
        "headless" => one["spec"]["clusterIP"] = "None".into(),
        "jmx" => one["spec"]["ports"] = json!([{"port": MAIN_PORT}, {"port": 5555}]),
        "ignored" => one["metadata"]["labels"] = json!({IGNORE: "true"}),
        _ => {}
    }
    if !kind.starts_with("broker") {
        return vec![one];
    }
    let for_broker = |index| {
        let mut own = one.clone();
        own["metadata"]["name"] = format!("{name}-{index}").into();
        own["spec"]["selector"]["statefulset.kubernetes.io/pod-name"] = format!("kafka-{index}").into();
        own
    };
    (0..3).map(for_broker).collect()
}

impl Chart {
    fn new(service_kinds: &[&str], annotations: &[(&str, &str)], account: &str, has_acls: bool) -> Self {
        let ports = [MAIN_PORT, 9000, 9404].map(|port| json!({"containerPort": port}));
        let mut template = json!({
            "metadata": {"labels": {"app": "kafka"}, "annotations": {"consul.hashicorp.com/connect-inject": "true"}},
            "spec": {"serviceAccountName": account, "containers": [{"name": "kafka", "ports": ports}]},
        });
        for (key, value) in annotations {
            template["metadata"]["annotations"][key] = (*value).into();
        }
        Self {
            set: json!({"metadata": {"name": "kafka"}, "spec": {"replicas": 3, "template": template}}),
            services: service_kinds.iter().flat_map(|kind| services_of_kind(kind)).collect(),
            config: config(json!({"consul": {"acls": {"enabled": has_acls}}})),
        }
    }

    fn workload(&self) -> Workload {
        Workload::read(Kind::StatefulSet, &self.set, "shop").expect("the example is valid")
    }

    fn findings(&self) -> Vec<Finding> {
        let mut services: Vec<Service> =
            serde_json::from_value(self.services.clone().into()).expect("the example is valid");
        services.sort_by(|left, right| left.name().cmp(right.name()));
        let selecting = |pod: &_| services.iter().filter(|service| service.selects(pod)).collect();
        assess::workload(&self.workload(), None, selecting, &self.config).findings
    }

    /// The ports that take callers without a certificate. A permissive pod has 0 among them, for all.
    fn open_ports(&self) -> BTreeSet<u16> {
        let settings = settings::read(&self.workload().template, None, &self.config).settings;
        let ports = settings.open_ports().into_iter().flat_map(|span| span.low..=span.high).map(|port| port as u16);
        ports.chain(settings.is_permissive().then_some(0)).collect()
    }

    /// `line` is one that a fix has indented, to be pasted. `all_fixes` is all that the user has read.
    fn paste(&mut self, line: &str, all_fixes: &str) {
        let template = &mut self.set["spec"]["template"];
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["kubectl", "-n", "shop", "create", "serviceaccount", _] | ["consul", "intention", ..] => {}
            ["kubectl", "-n", "shop", "label", "service", ref words @ ..] => {
                let is_removal = words.contains(&format!("{IGNORE}-").as_str());
                for service in self
                    .services
                    .iter_mut()
                    .filter(|service| words.iter().any(|name| service["metadata"]["name"] == *name))
                {
                    service["metadata"]["labels"] = if is_removal { json!({}) } else { json!({IGNORE: "true"}) };
                }
            }
            ["serviceAccountName:", name] => template["spec"]["serviceAccountName"] = name.into(),
            ["-", "containerPort:", port] => {
                let ports = template["spec"]["containers"][0]["ports"].as_array_mut().expect("the example is valid");
                ports.push(json!({"containerPort": port.parse::<u16>().expect("the example is valid")}));
            }
            [key, value] if key.contains('/') => {
                let (key, value) = (key.trim_end_matches(':'), value.trim_matches('"'));
                let annotation = &mut template["metadata"]["annotations"][key];
                *annotation = match annotation.as_str() {
                    Some(earlier) if all_fixes.contains(&format!("sets {key} too; if you take both, join")) => {
                        format!("{earlier},{value}").into()
                    }
                    _ => value.into(),
                };
            }
            _ => panic!("no user could paste: {line}"),
        }
    }
}

/// The choices in a fix that have something to paste. A closing remark on callers belongs to each of them.
fn choices(fix: &str) -> Vec<String> {
    let (choices, remark) = fix.split_once("\ncallers of").unwrap_or((fix, ""));
    choices.split("\nor").filter(|choice| choice.contains("\n  ")).map(|choice| format!("{choice}\n{remark}")).collect()
}

/// Takes one of the choices of each finding, and gives the text of all that it has taken.
fn apply_every_fix(chart: &mut Chart, picks: &[usize]) -> String {
    let mut taken = String::new();
    let findings = chart.findings();
    let all_fixes: String = findings.iter().map(|finding| finding.fix.as_str()).collect();
    for (finding, pick) in findings.iter().zip(picks.iter().cycle()) {
        let choices = choices(&finding.fix);
        assert!(!choices.is_empty(), "nothing to paste in: {finding}");
        taken += &choices[pick % choices.len()];
        taken.push('\n');
    }
    for line in taken.lines().filter_map(|line| line.strip_prefix("  ")) {
        chart.paste(line, &all_fixes);
    }
    taken
}

fn any_chart() -> impl Strategy<Value = Chart> {
    let annotations =
        vec![("consul.hashicorp.com/connect-service", "kafka"), (EXCLUDE, "7000"), ("prometheus.io/scrape", "true")];
    let account = prop::sample::select(vec!["default", "kafka", "brokers"]);
    (subsequence(SERVICE_KINDS.to_vec(), 0..=6), subsequence(annotations, 0..=3), account, any::<bool>()).prop_map(
        |(services, mut annotations, account, has_acls)| {
            annotations.push(("prometheus.io/port", "9404"));
            Chart::new(&services, &annotations, account, has_acls)
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn one_round_of_fixes_leaves_no_finding_and_opens_only_what_it_names(
        mut chart in any_chart(),
        picks in prop::collection::vec(0..6_usize, 8),
    ) {
        let open_before = chart.open_ports();
        let taken = apply_every_fix(&mut chart, &picks);

        let left: Vec<String> = chart.findings().iter().map(Finding::to_string).collect();
        prop_assert!(left.is_empty(), "after:\n{taken}\nthere is still:\n{}", left.join("\n"));
        let open_after = chart.open_ports();
        prop_assert!(open_after.is_superset(&open_before), "a port was closed by:\n{taken}");
        for port in open_after.difference(&open_before) {
            let name = match *port {
                0 => "all ports".into(),
                MAIN_PORT => format!("{port} (the app's main port)"),
                _ => format!(" {port} "),
            };
            let says_so = |line: &str| line.contains("open") && line.contains(&name);
            prop_assert!(taken.lines().any(says_so), "port {port} was opened in silence by:\n{taken}");
        }
    }
}

#[test]
fn the_fix_of_a_conflict_names_every_broker_and_leaves_the_main_port_shut() {
    let findings = Chart::new(&["kafka", "headless", "broker-public", "metrics"], &[], "default", false).findings();
    let fix = &findings[0].fix;
    assert_eq!(findings[0].code, Code::MultipleServices);
    assert!(fix.contains("kafka-broker-public-0 kafka-broker-public-1 kafka-broker-public-2 kafka-headless"), "{fix}");
    assert!(fix.contains(&format!("{EXCLUDE}: \"9404\"\n")), "{fix}");
}

#[test]
fn a_warning_is_accepted_on_its_workload_or_on_the_service_that_causes_it() {
    let codes = |chart: &Chart| chart.findings().iter().map(|finding| finding.code).collect::<Vec<_>>();
    let chart = Chart::new(&["jmx"], &[], "default", false);
    assert_eq!(codes(&chart), [Code::TargetPortMissing]);
    let accepting = |codes: &str| json!({"moorline.dev/accept": codes});

    let mut on_workload = chart.clone();
    on_workload.set["metadata"]["annotations"] = accepting("no-port, target-port-missing");
    assert_eq!(codes(&on_workload), []);

    let mut on_service = chart.clone();
    on_service.services[0]["metadata"]["annotations"] = accepting("target-port-missing");
    assert_eq!(codes(&on_service), []);

    let mut conflict = Chart::new(&["kafka", "headless"], &[], "default", false);
    conflict.set["metadata"]["annotations"] = accepting("multiple-services");
    assert_eq!(codes(&conflict), [Code::MultipleServices, Code::UnknownKey]);
}

#[test]
fn a_services_port_is_a_main_port_wherever_the_container_lists_it() {
    let mut chart = Chart::new(&["kafka", "public"], &[], "default", false);
    chart.set["spec"]["template"]["spec"]["containers"][0]["ports"] =
        json!([{"containerPort": 9404}, {"containerPort": MAIN_PORT}]);
    let fix = chart.findings().remove(0).fix;
    assert!(fix.contains("9092 (the app's main port)") && !fix.contains(EXCLUDE), "{fix}");
}

#[test]
fn the_intention_for_pods_that_cannot_start_yet_has_the_name_that_they_will_get() {
    let findings = Chart::new(&["kafka", "headless"], &[], "default", true).findings();
    assert!(findings[0].fix.contains("serviceAccountName: kafka"), "{}", findings[0]);
    assert!(findings[1].fix.contains("consul intention create -allow kafka kafka"), "{}", findings[1]);
}

#[test]
fn a_registered_port_to_which_the_naming_service_does_not_lead_is_pointed_out() {
    let mut chart = Chart::new(&["kafka"], &[], "default", false);
    chart.services[0]["spec"]["ports"][0]["targetPort"] = 9000.into();
    let findings = chart.findings();
    assert_eq!(findings.iter().map(|finding| finding.code).collect::<Vec<_>>(), [Code::OtherPortRegistered]);
    apply_every_fix(&mut chart, &[0]);
    assert_eq!(chart.findings(), []);
}
