//! Kubernetes' resource quantities, such as `250m` and `64Mi`.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize};

/// A Kubernetes resource quantity, kept as it was written.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(transparent)]
pub struct Quantity {
    text: String,
    #[serde(skip)]
    amount: f64,
}

impl Quantity {
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let amount = amount(text).ok_or("a Kubernetes quantity, such as 250m, 0.5 or 64Mi")?;
        Ok(Self { text: text.into(), amount })
    }

    pub fn exceeds(&self, other: &Self) -> bool {
        self.amount > other.amount
    }

    /// Two spellings of one amount, such as `0.3` and `300m`, can differ in their last bit.
    pub fn equals(&self, other: &Self) -> bool {
        (self.amount - other.amount).abs() <= self.amount * 4.0 * f64::EPSILON
    }

    /// The result is rounded up: to a thousandth while it is small, as for processors, and else to a whole number.
    pub fn divided_by(&self, divisor: &Self) -> Self {
        let exact = self.amount / divisor.amount.max(1.0);
        if exact < 1000.0 {
            let thousandths = (exact * 1000.0).ceil();
            Self { text: format!("{thousandths}m"), amount: thousandths / 1000.0 }
        } else {
            Self { text: exact.ceil().to_string(), amount: exact.ceil() }
        }
    }

    pub fn is_zero(&self) -> bool {
        self.amount == 0.0
    }
}

fn amount(text: &str) -> Option<f64> {
    let unsigned = text.strip_prefix('+').unwrap_or(text);
    let end = unsigned.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(unsigned.len());
    let (number, suffix) = unsigned.split_at(end);
    Some(number.parse::<f64>().ok()? * scale_of(suffix)?)
}

fn scale_of(suffix: &str) -> Option<f64> {
    const DECIMAL: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
    const BINARY: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
    if let Some((_, power)) = DECIMAL.into_iter().zip(-3..).find(|(unit, _)| *unit == suffix) {
        return Some(1000_f64.powi(power));
    }
    if let Some((_, power)) = BINARY.into_iter().zip(1..).find(|(unit, _)| *unit == suffix) {
        return Some(1024_f64.powi(power));
    }
    let exponent: i8 = suffix.strip_prefix(['e', 'E'])?.parse().ok()?;
    Some(10_f64.powi(exponent.into()))
}

impl fmt::Display for Quantity {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(formatter)
    }
}

impl<'de> Deserialize<'de> for Quantity {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = match serde_json::Value::deserialize(deserializer)? {
            serde_json::Value::String(text) => text,
            number => number.to_string(),
        };
        Self::parse(&text).map_err(|expected| serde::de::Error::custom(format!("{text:?} is not {expected}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_compare_across_units() {
        let read = |text| Quantity::parse(text).unwrap();
        assert!(read("1Gi").exceeds(&read("1G")) && read("0.5").exceeds(&read("499m")));
        assert!(read("1e3").exceeds(&read("999")) && !read("1000m").exceeds(&read("1")));
    }

    #[test]
    fn what_kubernetes_would_refuse_is_no_quantity() {
        for bad in ["", "64MB", "Mi", "-1", "1.2.3", "1 Gi", "1K", "1e"] {
            assert!(Quantity::parse(bad).is_err(), "{bad}");
        }
    }
}
