//! Saves the work that the command left beside the workspace.

use awf_protocol::message::Strays;
use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

/// Tools make these in a home or a temporary directory, for themselves.
const CACHES: [&str; 3] = ["go", "node-compile-cache", "snap"];
/// This leaves room in a change set's depth for the way to the copy.
const MAX_DEPTH: usize = 128;

pub struct Watch {
    strays: Strays,
    before: BTreeSet<PathBuf>,
}

impl Watch {
    pub fn start(strays: &Strays) -> Self {
        Self { strays: strays.clone(), before: entries(strays) }
    }

    /// Call it when nothing else is running. What cannot be read is left out.
    pub fn save(&self) {
        for path in entries(&self.strays).difference(&self.before) {
            let inner = path.strip_prefix("/").unwrap_or(path);
            let copy = Path::new(&self.strays.destination).join(inner);
            if copy.parent().is_some_and(|parent| fs::create_dir_all(parent).is_ok()) {
                let _ = copy_tree(path, &copy, 0);
            }
        }
    }
}

/// Names that start with a dot are tools' own too.
fn entries(strays: &Strays) -> BTreeSet<PathBuf> {
    let all = strays.directories.iter().flat_map(fs::read_dir).flatten().flatten();
    let is_work = |entry: &fs::DirEntry| {
        let name = entry.file_name();
        !name.as_encoded_bytes().starts_with(b".") && !CACHES.iter().any(|cache| name == *cache)
    };
    all.filter(is_work).map(|entry| entry.path()).collect()
}

fn copy_tree(from: &Path, to: &Path, depth: usize) -> io::Result<()> {
    let kind = from.symlink_metadata()?.file_type();
    if kind.is_symlink() {
        std::os::unix::fs::symlink(fs::read_link(from)?, to)?;
    } else if kind.is_file() {
        fs::copy(from, to)?;
    } else if kind.is_dir() && depth < MAX_DEPTH {
        fs::create_dir_all(to)?;
        for entry in fs::read_dir(from)?.flatten() {
            let _ = copy_tree(&entry.path(), &to.join(entry.file_name()), depth + 1);
        }
    }
    Ok(())
}
