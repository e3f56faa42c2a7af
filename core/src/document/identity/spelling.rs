//! Tells the paths in a declaration from SQL and JSONPath, which would name fields that no
//! document has.

use super::IdentityError;

const OPERATORS: [&str; 5] = ["->", "#>", "::", "||", " + "];

/// The path without its escapes: a name that looks like an expression needs a backslash before it.
pub fn unescaped(written: &str) -> Result<String, IdentityError> {
    let names = written.split('.').map(|name| match name.strip_prefix('\\') {
        Some(escaped) if is_expression(escaped) => Ok(escaped),
        _ if is_expression(name) => Err(IdentityError::Expression(written.into())),
        _ => Ok(name),
    });
    Ok(names.collect::<Result<Vec<_>, _>>()?.join("."))
}

/// `[]` may end a name, as it does in a reference.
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
