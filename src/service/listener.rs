//! Takes requests from the control socket to the loop, each with the id of the user who made it.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Semaphore, oneshot};

use super::{Message, Sender};
use crate::control::{DEADLINE, Request};

const MAX_REQUEST_BYTES: u64 = 1 << 20;
const CONNECTIONS_PER_USER: usize = 128;

pub(super) struct Call {
    pub request: Request,
    pub uid: u32,
}

/// The answer as JSON, or why there is none.
pub(super) type Reply = Result<String, String>;

pub(super) async fn listen(listener: UnixListener, service: Sender) {
    // Each user has their own places, so that nobody can shut an operator out.
    let mut places = BTreeMap::<u32, Arc<Semaphore>>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let Ok(uid) = stream.peer_cred().map(|peer| peer.uid()) else { continue };
        let own = places.entry(uid).or_insert_with(|| Arc::new(Semaphore::new(CONNECTIONS_PER_USER)));
        let Ok(place) = own.clone().try_acquire_owned() else {
            let error =
                format!("you have {CONNECTIONS_PER_USER} requests open, which is the limit; try again");
            let _ = stream.into_std().and_then(|mut stream| stream.write(envelope(Err(error)).as_bytes()));
            continue;
        };
        let conversation = tokio::time::timeout(DEADLINE, converse(stream, uid, service.clone()));
        tokio::spawn(async move { (conversation.await.is_ok(), drop(place)) });
    }
}

async fn converse(mut stream: UnixStream, uid: u32, service: Sender) -> Option<()> {
    let mut line = Vec::new();
    BufReader::new((&mut stream).take(MAX_REQUEST_BYTES + 1)).read_until(b'\n', &mut line).await.ok()?;
    let reply = match serde_json::from_slice(&line) {
        _ if line.len() as u64 > MAX_REQUEST_BYTES => {
            Err(format!("the request is over the limit of {} MiB; name fewer nodes", MAX_REQUEST_BYTES >> 20))
        }
        Ok(request) => {
            let (sender, reply) = oneshot::channel();
            service.send(Message::Control(Call { request, uid }, sender)).ok()?;
            reply.await.ok()?
        }
        Err(error) => {
            Err(format!("the service does not understand the request ({error}); restart it after an upgrade"))
        }
    };
    stream.write_all(envelope(reply).as_bytes()).await.ok()
}

fn envelope(reply: Reply) -> String {
    match reply {
        Ok(json) => format!("{{\"Ok\":{json}}}"),
        Err(error) => serde_json::json!({ "Err": error }).to_string(),
    }
}
