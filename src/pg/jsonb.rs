//! Documents between `jsonb` and text, by Postgres's own printer and parser.
//!
//! pgrx's type for `jsonb` goes through floating point, and must never carry a document.

use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::Arc;

use pgrx::callconv::{Arg, ArgAbi, BoxRet, FcInfo};
use pgrx::pg_sys::{self, Datum, JsonbIteratorToken as Token, Oid, jbvType};
use pgrx::{IntoDatum, direct_function_call_as_datum};
use ring_core::json::{Json, MAX_DOCUMENT_BYTES, MAX_DOCUMENT_DEPTH};

use super::{c_string, in_scratch};

/// A `jsonb` argument of the current call, or a column of the current row.
pub struct JsonbArgument(Datum);

pub enum BadDocument {
    /// With the JSON type that it has.
    NotAnObject(String),
    TooLarge,
    TooDeep,
}

// SAFETY: the SQL declarations give this argument the type jsonb, and the datum is only kept.
unsafe impl<'fcx> ArgAbi<'fcx> for JsonbArgument {
    unsafe fn unbox_arg_unchecked(arg: Arg<'_, 'fcx>) -> Self {
        // SAFETY: any argument that is not null can be taken as a bare datum.
        JsonbArgument(
            unsafe { arg.unbox_arg_using_from_datum() }.expect("the argument is not null"),
        )
    }
}

impl JsonbArgument {
    /// # Safety
    /// `datum` is a `jsonb` value, and outlives the result.
    pub unsafe fn from_datum(datum: Datum) -> Self {
        JsonbArgument(datum)
    }

    /// For a stored copy, which merging may have taken past the limits.
    pub fn to_stored_document(&self) -> Json {
        // SAFETY: the datum is a jsonb value, which lasts for the call. Printing checks that it is an object.
        unsafe { print(self.0) }
    }

    pub fn to_document(&self) -> Result<Json, BadDocument> {
        // SAFETY: the datum is a jsonb value, which lasts for the call.
        in_scratch(|| unsafe {
            let jsonb = pg_sys::pg_detoast_datum(self.0.cast_mut_ptr()).cast::<pg_sys::Jsonb>();
            if (*jsonb).root.header & pg_sys::JB_FOBJECT == 0 {
                let kind = pgrx::direct_function_call(pg_sys::jsonb_typeof, &[Some(jsonb.into())]);
                return Err(BadDocument::NotAnObject(kind.unwrap_or_default()));
            }
            check_before_printing(jsonb, 0)?;
            let document = print(jsonb.into());
            if document.bytes() > MAX_DOCUMENT_BYTES {
                Err(BadDocument::TooLarge)
            } else {
                Ok(document)
            }
        })
    }

    /// The text of any value that may stand in an array in a document's field.
    pub fn to_element(&self) -> Result<String, BadDocument> {
        // SAFETY: the datum is a jsonb value, which lasts for the call.
        in_scratch(|| unsafe {
            let jsonb = pg_sys::pg_detoast_datum(self.0.cast_mut_ptr()).cast::<pg_sys::Jsonb>();
            check_before_printing(jsonb, 2)?;
            Ok(text_of(jsonb.into()).to_string())
        })
    }
}

/// A few stored bytes can print as gigabytes (`1e131071` is 131 kB), so this adds up a lower bound
/// of the text's size first, and stops as soon as that is past the limit.
///
/// # Safety
/// `jsonb` is a valid value that is not toasted.
unsafe fn check_before_printing(
    jsonb: *mut pg_sys::Jsonb,
    mut depth: usize,
) -> Result<(), BadDocument> {
    let mut bytes = 0;
    let mut value = pg_sys::JsonbValue::default();
    // SAFETY: the caller's promise. A member of the union is read only under its own type tag.
    unsafe {
        let mut iterator = pg_sys::JsonbIteratorInit(&raw mut (*jsonb).root);
        loop {
            bytes += 1;
            match pg_sys::JsonbIteratorNext(&raw mut iterator, &raw mut value, false) {
                Token::WJB_DONE => return Ok(()),
                Token::WJB_BEGIN_ARRAY | Token::WJB_BEGIN_OBJECT => depth += 1,
                Token::WJB_END_ARRAY | Token::WJB_END_OBJECT => depth -= 1,
                _ if value.type_ == jbvType::jbvString => bytes += value.val.string.len as usize,
                _ if value.type_ == jbvType::jbvNumeric => {
                    let number = Some(value.val.numeric.into());
                    let text = direct_function_call_as_datum(pg_sys::numeric_out, &[number]);
                    let text = text.expect("a number has a text form").cast_mut_ptr();
                    bytes += CStr::from_ptr(text).count_bytes();
                    pg_sys::pfree(text.cast());
                }
                _ => {}
            }
            if depth > MAX_DOCUMENT_DEPTH {
                return Err(BadDocument::TooDeep);
            }
            if bytes > MAX_DOCUMENT_BYTES {
                return Err(BadDocument::TooLarge);
            }
        }
    }
}

/// # Safety
/// `datum` is a `jsonb` object. If it is toasted, a snapshot that sees it is active.
pub unsafe fn print(datum: Datum) -> Json {
    // SAFETY: the caller's promise.
    Json::try_from(unsafe { text_of(datum) }).expect("a document is an object")
}

/// # Safety
/// As for [`print`], but it may be any `jsonb` value.
unsafe fn text_of(datum: Datum) -> Arc<str> {
    // SAFETY: the caller's promise. The text is copied before its context goes.
    in_scratch(|| unsafe {
        let jsonb = pg_sys::pg_detoast_datum(datum.cast_mut_ptr()).cast::<pg_sys::Jsonb>();
        let stored_bytes = pgrx::varsize_any(jsonb.cast()) as i32;
        let text = CStr::from_ptr(pg_sys::JsonbToCString(
            null_mut(),
            &raw mut (*jsonb).root,
            stored_bytes,
        ));
        Arc::from(text.to_str().expect("the database is in UTF-8"))
    })
}

/// A document on its way back to Postgres.
pub struct Jsonb(pub Json);

impl IntoDatum for Jsonb {
    fn into_datum(self) -> Option<Datum> {
        let text = c_string(self.0.as_str());
        // SAFETY: the parser takes a valid string, and returns a value that does not point into it.
        unsafe { direct_function_call_as_datum(pg_sys::jsonb_in, &[Some(text.as_ptr().into())]) }
    }

    fn type_oid() -> Oid {
        pg_sys::JSONBOID
    }
}

// SAFETY: the SQL declarations give this result the type jsonb, which is what the datum holds.
unsafe impl BoxRet for Jsonb {
    unsafe fn box_into<'fcx>(self, fcinfo: &mut FcInfo<'fcx>) -> pgrx::datum::Datum<'fcx> {
        // SAFETY: as for the impl.
        unsafe { fcinfo.return_raw_datum(self.into_datum().expect("the parser returns a value")) }
    }
}
