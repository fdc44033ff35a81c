//! An emulator with a client for cluster `hpc`, whose one pool is `a`.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ebbtide::cloud::FailureClass;
use ebbtide::emulator::{self, Config, TemplateSeed};
use ebbtide::gce::{Attempt, Client, Create, Options, Outcome, Vm};
use ebbtide::machines::Capacity;
use ebbtide::policy::Policy;
use ebbtide::time::{Span, Time};
use ebbtide::world::CloudFile;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

pub const ZONE: &str = "us-central1-a";
pub const DEADLINE: Duration = Duration::from_secs(60);
/// Queued flex-start requests wait for a `grant` event.
const TIMING: &str =
    r#"timing = { provision = "20ms", boot = "0s", delete = "20ms", operation = "5ms", flex_wait = "1h" }"#;

pub const CPU: &str = "machine_type = 'c2-standard-8'\nzones = ['us-central1-a']\n";
pub const H4D: &str = "machine_type = 'h4d-standard-192'\nzones = ['us-central1-a']\n";

pub struct Rig {
    pub url: String,
    pub policy: Arc<Policy>,
    pub client: Client,
    http: reqwest::Client,
}

/// A create or a follow in progress.
pub struct Pending {
    pub withdraw: watch::Sender<bool>,
    task: JoinHandle<Outcome>,
}

impl Pending {
    pub async fn outcome(self) -> Outcome {
        timeout(DEADLINE, self.task).await.unwrap().unwrap()
    }

    pub async fn crash(self) {
        self.task.abort();
        assert!(self.task.await.unwrap_err().is_cancelled());
    }
}

/// `pool` is the rest of the pool's table, and may be followed by other tables.
pub fn policy(url: &str, pool: &str) -> Arc<Policy> {
    let unlimited =
        "[cloud.calls_per_minute]\nwrites = 0\nreads = 0\nlists = 0\noperation_reads = 0\nheavy_reads = 0";
    let rates = if pool.contains("calls_per_minute") { "" } else { unlimited };
    let text = format!(
        "version = 1\ncluster = 'hpc'\n[cloud]\nproject = 'lab'\nendpoint = '{url}'\npoll_interval = '100ms'\n\
         {rates}\n[pool.a]\ninstance_template = 't'\nnode_count_dynamic_max = 256\n{pool}"
    );
    Arc::new(Policy::parse("test.toml".as_ref(), &text).unwrap().policy)
}

/// A client that gives up on an outage soon.
pub fn hasty(policy: Arc<Policy>, metadata_endpoint: &str) -> Client {
    let patience = Duration::from_millis(200);
    let metadata_endpoint = Some(metadata_endpoint.to_owned());
    let options = Options { metadata_endpoint, retry_outage_for: patience, retry_throttled_for: patience };
    Client::with_options(policy, options).unwrap()
}

impl Rig {
    pub async fn start(pool: &str, cloud_file: &str) -> Rig {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let policy = policy(&url, pool);
        let pool = &policy.pools[0];
        let template = TemplateSeed {
            name: "t".into(),
            machine_type: pool.machine_type.clone(),
            machine: pool.machine,
            rdma_zone: None,
        };
        let cloud = CloudFile::parse(&format!("{TIMING}\n{cloud_file}"), "test").unwrap();
        tokio::spawn(emulator::serve(
            listener,
            Config { cloud, templates: vec![template], record: true },
            None,
        ));
        let options = Options { metadata_endpoint: Some(url.clone()), ..Options::default() };
        let client = Client::with_options(policy.clone(), options).unwrap();
        let http = reqwest::Client::builder().no_proxy().timeout(DEADLINE).build().unwrap();
        Rig { url, policy, client, http }
    }

    pub fn be_hasty(&mut self) {
        self.client = hasty(self.policy.clone(), &self.url);
    }

    /// All or nothing, on the first rung.
    pub fn request(&self, serial: u64, nodes: Range<u32>) -> Create {
        self.request_on(0, serial, nodes)
    }

    pub fn request_on(&self, rung: usize, serial: u64, nodes: Range<u32>) -> Create {
        let pool = self.policy.pools[0].clone();
        let (capacity, names) = (pool.rungs[rung].kind, names(nodes.clone()));
        let flex = capacity == Capacity::FlexStart;
        Create {
            attempt: Attempt {
                serial,
                pool: "a".into(),
                zone: ZONE.into(),
                capacity,
                names,
                sent_at: Time::now(),
            },
            rung,
            min_count: nodes.len() as u32,
            placement: pool.placement.map(|_| serial),
            run_for: flex.then_some(Span::from_hours(1)),
            queue_for: flex.then_some(Span::from_hours(2)),
            pool,
        }
    }

    pub fn begin(&self, request: Create) -> Pending {
        let (client, (withdraw, wish)) = (self.client.clone(), watch::channel(false));
        Pending { withdraw, task: tokio::spawn(async move { client.create(&request, wish).await }) }
    }

    pub fn follow(&self, attempt: &Attempt) -> Pending {
        let (client, attempt, (withdraw, wish)) =
            (self.client.clone(), attempt.clone(), watch::channel(false));
        Pending { withdraw, task: tokio::spawn(async move { client.follow(&attempt, wish).await }) }
    }

    pub async fn create(&self, request: Create) -> Outcome {
        self.begin(request).outcome().await
    }

    pub async fn made(&self, request: Create) -> Vec<Vm> {
        let names = request.attempt.names.clone();
        let vms = granted(self.create(request).await);
        assert_eq!(names_of(&vms), names);
        vms
    }

    pub async fn delete_all(&self, vms: &[Vm]) {
        let deletes = vms.iter().map(|vm| self.client.delete(&vm.zone, &vm.name, vm.capacity));
        timeout(DEADLINE, futures_util::future::try_join_all(deletes)).await.unwrap().unwrap();
    }

    fn url_of(&self, path: &str) -> String {
        let path = path.replacen("Z/", "zones/us-central1-a/", 1);
        format!("{}{}{path}", self.url, if path.starts_with('/') { "" } else { "/compute/v1/projects/lab/" })
    }

    /// `Z/` is the usual zone. Without a leading slash, `path` is within the project.
    pub async fn get(&self, path: &str) -> Value {
        self.http.get(self.url_of(path)).bearer_auth("any").send().await.unwrap().json().await.unwrap()
    }

    async fn post(&self, path: &str, body: &Value) -> Value {
        let request = self.http.post(self.url_of(path)).bearer_auth("any").json(body);
        request.send().await.unwrap().json().await.unwrap()
    }

    pub async fn event(&self, event: Value) {
        assert_eq!(self.post("/emulator/events", &event).await, json!({}));
    }

    /// Makes something as another user of the project would.
    pub async fn insert(&self, path: &str, body: Value) {
        self.finish(self.post(path, &body).await).await;
    }

    async fn finish(&self, operation: Value) {
        let link = operation["selfLink"].as_str().unwrap_or_else(|| panic!("{operation}"));
        let path = link.trim_start_matches("https://www.googleapis.com");
        let done = self.until(path, |operation| operation["status"] == "DONE").await;
        assert!(done["error"].is_null(), "{done}");
    }

    pub async fn insert_foreign(&self, name: &str, labels: Value) {
        let body = json!({
            "count": "1", "perInstanceProperties": {name: {}}, "instanceProperties": {"labels": labels},
            "sourceInstanceTemplate": "global/instanceTemplates/t",
        });
        self.insert("Z/instances/bulkInsert", body).await;
    }

    /// Replaces the pool's template by one with these fields changed.
    pub async fn edit_template(&self, fields: Value) {
        let path = "global/instanceTemplates/t";
        let mut properties = self.get(path).await["properties"].take();
        properties.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        let deleted = self.http.delete(self.url_of(path)).bearer_auth("any").send().await.unwrap();
        self.finish(deleted.json().await.unwrap()).await;
        self.insert("global/instanceTemplates", json!({"name": "t", "properties": properties})).await;
    }

    pub async fn until(&self, path: &str, holds: impl Fn(&Value) -> bool) -> Value {
        let poll = async {
            loop {
                let value = self.get(path).await;
                if holds(&value) {
                    return value;
                }
                sleep(Duration::from_millis(10)).await;
            }
        };
        timeout(DEADLINE, poll).await.unwrap_or_else(|_| panic!("{path} never came right"))
    }

    /// How many `vms`, `groups`, `requests`, `templates` or `policies` exist.
    pub async fn live(&self, sort: &str) -> usize {
        self.get("/emulator/resources").await[sort].as_array().unwrap().len()
    }

    pub async fn until_live(&self, sort: &str, count: usize) {
        self.until("/emulator/resources", |live| live[sort].as_array().unwrap().len() == count).await;
    }

    /// The calls so far whose path contains `part`.
    pub async fn exchanges(&self, method: &str, part: &str) -> Vec<Value> {
        let Value::Array(mut all) = self.get("/emulator/exchanges").await else { panic!("not a list") };
        all.retain(|one| {
            one["method"] == method && one["url"].as_str().unwrap().split('?').next().unwrap().contains(part)
        });
        all
    }

    /// Requires every exchange so far to fit Google's API description.
    pub async fn validate(&self) {
        let root = Path::new(env!("CARGO_MANIFEST_DIR"));
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, self.get("/emulator/exchanges").await.to_string()).unwrap();
        let python = std::env::var_os("EBBTIDE_TEST_PYTHON")
            .map_or(root.join("target/venv/bin/python"), PathBuf::from);
        let mut command = tokio::process::Command::new(&python);
        command.arg(root.join("tests/python/validate.py")).arg(file.path()).kill_on_drop(true);
        let output = timeout(DEADLINE, command.output()).await.unwrap();
        let output = output.unwrap_or_else(|error| panic!("cannot run {}: {error}", python.display()));
        let printed = [output.stdout, output.stderr].concat();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&printed));
    }
}

pub fn names(nodes: Range<u32>) -> Vec<String> {
    nodes.map(|index| format!("hpc-a-{index}")).collect()
}

pub fn names_of(vms: &[Vm]) -> Vec<String> {
    vms.iter().map(|vm| vm.name.clone()).collect()
}

#[track_caller]
pub fn granted(outcome: Outcome) -> Vec<Vm> {
    assert_eq!(outcome.failure, None);
    assert!(outcome.vms.iter().all(|vm| vm.address.is_some()), "{outcome:?}");
    outcome.vms
}

#[track_caller]
pub fn assert_failed(outcome: &Outcome, vms: usize, class: FailureClass, words: &str) {
    let fits = outcome
        .failure
        .as_ref()
        .is_some_and(|failure| failure.class == class && failure.message.contains(words));
    assert!(fits && outcome.vms.len() == vms, "{} VMs, {:?}", outcome.vms.len(), outcome.failure);
}
