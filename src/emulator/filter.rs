//! The `filter` parameter of a listing: comparisons, `eq` and `ne` patterns, parentheses, AND and OR.

use std::cmp::Ordering;

use regex_lite::Regex;
use serde_json::Value;

use super::errors::Problem;
use crate::time::Time;

const MAX_LENGTH: usize = 8192;
const MAX_DEPTH: usize = 32;
/// Longer ones first, so that `<=` is not read as `<`.
const OPERATORS: [&str; 9] = ["!=", "<=", ">=", "=", "<", ">", ":", "eq ", "ne "];

pub enum Filter {
    All(Vec<Filter>),
    Any(Vec<Filter>),
    Compare { path: Vec<String>, operator: &'static str, value: String },
    Pattern { path: Vec<String>, matches: bool, pattern: Regex },
}

impl Filter {
    pub fn parse(text: &str) -> Result<Filter, Problem> {
        let mut parser = Parser { rest: text };
        let filter = (text.len() <= MAX_LENGTH).then(|| parser.all(0)).flatten();
        filter
            .filter(|_| parser.rest.is_empty())
            .ok_or_else(|| Problem::invalid("filter", text, "Invalid list filter expression."))
    }

    /// The top-level fields that it reads.
    pub fn fields(&self) -> Vec<String> {
        match self {
            Filter::All(parts) | Filter::Any(parts) => parts.iter().flat_map(Filter::fields).collect(),
            Filter::Compare { path, .. } | Filter::Pattern { path, .. } => path[..1].to_vec(),
        }
    }

    pub fn admits(&self, item: &Value) -> bool {
        let field = |path: &[String]| match path.iter().fold(item, |value, key| &value[key]) {
            Value::Null => None,
            Value::String(text) => Some(text.clone()),
            other => Some(other.to_string()),
        };
        match self {
            Filter::All(parts) => parts.iter().all(|part| part.admits(item)),
            Filter::Any(parts) => parts.iter().any(|part| part.admits(item)),
            Filter::Pattern { path, matches, pattern } => {
                pattern.is_match(&field(path).unwrap_or_default()) == *matches
            }
            Filter::Compare { path, operator, value } => match (field(path), *operator) {
                (None, operator) => operator == "!=",
                (Some(field), "<") => order(&field, value).is_lt(),
                (Some(field), "<=") => order(&field, value).is_le(),
                (Some(field), ">") => order(&field, value).is_gt(),
                (Some(field), ">=") => order(&field, value).is_ge(),
                (Some(field), operator) => {
                    let same =
                        value.strip_suffix('*').map_or(field == *value, |prefix| field.starts_with(prefix));
                    same != (operator == "!=")
                }
            },
        }
    }
}

fn order(field: &str, value: &str) -> Ordering {
    let times = Time::parse(field).zip(Time::parse(value)).map(|(field, value)| field.cmp(&value));
    times.or_else(|| Some(field.parse::<i128>().ok()?.cmp(&value.parse().ok()?))).unwrap_or(field.cmp(value))
}

struct Parser<'a> {
    rest: &'a str,
}

impl<'a> Parser<'a> {
    fn take(&mut self, token: &str) -> bool {
        self.rest = self.rest.trim_start();
        self.rest.strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }

    fn take_until(&mut self, stops: impl Fn(char) -> bool) -> &'a str {
        let (taken, rest) = self.rest.split_at(self.rest.find(stops).unwrap_or(self.rest.len()));
        self.rest = rest;
        taken
    }

    /// In Google's filters OR binds more tightly than AND.
    fn all(&mut self, depth: usize) -> Option<Filter> {
        let mut parts = vec![self.any(depth)?];
        while self.take("AND") || !(self.rest.is_empty() || self.rest.starts_with(')')) {
            parts.push(self.any(depth)?);
        }
        Some(Filter::All(parts))
    }

    fn any(&mut self, depth: usize) -> Option<Filter> {
        let mut parts = vec![self.term(depth)?];
        while self.take("OR") {
            parts.push(self.term(depth)?);
        }
        Some(Filter::Any(parts))
    }

    fn term(&mut self, depth: usize) -> Option<Filter> {
        if self.take("(") {
            let inside = (depth < MAX_DEPTH).then(|| self.all(depth + 1))??;
            return self.take(")").then_some(inside);
        }
        let field = self.take_until(|next| !(next.is_ascii_alphanumeric() || "._-".contains(next)));
        let path = (!field.is_empty()).then(|| field.split('.').map(String::from).collect())?;
        let operator = OPERATORS.into_iter().find(|operator| self.take(operator))?;
        let value = self.value(depth)?;
        Some(match operator {
            "eq " | "ne " => Filter::Pattern {
                path,
                matches: operator == "eq ",
                pattern: Regex::new(&format!("^(?:{value})$")).ok()?,
            },
            _ => Filter::Compare { path, operator, value: value.into() },
        })
    }

    fn value(&mut self, depth: usize) -> Option<&'a str> {
        if let Some(quote) = ["\"", "'"].into_iter().find(|quote| self.take(quote)) {
            let value = self.take_until(|next| quote.contains(next));
            return self.take(quote).then_some(value);
        }
        Some(self.take_until(|next| next == ' ' || (depth > 0 && next == ')')))
            .filter(|value| !value.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn filters_mean_what_google_documents() {
        let vm = json!({"name": "n-12", "labels": {"role": "compute"}, "at": "2026-01-01T00:00:00-07:00"});
        for (text, admitted) in [
            ("labels.role=compute AND name:n-*", true),
            ("(labels.role = \"compute\") (name != n-12)", false),
            ("labels.role:* labels.other != x", true),
            ("labels.other:*", false),
            ("name eq n-(1|12)", true),
            ("(name eq 'n-1')", false),
            ("name ne \"m-.*\"", true),
            ("name = x AND name = y OR name = n-12", false),
            ("at > \"2026-01-01T06:00:00Z\"", true),
        ] {
            assert_eq!(Filter::parse(text).unwrap().admits(&vm), admitted, "{text}");
        }
    }

    #[test]
    fn malformed_filters_are_refused() {
        for text in
            ["name", "name =", "(name = a", "name = \"a", "= a", "name eq [", "a = b AND", &"(".repeat(5000)]
        {
            assert!(Filter::parse(text).is_err(), "{text}");
        }
    }
}
