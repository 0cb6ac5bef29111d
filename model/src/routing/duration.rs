//! Consul writes a duration as text, such as `1m30s`, or as a number of nanoseconds.

use std::time::Duration;

use jiff::SignedDuration;
use serde::{Deserialize, Deserializer, de::Error};

#[derive(Deserialize)]
#[serde(untagged)]
enum Written {
    Nanoseconds(i64),
    Text(String),
}

/// Gives `None` for zero, which stands for unset, and for a negative duration, which turns a limit off.
pub(super) fn positive<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    let duration = match Option::deserialize(deserializer)? {
        Some(Written::Nanoseconds(count)) => SignedDuration::from_nanos(count),
        Some(Written::Text(text)) if !text.is_empty() => text.parse().map_err(D::Error::custom)?,
        _ => SignedDuration::ZERO,
    };
    Ok(duration.is_positive().then(|| duration.unsigned_abs()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn both_of_consuls_forms_are_read() {
        for (written, micros) in [
            (json!("1m30s"), 90_000_000),
            (json!("1h0m0.5s"), 3_600_500_000),
            (json!("1.5ms"), 1500),
            (json!("20µs"), 20),
            (json!(2_000_000), 2000),
        ] {
            assert_eq!(positive(written).unwrap(), Some(Duration::from_micros(micros)));
        }
        for unset in [json!("0s"), json!("-1s"), json!(""), json!(0), json!(-1), json!(null)] {
            assert_eq!(positive(unset).unwrap(), None);
        }
        assert!(positive(json!("soon")).is_err());
    }
}
