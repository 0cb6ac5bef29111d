//! `moorline inject`: what it changes, what it leaves, and when it prints nothing.

use crate::{WEB_AND_API, deployment, moorline, report, with_values};
use serde_json::json;

#[test]
fn other_objects_stay_as_written_and_a_second_pass_changes_nothing() {
    let untouched =
        "# A comment.\napiVersion: example.com/v1\nkind: Widget\nmetadata: {name: w}\nspec: {mode: 0644,   flag: on}\n";
    let cron = "{apiVersion: batch/v1, kind: CronJob, metadata: {name: c}, spec: {jobTemplate: {spec: {template: \
     {metadata: {annotations: \
                {consul.hashicorp.com/connect-inject: 't'}}, spec: {containers: [{name: c, args: ['on', '0644', \
                 '1_000', 'y', \"a\\n b \\n\"]}]}}}}}}";
    let once = moorline(
        &["inject", "-"],
        format!("{untouched}---\n{WEB_AND_API}---\n{{apiVersion: v1, kind: List, items: [{cron}]}}"),
    )
    .out;
    assert!(once.starts_with(untouched) && !once.contains("JSON"), "{once}");
    assert_eq!(once.matches("name: consul-connect-inject-init").count(), 3);
    assert_eq!(moorline(&["inject", "-"], &once).out, once);
    let names: Vec<_> =
        report(&once)["workloads"].as_array().unwrap().iter().map(|workload| workload["name"].clone()).collect();
    assert_eq!(names, ["api", "web", "c"]);
}

#[test]
fn a_pod_that_would_be_refused_stops_the_whole_output() {
    let ran = moorline(
        &["inject", "-"],
        format!("{WEB_AND_API}{}", deployment("bad", "consul.hashicorp.com/connect-service-port: none")),
    );
    assert!(ran.code == 1 && ran.out.is_empty() && ran.err.contains("connect-service-port is \"none\""), "{}", ran.err);
}

#[test]
fn a_refusal_is_shown_though_a_later_item_of_its_list_cannot_be_read() {
    let metadata = json!({"name": "p", "annotations": {"consul.hashicorp.com/connect-inject": "maybe"}});
    let spec = json!({"containers": [{"name": "c"}]});
    let refused = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec});
    let template = json!({"metadata": {"annotations": {"retries": 3}}, "spec": spec});
    let unreadable =
        json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "j"}, "spec": {"template": template}});
    let list = json!({"apiVersion": "v1", "kind": "List", "items": [refused, unreadable]});

    let ran = moorline(&["inject", "-"], list.to_string());
    assert_eq!(ran.code, 2);
    assert!(ran.err.contains("cannot inject Pod") && ran.err.contains("would refuse this Job"), "{}", ran.err);
}

#[test]
fn values_that_only_point_to_the_ca_are_refused() {
    let ran = moorline(&["inject", "--values", "../examples/secured-values.yaml", "-"], WEB_AND_API);
    assert!(ran.code == 2 && ran.err.contains("CONSUL_CACERT"), "{}", ran.err);
}

#[test]
fn a_failed_step_before_the_pipe_does_not_pass() {
    let ran = moorline(&["inject", "-"], "");
    assert!(ran.code == 2 && ran.err.contains("no Kubernetes object"), "{}", ran.err);
}

#[test]
fn pods_are_sent_to_the_throwaway_consul() {
    let values = "consul: {address: 'http://consul-server.consul.svc:8500', throwaway: {enabled: true}}";
    let ran = with_values("inject", values, WEB_AND_API);
    assert!(ran.out.contains("http://moorline-consul.moorline.svc:8500") && !ran.out.contains("consul-server"));
}

#[test]
fn a_limit_range_in_the_input_bounds_the_added_containers() {
    let range = "---\n{apiVersion: v1, kind: LimitRange, metadata: {name: small}, \
                 spec: {limits: [{type: Container, max: {cpu: 0.5, memory: 100Mi}}]}}\n";
    let printed = moorline(&["inject", "-"], deployment("a", "") + range).out;
    assert_eq!(printed.matches("memory: 100Mi\n").count(), 2, "{printed}");
    assert!(!printed.contains("128Mi"));
}
