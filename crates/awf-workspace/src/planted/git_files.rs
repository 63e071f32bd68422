//! The files of a git directory that would make git run something, or show other than what is there.

use std::path::Path;

use super::{BAD_INDEX, Judge, is_work_tree, links};
use crate::apply::plan::{Draft, Inputs};
use crate::error::Result;
use crate::git::{self, File, Index, MAX_POINTER_BYTES, Repositories};
use crate::node::{Node, is_directory};
use crate::path::from_bytes;

const UNKNOWN: &str = "AWF does not know what git makes of this";

/// Why a change is withheld for its place alone, whatever it holds.
pub(super) fn misplaced(
    draft: &Draft<'_>,
    repositories: &Repositories,
    path: &Path,
    after: Option<&Node>,
) -> Option<&'static str> {
    let (directory, file) = repositories.above(path).next()?;
    let survives = repositories.survives(draft.inputs, directory);
    if is_directory(after) {
        let is_new =
            !draft.inputs.base.entries.get(path).is_some_and(|seen| seen.stamp.is_directory());
        let is_strange =
            file.is_single_file() || file == File::Unknown && !repositories.contains(path);
        return (is_new && is_strange).then_some(UNKNOWN);
    }
    let is_sparse = || matches!(draft.inputs.files.trees.stamp(path), Ok(Some(_)));
    match file {
        _ if after.is_none() && !survives => None,
        File::Unknown => Some(UNKNOWN),
        File::Inner | File::Container if after.is_some() => Some(UNKNOWN),
        File::Disguise => Some("this changes what git shows of commits or files"),
        File::Exclude if survives && after.is_some() => Some("this hides files from `git status`"),
        File::Sparse if survives && !is_sparse() => Some("this makes git overlook tracked files"),
        _ => None,
    }
}

impl Judge<'_> {
    pub(super) fn git_reason(
        &self,
        path: &Path,
        node: &Node,
        directory: &Path,
        file: File,
    ) -> Result<Option<&'static str>> {
        let Inputs { files, .. } = self.draft.inputs;
        let (limit, reason) = match file {
            File::Hook => return Ok(Some("git runs this hook")),
            File::OldRemote => return Ok(Some("git reads this as the address of a remote")),
            File::CommonDir => {
                (MAX_POINTER_BYTES, "this sends git to settings that were not checked")
            }
            File::WorkTreeLink => {
                (MAX_POINTER_BYTES, "this names a work tree outside the workspace")
            }
            File::Alternates => {
                (MAX_POINTER_BYTES, "this lets git read objects from outside the workspace")
            }
            File::Strategy => (MAX_POINTER_BYTES, "git runs the merge strategy that this names"),
            File::Todo => {
                (git::MAX_FILE_BYTES, "git runs the `exec` lines of this unfinished rebase")
            }
            File::Index | File::SharedIndex => (git::MAX_FILE_BYTES, BAD_INDEX),
            _ => return Ok(None),
        };
        let Some(text) = files.bytes(path, node, limit)? else { return Ok(Some(reason)) };
        let leads_to =
            |from: &Path, target: &Path| links::resolve_untrusted(self.draft, from, target);
        let mut lines = text
            .split(|&byte| byte == b'\n')
            .map(<[u8]>::trim_ascii)
            .filter(|line| !line.is_empty());
        let is_safe = match file {
            File::CommonDir => git::pointer(&text, "")
                .and_then(|target| leads_to(directory, target))
                .is_some_and(|common| self.repositories.holder_of(directory) == Some(&common)),
            File::WorkTreeLink => git::pointer(&text, "")
                .and_then(Path::parent)
                .is_some_and(|root| is_work_tree(self.draft, self.repositories, directory, root)),
            File::Alternates => lines.all(|line| {
                let place = leads_to(&directory.join("objects"), from_bytes(line));
                line[0] != b'"' && place.is_some_and(|place| files.trees.contains(&place))
            }),
            File::Strategy => match path.ends_with("opts") {
                true => !text.to_ascii_lowercase().windows(8).any(|word| word == b"strategy"),
                false => lines.all(|line| {
                    matches!(line, b"ort" | b"recursive" | b"resolve" | b"ours" | b"subtree")
                }),
            },
            File::Todo => lines.all(|line| !line.starts_with(b"x") && !line.starts_with(b"exec")),
            _ => Index::parse(&text, self.repositories.hash_bytes(self.draft, directory))
                .is_some_and(|index| {
                    index.stays_in_work_tree() && (file == File::Index || !index.has_offset_table())
                }),
        };
        Ok((!is_safe).then_some(reason))
    }

    /// Whether a directory that is about to become git's already holds what git would run. An
    /// earlier run could have left it there as ordinary files.
    pub(super) fn has_dormant_code(&self, directory: &Path) -> bool {
        let trees = &self.draft.inputs.files.trees;
        let mut names = trees.names(directory).into_iter().flatten();
        names.any(|name| {
            let path = directory.join(&name);
            let is_link = matches!(trees.current(&path), Ok(Some((_, Node::Symlink { .. }))));
            match File::at(name.as_ref()) {
                _ if is_link => true,
                File::Config => !trees
                    .read(&path, git::MAX_FILE_BYTES)
                    .is_some_and(|text| git::is_plain_config(&text)),
                File::Hook => trees
                    .names(&path)
                    .into_iter()
                    .flatten()
                    .any(|hook| File::at(&Path::new(&name).join(hook)) == File::Hook),
                File::CommonDir
                | File::Index
                | File::SharedIndex
                | File::OldRemote
                | File::WorkTreeLink => true,
                // No check has seen these as git's files.
                File::Object | File::Ref | File::Reftable | File::Container | File::Inner => {
                    !trees.names(&path).is_ok_and(|names| names.is_empty())
                }
                File::Operation | File::PackedRefs | File::Shallow => true,
                _ => false,
            }
        })
    }
}
