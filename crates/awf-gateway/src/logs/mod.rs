//! The gateway's logs: writing them during a run, and reading them afterwards.

mod attribute;
mod audit;
mod entry;
pub(crate) mod journal;
mod line;
mod manifest;
mod source;
mod stats;
mod table;

use std::fs::File;
use std::io;
use std::path::Path;

use rustix::fs::{Mode, OFlags};

pub use attribute::RuleHits;
pub use audit::{Audit, Filter, Suggestions};
pub use entry::{Entry, printable};
pub use manifest::Manifest;
pub use source::{Lines, Source};
pub use stats::{Counts, Stats, TimeRange};
pub use table::Format;

pub const ACCESS_LOG: &str = "access.log";
pub const AUDIT_LOG: &str = "audit.jsonl";
pub const MANIFEST: &str = "policy-manifest.json";

/// Opens a log for appending. Its directory may have been writable by an earlier guest, so a link
/// or a special file in its place is an error.
pub(crate) fn create_log(path: &Path) -> io::Result<File> {
    path.parent().map(std::fs::create_dir_all).transpose()?;
    let append = OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND | OFlags::CLOEXEC;
    let wary = OFlags::NOFOLLOW | OFlags::NONBLOCK;
    let file = File::from(rustix::fs::open(path, append | wary, Mode::from_raw_mode(0o644))?);
    let metadata = file.metadata()?;
    if !metadata.is_file() || std::os::unix::fs::MetadataExt::nlink(&metadata) > 1 {
        return Err(io::Error::other("it is a link or a special file; remove it"));
    }
    Ok(file)
}
