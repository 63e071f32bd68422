//! Relays a WebSocket message by message, so that each can be checked, metered and scrubbed.

mod memory;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::Mutex,
};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{
        Message,
        protocol::{CloseFrame, Role, WebSocketConfig},
    },
};

pub(crate) use self::memory::Memory;
use crate::scrub::Scrubber;

const MAX_MESSAGE: usize = 16 << 20;

/// Sees the data messages of one WebSocket.
pub(crate) trait Watcher {
    /// What to send upstream for the guest's `message`, or the reply that refuses it.
    fn outbound(&self, message: Bytes) -> impl Future<Output = Result<Bytes, String>> + Send;

    fn inbound(&self, message: &[u8]);

    /// Resolves once the upstream owes nothing that is still to be seen.
    fn settled(&self) -> impl Future<Output = ()> + Send;
}

pub(crate) struct Unwatched;

impl Watcher for Unwatched {
    async fn outbound(&self, message: Bytes) -> Result<Bytes, String> {
        Ok(message)
    }

    fn inbound(&self, _: &[u8]) {}

    async fn settled(&self) {}
}

pub(crate) async fn relay(
    guest: impl AsyncRead + AsyncWrite + Unpin,
    upstream: impl AsyncRead + AsyncWrite + Unpin,
    scrubber: &Scrubber,
    memory: &Memory,
    watcher: &impl Watcher,
) {
    let unfinished = [AtomicUsize::new(0), AtomicUsize::new(0)];
    let [of_guest, of_upstream] = &unfinished;
    let (Some(guest), Some(upstream)) =
        (memory.guests.lend(guest, of_guest), memory.upstreams.lend(upstream, of_upstream))
    else {
        return;
    };
    let config =
        WebSocketConfig::default().read_buffer_size(16 << 10).max_message_size(Some(MAX_MESSAGE));
    let guest = WebSocketStream::from_raw_socket(guest, Role::Server, Some(config)).await;
    let upstream = WebSocketStream::from_raw_socket(upstream, Role::Client, Some(config)).await;
    let (to_guest, mut from_guest) = guest.split();
    let (mut to_upstream, mut from_upstream) = upstream.split();
    let to_guest = Mutex::new(Some(to_guest));
    // The upstream is still read after the guest has gone, so a failure here ends nothing.
    let tell_guest = |message| async {
        let mut to_guest = to_guest.lock().await;
        if let Some(sink) = &mut *to_guest
            && sink.send(message).await.is_err()
        {
            // It would keep every further message in its buffer.
            *to_guest = None;
        }
    };

    let outbound = async {
        let mut farewell = None;
        while let Some(Ok(message)) = from_guest.next().await {
            let is_text = message.is_text();
            let message = match message {
                Message::Text(_) | Message::Binary(_) => {
                    of_guest.store(0, Relaxed);
                    match watcher.outbound(message.into_data()).await {
                        Ok(data) => data_message(is_text, data),
                        Err(refusal) => {
                            tell_guest(Message::text(refusal)).await;
                            continue;
                        }
                    }
                }
                // Each side's pings are answered here, and passed on to keep the other alive.
                Message::Ping(_) => message,
                Message::Close(frame) => {
                    farewell = frame;
                    continue;
                }
                Message::Pong(_) | Message::Frame(_) => continue,
            };
            if to_upstream.send(message).await.is_err() {
                // What the upstream said before it went is still to be relayed.
                std::future::pending::<()>().await;
            }
        }
        watcher.settled().await;
        drop(to_upstream.send(Message::Close(farewell)).await);
    };

    let inbound = async {
        while let Some(Ok(message)) = from_upstream.next().await {
            let is_text = message.is_text();
            let message = match message {
                Message::Text(_) | Message::Binary(_) => {
                    of_upstream.store(0, Relaxed);
                    let data = scrubber.clean(message.into_data());
                    watcher.inbound(&data);
                    data_message(is_text, data)
                }
                Message::Ping(_) => Message::Ping(Bytes::new()),
                Message::Close(frame) => Message::Close(frame.map(|frame| CloseFrame {
                    reason: scrubber.clean_text(&frame.reason).into(),
                    code: frame.code,
                })),
                Message::Pong(_) | Message::Frame(_) => continue,
            };
            tell_guest(message).await;
        }
    };

    tokio::select! {
        () = outbound => {}
        () = inbound => {}
    }
}

fn data_message(is_text: bool, data: Bytes) -> Message {
    match is_text.then(|| data.clone().try_into()) {
        Some(Ok(text)) => Message::Text(text),
        _ => Message::Binary(data),
    }
}
