//! Turns a query's conditions into the steps of a filter. Whether a filter may then be sent is
//! decided in [`ring_core::query::filter`], once its values are known.

use pgrx::pg_sys::{
    self, BoolExprType, BoolTestType, CoercionForm, Node, NodeTag, NullTestType, Oid,
};
use ring_core::cluster::feature_level::FeatureLevel;
use ring_core::query::filter::{
    FUNCTIONS, Filter, OPERATORS, SEARCH_TYPES, Step, Value, ValueContent,
};
use serde::{Deserialize, Serialize};

use super::quals::Finder;
use crate::pg::nodes::items;
use crate::pg::types;
use crate::storage::catalog;
use crate::storage::expression::collation_for;
use crate::table::row;

/// Deeper conditions stay with the coordinator, so that this recursion is bounded.
const DEEPEST: usize = 32;

/// A condition whose values are yet to be filled in, in order, from the plan's expressions.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Template {
    pub steps: Vec<Step>,
    pub orders_text: bool,
}

impl Template {
    /// Takes all of its values, and gives none if one of them is missing.
    pub fn fill_in(
        &self,
        values: &mut impl Iterator<Item = Option<ValueContent>>,
    ) -> Option<Filter> {
        let (mut steps, mut is_complete) = (self.steps.clone(), true);
        for step in &mut steps {
            if let Step::Value(value) = step {
                match values.next().expect("the plan has an expression for each value") {
                    Some(content) => value.content = content,
                    None => is_complete = false,
                }
            }
        }
        if !is_complete {
            return None;
        }
        let mut filter = Filter { steps, collation: None };
        filter.collation =
            (self.orders_text || filter.ignores_case()).then(|| collation_for(&filter));
        Some(filter)
    }
}

/// # Safety
/// `expression` is live.
pub unsafe fn has_default_collation(expression: *mut Node) -> bool {
    // SAFETY: the caller's promise.
    [Oid::INVALID, pg_sys::DEFAULT_COLLATION_OID]
        .contains(&unsafe { pg_sys::exprCollation(expression) })
}

pub struct Translation<'a> {
    finder: &'a Finder<'a>,
    pub template: Template,
    pub values: Vec<*mut Node>,
    /// Replicas get an operator for a function, which an index on that function does not match.
    pub is_respelt: bool,
}

impl<'a> Translation<'a> {
    /// # Safety
    /// `clause` is a live expression.
    pub unsafe fn of(finder: &'a Finder<'a>, clause: *mut Node) -> Option<Self> {
        let mut translation = Translation {
            finder,
            template: Template::default(),
            values: Vec::new(),
            is_respelt: false,
        };
        // SAFETY: the caller's promise.
        unsafe { translation.add(clause, 0, false) }?;
        let filter = Filter { steps: translation.template.steps.clone(), collation: None };
        let level = filter.level();
        let is_readable =
            level == FeatureLevel::OLDEST || level <= catalog::current().cluster.level;
        filter.to_sql(|_| String::new()).filter(|_| is_readable).map(|_| translation)
    }

    /// A value that throws counts against every row that gets to its condition. So one that Postgres
    /// might skip even then, because it is `behind_a_guard`, must be unable to throw.
    unsafe fn add(&mut self, node: *mut Node, depth: usize, behind_a_guard: bool) -> Option<()> {
        // SAFETY: a node is cast only to the type that its tag names.
        unsafe {
            for (column, step) in [(row::DOC, Step::Doc), (row::ID, Step::Id)] {
                if self.finder.is_column(node, column) {
                    self.template.steps.push(step);
                    return Some(());
                }
            }
            let is_plain =
                matches!((*node).type_, NodeTag::T_Const | NodeTag::T_Param | NodeTag::T_Var);
            if (is_plain || !behind_a_guard) && self.finder.is_known_in_advance(node) {
                return self.add_value(node);
            }
            let (operands, step) = self.operation(node).filter(|_| depth < DEEPEST)?;
            let is_connective = matches!(step, Step::And | Step::Or);
            for (position, operand) in operands.into_iter().enumerate() {
                self.add(operand, depth + 1, behind_a_guard || is_connective)?;
                if is_connective && position > 0 {
                    self.template.steps.push(step.clone());
                }
            }
            self.template.steps.extend((!is_connective).then_some(step));
        }
        Some(())
    }

    unsafe fn add_value(&mut self, node: *mut Node) -> Option<()> {
        // SAFETY: the node is a live expression.
        let type_id = unsafe { pg_sys::exprType(node) };
        let known = types::all().find(|known| [known.id, known.array_id].contains(&type_id))?;
        // SAFETY: the node is cast only to the type that its tag names, and its value is of its type.
        let travels = unsafe {
            let constant =
                pgrx::is_a(node, NodeTag::T_Const).then(|| &*node.cast::<pg_sys::Const>());
            match known.id == pg_sys::REGCONFIGOID {
                // Only one that is built in means the same on every node.
                true => constant
                    .is_some_and(|it| it.constvalue.value() < pg_sys::FirstNormalObjectId as usize),
                false => constant
                    .is_none_or(|it| it.constisnull || types::reads_back(it.constvalue, type_id)),
            }
        };
        if !travels {
            return None;
        }
        let content =
            if type_id == known.id { ValueContent::One(None) } else { ValueContent::Array(None) };
        self.template.steps.push(Step::Value(Value { type_name: known.name.into(), content }));
        self.values.push(node);
        Some(())
    }

    /// A node's operands, and the step that combines them.
    unsafe fn operation(&mut self, node: *mut Node) -> Option<(Vec<*mut Node>, Step)> {
        let cast = |to: Oid| {
            let name = types::all().find(|known| known.id == to)?.name;
            (!SEARCH_TYPES.contains(&name)).then(|| Step::Cast(name.into()))
        };
        // SAFETY: a node is cast only to the type that its tag names.
        unsafe {
            Some(match (*node).type_ {
                NodeTag::T_OpExpr => {
                    let call = &*node.cast::<pg_sys::OpExpr>();
                    (
                        items(call.args),
                        Step::Apply(self.operator(call.opno, call.inputcollid, call.args)?),
                    )
                }
                NodeTag::T_ScalarArrayOpExpr => {
                    let call = &*node.cast::<pg_sys::ScalarArrayOpExpr>();
                    let step = if call.useOr { Step::ApplyAny } else { Step::ApplyAll };
                    (items(call.args), step(self.operator(call.opno, call.inputcollid, call.args)?))
                }
                NodeTag::T_SubscriptingRef => {
                    let subscript = &*node.cast::<pg_sys::SubscriptingRef>();
                    let indexes = items(subscript.refupperindexpr);
                    let is_lookup = subscript.refcontainertype == pg_sys::JSONBOID
                        && subscript.refassgnexpr.is_null();
                    let step = is_lookup.then_some(Step::Subscript(indexes.len()))?;
                    ([vec![subscript.refexpr.cast()], indexes].concat(), step)
                }
                NodeTag::T_CoerceViaIO => {
                    let call = &*node.cast::<pg_sys::CoerceViaIO>();
                    // How a float prints is a setting of the session, and an array prints its
                    // dimensions, which do not travel.
                    let from = pg_sys::exprType(call.arg.cast());
                    let prints_alike =
                        from != pg_sys::FLOAT8OID && pg_sys::get_element_type(from) == Oid::INVALID;
                    (vec![call.arg.cast()], cast(call.resulttype).filter(|_| prints_alike)?)
                }
                NodeTag::T_RelabelType => {
                    let call = &*node.cast::<pg_sys::RelabelType>();
                    (vec![call.arg.cast()], cast(call.resulttype)?)
                }
                NodeTag::T_FuncExpr => {
                    let call = &*node.cast::<pg_sys::FuncExpr>();
                    let operands = items(call.args);
                    let operator = match call.funcid.to_u32() {
                        pg_sys::F_JSONB_EXTRACT_PATH => Some("#>"),
                        pg_sys::F_JSONB_EXTRACT_PATH_TEXT => Some("#>>"),
                        _ => None,
                    };
                    if let Some(operator) = operator {
                        self.is_respelt = true;
                        return Some((operands, Step::Apply(operator.into())));
                    }
                    if let Some(name) = known_function(call, operands.len()) {
                        return Some((operands, Step::Call(name.into())));
                    }
                    let casts =
                        [CoercionForm::COERCE_EXPLICIT_CAST, CoercionForm::COERCE_IMPLICIT_CAST];
                    let is_cast = casts.contains(&call.funcformat)
                        && operands.len() == 1
                        && is_built_in_and_pure(call.funcid);
                    (operands, cast(call.funcresulttype).filter(|_| is_cast)?)
                }
                NodeTag::T_BoolExpr => {
                    let call = &*node.cast::<pg_sys::BoolExpr>();
                    let step = match call.boolop {
                        BoolExprType::AND_EXPR => Step::And,
                        BoolExprType::OR_EXPR => Step::Or,
                        _ => Step::Not,
                    };
                    (items(call.args), step)
                }
                NodeTag::T_NullTest => {
                    let test = &*node.cast::<pg_sys::NullTest>();
                    let is_null = test.nulltesttype == NullTestType::IS_NULL;
                    (vec![test.arg.cast()], if is_null { Step::IsNull } else { Step::IsNotNull })
                }
                NodeTag::T_BooleanTest => {
                    let test = &*node.cast::<pg_sys::BooleanTest>();
                    let step = match test.booltesttype {
                        BoolTestType::IS_TRUE => Step::Is(true),
                        BoolTestType::IS_FALSE => Step::Is(false),
                        BoolTestType::IS_NOT_TRUE => Step::IsNot(true),
                        BoolTestType::IS_NOT_FALSE => Step::IsNot(false),
                        BoolTestType::IS_UNKNOWN => Step::IsNull,
                        _ => Step::IsNotNull,
                    };
                    (vec![test.arg.cast()], step)
                }
                _ => return None,
            })
        }
    }

    unsafe fn operator(
        &mut self,
        id: Oid,
        collation: Oid,
        operands: *mut pg_sys::List,
    ) -> Option<String> {
        // SAFETY: catalog look-ups for an operator that the query uses, on its live operands.
        unsafe {
            let [left, _] = items::<Node>(operands)[..] else { return None };
            let name = std::ffi::CStr::from_ptr(pg_sys::get_opname(id)).to_str().ok()?;
            // An array travels without its dimensions, which only operators between arrays would notice.
            let is_known = OPERATORS.contains(&name)
                && pg_sys::get_element_type(pg_sys::exprType(left)) == Oid::INVALID
                && id.to_u32() < pg_sys::FirstNormalObjectId
                && is_built_in_and_pure(pg_sys::get_opcode(id));
            // jsonb orders its strings by the database's collation too.
            let is_textual =
                collation != Oid::INVALID || pg_sys::exprType(left) == pg_sys::JSONBOID;
            self.template.orders_text |= is_textual && ["<", "<=", ">", ">="].contains(&name);
            (is_known && [Oid::INVALID, pg_sys::DEFAULT_COLLATION_OID].contains(&collation))
                .then(|| name.into())
        }
    }
}

fn known_function(call: &pg_sys::FuncExpr, arguments: usize) -> Option<&'static str> {
    // SAFETY: a catalog look-up, for a function that the query calls.
    let name =
        unsafe { std::ffi::CStr::from_ptr(pg_sys::get_func_name(call.funcid)) }.to_str().ok()?;
    let (known, _) = FUNCTIONS.into_iter().find(|&it| it == (name, arguments))?;
    let is_usual = [Oid::INVALID, pg_sys::DEFAULT_COLLATION_OID].contains(&call.inputcollid);
    (is_usual && is_built_in_and_pure(call.funcid)).then_some(known)
}

fn is_built_in_and_pure(function: Oid) -> bool {
    // SAFETY: a catalog look-up, which raises an error for an unknown id.
    function.to_u32() < pg_sys::FirstNormalObjectId
        && unsafe { pg_sys::func_volatile(function) } as u8 == pg_sys::PROVOLATILE_IMMUTABLE
}
