//! One try at sending one notice. What a server answers is never shown, as it may repeat the URL.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use reqwest::{StatusCode, Url, header};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::AsyncWriteExt;

use super::Notice;
use crate::policy::notify::{Channel, Destination, Format};
use crate::time::Span;

const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_URL_BYTES: u64 = 4096;
const MAX_RETRY_AFTER: Span = Span::from_mins(15);

#[derive(Debug, thiserror::Error)]
#[error("{why}")]
pub struct Undelivered {
    why: String,
    /// The receiver asks to be sent nothing for so long.
    pub retry_after: Span,
}

impl From<String> for Undelivered {
    fn from(why: String) -> Undelivered {
        Undelivered { why, retry_after: Span::ZERO }
    }
}

/// What becomes of a command's standard error. A script's may hold a secret, so it stays out of the log.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Output {
    Shown,
    Dropped,
}

pub async fn deliver(destination: &Destination, notice: &Notice, output: Output) -> Result<(), Undelivered> {
    let body = notice.body(destination.format);
    match &destination.channel {
        Channel::WebhookFile(path) => post(read_url(path)?, destination.format, &notice.id, body).await,
        Channel::Command(words) => {
            let words: Vec<String> = words.iter().map(|word| notice.fill_in(word)).collect();
            Ok(run(&words, &body, output).await?)
        }
    }
}

/// Read at every try, so that a new URL needs no reload.
pub fn read_url(path: &Path) -> Result<Url, String> {
    let unreadable =
        |error: io::Error| format!("cannot read the file: {error}; give it to the service's user");
    let found = fs::metadata(path).map_err(unreadable)?;
    if !found.is_file() || found.len() > MAX_URL_BYTES {
        return Err("that is not a file of at most 4 KiB; put just the URL in one".into());
    }
    if found.permissions().mode() & 0o007 != 0 {
        return Err("the file is open to everyone; run `chmod 600` on it, and get a new URL".into());
    }
    let text = File::open(path).and_then(|file| io::read_to_string(file.take(MAX_URL_BYTES)));
    let url = Url::parse(text.map_err(unreadable)?.trim()).ok();
    url.filter(|url| ["http", "https"].contains(&url.scheme()))
        .ok_or_else(|| "the file does not hold an http or https URL".into())
}

async fn post(url: Url, format: Format, id: &str, body: String) -> Result<(), Undelivered> {
    crate::net::install_crypto();
    let mut builder = reqwest::Client::builder()
        .user_agent(concat!("ebbtide/", env!("CARGO_PKG_VERSION")))
        .timeout(TIMEOUT)
        .redirect(reqwest::redirect::Policy::none());
    if crate::net::is_loopback(&url) {
        builder = builder.no_proxy();
    }
    if url.scheme() == "http" {
        builder = builder.tls_certs_only([]);
    }
    let client = builder.build().map_err(|_| "cannot set up HTTPS; install ca-certificates".to_owned())?;
    let kind = if format == Format::Text { "text/plain; charset=utf-8" } else { "application/json" };
    let request = client.post(url).header(header::CONTENT_TYPE, kind).header("idempotency-key", id);
    let reply = request.body(body).send().await.map_err(|error| describe(&error))?;
    if reply.status().is_success() {
        return Ok(());
    }
    let asked = reply.headers().get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
    let usual = u32::from(reply.status() == StatusCode::TOO_MANY_REQUESTS);
    let retry_after = Span::from_secs(asked.unwrap_or(usual).into()).min(MAX_RETRY_AFTER);
    Err(Undelivered { why: format!("it answered {}", reply.status()), retry_after })
}

/// In our own words only: the library's name the URL or its host.
fn describe(error: &reqwest::Error) -> String {
    let system =
        anyhow::Chain::new(error).find_map(|cause| cause.downcast_ref::<io::Error>()?.raw_os_error());
    match system {
        _ if error.is_timeout() => format!("no answer in {}s", TIMEOUT.as_secs()),
        Some(code) => io::Error::from_raw_os_error(code).to_string(),
        None if error.is_connect() => "cannot connect; check the host's name and its certificate".into(),
        None => "the connection broke".into(),
    }
}

async fn run(words: &[String], input: &str, output: Output) -> Result<(), String> {
    let mut command = tokio::process::Command::new(&words[0]);
    let errors = if output == Output::Shown { Stdio::inherit() } else { Stdio::null() };
    command.args(&words[1..]).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(errors);
    command.env_remove("NOTIFY_SOCKET").process_group(0).kill_on_drop(true);
    let mut child = command.spawn().map_err(|error| format!("cannot run it: {error}"))?;
    let group = child.id().and_then(|id| Pid::from_raw(id as i32));
    let finished = async {
        if let Some(mut stdin) = child.stdin.take() {
            // It need not read it.
            let _ = stdin.write_all(input.as_bytes()).await;
        }
        child.wait().await
    };
    match tokio::time::timeout(TIMEOUT, finished).await {
        Ok(Ok(status)) if status.success() => Ok(()),
        Ok(Ok(status)) => Err(format!("it ended with {status}")),
        Ok(Err(error)) => Err(error.to_string()),
        Err(_) => {
            let _ = group.map(|group| kill_process_group(group, Signal::KILL));
            Err(format!("it was killed after {}s", TIMEOUT.as_secs()))
        }
    }
}
