//! Beside consul-k8s's CNI plugin, which `tests/lab/cni-stand-in` plays.

use std::path::PathBuf;

use moorline_tests::*;
use serde_json::{Value, json};

use crate::Stage;

const CHECK: &str = "moorline-check-redirect";

/// From now on the stand-in treats this namespace's pods as that release of the plugin would.
fn play_plugin(stage: &Stage, release: &str) {
    let lab = PathBuf::from(std::env::var_os("LAB_DIR").expect("the lab's folder"));
    std::fs::write(lab.join(format!("cni-bin/plays-in-{}", stage.name)), release).expect("the switch is writable");
}

/// The pod as a chart with these `connectInject.cni` values would inject it.
fn injected_for_the_plugin(app: &App, cni: Value) -> Value {
    let file = tempfile::NamedTempFile::new().expect("a file");
    let values = json!({"consul": {"address": "http://consul.default.svc:8500"}, "connectInject": {"cni": cni}});
    std::fs::write(&file, values.to_string()).expect("it is writable");
    let mut inject = binary("moorline");
    inject.args(["inject", "-", "--values"]).arg(file.path());
    let Output { code, printed } = output(&mut inject, &app.pod(&app.name).to_string());
    assert_eq!(code, 0, "{printed}");
    serde_saphyr::from_str(&printed).expect("a pod")
}

fn sandbox_failures(stage: &Stage, pod: &str) -> usize {
    let path = format!("events?fieldSelector=reason%3DFailedCreatePodSandBox,involvedObject.name%3D{pod}");
    items(&stage.get(&path)["items"]).len()
}

#[track_caller]
fn assert_only_the_mesh_reaches(stage: &Stage, caller: &str, pod: &str) {
    let url = format!("http://{}:8080", stage.address(pod));
    assert_has(&stage.await_answer(caller, &url), &[&format!("hello from {pod}")]);
    assert_eq!(http_get(&url), None);
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_plugin_that_is_not_wanted_lets_our_pods_be() {
    // The installer's pod is seen from every namespace.
    let stage = Stage::alone("unwanted-plugin");
    let rules_of =
        |pod: &str| stage.get(&format!("pods/{pod}"))["metadata"]["annotations"][key("redirect-traffic-config")].take();
    stage.start(&[&App::worker("earlier")]);
    assert_eq!(rules_of("earlier"), Value::Null);

    // With no installer in sight, the plugin gives itself away by its mark, and the kubelet's next try succeeds.
    play_plugin(&stage, "1.9");
    stage.start(&[&App::worker("surprised")]);
    assert_only_the_mesh_reaches(&stage, "earlier", "surprised");

    play_plugin(&stage, "1.2");
    let mut installer = App::new("installer").outside_the_mesh().pod("installer");
    installer["metadata"]["labels"] = json!({"chart": "consul-helm", "component": "cni"});
    installer["spec"]["containers"][0]["securityContext"] = json!({"privileged": true});
    stage.create(&installer);
    soon("the pod that is older than the plugin is ready for it", || rules_of("earlier").is_string());
    // Either replica may answer, and each has its own watch.
    let knows_the_plugin = || {
        let admitted = stage.admit(&App::worker("probe").pod("probe")).expect("the pod is admitted");
        admitted["metadata"]["annotations"][key("redirect-traffic-config")].is_string()
    };
    soon("the webhook knows of the plugin", || (0..10).all(|_| knows_the_plugin()));
    stage.start(&[&App::worker("later")]);
    assert_eq!(sandbox_failures(&stage, "later"), 0);
    assert_only_the_mesh_reaches(&stage, "earlier", "later");
    assert_only_the_mesh_reaches(&stage, "later", "earlier");

    stage.remove("pods/installer");
    soon("the webhook has forgotten the plugin", || (0..10).all(|_| !knows_the_plugin()));
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_pod_starts_only_when_the_plugins_rules_are_seen_to_work_in_each_family() {
    let stage = Stage::new("wanted-plugin");
    let both_families = json!({"enabled": true, "dualStack": true});

    // The mark of an earlier sandbox, on a node that has lost the plugin.
    let mut marked = injected_for_the_plugin(&App::worker("marked"), both_families.clone());
    marked["metadata"]["annotations"][key("transparent-proxy-status")] = "complete".into();
    stage.create(&marked);
    assert_has(
        &stage.await_termination_message_of("marked", CHECK),
        &["error[invalid-pod]", "has not redirected", "node node"],
    );
    let Output { code, printed: explained } =
        output(binary("moorline").args(["explain", "-n", &stage.name, "marked"]), "");
    assert_eq!(code, 1);
    assert_has(&explained, &["BROKEN redirect", "connectInject.cni.enabled=false"]);

    // This release cannot mark the pod, and redirects IPv4 alone.
    play_plugin(&stage, "1.2");
    stage.create(&injected_for_the_plugin(&App::worker("half"), both_families.clone()));
    assert_has(
        &stage.await_termination_message_of("half", CHECK),
        &["IPv6", "connectInject.cni.dualStack=true", "1.9"],
    );

    play_plugin(&stage, "1.9");
    // No sidecar runs yet, so this call arrives only if the plugin's rules leave its user out.
    let command = json!(["timeout", "5", "wget", "-qO-", "http://consul.default.svc:8500/v1/status/leader"]);
    let early =
        json!({"name": "early", "image": "busybox:lab", "command": command, "securityContext": {"runAsUser": 5998}});
    let caller = App::worker("whole-caller").with_spec("initContainers", json!([early]));
    for app in [App::worker("whole"), caller.annotated("moorline.dev/before-mesh", "early")] {
        stage.create(&injected_for_the_plugin(&app, both_families.clone()));
    }
    stage.await_ready("whole", 1);
    stage.await_ready("whole-caller", 1);
    assert_only_the_mesh_reaches(&stage, "whole-caller", "whole");
}
