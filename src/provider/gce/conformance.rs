//! The conformance suite, on the client and the emulator, over HTTP on a loopback port.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::{Client, Options};
use crate::emulator::{self, Config, TemplateSeed};
use crate::policy::Policy;
use crate::provider::Provider;
use crate::provider::conformance::staged::{Staged, suite};
use crate::provider::conformance::{Checked, Subject};
use crate::world::CloudFile;

pub(crate) const ZONE: &str = "us-central1-a";

pub(crate) fn policy(endpoint: &str) -> Arc<Policy> {
    let text = format!(
        "version = 1\ncluster = 'c'\n[cloud]\nproject = 'lab'\nendpoint = '{endpoint}'\npoll_interval = '100ms'\n\
         [pool.a]\nmachine_type = 'g2-standard-4'\ninstance_template = 't'\nzones = ['{ZONE}']\n\
         node_count_dynamic_max = 4\nprice = {{ on_demand = 4, spot = 1, flex_start = 2 }}\n\
         capacity = [{{ kind = 'on-demand' }}, {{ kind = 'flex-start' }}, {{ kind = 'reservation', name = 'r' }}]"
    );
    Arc::new(Policy::parse("test".as_ref(), &text).unwrap().policy)
}

pub(crate) fn cloud() -> CloudFile {
    let text = format!(
        "timing = {{ provision = '20ms', boot = '0s', delete = '20ms', operation = '5ms', flex_wait = '1h' }}\n\
         [[reservation]]\nname = 'r'\nzone = '{ZONE}'\nmachine_type = 'g2-standard-4'\ncount = 3"
    );
    CloudFile::parse(&text, "test").unwrap()
}

struct Emulated {
    url: String,
    policy: Arc<Policy>,
}

impl Emulated {
    async fn call(&self, path: &str, body: Option<Value>) -> Value {
        crate::net::install_crypto();
        let (http, url) =
            (reqwest::Client::builder().no_proxy().build().unwrap(), format!("{}/{path}", self.url));
        let request = body.map_or(http.get(&url), |body| http.post(&url).json(&body));
        request.bearer_auth("any").send().await.unwrap().error_for_status().unwrap().json().await.unwrap()
    }

    async fn event(&self, event: Value) {
        self.call("emulator/events", Some(event)).await;
    }
}

impl Subject for Emulated {
    const PLAIN: usize = 0;
    const QUEUED: Option<usize> = Some(1);
    const STOCKED: Option<usize> = Some(2);

    fn policy(&self) -> &Policy {
        &self.policy
    }

    fn connect(&self) -> Arc<dyn Provider> {
        let (metadata_endpoint, timeout) = (Some(self.url.clone()), Duration::from_millis(200));
        let options = Options { metadata_endpoint, retry_outage_for: timeout, retry_throttled_for: timeout };
        Arc::new(Client::with_options(self.policy.clone(), options).unwrap())
    }

    async fn grant(&self) {
        self.event(json!({ "kind": "grant" })).await;
    }

    async fn plant_foreign(&self, name: &str) -> Checked {
        let template = "global/instanceTemplates/t";
        let body = json!({ "count": "1", "perInstanceProperties": { name: {} }, "sourceInstanceTemplate": template });
        self.call(&format!("compute/v1/projects/lab/zones/{ZONE}/instances/bulkInsert"), Some(body)).await;
        while !self.exists(name).await? {}
        Ok(())
    }

    async fn exists(&self, name: &str) -> Checked<bool> {
        Ok(self.call("emulator/resources", None).await["vms"].as_array().unwrap().contains(&json!(name)))
    }
}

impl Staged for Emulated {
    async fn start() -> Emulated {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let policy = policy(&url);
        let (machine_type, machine) = (policy.pools[0].machine_type.clone(), policy.pools[0].machine);
        let templates = vec![TemplateSeed { name: "t".into(), machine_type, machine, rdma_zone: None }];
        tokio::spawn(emulator::serve(listener, Config { cloud: cloud(), templates, record: false }, None));
        Emulated { url, policy }
    }

    async fn set_room(&self, count: u32) {
        self.event(json!({ "kind": "stock", "zone": ZONE, "capacity": "on-demand", "count": count })).await;
    }

    async fn cut_off(&self) {
        self.event(json!({ "kind": "outage", "lasts": "1h" })).await;
    }
}

suite!(Emulated);
