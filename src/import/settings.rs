//! The settings of one nodeset, partition or cluster. Whatever is not taken from them is listed.

use std::cell::RefCell;
use std::collections::BTreeSet;

use serde_json::{Map, Value};

use super::functions::{fields, items, text_of, truth, whole};
use super::scope::{Outcome, Scope, Unknown};
use super::{ImportError, Left, fates};

/// What has come up so far, so that one run reports all of it.
#[derive(Default)]
pub(super) struct Findings {
    missing: RefCell<BTreeSet<String>>,
    errors: RefCell<Vec<String>>,
    pub left: RefCell<Vec<Left>>,
}

impl Findings {
    pub fn error(&self, message: impl Into<String>) {
        self.errors.borrow_mut().push(message.into());
    }

    pub fn leave(&self, setting: impl Into<String>, fate: impl Into<String>) {
        self.left.borrow_mut().push(Left { setting: setting.into(), fate: fate.into() });
    }

    pub fn known<T>(&self, setting: &str, outcome: Outcome<T>) -> Option<T> {
        match outcome {
            Ok(value) => return Some(value),
            Err(Unknown::Variables(names)) => self.missing.borrow_mut().extend(names),
            Err(Unknown::Because(reason)) => {
                self.error(format!("cannot use `{setting}`: {reason}; write its value there"))
            }
        }
        None
    }

    pub fn verdict(&self) -> Result<(), ImportError> {
        let (missing, mut errors) = (Vec::from_iter(self.missing.take()), self.errors.take());
        if !missing.is_empty() {
            let (names, pairs) = (missing.join(", "), missing.join("=VALUE,"));
            errors.insert(0, format!("these variables have no value: {names}; give --vars {pairs}=VALUE"));
        }
        if errors.is_empty() { Ok(()) } else { Err(ImportError(errors)) }
    }
}

pub(super) struct Settings<'a> {
    /// The module's id, or the path in the generated file.
    pub owner: String,
    pub values: Map<String, Value>,
    /// Absent where the values hold no expressions.
    pub scope: Option<&'a Scope>,
    pub findings: &'a Findings,
}

impl<'a> Settings<'a> {
    pub fn path(&self, key: &str) -> String {
        if self.owner.is_empty() { key.to_owned() } else { format!("{}.{key}", self.owner) }
    }

    pub fn error(&self, message: impl std::fmt::Display) {
        self.findings.error(format!("`{}` {message}", self.owner));
    }

    /// The value, which stays to be listed.
    pub fn peek(&self, key: &str) -> Outcome {
        let raw = self.values.get(key).unwrap_or(&Value::Null);
        self.scope.map_or_else(|| Ok(raw.clone()), |scope| scope.evaluate(raw))
    }

    /// Whether its value cannot be had before the blueprint is deployed, whatever variables are given.
    pub fn is_unknown(&self, key: &str) -> bool {
        matches!(self.peek(key), Err(Unknown::Because(_)))
    }

    /// `None` if it is not set, or has no usable value, which is then reported.
    pub fn take<T>(&mut self, key: &str, convert: impl FnOnce(&Value) -> Outcome<T>) -> Option<T> {
        let outcome = self.peek(key);
        self.values.remove(key);
        let value = self.findings.known(&self.path(key), outcome).filter(|value| !value.is_null())?;
        self.findings.known(&self.path(key), convert(&value))
    }

    pub fn text(&mut self, key: &str) -> Option<String> {
        self.take(key, text_of).filter(|text| !text.is_empty())
    }

    pub fn required(&mut self, key: &str) -> String {
        if self.peek(key).is_ok_and(|value| value.is_null() || value == "") {
            self.findings.error(format!("`{}` is not set; give it a value", self.path(key)));
        }
        self.text(key).unwrap_or_default()
    }

    pub fn flag(&mut self, key: &str) -> Option<bool> {
        self.take(key, truth)
    }

    pub fn count(&mut self, key: &str) -> Option<u32> {
        self.take(key, whole)
    }

    pub fn texts(&mut self, key: &str) -> Vec<String> {
        self.take(key, |list| items(list)?.iter().map(text_of).collect()).unwrap_or_default()
    }

    pub fn section(&mut self, key: &str) -> Option<Settings<'a>> {
        let (values, scope) = match self.values.remove(key)? {
            // Its members are evaluated one by one, as they are needed.
            Value::Object(values) => (values, self.scope),
            other => {
                self.values.insert(key.to_owned(), other);
                (self.take(key, fields)?, None)
            }
        };
        Some(Settings { owner: self.path(key), values, scope, findings: self.findings })
    }

    /// Every member of a map of plain values. A null one has no text.
    pub fn pairs(&mut self, key: &str) -> Vec<(String, Option<String>)> {
        let Some(mut map) = self.section(key) else { return Vec::new() };
        let keys: Vec<String> = map.values.keys().cloned().collect();
        keys.into_iter().map(|key| (key.clone(), map.text(&key))).collect()
    }

    /// Lists what was not taken. `otherwise` is the fate of a key that has none of its own.
    pub fn finish(self, otherwise: &str) {
        for (key, value) in &self.values {
            let empty = [Value::Null, "".into(), Value::Array(Vec::new()), Value::Object(Map::new())];
            if !empty.contains(value) {
                self.findings.leave(self.path(key), fates::of(key).unwrap_or(otherwise));
            }
        }
    }
}
