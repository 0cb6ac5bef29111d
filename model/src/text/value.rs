//! The grammars of annotation values. Each error completes the sentence "expected …".

/// These are the spellings that Go's `strconv.ParseBool` takes, and so consul-k8s.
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
    let (digits, radix) = split_radix(&lower);
    u16::from_str_radix(digits, radix).ok().filter(|&port| port != 0)
}

/// The digits of a whole number in lower case, and their radix. Go and YAML 1.1 have the same prefixes.
pub fn split_radix(number: &str) -> (&str, u32) {
    for (prefix, radix) in [("0x", 16), ("0o", 8), ("0b", 2), ("0", 8)] {
        if let Some(digits) = number.strip_prefix(prefix) {
            return (digits, radix);
        }
    }
    (number, 10)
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
    if let Some(last) = current.strip_suffix(',') {
        tags.push(format!("{last}\\"));
    }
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
