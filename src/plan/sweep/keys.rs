//! `--sweep KEY=a,b`: the values of one key of the policy, the cloud file or the scenario.

use std::fmt;
use std::str::FromStr;

use toml::{Table, Value};

use super::MAX_RUNS;

const MAX_COUNT: u32 = 65_536;

/// Node counts, as `4`, `0..64`, `0..64:8` or a list of those. Both ends of a range are in it.
#[derive(Clone, Debug, PartialEq)]
pub struct Counts(pub Vec<u32>);

fn range(text: &str) -> Option<impl Iterator<Item = u32> + use<>> {
    let number = |text: &str| text.trim().parse().ok().filter(|number| *number <= MAX_COUNT);
    let (ends, step) = text.split_once(':').unwrap_or((text, "1"));
    let (low, high) = ends.split_once("..").unwrap_or((ends, ends));
    let (low, high, step): (u32, u32, u32) =
        (number(low)?, number(high.trim_start_matches('='))?, number(step)?);
    (low <= high && step > 0).then(|| (low..=high).step_by(step as usize))
}

impl FromStr for Counts {
    type Err = String;

    fn from_str(text: &str) -> Result<Counts, String> {
        let mut counts = std::collections::BTreeSet::new();
        for part in text.split(',') {
            let cure =
                || format!("write counts from 0 to {MAX_COUNT}, lowest first, as 0..64, 0..64:8 or 0,4,16");
            counts.extend(range(part).ok_or_else(cure)?);
        }
        Ok(Counts(counts.into_iter().collect()))
    }
}

/// One key with one value.
#[derive(Clone, Debug)]
pub struct Setting {
    /// As the user wrote it.
    pub key: String,
    /// From the top of a scenario. `*` is every pool.
    path: Vec<String>,
    pub value: Value,
}

#[derive(Clone, Debug)]
pub struct Sweep(Vec<Setting>);

/// Splits at the commas that are in no list, table or quotes.
fn split(text: &str) -> Vec<&str> {
    let (mut depth, mut quote) = (0, None);
    let is_boundary = |c: char| {
        match (quote, c) {
            (None, '"' | '\'') => quote = Some(c),
            (None, '[' | '{') => depth += 1,
            (None, ']' | '}') => depth -= 1,
            (Some(open), _) if open == c => quote = None,
            _ => {}
        }
        c == ',' && depth == 0 && quote.is_none()
    };
    text.split(is_boundary).map(str::trim).collect()
}

fn path_of(key: &str) -> Vec<String> {
    let key = if key == "idle" { "idle_timeout" } else { key };
    let prefix = match key.split('.').next().unwrap_or_default() {
        "policy" | "cloud" | "slurm" | "workload" | "scheduler" | "cores_per_node" | "seed" => "",
        "pool" | "partition" => "policy.",
        "timing" | "faults" | "limits" | "stock" | "quota" | "reservation" | "event" => "cloud.",
        _ => "policy.pool.*.",
    };
    format!("{prefix}{key}").split('.').map(str::to_owned).collect()
}

impl FromStr for Sweep {
    type Err = String;

    fn from_str(text: &str) -> Result<Sweep, String> {
        let cure = "write KEY=VALUE,VALUE,…, such as idle_timeout=1m,5m or cloud.timing.boot=30s,2m";
        let (key, list) =
            text.split_once('=').filter(|(key, _)| !key.split('.').any(str::is_empty)).ok_or(cure)?;
        let mut values = Vec::new();
        for part in split(list) {
            match part.parse() {
                _ if part.is_empty() => return Err(cure.into()),
                Ok(value) => values.push(value),
                Err(_) if part.contains("..") && part.starts_with(|c: char| c.is_ascii_digit()) => {
                    values.extend(part.parse::<Counts>()?.0.into_iter().map(Value::from));
                }
                Err(_) => values.push(part.into()),
            }
            if values.len() > MAX_RUNS {
                return Err(format!(
                    "that is over the limit of {MAX_RUNS} values; take steps, as in 0..64:8"
                ));
            }
        }
        let setting = |value| Setting { key: key.to_owned(), path: path_of(key), value };
        Ok(Sweep(values.into_iter().map(setting).collect()))
    }
}

/// Every way to take one value from each sweep, or `None` if there are over `most`.
pub fn combinations(sweeps: &[Sweep], most: usize) -> Option<Vec<Vec<Setting>>> {
    sweeps
        .iter()
        .try_fold(1usize, |count, sweep| count.checked_mul(sweep.0.len()))
        .filter(|count| *count <= most)?;
    Some(sweeps.iter().fold(vec![Vec::new()], |rows, Sweep(settings)| {
        let extend = |row: &Vec<Setting>| {
            settings.iter().map(|one| [&row[..], std::slice::from_ref(one)].concat()).collect::<Vec<_>>()
        };
        rows.iter().flat_map(extend).collect()
    }))
}

impl Setting {
    /// The key of the scenario that it is in.
    pub fn top(&self) -> &str {
        &self.path[0]
    }

    pub fn reaches_into(&self, file: &str) -> bool {
        self.path.len() > 1 && self.path[0] == file
    }

    pub fn apply(&self, scenario: &mut Table) -> Result<(), String> {
        let top = scenario.entry(&self.path[0]).or_insert(Table::new().into());
        set(top, &self.path[1..], &self.value).map_err(|cause| format!("--sweep {}: {cause}", self.key))
    }
}

fn set(place: &mut Value, path: &[String], value: &Value) -> Result<(), String> {
    let Some((key, rest)) = path.split_first() else {
        *place = value.clone();
        return Ok(());
    };
    match place {
        Value::Table(pools) if key == "*" => {
            pools.iter_mut().try_for_each(|(_, pool)| set(pool, rest, value))
        }
        Value::Table(table) if table.is_empty() && key.parse::<usize>().is_ok() => {
            Err("there is no such list; add its entries to the file first".into())
        }
        Value::Table(table) => set(table.entry(key).or_insert(Table::new().into()), rest, value),
        Value::Array(list) => {
            let count = list.len();
            let item = key.parse().ok().and_then(|index: usize| list.get_mut(index));
            set(
                item.ok_or(format!("`{key}` is not in a list of {count}; give a position, counting from 0"))?,
                rest,
                value,
            )
        }
        _ => Err(format!("what comes before `{key}` is a single value; sweep that as a whole")),
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.value {
            Value::String(text) => write!(f, "{}={text}", self.key),
            value => write!(f, "{}={value}", self.key),
        }
    }
}
