//! Seeded fuzzing of every annotation parser. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` widen it.

use moorline_model::{config::Config, contract::keys, finding::Verdict};
use proptest::{collection, prelude::*, sample, test_runner::RngSeed};

use crate::{judge, pod};

fn seeded() -> ProptestConfig {
    let config = ProptestConfig::default();
    let rng_seed = if config.rng_seed == RngSeed::Random { RngSeed::Fixed(7) } else { config.rng_seed };
    ProptestConfig { rng_seed, cases: config.cases.max(3000), failure_persistence: None, ..config }
}

/// Pieces of every grammar, so that a random text gets past the first check.
fn text() -> impl Strategy<Value = String> {
    let pieces = [
        ":",
        ",",
        ".",
        "?",
        "=",
        "&",
        ";",
        "\\",
        " ",
        "\n",
        "%",
        "-",
        "/",
        "svc",
        "dc",
        "peer",
        "prepared_query",
        "db",
        "api",
        "0",
        "0x",
        "80",
        "65536",
        "Mi",
        "e",
        "true",
        "local_bind_address",
        "::1",
        "10.0.0.0",
        "é",
        "$POD_NAME",
        "'",
        "\"",
        "$(x)",
        "\u{1b}[2J",
    ];
    collection::vec(prop_oneof![9 => sample::select(pieces.to_vec()).prop_map(String::from), 1 => ".{0,300}"], 0..9)
        .prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_annotation_gives_a_verdict_and_a_bad_one_is_named(key in sample::select(keys::ON_PODS), value in text(), suffix in text()) {
        let meta = format!("{}{suffix}", keys::META_PREFIX);
        for key in [key, &meta] {
            let assessment = judge(&pod(&[(key, &value)]), &["orders"], &Config::default());
            let is_named = assessment.findings.iter().any(|finding| finding.is_error() && finding.message.contains(key));
            prop_assert!(assessment.verdict != Verdict::Invalid || is_named, "{assessment:?}");
            // A key with a control character never gets past the API server, but a value does.
            prop_assert!(key == meta || assessment.findings.iter().all(|finding| !finding.to_string().contains('\u{1b}')), "{assessment:?}");
        }
    }
}

#[test]
fn only_the_first_unknown_keys_of_an_object_get_a_suggestion() {
    let keys: Vec<String> = (0..3000).map(|number| format!("connect-service{number}")).collect();
    let annotations: Vec<(&str, &str)> = keys.iter().map(|key| (key.as_str(), "")).collect();

    let findings = crate::judge(&crate::pod(&annotations), &["orders"], &Default::default()).findings;

    assert_eq!(findings.len(), 3000);
    assert_eq!(findings.iter().filter(|finding| finding.fix.contains("consul.hashicorp.com/")).count(), 16);
}
