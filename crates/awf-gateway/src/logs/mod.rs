//! The gateway's logs: writing them during a run, and reading them afterwards.

mod attribute;
mod audit;
mod entry;
pub(crate) mod journal;
mod line;
mod manifest;
mod redact;
mod source;
mod stats;
mod table;

use std::fs::File;
use std::io;
use std::path::Path;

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

/// Opens a log for appending, and makes its directory if need be.
pub(crate) fn create_log(path: &Path) -> io::Result<File> {
    path.parent().map(std::fs::create_dir_all).transpose()?;
    awf_credentials::open_log(rustix::fs::CWD, path)
}
