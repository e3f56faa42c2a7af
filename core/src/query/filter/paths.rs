//! Which copies a replica must name for a filter although they fail it, and the paths that decide so.
//!
//! A path is *unsettled* in a copy that has operations on it or on one of its parents, or any write
//! beneath it. If it is unsettled on no replica, then some replica is *like* the merged document there:
//!
//! - If the merged document has a value at the path, that is all from the latest write at or above the
//!   path, and a replica with that write has the same value.
//! - If the path runs into something other than an object, a replica with the write that put it there
//!   has the same, because a later write that made it an object would show in the merged document too.
//! - If an object on the way lacks the next name, a replica with the latest write at or above the path
//!   has no value there either. But it may have an array or a scalar on the way.
//!
//! A filter *rests on* some paths if, whenever it is true of the merged document, there is one of them
//! such that it is true of every copy that is like that document there. So replicas miss nothing if they
//! name the copies that match, and those in which such a path is unsettled.

use std::collections::BTreeSet;

use super::{Filter, MOST_STEPS, Step, Value, ValueContent, as_object, field_of_jsonpath};
use crate::document::json::{Json, fields_of};
use crate::document::path::{self, MAX_PATH_NAMES};

/// The names of a path. With none, it stands for the whole document.
type Names = Vec<String>;

/// More parts than this cost more to test than they save.
const MOST_PARTS: usize = 8;

/// How an expression depends on the document.
#[derive(Default)]
struct Reading<'f> {
    constant: Option<&'f Value>,
    /// The result follows from the value at this path, or from its absence. None for a constant.
    reads: Option<Names>,
    /// Whether the result is that very value.
    is_value: bool,
    /// The paths on which the expression rests as a condition. They may be longer than `reads`, where
    /// only a result other than true depends on what lies on the way.
    rests_on: Vec<Names>,
}

impl Reading<'_> {
    fn of(reads: Option<Names>) -> Self {
        Reading { rests_on: Vec::from_iter(reads.clone()), reads, ..Reading::default() }
    }

    fn value_at(names: Names) -> Self {
        Reading { is_value: true, ..Reading::of(Some(names)) }
    }
}

impl Filter {
    /// A copy must be named if its `Versions::unsettled_keys` have one of these, or with None, any at
    /// all. If the filter has [parts](Self::parts), that holds only of a copy that is named for a part.
    pub fn heeded_keys(&self) -> Option<BTreeSet<String>> {
        let mut keys = BTreeSet::new();
        for names in self.rests_on()? {
            let names =
                Some(&names[..names.len().min(MAX_PATH_NAMES)]).filter(|it| !it.is_empty())?;
            let path = path::of(names);
            keys.extend(path::lineage(&path).map(String::from).chain([path::object_mark(&path)]));
        }
        Some(keys)
    }

    /// For an AND of conditions on several paths in one object, a filter for each path. Otherwise
    /// none. Each is true wherever this filter is, so it can be sent instead.
    ///
    /// They also spare the copies in which only other fields of that object were written. If one
    /// write last assigned all these paths from above, its replica matches the whole filter. If not,
    /// one of them has a later write inside the object, whose replica is named for that part.
    pub fn parts(&self) -> Vec<Filter> {
        let mut parts: Vec<(Option<Vec<Names>>, Filter)> = Vec::new();
        for condition in self.conjuncts().into_iter().flat_map(Filter::split_by_leaf) {
            let paths = condition.rests_on();
            match parts.iter_mut().find(|(other, _)| *other == paths) {
                Some((_, part)) => part.and(condition),
                None => parts.push((paths, condition)),
            }
            if parts.len() > MOST_PARTS {
                return Vec::new();
            }
        }
        let is_sendable = |part: &Filter| part.is_of_one_field() && part.steps.len() <= MOST_STEPS;
        let parts = Vec::from_iter(parts.into_iter().map(|(_, part)| part));
        if parts.len() > 1 && parts.iter().all(is_sendable) { parts } else { Vec::new() }
    }

    fn conjuncts(&self) -> Vec<Filter> {
        let mut at = 0;
        let ranges = self.evaluate(|step, operands: Vec<Vec<(usize, usize)>>| {
            let start = operands.first().map_or(at, |first| first[0].0);
            at += 1;
            Some(if *step == Step::And { operands.concat() } else { vec![(start, at)] })
        });
        let conjunct = |(start, end): (usize, usize)| Filter {
            steps: self.steps[start..end].into(),
            collation: self.collation.clone(),
        };
        ranges.into_iter().flatten().map(conjunct).collect()
    }

    /// Splits a containment such as `doc @> '{"a": {"b": 1, "c": 2}}'` at the first object with
    /// several fields.
    fn split_by_leaf(self) -> Vec<Filter> {
        let [of @ .., Step::Value(value), contains @ Step::Apply(name)] = &self.steps[..] else {
            return vec![self];
        };
        let Some(object) = as_object(value).filter(|_| name == "@>") else { return vec![self] };
        let (names, rest) = stem(object.as_str());
        let Some(fields) = fields_of(rest).filter(|it| (2..=MOST_PARTS).contains(&it.len())) else {
            return vec![self];
        };
        let condition = |(name, leaf): (String, &str)| {
            let wrap =
                |inner: Json, name: &String| Json::of_fields([(name.clone(), inner.as_str())]);
            let pattern = names.iter().rfold(Json::of_fields([(name, leaf)]), wrap);
            let content = ValueContent::One(Some(pattern.as_str().into()));
            let value = Step::Value(Value { content, type_name: value.type_name.clone() });
            Filter { steps: [of, &[value, contains.clone()]].concat(), ..self.clone() }
        };
        fields.into_iter().map(condition).collect()
    }

    fn rests_on(&self) -> Option<Vec<Names>> {
        self.evaluate(|step, operands| Some(reading(step, operands))).map(|it| it.rests_on)
    }
}

fn reading<'f>(step: &'f Step, operands: Vec<Reading<'f>>) -> Reading<'f> {
    let mut whole = Reading::of(common(operands.iter().filter_map(|it| it.reads.as_ref())));
    let conditions = || operands.iter().flat_map(|it| &it.rests_on);
    match (step, &operands[..]) {
        (Step::Doc, _) => whole = Reading::value_at(Names::new()),
        (Step::Id, _) => whole = Reading::of(Some(Names::new())),
        (Step::Value(value), _) => whole.constant = Some(value),
        (Step::Or, _) => whole.rests_on = conditions().cloned().collect(),
        (Step::And, _) => whole.rests_on = Vec::from_iter(common(conditions())),
        (_, [Reading { is_value: true, reads: Some(at), .. }, rest @ ..]) => {
            let constants: Option<Vec<_>> = rest.iter().map(|it| it.constant).collect();
            whole = constants.and_then(|it| look_into(at, step, &it)).unwrap_or(whole);
        }
        _ => {}
    }
    whole
}

/// The reading of a step whose first operand is the value at a path, and whose others are constants.
fn look_into<'f>(at: &Names, step: &Step, constants: &[&Value]) -> Option<Reading<'f>> {
    let text = |value: &Value| match &value.content {
        ValueContent::One(name) if value.type_name == "text" => name.clone(),
        _ => None,
    };
    let beneath = |names: &[String]| [at, names].concat();
    // The document itself is always an object. A field may be absent or of another type, which
    // decides between false and null.
    let testing = |names: &[String]| Reading {
        rests_on: vec![beneath(names)],
        ..Reading::of(Some(if at.is_empty() { names.into() } else { at.clone() }))
    };
    let (operator, value) = match (step, constants) {
        (Step::Subscript(_), _) => {
            return Some(along(at, constants.iter().map(|it| text(it)), true));
        }
        (Step::Apply(operator), [value]) => (operator.as_str(), *value),
        _ => return None,
    };
    Some(match (operator, &value.content) {
        ("->", _) => Reading::value_at(beneath(&[text(value)?])),
        ("->>", _) => Reading::of(Some(beneath(&[text(value)?]))),
        ("#>" | "#>>", ValueContent::Array(Some(names))) => {
            along(at, names.iter().cloned(), operator == "#>")
        }
        ("?", _) => testing(&[text(value)?]),
        ("?&", ValueContent::Array(Some(names))) if names.len() == 1 => {
            testing(&[names[0].clone()?])
        }
        ("?|", ValueContent::Array(Some(names))) => Reading {
            rests_on: names
                .iter()
                .flatten()
                .map(|name| beneath(std::slice::from_ref(name)))
                .collect(),
            ..Reading::of(Some(at.clone()))
        },
        ("@>", _) => testing(&stem(as_object(value)?.as_str()).0),
        ("@?" | "@@", ValueContent::One(Some(jsonpath))) if at.is_empty() => {
            let mut reading = Reading::of(Some(vec![field_of_jsonpath(jsonpath)?]));
            if let Some(names) = needed_by_jsonpath(jsonpath, operator == "@@") {
                reading.rests_on = vec![names];
            }
            reading
        }
        _ => return None,
    })
}

/// Follows subscripts or the path of `#>`, up to a name that could also be a position in an array.
fn along<'f>(
    at: &Names,
    names: impl Iterator<Item = Option<String>>,
    is_value: bool,
) -> Reading<'f> {
    let mut reached = at.clone();
    for name in names {
        let is_name = |it: &String| {
            reached.is_empty()
                || !it.trim_end().ends_with(|last: char| last.is_ascii_digit())
                || it.contains(char::is_alphabetic)
        };
        match name.filter(is_name) {
            Some(name) => reached.push(name),
            None => return Reading::of(Some(reached)),
        }
    }
    Reading { is_value, ..Reading::of(Some(reached)) }
}

/// The names that lead through the objects of `pattern` that have one field each, and what is there.
fn stem(mut pattern: &str) -> (Names, &str) {
    let mut names = Names::new();
    while names.len() < MAX_PATH_NAMES
        && let Some((name, inner)) =
            fields_of(pattern).filter(|it| it.len() == 1).and_then(|mut it| it.pop_first())
    {
        names.push(name);
        pattern = inner;
    }
    (names, pattern)
}

/// The path that must lead somewhere for a jsonpath to be true. Only two forms are known, as Postgres
/// prints them: `$."a"."b"`, perhaps with subscripts or a filter, and for `@@` a comparison of such a
/// path with a constant.
fn needed_by_jsonpath(jsonpath: &str, is_predicate: bool) -> Option<Names> {
    let mut rest = jsonpath.strip_prefix("strict ").unwrap_or(jsonpath);
    if is_predicate {
        rest = rest.strip_prefix('(')?.strip_suffix(')')?;
    }
    let (mut names, mut rest) = (Names::new(), rest.strip_prefix('$')?);
    while let Some(quoted) = rest.strip_prefix('.').filter(|it| it.starts_with('"')) {
        let mut strings = serde_json::Deserializer::from_str(quoted).into_iter();
        names.push(strings.next()?.ok()?);
        rest = &quoted[strings.byte_offset()..];
    }
    let is_known = if is_predicate {
        let (operator, constant) =
            rest.trim_start_matches("[*]").strip_prefix(' ')?.split_once(' ')?;
        ["==", "!=", "<", "<=", ">", ">="].contains(&operator)
            && serde_json::from_str::<serde::de::IgnoredAny>(constant).is_ok()
    } else {
        rest.is_empty() || rest.starts_with(['?', '['])
    };
    is_known.then_some(names)
}

/// The longest path that all of these begin with. None if there are none.
fn common<'n>(mut paths: impl Iterator<Item = &'n Names>) -> Option<Names> {
    let mut shared = paths.next()?.clone();
    for names in paths {
        shared.truncate(shared.iter().zip(names).take_while(|(one, other)| one == other).count());
    }
    Some(shared)
}
