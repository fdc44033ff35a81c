//! Credentials, built on first use and again after they fail. No token reaches a log or an error.

use std::sync::Mutex;
use std::time::Duration;

use google_cloud_auth::credentials::{
    Builder, CacheableResource, Credentials, CredentialsProvider, EntityTag,
};
use google_cloud_auth::errors::CredentialsError;
use http::{Extensions, HeaderMap, HeaderValue, header};
use serde::Deserialize;
use tokio::sync::OnceCell;

use super::errors::{ApiError, Kind};
use crate::net::chain;

const TOKEN_TIMEOUT: Duration = Duration::from_secs(15);
const CURE: &str = "run on a VM with a service account, or set GOOGLE_APPLICATION_CREDENTIALS";

pub(super) struct Auth {
    metadata_endpoint: Option<String>,
    http: reqwest::Client,
    current: Mutex<Current>,
}

#[derive(Default)]
struct Current {
    /// Lets many calls that fail with one token cause one renewal.
    generation: u64,
    credentials: Option<Credentials>,
}

impl Auth {
    pub fn new(metadata_endpoint: Option<String>, http: reqwest::Client) -> Auth {
        Auth { metadata_endpoint, http, current: Mutex::default() }
    }

    /// The headers for one call, and the generation to [`Auth::discard`] if they are refused.
    pub async fn headers(&self) -> Result<(u64, HeaderMap), ApiError> {
        let (generation, credentials) = self.credentials()?;
        let (kind, cause) = match tokio::time::timeout(TOKEN_TIMEOUT, credentials.headers(Extensions::new()))
            .await
        {
            Ok(Ok(CacheableResource::New { data, .. })) => return Ok((generation, data)),
            Ok(Ok(CacheableResource::NotModified)) => (Kind::Unauthenticated, "none was given".to_owned()),
            Ok(Err(error)) if error.is_transient() => (Kind::Unreachable, chain(&error)),
            Ok(Err(error)) => (Kind::Unauthenticated, chain(&error)),
            Err(_) => (Kind::Unreachable, "no answer".to_owned()),
        };
        // Google's library remembers a failure, some of them for ever.
        self.discard(generation);
        Err(ApiError::new(kind, format!("cannot get an access token ({CURE}): {cause}")))
    }

    pub fn discard(&self, generation: u64) {
        let mut current = self.current.lock().expect("no holder panics");
        if current.generation == generation {
            *current = Current { generation: generation + 1, credentials: None };
        }
    }

    fn credentials(&self) -> Result<(u64, Credentials), ApiError> {
        let mut current = self.current.lock().expect("no holder panics");
        let credentials = match (&current.credentials, &self.metadata_endpoint) {
            (Some(credentials), _) => return Ok((current.generation, credentials.clone())),
            (None, Some(endpoint)) => Credentials::from(NamedServer {
                url: format!("{endpoint}/computeMetadata/v1/instance/service-accounts/default/token"),
                http: self.http.clone(),
                headers: OnceCell::new(),
            }),
            // Google's library panics on this, even for a metadata server that speaks plain HTTP.
            (None, None) if reqwest::Client::builder().build().is_err() => {
                return Err(ApiError::new(
                    Kind::Unauthenticated,
                    "this machine has no CA certificates; install ca-certificates",
                ));
            }
            // The cause is left out: a parser's message may quote the key file.
            (None, None) => Builder::default().build().map_err(|error| {
                let fault = if error.is_loading() { "cannot be opened" } else { "is not a Google key file" };
                ApiError::new(Kind::Unauthenticated, format!("the credentials file {fault}; {CURE}"))
            })?,
        };
        current.credentials = Some(credentials.clone());
        Ok((current.generation, credentials))
    }
}

/// One token from one metadata server. In Google's library `GCE_METADATA_HOST` outranks an endpoint
/// given in code, so tests in one process could not each have their own.
#[derive(Debug)]
struct NamedServer {
    url: String,
    http: reqwest::Client,
    headers: OnceCell<HeaderMap>,
}

impl NamedServer {
    async fn fetch(&self) -> anyhow::Result<HeaderMap> {
        #[derive(Deserialize)]
        struct Token {
            access_token: String,
        }
        let reply = self.http.get(&self.url).header("Metadata-Flavor", "Google").send().await?;
        let token: Token = reply.error_for_status()?.json().await?;
        let mut value = HeaderValue::try_from(format!("Bearer {}", token.access_token))?;
        value.set_sensitive(true);
        Ok(HeaderMap::from_iter([(header::AUTHORIZATION, value)]))
    }
}

impl CredentialsProvider for NamedServer {
    async fn headers(&self, _: Extensions) -> Result<CacheableResource<HeaderMap>, CredentialsError> {
        match self.headers.get_or_try_init(|| self.fetch()).await {
            Ok(headers) => Ok(CacheableResource::New { entity_tag: EntityTag::new(), data: headers.clone() }),
            Err(error) => Err(CredentialsError::from_msg(true, format!("{error:#}"))),
        }
    }

    async fn universe_domain(&self) -> Option<String> {
        None
    }
}
