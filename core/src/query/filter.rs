//! Filters that replicas apply for a scan: known operators and typed values, never SQL text. The
//! extension's planner builds them, and its storage layer turns them back into SQL.
//!
//! A replica sees only its own copy, and two patches can make a match that no single replica
//! holds. So only a filter on one top-level field, or an OR of such filters, is sent, and replicas
//! also test the content that a delete or a missing base hides. Operations and nested writes can
//! add up to a value that is on no replica, so replicas also return each copy in which what the
//! filter reads is unsettled. [`paths`] says which those are, and why no match is then missed.
//!
//! Filters only narrow a scan. A replica may return more rows, and the coordinator tests the whole
//! query again.

pub mod paths;

use serde::{Deserialize, Serialize};

use crate::cluster::feature_level::FeatureLevel;
use crate::document::json::Json;

pub const OPERATORS: [&str; 21] = [
    "=", "<>", "<", "<=", ">", ">=", "~~", "!~~", "->", "->>", "#>", "#>>", "@>", "<@", "?", "?|",
    "?&", "@?", "@@", "~~*", "!~~*",
];
pub const TYPES: [&str; 13] = [
    "text",
    "varchar",
    "jsonb",
    "jsonpath",
    "bool",
    "int2",
    "int4",
    "int8",
    "numeric",
    "float8",
    "uuid",
    "regconfig",
    "tsquery",
];
/// Those of [`TYPES`] that only full-text search has values of. Nothing is cast to them.
pub const SEARCH_TYPES: [&str; 2] = ["regconfig", "tsquery"];
/// Each with its number of arguments.
pub const FUNCTIONS: [(&str, usize); 3] = [("lower", 1), ("upper", 1), ("to_tsvector", 2)];
/// Keeps the SQL made from a filter well within what Postgres parses.
const MOST_STEPS: usize = 1000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Value {
    /// One of [`TYPES`]. For an array, its elements' type.
    pub type_name: String,
    pub content: ValueContent,
}

/// A value's text, as its type prints it. None is SQL's NULL.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ValueContent {
    One(Option<String>),
    Array(Option<Vec<Option<String>>>),
}

/// One step of an expression. Steps are listed in postfix order rather than nested, so that no peer
/// can make this node recurse.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Step {
    Doc,
    Value(Value),
    /// Applies one of [`OPERATORS`].
    Apply(String),
    /// Applies one of [`OPERATORS`], with `ANY` of an array on its right.
    ApplyAny(String),
    /// Applies this many subscripts.
    Subscript(usize),
    /// Casts to one of [`TYPES`].
    Cast(String),
    And,
    Or,
    Not,
    IsNull,
    IsNotNull,
    /// Applies one of [`OPERATORS`], with `ALL` of an array on its right.
    ApplyAll(String),
    Is(bool),
    IsNot(bool),
    Id,
    /// Calls one of [`FUNCTIONS`].
    Call(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Filter {
    pub steps: Vec<Step>,
    /// The sender's collation, if the filter orders text or ignores case. A replica with another
    /// collation must not apply the filter, since it could drop rows that match.
    pub collation: Option<String>,
}

/// What part of a document an expression depends on.
#[derive(Clone, PartialEq)]
enum Reach {
    Nothing,
    Field(String),
    /// An OR of conditions on one field each.
    AnyField,
    Whole,
}

impl Step {
    fn leads_inside(&self) -> bool {
        matches!(self, Step::Subscript(_))
            || matches!(self, Step::Apply(name) if ["->", "->>", "#>", "#>>"].contains(&name.as_str()))
    }

    fn operands(&self) -> usize {
        match self {
            Step::Doc | Step::Id | Step::Value(_) => 0,
            Step::Call(name) => {
                FUNCTIONS.iter().find(|it| it.0 == name).map_or(usize::MAX, |it| it.1)
            }
            Step::Cast(_) | Step::Not | Step::IsNull | Step::IsNotNull => 1,
            Step::Is(_) | Step::IsNot(_) => 1,
            Step::Apply(_) | Step::ApplyAny(_) | Step::ApplyAll(_) | Step::And | Step::Or => 2,
            Step::Subscript(count) => count.saturating_add(1),
        }
    }
}

impl Filter {
    /// The filters that may be sent for a query that needs all of `conditions`, equalities first.
    pub fn candidates(conditions: Vec<Filter>) -> Vec<Filter> {
        let mut groups: Vec<(Reach, Filter)> = Vec::new();
        for condition in conditions.into_iter().flat_map(Filter::split_by_field) {
            let Some(reach @ (Reach::Field(_) | Reach::AnyField)) = condition.reach() else {
                continue;
            };
            match groups.iter_mut().find(|(other, _)| *other == reach && reach != Reach::AnyField) {
                Some((_, group)) => group.and(condition),
                None => groups.push((reach, condition)),
            }
        }
        let is_equality = |step: &Step| matches!(step, Step::Apply(op) | Step::ApplyAny(op) if op == "=" || op == "@>");
        let mut filters: Vec<Filter> = groups
            .into_iter()
            .map(|(_, filter)| filter)
            .filter(|f| f.steps.len() <= MOST_STEPS)
            .collect();
        filters.sort_by_key(|filter| !filter.steps.iter().any(is_equality));
        filters
    }

    /// The top-level field that the filter depends on, if there is only one.
    pub fn field(&self) -> Option<String> {
        if let Reach::Field(name) = self.reach()? { Some(name) } else { None }
    }

    /// Whether the result may depend on the locale's rules for letters and case, as it does for
    /// `ILIKE`, for a jsonpath's regular expressions, and for all of [`FUNCTIONS`].
    pub fn ignores_case(&self) -> bool {
        let has_regex = |path: &String| path.contains("like_regex");
        self.steps.iter().any(|step| match step {
            Step::Apply(op) | Step::ApplyAny(op) | Step::ApplyAll(op) => op.ends_with("~~*"),
            Step::Value(Value { type_name, content }) if type_name == "jsonpath" => match content {
                ValueContent::One(path) => path.iter().any(has_regex),
                ValueContent::Array(paths) => paths.iter().flatten().flatten().any(has_regex),
            },
            Step::Cast(type_name) => type_name == "jsonpath",
            Step::Call(_) => true,
            _ => false,
        })
    }

    /// Whether the result depends on stemmers, which change between major versions of Postgres.
    pub fn stems_words(&self) -> bool {
        self.steps.iter().any(|step| matches!(step, Step::Call(name) if name == "to_tsvector"))
    }

    /// The lowest feature level whose release can read the filter.
    pub fn level(&self) -> FeatureLevel {
        let is_new = |step: &Step| match step {
            Step::Value(value) => SEARCH_TYPES.contains(&value.type_name.as_str()),
            _ => matches!(step, Step::Id | Step::Call(_)),
        };
        if self.steps.iter().any(is_new) { FeatureLevel::V2 } else { FeatureLevel::V1 }
    }

    /// For each value in turn, whether it says what to take from the document, and not what to compare
    /// that with. An index matches only if those are constants.
    pub fn are_names(&self) -> impl Iterator<Item = bool> {
        self.steps.iter().enumerate().filter_map(|(at, step)| {
            let Step::Value(value) = step else { return None };
            let user = self.steps[at..].iter().find(|step| !matches!(step, Step::Value(_)));
            Some(value.type_name == "regconfig" || user.is_some_and(Step::leads_inside))
        })
    }

    /// Whether the filter compares a part of the document with one value, its last, by `=` or `@>`.
    /// An index that serves such a filter serves it for any value.
    pub fn is_look_up(&self) -> bool {
        let picks_a_part = |step: &Step| {
            step.leads_inside()
                || matches!(step, Step::Doc | Step::Value(_) | Step::Cast(_) | Step::Call(_))
        };
        matches!(&self.steps[..], [part @ .., Step::Value(_), Step::Apply(name)]
            if (name == "=" || name == "@>") && part.iter().all(picks_a_part))
    }

    pub fn is_of_one_field(&self) -> bool {
        self.field().is_some()
    }

    pub fn shares_field_with(&self, other: &Filter) -> bool {
        self.is_of_one_field() && self.reach() == other.reach()
    }

    /// This filter, and those of `conditions` that may be sent with it.
    #[must_use]
    pub fn with_same_field(mut self, conditions: &[Filter]) -> Filter {
        let same = Filter::candidates(conditions.to_vec())
            .into_iter()
            .find(|group| group.shares_field_with(&self));
        // The conditions come first, since they may guard this filter against an error.
        if let Some(mut group) =
            same.filter(|group| group.steps.len() + self.steps.len() < MOST_STEPS)
        {
            group.and(self);
            self = group;
        }
        self
    }

    fn and(&mut self, other: Filter) {
        self.steps.extend(other.steps.into_iter().chain([Step::And]));
        // A collation name that also covers case is the plain name with a suffix, so `max` keeps
        // the stricter.
        self.collation = self.collation.take().max(other.collation);
    }

    /// The filter as an SQL expression on `id` and `doc`, with `placeholder` giving the text for each value
    /// in turn. None if the steps form no expression, or name anything outside [`OPERATORS`],
    /// [`FUNCTIONS`] and [`TYPES`].
    pub fn to_sql(&self, mut placeholder: impl FnMut(&Value) -> String) -> Option<String> {
        let operator = |name: &String| OPERATORS.into_iter().find(|known| known == name);
        let type_name = |name: &String| TYPES.into_iter().find(|known| known == name);
        self.evaluate(|step, operands: Vec<String>| {
            Some(match (step, operands.as_slice()) {
                (Step::Doc, []) => "doc".into(),
                (Step::Id, []) => "id".into(),
                // With any other name, the step would have lacked operands.
                (Step::Call(name), arguments) => format!("{name}({})", arguments.join(", ")),
                (Step::Value(value), []) => {
                    type_name(&value.type_name).map(|_| placeholder(value))?
                }
                (Step::Apply(name), [left, right]) => {
                    format!("({left} {} {right})", operator(name)?)
                }
                (Step::ApplyAny(name), [left, right]) => {
                    format!("({left} {} ANY ({right}))", operator(name)?)
                }
                (Step::ApplyAll(name), [left, right]) => {
                    format!("({left} {} ALL ({right}))", operator(name)?)
                }
                (Step::Subscript(_), [of, indexes @ ..]) => {
                    format!("(({of})[{}])", indexes.join("]["))
                }
                (Step::Cast(name), [of]) => format!("CAST({of} AS {})", type_name(name)?),
                (Step::And, [left, right]) => format!("({left} AND {right})"),
                (Step::Or, [left, right]) => format!("({left} OR {right})"),
                (Step::Not, [of]) => format!("(NOT {of})"),
                (Step::IsNull, [of]) => format!("({of} IS NULL)"),
                (Step::IsNotNull, [of]) => format!("({of} IS NOT NULL)"),
                (Step::Is(truth), [of]) => format!("({of} IS {truth})"),
                (Step::IsNot(truth), [of]) => format!("({of} IS NOT {truth})"),
                _ => return None,
            })
        })
    }

    fn evaluate<'f, T>(
        &'f self,
        mut apply: impl FnMut(&'f Step, Vec<T>) -> Option<T>,
    ) -> Option<T> {
        let mut stack = Vec::new();
        for step in self.steps.iter().take(MOST_STEPS) {
            let operands = stack.split_off(stack.len().checked_sub(step.operands())?);
            stack.push(apply(step, operands)?);
        }
        stack.pop().filter(|_| stack.is_empty() && self.steps.len() <= MOST_STEPS)
    }

    /// Splits a containment such as `doc @> '{"a": 1, "b": 2}'` into one condition for each field.
    fn split_by_field(self) -> Vec<Filter> {
        let [Step::Doc, Step::Value(value), contains @ Step::Apply(name)] = self.steps.as_slice()
        else {
            return vec![self];
        };
        let Some(object) = as_object(value).filter(|_| name == "@>") else { return vec![self] };
        let condition = |field: Json| {
            let value = Value {
                content: ValueContent::One(Some(field.as_str().into())),
                type_name: value.type_name.clone(),
            };
            Filter { steps: vec![Step::Doc, Step::Value(value), contains.clone()], collation: None }
        };
        object.single_fields().take(MOST_STEPS).map(condition).collect()
    }

    fn reach(&self) -> Option<Reach> {
        let reach = self.evaluate(|step, operands: Vec<(Reach, &Step)>| {
            let reach = match (step, operands.as_slice()) {
                (Step::Doc | Step::Id, _) => Reach::Whole,
                (Step::Apply(name), [(_, Step::Doc), (_, Step::Value(value))]) => {
                    reach_into_doc(name, value)
                }
                (Step::Subscript(_), [(_, Step::Doc), (_, Step::Value(value)), rest @ ..]) => rest
                    .iter()
                    .map(|(reach, _)| reach.clone())
                    .fold(reach_into_doc("->", value), combine),
                (Step::Or, [(left, _), (right, _)])
                    if *left != Reach::Whole && *right != Reach::Whole =>
                {
                    Some(combine(left.clone(), right.clone()))
                        .filter(|both| *both != Reach::Whole)
                        .unwrap_or(Reach::AnyField)
                }
                _ => operands.iter().map(|(reach, _)| reach.clone()).fold(Reach::Nothing, combine),
            };
            Some((reach, step))
        });
        reach.map(|(reach, _)| reach)
    }
}

/// The reach of any operation but OR, given the reach of its operands.
fn combine(left: Reach, right: Reach) -> Reach {
    match (left, right) {
        (Reach::Nothing, Reach::Nothing) => Reach::Nothing,
        (Reach::Nothing, Reach::Field(name)) | (Reach::Field(name), Reach::Nothing) => {
            Reach::Field(name)
        }
        (Reach::Field(left), Reach::Field(right)) if left == right => Reach::Field(left),
        _ => Reach::Whole,
    }
}

/// The reach of `doc <operator> value`.
fn reach_into_doc(operator: &str, value: &Value) -> Reach {
    let is_text = value.type_name == "text";
    let name = match (operator, &value.content) {
        ("->" | "->>" | "?", ValueContent::One(name)) if is_text => name.clone(),
        ("#>" | "#>>", ValueContent::Array(Some(path))) => path.first().cloned().flatten(),
        ("?&", ValueContent::Array(Some(names))) if names.len() == 1 => names[0].clone(),
        ("?|", _) => return Reach::AnyField,
        ("@>", _) => as_object(value)
            .and_then(|object| {
                <[String; 1]>::try_from(object.field_names().collect::<Vec<_>>()).ok()
            })
            .map(|[name]| name),
        ("@?" | "@@", ValueContent::One(Some(path))) => field_of_jsonpath(path),
        _ => None,
    };
    name.map_or(Reach::Whole, Reach::Field)
}

fn as_object(value: &Value) -> Option<Json> {
    let ValueContent::One(Some(text)) = &value.content else { return None };
    Json::parse(text.as_str().into()).ok().filter(|_| value.type_name == "jsonb")
}

/// The one top-level field that a jsonpath reads, if that is certain. Postgres prints a step into a
/// field as `$."name"`, and a path that mentions the root once, in that way, sees nothing else of
/// the document. The exception is `keyvalue()`, which reveals where in the document an object lies.
fn field_of_jsonpath(path: &str) -> Option<String> {
    let (_, after_root) = path
        .split_once("$.")
        .filter(|_| path.matches('$').count() == 1 && !path.contains("keyvalue"))?;
    serde_json::Deserializer::from_str(after_root).into_iter().next()?.ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value(type_name: &str, text: &str) -> Step {
        Step::Value(Value {
            type_name: type_name.into(),
            content: ValueContent::One(Some(text.into())),
        })
    }

    fn on_doc(operator: &str, type_name: &str, text: &str) -> Vec<Step> {
        vec![Step::Doc, value(type_name, text), Step::Apply(operator.into())]
    }

    fn equals(field: &str) -> Vec<Step> {
        [on_doc("->>", "text", field), vec![value("text", "x"), Step::Apply("=".into())]].concat()
    }

    fn sent(conditions: &[Vec<Step>]) -> Vec<String> {
        let conditions =
            conditions.iter().map(|steps| Filter { steps: steps.clone(), collation: None });
        let print = |value: &Value| match &value.content {
            ValueContent::One(Some(text)) => text.clone(),
            other => format!("{other:?}"),
        };
        Filter::candidates(conditions.collect())
            .iter()
            .map(|filter| filter.to_sql(print).unwrap())
            .collect()
    }

    #[test]
    fn conditions_are_grouped_by_field() {
        let conditions =
            [on_doc("?", "text", "c"), on_doc("@>", "jsonb", r#"{"a": 1, "b": [2]}"#), equals("a")];
        let expected =
            [r#"((doc @> {"a": 1}) AND ((doc ->> a) = x))"#, r#"(doc @> {"b": [2]})"#, "(doc ? c)"];
        assert_eq!(sent(&conditions), expected);
    }

    #[test]
    fn only_an_or_may_span_fields() {
        let both = |last: &[Step]| sent(&[[&equals("a"), &equals("b"), last].concat()]).len();
        assert_eq!(
            [both(&[Step::Or]), both(&[Step::And]), both(&[Step::Or, Step::Not])],
            [1, 0, 0]
        );
        assert_eq!(both(&[Step::Or, Step::IsNot(true)]), 0);
        let compared =
            [on_doc("->", "text", "a"), on_doc("->", "text", "b"), vec![Step::Apply("=".into())]];
        assert!(
            sent(&[compared.concat(), on_doc("=", "jsonb", "{}"), on_doc("<@", "jsonb", "{}")])
                .is_empty()
        );
    }

    #[test]
    fn a_function_of_one_field_is_sent_and_a_condition_on_the_id_is_not() {
        let is_x = [value("text", "x"), Step::Apply("=".into())];
        let lowered =
            [on_doc("->>", "text", "a"), vec![Step::Call("lower".into())], is_x.to_vec()].concat();
        let of_id = [vec![Step::Id], is_x.to_vec()].concat();
        let either = [lowered.clone(), of_id.clone(), vec![Step::Or]].concat();
        assert_eq!(sent(&[lowered.clone(), of_id, either]), ["(lower((doc ->> a)) = x)"]);
        assert!(Filter { steps: lowered, collation: None }.are_names().eq([true, false]));
    }

    #[test]
    fn a_jsonpath_is_sent_only_if_it_stays_in_one_field() {
        let is_sent = |path| !sent(&[on_doc("@?", "jsonpath", path)]).is_empty();
        assert!(is_sent(r#"$."a"[*]?(@ > 1)"#) && is_sent(r#"($."a" == 1)"#));
        assert!(
            ![r#"$."a"?(@ == $."b")"#, "$.*", r#"$?(@."a" == 1)"#, "$.size()"]
                .into_iter()
                .any(is_sent)
        );
    }

    #[test]
    fn what_is_not_in_our_lists_never_becomes_sql() {
        for steps in [
            on_doc("; DROP TABLE t; --", "text", "a"),
            on_doc("?", "regclass", "a"),
            vec![Step::Doc, Step::Cast("public.trap".into())],
            vec![Step::Doc, Step::Subscript(usize::MAX)],
            vec![Step::Doc, Step::Doc, Step::ApplyAll("; --".into())],
            vec![Step::Doc, Step::Doc],
            vec![Step::Doc, Step::Call("pg_read_file".into())],
            vec![Step::Call("version".into())],
            vec![],
        ] {
            assert_eq!(Filter { steps, collation: None }.to_sql(|_| "$1".into()), None);
        }
    }
}
