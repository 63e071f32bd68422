//! Content digests, and a reader that computes one.

use crate::error::{Context, Error, Result};
use aws_lc_rs::digest::{self, SHA256};
use std::io::{self, Read};

/// A SHA-256 digest, written `sha256:HEX`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Digest([u8; 32]);

impl Digest {
    pub(crate) const FORM: &str = "a digest is sha256: and 64 hexadecimal digits";

    pub fn of(bytes: &[u8]) -> Self {
        Self::from_hash(digest::digest(&SHA256, bytes))
    }

    pub(crate) fn of_reader(reader: impl Read) -> io::Result<Self> {
        let mut hashing = Hashing::new(reader);
        io::copy(&mut hashing, &mut io::sink())?;
        Ok(Self::from_hash(hashing.state.finish()))
    }

    fn from_hash(digest: digest::Digest) -> Self {
        Self(digest.as_ref().try_into().expect("SHA-256 has 32 bytes"))
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        hex::FromHex::from_hex(text.strip_prefix("sha256:")?).ok().map(Self)
    }

    pub fn hex(&self) -> String {
        hex::encode(self.0)
    }

    pub(crate) fn expect(self, wanted: Self, what: &str) -> Result<()> {
        if self == wanted { Ok(()) } else { Err(Error::Mismatch { what: what.into(), wanted }) }
    }
}

impl std::fmt::Display for Digest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "sha256:{}", self.hex())
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}

impl TryFrom<String> for Digest {
    type Error = &'static str;

    fn try_from(text: String) -> std::result::Result<Self, Self::Error> {
        Self::parse(&text).ok_or(Self::FORM)
    }
}

pub(crate) struct Hashing<R> {
    inner: R,
    state: digest::Context,
}

impl<R: Read> Hashing<R> {
    pub fn new(inner: R) -> Self {
        Self { inner, state: digest::Context::new(&SHA256) }
    }

    /// Reads what is left, and checks the whole.
    pub fn finish(mut self, wanted: Digest, what: &str) -> Result<()> {
        io::copy(&mut self, &mut io::sink()).to(format_args!("read {what}"))?;
        Digest::from_hash(self.state.finish()).expect(wanted, what)
    }
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        self.state.update(&buffer[..count]);
        Ok(count)
    }
}
