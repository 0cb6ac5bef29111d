//! The webhook behind a real API server: what it refuses, what it warns of, and what its outage blocks.

use std::{
    io::{Read, Write},
    process::Command,
};

use moorline_tests::*;
use serde_json::{Value, json};

/// Admission must not need Consul.
const NO_CONSUL: &str = "http://127.0.0.1:1";

fn rig(name: &str, values: Value) -> Rig {
    Rig::in_cluster(&Cluster::lab(), name, NO_CONSUL, values)
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_refusal_names_every_bad_annotation() {
    let rig = rig("refusals", json!({}));
    let bad = [
        ("connect-inject", "yes"),
        ("connect-service-port", "htp"),
        ("connect-service-upstreams", "db"),
        ("sidecar-proxy-memory-limit", "64MB"),
    ];
    let mut app = App::new("bad");
    for (name, value) in bad {
        app = app.annotated(name, value);
    }
    let refusal = rig.namespace.admit(&app.pod("bad")).unwrap_err();
    for (name, value) in bad {
        assert_has(&refusal, &[&format!("{} is \"{value}\": expected ", key(name))]);
    }
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_list_of_upstreams_may_have_spaces_line_breaks_and_a_last_comma() {
    let rig = rig("spaced", json!({}));
    let app = App::new("good").annotated("connect-service-upstreams", " db:5432 ,\n  cache:6379,\n");
    let pod = rig.namespace.admit(&app.pod("good")).unwrap();

    // The app gets a host and a port for each upstream.
    assert_eq!(items(&pod["spec"]["containers"][0]["env"]).len(), 4);
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_request_that_is_too_large_malformed_or_late_is_refused_with_its_reason() {
    let rig = rig("limits", json!({}));
    let port = rig.server().port;
    let post = |body: &str, more: &[&str]| {
        let url = format!("https://127.0.0.1:{port}/mutate");
        std::fs::write(rig.directory.path().join("body"), body).unwrap();
        let mut curl = Command::new("curl");
        run(curl
            .current_dir(&rig.directory)
            .args(["-sk", "-w", " %{http_code}", "--data-binary", "@body", &url])
            .args(more))
    };
    assert_has(&post(&" ".repeat((6 << 20) + 1), &[]), &["6 MiB at most 413"]);
    for malformed in ["", "{", "[]", r#"{"apiVersion":"v1","kind":"Pod","request":{"uid":"1"}}"#, &"[".repeat(100_000)]
    {
        assert_has(&post(malformed, &[]), &["the body is no AdmissionReview", " 400"]);
    }
    assert_has(&post("{", &["-H", "Content-Length: 100"]), &["did not arrive within 3 s 408"]);
    let request =
        json!({"uid": "7", "kind": {"kind": "Pod"}, "operation": "CREATE", "object": {"spec": {"containers": 3}}});
    let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request});
    assert_has(
        &post(&format!("{review}{}", " ".repeat(5 << 20)), &[]),
        &[r#""uid":"7","allowed":false"#, "/spec/containers"],
    );
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_stalled_handshake_is_closed_and_holds_up_no_review() {
    let rig = rig("stalled-review", json!({}));
    let mut stalled = connect(rig.server().port).unwrap();
    // These are the first bytes of a TLS handshake.
    stalled.write_all(&[0x16, 3, 1]).unwrap();
    assert!(rig.namespace.admit(&App::new("meanwhile").pod("meanwhile")).is_ok());
    assert_eq!(stalled.read(&mut [0]).unwrap(), 0);
}

#[test]
#[ignore = "needs the lab: make test"]
fn an_outage_blocks_only_the_pods_that_would_be_injected() {
    for (name, by_default) in [("outage-opt-in", false), ("outage-default", true)] {
        let mut rig = rig(name, json!({"connectInject": {"default": by_default}, "consul": {"namespace": name}}));
        rig.server = None;
        let is_admitted = |pod: &Value| rig.namespace.admit(pod).is_ok();
        let labelled = |label: &str, value: &str| {
            let mut pod = App::new("a").pod("a");
            pod["metadata"]["labels"][label] = value.into();
            pod
        };
        let mut unannotated = App::new("a").pod("a");
        unannotated["metadata"] = json!({"name": "a"});

        assert!(!is_admitted(&App::new("a").pod("a")));
        assert!(!is_admitted(&App::new("a").annotated("connect-inject", "yes").pod("a")));
        assert!(is_admitted(&App::new("a").annotated("connect-inject", "False").pod("a")));
        assert!(is_admitted(&labelled("app.kubernetes.io/name", "moorline")));
        assert!(is_admitted(&labelled("app", "consul")));
        assert_eq!(is_admitted(&unannotated), !by_default);
        let selector = json!({"kubernetes.io/os": "windows"});
        let affinity = |systems: &[&str]| {
            let term =
                |os| json!({"matchExpressions": [{"key": "kubernetes.io/os", "operator": "In", "values": [os]}]});
            let required = json!({"nodeSelectorTerms": systems.iter().map(term).collect::<Value>()});
            json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}})
        };
        let mut on_either_system = unannotated.clone();
        on_either_system["spec"]["affinity"] = affinity(&["windows", "linux"]);
        assert_eq!(is_admitted(&on_either_system), !by_default);
        for (field, value) in [
            ("hostNetwork", json!(true)),
            ("os", json!({"name": "windows"})),
            ("nodeSelector", selector),
            ("affinity", affinity(&["windows"])),
        ] {
            let mut pod = unannotated.clone();
            pod["spec"][field] = value;
            assert!(is_admitted(&pod), "{field}");
        }
        rig.namespace.apply(&[App::new("a").service(), App::new("a").deployment(1)]);
    }
}

#[test]
#[ignore = "needs the lab: make test"]
fn without_redirection_a_pod_passes_restricted_and_a_quota() {
    let rig = rig("restricted", json!({"consul": {"acls": {"enabled": true}}}));
    rig.namespace.cluster.shell("kubectl label namespace restricted pod-security.kubernetes.io/enforce=restricted");
    let hard = json!({"requests.cpu": "4", "requests.memory": "4Gi", "limits.cpu": "4", "limits.memory": "4Gi"});
    rig.namespace.create(
        &json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "all"}, "spec": {"hard": hard}}),
    );
    let used = json!({"requests.cpu": "0", "requests.memory": "0", "limits.cpu": "0", "limits.memory": "0"});
    rig.namespace.patch("resourcequotas/all/status", &json!({"status": {"hard": hard, "used": used}}));

    let context = json!({"runAsNonRoot": true, "allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"}});
    let secured = App::new("teller").annotated("transparent-proxy", "false").with_container("securityContext", context);
    soon("the quota is enforced", || {
        rig.namespace.admit(&secured.pod("teller")).is_err_and(|refusal| refusal.contains("quota"))
    });
    let redirected = secured.clone().annotated("transparent-proxy", "true").pod("teller");
    soon("the refusal names the ways out", || {
        rig.namespace.admit(&redirected).is_err_and(|refusal| refusal.contains("connectInject.cni.enabled=true"))
    });
    let sized = secured.with_container("resources", json!({"limits": {"cpu": "1", "memory": "1Gi"}}));
    assert_eq!(items(&rig.namespace.admit(&sized.pod("teller")).unwrap()["spec"]["initContainers"]).len(), 2);
    assert_has(
        &rig.namespace.admit(&sized.with_container("securityContext", json!({})).pod("teller")).unwrap_err(),
        &["PodSecurity"],
    );
}

#[test]
#[ignore = "needs the lab: make test"]
fn apply_warns_of_a_conflict_whichever_object_completes_it() {
    let rig = rig("warnings", json!({}));
    for last in 0..3 {
        let app = App::new(&format!("app{last}"));
        let mut objects = [app.stateful_set(1), app.service(), app.headless_service()];
        objects.rotate_left(last);
        let fix = format!("kubectl -n warnings label service app{last}-peers {}=true", key("service-ignore"));
        assert_has(
            &rig.namespace.apply(&objects),
            &["Warning: [multiple-services]", &format!("app{last} ClusterIP"), &fix],
        );
    }
    let app = App::new("bare");
    assert!(!rig.namespace.apply(&[app.pod("bare"), app.service()]).contains("Warning"));
    assert_has(&rig.namespace.apply(&[app.headless_service()]), &["Warning: [multiple-services]", "warnings/bare"]);
}

#[test]
#[ignore = "needs the lab: make test"]
fn apply_warns_of_outside_callers_through_a_service_that_is_ignored() {
    let rig = rig("ignored-node-port", json!({"connectInject": {"transparentProxy": {"defaultEnabled": true}}}));
    let app = App::new("shop");
    assert!(!rig.namespace.apply(&[app.stateful_set(1), app.service()]).contains("Warning"));

    let mut public = app.service();
    public["metadata"] = json!({"name": "public", "labels": {key("service-ignore"): "true"}});
    public["spec"]["type"] = "NodePort".into();
    assert_has(&rig.namespace.apply(&[public]), &["Warning: [outside-callers]", "Service public"]);
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_namespace_of_aks_is_left_alone_whatever_the_selector() {
    let selector = "matchLabels: {kubernetes.io/metadata.name: of-aks}";
    let rig = rig("of-aks", json!({"connectInject": {"namespaceSelector": selector}}));
    rig.namespace.cluster.shell("kubectl label namespace of-aks kubernetes.azure.com/managedby=aks");
    soon("its pods are admitted as they are", || {
        rig.namespace.admit(&App::new("a").pod("a")).is_ok_and(|pod| pod["spec"]["initContainers"].is_null())
    });
}
