//! Tells the paths in a declaration from SQL and JSONPath, which would name fields that no
//! document has.

use super::IdentityError;

/// Each of these is part of a name only after a backslash.
const SYNTAX: &str = "()[]>|,\"";
/// And each of these at the start of one.
const LEADING_SYNTAX: &str = "$*' ";

/// The path with its escapes undone. `[]` may end a name, as it does in a reference.
pub fn unescaped(written: &str) -> Result<String, IdentityError> {
    let names = written.split('.').map(|part| {
        let name = part.trim_end_matches("[]");
        Some(unescaped_name(name)? + &part[name.len()..])
    });
    let names = names.collect::<Option<Vec<_>>>();
    Ok(names.ok_or_else(|| IdentityError::Expression(written.into()))?.join("."))
}

fn unescaped_name(written: &str) -> Option<String> {
    let is_escapable = |c: &char| SYNTAX.contains(*c) || LEADING_SYNTAX.contains(*c) || *c == ':';
    let (mut name, mut rest) = (String::new(), written.chars().peekable());
    while let Some(c) = rest.next() {
        let (is_first, next) = (name.is_empty(), rest.peek().copied());
        match c {
            '\\' => name.push(rest.next_if(is_escapable).or(next.map(|_| c))?),
            // MongoDB's exports have names such as `$oid`.
            '$' if next.is_some() => name.push(c),
            ':' if next == Some(':') => return None,
            ' ' if next.is_none() => return None,
            _ if SYNTAX.contains(c) || (is_first && LEADING_SYNTAX.contains(c)) => return None,
            _ => name.push(c),
        }
    }
    Some(name)
}
