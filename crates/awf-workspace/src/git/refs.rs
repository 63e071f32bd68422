//! The values of a git directory's refs, however they are stored, on any side of a run.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use awf_changes::MAX_DEPTH;

use super::{MAX_FILE_BYTES, reftable};
use crate::apply::plan::Inputs;
use crate::path::{below, bytes, from_bytes};

pub(super) const HEAD: &[u8] = b"HEAD";
pub(super) const PACKED: &str = "packed-refs";

/// `HEAD`, or a name that starts with `refs/`.
pub(super) type Name = Vec<u8>;
pub(super) type Refs = BTreeMap<Name, Value>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Value {
    Object(Vec<u8>),
    Symbolic(Name),
    Malformed,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Launch,
    /// As the guest left it.
    Guest,
    Host,
}

impl Side {
    /// A file that is compared by value.
    pub fn read(self, inputs: Inputs<'_>, path: &Path) -> Option<Vec<u8>> {
        let Inputs { files, base, set, .. } = inputs;
        match self {
            Self::Host => files.trees.read(path, MAX_FILE_BYTES),
            Self::Guest if set.concerns(path) => {
                let node = set
                    .entries
                    .get(path)?
                    .node
                    .as_ref()
                    .filter(|_| !inputs.unread.borrow().contains(path))?;
                files.bytes(path, node, MAX_FILE_BYTES).ok()?
            }
            Self::Launch | Self::Guest => base.copy(path).map(<[u8]>::to_vec),
        }
    }

    /// Paths below `directory` at which there may be a file.
    fn paths(self, inputs: Inputs<'_>, directory: &Path, depth: usize) -> BTreeSet<PathBuf> {
        let mut paths = BTreeSet::new();
        if self == Self::Host {
            for name in inputs.files.trees.names(directory).unwrap_or_default() {
                let path = directory.join(name);
                if depth < MAX_DEPTH {
                    paths.append(&mut self.paths(inputs, &path, depth + 1));
                }
                paths.insert(path);
            }
            return paths;
        }
        paths.extend(below(&inputs.base.entries, directory).map(|(path, _)| path.to_path_buf()));
        if self == Self::Guest {
            paths.extend(below(&inputs.set.entries, directory).map(|(path, _)| path.to_path_buf()));
        }
        paths
    }

    pub fn has_reftables(self, inputs: Inputs<'_>, directory: &Path) -> bool {
        self.read(inputs, &directory.join(reftable::DIRECTORY).join(reftable::LIST)).is_some()
    }

    /// `None` if its reftables are incomplete or malformed.
    pub fn refs(self, inputs: Inputs<'_>, directory: &Path) -> Option<Refs> {
        if self.has_reftables(inputs, directory) {
            let stack = directory.join(reftable::DIRECTORY);
            return reftable::read(|name| self.read(inputs, &stack.join(name)));
        }
        // Git packs a ref before it removes the loose one, so the loose ones are read first.
        let mut loose = Refs::new();
        for path in self
            .paths(inputs, &directory.join("refs"), 0)
            .into_iter()
            .chain([directory.join("HEAD")])
        {
            let name = bytes(path.strip_prefix(directory).ok()?);
            if let Some(text) = self.read(inputs, &path).filter(|_| !name.ends_with(b".lock")) {
                loose.insert(name.to_vec(), Value::parse(&text));
            }
        }
        let mut refs =
            parse_packed(&self.read(inputs, &directory.join(PACKED)).unwrap_or_default());
        refs.append(&mut loose);
        Some(refs)
    }
}

impl Value {
    pub fn parse(text: &[u8]) -> Self {
        let text = text.trim_ascii();
        match (text.strip_prefix(b"ref:"), hex::decode(text)) {
            (Some(name), _) => Self::Symbolic(name.trim_ascii().to_vec()),
            (None, Ok(id)) if matches!(id.len(), 20 | 32) => Self::Object(id),
            _ => Self::Malformed,
        }
    }

    /// The contents of a loose ref.
    pub fn to_text(&self) -> Vec<u8> {
        match self {
            Self::Object(id) => format!("{}\n", hex::encode(id)).into_bytes(),
            Self::Symbolic(name) => [b"ref: ", &name[..], b"\n"].concat(),
            Self::Malformed => Vec::new(),
        }
    }
}

/// The rules of `git check-ref-format`.
pub(super) fn is_valid_name(name: &[u8]) -> bool {
    let is_valid_part = |part: &[u8]| {
        !part.is_empty()
            && part.len() <= 255
            && !part.starts_with(b".")
            && !part.ends_with(b".lock")
    };
    name.starts_with(b"refs/")
        && name.len() <= 1024
        && !name.ends_with(b".")
        && name.split(|&byte| byte == b'/').all(is_valid_part)
        && !name.iter().any(|byte| byte.is_ascii_control() || b" ~^:?*[\\".contains(byte))
        && !name.windows(2).any(|pair| pair == b".." || pair == b"@{")
}

/// The path that a ref has, or would have, as a loose file.
pub(super) fn path_of(directory: &Path, name: &[u8]) -> PathBuf {
    directory.join(from_bytes(name))
}

fn parse_packed_line(line: &[u8]) -> Option<(&[u8], Value)> {
    let line = line.trim_ascii_end();
    let (id, name) = line.split_at(line.iter().position(|&byte| byte == b' ')?);
    let (name, value) = (&name[1..], Value::parse(id));
    (matches!(value, Value::Object(_)) && is_valid_name(name)).then_some((name, value))
}

pub(super) fn parse_packed(text: &[u8]) -> Refs {
    let lines = text.split(|&byte| byte == b'\n').filter_map(parse_packed_line);
    lines.map(|(name, value)| (name.to_vec(), value)).collect()
}

/// It says nothing of what tags peel to, which git would believe.
pub(super) fn write_packed(refs: &Refs) -> Vec<u8> {
    let mut text = b"# pack-refs with: sorted \n".to_vec();
    for (name, value) in refs {
        text.extend([value.to_text().trim_ascii(), b" ", name, b"\n"].concat());
    }
    text
}

/// `packed-refs` without these refs and the `^` lines that follow them.
pub(super) fn packed_without(text: &[u8], deleted: &BTreeSet<&[u8]>) -> Vec<u8> {
    let mut is_dropped = false;
    let kept = text.split_inclusive(|&byte| byte == b'\n').filter(|line| {
        if !line.starts_with(b"^") {
            is_dropped = parse_packed_line(line).is_some_and(|(name, _)| deleted.contains(name));
        }
        !is_dropped
    });
    kept.flatten().copied().collect()
}
