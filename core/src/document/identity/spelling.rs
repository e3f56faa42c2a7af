//! Tells a plain path in a declaration from an SQL or JSONPath expression.
//!
//! An expression that was taken for a path would silently name a field that no document has. The
//! SQL functions refuse such paths, and a health check reports those that are already declared.

use super::IdentityError;

const OPERATORS: [&str; 5] = ["->", "#>", "::", "||", " + "];

/// The path without its escapes. A name that looks like an expression is refused unless a backslash
/// comes before it.
pub fn unescaped(written: &str) -> Result<String, IdentityError> {
    let names = written.split('.').map(|name| match name.strip_prefix('\\') {
        Some(escaped) if is_expression(escaped) => Ok(escaped),
        _ if is_expression(name) => Err(IdentityError::Expression(written.into())),
        _ => Ok(name),
    });
    Ok(names.collect::<Result<Vec<_>, _>>()?.join("."))
}

/// Whether a field name looks like an expression. A final `[]` does not count, since references use
/// it.
pub fn is_expression(name: &str) -> bool {
    let name = name.trim_end_matches("[]");
    let is_word = |text: &str| text.trim().chars().all(|c| c.is_alphanumeric() || c == '_');
    let is_call = name.split_once('(').is_some_and(|(function, _)| is_word(function));
    let is_list = name.contains(',') && name.split(',').all(is_word);
    let is_quoted = ['"', '\''].into_iter().any(|it| name.starts_with(it) && name.ends_with(it));
    is_call
        || is_list
        || is_quoted
        || name.ends_with(']')
        || name.trim() != name
        || matches!(name, "$" | "*")
        || OPERATORS.iter().any(|operator| name.contains(operator))
}
