//! Reads the commands of a page, and the output that it promises for them.

/// A block of `sh`, with the block of `text` that follows it at once, if there is one.
pub struct Step {
    pub commands: String,
    pub expected: Option<String>,
}

/// The blocks may be indented, as in a list.
pub fn steps(markdown: &str) -> Vec<Step> {
    let mut steps = Vec::new();
    for rest in markdown.split("```sh\n").skip(1) {
        let (commands, after) = rest.split_once("```").expect("the block ends");
        let expected = after.trim_start().strip_prefix("```text\n").and_then(|text| text.split_once("```"));
        steps.push(Step { commands: commands.into(), expected: expected.map(|(text, _)| text.into()) });
    }
    steps
}

/// Whether the lines of `expected` are among those of `printed`, in their order. Blanks count only between words.
pub fn shows(printed: &str, expected: &str) -> bool {
    let tidy = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
    let mut printed = printed.lines().map(tidy);
    let mut expected = expected.lines().map(tidy).filter(|line| !line.is_empty());
    expected.all(|pattern| printed.any(|line| matches(&line, &pattern)))
}

/// In `pattern`, `…` stands for any text.
fn matches(line: &str, pattern: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('…') else { return line == pattern };
    let Some(line) = line.strip_prefix(start) else { return false };
    // Between two blanks it may also stand for nothing, and then only one of them is left.
    let rest = if start.ends_with(' ') { rest.trim_start() } else { rest };
    (0..=line.len()).filter_map(|skipped| line.get(skipped..)).any(|end| matches(end, rest))
}

#[test]
fn output_must_have_every_promised_line_in_its_order() {
    let printed = "NAME   READY\napi-7  2/2  Running\nweb-9  1/2  Init\n";
    assert!(shows(printed, "api-… 2/2 … Running\n\nweb-…"));
    for expected in ["web-… 2/2 …", "web-…\napi-…", "api-7", "… Ready"] {
        assert!(!shows(printed, expected), "{expected}");
    }
}
