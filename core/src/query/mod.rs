//! The parts of a query that replicas work out: filters, top-N bounds and partial aggregates.
//!
//! `coordinator::query` asks these questions, and the extension's storage layer answers.
//! Expressions travel as [`Filter`]s, never as SQL text, so a peer cannot run SQL of its choice.
//! This layer may use `stored`, `cluster` and `document`.

pub mod excerpt;
pub mod filter;

use serde::{Deserialize, Serialize};

use self::excerpt::ExcerptQuery;
use self::filter::{Filter, Step, Value, ValueContent};
use crate::cluster::feature_level::FeatureLevel;
use crate::cluster::state::CollectionId;
use crate::document::key::{SlotSet, Span};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Query {
    pub collection: CollectionId,
    pub span: Span,
    pub question: Question,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Question {
    /// Which values come first in this order? The answer is a hint, and may come from a sample.
    TopN(TopN),
    /// A digest of each slot, and the aggregation's partial results for the slots that `Content`
    /// names.
    Summary(Aggregation, Content),
    Excerpt(ExcerptQuery),
}

impl Question {
    /// The lowest feature level whose release can read the question.
    pub fn level(&self) -> FeatureLevel {
        let filters: Vec<&Filter> = match self {
            Question::TopN(TopN { order, conditions, .. }) => {
                conditions.iter().chain([&order.by]).collect()
            }
            Question::Summary(Aggregation { conditions, groups, measures }, _) => conditions
                .iter()
                .chain(groups)
                .chain(measures.iter().flat_map(|it| &it.1))
                .collect(),
            Question::Excerpt(_) => return FeatureLevel::V2,
        };
        filters.into_iter().map(Filter::level).fold(FeatureLevel::V1, Ord::max)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TopN {
    pub order: Order,
    /// Only documents that meet all of these count.
    pub conditions: Vec<Filter>,
    pub count: u32,
    /// The job id of an index that has this order.
    pub index: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Order {
    pub by: Filter,
    pub descending: bool,
    pub nulls_first: bool,
}

impl Order {
    /// The filter for the documents that come no later than `bound`.
    pub fn up_to(&self, type_name: &str, bound: String) -> Filter {
        let bound = Value { type_name: type_name.into(), content: ValueContent::One(Some(bound)) };
        let comparison = Step::Apply(if self.descending { ">=" } else { "<=" }.into());
        let mut steps = [&self.by.steps[..], &[Step::Value(bound), comparison]].concat();
        if self.nulls_first {
            steps.extend(self.by.steps.iter().cloned().chain([Step::IsNull, Step::Or]));
        }
        Filter { steps, collation: self.by.collation.clone() }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Aggregation {
    pub conditions: Vec<Filter>,
    pub groups: Vec<Filter>,
    /// With nothing to measure, `Count` counts rows.
    pub measures: Vec<(Function, Option<Filter>)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Function {
    Count,
    Sum,
    Min,
    Max,
}

impl Function {
    pub fn name(self) -> &'static str {
        match self {
            Function::Count => "count",
            Function::Sum => "sum",
            Function::Min => "min",
            Function::Max => "max",
        }
    }
}

/// A group's values and then its measures, as text.
pub type Partial = Vec<Option<String>>;

/// How many copies a replica has in a slot, and a hash of their ids and versions.
pub type Digest = (u64, u64);

/// A replica's digests and partial aggregates, by slot. Slots with no copy are left out.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Summary {
    pub digests: std::collections::BTreeMap<usize, Digest>,
    pub partials: Vec<(usize, Partial)>,
}

/// For which copies a reply should include the content. It always includes the versions.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Content {
    None,
    All,
    Slots(SlotSet),
}
