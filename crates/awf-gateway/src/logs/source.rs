//! A run's logs on disk.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use super::{ACCESS_LOG, AUDIT_LOG, Entry, MANIFEST, Manifest};
use crate::Error;

/// Longer lines are no log's, and are cut into pieces that do not parse.
const MAX_LINE: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source {
    /// Has the client's port and user agent.
    detailed: PathBuf,
    /// Has the rule behind each verdict.
    structured: PathBuf,
}

impl Source {
    /// The log file at `path`, or the logs in that directory or in its `squid-logs`.
    pub fn at(path: &Path) -> Option<Source> {
        if path.exists() && !path.is_dir() {
            return Some(Source { detailed: path.into(), structured: path.into() });
        }
        [path.into(), path.join("squid-logs")].into_iter().find_map(|directory: PathBuf| {
            let [access, audit] = [ACCESS_LOG, AUDIT_LOG].map(|name| directory.join(name));
            let pick = |first: &PathBuf, second: &PathBuf| {
                let files = [first, second].into_iter().filter(|path| path.is_file());
                files.min_by_key(|path| path.metadata().is_ok_and(|m| m.len() == 0)).cloned()
            };
            Some(Source { detailed: pick(&access, &audit)?, structured: pick(&audit, &access)? })
        })
    }

    pub fn directory(&self) -> &Path {
        self.detailed.parent().unwrap_or(Path::new("."))
    }

    /// When the logs were last written.
    pub fn modified(&self) -> Option<std::time::SystemTime> {
        self.detailed.metadata().and_then(|metadata| metadata.modified()).ok()
    }

    /// The lines to show a person.
    pub fn lines(&self) -> Result<Lines, Error> {
        Lines::open(&self.detailed)
    }

    /// Calls `visit` with each request, and returns how many lines could not be read as one.
    pub fn for_each(&self, mut visit: impl FnMut(Entry)) -> Result<u64, Error> {
        let (mut lines, mut unreadable) = (Lines::open(&self.structured)?, 0);
        while let Some(line) = lines.next_line(false)? {
            match Entry::parse(&line) {
                Some(entry) if entry.is_probe() => {}
                Some(entry) => visit(entry),
                None => unreadable += u64::from(!line.trim().is_empty()),
            }
        }
        Ok(unreadable)
    }

    /// The manifest beside the logs, in a sibling audit directory, or in `audit_dir`.
    pub fn manifest(&self, audit_dir: Option<&Path>) -> Result<Option<Manifest>, Error> {
        let directory = self.directory();
        let name = directory.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        let stamped = name.strip_prefix("squid-logs-").map(|stamp| format!("../awf-audit-{stamp}"));
        let near = [Some(".".into()), Some("../audit".into()), stamped].into_iter().flatten();
        let places =
            near.map(|place: String| directory.join(place)).chain(audit_dir.map(Into::into));
        let Some(path) = places.map(|place| place.join(MANIFEST)).find(|path| path.is_file())
        else {
            return Ok(None);
        };
        let parse = |text: String| Ok(serde_json::from_str(text.trim_start_matches('\u{feff}'))?);
        std::fs::read_to_string(&path)
            .and_then(parse)
            .map_err(|source| Error::ReadLog { path, source })
    }
}

/// A log that may still be growing.
pub struct Lines {
    path: PathBuf,
    file: BufReader<File>,
    partial: Vec<u8>,
}

impl Lines {
    fn open(path: &Path) -> Result<Lines, Error> {
        let file =
            File::open(path).map_err(|source| Error::ReadLog { path: path.into(), source })?;
        Ok(Lines { path: path.into(), file: BufReader::new(file), partial: Vec::new() })
    }

    /// The next line, or nothing for now. If `growing`, an unfinished line waits for its end.
    pub fn next_line(&mut self, growing: bool) -> Result<Option<String>, Error> {
        let read = self.file.by_ref().take(MAX_LINE).read_until(b'\n', &mut self.partial);
        let failed = |source: io::Error| Error::ReadLog { path: self.path.clone(), source };
        let is_whole = read.map_err(failed)? as u64 == MAX_LINE || self.partial.ends_with(b"\n");
        if self.partial.is_empty() || (growing && !is_whole) {
            return Ok(None);
        }
        let line = std::mem::take(&mut self.partial);
        Ok(Some(String::from_utf8_lossy(line.trim_ascii_end()).into_owned()))
    }
}
