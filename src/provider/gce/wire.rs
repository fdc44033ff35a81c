//! Values that Google writes as strings. A large fleet is listed every few seconds, so they are read in place.

use std::borrow::Cow;

use serde::{Deserialize, Deserializer, de};

use crate::names::bare_name;
use crate::time::Time;

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// A 64-bit integer.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Long(pub u64);

impl<'de> Deserialize<'de> for Long {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Long, D::Error> {
        Text::deserialize(deserializer)?.0.parse().map(Long).map_err(de::Error::custom)
    }
}

/// A timestamp that may be absent or empty.
pub(super) fn timestamp<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Time>, D::Error> {
    Ok(Option::<Text<'de>>::deserialize(deserializer)?.and_then(|text| Time::parse(&text.0)))
}

/// The name at the end of a link.
pub(super) fn linked_name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    Ok(bare_name(&Text::deserialize(deserializer)?.0).to_owned())
}
