//! Where the bytes of a changed file go: to the record's pack, to a link of their own, or nowhere.

use std::fs::File;
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use awf_changes::Attributes;
use rustix::fs::{self, AtFlags, OFlags};

use super::Budget;
use crate::content::Content;
use crate::disk::free_bytes;
use crate::error::{During, Error, Result};
use crate::git;
use crate::ignores::Ignores;
use crate::node::{Blob, Extent, FILE_BITS, Kind, Stamp};
use crate::record::{Part, Record, Setup};
use crate::snapshot::{Held, Snapshot};
use crate::trees::Trees;

/// The share of the disk that the pack leaves free is a twentieth, up to this much.
const MAX_RESERVE_BYTES: u64 = 512 << 20;
/// A file of this size is worth a link of its own, and worth comparing with the original.
const LARGE_BYTES: u64 = 1 << 20;
const CHUNK_BYTES: u64 = 128 << 10;

/// What is known about a stream's files beyond what it says.
#[derive(Clone, Copy)]
pub(crate) struct Origin<'a> {
    pub setup: &'a Setup,
    /// Called only once there is a file, since a run without changes need not read its listing.
    pub snapshot: &'a dyn Fn() -> Option<&'a Snapshot>,
    /// The upper layer of each tree, unless they are in a VM.
    pub layers: &'a [PathBuf],
}

pub(super) struct Storage<'a> {
    origin: Origin<'a>,
    trees: Trees,
    layers: Trees,
    ignores: Option<Ignores<'a>>,
    pack_path: PathBuf,
    /// The writer, and how many bytes the disk can spare for it.
    pack: Option<(BufWriter<File>, u64)>,
    length: u64,
    moved_path: PathBuf,
    moved: Option<OwnedFd>,
    moved_files: u64,
    moved_bytes: u64,
}

impl<'a> Storage<'a> {
    pub fn new(record: &Record, origin: Origin<'a>) -> Result<Self> {
        // An earlier attempt may have been killed.
        record.remove(Part::Moved)?;
        Ok(Self {
            origin,
            trees: Trees::open_or_missing(record.summary.trees.iter().map(|path| &**path)),
            layers: Trees::open_or_missing(origin.layers.iter().map(PathBuf::as_path)),
            ignores: None,
            pack_path: record.path(Part::Pack),
            pack: None,
            length: 0,
            moved_path: record.path(Part::Moved),
            moved: None,
            moved_files: 0,
            moved_bytes: 0,
        })
    }

    pub fn position(&self) -> u64 {
        self.length
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        if !self.has_room_for(bytes.len() as u64)? {
            return Err(Error::NoRoom(self.pack_path.clone()));
        }
        self.length += bytes.len() as u64;
        self.pack()?.0.write_all(bytes).during("write", &self.pack_path)
    }

    /// The blob of the file whose `extents` have just been appended.
    pub fn packed(
        &mut self,
        path: &Path,
        attributes: Attributes,
        size: u64,
        extents: Vec<Extent>,
        is_cleared: bool,
    ) -> Result<Blob> {
        if let Some(original) = self.original(path, attributes, size, is_cleared) {
            let start = extents.first().map_or(self.length, |extent| extent.stored_at);
            let (pack, _) = self.pack()?;
            let mut take_back = || {
                pack.flush()?;
                let file = Arc::new(pack.get_ref().try_clone()?);
                let is_same =
                    Content::Disk { file, size, extents: extents.clone() }.equals(&original)?;
                if is_same {
                    pack.get_ref().set_len(start)?;
                    pack.seek(SeekFrom::Start(start))?;
                }
                io::Result::Ok(is_same)
            };
            if take_back().during("write", &self.pack_path)? {
                self.length = start;
                return Ok(Blob::InPlace);
            }
        }
        Ok(Blob::Packed { extents, link_group: None })
    }

    /// Stores the file that the guest left at `path` in an upper layer.
    pub fn take_from_layer(
        &mut self,
        path: &Path,
        attributes: Attributes,
        size: u64,
        is_cleared: bool,
        budget: &mut Budget,
    ) -> Result<Blob> {
        let source = self
            .trees
            .roots()
            .zip(self.origin.layers)
            .find_map(|(root, layer)| Some(layer.join(path.strip_prefix(root).ok()?)));
        let source = source.ok_or(Error::Invalid("names a layer that the run does not have"))?;
        let open =
            |layers: &Trees| layers.file(&source).and_then(Content::of).during("read", &source);
        if let Some(original) = self.original(path, attributes, size, is_cleared)
            && open(&self.layers)?.equals(&original).during("read", &source)?
        {
            return Ok(Blob::InPlace);
        }
        // Build outputs can be made again, so they are not synced, which would take as long as a copy.
        if self.is_ignored(path) {
            return self.link(path, &source);
        }
        if size >= LARGE_BYTES || !self.has_room_for(size)? {
            self.layers.file(&source).and_then(|file| file.sync_data()).during("write", &source)?;
            return self.link(path, &source);
        }
        let content = open(&self.layers)?;
        if content.size() != size {
            return Err(Error::Invalid("has a file that is still being written"));
        }
        budget.spend(size)?;
        self.pack_content(&content, path)
    }

    /// For a file that was found unchanged, and then turns out to have a second name.
    pub fn pack_original(&mut self, path: &Path) -> Result<Blob> {
        let content = (self.origin.snapshot)().and_then(|snapshot| snapshot.content(path));
        self.pack_content(
            &content.ok_or(io::Error::from(io::ErrorKind::NotFound)).during("read", path)?,
            path,
        )
    }

    /// Makes the pack durable, and returns the room that the linked files take.
    pub fn finish(mut self) -> Result<u64> {
        let (pack, _) = self.pack()?;
        pack.flush().and_then(|()| pack.get_ref().sync_data()).during("write", &self.pack_path)?;
        self.moved.map_or(Ok(()), fs::fsync).during("write", &self.moved_path)?;
        Ok(self.moved_bytes)
    }

    /// The file at launch, if the guest may have changed no more than its mode and time, and if
    /// those can be set on the host's own file.
    fn original(
        &self,
        path: &Path,
        attributes: Attributes,
        size: u64,
        is_cleared: bool,
    ) -> Option<Content<'static>> {
        if size < LARGE_BYTES || is_cleared {
            return None;
        }
        let snapshot = (self.origin.snapshot)()?;
        let entry = snapshot.listing.entry(path).filter(|entry| entry.given.is_none())?;
        let mut in_git = snapshot
            .listing
            .git_directories
            .iter()
            .flat_map(|directory| path.strip_prefix(&**directory));
        let is_read_by_git = in_git.any(|inner| git::File::at(inner).is_inspected());
        // A new mode would reach the file's other names, which may be outside the workspace.
        let own_links = 1 + u64::from(entry.held == Held::Link);
        let is_safe = (entry.stamp.attributes.mode ^ attributes.mode) & FILE_BITS == 0
            || self.trees.links(path).is_some_and(|links| links <= own_links);
        snapshot
            .content(path)
            .filter(|content| content.size() == size && is_safe && !is_read_by_git)
    }

    fn is_ignored(&mut self, path: &Path) -> bool {
        let Some(snapshot) = (self.origin.snapshot)() else { return false };
        self.ignores.get_or_insert_with(|| snapshot.ignores(self.origin.setup)).ignores(path, false)
    }

    fn link(&mut self, path: &Path, source: &Path) -> Result<Blob> {
        let number = self.moved_files;
        let mut link = || {
            let moved = match &self.moved {
                Some(moved) => moved,
                None => {
                    std::fs::create_dir(&self.moved_path)?;
                    self.moved.insert(fs::open(
                        &self.moved_path,
                        OFlags::CLOEXEC,
                        fs::Mode::empty(),
                    )?)
                }
            };
            let name = number.to_string();
            let (parent, file) = self.layers.parent(source)?;
            fs::linkat(parent, file, moved, &name, AtFlags::empty())?;
            let stat = fs::statat(moved, &name, AtFlags::SYMLINK_NOFOLLOW)?;
            if Stamp::from(&stat).kind != Kind::File {
                return Err(io::Error::other("it is no file"));
            }
            if rustix::process::geteuid().is_root() {
                let (user, group) = self.trees.owner(path)?;
                fs::chownat(moved, &name, Some(user), Some(group), AtFlags::SYMLINK_NOFOLLOW)?;
            }
            io::Result::Ok(stat.st_blocks.cast_unsigned() * 512)
        };
        self.moved_bytes += link().during("keep", source)?;
        self.moved_files += 1;
        Ok(Blob::Moved(number))
    }

    fn pack_content(&mut self, content: &Content<'_>, path: &Path) -> Result<Blob> {
        let mut extents = Vec::new();
        let mut buffer = Vec::new();
        for (offset, length) in content.spans().into_iter().filter(|(_, length)| *length > 0) {
            extents.push(Extent { offset, length, stored_at: self.length });
            let mut done = 0;
            while done < length {
                let step = CHUNK_BYTES.min(length - done);
                content.read(offset + done, step, &mut buffer).during("read", path)?;
                self.append(&buffer)?;
                done += step;
            }
        }
        Ok(Blob::Packed { extents, link_group: None })
    }

    fn has_room_for(&mut self, bytes: u64) -> Result<bool> {
        let room = self.pack()?.1;
        Ok(self.length + bytes <= room)
    }

    /// The pack is made on first use.
    fn pack(&mut self) -> Result<&mut (BufWriter<File>, u64)> {
        let open = match self.pack.take() {
            Some(open) => open,
            None => create_pack(&self.pack_path).during("create", &self.pack_path)?,
        };
        Ok(self.pack.insert(open))
    }
}

fn create_pack(path: &Path) -> io::Result<(BufWriter<File>, u64)> {
    let file = File::options().read(true).write(true).create(true).truncate(true).open(path)?;
    let disk = fs::fstatvfs(&file)?;
    let reserve = MAX_RESERVE_BYTES.min(disk.f_blocks.saturating_mul(disk.f_frsize) / 20);
    Ok((BufWriter::with_capacity(128 * 1024, file), free_bytes(path).saturating_sub(reserve)))
}
