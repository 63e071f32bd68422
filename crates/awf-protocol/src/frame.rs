//! The wire format: a greeting, then frames of a big-endian length and a postcard body.

use serde::{Deserialize, Serialize};
use std::io::{self, Read, Write};

const MAGIC: [u8; 4] = *b"AWF\0";
/// Changes with the layout of any frame or message.
const VERSION: u32 = 2;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the connection closed")]
    Closed,
    #[error("the connection failed")]
    Io(#[source] io::Error),
    #[error("the guest's supervisor is not AWF's; use the one from `awf setup`")]
    Foreign,
    #[error(
        "the guest's supervisor speaks protocol version {0} and this AWF speaks {VERSION}; \
         run `awf setup` again"
    )]
    Version(u32),
    #[error("a frame of {length} bytes is over the limit of {limit}")]
    Oversized { length: usize, limit: usize },
    #[error("a frame is malformed")]
    Malformed(#[from] postcard::Error),
    #[error("the {0:?} stream broke the rules of flow control")]
    Overrun(Stream),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, NotConnected, UnexpectedEof};
        match error.kind() {
            // A vsock that a snapshot's restore has reset counts as not connected.
            UnexpectedEof | ConnectionReset | BrokenPipe | NotConnected => Self::Closed,
            _ => Self::Io(error),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    Stdin,
    Stdout,
    Stderr,
    Changes,
}

pub(crate) const STREAMS: usize = 4;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Frame<'a, M> {
    Control(M),
    Data(Stream, #[serde(with = "serde_bytes")] &'a [u8]),
    /// The writer has finished.
    End(Stream),
    /// The reader has consumed this many more bytes.
    Credit(Stream, usize),
    /// The reader has gone.
    Refuse(Stream),
}

pub fn greet(writer: &mut impl Write) -> Result<(), Error> {
    Ok(writer.write_all(&[MAGIC, VERSION.to_be_bytes()].concat())?)
}

pub fn expect_greeting(reader: &mut impl Read) -> Result<(), Error> {
    if read_word(reader)? != MAGIC {
        return Err(Error::Foreign);
    }
    match u32::from_be_bytes(read_word(reader)?) {
        VERSION => Ok(()),
        other => Err(Error::Version(other)),
    }
}

fn read_word(reader: &mut impl Read) -> io::Result<[u8; 4]> {
    let mut word = [0; 4];
    reader.read_exact(&mut word).map(|()| word)
}

impl<'a, M> Frame<'a, M> {
    pub fn encode(&self) -> Result<Vec<u8>, Error>
    where
        M: Serialize,
    {
        let mut bytes = postcard::to_io(self, vec![0; 4])?;
        let length = bytes.len() - 4;
        let prefix =
            u32::try_from(length).map_err(|_| Error::Oversized { length, limit: 1 << 32 })?;
        bytes[..4].copy_from_slice(&prefix.to_be_bytes());
        Ok(bytes)
    }

    pub fn read(
        reader: &mut impl Read,
        buffer: &'a mut Vec<u8>,
        limit: usize,
    ) -> Result<Self, Error>
    where
        M: Deserialize<'a>,
    {
        let length = u32::from_be_bytes(read_word(reader)?) as usize;
        if length > limit {
            return Err(Error::Oversized { length, limit });
        }
        if buffer.len() < length {
            buffer.resize(length, 0);
        }
        reader.read_exact(&mut buffer[..length])?;
        Ok(postcard::from_bytes(&buffer[..length])?)
    }
}
