//! Each VM's metadata server, at `/vm/NAME/computeMetadata/v1/`, and the guest attributes written to it.
//!
//! So `GCE_METADATA_HOST=127.0.0.1:PORT/vm/NAME` selects a VM. Its instance id may stand for `NAME`.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use axum::extract::Query;
use axum::response::{IntoResponse, Response};
use http::request::Parts;
use http::{Method, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};

use super::call::{Call, url};
use super::cloud::{Cloud, Payload};
use super::console::Console;
use super::errors::{Problem, Reply};
use super::front::{Front, Inner};
use super::power::Power;
use super::wire::{items, public_id};
use crate::time::{Span, Time};
use crate::world::{Vm, VmId, Zone};

const MAX_VALUE_BYTES: usize = 256 << 10;
const MAX_KEY_BYTES: usize = 128;
const MAX_ATTRIBUTES: usize = 256;
const LONGEST_POLL: Duration = Duration::from_secs(3600);
/// Google's limits on one VM's guest attribute queries.
const RATES: [(usize, Span); 2] = [(3, Span::from_secs(1)), (10, Span::from_mins(1))];

const DISABLED: &str = "Guest attributes endpoint access is disabled.";

pub type Servers = BTreeMap<VmId, Server>;

/// What a VM's metadata server holds beyond the VM's properties. It lasts as long as the VM.
#[derive(Default)]
pub struct Server {
    pub preempted: bool,
    pub console: Option<Console>,
    /// Items set since the VM was made.
    items: BTreeMap<String, String>,
    attributes: BTreeMap<(String, String), String>,
    queries: VecDeque<Time>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SetItem {
    #[serde(rename = "kind")]
    _kind: String,
    vm: String,
    key: String,
    value: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Parameters {
    recursive: bool,
    wait_for_change: bool,
    last_etag: Option<String>,
    timeout_sec: Option<u64>,
}

type Answer = Result<String, (StatusCode, &'static str)>;
const NOT_FOUND: Answer = Err((StatusCode::NOT_FOUND, "Not found"));

pub async fn answer(front: &Front, arrived: Time, request: &Parts, body: &[u8]) -> Response {
    let parts = request.uri.path().trim_start_matches("/vm/").split_once("/computeMetadata/v1/");
    let found = parts.and_then(|(vm, path)| Some((front.lock().cloud.powered_vm(vm)?, path)));
    let flavoured = request.headers.get("metadata-flavor").is_some_and(|flavour| flavour == "Google");
    let answer = match (found, Query::<Parameters>::try_from_uri(&request.uri)) {
        _ if !flavoured => {
            Err((StatusCode::FORBIDDEN, "Missing required header \"Metadata-Flavor\": \"Google\""))
        }
        (None, _) => Err((StatusCode::SERVICE_UNAVAILABLE, "No such VM is running")),
        (_, Err(_)) => Err((StatusCode::BAD_REQUEST, "Bad query")),
        (Some((_, "instance/service-accounts/default/token")), _) => return front.token(arrived, request),
        (Some((id, path)), Ok(Query(parameters))) => match path.strip_prefix("instance/guest-attributes/") {
            Some(key) => {
                front.act(|inner, now| inner.cloud.guest_attribute(now, id, &request.method, key, body))
            }
            None if request.method == Method::GET => poll(front, id, path, &parameters).await,
            None => Err((StatusCode::METHOD_NOT_ALLOWED, "Method not allowed")),
        },
    };
    let (status, text) =
        answer.map_or_else(|(status, why)| (status, why.into()), |text| (StatusCode::OK, text));
    front.log(arrived, request, status.as_u16());
    (status, [("metadata-flavor", "Google".into()), ("etag", etag(&text))], text).into_response()
}

async fn poll(front: &Front, id: VmId, path: &str, parameters: &Parameters) -> Answer {
    let read = |inner: &Inner| inner.cloud.item(id, path, parameters.recursive);
    let first = read(&front.lock())?;
    if !parameters.wait_for_change {
        return Ok(first);
    }
    let last = parameters.last_etag.clone().unwrap_or_else(|| etag(&first));
    let longest = parameters.timeout_sec.map_or(LONGEST_POLL, Duration::from_secs).min(LONGEST_POLL);
    front.until(longest, |inner| !read(inner).is_ok_and(|text| etag(&text) == last)).await;
    read(&front.lock())
}

fn etag(text: &str) -> String {
    format!("{:016x}", crc32c::crc32c(text.as_bytes()))
}

impl Cloud {
    pub fn powered_vm(&self, name_or_id: &str) -> Option<VmId> {
        let named = |vm: &Vm<Payload>| match name_or_id.parse::<u64>() {
            Ok(id) => public_id(vm.id.0) == id,
            Err(_) => self.world.text(vm.name) == name_or_id,
        };
        let mut vms = self.servers.keys().filter_map(|&id| self.world.vm(id));
        vms.find(|vm| self.supply.of(vm.id) != Power::Off && named(vm)).map(|vm| vm.id)
    }

    fn item(&self, id: VmId, path: &str, recursive: bool) -> Answer {
        let Some((vm, server)) = self.world.vm(id).zip(self.servers.get(&id)) else { return NOT_FOUND };
        Ok(match path {
            "instance/name" | "instance/hostname" => self.world.text(vm.name).into(),
            "instance/id" => public_id(id.0).to_string(),
            "instance/zone" => format!("projects/0/zones/{}", self.world.zone_name(vm.zone)),
            "instance/network-interfaces/0/ip" => {
                return vm.address.map_or(NOT_FOUND, |ip| Ok(ip.to_string()));
            }
            "instance/preempted" => if server.preempted { "TRUE" } else { "FALSE" }.into(),
            "instance/attributes/" if recursive => json!(server.items(vm)).to_string(),
            "instance/attributes/" => server.items(vm).keys().map(|key| format!("{key}\n")).collect(),
            _ => {
                let value =
                    path.strip_prefix("instance/attributes/").and_then(|key| server.items(vm).remove(key));
                return value.map_or(NOT_FOUND, |value| Ok(value.into()));
            }
        })
    }

    pub fn set_item(&mut self, SetItem { vm, key, value, .. }: SetItem) -> anyhow::Result<()> {
        let server = self.powered_vm(&vm).and_then(|id| self.servers.get_mut(&id));
        let server = server.ok_or_else(|| anyhow::anyhow!("no VM named {vm:?} is running"))?;
        anyhow::ensure!(server.items.len() < MAX_ATTRIBUTES, "a VM takes at most {MAX_ATTRIBUTES} items");
        anyhow::ensure!(key.len() <= MAX_KEY_BYTES && value.len() <= MAX_VALUE_BYTES, "the item is too long");
        server.items.insert(key, value);
        Ok(())
    }

    fn guest_attribute(&mut self, now: Time, id: VmId, method: &Method, path: &str, body: &[u8]) -> Answer {
        let Some((vm, server)) = self.world.vm(id).zip(self.servers.get_mut(&id)) else { return NOT_FOUND };
        if !server.has_guest_attributes(vm) {
            return Err((StatusCode::FORBIDDEN, DISABLED));
        }
        if !server.admit(now) {
            return Err((StatusCode::TOO_MANY_REQUESTS, "Too many requests."));
        }
        let fits = |part: &str| (1..=MAX_KEY_BYTES).contains(&part.len()) && !part.contains('/');
        let Some((namespace, key)) =
            path.split_once('/').filter(|(namespace, key)| fits(namespace) && fits(key))
        else {
            return Err((StatusCode::BAD_REQUEST, "Give a namespace and a key."));
        };
        let (key, attributes) = ((namespace.to_owned(), key.to_owned()), &mut server.attributes);
        let room = body.len() <= MAX_VALUE_BYTES
            && (attributes.len() < MAX_ATTRIBUTES || attributes.contains_key(&key));
        match (method.as_str(), std::str::from_utf8(body)) {
            ("GET", _) => attributes.get(&key).cloned().map_or(NOT_FOUND, Ok),
            ("DELETE", _) => attributes.remove(&key).map_or(NOT_FOUND, |_| Ok(String::new())),
            ("PUT", Ok(value)) if room => {
                attributes.insert(key, value.into());
                Ok(String::new())
            }
            _ => Err((StatusCode::BAD_REQUEST, "PUT at most 256 KiB of UTF-8.")),
        }
    }
}

impl Call<'_> {
    pub fn guest_attributes(&mut self, zone: Zone, name: &str) -> Reply {
        let (id, missing) = (self.find_vm(zone, name)?.id, || Problem::not_found(self.path));
        let [variable, path] = ["variableKey", "queryPath"].map(|key| self.parameter(key).map(String::from));
        let (vm, server) = self.world.vm(id).zip(self.servers.get_mut(&id)).ok_or_else(missing)?;
        if !server.has_guest_attributes(vm) {
            return Err(Problem::new(400, "badRequest", DISABLED.into()));
        } else if !server.admit(self.now) {
            return Err(Problem::new(403, "rateLimitExceeded", "Too many guest attribute queries.".into()));
        }
        let link = url(self.path);
        let mut reply = json!({"kind": "compute#guestAttributes", "selfLink": link});
        let wanted = variable.as_deref().or(path.as_deref()).unwrap_or_default();
        let (namespace, key) = wanted.split_once('/').unwrap_or((wanted, ""));
        let mut found = server
            .attributes
            .iter()
            .filter(|((its_namespace, its_key), _)| {
                (wanted.is_empty() || its_namespace == namespace)
                    && (key.is_empty() && variable.is_none() || its_key == key)
            })
            .peekable();
        let first = found.peek().ok_or_else(missing)?.1;
        if variable.is_some() {
            (reply["variableKey"], reply["variableValue"]) = (json!(wanted), json!(first));
        } else {
            let found = found
                .map(|((namespace, key), value)| json!({"namespace": namespace, "key": key, "value": value}));
            (reply["queryPath"], reply["queryValue"]) =
                (json!(wanted), json!({"items": Value::from_iter(found)}));
        }
        Ok(reply)
    }
}

impl Server {
    fn items<'a>(&'a self, vm: &'a Vm<Payload>) -> BTreeMap<&'a str, &'a str> {
        let pair =
            |item: &'a Value| Some((item["key"].as_str()?, item["value"].as_str().unwrap_or_default()));
        let first = items(&vm.payload["properties"]["metadata"]["items"]).iter().filter_map(pair);
        first.chain(self.items.iter().map(|(key, value)| (key.as_str(), value.as_str()))).collect()
    }

    fn has_guest_attributes(&self, vm: &Vm<Payload>) -> bool {
        self.items(vm).get("enable-guest-attributes").is_some_and(|value| value.eq_ignore_ascii_case("true"))
    }

    /// Queries from inside and outside the VM count together, the stricter reading of Google's limit.
    fn admit(&mut self, now: Time) -> bool {
        self.queries.retain(|&at| now - at < Span::from_mins(1));
        let within = |span| self.queries.iter().filter(|&&at| now - at < span).count();
        let admitted = RATES.iter().all(|&(most, span)| within(span) < most);
        self.queries.extend(admitted.then_some(now));
        admitted
    }
}
