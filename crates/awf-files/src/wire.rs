//! The layout of FUSE messages, as in the kernel's `include/uapi/linux/fuse.h`, version 7.31.

use rustix::fs::Stat;
use rustix::io::{Errno, Result};
use std::ffi::CStr;

pub const LOOKUP: u32 = 1;
pub const FORGET: u32 = 2;
pub const GETATTR: u32 = 3;
pub const SETATTR: u32 = 4;
pub const READLINK: u32 = 5;
pub const SYMLINK: u32 = 6;
pub const MKDIR: u32 = 9;
pub const UNLINK: u32 = 10;
pub const RMDIR: u32 = 11;
pub const RENAME: u32 = 12;
pub const LINK: u32 = 13;
pub const OPEN: u32 = 14;
pub const READ: u32 = 15;
pub const WRITE: u32 = 16;
pub const STATFS: u32 = 17;
pub const RELEASE: u32 = 18;
pub const FSYNC: u32 = 20;
pub const INIT: u32 = 26;
pub const OPENDIR: u32 = 27;
pub const READDIR: u32 = 28;
pub const RELEASEDIR: u32 = 29;
pub const FSYNCDIR: u32 = 30;
pub const CREATE: u32 = 35;
pub const INTERRUPT: u32 = 36;
pub const BATCH_FORGET: u32 = 42;
pub const RENAME2: u32 = 45;

pub const SET_MODE: u32 = 1 << 0;
pub const SET_SIZE: u32 = 1 << 3;
pub const SET_ATIME: u32 = 1 << 4;
pub const SET_MTIME: u32 = 1 << 5;
pub const SET_BY_HANDLE: u32 = 1 << 6;

/// Keep a file's pages, and a directory's entries, from one open to the next.
pub const KEEP_CACHE: u32 = 1 << 1 | 1 << 3;
/// Asynchronous reads, large writes, invalidation by mtime, and a stated number of pages.
pub const FEATURES: u32 = 1 << 0 | 1 << 5 | 1 << 12 | 1 << 22;
pub const REPLY_HEADER: usize = 16;

/// The unread part of a request.
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    pub fn take<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (field, rest) = self.0.split_first_chunk().ok_or(Errno::INVAL)?;
        self.0 = rest;
        Ok(*field)
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.take().map(u32::from_ne_bytes)
    }

    pub fn u64(&mut self) -> Result<u64> {
        self.take().map(u64::from_ne_bytes)
    }

    pub fn text(&mut self) -> Result<&'a CStr> {
        let text = CStr::from_bytes_until_nul(self.0).map_err(|_| Errno::INVAL)?;
        self.0 = &self.0[text.count_bytes() + 1..];
        Ok(text)
    }

    /// One component of a path.
    pub fn name(&mut self) -> Result<&'a CStr> {
        let name = self.text()?;
        let is_plain =
            !matches!(name.to_bytes(), b"" | b"." | b"..") && !name.to_bytes().contains(&b'/');
        is_plain.then_some(name).ok_or(Errno::INVAL)
    }
}

pub trait Reply {
    fn u32s(&mut self, values: &[u32]);
    fn u64s(&mut self, values: &[u64]);
    fn attributes(&mut self, stat: &Stat, owner: (u32, u32));
}

impl Reply for Vec<u8> {
    fn u32s(&mut self, values: &[u32]) {
        self.extend(values.iter().flat_map(|value| value.to_ne_bytes()));
    }

    fn u64s(&mut self, values: &[u64]) {
        self.extend(values.iter().flat_map(|value| value.to_ne_bytes()));
    }

    fn attributes(&mut self, stat: &Stat, (uid, gid): (u32, u32)) {
        fn narrow(value: impl TryInto<u32>) -> u32 {
            value.try_into().unwrap_or(0)
        }
        // The view spans several file systems, whose inode numbers would collide.
        self.u64s(&[stat.st_ino ^ stat.st_dev << 40]);
        let signed = [stat.st_size, stat.st_blocks, stat.st_atime, stat.st_mtime, stat.st_ctime];
        self.u64s(&signed.map(i64::cast_unsigned));
        self.u32s(&[stat.st_atime_nsec, stat.st_mtime_nsec, stat.st_ctime_nsec].map(narrow));
        self.u32s(&[stat.st_mode, narrow(stat.st_nlink), uid, gid, narrow(stat.st_rdev), 4096, 0]);
    }
}
