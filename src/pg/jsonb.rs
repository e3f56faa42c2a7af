//! Converts documents between `jsonb` and text, with Postgres's own printer and parser. The SQL
//! functions, the table and the storage layer all pass documents through here.
//!
//! pgrx's own `jsonb` type goes through floating point, which would change numbers, so it must
//! never carry a document.

use std::cell::RefCell;
use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::Arc;

use pgrx::callconv::{Arg, ArgAbi, BoxRet, FcInfo};
use pgrx::pg_sys::{self, Datum, Oid};
use pgrx::{IntoDatum, direct_function_call_as_datum};
use ring_core::document::json::Json;

use super::{c_string, in_scratch, jsonb_size};

/// The size limit for [`LAST_PRINTED`], for the text and for the stored form.
const MOST_REMEMBERED_BYTES: usize = 32 << 10;

thread_local! {
    /// The text and the stored form of the value that was printed last. A read's result and a
    /// write's local copy are usually that same value, and then need no parsing.
    static LAST_PRINTED: RefCell<(Option<Arc<str>>, StoredJsonb)> = RefCell::default();
}

/// A `jsonb` argument of the current call, or a column of the current row.
pub struct JsonbArgument(Datum);

pub enum BadDocument {
    /// Holds the JSON type that the value has instead.
    NotAnObject(String),
    TooLarge,
    TooDeep,
}

// SAFETY: the SQL declarations give this argument the type jsonb, and unboxing only stores the
// datum.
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

    /// Prints a stored copy without checking the limits, since merging may have taken it past them.
    pub fn to_stored_document(&self) -> Json {
        // SAFETY: the datum is a jsonb value that lasts for the call. `print` panics if it is not
        // an object, and has no undefined behaviour in that case.
        unsafe { print(self.0) }
    }

    pub fn to_document(&self) -> Result<Json, BadDocument> {
        // SAFETY: `with_plain` lends a detoasted jsonb value, which is printed only if it is an
        // object.
        self.with_plain(|jsonb, stored| unsafe {
            if (*jsonb).root.header & pg_sys::JB_FOBJECT == 0 {
                let kind = pgrx::direct_function_call(pg_sys::jsonb_typeof, &[Some(jsonb.into())]);
                return Err(BadDocument::NotAnObject(kind.unwrap_or_default()));
            }
            jsonb_size::check(stored, 0).map(|()| print(jsonb.into()))
        })
    }

    /// The text of any JSON value, checked against the limits as if it were nested `depth` levels
    /// deep in a document.
    pub fn to_text(&self, depth: usize) -> Result<String, BadDocument> {
        self.with_plain(|jsonb, stored| {
            // SAFETY: `with_plain` lends a detoasted jsonb value.
            jsonb_size::check(stored, depth).map(|()| unsafe { text_of(jsonb.into()) }.to_string())
        })
    }

    /// Lends the detoasted value and its bytes. A value whose raw size is already too large is
    /// refused without being fetched.
    fn with_plain<T>(
        &self,
        read: impl FnOnce(*mut pg_sys::Jsonb, &[u8]) -> Result<T, BadDocument>,
    ) -> Result<T, BadDocument> {
        // SAFETY: the datum is a jsonb value that lasts for the call. Its detoasted form lasts as
        // long as the scratch context, which outlives `read`.
        in_scratch(|| unsafe {
            if pg_sys::toast_raw_datum_size(self.0) > jsonb_size::MOST_STORED_BYTES {
                return Err(BadDocument::TooLarge);
            }
            let plain = pg_sys::pg_detoast_datum(self.0.cast_mut_ptr());
            read(plain.cast(), pgrx::varlena_to_byte_slice(plain))
        })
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
        let (jsonb, stored) = detoasted(datum);
        let stored_bytes = stored.len() as i32;
        let text = CStr::from_ptr(pg_sys::JsonbToCString(
            null_mut(),
            &raw mut (*jsonb).root,
            stored_bytes,
        ));
        let text = Arc::<str>::from(text.to_str().expect("the database is in UTF-8"));
        if text.len().max(stored.len()) <= MOST_REMEMBERED_BYTES {
            LAST_PRINTED.with_borrow_mut(|(last, its_form)| {
                *last = Some(text.clone());
                stored.clone_into(&mut its_form.0);
            });
        }
        text
    })
}

/// The detoasted value, and its bytes with the length word. Both are valid only while the datum and
/// the current memory context are.
///
/// # Safety
/// As for [`text_of`].
unsafe fn detoasted<'c>(datum: Datum) -> (*mut pg_sys::Jsonb, &'c [u8]) {
    // SAFETY: the caller guarantees a jsonb datum. A detoasted value is as long as its length word
    // says.
    unsafe {
        let plain = pg_sys::pg_detoast_datum(datum.cast_mut_ptr());
        (plain.cast(), std::slice::from_raw_parts(plain.cast(), pgrx::varsize_any(plain)))
    }
}

/// A whole value in Postgres's own form, with its length word.
#[derive(Default)]
pub struct StoredJsonb(Vec<u8>);

impl StoredJsonb {
    /// # Safety
    /// As for [`text_of`].
    pub unsafe fn of(datum: Datum) -> Self {
        // SAFETY: the caller's promise. The bytes are copied at once.
        StoredJsonb(unsafe { detoasted(datum) }.1.into())
    }

    pub fn to_datum(&self) -> Datum {
        // SAFETY: the block is newly allocated with the source's length, so the copy fits and
        // cannot overlap.
        unsafe {
            let copy = pg_sys::palloc(self.0.len());
            copy.cast::<u8>().copy_from_nonoverlapping(self.0.as_ptr(), self.0.len());
            Datum::from(copy)
        }
    }
}

/// A document on its way back to Postgres.
pub struct Jsonb(pub Json);

impl IntoDatum for Jsonb {
    fn into_datum(self) -> Option<Datum> {
        let remembered = LAST_PRINTED.with_borrow(|(last, stored)| {
            (last.as_deref() == Some(self.0.as_str())).then(|| stored.to_datum())
        });
        if remembered.is_some() {
            return remembered;
        }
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
        // SAFETY: the datum is a jsonb value, which is the function's declared result type.
        unsafe { fcinfo.return_raw_datum(self.into_datum().expect("the parser returns a value")) }
    }
}

/// A `jsonb` result, as text or in stored form, whichever the caller has.
pub enum AnyJsonb {
    Printed(Jsonb),
    Stored(StoredJsonb),
}

// SAFETY: the SQL declarations give this result the type jsonb, which is what both forms hold.
unsafe impl BoxRet for AnyJsonb {
    unsafe fn box_into<'fcx>(self, fcinfo: &mut FcInfo<'fcx>) -> pgrx::datum::Datum<'fcx> {
        // SAFETY: both arms return a jsonb value, which is the function's declared result type.
        unsafe {
            match self {
                AnyJsonb::Printed(jsonb) => jsonb.box_into(fcinfo),
                AnyJsonb::Stored(jsonb) => fcinfo.return_raw_datum(jsonb.to_datum()),
            }
        }
    }
}
