//! The AdmissionReview that the API server sends, and the one with which we reply.

use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use http::StatusCode;
use json_patch::Patch;
use moorline_model::{finding::Finding, text::quoting::truncate};
use serde::{Deserialize, Serialize};
use serde_json::Value;

const API_VERSION: &str = "admission.k8s.io/v1";
const KIND: &str = "AdmissionReview";
/// Past 4,096 bytes of warnings in all, the API server cuts each one to 256 characters.
const WARNING_BUDGET: usize = 4000;
/// A pod can have thousands of bad annotations, and nobody reads that many.
const MAX_FINDINGS_LISTED: usize = 100;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Review {
    api_version: String,
    kind: String,
    request: Request,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Request {
    uid: String,
    #[serde(default)]
    pub kind: RequestKind,
    #[serde(default)]
    pub namespace: String,
    #[serde(default)]
    pub operation: String,
    #[serde(default)]
    pub dry_run: Option<bool>,
    #[serde(default)]
    pub object: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct RequestKind {
    pub group: String,
    pub kind: String,
}

/// What we have decided about a request.
pub(crate) enum Answer {
    Allow { patch: Patch, warnings: Vec<String> },
    Refuse { code: StatusCode, message: String },
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Reply<'a> {
    api_version: &'static str,
    kind: &'static str,
    response: Response<'a>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Response<'a> {
    uid: &'a str,
    allowed: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<Status<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    warnings: Vec<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    patch_type: Option<&'static str>,
    /// The patch's JSON, in Base64.
    #[serde(skip_serializing_if = "Option::is_none")]
    patch: Option<String>,
}

#[derive(Serialize)]
struct Status<'a> {
    code: u16,
    message: &'a str,
}

impl Answer {
    pub fn unchanged() -> Self {
        Self::with_warnings(Vec::new())
    }

    pub fn with_warnings(warnings: Vec<String>) -> Self {
        Self::Allow { patch: Patch::default(), warnings }
    }

    pub fn bad_request(message: String) -> Self {
        Self::Refuse { code: StatusCode::BAD_REQUEST, message }
    }

    pub fn cannot_inject(findings: &[Finding]) -> Self {
        let mut message = String::from("Moorline cannot inject this pod:");
        for finding in findings.iter().take(MAX_FINDINGS_LISTED) {
            message += &format!("\n{finding}");
        }
        Self::bad_request(message)
    }

    /// The value of the metrics' label `outcome`.
    pub fn outcome(&self) -> &'static str {
        match self {
            Self::Refuse { .. } => "refused",
            Self::Allow { patch, .. } if !patch.is_empty() => "injected",
            Self::Allow { warnings, .. } if !warnings.is_empty() => "warned",
            Self::Allow { .. } => "unchanged",
        }
    }
}

impl Request {
    pub fn parse(body: &[u8]) -> Result<Self, String> {
        let review: Review =
            serde_json::from_slice(body).map_err(|error| format!("the body is no AdmissionReview: {error}"))?;
        if review.api_version != API_VERSION || review.kind != KIND {
            return Err(format!("the body is no AdmissionReview of {API_VERSION}"));
        }
        Ok(review.request)
    }

    /// The JSON of the AdmissionReview that gives `answer` to this request.
    pub fn reply(&self, answer: &Answer) -> serde_json::Result<Vec<u8>> {
        let mut response = Response { uid: &self.uid, ..Response::default() };
        match answer {
            Answer::Refuse { code, message } => response.status = Some(Status { code: code.as_u16(), message }),
            Answer::Allow { patch, warnings } => {
                response.allowed = true;
                response.warnings = within_budget(warnings);
                if !patch.is_empty() {
                    response.patch_type = Some("JSONPatch");
                    response.patch = Some(BASE64.encode(serde_json::to_vec(patch)?));
                }
            }
        }
        serde_json::to_vec(&Reply { api_version: API_VERSION, kind: KIND, response })
    }
}

/// The first warnings, as many as the API server shows whole. No single one may take more than half of the room.
fn within_budget(warnings: &[String]) -> Vec<&str> {
    let mut kept = Vec::new();
    let mut total = 0;
    for warning in warnings {
        let warning = truncate(warning, WARNING_BUDGET / 2);
        total += warning.len();
        if total >= WARNING_BUDGET {
            break;
        }
        kept.push(warning);
    }
    kept
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn response_to(answer: &Answer) -> Value {
        let review = json!({"apiVersion": API_VERSION, "kind": KIND, "request": {"uid": "a\"b"}});
        let request = Request::parse(review.to_string().as_bytes()).unwrap();
        let mut reply: Value = serde_json::from_slice(&request.reply(answer).unwrap()).unwrap();
        assert_eq!(reply["apiVersion"], "admission.k8s.io/v1");
        assert_eq!(reply["kind"], "AdmissionReview");
        reply["response"].take()
    }

    #[test]
    fn an_unchanged_object_is_allowed_with_neither_a_patch_nor_its_type() {
        assert_eq!(response_to(&Answer::unchanged()), json!({"uid": "a\"b", "allowed": true}));
    }

    #[test]
    fn a_patch_is_sent_as_base64() {
        let operations = json!([{"op": "add", "path": "/metadata/labels/a~1b", "value": "c"}]);
        let patch = serde_json::from_value(operations.clone()).unwrap();

        let response = response_to(&Answer::Allow { patch, warnings: Vec::new() });

        assert_eq!(response["patchType"], "JSONPatch");
        let sent = BASE64.decode(response["patch"].as_str().unwrap()).unwrap();
        assert_eq!(serde_json::from_slice::<Value>(&sent).unwrap(), operations);
    }

    #[test]
    fn a_refusal_carries_its_code_and_its_message() {
        let response = response_to(&Answer::bad_request("no".into()));
        assert_eq!(response, json!({"uid": "a\"b", "allowed": false, "status": {"code": 400, "message": "no"}}));
    }

    #[test]
    fn warnings_end_before_the_api_server_would_cut_them_all() {
        let warnings = vec!["a".repeat(5000), "b".repeat(1500), "c".repeat(1500), "d".into()];
        let response = response_to(&Answer::with_warnings(warnings));
        assert_eq!(response["warnings"], json!(["a".repeat(2000), "b".repeat(1500)]));
    }
}
