//! Makes users' text safe to show in a message, or in a command that we print.

/// Users' text as one word of a shell command that we print.
pub fn shell_word(text: &str) -> String {
    let visible: String = text.chars().filter(|c| !c.is_control()).collect();
    shlex::try_quote(&visible).map(Into::into).unwrap_or_default()
}

/// Users' text in double quotes, escaped, and cut where it would swamp a message.
pub fn quoted(text: &str) -> String {
    // This is about a line of a terminal.
    const LIMIT: usize = 120;
    let cut = if text.len() > LIMIT { "…" } else { "" };
    format!("{:?}{cut}", truncate(text, LIMIT))
}

/// At most the first `bytes` of `text`, without cutting a character in two.
pub fn truncate(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shell_words_stay_one_word() {
        assert_eq!(shell_word("ledger-peers"), "ledger-peers");
        assert_eq!(shlex::split(&shell_word("a; rm $(x)\n")).unwrap(), ["a; rm $(x)"]);
    }
}
