//! Reading one YAML file, within limits that a real one never meets.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use encoding_rs_io::DecodeReaderBytes;
use serde_json::{Map, Value};
use serde_saphyr::NonFiniteFloatPolicy;
use serde_saphyr::options::AliasLimits;

use super::ImportError;

const MAX_BYTES: u64 = 4 << 20;
const MAX_NESTING: usize = 32;
const MAX_ALIASES: usize = 1000;
/// Of the file, and again of what its aliases stand for.
const MAX_VALUES: usize = 200_000;

/// The mapping that the file holds.
pub(super) fn read(file: &Path) -> Result<Map<String, Value>, ImportError> {
    let refuse = |cause: String| ImportError(vec![format!("{}: {cause}", file.display())]);
    let mut text = String::new();
    File::open(file)
        .and_then(|opened| DecodeReaderBytes::new(opened).take(MAX_BYTES + 1).read_to_string(&mut text))
        .map_err(|error| refuse(format!("cannot be read: {error}; give a readable YAML file in UTF-8")))?;
    if text.len() as u64 > MAX_BYTES {
        return Err(refuse(format!("is over the limit of {} MiB", MAX_BYTES >> 20)));
    }
    match parse(text.trim_start_matches('\u{feff}')).map_err(refuse)? {
        Value::Object(mapping) => Ok(mapping),
        _ => Err(refuse("holds no YAML mapping; give the Toolkit's config.yaml, or a blueprint".into())),
    }
}

pub(super) fn parse(text: &str) -> Result<Value, String> {
    let mut alias_limits = AliasLimits::default();
    alias_limits.max_total_replayed_events = MAX_VALUES;
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_depth: MAX_NESTING,
            max_aliases: MAX_ALIASES,
            max_nodes: MAX_VALUES,
            max_total_scalar_bytes: 2 * MAX_BYTES as usize,
            enforce_alias_anchor_ratio: false,
        },
        alias_limits: alias_limits,
        strict_booleans: true,
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        with_snippet: false,
    };
    serde_saphyr::from_str_with_options(text, options).map_err(|error| {
        let said = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
        format!("cannot be read as YAML: {said} (the limits are {MAX_NESTING} levels, {MAX_ALIASES} aliases and {MAX_VALUES} values)")
    })
}
