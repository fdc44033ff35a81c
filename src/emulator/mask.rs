//! The `fields` parameter, which trims a reply: `items/*/instances(name,status),nextPageToken`.

use std::collections::BTreeMap;

use serde_json::Value;

use super::errors::Problem;

const MAX_LENGTH: usize = 4096;
const MAX_DEPTH: usize = 32;

/// A mask with no fields keeps everything below it.
#[derive(Default)]
pub struct Mask(BTreeMap<String, Mask>);

impl Mask {
    pub fn parse(text: &str) -> Result<Mask, Problem> {
        let (mut mask, mut rest) = (Mask::default(), text);
        if text.len() <= MAX_LENGTH && mask.read_list(&mut rest, 0).is_some() && rest.is_empty() {
            Ok(mask)
        } else {
            Err(Problem::invalid("fields", text, "Invalid field selection."))
        }
    }

    fn read_list(&mut self, rest: &mut &str, depth: usize) -> Option<()> {
        loop {
            self.read_path(rest, depth)?;
            let Some(more) = rest.strip_prefix(',') else { return Some(()) };
            *rest = more;
        }
    }

    fn read_path(&mut self, rest: &mut &str, depth: usize) -> Option<()> {
        let (name, after) = rest.split_at(rest.find([',', '/', '.', '(', ')']).unwrap_or(rest.len()));
        if name.trim().is_empty() || depth > MAX_DEPTH {
            return None;
        }
        let below = self.0.entry(name.trim().into()).or_default();
        *rest = after;
        if let Some(more) = after.strip_prefix(['/', '.']) {
            *rest = more;
            below.read_path(rest, depth + 1)?;
        } else if let Some(more) = after.strip_prefix('(') {
            *rest = more;
            below.read_list(rest, depth + 1)?;
            *rest = rest.strip_prefix(')')?;
        }
        Some(())
    }

    fn below(&self, key: &str) -> Option<&Mask> {
        self.0.get(key).or(self.0.get("*"))
    }

    /// The fields kept at the end of a path, or `None` if that may be all of them.
    pub fn fields_at(&self, path: &[&str]) -> Option<Vec<String>> {
        let mask = path.iter().try_fold(self, |mask, key| mask.below(key))?;
        (!mask.0.is_empty() && !mask.0.contains_key("*")).then(|| mask.0.keys().cloned().collect())
    }

    pub fn trim(&self, value: &mut Value) {
        match value {
            _ if self.0.is_empty() => {}
            Value::Array(items) => items.iter_mut().for_each(|item| self.trim(item)),
            Value::Object(fields) => {
                fields.retain(|key, value| self.below(key).map(|below| below.trim(value)).is_some())
            }
            _ => {}
        }
    }
}
