//! An emulator with the bucket `lab`, a scratch directory, and `ebbtide` pointed at nothing else.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use ebbtide::agent::report::{ATTRIBUTE, Report};
use ebbtide::emulator::{self, Config, TemplateSeed};
use ebbtide::policy::Policy;
use ebbtide::policy::metadata::metadata_items;
use ebbtide::world::CloudFile;
use rand::{Rng, SeedableRng};
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};

pub const AGENT: &str = env!("CARGO_BIN_EXE_ebbtide-agent");
pub const NODE: &str = "hpc-p-0";
pub const INSTANCES: &str = "/compute/v1/projects/lab/zones/us-central1-a/instances";
const DEADLINE: Duration = Duration::from_secs(90);
const TIMING: &str = r#"timing = { provision = "0s", boot = "0s", preemption_notice = "10m" }"#;

pub type Tree = BTreeMap<String, Vec<u8>>;

pub struct Lab {
    pub url: String,
    scratch: tempfile::TempDir,
    runtime: tokio::runtime::Runtime,
    http: reqwest::Client,
}

pub struct Answer {
    pub status: u16,
    pub headers: http::HeaderMap,
    pub body: Vec<u8>,
}

/// Killed with SIGKILL when dropped.
pub struct Running(pub Child);

impl Lab {
    pub fn start() -> Lab {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let (machine_type, machine) =
            ("c2-standard-8".into(), ebbtide::machines::machine("c2-standard-8").unwrap());
        let templates = vec![TemplateSeed { name: "cpu".into(), machine_type, machine, rdma_zone: None }];
        let config = Config { cloud: CloudFile::parse(TIMING, "test").unwrap(), templates, record: true };
        runtime.spawn(emulator::serve(listener, config, None));
        #[allow(deprecated, reason = "reqwest needs a provider, though these tests use no TLS")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let http =
            reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(DEADLINE).build().unwrap();
        let lab = Lab { url, scratch: tempfile::tempdir().unwrap(), runtime, http };
        lab.event(json!({"kind": "bucket", "name": "lab"}));
        lab
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    /// `path` is on the emulator, unless it is a whole URL.
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let base = if path.starts_with('/') { self.url.as_str() } else { "" };
        self.http.request(method, format!("{base}{path}")).bearer_auth("any")
    }

    pub fn try_send(&self, request: RequestBuilder) -> reqwest::Result<Answer> {
        self.runtime.block_on(async {
            let reply = request.send().await?;
            let (status, headers) = (reply.status().as_u16(), reply.headers().clone());
            Ok(Answer { status, headers, body: reply.bytes().await?.into() })
        })
    }

    pub fn send(&self, request: RequestBuilder) -> Answer {
        self.try_send(request).unwrap()
    }

    #[track_caller]
    pub fn json(&self, request: RequestBuilder) -> Value {
        let Answer { status, body, .. } = self.send(request);
        assert_eq!(status, 200, "{}", String::from_utf8_lossy(&body));
        serde_json::from_slice(&body).unwrap()
    }

    pub fn get(&self, path: &str) -> Value {
        self.json(self.request(Method::GET, path))
    }

    pub fn event(&self, event: Value) {
        self.json(self.request(Method::POST, "/emulator/events").json(&event));
    }

    pub fn count(&self, what: &str) -> u64 {
        self.get("/emulator/storage")[what].as_u64().unwrap()
    }

    pub fn upload(&self, name: &str, bytes: &[u8]) -> RequestBuilder {
        let request = self.request(Method::POST, "/upload/storage/v1/b/lab/o");
        request.query(&[("uploadType", "media"), ("name", name)]).body(bytes.to_vec())
    }

    /// Puts files under `gs://lab/set/`.
    pub fn put(&self, files: &Tree) {
        files.iter().for_each(|(name, bytes)| drop(self.json(self.upload(&format!("set/{name}"), bytes))));
    }

    pub fn ebbtide(&self, arguments: &[&str]) -> Command {
        self.command(env!("CARGO_BIN_EXE_ebbtide"), arguments)
    }

    pub fn command(&self, program: &str, arguments: &[&str]) -> Command {
        let mut command = Command::new(program);
        command.args(arguments).current_dir(self.scratch.path()).stdin(Stdio::null()).env_clear();
        command.env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").env("STORAGE_EMULATOR_HOST", &self.url);
        command.env("GCE_METADATA_HOST", format!("{}/vm/{NODE}", self.url.trim_start_matches("http://")));
        // The agent must not delay this machine's own shutdown.
        command.env("DBUS_SYSTEM_BUS_ADDRESS", format!("unix:path={}", self.path("no-bus").display()));
        command.env("EBBTIDE_AGENT_RUN_DIR", self.path("run")).env("EBBTIDE_DATA_ROOT", self.path("ssd"));
        command
            .env("EBBTIDE_DISKS_BY_ID", self.path("by-id"))
            .env("EBBTIDE_SLURM_BIN_DIR", self.path("slurm"))
            .env("EBBTIDE_CONSOLE", self.path("console"));
        command
    }

    /// Stages into `out`, and returns the JSON.
    pub fn stage(&self, source: &str, flags: &[&str]) -> Value {
        let output = self.ebbtide(&["stage", source, "out", "--json"]).args(flags).output().unwrap();
        let outcome: Value =
            serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{}", printed(&output)));
        assert_eq!(output.status.success(), outcome["failure"].is_null(), "{}", printed(&output));
        outcome
    }

    #[track_caller]
    pub fn agent(&self, arguments: &[&str]) -> String {
        succeed(&mut self.command(AGENT, arguments))
    }

    /// Makes the VM, as a Spot one, from a pool with these further lines.
    pub fn create_vm(&self, pool: &str) {
        let text = format!(
            "version = 1\ncluster = 'hpc'\ncloud.project = 'my-project'\n[pool.p]\nmachine_type = 'c2-standard-8'\n\
             instance_template = 'cpu'\nzones = ['us-central1-a']\nnode_count_dynamic_max = 1\n{pool}"
        );
        let policy = Policy::parse(Path::new("test"), &text).unwrap().policy;
        let items = metadata_items(&policy.pools[0]).map(|(key, value)| json!({"key": key, "value": value}));
        let scheduling =
            json!({"provisioningModel": "SPOT", "onHostMaintenance": "TERMINATE", "automaticRestart": false});
        let body = json!({
            "count": "1",
            "perInstanceProperties": {NODE: {}},
            "sourceInstanceTemplate": "global/instanceTemplates/cpu",
            "instanceProperties": {"metadata": {"items": items}, "scheduling": scheduling},
        });
        self.json(self.request(Method::POST, &format!("{INSTANCES}/bulkInsert")).json(&body));
        until("the VM runs", || self.get("/emulator/vms")[0]["running"].is_string());
    }

    /// Loses what a restart loses, and keeps the disk.
    pub fn restart(&self) {
        fs::remove_dir_all(self.path("run")).unwrap();
    }

    pub fn local_report(&self) -> Report {
        Report::parse(&self.agent(&["status", "--json"])).unwrap()
    }

    /// As the controller reads it.
    pub fn published_report(&self) -> Report {
        let path = format!("{INSTANCES}/{NODE}/getGuestAttributes?variableKey={ATTRIBUTE}");
        until("the rate limit allows a read", || self.send(self.request(Method::GET, &path)).status != 403);
        let exchanges = self.get("/emulator/exchanges");
        let reply = &exchanges.as_array().unwrap().last().unwrap()["reply"];
        Report::parse(reply["variableValue"].as_str().unwrap_or_else(|| panic!("{reply}"))).unwrap()
    }
}

impl Running {
    pub fn start(command: &mut Command) -> Running {
        Running(command.stdout(Stdio::null()).spawn().unwrap())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + DEADLINE;
    while !holds() {
        assert!(Instant::now() < deadline, "waited in vain until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", printed(&output));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub fn fail(command: &mut Command, code: i32, words: &str) {
    let output = command.output().unwrap();
    assert!(output.status.code() == Some(code) && printed(&output).contains(words), "{}", printed(&output));
}

pub fn printed(output: &Output) -> String {
    format!("{}{}", String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr))
}

/// Seeded by its length. A block repeats at a prime distance, so a misplaced chunk shows.
pub fn noise(length: usize) -> Vec<u8> {
    let mut block = vec![0; length.min(65_521)];
    rand_chacha::ChaCha8Rng::seed_from_u64(length as u64).fill_bytes(&mut block);
    let mut bytes = block.repeat(length / 65_521 + 1);
    bytes.truncate(length);
    bytes
}

pub fn tree(files: &[(&str, usize)]) -> Tree {
    files.iter().map(|&(name, length)| (name.to_owned(), noise(length))).collect()
}

pub fn write_tree(directory: &Path, files: &Tree) {
    for (name, bytes) in files {
        fs::create_dir_all(directory.join(name).parent().unwrap()).unwrap();
        fs::write(directory.join(name), bytes).unwrap();
    }
}

/// Requires exactly these regular files.
#[track_caller]
pub fn assert_holds(directory: &Path, wanted: &Tree) {
    let (mut found, mut pending) = (Tree::new(), vec![directory.to_owned()]);
    while let Some(next) = pending.pop() {
        for child in fs::read_dir(next).unwrap().map(Result::unwrap) {
            let (path, kind) = (child.path(), child.file_type().unwrap());
            if kind.is_file() {
                found.insert(
                    path.strip_prefix(directory).unwrap().display().to_string(),
                    fs::read(path).unwrap(),
                );
            } else if kind.is_dir() {
                pending.push(path);
            }
        }
    }
    assert_eq!(Vec::from_iter(found.keys()), Vec::from_iter(wanted.keys()));
    wanted.iter().for_each(|(name, bytes)| assert!(found[name] == *bytes, "{name} differs"));
}

/// Flips a byte of a read-only file, and keeps its size.
pub fn damage(file: &Path) {
    let mut bytes = fs::read(file).unwrap();
    bytes[0] ^= 1;
    succeed(Command::new("chmod").arg("u+w").arg(file));
    fs::write(file, bytes).unwrap();
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    std::io::Write::write_all(&mut encoder, bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn python() -> Command {
    let usual = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/venv/bin/python");
    let mut command = Command::new(std::env::var_os("EBBTIDE_TEST_PYTHON").map_or(usual, PathBuf::from));
    command.env("GCE_METADATA_HOST", "127.0.0.1:9").env("no_proxy", "127.0.0.1");
    command
}
