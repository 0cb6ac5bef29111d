//! A call from `shop/web-0` to `api`, broken at each of its steps.

use moorline_model::{
    checks::call::{self, CalledService, Callee, Facts, Party, State, failures},
    contract::{
        trace::{Attempt, Decision, InboundAnswer, Instance, OutboundAnswer, Routing, Split, Way},
        traffic::{Calls, Counts, Ends, Failure, Traffic},
    },
    finding::Code,
    kubernetes::Pod,
};
use serde_json::{Value, json};

use crate::typed;

fn pod(app: &str, address: &str) -> Pod {
    let identity = json!([{"name": app, "port": 8080}]).to_string();
    typed(json!({
        "metadata": {"namespace": "shop", "name": format!("{app}-0"), "labels": {"app": app}},
        "spec": {"initContainers": [{"name": "consul-connect-inject-init"}], "containers": [{"ports": [{"name": "http", "containerPort": 8080}]}]},
        "status": {"podIP": address, "conditions": [
            {"type": "Ready", "status": "True"},
            {"type": "moorline.dev/identity", "status": "True", "message": identity},
        ]},
    }))
}

fn healthy() -> Facts {
    let api = pod("api", "10.4.0.8");
    let instance =
        Instance { host: "10.4.0.8".into(), port: 20000, uses_mtls: true, attempt: Some(Attempt::Succeeded) };
    let split =
        Split { name: "api".into(), share: 1.0, count: 1, instances: vec![instance.clone()], ..Split::default() };
    let routing = Routing { service: "api".into(), splits: vec![split], ..Routing::default() };
    let answer = InboundAnswer {
        service: "api".into(),
        takes_plaintext: false,
        decision: Some(Decision { rule: "the default policy".into(), ..Decision::default() }),
        app_addresses: vec![typed(json!("127.0.0.1:8080"))],
        listening: Some(typed(json!(["[::]:8080", "0.0.0.0:20000"]))),
    };
    let spec = json!({"selector": {"app": "api"}, "ports": [{"port": 80, "targetPort": 8080}]});
    let service = typed(json!({"metadata": {"namespace": "shop", "name": "api"}, "spec": spec}));
    let party = Some(Party { pod: api.clone(), ..Party::default() });
    Facts {
        caller: Party { pod: pod("web", "10.4.0.7"), ..Party::default() },
        host: "api".into(),
        port: 80,
        answer: resolved(Way::Mesh(routing.into())),
        why_not_asked: None,
        service: Some(CalledService { service, pods: vec![api] }),
        similar_names: Vec::new(),
        callees: vec![Callee {
            instance,
            party,
            answer: Ok(answer),
            may_know_the_trace: true,
            decision_in_consul: None,
        }],
        policies: Ok(Vec::new()),
    }
}

fn resolved(way: Way) -> OutboundAnswer {
    OutboundAnswer::Resolved { address: [10, 96, 0, 20].into(), way }
}

fn routing(facts: &mut Facts) -> &mut Routing {
    let OutboundAnswer::Resolved { way: Way::Mesh(routing), .. } = &mut facts.answer else { panic!("no route") };
    routing
}

fn callee(facts: &mut Facts) -> &mut InboundAnswer {
    facts.callees[0].answer.as_mut().expect("the example is valid")
}

fn fail(facts: &mut Facts, attempt: Attempt) {
    facts.callees[0].instance.attempt = Some(attempt);
    routing(facts).splits[0].failure = Some("it has failed".into());
}

fn with_policy(facts: &mut Facts, spec: Value) {
    facts.policies = Ok(vec![typed(json!({"metadata": {"namespace": "shop", "name": "narrow"}, "spec": spec}))]);
    facts.callees[0].instance.attempt = None;
}

fn failing(failure: Failure) -> Traffic {
    let (total, recent) = (Counts::default(), Counts::default());
    let calls = Calls { ends: Ends::ToService("api".into()), total, recent, last_failure: Some(failure) };
    Traffic { calls: vec![calls], ..Traffic::default() }
}

/// The finding with this code, as `explain` prints it.
pub fn example(code: Code) -> String {
    let mut facts = healthy();
    let rule = "permission 1 of the intention from web to api".to_owned();
    match code {
        Code::CallerNotRunning => {
            return call::caller_not_running(&facts.caller.pod).findings[0].to_string();
        }
        Code::CallsFailing => {
            let traffic = failing(Failure {
                cause: "Consul lists no passing instance".into(),
                seconds_ago: 3,
                ..Failure::default()
            });
            return failures::recent(&facts.caller.pod, &traffic)[0].finding(&[]).to_string();
        }
        Code::NameNotFound => {
            facts.answer = OutboundAnswer::NoSuchName("Name or service not known".into());
            (facts.service, facts.similar_names) = (None, vec!["api.billing".into()]);
        }
        Code::NotRedirected => {
            (facts.answer, facts.callees[0].instance.uses_mtls) = (resolved(Way::NotRedirected), false)
        }
        Code::NoUpstream => facts.answer = resolved(Way::WithinPod(vec![8080])),
        Code::AddressUnknown => facts.answer = resolved(Way::Unknown("it is no pod's and no Service's".into())),
        Code::OutsideMeshRefused => facts.answer = resolved(Way::OutsideMesh { is_allowed: false }),
        Code::NoSuchPort => facts.port = 8080,
        Code::NoRoute => routing(&mut facts).refusal = Some("no route of its traffic rules takes the request".into()),
        Code::NoInstance => {
            let filter = "Service.Meta.version == v2".into();
            routing(&mut facts).splits.push(Split { name: "v2.api".into(), share: 0.2, filter, ..Split::default() });
        }
        Code::NetworkPolicyDenies => with_policy(&mut facts, json!({"ingress": [{"ports": [{"port": 8080}]}]})),
        Code::InstanceUnreachable => fail(&mut facts, Attempt::NoConnection("timed out".into())),
        Code::HandshakeFailed => fail(&mut facts, Attempt::NoHandshake("invalid peer certificate: Expired".into())),
        Code::MtlsRequired => {
            facts.caller.pod.spec.init_containers.clear();
            (facts.answer, facts.callees[0].instance) =
                (resolved(Way::NotRedirected), Instance { port: 8080, ..Instance::default() });
        }
        Code::IntentionDenies => {
            callee(&mut facts).decision.as_mut().expect("the example is valid").denial =
                Some("no intention allows it".into())
        }
        Code::PermissionDenies => {
            let denial = Some("a permission of its intention denies it".into());
            callee(&mut facts).decision = Some(Decision { rule, judges_requests: true, denial, ..Decision::default() });
        }
        Code::WouldBeDenied => callee(&mut facts).decision.as_mut().expect("the example is valid").is_audited = true,
        Code::AppNotListening => callee(&mut facts).listening = Some(typed(json!(["[::]:3000", "0.0.0.0:20000"]))),
        _ => panic!("{code:?} is not about a call"),
    }
    call::follow(&facts).findings[0].to_string()
}

fn worst(facts: &Facts) -> State {
    call::follow(facts).steps.iter().map(|step| step.state).max().expect("the example is valid")
}

#[test]
fn network_policies_are_judged_as_kubernetes_does() {
    let web = json!({"podSelector": {"matchLabels": {"app": "web"}}});
    let elsewhere = json!({"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "other"}}});
    let block = |except: Value| json!({"ipBlock": {"cidr": "10.4.0.0/16", "except": except}});
    let cases = [
        (json!({}), false),
        (json!({"podSelector": {"matchLabels": {"app": "db"}}}), true),
        (json!({"ingress": [{}]}), true),
        (json!({"ingress": [{"from": [web], "ports": [{"port": 19000, "endPort": 21000}]}]}), true),
        (json!({"ingress": [{"from": [web], "ports": [{"port": 20000, "protocol": "UDP"}]}]}), false),
        (json!({"ingress": [{"from": [web], "ports": [{"port": "http"}]}]}), false),
        (json!({"ingress": [{"from": [elsewhere]}]}), false),
        (json!({"ingress": [{"from": [block(json!([]))]}]}), true),
        (json!({"ingress": [{"from": [block(json!(["10.4.0.7/32"]))]}]}), false),
        (json!({"policyTypes": ["Egress"], "egress": [{"to": [web]}]}), false),
        (json!({"policyTypes": ["Egress"], "egress": [{"to": [{"podSelector": {}}]}]}), true),
    ];
    for (spec, is_open) in cases {
        let mut facts = healthy();
        with_policy(&mut facts, spec.clone());
        assert_eq!(worst(&facts) != State::Broken, is_open, "{spec}");
    }
}

#[test]
fn one_dead_instance_among_others_breaks_no_call() {
    let mut facts = healthy();
    assert_eq!(worst(&facts), State::Ok);
    facts.callees.push(facts.callees[0].clone());
    facts.callees[0].instance.attempt = Some(Attempt::NoConnection("timed out".into()));
    assert_eq!(worst(&facts), State::Unknown);
}

#[test]
fn a_failure_counts_while_it_goes_on() {
    let state = |seconds_ago, has_passed_before, has_passed_since, is_allowed_now| {
        let traffic =
            failing(Failure { seconds_ago, has_passed_before, has_passed_since, is_allowed_now, ..Failure::default() });
        failures::recent(&Pod::default(), &traffic).first().map(|failure| failure.state)
    };
    assert_eq!(state(200, false, false, false), Some(State::Broken));
    assert_eq!(state(10, true, true, false), Some(State::Broken));
    assert_eq!(state(100, true, true, false), Some(State::Unknown));
    assert_eq!(state(10, false, true, false), Some(State::Unknown));
    assert_eq!(state(10, false, false, true), Some(State::Unknown));
    assert_eq!(state(400, false, false, false), None);
}

#[test]
fn a_recent_failure_decides_only_where_a_step_is_in_doubt() {
    let mut facts = healthy();
    facts.caller.traffic = Some(failing(Failure::default()));
    assert_eq!(worst(&facts), State::Unknown);
    facts.callees[0].answer = Err("its sidecar is Envoy".into());
    assert_eq!(worst(&facts), State::Broken);
}
