//! The SQL types that a pushed-down filter may use, and their conversion to and from text. `scan`
//! uses it to send values, and `storage` to read them. A value may travel only if its text parses
//! back to the same value, or a replica would evaluate a different filter.

use pgrx::pg_sys::{self, Datum, Oid};
use ring_core::query::filter::TYPES;

use super::xact;

#[derive(Clone, Copy)]
pub struct KnownType {
    pub name: &'static str,
    pub id: Oid,
    pub array_id: Oid,
}

/// Each type's OID and its array type's OID, in the order of [`TYPES`].
const IDS: [(Oid, Oid); TYPES.len()] = [
    (pg_sys::TEXTOID, pg_sys::TEXTARRAYOID),
    (pg_sys::VARCHAROID, pg_sys::VARCHARARRAYOID),
    (pg_sys::JSONBOID, pg_sys::JSONBARRAYOID),
    (pg_sys::JSONPATHOID, pg_sys::JSONPATHARRAYOID),
    (pg_sys::BOOLOID, pg_sys::BOOLARRAYOID),
    (pg_sys::INT2OID, pg_sys::INT2ARRAYOID),
    (pg_sys::INT4OID, pg_sys::INT4ARRAYOID),
    (pg_sys::INT8OID, pg_sys::INT8ARRAYOID),
    (pg_sys::NUMERICOID, pg_sys::NUMERICARRAYOID),
    (pg_sys::FLOAT8OID, pg_sys::FLOAT8ARRAYOID),
    (pg_sys::UUIDOID, pg_sys::UUIDARRAYOID),
    (pg_sys::REGCONFIGOID, pg_sys::REGCONFIGARRAYOID),
    (pg_sys::TSQUERYOID, pg_sys::TSQUERYARRAYOID),
];

pub fn all() -> impl Iterator<Item = KnownType> {
    TYPES.into_iter().zip(IDS).map(|(name, (id, array_id))| KnownType { name, id, array_id })
}

pub fn by_name(name: &str) -> Option<KnownType> {
    all().find(|known| known.name == name)
}

/// An array literal with these elements.
pub fn array_text(elements: Vec<Option<String>>) -> String {
    let quoted = |text: String| format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""));
    let elements: Vec<String> =
        elements.into_iter().map(|element| element.map_or("NULL".into(), quoted)).collect();
    format!("{{{}}}", elements.join(","))
}

/// Parses a value into the current memory context. Invalid text raises the type's own error.
pub fn parse(type_id: Oid, text: &str) -> Datum {
    let (mut parser, mut element) = (Oid::INVALID, Oid::INVALID);
    // SAFETY: the out-parameters are live locals. The input function gets its own copy of the
    // string, which it may modify.
    unsafe {
        pg_sys::getTypeInputInfo(type_id, &raw mut parser, &raw mut element);
        pg_sys::OidInputFunctionCall(
            parser,
            pg_sys::pstrdup(super::c_string(text).as_ptr()),
            element,
            -1,
        )
    }
}

/// Whether values of this type may print as text that means something else. Postgres leaves
/// parentheses out of some jsonpaths, so that `(@.a - @.b).abs()` reads back as `@.a - @.b.abs()`,
/// and others do not parse at all. Which ones depends on its minor version.
pub fn may_misprint(type_id: Oid) -> bool {
    [pg_sys::JSONPATHOID, pg_sys::JSONPATHARRAYOID].contains(&type_id)
}

/// Whether printing the value and parsing the text is known to give the same value.
///
/// # Safety
/// `value` is of that type.
pub unsafe fn reads_back(value: Datum, type_id: Oid) -> bool {
    // SAFETY: the caller guarantees the type. This runs only for jsonpath and its array type, which
    // are both varlenas with no uninitialized padding.
    let compare = || unsafe {
        let mut printer = Oid::INVALID;
        pg_sys::getTypeOutputInfo(type_id, &raw mut printer, &mut false);
        let text = super::copy_c_string(pg_sys::OidOutputFunctionCall(printer, value));
        let [given, read] = [value, parse(type_id, &text.unwrap_or_default())]
            .map(|each| pgrx::varlena_to_byte_slice(pg_sys::pg_detoast_datum(each.cast_mut_ptr())));
        given == read
    };
    !may_misprint(type_id)
        || xact::can_query() && super::in_scratch(|| xact::unless_data_error(compare)) == Some(true)
}

/// The text as a quoted SQL literal.
pub fn literal(text: &str) -> String {
    // SAFETY: takes a valid string and returns one, which is copied before its context goes.
    super::in_scratch(|| unsafe {
        super::copy_c_string(pg_sys::quote_literal_cstr(super::c_string(text).as_ptr()))
            .unwrap_or_default()
    })
}
