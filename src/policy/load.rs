//! From a file's bytes to a [`Policy`]. The service, `check` and the simulator all come through here.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use toml::de::DeTable;

use super::table::{Report, Table};
use super::{Diagnostic, Policy, PolicyError, cluster, locate, machine};

const MAX_FILE_BYTES: u64 = 1 << 20;

/// A valid policy, and the settings in it that have no effect or are risky.
#[derive(Clone, Debug)]
pub struct Loaded {
    pub policy: Policy,
    pub warnings: Vec<Diagnostic>,
}

impl Policy {
    pub fn load(file: &Path) -> Result<Loaded, PolicyError> {
        Policy::from_text_of(file, &Policy::text_of(file)?)
    }

    pub(crate) fn text_of(file: &Path) -> Result<String, PolicyError> {
        read_text(file).map_err(|error| unreadable(file, &error))
    }

    /// What [`Policy::load`] would give if the file held this text.
    pub(crate) fn from_text_of(file: &Path, text: &str) -> Result<Loaded, PolicyError> {
        let redirect = locate::Redirect::beside(file).map_err(|error| unreadable(file, &error))?;
        parse(file, text, redirect.as_ref(), false)
    }

    /// For a policy that has been in force. The first release ran on settings that are now refused.
    pub(crate) fn from_earlier_text_of(file: &Path, text: &str) -> Result<Loaded, PolicyError> {
        let redirect = locate::Redirect::beside(file).map_err(|error| unreadable(file, &error))?;
        parse(file, text, redirect.as_ref(), true)
    }

    /// The policy, if its only errors are machine types that are not built in. Those have no vCPUs.
    pub(crate) fn with_unknown_machines(file: &Path) -> Option<Policy> {
        let redirect = locate::Redirect::beside(file).ok()?;
        let (loaded, errors) = read(file, &read_text(file).ok()?, redirect.as_ref(), false);
        errors.iter().all(|error| error.cause.ends_with(machine::NOT_BUILT_IN)).then_some(loaded?.policy)
    }

    /// `file` only names the text in messages.
    pub fn parse(file: &Path, text: &str) -> Result<Loaded, PolicyError> {
        parse(file, text, None, false)
    }
}

fn unreadable(file: &Path, error: &io::Error) -> PolicyError {
    let cure = match error.kind() {
        io::ErrorKind::NotFound => "name the file with --policy or EBBTIDE_POLICY; policies/ has examples",
        io::ErrorKind::InvalidData => "save it as UTF-8 text",
        _ => "give a readable policy file of at most 1 MiB",
    };
    let cause = format!("cannot be read: {error}");
    PolicyError(vec![Diagnostic { file: file.to_owned(), line: None, cause, cure: cure.to_owned() }])
}

pub(super) fn read_text(file: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(file)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, "it is over the limit of 1 MiB"));
    }
    String::from_utf8(bytes).map_err(|_| io::Error::new(io::ErrorKind::InvalidData, "it is not UTF-8"))
}

fn parse(
    file: &Path,
    text: &str,
    redirect: Option<&locate::Redirect>,
    was_in_force: bool,
) -> Result<Loaded, PolicyError> {
    match read(file, text, redirect, was_in_force) {
        (Some(loaded), errors) if errors.is_empty() => Ok(loaded),
        (_, errors) => Err(PolicyError(errors)),
    }
}

/// What the text says, if it is TOML, and its errors.
fn read(
    file: &Path,
    text: &str,
    redirect: Option<&locate::Redirect>,
    was_in_force: bool,
) -> (Option<Loaded>, Vec<Diagnostic>) {
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let mut report = Report::new(file, &text);
    report.was_in_force = was_in_force;
    let (document, syntax_errors) = DeTable::parse_recoverable(&text);
    for error in &syntax_errors {
        let offset = error.span().map_or(0, |span| span.start);
        report.error(offset, format!("not valid TOML: {}", error.message()), "correct this line");
    }
    // What a broken file seems to say would only mislead.
    let policy = syntax_errors.is_empty().then(|| {
        let root = Table::root(&report, document.get_ref());
        cluster::read(root, redirect, format!("{:08x}", crc32c::crc32c(text.as_bytes())))
    });
    let mut errors = report.errors.take();
    errors.sort_by_key(|error| error.line);
    errors.dedup_by(|a, b| a == b || (policy.is_none() && a.line == b.line));
    (policy.map(|policy| Loaded { policy, warnings: report.warnings.take() }), errors)
}
