//! Who may call a pod, and whom its app sees calling.

use moorline_tests::*;
use serde_json::json;

use crate::{Side, compare};

#[test]
#[ignore = "needs the lab: make test"]
fn an_app_sees_its_callers_address_on_every_port_and_in_both_families() {
    compare("who-called", [true; 6], |side| {
        let script = "mkdir -p /tmp/cgi-bin; printf '#!/bin/sh\\necho\\necho $REMOTE_ADDR\\n' >/tmp/cgi-bin/peer\n\
                      chmod +x /tmp/cgi-bin/peer; httpd -p 9090 -h /tmp; exec httpd -f -p 8080 -h /tmp";
        let server = side.app("asker").running(&["sh", "-c", script]).annotated("moorline.dev/caller-address", "keep");
        side.apply(&[server.service()]);
        side.start(&[&server, &side.app("first"), &side.app("second")]);

        let addresses = |pod: &str| {
            let listed = side.get(&format!("pods/{pod}"))["status"]["podIPs"].take();
            [0, 1].map(|family| text(&listed[family]["ip"]).to_owned())
        };
        let sees = |caller: &str, family: usize, host: &str| {
            let seen = side.await_answer(caller, &format!("http://{host}/cgi-bin/peer"));
            println!("{caller} calls {host} as {seen}");
            seen.trim().trim_matches(['[', ']']).trim_start_matches("::ffff:") == addresses(caller)[family]
        };
        let [ipv4, ipv6] = addresses("asker");
        [
            sees("first", 0, "asker"),
            sees("second", 0, "asker"),
            sees("first", 0, &format!("{ipv4}:8080")),
            sees("second", 0, &format!("{ipv4}:9090")),
            sees("first", 1, &format!("[{ipv6}]:8080")),
            sees("second", 1, &format!("[{ipv6}]:9090")),
        ]
    });
}

#[test]
#[ignore = "needs the lab: make test"]
fn an_app_on_loopback_is_still_reached_with_caller_address_keep_and_the_sidecar_has_no_capability() {
    let side = Side::meshed("kept-loopback");
    side.cluster.shell(&format!("kubectl label namespace {} moorline.dev/caller-address=keep", side.name));
    let hermit = side.app("hermit").running(&["lab-app", "serve", "127.0.0.1:8080"]);
    soon("the label is seen", || side.admit(&hermit.pod("hermit")).unwrap().to_string().contains("keepsCallerAddress"));
    side.start(&[&hermit, &side.app("visitor")]);

    assert_has(&side.await_answer("visitor", &format!("http://{}:8080", side.address("hermit"))), &["hello from"]);
    let sidecar = &side.get("pods/hermit")["spec"]["initContainers"][1];
    assert_eq!(sidecar["securityContext"]["capabilities"], json!({"drop": ["ALL"]}));
}

/// Starts Redis and a Sentinel. Without a primary's address, the pod is the primary.
fn redis(side: &Side, name: &str, primary: Option<&str>) -> App {
    let script = format!(
        "cd /tmp; primary={}\n\
         printf 'protected-mode no\\nsentinel monitor main %s 6379 2\\n' $primary >sentinel.conf\n\
         printf 'sentinel down-after-milliseconds main 3000\\nsentinel failover-timeout main 6000\\n' >>sentinel.conf\n\
         redis-server --protected-mode no --repl-diskless-sync-delay 0 {} &\n\
         exec redis-server sentinel.conf --sentinel",
        primary.unwrap_or("$POD_IP"),
        if primary.is_some() { "--replicaof $primary 6379" } else { "" },
    );
    side.app(name)
        .annotated("connect-service", "redis")
        .annotated("moorline.dev/caller-address", "keep")
        .running(&["sh", "-c", &script])
        .with_container("image", "redis:lab".into())
        .with_container("ports", json!([{"containerPort": 6379}, {"containerPort": 26379}]))
        .with_container("env", json!([{"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}]))
}

#[test]
#[ignore = "needs the lab: make test"]
fn redis_sentinel_fails_over() {
    run(std::process::Command::new(repository().join("tests/lab/images")).arg("redis"));
    compare("sentinel", "high\n".to_owned(), |side| {
        side.start(&[&redis(side, "redis-a", None)]);
        let primary = side.address("redis-a");
        side.start(&[&redis(side, "redis-b", Some(&primary)), &redis(side, "redis-c", Some(&primary))]);
        let replicas = ["redis-b", "redis-c"].map(|pod| side.address(pod));
        let ask = |pod: &str, line: &str| side.exec(pod, &format!("timeout 10 redis-cli {line}")).unwrap_or_default();

        // The primary knows its replicas by where their connections come from, and tells the Sentinels.
        for pod in ["redis-a", "redis-b", "redis-c"] {
            soon("the Sentinel knows all the others", || {
                let known = ask(pod, "-p 26379 sentinel replicas main");
                ask(pod, "-p 26379 info sentinel").contains("sentinels=3")
                    && replicas.iter().all(|replica| known.contains(&format!("{replica}:6379")))
                    && known.matches("master-link-status\nok").count() == 2
            });
        }
        assert_eq!(ask("redis-b", &format!("-h {primary} set tide high")), "OK\n");
        soon("both have the key", || ["redis-b", "redis-c"].iter().all(|pod| ask(pod, "get tide") == "high\n"));

        ask("redis-a", "shutdown nosave");
        let successor = until("a replica takes over", || {
            let named = ask("redis-a", "-p 26379 sentinel get-master-addr-by-name main");
            replicas.iter().find(|replica| named.lines().next() == Some(replica))
        });
        soon("it takes writes", || ask("redis-a", &format!("-h {successor} set wind west")) == "OK\n");
        ask("redis-a", &format!("-h {successor} get tide"))
    });
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_node_port_is_closed_to_outsiders_with_a_warning_whose_fix_opens_it() {
    compare("node-port", true, |side| {
        let shop = side.app("shop");
        let mut service = shop.service();
        service["spec"]["type"] = "NodePort".into();
        let printed = side.apply(&[shop.pod("shop"), service]);
        side.await_ready("shop", 1);
        let url = format!("http://10.10.0.1:{}", side.get("services/shop")["spec"]["ports"][0]["nodePort"]);

        if side.is_meshed {
            let fix = format!("{}: \"8080\"", key("transparent-proxy-exclude-inbound-ports"));
            assert_has(&printed, &["Warning: [outside-callers]", &fix, "permissive"]);
            soon("the sidecar refuses the call", || {
                assert_eq!(http_get(&url), None);
                side.log("shop", "moorline-sidecar").contains("refused a caller without a valid certificate")
            });

            side.remove("pods/shop");
            let opened = shop.annotated("transparent-proxy-exclude-inbound-ports", "8080");
            assert!(!side.apply(&[opened.pod("shop")]).contains("Warning"));
        }
        until("an outsider's call arrives", || http_get(&url)).contains("hello from shop")
    });
}

#[test]
#[ignore = "needs the lab: make test"]
fn prometheus_finds_the_apps_metrics_by_the_pods_annotations() {
    compare("scraped", true, |side| {
        let exporter = side
            .app("exporter")
            .running(&["lab-app", "serve", "8080", "tls:9121"])
            .annotated("prometheus.io/scrape", "true")
            .annotated("prometheus.io/port", "9121")
            .annotated("prometheus.io/scheme", "https")
            .annotated("enable-metrics", "true")
            .annotated("enable-metrics-merging", "true");
        side.start(&[&exporter]);

        let annotations = side.get("pods/exporter")["metadata"]["annotations"].take();
        let said = |name: &str| text(&annotations[format!("prometheus.io/{name}")]).to_owned();
        let url = format!("{}://{}:{}/metrics", said("scheme"), side.address("exporter"), said("port"));
        let scrape = || output(std::process::Command::new("curl").args(["-fsk", &url]), "").printed;
        until("a scrape", || Some(scrape()).filter(|page| page.contains("hello"))).contains("port 9121")
    });
}
