//! What a blueprint's expressions can see, and the limits on evaluating them.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value};

use super::expression;

/// Of brackets, operators and variables that refer to variables, together.
const MAX_DEPTH: usize = 64;
/// Bytes read and made by all of a blueprint's expressions.
const MAX_WORK: usize = 2 << 20;

/// Why an expression has no value. It matters only if the policy needs that value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Unknown {
    Variables(BTreeSet<String>),
    Because(String),
}

pub(super) type Outcome<T = Value> = Result<T, Unknown>;

pub(super) fn because<T>(reason: impl Into<String>) -> Outcome<T> {
    Err(Unknown::Because(reason.into()))
}

/// Every value, or else every variable that any of them lacks.
pub(super) fn all(outcomes: impl IntoIterator<Item = Outcome>) -> Outcome<Vec<Value>> {
    let (mut values, mut missing, mut other) = (Vec::new(), BTreeSet::new(), None);
    for outcome in outcomes {
        match outcome {
            Ok(value) => values.push(value),
            Err(Unknown::Variables(names)) => missing.extend(names),
            Err(reason) => other = other.or(Some(reason)),
        }
    }
    if missing.is_empty() { other.map_or(Ok(values), Err) } else { Err(Unknown::Variables(missing)) }
}

#[derive(Default)]
pub(super) struct Scope {
    pub variables: Map<String, Value>,
    /// The outputs that are known before deployment, by module and name.
    pub outputs: BTreeMap<(String, String), Value>,
    open: RefCell<Vec<String>>,
    depth: Cell<usize>,
    work: Cell<usize>,
}

impl Scope {
    pub fn new(variables: Map<String, Value>) -> Scope {
        Scope { variables, ..Scope::default() }
    }

    pub fn spend(&self, bytes: usize) -> Outcome<()> {
        self.work.set(self.work.get().saturating_add(bytes).saturating_add(1));
        if self.work.get() > MAX_WORK {
            return because(format!("the expressions are over the limit of {} MiB in all", MAX_WORK >> 20));
        }
        Ok(())
    }

    pub fn nested<T>(&self, inner: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
        if self.depth.get() == MAX_DEPTH {
            return because(format!("it is nested deeper than the limit of {MAX_DEPTH}"));
        }
        self.spend(0)?;
        self.depth.set(self.depth.get() + 1);
        let outcome = inner();
        self.depth.set(self.depth.get() - 1);
        outcome
    }

    /// A YAML value with the expressions in it replaced.
    pub fn evaluate(&self, raw: &Value) -> Outcome {
        self.nested(|| match raw {
            Value::String(text) => expression::interpolate(text, self),
            Value::Array(items) => all(items.iter().map(|item| self.evaluate(item))).map(Value::Array),
            Value::Object(fields) => {
                self.spend(fields.keys().map(String::len).sum())?;
                let values = all(fields.values().map(|value| self.evaluate(value)))?;
                Ok(Value::Object(fields.keys().cloned().zip(values).collect()))
            }
            plain => Ok(plain.clone()),
        })
    }

    pub fn variable(&self, name: &str) -> Outcome {
        let is_placeholder = |text: &str| text.starts_with('<') && text.ends_with('>');
        let set = |raw: &&Value| !raw.is_null() && !raw.as_str().is_some_and(is_placeholder);
        let raw =
            self.variables.get(name).filter(set).ok_or_else(|| Unknown::Variables([name.into()].into()))?;
        if self.open.borrow().iter().any(|open| open == name) {
            return because(format!("the variable `{name}` refers to itself"));
        }
        self.open.borrow_mut().push(name.to_owned());
        let outcome = self.evaluate(raw);
        self.open.borrow_mut().pop();
        outcome
    }

    pub fn output(&self, module: &str, name: &str) -> Outcome {
        match self.outputs.get(&(module.to_owned(), name.to_owned())) {
            Some(value) => self.evaluate(value),
            None => because(format!("`{module}.{name}` has no value until the blueprint is deployed")),
        }
    }
}
