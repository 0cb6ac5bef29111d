//! The custom resources, held to what Consul 1.16.1 has stored for them and said of them.

use moorline_model::resources::{Kind, Resource, entry::Entry, refusal};
use moorline_tests::*;
use serde_json::Value;

fn recorded() -> Vec<(Resource, Value)> {
    let answers: Value = serde_json::from_str(include_str!("entries-1.16.1.json")).unwrap();
    let with_its_answers = |object: &Value| {
        let kind = Kind::named(text(&object["kind"])).unwrap();
        let resource = Resource::read(kind, serde_json::from_value(object["metadata"].clone()).unwrap(), object);
        let its_answers = answers[format!("config/{}", resource.key())].clone();
        (resource, its_answers)
    };
    resources::with_every_field().iter().map(with_its_answers).collect()
}

/// The JSON pointers to all numbers, flags and texts.
fn leaves(value: &Value, pointer: &str) -> Vec<String> {
    match value {
        Value::Object(members) => {
            members.iter().flat_map(|(key, one)| leaves(one, &format!("{pointer}/{key}"))).collect()
        }
        Value::Array(items) => {
            items.iter().enumerate().flat_map(|(index, one)| leaves(one, &format!("{pointer}/{index}"))).collect()
        }
        _ => vec![pointer.into()],
    }
}

#[test]
fn every_kind_equals_its_stored_entry() {
    let recorded = recorded();
    assert!(Kind::ALL.iter().all(|kind| recorded.iter().any(|(resource, _)| resource.kind == *kind)));
    for (resource, answers) in recorded {
        assert_eq!(resource.mistakes().next(), None);
        let entry = Entry::read(resource.kind, &answers["stored"]);
        assert_eq!((entry.difference_from(&resource), entry.other_field), (None, None), "{}", resource.describe());
    }
}

#[test]
fn an_edit_of_any_field_of_an_entry_is_seen() {
    for (resource, answers) in recorded() {
        for pointer in leaves(&answers["stored"], "") {
            if pointer == "/Kind"
                || pointer.ends_with("/Precedence")
                || pointer.starts_with("/Sources") && pointer.ends_with("/Type")
            {
                continue;
            }
            let mut edited = answers["stored"].clone();
            let leaf = edited.pointer_mut(&pointer).unwrap();
            *leaf = match &*leaf {
                Value::Bool(flag) => (!flag).into(),
                Value::Number(number) => (number.as_f64().unwrap() as u64 + 7).into(),
                _ => "7s".into(),
            };
            let entry = Entry::read(resource.kind, &edited);
            assert!(
                entry.difference_from(&resource).or(entry.other_field).is_some(),
                "{} {pointer}",
                resource.describe()
            );
        }
    }
}

#[test]
fn every_refusal_for_want_of_another_entry_is_read_as_waiting() {
    let mut waiting = Vec::new();
    for (resource, answers) in recorded() {
        if let Some(answer) = answers["refusal"].as_str() {
            assert_eq!(refusal::of_write(&resource, answer, "Consul").reason, "WaitingForAnotherEntry", "{answer}");
            waiting.push(resource.kind.name());
        }
    }
    assert_eq!(waiting, ["ServiceDefaults", "ServiceSplitter", "ServiceRouter", "ServiceIntentions", "IngressGateway"]);
}
