//! What the sidecar reads of a request before hyper does, what it makes of its path, and the line that it logs.

use std::time::SystemTime;

use http::Request;
use moorline_model::routing::{
    access_log::{AccessLog, Entry},
    intentions::{Policy, Source},
    jwt::Tokens,
    path::Normalization,
    protocol::{self, Opening},
};
use serde_json::json;

/// The first line is a request's target, and the rest is an access log's format.
pub fn judge(bytes: &[u8]) {
    let _ = (Opening::of(bytes), protocol::with_escaped_url(bytes), protocol::is_http_2_settings(bytes));

    let text = String::from_utf8_lossy(bytes);
    let (target, format) = text.split_once('\n').unwrap_or((&text, ""));
    let Ok(request) = Request::get(format!("/{target}")).body(()) else { return };
    let (mut head, ()) = request.into_parts();
    if Normalization::default().apply(&mut head).is_err() {
        return;
    }
    let path = head.uri.path();
    assert!(!path.split('/').any(|segment| segment == "." || segment == ".."), "{path} has a dot segment");

    let all_but_admin =
        json!([{"SourceName": "web", "Permissions": [{"Action": "deny", "HTTP": {"PathPrefix": "/admin"}}]}]);
    let intentions = serde_json::from_value(all_but_admin).expect("intentions");
    let policy = Policy { intentions, allow_by_default: true, ..Policy::default() };
    if policy.admit_request(&Source::local("web"), &head, &Tokens::new()).is_ok() {
        assert!(!path.trim_start_matches('/').starts_with("admin"), "{path} is let in");
    }

    let settings = json!({"Enabled": true, "JSONFormat": format, "TextFormat": format});
    let log = AccessLog::of(serde_json::from_value(settings).expect("settings")).expect("a log that is on");
    let entry = Entry { request: Some(&head), ..Entry::of_connection([127, 0, 0, 1].into(), SystemTime::UNIX_EPOCH) };
    assert!(log.line(&entry).ends_with('\n'));
}
