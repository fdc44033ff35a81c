//! An emulator on a loopback port, with the templates `cpu` and `h4d`, and short ways to call it.

use std::path::{Path, PathBuf};
use std::process::Output;
use std::time::Duration;

use ebbtide::emulator::{self, Config, Guest, TemplateSeed};
use ebbtide::machines;
use ebbtide::world::CloudFile;
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::{sleep, timeout};

pub const DEADLINE: Duration = Duration::from_secs(60);
/// Queued flex-start requests wait for a `grant` event; all else is immediate.
const TIMING: &str = r#"timing = { provision = "0s", boot = "0s", delete = "0s", operation = "0s", preemption_notice = "0s", flex_wait = "1h" }"#;

pub struct Cloud {
    pub url: String,
    pub http: reqwest::Client,
    guests: UnboundedReceiver<Guest>,
}

impl Cloud {
    pub async fn start(cloud_file: &str) -> Cloud {
        let seed = |name: &str, machine_type: &str, rdma_zone: Option<&str>| TemplateSeed {
            name: name.into(),
            machine_type: machine_type.into(),
            machine: machines::machine(machine_type).unwrap(),
            rdma_zone: rdma_zone.map(String::from),
        };
        let config = Config {
            cloud: CloudFile::parse(&format!("{TIMING}\n{cloud_file}"), "test").unwrap(),
            templates: vec![
                seed("cpu", "c2-standard-8", None),
                seed("h4d", "h4d-standard-192", Some("us-central1-a")),
            ],
            record: true,
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let (sender, guests) = unbounded_channel();
        tokio::spawn(emulator::serve(listener, config, Some(sender)));
        // Another test may have been first.
        #[allow(deprecated, reason = "reqwest needs a provider, though these tests use no TLS")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        Cloud { url, http: reqwest::Client::builder().no_proxy().timeout(DEADLINE).build().unwrap(), guests }
    }

    /// In `path`, `Z/` is the usual zone and `R/` its region. Without a leading slash it is within the project.
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let path = path.replacen("Z/", "zones/us-central1-a/", 1).replacen("R/", "regions/us-central1/", 1);
        let project = if path.starts_with('/') { "" } else { "/compute/v1/projects/lab/" };
        self.http.request(method, format!("{}{project}{path}", self.url)).bearer_auth("any")
    }

    pub async fn get(&self, path: &str) -> Value {
        send(self.request(Method::GET, path)).await
    }

    pub async fn delete(&self, path: &str) -> Value {
        send(self.request(Method::DELETE, path)).await
    }

    pub async fn post(&self, path: &str, body: Value) -> Value {
        let request = self.request(Method::POST, path);
        send(if body.is_null() { request } else { request.json(&body) }).await
    }

    pub async fn event(&self, event: Value) {
        assert_eq!(self.post("/emulator/events", event).await, json!({}));
    }

    pub async fn wait(&self, operation: &Value) -> Value {
        let link = operation["selfLink"].as_str().unwrap_or_else(|| panic!("not an operation: {operation}"));
        self.post(&format!("{}/wait", link.trim_start_matches("https://www.googleapis.com")), Value::Null)
            .await
    }

    pub async fn succeeds(&self, operation: Value) {
        let done = self.wait(&operation).await;
        assert!(done["status"] == "DONE" && done["error"].is_null(), "{done}");
    }

    pub async fn bulk(&self, template: &str, names: &[&str], overrides: Value) -> Value {
        self.post("Z/instances/bulkInsert", bulk_body(template, names, overrides)).await
    }

    pub async fn live(&self, kind: &str) -> Value {
        self.get("/emulator/resources").await[kind].take()
    }

    pub async fn guest(&mut self) -> Guest {
        timeout(DEADLINE, self.guests.recv()).await.unwrap().unwrap()
    }

    pub async fn until(&self, path: &str, holds: impl Fn(&Value) -> bool) {
        let poll = async {
            while !holds(&self.get(path).await) {
                sleep(Duration::from_millis(5)).await;
            }
        };
        timeout(DEADLINE, poll).await.unwrap();
    }

    /// Requires every exchange so far to fit Google's API description.
    pub async fn validate(&self) {
        let output = run_validator(&self.get("/emulator/exchanges").await).await;
        assert!(output.status.success(), "{}", printed(&output));
    }
}

pub async fn send(request: RequestBuilder) -> Value {
    request.send().await.unwrap().json().await.unwrap()
}

pub fn bulk_body(template: &str, names: &[&str], overrides: Value) -> Value {
    json!({
        "count": names.len().to_string(),
        "perInstanceProperties": Value::from_iter(names.iter().map(|&name| (name, json!({})))),
        "sourceInstanceTemplate": format!("global/instanceTemplates/{template}"),
        "instanceProperties": overrides,
    })
}

#[track_caller]
pub fn assert_refused(reply: &Value, status: u16, words: &str) {
    let error = &reply["error"];
    assert!(error["code"] == status && error.to_string().contains(words), "wanted {status} {words}: {reply}");
}

/// One field of each item of a list.
pub fn each<'a>(list: &'a Value, field: &str) -> Vec<&'a str> {
    list.as_array().into_iter().flatten().map(|item| item[field].as_str().unwrap()).collect()
}

pub async fn python(script: &str, arguments: &[&str]) -> Output {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let python =
        std::env::var_os("EBBTIDE_TEST_PYTHON").map_or(root.join("target/venv/bin/python"), PathBuf::from);
    let mut command = tokio::process::Command::new(&python);
    command.arg(root.join("tests/python").join(script)).args(arguments).kill_on_drop(true);
    command.env("GCE_METADATA_HOST", "127.0.0.1:9").env("no_proxy", "127.0.0.1");
    let output = timeout(DEADLINE, command.output()).await.unwrap();
    output.unwrap_or_else(|error| panic!("cannot run {}: {error}; scripts/test sets it up", python.display()))
}

pub async fn run_validator(exchanges: &Value) -> Output {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, exchanges.to_string()).unwrap();
    python("validate.py", &[file.path().to_str().unwrap()]).await
}

pub fn printed(output: &Output) -> String {
    format!("{}{}", String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr))
}
