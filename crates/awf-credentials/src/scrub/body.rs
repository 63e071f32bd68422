//! Scrubs a response as it streams, decoding it first if it is compressed.

use std::{
    io, mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use async_compression::tokio::bufread::{BrotliDecoder, GzipDecoder, ZlibDecoder};
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use http::{HeaderMap, HeaderName, HeaderValue, Response, header};
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, SizeHint};
use tokio_util::io::{ReaderStream, StreamReader};

use super::Scrubber;

type BoxError = Box<dyn std::error::Error + Send + Sync>;
type Decoded = Pin<Box<dyn Stream<Item = io::Result<Bytes>> + Send>>;

/// The most that is decoded at once, however well the body was compressed.
const DECODED_CHUNK: usize = 32 << 10;

/// A body that can be scrubbed.
pub trait UpstreamBody: Body<Data = Bytes, Error: Into<BoxError>> + Send + Unpin + 'static {}

impl<B: Body<Data = Bytes, Error: Into<BoxError>> + Send + Unpin + 'static> UpstreamBody for B {}

/// A response that cannot be searched, and so cannot be passed on.
#[derive(Debug, thiserror::Error)]
#[error("the upstream used an encoding that was not asked for, which could hide a secret")]
pub struct UnreadableEncoding;

/// A response body with no secret in it.
pub struct Scrubbed<B> {
    source: Source<B>,
    scrubber: Arc<Scrubber>,
    /// The end of the last chunk, kept until the next shows whether a secret starts in it.
    held: Bytes,
    trailers: Option<HeaderMap>,
}

enum Source<B> {
    Plain(B),
    Decoded(Decoded),
    Ended,
}

/// The items of a comma-separated header.
fn items(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    let values = headers.get_all(name).into_iter();
    let items = values.flat_map(|value| value.as_bytes().split(|byte| *byte == b','));
    items.map(<[u8]>::trim_ascii).filter(|item| !item.is_empty())
}

/// Narrows a request's compression to what can be decoded here.
pub(crate) fn ask_for_readable_response(headers: &mut HeaderMap) {
    let readable = items(headers, header::ACCEPT_ENCODING).filter(|item| {
        let name = item.split(|byte| *byte == b';').next().unwrap_or_default();
        (["gzip", "deflate", "br", "identity"].iter())
            .any(|known| name.trim_ascii().eq_ignore_ascii_case(known.as_bytes()))
    });
    let accepted = readable.collect::<Vec<_>>().join(&b", "[..]);
    let accepted = (!accepted.is_empty()).then(|| HeaderValue::from_bytes(&accepted).ok());
    let accepted = accepted.flatten().unwrap_or(HeaderValue::from_static("identity"));
    headers.insert(header::ACCEPT_ENCODING, accepted);
    headers.remove(header::SEC_WEBSOCKET_EXTENSIONS);
}

pub(crate) fn response<B: UpstreamBody>(
    scrubber: &Arc<Scrubber>,
    response: Response<B>,
) -> Result<Response<Scrubbed<B>>, UnreadableEncoding> {
    let (mut head, body) = response.into_parts();
    head.extensions.remove::<hyper::ext::ReasonPhrase>();
    scrubber.clean_headers(&mut head.headers);
    let source =
        if body.is_end_stream() { Source::Ended } else { decode(&mut head.headers, body)? };
    let body =
        Scrubbed { source, scrubber: Arc::clone(scrubber), held: Bytes::new(), trailers: None };
    Ok(Response::from_parts(head, body))
}

fn decode<B: UpstreamBody>(
    headers: &mut HeaderMap,
    body: B,
) -> Result<Source<B>, UnreadableEncoding> {
    if items(headers, header::TRANSFER_ENCODING).any(|each| !each.eq_ignore_ascii_case(b"chunked"))
    {
        return Err(UnreadableEncoding);
    }
    let encodings: Vec<_> = items(headers, header::CONTENT_ENCODING)
        .map(<[u8]>::to_ascii_lowercase)
        .filter(|encoding| encoding != b"identity")
        .collect();
    let encoding = match &encodings[..] {
        [] => return Ok(Source::Plain(body)),
        [encoding] => &encoding[..],
        _ => return Err(UnreadableEncoding),
    };
    let encoded = StreamReader::new(body.into_data_stream().map_err(io::Error::other));
    let decoded: Decoded = match encoding {
        b"gzip" | b"x-gzip" => {
            let mut decoder = GzipDecoder::new(encoded);
            decoder.multiple_members(true);
            Box::pin(ReaderStream::with_capacity(decoder, DECODED_CHUNK))
        }
        b"deflate" => {
            Box::pin(ReaderStream::with_capacity(ZlibDecoder::new(encoded), DECODED_CHUNK))
        }
        b"br" => Box::pin(ReaderStream::with_capacity(BrotliDecoder::new(encoded), DECODED_CHUNK)),
        _ => return Err(UnreadableEncoding),
    };
    headers.remove(header::CONTENT_ENCODING);
    headers.remove(header::CONTENT_LENGTH);
    Ok(Source::Decoded(decoded))
}

impl<B: UpstreamBody> Scrubbed<B> {
    /// The next chunk from the upstream, or an empty one when there was something else.
    fn poll_source(&mut self, context: &mut Context<'_>) -> Poll<io::Result<Bytes>> {
        let (chunk, ended) = match &mut self.source {
            Source::Ended => (None, true),
            Source::Decoded(stream) => {
                (ready!(stream.as_mut().poll_next(context)).transpose()?, false)
            }
            Source::Plain(body) => {
                let frame = ready!(Pin::new(&mut *body).poll_frame(context)).transpose();
                match frame.map_err(io::Error::other)?.map(Frame::into_data) {
                    Some(Ok(chunk)) => (Some(chunk), body.is_end_stream()),
                    Some(Err(other)) => {
                        self.trailers = other.into_trailers().ok();
                        (None, true)
                    }
                    None => (None, true),
                }
            }
        };
        if ended || chunk.is_none() {
            self.source = Source::Ended;
        }
        Poll::Ready(Ok(chunk.unwrap_or_default()))
    }
}

impl<B: UpstreamBody> Body for Scrubbed<B> {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        while !matches!(self.source, Source::Ended) {
            let mut chunk = ready!(self.poll_source(context))?;
            if !self.held.is_empty() {
                chunk = [mem::take(&mut self.held), chunk].concat().into();
            }
            let mut chunk = self.scrubber.clean(chunk);
            if !matches!(self.source, Source::Ended) {
                self.held = chunk.split_off(chunk.len() - self.scrubber.undecided(&chunk));
            }
            if !chunk.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(chunk))));
            }
        }
        Poll::Ready(self.trailers.take().map(|mut trailers| {
            self.scrubber.clean_headers(&mut trailers);
            Ok(Frame::trailers(trailers))
        }))
    }

    fn is_end_stream(&self) -> bool {
        matches!(self.source, Source::Ended) && self.trailers.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        let unread = match &self.source {
            Source::Plain(body) => body.size_hint().exact(),
            Source::Decoded(_) => None,
            Source::Ended => Some(0),
        };
        unread.map_or_else(SizeHint::new, |unread| {
            SizeHint::with_exact(unread + self.held.len() as u64)
        })
    }
}
