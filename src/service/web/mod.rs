//! The status page, the metrics and the health route. They only read, and nothing here can hold up the engine.

mod gate;
pub(super) mod metrics;
pub(super) mod overview;
mod page;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Bytes;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use serde_json::json;
use tokio::net::TcpListener;
use tokio::sync::{Mutex, OnceCell, oneshot};
use tokio::task::spawn_blocking;

use super::{Message, Sender};
use crate::names::without_domain;
use crate::policy::serving::Http;
use metrics::Counters;
use overview::Overview;

/// However many ask, the engine's loop is asked no more often than this.
const FRESH_FOR: Duration = Duration::from_secs(1);
const LOOP_PATIENCE: Duration = Duration::from_secs(5);
const BIND_AGAIN_AFTER: Duration = Duration::from_secs(2);
const HEADERS: [(&str, &str); 4] = [
    ("connection", "close"),
    ("cache-control", "no-store"),
    ("x-content-type-options", "nosniff"),
    ("content-security-policy", "frame-ancestors 'none'"),
];

struct Site {
    service: Sender,
    counters: Counters,
    hosts: Vec<String>,
    latest: Mutex<Option<(Instant, Arc<Latest>)>>,
}

/// An overview, and the texts made from it, each at most once.
struct Latest {
    overview: Overview,
    page: OnceCell<Bytes>,
    metrics: OnceCell<Bytes>,
}

type Shared = State<Arc<Site>>;
type Refusal = (StatusCode, &'static str);

pub(super) async fn serve(http: Http, counters: Counters, service: Sender) {
    let Some(address) = http.listen else { return };
    let own = super::election::host_name().to_ascii_lowercase();
    let short = without_domain(&own).to_owned();
    let hosts = [http.allowed_hosts, vec!["localhost".into(), own, short]].concat();
    let site = Arc::new(Site { service, counters, hosts, latest: Mutex::default() });
    let routes = Router::new()
        .route("/", get(status_page))
        .route("/page.js", get(([(header::CONTENT_TYPE, "text/javascript")], include_str!("page.js"))))
        .route("/metrics", get(scrape))
        .route("/health", get(health))
        .fallback((StatusCode::NOT_FOUND, "There are only /, /metrics and /health.\n"))
        .layer(middleware::from_fn_with_state(site.clone(), guard))
        .with_state(site);
    let _ = axum::serve(gate::Gate::new(bind(address).await), routes).await;
}

/// A port in use is no reason to leave the cluster without its VMs.
async fn bind(address: SocketAddr) -> TcpListener {
    let mut told = false;
    loop {
        match TcpListener::bind(address).await {
            Ok(listener) => {
                tracing::info!("the status page is at http://{address}/");
                return listener;
            }
            Err(error) if !std::mem::replace(&mut told, true) => {
                tracing::warn!(%error, "no status page or metrics until {address} is free; or set `http.listen`");
            }
            Err(_) => {}
        }
        tokio::time::sleep(BIND_AGAIN_AFTER).await;
    }
}

/// Another site's script can reach us under that site's name, by changing what it resolves to.
fn is_allowed(host: &str, names: &[String]) -> bool {
    let name =
        host.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok()).map_or(host, |(name, _)| name);
    name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        || names.iter().any(|known| known.eq_ignore_ascii_case(name.trim_end_matches('.')))
}

async fn guard(State(site): Shared, request: Request, next: Next) -> Response {
    let host = request.headers().get(header::HOST);
    // Every browser sends one. A load balancer's probe may not.
    let mut response =
        match host.is_none_or(|host| host.to_str().is_ok_and(|host| is_allowed(host, &site.hosts))) {
            true => next.run(request).await,
            false => (StatusCode::FORBIDDEN, "Add this host name to `http.allowed_hosts` in the policy.\n")
                .into_response(),
        };
    for (name, value) in HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

const NO_ANSWER: Refusal = (StatusCode::SERVICE_UNAVAILABLE, "The service's main loop does not answer.\n");

impl Site {
    async fn latest(self: Arc<Site>) -> Result<Arc<Latest>, Refusal> {
        let read = async move {
            let mut latest = self.latest.lock().await;
            if latest.as_ref().is_none_or(|(at, _)| at.elapsed() >= FRESH_FOR) {
                let (sender, answer) = oneshot::channel();
                self.service.send(Message::Overview(sender)).ok()?;
                let overview = answer.await.ok()?.finish(()).await?;
                let texts = Latest { overview, page: OnceCell::new(), metrics: OnceCell::new() };
                *latest = Some((Instant::now(), Arc::new(texts)));
            }
            latest.as_ref().map(|(_, latest)| latest.clone())
        };
        // In a task of its own, so that a client who leaves does not make the next one ask again.
        let latest = tokio::spawn(tokio::time::timeout(LOOP_PATIENCE, read)).await;
        latest.ok().and_then(Result::ok).flatten().ok_or(NO_ANSWER)
    }

    /// Makes a text on another thread, as this one also serves the hooks and the commands.
    async fn text(
        self: Arc<Site>,
        cell: fn(&Latest) -> &OnceCell<Bytes>,
        render: fn(&Overview, &Counters) -> String,
    ) -> Result<Bytes, Refusal> {
        let latest = self.clone().latest().await?;
        let once = async move {
            let source = latest.clone();
            let make = || spawn_blocking(move || Bytes::from(render(&source.overview, &self.counters)));
            cell(&latest).get_or_try_init(make).await.cloned()
        };
        tokio::spawn(once).await.flatten().map_err(|_| NO_ANSWER)
    }
}

async fn status_page(State(site): Shared) -> Result<Html<Bytes>, Refusal> {
    site.text(|latest| &latest.page, |overview, _| page::render(overview)).await.map(Html)
}

async fn scrape(State(site): Shared) -> Result<Response, Refusal> {
    let text = site.text(|latest| &latest.metrics, metrics::render).await?;
    Ok(([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
        .into_response())
}

async fn health(State(site): Shared) -> Result<Response, Refusal> {
    let overview = &site.latest().await?.overview;
    let (role, problems) = (overview.status.role, overview.problems());
    let healthy = problems.is_empty();
    let code = if healthy { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    Ok((code, Json(json!({ "healthy": healthy, "role": role, "problems": problems }))).into_response())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_addresses_and_listed_names_are_allowed() {
        let names = ["ctl".to_owned()];
        for host in ["10.0.0.2:9787", "[::1]:9787", "[::1]", "CTL:80", "ctl."] {
            assert!(is_allowed(host, &names), "{host}");
        }
        for host in ["ctl.example.com", "127.0.0.1.example.com:9787", "ctl:x", ""] {
            assert!(!is_allowed(host, &names), "{host}");
        }
    }
}
