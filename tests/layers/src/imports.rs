//! Finds what a source file names in its crate's root, whether in a `use` or anywhere else.

use std::collections::BTreeSet;

use anyhow::anyhow;
use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// `depth` is how many modules below the root the file is.
pub fn names_from_the_root(source: &str, depth: usize) -> anyhow::Result<BTreeSet<String>> {
    let tokens: TokenStream = source.parse().map_err(|error| anyhow!("not Rust: {error}"))?;
    let mut names = BTreeSet::new();
    collect(tokens, depth, &mut names);
    Ok(names)
}

fn collect(tokens: TokenStream, depth: usize, names: &mut BTreeSet<String>) {
    let tokens: Vec<TokenTree> = tokens.into_iter().collect();
    for (index, token) in tokens.iter().enumerate() {
        if let TokenTree::Group(group) = token {
            let is_inline_module = index >= 2 && is_word(&tokens[index - 2], "mod");
            collect(group.stream(), depth + usize::from(is_inline_module), names);
        } else if let Some(next) = after_the_root(&tokens[index..], depth) {
            names.extend(first_names(next));
        }
    }
}

/// The token after `crate::`, or after as many `super::` as lead to the root.
fn after_the_root(tokens: &[TokenTree], depth: usize) -> Option<&TokenTree> {
    if let Some(rest) = after_segment(tokens, "crate") {
        return rest.first();
    }
    let mut rest = tokens;
    for _ in 0..depth {
        rest = after_segment(rest, "super")?;
    }
    rest.first()
}

fn after_segment<'a>(tokens: &'a [TokenTree], name: &str) -> Option<&'a [TokenTree]> {
    match tokens {
        [word, TokenTree::Punct(first), TokenTree::Punct(second), rest @ ..]
            if is_word(word, name) && first.as_char() == ':' && second.as_char() == ':' =>
        {
            Some(rest)
        }
        _ => None,
    }
}

/// For `{a::b, c}` these are `a` and `c`.
fn first_names(token: &TokenTree) -> Vec<String> {
    match token {
        TokenTree::Group(list) if list.delimiter() == Delimiter::Brace => {
            let inside: Vec<TokenTree> = list.stream().into_iter().collect();
            let paths = inside.split(|token| matches!(token, TokenTree::Punct(punct) if punct.as_char() == ','));
            paths.filter_map(|path| path.first()).flat_map(first_names).collect()
        }
        name => vec![name.to_string()],
    }
}

fn is_word(token: &TokenTree, word: &str) -> bool {
    matches!(token, TokenTree::Ident(ident) if ident == word)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(source: &str, depth: usize) -> Vec<String> {
        names_from_the_root(source, depth).unwrap().into_iter().collect()
    }

    #[test]
    fn lists_and_inline_paths_count_and_comments_and_strings_do_not() {
        let source = r#"
            use crate::{a::{x, y}, b};
            /// See [`crate::comment`].
            pub(crate) fn f() { crate::c::g("crate::string") }
        "#;
        assert_eq!(names(source, 1), ["a", "b", "c"]);
    }

    #[test]
    fn super_counts_only_where_it_reaches_the_root() {
        let source = "use super::a; use super::super::b; mod tests { use super::c; }";
        assert_eq!(names(source, 2), ["b"]);
        assert_eq!(names("use super::a; mod tests { use super::*; }", 1), ["a"]);
    }
}
