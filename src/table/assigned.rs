//! Which fields an `UPDATE` assigns, whether or not that changes them.
//!
//! A field that is given the value which it had must be written, or an earlier write that this node
//! has yet to hear of would win. One that is only carried over must not be, or a concurrent write
//! to it would lose. The two rows cannot tell these apart, but the expression for `doc` can. So the
//! plan gets more columns, which give the names for each row. `ON CONFLICT` and `MERGE` work out their
//! new rows above the plan, so there the same expressions are evaluated beside those.

mod statement;

use std::collections::BTreeSet;
use std::ffi::{CStr, c_int};
use std::ptr::null_mut;

use pgrx::FromDatum;
use pgrx::pg_sys::{self, Datum, Expr, ExprContext, List, NodeTag, PlannerInfo, TargetEntry};
use ring_core::coordinator::documents::update::{Assignment, written_paths};
use ring_core::document::json::Json;

pub use self::statement::Assignments;
use super::row;
use crate::pg::jsonb::JsonbArgument;
use crate::pg::nodes::{evaluate, items, list_of, new_node};
use crate::storage::catalog;

/// What one of the added columns holds, unless it is null.
#[derive(Clone, Copy, PartialEq)]
enum Clue {
    /// Anything: the old document has no part in the new one.
    Whole,
    /// A name, an object and a path, whose fields are set.
    SetName,
    SetKeys,
    SetPath,
    /// A name, an array of them and a path, whose fields are removed.
    UnsetName,
    UnsetNames,
    UnsetPath,
    /// As `SetKeys`, of an object that is yet to be joined to the document by `||`.
    Overlay,
    /// Anything: `expires_at` is assigned.
    Expiry,
}

const COLUMNS: [(Clue, &CStr); 9] = [
    (Clue::Whole, c"ring_whole"),
    (Clue::SetName, c"ring_set_name"),
    (Clue::SetKeys, c"ring_set_keys"),
    (Clue::SetPath, c"ring_set_path"),
    (Clue::UnsetName, c"ring_unset_name"),
    (Clue::UnsetNames, c"ring_unset_names"),
    (Clue::UnsetPath, c"ring_unset_path"),
    (Clue::Overlay, c"ring_overlay"),
    (Clue::Expiry, c"ring_expiry"),
];

type Clues = Vec<(Clue, *mut Expr)>;

/// # Safety
/// `root` plans an `UPDATE` of `table`, and has yet to look at which columns it needs.
pub unsafe fn add_columns(root: *mut PlannerInfo, table: pg_sys::Index) {
    // SAFETY: the caller's promise. The list begins with an entry for each column that is assigned.
    unsafe {
        let (planner, mut clues) =
            (Planner { root, table, entries: (*root).processed_tlist }, Clues::new());
        for (at, entry) in items::<TargetEntry>((*root).processed_tlist).into_iter().enumerate() {
            if (*entry).resjunk {
                continue;
            }
            match (*(*(*root).update_colnos).elements.add(at)).int_value as i16 {
                row::DOC => {
                    clues.extend(planner.take_overlay(entry));
                    clues.extend(planner.clues((*entry).expr));
                }
                row::EXPIRES_AT => clues.extend(planner.expiry_clues((*entry).expr)),
                _ => {}
            }
        }
        for (clue, value) in clues {
            let (_, name) = COLUMNS.iter().find(|(its, _)| *its == clue).expect("each has a name");
            let number = (*(*root).processed_tlist).length as i16 + 1;
            let (value, name) =
                (pg_sys::copyObjectImpl(value.cast()), pg_sys::pstrdup(name.as_ptr()));
            let entry = pg_sys::makeTargetEntry(value.cast(), number, name, true);
            (*root).processed_tlist = pg_sys::lappend((*root).processed_tlist, entry.cast());
        }
    }
}

/// Its methods take live expressions of this statement, whose constants have been folded.
struct Planner {
    /// Null if the statement has been planned already.
    root: *mut PlannerInfo,
    /// The list that the expressions are from.
    entries: *mut List,
    table: pg_sys::Index,
}

impl Planner {
    /// None for a function that may do anything. The fields that it changes are written all the same.
    unsafe fn clues(&self, value: *mut Expr) -> Clues {
        // SAFETY: a node is cast only to the type that its tag names, and a call has its arguments.
        unsafe {
            if !self.reads_document(value) {
                return vec![(Clue::Whole, truth())];
            }
            if let Some((before, own)) = self.step(value) {
                let own = own.into_iter().filter(|&(_, value)| self.can_repeat(value));
                return self.clues(before).into_iter().chain(own).collect();
            }
            match (*value).type_ {
                NodeTag::T_CaseExpr => self.clues_of_case(value.cast(), Self::clues),
                NodeTag::T_CoalesceExpr => self.clues_of_case(as_case(value.cast()), Self::clues),
                _ if built_keys(value).is_some() => vec![(Clue::Whole, truth())],
                _ => Clues::new(),
            }
        }
    }

    /// Anything assigns `expires_at` but the column itself, as in `COALESCE($1, expires_at)`.
    unsafe fn expiry_clues(&self, value: *mut Expr) -> Clues {
        // SAFETY: as in `clues`.
        unsafe {
            let is_own =
                |it: &pg_sys::Var| (it.varno, it.varattno) == (self.table as _, row::EXPIRES_AT);
            match (*value).type_ {
                NodeTag::T_Var if is_own(&*value.cast()) => Clues::new(),
                NodeTag::T_CaseExpr if self.can_repeat(value) => {
                    self.clues_of_case(value.cast(), Self::expiry_clues)
                }
                NodeTag::T_CoalesceExpr if self.can_repeat(value) => {
                    self.clues_of_case(as_case(value.cast()), Self::expiry_clues)
                }
                _ => vec![(Clue::Expiry, truth())],
            }
        }
    }

    /// For an edit of a document: that document, and what the edit assigns.
    unsafe fn step(&self, value: *mut Expr) -> Option<(*mut Expr, Clues)> {
        // SAFETY: as in `clues`.
        unsafe {
            if (*value).type_ == NodeTag::T_SubscriptingRef {
                let place = &*value.cast::<pg_sys::SubscriptingRef>();
                let names = items::<Expr>(place.refupperindexpr).into_iter().map(|it| as_text(it));
                let is_assignment = !place.refassgnexpr.is_null();
                return is_assignment
                    .then(|| (place.refexpr, vec![(Clue::SetPath, text_array(names))]));
            }
            let (function, arguments) = call(value)?;
            let clue = match function {
                // The left side gives only defaults, which change the fields that they fill.
                pg_sys::F_JSONB_CONCAT if self.is_edited_document(arguments[1]) => {
                    return Some((arguments[1], Clues::new()));
                }
                pg_sys::F_JSONB_CONCAT => match built_keys(arguments[1]) {
                    Some(keys) => {
                        let names = keys.into_iter().map(|key| (Clue::SetName, as_text(key)));
                        return Some((arguments[0], names.collect()));
                    }
                    None => Some(Clue::SetKeys),
                },
                pg_sys::F_JSONB_SET | pg_sys::F_JSONB_SET_LAX => Some(Clue::SetPath),
                pg_sys::F_JSONB_DELETE_JSONB_TEXT => Some(Clue::UnsetName),
                pg_sys::F_JSONB_DELETE_JSONB__TEXT => Some(Clue::UnsetNames),
                pg_sys::F_JSONB_DELETE_PATH => Some(Clue::UnsetPath),
                pg_sys::F_JSONB_INSERT | pg_sys::F_JSONB_STRIP_NULLS => None,
                _ => return None,
            };
            Some((arguments[0], Vec::from_iter(clue.map(|clue| (clue, arguments[1])))))
        }
    }

    /// Each clue of a branch is null unless that branch is taken.
    unsafe fn clues_of_case(
        &self,
        case: *mut pg_sys::CaseExpr,
        clues_of: unsafe fn(&Self, *mut Expr) -> Clues,
    ) -> Clues {
        // SAFETY: as in `clues`. Only copies are changed.
        unsafe {
            let results = |case: *mut pg_sys::CaseExpr| {
                let branches = items::<pg_sys::CaseWhen>((*case).args).into_iter();
                branches.map(|it| &raw mut (*it).result).chain([&raw mut (*case).defresult])
            };
            let mut clues = Clues::new();
            for (taken, result) in results(case).enumerate() {
                for (clue, value) in clues_of(self, *result) {
                    let copy = pg_sys::copyObjectImpl(case.cast()).cast::<pg_sys::CaseExpr>();
                    let (type_id, collation) =
                        (pg_sys::exprType(value.cast()), pg_sys::exprCollation(value.cast()));
                    ((*copy).casetype, (*copy).casecollid) = (type_id, collation);
                    for (branch, result) in results(copy).enumerate() {
                        let null = pg_sys::makeNullConst(type_id, -1, collation);
                        *result = if branch == taken { value } else { null.cast() };
                    }
                    clues.extend(self.can_repeat(copy.cast()).then_some((clue, copy.cast())));
                }
            }
            clues
        }
    }

    /// The right side of a last `||` is moved to its own column if it must be worked out only once.
    unsafe fn take_overlay(&self, entry: *mut TargetEntry) -> Option<(Clue, *mut Expr)> {
        // SAFETY: as in `clues`. Both sides are jsonb, and the entry is this plan's own.
        unsafe {
            let (before, own) = self.step((*entry).expr)?;
            let [(Clue::SetKeys, overlay)] = own[..] else { return None };
            if self.can_repeat(overlay) && !pg_sys::contain_subplans(overlay.cast()) {
                return None;
            }
            (*entry).expr = before;
            Some((Clue::Overlay, overlay))
        }
    }

    unsafe fn is_edited_document(&self, value: *mut Expr) -> bool {
        // SAFETY: as in `clues`.
        unsafe {
            match self.step(value) {
                Some((before, _)) => self.is_edited_document(before),
                None => (*value).type_ == NodeTag::T_Var && self.reads_document(value),
            }
        }
    }

    unsafe fn reads_document(&self, value: *mut Expr) -> bool {
        // SAFETY: as in `clues`. The set has room for the system columns, and 0 is the whole row.
        unsafe {
            // `SET (doc, …) = (SELECT …)` leaves a parameter here, and the query in a junk entry.
            let is_of_row = (*value).type_ == NodeTag::T_Param
                && (*value.cast::<pg_sys::Param>()).paramkind != pg_sys::ParamKind::PARAM_EXTERN;
            let mut sources = vec![value];
            if is_of_row {
                let entries = items::<TargetEntry>(self.entries).into_iter();
                let queries = entries.filter(|&it| (*it).resjunk).map(|entry| (*entry).expr);
                sources.extend(queries.filter(|&it| (*it).type_ == NodeTag::T_SubPlan));
            }
            let mut columns = null_mut();
            pg_sys::pull_varattnos(list_of(sources).cast(), self.table, &raw mut columns);
            [0, row::DOC].into_iter().any(|column| {
                let member = c_int::from(column) - pg_sys::FirstLowInvalidHeapAttributeNumber;
                pg_sys::bms_is_member(member, columns)
            })
        }
    }

    /// Whether working it out a second time gives the same, and has no effect.
    unsafe fn can_repeat(&self, value: *mut Expr) -> bool {
        // SAFETY: as in `clues`. Each subquery that has been planned has left its state in the list.
        unsafe {
            let is_volatile = |&planned: &*mut PlannerInfo| {
                !planned.is_null() && pg_sys::contain_volatile_functions((*planned).parse.cast())
            };
            !(pg_sys::contain_volatile_functions(value.cast())
                || (pg_sys::contain_subplans(value.cast())
                    && self
                        .root
                        .as_ref()
                        .is_none_or(|root| items((*root.glob).subroots).iter().any(is_volatile))))
        }
    }
}

/// The function and the arguments of a call or an operator.
unsafe fn call(value: *mut Expr) -> Option<(u32, Vec<*mut Expr>)> {
    // SAFETY: the node is live, and is cast only to the type that its tag names.
    unsafe {
        match (*value).type_ {
            NodeTag::T_FuncExpr => {
                let call = &*value.cast::<pg_sys::FuncExpr>();
                Some((call.funcid.to_u32(), items(call.args)))
            }
            NodeTag::T_OpExpr => {
                let call = &*value.cast::<pg_sys::OpExpr>();
                Some((pg_sys::get_opcode(call.opno).to_u32(), items(call.args)))
            }
            _ => None,
        }
    }
}

/// Of a `jsonb_build_object` whose arguments are written out.
unsafe fn built_keys(value: *mut Expr) -> Option<Vec<*mut Expr>> {
    // SAFETY: the node is live.
    let (function, arguments) = unsafe { call(value) }?;
    (function == pg_sys::F_JSONB_BUILD_OBJECT_ANY && arguments.len() > 1)
        .then(|| arguments.into_iter().step_by(2).collect())
}

unsafe fn as_case(coalesce: *mut pg_sys::CoalesceExpr) -> *mut pg_sys::CaseExpr {
    // SAFETY: the node is live and has an argument. Each new one gets its own tag.
    unsafe {
        let mut values = items::<Expr>((*coalesce).args);
        let defresult = values.pop().expect("COALESCE has an argument");
        let branch = |result| {
            let test = new_node(pg_sys::NullTest {
                xpr: Expr { type_: NodeTag::T_NullTest },
                arg: result,
                nulltesttype: pg_sys::NullTestType::IS_NOT_NULL,
                ..Default::default()
            });
            let xpr = Expr { type_: NodeTag::T_CaseWhen };
            new_node(pg_sys::CaseWhen { xpr, expr: test.cast(), result, location: -1 })
        };
        let (xpr, args) =
            (Expr { type_: NodeTag::T_CaseExpr }, list_of(values.into_iter().map(branch)));
        new_node(pg_sys::CaseExpr { xpr, args, defresult, ..Default::default() })
    }
}

/// A subscript may be an integer, and a key of any type.
unsafe fn as_text(value: *mut Expr) -> *mut Expr {
    // SAFETY: the node is live.
    if unsafe { pg_sys::exprType(value.cast()) } == pg_sys::TEXTOID {
        return value;
    }
    let printed = new_node(pg_sys::CoerceViaIO {
        xpr: Expr { type_: NodeTag::T_CoerceViaIO },
        arg: value,
        resulttype: pg_sys::TEXTOID,
        resultcollid: pg_sys::DEFAULT_COLLATION_OID,
        coerceformat: pg_sys::CoercionForm::COERCE_EXPLICIT_CAST,
        location: -1,
    });
    printed.cast()
}

fn text_array(elements: impl Iterator<Item = *mut Expr>) -> *mut Expr {
    let array = new_node(pg_sys::ArrayExpr {
        xpr: Expr { type_: NodeTag::T_ArrayExpr },
        array_typeid: pg_sys::TEXTARRAYOID,
        array_collid: pg_sys::DEFAULT_COLLATION_OID,
        element_typeid: pg_sys::TEXTOID,
        elements: list_of(elements),
        location: -1,
        ..Default::default()
    });
    array.cast()
}

fn truth() -> *mut Expr {
    // SAFETY: only allocates.
    unsafe { pg_sys::makeBoolConst(true, false) }.cast()
}

#[derive(Clone, Copy)]
enum Place {
    /// Of the plan's row.
    Column(i16),
    Expression(*mut pg_sys::ExprState),
}

impl Place {
    unsafe fn value(self, planned: *mut ExprContext) -> Option<Datum> {
        // SAFETY: callers pass the context of the node that this place is of. An `UPDATE` has the plan's
        // row there, also after it has checked a row again.
        unsafe {
            match self {
                Place::Column(at) => row::column((*planned).ecxt_outertuple, at),
                Place::Expression(state) => evaluate(state, planned),
            }
        }
    }
}

/// Where to find the clues for one `SET` list.
pub struct Assigned(Vec<(Clue, Place)>);

impl Assigned {
    /// # Safety
    /// `columns` is a live plan's target list.
    unsafe fn find(columns: *mut List) -> Assigned {
        // SAFETY: the caller's promise.
        let clue = |entry: *mut TargetEntry| unsafe {
            let TargetEntry { resjunk, resname, resno, .. } = *entry;
            let name = (resjunk && !resname.is_null()).then(|| CStr::from_ptr(resname))?;
            COLUMNS
                .iter()
                .find(|(_, its)| *its == name)
                .map(|&(clue, _)| (clue, Place::Column(resno)))
        };
        // SAFETY: the caller's promise.
        Assigned(unsafe { items(columns) }.into_iter().filter_map(clue).collect())
    }

    /// # Safety
    /// `planned` is the context in which the new row was just made.
    pub unsafe fn has_expiry(&self, planned: *mut ExprContext) -> bool {
        // SAFETY: the caller's promise.
        let is_set = |at: Place| unsafe { at.value(planned) }.is_some();
        self.0.iter().any(|&(clue, at)| clue == Clue::Expiry && is_set(at))
    }

    pub fn has_overlay(&self) -> bool {
        self.0.iter().any(|&(clue, _)| clue == Clue::Overlay)
    }

    /// `doc` with the overlay, in the current memory context.
    ///
    /// # Safety
    /// `planned` is the context in which the new row was just made, and `doc` is a `jsonb`.
    pub unsafe fn overlaid(&self, planned: *mut ExprContext, doc: Datum) -> Option<Datum> {
        let &(_, at) = self.0.iter().find(|&&(clue, _)| clue == Clue::Overlay)?;
        // SAFETY: the caller's promise, and the column is a jsonb too.
        unsafe {
            let sides = [Some(doc), Some(at.value(planned)?)];
            pgrx::direct_function_call_as_datum(pg_sys::jsonb_concat, &sides)
        }
    }

    /// The paths to write. It may allocate in the current memory context.
    ///
    /// # Safety
    /// `planned` is the context in which the new row was just made.
    pub unsafe fn names(
        &self,
        planned: *mut ExprContext,
        old: &Json,
        new: &Json,
    ) -> BTreeSet<String> {
        let mut assigned = Vec::new();
        for &(clue, at) in &self.0 {
            // SAFETY: the caller's promise, and each column has the type that its clue says.
            let paths: Vec<Vec<String>> = unsafe {
                let Some(value) = at.value(planned) else { continue };
                let texts = || Vec::<Option<String>>::from_datum(value, false).unwrap_or_default();
                let top_level = |name| vec![name];
                match clue {
                    Clue::Whole => new.field_names().map(top_level).collect(),
                    Clue::SetKeys | Clue::Overlay => {
                        let object = JsonbArgument::from_datum(value).to_document();
                        object.iter().flat_map(Json::field_names).map(top_level).collect()
                    }
                    Clue::SetName | Clue::UnsetName => {
                        Vec::from_iter(String::from_datum(value, false).map(top_level))
                    }
                    Clue::UnsetNames => texts().into_iter().flatten().map(top_level).collect(),
                    Clue::SetPath | Clue::UnsetPath => {
                        Vec::from_iter(texts().into_iter().collect::<Option<_>>())
                    }
                    Clue::Expiry => continue,
                }
            };
            let unsets = matches!(clue, Clue::UnsetName | Clue::UnsetNames | Clue::UnsetPath);
            assigned.extend(paths.into_iter().map(|names| Assignment { names, unsets }));
        }
        written_paths(old, new, &assigned, catalog::current().cluster.level)
    }
}
