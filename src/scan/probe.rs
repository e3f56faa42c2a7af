//! A probe is a filter that can say where to look: something about a document equals a value that
//! is known when the scan starts. Postgres still applies the filter to what comes back.

use ring_core::document::identity::{Identity, KnownValues, Path};
use ring_core::document::json::Scalar;
use ring_core::query::filter::ValueContent;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Subject {
    Id,
    Field(Path),
    /// What is at this path contains the value.
    Container(Path),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Probe {
    pub subject: Subject,
    /// The value is printed as JSON.
    pub is_json: bool,
    /// The value is an array of alternatives.
    pub is_list: bool,
}

impl Probe {
    /// Adds what this probe says, given its value. A null equals nothing.
    pub fn narrow(&self, identity: &Identity, value: ValueContent, known: &mut KnownValues) {
        let values: Vec<String> = match value {
            ValueContent::One(text) => text.into_iter().collect(),
            ValueContent::Array(texts) => texts.into_iter().flatten().flatten().collect(),
        };
        let scalar =
            |json: &String, path: &[String]| Some(Scalar::at(json, path)?.text().to_string());
        match &self.subject {
            Subject::Id => {
                let ids = values.iter().filter_map(|text| text.parse().ok());
                let earlier = known.ids.take();
                known.ids = Some(
                    ids.filter(|id| earlier.as_ref().is_none_or(|ids| ids.contains(id))).collect(),
                );
            }
            // A key field is a scalar in every document, so nothing else can equal it.
            Subject::Field(path) if self.is_json => {
                allow(known, path, values.iter().filter_map(|json| scalar(json, &[])).collect());
            }
            Subject::Field(path) => allow(known, path, values),
            Subject::Container(outer) => {
                for path in identity.fields() {
                    let Some(inner) = path.0.strip_prefix(outer.0.as_slice()) else { continue };
                    if let Some(values) = values.iter().map(|json| scalar(json, inner)).collect() {
                        allow(known, path, values);
                    }
                }
            }
        }
    }

    /// Whether, with a value that is not known yet, it may give the field at `path`.
    pub fn may_give(&self, path: &Path) -> bool {
        match &self.subject {
            Subject::Id => false,
            Subject::Field(field) => field == path,
            Subject::Container(outer) => path.0.starts_with(&outer.0),
        }
    }
}

/// Two filters may spell one value differently, so the shorter list is kept, not the overlap.
fn allow(known: &mut KnownValues, path: &Path, values: Vec<String>) {
    if known.fields.get(path).is_none_or(|earlier| values.len() < earlier.len()) {
        known.fields.insert(path.clone(), values);
    }
}
