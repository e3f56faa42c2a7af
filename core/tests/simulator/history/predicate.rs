//! A query's condition, as the model has it and as the planner would hand it to the core.

use std::collections::BTreeSet;

use ring_core::query::filter::{Filter, Step, Value, ValueContent};

use super::fields::{BASE_FIELD, Fields, PATCHED_FIELDS, to_json};
use crate::world::rng::Rng;

#[derive(Clone, Debug)]
pub enum Predicate {
    Contains(Fields),
    AtLeast(String, u64),
    Lacks(String),
    Not(Box<Predicate>),
    And(Box<[Predicate; 2]>),
    Or(Box<[Predicate; 2]>),
    /// With these fields as the reader's own patch leaves them.
    Patched(Vec<(String, Option<u64>)>, Box<Predicate>),
}

impl Predicate {
    /// `sample` gives a number that a field has had, so that some documents match.
    pub fn any(rng: &Rng, depth: u32, sample: &impl Fn(&str) -> u64) -> Predicate {
        let part = || Predicate::any(rng, depth - 1, sample);
        let field =
            || String::from(if rng.chance(0.2) { BASE_FIELD } else { rng.pick(&PATCHED_FIELDS) });
        let sampled = |name: String| (name.clone(), sample(&name));
        match rng.below(if depth == 0 { 4 } else { 9 }) {
            0 | 1 => Predicate::Contains((0..=rng.below(2)).map(|_| sampled(field())).collect()),
            2 => {
                let (name, least) = sampled(field());
                Predicate::AtLeast(name, least)
            }
            3 => Predicate::Lacks(field()),
            4 => Predicate::Not(part().into()),
            5 | 6 => Predicate::And([part(), part()].into()),
            _ => Predicate::Or([part(), part()].into()),
        }
    }

    pub fn holds(&self, fields: &Fields) -> bool {
        match self {
            Predicate::Contains(part) => part.iter().all(|(name, it)| fields.get(name) == Some(it)),
            Predicate::AtLeast(name, least) => fields.get(name) >= Some(least),
            Predicate::Lacks(name) => !fields.contains_key(name),
            Predicate::Not(part) => !part.holds(fields),
            Predicate::And(parts) => parts.iter().all(|part| part.holds(fields)),
            Predicate::Or(parts) => parts.iter().any(|part| part.holds(fields)),
            Predicate::Patched(patch, part) => {
                let mut fields = fields.clone();
                patch.iter().for_each(|(name, value)| assign(&mut fields, name, *value));
                part.holds(&fields)
            }
        }
    }

    /// Whether it fails for some choice among the values that each field may have.
    pub fn may_fail(&self, values_of: &impl Fn(&str) -> BTreeSet<Option<u64>>) -> bool {
        let mut choices = vec![Fields::new()];
        for name in PATCHED_FIELDS.into_iter().chain([BASE_FIELD]) {
            let values = values_of(name);
            let with_each = |fields: Fields| {
                values.iter().map(move |&value| {
                    let mut fields = fields.clone();
                    assign(&mut fields, name, value);
                    fields
                })
            };
            choices = choices.into_iter().flat_map(with_each).collect();
        }
        choices.iter().any(|fields| !self.holds(fields))
    }

    /// The parts of a `WHERE` that are joined by `AND`.
    pub fn conditions(&self) -> Vec<Filter> {
        match self {
            Predicate::And(parts) => parts.iter().flat_map(Predicate::conditions).collect(),
            _ => vec![self.to_filter()],
        }
    }

    pub fn to_filter(&self) -> Filter {
        Filter { steps: self.steps(), collation: None }
    }

    fn steps(&self) -> Vec<Step> {
        let value = |type_name: &str, text: &str| {
            let content = ValueContent::One(Some(text.into()));
            Step::Value(Value { type_name: type_name.into(), content })
        };
        let apply = |operator: &str| Step::Apply(operator.into());
        let text_of = |name| vec![Step::Doc, value("text", name), apply("->>")];
        match self {
            Predicate::Contains(part) => {
                vec![Step::Doc, value("jsonb", to_json(part).as_str()), apply("@>")]
            }
            Predicate::AtLeast(name, least) => {
                let rest =
                    [Step::Cast("int8".into()), value("int8", &least.to_string()), apply(">=")];
                [text_of(name), rest.into()].concat()
            }
            Predicate::Lacks(name) => [text_of(name), vec![Step::IsNull]].concat(),
            Predicate::Not(part) => [part.steps(), vec![Step::IsNot(true)]].concat(),
            Predicate::And(it) => [it[0].steps(), it[1].steps(), vec![Step::And]].concat(),
            Predicate::Or(it) => [it[0].steps(), it[1].steps(), vec![Step::Or]].concat(),
            Predicate::Patched(..) => unreachable!("no query has this"),
        }
    }
}

fn assign(fields: &mut Fields, name: &str, value: Option<u64>) {
    match value {
        Some(value) => fields.insert(name.into(), value),
        None => fields.remove(name),
    };
}
