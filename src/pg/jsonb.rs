//! Documents between `jsonb` and text, by Postgres's own printer and parser.
//!
//! pgrx's type for `jsonb` goes through floating point, and must never carry a document.

use std::cell::RefCell;
use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::Arc;

use pgrx::callconv::{Arg, ArgAbi, BoxRet, FcInfo};
use pgrx::pg_sys::{self, Datum, Oid};
use pgrx::{IntoDatum, direct_function_call_as_datum};
use ring_core::document::json::Json;

use super::{c_string, in_scratch, jsonb_size};

/// Of a value's text, and of its stored form.
const MOST_REMEMBERED_BYTES: usize = 32 << 10;

thread_local! {
    /// The value that was printed last, and its stored form. A read's result and a write's own copy are
    /// mostly that one, and then need no parsing.
    static LAST_PRINTED: RefCell<(Option<Arc<str>>, StoredJsonb)> = RefCell::default();
}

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
        // SAFETY: it is a jsonb value that is not toasted, and it is printed only if it is an object.
        self.with_plain(|jsonb, stored| unsafe {
            if (*jsonb).root.header & pg_sys::JB_FOBJECT == 0 {
                let kind = pgrx::direct_function_call(pg_sys::jsonb_typeof, &[Some(jsonb.into())]);
                return Err(BadDocument::NotAnObject(kind.unwrap_or_default()));
            }
            jsonb_size::check(stored, 0).map(|()| print(jsonb.into()))
        })
    }

    /// The text of any value that may stand in a document, within `depth` arrays and objects.
    pub fn to_text(&self, depth: usize) -> Result<String, BadDocument> {
        self.with_plain(|jsonb, stored| {
            // SAFETY: it is a jsonb value that is not toasted.
            jsonb_size::check(stored, depth).map(|()| unsafe { text_of(jsonb.into()) }.to_string())
        })
    }

    /// Lends the value, not toasted, and its bytes. One that must be too large is not even fetched.
    fn with_plain<T>(
        &self,
        read: impl FnOnce(*mut pg_sys::Jsonb, &[u8]) -> Result<T, BadDocument>,
    ) -> Result<T, BadDocument> {
        // SAFETY: the datum is a jsonb value, which lasts for the call. Its plain form lasts as long
        // as the scratch context, which outlives the loan.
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

/// The plain value, and all its bytes. They last as long as the datum and the current context.
///
/// # Safety
/// As for [`text_of`].
unsafe fn detoasted<'c>(datum: Datum) -> (*mut pg_sys::Jsonb, &'c [u8]) {
    // SAFETY: the caller's promise. A plain value is as long as its length word says.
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

    fn to_datum(&self) -> Datum {
        // SAFETY: the new block has that length.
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
        // SAFETY: as for the impl.
        unsafe { fcinfo.return_raw_datum(self.into_datum().expect("the parser returns a value")) }
    }
}

/// A result in whichever form it was at hand.
pub enum AnyJsonb {
    Printed(Jsonb),
    Stored(StoredJsonb),
}

// SAFETY: the SQL declarations give this result the type jsonb, which is what both forms hold.
unsafe impl BoxRet for AnyJsonb {
    unsafe fn box_into<'fcx>(self, fcinfo: &mut FcInfo<'fcx>) -> pgrx::datum::Datum<'fcx> {
        // SAFETY: as for the impl.
        unsafe {
            match self {
                AnyJsonb::Printed(jsonb) => jsonb.box_into(fcinfo),
                AnyJsonb::Stored(jsonb) => fcinfo.return_raw_datum(jsonb.to_datum()),
            }
        }
    }
}
