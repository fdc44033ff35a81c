//! Who reads Cloud Storage. No token reaches a log or an error.

use std::time::{Duration, Instant};

use google_cloud_auth::credentials::{Builder, CacheableResource};
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use reqwest::{RequestBuilder, Response, StatusCode};
use tokio::sync::Mutex;

use crate::agent::fault::{Cause, Fault, Result};
use crate::agent::metadata::Metadata;
use crate::net::chain;

const TOKEN_TIMEOUT: Duration = Duration::from_secs(15);
/// A token that dies sooner is refused with 401, and renewed then.
const LONGEST_USE: Duration = Duration::from_secs(30 * 60);

#[derive(Clone)]
pub enum Access {
    Anonymous,
    /// Application Default Credentials.
    Default,
    /// The VM's service account, whatever else root's home holds.
    Vm(Metadata),
}

pub(super) struct Pass {
    access: Access,
    held: Mutex<Option<(HeaderMap, Instant)>>,
}

/// Leaves out the URL: it is longer than a drain's reason may be, so Slurm would never show the cause.
fn unreachable(error: reqwest::Error) -> Fault {
    let host = error.url().and_then(|url| url.host_str()).unwrap_or("Cloud Storage");
    let cause = anyhow::Chain::new(&error).last().map(ToString::to_string).unwrap_or_default();
    Cause::Unreachable.because(format!(
        "cannot reach {host}: {cause}; a VM needs an external address, Cloud NAT or Private Google Access"
    ))
}

impl Pass {
    pub fn new(access: Access) -> Pass {
        Pass { access, held: Mutex::default() }
    }

    /// Sends a request with a token, and once more with a new one if that is refused.
    pub async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let (again, headers) = (request.try_clone(), self.headers(None).await?);
        let reply = request.headers(headers.clone()).send().await.map_err(unreachable)?;
        match again.filter(|_| reply.status() == StatusCode::UNAUTHORIZED) {
            Some(again) => {
                again.headers(self.headers(Some(&headers)).await?).send().await.map_err(unreachable)
            }
            None => Ok(reply),
        }
    }

    async fn headers(&self, refused: Option<&HeaderMap>) -> Result<HeaderMap> {
        let mut held = self.held.lock().await;
        match &*held {
            Some((headers, until)) if Instant::now() < *until && refused != Some(headers) => {
                Ok(headers.clone())
            }
            _ => {
                let (headers, life) = self.fetch().await?;
                Ok(held.insert((headers, Instant::now() + life.min(LONGEST_USE))).0.clone())
            }
        }
    }

    async fn fetch(&self) -> Result<(HeaderMap, Duration)> {
        let none = |why: &str| {
            Cause::Denied.because(format!(
                "cannot get an access token: {why}; run on a VM with a service account, set \
                 GOOGLE_APPLICATION_CREDENTIALS, or pass --anonymous"
            ))
        };
        match &self.access {
            Access::Anonymous => Ok((HeaderMap::new(), LONGEST_USE)),
            Access::Vm(metadata) => {
                let token = metadata.token().await?;
                let bearer = HeaderValue::try_from(format!("Bearer {}", token.access_token));
                let mut bearer = bearer.map_err(|_| none("it is not text"))?;
                bearer.set_sensitive(true);
                Ok((
                    HeaderMap::from_iter([(AUTHORIZATION, bearer)]),
                    Duration::from_secs(token.expires_in / 2),
                ))
            }
            Access::Default => {
                // The cause is left out: a parser's message may quote the key file.
                let credentials = Builder::default().build().map_err(|_| none("the key file is unusable"))?;
                match tokio::time::timeout(TOKEN_TIMEOUT, credentials.headers(http::Extensions::new())).await
                {
                    Ok(Ok(CacheableResource::New { data, .. })) => Ok((data, LONGEST_USE)),
                    Ok(Err(error)) => Err(none(&chain(&error))),
                    Ok(Ok(CacheableResource::NotModified)) | Err(_) => Err(none("no answer")),
                }
            }
        }
    }
}
