//! Bounds what a client may take: so many connections at once, each for so long, with so much to say.
//!
//! A new connection is always taken. At the limit an old one makes way, so idle clients shut nobody out.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::serve::Listener;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf, Take};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;

const MAX_CONNECTIONS: usize = 256;
const MAX_REQUEST_BYTES: u64 = 32 << 10;
const LIFETIME: Duration = Duration::from_secs(10);

pub(super) struct Gate {
    listener: TcpListener,
    /// Oldest first.
    places: Vec<Place>,
}

struct Place {
    peer: IpAddr,
    waits_for_us: Arc<AtomicBool>,
    /// Dropping it ends the connection.
    keep: oneshot::Sender<()>,
}

pub(super) struct Connection {
    stream: Take<TcpStream>,
    /// Its request has come, and it has taken all that we have written.
    waits_for_us: Arc<AtomicBool>,
    /// `None` once the connection has run out of time or lost its place.
    end: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
}

impl Gate {
    pub fn new(listener: TcpListener) -> Gate {
        Gate { listener, places: Vec::new() }
    }

    /// Of the address with the most connections, the oldest that is idle or slow goes first.
    fn make_room(&mut self) {
        self.places.retain(|place| !place.keep.is_closed());
        if self.places.len() < MAX_CONNECTIONS {
            return;
        }
        let mut counts = HashMap::<IpAddr, usize>::new();
        self.places.iter().for_each(|place| *counts.entry(place.peer).or_default() += 1);
        let claim = |at: &usize| {
            let place = &self.places[*at];
            (std::cmp::Reverse(counts[&place.peer]), place.waits_for_us.load(Ordering::Relaxed))
        };
        if let Some(weakest) = (0..self.places.len()).min_by_key(claim) {
            self.places.remove(weakest);
        }
    }
}

impl Listener for Gate {
    type Io = Connection;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Connection, SocketAddr) {
        // Connections that were just taken get to read their requests before a flood can displace them.
        tokio::task::yield_now().await;
        let (stream, peer) = Listener::accept(&mut self.listener).await;
        self.make_room();
        let ((keep, kept), waits_for_us) = (oneshot::channel(), Arc::<AtomicBool>::default());
        self.places.push(Place { peer: peer.ip(), waits_for_us: waits_for_us.clone(), keep });
        let end = tokio::time::timeout(LIFETIME, kept);
        let end = Box::pin(async { drop(end.await) });
        (Connection { stream: stream.take(MAX_REQUEST_BYTES), waits_for_us, end: Some(end) }, peer)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }
}

impl Connection {
    fn check_end(&mut self, context: &mut Context<'_>) -> io::Result<()> {
        self.end.take_if(|end| end.as_mut().poll(context).is_ready());
        self.end.as_ref().map(drop).ok_or_else(|| io::ErrorKind::TimedOut.into())
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.check_end(context)?;
        ready!(Pin::new(&mut self.stream).poll_read(context, buffer))?;
        let read = buffer.filled();
        if read.ends_with(b"\r\n\r\n") && !read.trim_ascii().is_empty() {
            self.waits_for_us.store(true, Ordering::Relaxed);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.check_end(context)?;
        let written = Pin::new(self.stream.get_mut()).poll_write(context, bytes);
        self.waits_for_us.store(written.is_ready(), Ordering::Relaxed);
        written
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(self.stream.get_mut()).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(self.stream.get_mut()).poll_shutdown(context)
    }
}
