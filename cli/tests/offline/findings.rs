//! The wording of every finding, as a snapshot. `INSTA_UPDATE=always` rewrites the snapshots for review.

use std::collections::BTreeSet;

use moorline_model::{
    annotations::{
        dependencies::{self, Dependency, Lack},
        own_cni,
    },
    checks::{
        audit, cilium, discovery,
        mismatch::{self, GrpcPort, Right, Sidecar, TokenSource},
        preflight::{
            self, Component,
            hand_over::{self, Facts, Progress},
        },
    },
    config::{Config, LeafSource},
    consul::{catalog::ClusterId, servers::Servers},
    finding::{Code, Finding},
    identity::{Identity, advice},
    kubernetes::{Meta, Pod, selector::Selector},
    registration::startup::{self, OwnPod},
    resources::{
        Kind, Resource,
        entry::{Entry, Writer},
        refusal,
        sync::{Claims, Situation},
    },
};
use serde_json::{Value, json};

use crate::{TWO_SERVICES, calls, deployment, resource, service, typed, with_values};

const ACLS: &str = "consul: {acls: {enabled: true}}";

/// What `moorline check` prints for these manifests, with the chart's defaults.
fn checked(manifests: &[&str]) -> String {
    checked_with("", manifests)
}

fn checked_with(values: &str, manifests: &[&str]) -> String {
    let ran = with_values("check", values, &manifests.concat());
    assert_eq!(ran.err, "");
    ran.out
}

/// The Deployment `api` with these annotations, and its Service.
fn api(annotations: &str) -> String {
    deployment("api", annotations) + &service("api", "app: api")
}

fn pod() -> Pod {
    typed(json!({"metadata": {"namespace": "shop", "name": "api-0"}}))
}

fn own_pod() -> OwnPod {
    OwnPod { namespace: "shop".into(), name: "api-0".into(), account: "api".into(), ..OwnPod::default() }
}

fn shown(finding: Option<Finding>) -> String {
    finding.expect("the example draws a finding").to_string()
}

fn applied(kind: Kind, spec: Value) -> Resource {
    Resource::read(kind, typed(json!({"namespace": "shop", "name": "api"})), &json!({"spec": spec}))
}

fn entry_not_ours() -> String {
    let defaults = applied(Kind::ServiceDefaults, json!({"protocol": "http"}));
    let key = defaults.key();
    let situation = Situation {
        claims: Claims {
            key: &key,
            resources: vec![&defaults],
            owner: None,
            definition: "",
            config: &Config::default(),
        },
        moved_owner: None,
        entry: Some(&Entry::read(Kind::ServiceDefaults, &json!({"Name": "api", "Protocol": "grpc"}))),
        is_as_written: false,
        has_meta: true,
        writer: &Writer { cluster: ClusterId::parse("east").expect("an id"), datacenter: "dc1".into() },
    };
    shown(situation.decide().outcomes.remove(0).1.finding)
}

fn next_step(values: Value) -> String {
    let definitions = [json!({"metadata": {"labels": {"app": "consul"}}})];
    let facts = Facts { definitions: &definitions, ..Facts::default() };
    match hand_over::progress(&facts, &Config::from_values(values).expect("values")) {
        Progress::Next(finding) => finding.to_string(),
        other => panic!("{other:?}"),
    }
}

fn their_deployment(command: &str, subcommand: &str) -> Component {
    let template = json!({"spec": {"containers": [{"command": ["/bin/sh", "-ec", command]}]}});
    let object = json!({"metadata": {"namespace": "consul", "name": subcommand}, "spec": {"template": template}});
    Component::read(&object, subcommand).expect("one of consul-k8s's")
}

fn injector_overlap() -> String {
    let injector = their_deployment("inject-connect -allow-k8s-namespace='*'", "inject-connect");
    let namespaces: [Meta; 1] = [typed(json!({"name": "shop"}))];
    shown(preflight::injector_overlap(&[Selector::default()], &injector, namespaces.iter(), &Config::default()))
}

fn settings_differ() -> String {
    let command = "inject-connect -default-inject=true -allow-k8s-namespace='*' -enable-consul-dns=true";
    shown(preflight::settings_differ(&their_deployment(command, "inject-connect"), &Config::default()))
}

fn sync_overlap() -> String {
    let config = Config::from_values(json!({"syncCatalog": {"enabled": true}})).expect("values");
    shown(preflight::sync_overlap(&their_deployment("sync-catalog", "sync-catalog"), &config))
}

fn catalog_change() -> String {
    let names = |names: &[&str]| names.iter().map(ToString::to_string).collect::<BTreeSet<_>>();
    let theirs = names(&["api", "api-peers"]);
    shown(preflight::catalog_change(&theirs, &names(&["api", "worker"]), &theirs))
}

fn dependency_missing() -> String {
    let dependency = Dependency::Service { name: typed(json!("db")), instances: 2 };
    dependencies::still_missing(&[(&dependency, Lack::Instances { passing: 1, registered: 3 })], 300).to_string()
}

fn consul_mismatches() -> String {
    let servers = |meta: Value| {
        let mut servers = Servers::default();
        servers.add("dc1", &typed(meta));
        servers
    };
    let stock = servers(json!({"version": "1.16.1", "grpc_tls_port": "8503"}));
    let old = servers(json!({"version": "1.12.9"}));
    let no_grpc = |port, uses_tls| mismatch::no_grpc(GrpcPort { port, uses_tls }, &stock, "connection refused");
    let envoy =
        |tag: &str| Sidecar::Dataplane { image: format!("hashicorp/consul-dataplane:{tag}"), is_redirected: true };
    let login = TokenSource::Login { auth_method: "moorline" };
    let rights = Right::of_controller("any", true);
    let too_old = "the versions do not suit each other";
    let findings = [
        no_grpc(8502, true),
        no_grpc(8503, true),
        no_grpc(8502, false),
        Sidecar::Moorline { leaf_source: LeafSource::Grpc }.check_versions(&old, None).expect_err(too_old),
        envoy("1.2.8").check_versions(&old, None).expect_err(too_old),
        envoy("1.2.0").check_versions(&stock, None).expect_err(too_old),
        envoy("1.2.8").check_versions(&stock, "fd00::1".parse().ok()).expect_err(too_old),
        mismatch::connect_is_off(),
        mismatch::acls_are_off(),
        mismatch::no_auth_method("moorline"),
        mismatch::pods_have_no_token(),
        mismatch::controller_lacks(&rights, TokenSource::None),
        mismatch::controller_lacks(&rights, TokenSource::Secret),
        mismatch::controller_is_refused(login, "Consul answered 403: Permission denied"),
        mismatch::pod_lacks(&Right::to_be_service("api"), login),
    ];
    findings.map(|finding| finding.to_string()).join("\n\n")
}

fn peer_intention() -> String {
    let set = deployment("api", "")
        .replace("Deployment", "StatefulSet")
        .replace("spec:\n  template", "spec:\n  replicas: 2\n  template")
        .replace("spec: {containers", "spec: {serviceAccountName: api, containers");
    checked_with(ACLS, &[&set, &service("api", "app: api"), "  clusterIP: None\n"])
}

/// The findings about the streams of a cluster with this one running sidecar, whose UID is `api`.
fn streams(annotations: Value, served: &[&str], has_address_book: bool) -> String {
    let pod = typed(json!({
        "metadata": {"namespace": "shop", "name": "api-0", "uid": "api", "annotations": annotations},
        "spec": {"initContainers": [{"name": "moorline-sidecar"}]},
        "status": {"conditions": [{"type": "Initialized", "status": "True"}]},
    }));
    let served = served.iter().map(ToString::to_string).collect();
    let findings = discovery::findings(&[pod], &served, has_address_book, &Config::default());
    findings.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n\n")
}

fn cannot_audit() -> String {
    let manifest = api("moorline.dev/intentions: audit, moorline.dev/sidecar: dataplane");
    let mut older = pod();
    older.spec.init_containers.push(typed(json!({"name": "moorline-sidecar"})));
    let running: Vec<String> = audit::on_running_pods(&[&pod(), &older]).iter().map(Finding::to_string).collect();
    checked_with("connectInject: {allowAudit: true}", &[&manifest]) + "\n" + &running.join("\n\n")
}

fn with_a_stream_address() -> Value {
    json!({"moorline.dev/discovery": "10.96.0.9:8444", "consul.hashicorp.com/transparent-proxy-status": "enabled"})
}

/// The match is exhaustive, so a new code cannot be added without its example.
fn example(code: Code) -> String {
    match code {
        Code::MultipleServices => checked(&[TWO_SERVICES]),
        Code::NoService => checked(&[&deployment("api", "")]),
        Code::AccountMismatch => checked_with(ACLS, &[&api("")]),
        Code::NameNotAllowed => checked_with("consul: {serviceNamespaces: {api: [shop]}}", &[&api("")]),
        Code::InvalidAnnotation => checked(&[&api("consul.hashicorp.com/connect-service-upstreams: db")]),
        Code::InvalidPod => checked(&[&api("").replace("containerPort: 80", "containerPort: 20000")]),
        Code::HostNetwork => checked(&[&api("").replace("spec: {containers", "spec: {hostNetwork: true, containers")]),
        Code::ServiceIgnored => {
            let service = typed(json!({"metadata": {"namespace": "shop", "name": "api"}}));
            advice::service_ignored(&pod(), &service).to_string()
        }
        Code::NotInjected => advice::not_injected(&pod()).to_string(),
        Code::NotRegistered => own_pod().not_registered("node-moorline-east", 120).to_string(),
        Code::ConsulUnreachable => startup::consul_unreachable("http://consul:8500", "connection refused").to_string(),
        Code::ConsulMismatch => consul_mismatches(),
        Code::LoginRefused => own_pod().login_refused("Consul answered 403: Permission denied").to_string(),
        Code::DependencyCycle => checked(&[
            &api("moorline.dev/depends-on: db"),
            &deployment("db", "moorline.dev/depends-on: api"),
            &service("db", "app: db"),
        ]),
        Code::DependencyMissing => dependency_missing(),
        Code::InjectorOverlap => injector_overlap(),
        Code::SyncOverlap => sync_overlap(),
        Code::SuccessorsWillFail => {
            let identity: Identity = typed(json!([{"name": "api", "service": "api", "port": 80}]));
            let cause = Finding::new(Code::NoService, "no Service selects shop/api-0", "create one");
            advice::successors_will_fail(&identity, &cause).to_string()
        }
        Code::SurplusServices => {
            checked(&[&api("consul.hashicorp.com/connect-service: api"), &service("admin", "app: api")])
        }
        Code::NamespaceExcluded => checked_with("connectInject: {k8sDenyNamespaces: [default]}", &[&api("")]),
        Code::MisplacedKey => checked(&[&api("consul.hashicorp.com/service-ignore: 'true'")]),
        Code::UnknownKey => checked(&[&api("consul.hashicorp.com/connect-servce: api")]),
        Code::UnsupportedKey => checked(&[&api("consul.hashicorp.com/consul-namespace: shop")]),
        Code::IneffectiveIgnore => {
            let marked = "{name: api, labels: {consul.hashicorp.com/service-ignore: 'yes'}}";
            checked(&[&deployment("api", ""), &service("api", "app: api").replace("{name: api}", marked)])
        }
        Code::SelectorNearMiss => checked(&[&deployment("gallery", ""), &service("gallery", "app: galery")]),
        Code::JobSelected => checked(&[&api("").replace("apps/v1\nkind: Deployment", "batch/v1\nkind: Job")]),
        Code::NoPort => checked(&[&api("").replace(", ports: [{containerPort: 80}]", "")]),
        Code::SharedName => checked(&[&api(""), &api("").replace("metadata: {name", "metadata: {namespace: b, name")]),
        Code::NetworkPolicy => checked(&[
            &api(""),
            "---\napiVersion: networking.k8s.io/v1\nkind: NetworkPolicy\nmetadata: {name: narrow}\n\
             spec: {podSelector: {}, ingress: [{ports: [{port: 80}]}]}\n",
        ]),
        Code::PodSecurity => checked(&[
            &api(""),
            "---\napiVersion: v1\nkind: Namespace\n\
             metadata: {name: default, labels: {pod-security.kubernetes.io/enforce: baseline}}\n",
        ]),
        Code::PeerIntention => peer_intention(),
        Code::UnknownDependency => checked(&[&api("moorline.dev/depends-on: db")]),
        Code::KatalogLeftover => {
            checked(&[&api("katalog-sync.wish.com/service-names: cache, katalog-sync.wish.com/sync-interval: 2s")])
        }
        Code::PermissiveNotAllowed => checked(&[
            &api("moorline.dev/mutual-tls: permissive"),
            "---\napiVersion: consul.hashicorp.com/v1alpha1\nkind: Mesh\nmetadata: {name: mesh}\nspec: {}\n",
        ]),
        Code::NoStream => [streams(with_a_stream_address(), &[], false), streams(json!({}), &[], true)].join("\n\n"),
        Code::AddressBookUnused => streams(with_a_stream_address(), &["api"], true),
        Code::OutsideCallers => checked(&[
            &api("prometheus.io/scrape: 'true', prometheus.io/port: '9102'").replace("80}", "80, hostPort: 8080}"),
            "  type: NodePort\n  ports: [{port: 80}]\n",
        ]),
        Code::PortWait => checked(&[&api("").replace(
            "spec: {containers",
            "spec: {initContainers: [{name: wait, command: [sh, -c, 'until nc -z db 5432; do sleep 1; done']}], containers",
        )]),
        Code::KubeletRefused => checked(&[&api("moorline.dev/sidecar: dataplane")
            .replace("name: app,", "name: app, lifecycle: {preStop: {httpGet: {port: 80}}},")]),
        Code::CallerAddressLost => {
            checked(&[&api("moorline.dev/caller-address: keep, consul.hashicorp.com/transparent-proxy: 'false'")])
        }
        Code::MetricsReplaced => {
            checked(&[&api("prometheus.io/scrape: 'true', consul.hashicorp.com/enable-metrics: 'true'")])
        }
        Code::QosLowered => checked(&[&api("consul.hashicorp.com/sidecar-proxy-cpu-limit: '0'")
            .replace("name: app,", "name: app, resources: {limits: {cpu: 1, memory: 1Gi}},")]),
        Code::OtherInjector => checked_with(
            "connectInject: {cni: {enabled: true}}",
            &[&api("linkerd.io/inject: enabled, vault.hashicorp.com/agent-init-first: 'true'")],
        ),
        Code::SocketLoadBalancing => shown(cilium::socket_load_balancing(&typed(json!({"bpf-lb-sock": "true"})))),
        Code::DnsPolicy => checked(&[&api("").replace("spec: {containers", "spec: {dnsPolicy: Default, containers")]),
        Code::ShortGracePeriod => {
            checked(&[&api("").replace("spec: {containers", "spec: {terminationGracePeriodSeconds: 10, containers")])
        }
        Code::SandboxRuntime => {
            checked(&[&api("").replace("spec: {containers", "spec: {runtimeClassName: gvisor, containers")])
        }
        Code::ForwardedTraffic => {
            checked(&[&api("").replace("name: app,", "name: app, image: 'docker:dind', securityContext: {privileged: true},")])
        }
        Code::InvalidResource => checked(&[
            &resource("ServiceDefaults", "api", "protocl: http"),
            &resource("ServiceSplitter", "web", "splits: [{weight: 90}, {weight: 9.5, service: next}]"),
            &resource("ProxyDefaults", "defaults", "config: {protocol: http}"),
        ]),
        Code::DuplicateEntry => checked(&[
            &resource("ServiceIntentions", "one", "destination: {name: api}\n  sources: [{name: a, action: allow}]"),
            &resource("ServiceIntentions", "two", "destination: {name: api}\n  sources: [{name: b, action: allow}]"),
        ]),
        Code::UnknownSubset => checked(&[
            &resource("ServiceResolver", "api", "subsets: {v1: {}}"),
            &resource("ServiceResolver", "old", "redirect: {service: api, serviceSubset: v2}"),
        ]),
        Code::ProtocolMismatch => checked(&[
            &resource("ProxyDefaults", "global", "config: {protocol: http}"),
            &resource("ServiceDefaults", "api", "maxInboundConnections: 10"),
            &resource("ServiceRouter", "api", "routes: [{match: {http: {pathPrefix: /}}}]"),
        ]),
        Code::MissingResource => checked(&[&resource("ServiceSplitter", "api", "splits: [{weight: 100, serviceSubset: v1}]")]),
        Code::UpstreamDenied => checked(&[
            &api("consul.hashicorp.com/connect-service-upstreams: 'db:5432'"),
            &resource("ServiceIntentions", "db", "destination: {name: db}\n  sources: [{name: '*', action: deny}]"),
        ]),
        Code::NoRedirectRules => own_cni::no_rules_yet("node-1").to_string(),
        Code::EntryNotOurs => entry_not_ours(),
        Code::NotSynced => {
            let answer = r#"Consul answered 400: invalid config key "Routes[0].Destination.retryOn""#;
            let router = applied(Kind::ServiceRouter, json!({"routes": [{"destination": {"retryOn": ["reset"]}}]}));
            shown(refusal::of_write(&router, answer, "Consul 1.7.3").finding)
        }
        Code::CallerNotRunning
        | Code::NameNotFound
        | Code::NotRedirected
        | Code::NoUpstream
        | Code::AddressUnknown
        | Code::OutsideMeshRefused
        | Code::NoSuchPort
        | Code::NoRoute
        | Code::NoInstance
        | Code::NetworkPolicyDenies
        | Code::InstanceUnreachable
        | Code::HandshakeFailed
        | Code::MtlsRequired
        | Code::IntentionDenies
        | Code::PermissionDenies
        | Code::AppNotListening
        | Code::CallsFailing
        | Code::WouldBeDenied => calls::example(code),
        Code::TargetPortMissing => checked(&[&api(""), "  ports: [{port: 80, targetPort: 8080}, {port: 81, targetPort: admin}]\n"]),
        Code::OtherPortRegistered => {
            checked(&[&api("").replace("[{containerPort: 80}]", "[{containerPort: 22}, {containerPort: 80}]"), "  ports: [{port: 80}]\n"])
        }
        Code::AuditNotAllowed => checked(&[&api("moorline.dev/intentions: audit")]),
        Code::CannotAudit => cannot_audit(),
        Code::HandOver => next_step(json!({})),
        Code::HandOverUnsafe => next_step(json!({"customResources": {"enabled": true}})),
        Code::CatalogChange => catalog_change(),
        Code::SettingsDiffer => settings_differ(),
        Code::NeedsDataplane => checked(&[
            &api(""),
            "---\napiVersion: consul.hashicorp.com/v1alpha1\nkind: ServiceDefaults\nmetadata: {name: api}\n\
             spec: {envoyExtensions: [{name: builtin/ext-authz}]}\n",
        ]),
    }
}

#[test]
fn every_finding_reads_as_its_snapshot() {
    for &code in Code::ALL {
        let text = example(code);
        assert!(text.contains(&format!("{}[{}]", code.severity(), code.as_str())), "{code:?} is not in:\n{text}");
        insta::with_settings!({omit_expression => true, prepend_module_to_snapshot => false}, {
            insta::assert_snapshot!(code.as_str(), text);
        });
    }
}
