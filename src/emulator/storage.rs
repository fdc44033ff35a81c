//! Cloud Storage's JSON API: which method and path mean what, and the calls that answer with JSON.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::Query;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use http::request::Parts;
use http::{StatusCode, header};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde_json::{Value, json};

use super::buckets::{Access, Bucket, Content, Object, PAGE_SIZE};
use super::download;
use super::errors::{Problem, Reply};
use super::front::{Front, Inner, json_text};
use super::interference::Effect;
use super::mask::Mask;
use crate::time::Time;

/// Uploads are kept in memory. Larger objects come from a directory.
pub const MAX_UPLOAD_BYTES: usize = 1 << 30;
const MAX_NAME_BYTES: usize = 1024;

struct Call<'a> {
    request: &'a Parts,
    query: BTreeMap<String, String>,
}

pub fn serves(path: &str) -> bool {
    ["/storage/v1/", "/download/storage/v1/", "/upload/storage/v1/"].iter().any(|root| path.starts_with(root))
}

pub fn answer(front: &Arc<Front>, arrived: Time, request: &Parts, body: Bytes) -> Response {
    let response = route(front, request, body)
        .unwrap_or_else(|problem| json_text(problem.status, problem.body().to_string()));
    front.log(arrived, request, response.status().as_u16());
    response
}

fn route(front: &Arc<Front>, request: &Parts, body: Bytes) -> Result<Response, Problem> {
    let Query(query) = Query::try_from_uri(&request.uri).map_err(|error| invalid(error.body_text()))?;
    let call = Call { request, query };
    let (method, path) = (request.method.as_str(), request.uri.path());
    let (root, rest) = path.split_once("/storage/v1/").unwrap_or_default();
    let parts: Vec<_> = rest.split('/').map(|part| percent_decode_str(part).decode_utf8_lossy()).collect();
    let parts: Vec<&str> = parts.iter().map(AsRef::as_ref).collect();
    let (crc, inner) = (crc32c::crc32c(&body), &mut *front.lock());
    if let Some(Effect::Fail(script)) = inner.interference.meet(method, path) {
        return Err(script.problem());
    }
    let mut reply = match (method, root, &parts[..]) {
        ("POST", "", ["b"]) => {
            let name = serde_json::from_slice::<Value>(&body).unwrap_or_default()["name"].take();
            let name = name.as_str().ok_or_else(|| Problem::required("name"))?;
            if inner.buckets.by_name.contains_key(name) {
                return Err(Problem::injected(409));
            }
            inner.buckets.by_name.insert(name.into(), Bucket::default());
            bucket_view(name)
        }
        ("GET", "", ["b", bucket]) => {
            call.bucket(inner, bucket, "buckets.get").map(|_| bucket_view(bucket))?
        }
        ("GET", "", ["b", bucket, "o"]) => {
            inner.buckets.counts.listings += 1;
            call.list(bucket, call.bucket(inner, bucket, "objects.list")?)?
        }
        ("POST", "/upload", ["b", bucket, "o"]) => call.upload(inner, bucket, body, crc)?,
        ("GET", "" | "/download", ["b", bucket, "o", name]) => {
            let object = call.object(call.bucket(inner, bucket, "objects.get")?, name)?;
            if call.parameter("alt") == Some("media") {
                return download::answer(front, &mut inner.buckets, request, name, &object);
            }
            call.view(bucket, name, &object)
        }
        ("DELETE", "", ["b", bucket, "o", name]) => {
            call.object(call.bucket(inner, bucket, "objects.delete")?, name)?;
            inner.buckets.by_name.get_mut(*bucket).and_then(|bucket| bucket.objects.remove(*name));
            return Ok(StatusCode::NO_CONTENT.into_response());
        }
        _ => {
            return Err(Problem::new(
                404,
                "notFound",
                format!("The emulator does not serve {method} {path}"),
            ));
        }
    };
    if let Some(mask) = call.parameter("fields").map(Mask::parse).transpose()? {
        mask.trim(&mut reply);
    }
    Ok(json_text(200, reply.to_string()))
}

fn invalid(message: impl Into<String>) -> Problem {
    Problem::new(400, "invalid", message.into())
}

fn bucket_view(name: &str) -> Value {
    json!({"kind": "storage#bucket", "id": name, "name": name})
}

impl Call<'_> {
    fn parameter(&self, key: &str) -> Option<&str> {
        self.query.get(key).map(String::as_str).filter(|value| !value.is_empty())
    }

    fn number(&self, key: &str) -> Result<Option<i64>, Problem> {
        self.parameter(key)
            .map(|text| text.parse().map_err(|_| Problem::invalid(key, text, "Must be a number.")))
            .transpose()
    }

    fn bucket<'a>(&self, inner: &'a Inner, name: &str, permission: &str) -> Result<&'a Bucket, Problem> {
        let has_token = inner.has_token(self.request)?;
        let bucket = inner.buckets.by_name.get(name);
        let bucket = bucket
            .ok_or_else(|| Problem::new(404, "notFound", "The specified bucket does not exist.".into()))?;
        let refusal = format!("The caller does not have storage.{permission} access to the bucket {name}.");
        match bucket.access {
            Access::Public => Ok(bucket),
            Access::Token if has_token => Ok(bucket),
            Access::ListOnly if permission == "objects.list" => Ok(bucket),
            Access::Token => Err(Problem::new(401, "required", refusal)),
            Access::ListOnly | Access::Denied => Err(Problem::new(403, "forbidden", refusal)),
        }
    }

    fn object(&self, bucket: &Bucket, name: &str) -> Result<Arc<Object>, Problem> {
        let wanted = self.number("generation")?;
        let object =
            bucket.objects.get(name).filter(|object| wanted.is_none_or(|wanted| wanted == object.generation));
        let object =
            object.ok_or_else(|| Problem::new(404, "notFound", format!("No such object: {name}")))?;
        self.check_generation(object.generation).map(|()| object.clone())
    }

    fn check_generation(&self, generation: i64) -> Result<(), Problem> {
        if self.number("ifGenerationMatch")?.is_some_and(|wanted| wanted != generation) {
            return Err(Problem::new(
                412,
                "conditionNotMet",
                "A precondition that you gave did not hold.".into(),
            ));
        }
        Ok(())
    }

    fn upload(&self, inner: &mut Inner, bucket: &str, body: Bytes, crc: u32) -> Reply {
        let name = self.parameter("name").ok_or_else(|| Problem::required("name"))?;
        if self.parameter("uploadType") != Some("media") {
            return Err(invalid("The emulator takes only uploadType=media."));
        } else if name.len() > MAX_NAME_BYTES || name.contains(['\r', '\n']) || matches!(name, "." | "..") {
            return Err(invalid("The specified object name is not valid."));
        }
        let old = self.bucket(inner, bucket, "objects.create")?.objects.get(name);
        self.check_generation(old.map_or(0, |old| old.generation))?;
        let (size, gzip) = (body.len() as u64, self.parameter("contentEncoding") == Some("gzip"));
        let object = inner.buckets.put(bucket, name.into(), (Content::Memory(body), size, crc), gzip);
        Ok(self.view(bucket, name, &*object.map_err(|error| invalid(error.to_string()))?))
    }

    fn list(&self, name: &str, bucket: &Bucket) -> Reply {
        let prefix = self.parameter("prefix").unwrap_or_default();
        let asked = self.number("maxResults")?.map_or(PAGE_SIZE, |asked| asked.max(1) as usize);
        let room = asked.min(bucket.page_size.unwrap_or(PAGE_SIZE));
        let decode = |token| String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(token).ok()?).ok();
        let from = self.parameter("pageToken").map_or(Some(prefix.to_owned()), decode);
        let from = from.ok_or_else(|| invalid("The page token is not valid."))?;
        let (mut reply, mut items, mut prefixes) =
            (json!({"kind": "storage#objects"}), Vec::new(), Vec::new());
        let objects = bucket.objects.range::<str, _>((Bound::Included(&*from), Bound::Unbounded));
        for (key, object) in objects.take_while(|(key, _)| key.starts_with(prefix)) {
            let folder_end = |mark: &str| Some(prefix.len() + key[prefix.len()..].find(mark)? + mark.len());
            let folder = self.parameter("delimiter").and_then(folder_end).map(|end| &key[..end]);
            if folder.is_some() && folder == prefixes.last().copied() {
                continue;
            } else if items.len() + prefixes.len() == room {
                reply["nextPageToken"] = BASE64_URL_SAFE_NO_PAD.encode(key).into();
                break;
            }
            match folder {
                Some(folder) => prefixes.push(folder),
                None => items.push(self.view(name, key, object)),
            }
        }
        for (key, list) in [("items", Value::from(items)), ("prefixes", Value::from(prefixes))] {
            if list != json!([]) {
                reply[key] = list;
            }
        }
        Ok(reply)
    }

    /// Like a composite object, it has no MD5.
    fn view(&self, bucket: &str, name: &str, object: &Object) -> Value {
        let host =
            self.request.headers.get(header::HOST).and_then(|host| host.to_str().ok()).unwrap_or_default();
        let (escaped, generation) = (utf8_percent_encode(name, NON_ALPHANUMERIC), object.generation);
        let mut view = json!({
            "kind": "storage#object",
            "bucket": bucket,
            "name": name,
            "size": object.size.to_string(),
            "generation": generation.to_string(),
            "metageneration": "1",
            "contentType": "application/octet-stream",
            "crc32c": BASE64_STANDARD.encode(object.crc.to_be_bytes()),
            "timeCreated": object.created,
            "updated": object.created,
            // Clients such as rclone follow this link, so it names the emulator.
            "mediaLink": format!("http://{host}/download/storage/v1/b/{bucket}/o/{escaped}?generation={generation}&alt=media"),
        });
        if object.gzip {
            view["contentEncoding"] = "gzip".into();
        }
        view
    }
}
