//! Reads tar streams into a tree. File contents go to one scratch file, end to end.

use crate::error::{Context, Result};
use crate::limits::{BYTES, HEADER};
use crate::tree::{Extent, Kind, Node, Tree, refuse};
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};
use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use tar::EntryType;

const BUFFER: usize = 128 << 10;

pub(crate) struct Unpacked {
    pub tree: Tree,
    contents: File,
    stored: u64,
    /// The bytes of all the tar streams so far.
    total: u64,
}

impl Unpacked {
    pub fn new(scratch: File) -> Self {
        Self { tree: Tree::new(), contents: scratch, stored: 0, total: 0 }
    }

    pub fn read(&self, extent: Extent) -> io::Result<io::Take<&File>> {
        (&self.contents).seek(SeekFrom::Start(extent.start))?;
        Ok((&self.contents).take(extent.length))
    }

    /// Applies a whole uncompressed tar stream, and reads it to its end.
    pub fn apply(&mut self, stream: impl Read, what: &str) -> Result<()> {
        let reading = format!("unpack {what}");
        let allowance = Cell::new(HEADER.most);
        let mut archive = tar::Archive::new(Rationed { stream, allowance: &allowance });
        let mut contents = BufWriter::with_capacity(BUFFER, &self.contents);
        self.tree.begin_layer();
        for entry in archive.entries().to(&reading)? {
            let mut entry = entry.to(&reading)?;
            let (path, length) = (entry.path_bytes().into_owned(), entry.size());
            BYTES.charge(&mut self.total, length.saturating_add(HEADER.most - allowance.get()))?;
            allowance.set(HEADER.most);
            let target = entry.link_name_bytes().unwrap_or_default().into_owned();
            let kind = match entry.header().entry_type() {
                EntryType::XGlobalHeader => continue,
                EntryType::Directory => Kind::Directory,
                EntryType::Regular if path.ends_with(b"/") => Kind::Directory,
                EntryType::Regular | EntryType::Continuous if !is_sparse(&mut entry) => {
                    allowance.set(HEADER.most + length);
                    if io::copy(&mut entry, &mut contents).to(&reading)? != length {
                        return Err(refuse(&path, "the archive ends inside it"));
                    }
                    self.stored += length;
                    Kind::File(Extent { start: self.stored - length, length })
                }
                EntryType::Symlink if (1..4096).contains(&target.len()) && !target.contains(&0) => {
                    Kind::Symlink(target.into())
                }
                EntryType::Symlink => return Err(refuse(&path, "its link's target is no path")),
                EntryType::Link => {
                    self.tree.hard_link(&path, &target)?;
                    continue;
                }
                EntryType::Char | EntryType::Block | EntryType::Fifo => Kind::Omitted,
                _ => return Err(refuse(&path, "it is a sparse file, or of an unknown type")),
            };
            // The setuid and setgid bits are dropped. Some writers leave a number blank.
            let mode = (entry.header().mode().unwrap_or(0o755) & 0o1777) as u16;
            self.tree.add(&path, Node::new(kind, mode, entry.header().mtime().unwrap_or(0)))?;
        }
        io::copy(&mut archive.into_inner(), &mut io::sink()).to(&reading)?;
        contents.flush().to(&reading)
    }
}

fn is_sparse(entry: &mut tar::Entry<impl Read>) -> bool {
    let mut records = entry.pax_extensions().into_iter().flatten().flatten().flatten();
    records.any(|record| record.key_bytes().starts_with(b"GNU.sparse."))
}

/// The tar reader keeps long names and extended headers in memory, however large they claim to be.
struct Rationed<'a, R> {
    stream: R,
    allowance: &'a Cell<u64>,
}

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.stream.read(buffer)?;
        let left = self.allowance.get().checked_sub(count as u64);
        self.allowance.set(left.ok_or_else(|| io::Error::other(HEADER.passed()))?);
        Ok(count)
    }
}

/// The first bytes decide, since `docker save` declares no compression and others declare it wrongly.
pub(crate) fn decompress<'a>(mut stream: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut magic = Vec::new();
    stream.by_ref().take(4).read_to_end(&mut magic)?;
    let stream = BufReader::with_capacity(BUFFER, io::Cursor::new(magic.clone()).chain(stream));
    Ok(match magic[..] {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(stream)),
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
            Box::new(Zstd { stream, frame: FrameDecoder::new() })
        }
        _ => Box::new(stream),
    })
}

/// Reads any number of frames, as in `zstd:chunked` layers.
struct Zstd<R> {
    stream: R,
    frame: FrameDecoder,
}

impl<R: BufRead> Read for Zstd<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        use {FrameDecoderError::ReadFrameHeaderError as Header, ReadFrameHeaderError::SkipFrame};
        let Self { stream, frame } = self;
        while frame.can_collect() == 0 {
            if !frame.is_finished() {
                let one = BlockDecodingStrategy::UptoBlocks(1);
                frame.decode_blocks(&mut *stream, one).map_err(io::Error::other)?;
            } else if stream.fill_buf()?.is_empty() {
                return Ok(0);
            } else {
                match frame.reset(&mut *stream) {
                    Err(Header(SkipFrame { length, .. })) => {
                        io::copy(&mut stream.take(length.into()), &mut io::sink())?;
                    }
                    other => other.map_err(io::Error::other)?,
                }
            }
        }
        frame.read(buffer)
    }
}
