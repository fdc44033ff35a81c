//! Google's spellings of ids, times, names and links, and objects that build only the wanted fields.

use serde_json::{Map, Value};

use super::errors::Problem;
use crate::time::{Span, Time};

pub const PROJECT_NUMBER: u64 = 123_456_789_012;
const MAX_NAME_LENGTH: usize = 63;

/// As large as Google's ids, so that a client which reads one as a float loses digits.
pub fn public_id(id: u64) -> u64 {
    FIRST_ID + id
}

/// The reverse of [`public_id`].
pub fn own_id(public: u64) -> Option<u64> {
    public.checked_sub(FIRST_ID)
}

const FIRST_ID: u64 = 4_611_686_018_000_000_000;

/// In Pacific time, as Google writes it.
pub fn timestamp(at: Time) -> String {
    (at - Span::from_hours(7)).to_string().replace('Z', "-07:00")
}

/// Reads a 64-bit integer from a body that has passed its shape.
pub fn int64(value: &Value) -> Option<i64> {
    value.as_str()?.parse().ok()
}

pub fn duration(value: &Value) -> Option<Span> {
    int64(&value["seconds"]).map(|secs| Span::from_secs(secs).clamp(Span::ZERO - Span::MAX, Span::MAX))
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The parts of a full or partial link that follow the project.
pub fn link_parts(link: &str) -> Vec<&str> {
    let parts: Vec<_> = link.split('/').collect();
    let project = parts.iter().position(|&part| part == "projects");
    parts.get(project.map_or(0, |at| at + 2)..).unwrap_or_default().to_vec()
}

pub fn is_name(text: &str) -> bool {
    text.len() <= MAX_NAME_LENGTH
        && text.starts_with(|first: char| first.is_ascii_lowercase())
        && !text.ends_with('-')
        && text.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-')
}

pub fn check_name<'a>(field: &str, text: &'a str) -> Result<&'a str, Problem> {
    let why = "Must be a match of regex '(?:[a-z](?:[-a-z0-9]{0,61}[a-z0-9])?)'";
    if is_name(text) { Ok(text) } else { Err(Problem::invalid(field, text, why)) }
}

/// The top-level fields that a filter or a `fields` mask reads. `None` is all of them.
pub type Wanted<'a> = Option<&'a [String]>;

/// Skipping unwanted fields keeps filtered and trimmed listings of a large fleet quick.
pub struct Object<'a> {
    wanted: Wanted<'a>,
    fields: Map<String, Value>,
}

impl<'a> Object<'a> {
    pub fn new(wanted: Wanted<'a>) -> Object<'a> {
        Object { wanted, fields: Map::new() }
    }

    /// A null, such as `None`, leaves the field out.
    pub fn put<T: Into<Value>>(&mut self, key: &str, value: impl FnOnce() -> T) -> &mut Self {
        if self.wanted.is_none_or(|wanted| wanted.iter().any(|each| each == key)) {
            let value = value().into();
            if !value.is_null() {
                self.fields.insert(key.into(), value);
            }
        }
        self
    }

    /// The fields that every resource has.
    pub fn resource(&mut self, kind: &str, id: u64, name: &str, created: Time) -> &mut Self {
        self.put("kind", || format!("compute#{kind}"))
            .put("id", || public_id(id).to_string())
            .put("name", || name)
            .put("creationTimestamp", || timestamp(created))
    }

    /// Echoes the fields of a request body that are not set yet.
    pub fn rest(&mut self, body: &Value) -> &mut Self {
        for (key, value) in body.as_object().into_iter().flatten() {
            if !self.fields.contains_key(key) {
                self.put(key, || value.clone());
            }
        }
        self
    }

    pub fn done(&mut self) -> Value {
        Value::Object(std::mem::take(&mut self.fields))
    }
}
