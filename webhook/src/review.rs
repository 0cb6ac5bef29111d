//! AdmissionReview on the wire.

use std::sync::LazyLock;

use base64::{Engine, engine::general_purpose::PAD};
use moorline_model::{finding::Finding, text::quoting::truncate};
use serde::{Deserialize, Deserializer, de::DeserializeSeed};
use serde_json::{Value, json};

use crate::{patch::Patch, without::Without};

const API_VERSION: &str = "admission.k8s.io/v1";
/// Past this total, the API server cuts each warning to 256 characters.
const WARNING_BUDGET: usize = 4000;
const MAX_REFUSALS: usize = 100;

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
    #[serde(default, deserialize_with = "without_managed_fields")]
    pub object: Value,
}

/// They can be half of an object, and no rule reads them.
fn without_managed_fields<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Value, D::Error> {
    Without(&["metadata", "managedFields"]).deserialize(deserializer)
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
static BASE64: LazyLock<base64::engine::Simd> = LazyLock::new(|| base64::engine::Simd::standard(PAD));
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
static BASE64: LazyLock<base64::engine::GeneralPurpose> =
    LazyLock::new(|| base64::engine::GeneralPurpose::new(&base64::alphabet::STANDARD, PAD));

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct RequestKind {
    pub group: String,
    pub kind: String,
}

#[derive(Default)]
pub(crate) struct Answer {
    pub patch: Patch,
    pub refusal: Option<(u16, String)>,
    pub warnings: Vec<String>,
}

impl Answer {
    pub fn refusing(code: u16, message: String) -> Self {
        Self { refusal: Some((code, message)), ..Self::default() }
    }

    pub fn invalid(findings: &[Finding]) -> Self {
        let listed: String = findings.iter().take(MAX_REFUSALS).map(|finding| format!("\n{finding}")).collect();
        Self::refusing(400, format!("Moorline cannot inject this pod:{listed}"))
    }
}

impl Request {
    pub fn parse(body: &[u8]) -> Result<Self, String> {
        let review: Review =
            serde_json::from_slice(body).map_err(|error| format!("the body is no AdmissionReview: {error}"))?;
        if review.api_version != API_VERSION || review.kind != "AdmissionReview" {
            return Err(format!("the body is no AdmissionReview of {API_VERSION}"));
        }
        Ok(review.request)
    }

    pub fn reply(&self, answer: &Answer) -> String {
        let mut response = json!({"uid": self.uid, "allowed": answer.refusal.is_none()});
        if let Some((code, message)) = &answer.refusal {
            response["status"] = json!({"code": code, "message": message});
        }
        let mut budget = WARNING_BUDGET;
        let warnings =
            answer.warnings.iter().map(|warning| truncate(warning, WARNING_BUDGET / 2)).take_while(|warning| {
                budget = budget.saturating_sub(warning.len());
                budget > 0
            });
        if !answer.warnings.is_empty() {
            response["warnings"] = warnings.collect();
        }
        let mut reply = format!(r#"{{"apiVersion":"{API_VERSION}","kind":"AdmissionReview","response":{response}"#);
        if !answer.patch.is_empty() {
            // Base64 needs no escapes, so it goes straight in, before the response's closing brace.
            reply.pop();
            reply.reserve(answer.patch.json().len() * 3 / 2);
            reply.push_str(r#","patchType":"JSONPatch","patch":""#);
            BASE64.encode_string(answer.patch.json(), &mut reply);
            reply.push_str("\"}");
        }
        reply + "}"
    }
}
