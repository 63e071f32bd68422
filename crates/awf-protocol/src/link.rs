//! Control messages and flow-controlled streams over one connection. Both ends use this.

use crate::frame::{Error, Frame, STREAMS, Stream};
use crate::message::Message;
use std::collections::VecDeque;
use std::io::{self, BufReader, Read, Write};
use std::marker::PhantomData;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// The most bytes of one stream that can be on their way or waiting to be read.
const WINDOW: usize = 1 << 20;
/// The most bytes of a stream in one frame.
pub(crate) const CHUNK: usize = 128 << 10;

#[derive(Default)]
struct Flow {
    /// Received and not yet read.
    queue: VecDeque<u8>,
    /// Read and not yet acknowledged.
    consumed: usize,
    ended: bool,
    /// Sent and not yet acknowledged.
    in_flight: usize,
    refused: bool,
    /// The connection has gone.
    broken: bool,
}

struct Shared {
    writer: Mutex<Box<dyn Write + Send>>,
    flows: [(Mutex<Flow>, Condvar); STREAMS],
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Shared {
    fn send<M: serde::Serialize>(&self, frame: &Frame<'_, M>) -> Result<(), Error> {
        let bytes = frame.encode()?;
        Ok(lock(&self.writer).write_all(&bytes)?)
    }

    fn send_plain(&self, frame: &Frame<'_, ()>) -> io::Result<()> {
        self.send(frame).map_err(io::Error::other)
    }

    fn update<T>(&self, stream: Stream, change: impl FnOnce(&mut Flow) -> T) -> T {
        let (flow, changed) = &self.flows[stream as usize];
        let value = change(&mut lock(flow));
        changed.notify_all();
        value
    }

    fn wait(
        &self,
        stream: Stream,
        patience: Duration,
        ready: impl Fn(&Flow) -> bool,
    ) -> io::Result<MutexGuard<'_, Flow>> {
        let (flow, changed) = &self.flows[stream as usize];
        let (flow, _) = changed
            .wait_timeout_while(lock(flow), patience, |flow| !ready(flow) && !flow.broken)
            .unwrap_or_else(PoisonError::into_inner);
        match (ready(&flow), flow.broken) {
            (true, _) => Ok(flow),
            (false, true) => Err(io::Error::other(Error::Closed)),
            (false, false) => Err(io::ErrorKind::TimedOut.into()),
        }
    }
}

/// The sending side of a connection that carries messages of type `M`.
pub struct Link<M> {
    shared: Arc<Shared>,
    sends: PhantomData<fn(M)>,
}

impl<M> Clone for Link<M> {
    fn clone(&self) -> Self {
        Self { shared: Arc::clone(&self.shared), sends: PhantomData }
    }
}

impl<M: Message> Link<M> {
    /// Streams move only while some thread calls [`Inbound::receive`].
    pub fn new<R: Read>(
        reader: R,
        writer: impl Write + Send + 'static,
    ) -> (Self, Inbound<R, M::Reply>) {
        let writer: Box<dyn Write + Send> = Box::new(writer);
        let shared = Arc::new(Shared { writer: Mutex::new(writer), flows: Default::default() });
        let inbound = Inbound {
            reader: BufReader::new(reader),
            buffer: Vec::new(),
            shared: Arc::clone(&shared),
            receives: PhantomData,
        };
        (Self { shared, sends: PhantomData }, inbound)
    }

    pub fn send(&self, message: &M) -> Result<(), Error> {
        self.shared.send(&Frame::Control(message))
    }

    pub fn outgoing(&self, stream: Stream) -> Outgoing {
        Outgoing { shared: Arc::clone(&self.shared), stream }
    }

    pub fn incoming(&self, stream: Stream) -> Incoming {
        Incoming { shared: Arc::clone(&self.shared), stream, patience: Duration::MAX }
    }
}

/// The receiving side of a connection. Dropping it fails every stream that has not ended.
pub struct Inbound<R, M> {
    reader: BufReader<R>,
    buffer: Vec<u8>,
    shared: Arc<Shared>,
    receives: PhantomData<fn() -> M>,
}

impl<R: Read, M: Message> Inbound<R, M> {
    /// Feeds the streams until a control message arrives.
    pub fn receive(&mut self) -> Result<M, Error> {
        loop {
            let (stream, lawful) = match Frame::read(&mut self.reader, &mut self.buffer, M::LIMIT)?
            {
                Frame::Control(message) => return Ok(message),
                Frame::Data(stream, bytes) => {
                    let accept = |flow: &mut Flow| {
                        let held = flow.queue.len() + flow.consumed + bytes.len();
                        let lawful = !bytes.is_empty() && held <= WINDOW && !flow.ended;
                        lawful.then(|| flow.queue.extend(bytes)).is_some()
                    };
                    (stream, self.shared.update(stream, accept))
                }
                Frame::Credit(stream, count) => {
                    let settle = |flow: &mut Flow| {
                        let lawful = (1..=flow.in_flight).contains(&count);
                        lawful.then(|| flow.in_flight -= count).is_some()
                    };
                    (stream, self.shared.update(stream, settle))
                }
                Frame::End(stream) => {
                    (stream, !self.shared.update(stream, |f| std::mem::replace(&mut f.ended, true)))
                }
                Frame::Refuse(stream) => (
                    stream,
                    !self.shared.update(stream, |f| std::mem::replace(&mut f.refused, true)),
                ),
            };
            if !lawful {
                return Err(Error::Overrun(stream));
            }
        }
    }
}

impl<R, M> Drop for Inbound<R, M> {
    fn drop(&mut self) {
        for (flow, changed) in &self.shared.flows {
            lock(flow).broken = true;
            changed.notify_all();
        }
    }
}

/// Writes one stream, waiting while its reader is a window behind. Dropping it ends the stream.
pub struct Outgoing {
    shared: Arc<Shared>,
    stream: Stream,
}

impl Write for Outgoing {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if bytes.is_empty() {
            return Ok(0);
        }
        let has_room = |flow: &Flow| flow.in_flight < WINDOW || flow.refused;
        let mut flow = self.shared.wait(self.stream, Duration::MAX, has_room)?;
        if flow.refused {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let count = bytes.len().min(CHUNK).min(WINDOW - flow.in_flight);
        flow.in_flight += count;
        drop(flow);
        self.shared.send_plain(&Frame::Data(self.stream, &bytes[..count])).map(|()| count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Outgoing {
    fn drop(&mut self) {
        // If the connection has gone, the reader learns of that instead.
        let _ = self.shared.send_plain(&Frame::End(self.stream));
    }
}

/// Reads one stream. Dropping it early gives the writer a broken pipe.
pub struct Incoming {
    shared: Arc<Shared>,
    stream: Stream,
    patience: Duration,
}

impl Incoming {
    /// Makes a read fail after this long without data.
    #[must_use]
    pub fn with_patience(mut self, patience: Duration) -> Self {
        self.patience = patience;
        self
    }
}

impl Read for Incoming {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let has_news = |flow: &Flow| !flow.queue.is_empty() || flow.ended;
        let mut flow = self.shared.wait(self.stream, self.patience, has_news)?;
        let count = flow.queue.read(into)?;
        flow.consumed += count;
        if flow.consumed >= WINDOW / 4 && !flow.broken {
            let credit = std::mem::take(&mut flow.consumed);
            drop(flow);
            // What has arrived stays readable after the connection has gone.
            let _ = self.shared.send_plain(&Frame::Credit(self.stream, credit));
        }
        Ok(count)
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        if self.shared.update(self.stream, |flow| !flow.ended && !flow.broken) {
            let _ = self.shared.send_plain(&Frame::Refuse(self.stream));
        }
    }
}

#[cfg(test)]
mod tests;
