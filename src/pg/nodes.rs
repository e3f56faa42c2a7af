//! Postgres's nodes, lists and values, for the callbacks of tables and scans.

use std::ffi::CStr;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, Datum, List, Node, NodeTag, Oid};
use pgrx::{FromDatum, IntoDatum};
use ring_core::document::codec;
use ring_core::query::filter::ValueContent;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::errors::keeping_fields;
pub use super::items;

/// A table of callbacks, as a static. Postgres only reads it.
pub struct Callbacks<T>(pub T);

// SAFETY: the pointers in one lead to functions and constant strings.
unsafe impl<T> Sync for Callbacks<T> {}

/// Copies a node to the current memory context.
pub fn new_node<T>(node: T) -> *mut T {
    // SAFETY: the memory has room for it, and Postgres aligns it for any node.
    unsafe {
        let place = pg_sys::palloc(size_of::<T>()).cast::<T>();
        place.write(node);
        place
    }
}

/// The opposite of `TupIsNull`.
///
/// # Safety
/// `slot` is null or live.
pub unsafe fn has_row(slot: *mut pg_sys::TupleTableSlot) -> bool {
    // SAFETY: the caller's promise.
    unsafe { slot.as_ref() }.is_some_and(|it| u32::from(it.tts_flags) & pg_sys::TTS_FLAG_EMPTY == 0)
}

pub fn list_of<T>(items: impl IntoIterator<Item = *mut T>) -> *mut List {
    // SAFETY: null is the empty list, and the pointers are only stored.
    items.into_iter().fold(null_mut(), |list, item| unsafe { pg_sys::lappend(list, item.cast()) })
}

/// # Safety
/// `value` is of that type.
pub unsafe fn printed(value: Option<Datum>, type_id: Oid) -> ValueContent {
    // SAFETY: the caller's promise, and a catalog look-up.
    unsafe {
        if pg_sys::get_element_type(type_id) == Oid::INVALID {
            ValueContent::One(value.map(|value| text_of(value, type_id)))
        } else {
            ValueContent::Array(value.map(|array| texts_of(array)))
        }
    }
}

/// None unless the node is a constant.
///
/// # Safety
/// `node` is live.
pub unsafe fn constant_value(node: *mut Node) -> Option<ValueContent> {
    // SAFETY: the node is cast only to the type that its tag names.
    unsafe {
        let constant =
            ((*node).type_ == NodeTag::T_Const).then(|| &*node.cast::<pg_sys::Const>())?;
        Some(printed((!constant.constisnull).then_some(constant.constvalue), constant.consttype))
    }
}

/// The value as its type prints it. A float is printed exactly, whatever the session's settings.
///
/// # Safety
/// `value` is of that type.
unsafe fn text_of(value: Datum, type_id: Oid) -> String {
    let mut printer = Oid::INVALID;
    // SAFETY: the caller's promise. An output function returns a valid string.
    unsafe {
        if type_id == pg_sys::FLOAT8OID {
            return format!("{:e}", f64::from_datum(value, false).unwrap_or_default());
        }
        pg_sys::getTypeOutputInfo(type_id, &raw mut printer, &mut false);
        CStr::from_ptr(pg_sys::OidOutputFunctionCall(printer, value)).to_string_lossy().into_owned()
    }
}

/// Each element as its type prints it, or none for a null.
///
/// # Safety
/// `array` is an array.
unsafe fn texts_of(array: Datum) -> Vec<Option<String>> {
    let (mut length, mut by_value, mut alignment) = (0, false, 0);
    let (mut values, mut nulls, mut count) = (null_mut(), null_mut(), 0);
    // SAFETY: the caller's promise. Postgres fills both arrays with `count` entries.
    unsafe {
        let array = pg_sys::pg_detoast_datum(array.cast_mut_ptr()).cast::<pg_sys::ArrayType>();
        let element = (*array).elemtype;
        pg_sys::get_typlenbyvalalign(
            element,
            &raw mut length,
            &raw mut by_value,
            &raw mut alignment,
        );
        pg_sys::deconstruct_array(
            array,
            element,
            length.into(),
            by_value,
            alignment,
            &raw mut values,
            &raw mut nulls,
            &raw mut count,
        );
        (0..count as usize)
            .map(|at| (!*nulls.add(at)).then(|| text_of(*values.add(at), element)))
            .collect()
    }
}

/// What `ExecEvalExpr` does.
///
/// # Safety
/// Both belong to one live plan node.
pub unsafe fn evaluate(
    expression: *mut pg_sys::ExprState,
    context: *mut pg_sys::ExprContext,
) -> Option<Datum> {
    let mut is_null = false;
    // SAFETY: the caller's promise.
    let value = unsafe {
        let run = (*expression).evalfunc.expect("an expression is ready to run");
        keeping_fields(|| {
            pg_sys::ffi::pg_guard_ffi_boundary(|| run(expression, context, &raw mut is_null))
        })
    };
    (!is_null).then_some(value)
}

/// What `ExecQual` does. No condition at all holds too.
///
/// # Safety
/// As for [`evaluate`], but the condition may be null.
pub unsafe fn holds(condition: *mut pg_sys::ExprState, context: *mut pg_sys::ExprContext) -> bool {
    // SAFETY: the caller's promise.
    condition.is_null() || unsafe { evaluate(condition, context) }.is_some_and(|it| it.value() != 0)
}

/// What `copyObject` does.
///
/// # Safety
/// The node is null or live.
pub unsafe fn copy_of<T>(node: *const T) -> *mut T {
    // SAFETY: the caller's promise.
    unsafe { pg_sys::copyObjectImpl(node.cast()).cast() }
}

/// A node that carries `value` in a plan, which Postgres copies.
pub fn pack(value: &impl Serialize) -> *mut pg_sys::Const {
    let bytes = (&codec::encode(value)[..]).into_datum().expect("bytes are never null");
    // SAFETY: the arguments describe a bytea.
    unsafe { pg_sys::makeConst(pg_sys::BYTEAOID, -1, Oid::INVALID, -1, bytes, false, false) }
}

/// # Safety
/// [`pack`] has made the node, or the one of which it is a copy.
pub unsafe fn unpack<T: DeserializeOwned>(node: *mut pg_sys::Const) -> T {
    // SAFETY: the caller's promise.
    let bytes = unsafe { Vec::<u8>::from_datum((*node).constvalue, false) };
    codec::decode(&bytes.unwrap_or_default()).expect("a plan is read by the code that wrote it")
}
