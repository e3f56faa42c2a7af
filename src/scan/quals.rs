//! Finds the probes among a query's filters, in the spellings that people and ORMs use.

use pgrx::PgBox;
use pgrx::pg_sys::{self, Node, NodeTag, Oid, PlannerInfo, RelOptInfo};
use ring_core::document::identity::{Identity, KnownValues, Path, Route};
use ring_core::query::filter::ValueContent;

use super::probe::{Probe, Subject};
use crate::pg::nodes::{constant_value, items, list_of};
use crate::table::row;

/// Those whose equal values fold alike: see [`ring_core::document::identity`].
const EQUALITIES: [u32; 12] = [
    pg_sys::F_UUID_EQ,
    pg_sys::F_TEXTEQ,
    pg_sys::F_JSONB_EQ,
    pg_sys::F_INT2EQ,
    pg_sys::F_INT24EQ,
    pg_sys::F_INT28EQ,
    pg_sys::F_INT42EQ,
    pg_sys::F_INT4EQ,
    pg_sys::F_INT48EQ,
    pg_sys::F_INT82EQ,
    pg_sys::F_INT84EQ,
    pg_sys::F_INT8EQ,
];
const FOLDING_CASTS: [Oid; 4] =
    [pg_sys::INT2OID, pg_sys::INT4OID, pg_sys::INT8OID, pg_sys::UUIDOID];

/// Looks at one planned table's expressions. The planner's structures outlive it.
pub struct Finder<'a> {
    root: *mut PlannerInfo,
    rel: *mut RelOptInfo,
    pub identity: &'a Identity,
}

/// A probe, and the expression that gives its value.
pub type Sighting = (Probe, *mut Node);

impl<'a> Finder<'a> {
    /// # Safety
    /// Both are the planner's live structures, and `rel` is a collection.
    pub unsafe fn new(
        root: *mut PlannerInfo,
        rel: *mut RelOptInfo,
        identity: &'a Identity,
    ) -> Self {
        Finder { root, rel, identity }
    }

    /// # Safety
    /// `clauses` is a list of `RestrictInfo`.
    pub unsafe fn probes(&self, clauses: *mut pg_sys::List) -> Vec<Sighting> {
        // SAFETY: the caller's promise.
        unsafe {
            items::<pg_sys::RestrictInfo>(clauses)
                .into_iter()
                .flat_map(|info| self.implied_by((*info).clause.cast()))
                .collect()
        }
    }

    /// Through AND and OR, which is also what `(a, b) IN ((…), (…))` becomes.
    unsafe fn implied_by(&self, clause: *mut Node) -> Vec<Sighting> {
        // SAFETY: the node is live, and is cast only to the type that its tag names.
        unsafe {
            pg_sys::check_stack_depth();
            let Some(call) = ((*clause).type_ == NodeTag::T_BoolExpr)
                .then(|| &*clause.cast::<pg_sys::BoolExpr>())
            else {
                return Vec::from_iter(self.probe(clause));
            };
            let branches: Vec<Vec<Sighting>> =
                items(call.args).into_iter().map(|branch| self.implied_by(branch)).collect();
            match call.boolop {
                pg_sys::BoolExprType::AND_EXPR => branches.concat(),
                pg_sys::BoolExprType::OR_EXPR => branches[0]
                    .iter()
                    .filter_map(|first| in_every_branch(first, &branches))
                    .collect(),
                _ => Vec::new(),
            }
        }
    }

    /// # Safety
    /// `clause` is a live expression.
    pub unsafe fn probe(&self, clause: *mut Node) -> Option<Sighting> {
        // SAFETY: a node is cast only to the type that its tag names.
        unsafe {
            let (operator, collation, operands, is_list) = match (*clause).type_ {
                NodeTag::T_OpExpr => {
                    let call = &*clause.cast::<pg_sys::OpExpr>();
                    (call.opno, call.inputcollid, call.args, false)
                }
                NodeTag::T_ScalarArrayOpExpr
                    if (*clause.cast::<pg_sys::ScalarArrayOpExpr>()).useOr =>
                {
                    let call = &*clause.cast::<pg_sys::ScalarArrayOpExpr>();
                    (call.opno, call.inputcollid, call.args, true)
                }
                _ => return None,
            };
            let [left, right] = items::<Node>(operands)[..] else { return None };
            if collation != Oid::INVALID && !pg_sys::get_collation_isdeterministic(collation) {
                return None;
            }
            let function = pg_sys::get_opcode(operator).to_u32();
            let read_as = |ours: *mut Node, value: *mut Node, containment: u32| {
                let subject = match function {
                    _ if function == containment => Subject::Container(self.path_of(ours)?),
                    _ if EQUALITIES.contains(&function) => self.subject_of(ours)?,
                    _ => return None,
                };
                let probe =
                    Probe { subject, is_json: pg_sys::exprType(ours) == pg_sys::JSONBOID, is_list };
                let is_useful = probe.subject == Subject::Id
                    || self.identity.fields().iter().any(|path| probe.may_give(path));
                (is_useful && self.is_known_in_advance(value)).then_some((probe, value))
            };
            read_as(left, right, pg_sys::F_JSONB_CONTAINS)
                .or_else(|| (!is_list).then(|| read_as(right, left, pg_sys::F_JSONB_CONTAINED))?)
        }
    }

    /// The id or a field, perhaps cast.
    ///
    /// # Safety
    /// `node` is a live expression.
    pub unsafe fn subject_of(&self, node: *mut Node) -> Option<Subject> {
        // SAFETY: a node is cast only to the type that its tag names.
        unsafe {
            match (*node).type_ {
                NodeTag::T_RelabelType => {
                    self.subject_of((*node.cast::<pg_sys::RelabelType>()).arg.cast())
                }
                NodeTag::T_CoerceViaIO => {
                    let cast = &*node.cast::<pg_sys::CoerceViaIO>();
                    let inner: *mut Node = cast.arg.cast();
                    if self.is_column(inner, row::ID) {
                        return [pg_sys::TEXTOID, pg_sys::VARCHAROID]
                            .contains(&cast.resulttype)
                            .then_some(Subject::Id);
                    }
                    let folds = pg_sys::exprType(inner) == pg_sys::TEXTOID
                        && FOLDING_CASTS.contains(&cast.resulttype);
                    folds.then(|| self.path_of(inner))?.map(Subject::Field)
                }
                _ if self.is_column(node, row::ID) => Some(Subject::Id),
                _ => self.path_of(node).map(Subject::Field),
            }
        }
    }

    /// The path that a chain of `->`, `->>`, `#>`, `#>>` or subscripts takes from `doc`.
    unsafe fn path_of(&self, node: *mut Node) -> Option<Path> {
        // SAFETY: a node is cast only to the type that its tag names, and so is a constant's value.
        unsafe {
            let (function, operands) = match (*node).type_ {
                NodeTag::T_OpExpr => {
                    let call = &*node.cast::<pg_sys::OpExpr>();
                    (pg_sys::get_opcode(call.opno), call.args)
                }
                NodeTag::T_FuncExpr => (
                    (*node.cast::<pg_sys::FuncExpr>()).funcid,
                    (*node.cast::<pg_sys::FuncExpr>()).args,
                ),
                NodeTag::T_SubscriptingRef => {
                    let subscript = &*node.cast::<pg_sys::SubscriptingRef>();
                    let mut path = self
                        .path_of(subscript.refexpr.cast())
                        .filter(|_| subscript.refassgnexpr.is_null())?;
                    for name in items(subscript.refupperindexpr) {
                        path.0.extend(constant_names(name)?);
                    }
                    return Some(path);
                }
                _ => return self.is_column(node, row::DOC).then(|| Path(Vec::new())),
            };
            let steps = [
                pg_sys::F_JSONB_OBJECT_FIELD,
                pg_sys::F_JSONB_OBJECT_FIELD_TEXT,
                pg_sys::F_JSONB_EXTRACT_PATH,
                pg_sys::F_JSONB_EXTRACT_PATH_TEXT,
            ];
            let [outer, names] = items::<Node>(operands)[..] else { return None };
            let mut path = steps.contains(&function.to_u32()).then(|| self.path_of(outer))??;
            path.0.extend(constant_names(names)?);
            Some(path)
        }
    }

    /// # Safety
    /// `node` is live.
    pub unsafe fn is_column(&self, node: *mut Node, number: i16) -> bool {
        // SAFETY: the node is cast only to the type that its tag names.
        unsafe {
            let is_ours = |var: &pg_sys::Var| {
                var.varno as pg_sys::Index == (*self.rel).relid && var.varlevelsup == 0
            };
            (*node).type_ == NodeTag::T_Var
                && is_ours(&*node.cast())
                && (*node.cast::<pg_sys::Var>()).varattno == number
        }
    }

    /// # Safety
    /// `value` is a live expression.
    pub unsafe fn is_known_in_advance(&self, value: *mut Node) -> bool {
        // SAFETY: these only walk a live expression.
        unsafe {
            !pg_sys::bms_is_member((*self.rel).relid as i32, pg_sys::pull_varnos(self.root, value))
                && !pg_sys::contain_volatile_functions(value)
                && !pg_sys::contain_subplans(value)
        }
    }
}

/// One probe for the list of values that the branches of an OR give for a subject. Only values that
/// cannot throw will do, since the query might never get to some.
unsafe fn in_every_branch(
    (probe, value): &Sighting,
    branches: &[Vec<Sighting>],
) -> Option<Sighting> {
    // SAFETY: the expressions are live, and the new node is filled in as the parser would.
    unsafe {
        let type_id = pg_sys::exprType(*value);
        let is_alike = |(other, value): &&Sighting| {
            (&other.subject, other.is_json, other.is_list) == (&probe.subject, probe.is_json, false)
                && matches!((**value).type_, NodeTag::T_Const | NodeTag::T_Param)
                && pg_sys::exprType(*value) == type_id
        };
        let values: Vec<_> = branches
            .iter()
            .map(|branch| Some(branch.iter().find(is_alike)?.1))
            .collect::<Option<_>>()?;
        let mut array = PgBox::<pg_sys::ArrayExpr>::alloc_node(NodeTag::T_ArrayExpr);
        (array.array_typeid, array.element_typeid) = (pg_sys::get_array_type(type_id), type_id);
        (array.elements, array.location) = (list_of(values), -1);
        Some((
            Probe { is_list: true, ..probe.clone() },
            pg_sys::eval_const_expressions(std::ptr::null_mut(), array.into_pg().cast()),
        ))
    }
}

/// A text constant, or an array of them.
unsafe fn constant_names(node: *mut Node) -> Option<Vec<String>> {
    // SAFETY: the node is live.
    let (type_id, value) = unsafe { (pg_sys::exprType(node), constant_value(node)?) };
    match value {
        ValueContent::One(name) if type_id == pg_sys::TEXTOID => Some(vec![name?]),
        ValueContent::Array(names) => names?.into_iter().collect(),
        ValueContent::One(_) => None,
    }
}

/// What can be said of a scan before it starts.
pub struct Forecast {
    pub route: Route,
    /// If all values are constants.
    pub known: Option<KnownValues>,
}

/// # Safety
/// The expressions are live.
pub unsafe fn forecast(identity: &Identity, sightings: &[Sighting]) -> Forecast {
    let mut known = KnownValues::default();
    let mut later = Vec::new();
    for (probe, value) in sightings {
        // SAFETY: the caller's promise.
        match unsafe { constant_value(*value) } {
            Some(value) => probe.narrow(identity, value, &mut known),
            None => later.push(probe),
        }
    }
    let has_id = sightings.iter().any(|(probe, _)| probe.subject == Subject::Id);
    let route = identity.route(has_id, |path| {
        known.fields.contains_key(path) || later.iter().any(|probe| probe.may_give(path))
    });
    Forecast { route, known: later.is_empty().then_some(known) }
}
