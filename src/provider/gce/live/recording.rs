//! `--record`: Google's replies, in the form that the client's tests replay, and fit to be published.
//!
//! No header and no request body is kept. Replies are cleaned only at the end, when every project's name and number is known.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::io::{self, Write};
use std::sync::Mutex;

use regex_lite::{Captures, Regex};
use reqwest::{Method, Url};
use serde_json::{Value, json};

const MAX_BYTES: usize = 32 << 20;
const PROJECT: &str = "example-project";
const PROJECT_NUMBER: &str = "123456789012";
/// Fields that may hold anything.
const WITHHELD: [&str; 8] = [
    "rawKey",
    "rsaEncryptedKey",
    "sha256",
    "nextPageToken",
    "pageToken",
    "ipv6Address",
    "externalIpv6",
    "dnsName",
];
/// The only metadata that the client reads.
const KEPT_METADATA: [&str; 2] = ["created-by", "instance-template"];

pub(crate) struct Recorder {
    project: String,
    /// Is in the name of every resource of the run.
    prefix: String,
    log: Mutex<Log>,
}

#[derive(Default)]
struct Log {
    claim: &'static str,
    exchanges: Vec<(&'static str, Exchange)>,
    seen: HashSet<Exchange>,
    bytes: usize,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Exchange {
    method: Method,
    url: Url,
    status: u16,
    body: String,
}

impl Recorder {
    pub(super) fn new(project: &str, prefix: &str) -> Recorder {
        Recorder { project: project.into(), prefix: prefix.into(), log: Mutex::default() }
    }

    pub(super) fn begin(&self, claim: &'static str) {
        self.log.lock().expect("no holder panics").claim = claim;
    }

    /// A poll that gets the same reply again is kept once.
    pub(in crate::provider::gce) fn note(&self, method: &Method, url: &Url, status: u16, body: &[u8]) {
        let body = String::from_utf8_lossy(body).into_owned();
        let exchange = Exchange { method: method.clone(), url: url.clone(), status, body };
        let log = &mut *self.log.lock().expect("no holder panics");
        if log.bytes <= MAX_BYTES && log.seen.insert(exchange.clone()) {
            log.bytes += exchange.body.len() + exchange.url.as_str().len();
            log.exchanges.push((log.claim, exchange));
        }
    }

    /// Returns the number of lines, and whether the limit cut the recording short.
    pub fn write(&self, to: &mut dyn Write) -> io::Result<(usize, bool)> {
        let log = self.log.lock().expect("no holder panics");
        let (mut cleaner, mut count) = (Cleaner::new(self, &log), 0);
        for (claim, Exchange { method, url, status, body }) in &log.exchanges {
            // A proxy's page is not Google's reply, and may say anything.
            let Ok(mut body) = serde_json::from_str::<Value>(body) else { continue };
            cleaner.value(&mut body);
            let source = format!("ebbtide-doctor:{}/{claim}", env!("CARGO_PKG_VERSION"));
            let (method, url) = (method.as_str(), cleaner.url(url));
            writeln!(
                to,
                "{}",
                json!({"source": source, "method": method, "url": url, "status": status, "body": body})
            )?;
            count += 1;
        }
        Ok((count, log.bytes > MAX_BYTES))
    }
}

struct Cleaner<'a> {
    prefix: &'a str,
    /// Each project's id or number that the exchanges name.
    projects: BTreeSet<String>,
    /// The operations that our own calls began.
    operations: BTreeSet<String>,
    addresses: BTreeMap<String, usize>,
    word: Regex,
    email: Regex,
    address: Regex,
    resource: Regex,
}

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("a valid pattern")
}

impl<'a> Cleaner<'a> {
    fn new(recorder: &'a Recorder, log: &Log) -> Cleaner<'a> {
        let named = pattern(
            r#"projects/([a-z0-9][a-z0-9.:-]*[a-z0-9])|(?i:project[a-z_]*)[\\"':= ]+(\d{6,})|(\d{6,})-compute@"#,
        );
        let mut projects = BTreeSet::from([recorder.project.clone()]);
        let mut operations = BTreeSet::new();
        for (_, exchange) in &log.exchanges {
            for found in named.captures_iter(&exchange.body).chain(named.captures_iter(exchange.url.path())) {
                projects.extend(found.iter().skip(1).flatten().map(|name| name.as_str().to_owned()));
            }
            let reply =
                serde_json::from_str::<Value>(&exchange.body).ok().filter(|_| exchange.method != Method::GET);
            operations.extend(reply.and_then(|reply| Some(reply["name"].as_str()?.to_owned())));
        }
        Cleaner {
            prefix: &recorder.prefix,
            projects,
            operations,
            addresses: BTreeMap::new(),
            word: pattern(r"[A-Za-z0-9]+(?:[.:-][A-Za-z0-9]+)*"),
            email: pattern(r"[A-Za-z0-9._%+-]+@[A-Za-z0-9.-]*[A-Za-z0-9]"),
            address: pattern(r"\b\d{1,3}(?:\.\d{1,3}){3}\b"),
            resource: pattern(
                r"\b(networks|subnetworks|images(?:/family)?|licenses|keyRings|cryptoKeys|reservations|organizations|folders)/([A-Za-z0-9_-]+)",
            ),
        }
    }

    fn url(&mut self, url: &Url) -> String {
        let mut clean = Url::parse("https://compute.googleapis.com").expect("a valid URL");
        clean.set_path(&self.text(url.path()));
        for (key, value) in url.query_pairs() {
            let value = if WITHHELD.contains(&&*key) { "withheld".into() } else { self.text(&value) };
            clean.query_pairs_mut().append_pair(&key, &value);
        }
        clean.into()
    }

    fn value(&mut self, value: &mut Value) {
        match value {
            Value::String(text) => *text = self.text(text),
            Value::Array(items) => {
                items.retain(|item| !self.is_foreign_operation(item));
                items.iter_mut().for_each(|item| self.value(item));
            }
            Value::Object(fields) => {
                let is_private_item = fields
                    .get("key")
                    .and_then(Value::as_str)
                    .is_some_and(|key| !KEPT_METADATA.contains(&key));
                for (key, mut field) in std::mem::take(fields) {
                    if field.is_string()
                        && (WITHHELD.contains(&key.as_str()) || (key == "value" && is_private_item))
                    {
                        field = "withheld".into();
                    }
                    self.value(&mut field);
                    fields.insert(self.text(&key), field);
                }
            }
            Value::Null | Value::Bool(_) | Value::Number(_) => {}
        }
    }

    /// A zone's list of operations also tells what everybody else does there.
    fn is_foreign_operation(&self, item: &Value) -> bool {
        let name = item["name"].as_str().unwrap_or_default();
        (name.starts_with("operation-") || item.get("operationType").is_some())
            && !self.operations.contains(name)
            && !item["targetLink"].as_str().is_some_and(|link| link.contains(self.prefix))
    }

    fn text(&mut self, text: &str) -> String {
        let text = self.email.replace_all(text, "user@example.com");
        let text =
            self.resource.replace_all(&text, |found: &Captures| match found[2].contains(self.prefix) {
                true => found[0].to_owned(),
                false => format!("{}/example", &found[1]),
            });
        let text = self.address.replace_all(&text, |found: &Captures| {
            let next = self.addresses.len() + 1;
            let number = *self.addresses.entry(found[0].to_owned()).or_insert(next);
            format!("10.0.{}.{}", (number >> 8) & 255, number & 255)
        });
        self.word
            .replace_all(&text, |found: &Captures| without_projects(&self.projects, &found[0]))
            .into_owned()
    }
}

/// Replaces each project that stands in `word` between separators, as in a host's name, the longest first.
fn without_projects(projects: &BTreeSet<String>, word: &str) -> String {
    let (mut clean, mut rest) = (String::new(), word);
    while !rest.is_empty() {
        let stands_first = |name: &&String| {
            rest.strip_prefix(name.as_str()).is_some_and(|after| !after.starts_with(char::is_alphanumeric))
        };
        let project = projects.iter().filter(stands_first).max_by_key(|name| name.len());
        let length =
            project.map_or_else(|| rest.find(['.', ':', '-']).map_or(rest.len(), |at| at + 1), String::len);
        clean += match project {
            Some(name) if name.bytes().all(|byte| byte.is_ascii_digit()) => PROJECT_NUMBER,
            Some(_) => PROJECT,
            None => &rest[..length],
        };
        rest = &rest[length..];
    }
    clean
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_recording_names_no_project_person_key_or_other_resource() {
        let recorder = Recorder::new("acme.com:fluid-lab", "doctor-abc123");
        let url = "https://compute-acme.p.googleapis.com/compute/v1/projects/acme.com:fluid-lab/zones/z/operations\
            ?filter=(user+%3D+%22ada%40acme.com%22)&pageToken=c2VjcmV0";
        let ours = json!({
            "name": "operation-1", "targetLink": "projects/acme.com:fluid-lab/zones/z/instances/doctor-abc123-0-p-0",
            "hostname": "n.c.host-net.internal", "networkIP": "172.16.9.9", "labels": {"host-net": "kept"},
            "subnetwork": "projects/host-net/regions/r/subnetworks/wind-tunnel",
            "diskEncryptionKey": {"kmsKeyName": "projects/vault-7/locations/l/keyRings/ring-a/cryptoKeys/key-b", "sha256": "c2VjcmV0"},
            "metadata": {"items": [
                {"key": "ssh-keys", "value": "ada:ssh-rsa AAAA"},
                {"key": "created-by", "value": "projects/987654321098/zones/z/instanceGroupManagers/doctor-abc123-0-p-flex-1"},
            ]},
            "message": "Denied to ada@acme.com for consumer 'project_number:555000111222' in host-net; 555000111222.",
        });
        let theirs =
            json!({"name": "operation-2", "targetLink": "projects/p2-other/zones/z/instances/payroll"});
        let body = json!({"items": [ours, theirs]}).to_string();
        for body in [body.as_str(), body.as_str(), "<html>acme proxy</html>"] {
            recorder.note(&Method::GET, &Url::parse(url).unwrap(), 200, body.as_bytes());
        }
        let mut written = Vec::new();
        assert_eq!(recorder.write(&mut written).unwrap(), (1, false));
        let text = String::from_utf8(written).unwrap();
        let private = "acme fluid ada: ada@ ada% host-net wind vault ring-a key-b c2Vj AAAA 98765 555000 172.16 payroll";
        for word in private.split(' ') {
            assert!(!text.contains(word), "{word} in {text}");
        }
        let item = &serde_json::from_str::<Value>(&text).unwrap()["body"]["items"][0];
        assert_eq!(item["targetLink"], "projects/example-project/zones/z/instances/doctor-abc123-0-p-0");
        assert_eq!(item["networkIP"], "10.0.0.1");
        let group = "projects/123456789012/zones/z/instanceGroupManagers/doctor-abc123-0-p-flex-1";
        assert_eq!(item["metadata"]["items"][1]["value"], group);
    }
}
