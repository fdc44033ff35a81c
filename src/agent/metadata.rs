//! The VM's metadata server. Calls go to it directly, never through a proxy.

use std::time::Duration;

use reqwest::{Method, RequestBuilder, StatusCode, header};
use serde::Deserialize;

use super::fault::{Cause, Result};
use super::http::{self, Http, unreachable};
use crate::retry::Retry;

pub const DEFAULT_HOST: &str = "metadata.google.internal";
/// Google allows 512 KiB of metadata, which JSON may double.
const MAX_REPLY_BYTES: usize = 2 << 20;
const PATIENCE: Duration = Duration::from_secs(60);
const CALL_TIMEOUT: Duration = Duration::from_secs(5);
const LONG_POLL_SECS: u32 = 30;

#[derive(Clone)]
pub struct Metadata {
    pub http: Http,
    base: String,
}

#[derive(Deserialize)]
pub struct Token {
    pub access_token: String,
    pub expires_in: u64,
}

/// A value, and the tag with which to wait for the next.
pub struct Tagged {
    pub text: String,
    pub etag: String,
}

impl Metadata {
    pub fn new(host: &str) -> Result<Metadata> {
        Ok(Metadata { http: Http::new()?, base: format!("http://{host}/computeMetadata/v1/instance") })
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.direct.request(method, format!("{}/{path}", self.base)).header("Metadata-Flavor", "Google")
    }

    async fn send(&self, request: RequestBuilder) -> Result<Option<Tagged>> {
        let reply = request.send().await.map_err(unreachable)?;
        if reply.status() == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        let reply = reply.error_for_status().map_err(unreachable)?;
        let etag = reply.headers().get(header::ETAG).and_then(|etag| etag.to_str().ok());
        let etag = etag.unwrap_or_default().to_owned();
        let text = String::from_utf8_lossy(&http::body(reply, MAX_REPLY_BYTES).await?).into_owned();
        Ok(Some(Tagged { text, etag }))
    }

    /// `None` if there is no such item. The network may not be up yet, so this keeps trying for a minute.
    pub fn get(&self, path: &str) -> Result<Option<String>> {
        self.http.wait(async {
            let mut retry = Retry::new(PATIENCE);
            loop {
                match self.send(self.request(Method::GET, path).timeout(CALL_TIMEOUT)).await {
                    Ok(found) => return Ok(found.map(|found| found.text)),
                    Err(fault) if !retry.pause().await => return Err(fault),
                    Err(_) => {}
                }
            }
        })
    }

    /// Answers at once without `etag`, and otherwise when the value changes or the poll runs out.
    pub async fn poll(&self, path: &str, etag: Option<&str>) -> Result<Option<Tagged>> {
        let mut request = self.request(Method::GET, path);
        if let Some(etag) = etag {
            let seconds = LONG_POLL_SECS.to_string();
            request =
                request.query(&[("wait_for_change", "true"), ("last_etag", etag), ("timeout_sec", &seconds)]);
        }
        self.send(request).await
    }

    pub async fn token(&self) -> Result<Token> {
        let request = self.request(Method::GET, "service-accounts/default/token").timeout(CALL_TIMEOUT);
        let none = || Cause::Denied.because("this VM has no service account; add one to its template");
        let text = self.send(request).await?.ok_or_else(none)?.text;
        // The parser's message could quote the token.
        serde_json::from_str(&text)
            .map_err(|_| Cause::Unreachable.because("the metadata server sent no token"))
    }

    /// One try: each counts against the VM's rate limit.
    pub fn set_guest_attribute(&self, path: &str, value: String) -> Result<()> {
        let request = self.request(Method::PUT, &format!("guest-attributes/{path}")).body(value);
        let sent = self.http.wait(async { self.send(request.timeout(CALL_TIMEOUT)).await })?;
        sent.map(drop).ok_or_else(|| Cause::Config.because("the metadata server has no guest attributes"))
    }
}
