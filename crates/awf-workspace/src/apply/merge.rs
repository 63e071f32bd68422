//! Three-way merging of text files.

use std::path::Path;

use awf_changes::{Attributes, Time};
use similar::TextMerge;

use super::plan::Inputs;
use crate::error::Result;
use crate::git;
use crate::node::{FILE_BITS, Node};
use crate::text::is_text;

pub(crate) const MAX_MERGED_BYTES: u64 = 4 << 20;
/// Comparing unrelated texts takes more than linear time.
const MAX_MERGED_LINES: usize = 200_000;

/// The file's contents at launch, if the record or git has them.
pub(crate) fn base_contents(inputs: Inputs<'_>, path: &Path) -> Option<Vec<u8>> {
    match inputs.base.original(inputs.files, path) {
        Some(original) => inputs.files.bytes(path, &original, git::MAX_FILE_BYTES).ok()?,
        None => git::staged_contents(inputs, path, MAX_MERGED_BYTES),
    }
}

/// Both sides' edits in one file, unless they overlap or the base is unknown.
pub(super) fn text(
    inputs: Inputs<'_>,
    path: &Path,
    host: &Node,
    guest: &Node,
) -> Result<Option<Node>> {
    let read = |node| inputs.files.bytes(path, node, MAX_MERGED_BYTES);
    let (Some(seen), Some(ours), Some(theirs)) =
        (inputs.base.entries.get(path), read(host)?, read(guest)?)
    else {
        return Ok(None);
    };
    let [base_mode, host_mode, guest_mode] =
        [seen.stamp.attributes, host.attributes(), guest.attributes()].map(|a| a.mode & FILE_BITS);
    let mode = match guest_mode == base_mode {
        true => host_mode,
        false if host_mode == base_mode || host_mode == guest_mode => guest_mode,
        false => return Ok(None),
    };
    let merged = base_contents(inputs, path).and_then(|base| lines(base, ours, theirs));
    Ok(merged.map(|bytes| Node::inline(Attributes { mode, mtime: Time::now() }, bytes)))
}

fn lines(base: Vec<u8>, ours: Vec<u8>, theirs: Vec<u8>) -> Option<Vec<u8>> {
    if ours == base {
        return Some(theirs);
    }
    if theirs == base || theirs == ours {
        return Some(ours);
    }
    let fits = |bytes: &[u8]| {
        bytes.iter().filter(|byte| matches!(byte, b'\n' | b'\r')).count() <= MAX_MERGED_LINES
    };
    if ![&base, &ours, &theirs].iter().all(|bytes| is_text(bytes) && fits(bytes)) {
        return None;
    }
    let merge = TextMerge::from_lines(&base[..], &ours[..], &theirs[..]);
    let mut merged = Vec::new();
    (!merge.is_conflicted() && merge.to_writer(&mut merged).is_ok()).then_some(merged)
}
