//! What the kubelet does with a pod: its probes, its hooks and its resources.

use moorline_tests::*;
use serde_json::{Value, json};

use crate::{Side, compare};

/// Serves `/cgi-bin/NAME` with these heads, and logs each request's path as `url:PATH`.
fn web_server(pages: &[(&str, &str)]) -> Value {
    let mut script = String::from("mkdir -p /tmp/cgi-bin\n");
    for (name, head) in pages {
        script += &format!("cat >/tmp/cgi-bin/{name} <<'END'\n#!/bin/sh\nprintf '{head}\\r\\n\\r\\n'\nEND\n");
    }
    script += "chmod -R +x /tmp/cgi-bin; exec httpd -f -vv -p 8080 -h /tmp";
    json!({"name": "server", "image": "busybox:lab", "command": ["sh", "-c", script], "restartPolicy": "Always",
        "startupProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 1, "failureThreshold": 60}})
}

fn idle_container(name: &str) -> Value {
    json!({"name": name, "image": "busybox:lab", "command": ["sleep", "600"]})
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_probe_that_is_redirected_gets_the_same_verdict() {
    let probed = [
        ("to-good", r"Status: 302 Found\r\nLocation: good", true),
        ("to-bad", r"Status: 302 Found\r\nLocation: bad", false),
        ("up-to-bad", r"Status: 307 Moved\r\nLocation: ../cgi-bin/./bad?why=1", false),
        ("to-elsewhere", r"Status: 302 Found\r\nLocation: http://localhost:8080/cgi-bin/bad", true),
        ("to-itself", r"Status: 302 Found\r\nLocation: to-itself", false),
        ("not-followed", r"Status: 300 Choices\r\nLocation: bad", true),
    ];
    let mut pages = vec![("good", "Status: 200 OK"), ("bad", "Status: 503 Unavailable")];
    let mut containers = Vec::new();
    for (name, head, _) in probed {
        pages.push((name, head));
        let mut container = idle_container(name);
        let http_get = json!({"port": 8080, "path": format!("/cgi-bin/{name}")});
        container["readinessProbe"] = json!({"httpGet": http_get, "periodSeconds": 2, "timeoutSeconds": 10});
        containers.push(container);
    }

    compare("probes", probed.map(|(name, _, is_ready)| (name, is_ready)), |side| {
        let app = side.app("probed").with_spec("containers", json!(containers));
        side.apply(&[app.with_spec("initContainers", json!([web_server(&pages)])).pod("probed")]);
        // A container is unready before its first probe too, so only an Event shows that one has failed.
        probed.map(|(name, ..)| {
            let verdict = until("a verdict", || {
                let pod = side.get("pods/probed");
                let status = items(&pod["status"]["containerStatuses"]).iter().find(|one| one["name"] == name)?;
                let selector = format!("reason%3DUnhealthy,involvedObject.fieldPath%3Dspec.containers%7B{name}%7D");
                let has_failed = !items(&side.get(&format!("events?fieldSelector={selector}"))["items"]).is_empty();
                if status["ready"] == true { Some(true) } else { has_failed.then_some(false) }
            });
            (name, verdict)
        })
    });
}

#[test]
#[ignore = "needs the lab: make test"]
fn http_hooks_run_once_each_and_no_other_pod_can_set_them_off() {
    compare("hooks", [1, 1], |side| {
        let mut hooked = idle_container("hooked");
        // The kubelet does not mind the status with which a hook is answered.
        hooked["lifecycle"] = json!({"postStart": {"httpGet": {"port": 8080, "path": "/cgi-bin/start"}},
            "preStop": {"httpGet": {"port": 8080, "path": "cgi-bin/drain"}}});
        let server = web_server(&[("start", "Status: 500 Failed"), ("drain", "Status: 200 OK")]);
        let app = side.app("hooked").with_spec("terminationGracePeriodSeconds", 600.into());
        let app = app.with_spec("containers", json!([hooked])).with_spec("initContainers", json!([server]));
        side.start(&[&app, &side.app("snoop").outside_the_mesh()]);
        let calls = |page: &str| side.log("hooked", "server").matches(&format!("url:/cgi-bin/{page}")).count();

        if side.is_meshed {
            let address = side.address("hooked");
            let guess = format!("wget -O- --header 'moorline-hook-token: guess' http://{address}:20700/1 2>&1; true");
            assert_has(&side.exec("snoop", &guess).unwrap(), &["403"]);
            assert_eq!(side.fetch("snoop", &format!("http://{address}:20700/1")), None);
            assert_eq!(side.fetch("snoop", &format!("http://{address}:8080/cgi-bin/drain")), None);
            assert_eq!(calls("drain"), 0);
        }

        side.send("DELETE", "pods/hooked", &json!({})).unwrap();
        soon("preStop has run", || calls("drain") > 0);
        let counts = [calls("start"), calls("drain")];
        side.remove("pods/hooked");
        counts
    });
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_post_start_hook_that_finds_no_app_fails() {
    compare("failed-hook", true, |side| {
        let lifecycle = json!({"postStart": {"httpGet": {"port": 9}}});
        side.apply(&[side.app("deaf").with_container("lifecycle", lifecycle).pod("deaf")]);
        side.await_event("FailedPostStartHook");
        side.get("events?fieldSelector=reason%3DFailedPostStartHook")["items"][0]["involvedObject"]["fieldPath"]
            == "spec.containers{deaf}"
    });
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_short_grace_period_draws_a_warning_whose_fix_gives_the_app_all_of_it() {
    compare("grace", json!(0), |side| {
        // The delay would leave the app just under the 5 s that it needs.
        let script = "trap 'sleep 5; exit 0' TERM; echo trapping; sleep 600 & wait";
        let app = side.app("flushing").running(&["sh", "-c", script]);
        let mut app = app.with_spec("terminationGracePeriodSeconds", 8.into());
        let printed = side.apply(&[app.deployment(0)]);
        if side.is_meshed {
            assert_has(&printed, &["Warning: [short-grace-period]", "terminationGracePeriodSeconds: 11"]);
            app = app.with_spec("terminationGracePeriodSeconds", 11.into());
            app = app.annotated("moorline.dev/shutdown-delay-seconds", "3");
        }

        // The finalizer keeps the pod's last status to be read.
        let mut pod = app.pod("flushing");
        pod["metadata"]["finalizers"] = json!(["example.com/kept"]);
        assert!(!side.apply(&[pod]).contains("Warning"));
        soon("it handles SIGTERM", || side.log("flushing", "flushing").contains("trapping"));
        side.send("DELETE", "pods/flushing", &json!({})).unwrap();
        let exit_code = until("it has ended", || {
            let status = side.get("pods/flushing")["status"]["containerStatuses"][0].take();
            status["state"]["terminated"].get("exitCode").cloned()
        });
        side.patch("pods/flushing", &json!({"metadata": {"finalizers": null}}));
        exit_code
    });
}

fn exactly(cpu: &str, memory: &str) -> Value {
    let amounts = json!({"cpu": cpu, "memory": memory});
    json!({"requests": amounts, "limits": amounts})
}

fn qos_class(side: &Side, app: &App) -> String {
    text(&side.admit(&app.pod(&app.name)).unwrap()["status"]["qosClass"]).into()
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_guaranteed_pod_stays_guaranteed() {
    compare("guaranteed", ["Guaranteed"; 4].map(String::from), |side| {
        let sized = side.app("sized").with_container("resources", exactly("50m", "32Mi"));
        let mut tuned = sized.clone();
        for (name, amount) in
            [("cpu-request", "50m"), ("cpu-limit", "50m"), ("memory-request", "32Mi"), ("memory-limit", "32Mi")]
        {
            tuned = tuned.annotated(&format!("sidecar-proxy-{name}"), amount);
        }
        let waiting = sized.clone().annotated("moorline.dev/depends-on", "db");
        // Its container takes all that the pod has.
        let full = sized.clone().with_spec("resources", exactly("50m", "32Mi"));

        side.start(&[&sized]);
        [&tuned, &waiting, &full, &sized].map(|app| qos_class(side, &App { name: "copy".into(), ..app.clone() }))
    });
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_pod_within_a_limit_range_is_admitted() {
    compare("limit-range", true, |side| {
        let bounds = json!({"type": "Container", "min": {"cpu": "20m", "memory": "20Mi"},
            "max": {"cpu": "200m", "memory": "100Mi"}, "maxLimitRequestRatio": {"cpu": "3", "memory": "3"}});
        let metadata = json!({"name": "bounds"});
        side.apply(&[
            json!({"apiVersion": "v1", "kind": "LimitRange", "metadata": metadata, "spec": {"limits": [bounds]}}),
        ]);
        let too_large = side.app("large").with_container("resources", exactly("1", "50Mi"));
        soon("the range holds", || side.admit(&too_large.pod("large")).is_err());

        let resources =
            json!({"requests": {"cpu": "50m", "memory": "50Mi"}, "limits": {"cpu": "100m", "memory": "50Mi"}});
        let fitting = side.app("fitting").with_container("resources", resources);
        let admitted = until("it is admitted", || side.admit(&fitting.pod("fitting")).ok());
        admitted["spec"]["initContainers"].is_array() == side.is_meshed
    });
}
