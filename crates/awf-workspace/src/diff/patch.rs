//! Git's patch format.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use aws_lc_rs::digest;
use flate2::Compression;
use flate2::write::ZlibEncoder;
use similar::udiff::UnifiedHunkHeader;
use similar::{Algorithm, ChangeTag, DiffOp, capture_diff_slices_deadline, group_diff_ops};

use super::Difference;
use crate::content::Files;
use crate::error::{Error, Result};
use crate::node::Node;
use crate::path::bytes;
use crate::text::{Shown, is_text};

/// A larger file counts as binary.
pub(super) const MAX_TEXT_BYTES: u64 = 16 << 20;
/// A larger file is named in a patch, without its contents.
const MAX_BINARY_BYTES: u64 = 256 << 20;
/// After this long the search for a short diff settles for a correct one.
const DIFF_PATIENCE: Duration = Duration::from_secs(1);
const SYMLINK: &str = "120000";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    /// Byte for byte, with binary files, for `git apply`.
    Exact,
    /// With control characters escaped.
    Terminal { colour: bool },
}

/// One side of a difference, as git sees it.
#[derive(PartialEq)]
pub(super) struct Version {
    mode: &'static str,
    /// `None` past the size limit.
    bytes: Option<Vec<u8>>,
}

pub(super) fn versions(
    files: &Files,
    difference: &Difference,
    limit: u64,
) -> Result<[Option<Version>; 2]> {
    let version = |node: &Option<Node>| -> Result<_> {
        Ok(match node {
            Some(node @ Node::File { attributes, .. }) => Some(Version {
                mode: if attributes.mode & 0o100 == 0 { "100644" } else { "100755" },
                bytes: if difference.is_retouch() {
                    Some(Vec::new())
                } else {
                    files.bytes(&difference.location, node, limit)?
                },
            }),
            Some(Node::Symlink { target, .. }) => {
                Some(Version { mode: SYMLINK, bytes: Some(target.as_bytes().to_vec()) })
            }
            _ => None,
        })
    };
    Ok([version(&difference.old)?, version(&difference.new)?])
}

pub(super) fn line_counts(old: Option<&Version>, new: Option<&Version>) -> Option<(usize, usize)> {
    let (old, new) = (lines(old)?, lines(new)?);
    if old.is_empty() || new.is_empty() {
        return Some((new.len(), old.len()));
    }
    let changed = compare(&old, &new).into_iter().filter(|op| !matches!(op, DiffOp::Equal { .. }));
    Some(changed.fold((0, 0), |(added, removed), op| {
        (added + op.new_range().len(), removed + op.old_range().len())
    }))
}

pub(super) fn write(
    files: &Files,
    difference: &Difference,
    out: &mut dyn Write,
    style: Style,
) -> Result<()> {
    let limit = if style == Style::Exact { MAX_BINARY_BYTES } else { MAX_TEXT_BYTES };
    let [old, new] = versions(files, difference, limit)?;
    let mut printer = Printer { out, style };
    let path = &difference.path;
    match (&old, &new) {
        (None, None) => Ok(()),
        (Some(old), Some(new)) if old == new && old.bytes.is_some() => Ok(()),
        // Git writes a change of type as a removal and an addition.
        (Some(old), Some(new)) if (old.mode == SYMLINK) != (new.mode == SYMLINK) => {
            printer.file(path, Some(old), None).and_then(|()| printer.file(path, None, Some(new)))
        }
        _ => printer.file(path, old.as_ref(), new.as_ref()),
    }
    .map_err(Error::Output)
}

/// The lines of a text file, of which a missing one has none.
fn lines(version: Option<&Version>) -> Option<Vec<&[u8]>> {
    let text = version.map_or(Some(&[][..]), |version| version.bytes.as_deref())?;
    let fits = is_text(text) && text.len() as u64 <= MAX_TEXT_BYTES;
    fits.then(|| text.split_inclusive(|&byte| byte == b'\n').collect())
}

fn compare(old: &[&[u8]], new: &[&[u8]]) -> Vec<DiffOp> {
    capture_diff_slices_deadline(Algorithm::Myers, old, new, Some(Instant::now() + DIFF_PATIENCE))
}

struct Printer<'a> {
    out: &'a mut dyn Write,
    style: Style,
}

impl Printer<'_> {
    fn file(
        &mut self,
        path: &Path,
        old: Option<&Version>,
        new: Option<&Version>,
    ) -> io::Result<()> {
        let (a, b) = (quoted("a/", path), quoted("b/", path));
        self.heading(&format!("diff --git {a} {b}"))?;
        match (old, new) {
            (None, Some(new)) => self.heading(&format!("new file mode {}", new.mode))?,
            (Some(old), None) => self.heading(&format!("deleted file mode {}", old.mode))?,
            (Some(old), Some(new)) if old.mode != new.mode => {
                self.heading(&format!("old mode {}", old.mode))?;
                self.heading(&format!("new mode {}", new.mode))?;
                if old.bytes == new.bytes && old.bytes.is_some() {
                    return Ok(());
                }
            }
            _ => {}
        }
        let [a, b] = [(old, a), (new, b)]
            .map(|(side, name)| if side.is_some() { name } else { "/dev/null".into() });
        match (lines(old), lines(new), object_id(old).zip(object_id(new))) {
            (Some(old), Some(new), _) if old == new => Ok(()),
            (Some(old), Some(new), _) => {
                self.heading(&format!("--- {a}"))?;
                self.heading(&format!("+++ {b}"))?;
                self.hunks(&old, &new)
            }
            (.., Some((old_id, new_id))) if self.style == Style::Exact => {
                writeln!(self.out, "index {old_id}..{new_id}\nGIT binary patch")?;
                self.literal(new.and_then(|new| new.bytes.as_deref()).unwrap_or_default())
            }
            _ => writeln!(self.out, "Binary files {a} and {b} differ"),
        }
    }

    fn hunks(&mut self, old: &[&[u8]], new: &[&[u8]]) -> io::Result<()> {
        for hunk in group_diff_ops(compare(old, new), 3) {
            self.line("36", "", UnifiedHunkHeader::new(&hunk).to_string().as_bytes())?;
            for change in hunk.iter().flat_map(|op| op.iter_changes(old, new)) {
                let (colour, sign) = match change.tag() {
                    ChangeTag::Equal => ("0", " "),
                    ChangeTag::Delete => ("31", "-"),
                    ChangeTag::Insert => ("32", "+"),
                };
                let text = change.value().strip_suffix(b"\n");
                self.line(colour, sign, text.unwrap_or(change.value()))?;
                if text.is_none() {
                    writeln!(self.out, "\\ No newline at end of file")?;
                }
            }
        }
        Ok(())
    }

    /// Deflated, then in git's base 85, each line led by a letter for its length.
    fn literal(&mut self, bytes: &[u8]) -> io::Result<()> {
        const DIGITS: &[u8; 85] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
        writeln!(self.out, "literal {}", bytes.len())?;
        let mut deflated = ZlibEncoder::new(Vec::new(), Compression::fast());
        deflated.write_all(bytes)?;
        for chunk in deflated.finish()?.chunks(52) {
            let mut line = vec![DIGITS[9 + chunk.len()]];
            for group in chunk.chunks(4) {
                let number = (0..4)
                    .fold(0, |number, at| number << 8 | usize::from(*group.get(at).unwrap_or(&0)));
                line.extend((0..5).rev().map(|power| DIGITS[number / 85usize.pow(power) % 85]));
            }
            self.line("", "", &line)?;
        }
        writeln!(self.out)
    }

    fn heading(&mut self, text: &str) -> io::Result<()> {
        self.line("1", "", text.as_bytes())
    }

    fn line(&mut self, colour: &str, sign: &str, text: &[u8]) -> io::Result<()> {
        let Style::Terminal { colour: coloured } = self.style else {
            return self.out.write_all(&[sign.as_bytes(), text, b"\n"].concat());
        };
        let text = text.strip_suffix(b"\r").unwrap_or(text);
        let parts: Vec<_> =
            text.split(|&byte| byte == b'\t').map(|part| Shown(part).to_string()).collect();
        let text = parts.join("\t");
        match coloured {
            true => writeln!(self.out, "\x1b[{colour}m{sign}{text}\x1b[0m"),
            false => writeln!(self.out, "{sign}{text}"),
        }
    }
}

fn object_id(version: Option<&Version>) -> Option<String> {
    let Some(version) = version else { return Some("0".repeat(40)) };
    let bytes = version.bytes.as_ref()?;
    let mut hash = digest::Context::new(&digest::SHA1_FOR_LEGACY_USE_ONLY);
    hash.update(format!("blob {}\0", bytes.len()).as_bytes());
    hash.update(bytes);
    Some(hex::encode(hash.finish()))
}

/// The name as git writes it: bare if it is plain, and otherwise as a C string.
fn quoted(prefix: &str, path: &Path) -> String {
    let name = bytes(path.strip_prefix("/").unwrap_or(path));
    let escaped = name.iter().map(|&byte| match byte {
        b'"' | b'\\' => format!("\\{}", char::from(byte)),
        b' '..=b'~' => char::from(byte).into(),
        _ => format!("\\{byte:03o}"),
    });
    match escaped.collect::<String>() {
        name if name.contains([' ', '\\']) => format!("\"{prefix}{name}\""),
        name => format!("{prefix}{name}"),
    }
}
