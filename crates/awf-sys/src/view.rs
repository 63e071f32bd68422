//! A file system tree described as plain data. [`crate::mount`] builds it.

use crate::Ids;
use crate::fs::{Stamp, any_path};
use crate::userns::IdMap;
use serde::{Deserialize, Serialize};
use std::borrow::Cow;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

/// Everything that a confined process sees. It starts as an empty directory in memory.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct View {
    /// What stands in for the empty directory, if anything.
    pub root: Option<Overlay>,
    /// Who owns what the view creates, when that is not the process that builds it.
    pub owner: Option<Ids>,
    pub entries: Vec<Entry>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    #[serde(with = "any_path")]
    pub path: PathBuf,
    pub source: Source,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Source {
    Directory,
    File {
        mode: u32,
        #[serde(serialize_with = "serde_bytes::serialize", deserialize_with = "owned_bytes")]
        contents: Cow<'static, [u8]>,
    },
    Symlink(#[serde(with = "any_path")] PathBuf),
    /// A file or tree from outside.
    Bind(Bind),
    /// A writable directory, created at this outside path.
    Scratch(#[serde(with = "any_path")] PathBuf),
    Overlay(Overlay),
    /// Another path of this view, with everything mounted below it.
    Alias(#[serde(with = "any_path")] PathBuf),
    /// Makes this path a mount of its own, which a [`Source::Freeze`] above it spares.
    Spare,
    /// Makes the mount at this path read-only, if the view has one.
    Freeze,
    /// Something empty and read-only, if the view holds anything at this path.
    Mask,
    /// A read-only file with these contents, on top of the file at this path.
    Cover(Vec<u8>),
    /// The outside device of the same path.
    Device,
    /// A new node for the outside device of the same path, for the view's owner. Needs root.
    OwnDevice,
    Memory,
    Proc,
    Sys,
    Terminals,
}

fn owned_bytes<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Cow<'static, [u8]>, D::Error> {
    serde_bytes::deserialize(from).map(Cow::Owned)
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Bind {
    #[serde(with = "any_path")]
    pub path: PathBuf,
    pub writable: bool,
    pub ids: Option<IdMap>,
    /// Refuse the file unless it is still the one that was checked.
    pub stamp: Option<Stamp>,
}

impl Bind {
    pub fn read_only(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), ..Self::default() }
    }

    pub fn writable(path: impl Into<PathBuf>) -> Self {
        Self { writable: true, ..Self::read_only(path) }
    }
}

/// A directory whose changes go to a private layer.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Overlay {
    /// The paths of the read-only layers, top first.
    pub layers: Vec<OsString>,
    pub ids: Option<IdMap>,
    /// Where the private layers are created.
    #[serde(with = "any_path")]
    pub store: PathBuf,
    pub patches: Vec<Patch>,
    /// Mounted in a user namespace, which cannot record renamed directories.
    pub rootless: bool,
    /// Ignore `fsync`. Unmounting then does not wait for the whole disk under the store.
    pub volatile: bool,
}

/// A path of an overlay's layers that reads differently, or with `None` is absent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Patch {
    #[serde(with = "any_path")]
    pub path: PathBuf,
    pub contents: Option<Vec<u8>>,
}

impl Overlay {
    pub fn upper(&self) -> PathBuf {
        self.store.join("upper")
    }

    pub(crate) fn patch_layer(&self) -> Option<PathBuf> {
        (!self.patches.is_empty()).then(|| self.store.join("patch"))
    }

    /// The read-only layers with the patches on top.
    pub fn lowers(&self) -> Vec<PathBuf> {
        self.patch_layer().into_iter().chain(self.layers.iter().map(PathBuf::from)).collect()
    }
}

impl View {
    pub fn add(&mut self, path: impl AsRef<Path>, source: Source) {
        self.entries.push(Entry { path: path.as_ref().to_owned(), source });
    }

    /// Adds `/proc`, `/sys` and the harmless part of `/dev`.
    pub fn add_kernel_interfaces(&mut self) {
        self.add("/proc", Source::Proc);
        self.add("/sys", Source::Sys);
        self.add("/dev/pts", Source::Terminals);
        self.add("/dev/shm", Source::Memory);
        for device in ["null", "zero", "full", "random", "urandom", "tty"] {
            self.add(format!("/dev/{device}"), Source::Device);
        }
        for (link, target) in [
            ("/dev/ptmx", "pts/ptmx"),
            ("/dev/fd", "/proc/self/fd"),
            ("/dev/stdin", "/proc/self/fd/0"),
            ("/dev/stdout", "/proc/self/fd/1"),
            ("/dev/stderr", "/proc/self/fd/2"),
        ] {
            self.add(link, Source::Symlink(target.into()));
        }
    }
}
