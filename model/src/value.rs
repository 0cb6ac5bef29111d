//! The grammars of annotation values. Each error completes the sentence "expected …".

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize};

use crate::k8s::Pod;

pub const TRUE_SPELLINGS: [&str; 6] = ["1", "t", "T", "true", "True", "TRUE"];
pub const FALSE_SPELLINGS: [&str; 6] = ["0", "f", "F", "false", "False", "FALSE"];

pub fn boolean(text: &str) -> Result<bool, String> {
    if TRUE_SPELLINGS.contains(&text) {
        Ok(true)
    } else if FALSE_SPELLINGS.contains(&text) {
        Ok(false)
    } else {
        Err(r#""true" or "false""#.into())
    }
}

/// The items of a comma list, without the blanks around them and without empty ones.
pub fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty())
}

/// A port of `pod`, by name or by number.
pub fn port(text: &str, pod: &Pod) -> Result<u16, String> {
    let text = text.trim();
    pod.port_named(text).or_else(|| port_number(text)).ok_or_else(|| {
        let names: Vec<&str> = pod.ports().map(|port| port.name.as_str()).filter(|name| !name.is_empty()).collect();
        let known = if names.is_empty() { "this pod names none".into() } else { names.join(", ") };
        format!("a port from 1 to 65535, or the name of a container port ({known})")
    })
}

/// Radix prefixes count as in consul-k8s, so that a port never changes on the way over: `010` is 8.
pub(crate) fn port_number(text: &str) -> Option<u16> {
    let lower = text.to_ascii_lowercase();
    let (digits, radix) = [("0x", 16), ("0o", 8), ("0b", 2), ("0", 8)]
        .into_iter()
        .find_map(|(prefix, radix)| Some((lower.strip_prefix(prefix)?, radix)))
        .unwrap_or((&lower, 10));
    u16::from_str_radix(digits, radix).ok().filter(|&port| port != 0)
}

/// A comma list in which `\,` is a literal comma.
pub fn tags(text: &str) -> Vec<String> {
    let mut tags = Vec::new();
    let mut current = String::new();
    for piece in text.split(',') {
        current.push_str(piece);
        if current.ends_with('\\') {
            current.pop();
            current.push(',');
        } else {
            tags.push(std::mem::take(&mut current));
        }
    }
    // A backslash at the very end escaped nothing.
    tags.extend(current.strip_suffix(',').map(|rest| format!("{rest}\\")));
    tags.iter().map(|tag| tag.trim().to_owned()).filter(|tag| !tag.is_empty()).collect()
}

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

    pub fn is_zero(&self) -> bool {
        self.amount == 0.0
    }
}

fn amount(text: &str) -> Option<f64> {
    let unsigned = text.strip_prefix('+').unwrap_or(text);
    let end = unsigned.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(unsigned.len());
    let (number, suffix) = unsigned.split_at(end);
    let power = |units: &[&str]| (0..).zip(units).find(|(_, unit)| **unit == suffix).map(|(index, _)| index);
    let scale = if let Some(index) = power(&["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]) {
        1000_f64.powi(index - 3)
    } else if let Some(index) = power(&["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]) {
        1024_f64.powi(index + 1)
    } else {
        10_f64.powi(suffix.strip_prefix(['e', 'E'])?.parse::<i8>().ok()?.into())
    };
    Some(number.parse::<f64>().ok()? * scale)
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

/// Users' text as one word of a shell command that we print.
pub fn shell_word(text: &str) -> String {
    let visible: String = text.chars().filter(|c| !c.is_control()).collect();
    shlex::try_quote(&visible).map(Into::into).unwrap_or_default()
}

/// Users' text in double quotes, escaped, and cut where it would swamp a message.
pub fn quoted(text: &str) -> String {
    const LIMIT: usize = 120;
    let cut = if text.len() > LIMIT { "…" } else { "" };
    format!("{:?}{cut}", truncate(text, LIMIT))
}

pub fn truncate(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_keep_their_radix() {
        let read = |text| port(text, &Pod::default()).ok();
        assert_eq!(["8080", " 80\n", "0x1F90", "010"].map(read), [8080, 80, 8080, 8].map(Some));
        assert_eq!(["", "0", "65536", "-1", "http", "08"].map(read), [None; 6]);
    }

    #[test]
    fn only_a_backslash_before_a_comma_escapes() {
        assert_eq!(tags(r",blue , hosts=a\,b,, ,c\d,e\"), ["blue", "hosts=a,b", r"c\d", r"e\"]);
    }

    #[test]
    fn quantities_compare_across_units() {
        let read = |text| Quantity::parse(text).unwrap();
        assert!(read("1Gi").exceeds(&read("1G")) && read("0.5").exceeds(&read("499m")));
        assert!(read("1e3").exceeds(&read("999")) && !read("1000m").exceeds(&read("1")));
        for bad in ["", "64MB", "Mi", "-1", "1.2.3", "1 Gi", "1K", "1e"] {
            assert!(Quantity::parse(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn shell_words_stay_one_word() {
        assert_eq!(shell_word("ledger-peers"), "ledger-peers");
        assert_eq!(shlex::split(&shell_word("a; rm $(x)\n")).unwrap(), ["a; rm $(x)"]);
    }
}
