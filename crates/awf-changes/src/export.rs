//! Turns the upper layers of overlays into a change stream.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;

use crate::{Attributes, Error, Item, MAX_DEPTH, Record, Writer, data_ranges, names_in};

const CHUNK_BYTES: usize = 256 * 1024;
/// A file that fits in one block, and has one, has no hole to look for.
const BLOCK_BYTES: u64 = 4096;

/// Where an overlay keeps its own extended attributes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Xattrs {
    /// Mounted by root with `redirect_dir=on,metacopy=off,index=off`.
    Trusted,
    /// Mounted in a user namespace with `userxattr`, which rules out redirects.
    User,
}

/// The layers of one overlay, which need not be mounted.
#[derive(Clone, Debug)]
pub struct Overlay {
    pub upper: PathBuf,
    /// Top first. They are read only for the contents of renamed directories.
    pub lowers: Vec<PathBuf>,
    pub xattrs: Xattrs,
    /// The reader can open the upper layer as its files' owner, so their bytes need not be sent.
    pub is_local: bool,
    /// If there are any, only the changes at and below these relative paths are sent.
    pub only: Vec<PathBuf>,
}

/// Writes the change stream of these overlays, one per tree.
///
/// Nothing may be writing to them, and the caller must be able to read every file in them.
pub fn export(overlays: &[Overlay], out: &mut dyn Write) -> Result<(), Error> {
    let mut writer = Writer::new(out)?;
    let mut files = Files::default();
    for overlay in overlays {
        writer.record(&Record::Tree)?;
        let mut exporter =
            Exporter { overlay, writer: &mut writer, files: &mut files, path: PathBuf::new() };
        let upper = open_root(&overlay.upper)
            .map_err(|source| Error::Overlay { path: overlay.upper.clone(), source })?;
        let root = Directory {
            upper: Some(upper),
            origin: Some(PathBuf::new()),
            complete: false,
            is_reachable: overlay.is_local,
        };
        exporter.directory(&root, 0)?;
    }
    writer.finish()
}

/// A directory as the guest saw it.
struct Directory {
    upper: Option<OwnedFd>,
    /// The path in the lower layers that shows through, unless the directory is opaque.
    origin: Option<PathBuf>,
    /// The host has other contents at this path, so the lower entries must be sent as well.
    complete: bool,
    /// The reader can get to its files in the upper layer.
    is_reachable: bool,
}

#[derive(Default)]
struct Files {
    sent: usize,
    /// The number in the stream of each file that has further names, by device and inode.
    linked: HashMap<(u64, u64), usize>,
    buffer: Vec<u8>,
}

struct Exporter<'a, W: Write> {
    overlay: &'a Overlay,
    writer: &'a mut Writer<W>,
    files: &'a mut Files,
    path: PathBuf,
}

impl<W: Write> Exporter<'_, W> {
    fn directory(&mut self, directory: &Directory, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH {
            let path = self.path.iter().take(8).collect();
            return Err(Error::TooDeep { path });
        }
        let lowers = match &directory.origin {
            Some(origin) if directory.complete => self.read(lower_stack(self.overlay, origin))?,
            _ => Vec::new(),
        };
        let layers: Vec<&OwnedFd> = directory.upper.iter().chain(&lowers).collect();
        let mut names = Vec::new();
        for (level, layer) in layers.iter().enumerate() {
            let found = self.read(names_in(layer))?;
            names.extend(found.into_iter().map(|name| (name, level)));
        }
        names.sort();
        names.dedup_by(|lower, higher| lower.0 == higher.0);
        for (name, level) in names {
            self.path.push(&name);
            let only = &self.overlay.only;
            let is_wanted = only.is_empty() || only.iter().any(|path| self.path.starts_with(path));
            if !is_wanted && !only.iter().any(|path| path.starts_with(&self.path)) {
                self.path.pop();
                continue;
            }
            let in_upper = level == 0 && directory.upper.is_some();
            let layer = layers[level];
            let stat = self.read(fs::statat(layer, &name, AtFlags::SYMLINK_NOFOLLOW))?;
            if FileType::from_raw_mode(stat.st_mode) == FileType::Directory {
                let mut child =
                    self.read(self.child(directory, in_upper.then_some(layer), &name))?;
                child.is_reachable &= stat.st_mode & 0o100 != 0;
                let item = Item::Directory {
                    attributes: Attributes::from(&stat),
                    complete: child.complete && is_wanted,
                };
                self.writer.record(&Record::Entry(name, item))?;
                self.directory(&child, depth + 1)?;
            } else if in_upper && directory.is_reachable && is_plain_file(&stat) {
                let attributes = Attributes::from(&stat);
                let item = Item::InLayer { attributes, size: stat.st_size.cast_unsigned() };
                self.writer.record(&Record::Entry(name, item))?;
            } else if !(directory.complete && is_whiteout(&stat)) {
                self.leaf(layer, name, &stat)?;
            }
            self.path.pop();
        }
        self.writer.record(&Record::Leave)
    }

    fn child(
        &self,
        parent: &Directory,
        upper_parent: Option<&OwnedFd>,
        name: &OsStr,
    ) -> io::Result<Directory> {
        let beside = |name: &OsStr| parent.origin.as_ref().map(|origin| origin.join(name));
        let upper =
            upper_parent.map(|layer| open_beneath(layer, name, OFlags::DIRECTORY)).transpose()?;
        let (opaque, redirect) = match (&upper, self.overlay.xattrs) {
            (None, _) => (None, None),
            (Some(upper), Xattrs::User) => (xattr(upper, "user.overlay.opaque")?, None),
            (Some(upper), Xattrs::Trusted) => {
                (xattr(upper, "trusted.overlay.opaque")?, xattr(upper, "trusted.overlay.redirect")?)
            }
        };
        let origin = match redirect.as_deref() {
            _ if opaque.as_deref() == Some(b"y") => None,
            Some([b'/', from_root @ ..]) => Some(OsStr::from_bytes(from_root).into()),
            Some(sibling) => beside(OsStr::from_bytes(sibling)),
            None => beside(name),
        };
        let complete = parent.complete || origin.as_ref() != Some(&self.path);
        Ok(Directory { upper, origin, complete, is_reachable: parent.is_reachable })
    }

    fn leaf(&mut self, layer: &OwnedFd, name: OsString, stat: &Stat) -> Result<(), Error> {
        let item = match FileType::from_raw_mode(stat.st_mode) {
            FileType::RegularFile => match self.files.linked.get(&(stat.st_dev, stat.st_ino)) {
                Some(&file) => Item::HardLink { file },
                None => return self.file(layer, name, stat),
            },
            FileType::Symlink => {
                let target = self.read(fs::readlinkat(layer, &name, Vec::new()))?;
                Item::Symlink {
                    mtime: Attributes::from(stat).mtime,
                    target: OsString::from_vec(target.into_bytes()),
                }
            }
            _ if is_whiteout(stat) => Item::Removed,
            _ => Item::Special,
        };
        self.writer.record(&Record::Entry(name, item))
    }

    fn file(&mut self, layer: &OwnedFd, name: OsString, stat: &Stat) -> Result<(), Error> {
        let size = stat.st_size.cast_unsigned();
        let opened = (size > 0).then(|| open_beneath(layer, &name, OFlags::NONBLOCK));
        let file = self.read(opened.transpose())?.map(File::from);
        let attributes = Attributes::from(stat);
        let item = Item::File { attributes, size };
        self.writer.record(&Record::Entry(name, item))?;
        if stat.st_nlink > 1 {
            let identity = (stat.st_dev, stat.st_ino);
            self.files.linked.insert(identity, self.files.sent);
        }
        self.files.sent += 1;
        let Some(file) = file else { return Ok(()) };
        if size <= BLOCK_BYTES && stat.st_blocks > 0 {
            return self.data(&file, 0..size);
        }
        self.read(data_ranges(&file, 0..size))?
            .into_iter()
            .try_for_each(|range| self.data(&file, range))
    }

    fn data(&mut self, file: &File, range: Range<u64>) -> Result<(), Error> {
        self.files.buffer.resize(CHUNK_BYTES, 0);
        for offset in range.clone().step_by(CHUNK_BYTES) {
            let left = usize::try_from(range.end - offset).unwrap_or(usize::MAX);
            let length = left.min(CHUNK_BYTES);
            let result = file.read_exact_at(&mut self.files.buffer[..length], offset);
            self.read(result)?;
            self.writer.data(offset, &self.files.buffer[..length])?;
        }
        Ok(())
    }

    /// Blames a failure on the entry in hand.
    fn read<T>(&self, result: Result<T, impl Into<io::Error>>) -> Result<T, Error> {
        result.map_err(|error| Error::Overlay { path: self.path.clone(), source: error.into() })
    }
}

/// The lower directories that the overlay merges at `path`, top first.
fn lower_stack(overlay: &Overlay, path: &Path) -> io::Result<Vec<OwnedFd>> {
    let roots = overlay.lowers.iter().map(|lower| open_root(lower));
    let mut stack = roots.collect::<io::Result<Vec<_>>>()?;
    for name in path {
        let mut next = Vec::new();
        for layer in &stack {
            match open_beneath(layer, name, OFlags::DIRECTORY) {
                Ok(directory) => next.push(directory),
                Err(Errno::NOENT) => {}
                // A whiteout, or anything else that is no directory, covers the layers below.
                Err(Errno::NOTDIR | Errno::LOOP) => break,
                Err(error) => return Err(error.into()),
            }
        }
        stack = next;
    }
    Ok(stack)
}

fn open_root(path: &Path) -> io::Result<OwnedFd> {
    File::open(path).map(OwnedFd::from)
}

fn open_beneath(parent: impl AsFd, name: &OsStr, flags: OFlags) -> Result<OwnedFd, Errno> {
    let flags = flags | OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    fs::openat(parent, name, flags, Mode::empty())
}

fn xattr(file: &OwnedFd, name: &str) -> io::Result<Option<Vec<u8>>> {
    let mut value = [0; 4096];
    match fs::fgetxattr(file, name, &mut value) {
        Ok(length) => Ok(Some(value[..length].to_vec())),
        Err(Errno::NODATA) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// A file with one name, which its owner may read and which grants nobody's rights.
fn is_plain_file(stat: &Stat) -> bool {
    FileType::from_raw_mode(stat.st_mode).is_file()
        && stat.st_nlink == 1
        && stat.st_mode & 0o7400 == 0o400
}

fn is_whiteout(stat: &Stat) -> bool {
    FileType::from_raw_mode(stat.st_mode) == FileType::CharacterDevice && stat.st_rdev == 0
}
