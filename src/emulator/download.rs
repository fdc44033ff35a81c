//! An object's bytes: ranges, gzip transcoding, and bodies that are cut, corrupted or held on order.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::header;
use http::request::Parts;

use super::buckets::{Buckets, Content, How, Object, Spoil};
use super::errors::Problem;
use super::front::Front;

const PIECE_BYTES: u64 = 256 << 10;
const MAX_INFLATED_BYTES: u64 = 256 << 20;
const LONGEST_HOLD: Duration = Duration::from_secs(600);

enum Open {
    Memory(Bytes),
    File(File),
}

struct Download {
    front: Arc<Front>,
    content: Open,
    position: u64,
    end: u64,
    /// What goes wrong, and at which offset.
    spoil: Option<(How, u64)>,
    releases: u64,
}

pub fn answer(
    front: &Arc<Front>,
    buckets: &mut Buckets,
    request: &Parts,
    name: &str,
    object: &Object,
) -> Result<Response, Problem> {
    let text = |name| request.headers.get(name).and_then(|value| value.to_str().ok());
    let broken = |error: io::Error| Problem::new(500, "internalError", error.to_string());
    let mut response = Response::builder()
        .header(header::CONTENT_TYPE, "application/octet-stream")
        .header("x-goog-generation", object.generation)
        .header("x-goog-stored-content-length", object.size)
        .header("x-goog-hash", format!("crc32c={}", BASE64_STANDARD.encode(object.crc.to_be_bytes())));
    let mut content = match &object.content {
        Content::Memory(bytes) => Open::Memory(bytes.clone()),
        Content::File(path) => Open::File(File::open(path).map_err(broken)?),
    };
    let (mut start, mut end) = (0, object.size);
    let takes_gzip = text(header::ACCEPT_ENCODING).is_some_and(|accepted| accepted.contains("gzip"));
    if let (Open::Memory(stored), true) = (&content, object.gzip && !takes_gzip) {
        // As at Google, the range is then ignored.
        let mut inflated = Vec::new();
        let mut decoder = flate2::read::MultiGzDecoder::new(&stored[..]).take(MAX_INFLATED_BYTES + 1);
        end = decoder.read_to_end(&mut inflated).map_err(broken)? as u64;
        if end > MAX_INFLATED_BYTES {
            return Err(broken(io::Error::other("the emulator inflates at most 256 MiB")));
        }
        content = Open::Memory(inflated.into());
    } else {
        if object.gzip {
            response = response.header(header::CONTENT_ENCODING, "gzip");
        }
        if let Some(range) = text(header::RANGE).and_then(|range| parse_range(range, object.size)) {
            (start, end) = range;
            if start >= end {
                return Err(Problem::new(
                    416,
                    "requestedRangeNotSatisfiable",
                    "The range cannot be served.".into(),
                ));
            }
            response = response
                .status(206)
                .header(header::CONTENT_RANGE, format!("bytes {start}-{}/{}", end - 1, object.size));
        }
    }
    let spoil = buckets
        .begin_download(name)
        .map(|Spoil { how, after_bytes, .. }| (how, start.saturating_add(after_bytes)));
    let download =
        Download { front: front.clone(), content, position: start, end, spoil, releases: buckets.releases };
    let body = Body::from_stream(futures_util::stream::try_unfold(download, Download::next));
    response
        .header(header::CONTENT_LENGTH, end - start)
        .body(body)
        .map_err(|error| broken(io::Error::other(error)))
}

/// `None` for a header that is to be ignored.
fn parse_range(header: &str, size: u64) -> Option<(u64, u64)> {
    Some(match header.strip_prefix("bytes=")?.split_once('-')? {
        ("", last) => (size.saturating_sub(last.parse().ok()?), size),
        (first, "") => (first.parse().ok()?, size),
        (first, last) => (first.parse().ok()?, size.min(last.parse::<u64>().ok()?.saturating_add(1))),
    })
}

impl Download {
    async fn next(mut self) -> io::Result<Option<(Bytes, Download)>> {
        if self.position == self.end {
            return Ok(None);
        }
        let due = self.spoil.take_if(|(_, at)| *at == self.position).map(|(how, _)| how);
        match due {
            Some(How::Cut) => {
                // What came before is sent first.
                tokio::task::yield_now().await;
                return Err(io::Error::other("download cut"));
            }
            Some(How::Hold) => {
                let _held = Held::new(&self.front);
                self.front.until(LONGEST_HOLD, |inner| inner.buckets.releases > self.releases).await;
            }
            Some(How::Corrupt) | None => {}
        }
        let end = self.end.min(self.position + PIECE_BYTES).min(self.spoil.map_or(u64::MAX, |(_, at)| at));
        let mut piece = match &self.content {
            Open::Memory(bytes) => bytes.slice(self.position as usize..end as usize),
            Open::File(file) => {
                let mut piece = vec![0; (end - self.position) as usize];
                file.read_exact_at(&mut piece, self.position)?;
                piece.into()
            }
        };
        if due == Some(How::Corrupt) {
            piece = [&[!piece[0]], &piece[1..]].concat().into();
        }
        self.position = end;
        self.front.lock().buckets.counts.bytes_downloaded += piece.len() as u64;
        Ok(Some((piece, self)))
    }
}

/// Counts a held download until it goes on or its client hangs up.
struct Held<'a>(&'a Front);

impl Held<'_> {
    fn new(front: &Front) -> Held<'_> {
        front.lock().buckets.counts.held += 1;
        Held(front)
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.0.lock().buckets.counts.held -= 1;
    }
}
