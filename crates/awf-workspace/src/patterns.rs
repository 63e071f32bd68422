//! Patterns in the syntax of `.gitignore`: the user's flags, and a repository's own files.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use gix_ignore::Search;
use gix_ignore::glob::pattern::Case;

use crate::error::{Error, Result};
use crate::path::{HostPath, bytes};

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

    /// The values of the flag with this `name`. `./a` and the workspace's own absolute path both mean `/a`.
    pub fn from_flags(workspace: &Path, name: &'static str, flags: &[String]) -> Result<Self> {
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
                return Err(Error::BadPattern(name, flag.clone()));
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

/// What the user keeps from the guest.
pub(crate) struct Hiding {
    directories: BTreeSet<HostPath>,
    patterns: Option<Patterns>,
    /// `--hide logs` does not mean git's reflogs, so only these count inside a `.git`.
    about_git: Patterns,
}

impl Hiding {
    pub fn new(
        workspace: &Path,
        flags: &[String],
        directories: BTreeSet<HostPath>,
    ) -> Result<Self> {
        let about_git: Vec<_> =
            flags.iter().filter(|flag| flag.contains(".git/")).cloned().collect();
        let patterns = Patterns::from_flags(workspace, "--hide", flags)?;
        Ok(Self {
            directories,
            patterns: (!flags.is_empty()).then_some(patterns),
            about_git: Patterns::from_flags(workspace, "--hide", &about_git)?,
        })
    }

    pub fn has_patterns(&self) -> bool {
        self.patterns.is_some()
    }

    pub fn hides(&self, directory: &Path, name: &Path, is_directory: bool) -> bool {
        if is_directory
            && !self.directories.is_empty()
            && self.directories.contains(&*directory.join(name))
        {
            return true;
        }
        let Some(patterns) = &self.patterns else { return false };
        let Ok(inner) = directory.strip_prefix(&patterns.directory) else { return false };
        let patterns =
            if inner.iter().any(|name| name == ".git") { &self.about_git } else { patterns };
        patterns.verdict(&directory.join(name), is_directory) == Some(true)
    }
}
