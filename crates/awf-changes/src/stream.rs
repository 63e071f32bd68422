//! The wire format: a magic string, then length-prefixed records that walk each tree in order.
//!
//! A record names one path component, never a path, so a stream cannot describe anything below
//! a symlink or a file.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};

use rustix::fs::Stat;
use serde::{Deserialize, Serialize};

use crate::Error;

/// The deepest nesting of directories that a stream may describe.
pub const MAX_DEPTH: usize = 256;

const MAGIC: &[u8] = b"awf-changes 1\n";
const BUFFER_BYTES: usize = 256 * 1024;

/// A point in time, as a filesystem stores it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time {
    pub seconds: i64,
    pub nanos: u32,
}

impl Time {
    pub fn new(seconds: i64, nanos: impl TryInto<u32>) -> Self {
        let nanos = nanos.try_into().unwrap_or(0);
        Self { seconds, nanos }
    }

    pub fn now() -> Self {
        let time = rustix::time::clock_gettime(rustix::time::ClockId::Realtime);
        Self::new(time.tv_sec, time.tv_nsec)
    }

    #[must_use]
    pub fn plus_nanos(self, nanos: i64) -> Self {
        const SECOND: i64 = 1_000_000_000;
        let nanos = i64::from(self.nanos) + nanos;
        Self::new(self.seconds.saturating_add(nanos.div_euclid(SECOND)), nanos.rem_euclid(SECOND))
    }
}

/// The metadata that travels with an entry. Owners and extended attributes do not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attributes {
    pub mode: u32,
    pub mtime: Time,
}

impl From<&Stat> for Attributes {
    fn from(stat: &Stat) -> Self {
        Self { mode: stat.st_mode & 0o7777, mtime: Time::new(stat.st_mtime, stat.st_mtime_nsec) }
    }
}

/// One step of the walk.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Record {
    /// Enters the root of the next tree.
    Tree,
    /// An entry of the current directory. Names ascend in byte order.
    Entry(OsString, Item),
    /// `length` raw bytes follow, which belong at `offset` in the latest file.
    Data { offset: u64, length: u64 },
    /// Leaves the current directory or tree.
    Leave,
    /// Nothing is missing.
    End,
}

/// What the guest left under a name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Item {
    /// Enters a directory. If it is `complete`, whatever it does not list is gone.
    Directory {
        attributes: Attributes,
        complete: bool,
    },
    File {
        attributes: Attributes,
        size: u64,
    },
    /// Another name for the stream's `file`th file, counted from zero.
    HardLink {
        file: usize,
    },
    Symlink {
        mtime: Time,
        target: OsString,
    },
    /// A device, socket or FIFO.
    Special,
    Removed,
    /// A file with one name, whose bytes the host can read at this path in the upper layer.
    InLayer {
        attributes: Attributes,
        size: u64,
    },
}

/// Encodes a change stream.
pub struct Writer<W: Write>(BufWriter<W>);

impl<W: Write> Writer<W> {
    pub fn new(out: W) -> Result<Self, Error> {
        let mut writer = Self(BufWriter::with_capacity(BUFFER_BYTES, out));
        writer.put(MAGIC)?;
        Ok(writer)
    }

    pub fn record(&mut self, record: &Record) -> Result<(), Error> {
        let bytes = postcard::to_stdvec(record).map_err(|_| Error::Malformed)?;
        let length = u16::try_from(bytes.len()).map_err(|_| Error::Malformed)?;
        self.put(&length.to_le_bytes())?;
        self.put(&bytes)
    }

    /// Adds `bytes` at `offset` to the latest file.
    pub fn data(&mut self, offset: u64, bytes: &[u8]) -> Result<(), Error> {
        let length = bytes.len() as u64;
        self.record(&Record::Data { offset, length })?;
        self.put(bytes)
    }

    /// Marks the stream as whole and flushes it.
    pub fn finish(mut self) -> Result<(), Error> {
        self.record(&Record::End)?;
        self.0.flush().map_err(Error::Transfer)
    }

    fn put(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.0.write_all(bytes).map_err(Error::Transfer)
    }
}

/// Decodes a change stream. It checks the framing; what the records say is the caller's to check.
pub struct Reader<R: Read> {
    input: BufReader<R>,
    record: Vec<u8>,
}

impl<R: Read> Reader<R> {
    pub fn new(input: R) -> Result<Self, Error> {
        let mut input = BufReader::with_capacity(BUFFER_BYTES, input);
        let mut magic = [0; MAGIC.len()];
        input.read_exact(&mut magic).map_err(read_error)?;
        if magic != MAGIC {
            return Err(Error::Foreign);
        }
        let record = Vec::new();
        Ok(Self { input, record })
    }

    pub fn record(&mut self) -> Result<Record, Error> {
        let mut length = [0; 2];
        self.input.read_exact(&mut length).map_err(read_error)?;
        self.record.resize(u16::from_le_bytes(length).into(), 0);
        self.input.read_exact(&mut self.record).map_err(read_error)?;
        postcard::from_bytes(&self.record).map_err(|_| Error::Malformed)
    }

    /// Passes the `length` bytes that follow a [`Record::Data`] to `sink`, piece by piece.
    pub fn data<E: From<Error>>(
        &mut self,
        mut length: u64,
        mut sink: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        while length > 0 {
            let available = match self.input.fill_buf() {
                Ok([]) => return Err(Error::CutShort.into()),
                Ok(available) => available,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => return Err(read_error(error).into()),
            };
            let taken = available.len().min(length.try_into().unwrap_or(usize::MAX));
            sink(&available[..taken])?;
            self.input.consume(taken);
            length -= taken as u64;
        }
        Ok(())
    }
}

fn read_error(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => Error::CutShort,
        _ => Error::Transfer(error),
    }
}
