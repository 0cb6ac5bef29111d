//! Custom resources: how they are read, whose an entry is, and the order of changes on an old Consul.

use std::time::Duration;

use moorline_model::{
    config::Config,
    consul::catalog::ClusterId,
    resources::{
        EntryKey, Kind, Resource, consul_k8s,
        entry::{Entry, Writer},
        old_intentions::{Change, Intention, Toward},
        owned::{OwnedEntries, Owner},
        resolver_cycle,
        sync::{Action, Claims, Situation},
    },
};
use serde_json::{Value, json};

use crate::config;

const DEFINITION: &str = "0b5c1f9e-8a54";

fn read(kind: Kind, mut object: Value) -> Resource {
    object["metadata"]["namespace"] = "shop".into();
    object["metadata"]["name"] = "api".into();
    Resource::read(kind, serde_json::from_value(object["metadata"].clone()).expect("metadata"), &object)
}

fn writer() -> Writer {
    Writer { cluster: ClusterId::parse("east").expect("an id"), datacenter: "dc1".into() }
}

#[test]
fn each_mistake_is_named_by_its_field() {
    let source = |fields: Value| json!({"spec": {"destination": {"name": "api"}, "sources": [fields]}});
    let route = |fields: Value| json!({"spec": {"routes": [fields]}});
    for (kind, object, named) in [
        (Kind::ServiceDefaults, json!({"spec": {}, "protocol": "http"}), "protocol is not a known field"),
        (Kind::ServiceDefaults, json!({"spec": {"Protocol": "http"}}), "spec.Protocol is not a known field"),
        (Kind::ServiceDefaults, json!({"spec": {"Meta": {"a": "b"}}}), "spec.Meta is not a known field"),
        (Kind::ServiceDefaults, json!({"spec": {"protocol": "https"}}), "spec.protocol is \"https\""),
        (Kind::ServiceDefaults, json!({"spec": {"mode": "direct"}}), "spec.mode is decided"),
        (Kind::ServiceDefaults, json!({"spec": {"maxInboundConnections": -1}}), "below 0"),
        (Kind::ServiceDefaults, json!({"spec": {"maxInboundConnections": "5"}}), "is not a whole number"),
        (Kind::ServiceResolver, json!({"spec": {"connectTimeout": "15"}}), "which is no duration"),
        (Kind::ServiceResolver, json!({"spec": {"connectTimeout": "5 minutes"}}), "which is no duration"),
        (Kind::ServiceResolver, json!({"spec": {"connectTimeout": 15}}), "is not a duration"),
        (Kind::ServiceIntentions, source(json!({"name": "w-*", "action": "allow"})), "no part of a name"),
        (Kind::TerminatingGateway, json!({"spec": {"deployment": {"gatewayNam": "a"}}}), "gatewayNam is not a known"),
        (Kind::ServiceResolver, json!({"spec": {"defaultSubset": "v1"}}), "spec.defaultSubset names the subset"),
        (Kind::ServiceSplitter, json!({"spec": {"splits": [{"weight": 110}, {"weight": -10}]}}), "[1].weight is below"),
        (Kind::ServiceRouter, route(json!({"destination": {"prefixRewrite": "/"}})), "has no prefix to replace"),
        (Kind::ServiceRouter, route(json!({"match": {"http": {"pathExact": "a"}}})), "no request's path can match"),
        (Kind::ServiceRouter, route(Value::Null), "spec.routes[0] is empty"),
        (Kind::ServiceIntentions, source(json!({"name": "web"})), "has none of action, permissions"),
        (Kind::ServiceIntentions, source(json!({"name": "web", "action": "Deny"})), "action is \"Deny\""),
        (Kind::ServiceIntentions, source(json!({"name": "web", "action": "allow", "namespace": "a"})), "Enterprise"),
        (Kind::ServiceIntentions, json!({"spec": {"destination": {"name": "../a"}}}), "no service's name"),
    ] {
        let first = read(kind, object).mistakes().next().map(|finding| finding.message).unwrap_or_default();
        assert!(first.contains(named), "{named}: {first}");
    }
}

#[test]
fn the_empty_fields_that_consul_k8s_writes_into_a_resource_are_not_sent() {
    let spec = json!({"protocol": "HTTP", "expose": {}, "meshGateway": {"mode": ""}, "transparentProxy": {},
        "upstreamConfig": {"defaults": {"namespace": "default", "limits": {"maxConnections": 0}}, "overrides": []}});
    let sent = json!({"protocol": "http", "upstreamConfig": {"defaults": {"limits": {"maxConnections": 0}}}});
    assert_eq!(read(Kind::ServiceDefaults, json!({"spec": spec})).spec, sent);
}

#[test]
fn durations_are_read_as_go_reads_them() {
    for (written, nanoseconds) in
        [(".5s", 500_000_000_i64), ("1.5m30s", 120_000_000_000), ("-1h", -3_600_000_000_000), ("3µs", 3000)]
    {
        let resolver = read(Kind::ServiceResolver, json!({"spec": {"connectTimeout": written}}));
        assert_eq!(resolver.spec["connectTimeout"], nanoseconds, "{written}");
    }
}

#[test]
fn only_a_resolver_on_a_cycle_is_written_without_its_failover() {
    let toward =
        |other: &str| json!({"subsets": {"a": {}}, "failover": {"*": {"service": other, "serviceSubset": "a"}}});
    let specs =
        [("left", toward("right")), ("right", toward("left")), ("tail", toward("left")), ("own", toward("own"))];
    let broken_at = |name: &str| {
        let spec_of = |key: &EntryKey| specs.iter().find(|(name, _)| *name == key.name()).map(|(_, spec)| spec);
        resolver_cycle::broken_at(&EntryKey::new(Kind::ServiceResolver, name), spec_of)
    };
    assert_eq!(["left", "tail", "own"].map(broken_at), [Some(json!({"subsets": {"a": {}}})), None, None]);
}

/// What is done about an entry with this meta and the protocol `grpc`, on a Consul that keeps meta.
fn action(resource: Option<&Resource>, owner: Option<&Owner>, meta: Value, config: &Config) -> Action {
    let key = EntryKey::new(Kind::ServiceDefaults, "api");
    let entry = Entry::read(key.kind, &json!({"Name": "api", "Protocol": "grpc", "Meta": meta}));
    let claims = Claims { key: &key, resources: Vec::from_iter(resource), owner, definition: DEFINITION, config };
    let situation = Situation {
        claims,
        moved_owner: None,
        entry: Some(&entry),
        is_as_written: false,
        has_meta: true,
        writer: &writer(),
    };
    situation.decide().action
}

#[test]
fn only_an_entry_that_is_ours_is_written_or_deleted() {
    let any = Config::default();
    let defaults = |protocol: &str, annotations: Value, status: Value| {
        let object =
            json!({"metadata": {"annotations": annotations}, "spec": {"protocol": protocol}, "status": status});
        read(Kind::ServiceDefaults, object)
    };
    let migrate = json!({"consul.hashicorp.com/migrate-entry": "true"});
    let new = defaults("http", json!({}), Value::Null);
    let refused = defaults("http", json!({}), json!({"conditions": [{"type": "Synced", "status": "False"}]}));
    let migrating = defaults("grpc", migrate.clone(), Value::Null);
    let migrated = defaults("grpc", migrate, json!({"ownedEntry": "api"}));
    let listed = Owner::new(&new, DEFINITION, true);
    let never_written = Owner::new(&new, DEFINITION, false);
    let invalid = defaults("htp", json!({}), Value::Null);
    let of_an_earlier_definition = Owner::new(&new, "ffffffff-0000", true);

    let theirs = |datacenter: &str| json!({"consul.hashicorp.com/source-datacenter": datacenter});
    let other_cluster = json!({"consul.hashicorp.com/source-datacenter": "dc1", "moorline-cluster": "west"});
    for (case, resource, owner, meta, expected) in [
        ("consul-k8s's", Some(&new), None, theirs("dc1"), Action::Write),
        ("another datacenter's", Some(&new), None, theirs("dc2"), Action::Nothing),
        ("another cluster's", Some(&new), None, other_cluster.clone(), Action::Nothing),
        ("edited behind our back", Some(&new), Some(&listed), Value::Null, Action::Write),
        ("made while ours was refused", Some(&refused), Some(&never_written), Value::Null, Action::Disown),
        ("made while ours was refused, which is deleted", None, Some(&never_written), Value::Null, Action::Disown),
        ("consul-k8s's, and wanted by a resource with a mistake", Some(&invalid), None, theirs("dc1"), Action::Nothing),
        ("ours, and its resource has got a mistake", Some(&invalid), Some(&listed), writer().meta(), Action::Keep),
        ("migrated", Some(&migrating), None, other_cluster.clone(), Action::Write),
        ("migrated away again", Some(&migrated), Some(&listed), other_cluster.clone(), Action::Disown),
        ("deleted", None, Some(&listed), writer().meta(), Action::Delete),
        ("never listed", None, None, writer().meta(), Action::Nothing),
        ("gone with its definition", None, Some(&of_an_earlier_definition), writer().meta(), Action::Nothing),
        ("deleted, but another's by now", None, Some(&listed), other_cluster, Action::Disown),
    ] {
        assert_eq!(action(resource, owner, meta, &any), expected, "{case}");
    }

    let tied_elsewhere = config(json!({"consul": {"serviceNamespaces": {"api": ["billing"]}}}));
    assert_eq!(action(None, Some(&listed), writer().meta(), &tied_elsewhere), Action::Disown);
}

#[test]
fn the_list_of_owned_entries_keeps_its_stored_form() {
    let data = [("service-intentions".to_owned(), r#"{"*":["shop","api","0b5c1f9e",true]}"#.to_owned())].into();
    let owned = OwnedEntries::read(&data).expect("a list");
    let owner = Owner::new(&read(Kind::ServiceIntentions, json!({})), DEFINITION, true);
    assert_eq!(owned.0[&EntryKey::new(Kind::ServiceIntentions, "*")], owner);
    assert_eq!(owned.to_data(), data);
}

#[test]
fn on_an_old_consul_access_is_closed_before_any_is_opened_and_strangers_stay() {
    let stored = |source: &str, action: &str, meta: Value| -> Intention {
        let written =
            json!({"ID": source, "SourceName": source, "DestinationName": "api", "Action": action, "Meta": meta});
        serde_json::from_value(written).expect("an intention")
    };
    let ours = || writer().meta();
    let intentions = [
        stored("pardoned", "deny", ours()),
        stored("*", "deny", ours()),
        stored("former", "allow", ours()),
        stored("same", "allow", ours()),
        stored("stranger", "allow", Value::Null),
    ];
    let sources = json!([{"name": "*", "action": "allow"}, {"name": "same", "action": "allow"}, {"name": "thief", "action": "deny"}]);
    let resource = read(Kind::ServiceIntentions, json!({"spec": {"destination": {"name": "api"}, "sources": sources}}));
    let changes = Toward { intentions: &intentions, resource: Some(&resource), writer: &writer() }.changes();
    let describe = |change: &Change| match change {
        Change::Create(body) => format!("create {}", body["SourceName"].as_str().unwrap_or_default()),
        Change::Update { id, .. } => format!("update {id}"),
        Change::Delete { id } => format!("delete {id}"),
    };
    assert_eq!(
        Vec::from_iter(changes.iter().map(describe)),
        ["create thief", "delete former", "update *", "delete pardoned"]
    );
}

#[test]
fn their_lease_counts_unless_it_is_released_or_long_over() {
    let lasts = |holder: &str, renewed: &str| {
        let lease = json!({"spec": {"holderIdentity": holder, "leaseDurationSeconds": 15, "renewTime": renewed}});
        consul_k8s::lease_lasts(&lease, "2026-01-01T12:00:00Z".parse().expect("a time"))
    };
    assert_eq!(lasts("injector", "2026-01-01T11:59:00.000000Z"), Duration::from_secs(15));
    assert_eq!(lasts("injector", "2026-01-01T11:00:00.000000Z"), Duration::ZERO);
    assert_eq!(lasts("", "2026-01-01T12:00:00.000000Z"), Duration::ZERO);
}
