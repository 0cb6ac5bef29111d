//! Audit mode, the graph of calls, and the intentions that are made of it.

use std::collections::HashMap;

use moorline_model::{
    checks::traffic::{
        self, Node, Report,
        intentions::{self, Existing, Proposal},
    },
    contract::{
        trace::{InboundAnswer, InboundQuestion, OutboundAnswer, OutboundQuestion},
        traffic::{Calls, Counts, Ends, Failure, Traffic},
    },
    kubernetes::Pod,
    resources::{Kind, Resource, entry::Entry},
    routing::{
        intentions::{Denial, Policy, Source},
        jwt::Tokens,
    },
};
use serde_json::{Value, json};

fn policy(intentions: Value, is_audited: bool) -> Policy {
    Policy { intentions: serde_json::from_value(intentions).expect("intentions"), is_audited, ..Policy::default() }
}

#[test]
fn audit_mode_lifts_only_the_default_and_a_deny_for_every_source() {
    let reads = json!([{"Action": "deny", "HTTP": {"PathPrefix": "/admin"}}, {"Action": "allow", "HTTP": {"PathPrefix": "/a"}}]);
    let intentions = json!([
        {"SourceName": "banned", "DestinationName": "api", "Action": "deny"},
        {"SourceName": "reader", "DestinationName": "api", "Permissions": reads},
        {"SourceName": "*", "DestinationName": "api", "Action": "deny"},
        {"SourceName": "jailed", "DestinationName": "*", "Action": "deny"},
    ]);
    let audited = policy(intentions.clone(), true);
    let web = Source::local("web");
    assert_eq!((audited.admit(&web), audited.would_deny(&web)), (Ok(()), Some(Denial::ByIntention)));
    assert_eq!(policy(intentions, false).admit(&web), Err(Denial::ByIntention));
    for caller in ["banned", "jailed"] {
        assert_eq!(audited.admit(&Source::local(caller)), Err(Denial::ByIntention));
    }

    let decide = |path| {
        let head = http::Request::get(path).body(()).unwrap().into_parts().0;
        let decision = audited.decide(&Source::local("reader"), Some(&head), &Tokens::default());
        (decision.denial.is_some(), decision.is_audited)
    };
    assert_eq!(["/a", "/admin", "/other"].map(decide), [(false, false), (true, false), (false, true)]);
}

fn pod_of(service: &str) -> Pod {
    let identity =
        json!({"type": "moorline.dev/identity", "status": "True", "message": json!([{"name": service}]).to_string()});
    serde_json::from_value(
        json!({"metadata": {"namespace": "shop", "name": service}, "status": {"conditions": [identity]}}),
    )
    .expect("a pod")
}

fn report(pod: &Pod, calls: Vec<(Ends, Counts)>) -> Report<'_> {
    let calls =
        calls.into_iter().map(|(ends, total)| Calls { ends, total, recent: total, last_failure: None }).collect();
    Report { pod, traffic: Traffic { seconds: 10, recent_seconds: 10, calls, ..Traffic::default() } }
}

fn from(caller: &str, service: &str) -> Ends {
    Ends::FromService { caller: caller.into(), peer: String::new(), service: service.into() }
}

fn connections(connections: u64, denied: u64) -> Counts {
    Counts { connections, denied, ..Counts::default() }
}

#[test]
fn a_call_that_both_ends_have_counted_is_counted_once() {
    let (web, api) = (pod_of("web"), pod_of("api"));
    let reports = [
        report(&web, vec![(Ends::ToService("api".into()), Counts { errors: 5, ..connections(20, 0) })]),
        report(&api, vec![(from("web", "api"), connections(10, 4))]),
        report(&api, vec![(from("web", "api"), connections(10, 0))]),
    ];
    let edges = traffic::edges(&reports, &HashMap::new());
    let edge = &edges[&(Node::Service("web".into()), Node::Service("api".into()))];
    assert_eq!((edges.len(), edge.rate, edge.total), (1, 2.0, Counts { errors: 1, ..connections(20, 4) }));
}

/// What is printed for `api`, when these callers have been let in.
fn proposal(callers: &[&str], resource: Option<&Resource>, entry: Option<&Entry>, policy: &Policy) -> Proposal {
    let api = pod_of("api");
    let reports = [report(&api, callers.iter().map(|caller| (from(caller, "api"), connections(2, 1))).collect())];
    let mut proposal = Proposal::beside(&Vec::from_iter(resource.cloned()));
    proposal.add("api", &intentions::destinations(&reports)["api"], &Existing { resource, entry, policy });
    proposal
}

#[test]
fn only_a_callee_is_believed_and_only_about_itself_and_those_it_let_in() {
    let api = pod_of("api");
    let calls = vec![
        (from("api", "vault"), connections(1, 0)),
        (from("*", "api"), connections(1, 0)),
        (from("refused", "api"), connections(3, 3)),
        (Ends::ToService("vault".into()), connections(1, 0)),
    ];
    assert!(intentions::destinations(&[report(&api, calls)]).is_empty());
}

#[test]
fn existing_sources_denies_permissions_and_jwt_rules_are_kept() {
    let permissions = json!([{"action": "allow", "http": {"pathPrefix": "/a"}}]);
    let jwt = json!({"providers": [{"name": "sso"}]});
    let sources = json!([{"name": "banned", "action": "deny"}, {"name": "reader", "permissions": permissions}]);
    let object = json!({"spec": {"destination": {"name": "api"}, "sources": sources, "jwt": jwt}});
    let metadata = json!({"namespace": "rules", "name": "to-api", "labels": {"team": "a"}});
    let resource = Resource::read(Kind::ServiceIntentions, serde_json::from_value(metadata.clone()).unwrap(), &object);

    let jailed = policy(json!([{"SourceName": "jailed", "DestinationName": "*", "Action": "deny"}]), false);
    let printed = proposal(&["banned", "jailed", "reader", "web"], Some(&resource), None, &jailed);
    let mut expected = object["spec"].clone();
    expected["sources"].as_array_mut().unwrap().push(json!({"name": "web", "action": "allow"}));
    assert_eq!((&printed.resources[0]["spec"], &printed.resources[0]["metadata"]), (&expected, &metadata));
    assert_eq!(printed.warnings.len(), 4, "{:?}", printed.warnings);
}

#[test]
fn no_allow_takes_the_place_of_permissions_for_every_source() {
    let permissions = json!([{"Action": "allow", "HTTP": {"PathPrefix": "/a"}}]);
    let entry = Entry::read(
        Kind::ServiceIntentions,
        &json!({"Name": "api", "Sources": [{"Name": "*", "Permissions": permissions}]}),
    );
    let for_all = policy(json!([{"SourceName": "*", "DestinationName": "api", "Permissions": permissions}]), false);
    let printed = proposal(&["web"], None, Some(&entry), &for_all);
    assert_eq!(printed.resources[0]["spec"]["sources"], entry.spec["sources"]);
}

#[test]
fn an_entry_that_was_written_by_hand_is_taken_over_only_whole() {
    let entry = |action| {
        Entry::read(Kind::ServiceIntentions, &json!({"Name": "api", "Sources": [{"Name": "old", "Action": action}]}))
    };
    let printed = proposal(&["web"], None, Some(&entry("allow")), &Policy::default()).resources.remove(0);
    let resource =
        Resource::read(Kind::ServiceIntentions, serde_json::from_value(printed["metadata"].clone()).unwrap(), &printed);
    assert!(resource.is_valid() && resource.asks_to_add());
    assert!(entry("allow").is_part_of(&resource));
    // Someone has turned it into a deny since the resource was printed.
    assert!(!entry("deny").is_part_of(&resource));
}

/// Sidecars outlive the command line that asks them, so these must stay readable and be written the same.
#[test]
fn a_sidecars_answers_keep_their_format() {
    fn assert_kept<T: serde::Serialize + serde::de::DeserializeOwned>(json: Value) {
        assert_eq!(json!(serde_json::from_value::<T>(json.clone()).unwrap()), json);
    }
    let counts = json!({"connections": 1, "requests": 2, "errors": 3, "denied": 4, "audited": 5});
    let failure = json!({"cause": "no", "isDenial": true, "secondsAgo": 6, "hasPassedBefore": true, "hasPassedSince": true,
        "isAllowedNow": true});
    let all_ends = [
        json!({"fromService": {"caller": "web", "peer": "west", "service": "api"}}),
        json!({"fromAddress": {"caller": "10.0.0.1", "service": "api"}}),
        json!({"toService": "db"}),
        json!({"toAddress": "192.0.2.1:443"}),
    ];
    let calls = all_ends.map(|ends| json!({"ends": ends, "total": counts, "recent": counts, "lastFailure": failure}));
    assert_kept::<Traffic>(
        json!({"seconds": 7, "recentSeconds": 7, "isAudited": true, "isIncomplete": true, "calls": calls}),
    );

    let request = json!({"method": "GET", "path": "/", "headers": [["host", "api"]]});
    assert_kept::<OutboundQuestion>(
        json!({"host": "api", "port": 80, "request": request, "shakeHandsWith": ["10.0.0.2"]}),
    );
    let instance = json!({"host": "10.0.0.2", "port": 20000, "usesMtls": true, "attempt": {"noHandshake": "expired"}});
    let split =
        json!({"name": "v1.api", "share": 0.5, "filter": "a", "count": 1, "instances": [instance], "failure": "no"});
    let routing = json!({"isUpstream": true, "service": "api", "skipsTrafficRules": true, "request": request, "route": 1, "refusal": "no",
        "splits": [split], "unmet": ["a"]});
    assert_kept::<OutboundAnswer>(json!({"resolved": {"address": "10.96.0.2", "way": {"mesh": routing}}}));

    assert_kept::<InboundQuestion>(json!({"source": "web", "dialled": "10.0.0.2:20000", "request": request}));
    let decision =
        json!({"rule": "a", "judgesRequests": true, "denial": "no", "isRefusedOtherwise": true, "isAudited": true});
    assert_kept::<InboundAnswer>(json!({"service": "api", "takesPlaintext": true, "decision": decision,
        "appAddresses": ["127.0.0.1:80"], "listening": ["[::]:80"]}));
}

#[test]
fn an_allow_for_a_caller_that_has_lost_its_access_comes_with_a_warning() {
    let api = pod_of("api");
    let mut reports = [
        report(&api, vec![(from("web", "api"), connections(9, 0))]),
        report(&api, vec![(from("web", "api"), connections(1, 1))]),
    ];
    reports[1].traffic.calls[0].last_failure = Some(Failure { is_denial: true, ..Failure::default() });
    let mut proposal = Proposal::beside(&[]);
    let existing = Existing { resource: None, entry: None, policy: &Policy::default() };
    proposal.add("api", &intentions::destinations(&reports)["api"], &existing);
    assert!(proposal.warnings[0].contains("has been refused since"), "{:?}", proposal.warnings);
}
