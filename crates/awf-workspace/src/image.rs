//! The read-only snapshot of a tree that a VM boots with.

use std::cmp::Reverse;
use std::ffi::OsString;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use crate::error::{During, Error, Result};
use crate::record::remove_any;
use crate::text::{Shown, Size};
use crate::view::Tree;
use crate::walk::Census;

pub(crate) struct Image<'a> {
    pub tree: &'a Tree,
    pub destination: &'a Path,
    pub mkfs: &'a Path,
    pub limit_bytes: u64,
    pub owner: (u32, u32),
}

impl Image<'_> {
    /// Runs `mkfs.erofs` alongside the walk that `census` waits for, and stops it if the tree
    /// proves too large.
    pub fn write(&self, census: impl FnOnce() -> Result<Census>) -> Result<()> {
        let mut mkfs = self.spawn(&[])?;
        let census = census().and_then(|census| self.check_size(census));
        let written = match census {
            Ok(census) if census.unreadable.is_empty() => self.wait(mkfs),
            other => {
                let _ = mkfs.kill().and_then(|()| mkfs.wait());
                // The guest could not read these either, and mkfs.erofs would stop at the first.
                other.and_then(|census| self.wait(self.spawn(&census.unreadable)?))
            }
        };
        if written.is_err() {
            remove_any(self.destination)?;
        }
        written
    }

    fn spawn(&self, unreadable: &[PathBuf]) -> Result<Child> {
        let Tree { path, overrides, hidden } = self.tree;
        let unreadable = unreadable.iter().filter_map(|entry| entry.strip_prefix(path).ok());
        let left_out = overrides.iter().map(|(path, _)| path).chain(hidden);
        let exclusions = left_out.map(PathBuf::as_path).chain(unreadable).map(|path| {
            let mut argument = OsString::from("--exclude-path=");
            argument.push(path);
            argument
        });
        // A VMM may have the file open, and mkfs.erofs would replace one that is not empty.
        std::fs::File::create(self.destination).during("create", self.destination)?;
        Command::new(self.mkfs)
            .env_clear()
            .args(["--quiet", "-x-1", "--preserve-mtime"])
            .arg(format!("--force-uid={}", self.owner.0))
            .arg(format!("--force-gid={}", self.owner.1))
            .args(exclusions)
            .args([self.destination, path])
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .during("run", self.mkfs)
    }

    fn wait(&self, mut mkfs: Child) -> Result<()> {
        let mut complaint = Vec::new();
        if let Some(mut stderr) = mkfs.stderr.take() {
            stderr.read_to_end(&mut complaint).during("run", self.mkfs)?;
        }
        let status = mkfs.wait().during("run", self.mkfs)?;
        if status.success() {
            return Ok(());
        }
        let first = complaint.trim_ascii().split(|&byte| byte == b'\n').next();
        Err(Error::Image(format!("{} ({status})", Shown(first.unwrap_or_default()))))
    }

    fn check_size(&self, mut census: Census) -> Result<Census> {
        let size = census.sizes.iter().fold(0, |total, (_, size)| size.saturating_add(total));
        if size <= self.limit_bytes {
            return Ok(census);
        }
        census.sizes.sort_by_key(|&(_, size)| Reverse(size));
        let largest = census.sizes.iter().take(5).filter(|(_, size)| *size > 0);
        let largest: Vec<_> = largest
            .map(|(name, size)| format!("{} ({})", Shown::path(name), Size(*size)))
            .collect();
        Err(Error::WorkspaceTooLarge { size, limit: self.limit_bytes, largest: largest.join(", ") })
    }
}
