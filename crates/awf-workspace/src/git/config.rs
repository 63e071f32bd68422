//! The syntax of git's settings files.
//!
//! A setting that git would read differently from us could slip past the allowlist. So this
//! follows git's grammar byte for byte, and refuses whatever is doubtful.

use std::fmt::{self, Display, Formatter};
use std::ops::Range;

use crate::text::Shown;

/// Each key holds a copy of its header. The copies may be this many times the size of the file.
const MAX_GROWTH: usize = 16;
/// A small file gets the room of one this large.
const MIN_ROOM_BYTES: usize = 4096;

/// `section.subsection.name`. Only the subsection keeps its case.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key {
    pub section: String,
    pub subsection: Option<Vec<u8>>,
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Setting {
    pub key: Key,
    /// `None` for a bare name, which means true.
    pub value: Option<Vec<u8>>,
    /// Where it stands in its file, from its indentation to the end of its line.
    pub span: Range<usize>,
}

impl Key {
    pub fn is(&self, section: &str, name: &str) -> bool {
        self.section == section && self.name == name
    }
}

impl Display for Key {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        match &self.subsection {
            Some(subsection) => write!(out, "{}.{}.{}", self.section, Shown(subsection), self.name),
            None => write!(out, "{}.{}", self.section, self.name),
        }
    }
}

impl Setting {
    pub fn text(&self) -> &[u8] {
        self.value.as_deref().unwrap_or_default()
    }
}

pub(crate) fn parse(text: &[u8]) -> Option<Vec<Setting>> {
    // Git's strings end at a NUL, so it would see another key than we do.
    if text.contains(&0) {
        return None;
    }
    let at = if text.starts_with(b"\xef\xbb\xbf") { 3 } else { 0 };
    let mut parser = Parser { text, at };
    let (mut settings, mut header, mut start) = (Vec::new(), None, at);
    let mut room = text.len().max(MIN_ROOM_BYTES).saturating_mul(MAX_GROWTH);
    while parser.at < text.len() {
        match parser.next() {
            b' ' | b'\t' | b'\r' => continue,
            b'\n' => {}
            b'#' | b';' => while parser.next() != b'\n' {},
            b'[' => header = Some(parser.header()?),
            first if first.is_ascii_alphabetic() => {
                let (section, subsection) = header.clone()?;
                room = room.checked_sub(section.len() + subsection.as_ref().map_or(0, Vec::len))?;
                let (name, value) = parser.assignment(first)?;
                let span = start..parser.at;
                settings.push(Setting { key: Key { section, subsection, name }, value, span });
            }
            _ => return None,
        }
        start = parser.at;
    }
    Some(settings)
}

struct Parser<'a> {
    text: &'a [u8],
    at: usize,
}

impl Parser<'_> {
    /// The next byte. CRLF and the end of the file both read as a newline.
    fn next(&mut self) -> u8 {
        let (byte, length) = match self.text[self.at..] {
            [] => (b'\n', 0),
            [b'\r', b'\n', ..] => (b'\n', 2),
            [byte, ..] => (byte, 1),
        };
        self.at += length;
        byte
    }

    fn next_after_blanks(&mut self, mut byte: u8) -> u8 {
        while matches!(byte, b' ' | b'\t') {
            byte = self.next();
        }
        byte
    }

    fn header(&mut self) -> Option<(String, Option<Vec<u8>>)> {
        let mut name = Vec::new();
        let mut byte = self.next();
        while byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'.') {
            name.push(byte.to_ascii_lowercase());
            byte = self.next();
        }
        if matches!(byte, b' ' | b'\t') {
            (self.next_after_blanks(byte) == b'"').then_some(())?;
            name.push(b'.');
            loop {
                match self.next() {
                    b'"' => break,
                    b'\n' => return None,
                    b'\\' => name.push(Some(self.next()).filter(|&byte| byte != b'\n')?),
                    byte => name.push(byte),
                }
            }
            byte = self.next();
        }
        let mut parts = name.splitn(2, |&byte| byte == b'.');
        let section = String::from_utf8(parts.next()?.to_vec()).ok()?;
        (byte == b']' && !section.is_empty()).then(|| (section, parts.next().map(<[u8]>::to_vec)))
    }

    fn assignment(&mut self, mut byte: u8) -> Option<(String, Option<Vec<u8>>)> {
        let mut name = String::new();
        while byte.is_ascii_alphanumeric() || byte == b'-' {
            name.push(byte.to_ascii_lowercase().into());
            byte = self.next();
        }
        match self.next_after_blanks(byte) {
            b'\n' => Some((name, None)),
            b'=' => Some((name, Some(self.value()?))),
            _ => None,
        }
    }

    fn value(&mut self) -> Option<Vec<u8>> {
        let (mut value, mut length, mut quoted, mut comment) = (Vec::new(), 0, false, false);
        loop {
            match self.next() {
                b'\n' => break,
                _ if comment => continue,
                blank @ (b' ' | b'\t' | b'\r') if !quoted => {
                    if !value.is_empty() {
                        value.push(blank);
                    }
                    continue;
                }
                b'#' | b';' if !quoted => {
                    comment = true;
                    continue;
                }
                b'"' => quoted = !quoted,
                b'\\' => match self.next() {
                    b'\n' => {}
                    b'n' => value.push(b'\n'),
                    b't' => value.push(b'\t'),
                    b'b' => value.push(8),
                    byte @ (b'\\' | b'"') => value.push(byte),
                    _ => return None,
                },
                byte => value.push(byte),
            }
            length = value.len();
        }
        value.truncate(length);
        (!quoted).then_some(value)
    }
}

/// Appends the settings to `out` in git's own layout.
pub(crate) fn render<'a>(settings: impl IntoIterator<Item = &'a Setting>, out: &mut Vec<u8>) {
    let mut header = None;
    for Setting { key, value, .. } in settings {
        if header.replace((&key.section, &key.subsection)) != Some((&key.section, &key.subsection))
        {
            if out.last().is_some_and(|&last| last != b'\n') {
                out.push(b'\n');
            }
            out.extend(format!("[{}", key.section).bytes());
            if let Some(subsection) = &key.subsection {
                out.push(b' ');
                quote(subsection, out);
            }
            out.extend(b"]\n");
        }
        out.extend(format!("\t{}", key.name).bytes());
        if let Some(value) = value {
            out.extend(b" = ");
            let plain = |byte: &u8| byte.is_ascii_graphic() && !b"\"\\#;".contains(byte);
            if value.iter().all(plain) { out.extend(value) } else { quote(value, out) }
        }
        out.push(b'\n');
    }
}

fn quote(text: &[u8], out: &mut Vec<u8>) {
    out.push(b'"');
    for &byte in text {
        match byte {
            b'\n' => out.extend(b"\\n"),
            b'"' | b'\\' => out.extend([b'\\', byte]),
            _ => out.push(byte),
        }
    }
    out.push(b'"');
}
