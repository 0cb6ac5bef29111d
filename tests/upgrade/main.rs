//! From the first release to today's code and back, with Helm, while pods of both call each other.

mod names;

use std::{collections::BTreeMap, path::PathBuf};

use moorline_tests::*;
use serde_json::{Value, json};

/// Opens one connection, and finishes its request only when the test ends.
const KEEP_A_CONNECTION: &str = r"(printf 'GET / HTTP/1.1\r\n'; echo flowing >&2
    until [ -e /tmp/stop ]; do sleep 0.2; done; printf '\r\n'; sleep 5) | nc api 80; exec sleep 9999";

struct Site {
    kept: Namespace,
    consul: Consul,
    /// The first release's image and chart.
    released: PathBuf,
}

impl Site {
    /// Installs or upgrades with the first release's values: its chart's whole file, and then the installation's own.
    fn helm_upgrade(&self, chart: PathBuf, image_tag: &str, arguments: &[&str]) {
        let mut helm = self.kept.cluster.command("helm");
        helm.args(["upgrade", "--install", "moorline", "-n", "moorline", "--create-namespace", "--wait"]).arg(chart);
        helm.arg("--values").arg(self.released.join("helm/values.yaml"));
        helm.arg("--values").arg(released_file("values.yaml"));
        helm.args(["--set", &format!("image.tag={image_tag}")]).args(arguments);
        // The first release cannot read a certificate that a real server has signed over gRPC.
        if consul_is_at_least(1, 9) {
            helm.args(["--set", "consul.leafSource=http"]);
        }
        run(&mut helm);
        self.await_replicas(image_tag);
    }

    /// Returns once only replicas with this image are left, and one of them leads and has nothing to write.
    fn await_replicas(&self, image_tag: &str) {
        let image = format!("moorline:{image_tag}");
        soon(&format!("every replica runs {image}"), || {
            self.replicas().iter().all(|pod| pod["spec"]["containers"][0]["image"] == image)
        });
        soon("the leader has caught up", || {
            self.replicas().iter().any(|replica| self.leads_and_has_caught_up(replica))
        });
        soon("the webhook injects", || self.kept.admit(&App::worker("probe").pod("probe")).is_ok());
    }

    fn leads_and_has_caught_up(&self, replica: &Value) -> bool {
        let Some(metrics) = status_of(replica, "metrics") else { return false };
        let knows_the_pods = !metrics.contains("moorline_pods{verdict=\"ok\"} 0\n");
        if knows_the_pods && metrics.contains("moorline_pending_writes 0\n") {
            return true;
        }
        // At the first install there are no pods to know.
        metrics.contains("moorline_leader 1\n") && self.kept.pods("api").is_empty()
    }

    fn replicas(&self) -> Vec<Value> {
        let listed = self.kept.cluster.send("GET", "/api/v1/namespaces/moorline/pods", &Value::Null);
        items(&listed.expect("the replicas")["items"]).to_vec()
    }

    /// When Consul created each entry. An entry that was lost and written again has a later index.
    fn entries(&self) -> BTreeMap<String, Value> {
        let mut created = BTreeMap::new();
        for node in items(&self.consul.get("catalog/nodes?node-meta=moorline-cluster:first")) {
            let held = self.consul.get(&format!("catalog/node-services/{}", text(&node["Node"])));
            for entry in items(&held["Services"]) {
                created.insert(text(&entry["ID"]).to_owned(), entry["CreateIndex"].clone());
            }
        }
        created
    }

    #[track_caller]
    fn assert_still_has(&self, before: &BTreeMap<String, Value>) {
        let now = self.entries();
        assert!(!before.is_empty());
        for (id, index) in before {
            assert_eq!(now.get(id), Some(index), "the entry {id} was lost");
        }
    }

    /// Starts a pod that keeps calling `address`, and checks which release injected it.
    fn start_load(&self, name: &str, address: &str, image_tag: &str) {
        let app = App::worker(name).annotated("connect-service-upstreams", "api:7000");
        let pod = self.kept.create(&app.running(&["lab-app", "load", address]).pod(name));
        assert_eq!(pod["spec"]["initContainers"][1]["image"], format!("moorline:{image_tag}"));
        self.kept.await_load(name);
    }

    /// Makes a Service for pods that exist already, and has each caller reach it.
    fn assert_new_service_answers(&self, name: &str, app: &str, callers: &[&str]) {
        let mut service = service(name, app);
        service["metadata"]["labels"][key("service-ignore")] = "true".into();
        self.kept.create(&service);
        for caller in callers {
            assert_has(&self.kept.await_answer(caller, &format!("http://{name}")), &[&format!("hello from {app}")]);
        }
    }

    /// Replaces both pods of `fresh`, and returns once the old ones have gone.
    fn roll_the_callee(&self) {
        run(&mut self.kept.kubectl(&["rollout", "restart", "deployment", "fresh"]));
        run(&mut self.kept.kubectl(&["rollout", "status", "deployment", "fresh", "--timeout=120s"]));
        self.kept.await_ready("fresh", 2);
    }

    fn has_address_book(&self) -> bool {
        let names = self.consul.get("catalog/services");
        names.as_object().expect("a map").keys().any(|name| name.starts_with("moorline-addresses"))
    }

    fn assert_nothing_restarted(&self) {
        // The conflict keeps connect-init of `ledger` failing, as it should.
        for pod in items(&self.kept.get("pods?labelSelector=app!%3Dledger")["items"]) {
            let status = &pod["status"];
            for container in items(&status["initContainerStatuses"]).iter().chain(items(&status["containerStatuses"])) {
                assert_eq!(container["restartCount"], 0, "{} in {}", container["name"], pod["metadata"]["name"]);
            }
        }
    }
}

fn check_live() -> String {
    output(binary("moorline").args(["check", "--live", "-n", "kept"]).env("CONSUL_HTTP_ADDR", "127.0.0.1:8500"), "")
        .printed
}

/// The lab has no NetworkPolicies. This rule drops what one from before the stream would, for pods that start now.
fn roll_the_callee_with_the_streams_port_dropped(site: &Site) {
    let rule = "FORWARD -p tcp --syn --dport 8444 -j DROP";
    site.kept.cluster.shell(&format!("iptables -I {rule}"));
    site.start_load("cut-off", "fresh:80", "dev");
    site.roll_the_callee();
    site.assert_new_service_answers("fresh-without-stream", "fresh", &["cut-off"]);

    let checked = check_live();
    assert_has(&checked, &["warning[no-stream]", "kept/cut-off", "port: 8444", "older than the discovery stream"]);
    assert!(!checked.contains("address-book-unused"), "{checked}");
    site.kept.cluster.shell(&format!("iptables -D {rule}"));
    soon("the stream opens", || site.kept.log("cut-off", "moorline-sidecar").contains("the discovery stream is up"));
}

/// Upgrades again, and replaces every pod of the first release. Only then can the address book go.
fn retire_the_address_book(site: &Site) {
    let kept = &site.kept;
    site.helm_upgrade(repository().join("helm"), "dev", &[]);
    run(&mut kept.kubectl(&["delete", "deployment/api", "--wait=false"]));
    run(&mut kept.kubectl(&["delete", "pods", "--selector=app!=fresh", "--grace-period=1", "--wait=false"]));
    site.roll_the_callee();
    site.start_load("last", "fresh:80", "dev");
    soon("check advises to remove the address book", || check_live().contains("[address-book-unused]"));
    assert!(site.has_address_book());

    site.helm_upgrade(repository().join("helm"), "dev", &["--set", "connectInject.addressBook=false"]);
    soon("the address book is gone", || !site.has_address_book());
    site.assert_new_service_answers("fresh-without-book", "fresh", &["last"]);
    kept.assert_lossless("last", "last");
}

/// An HTTPS app, and one whose server speaks first. Consul has the protocol `http` for them too.
fn start_apps_without_http(kept: &Namespace, release: &str) {
    let https = App::new(&format!("https-{release}")).running(&["lab-app", "serve", "tls:8080"]);
    let greet = ["nc", "-ll", "-p", "8080", "-e", "echo", "hello from the greeter"];
    let greeter = App::new(&format!("greeter-{release}")).running(&greet);
    kept.apply(&[https.service(), greeter.service()]);
    kept.start(&[&https, &greeter]);
}

fn assert_apps_without_http_answer(kept: &Namespace) {
    for caller in ["old-to-new", "new-to-old"] {
        for release in ["old", "new"] {
            let fetch = format!("timeout 5 lab-app fetch-tls https-{release}:80");
            // `nc` would half-close at the end of its input, so that stays open until the greeting has come.
            let listen = format!(
                "rm -f /tmp/said; timeout 5 sh -c 'until [ -s /tmp/said ]; do sleep 0.1; done' \
                 | nc greeter-{release} 80 >/tmp/said; cat /tmp/said"
            );
            for command in [fetch, listen] {
                let is_answered = || kept.exec(caller, &command).is_some_and(|said| said.contains("hello from"));
                soon(&format!("{caller}: {command}"), is_answered);
            }
        }
    }
}

fn assert_the_command_line_knows_what_old_pods_cannot_do(site: &Site) {
    let moorline = |words: &str, input: &str| {
        let mut command = binary("moorline");
        output(command.args(words.split(' ')).args(["-n", "kept"]).env("CONSUL_HTTP_ADDR", "127.0.0.1:8500"), input)
            .printed
    };
    site.kept.cluster.shell("kubectl -n kept annotate pod https-old moorline.dev/intentions=audit");
    let checked = moorline("check --live --values -", "connectInject: {allowAudit: true}");
    assert_has(&checked, &["warning[cannot-audit]", "so they enforce intentions: kept/https-old"]);
    assert_has(&moorline("graph --live --traffic", ""), &["Not asked: kept/", "too old to be asked"]);
    assert_has(
        &moorline("explain old-to-new --to https-new", ""),
        &["?      redirect", "ok     intention", "ok     app"],
    );

    let intention = site.consul.create_intention("new-to-old", "https-old", "deny");
    assert_has(&moorline("explain new-to-old --to https-old", ""), &["?      handshake", "error[intention-denies]"]);
    site.consul.delete(&intention);
}

fn status_of(replica: &Value, route: &str) -> Option<String> {
    http_get(&format!("http://{}:8080/{route}", text(&replica["status"]["podIP"])))
}

#[test]
#[ignore = "needs the lab: make test"]
fn an_upgrade_and_its_rollback_fail_no_request_restart_no_pod_and_lose_no_entry() {
    let cluster = Cluster::lab();
    let released = PathBuf::from(std::env::var_os("LAB_RELEASED").expect("run `make test SUITES=upgrade`"));
    run(cluster.command("ctr").args(["images", "import"]).arg(released.join("moorline.tar")));
    let site = Site { kept: cluster.namespace("kept"), consul: Consul::at("http://127.0.0.1:8500", ""), released };
    let kept = &site.kept;

    println!("The first release, under load");
    site.consul.configure("proxy-defaults", "global", json!({"Config": {"protocol": "http"}}));
    site.helm_upgrade(site.released.join("helm"), "released", &[]);
    run(cluster.command("kubectl").args(["apply", "-f"]).arg(released_file("workloads.yaml")));
    for (app, count) in [("api", 2), ("web", 1), ("gate", 1), ("cache", 1)] {
        kept.await_ready(app, count);
    }
    kept.await_termination_message("ledger");
    site.start_load("old-transparent", "api:80", "released");
    site.start_load("old-explicit", "127.0.0.1:7000", "released");
    kept.create(&App::worker("old-kept").running(&["sh", "-c", KEEP_A_CONNECTION]).pod("old-kept"));
    kept.await_load("old-kept");
    let wait_then_load = "until [ -e /tmp/start ]; do sleep 0.2; done; exec lab-app load fresh:80";
    kept.start(&[&App::worker("old-to-new").running(&["sh", "-c", wait_then_load])]);
    start_apps_without_http(kept, "old");
    let first_entries = site.entries();

    println!("The upgrade");
    site.helm_upgrade(repository().join("helm"), "dev", &[]);
    let fresh =
        App::new("fresh").probed().annotated("enable-metrics", "true").annotated("enable-metrics-merging", "true");
    kept.apply(&[fresh.service(), fresh.deployment(2)]);
    let fresh_pods = kept.await_ready("fresh", 2);
    kept.await_answer("old-to-new", "http://fresh");
    kept.exec("old-to-new", "touch /tmp/start").expect("the load is told to start");
    kept.await_load("old-to-new");
    site.start_load("new-to-old", "api:80", "dev");
    site.start_load("new-to-new", "fresh:80", "dev");
    cluster.shell("kubectl -n kept scale deployment api --replicas=3");
    kept.await_ready("api", 3);
    site.assert_new_service_answers("api-after-upgrade", "api", &["web", "new-to-old"]);
    site.assert_new_service_answers("cache-after-upgrade", "cache", &["web", "new-to-old"]);
    assert_has(&kept.await_answer("web", "http://127.0.0.1:7001"), &["hello from gate port 9090"]);
    start_apps_without_http(kept, "new");
    assert_apps_without_http_answer(kept);
    site.assert_still_has(&first_entries);
    names::assert_the_server_has_its_routes_and_metrics(&site.replicas());
    names::assert_the_sidecar_has_its_metrics(kept, &fresh_pods[0]);
    assert_the_command_line_knows_what_old_pods_cannot_do(&site);

    println!("A rollout with the stream's port dropped");
    roll_the_callee_with_the_streams_port_dropped(&site);
    soon("the old pods' entries are gone", || site.consul.health("fresh").len() == 4);
    let later_entries = site.entries();

    // The address book, on which sidecars fall back after the rollback, cannot say what this Service stands for.
    site.consul.put("config", &json!({"Kind": "service-resolver", "Name": "alias", "Redirect": {"Service": "api"}}));
    kept.create(&service("alias", "nothing"));
    kept.await_answer("new-to-old", "http://alias");

    println!("The rollback");
    cluster.shell("helm rollback moorline -n moorline --wait");
    site.await_replicas("released");
    site.start_load("rolled-back", "fresh:80", "released");
    site.assert_new_service_answers("fresh-after-rollback", "fresh", &["web", "new-to-old", "rolled-back"]);
    site.assert_still_has(&later_entries);
    assert_eq!(kept.get("events?fieldSelector=reason%3DSuccessorsWillFail")["items"], json!([]));

    site.roll_the_callee();
    assert_has(&kept.fetch("new-to-old", "http://alias").unwrap_or_default(), &["hello from api"]);

    for load in ["old-transparent", "old-explicit", "old-to-new", "new-to-old", "new-to-new", "cut-off", "rolled-back"]
    {
        kept.assert_lossless(load, load);
    }
    kept.exec("old-kept", "touch /tmp/stop").expect("the kept connection is told to finish");
    soon("the kept connection is answered", || kept.log("old-kept", "old-kept").contains("hello from api"));
    site.assert_nothing_restarted();
    assert!(site.consul.instances("ledger").is_empty());

    println!("The end of the address book");
    retire_the_address_book(&site);
}
