//! Carries out one request. Every field of it is hostile.

use crate::nodes::{Nodes, ROOT};
use crate::wire::{self, Fields, Reply};
use crate::{Export, MAX_TRANSFER};
use rustix::fs::{
    self, AtFlags, FileType, Mode, OFlags, RenameFlags, ResolveFlags, Stat, Timespec,
};
use rustix::io::{Errno, ReadWriteFlags, Result};
use std::collections::HashMap;
use std::ffi::{CStr, OsStr};
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// How long the guest may trust a reply, in seconds.
const SHARED_VALIDITY: u64 = 1;
const FIXED_VALIDITY: u64 = 1 << 30;

pub struct Server {
    root: OwnedFd,
    export: Export,
    uid: u32,
    nodes: Nodes,
    /// Open files and directories, each with its node.
    handles: HashMap<u64, (u64, OwnedFd)>,
    opened: u64,
}

impl Server {
    pub fn new(root: &Path, export: Export) -> Result<Self> {
        let root = fs::open(root, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let uid = rustix::process::geteuid().as_raw();
        Ok(Self { root, export, uid, nodes: Nodes::default(), handles: HashMap::new(), opened: 0 })
    }

    /// Fills `reply`, and says whether the request takes one.
    pub fn answer(&mut self, request: &[u8], reply: &mut Vec<u8>) -> Result<bool> {
        let mut fields = Fields(request);
        let (_length, opcode, unique, node) =
            (fields.u32()?, fields.u32()?, fields.u64()?, fields.u64()?);
        fields.take::<16>()?;
        match opcode {
            wire::FORGET => self.nodes.forget(node, fields.u64()?),
            wire::BATCH_FORGET => {
                fields.take::<8>()?;
                while let (Ok(node), Ok(lookups)) = (fields.u64(), fields.u64()) {
                    self.nodes.forget(node, lookups);
                }
            }
            wire::INTERRUPT => {}
            _ => {
                reply.clear();
                reply.resize(wire::REPLY_HEADER, 0);
                let error = self.perform(opcode, node, fields, reply).err();
                reply.truncate(if error.is_some() { wire::REPLY_HEADER } else { reply.len() });
                let length = u32::try_from(reply.len()).map_err(|_| Errno::OVERFLOW)?;
                reply[..4].copy_from_slice(&length.to_ne_bytes());
                reply[4..8].copy_from_slice(&error.map_or(0, |e| -e.raw_os_error()).to_ne_bytes());
                reply[8..16].copy_from_slice(&unique.to_ne_bytes());
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn perform(
        &mut self,
        opcode: u32,
        node: u64,
        mut fields: Fields<'_>,
        reply: &mut Vec<u8>,
    ) -> Result<()> {
        match opcode {
            wire::INIT => {
                let sixteen = |value: u32| value.to_le_bytes()[..2].to_vec();
                reply.u32s(&[7, 31, MAX_TRANSFER, wire::FEATURES, 0, MAX_TRANSFER, 1]);
                reply.extend(sixteen(MAX_TRANSFER / 4096));
                reply.extend([0; 34]);
            }
            wire::LOOKUP => {
                let name = fields.name()?;
                match self.entry(node, name, reply) {
                    // Node 0 lets the guest remember that there is no such file.
                    Err(Errno::NOENT) if !self.is_shared(node) => {
                        reply.u64s(&[0, 0, FIXED_VALIDITY]);
                        reply.extend([0; 104]);
                    }
                    found => found?,
                }
            }
            wire::GETATTR => self.attributes(node, reply)?,
            wire::READLINK => {
                reply.extend(fs::readlinkat(self.open(node, OFlags::PATH)?, "", [])?.as_bytes())
            }
            wire::OPEN | wire::OPENDIR => {
                let flags = OFlags::from_bits_retain(fields.u32()?) & OFlags::RWMODE;
                if flags != OFlags::RDONLY && !self.is_shared(node) {
                    return Err(Errno::ROFS);
                }
                let file = self.open(node, flags | OFlags::NONBLOCK | OFlags::NOCTTY)?;
                self.hand_out(node, file, reply)?;
            }
            wire::READ => {
                let (file, offset, size) =
                    (self.handle(fields.u64()?)?, fields.u64()?, fields.u32()?);
                reply.resize(wire::REPLY_HEADER + size.min(MAX_TRANSFER) as usize, 0);
                let count = rustix::io::pread(file, &mut reply[wire::REPLY_HEADER..], offset)?;
                reply.truncate(wire::REPLY_HEADER + count);
            }
            wire::READDIR => {
                list(self.handle(fields.u64()?)?, fields.u64()?, fields.u32()?, reply)?
            }
            wire::RELEASE | wire::RELEASEDIR => drop(self.handles.remove(&fields.u64()?)),
            wire::STATFS => {
                let disk = fs::fstatvfs(self.open(node, OFlags::PATH)?)?;
                let block = disk.f_frsize.try_into().map_err(|_| Errno::OVERFLOW)?;
                reply.u64s(&[
                    disk.f_blocks,
                    disk.f_bfree,
                    disk.f_bavail,
                    disk.f_files,
                    disk.f_ffree,
                ]);
                reply.u32s(&[block, 255, block, 0, 0, 0, 0, 0, 0, 0]);
            }
            wire::WRITE => {
                let count = write(self.handle(fields.u64()?)?, fields)?;
                reply.u32s(&[count.try_into().map_err(|_| Errno::OVERFLOW)?, 0]);
            }
            wire::FSYNC | wire::FSYNCDIR => fs::fsync(self.handle(fields.u64()?)?)?,
            wire::SETATTR => {
                self.set_attributes(node, fields).and_then(|()| self.attributes(node, reply))?
            }
            _ => self.change_directory(opcode, node, fields, reply)?,
        }
        Ok(())
    }

    fn change_directory(
        &mut self,
        opcode: u32,
        node: u64,
        mut fields: Fields<'_>,
        reply: &mut Vec<u8>,
    ) -> Result<()> {
        match opcode {
            wire::CREATE => {
                let (flags, mode, _, name) =
                    (fields.u32()?, fields.u32()?, fields.take::<8>()?, fields.name()?);
                let kept = OFlags::RWMODE | OFlags::EXCL | OFlags::TRUNC;
                let own = OFlags::CREATE | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
                let flags = OFlags::from_bits_retain(flags) & kept | own;
                let file = fs::openat(self.writable(node)?, name, flags, harmless(mode))?;
                let created = self.entry_of(node, name, &fs::fstat(&file)?, reply)?;
                self.hand_out(created, file, reply)
            }
            wire::MKDIR => {
                let (mode, _, name) = (fields.u32()?, fields.u32()?, fields.name()?);
                fs::mkdirat(self.writable(node)?, name, harmless(mode))?;
                self.entry(node, name, reply)
            }
            wire::SYMLINK => {
                let name = fields.name()?;
                fs::symlinkat(fields.text()?, self.writable(node)?, name)?;
                self.entry(node, name, reply)
            }
            wire::LINK => {
                let ((from, old), name) = (self.locate(fields.u64()?)?, fields.name()?);
                fs::linkat(from, old, self.writable(node)?, name, AtFlags::empty())?;
                self.entry(node, name, reply)
            }
            wire::UNLINK | wire::RMDIR => {
                let flags =
                    if opcode == wire::RMDIR { AtFlags::REMOVEDIR } else { AtFlags::empty() };
                let name = fields.name()?;
                fs::unlinkat(self.writable(node)?, name, flags)?;
                self.nodes.detach(node, name);
                Ok(())
            }
            wire::RENAME | wire::RENAME2 => {
                let target = fields.u64()?;
                let flags =
                    if opcode == wire::RENAME2 { (fields.u32()?, fields.u32()?).0 } else { 0 };
                let flags = RenameFlags::from_bits_retain(flags) - RenameFlags::WHITEOUT;
                let (old, new) = (fields.name()?, fields.name()?);
                fs::renameat_with(self.writable(node)?, old, self.writable(target)?, new, flags)?;
                let (moved, replaced) =
                    (self.nodes.detach(node, old), self.nodes.detach(target, new));
                self.nodes.attach(moved, target, new);
                self.nodes.attach(
                    replaced.filter(|_| flags.contains(RenameFlags::EXCHANGE)),
                    node,
                    old,
                );
                Ok(())
            }
            _ => Err(Errno::NOSYS),
        }
    }

    /// Owners stay as they are: the guest has one user.
    fn set_attributes(&self, node: u64, mut fields: Fields<'_>) -> Result<()> {
        let (valid, _, handle, size, _) =
            (fields.u32()?, fields.u32()?, fields.u64()?, fields.u64()?, fields.u64()?);
        let (seconds, _) = ([fields.u64()?, fields.u64()?], fields.u64()?);
        let (nanoseconds, _, mode) = ([fields.u32()?, fields.u32()?], fields.u32()?, fields.u32()?);
        if valid & wire::SET_SIZE != 0 && valid & wire::SET_BY_HANDLE != 0 {
            fs::ftruncate(self.handle(handle)?, size)?;
            if self.nodes.path(node).is_err() {
                return Ok(());
            }
        }
        if !self.is_shared(node) {
            return Err(Errno::ROFS);
        }
        if valid & (wire::SET_SIZE | wire::SET_BY_HANDLE) == wire::SET_SIZE {
            fs::ftruncate(self.open(node, OFlags::WRONLY | OFlags::NONBLOCK)?, size)?;
        }
        let (dir, name) = self.locate(node)?;
        if valid & wire::SET_MODE != 0 {
            if FileType::from_raw_mode(self.stat(node)?.st_mode).is_symlink() {
                return Err(Errno::OPNOTSUPP);
            }
            fs::chmodat(&dir, &name, harmless(mode), AtFlags::empty())?;
        }
        let time = |index: usize, wanted: u32| Timespec {
            tv_sec: seconds[index].cast_signed(),
            tv_nsec: if valid & wanted == 0 { fs::UTIME_OMIT } else { nanoseconds[index].into() },
        };
        let times = fs::Timestamps {
            last_access: time(0, wire::SET_ATIME),
            last_modification: time(1, wire::SET_MTIME),
        };
        fs::utimensat(dir, name, &times, AtFlags::SYMLINK_NOFOLLOW)
    }

    fn is_shared(&self, node: u64) -> bool {
        let within = |path: &Path| self.export.shared.iter().any(|shared| path.starts_with(shared));
        self.nodes.path(node).is_ok_and(|path| within(&path))
    }

    /// Follows no symlink. The guest's own kernel does that.
    fn open_path(&self, path: &Path, flags: OFlags) -> Result<OwnedFd> {
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
        fs::openat2(
            &self.root,
            path,
            flags | OFlags::NOFOLLOW | OFlags::CLOEXEC,
            Mode::empty(),
            resolve,
        )
    }

    fn open(&self, node: u64, flags: OFlags) -> Result<OwnedFd> {
        self.open_path(&self.nodes.path(node)?, flags)
    }

    fn writable(&self, directory: u64) -> Result<OwnedFd> {
        if self.is_shared(directory) {
            self.open(directory, OFlags::PATH)
        } else {
            Err(Errno::ROFS)
        }
    }

    fn locate(&self, node: u64) -> Result<(OwnedFd, std::ffi::OsString)> {
        let path = self.nodes.path(node)?;
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::ROFS)?;
        Ok((self.open_path(parent, OFlags::PATH)?, name.to_owned()))
    }

    fn handle(&self, handle: u64) -> Result<&OwnedFd> {
        self.handles.get(&handle).map(|open| &open.1).ok_or(Errno::BADF)
    }

    fn hand_out(&mut self, node: u64, file: OwnedFd, reply: &mut Vec<u8>) -> Result<()> {
        let kind = FileType::from_raw_mode(fs::fstat(&file)?.st_mode);
        if !kind.is_file() && !kind.is_dir() {
            return Err(Errno::ACCESS);
        }
        self.opened += 1;
        self.handles.insert(self.opened, (node, file));
        reply.u64s(&[self.opened]);
        reply.u32s(&[if self.is_shared(node) { 0 } else { wire::KEEP_CACHE }, 0]);
        Ok(())
    }

    /// A file that has lost its name can still be open.
    fn stat(&self, node: u64) -> Result<Stat> {
        let named = self.open(node, OFlags::PATH).and_then(fs::fstat).ok();
        let named =
            named.filter(|stat| node == ROOT || self.nodes.inode(node) == Some(stat.st_ino));
        let open = || self.handles.values().find(|open| open.0 == node).ok_or(Errno::STALE);
        named.map_or_else(|| fs::fstat(&open()?.1), Ok)
    }

    fn validity(&self, node: u64) -> u64 {
        if self.is_shared(node) { SHARED_VALIDITY } else { FIXED_VALIDITY }
    }

    fn owner(&self, stat: &Stat) -> (u32, u32) {
        if stat.st_uid == self.uid { self.export.owner } else { (0, 0) }
    }

    fn attributes(&self, node: u64, reply: &mut Vec<u8>) -> Result<()> {
        let stat = self.stat(node)?;
        reply.u64s(&[self.validity(node), 0]);
        reply.attributes(&stat, self.owner(&stat));
        Ok(())
    }

    fn entry(&mut self, parent: u64, name: &CStr, reply: &mut Vec<u8>) -> Result<()> {
        let path = self.nodes.path(parent)?.join(OsStr::from_bytes(name.to_bytes()));
        let stat = fs::fstat(self.open_path(&path, OFlags::PATH)?)?;
        self.entry_of(parent, name, &stat, reply).map(drop)
    }

    fn entry_of(
        &mut self,
        parent: u64,
        name: &CStr,
        stat: &Stat,
        reply: &mut Vec<u8>,
    ) -> Result<u64> {
        let node = self.nodes.remember(parent, name, stat.st_ino)?;
        let validity = self.validity(node);
        reply.u64s(&[node, 0, validity, validity, 0]);
        reply.attributes(stat, self.owner(stat));
        Ok(node)
    }
}

/// Without the setuid and setgid bits.
fn harmless(mode: u32) -> Mode {
    Mode::from(mode & 0o1777)
}

/// Each write says whether it appends. A mapped page does not, however its file was opened.
fn write(file: &OwnedFd, mut fields: Fields<'_>) -> Result<usize> {
    let (offset, _, open_flags, _) =
        (fields.u64()?, fields.take::<16>()?, fields.u32()?, fields.u32()?);
    let mut flags = ReadWriteFlags::empty();
    flags
        .set(ReadWriteFlags::APPEND, OFlags::from_bits_retain(open_flags).contains(OFlags::APPEND));
    rustix::io::pwritev2(file, &[IoSlice::new(fields.0)], offset, flags)
}

fn list(directory: &OwnedFd, offset: u64, size: u32, reply: &mut Vec<u8>) -> Result<()> {
    fs::seek(directory, fs::SeekFrom::Start(offset))?;
    let mut buffer = [MaybeUninit::uninit(); 8192];
    let mut entries = fs::RawDir::new(directory, &mut buffer);
    while let Some(entry) = entries.next().transpose()? {
        let name = entry.file_name().to_bytes();
        let end = (reply.len() + 24 + name.len()).next_multiple_of(8);
        if end > wire::REPLY_HEADER + size.min(MAX_TRANSFER) as usize {
            break;
        }
        let kind = if entry.file_type() == FileType::Unknown {
            0
        } else {
            entry.file_type().as_raw_mode() >> 12
        };
        reply.u64s(&[entry.ino(), entry.next_entry_cookie()]);
        reply.u32s(&[name.len().try_into().map_err(|_| Errno::NAMETOOLONG)?, kind]);
        reply.extend(name);
        reply.resize(end, 0);
    }
    Ok(())
}
