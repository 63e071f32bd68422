//! Finds the server name in a TLS client hello (RFC 8446, 4.1.2; RFC 6066, 3).
//!
//! A TLS library would also judge versions and ciphers, which is the server's business.

pub(super) const HANDSHAKE: u8 = 0x16;
const CLIENT_HELLO: usize = 1;
const SERVER_NAME: usize = 0;
const MAX_WIRE_BYTES: usize = 64 << 10;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Hello {
    Incomplete,
    Invalid,
    /// Every server name in it; normally one, or none.
    Names(Vec<String>),
}

/// Joins the records of a hello as they arrive.
#[derive(Default)]
pub(super) struct Assembler {
    consumed: usize,
    message: Vec<u8>,
}

impl Assembler {
    /// `wire` is all that the client has sent so far.
    pub fn read(&mut self, wire: &[u8]) -> Hello {
        loop {
            let mut message = Cursor(&self.message);
            match message.number(1) {
                None | Some(CLIENT_HELLO) => {}
                Some(_) => return Hello::Invalid,
            }
            if let Some(body) = message.vector(3) {
                return names(body).map_or(Hello::Invalid, Hello::Names);
            }
            let rest = &wire[self.consumed..];
            if rest.first().is_some_and(|&kind| kind != HANDSHAKE) {
                return Hello::Invalid;
            }
            let mut record = Cursor(rest);
            match record.take(3).and_then(|_| record.vector(2)) {
                Some(Cursor(fragment)) => self.message.extend_from_slice(fragment),
                None if wire.len() > MAX_WIRE_BYTES => return Hello::Invalid,
                None => return Hello::Incomplete,
            }
            self.consumed = wire.len() - record.0.len();
        }
    }
}

fn names(mut body: Cursor) -> Option<Vec<String>> {
    body.take(2 + 32)?;
    // The session, the cipher suites and the compression methods.
    for width in [1, 2, 1] {
        body.vector(width)?;
    }
    let mut names = Vec::new();
    let mut extensions = if body.0.is_empty() { Cursor(&[]) } else { body.vector(2)? };
    while !extensions.0.is_empty() {
        let (kind, mut data) = (extensions.number(2)?, extensions.vector(2)?);
        if kind == SERVER_NAME {
            let mut list = data.vector(2).filter(|_| data.0.is_empty())?;
            while list.number(1).is_some() {
                names.push(String::from_utf8_lossy(list.vector(2)?.0).into_owned());
            }
        }
    }
    body.0.is_empty().then_some(names)
}

struct Cursor<'a>(&'a [u8]);

impl<'a> Cursor<'a> {
    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    fn number(&mut self, width: usize) -> Option<usize> {
        Some(self.take(width)?.iter().fold(0, |sum, &byte| sum << 8 | usize::from(byte)))
    }

    /// Bytes preceded by their count.
    fn vector(&mut self, width: usize) -> Option<Cursor<'a>> {
        let length = self.number(width)?;
        self.take(length).map(Cursor)
    }
}
