//! The start line and the header fields.

use std::io;
use std::mem::MaybeUninit;

use bytes::{Buf, BytesMut};
use httparse::{Header, ParserConfig, Status};

use super::{Framing, malformed};
use crate::net::conn::Reader;

pub(crate) const MAX_HEAD: usize = 64 << 10;
const MAX_FIELDS: usize = 256;
/// Fields that each hop writes for itself.
pub(crate) const HOP_BY_HOP: [&str; 6] =
    ["connection", "proxy-connection", "keep-alive", "proxy-authorization", "upgrade", "host"];

/// Takes one head, through its empty line. Returns nothing if the stream ends before it starts.
pub(crate) async fn read_head(reader: &mut Reader<'_>) -> io::Result<Option<BytesMut>> {
    let mut searched = 0;
    loop {
        if searched == 0 {
            let blank = reader.buf.iter().take_while(|byte| b"\r\n".contains(byte)).count();
            reader.buf.advance(blank);
        }
        let buf = &reader.buf[..reader.buf.len().min(MAX_HEAD)];
        let mut ends = memchr::memchr_iter(b'\n', &buf[searched..]).map(|at| searched + at + 1);
        if let Some(end) =
            ends.find(|&end| matches!(buf[..end], [.., b'\n', b'\n'] | [.., b'\n', b'\r', b'\n']))
        {
            return Ok(Some(reader.buf.split_to(end)));
        }
        searched = buf.len();
        if searched == MAX_HEAD {
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, "its head exceeds 64 KiB"));
        }
        if !reader.fill().await? {
            return if searched == 0 { Ok(None) } else { Err(malformed("its head is cut short")) };
        }
    }
}

/// The fields of a head, and what they say about the connection.
pub(crate) struct Fields<'a> {
    list: Vec<Header<'a>>,
    /// The options of `Connection`, other than those read into the flags below.
    named: Vec<&'a [u8]>,
    length: Option<u64>,
    coding: Option<&'a [u8]>,
    upgrade: Option<&'a [u8]>,
    pub keep_alive: bool,
}

impl<'a> Fields<'a> {
    fn new(list: &[Header<'a>], minor: u8) -> io::Result<Fields<'a>> {
        let (mut length, mut coding, mut upgrade) = (None, None, None);
        let (mut close, mut keep_alive) = (false, minor == 1);
        let mut named = Vec::new();
        for field in list {
            if is(field, "content-length") {
                let digits = str::from_utf8(field.value).ok().filter(|v| !v.starts_with('+'));
                let value = digits.and_then(|digits| digits.parse::<u64>().ok());
                if value.is_none() || length.is_some_and(|earlier| Some(earlier) != value) {
                    return Err(malformed("its Content-Length is not one number"));
                }
                length = value;
            } else if is(field, "transfer-encoding") {
                if coding.replace(field.value).is_some() || minor == 0 {
                    return Err(malformed("its Transfer-Encoding is ambiguous"));
                }
            } else if is(field, "upgrade") {
                upgrade = Some(field.value);
            } else if is(field, "connection") || is(field, "proxy-connection") {
                for option in field.value.split(|&byte| byte == b',').map(<[u8]>::trim_ascii) {
                    if option.eq_ignore_ascii_case(b"close") {
                        close = true;
                    } else if option.eq_ignore_ascii_case(b"keep-alive") {
                        keep_alive = true;
                    } else if named.len() < MAX_FIELDS {
                        named.push(option);
                    }
                }
            }
        }
        let keep_alive = keep_alive && !close;
        Ok(Fields { list: list.to_vec(), named, length, coding, upgrade, keep_alive })
    }

    /// The protocol to switch to. HTTP/2 is not offered, as it would hide later requests.
    pub fn upgrade(&self) -> Option<&'a [u8]> {
        let is_h2 = |name: &[u8]| name.windows(2).any(|pair| pair.eq_ignore_ascii_case(b"h2"));
        self.upgrade.filter(|name| !is_h2(name))
    }

    /// Writes the fields that are meant for the far end.
    pub fn write_end_to_end(&self, out: &mut Vec<u8>) {
        for field in &self.list {
            let keep = if is(field, "content-length") {
                self.coding.is_none()
            } else {
                let name = field.name.as_bytes();
                is(field, "transfer-encoding")
                    || !(HOP_BY_HOP.iter().any(|hop| is(field, hop))
                        || self.named.iter().any(|named| named.eq_ignore_ascii_case(name)))
            };
            if keep {
                for part in [field.name.as_bytes(), b": ", field.value, b"\r\n"] {
                    out.extend_from_slice(part);
                }
            }
        }
    }

    fn text(&self, name: &'static str) -> impl Iterator<Item = &'a str> {
        let values = self.list.iter().filter(move |field| is(field, name));
        values.map(|field| str::from_utf8(field.value).unwrap_or("\u{fffd}"))
    }
}

pub(crate) struct Request<'a> {
    pub method: &'a str,
    pub target: &'a str,
    pub minor: u8,
    pub host: Option<&'a str>,
    pub agent: &'a str,
    pub framing: Framing,
    pub fields: Fields<'a>,
}

impl<'a> Request<'a> {
    pub fn parse(head: &'a [u8]) -> io::Result<Request<'a>> {
        let mut slots = [MaybeUninit::uninit(); MAX_FIELDS];
        let mut parsed = httparse::Request::new(&mut []);
        complete(parsed.parse_with_uninit_headers(head, &mut slots))?;
        let minor = parsed.version.unwrap_or_default();
        let fields = Fields::new(parsed.headers, minor)?;
        let framing = match (fields.coding, fields.length) {
            (None, length) => Framing::Length(length.unwrap_or(0)),
            (Some(coding), None) if coding.eq_ignore_ascii_case(b"chunked") => Framing::Chunked,
            _ => return Err(malformed("the length of its body is ambiguous")),
        };
        if fields.text("host").count() > 1 {
            return Err(malformed("it has more than one Host header"));
        }
        let (host, agent) = (fields.text("host").next(), fields.text("user-agent").next());
        Ok(Request {
            method: parsed.method.unwrap_or_default(),
            target: parsed.path.unwrap_or_default(),
            minor,
            host,
            agent: agent.unwrap_or_default(),
            framing,
            fields,
        })
    }

    pub fn version(&self) -> &'static str {
        if self.minor == 0 { "1.0" } else { "1.1" }
    }
}

pub(crate) struct Response<'a> {
    pub status: u16,
    pub reason: &'a str,
    pub framing: Framing,
    pub fields: Fields<'a>,
}

impl<'a> Response<'a> {
    /// `method` is that of the request being answered.
    pub fn parse(head: &'a [u8], method: &str) -> io::Result<Response<'a>> {
        let mut slots = [MaybeUninit::uninit(); MAX_FIELDS];
        let mut parsed = httparse::Response::new(&mut []);
        let mut parser = ParserConfig::default();
        parser.allow_spaces_after_header_name_in_responses(true);
        complete(parser.parse_response_with_uninit_headers(&mut parsed, head, &mut slots))?;
        let status = parsed.code.unwrap_or_default();
        let fields = Fields::new(parsed.headers, parsed.version.unwrap_or_default())?;
        let ends_chunked = |coding: &[u8]| {
            let last = coding.rsplit(|&byte| byte == b',').next().unwrap_or_default();
            last.trim_ascii().eq_ignore_ascii_case(b"chunked")
        };
        let framing = match (fields.coding, fields.length) {
            _ if method == "HEAD" || matches!(status, 100..=199 | 204 | 304) => Framing::Length(0),
            (Some(coding), _) if ends_chunked(coding) => Framing::Chunked,
            (None, Some(length)) => Framing::Length(length),
            _ => Framing::UntilClose,
        };
        Ok(Response { status, reason: parsed.reason.unwrap_or_default(), framing, fields })
    }
}

fn is(field: &Header, name: &str) -> bool {
    field.name.eq_ignore_ascii_case(name)
}

fn complete(parsed: httparse::Result<usize>) -> io::Result<()> {
    match parsed {
        Ok(Status::Complete(_)) => Ok(()),
        Err(httparse::Error::TooManyHeaders) => Err(malformed("it has more than 256 headers")),
        _ => Err(malformed("it is not HTTP/1.0 or HTTP/1.1")),
    }
}
