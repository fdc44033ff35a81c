//! Typed reading of TOML tables. A bad value is reported and reading goes on, so one run finds every error.

use std::cell::RefCell;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::Conf;
use super::diagnostics::{Diagnostic, closest};
use crate::time::Span;

/// Collects the findings about one file.
pub(super) struct Report<'a> {
    file: &'a Path,
    line_starts: Vec<usize>,
    pub errors: RefCell<Vec<Diagnostic>>,
    pub warnings: RefCell<Vec<Diagnostic>>,
    /// A node line that Slurm would not take is only a warning.
    pub tolerates_lines: bool,
}

impl<'a> Report<'a> {
    pub fn new(file: &'a Path, text: &str) -> Self {
        let line_starts = [0].into_iter().chain(text.match_indices('\n').map(|(at, _)| at + 1)).collect();
        Report {
            file,
            line_starts,
            errors: RefCell::default(),
            warnings: RefCell::default(),
            tolerates_lines: false,
        }
    }

    fn at(&self, offset: usize, cause: String, cure: String) -> Diagnostic {
        let line = self.line_starts.partition_point(|&start| start <= offset);
        Diagnostic { file: self.file.to_owned(), line: Some(line), cause, cure }
    }

    pub fn error(&self, offset: usize, cause: impl Into<String>, cure: impl Into<String>) {
        self.errors.borrow_mut().push(self.at(offset, cause.into(), cure.into()));
    }
}

/// A value, with its place in the file and its dotted path.
#[derive(Clone)]
pub(super) struct Value<'a> {
    report: &'a Report<'a>,
    path: String,
    value: &'a Spanned<DeValue<'a>>,
}

/// A table that remembers which keys were asked for. [`Table::finish`] reports the others.
pub(super) struct Table<'a> {
    report: &'a Report<'a>,
    path: String,
    offset: usize,
    entries: Option<&'a DeTable<'a>>,
    known: Vec<&'static str>,
    missing: Vec<(&'static str, &'static str)>,
}

impl<'a> Value<'a> {
    pub fn error(&self, cause: impl AsRef<str>, cure: impl Into<String>) {
        self.report.error(self.value.span().start, format!("`{}` {}", self.path, cause.as_ref()), cure);
    }

    pub fn warn(&self, cause: impl AsRef<str>, cure: impl Into<String>) {
        let cause = format!("`{}` {}", self.path, cause.as_ref());
        self.report.warnings.borrow_mut().push(self.report.at(self.value.span().start, cause, cure.into()));
    }

    /// An error that concerns only the node line, which the service never writes.
    pub fn line_error(&self, cause: impl AsRef<str>, cure: impl Into<String>) {
        if self.report.tolerates_lines { self.warn(cause, cure) } else { self.error(cause, cure) }
    }

    fn expect<T>(&self, found: Option<T>, wanted: &str, cure: &str) -> Option<T> {
        if found.is_none() {
            let kind = self.value.get_ref().type_str();
            let article = if kind.starts_with(['a', 'i']) { "an" } else { "a" };
            self.error(format!("must be {wanted}, not {article} {kind}"), cure);
        }
        found
    }

    /// The text, if that is what the value is. Reports nothing.
    pub fn as_text(&self) -> Option<&'a str> {
        self.value.get_ref().as_str()
    }

    pub fn is_list(&self) -> bool {
        self.value.get_ref().is_array()
    }

    pub fn text(&self) -> Option<&'a str> {
        self.expect(self.as_text(), "a string", "put the value in quotes")
    }

    /// Text that passes `valid`; `rule` says what that takes.
    pub fn name(&self, valid: impl Fn(&str) -> bool, rule: &str) -> Option<String> {
        let text = self.text()?;
        if !valid(text) {
            self.error(format!("cannot be {text:?}"), rule);
            return None;
        }
        Some(text.to_owned())
    }

    pub fn path(&self) -> Option<PathBuf> {
        let valid =
            |text: &str| text.starts_with('/') && !text.contains(|c: char| c.is_whitespace() || c == '#');
        self.name(valid, "give an absolute path without spaces or `#`").map(PathBuf::from)
    }

    pub fn flag(&self) -> Option<bool> {
        self.expect(self.value.get_ref().as_bool(), "true or false", "write true or false, without quotes")
    }

    fn as_integer(&self) -> Option<i128> {
        let integer = self.value.get_ref().as_integer()?;
        Some(i128::from_str_radix(integer.as_str(), integer.radix()).unwrap_or(i128::MAX))
    }

    pub fn count(&self, range: RangeInclusive<u32>) -> Option<u32> {
        let number =
            self.expect(self.as_integer(), "a whole number", "write a whole number, without quotes")?;
        let count = u32::try_from(number).ok().filter(|count| range.contains(count));
        if count.is_none() {
            self.error(format!("cannot be {number}"), format!("use {} to {}", range.start(), range.end()));
        }
        count
    }

    pub fn number(&self, range: RangeInclusive<f64>) -> Option<f64> {
        let float = self.value.get_ref().as_float().and_then(|float| float.as_str().parse().ok());
        let found = float.or(self.as_integer().map(|integer| integer as f64));
        let number = self.expect(found, "a number", "write a number, without quotes")?;
        if !range.contains(&number) {
            self.error(format!("cannot be {number}"), format!("use {} to {}", range.start(), range.end()));
            return None;
        }
        Some(number)
    }

    pub fn span(&self, least: Span, most: Span) -> Option<Span> {
        let cure = "write it in quotes with a unit, like \"90s\", \"5m\", \"2h\" or \"7d\"";
        let text = self.expect(self.as_text(), "a duration", cure)?;
        match text.parse::<Span>() {
            Ok(span) if (least..=most).contains(&span) => return Some(span),
            Ok(span) => self.error(format!("cannot be {span}"), format!("use {least} to {most}")),
            Err(_) => self.error(format!("is not a duration of at most {most}: {text:?}"), cure),
        }
        None
    }

    /// The items of a list of one to `most`.
    pub fn list(&self, most: usize) -> Vec<Value<'a>> {
        let found = self.value.get_ref().as_array();
        let Some(items) = self.expect(found, "a list", "put the values in square brackets") else {
            return Vec::new();
        };
        if items.is_empty() || items.len() > most {
            self.error(format!("has {} entries", items.len()), format!("give 1 to {most}"));
            return Vec::new();
        }
        let item =
            |(index, value)| Value { report: self.report, path: format!("{}[{index}]", self.path), value };
        items.iter().enumerate().map(item).collect()
    }

    pub fn table(&self) -> Option<Table<'a>> {
        let entries =
            self.expect(self.value.get_ref().as_table(), "a table", "write it as { key = value }")?;
        Some(Table::new(self.report, self.path.clone(), self.value.span().start, Some(entries)))
    }

    /// Slurm settings, as `"Key=value Key=value"` or as a table. `reserved` keys are ours to write.
    ///
    /// A key outside `known` would keep slurmctld from starting.
    pub fn conf(&self, known: &str, reserved: &[&str]) -> Conf {
        let mut pairs: Vec<(String, String)> = Vec::new();
        if let Some(text) = self.as_text() {
            for word in text.split_whitespace() {
                let (key, value) = word.split_once('=').unwrap_or((word, ""));
                pairs.push((key.to_owned(), value.to_owned()));
            }
        } else if let Some(table) = self.table() {
            for (key, value) in table.entries() {
                let text =
                    value.as_integer().map(|n| n.to_string()).or_else(|| value.text().map(str::to_owned));
                pairs.extend(text.map(|text| (key.to_owned(), text)));
            }
        }
        pairs.retain(|(key, value)| {
            let plain = |c: char| c.is_ascii_graphic() && !"#\"\\".contains(c);
            let word = !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            if !word || value.is_empty() || !value.chars().all(plain) {
                let setting = format!("{key}={value}");
                self.error(format!("holds {setting:?}"), "write Key=value, without spaces, quotes or `#`");
            } else if reserved.iter().any(|name| name.eq_ignore_ascii_case(key)) {
                self.error(format!("sets {key}, which ebbtide writes itself"), format!("remove {key}"));
            } else if !known.split(' ').any(|name| name.eq_ignore_ascii_case(key)) {
                let meant = closest(key, known.split(' '));
                let cure = meant.map_or("see slurm.conf(5) for the keys of this line".into(), |name| {
                    format!("did you mean {name}?")
                });
                self.error(format!("sets {key}, which Slurm does not know"), cure);
            } else {
                return true;
            }
            false
        });
        // Of a repeated key, Slurm takes the last.
        let mut conf = Conf::default();
        for (key, value) in pairs.into_iter().rev() {
            match conf.get(&key) {
                Some(last) => {
                    self.warn(format!("sets {key} again, to {last}"), format!("remove {key}={value}"))
                }
                None => conf.0.insert(0, (key, value)),
            }
        }
        conf
    }
}

/// TOML puts one that is added at the end of the file in the last table.
const TOP_KEYS: [&str; 5] = ["version", "cluster", "timezone", "state_dir", "shared_dir"];

impl<'a> Table<'a> {
    pub fn new(
        report: &'a Report<'a>,
        path: String,
        offset: usize,
        entries: Option<&'a DeTable<'a>>,
    ) -> Self {
        Table { report, path, offset, entries, known: Vec::new(), missing: Vec::new() }
    }

    fn path_of(&self, key: &str) -> String {
        let key = key.escape_debug();
        if self.path.is_empty() { key.to_string() } else { format!("{}.{key}", self.path) }
    }

    pub fn error(&self, cause: impl AsRef<str>, cure: impl Into<String>) {
        let subject = if self.path.is_empty() { "the file".to_owned() } else { format!("`{}`", self.path) };
        self.report.error(self.offset, format!("{subject} {}", cause.as_ref()), cure);
    }

    pub fn get(&mut self, key: &'static str) -> Option<Value<'a>> {
        self.known.extend((!self.known.contains(&key)).then_some(key));
        let value = self.entries?.get(key)?;
        Some(Value { report: self.report, path: self.path_of(key), value })
    }

    /// A key that must be there. `example` is a value to suggest.
    pub fn require(&mut self, key: &'static str, example: &'static str) -> Option<Value<'a>> {
        let value = self.get(key);
        if value.is_none() {
            self.missing.push((key, example));
        }
        value
    }

    pub fn flag(&mut self, key: &'static str) -> Option<bool> {
        self.get(key)?.flag()
    }

    pub fn count(&mut self, key: &'static str, range: RangeInclusive<u32>) -> Option<u32> {
        self.get(key)?.count(range)
    }

    pub fn span(&mut self, key: &'static str, least: Span, most: Span) -> Option<Span> {
        self.get(key)?.span(least, most)
    }

    pub fn path(&mut self, key: &'static str) -> Option<PathBuf> {
        self.get(key)?.path()
    }

    /// The table under `key`, or an empty one.
    pub fn section(&mut self, key: &'static str) -> Table<'a> {
        let empty = Table::new(self.report, self.path_of(key), self.offset, None);
        self.get(key).and_then(|value| value.table()).unwrap_or(empty)
    }

    /// Every entry, for a table whose keys are the user's names.
    pub fn entries(&self) -> Vec<(&'a str, Value<'a>)> {
        let entries = self.entries.into_iter().flatten();
        entries
            .map(|(key, value)| {
                let key: &'a str = key.get_ref();
                (key, Value { report: self.report, path: self.path_of(key), value })
            })
            .collect()
    }

    /// Reports unknown and missing keys. A misspelt key is one error, not two.
    pub fn finish(mut self) {
        for (key, _) in self.entries.into_iter().flatten() {
            let name: &str = key.get_ref();
            if self.known.contains(&name) {
                continue;
            }
            let cure = match closest(name, self.known.iter().copied()) {
                _ if TOP_KEYS.contains(&name) => "move it above the first table".to_owned(),
                Some(meant) => {
                    self.missing.retain(|(key, _)| *key != meant);
                    format!("did you mean `{meant}`?")
                }
                None => format!("remove it; the keys here are {}", self.known.join(", ")),
            };
            self.report.error(key.span().start, format!("unknown key `{}`", self.path_of(name)), cure);
        }
        for (key, example) in &self.missing {
            self.error(format!("has no `{key}`"), format!("add a line like {key} = {example}"));
        }
    }
}
