//! A scenario file: a policy, a cloud and jobs, and named variants that change some of it.
//!
//! A variant's tables are merged into the file's, key by key. Anything else, a list included, replaces.

use std::io::Read;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;
use toml::{Table, Value};

use super::cluster::{Scheduler, Settings};
use super::job::Trace;
use super::simulation::Setup;
use super::trace::{self, Options};
use super::workload::{self, Workload};
use crate::policy::{Diagnostic, Loaded, Policy};
use crate::world::{CloudFile, line_of};

const MAX_FILE_BYTES: u64 = 4 << 20;
const MAX_VARIANTS: usize = 64;

/// Each names the file and the cause.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct InputError(String);

fn blame(file: &Path, cause: impl std::fmt::Display) -> InputError {
    InputError(format!("{}: {}", file.display(), cause.to_string().trim_end()))
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Keys {
    /// A path or a table, as is `cloud`.
    policy: Option<Value>,
    cloud: Option<Value>,
    trace: Option<PathBuf>,
    columns: Option<String>,
    timezone: Option<String>,
    workload: Option<Workload>,
    scheduler: Scheduler,
    cores_per_node: Option<NonZeroU32>,
    seed: Option<u64>,
    slurm: Settings,
}

/// What the command line gives. Each replaces what a scenario file says.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    pub policy: Option<PathBuf>,
    pub cloud: Option<PathBuf>,
    pub trace: Option<PathBuf>,
    pub trace_options: Options,
    pub scheduler: Option<Scheduler>,
    pub cores_per_node: Option<NonZeroU32>,
    pub seed: Option<u64>,
}

pub struct Variant {
    /// Empty if the file has no variants.
    pub name: String,
    pub setup: Setup,
    pub warnings: Vec<Diagnostic>,
}

/// The runs that a scenario file describes, in its order. With no file, the overrides describe one.
pub fn load(file: Option<&Path>, overrides: &Overrides) -> Result<Vec<Variant>, InputError> {
    let table = file.map(read_table).transpose()?.unwrap_or_default();
    expand(file.unwrap_or(Path::new("")), table, overrides)
}

fn read_table(file: &Path) -> Result<Table, InputError> {
    let mut text = String::new();
    std::fs::File::open(file)
        .and_then(|open| open.take(MAX_FILE_BYTES + 1).read_to_string(&mut text))
        .map_err(|error| {
            blame(file, format!("cannot be read as TOML: {error}; a job history goes after --trace"))
        })?;
    if text.len() as u64 > MAX_FILE_BYTES {
        return Err(blame(file, format!("it is over the limit of {} MiB", MAX_FILE_BYTES >> 20)));
    }
    // The library's own text quotes the line, however long it is.
    text.parse().map_err(|error| {
        let (line, cause) = (line_of(&error, &text), error.message());
        blame(file, format!("line {line}: {cause}. It must be TOML; a job history goes after --trace"))
    })
}

fn expand(file: &Path, mut base: Table, overrides: &Overrides) -> Result<Vec<Variant>, InputError> {
    let unnamed = || Table::from_iter([(String::new(), Value::Table(Table::new()))]);
    let changes = match base.remove("variant") {
        None => unnamed(),
        Some(Value::Table(changes)) if (1..=MAX_VARIANTS).contains(&changes.len()) => changes,
        Some(_) => {
            return Err(blame(file, format!("give 1 to {MAX_VARIANTS} variants, each as [variant.NAME]")));
        }
    };
    for (key, path) in [("policy", &overrides.policy), ("cloud", &overrides.cloud)] {
        if path.is_some() {
            base.remove(key);
        }
    }
    let mut reader = Reader { file, overrides, traces: Vec::new() };
    let read = |(name, change): (String, Value)| {
        let setup = reader.variant(base.clone(), change);
        let (setup, warnings) = setup.map_err(|error| match name.as_str() {
            "" => error,
            _ => InputError(format!("variant `{name}`: {error}")),
        })?;
        Ok(Variant { name, setup, warnings })
    };
    changes.into_iter().map(read).collect()
}

fn merge(base: &mut Table, change: Table) {
    for (key, value) in change {
        match (base.get_mut(&key), value) {
            (Some(Value::Table(inner)), Value::Table(change)) => merge(inner, change),
            (_, value) => drop(base.insert(key, value)),
        }
    }
}

struct Reader<'a> {
    file: &'a Path,
    overrides: &'a Overrides,
    /// Variants share a trace, which is read once.
    traces: Vec<(PathBuf, Arc<Trace>)>,
}

impl Reader<'_> {
    fn beside(&self, path: impl AsRef<Path>) -> PathBuf {
        self.file.parent().unwrap_or(Path::new("")).join(path)
    }

    /// The file that `value` or else the command line names.
    fn path(&self, value: Option<&Value>, given: Option<&PathBuf>) -> Option<PathBuf> {
        value.map_or(given.cloned(), |value| value.as_str().map(|path| self.beside(path)))
    }

    fn variant(&mut self, mut table: Table, change: Value) -> Result<(Setup, Vec<Diagnostic>), InputError> {
        let (file, overrides) = (self.file, self.overrides);
        let Value::Table(change) = change else {
            return Err(blame(file, "write it as a table, [variant.NAME]"));
        };
        for (key, given) in [("policy", &overrides.policy), ("cloud", &overrides.cloud)] {
            let patched = change.get(key).is_some_and(Value::is_table);
            if let Some(path) = self.path(table.get(key), given.as_ref()).filter(|_| patched) {
                table.insert(key.to_owned(), Value::Table(read_table(&path)?));
            }
        }
        merge(&mut table, change);
        let keys: Keys = table.try_into().map_err(|error| blame(file, error))?;
        let Loaded { policy, warnings } = self.policy(keys.policy.as_ref())?;
        let mut cloud = match (self.path(keys.cloud.as_ref(), overrides.cloud.as_ref()), &keys.cloud) {
            (Some(path), _) => CloudFile::load(path).map_err(|error| InputError(error.to_string()))?,
            (None, Some(inline)) => {
                inline.clone().try_into().map_err(|error| blame(file, format!("cloud: {error}")))?
            }
            (None, None) => CloudFile::default(),
        };
        cloud.seed = overrides.seed.or(keys.seed).unwrap_or(cloud.seed);
        let setup = Setup {
            policy: Arc::new(policy),
            trace: self.jobs(&keys, cloud.seed)?,
            cloud,
            scheduler: overrides.scheduler.unwrap_or(keys.scheduler),
            slurm: keys.slurm,
            cores_per_node: overrides.cores_per_node.or(keys.cores_per_node).map(NonZeroU32::get),
        };
        Ok((setup, warnings))
    }

    fn policy(&self, value: Option<&Value>) -> Result<Loaded, InputError> {
        let loaded = match (self.path(value, self.overrides.policy.as_ref()), value) {
            (Some(path), _) => Policy::load(&path),
            (None, Some(Value::Table(inline))) => {
                // The lines are those of the merged text, which nobody sees; each cause names its key.
                let unplace = |all: &mut Vec<Diagnostic>| all.iter_mut().for_each(|one| one.line = None);
                let mut loaded = Policy::parse(self.file, &inline.to_string());
                match &mut loaded {
                    Ok(loaded) => unplace(&mut loaded.warnings),
                    Err(error) => unplace(&mut error.0),
                }
                loaded
            }
            (None, _) => {
                return Err(blame(self.file, "it has no policy; add policy = \"FILE\" or a [policy] table"));
            }
        };
        loaded.map_err(|error| InputError(error.to_string()))
    }

    fn jobs(&mut self, keys: &Keys, seed: u64) -> Result<Arc<Trace>, InputError> {
        let path = match (&self.overrides.trace, &keys.trace, &keys.workload) {
            (Some(path), ..) => path.clone(),
            (None, Some(path), None) => self.beside(path),
            (None, None, Some(workload)) => {
                return workload::generate(workload, seed)
                    .map(Arc::new)
                    .map_err(|error| blame(self.file, error));
            }
            (None, ..) => return Err(blame(self.file, "give either trace = \"FILE\" or a [workload] table")),
        };
        if let Some((_, trace)) = self.traces.iter().find(|(known, _)| *known == path) {
            return Ok(trace.clone());
        }
        let given = self.overrides.trace_options.clone();
        let columns = given.columns.or_else(|| keys.columns.clone());
        let options =
            Options { columns, timezone: given.timezone.or_else(|| keys.timezone.clone()), ..given };
        let trace = Arc::new(trace::read(&path, &options).map_err(|error| blame(&path, error))?);
        self.traces.push((path, trace.clone()));
        Ok(trace)
    }
}
