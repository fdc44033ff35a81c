//! Cloud Storage as a source, through its JSON API. Every read names the generation that was listed.

use std::path::{Path, PathBuf};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{RequestBuilder, Response, StatusCode, header};
use serde::Deserialize;

use super::access::{Access, Pass};
use super::entry::{Entry, Kind, object_path};
use crate::agent::fault::{Cause, Fault, Result};
use crate::agent::http::{self, Http, unreachable};
use crate::retry::Retry;

/// A page of 1,000 objects with the longest names is under 7 MiB.
const MAX_PAGE_BYTES: usize = 32 << 20;
const MAX_ERROR_BYTES: usize = 64 << 10;
const FIELDS: &str = "nextPageToken,items(name,size,generation,crc32c,contentEncoding,updated)";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

pub struct Bucket {
    http: Http,
    client: reqwest::Client,
    pass: Pass,
    objects_url: String,
    name: String,
    prefix: String,
    /// How long a call is retried without receiving a byte.
    timeout: Duration,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Page {
    #[serde(default)]
    items: Vec<Object>,
    next_page_token: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Object {
    name: String,
    size: String,
    generation: String,
    crc32c: Option<String>,
    content_encoding: Option<String>,
    updated: Option<String>,
}

impl Bucket {
    pub fn new(
        name: &str,
        prefix: &str,
        endpoint: &str,
        access: &Access,
        timeout: Duration,
    ) -> Result<Bucket> {
        let http = match access {
            Access::Vm(metadata) => metadata.http.clone(),
            Access::Anonymous | Access::Default => Http::new()?,
        };
        Ok(Bucket {
            // Plain HTTP is an emulator, which no proxy could reach.
            client: if endpoint.starts_with("https:") { http.outside.clone() } else { http.direct.clone() },
            http,
            pass: Pass::new(access.clone()),
            objects_url: format!("{}/storage/v1/b/{name}/o", endpoint.trim_end_matches('/')),
            name: name.into(),
            prefix: prefix.into(),
            timeout,
        })
    }

    pub fn list(&self, found: &mut dyn FnMut(Entry) -> Result<()>) -> Result<()> {
        found(Entry::directory(PathBuf::new()))?;
        let (mut token, mut last_parent) = (None, PathBuf::new());
        loop {
            let page = self.http.wait(self.page(token.as_deref()))?;
            for object in page.items {
                let Some(entry) = self.describe(object)? else { continue };
                let parents = entry.path.ancestors().skip(1);
                for parent in parents.take_while(|parent| !last_parent.starts_with(parent)) {
                    found(Entry::directory(parent.into()))?;
                }
                last_parent = entry.path.parent().map(Path::to_owned).unwrap_or_default();
                found(entry)?;
            }
            match page.next_page_token.filter(|next| !next.is_empty()) {
                None => return Ok(()),
                next if next == token => return Err(self.garbled("the same page twice")),
                next => token = next,
            }
        }
    }

    async fn page(&self, token: Option<&str>) -> Result<Page> {
        let mut retry = Retry::new(self.timeout);
        loop {
            let request =
                self.client.get(&self.objects_url).query(&[("prefix", &*self.prefix), ("fields", FIELDS)]);
            let request = request.query(&[("pageToken", token)]);
            match async { http::body(self.send(request, None).await?, MAX_PAGE_BYTES).await }.await {
                Ok(bytes) => return serde_json::from_slice(&bytes).map_err(|error| self.garbled(error)),
                Err(fault) if fault.cause == Cause::Unreachable && retry.pause().await => {}
                Err(fault) => return Err(fault),
            }
        }
    }

    fn describe(&self, object: Object) -> Result<Option<Entry>> {
        let garbled = |what| self.garbled(format!("a bad {what} for {:?}", object.name));
        let name = object.name.strip_prefix(&self.prefix).ok_or_else(|| garbled("prefix"))?;
        let size = object.size.parse::<i64>().ok().and_then(|size| u64::try_from(size).ok());
        let size = size.ok_or_else(|| garbled("size"))?;
        // Consoles and FUSE mounts stand an object ending in `/` for each folder.
        if name.is_empty() {
            return Ok(None);
        } else if let Some(folder) = name.strip_suffix('/') {
            return Ok(Some(Entry::directory(object_path(folder)?)));
        }
        let decode = |text| Some(u32::from_be_bytes(BASE64_STANDARD.decode(text).ok()?.try_into().ok()?));
        let crc = object.crc32c.as_ref().and_then(decode).ok_or_else(|| garbled("CRC32C"))?;
        let gzip = size > 0 && object.content_encoding.is_some_and(|name| name.eq_ignore_ascii_case("gzip"));
        let updated = object.updated.as_deref().and_then(crate::time::Time::parse);
        Ok(Some(Entry {
            path: object_path(name)?,
            kind: if gzip { Kind::Gzip } else { Kind::File },
            size,
            stamp: object.generation,
            crc: Some(crc),
            mode: 0o444,
            group: None,
            modified_ns: updated.and_then(|time| time.millis().checked_mul(1_000_000)),
        }))
    }

    /// Gives `sink` each stored byte of the range exactly once, however often the connection breaks.
    pub fn read(
        &self,
        entry: &Entry,
        (mut start, end): (u64, u64),
        sink: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        self.http.wait(async {
            let mut retry = Retry::new(self.timeout);
            while start < end {
                let before = start;
                match self.read_once(entry, &mut start, end, sink).await {
                    Ok(()) => {}
                    Err(fault) if fault.cause != Cause::Unreachable => return Err(fault),
                    Err(_) if start > before => retry = Retry::new(self.timeout),
                    Err(fault) if !retry.pause().await => return Err(fault),
                    Err(_) => {}
                }
            }
            Ok(())
        })
    }

    async fn read_once(
        &self,
        entry: &Entry,
        start: &mut u64,
        end: u64,
        sink: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let name = format!("{}{}", self.prefix, entry.path.display());
        let url = format!("{}/{}", self.objects_url, utf8_percent_encode(&name, ESCAPED));
        let mut request = self.client.get(url).query(&[("alt", "media"), ("generation", &entry.stamp)]);
        if entry.kind == Kind::Gzip {
            // Otherwise it is served inflated, which no checksum covers.
            request = request.header(header::ACCEPT_ENCODING, "gzip");
        }
        if (*start, end) != (0, entry.size) {
            request = request.header(header::RANGE, format!("bytes={start}-{}", end - 1));
        }
        let mut reply = self.send(request, Some(&name)).await?;
        // A server may ignore the range and send everything.
        let mut position = if reply.status() == StatusCode::PARTIAL_CONTENT { *start } else { 0 };
        // Reading to the end of the body lets the connection be used again.
        while let Some(piece) = reply.chunk().await.map_err(unreachable)? {
            let within = |offset: u64| offset.saturating_sub(position).min(piece.len() as u64) as usize;
            let wanted = &piece[within(*start)..within(end)];
            sink(wanted)?;
            *start += wanted.len() as u64;
            position += piece.len() as u64;
            if position > end {
                break;
            }
        }
        if *start < end { Err(self.changed(&name)) } else { Ok(()) }
    }

    /// A fault that is worth another try is [`Cause::Unreachable`].
    async fn send(&self, request: RequestBuilder, object: Option<&str>) -> Result<Response> {
        let mut reply = self.pass.send(request).await?;
        let status = reply.status();
        if status.is_success() {
            return Ok(reply);
        }
        let body = reply.chunk().await.ok().flatten().filter(|body| body.len() <= MAX_ERROR_BYTES);
        let body: serde_json::Value =
            body.and_then(|body| serde_json::from_slice(&body).ok()).unwrap_or_default();
        let said = body["error"]["message"].as_str().unwrap_or_default();
        let place = format!("gs://{}/{}", self.name, object.unwrap_or(&self.prefix).escape_debug());
        Err(match (status.as_u16(), object) {
            (404, None) => Cause::MissingSource
                .because(format!("the bucket {} does not exist; check its name", self.name)),
            (404 | 412 | 416, Some(object)) => self.changed(object),
            (401 | 403, _) => Cause::Denied.because(format!(
                "reading {place} was denied; grant the account roles/storage.objectViewer on the bucket, \
                 and the VM a storage scope: {said:?}"
            )),
            (408 | 429 | 500.., _) => Cause::Unreachable.because(format!("{place}: {status}: {said:?}")),
            _ => Cause::Other.because(format!("{place}: {status}: {said:?}")),
        })
    }

    fn changed(&self, object: &str) -> Fault {
        let message =
            format!("{object:?} in {} changed while it was staged; stage it when it is at rest", self.name);
        Cause::SourceChanged.because(message)
    }

    fn garbled(&self, what: impl std::fmt::Display) -> Fault {
        Cause::Other.because(format!("{} does not answer like Cloud Storage: {what}", self.objects_url))
    }
}
