//! What an unquoted scalar means to kubectl, which follows YAML 1.1.

use moorline_model::text::value::split_radix;
use serde_json::{Number, Value};

pub fn resolve(text: &str) -> Value {
    match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "y" | "Y" | "yes" | "Yes" | "YES" | "true" | "True" | "TRUE" | "on" | "On" | "ON" => true.into(),
        "n" | "N" | "no" | "No" | "NO" | "false" | "False" | "FALSE" | "off" | "Off" | "OFF" => false.into(),
        _ if text.starts_with(|c: char| c.is_ascii_digit() || matches!(c, '-' | '+' | '.')) => {
            let digits = text.replace('_', "");
            match whole_number(&digits).or_else(|| real_number(&digits)) {
                Some(number) => Value::Number(number),
                None => text.into(),
            }
        }
        _ => text.into(),
    }
}

fn whole_number(text: &str) -> Option<Number> {
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text).to_ascii_lowercase();
    let (digits, radix) = split_radix(&unsigned);
    // `from_str_radix` would take a second sign.
    if digits.starts_with('+') {
        return None;
    }
    let magnitude = i128::from(u64::from_str_radix(digits, radix).ok()?);
    Number::from_i128(if text.starts_with('-') { -magnitude } else { magnitude })
}

/// kubectl writes 80.0 as 80. Below 10^15, a float holds every whole number exactly.
fn real_number(text: &str) -> Option<Number> {
    let real: f64 = text.parse().ok()?;
    if real.fract() == 0.0 && real.abs() < 1e15 { Some((real as i64).into()) } else { Number::from_f64(real) }
}
