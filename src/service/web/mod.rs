//! The status page, the metrics and the health route. They only read, and nothing here can hold up the engine.

mod gate;
pub(super) mod metrics;
pub(super) mod overview;
mod page;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::{Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use serde_json::json;
use tokio::net::TcpListener;
use tokio::sync::{Mutex, oneshot};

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
    latest: Mutex<Option<(Instant, Arc<Overview>)>>,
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

impl Site {
    async fn overview(&self) -> Result<Arc<Overview>, Refusal> {
        let read = async {
            let mut latest = self.latest.lock().await;
            if latest.as_ref().is_none_or(|(at, _)| at.elapsed() >= FRESH_FOR) {
                let (sender, answer) = oneshot::channel();
                self.service.send(Message::Overview(sender)).ok()?;
                let overview = answer.await.ok()?;
                *latest = Some((Instant::now(), Arc::from(overview)));
            }
            latest.as_ref().map(|(_, overview)| overview.clone())
        };
        let overview = tokio::time::timeout(LOOP_PATIENCE, read).await.ok().flatten();
        overview.ok_or((StatusCode::SERVICE_UNAVAILABLE, "The service's main loop does not answer.\n"))
    }
}

async fn status_page(State(site): Shared) -> Result<Html<String>, Refusal> {
    Ok(Html(page::render(&*site.overview().await?)))
}

async fn scrape(State(site): Shared) -> Result<Response, Refusal> {
    let text = metrics::render(&*site.overview().await?, &site.counters);
    Ok(([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
        .into_response())
}

async fn health(State(site): Shared) -> Result<Response, Refusal> {
    let overview = site.overview().await?;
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
