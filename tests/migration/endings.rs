//! The guide's two endings, under load and with default deny.

use moorline_tests::{
    resources::{intentions, resource},
    *,
};
use serde_json::{Value, json};

use crate::{await_pods_of, commands_of, release::Release, traffic::Traffic};

/// A cluster whose two namespaces have both been moved.
struct Moved {
    release: Release,
    traffic: Traffic,
    shop: Namespace,
    lobby: Namespace,
}

impl Moved {
    fn start(has_cni_plugin: bool, more_values: Value) -> Self {
        let cluster = Cluster::lab();
        let release = Release::install(&cluster, has_cni_plugin, more_values);
        let traffic = Traffic::start(&cluster);
        let mut this = Self { release, traffic, shop: cluster.namespace("shop"), lobby: cluster.namespace("lobby") };
        this.follow("There");
        await_pods_of(&this.shop, "moorline");
        this.traffic.follow_new_pods();
        for commands in &commands_of("There")[3..] {
            this.release.run(&commands.replace("shop", "lobby"));
        }
        this.await_our_pods();
        this
    }

    fn follow(&self, section: &str) {
        for commands in commands_of(section) {
            self.release.run(&commands);
        }
    }

    fn await_our_pods(&mut self) {
        await_pods_of(&self.shop, "moorline");
        await_pods_of(&self.lobby, "moorline");
        self.traffic.follow_new_pods();
        self.traffic.assert_the_deny_holds();
    }

    fn check(&self) -> String {
        self.release.run("moorline check --live 2>&1 || true")
    }

    /// Every entry, with its indexes.
    fn entries(&self) -> String {
        self.release.run(
            r#"for kind in mesh proxy-defaults jwt-provider service-{defaults,resolver,splitter,router,intentions} \
                {ingress,terminating}-gateway exported-services; do
              for name in $(consul config list -kind $kind); do consul config read -kind $kind -name "$name" | jq -c .; done
            done"#,
        )
    }

    /// Resources of every kind that change nothing for the services that call each other.
    fn apply_every_kind(&self) {
        let mut all = Vec::new();
        for manifest in resources::with_every_field() {
            let renamed = manifest.to_string().replace("\"api\"", "\"spare\"");
            let mut manifest: Value = serde_json::from_str(&renamed).expect("JSON");
            match (text(&manifest["kind"]), text(&manifest["metadata"]["name"])) {
                ("Mesh", _) => manifest["spec"] = json!({"allowEnablingPermissiveMutualTLS": true}),
                ("ProxyDefaults", _) => manifest["spec"] = json!({"config": {"local_connect_timeout_ms": 4000}}),
                // Consul gives every Envoy a cluster for remote keys. Release 1.2 lacks some of the other fields.
                ("JWTProvider", "login") => {
                    manifest["spec"]["jsonWebKeySet"] = json!({"local": {"filename": "/keys.json"}});
                }
                ("JWTProvider", _) | ("ExportedServices", _) => continue,
                ("TerminatingGateway", _) => {
                    manifest["spec"] = json!({"services": [{"name": "outside"}]});
                    manifest["metadata"]["name"] = "way-out".into();
                }
                ("ServiceDefaults", "spare") => manifest["spec"]["upstreamConfig"]["overrides"] = json!([]),
                // Their webhook is stricter than Consul about these two, and 1.2 cannot read a `requestTimeout` back.
                ("ServiceResolver", _) => {
                    manifest["spec"]["failover"] = json!({"v1": {"serviceSubset": "all"}});
                    manifest["spec"]["requestTimeout"] = "0s".into();
                }
                ("IngressGateway", _) => manifest["spec"]["listeners"][0]["protocol"] = "tcp".into(),
                ("ServiceSplitter", _) => {
                    manifest["spec"] = json!({"splits": [{"weight": 33.33, "serviceSubset": "v1"}, {"weight": 66.67}]});
                }
                _ => {}
            }
            all.push(manifest);
        }
        all.push(resource("ServiceDefaults", "admin", json!({"protocol": "http"})));
        self.shop.apply(&all);
        for one in &all {
            let name = format!("{}/{}", text(&one["kind"]), text(&one["metadata"]["name"]));
            run(&mut self.shop.kubectl(&["wait", "--for=condition=Synced", "--timeout=2m", &name]));
        }
    }

    /// A change of a resource reaches Consul, and so does its deletion.
    fn assert_resources_are_served(&self) {
        let is_there = || self.release.run("consul config list -kind service-intentions").contains("trial");
        self.shop.apply(&[intentions("trial", &[("web", "allow")])]);
        soon("the entry is written", is_there);
        self.shop.delete("serviceintentions/trial");
        soon("the entry is deleted", || !is_there());
    }

    fn switch_off(&mut self) -> String {
        self.apply_every_kind();
        let before = self.entries();
        for (step, commands) in commands_of("Switch consul-k8s's injector off").iter().enumerate() {
            if step == 2 {
                self.await_our_pods();
                assert_has(&self.check(), &["do not set their connectInject.enabled=false", "kubectl annotate crd"]);
            }
            self.release.run(commands);
        }
        self.shop.await_reason("serviceintentions/api", "Synced");
        self.lobby.await_reason("serviceintentions/desk", "Synced");
        self.assert_resources_are_served();
        assert_eq!(self.entries(), before);
        assert_has(&self.check(), &["0 errors"]);
        assert!(!self.check().contains("hand-over") && !self.check().contains("not-synced"));
        assert!(!self.release.run("helm get manifest consul -n consul").contains("CustomResourceDefinition"));
        assert!(!self.release.run("kubectl get crd -l app=consul -o name").contains("serviceintentions"));
        self.assert_new_pods_need_no_label();
        before
    }

    fn assert_new_pods_need_no_label(&self) {
        let annex = self.shop.cluster.namespace("annex");
        let porter = App::worker("porter").with_spec("serviceAccountName", "porter".into());
        annex.apply(&[crate::traffic::account("porter")]);
        annex.start(&[&porter]);
        assert_eq!(annex.get("pods/porter")["metadata"]["labels"][key("connect-inject-managed-by")], "moorline");
        annex.delete("pod porter");
    }
}

#[test]
#[ignore = "needs LAB_CONSUL, LAB_CONSUL_K8S and LAB_DATAPLANE: make test"]
fn switched_off_and_on() {
    let mut moved = Moved::start(false, json!({}));
    let before = moved.switch_off();

    moved.follow("Switch it on again");
    soon("their controller has the resources again", || {
        moved.shop.resource("serviceintentions/api")["metadata"]["finalizers"].is_array()
    });
    moved.assert_resources_are_served();
    assert_eq!(moved.entries(), before);

    moved.follow("And back");
    await_pods_of(&moved.shop, "consul-k8s-endpoints-controller");
    moved.traffic.follow_new_pods();
    moved.traffic.assert_the_deny_holds();
    moved.traffic.assert_lossless(8);
}

#[test]
#[ignore = "needs LAB_CONSUL, LAB_CONSUL_K8S and LAB_DATAPLANE: make test"]
fn switched_off_with_its_plugin() {
    let mut moved = Moved::start(true, json!({}));
    assert_has(&moved.check(), &["connectInject.cni.provider=moorline"]);
    moved.switch_off();
    let configuration = moved.release.run("cat $LAB_DIR/cni/*.conflist");
    assert!(configuration.contains("moorline-cni") && !configuration.contains("consul-cni"));
    moved.traffic.assert_the_deny_holds();
    moved.traffic.assert_lossless(9);
}

#[test]
#[ignore = "needs LAB_CONSUL, LAB_CONSUL_K8S and LAB_DATAPLANE: make test"]
fn stays() {
    let small = json!({"requests": {"cpu": "1m", "memory": "50Mi"}, "limits": {"cpu": "2", "memory": "1Gi"}});
    let gateway =
        json!({"enabled": true, "defaults": {"replicas": 1, "resources": small}, "gateways": [{"name": "front"}]});
    let moved = Moved::start(false, json!({"ingressGateways": gateway}));
    assert_has(&moved.check(), &["consul-k8s stays", "the gateway consul/consul-consul-front"]);
    moved.follow("consul-k8s stays");
    assert_has(&moved.check(), &["the move is complete", "0 errors, 0 warnings"]);
    moved.assert_new_pods_need_no_label();

    let listeners = json!([{"port": 8080, "protocol": "tcp", "services": [{"name": "desk"}]}]);
    let sources = ["clerk-out", "api", "front"].map(|name| (name, "allow"));
    moved
        .lobby
        .apply(&[resource("IngressGateway", "front", json!({"listeners": listeners})), intentions("desk", &sources)]);
    let address = moved.release.namespace.get("services/consul-consul-front")["spec"]["clusterIP"].take();
    let answer = until("their gateway reaches our pod", || http_get(&format!("http://{}:8080", text(&address))));
    assert_has(&answer, &["hello from desk"]);
    moved.traffic.assert_lossless(6);
}
