//! The custom resources. Their definitions are cluster-wide, so each test has an API server of its own.

mod hand_over;
mod ownership;

use moorline_tests::{
    resources::{intentions, resource},
    *,
};
use serde_json::{Value, json};

use crate::other_lab::OtherLab;

/// An installation in the namespace `moorline` that serves the resources. It is dropped before its lab.
struct Served {
    rig: Rig,
    _lab: OtherLab,
}

impl Served {
    fn start(purpose: &str, consul: &Consul, mut values: Value) -> Self {
        let lab = OtherLab::start(purpose);
        values["customResources"]["enabled"] = true.into();
        Self { rig: Rig::in_cluster(&lab.cluster(), "moorline", &consul.url, values), _lab: lab }
    }

    fn namespace(&self, name: &str) -> Namespace {
        self.rig.namespace.cluster.namespace(name)
    }
}

/// The entry at `KIND/NAME`, or null.
fn entry(consul: &Consul, path: &str) -> Value {
    consul.send("GET", &format!("config/{path}"), &Value::Null).unwrap_or_default()
}

/// All intentions, sorted, each as `SOURCE DESTINATION ACTION`.
fn all_intentions(consul: &Consul) -> Vec<String> {
    let listed = consul.get("connect/intentions");
    let words = |one: &Value| ["SourceName", "DestinationName", "Action"].map(|field| text(&one[field])).join(" ");
    let mut all: Vec<String> = items(&listed).iter().map(words).collect();
    all.sort();
    all
}

/// All that is stored, with its indexes.
fn snapshot(consul: &Consul) -> Vec<Value> {
    let kinds = ["service-defaults", "proxy-defaults", "service-resolver", "service-splitter", "service-router"];
    let mut stored: Vec<Value> =
        kinds.iter().flat_map(|kind| items(&consul.get(&format!("config/{kind}"))).to_vec()).collect();
    stored.extend_from_slice(items(&consul.get("connect/intentions")));
    stored
}

/// Changes an intention's action as an operator would, on any Consul.
fn edit_intention(consul: &Consul, source: &str, destination: &str, action: &str) {
    let body = json!({"SourceName": source, "DestinationName": destination, "SourceType": "consul", "Action": action});
    if consul_is_at_least(1, 9) {
        consul.put(&format!("connect/intentions/exact?source={source}&destination={destination}"), &body);
        return;
    }
    let listed = consul.get("connect/intentions");
    match items(&listed).iter().find(|one| one["SourceName"] == source && one["DestinationName"] == destination) {
        Some(old) => drop(consul.put(&format!("connect/intentions/{}", text(&old["ID"])), &body)),
        None => drop(consul.create_intention(source, destination, action)),
    }
}

fn http(name: &str) -> Value {
    resource("ServiceDefaults", name, json!({"protocol": "http"}))
}

/// A router, a splitter, a resolver and defaults, each of which Consul refuses without the next.
fn chain(name: &str) -> Vec<Value> {
    let route = json!({"match": {"http": {"pathPrefix": "/new", "methods": ["get"]}},
        "destination": {"serviceSubset": "v2", "requestTimeout": "90s"}});
    let splits = json!([{"weight": 33.333, "serviceSubset": "v1"}, {"weight": 66.667, "serviceSubset": "v2"}]);
    let subsets = json!({"v1": {"filter": "Service.Meta.version == 1"}, "v2": {}});
    vec![
        resource("ServiceRouter", name, json!({"routes": [route]})),
        resource("ServiceSplitter", name, json!({"splits": splits})),
        resource("ServiceResolver", name, json!({"subsets": subsets, "connectTimeout": "1.5s"})),
        http(name),
        intentions(name, &[("*", "deny"), ("web", "allow")]),
    ]
}

fn failing_over(name: &str, other: &str) -> Value {
    let spec = json!({"subsets": {"spare": {}}, "failover": {"*": {"service": other, "serviceSubset": "spare"}}});
    resource("ServiceResolver", name, spec)
}

const KINDS: &str = "proxydefaults,servicedefaults,serviceresolvers,servicesplitters,servicerouters,serviceintentions";

#[test]
#[ignore = "needs the lab: make test"]
fn resources_settle_in_any_order_are_mended_and_go_with_their_namespace() {
    const SERVICES: usize = 12;
    let consul = Consul::start();
    let mut served = Served::start("any-order", &consul, json!({}));
    let shop = served.namespace("shop");

    let [router, _, resolver, defaults, _] = &chain("api")[..] else { unreachable!() };
    shop.apply(std::slice::from_ref(router));
    shop.await_reason("servicerouters/api", "WaitingForAnotherEntry");
    shop.apply(std::slice::from_ref(resolver));
    soon("the router waits for its protocol", || {
        shop.await_reason("servicerouters/api", "WaitingForAnotherEntry").contains("waits for the protocol http")
    });
    shop.apply(std::slice::from_ref(defaults));
    within(5, "the router follows", || entry(&consul, "service-router/api").is_object());

    let mut folder: Vec<Value> = (0..SERVICES).flat_map(|index| chain(&format!("app-{index}"))).collect();
    let config = json!({"protocol": "tcp", "envoy_stats_tags": ["a=b"], "Limit": 0});
    folder.extend([failing_over("left", "right"), failing_over("right", "left")]);
    folder.push(resource("ProxyDefaults", "global", json!({"config": config})));
    fastrand::Rng::with_seed(17).shuffle(&mut folder);
    shop.apply(&folder);
    run(&mut shop.kubectl(&["wait", "--for=condition=Synced", "--timeout=1m", "--all", KINDS]));
    assert_eq!(snapshot(&consul).len(), SERVICES * 6 + 6);
    assert_eq!(entry(&consul, "service-router/app-3")["Routes"][0]["Destination"]["ServiceSubset"], "v2");
    assert_eq!(entry(&consul, "service-resolver/left")["Failover"]["*"]["Service"], "right");
    assert_eq!(entry(&consul, "service-resolver/right")["Failover"]["*"]["Service"], "left");

    // A new leader compares everything afresh. Its one write of a later resource shows that it has done so.
    let versions = || run(&mut shop.kubectl(&["get", KINDS, "-o", "jsonpath={.items[*].metadata.resourceVersion}"]));
    let before = (snapshot(&consul), versions());
    served.rig.server().process.signal("TERM");
    served.rig.server.take().unwrap().process.await_exit();
    served.rig.start();
    served.rig.server().await_metric(&format!("moorline_custom_resources{{synced=\"true\"}} {}", SERVICES * 5 + 6));
    assert_eq!((snapshot(&consul), versions()), before);

    consul.configure("service-resolver", "left", json!({"Subsets": {"spare": {}}}));
    consul.delete("config/service-router/app-1");
    edit_intention(&consul, "*", "app-2", "allow");
    within(5, "the edits in Consul are mended", || {
        entry(&consul, "service-resolver/left")["Failover"].is_object()
            && entry(&consul, "service-router/app-1").is_object()
            && all_intentions(&consul).contains(&"* app-2 deny".into())
    });

    // `kubectl wait` must not take the old generation's condition for the new one's.
    shop.apply(&[intentions("app-0", &[("*", "deny"), ("clerk", "allow")])]);
    run(&mut shop.kubectl(&["wait", "--for=condition=Synced", "serviceintentions/app-0"]));
    let toward = |one: &String| one.contains(" app-0 ");
    assert_eq!(
        all_intentions(&consul).into_iter().filter(toward).collect::<Vec<_>>(),
        ["* app-0 deny", "clerk app-0 allow"]
    );

    shop.delete("servicedefaults/api");
    assert_has(&shop.await_event("NotSynced"), &["ServiceDefaults shop/api is deleted", "stays for now"]);
    served.rig.server().await_metric("moorline_undeleted_config_entries 1");
    shop.delete("servicerouters/api");
    soon("the defaults follow their router", || entry(&consul, "service-defaults/api").is_null());

    shop.delete("namespace shop");
    soon("every entry has gone", || snapshot(&consul).is_empty());
}

#[test]
#[ignore = "needs the lab: make test"]
fn what_cannot_be_applied_is_kept_whole_and_says_why() {
    let consul = Consul::start_with_acls();
    let mut served = Served::start("refused", &consul, json!({}));
    let with_rights = |served: &mut Served, rules: &str| {
        served.rig.server().process.signal("TERM");
        served.rig.server.take().unwrap().process.await_exit();
        served.rig.variables = vec![("CONSUL_HTTP_TOKEN".into(), consul.token_with(rules))];
        served.rig.start();
    };
    let shop = served.namespace("shop");
    let policy = |name: &str| std::fs::read_to_string(repository().join("examples/migration").join(name)).unwrap();

    with_rights(&mut served, &policy("controller-policy.hcl"));
    shop.apply(&[intentions("api", &[("web", "deny")])]);
    assert_has(&shop.await_reason("serviceintentions/api", "ConsulAgentError"), &["Permission denied"]);
    served.rig.server().process.await_log(r#"intentions = "write""#);
    with_rights(&mut served, &policy("controller-policy-alone.hcl"));
    shop.await_reason("serviceintentions/api", "Synced");

    // Without its misspelt condition, this permission would allow every path.
    let mut misspelt = intentions("api", &[]);
    misspelt["spec"]["sources"] =
        json!([{"name": "web", "permissions": [{"action": "allow", "http": {"pathPrefx": "/a"}}]}]);
    let field = "spec.sources[0].permissions[0].http.pathPrefx";
    assert_has(&shop.apply(&[misspelt]), &["Warning", field, "write pathPrefix"]);
    assert_has(&shop.await_reason("serviceintentions/api", "InvalidResource"), &[field]);
    // So would a slip in the destination, if it removed the entry that the resource had.
    let mut nameless = intentions("api", &[("web", "deny")]);
    nameless["spec"]["destination"] = json!({"nmae": "api"});
    shop.apply(&[nameless]);
    soon("the slip is seen", || shop.await_reason("serviceintentions/api", "InvalidResource").contains("nmae"));

    let route = json!({"destination": {"retryOn": ["never"]}});
    shop.apply(&[http("api"), resource("ServiceRouter", "api", json!({"routes": [{}, route]}))]);
    assert_has(&shop.await_reason("servicerouters/api", "ConsulAgentError"), &["Consul refuses spec.routes[1]"]);
    assert_eq!(all_intentions(&consul), ["web api deny"]);
    let Output { code, printed } =
        output(&mut served.rig.moorline(&["check", "--live", "--values", &served.rig.values_file()]), "");
    assert_eq!(code, 1);
    assert_has(&printed, &["error[invalid-resource]", "warning[not-synced]: Consul refuses spec.routes[1]"]);

    let mut moved = intentions("api", &[("web", "deny")]);
    moved["spec"]["destination"]["name"] = "*".into();
    shop.apply(&[moved]);
    soon("the intentions have moved", || all_intentions(&consul) == ["web * deny"]);

    if !consul_is_at_least(1, 9) {
        edit_intention(&consul, "thief", "*", "deny");
        let mut widened = intentions("api", &[("web", "deny"), ("thief", "allow")]);
        widened["spec"]["destination"]["name"] = "*".into();
        shop.apply(&[widened]);
        shop.await_reason("serviceintentions/api", "ExternallyManagedConfigError");
        assert_eq!(all_intentions(&consul), ["thief * deny", "web * deny"]);

        let permissions = json!([{"action": "allow", "http": {"pathPrefix": "/"}}]);
        let spec = json!({"destination": {"name": "db"}, "sources": [{"name": "web", "permissions": permissions}]});
        shop.apply(&[resource("ServiceIntentions", "db", spec), resource("Mesh", "mesh", json!({}))]);
        assert_has(
            &shop.await_reason("serviceintentions/db", "ConsulAgentError"),
            &["spec.sources[0].permissions", "1.7.3"],
        );
        assert_has(&shop.await_reason("meshes/mesh", "ConsulAgentError"), &["upgrade Consul"]);
    }
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_cluster_in_a_secondary_datacenter_writes_to_the_primary() {
    let [primary, secondary] = Consul::federation();
    let served = Served::start("secondary", &secondary, json!({"customResources": {"primaryDatacenter": "dc1"}}));
    let shop = served.namespace("shop");
    for protocol in ["http", "grpc"] {
        shop.apply(&[resource("ServiceDefaults", "api", json!({"protocol": protocol}))]);
        shop.await_reason("servicedefaults/api", "Synced");
        assert_eq!(entry(&primary, "service-defaults/api")["Protocol"], protocol);
    }
    shop.delete("servicedefaults/api");
    soon("the entry has gone", || entry(&primary, "service-defaults/api").is_null());
}
