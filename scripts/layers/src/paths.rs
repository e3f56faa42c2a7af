//! Finds the paths in a module that go through the crate's root, which is the only way into another layer.
//!
//! It reads tokens, so it sees inside macros, and takes no comment or string for a path.

use proc_macro2::{Delimiter, Group, TokenTree};

pub enum Reach {
    /// Something that the crate's root declares.
    Name(String),
    /// A way to use any layer without naming it in a path.
    Hidden(&'static str),
}

const ROOT_ALIAS: &str = "a name for the crate's root";

/// Each with its line, for a module that lies `depth` below the root.
pub fn reaches(tokens: &[TokenTree], depth: usize) -> Vec<(usize, Reach)> {
    let mut found = Vec::new();
    scan(tokens, depth, &mut found);
    found
}

fn scan(tokens: &[TokenTree], depth: usize, found: &mut Vec<(usize, Reach)>) {
    for (at, token) in tokens.iter().enumerate() {
        let before = &tokens[..at];
        // `follow` reads a path from its start, with the braces of `use a::{…}`.
        if matches!(before, [.., a, b] if is(a, ":") && is(b, ":")) {
            continue;
        }
        let is_before = |text| tokens.get(at + 1).is_some_and(|next| is(next, text));
        let mut hide = |how| found.push((line(token), Reach::Hidden(how)));
        if let TokenTree::Group(group) = token {
            let inner = inside(group);
            for (name, how) in [("path", "#[path]"), ("macro_use", "#[macro_use]")] {
                if is_attribute(before, group) && mentions(&inner, name) {
                    hide(how);
                }
            }
            let is_module = matches!(before, [.., word, _] if is(word, "mod"));
            scan(&inner, depth + usize::from(is_module), found);
        } else if is(token, "include") && is_before("!") {
            hide("include!");
        } else if is(token, "crate") && is_before("self") {
            hide(ROOT_ALIAS);
        } else if ["crate", "super", "self"].iter().any(|word| is(token, word)) {
            follow(&tokens[at..], depth, found);
        }
    }
}

/// Follows the path that `tokens` begin with, from a module that lies `depth` below the root.
fn follow(tokens: &[TokenTree], depth: usize, found: &mut Vec<(usize, Reach)>) {
    let Some((first, rest)) = tokens.split_first() else { return };
    let mut add = |reach| found.push((line(first), reach));
    let depth = match first {
        TokenTree::Group(group) => {
            return inside(group)
                .split(|it| is(it, ","))
                .for_each(|path| follow(path, depth, found));
        }
        _ if is(first, "crate") => 0,
        _ if is(first, "super") => depth.saturating_sub(1),
        _ if is(first, "self") => depth,
        // Below the root, a name stays within the layer.
        _ if depth > 0 => return,
        _ if is(first, "*") => return add(Reach::Hidden("a glob of the crate's root")),
        _ => return add(Reach::Name(first.to_string())),
    };
    match rest {
        [a, b, rest @ ..] if is(a, ":") && is(b, ":") => follow(rest, depth, found),
        [word, ..] if is(word, "as") && depth == 0 => add(Reach::Hidden(ROOT_ALIAS)),
        _ => {}
    }
}

fn is_attribute(before: &[TokenTree], group: &Group) -> bool {
    let mark = before.iter().rfind(|it| !is(it, "!"));
    group.delimiter() == Delimiter::Bracket && mark.is_some_and(|it| is(it, "#"))
}

/// Whether an attribute is `name`, also under `cfg_attr`.
fn mentions(attribute: &[TokenTree], name: &str) -> bool {
    match attribute {
        [word, TokenTree::Group(group)] if is(word, "cfg_attr") => {
            inside(group).split(|it| is(it, ",")).any(|part| mentions(part, name))
        }
        _ => attribute.first().is_some_and(|word| is(word, name)),
    }
}

fn inside(group: &Group) -> Vec<TokenTree> {
    group.stream().into_iter().collect()
}

fn is(token: &TokenTree, text: &str) -> bool {
    match token {
        TokenTree::Ident(ident) => ident == text,
        TokenTree::Punct(punct) => text.chars().eq([punct.as_char()]),
        TokenTree::Group(_) | TokenTree::Literal(_) => false,
    }
}

fn line(token: &TokenTree) -> usize {
    token.span().start().line
}
