//! The replies of Consul 1.12.9, 1.14.9 and 1.16.1.

use moorline_consul::{
    Client, Credentials, Error, Unsuited,
    catalog::{self, Health, NodeServices},
    connect::Roots,
};
use moorline_model::{
    checks::mismatch::{self, Right, Sidecar},
    config::LeafSource,
    consul::{
        catalog::{Check, ClusterId, Entry, Instance, NewerFields, tagged},
        spiffe::SpiffeId,
    },
    routing::{
        chain::{Chain, Target},
        defaults::Defaults,
        intentions::{Denial, Source},
        mesh_entry::MeshEntry,
    },
};
use moorline_stream::{
    key::{ConsulKey, EntryKind},
    query::{Query, Reader},
};
use moorline_tests::{Recording, Stub, assert_has};
use serde_json::{Value, json};

use crate::{login, with_client};

const CURRENT: &str = "1.16.1";
const SERVERS: &str = "/v1/catalog/service/consul";
const SIGN: &str = "ConnectCAService/Sign";

/// Answers a request whose target has one of these parts with the reply of that name.
fn replaying(version: &str, replies: &'static [(&str, &str)]) -> Stub {
    let recording = Recording::of(version);
    Stub::start(move |asked| {
        let mut replies = replies.iter().chain(&[(SERVERS, "servers"), ("/connect/ca/roots", "roots")]);
        let (_, name) = replies.find(|(part, _)| asked.target.contains(part)).expect("a reply for this request");
        recording.reply(name)
    })
}

fn anonymously<T>(stub: &Stub, story: impl AsyncFnOnce(Client) -> T) -> T {
    with_client(stub, Credentials::None, story)
}

/// Registers three entries that have both of the newer fields. `agent` is the version that decodes them.
fn register_with(servers: &str, agent: &str) -> (NewerFields, Vec<Value>) {
    let servers = Recording::of(servers);
    let agent = Recording::of(agent);
    let stub = Stub::start(move |asked| match asked.target.as_str() {
        SERVERS => servers.reply("servers"),
        _ if asked.body.contains("Locality") => agent.reply("register-locality"),
        _ => agent.reply("register-mode"),
    });
    let instance = json!({"ID": "a", "Proxy": {"Mode": "transparent"}, "Locality": {"Region": "eu", "Zone": "eu-1"}});
    let instance: Instance = serde_json::from_value(instance).expect("an instance");
    let entry = Entry { node: "n".into(), node_address: "10.0.0.1".into(), instance, check: Check::default() };
    let fields = anonymously(&stub, async |consul| {
        let cluster = ClusterId::parse("c").expect("an id");
        consul.register(&entry, &cluster).await?;
        consul.register(&entry, &cluster).await?;
        consul.register(&entry, &cluster).await
    });
    assert_eq!(stub.asked(SERVERS).len(), 1);
    let sent = stub.asked("catalog/register").into_iter().map(|asked| {
        let service = &serde_json::from_str::<Value>(&asked.body).expect("JSON")["Service"];
        json!([service["Proxy"]["Mode"], service["Locality"]["Zone"]])
    });
    (fields.expect("the entry is taken"), sent.collect())
}

#[test]
fn a_current_server_gets_mode_and_locality() {
    assert_eq!(register_with(CURRENT, CURRENT), (NewerFields::ALL, vec![json!(["transparent", "eu-1"]); 3]));
}

#[test]
fn a_server_without_locality_still_gets_the_mode() {
    let (fields, sent) = register_with("1.14.9", "1.14.9");
    assert_eq!(fields, NewerFields { proxy_mode: true, locality: false });
    assert_eq!(sent, vec![json!(["transparent", null]); 3]);
}

#[test]
fn an_agent_that_is_older_than_its_servers_is_offered_a_field_only_once() {
    let (_, sent) = register_with(CURRENT, "1.14.9");
    assert_eq!(sent[0], json!(["transparent", "eu-1"]));
    assert_eq!(sent[1..], vec![json!(["transparent", null]); 3]);
}

#[test]
fn a_sidecar_makes_its_own_key_unless_the_servers_are_known_not_to_sign() {
    let signs = |stub: Stub| {
        anonymously(&stub, async |consul| LeafSource::Auto.signs_over_grpc(&consul.servers().await.unwrap()))
    };
    assert!(!signs(replaying("1.12.9", &[])));
    assert!(signs(replaying("1.14.9", &[])));
    assert!(signs(replaying(CURRENT, &[])));
    assert!(signs(replaying("1.12.9", &[(SERVERS, "servers-hidden")])));
}

#[test]
fn a_signed_certificate_and_a_refusal_are_read() {
    let sign = |stub: Stub| anonymously(&stub, async |consul| consul.sign("a request").await);
    for version in ["1.14.9", CURRENT] {
        assert!(sign(replaying(version, &[(SIGN, "sign")])).unwrap().starts_with("-----BEGIN CERTIFICATE-----"));
        let refusal = sign(replaying(version, &[(SIGN, "sign-denied")])).unwrap_err();
        assert!(refusal.is_forbidden() && !refusal.is_without_grpc(), "{refusal}");
    }
}

#[test]
fn the_probe_tells_a_server_that_signs_from_one_that_does_not() {
    let check = |stub: Stub, leaf_source| {
        anonymously(&stub, async |consul| consul.check_for(&Sidecar::Moorline { leaf_source }, None).await)
    };
    check(replaying(CURRENT, &[(SIGN, "sign-nothing")]), LeafSource::Auto).unwrap();
    check(replaying("1.12.9", &[]), LeafSource::Auto).unwrap();

    let Err(Unsuited::Mismatch(finding)) = check(replaying("1.12.9", &[]), LeafSource::Grpc) else { panic!() };
    assert_has(&finding.to_string(), &["needs Consul 1.13", "Consul 1.12.9", "consul.leafSource=auto"]);

    // The port is that of the HTTP API, or of a client agent.
    let Err(Unsuited::Mismatch(finding)) = check(replaying(CURRENT, &[(SIGN, "roots")]), LeafSource::Auto) else {
        panic!()
    };
    assert_has(&finding.fix, &["set the chart value consul.grpcPort="]);
}

#[test]
fn the_roots_are_read() {
    let stub = replaying(CURRENT, &[]);
    let roots: Roots = anonymously(&stub, async |consul| consul.send(&Roots::request()).await?.json()).unwrap();
    assert!(roots.trust_domain.ends_with(".consul") && roots.roots[0].root_cert.contains("BEGIN CERTIFICATE"));
}

#[test]
fn an_entry_with_port_70000_hides_no_neighbour_and_is_not_taken_for_absent() {
    let stub = replaying(CURRENT, &[("/health/", "health"), ("/node-services/", "node-services")]);
    anonymously(&stub, async |consul| {
        let listed: Vec<Health> = catalog::list(&consul.send(&Health::of_proxies("api", "")).await.unwrap()).unwrap();
        let [good] = &listed[..] else { panic!("{listed:?}") };
        assert_eq!(good.service.id, "good");
        assert!(good.service.tagged_address(tagged::VIRTUAL_IP).is_some());

        let held = NodeServices::read(&consul.send(&NodeServices::request("n")).await.unwrap()).unwrap();
        assert!(held.services.iter().map(|instance| instance.id.as_str()).eq(["bad", "good"]));
    });
}

#[test]
fn an_answer_that_acls_have_thinned_is_known_as_such() {
    let stub = replaying(CURRENT, &[("/health/", "health-filtered")]);
    let reply = anonymously(&stub, async |consul| consul.send(&Health::of_proxies("api", "")).await.unwrap());
    assert!(matches!(reply.whole(), Err(Error::Partial)));
}

#[test]
fn an_unreachable_datacenter_is_an_outage() {
    let stub = replaying(CURRENT, &[("/health/", "unknown-datacenter")]);
    let outcome = anonymously(&stub, async |consul| consul.send(&Health::of_proxies("api", "nowhere")).await);
    assert!(outcome.is_err_and(|error| error.is_transient()));
}

#[test]
fn deleting_a_token_that_is_gone_succeeds() {
    for version in ["1.14.9", CURRENT] {
        let stub = replaying(version, &[("/acl/token/", "delete-gone-token")]);
        anonymously(&stub, async |consul| consul.delete_token("gone").await).unwrap();
    }
}

#[test]
fn a_right_that_the_token_lacks_is_named() {
    let stub = replaying(CURRENT, &[("/acl/authorize", "authorize-rights")]);
    let rights = [Right::to_read_node("n"), Right::to_be_service("api")];
    assert_eq!(anonymously(&stub, async |consul| consul.lacking(&rights).await).unwrap(), rights[1..]);
}

#[test]
fn the_table_of_virtual_ips_is_read_and_written_and_its_refusal_names_the_value() {
    let stub = replaying(CURRENT, &[("/discovery-chain/", "chain-assigned"), ("/service-virtual-ip", "assign")]);
    anonymously(&stub, async |consul| {
        let row = consul.virtual_ips("api").await.unwrap();
        assert_eq!((row.allocated.len(), &row.manual[..]), (1, &["10.96.0.20".to_owned()][..]));
        assert!(consul.assign_virtual_ips("api", &row.manual).await.unwrap());
    });

    let stub = replaying(CURRENT, &[("/service-virtual-ip", "assign-denied")]);
    let refusal = anonymously(&stub, async |consul| consul.assign_virtual_ips("api", &[]).await).unwrap_err();
    assert!(refusal.needs_mesh_write());
    assert_has(&mismatch::registration_rejected(&refusal.to_string()).fix, &["consul.acls.meshWrite=true"]);
}

#[test]
fn the_sources_of_a_service_intentions_entry_decide_and_are_watched_by_their_match() {
    let stub = replaying(CURRENT, &[("/intentions/match", "intentions"), ("/connect/authorize", "authorize-stranger")]);
    let policy = anonymously(&stub, async |consul| {
        let mut watch = consul.watch(consul.intention_changes("api").await.unwrap());
        for _ in 0..2 {
            watch.next().await.unwrap();
        }
        let id = SpiffeId { trust_domain: "a.consul".into(), datacenter: "dc1".into(), service: "api".into() };
        consul.policy(&id).await.unwrap()
    });
    assert_eq!(stub.asked("/intentions/match?by=destination&name=api&index=").len(), 1);
    assert_eq!(
        ["web", "intruder", "reader", "stranger"].map(|source| policy.admit(&Source::local(source))),
        [Ok(()), Err(Denial::ByIntention), Err(Denial::NeedsLayerSeven), Err(Denial::ByDefault)]
    );
}

#[test]
fn only_a_client_that_logs_in_keeps_out_of_consuls_streams() {
    for (credentials, avoids_streams) in [(Credentials::Token("kept".into()), false), (login(), true)] {
        let recording = Recording::of(CURRENT);
        let stub = Stub::start(move |asked| match asked.target.as_str() {
            "/v1/acl/login" => http::Response::new(br#"{"SecretID": "fresh"}"#.to_vec()),
            _ => recording.reply("health"),
        });
        with_client(&stub, credentials, async |consul| {
            let mut watch = consul.watch(Health::of_proxies("api", ""));
            for _ in 0..2 {
                watch.next().await.unwrap();
            }
        });
        assert_eq!(stub.asked("index=")[0].target.contains("&near="), avoids_streams);
    }
}

/// What a replica would send for `key`, where Consul gives the reply of that name.
fn answer_to<T: serde::de::DeserializeOwned>(key: ConsulKey, reply: &'static [(&str, &str)]) -> T {
    let answer = anonymously(&replaying(CURRENT, reply), async |consul| {
        let reader = Reader { consul, cluster: None, own_datacenter: "dc1".into(), services_with_defaults: None };
        Query::new(reader.into(), key).read(None, &|_| true).await
    });
    serde_json::from_slice(&answer.expect("Consul answers").expect("a first answer")).expect("an answer of that type")
}

#[test]
fn the_mesh_entry_and_the_mutual_tls_mode_are_read_and_an_absent_entry_limits_nothing() {
    let entry = |kind, name: &str| ConsulKey::ConfigEntry { kind, name: name.into() };
    let absent: MeshEntry = answer_to(entry(EntryKind::Mesh, "mesh"), &[("/config/", "mesh-absent")]);
    assert_eq!(absent, MeshEntry::default());

    let mesh: MeshEntry = answer_to(entry(EntryKind::Mesh, "mesh"), &[("/config/", "mesh")]);
    assert!(mesh.allows_permissive && !mesh.allows_calls_outside(false));
    let suite = "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256";
    assert!(!mesh.tls.incoming.allows_tls_12_suite(suite) && mesh.tls.outgoing.allows_tls_12_suite(suite));

    let replies =
        &[("/config/proxy-defaults", "mesh-absent"), ("/open", "defaults-permissive"), ("", "defaults-absent")];
    let absent: Defaults = answer_to(entry(EntryKind::ServiceDefaults, "other"), replies);
    assert_eq!(absent, Defaults::default());
    let defaults = answer_to(entry(EntryKind::ServiceDefaults, "open"), replies);
    assert!(Defaults::are_permissive(&defaults, &Defaults::default()));
}

#[test]
fn a_service_without_instances_has_its_virtual_ip_and_its_redirect_in_its_chain() {
    let key = ConsulKey::Chain { service: "alias".into(), datacenter: String::new() };
    let chain: Chain = answer_to(key, &[("/discovery-chain/", "chain-without-instances")]);
    let rules = chain.traffic_rules("dc1");
    let [target] = rules.default_targets(0.0) else { panic!("{rules:?}") };
    assert_eq!((rules.virtual_ips.len(), &target.instances), (1, &Target::whole("open")));
}
