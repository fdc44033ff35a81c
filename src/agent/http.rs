//! HTTP for the agent's threads, which block: one runtime and one pool of connections.

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Runtime;

use super::fault::{Cause, Fault, Result};
use crate::net::chain;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A connection that is silent for this long is dead. Long polls end sooner.
const READ_TIMEOUT: Duration = Duration::from_secs(45);
const MAX_THREADS: usize = 32;

#[derive(Clone)]
pub struct Http {
    runtime: Arc<Runtime>,
    /// Goes through a proxy, if the environment names one.
    pub outside: reqwest::Client,
    pub direct: reqwest::Client,
}

impl Http {
    pub fn new() -> Result<Http> {
        crate::net::install_crypto();
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build();
        let builder = || {
            reqwest::Client::builder()
                .user_agent(concat!("ebbtide/", env!("CARGO_PKG_VERSION")))
                .connect_timeout(CONNECT_TIMEOUT)
                .read_timeout(READ_TIMEOUT)
        };
        let unfit = |error: reqwest::Error| {
            Cause::Config.because(format!("cannot set up HTTPS; install ca-certificates: {}", chain(&error)))
        };
        Ok(Http {
            runtime: Arc::new(runtime.map_err(|error| Cause::Other.because(error))?),
            outside: builder().build().map_err(unfit)?,
            // It only speaks plain HTTP, so it loads no certificates.
            direct: builder().no_proxy().tls_certs_only([]).build().map_err(unfit)?,
        })
    }

    pub fn wait<T>(&self, future: impl Future<Output = T>) -> T {
        self.runtime.block_on(future)
    }
}

pub fn unreachable(error: reqwest::Error) -> Fault {
    Cause::Unreachable.because(chain(&error))
}

/// A reply's body, of at most `limit` bytes.
pub async fn body(mut reply: reqwest::Response, limit: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while let Some(piece) = reply.chunk().await.map_err(unreachable)? {
        bytes.extend_from_slice(&piece);
        if bytes.len() > limit {
            return Err(Cause::Other.because(format!("{} sent more than {limit} bytes", reply.url())));
        }
    }
    Ok(bytes)
}
