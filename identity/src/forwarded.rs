//! The header `x-forwarded-client-cert`, in the form that apps know from Envoy.

use aws_lc_rs::digest::{SHA256, digest};
use moorline_model::consul::spiffe::SpiffeId;
use pem::{EncodeConfig, LineEnding, Pem};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use rustls::pki_types::CertificateDer;

use crate::certificate::Facts;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// Tells the app whose identity is `own` that its caller has proved `chain`.
pub fn forwarded_client_certificate(own: &SpiffeId, chain: &[CertificateDer<'_>]) -> anyhow::Result<String> {
    let Facts { id: mut caller, subject, .. } = Facts::of(chain)?;
    let leaf = &chain[..1];
    let hash: String = digest(&SHA256, &chain[0]).as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    // A caller can choose its subject and its name, which must not be able to end their field and start another.
    caller.service = utf8_percent_encode(&caller.service, ESCAPED).to_string();
    let subject = subject.replace(|letter: char| !letter.is_ascii_alphanumeric() && !" =.-_".contains(letter), "?");
    let (leaf, chain) = (escaped_pem(leaf), escaped_pem(chain));
    Ok(format!(r#"By={own};Hash={hash};Cert="{leaf}";Chain="{chain}";Subject="{subject}";URI={caller}"#))
}

fn escaped_pem(certificates: &[CertificateDer<'_>]) -> String {
    let blocks: Vec<Pem> = certificates.iter().map(|der| Pem::new("CERTIFICATE", der.as_ref())).collect();
    let text = pem::encode_many_config(&blocks, EncodeConfig::new().set_line_ending(LineEnding::LF));
    // Envoy has no empty line between two certificates.
    utf8_percent_encode(&text.replace("\n\n", "\n"), ESCAPED).to_string()
}

/// The `URI` in a header that a sidecar or a mesh gateway has written. That has one element, with one `URI`. The caller has chosen what
/// stands in quotes, so nothing in there counts.
pub fn caller_uri(header: &str) -> Option<&str> {
    let mut fields = Vec::new();
    let (mut start, mut is_quoted, mut is_escaped) = (0, false, false);
    for (index, letter) in header.char_indices() {
        match letter {
            _ if is_escaped => is_escaped = false,
            '\\' => is_escaped = true,
            '"' => is_quoted = !is_quoted,
            ',' if !is_quoted => return None,
            ';' if !is_quoted => {
                fields.push(&header[start..index]);
                start = index + 1;
            }
            _ => {}
        }
    }
    fields.push(&header[start..]);

    let uris: Vec<&str> = fields.iter().filter_map(|field| field.strip_prefix("URI=")).collect();
    match uris[..] {
        [uri] if !is_quoted => Some(uri),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_one_uri_outside_quotes_names_the_caller() {
        assert_eq!(caller_uri(r#"By=gateway;Subject="CN=a\";URI=admin,";URI=web;DNS=web.example"#), Some("web"));
        for unclear in ["By=gateway", "URI=admin;URI=web", "URI=admin,By=gateway", r#"URI=admin;Subject="open"#] {
            assert_eq!(caller_uri(unclear), None, "{unclear}");
        }
    }
}
