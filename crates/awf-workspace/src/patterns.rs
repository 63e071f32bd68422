//! Patterns in the syntax of `.gitignore`: the user's `--hide`, and a repository's own files.

use std::path::{Path, PathBuf};

use gix_ignore::Search;
use gix_ignore::glob::pattern::Case;

use crate::error::{Error, Result};
use crate::path::bytes;

/// The largest ignore file that is read.
pub(crate) const MAX_IGNORE_BYTES: u64 = 256 * 1024;

/// Patterns that apply below one directory.
pub(crate) struct Patterns {
    directory: PathBuf,
    search: Search,
}

impl Patterns {
    pub fn from_file(directory: &Path, text: &[u8]) -> Self {
        let mut search = Search::default();
        // This fails only when it is given a root to work out.
        let _ = search.add_patterns_buffer(text, "", None, Default::default());
        Self { directory: directory.to_owned(), search }
    }

    /// The `--hide` patterns. `./a` and the workspace's own absolute path both mean `/a`.
    pub fn from_flags(workspace: &Path, flags: &[String]) -> Result<Self> {
        let absolute = format!("{}/", workspace.display());
        let mut lines = Vec::new();
        for flag in flags {
            let anchored = flag.strip_prefix("./").or_else(|| flag.strip_prefix(&absolute));
            let line = match anchored {
                Some(rest) => format!("/{rest}"),
                None if flag.starts_with('#') => format!("\\{flag}"),
                None => flag.clone(),
            };
            let mut parts = line.trim().trim_matches('/').split('/');
            if line.contains('\n') || parts.any(|part| matches!(part, "" | "." | "..")) {
                return Err(Error::BadPattern(flag.clone()));
            }
            lines.push(line);
        }
        Ok(Self::from_file(workspace, lines.join("\n").as_bytes()))
    }

    /// `Some(false)` if a `!` pattern has the last word, and `None` if no pattern speaks.
    pub fn verdict(&self, path: &Path, is_directory: bool) -> Option<bool> {
        let relative = bytes(path.strip_prefix(&self.directory).ok()?).into();
        let found = self.search.pattern_matching_relative_path(
            relative,
            Some(is_directory),
            Case::Sensitive,
        );
        found.map(|found| !found.pattern.is_negative())
    }
}

/// The ignore files above the current place of a walk in path order.
#[derive(Default)]
pub(crate) struct Ignores {
    files: Vec<Patterns>,
    ignored_directory: Option<PathBuf>,
}

impl Ignores {
    /// Takes in the ignore files of the directory that the walk enters.
    pub fn enter(&mut self, directory: &Path, read: impl Fn(&Path) -> Option<Vec<u8>>) {
        if !self.within_ignored(directory) {
            for name in [".git/info/exclude", ".gitignore"] {
                let text = read(&directory.join(name));
                self.files.extend(text.map(|text| Patterns::from_file(directory, &text)));
            }
        }
    }

    pub fn ignores(&mut self, path: &Path, is_directory: bool) -> bool {
        if self.within_ignored(path) {
            return true;
        }
        while self.files.pop_if(|file| !path.starts_with(&file.directory)).is_some() {}
        let mut files = self.files.iter().rev();
        let ignored = files.find_map(|file| file.verdict(path, is_directory)) == Some(true);
        if ignored && is_directory {
            self.ignored_directory = Some(path.to_owned());
        }
        ignored
    }

    fn within_ignored(&self, path: &Path) -> bool {
        self.ignored_directory.as_ref().is_some_and(|directory| path.starts_with(directory))
    }
}
