//! The policy's JSON Schema is derived from the loader, by offering it values and reading its complaints.
//!
//! After adding a key: `UPDATE_GOLDEN=1 cargo test --test commands schema`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use ebbtide::policy::{Diagnostic, Policy, PolicyError};
use serde_json::{Map, Value, json};

use super::ROOT;

const FILE: &str = "packaging/policy.schema.json";
/// Like no key, so the loader answers with all that it knows.
const STRANGE: &str = "qqqqqqqqqqqq";

/// A place in a policy, and a policy that leads the loader there.
#[derive(Clone)]
struct Place {
    policy: Value,
    pointer: String,
    dotted: String,
}

impl Place {
    fn with(&self, value: Value) -> Place {
        let mut place = self.clone();
        *place.policy.pointer_mut(&self.pointer).unwrap() = value;
        place
    }

    /// A key of the table that is here.
    fn key(&self, key: &str) -> Place {
        let mut policy = self.policy.clone();
        policy.pointer_mut(&self.pointer).unwrap()[key] = 0.into();
        let dotted = format!("{}.{key}", self.dotted).trim_start_matches('.').to_owned();
        Place { policy, pointer: format!("{}/{key}", self.pointer), dotted }
    }

    fn item(&self) -> Place {
        let Place { policy, pointer, dotted } = self.with(json!([0]));
        Place { policy, pointer: pointer + "/0", dotted: dotted + "[0]" }
    }

    fn errors(&self) -> Vec<Diagnostic> {
        let parsed = Policy::parse(Path::new(""), &toml::to_string(&self.policy).unwrap());
        parsed.map_or_else(|PolicyError(errors)| errors, |_| Vec::new())
    }

    /// What is said of this very place, as `cause | cure`.
    fn complaints(&self, value: Value) -> Vec<String> {
        let subject = if self.dotted.is_empty() { "the file ".into() } else { format!("`{}` ", self.dotted) };
        let about =
            |error: Diagnostic| Some(format!("{} | {}", error.cause.strip_prefix(&subject)?, error.cure));
        self.with(value).errors().into_iter().filter_map(about).collect()
    }

    fn schema(&self) -> Value {
        let samples = [
            ("boolean", json!(true)),
            ("integer", json!(1)),
            ("number", json!(1.5)),
            ("string", json!(STRANGE)),
            ("array", json!([])),
            ("object", json!({})),
        ];
        let is_taken =
            |sample: &Value| !self.complaints(sample.clone()).iter().any(|said| said.starts_with("must be"));
        let mut types: Vec<&str> =
            samples.iter().filter(|(_, sample)| is_taken(sample)).map(|(name, _)| *name).collect();
        let mut schema = if types.contains(&"object") { self.table() } else { json!({}) };
        if types.contains(&"array") {
            schema["items"] = self.item().schema();
        }
        let range = |said: &String| {
            let (least, most) = said.split_once("| use ")?.1.split_once(" to ")?;
            Some((least.parse::<Value>().ok()?, most.parse::<Value>().ok()?))
        };
        if let Some(range) = self.complaints(json!(-1)).iter().find_map(range) {
            (schema["minimum"], schema["maximum"]) = range;
        }
        if types.contains(&"number") {
            types.retain(|name| *name != "integer");
        }
        schema["type"] = if let [only] = types[..] { only.into() } else { types.into() };
        schema
    }

    fn table(&self) -> Value {
        let (mut properties, mut is_closed) = (Map::new(), false);
        for context in contexts(&self.dotted) {
            let table = self.with(context);
            let errors = table.key(STRANGE).errors();
            let unknown = errors.iter().find(|error| error.cause.ends_with(&format!("{STRANGE}`")));
            let listed = unknown.and_then(|error| error.cure.split_once("the keys here are "));
            is_closed |= listed.is_some();
            for key in listed.into_iter().flat_map(|(_, keys)| keys.split(", ")) {
                properties.entry(key).or_insert_with(|| table.key(key).schema());
            }
        }
        if !is_closed {
            return json!({ "additionalProperties": self.with(json!({})).key("a").schema() });
        }
        let lacked = |said: &String| Some(said.strip_prefix("has no `")?.split_once('`')?.0.to_owned());
        let required: Vec<String> = self.complaints(json!({})).iter().filter_map(lacked).collect();
        let mut schema = json!({ "properties": properties, "additionalProperties": false });
        if !required.is_empty() {
            schema["required"] = required.into();
        }
        schema
    }
}

/// What a table must hold for the loader to ask for all its keys, with the widest ranges.
fn contexts(dotted: &str) -> Vec<Value> {
    match dotted {
        "pool.a" => vec![json!({ "node_count_dynamic_max": 65_536 })],
        "pool.a.capacity[0]" => {
            vec![json!({ "kind": "reservation", "machine_type": "other" }), json!({ "kind": "flex-start" })]
        }
        _ => vec![json!({})],
    }
}

fn derived() -> String {
    let mut schema = Place { policy: json!({}), pointer: String::new(), dotted: String::new() }.table();
    schema["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    schema["title"] = "ebbtide's policy file".into();
    schema["type"] = "object".into();
    format!("{schema:#}\n")
}

#[test]
fn the_committed_schema_is_the_loaders() {
    let (file, derived) = (Path::new(ROOT).join(FILE), derived());
    if env::var_os("UPDATE_GOLDEN").is_some() {
        fs::write(&file, &derived).unwrap();
    }
    assert!(fs::read_to_string(file).unwrap() == derived, "{FILE} is stale; run this with UPDATE_GOLDEN=1");
}

#[test]
fn the_schema_accepts_every_example_and_refuses_a_typo() {
    const LIST_ERRORS: &str = "import json, sys, jsonschema
schema = json.loads(sys.argv[1])
jsonschema.Draft7Validator.check_schema(schema)
for policy in sys.argv[2:]:
    print([error.message for error in jsonschema.Draft7Validator(schema).iter_errors(json.loads(policy))])";
    let files = fs::read_dir(Path::new(ROOT).join("policies")).unwrap();
    let mut texts: Vec<String> =
        files.map(|file| fs::read_to_string(file.unwrap().path()).unwrap()).collect();
    let sound = texts.len();
    texts.extend(
        [("zones", "zone"), ("version = 1", "version = \"1\"")].map(|(from, to)| texts[0].replace(from, to)),
    );
    let python = env::var_os("EBBTIDE_TEST_PYTHON")
        .map_or(Path::new(ROOT).join("target/venv/bin/python"), PathBuf::from);
    let mut command = Command::new(python);
    command.args(["-c", LIST_ERRORS, &derived()]);
    let output = command
        .args(texts.iter().map(|text| json!(text.parse::<toml::Table>().unwrap()).to_string()))
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    let verdicts: Vec<bool> = said.lines().map(|line| line == "[]").collect();
    assert_eq!(
        verdicts,
        [vec![true; sound], vec![false; 2]].concat(),
        "{said}{}",
        String::from_utf8_lossy(&output.stderr)
    );
}
