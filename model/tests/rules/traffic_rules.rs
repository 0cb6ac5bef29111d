//! The rules of layer 7 that Envoy's recorded answers do not hold, as its Consul is too old for them or they are ours.

use std::time::{Duration, SystemTime};

use http::{Request, request::Parts};
use moorline_model::routing::{
    access_log::{AccessLog, Entry},
    http_match::HttpMatch,
    intentions::{Denial, Policy, Source},
    jwt::{JwtProvider, Shown, Tokens},
    load_balancer::score,
    path::{Normalization, Rejection},
    upstream_config::PassiveHealthCheck,
};
use proptest::prelude::*;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

fn read<T: DeserializeOwned>(written: Value) -> T {
    serde_json::from_value(written).expect("Consul's form")
}

fn get(target: &str, headers: &[(&str, &str)]) -> Parts {
    let mut request = Request::get(target);
    for (name, value) in headers {
        request = request.header(*name, *value);
    }
    request.body(()).expect("a request").into_parts().0
}

fn normalised(settings: Value, target: &str) -> Result<String, Rejection> {
    let mut request = get(target, &[]);
    read::<Normalization>(settings).apply(&mut request)?;
    Ok(request.uri.to_string())
}

#[test]
fn a_path_is_normalised_and_its_query_is_not() {
    for (written, normal) in [
        ("/a/./b/../c?d=/../%61", "/a/c?d=/../%61"),
        ("/../../a/..", "/"),
        ("/%61/%2e%2E/b%20c/", "/b%20c/"),
        ("/a\\..\\b", "/b"),
        ("//a%2Fb", "//a%2Fb"),
        ("/%%32%65%%32%65/a", "/%252e%252e/a"),
    ] {
        assert_eq!(normalised(json!({}), written).as_deref(), Ok(normal));
    }
    assert!(matches!(normalised(json!({}), "/a%00"), Err(Rejection::BadRequest(_))));
}

#[test]
fn the_mesh_entry_can_ask_for_more_normalisation_but_not_for_less() {
    let slashes = |action: &str| normalised(json!({"PathWithEscapedSlashesAction": action}), "/%2Fa/b%2f..%5Cc?d");
    assert_eq!(slashes("UNESCAPE_AND_FORWARD").as_deref(), Ok("//a/c?d"));
    assert_eq!(slashes("UNESCAPE_AND_REDIRECT"), Err(Rejection::RedirectTo("/a/c?d".parse().unwrap())));
    assert!(
        [slashes("REJECT_REQUEST"), slashes("NEWER")].iter().all(|one| matches!(one, Err(Rejection::BadRequest(_))))
    );
    assert_eq!(normalised(json!({"MergeSlashes": true}), "//a///b//").as_deref(), Ok("/a/b/"));
    assert_eq!(normalised(json!({"InsecureDisablePathNormalization": true}), "/a/../b").as_deref(), Ok("/b"));

    let mut request = get("/", &[("x_a", "1"), ("x-b", "2")]);
    let underscores = |action: &str| read::<Normalization>(json!({"HeadersWithUnderscoresAction": action}));
    assert!(underscores("REJECT_REQUEST").apply(&mut request).is_err());
    assert!(underscores("DROP_HEADER").apply(&mut request).is_ok() && request.headers.keys().eq(["x-b"]));
}

proptest! {
    /// Otherwise a second reader of the path could find another one in it than the first has judged.
    #[test]
    fn a_normalised_path_is_normal(path in r"/(/|\.|\\|%|2|e|5|C|F|a|;){0,16}") {
        let once = normalised(json!({}), &path).unwrap();
        prop_assert_eq!(normalised(json!({}), &once).unwrap(), once);
    }
}

#[test]
fn the_conditions_of_newer_consuls_hold_and_an_unknown_one_is_refused() {
    let holds =
        |written: Value| HttpMatch::parse(&written).map(|parsed| parsed.holds(&get("/Shop", &[("a", "xAdminx")])));
    assert_eq!(holds(json!({"PathExact": "/shop", "CaseInsensitive": true})), Ok(true));
    assert_eq!(holds(json!({"Header": [{"Name": "a", "Contains": "admin"}]})), Ok(false));
    assert_eq!(holds(json!({"Header": [{"Name": "a", "Contains": "admin", "IgnoreCase": true}]})), Ok(true));
    assert_eq!(holds(json!({"Newer": false})), Ok(true));
    assert!(holds(json!({"Newer": true})).is_err() && holds(json!({"Header": [{"Name": "a", "Newer": "x"}]})).is_err());
}

fn policy(mut intention: Value, allow_by_default: bool) -> Policy {
    intention["SourceName"] = "web".into();
    Policy { intentions: read(json!([intention])), allow_by_default, ..Policy::default() }
}

#[test]
fn a_hidden_dot_segment_does_not_lead_out_of_an_allowed_prefix() {
    let policy = policy(json!({"Permissions": [{"Action": "allow", "HTTP": {"PathRegex": "/public/[^/]+"}}]}), false);
    let verdict = |path| policy.admit_request(&Source::local("web"), &get(path, &[]), &Tokens::new());
    assert_eq!(verdict("/public/group%2Fproject"), Ok(()));
    assert_eq!(verdict("/public/..%2Fadmin"), Err(Denial::AmbiguousPath));
    assert_eq!(verdict("/admin"), Err(Denial::NoPermissionMatches));
}

#[test]
fn a_bad_token_leaves_the_decision_to_the_default_but_missing_keys_deny() {
    let rule = json!({"Providers": [{"Name": "login", "VerifyClaims": [{"Path": ["role"], "Value": "admin"}]}]});
    let verdict = |action: &str, allow_by_default, shown: Option<Shown>| {
        let tokens = shown.map(|shown| ("login".to_owned(), shown)).into_iter().collect();
        policy(json!({"Action": action, "JWT": rule}), allow_by_default).admit_request(
            &Source::local("web"),
            &get("/", &[]),
            &tokens,
        )
    };
    let role = |name: &str| Some(Shown::Claims(json!({"role": name})));
    assert_eq!(verdict("allow", false, role("admin")), Ok(()));
    assert_eq!(verdict("allow", false, role("guest")), Err(Denial::NoValidToken));
    assert_eq!(verdict("allow", true, Some(Shown::NoValidToken)), Ok(()));
    assert_eq!(verdict("allow", true, None), Err(Denial::NoKeys));
    let permissions = json!([{"Action": "allow", "HTTP": {"PathPrefix": "/admin"}, "JWT": rule}, {"Action": "allow"}]);
    let without_token = Tokens::from([("login".into(), Shown::NoValidToken)]);
    for written_otherwise in ["//admin", "/%2Fadmin", "/;x/admin"] {
        let policy = policy(json!({"Permissions": permissions}), false);
        let verdict = policy.admit_request(&Source::local("web"), &get(written_otherwise, &[]), &without_token);
        assert_eq!(verdict, Err(Denial::NoValidToken), "{written_otherwise}");
    }
    let at_admin = policy(json!({"Permissions": permissions}), false).admit_request(
        &Source::local("web"),
        &get("/admin", &[]),
        &without_token,
    );
    assert_eq!(at_admin, Err(Denial::NoValidToken), "a later permission does not let it in");
    assert_eq!(verdict("deny", true, Some(Shown::NoValidToken)), Err(Denial::ByIntention));
}

#[test]
fn a_provider_finds_tokens_only_in_its_locations_and_allows_for_clock_skew() {
    let request =
        get("/?access_token=query&own=parameter", &[("authorization", "Bearer header"), ("cookie", "own=baked")]);
    let tokens = |entry: Value| -> Vec<&str> {
        read::<JwtProvider>(entry).tokens_in(&request).iter().map(|offered| offered.token).collect()
    };
    assert_eq!(tokens(json!({})), ["header", "query"]);
    assert_eq!(
        tokens(json!({"Locations": [{"Cookie": {"Name": "own"}}, {"QueryParam": {"Name": "own"}}]})),
        ["baked", "parameter"]
    );

    let provider: JwtProvider = read(json!({"Issuer": "login", "ClockSkewSeconds": 30}));
    let accepts = |expiry: Value| provider.accepts(&json!({"iss": "login", "exp": expiry}), 1000.0);
    assert_eq!([accepts(json!(970)), accepts(json!(969)), accepts(json!("never"))], [true, false, false]);
}

#[test]
fn hashing_follows_the_weights_and_moves_only_the_keys_of_an_instance_that_goes() {
    let instances = [("a", 1), ("b", 1), ("c", 2)];
    let best = |key: u64, among: &[(&'static str, u32)]| {
        let score_of = |(name, weight): &(&str, u32)| score(key, name.as_bytes(), *weight);
        among.iter().max_by(|left, right| score_of(left).total_cmp(&score_of(right))).unwrap().0
    };
    let to_the_heavy_one = (0..10_000).filter(|key| best(*key, &instances) == "c").count();
    assert!((4700..5300).contains(&to_the_heavy_one), "{to_the_heavy_one}");
    assert!((0..1000).all(|key| [best(key, &instances[..2]), "c"].contains(&best(key, &instances))));
}

#[test]
fn ejections_grow_longer_and_take_a_bounded_share_of_the_instances() {
    let usual = PassiveHealthCheck::default();
    assert_eq!([1, 2, 99].map(|count| usual.ejection_time(count).as_secs()), [30, 60, 300]);
    assert_eq!([usual.ejects(0, 2, 99), usual.ejects(1, 10, 0), usual.ejects(1, 11, 0)], [true, false, true]);
    assert!(!read::<PassiveHealthCheck>(json!({"EnforcingConsecutive5xx": 0})).ejects(0, 2, 0));
}

#[test]
fn an_audience_is_compared_without_its_scheme_and_last_slash() {
    let provider: moorline_model::routing::jwt::JwtProvider = read(json!({"Audiences": ["https://api.example/"]}));
    let accepts = |audience: Value| provider.accepts(&json!({"aud": audience}), 0.0);
    assert!(accepts(json!("https://api.example")) && accepts(json!(["other", "api.example/"])));
    assert!(!accepts(json!("https://api.example/admin")) && !accepts(json!(null)));
}

#[test]
fn only_a_connect_timeout_that_a_resolver_has_set_is_followed() {
    let timeout_under = |written: &str| {
        let resolver = json!({"Resolver": {"Target": "api", "ConnectTimeout": written}});
        let chain = json!({"StartNode": "start", "Nodes": {"start": resolver}, "Targets": {"api": {"Service": "api"}}});
        read::<moorline_model::routing::chain::Chain>(chain).traffic_rules("").default_targets(0.0)[0].connect_timeout
    };
    assert_eq!([timeout_under("5s"), timeout_under("15s")], [None, Some(Duration::from_secs(15))]);
}

#[test]
fn an_access_log_has_the_format_that_consul_asks_for() {
    let request = get("/a?b", &[("user-agent", r#"say "hi""#)]);
    let entry = Entry {
        duration: Duration::from_millis(12),
        request: Some(&request),
        upstream_cluster: "api",
        ..Entry::of_connection([10, 0, 0, 1].into(), SystemTime::UNIX_EPOCH)
    };
    let log = |field: &str, format: &str| AccessLog::of(read(json!({"Enabled": true, field: format}))).unwrap();

    let text =
        log("TextFormat", "%START_TIME% %REQ(X-NONE?:PATH):2% %UPSTREAM_HOST% 5%% %START_TIME(%s)% %DURATION%\n");
    assert_eq!(text.line(&entry), "1970-01-01T00:00:00.000Z /a - 5% - 12\n");
    assert_eq!(text.unknown_operators, ["%START_TIME(%s)%"]);

    let json = log(
        "JSONFormat",
        r#"{"by": {"agent": "%REQ(USER-AGENT)%"}, "ms": "%DURATION%", "to": "to %UPSTREAM_CLUSTER%"}"#,
    );
    assert_eq!(
        json.line(&entry).parse::<Value>().unwrap(),
        json!({"by": {"agent": r#"say "hi""#}, "ms": 12, "to": "to api"})
    );
    assert_eq!(AccessLog::of(read(json!({"TextFormat": "%DURATION%"}))), None);
}
