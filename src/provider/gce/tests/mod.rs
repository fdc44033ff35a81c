//! The client over HTTP on a loopback port, where a test needs more than its public methods show.

mod errors;
mod replay;

use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;

use super::{Attempt, Client, Create, Options};
use crate::machines::Capacity;
use crate::policy::Policy;
use crate::time::{Span, Time};

const ZONE: &str = "us-central1-a";

/// A port, its URL, and a client of cluster `ours` that soon gives up on it. `pool` completes pool `a`.
async fn listen(pool: &str) -> (TcpListener, String, Client) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let text = format!(
        "version = 1\ncluster = 'ours'\n[cloud]\nproject = 'lab'\nendpoint = '{url}'\npoll_interval = '100ms'\n\
         calls_per_minute = {{ writes = 0, reads = 0, lists = 0, operation_reads = 0, heavy_reads = 0 }}\n\
         [pool.a]\ninstance_template = 't'\nzones = ['{ZONE}']\nnode_count_dynamic_max = 256\n{pool}"
    );
    let policy = Arc::new(Policy::parse("test".as_ref(), &text).unwrap().policy);
    let brief = Duration::from_millis(50);
    let options =
        Options { metadata_endpoint: Some(url.clone()), retry_outage_for: brief, retry_throttled_for: brief };
    (listener, url, Client::with_options(policy, options).unwrap())
}

/// For one or two VMs, all or nothing, with names that no other serial has.
fn request(client: &Client, rung: usize, serial: u64, count: usize) -> Create {
    let pool = client.policy.pools[0].clone();
    let names = (0..count as u64).map(|index| format!("ours-a-{}", serial * 2 + index)).collect();
    let (capacity, sent_at) = (pool.rungs[rung].kind, Time::now());
    let attempt = Attempt { serial, pool: "a".into(), zone: ZONE.into(), capacity, names, sent_at };
    let hour = (capacity == Capacity::FlexStart).then_some(Span::from_hours(1));
    Create { attempt, pool, rung, min_count: count as u32, placement: None, run_for: hour, queue_for: hour }
}
