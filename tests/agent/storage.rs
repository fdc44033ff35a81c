//! The emulator's Cloud Storage and metadata server, where staging alone would not notice a wrong answer.

use reqwest::Method;
use serde_json::json;

use crate::harness::*;

#[test]
fn objects_have_googles_checksums_ranges_generations_and_transcoding() {
    let lab = Lab::start();
    let old = lab.json(lab.upload("a/n", b"old"))["generation"].take();
    assert_eq!(lab.json(lab.upload("a/n", b"123456789"))["crc32c"], "4waSgw==");
    lab.json(lab.upload("zip", &gzip(b"inflated")).query(&[("contentEncoding", "gzip")]));
    lab.json(lab.upload("empty", b""));
    let read = |name: &str, query: &str, range: &str| {
        let request = lab.request(Method::GET, &format!("/storage/v1/b/lab/o/{name}?alt=media&{query}"));
        let answer = lab.send(request.header("range", format!("bytes={range}")));
        (answer.status, String::from_utf8(answer.body).unwrap())
    };
    for (range, wanted) in [("2-4", "345"), ("7-", "89"), ("-2", "89"), ("8-99", "9")] {
        assert_eq!(read("a%2Fn", "", range), (206, wanted.into()));
    }
    assert_eq!(
        [read("a%2Fn", "", "9-").0, read("empty", "", "0-").0, read("a/n", "", "0-").0],
        [416, 416, 404]
    );
    let pinned = |key| read("a%2Fn", &format!("{key}={}", old.as_str().unwrap()), "0-").0;
    assert_eq!([pinned("generation"), pinned("ifGenerationMatch")], [404, 412]);
    assert_eq!(read("zip", "", "1-2"), (200, "inflated".into()));
    let page = lab.get("/storage/v1/b/lab/o?delimiter=/&maxResults=2&fields=prefixes,items(name)");
    assert_eq!(page, json!({"prefixes": ["a/"], "items": [{"name": "empty"}]}));
}

#[test]
fn a_directory_can_be_served_as_a_bucket() {
    let (lab, files) = (Lab::start(), tree(&[("a/b", 600_000), ("c", 0)]));
    write_tree(&lab.path("in"), &files);
    let mut command = lab.ebbtide(&["emulate", "--listen", "127.0.0.1:0", "--bucket", "seeded=in"]);
    let mut server = Running(command.stdout(std::process::Stdio::piped()).spawn().unwrap());
    let mut url = String::new();
    std::io::BufRead::read_line(&mut std::io::BufReader::new(server.0.stdout.as_mut().unwrap()), &mut url)
        .unwrap();
    succeed(lab.ebbtide(&["stage", "gs://seeded", "out"]).env("STORAGE_EMULATOR_HOST", url.trim()));
    assert_holds(&lab.path("out"), &files);
}

#[test]
fn the_metadata_server_polls_limits_and_shows_guest_attributes_as_google_describes() {
    let lab = Lab::start();
    lab.create_vm("");
    let bare =
        |method, path: &str| lab.request(method, &format!("/vm/{NODE}/computeMetadata/v1/instance/{path}"));
    let call = |method, path: &str| bare(method, path).header("Metadata-Flavor", "Google");
    assert_eq!(lab.send(bare(Method::GET, "name")).status, 403);
    assert_eq!(lab.send(call(Method::GET, "attributes/absent")).status, 404);
    let first = lab.send(call(Method::GET, "preempted?wait_for_change=true&timeout_sec=0"));
    assert_eq!(first.body, b"FALSE");
    let poll =
        format!("preempted?wait_for_change=true&last_etag={}", first.headers["etag"].to_str().unwrap());
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| lab.send(call(Method::GET, &poll)).body);
        lab.event(json!({"kind": "preempt", "vm": NODE}));
        assert_eq!(waiting.join().unwrap(), b"TRUE");
    });

    let query = format!("{INSTANCES}/{NODE}/getGuestAttributes?queryPath=site/");
    assert_eq!(lab.send(lab.request(Method::GET, &query)).status, 404);
    let write = || lab.send(call(Method::PUT, "guest-attributes/site/key").body("value")).status;
    assert_eq!(write(), 200);
    assert_eq!(
        lab.get(&query)["queryValue"]["items"],
        json!([{"namespace": "site", "key": "key", "value": "value"}])
    );
    assert!((0..20).any(|_| write() == 429));
    std::fs::write(lab.path("exchanges"), lab.get("/emulator/exchanges").to_string()).unwrap();
    succeed(
        python()
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/python/validate.py"))
            .arg(lab.path("exchanges")),
    );
}
