//! Lets a type keep its format 1 layout while it gains fields. The canonical encoding of versions
//! and `stored` use it.
//!
//! A record is a struct with `#[serde(remote = "Type")]` that lists the type's fields as format 1
//! has them. Serde reads and writes the type itself through it, so nothing is copied. Reading must
//! name every field, so a new one does not compile until the record says what becomes of it.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A type that has a record, or a container of such. A record marks a field of this kind with
/// `#[serde(with = "Frozen")]`.
pub(crate) trait Frozen: Sized {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error>;
    fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error>;
}

/// Ties each type to its record.
macro_rules! frozen_as {
    ($($type:ty => $record:ident),*) => {$(
        impl Frozen for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                $record::serialize(self, serializer)
            }

            fn deserialize<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                $record::deserialize(from)
            }
        }
    )*};
}
pub(crate) use frozen_as;

/// Encodes a value by its record, where serde would use the type's own derive.
pub(crate) struct Format1<T>(pub T);

impl<T: Frozen> Serialize for Format1<&T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        T::serialize(self.0, serializer)
    }
}

impl<'de, T: Frozen> Deserialize<'de> for Format1<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::deserialize(deserializer).map(Format1)
    }
}

impl<T: Frozen> Frozen for Box<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        T::serialize(self, serializer)
    }

    fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::deserialize(deserializer).map(Box::new)
    }
}

impl<T: Frozen + Clone> Frozen for Cow<'_, T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        T::serialize(self, serializer)
    }

    fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::deserialize(deserializer).map(Cow::Owned)
    }
}

impl<T: Frozen> Frozen for Option<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Serialize::serialize(&self.as_ref().map(Format1), serializer)
    }

    fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value: Option<Format1<T>> = Deserialize::deserialize(deserializer)?;
        Ok(value.map(|it| it.0))
    }
}

impl<T: Frozen> Frozen for Vec<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter().map(Format1))
    }

    fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let values: Vec<Format1<T>> = Deserialize::deserialize(deserializer)?;
        Ok(values.into_iter().map(|it| it.0).collect())
    }
}

impl<T: Frozen> Frozen for BTreeMap<String, T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter().map(|(name, value)| (name, Format1(value))))
    }

    fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Entries(BTreeMap::new()))
    }
}

/// Fills a map directly. Unwrapping a map of [`Format1`] would build it twice on every read.
struct Entries<T>(BTreeMap<String, T>);

impl<'de, T: Frozen> Visitor<'de> for Entries<T> {
    type Value = BTreeMap<String, T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self::Value, A::Error> {
        while let Some((name, Format1(value))) = entries.next_entry::<String, Format1<T>>()? {
            self.0.insert(name, value);
        }
        Ok(self.0)
    }
}
