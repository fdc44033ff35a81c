//! Overrides for a line of slurm.conf, as `"Key=value Key=value"` or as a table.

use super::Conf;
use super::diagnostics::closest;
use super::kinds::{AnyText, Map, Readable, as_integer};
use super::table::Value;

#[derive(Clone, Copy)]
pub(super) struct SlurmLine {
    /// Slurm's keys, separated by spaces. Any other would keep slurmctld from starting.
    pub known: &'static str,
    /// Those that are ours to write.
    pub reserved: &'static [&'static str],
}

impl Readable for SlurmLine {
    type Output = Conf;
    type Literal = ();

    fn read(line: &Value<'_, Self>) -> Option<Conf> {
        let SlurmLine { known, reserved } = line.kind;
        let mut pairs: Vec<(String, String)> = Vec::new();
        if let Some(text) = line.as_text() {
            for word in text.split_whitespace() {
                let (key, value) = word.split_once('=').unwrap_or((word, ""));
                pairs.push((key.to_owned(), value.to_owned()));
            }
        } else if let Some(table) = line.of_kind(Map(usize::MAX, AnyText)).named() {
            for (key, value) in table.entries() {
                let text = as_integer(&value).map(|n| n.to_string()).or_else(|| value.read());
                pairs.extend(text.map(|text| (key.to_owned(), text)));
            }
        }
        pairs.retain(|(key, value)| {
            let plain = |c: char| c.is_ascii_graphic() && !"#\"\\".contains(c);
            let word = !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            if !word || value.is_empty() || !value.chars().all(plain) {
                let setting = format!("{key}={value}");
                line.error(format!("holds {setting:?}"), "write Key=value, without spaces, quotes or `#`");
            } else if reserved.iter().any(|name| name.eq_ignore_ascii_case(key)) {
                line.error(format!("sets {key}, which ebbtide writes itself"), format!("remove {key}"));
            } else if !known.split(' ').any(|name| name.eq_ignore_ascii_case(key)) {
                let meant = closest(key, known.split(' '));
                let cure = meant.map_or("see slurm.conf(5) for the keys of this line".into(), |name| {
                    format!("did you mean {name}?")
                });
                line.error(format!("sets {key}, which Slurm does not know"), cure);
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
                    line.warn(format!("sets {key} again, to {last}"), format!("remove {key}={value}"))
                }
                None => conf.0.insert(0, (key, value)),
            }
        }
        Some(conf)
    }
}
