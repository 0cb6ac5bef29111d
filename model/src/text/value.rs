//! The grammars of annotation values. Each error completes the sentence "expected …".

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_backslash_before_a_comma_escapes() {
        assert_eq!(tags(r",blue , hosts=a\,b,, ,c\d,e\"), ["blue", "hosts=a,b", r"c\d", r"e\"]);
    }
}
